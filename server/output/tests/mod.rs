//! Every syntax on a reply as its models write it: parsed in any split, and matched against its own grammar.

mod delimited;
mod gbnf;
mod grammar;
mod json;
mod limits;
mod parsing;
mod python;
mod repairs;

use candor_models::Token;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::json;

use super::*;
use crate::engine::{Constraint, GrammarCompiler};

/// A syntax's name, a sign of it, and a reply that calls `write` and then, if the model can, `now`.
const REPLIES: [(&str, &str, &str); 19] = [
    (
        "Kimi K2",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.write:0<|tool_call_argument_begin|>ARGS<|tool_call_end|>\
         <|tool_call_begin|>functions.now:12<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "MiniMax-M2",
        "<minimax:tool_call>",
        "<minimax:tool_call>\n<invoke name=\"write\">\n<parameter name=\"text\">TEXT</parameter>\n\
         <parameter name=\"mode\">644</parameter>\n<parameter name=\"lines\">[1, 2]</parameter>\n</invoke>\n\
         <invoke name=\"now\">\n</invoke>\n</minimax:tool_call>",
    ),
    ("LFM2", LFM, "<|tool_call_start|>[write(text=QUOTED, mode=\"644\", lines=[1, 2]), now()]<|tool_call_end|>"),
    (
        "Nemotron",
        "<TOOLCALL>",
        r#"<TOOLCALL>[{"name": "write", "arguments": ARGS}, {"name": "now", "arguments": {}}]</TOOLCALL>"#,
    ),
    (
        "Granite 3",
        "<|tool_call|>",
        r#"<|tool_call|>[{"name": "write", "arguments": ARGS}, {"name": "now", "arguments": {}}]"#,
    ),
    (
        "Gemma 4",
        GEMMA,
        "<|tool_call>call:write{lines:[1,2],mode:<|\"|>644<|\"|>,text:<|\"|>TEXT<|\"|>}<tool_call|>\
         <|tool_call>call:now{}<tool_call|>",
    ),
    (
        "Hermes JSON",
        "<tool_call>",
        "<tool_call>\n{\"name\": \"write\", \"arguments\": ARGS}\n</tool_call>\n\
         <tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>",
    ),
    (
        "Qwen3-Coder XML",
        "<tool_call><parameter=",
        "<tool_call>\n<function=write>\n<parameter=text>\nTEXT\n</parameter>\n<parameter=mode>\n644\n</parameter>\n\
         <parameter=lines>\n[1, 2]\n</parameter>\n</function>\n</tool_call>\n\
         <tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    (
        "Laguna",
        "<tool_call><arg_key>",
        "<tool_call>write\n<arg_key>text</arg_key>\n<arg_value>TEXT</arg_value>\n<arg_key>mode</arg_key>\n\
         <arg_value>644</arg_value>\n<arg_key>lines</arg_key><arg_value>[1, 2]</arg_value>\n</tool_call>\n\
         <tool_call>now</tool_call>\n",
    ),
    ("Llama 3", LLAMA, r#"{"name": "write", "parameters": ARGS}; {"name": "now", "parameters": {}}"#),
    ("Llama 3", LLAMA, r#"<|python_tag|>{"name": "write", "parameters": ARGS}"#),
    (
        "Mistral JSON",
        "[TOOL_CALLS]",
        r#"[TOOL_CALLS][{"name": "write", "arguments": ARGS}, {"name": "now", "arguments": {}}]"#,
    ),
    ("Mistral", "[TOOL_CALLS][ARGS]", "[TOOL_CALLS]write[ARGS]ARGS[TOOL_CALLS]now[CALL_ID]a1B2c3D4e[ARGS]{}"),
    ("Harmony", "<|channel|>", "<|channel|>commentary to=functions.write <|constrain|>json<|message|>ARGS"),
    ("Harmony", "<|channel|>", " to=functions.write<|channel|>commentary json<|message|>ARGS"),
    (
        "DeepSeek V3",
        "<｜tool▁calls▁begin｜>function<｜tool▁sep｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>write\n```json\nARGS\n```<｜tool▁call▁end｜>\n\
         <｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "DeepSeek V3.1",
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>ARGS<｜tool▁call▁end｜>\
         <｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    ("DeepSeek V3.2", "<｜DSML｜function_calls>", "<｜DSML｜function_calls>\nINVOKE\n</｜DSML｜function_calls>"),
    (
        "DeepSeek V4",
        "<｜DSML｜tool_calls>",
        "\n\n<｜DSML｜tool_calls>\nINVOKE\n<｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ),
];
const GEMMA: &str = "<|tool_call>call:<channel|>";
const LFM: &str = "List of tools: ";
const LLAMA: &str = r#"{"name": "probe_tool", "parameters": {"probe_key""#;
const INVOKE: &str = "<｜DSML｜invoke name=\"write\">\n\
    <｜DSML｜parameter name=\"text\" string=\"true\">TEXT</｜DSML｜parameter>\n\
    <｜DSML｜parameter name=\"mode\" string=\"true\">644</｜DSML｜parameter>\n\
    <｜DSML｜parameter name=\"lines\" string=\"false\">[1, 2]</｜DSML｜parameter>\n</｜DSML｜invoke>";
/// An argument with edges of whitespace, and markers that must not end its call.
const TEXT: &str = "  a<b & \"é\" </tool_call> [TOOL_CALLS] <|end|> </think> <｜tool▁calls▁end｜>\n";
const END: Token = 256;

fn arguments() -> Value {
    json!({"text": TEXT, "mode": "644", "lines": [1, 2]})
}

fn tools(strict: bool) -> Vec<Value> {
    let properties = json!({
        "text": {"type": "string", "maxLength": 90},
        "mode": {"enum": ["644", "755"]},
        "lines": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 3}, {"type": "null"}]},
    });
    let line = json!({"type": "integer", "minimum": 1, "maximum": 9});
    let parameters = json!({"properties": properties, "required": ["text", "mode"], "$defs": {"line": line}});
    let write = json!({"name": "write", "parameters": parameters, "strict": strict});
    vec![json!({"function": write}), json!({"function": {"name": "now"}})]
}

fn expect(signs: &str, output: OutputOptions) -> Arc<OutputFormat> {
    OutputFormat::new(Syntax::detect(signs), Start::Turn, tools(false), output)
}

fn holding(schema: Value) -> Arc<OutputFormat> {
    OutputFormat::raw(OutputOptions { schema: Some(Schema { field: "", value: schema }), ..OutputOptions::default() })
}

fn required() -> OutputOptions {
    OutputOptions { tool_choice: ToolChoice::Required, ..OutputOptions::default() }
}

/// Each syntax's signs, with reasoning; some reasoning; and its calls.
fn replies() -> impl Iterator<Item = (String, &'static str, String)> {
    REPLIES.into_iter().map(|(name, signs, calls)| {
        assert_eq!(Syntax::detect(signs).calls.unwrap().name, name);
        let thought = match name {
            "Harmony" => "<|channel|>analysis<|message|>Use <tool_call>.<|end|><|start|>assistant",
            "Gemma 4" => "<|channel>thought\nUse <tool_call>.\n<channel|>",
            _ => "<think>\nUse <tool_call>.\n</think>\n\n",
        };
        let calls = calls
            .replace("INVOKE", INVOKE)
            .replace("[ARGS]", "[A]")
            .replace("TEXT", TEXT)
            .replace("QUOTED", &json!(TEXT).to_string());
        (format!("{signs}<think>"), thought, calls.replace("ARGS", &arguments().to_string()).replace("[A]", "[ARGS]"))
    })
}

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    text: String,
    calls: Vec<(String, Value)>,
    warnings: Vec<ParseWarning>,
}

fn parse<'a>(expected: &Arc<OutputFormat>, pieces: impl IntoIterator<Item = &'a str>) -> Parsed {
    let (mut parser, mut delta) = (Parser::new(Arc::clone(expected)), Delta::default());
    pieces.into_iter().for_each(|piece| parser.push(piece, &mut delta));
    parser.finish(&mut delta);
    let warnings = parser.warnings().to_vec();
    let calls = delta.calls.into_iter().map(|call| (call.name, serde_json::from_str(&call.arguments).unwrap()));
    Parsed { reasoning: delta.reasoning, text: delta.text, calls: calls.collect(), warnings }
}

fn saying(reasoning: &str, text: &str) -> Parsed {
    Parsed { reasoning: reasoning.into(), text: text.into(), ..Parsed::default() }
}

/// The result for a whole reply, which must be the same for one that comes a character at a time.
#[track_caller]
fn parsed(expected: &Arc<OutputFormat>, reply: &str) -> Parsed {
    let whole = parse(expected, [reply]);
    assert_eq!(parse(expected, reply.split_inclusive(|_| true)), whole, "{reply}");
    whole
}

/// One token for each byte, and an end token.
fn compile(expected: &OutputFormat) -> Result<Constraint, String> {
    let bytes: Vec<u8> = (0..=u8::MAX).collect();
    let compiler = GrammarCompiler::new(bytes.chunks(1).chain([&[][..]]), &[END])?;
    expected.grammar().and_then(|grammar| compiler.compile(grammar.unwrap())).map_err(|cause| cause.to_string())
}

fn allows(expected: &OutputFormat, reply: &str) -> bool {
    let mut constraint = compile(expected).unwrap();
    reply.bytes().map(Token::from).chain([END]).all(|token| {
        let wanted = |logits: &mut [f32]| logits[token as usize].is_finite().then_some(token);
        constraint.choose(&mut [0.0; 257], wanted) == Ok(Some(token))
    })
}

/// What a model with no opinions writes under a grammar.
fn babble(expected: &OutputFormat, rng: &mut StdRng) -> Option<String> {
    let (mut constraint, mut bytes) = (compile(expected).unwrap(), Vec::new());
    while bytes.len() < 3000 {
        let draw = |logits: &mut [f32]| {
            let allowed = Vec::from_iter((0..=END).filter(|&token| logits[token as usize].is_finite()));
            allowed.choose(rng).copied()
        };
        match constraint.choose(&mut [0.0; 257], draw).unwrap().unwrap() {
            END => return Some(String::from_utf8(bytes).unwrap()),
            byte => bytes.push(byte as u8),
        }
    }
    None
}
