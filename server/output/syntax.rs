//! How each family of models marks its reasoning and its tool calls. Adding a family means adding a row.

use std::fmt;

use super::Start;
use super::delimited::DELIMITER;
use Piece::{Arguments, Delimited, Keywords, Mark, Maybe, Name, NumberedName, Object, Tagged, Word};

/// The markers of one chat template.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Syntax {
    pub(super) reasoning: Option<Reasoning>,
    pub(super) calls: Option<&'static Calls>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reasoning {
    /// A reply may begin with reasoning between two tags.
    Tags([&'static str; 2]),
    /// Harmony: a reply is several messages, and the header of each says what it is.
    Channels,
}

/// A *block* is `open`, one call or a list of them, and `close`. Whitespace may come before any marker.
#[derive(Debug)]
pub(super) struct Calls {
    pub(super) name: &'static str,
    /// A template has this syntax if it shows any of these.
    pub(super) signs: &'static [&'static str],
    pub(super) open: &'static str,
    /// Empty if nothing marks the end, so that a block is read when the reply is over.
    pub(super) close: &'static str,
    /// What comes before, between and after the calls of a block that may have several.
    pub(super) list: Option<[&'static str; 3]>,
    pub(super) call: &'static [Piece],
    pub(super) bare: Bare,
}

/// How a call is recognised when the model leaves out the markers around its block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bare {
    Never,
    /// The answer begins with a JSON object that names one of the tools.
    Leading,
    /// By the call's own first marker.
    At(&'static str),
}

#[derive(Debug)]
pub(super) enum Piece {
    Mark(&'static str),
    Maybe(&'static [Piece]),
    /// The tool's name.
    Name,
    /// The name, a colon, and the number of the call in its chat.
    NumberedName,
    /// Something that looks like a name and is of no use, such as an id.
    Word,
    /// The arguments, as a JSON object.
    Arguments,
    /// The arguments, as an object with bare keys and delimited strings.
    Delimited,
    /// The arguments, as in a call in Python.
    Keywords,
    /// A JSON object with the `name`, and the arguments under this key.
    Object(&'static str),
    /// The arguments, one by one. A string is written as it is, and any other value as JSON.
    Tagged(Pair),
}

/// One argument: `open`, its key, `middle`, its value, `close`.
#[derive(Debug)]
pub(super) struct Pair {
    pub(super) open: &'static str,
    pub(super) middle: &'static [&'static str],
    /// If the syntax states types, the marker after `middle` for a string, and for any other value.
    pub(super) types: Option<[&'static str; 2]>,
    /// What stands on each side of a value and is no part of it.
    pub(super) padding: &'static str,
    pub(super) close: &'static str,
}

pub(super) mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
}

/// Gemma 4's. They are never part of an answer: the model may think again midway, or close a thought that is not open.
pub(super) const THOUGHT: [&str; 2] = ["<|channel>thought", "<channel|>"];
pub(super) const EMPTY_THOUGHT: &str = "<|channel><channel|>";

const TAGS: [[&str; 2]; 3] = [THOUGHT, ["<think>", "</think>"], ["[THINK]", "[/THINK]"]];

const PLAIN: Calls = Calls { name: "", signs: &[], open: "", close: "", list: None, call: &[], bare: Bare::Never };

const JSON_LIST: Calls = Calls { list: Some(["[", ",", "]"]), call: &[Object("arguments")], ..PLAIN };

const DSML: Calls = Calls {
    name: "DeepSeek V4",
    signs: &["<｜DSML｜tool_calls>"],
    open: "<｜DSML｜tool_calls>",
    close: "</｜DSML｜tool_calls>",
    list: Some(["", "", ""]),
    call: &[
        Mark("<｜DSML｜invoke name=\""),
        Name,
        Mark("\">"),
        Tagged(Pair {
            open: "<｜DSML｜parameter name=\"",
            middle: &["\""],
            types: Some(["string=\"true\">", "string=\"false\">"]),
            padding: "",
            close: "</｜DSML｜parameter>",
        }),
        Mark("</｜DSML｜invoke>"),
    ],
    ..PLAIN
};

const DEEPSEEK: Calls = Calls {
    name: "DeepSeek V3.1",
    signs: &["<｜tool▁calls▁begin｜>"],
    open: "<｜tool▁calls▁begin｜>",
    close: "<｜tool▁calls▁end｜>",
    list: Some(["", "", ""]),
    call: &[Mark("<｜tool▁call▁begin｜>"), Name, Mark("<｜tool▁sep｜>"), Arguments, Mark("<｜tool▁call▁end｜>")],
    ..PLAIN
};

/// What a model is taught whose template has no syntax of its own.
const HERMES: Calls = Calls {
    name: "Hermes JSON",
    signs: &["<tool_call>"],
    open: "<tool_call>",
    close: "</tool_call>",
    call: &[Object("arguments")],
    ..PLAIN
};

/// What models of any family may begin an answer with in place of their own syntax, and the words that it begins with.
pub(super) const UNTAGGED: Calls = Calls {
    signs: &["{", "```json", "```\n{", "<tools>"],
    list: Some(["", "", ""]),
    call: &[
        Maybe(&[Mark("```"), Maybe(&[Mark("json")])]),
        Maybe(&[Mark("<tools>")]),
        Object("arguments"),
        Maybe(&[Mark("</tools>")]),
        Maybe(&[Mark("</tool_call>")]),
        Maybe(&[Mark("```")]),
    ],
    ..PLAIN
};

/// The first row that a template shows a sign of is its syntax, so a row comes before those whose signs it shares.
pub(super) const CALLS: &[Calls] = &[
    Calls {
        name: "Harmony",
        signs: &[harmony::CHANNEL],
        open: "to=",
        call: &[
            Maybe(&[Mark("functions.")]),
            Name,
            Maybe(&[Mark(harmony::CHANNEL), Word]),
            Maybe(&[Mark(harmony::CONSTRAIN), Word]),
            Maybe(&[Mark(" json")]),
            Mark(harmony::MESSAGE),
            Arguments,
        ],
        ..PLAIN
    },
    Calls {
        name: "Gemma 4",
        signs: &["<|tool_call>call:"],
        open: "<|tool_call>",
        close: "<tool_call|>",
        call: &[Mark("call:"), Name, Delimited],
        ..PLAIN
    },
    DSML,
    Calls {
        name: "DeepSeek V3.2",
        signs: &["<｜DSML｜function_calls>"],
        open: "<｜DSML｜function_calls>",
        close: "</｜DSML｜function_calls>",
        ..DSML
    },
    Calls {
        name: "DeepSeek V3",
        signs: &["function<｜tool▁sep｜>"],
        call: &[
            Mark("<｜tool▁call▁begin｜>"),
            Mark("function<｜tool▁sep｜>"),
            Name,
            Mark("```json"),
            Arguments,
            Mark("```"),
            Mark("<｜tool▁call▁end｜>"),
        ],
        ..DEEPSEEK
    },
    DEEPSEEK,
    Calls {
        name: "Kimi K2",
        signs: &["<|tool_calls_section_begin|>"],
        open: "<|tool_calls_section_begin|>",
        close: "<|tool_calls_section_end|>",
        list: Some(["", "", ""]),
        call: &[
            Mark("<|tool_call_begin|>"),
            Maybe(&[Mark("functions.")]),
            NumberedName,
            Mark("<|tool_call_argument_begin|>"),
            Arguments,
            Mark("<|tool_call_end|>"),
        ],
        ..PLAIN
    },
    Calls {
        name: "MiniMax-M2",
        signs: &["<minimax:tool_call>"],
        open: "<minimax:tool_call>",
        close: "</minimax:tool_call>",
        list: Some(["", "", ""]),
        call: &[
            Mark("<invoke name=\""),
            Name,
            Mark("\">"),
            Tagged(Pair {
                open: "<parameter name=\"",
                middle: &["\">"],
                types: None,
                padding: "",
                close: "</parameter>",
            }),
            Mark("</invoke>"),
        ],
        ..PLAIN
    },
    Calls {
        name: "LFM2",
        signs: &["<|tool_call_start|>", "List of tools: "],
        open: "<|tool_call_start|>",
        close: "<|tool_call_end|>",
        call: &[Name, Keywords],
        ..JSON_LIST
    },
    Calls { name: "Nemotron", signs: &["<TOOLCALL>"], open: "<TOOLCALL>", close: "</TOOLCALL>", ..JSON_LIST },
    Calls { name: "Granite 3", signs: &["<|tool_call|>"], open: "<|tool_call|>", ..JSON_LIST },
    Calls {
        name: "Mistral",
        signs: &["[ARGS]"],
        open: "[TOOL_CALLS]",
        call: &[Name, Maybe(&[Mark("[CALL_ID]"), Word]), Maybe(&[Mark("[ARGS]")]), Arguments],
        ..PLAIN
    },
    Calls { name: "Mistral JSON", signs: &["[TOOL_CALLS]"], open: "[TOOL_CALLS]", ..JSON_LIST },
    Calls {
        name: "Qwen3-Coder XML",
        signs: &["<parameter="],
        open: "<tool_call>",
        close: "</tool_call>",
        call: &[
            Mark("<function="),
            Name,
            Mark(">"),
            Tagged(Pair { open: "<parameter=", middle: &[">"], types: None, padding: "\n", close: "</parameter>" }),
            Mark("</function>"),
        ],
        bare: Bare::At("<function="),
        ..PLAIN
    },
    Calls {
        name: "Laguna",
        signs: &["<arg_key>"],
        open: "<tool_call>",
        close: "</tool_call>",
        call: &[
            Name,
            Tagged(Pair {
                open: "<arg_key>",
                middle: &["</arg_key>", "<arg_value>"],
                types: None,
                padding: "",
                close: "</arg_value>",
            }),
        ],
        ..PLAIN
    },
    HERMES,
    Calls {
        name: "Llama 3",
        signs: &[r#"{"name": "probe_tool", "parameters": {"probe_key""#],
        open: "<|python_tag|>",
        list: Some(["", ";", ""]),
        call: &[Object("parameters")],
        bare: Bare::Leading,
        ..PLAIN
    },
];

impl Syntax {
    /// `evidence` is a template's source, and what it writes for a call to `probe_tool` with the argument `probe_key`.
    pub(crate) fn detect(evidence: &str) -> Syntax {
        let tags = TAGS.into_iter().find(|tags| tags.iter().any(|tag| evidence.contains(tag)));
        Syntax {
            reasoning: evidence.contains(harmony::CHANNEL).then_some(Reasoning::Channels).or(tags.map(Reasoning::Tags)),
            calls: CALLS.iter().find(|calls| calls.signs.iter().any(|sign| evidence.contains(sign))),
        }
    }

    pub(crate) fn has_calls(self) -> bool {
        self.calls.is_some()
    }

    /// With a syntax for calls, even if the template has none.
    pub(crate) fn with_calls(self) -> Syntax {
        Syntax { calls: self.calls.or(Some(&HERMES)), ..self }
    }

    /// What a model is made to write, to end its reasoning. In Harmony a call has a header of its own.
    pub(super) fn end_of_reasoning(self, may_call: bool) -> Option<String> {
        use harmony::{CHANNEL, END, MESSAGE, START};
        Some(match self.reasoning? {
            Reasoning::Tags([_, close]) => format!("\n{close}"),
            Reasoning::Channels if may_call => format!("{END}{START}assistant"),
            Reasoning::Channels => format!("{END}{START}assistant{CHANNEL}final{MESSAGE}"),
        })
    }

    pub(crate) fn reasons(self) -> bool {
        self.reasoning.is_some()
    }

    pub(crate) fn start(self, prompt: &str) -> Start {
        match self.reasoning {
            Some(Reasoning::Tags([open, _])) if prompt.trim_end().ends_with(open) => Start::Reasoning,
            Some(Reasoning::Tags([_, close])) if prompt.trim_end().ends_with(close) => Start::Answer,
            _ => Start::Turn,
        }
    }

    /// Everything that the parser must be able to see. Some of it may be control tokens, which print nothing.
    pub(crate) fn markers(self) -> Vec<&'static str> {
        fn collect(pieces: &[Piece], markers: &mut Vec<&'static str>) {
            for piece in pieces {
                match piece {
                    Mark(mark) => markers.push(mark),
                    Maybe(pieces) => collect(pieces, markers),
                    Tagged(pair) => markers.extend([pair.open, pair.close].iter().chain(pair.middle)),
                    Delimited => markers.push(DELIMITER),
                    Name | NumberedName | Word | Arguments | Keywords | Object(_) => {}
                }
            }
        }
        let mut markers = match self.reasoning {
            Some(Reasoning::Tags(tags)) => tags.to_vec(),
            Some(Reasoning::Channels) => vec![harmony::START, harmony::END],
            None => Vec::new(),
        };
        if let Some(calls) = self.calls {
            markers.extend([calls.open, calls.close]);
            collect(calls.call, &mut markers);
        }
        markers
    }
}

impl fmt::Display for Syntax {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let reasoning = match self.reasoning {
            Some(Reasoning::Tags([open, _])) => open,
            Some(Reasoning::Channels) => "Harmony",
            None => "none",
        };
        write!(f, "tool calls: {}; reasoning: {reasoning}", self.calls.map_or("none", |calls| calls.name))
    }
}
