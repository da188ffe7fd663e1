//! Builds a grammar in llguidance's Lark, a rule at a time.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::Value;

use super::GrammarError;
use super::limits::{MAX_RULE_BYTES, SchemaSize, within};
use crate::allowance::work::{self, Interrupted};

/// The bits in the parameter of a parametric rule.
const TRACKED_ITEMS: usize = 64;

pub(super) type Rule = Result<String, GrammarError>;

#[derive(Clone, Default)]
pub(super) struct Lark {
    pub text: String,
    /// The name of each rule, by its kind and its body.
    names: HashMap<(&'static str, String), String>,
    rules: usize,
    /// The bytes that were written, and a little for each rule that was already there.
    spent: usize,
    interrupted: Option<Interrupted>,
    /// The size of the schema that is being written, and the rule for each of its references.
    pub size: SchemaSize,
    pub references: HashMap<String, String>,
    /// The greatest depth of any schema.
    pub depth: usize,
}

/// Items that may come in any order.
#[derive(Default)]
pub(super) struct Items {
    /// Each once.
    pub required: Vec<String>,
    /// Each once at most.
    pub optional: Vec<String>,
    /// Any number of times, after all that are required. Before them, a model that has not seen the schema would fill
    /// the reply with items of its own.
    pub extra: Option<String>,
}

impl Lark {
    /// Turns to another schema, which later references point into.
    pub fn begin(&mut self, root: &Value) -> Result<(), GrammarError> {
        self.size = SchemaSize::of(root, self.size.values)?;
        self.depth = self.depth.max(self.size.depth);
        self.references.clear();
        self.spend(0)
    }

    /// Once this has failed it always will, so rules may be left incomplete.
    pub fn spend(&mut self, bytes: usize) -> Result<(), GrammarError> {
        self.spent += bytes;
        within(self.spent, MAX_RULE_BYTES, "bytes as a grammar")?;
        self.interrupted = self.interrupted.or_else(|| work::check().err());
        self.interrupted.map_or(Ok(()), |interrupted| Err(interrupted.into()))
    }

    /// Adds a rule, unless it is there, and gives its name. A kind in capitals makes it a single lexeme.
    pub fn define(&mut self, kind: &'static str, body: &str) -> String {
        let key = (kind, body.to_owned());
        if let Some(name) = self.names.get(&key) {
            self.spent += body.len().div_ceil(16);
            return name.clone();
        }
        let name = self.declare(kind);
        self.add(&name, body);
        self.names.insert(key, name.clone());
        name
    }

    /// A name for a rule that is added later.
    pub fn declare(&mut self, kind: &str) -> String {
        self.rules += 1;
        format!("{kind}_{}", self.rules)
    }

    pub fn add(&mut self, head: &str, body: &str) {
        self.spent += head.len() + body.len();
        _ = writeln!(self.text, "{head}: {body}");
    }

    /// Any text up to and including the first `marker`.
    pub fn through(&mut self, marker: &str) -> String {
        let name = self.declare("through");
        self.add(&format!("{name}[lazy]"), &format!("TEXT {}", quote(marker)));
        name
    }

    /// `items` with `separator` between them, and then `end`. A parameter has a bit for each item that has come.
    ///
    /// Beyond what its bits can track, required items come first and in order, and optional ones may repeat.
    pub fn any_order(&mut self, mut items: Items, separator: &str, end: &str) -> String {
        let extra = items.extra.take();
        if items.required.is_empty() && items.optional.is_empty() {
            return extra.map_or(end.into(), |extra| format!("({extra} ({separator} {extra})*)? {end}"));
        }
        let in_order = items.required.drain(..items.required.len().saturating_sub(TRACKED_ITEMS));
        let in_order: String = in_order.map(|item| format!("{item} {separator} ")).collect();
        let (required, listed) = (items.required.len(), [items.required, items.optional].concat());
        let is_whole = if required > 0 { format!(" %if is_ones([0:{required}])") } else { String::new() };
        let has_all = format!(" %if not(is_ones([0:{}]))", listed.len());
        let may_go_on = if extra.is_some() || listed.len() > TRACKED_ITEMS { "" } else { &has_all };

        let (item, rest) = (self.declare("item"), self.declare("rest"));
        let once = listed.iter().enumerate().map(|(bit, listed)| match bit < TRACKED_ITEMS {
            true => format!("{listed} {rest}::set_bit({bit}) %if bit_clear({bit})"),
            false => format!("{listed} {rest}::_"),
        });
        let choices: Vec<_> = once.chain(extra.map(|extra| format!("{extra} {rest}::_{is_whole}"))).collect();
        self.add(&format!("{item}::_"), &choices.join("\n  | "));
        self.add(&format!("{rest}::_"), &format!("{end}{is_whole}\n  | {separator} {item}::_{may_go_on}"));
        let none = if required == 0 { format!(" | {end}") } else { String::new() };
        self.define("items", &format!("{in_order}{item}::0x0{none}"))
    }
}

pub(super) fn quote(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub(super) fn repeated(item: &str, least: u64, most: Option<u64>) -> String {
    // Lark's counts are signed 32-bit numbers, and no window holds more.
    let least = least.min(i32::MAX as u64);
    match most.filter(|&most| most < i32::MAX as u64) {
        Some(0) => quote(""),
        Some(most) => format!("{item}{{{least},{most}}}"),
        None => format!("{item}{{{least},}}"),
    }
}

/// A marker, which whitespace may come before.
pub(super) fn mark(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("SPACE? {}", quote(text)) }
}

/// Any text in which none of `markers` occurs.
pub(super) fn without(markers: &[&str]) -> String {
    let markers: Vec<_> = markers.iter().map(|marker| quote(marker)).collect();
    format!("(TEXT & ~(TEXT ({}) TEXT))", markers.join(" | "))
}
