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
#[ignore]
fn calibrate() {
    let s = |p: &str, m: u64| json!({"type": "string", "pattern": p, "maxLength": m});
    let many = |n: usize, f: &dyn Fn(usize) -> Value| json!({"properties": Value::from_iter((0..n).map(|i| (format!("k{i}"), f(i))))});
    let cases: Vec<(&str, Value)> = vec![
        ("any", json!({})),
        ("form10", form(10)),
        ("form100", form(100)),
        ("form1000", form(1000)),
        ("form5000", form(5000)),
        ("chain", chain(1360, |n| json!({"type": "object", "properties": {"next": n}}))),
        ("chainref", chain(4000, |n| n)),
        ("chainitems", chain(2000, |n| json!({"items": n}))),
        ("chainany", chain(1360, |n| json!({"anyOf": [n, {"type": "null"}]}))),
        ("chainprefix", chain(1360, |n| json!({"prefixItems": [n]}))),
        ("chainall", chain(1360, |n| json!({"allOf": [n, {"minLength": 1}]}))),
        ("enum", json!({"enum": Vec::from_iter((0..30000).map(|n| format!("Zone/City_{n}")))})),
        ("enumnum", json!({"enum": Vec::from_iter(0..90000)})),
        (
            "anyof",
            json!({"anyOf": Vec::from_iter((0..5000).map(|n| json!({"properties": {format!("k{n}"): {"const": n}}})))}),
        ),
        ("oneof", json!({"oneOf": Vec::from_iter((0..5000).map(|n| json!({"const": format!("c{n}")})))})),
        (
            "nested",
            many(100, &|i| {
                let mut f = form(200);
                f["properties"][format!("x{i}")] = json!({});
                f
            }),
        ),
        (
            "ranges",
            many(
                5000,
                &|i| json!({"type": "number", "minimum": -1.234567 * i as f64, "maximum": 123456789.123 * i as f64}),
            ),
        ),
        (
            "formats",
            many(
                8,
                &|i| json!({"type": "string", "format": (["date-time", "uri", "email", "ipv6", "hostname", "duration", "uuid", "time"][i]), "maxLength": 200}),
            ),
        ),
        ("pat1", s(r"^\p{L}{50}$", 100000)),
        ("pat2", s(r"(a|b)*a(a|b){25}$", 100)),
        ("pat3", s(r"^(.{1,50}){1,50}(.{99}){99}$", 9000)),
        ("pat4", json!({"allOf": [s("^(a{97})+$", 1000000), s("^(a{101})+$", 1000000), s("^(a{103})+$", 1000000)]})),
        ("pat5", many(100, &|i| s(&format!(r"^[a-z]{{{}}}\d+x$", 100 + i), 150))),
        ("mult", json!({"type": "integer", "multipleOf": 999999937, "minimum": 1, "maximum": 1000000000})),
        ("items", json!({"type": "array", "minItems": 2000000000u64, "maxItems": 2100000000u64})),
        ("items2", json!({"prefixItems": [{}], "minItems": 20000000u64, "maxItems": 2100000000u64})),
        ("minlen", json!({"type": "string", "minLength": 2000000000u64})),
        ("props", json!({"type": "object", "minProperties": 20000000u64})),
        (
            "product",
            json!({"allOf": Vec::from_iter((0..12).map(|i| json!({"anyOf": Vec::from_iter((0..6).map(|j| json!({"properties": {format!("k{i}{j}"): {"const": j}}})))})))}),
        ),
    ];
    let only = std::env::var("ONLY").unwrap();
    for (name, schema) in cases.into_iter().filter(|(name, _)| only.split(' ').any(|o| o == *name)) {
        let t = std::time::Instant::now();
        let r = compile(&holding(schema.clone())).err();
        eprintln!("{name}: {:?} {r:?}", t.elapsed());
        if name.starts_with("form") {
            let t = std::time::Instant::now();
            let r = compile(&tagged(schema.clone(), QWEN)).err();
            eprintln!("{name} tagged: {:?} {r:?}", t.elapsed());
            let t = std::time::Instant::now();
            let r = allows(&holding(schema), r#"{"field_3": "a", "field_2": "b", "field_1": "b"}"#);
            eprintln!("{name} run: {:?} {r:?}", t.elapsed());
        }
    }
}

#[test]
fn a_schema_past_a_limit_is_refused_by_name() {
    let listed = json!({"enum": vec![0; MAX_VALUES]});
    for (schema, cause) in
        [(form(MAX_WIDTH + 1), "keys"), (chain(MAX_DEPTH, |next| next), "levels"), (listed, "values")]
    {
        assert!(compile(&holding(schema)).unwrap_err().contains(cause), "{cause}");
    }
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
fn a_long_tagged_string_may_end_anywhere_below_its_bound() {
    let expected = tagged(writing(4000), QWEN);
    let text = |length| "é</p>\n".chars().cycle().take(length).collect::<String>();
    for length in (1008..1030).chain(2040..2056).chain([2, 3880]) {
        assert!(allows(&expected, &qwen_call(&text(length))), "{length}");
    }
    for text in [text(1), text(4001), text(1020) + "</parameter>" + &text(9)] {
        assert!(!allows(&expected, &qwen_call(&text)), "{}", text.len());
    }
}

#[test]
fn a_strings_memory_does_not_grow_with_its_length() {
    let text = "fn x() { let y = <a>; } // 0123456789 ".repeat(1000);
    for (expected, reply) in [
        (holding(writing(100_000)), json!({"text": text}).to_string()),
        (tagged(writing(100_000), QWEN), qwen_call(&text)),
    ] {
        let (is_allowed, bytes) = heap::peak(|| allows(&expected, &reply));
        assert!(is_allowed && bytes < 6 << 20, "{bytes}");
    }
}
