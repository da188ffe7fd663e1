//! The ways in which JSON spells a string, as lexemes.
//!
//! A model writes `é` or `\u00e9` as it pleases, and one that is refused its spelling goes on with another character.
//! In a key, a listed value or a pattern, the only escapes left out are those of ASCII letters and digits, which
//! nothing writes and which would multiply the grammar's size.

use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::lark::{Lark, quote, repeated};

/// Any one character. A pair of surrogates is one, and half of a pair is none.
pub(super) const ANY: &str = r#"/[^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2})|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})/"#;
const SHORT_ESCAPES: [(char, &str); 8] =
    [('"', "\""), ('\\', r"\\"), ('/', r"\/"), ('\x08', "b"), ('\x0c', "f"), ('\n', "n"), ('\r', "r"), ('\t', "t")];
const PATTERN_DEPTH: u32 = 64;

impl Lark {
    /// A string of `least` to `most` characters, with a match of `pattern` in it. `None` for a pattern that is not
    /// valid, or that looks around anywhere but at its ends.
    pub(super) fn string(&mut self, least: u64, most: Option<u64>, pattern: Option<&str>) -> Option<String> {
        let counted = repeated(&self.define("CHARACTER", ANY), least, most);
        let body = match pattern {
            None => counted,
            Some(pattern) => {
                let pattern = llguidance::regex_to_lark(pattern, "dw");
                let found =
                    self.search(&ParserBuilder::new().nest_limit(PATTERN_DEPTH).build().parse(&pattern).ok()?)?;
                if (least, most) == (0, None) { found } else { format!("({found}) & {counted}") }
            }
        };
        Some(self.quoted(&body))
    }

    /// One of these strings.
    pub(super) fn one_of<'a>(&mut self, texts: impl Iterator<Item = &'a str>) -> String {
        let texts: Vec<_> = texts.map(|text| self.literal(text)).collect();
        self.quoted(&texts.join(" | "))
    }

    /// Any string but these.
    pub(super) fn none_of<'a>(&mut self, texts: impl Iterator<Item = &'a str>) -> String {
        let texts: Vec<_> = texts.map(|text| self.literal(text)).collect();
        let any = self.characters(&class(&[('\0', char::MAX)]));
        self.quoted(&format!("{any}* & ~({})", texts.join(" | ")))
    }

    fn quoted(&mut self, body: &str) -> String {
        self.define("STRING", &format!(r#""\"" ({body}) "\"""#))
    }

    fn literal(&mut self, mut text: &str) -> String {
        let mut parts = vec![];
        loop {
            let (plain, rest) = text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(text.len()));
            parts.push(quote(plain));
            let Some(other) = rest.chars().next() else { return parts.join(" ") };
            parts.push(self.characters(&class(&[(other, other)])));
            text = &rest[other.len_utf8()..];
        }
    }

    /// JSON Schema's patterns match anywhere unless they are anchored.
    fn search(&mut self, pattern: &Hir) -> Option<String> {
        let mut parts = match pattern.kind() {
            HirKind::Capture(group) => return self.search(&group.sub),
            HirKind::Alternation(choices) => {
                return Some(choices.iter().map(|choice| self.search(choice)).collect::<Option<Vec<_>>>()?.join(" | "));
            }
            HirKind::Concat(parts) => &parts[..],
            _ => std::slice::from_ref(pattern),
        };
        let [mut before, mut after] = [(); 2].map(|()| self.define("CHARACTER", ANY) + "*");
        if parts.first() == Some(&Hir::look(Look::Start)) {
            (before, parts) = (String::new(), &parts[1..]);
        }
        if parts.last() == Some(&Hir::look(Look::End)) {
            (after, parts) = (String::new(), &parts[..parts.len() - 1]);
        }
        Some(format!("{before} {} {after}", self.matching(&Hir::concat(parts.to_vec()))?))
    }

    fn matching(&mut self, pattern: &Hir) -> Option<String> {
        let mut each = |parts: &[Hir]| parts.iter().map(|part| self.matching(part)).collect::<Option<Vec<_>>>();
        let body = match pattern.kind() {
            HirKind::Concat(parts) => each(parts)?.join(" "),
            HirKind::Alternation(choices) => each(choices)?.join(" | "),
            HirKind::Empty => quote(""),
            HirKind::Literal(literal) => self.literal(str::from_utf8(&literal.0).ok()?),
            HirKind::Class(Class::Unicode(class)) => self.characters(class),
            HirKind::Capture(group) => self.matching(&group.sub)?,
            HirKind::Repetition(run) => repeated(&self.matching(&run.sub)?, run.min.into(), run.max.map(u64::from)),
            HirKind::Class(Class::Bytes(_)) | HirKind::Look(_) => return None,
        };
        Some(self.define("PATTERN", &body))
    }

    /// Any character of a set, as itself or escaped.
    fn characters(&mut self, set: &ClassUnicode) -> String {
        let except = |others: &[(char, char)]| {
            let mut rest = set.clone();
            rest.difference(&class(others));
            rest.iter().map(|range| (u32::from(range.start()), u32::from(range.end()))).collect::<Vec<_>>()
        };
        let raw = except(&[('\0', '\x1f'), ('"', '"'), ('\\', '\\')]);
        let raw: String = raw.iter().map(|(low, high)| format!(r"\x{{{low:x}}}-\x{{{high:x}}}")).collect();
        let mut ways = Vec::from_iter((!raw.is_empty()).then(|| format!("[{raw}]")));
        let has = |character| set.iter().any(|range| (range.start()..=range.end()).contains(&character));
        ways.extend(
            SHORT_ESCAPES.iter().filter(|(character, _)| has(*character)).map(|(_, name)| format!(r"\\{name}")),
        );
        ways.extend(
            except(&[('0', '9'), ('A', 'Z'), ('a', 'z')]).into_iter().flat_map(|(low, high)| escapes(low, high)),
        );
        self.define("CHARACTER", &format!("/{}/", ways.join("|")))
    }
}

fn class(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(low, high)| ClassUnicodeRange::new(low, high)))
}

/// Regular expressions for the `\u` escapes of the code points from `low` to `high`.
fn escapes(low: u32, high: u32) -> Vec<String> {
    let unit = |low, high| format!(r"\\u(?:{})", hex(low, high, 4));
    let basic = [(low, high.min(0xd7ff)), (low.max(0xe000), high.min(0xffff))];
    let mut ways: Vec<_> = basic.into_iter().filter(|(low, high)| low <= high).map(|(l, h)| unit(l, h)).collect();
    if let Some(high) = high.checked_sub(0x10000) {
        let pairs = split(low.saturating_sub(0x10000), high, 10).into_iter();
        ways.extend(pairs.map(|[(a, b), (c, d)]| unit(0xd800 + a, 0xd800 + b) + &unit(0xdc00 + c, 0xdc00 + d)));
    }
    ways
}

/// A regular expression for the numbers from `low` to `high`, in so many hexadecimal digits of either case.
fn hex(low: u32, high: u32, digits: u32) -> String {
    if digits == 0 {
        return String::new();
    }
    let way = |[(first, last), (low, high)]: [(u32, u32); 2]| {
        let leading: String = (first..=last).map(|digit| format!("{digit:x}{digit:X}")).collect();
        format!("[{leading}](?:{})", hex(low, high, digits - 1))
    };
    split(low, high, 4 * (digits - 1)).into_iter().map(way).collect::<Vec<_>>().join("|")
}

/// Cuts a range into up to three in which the last `bits` bits and those before them vary independently.
fn split(low: u32, high: u32, bits: u32) -> Vec<[(u32, u32); 2]> {
    let (full, first, last) = ((1 << bits) - 1, low >> bits, high >> bits);
    if first == last {
        return vec![[(first, last), (low & full, high & full)]];
    }
    let whole = (first + u32::from(low & full != 0), last - u32::from(high & full != full));
    let parts = [
        (whole.0 > first, [(first, first), (low & full, full)]),
        (whole.0 <= whole.1, [whole, (0, full)]),
        (whole.1 < last, [(last, last), (0, high & full)]),
    ];
    parts.into_iter().filter_map(|(is_there, part)| is_there.then_some(part)).collect()
}
