//! The rules for the JSON that a schema allows.
//!
//! llguidance compiles schemas itself, but it keeps an object's keys to the schema's order and a string to one
//! spelling, and a model that is refused its key or its escape goes on without it. So objects, arrays and strings are
//! written here. llguidance gets the parts that have other keywords, and is the one to refuse what cannot be enforced.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::lark::{Items, Lark, Rule, quote, repeated};
use super::long_string::HEAD_CHARACTERS;
use super::{python, schema};

/// Whitespace is bounded everywhere, because a model that is forced off its path tends to fill the window with it.
const WHITESPACE: &str = r"[ \t\r\n]{1,40}";
const INTEGER: &str = "-?(0|[1-9][0-9]*)";
const TYPES: [&str; 6] = ["object", "array", "string", "number", "boolean", "null"];

/// The keywords that are written here, each of which is about one type.
const WRITTEN: [&str; 9] = [
    "properties",
    "required",
    "additionalProperties",
    "items",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "pattern",
];
const BOUNDS: [&str; 5] = ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"];

static ANYTHING: LazyLock<Value> = LazyLock::new(|| json!({"type": TYPES}));

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notation {
    Json,
    /// That of `delimited`, as far as it can be held to the schema.
    Delimited,
    /// JSON, in which Python's `True`, `False` and `None` are allowed too.
    Python,
}

struct JsonRules<'a> {
    notation: Notation,
    lark: &'a mut Lark,
    root: &'a Value,
    /// The referred schemas whose rules are still to be added.
    pending: Vec<(String, &'a Value)>,
    space: String,
}

impl Lark {
    pub(super) fn whole_json(&mut self, root: &Value) -> Rule {
        self.whole_value(root, Notation::Json)
    }

    pub(super) fn whole_value(&mut self, root: &Value, notation: Notation) -> Rule {
        self.begin(root).map(|()| self.value(root, root, notation))
    }

    /// The rule for a part of `root`, which is the schema that was last begun.
    pub(super) fn value(&mut self, schema: &Value, root: &Value, notation: Notation) -> String {
        self.write(root, notation, |rules| rules.value(schema))
    }

    /// A call's arguments in Python's parentheses: by keyword if the schema allows, and else as one object.
    pub(super) fn keywords(&mut self, root: &Value) -> Rule {
        self.begin(root)?;
        let is_plain = schema::assertions(root).all(|keyword| keyword == "type" || WRITTEN.contains(&keyword));
        let names = root["properties"].as_object().into_iter().flat_map(|properties| properties.keys());
        let has_names = is_plain && names.into_iter().all(|name| python::is_keyword(name));
        Ok(self.write(root, Notation::Python, |rules| {
            let by_keyword = has_names.then(|| rules.members(root, true)).flatten();
            by_keyword.unwrap_or_else(|| format!(r#""(" {} ")""#, rules.value(root)))
        }))
    }

    fn write(&mut self, root: &Value, notation: Notation, first: impl FnOnce(&mut JsonRules) -> String) -> String {
        let space = self.define("WHITESPACE", &format!("/{WHITESPACE}/")) + "?";
        let mut rules = JsonRules { notation, lark: self, root, pending: Vec::new(), space };
        let rule = first(&mut rules);
        while let Some((name, schema)) = rules.pending.pop() {
            let body = rules.value(schema);
            rules.lark.add(&name, &body);
        }
        rule
    }

    /// The order to steer towards. It need not count long strings too.
    pub(super) fn preferred_json(&mut self, root: &Value) -> String {
        let mut root = root.clone();
        schema::each_object(&mut root, &mut |object| {
            object.retain(|key, value| !key.ends_with("Length") || value.as_u64().is_none_or(|n| n <= HEAD_CHARACTERS));
        });
        self.ordered_json(root)
    }

    /// As [`Self::value`], but all llguidance's: keys come in the schema's order.
    fn ordered_json(&mut self, schema: Value) -> String {
        self.delegated(schema, json!({"whitespace_pattern": WHITESPACE}))
    }

    fn delegated(&mut self, schema: Value, mut options: Value) -> String {
        let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
        options["json_allow_general_unicode_escapes"] = true.into();
        schema["x-guidance"] = options;
        self.define("json", &format!("%json {schema}"))
    }
}

impl<'a> JsonRules<'a> {
    fn is_delimited(&self) -> bool {
        self.notation == Notation::Delimited
    }

    fn value(&mut self, schema: &Value) -> String {
        if self.lark.spend(0).is_err() {
            return String::new();
        }
        if let Some(body) = self.written(schema) {
            return self.lark.define("value", &body);
        }
        let alone = schema::standalone(schema, self.root, |part| self.lark.spend(part.to_string().len()).is_ok());
        alone.map(|alone| self.lark.ordered_json(alone)).unwrap_or_default()
    }

    /// `None` leaves the schema to llguidance.
    fn written(&mut self, schema: &Value) -> Option<String> {
        let only = |keywords: &[&str]| schema::assertions(schema).all(|keyword| keywords.contains(&keyword));
        if *schema == true || (schema.is_object() && only(&[])) {
            return Some(self.reference("", &ANYTHING));
        }
        schema.as_object()?;
        if only(&["$ref"]) {
            let reference = schema["$ref"].as_str()?;
            return Some(self.reference(reference, schema::target(reference, self.root)?));
        }
        if let Some(choices) = schema::choices(schema, self.root) {
            let rules = choices.iter().filter(|choice| **choice != false).map(|choice| self.value(choice));
            return joined(rules.collect());
        }
        let types = match schema.get("type") {
            None => TYPES.into(),
            Some(Value::Array(types)) => types.iter().map(Value::as_str).collect::<Option<Vec<_>>>()?,
            Some(only) => vec![only.as_str()?],
        };
        if let Some(listed) = schema::listed(schema).filter(|_| only(&["type", "enum"]) || only(&["type", "const"])) {
            return self.listed(listed, &types);
        }
        if !only(&[&["type"][..], &WRITTEN, &BOUNDS].concat()) {
            return None;
        }
        joined(types.into_iter().map(|kind| self.of_type(kind, schema)).collect::<Option<_>>()?)
    }

    /// A referred schema's rule is added later, so a loop of references ends.
    fn reference(&mut self, reference: &str, schema: &'a Value) -> String {
        if !self.lark.references.contains_key(reference) {
            let name = self.lark.declare("reference");
            self.pending.push((name.clone(), schema));
            self.lark.references.insert(reference.to_owned(), name);
        }
        self.lark.references[reference].clone()
    }

    fn listed(&mut self, listed: &[Value], types: &[&str]) -> Option<String> {
        let (texts, others): (Vec<_>, Vec<_>) = listed.iter().partition(|value| value.is_string());
        let mut rules = Vec::new();
        if !texts.is_empty() && types.contains(&"string") {
            let texts: Vec<_> = texts.into_iter().filter_map(Value::as_str).collect();
            let delimited = self.is_delimited().then(|| self.lark.delimited_one_of(&texts)).flatten();
            rules.push(delimited.unwrap_or_else(|| self.lark.one_of(texts.into_iter())));
        }
        let is_allowed = |value: &&Value| {
            types.contains(&schema::type_of(value)) || (schema::is_integer(value) && types.contains(&"integer"))
        };
        let others: Vec<_> = others.into_iter().filter(is_allowed).collect();
        if !others.is_empty() {
            rules.push(self.lark.ordered_json(json!({"enum": others})));
        }
        joined(rules)
    }

    fn of_type(&mut self, kind: &str, schema: &Value) -> Option<String> {
        // The outer `None` is for a count that is no count.
        let count = |keyword| schema.get(keyword).map_or(Some(None), |count| count.as_u64().map(Some));
        let range =
            |least, most| Some((count(least)?.unwrap_or(0), count(most)?)).filter(|(a, b)| b.is_none_or(|b| *a <= b));
        match kind {
            "null" if self.notation != Notation::Json => Some(r#""null" | "None""#.into()),
            "null" => Some(r#""null""#.into()),
            "boolean" if self.notation == Notation::Python => Some(r#""true" | "false" | "True" | "False""#.into()),
            "boolean" => Some(r#""true" | "false""#.into()),
            "integer" | "number" => Some(self.number(kind, schema)),
            "string" => {
                let (least, most) = range("minLength", "maxLength")?;
                let pattern = schema.get("pattern").map_or(Some(None), |pattern| pattern.as_str().map(Some))?;
                match pattern {
                    None if self.is_delimited() => Some(self.lark.delimited_string(least, most)),
                    None if self.notation == Notation::Python && (least, most) == (0, None) => {
                        Some(format!("{} | {}", self.lark.single_quoted(), self.lark.string(0, None, None)?))
                    }
                    // The lexer takes the longest match, so a string that is one lexeme would shut out one in chunks.
                    None if self.lark.size.longest_string > HEAD_CHARACTERS => Some(self.lark.long_string(least, most)),
                    _ => self.lark.string(least, most, pattern),
                }
            }
            "array" => self.array(schema.get("items").unwrap_or(&Value::Bool(true)), range("minItems", "maxItems")?),
            "object" => self.members(schema, false),
            _ => None,
        }
    }

    fn number(&mut self, kind: &str, schema: &Value) -> String {
        let mut bounded: Value =
            BOUNDS.into_iter().filter_map(|name| Some((name, schema.get(name)?.clone()))).collect();
        if bounded == json!({}) {
            let fraction = if kind == "number" { r"(\.[0-9]+)?([eE][+-]?[0-9]+)?" } else { "" };
            return self.lark.define("NUMBER", &format!("/{INTEGER}{fraction}/"));
        }
        // llguidance writes a bounded number without an exponent. One that shrinks it keeps it in any range that reaches
        // zero, and any at all keeps it on its side of zero.
        let bounds = |names: &'static [&str]| names.iter().filter_map(|name| schema[name].as_f64());
        let reaches_zero = bounds(&BOUNDS[..2]).all(|low| low <= 0.0) && bounds(&BOUNDS[2..4]).all(|high| high >= 0.0);
        let exponent = match bounds(&BOUNDS).all(|bound| bound == 0.0) {
            _ if kind == "integer" || schema.get("multipleOf").is_some() || !reaches_zero => "",
            true => "/[eE][+-]?[0-9]{1,2}/?",
            false => "/[eE]-[0-9]{1,2}/?",
        };
        bounded["type"] = kind.into();
        format!("{} {exponent}", self.lark.delegated(bounded, json!({"whitespace_flexible": false})))
    }

    fn array(&mut self, items: &Value, (least, most): (u64, Option<u64>)) -> Option<String> {
        if items.is_array() || *items == false || most == Some(0) {
            return None;
        }
        let (item, space) = (self.value(items), &self.space);
        let more = repeated(&format!(r#"("," {space} {item} {space})"#), least.saturating_sub(1), most.map(|n| n - 1));
        let items = format!("{item} {space} {more}");
        Some(format!(r#""[" {space} ({items}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    /// An object, or the same `by_keyword` as in a call.
    fn members(&mut self, schema: &Value, by_keyword: bool) -> Option<String> {
        let [open, colon, close] = if by_keyword { ["(", "=", ")"] } else { ["{", ":", "}"] }.map(quote);
        let (properties, other) = schema::properties(schema)?;
        let mut items = Items::default();
        for property in &properties {
            match (property.is_required, *property.schema == false) {
                (true, true) => return None,
                (false, true) => {}
                (is_required, false) => {
                    let bare = (by_keyword || self.is_delimited()).then(|| self.lark.bare_key(property.key)).flatten();
                    let key = bare.unwrap_or_else(|| self.lark.one_of([property.key].into_iter()));
                    let list = if is_required { &mut items.required } else { &mut items.optional };
                    list.push(self.member([&key, &colon], property.schema));
                }
            }
        }
        if *other != false {
            let key = match properties.is_empty() {
                _ if by_keyword => self.lark.other_keyword(properties.iter().map(|property| property.key)),
                _ if self.is_delimited() => self.lark.other_bare_key(properties.iter().map(|property| property.key)),
                true => self.lark.string(0, None, None)?,
                false => self.lark.none_of(properties.iter().map(|property| property.key)),
            };
            items.extra = Some(self.member([&key, &colon], other));
        }
        let comma = self.lark.define("comma", &format!(r#""," {}"#, self.space));
        Some(format!("{open} {} {}", self.space, self.lark.any_order(items, &comma, &close)))
    }

    fn member(&mut self, [key, colon]: [&str; 2], schema: &Value) -> String {
        let (value, space) = (self.value(schema), &self.space);
        self.lark.define("member", &format!("{key} {space} {colon} {space} {value} {space}"))
    }
}

fn joined(rules: Vec<String>) -> Option<String> {
    (!rules.is_empty()).then(|| rules.join(" | "))
}
