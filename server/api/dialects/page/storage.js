// What outlives a reload. A browser may forbid storage or run out of it, and the page has to work even so.

function slot(area, name) {
  return {
    read() {
      try {
        return JSON.parse(window[area].getItem(name));
      } catch {
        return null;
      }
    },
    // Returns whether the value was stored.
    write(value) {
      try {
        // An older value must not come back in place of one that did not fit.
        window[area].removeItem(name);
        window[area].setItem(name, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

// The key and the chat are private, so they end with the tab.
export const storedKey = slot("sessionStorage", "candor.key");
export const storedChat = slot("sessionStorage", "candor.chat");
export const storedModel = slot("localStorage", "candor.model");
