// What every part of the page draws with. Text reaches the document only as text nodes, and is never parsed as markup.

export const get = (id) => document.getElementById(id);
export const count = (number) => Math.round(number).toLocaleString("en-US");

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

// Writing the same text again would end a selection, and make a screen reader repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// A bar and its legend. `shares` maps names to amounts, and `rest` names what they leave of `total`.
export function bar(total, shares, rest, format) {
  const used = Object.values(shares).reduce((sum, amount) => sum + amount, 0);
  const parts = [...Object.entries(shares), [rest, Math.max(total - used, 0)]];
  const segments = parts.map(([, amount]) => {
    const segment = make("span", "");
    segment.style.width = `${(100 * amount) / total}%`;
    return segment;
  });
  const labels = parts.map(([name, amount]) => make("span", "", `${name} ${format(amount)}`));
  return [make("div", "bar", ...segments), make("div", "legend", ...labels)];
}
