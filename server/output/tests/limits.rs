//! Schemas at their limits, and strings of any length in little memory.

use super::super::limits::{MAX_DEPTH, MAX_VALUES, MAX_WIDTH};
use super::*;
use crate::allowance::heap;

fn form(fields: usize) -> Value {
    let properties = Value::from_iter((0..fields).map(|n| (format!("field_{n}"), json!({"type": "string"}))));
    json!({"type": "object", "properties": properties})
}

/// Each definition is `link` around a reference to the next.
fn chain(links: usize, link: fn(Value) -> Value) -> Value {
    let next = |n: usize| json!({"$ref": format!("#/$defs/d{n}")});
    let definitions = (0..links).map(|n| (format!("d{n}"), link(next(n + 1))));
    json!({"$ref": "#/$defs/d0", "$defs": Value::from_iter(definitions.chain([(format!("d{links}"), json!({"type": "null"}))]))})
}

fn tagged(parameters: Value, syntax: &str) -> Arc<OutputFormat> {
    let tool = json!({"function": {"name": "f", "parameters": parameters}});
    OutputFormat::new(Syntax::detect(syntax), Start::Turn, vec![tool], required())
}

const QWEN: &str = "<tool_call><parameter=";

#[test]
fn a_schema_past_a_limit_is_refused_by_name() {
    let listed = json!({"enum": vec![0; MAX_VALUES]});
    for (schema, cause) in
        [(form(MAX_WIDTH + 1), "keys"), (chain(MAX_DEPTH, |next| next), "levels"), (listed, "values")]
    {
        assert!(compile(&holding(schema)).unwrap_err().contains(cause), "{cause}");
    }
    for step in [1e-9, 100_001.0, 0.123_456, 1e300] {
        assert!(compile(&holding(json!({"multipleOf": step}))).unwrap_err().contains("`multipleOf`"), "{step}");
    }
    assert!(allows(&holding(json!({"type": "number", "multipleOf": 1e-8})), "0.00000007"));
}

#[test]
fn the_deepest_schemas_do_not_overflow_the_stack() {
    assert!(allows(&holding(chain(MAX_DEPTH - 6, |next| next)), "null"));
    let links: [fn(Value) -> Value; 3] = [
        |next| json!({"properties": {"next": next}}),
        |next| json!({"prefixItems": [next]}),
        |next| json!({"anyOf": [next, {}]}),
    ];
    for link in links {
        assert!(allows(&holding(chain(MAX_DEPTH / 3 - 3, link)), "[[]]"));
    }
}

#[test]
fn a_long_string_is_counted_exactly() {
    for (least, most) in
        [(0, Some(257)), (255, Some(320)), (256, Some(383)), (300, Some(310)), (321, Some(1000)), (400, None)]
    {
        let mut schema = json!({"type": "string", "minLength": least});
        most.into_iter().for_each(|most| schema["maxLength"] = most.into());
        let (expected, top) = (holding(schema), most.unwrap_or(2000usize));
        for length in [least.max(1) - 1, least, 255, 256, 319, 320, 384, top - 1, top, top + 1] {
            let text: String = ["a", "é", r"\n", r"\ud83d\ude38"].into_iter().cycle().take(length).collect();
            let is_valid = length >= least && most.is_none_or(|most| length <= most);
            assert_eq!(allows(&expected, &format!("\"{text}\"")), is_valid, "{length} in {least} to {most:?}");
        }
    }
}

#[test]
fn a_long_string_does_not_shut_out_another_choice() {
    let object = |text, key| json!({"properties": {"a": text}, "required": ["a", key]});
    let expected = holding(json!({"anyOf": [object(json!({"maxLength": 900}), "b"), object(json!({}), "c")]}));
    let reply = |length, key| format!(r#"{{"a": "{}", "{key}": 1}}"#, "x".repeat(length));
    assert!(allows(&expected, &reply(900, "b")) && allows(&expected, &reply(901, "c")));
    assert!(!allows(&expected, &reply(901, "b")));
}

fn writing(most: usize) -> Value {
    json!({"properties": {"text": {"type": "string", "minLength": 2, "maxLength": most}}, "required": ["text"]})
}

fn qwen_call(text: &str) -> String {
    format!("<tool_call>\n<function=f>\n<parameter=text>\n{text}\n</parameter>\n</function>\n</tool_call>")
}

#[test]
fn a_string_may_be_as_long_as_its_bound_and_in_json_takes_little_memory() {
    let text = "fn x() { let y = <a>; } // 0123456789 ".repeat(1000);
    let (is_allowed, bytes) = heap::peak(|| allows(&holding(writing(100_000)), &json!({"text": text}).to_string()));
    assert!(is_allowed && bytes < 150 * text.len(), "{bytes}");
    assert!(allows(&tagged(writing(text.len()), QWEN), &qwen_call(&text)));
    let prose = json!({"type": "string", "pattern": "^[^$]*$", "maxLength": 100_000});
    assert!(allows(&holding(prose), &json!(text).to_string()));
}
