//! Any reply, in any syntax, is parsed alike whole and in pieces, and its calls' arguments are JSON objects.

use serde_json::json;

use super::{Dice, SIGNS};
use crate::output::{Delta, OutputFormat, OutputOptions, Parser, Start, Syntax};

const WORDS: [&str; 6] = ["é", "😸", "write", r#"{"name": "write", "arguments": {}}"#, " to=functions.", "commentary"];

/// After a few choices, the bytes are the reply. One from 0x80 up stands for a marker of the syntax.
pub fn reply_parser(bytes: &[u8]) -> bool {
    let mut dice = Dice(bytes);
    let syntax = Syntax::detect(SIGNS[dice.below(SIGNS.len())]);
    let starts = ["", "<think>", "</think>", "<|message|>"].map(|ending| syntax.start(ending));
    let start = *dice.pick(&[&starts[..], &[Start::Text]].concat());
    let (flags, piece_length) = (dice.below(4), 1 + dice.below(8));
    let words = [syntax.markers(), WORDS.into()].concat();
    let spell = |byte: &u8| match byte.is_ascii() {
        true => char::from(*byte).to_string(),
        false => words[usize::from(*byte) % words.len()].to_owned(),
    };
    let reply: Vec<char> = dice.0.iter().map(spell).collect::<String>().chars().collect();

    let properties = json!({"a": {"type": "string"}, "b": {"type": ["integer", "null"]}, "c": {"type": "array"}});
    let tools = vec![json!({"function": {"name": "write", "parameters": {"properties": properties}}})];
    let options =
        OutputOptions { single_call: flags & 1 != 0, inline_reasoning: flags & 2 != 0, ..OutputOptions::default() };
    let format = OutputFormat::new(syntax, start, tools, options);
    let parse = |length: usize| {
        let (mut parser, mut delta) = (Parser::new(format.clone()), Delta::default());
        reply.chunks(length).for_each(|piece| parser.push(&String::from_iter(piece), &mut delta));
        parser.finish(&mut delta);
        let calls = delta.calls.into_iter().map(|call| (call.name, call.arguments));
        (delta.reasoning, delta.text, calls.collect::<Vec<_>>(), parser.warnings().to_vec())
    };
    let whole = parse(usize::MAX);
    assert_eq!(parse(piece_length), whole);
    assert!(whole.2.iter().all(|(_, arguments)| arguments.starts_with('{')));
    whole.3.is_empty()
}
