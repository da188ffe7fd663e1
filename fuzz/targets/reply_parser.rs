//! Any reply, in any syntax, is parsed alike whole and in pieces, and its calls' arguments are JSON objects.
//!
//! The first byte chooses the syntax, the second where the prompt left off, and the third the pieces' length. A later
//! byte from 0x80 up stands for one of the syntax's markers.

#![no_main]

// The parser is private to the server, so it is compiled into this target.
#[allow(unused)]
#[path = "../../server/chat/reply/mod.rs"]
mod reply;

use reply::{OutputOptions, OutputFormat, Parser, Delta, Start, Syntax};
use serde_json::json;

/// What a template shows of each syntax.
const SIGNS: [&str; 11] = [
    "<tool_call><think>",
    "<tool_call><parameter=<think>",
    "<tool_call><arg_key><think>",
    r#"{"name": "probe_tool", "parameters": {"probe_key""#,
    "[TOOL_CALLS]",
    "[TOOL_CALLS][ARGS][THINK]",
    "<|channel|>",
    "<｜tool▁calls▁begin｜>function<｜tool▁sep｜><think>",
    "<｜tool▁calls▁begin｜>",
    "<｜DSML｜function_calls>",
    "<｜DSML｜tool_calls><think>",
];
const WORDS: [&str; 6] = ["é", "😸", "write", r#"{"name": "write", "arguments": {}}"#, " to=functions.", "commentary"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[syntax, start, length], rest)) = bytes.split_first_chunk() else { return };
    let syntax = Syntax::detect(SIGNS[usize::from(syntax) % SIGNS.len()]);
    let words = [syntax.markers(), WORDS.into()].concat();
    let spell = |byte: &u8| match byte.is_ascii() {
        true => char::from(*byte).to_string(),
        false => words[usize::from(*byte) % words.len()].to_owned(),
    };
    let reply: Vec<char> = rest.iter().map(spell).collect::<String>().chars().collect();

    let properties = json!({"a": {"type": "string"}, "b": {"type": ["integer", "null"]}, "c": {"type": "array"}});
    let tools = vec![json!({"function": {"name": "write", "parameters": {"properties": properties}}})];
    let demands = OutputOptions { single_call: start & 4 != 0, inline_reasoning: start & 8 != 0, ..OutputOptions::default() };
    let start = syntax.start(["", "<think>", "</think>", "<|message|>"][usize::from(start & 3)]);
    let expected = OutputFormat::new(syntax, if length > 250 { Start::Text } else { start }, tools, demands);
    let parse = |length: usize| {
        let (mut parser, mut delta) = (Parser::new(expected.clone()), Delta::default());
        reply.chunks(length).for_each(|piece| parser.push(&String::from_iter(piece), &mut delta));
        let warnings = parser.finish(&mut delta).to_vec();
        let calls = delta.calls.into_iter().map(|call| (call.name, call.arguments.get().to_owned()));
        (delta.reasoning, delta.text, calls.collect::<Vec<_>>(), warnings)
    };
    let whole = parse(usize::MAX);
    assert_eq!(parse(1 + usize::from(length % 8)), whole);
    assert!(whole.2.iter().all(|(_, arguments)| arguments.starts_with('{')));
});
