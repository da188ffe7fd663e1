//! Calls that are not where or as they should be, and calls that are streamed.

use super::*;

const HERMES: &str = "<tool_call><think>";
const NOW: &str = r#"<tool_call>{"name": "now", "arguments": {}}</tool_call>"#;

fn repaired(name: &str, arguments: Value) -> Parsed {
    Parsed { calls: vec![(name.into(), arguments)], warnings: vec![ParseWarning::RepairedCall], ..Parsed::default() }
}

#[test]
fn calls_that_end_the_reasoning_and_the_reply_are_meant() {
    let format = expect(HERMES, OutputOptions::default());
    for end in ["", "\n</think>\n\n"] {
        let expected = Parsed { reasoning: "Hm.".into(), ..repaired("now", json!({})) };
        assert_eq!(parsed(&format, &format!("<think>Hm.\n{NOW}{end}")), expected);
    }
    let other = NOW.replace("now", "later");
    for (reasoning, text) in [(format!("{NOW} No."), ""), (NOW.into(), "Late."), (other, "")] {
        assert_eq!(parsed(&format, &format!("<think>{reasoning}</think>{text}")), saying(&reasoning, text));
    }
    let Parsed { reasoning, calls, .. } = parsed(&format, &format!("<think>{NOW}</think>{NOW}"));
    assert_eq!((&*reasoning, calls.len()), (NOW, 1));
}

#[test]
fn an_answer_that_begins_with_a_bare_call_to_a_known_tool_is_one() {
    let bare = r#"{"name": "now", "arguments": {}}"#;
    for signs in [HERMES, "<parameter=", "[ARGS]"] {
        let format = expect(signs, OutputOptions::default());
        for reply in [bare.into(), format!("```json\n{bare}\n```"), format!("<tools>\n{bare}\n</tools>")] {
            assert_eq!(parsed(&format, &reply), repaired("now", json!({})));
        }
        for answer in [&bare.replace("now", "Ann"), r#"{"age": 7, "name": "now"}"#, &format!("Like {bare}")] {
            assert_eq!(parsed(&format, answer), saying("", answer));
        }
    }
    let (mut parser, mut delta) = (Parser::new(expect(HERMES, OutputOptions::default())), Delta::default());
    parser.push(&format!(r#"{{"essay": "{}"#, "word ".repeat(40)), &mut delta);
    assert!(delta.text.starts_with(r#"{"essay"#));
}

#[test]
fn values_become_what_their_schema_has() {
    let kinds = ["string", "integer", "boolean", "object"].map(|kind| (kind, json!({"type": kind})));
    let mut properties = Value::from_iter(kinds);
    properties["list"] = json!({"type": "array", "items": {"$ref": "#/properties/integer"}});
    properties["either"] = json!({"type": ["string", "integer"]});
    let tools = vec![json!({"function": {"name": "f", "parameters": {"properties": properties}}})];
    let read = |signs, reply: String| {
        parsed(&OutputFormat::new(Syntax::detect(signs), Start::Turn, tools.clone(), OutputOptions::default()), &reply)
    };
    for (written, arguments) in [
        ("{\"string\": \"a\nb\t\"c\" \\d\",}", json!({"string": "a\nb\t\"c\" \\d"})),
        ("{'boolean': True, either: '7'}", json!({"boolean": true, "either": "7"})),
        (
            r#"{"integer": "7", "boolean": "false", "list": "['1', 2.0]"}"#,
            json!({"integer": 7, "boolean": false, "list": [1, 2]}),
        ),
        (r#"{"string": 1.10, "integer": "many"}"#, json!({"string": "1.10", "integer": "many"})),
        (r#"{"string": {"a":  1}, "object": "{\"a\": 1}"}"#, json!({"string": "{\"a\":  1}", "object": {"a": 1}})),
        (r#""{\"integer\": 1}""#, json!({"integer": 1})),
    ] {
        for object in
            [format!(r#""name": "f", "arguments": {written}"#), format!(r#""arguments": {written}, "name": "f""#)]
        {
            assert_eq!(read(HERMES, format!("<tool_call>{{{object}}}</tool_call>")), repaired("f", arguments.clone()));
        }
    }
    for (key, text, value) in [
        ("string", "12", json!("12")),
        ("string", "None", json!("None")),
        ("string", "\"quoted\"", json!("\"quoted\"")),
        ("integer", " \"12\"", json!(12)),
        ("integer", "twelve", json!("twelve")),
        ("either", "1.10", json!("1.10")),
        ("either", "25000000000000000001", json!(25000000000000000001u128)),
        ("object", "{'a': (None,)}", json!({"a": [null]})),
        ("unlisted", "[1]", json!([1])),
        ("unlisted", "(1)", json!("(1)")),
    ] {
        let reply = format!("<function=f><parameter={key}>\n{text}\n</parameter></function>");
        assert_eq!(read("<parameter=", reply).calls[0].1, json!({key: value}), "{text}");
    }
}

#[test]
fn a_long_call_streams_in_every_syntax_and_adds_up_to_the_whole() {
    let mut rng = StdRng::seed_from_u64(2);
    for (signs, _, calls) in replies() {
        let calls = calls.replace("a<b", &"a long line of text, ".repeat(20));
        let whole = parse(&expect(&signs, OutputOptions::default()), [&*calls]);
        let format = expect(&signs, OutputOptions { streams_calls: true, ..OutputOptions::default() });
        for chance in [1.0, 0.3, 0.3, 0.05] {
            assert_eq!(parse(&format, calls.split_inclusive(|_| rng.random_bool(chance))), whole, "{signs}");
        }
        let cut = &calls[..calls.rfind("line of").unwrap()];
        let (mut parser, mut delta, mut parts) = (Parser::new(format), Delta::default(), 0);
        for word in cut.split_inclusive(' ') {
            let mut more = Delta::default();
            parser.push(word, &mut more);
            parts += usize::from(!more.arguments.is_empty());
            delta.append(more);
        }
        parser.finish(&mut delta);
        assert!(parts > 40 && delta.text.is_empty() && delta.calls[0].input().is_none(), "{signs}: {parts}");
        assert_eq!(parser.warnings(), [ParseWarning::BrokenCall]);
    }
}

#[test]
fn a_call_that_is_spelled_for_a_template_reads_back() {
    for (signs, ..) in replies().filter(|(signs, ..)| !signs.contains("<|channel|>")) {
        let spelled = Syntax::detect(&signs).spell("write", &arguments());
        assert_eq!(
            parsed(&expect(&signs, OutputOptions::default()), &spelled).calls,
            [("write".into(), arguments())],
            "{spelled}"
        );
    }
}
