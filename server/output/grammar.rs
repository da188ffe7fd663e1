//! Writes the grammar, in llguidance's Lark, of the replies that meet a request's demands.
//!
//! It describes the text that the parser sees, so a marker is the same to it whether one token spells it or several.
//! Reasoning stays free, and the constraint begins after it.

use serde_json::{Value, json};

use self::GrammarError::Unenforceable;
use super::call::ends_name;
use super::json::Notation;
use super::lark::{Lark, Rule, mark, quote, without};
use super::limits::{MAX_WIDTH, within};
use super::syntax::{Bare, Calls, Piece, Reasoning, harmony};
use super::{OutputFormat, Start, Tool, ToolChoice};
use crate::allowance::work::Interrupted;

const TERMINALS: &str = "SPACE: /[ \\n]{1,4}/\nTEXT: /(?s:.*)/\nWORD: /[a-zA-Z0-9]{1,12}/\n";
/// llguidance takes quadratic time to put an object's keys in order.
const MAX_ORDERED_KEYS: usize = 500;

pub(crate) struct Grammar {
    pub(crate) whole: String,
    /// If reasoning is optional, the replies without any. A model that has to be steered is kept to these, because one
    /// that was pushed into reasoning, and was never trained to, does not find its way out.
    pub(crate) direct: Option<String>,
    /// If the answer is JSON, the replies whose keys are in the schema's order. A model that has to be steered is
    /// steered towards these, since that order often puts the working before the result.
    pub(crate) ordered: Option<String>,
    /// How many levels of a schema its compiler may have to descend.
    pub(crate) depth: usize,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum GrammarError {
    /// Why a demand cannot be met.
    #[error("{0}")]
    Unenforceable(String),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

impl OutputFormat {
    /// The grammar, if the request asks for anything that needs one.
    pub(crate) fn grammar(&self) -> Result<Option<Grammar>, GrammarError> {
        let (forces_call, schema) = (self.options.tool_choice != ToolChoice::Auto, &self.options.schema);
        if !self.needs_grammar() {
            return Ok(None);
        }
        if self.start == Start::Text {
            return Err(Unenforceable("the reply continues a message".into()));
        }
        let has_tool = match &self.options.tool_choice {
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
        let mut rules = ReplyRules { format: self, lark: Lark::default() };
        let calls = self.calls().map(|syntax| rules.calls(syntax, !forces_call && schema.is_none())).transpose()?;
        let schema = schema.as_ref().filter(|_| !forces_call).map(|schema| &schema.value);
        let reasoning = rules.reasoning();
        let mut in_order = rules.lark.clone();
        let json = schema.map(|schema| rules.held_text(schema)).transpose()?;
        rules.lark.spend(0)?;
        let has_order = (1..=MAX_ORDERED_KEYS).contains(&rules.lark.size.most_properties);
        let ordered = schema.filter(|schema| has_order && !schema.is_string());
        let ordered = ordered.map(|schema| format!("SPACE? {}", in_order.preferred_json(schema)));
        let start = |lark: &Lark, reasoning: &str, json: Option<&str>| {
            let answers = Vec::from_iter(calls.clone().into_iter().chain(json.map(|json| rules.answer(json))));
            format!("start: {reasoning} ({})\n{TERMINALS}{}", answers.join(" | "), lark.text)
        };
        let is_optional = self.start == Start::Turn && matches!(self.syntax.reasoning, Some(Reasoning::Tags(_)));
        Ok(Some(Grammar {
            whole: start(&rules.lark, &reasoning, json.as_deref()),
            direct: is_optional.then(|| start(&rules.lark, "", json.as_deref())),
            ordered: ordered.map(|json| start(&in_order, &reasoning, Some(&json))),
            depth: rules.lark.depth,
        }))
    }

    /// The request's field to blame if there can be no grammar.
    pub(crate) fn demanding_field(&self) -> &'static str {
        match (&self.options.tool_choice, &self.options.schema) {
            (ToolChoice::Auto, Some(schema)) => schema.field,
            (ToolChoice::Auto, None) => "tools",
            _ => "tool_choice",
        }
    }
}

struct ReplyRules<'a> {
    format: &'a OutputFormat,
    lark: Lark,
}

impl ReplyRules<'_> {
    fn has_channels(&self) -> bool {
        self.format.syntax.reasoning == Some(Reasoning::Channels)
    }

    fn reasoning(&mut self) -> String {
        use harmony::{CHANNEL, END, MESSAGE, START};
        match (self.format.syntax.reasoning, self.format.start) {
            (Some(Reasoning::Tags([_, close])), Start::Reasoning) => self.lark.through(close),
            (Some(Reasoning::Tags([open, close])), Start::Turn) => {
                format!("({} {})?", mark(open), self.lark.through(close))
            }
            (Some(Reasoning::Channels), _) => {
                format!(r#"("{CHANNEL}" "analysis" "{MESSAGE}" {} "{START}assistant")?"#, self.lark.through(END))
            }
            _ => String::new(),
        }
    }

    /// Whitespace may set it apart from the reasoning, and may come before JSON in any case.
    fn held_text(&mut self, schema: &Value) -> Rule {
        let follows_tags = matches!(self.format.syntax.reasoning, Some(Reasoning::Tags(_)));
        Ok(match schema.as_str() {
            Some(gbnf) => format!("{} {}", if follows_tags { "SPACE?" } else { "" }, self.lark.gbnf(gbnf)?),
            None => format!("SPACE? {}", self.lark.whole_json(schema)?),
        })
    }

    fn answer(&self, json: &str) -> String {
        use harmony::{CHANNEL, CONSTRAIN, MESSAGE};
        let header = format!(r#""{CHANNEL}" "final" ({} ("json" | "JSON"))? "{MESSAGE}""#, mark(CONSTRAIN));
        format!("{} {json}", if self.has_channels() { &header } else { "" })
    }

    /// Blocks of calls. If `optional`, there may be text before them, or instead.
    fn calls(&mut self, syntax: &Calls, optional: bool) -> Rule {
        let options = &self.format.options;
        let named = if let ToolChoice::Named(name) = &options.tool_choice { Some(name) } else { None };
        let mut calls = Vec::new();
        for tool in self.format.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name)) {
            within(calls.len() + 1, MAX_WIDTH, "tools")?;
            calls.push(self.pieces(syntax.call, tool)?);
        }
        let call = self.lark.define("call", &calls.join(" | "));
        let single = options.single_call || named.is_some() || self.has_channels();
        let list = match syntax.list {
            Some([before, _, after]) if single => format!("{} {call} {}", mark(before), mark(after)),
            Some([before, between, after]) => {
                format!("{} {call} ({} SPACE? {call})* {}", mark(before), mark(between), mark(after))
            }
            None => call,
        };
        let block = self.lark.define("block", &format!("{list} {}", mark(syntax.close)));
        let open = mark(syntax.open);
        let more = if single || syntax.list.is_some() { String::new() } else { format!("({open} {block})*") };
        let blocks = self.lark.define("blocks", &format!("{block} {more} SPACE?"));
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
        let remark = format!(r#""{CHANNEL}" "commentary" "{MESSAGE}" {} "{START}assistant""#, self.lark.through(END));
        format!(r#"({remark})? ({call} | "{CHANNEL}" "final" {})"#, self.lark.define("FREE", &without(&[END, START])))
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
        if let Some(Reasoning::Tags([tag, _])) = self.format.syntax.reasoning {
            text += &format!(r" & ~({} TEXT)", quote(tag));
        }
        let text = self.lark.define("FREE", &text);
        format!("{text}? | {} {blocks}", self.lark.define("FREE", &format!("{text} {}", quote(syntax.open))))
    }

    fn pieces(&mut self, pieces: &[Piece], tool: &Tool) -> Rule {
        let mut rules = Vec::new();
        for piece in pieces {
            rules.push(match piece {
                Piece::Mark(text) => mark(text),
                Piece::Maybe(pieces) => format!("({})?", self.pieces(pieces, tool)?),
                Piece::Name | Piece::NumberedName if tool.name.contains(ends_name) => {
                    return Err(Unenforceable(format!("this model cannot write the name {:?}", tool.name)));
                }
                Piece::Name => quote(&tool.name),
                Piece::NumberedName => format!("{} /[0-9]{{1,4}}/", quote(&format!("{}:", tool.name))),
                Piece::Keywords => self.lark.keywords(&self.parameters(tool))?,
                Piece::Word => "WORD".into(),
                Piece::Arguments => format!("SPACE? {}", self.lark.whole_json(&self.parameters(tool))?),
                Piece::Delimited => self.lark.whole_value(&self.parameters(tool), Notation::Delimited)?,
                Piece::Object(key) => {
                    let head = ["{", "\"name\"", ":", &quote(&tool.name), ",", &quote(key), ":"].map(mark).join(" ");
                    // Mistral's models may give a call an id.
                    let id = format!(r#"({} SPACE? /"\w{{1,16}}"/)?"#, [",", "\"id\"", ":"].map(mark).join(" "));
                    format!("{head} SPACE? {} {id} {}", self.lark.whole_json(&self.parameters(tool))?, mark("}"))
                }
                Piece::Tagged(pair) => self.lark.pairs(pair, &self.parameters(tool))?,
            });
        }
        Ok(rules.join(" "))
    }

    /// The schema to hold a tool's arguments to. A tool that the model chooses freely and is not strict has none.
    fn parameters(&self, tool: &Tool) -> Value {
        let is_free = self.format.options.tool_choice == ToolChoice::Auto && !tool.strict;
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
}
