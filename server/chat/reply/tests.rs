//! Every syntax on a reply as its models write it: parsed in any split, and matched against its own grammar.

use candor_models::Token;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::json;

use super::*;
use crate::engine::{Compiler, Constraint};

/// A syntax's name, a sign of it, and a reply that calls `write` and then, if the model can, `now`.
const REPLIES: [(&str, &str, &str); 13] = [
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

fn expect(signs: &str, demands: Demands) -> Arc<Expected> {
    Expected::new(Syntax::detect(signs), Start::Turn, tools(false), demands)
}

fn required() -> Demands {
    Demands { tool_choice: ToolChoice::Required, ..Demands::default() }
}

/// Each syntax's signs, with reasoning; some reasoning; and its calls.
fn replies() -> impl Iterator<Item = (String, &'static str, String)> {
    REPLIES.into_iter().map(|(name, signs, calls)| {
        assert_eq!(Syntax::detect(signs).calls.unwrap().name, name);
        let thought = match name {
            "Harmony" => "<|channel|>analysis<|message|>Use <tool_call>.<|end|><|start|>assistant",
            _ => "<think>\nUse <tool_call>.\n</think>\n\n",
        };
        let calls = calls.replace("INVOKE", INVOKE).replace("[ARGS]", "[A]").replace("TEXT", TEXT);
        (format!("{signs}<think>"), thought, calls.replace("ARGS", &arguments().to_string()).replace("[A]", "[ARGS]"))
    })
}

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    text: String,
    calls: Vec<(String, Value)>,
    flaws: Vec<Flaw>,
}

fn parse<'a>(expected: &Arc<Expected>, pieces: impl IntoIterator<Item = &'a str>) -> Parsed {
    let (mut parser, mut said) = (Parser::new(Arc::clone(expected)), Said::default());
    pieces.into_iter().for_each(|piece| parser.push(piece, &mut said));
    let flaws = parser.finish(&mut said).to_vec();
    let calls = said.calls.into_iter().map(|call| (call.name, serde_json::from_str(call.arguments.get()).unwrap()));
    Parsed { reasoning: said.reasoning, text: said.text, calls: calls.collect(), flaws }
}

fn saying(reasoning: &str, text: &str) -> Parsed {
    Parsed { reasoning: reasoning.into(), text: text.into(), ..Parsed::default() }
}

/// The result for a whole reply, which must be the same for one that comes a character at a time.
#[track_caller]
fn parsed(expected: &Arc<Expected>, reply: &str) -> Parsed {
    let whole = parse(expected, [reply]);
    assert_eq!(parse(expected, reply.split_inclusive(|_| true)), whole, "{reply}");
    whole
}

#[test]
fn every_syntax_gives_its_calls() {
    for (signs, thought, calls) in replies() {
        let both = [("write".to_owned(), arguments()), ("now".to_owned(), json!({}))];
        let expected = Parsed { calls: both[..1 + usize::from(calls.contains("now"))].into(), ..Parsed::default() };
        assert_eq!(parsed(&expect(&signs, Demands::default()), &calls), expected);
        let expected = Parsed { reasoning: "Use <tool_call>.".into(), ..expected };
        assert_eq!(parsed(&expect(&signs, Demands::default()), &format!("{thought}{calls}")), expected);
    }
    assert!(syntax::CALLS.iter().all(|calls| REPLIES.iter().any(|(name, ..)| *name == calls.name)));
}

#[test]
fn a_call_that_is_cut_off_comes_back_as_text() {
    for (signs, _, calls) in replies() {
        let expected = expect(&signs, Demands::default());
        for (end, _) in calls.char_indices().filter(|&(end, _)| end > calls.find("write").unwrap() + 6) {
            let Parsed { text, calls: found, flaws, .. } = parsed(&expected, &calls[..end]);
            if let Some(first) = found.first() {
                assert_eq!(first.1, arguments());
            } else {
                let call = calls[..end].trim_start().trim_start_matches("<|channel|>commentary");
                assert_eq!((text.trim_start(), &flaws[..]), (call.trim_start(), &[Flaw::MalformedCall][..]));
            }
        }
    }
}

#[test]
fn any_split_of_any_reply_parses_alike() {
    let mut rng = StdRng::seed_from_u64(8);
    for (signs, thought, calls) in replies() {
        let syntax = Syntax::detect(&signs);
        let mut parts =
            [&syntax.markers()[..], &[thought, &calls, &calls, " ", "\n", "Hi", "{", "<", "final"]].concat();
        parts.extend(calls.split_inclusive('>'));
        for _ in 0..200 {
            let reply: String = (0..rng.random_range(0..7)).map(|_| *parts.choose(&mut rng).unwrap()).collect();
            let start =
                *[Start::Turn, Start::Turn, Start::Reasoning, Start::Answer, Start::Text].choose(&mut rng).unwrap();
            let demands =
                Demands { single_call: rng.random(), inline_reasoning: rng.random_bool(0.1), ..Demands::default() };
            let expected =
                Expected::new(syntax, start, if rng.random_bool(0.8) { tools(false) } else { vec![] }, demands);
            let pieces = reply.split_inclusive(|_| rng.random_bool(0.2));
            assert_eq!(parse(&expected, pieces), parsed(&expected, &reply), "{reply:?}");
        }
    }
}

#[test]
fn only_whitespace_beside_markers_is_dropped() {
    let cases = [
        (Start::Turn, "\n <thin> a <tool_ \n", saying("", "\n <thin> a <tool_ \n")),
        (Start::Turn, "\n<think>\n a\n\nb\n</think>\n\nc <think>\n", saying("a\n\nb", "c <think>\n")),
        (Start::Turn, "<think>cut </thi", saying("cut </thi", "")),
        (Start::Turn, "</think>\nb", saying("", "b")),
        (Start::Reasoning, "a</think>b", saying("a", "b")),
        (Start::Reasoning, "<think>a</think>b", saying("a", "b")),
        (Start::Answer, "\nb", saying("", "b")),
        (Start::Text, " <think>b", saying("", " <think>b")),
    ];
    for (start, reply, said) in cases {
        let expected = Expected::new(Syntax::detect("<think><tool_call>"), start, tools(false), Demands::default());
        assert_eq!(parsed(&expected, reply), said);
    }
    let around = parsed(&expect("<tool_call>", Demands::default()), "a\n<tool_call>{\"name\": \"now\"}</tool_call>b\n");
    assert_eq!((&*around.text, around.calls.len()), ("a\nb", 1));
    assert_eq!(parsed(&expect("[THINK]", Demands::default()), "[THINK]a[/THINK]b"), saying("a", "b"));
}

#[test]
fn text_and_calls_are_given_as_soon_as_they_are_certain() {
    let (mut parser, mut said) = (Parser::new(expect("<think><tool_call>", Demands::default())), Said::default());
    let pieces = ["<think>a", "b</", "think>c <", "d<tool_call>{\"name\": \"now\"}", "</tool_call>"];
    let seen = pieces.map(|piece| {
        parser.push(piece, &mut said);
        format!("{}|{}|{}", said.reasoning, said.text, said.calls.len())
    });
    assert_eq!(seen, ["a||0", "ab||0", "ab|c|0", "ab|c <d|0", "ab|c <d|1"]);
}

#[test]
fn harmony_sorts_messages_by_their_channel() {
    let expected = expect("<|channel|>", Demands::default());
    let thought = "<|channel|>analysis<|message|>a<|end|><|start|>assistant";
    for (rest, text) in [
        ("<|channel|>final<|message|>final to=b", "final to=b"),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", "{}"),
        ("<|channel|>commentary<|message|>b<|end|>", "b"),
        ("<|channel|>final b", "b"),
        ("<|channel|>fin", ""),
    ] {
        assert_eq!(parsed(&expected, &format!("{thought}{rest}")), saying("a", text));
    }
}

#[test]
fn what_is_not_a_call_is_text() {
    let cases = [
        ("<tool_call>", "<tool_call>{\"name\": \"now\", \"arguments\": [1]}</tool_call> b", true),
        ("<tool_call>", "Write <tool_call> first.", true),
        (
            "<parameter=",
            "<tool_call><function=now><parameter=a>1<parameter=b>2</parameter></function></tool_call>",
            true,
        ),
        (LLAMA, r#"{"name": "Ann", "age": 3}"#, false),
        (LLAMA, r#"Send {"name": "now", "parameters": {}}"#, false),
        (LLAMA, "<|python_tag|>print(1)", true),
    ];
    for (signs, reply, warns) in cases {
        let flaws = Vec::from_iter(warns.then_some(Flaw::MalformedCall));
        assert_eq!(parsed(&expect(signs, Demands::default()), reply), Parsed { flaws, ..saying("", reply) });
    }
    let reply = "<tool_call>{\"name\": \"now\"}</tool_call>";
    let without_tools = Expected::new(Syntax::detect("<tool_call>"), Start::Turn, Vec::new(), Demands::default());
    assert_eq!(parsed(&without_tools, reply), saying("", reply));
}

#[test]
fn the_slips_that_models_make_are_understood() {
    let nested = "<parameter=b>\n1\n</parameter>\n</function> or </parameter> alone";
    let cases = [
        ("<tool_call>", r#"<tool_call>{"arguments": "{\"a\": 1}", "name": "f"}</tool_call>"#.into(), json!({"a": 1})),
        (
            "<parameter=",
            "<function=f>\n<parameter=a>\nTrue\n</parameter>\n</function>\n</tool_call>".into(),
            json!({"a": true}),
        ),
        ("<parameter=", format!("<function=f><parameter=a>{nested}</parameter></function>"), json!({"a": nested})),
        ("[ARGS]", r#"[TOOL_CALLS]f{"a": 1}"#.into(), json!({"a": 1})),
    ];
    for (signs, reply, arguments) in cases {
        let calls = vec![("f".to_owned(), arguments)];
        assert_eq!(parsed(&expect(signs, Demands::default()), &reply), Parsed { calls, ..Parsed::default() });
    }
}

/// One token for each byte, and an end token.
fn compile(expected: &Expected) -> Result<Constraint, String> {
    let bytes: Vec<u8> = (0..=u8::MAX).collect();
    let grammar = expected.grammar().map_err(|cause| cause.0)?.unwrap();
    Compiler::new(bytes.chunks(1).chain([&[][..]]), &[END])?.compile(grammar.whole, grammar.direct)
}

fn allows(expected: &Expected, reply: &str) -> bool {
    let mut constraint = compile(expected).unwrap();
    reply.bytes().map(Token::from).chain([END]).all(|token| {
        let wanted = |logits: &mut [f32]| logits[token as usize].is_finite().then_some(token);
        constraint.choose(&mut [0.0; 257], wanted) == Ok(Some(token))
    })
}

#[test]
fn a_grammar_allows_what_models_write_and_no_other_arguments() {
    for (signs, thought, calls) in replies() {
        let strict = Expected::new(Syntax::detect(&signs), Start::Turn, tools(true), Demands::default());
        let prose = if signs.contains("channel") { "<|channel|>final<|message|>No <tool" } else { "No <tool" };
        for (expected, allows_prose) in [(expect(&signs, required()), false), (strict, true)] {
            for thought in ["", thought] {
                assert!(allows(&expected, &format!("{thought}{calls}")), "{allows_prose} {thought}{calls}");
                assert_eq!(allows(&expected, &format!("{thought}{prose}")), allows_prose, "{signs}");
                for (right, wrong) in [("644", "645"), ("write", "wrote"), ("2]", "20]"), ("mode", "made")] {
                    assert!(
                        !allows(&expected, &format!("{thought}{}", calls.replace(right, wrong))),
                        "{signs} {wrong}"
                    );
                }
            }
        }
        let single = expect(&signs, Demands { single_call: true, ..required() });
        assert_eq!(allows(&single, &calls), !calls.contains("now"));
        assert!(!allows(
            &expect(&signs, Demands { tool_choice: ToolChoice::Named("now".into()), ..required() }),
            &calls
        ));
    }
}

/// What a model with no opinions writes under a grammar.
fn babble(expected: &Expected, rng: &mut StdRng) -> Option<String> {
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

#[test]
fn whatever_a_grammar_allows_parses_as_a_valid_call() {
    let mut rng = StdRng::seed_from_u64(5);
    for (_, signs, _) in REPLIES {
        let expected = expect(signs, required());
        let replies = Vec::from_iter((0..12).filter_map(|_| babble(&expected, &mut rng)));
        assert!(replies.len() > 3, "{signs}");
        for reply in replies {
            let Parsed { text, calls, flaws, .. } = parse(&expected, [&*reply]);
            assert!(text.is_empty() && flaws.is_empty() && !calls.is_empty(), "{reply:?}");
            for (name, arguments) in calls {
                let is_write = name == "write"
                    && arguments["text"].as_str().is_some_and(|text| text.chars().count() <= 90)
                    && (arguments["mode"] == "644" || arguments["mode"] == "755")
                    && (arguments["lines"].is_null() || arguments["lines"].is_array());
                assert!(is_write || (name == "now" && arguments == json!({})), "{reply:?}");
            }
        }
    }
}

#[test]
fn a_forced_call_may_be_spelled_as_its_template_spells_past_ones() {
    let parameters = json!({"properties": {"on": {"type": "boolean"}, "note": {"type": ["integer", "null"]}}});
    let tools = vec![json!({"function": {"name": "set", "parameters": parameters}})];
    let tagged = "<tool_call>\n<function=set>\n<parameter=on>\nFalse\n</parameter>\n\
                  <parameter=note>\nNone\n</parameter>\n</function>\n</tool_call>";
    let with_id = r#"[TOOL_CALLS][{"name": "set", "arguments": {"on": false, "note": null}, "id": "a00000001"}]"#;
    for (signs, reply) in [("<tool_call><parameter=", tagged), ("[TOOL_CALLS]", with_id)] {
        let expected = Expected::new(Syntax::detect(signs), Start::Turn, tools.clone(), required());
        assert!(allows(&expected, reply), "{reply}");
        assert_eq!(parsed(&expected, reply).calls, [("set".to_owned(), json!({"on": false, "note": null}))]);
    }
}

#[test]
fn a_schema_binds_the_text_after_the_reasoning() {
    let demands = || Demands {
        schema: Some(Schema { field: "", value: json!({"type": "array", "maxItems": 1}) }),
        ..Demands::default()
    };
    let spaced = format!("[{}1]", " ".repeat(41));
    let cases = [
        ("<think>", Start::Turn, "[1]", "[1, 2]"),
        ("<think>", Start::Turn, "<think>any </thing</think>\n\n[ 1\n]", "<think>[1]"),
        ("<think>", Start::Reasoning, "any</think>[]", "[]"),
        ("<think>", Start::Answer, "\n[]", "<think></think>[]"),
        ("<|channel|>", Start::Turn, "<|channel|>final<|message|>[]", "[]"),
        ("", Start::Turn, "[]", &spaced),
    ];
    for (signs, start, good, bad) in cases {
        let expected = Expected::new(Syntax::detect(signs), start, Vec::new(), demands());
        assert!(allows(&expected, good) && !allows(&expected, bad), "{good}");
    }
    let with_tools = expect("<tool_call>", demands());
    assert!(
        allows(&with_tools, "[]") && allows(&with_tools, r#"<tool_call>{"name": "now", "arguments": {}}</tool_call>"#)
    );
}

#[test]
fn a_model_is_never_steered_into_reasoning() {
    let mut constraint = compile(&expect("<think><tool_call>", required())).unwrap();
    let prefers =
        |logits: &mut [f32]| b"x<thio".iter().map(|&byte| byte.into()).find(|&t: &Token| logits[t as usize] == 0.0);
    let written = [(); 3].map(|()| constraint.choose(&mut [0.0; 257], prefers).unwrap().unwrap() as u8);
    assert_eq!(&written, b"<to");
}

#[test]
fn what_cannot_be_enforced_is_named() {
    let refusal = |signs, property: Value| {
        let tools =
            vec![json!({"function": {"name": "f", "parameters": {"properties": {"a": property}, "required": ["a"]}}})];
        compile(&Expected::new(Syntax::detect(signs), Start::Turn, tools, required())).unwrap_err()
    };
    assert!(refusal("<tool_call>", json!({"type": "array", "uniqueItems": true})).contains("uniqueItems"));
    assert!(refusal("<tool_call>", json!({"type": "integer", "minimum": 2, "maximum": 1})).contains("Unsatisfiable"));
    assert!(refusal("<parameter=", json!({"type": "string", "pattern": "a+"})).contains("pattern"));
    assert!(refusal("", json!({})).contains("not known"));
}
