//! LFM2's notation for arguments.

use super::*;

fn call(arguments: &str) -> String {
    format!("<|tool_call_start|>[f({arguments})]<|tool_call_end|>")
}

#[test]
fn literals_are_read_as_python_or_json_writes_them() {
    let cases = [
        (r#"a='it\'s\n\x41\u00e9\d', b="\ud83d\ude00\U0001F600","#, json!({"a": "it's\nAé\\d", "b": "😀😀"})),
        ("a='it's \"x\"\nz', b='''', ', '''", json!({"a": "it's \"x\"\nz", "b": "', ', "})),
        ("a = (1, None,), dry-run={'k': [True, false]}", json!({"a": [1, null], "dry-run": {"k": [true, false]}})),
        (r#"{"a b": -1.5}"#, json!({"a b": -1.5})),
        ("a='<|tool_call_end|>', b=''", json!({"a": "<|tool_call_end|>", "b": ""})),
    ];
    for (written, arguments) in cases {
        assert_eq!(parsed(&expect(LFM, OutputOptions::default()), &call(written)).calls[0].1, arguments, "{written}");
    }
    for broken in ["1", "a=word", "a=1 b=2", "a={1, 2}", "a='open", &format!("a={}", "[".repeat(100_000))] {
        let Parsed { text, warnings, .. } = parse(&expect(LFM, OutputOptions::default()), [&*call(broken)]);
        assert_eq!((text, warnings), (call(broken), vec![ParseWarning::MalformedCall]));
    }
}

#[test]
fn a_grammar_takes_one_object_for_names_that_are_no_keywords() {
    for (name, allowed, other) in [("a", "a=True", r#"{"a": true}"#), ("a b", r#"{"a b": True}"#, "a b=True")] {
        let parameters = json!({"properties": {name: {"type": "boolean"}}, "required": [name]});
        let tools = vec![json!({"function": {"name": "f", "parameters": parameters}})];
        let expected = OutputFormat::new(Syntax::detect(LFM), Start::Turn, tools, required());
        assert!(allows(&expected, &call(allowed)) && !allows(&expected, &call(other)) && !allows(&expected, &call("")));
        assert_eq!(parsed(&expected, &call(allowed)).calls[0].1, json!({name: true}));
    }
}
