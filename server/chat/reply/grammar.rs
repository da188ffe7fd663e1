//! Writes the grammar, in llguidance's Lark, of the replies that meet a request's demands.
//!
//! It describes the text that the parser sees, so a marker is the same to it whether one token spells it or several.
//! Reasoning stays free, and the constraint begins after it.

use serde_json::{Value, json};

use super::call::ends_name;
use super::syntax::{Bare, Calls, Pair, Piece, Reasoning, harmony};
use super::{Expected, Start, Tool, ToolChoice, schema};

/// Whitespace is bounded everywhere, because a model that is forced off its path tends to fill the window with it.
const JSON_SPACE: &str = r"[ \t\r\n]{1,40}";
const TERMINALS: &str = "SPACE: /[ \\n]{1,4}/\nTEXT: /(?s:.*)/\nWORD: /[a-zA-Z0-9]{1,12}/\n";

/// Why a demand cannot be met.
#[derive(Debug)]
pub(crate) struct Unenforceable(pub(crate) String);

pub(crate) struct Grammar {
    pub(crate) whole: String,
    /// If reasoning is optional, the replies without any. A model that has to be steered is kept to these, because one
    /// that was pushed into reasoning, and was never trained to, does not find its way out.
    pub(crate) direct: Option<String>,
}

type Rule = Result<String, Unenforceable>;

impl Expected {
    /// The grammar, if the request asks for anything that needs one.
    pub(crate) fn grammar(&self) -> Result<Option<Grammar>, Unenforceable> {
        let (forces_call, schema) = (self.demands.tool_choice != ToolChoice::Auto, &self.demands.schema);
        if !forces_call && schema.is_none() && !self.tools.iter().any(|tool| tool.strict) {
            return Ok(None);
        }
        if self.start == Start::Text {
            return Err(Unenforceable("the reply continues a message".into()));
        }
        let has_tool = match &self.demands.tool_choice {
            ToolChoice::Auto => true,
            ToolChoice::Required => !self.tools.is_empty(),
            ToolChoice::Named(name) => self.tool(name).is_some(),
        };
        if !has_tool {
            return Err(Unenforceable("it asks for a tool that is not among `tools`".into()));
        }
        if self.misses_calls() {
            return Err(Unenforceable("the chat template writes tool calls in a syntax that is not known".into()));
        }
        let mut lark = Lark { expected: self, text: TERMINALS.into(), rules: 0 };
        let calls = self.calls().map(|syntax| lark.calls(syntax, !forces_call && schema.is_none())).transpose()?;
        let json = schema.as_ref().filter(|_| !forces_call).map(|schema| lark.answer(&schema.value));
        let answers = Vec::from_iter(calls.into_iter().chain(json)).join(" | ");
        let reasoning = lark.reasoning();
        let start = |reasoning: &str| format!("start: {reasoning} ({answers})\n{}", lark.text);
        let is_optional = self.start == Start::Turn && matches!(self.syntax.reasoning, Some(Reasoning::Tags(_)));
        Ok(Some(Grammar { whole: start(&reasoning), direct: is_optional.then(|| start("")) }))
    }

    /// The request's field to blame if there can be no grammar.
    pub(crate) fn demanding_field(&self) -> &'static str {
        match (&self.demands.tool_choice, &self.demands.schema) {
            (ToolChoice::Auto, Some(schema)) => schema.field,
            (ToolChoice::Auto, None) => "tools",
            _ => "tool_choice",
        }
    }
}

struct Lark<'a> {
    expected: &'a Expected,
    text: String,
    rules: usize,
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

fn mark(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("SPACE? {}", quote(text)) }
}

/// Any text in which none of `markers` occurs.
fn without(markers: &[&str]) -> String {
    let markers: Vec<_> = markers.iter().map(|marker| quote(marker)).collect();
    format!("(TEXT & ~(TEXT ({}) TEXT))", markers.join(" | "))
}

impl Lark<'_> {
    /// Adds a rule and gives its name. A name in capitals makes it a single lexeme.
    fn define(&mut self, kind: &str, body: &str) -> String {
        self.rules += 1;
        self.text += &format!("{kind}_{}: {body}\n", self.rules);
        format!("{kind}_{}", self.rules)
    }

    /// Any text up to and including the first `marker`.
    fn through(&mut self, marker: &str) -> String {
        self.rules += 1;
        self.text += &format!("through_{}[lazy]: TEXT {}\n", self.rules, quote(marker));
        format!("through_{}", self.rules)
    }

    fn json(&mut self, schema: &Value) -> String {
        let mut schema = if *schema == true { json!({}) } else { schema.clone() };
        if let Some(keywords) = schema.as_object_mut() {
            keywords.insert("x-guidance".into(), json!({"whitespace_pattern": JSON_SPACE}));
        }
        self.define("json", &format!("%json {schema}"))
    }

    fn has_channels(&self) -> bool {
        self.expected.syntax.reasoning == Some(Reasoning::Channels)
    }

    fn reasoning(&mut self) -> String {
        use harmony::{CHANNEL, END, MESSAGE, START};
        match (self.expected.syntax.reasoning, self.expected.start) {
            (Some(Reasoning::Tags([_, close])), Start::Reasoning) => self.through(close),
            (Some(Reasoning::Tags([open, close])), Start::Turn) => format!("({} {})?", mark(open), self.through(close)),
            (Some(Reasoning::Channels), _) => {
                format!(r#"("{CHANNEL}" "analysis" "{MESSAGE}" {} "{START}assistant")?"#, self.through(END))
            }
            _ => String::new(),
        }
    }

    fn answer(&mut self, schema: &Value) -> String {
        use harmony::{CHANNEL, CONSTRAIN, MESSAGE};
        let header = format!(r#""{CHANNEL}" "final" ({} ("json" | "JSON"))? "{MESSAGE}""#, mark(CONSTRAIN));
        format!("{} SPACE? {}", if self.has_channels() { &header } else { "" }, self.json(schema))
    }

    /// Blocks of calls. If `optional`, there may be text before them, or instead.
    fn calls(&mut self, syntax: &Calls, optional: bool) -> Rule {
        let demands = &self.expected.demands;
        let named = if let ToolChoice::Named(name) = &demands.tool_choice { Some(name) } else { None };
        let mut calls = Vec::new();
        for tool in self.expected.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name)) {
            calls.push(self.pieces(syntax.call, tool)?);
        }
        let call = self.define("call", &calls.join(" | "));
        let single = demands.single_call || named.is_some() || self.has_channels();
        let list = match syntax.list {
            Some([before, _, after]) if single => format!("{} {call} {}", mark(before), mark(after)),
            Some([before, between, after]) => {
                format!("{} {call} ({} {call})* {}", mark(before), mark(between), mark(after))
            }
            None => call,
        };
        let block = self.define("block", &format!("{list} {}", mark(syntax.close)));
        let open = mark(syntax.open);
        let more = if single || syntax.list.is_some() { String::new() } else { format!("({open} {block})*") };
        let blocks = self.define("blocks", &format!("{block} {more} SPACE?"));
        if self.has_channels() {
            return Ok(self.messages(&format!("{open} {blocks}"), optional));
        }
        let opened = if optional { self.text_or(&blocks, syntax) } else { format!("{open} {blocks}") };
        Ok(if syntax.bare == Bare::Leading { format!("{opened} | {blocks}") } else { opened })
    }

    /// The Harmony message with a call. If `optional`, a remark may come before it, or an answer instead.
    fn messages(&mut self, call: &str, optional: bool) -> String {
        use harmony::{CHANNEL, END, MESSAGE, START};
        let call = format!(r#"("{CHANNEL}" "commentary")? {call}"#);
        if !optional {
            return call;
        }
        let remark = format!(r#""{CHANNEL}" "commentary" "{MESSAGE}" {} "{START}assistant""#, self.through(END));
        format!(r#"({remark})? ({call} | "{CHANNEL}" "final" {})"#, self.define("FREE", &without(&[END, START])))
    }

    /// Free text that can open a call only by going on to `blocks`. It is a single lexeme either way, so that nothing
    /// has to guess where it ends.
    fn text_or(&mut self, blocks: &str, syntax: &Calls) -> String {
        let mut text = match syntax.bare {
            Bare::At(first) => without(&[syntax.open, first]),
            Bare::Leading => without(&[syntax.open]) + r" & ~/\s*\{(?s:.*)/",
            Bare::Never => without(&[syntax.open]),
        };
        // Reasoning may mention a marker, so it must not be taken for the text.
        if let Some(Reasoning::Tags([tag, _])) = self.expected.syntax.reasoning {
            text += &format!(r" & ~({} TEXT)", quote(tag));
        }
        let text = self.define("FREE", &text);
        format!("{text}? | {} {blocks}", self.define("FREE", &format!("{text} {}", quote(syntax.open))))
    }

    fn pieces(&mut self, pieces: &[Piece], tool: &Tool) -> Rule {
        let mut rules = Vec::new();
        for piece in pieces {
            rules.push(match piece {
                Piece::Mark(text) => mark(text),
                Piece::Maybe(pieces) => format!("({})?", self.pieces(pieces, tool)?),
                Piece::Name if tool.name.contains(ends_name) => {
                    return Err(Unenforceable(format!("this model cannot write the name {:?}", tool.name)));
                }
                Piece::Name => quote(&tool.name),
                Piece::Word => "WORD".into(),
                Piece::Arguments => format!("SPACE? {}", self.json(&self.parameters(tool))),
                Piece::Object(key) => {
                    let head = ["{", "\"name\"", ":", &quote(&tool.name), ",", &quote(key), ":"].map(mark).join(" ");
                    // Mistral's models may give a call an id.
                    let id = format!(r#"({} SPACE? /"\w{{1,16}}"/)?"#, [",", "\"id\"", ":"].map(mark).join(" "));
                    format!("{head} SPACE? {} {id} {}", self.json(&self.parameters(tool)), mark("}"))
                }
                Piece::Tagged(pair) => self.pairs(pair, &self.parameters(tool))?,
            });
        }
        Ok(rules.join(" "))
    }

    /// The schema to hold a tool's arguments to. A tool that the model chooses freely and is not strict has none.
    fn parameters(&self, tool: &Tool) -> Value {
        let is_free = self.expected.demands.tool_choice == ToolChoice::Auto && !tool.strict;
        let mut schema = match &tool.parameters {
            Value::Object(_) if is_free => json!({}),
            Value::Object(_) => tool.parameters.clone(),
            _ => json!({"properties": {}}),
        };
        schema["type"] = "object".into();
        // A schema allows any other key unless it says otherwise, but no tool has a use for one.
        if schema.get("properties").is_some() && schema.get("additionalProperties").is_none() {
            let lists = |key: &Value| key.as_str().is_some_and(|key| schema["properties"].get(key).is_some());
            if schema["required"].as_array().is_none_or(|required| required.iter().all(lists)) {
                schema["additionalProperties"] = false.into();
            }
        }
        schema
    }

    /// Tagged arguments, in the schema's order.
    fn pairs(&mut self, pair: &Pair, parameters: &Value) -> Rule {
        if let Some(keyword) =
            schema::other_keyword(parameters, &["type", "properties", "required", "additionalProperties"])
        {
            return Err(untaggable(keyword));
        }
        let middle = quote(pair.middle[0])
            + &pair.middle[1..].iter().map(|text| " ".to_owned() + &mark(text)).collect::<String>();
        let required: Vec<_> =
            parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let (listed, anything) = (parameters["properties"].as_object(), json!({}));
        let other = parameters.get("additionalProperties").unwrap_or(&anything);
        let unlisted = required.iter().filter(|key| listed.is_none_or(|listed| !listed.contains_key(**key)));
        let keys = listed.into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
        let mut rules = Vec::new();
        for (key, schema) in keys.chain(unlisted.map(|&key| (key, other))) {
            let rule =
                format!("({} {} {middle} {})", mark(pair.open), quote(key), self.value(pair, schema, parameters)?);
            rules.push(if required.contains(&key) { rule } else { rule + "?" });
        }
        if rules.is_empty() && *other != false {
            let value = self.value(pair, other, parameters)?;
            rules.push(format!(r#"({} /[^<>"\n]{{1,64}}/ {middle} {value})*"#, mark(pair.open)));
        }
        Ok(rules.join(" "))
    }

    /// One tagged value and its closing marker.
    fn value(&mut self, pair: &Pair, schema: &Value, root: &Value) -> Rule {
        let [string, other] = pair.types.unwrap_or_default().map(mark);
        let (padding, close) = (quote(pair.padding), quote(pair.close));
        let mut rules = Vec::new();
        let mut alternatives = schema::alternatives(schema, root);
        if alternatives.iter().any(|schema| schema::other_keyword(schema, &[]).is_none() && *schema != false) {
            alternatives = vec![json!({"type": "string"})];
            alternatives.extend(pair.types.map(|_| json!({})));
        }
        for mut schema in alternatives {
            if schema["type"] == "string" {
                let text = self.define("STRING", &format!("{padding} ({}) {padding} {close}", text(pair, &schema)?));
                rules.push(format!("{string} {text}"));
                continue;
            }
            if schema.get("type").is_none() && pair.types.is_none() {
                return Err(untaggable(schema::other_keyword(&schema, &[]).unwrap_or("false")));
            }
            for (name, definitions) in ["$defs", "definitions"].map(|name| (name, root.get(name))) {
                if let Some((keywords, definitions)) = schema.as_object_mut().zip(definitions) {
                    keywords.insert(name.into(), definitions.clone());
                }
            }
            let padding = if pair.padding.is_empty() { "" } else { &padding };
            // Templates that print past arguments as Python does teach the model its spellings.
            let python =
                match schema["type"].as_str().filter(|_| pair.types.is_none() && schema::listed(&schema).is_none()) {
                    Some("boolean") => r#"| "True" | "False""#,
                    Some("null") => r#"| "None""#,
                    _ => "",
                };
            rules.push(format!("{other} {padding} ({} {python}) {}", self.json(&schema), mark(pair.close)));
        }
        Ok(format!("({})", rules.join(" | ")))
    }
}

/// The strings that a schema allows, written without quotes.
fn text(pair: &Pair, schema: &Value) -> Rule {
    if let Some(keyword) = schema::other_keyword(schema, &["type", "enum", "const", "minLength", "maxLength"]) {
        return Err(untaggable(keyword));
    }
    if let Some(listed) = schema::listed(schema) {
        return Ok(Vec::from_iter(listed.iter().filter_map(Value::as_str).map(quote)).join(" | "));
    }
    let length = |keyword: &str| schema[keyword].as_u64().map(|length| length.to_string());
    let (least, most) = (length("minLength").unwrap_or("0".into()), length("maxLength").unwrap_or_default());
    Ok(format!("/(?s:.{{{least},{most}}})/ & {}", without(&[pair.open, pair.close])))
}

fn untaggable(keyword: &str) -> Unenforceable {
    Unenforceable(format!("this model writes arguments as tags, in which `{keyword}` is not supported"))
}
