//! Gemma 4's notation for arguments, and its thoughts.

use super::*;

/// `'` stands for the delimiter.
fn call(arguments: &str) -> String {
    format!("<|tool_call>call:f{}<tool_call|>", arguments.replace('\'', "<|\"|>"))
}

#[test]
fn values_of_every_kind_keep_their_text() {
    let cases = [
        (r"{a:'\n \u0041 é',b:''}", json!({"a": r"\n \u0041 é", "b": ""})),
        ("{a:{b c:[true,None,{}],'d':-1e-05},e:[]}", json!({"a": {"b c": [true, null, {}], "d": -1e-05}, "e": []})),
        (r#" { "a" : "x\ty" , b : False }"#, json!({"a": "x\ty", "b": false})),
        ("{a:'}<tool_call|>, a ' or two'}", json!({"a": "}<tool_call|>, a <|\"|> or two"})),
    ];
    for (written, arguments) in cases {
        let found = parsed(&expect(GEMMA, OutputOptions::default()), &call(written)).calls;
        assert_eq!(found[0].1.to_string().replace("-1e-05", "-0.00001"), arguments.to_string(), "{written}");
    }
    let deep = format!("{{a:{}", "[".repeat(100_000));
    for broken in ["{a:word}", "{a:1 b:2}", "{a}", "{a:1,,}", "{:1}", "[1]", "{a:'open}", &deep] {
        let Parsed { text, warnings, .. } = parse(&expect(GEMMA, OutputOptions::default()), [&*call(broken)]);
        assert_eq!((text, warnings), (call(broken), vec![ParseWarning::MalformedCall]));
    }
}

#[test]
fn a_grammar_falls_back_on_json_for_what_the_notation_cannot_be_held_to() {
    let properties = json!({
        "id": {"type": "string", "pattern": "^[0-9]+$"},
        "a:b": {"type": "null"},
        "free": {"type": "object"},
    });
    let tools = vec![json!({"function": {"name": "f", "parameters": {"properties": properties}}})];
    let expected = OutputFormat::new(Syntax::detect(GEMMA), Start::Turn, tools, required());
    let reply = call(r#"{id:"12","a:b":None,free:{x:['y',{z:1.5}]}}"#);
    assert!(allows(&expected, &reply));
    assert_eq!(
        parsed(&expected, &reply).calls[0].1,
        json!({"id": "12", "a:b": null, "free": {"x": ["y", {"z": 1.5}]}})
    );
    assert!(!allows(&expected, &call(r#"{id:"1a"}"#)) && !allows(&expected, &call("{id:'1a'}")));
}

#[test]
fn thoughts_are_never_part_of_the_answer() {
    for (reply, delta) in [
        ("<|channel>thought\na\n<channel|>b", saying("a", "b")),
        ("<|channel>thought\n<channel|>b", saying("", "b")),
        ("<|channel><channel|>b<channel|>", saying("", "b")),
        ("b <|channel>thought\na<channel|>c", saying("a", "b c")),
    ] {
        assert_eq!(parsed(&expect(GEMMA, OutputOptions::default()), reply), delta);
    }
}
