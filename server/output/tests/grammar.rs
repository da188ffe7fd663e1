//! A grammar allows what models write, and whatever it allows parses.

use super::*;

#[test]
fn a_grammar_allows_what_models_write_and_no_other_arguments() {
    for (signs, thought, calls) in replies() {
        let strict = OutputFormat::new(Syntax::detect(&signs), Start::Turn, tools(true), OutputOptions::default());
        let prose = if signs.contains("<|channel|>") { "<|channel|>final<|message|>No <tool" } else { "No <tool" };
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
        let single = expect(&signs, OutputOptions { single_call: true, ..required() });
        assert_eq!(allows(&single, &calls), !calls.contains("now"));
        assert!(!allows(
            &expect(&signs, OutputOptions { tool_choice: ToolChoice::Named("now".into()), ..required() }),
            &calls
        ));
    }
}

#[test]
fn whatever_a_grammar_allows_parses_as_a_valid_call() {
    let mut rng = StdRng::seed_from_u64(5);
    for (_, signs, _) in REPLIES {
        let expected = expect(signs, required());
        let replies = Vec::from_iter((0..12).filter_map(|_| babble(&expected, &mut rng)));
        assert!(replies.len() > 3, "{signs}");
        for reply in replies {
            let Parsed { text, calls, warnings, .. } = parse(&expected, [&*reply]);
            assert!(text.is_empty() && warnings.is_empty() && !calls.is_empty(), "{reply:?}");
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
        let expected = OutputFormat::new(Syntax::detect(signs), Start::Turn, tools.clone(), required());
        assert!(allows(&expected, reply), "{reply}");
        assert_eq!(parsed(&expected, reply).calls, [("set".to_owned(), json!({"on": false, "note": null}))]);
    }
}

#[test]
fn a_schema_binds_the_text_after_the_reasoning() {
    let output = || OutputOptions {
        schema: Some(Schema { field: "", value: json!({"type": "array", "maxItems": 1}) }),
        ..OutputOptions::default()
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
        let expected = OutputFormat::new(Syntax::detect(signs), start, Vec::new(), output());
        assert!(allows(&expected, good) && !allows(&expected, bad), "{good}");
    }
    let with_tools = expect("<tool_call>", output());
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
        compile(&OutputFormat::new(Syntax::detect(signs), Start::Turn, tools, required())).unwrap_err()
    };
    assert!(refusal("<tool_call>", json!({"type": "array", "uniqueItems": true})).contains("uniqueItems"));
    assert!(refusal("<tool_call>", json!({"type": "integer", "minimum": 2, "maximum": 1})).contains("Unsatisfiable"));
    assert!(refusal("<parameter=", json!({"type": "string", "pattern": "a+"})).contains("pattern"));
    assert!(refusal("", json!({})).contains("not known"));
}

#[test]
fn a_forced_calls_arguments_come_in_any_order_and_once() {
    let number = json!({"type": "integer"});
    let parameters = json!({"properties": {"a": number, "ab": number, "c": number}, "required": ["ab"]});
    let tools = vec![json!({"function": {"name": "f", "parameters": parameters}})];
    let syntaxes = [
        ("<tool_call>", r#"<tool_call>{"name": "f", "arguments": {ALL}}</tool_call>"#, r#""KEY": 1"#, ", "),
        ("<parameter=", "<tool_call><function=f>ALL</function></tool_call>", "<parameter=KEY>\n1\n</parameter>", "\n"),
        (GEMMA, "<|tool_call>call:f{ALL}<tool_call|>", "KEY:1", ","),
        ("<arg_key>", "<tool_call>fALL</tool_call>", "<arg_key>KEY</arg_key><arg_value>1</arg_value>", ""),
    ];
    for (signs, call, argument, between) in syntaxes {
        let expected = OutputFormat::new(Syntax::detect(signs), Start::Turn, tools.clone(), required());
        let reply = |keys: &str| {
            call.replace("ALL", &Vec::from_iter(keys.split(' ').map(|key| argument.replace("KEY", key))).join(between))
        };
        for keys in ["ab", "ab a", "c ab", "c a ab", "a ab c"] {
            assert!(allows(&expected, &reply(keys)), "{signs} {keys}");
            assert_eq!(
                parsed(&expected, &reply(keys)).calls[0].1,
                Value::from_iter(keys.split(' ').map(|key| (key, 1)))
            );
        }
        for keys in ["a", "c a", "ab ab", "a ab a", "ab d"] {
            assert!(!allows(&expected, &reply(keys)), "{signs} {keys}");
        }
    }
}
