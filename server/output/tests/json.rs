//! A schema's grammar excludes only what the schema does.

use super::*;

#[track_caller]
fn check(schema: Value, valid: &[&str], invalid: &[&str]) {
    let expected = holding(schema.clone());
    valid.iter().for_each(|text| assert!(allows(&expected, text), "{text} is refused by {schema}"));
    invalid.iter().for_each(|text| assert!(!allows(&expected, text), "{text} is allowed by {schema}"));
}

const SPELLINGS: [&str; 4] = [
    "\"é/😸\x7f\\n\"",
    r#""\u00e9\/\ud83d\ude38\u007f\u000a""#,
    r#""\u00E9\u002F\uD83D\uDE38\u007F\n""#,
    "\"é\\/😸\x7f\\n\"",
];

#[test]
fn a_string_may_be_spelled_in_any_way() {
    let text = "é/😸\x7f\n";
    let broken = [r#""\ud83d""#, r#""\ude38\ud83d""#, r#""\x41""#, "\"\n\"", r#""\u00e""#];
    for schema in [json!({}), json!({"type": "string"})] {
        check(schema, &[&SPELLINGS[..], &[r#""\u0041""#]].concat(), &broken);
    }
    let others = [r#""\u00e9\/\ud83d\ude38\u007f""#, r#""\u00e9\/\ud83d\ude38\u007f\n\n""#];
    for schema in [
        json!({"minLength": 5, "maxLength": 5}),
        json!({"enum": ["é", text, 7]}),
        json!({"const": text}),
        json!({"type": "string", "pattern": "^\\p{L}[^a-z]{3}\\s$"}),
        json!({"type": "string", "pattern": "[😀-🙏]\\x7f\\n", "maxLength": 5}),
    ] {
        check(schema, &SPELLINGS, &others);
    }
    let schema = json!({"properties": {text: {"type": "null"}}});
    for key in SPELLINGS {
        check(schema.clone(), &[&format!("{{{key}: null}}")], &[&format!("{{{key}: 1}}")]);
    }
}

#[test]
fn a_class_has_the_escapes_of_its_characters_and_no_others() {
    let mut rng = StdRng::seed_from_u64(3);
    let edges: [u32; 7] = [0x80, 0xff, 0x1000, 0xd7ff, 0xffff, 0x1f400, 0x10fc00];
    let mut near_edge = || loop {
        if let Some(character) = char::from_u32(edges.choose(&mut rng).unwrap() + rng.random_range(0..40) - 3) {
            return character;
        }
    };
    for _ in 0..40 {
        let ends = [near_edge(), near_edge()];
        let (low, high) = (ends[0].min(ends[1]), ends[0].max(ends[1]));
        let expected = holding(json!({"type": "string", "pattern": format!("^[{low}-{high}]$")}));
        for character in [low, high, near_edge(), near_edge(), near_edge()] {
            let escape: String =
                character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
            let is_inside = (low..=high).contains(&character);
            assert_eq!(allows(&expected, &format!("\"{escape}\"")), is_inside, "{escape} in {low:?} to {high:?}");
        }
    }
}

#[test]
fn a_pattern_matches_anywhere_unless_it_is_anchored() {
    let string = |pattern: &str| json!({"type": "string", "pattern": pattern});
    check(string(r"\d"), &[r#""a1b""#], &[r#""a٣b""#]);
    check(string("^a|b$"), &[r#""ax""#, r#""xb""#], &[r#""xa""#, r#""bx""#]);
    check(string("(?i)^(ab|c)+/?$"), &[r#""aBC\/""#], &[r#""""#, r#""a""#]);
    let address = json!({"type": "string", "pattern": r"^\S+@\S+\.\w{2,}$", "minLength": 6, "maxLength": 254});
    check(address, &[r#""andr\u00e9@example.org""#], &[r#""a@b.c""#]);
    let prose = json!({"type": "string", "pattern": "^[^<>]*$", "maxLength": 500});
    check(prose, &[&format!("\"{}\"", r"caf\u00e9 ".repeat(100))], &[r#""\u003c""#]);
}

#[test]
fn counts_may_be_nothing_or_beyond_any_window() {
    check(json!({"type": "string", "maxLength": 0}), &[r#""""#], &[r#""a""#]);
    check(json!({"type": "string", "maxLength": 1u64 << 53}), &[r#""a""#], &[]);
    check(json!({"type": "array", "minItems": 1, "maxItems": 1}), &["[1]"], &["[]", "[1, 2]"]);
    check(json!({"type": "array", "maxItems": 0}), &["[]"], &["[1]"]);
    check(json!({"type": "array", "minItems": 2, "maxItems": 1u64 << 53}), &["[1, 2, 3]"], &["[1]"]);
}

#[test]
fn a_number_keeps_its_exponent_and_its_digits() {
    check(json!({"type": "number"}), &["-1.5E+300", "0"], &["01", "1."]);
    check(json!({"type": "integer"}), &["25000000000000000001"], &["1.5"]);
    check(json!({"type": "number", "exclusiveMinimum": 0}), &["1e-5", "2.5e10"], &["0", "0e1", "-1e-5"]);
    check(json!({"type": "number", "minimum": 0, "maximum": 1}), &["1e-05", "0.5"], &["1e1", "2", "1 e-1"]);
    check(json!({"type": "number", "minimum": 2}), &["20"], &["2e-1"]);
}

#[test]
fn keys_come_in_any_order_at_any_depth() {
    let point =
        json!({"type": "object", "properties": {"x": {"type": "integer", "minimum": 0}, "y": {"format": "date"}}});
    let properties =
        json!({"name": {"type": "string"}, "at": {"items": {"$ref": "#/$defs/point"}}, "next": {"$ref": "#"}});
    let schema = json!({"type": "object", "properties": properties, "required": ["name"], "$defs": {"point": point}});
    let valid = [
        r#"{"next": {"at": [], "name": ""}, "at": [{"y": "2024-02-03" , "x": 1 }, {}], "name": "a"}"#,
        r#"{"name": "a", "other": [1, {"a": null}], "at": 3, "more": 1}"#,
    ];
    let invalid = [
        r#"{"at": []}"#,
        r#"{"name": "a", "name": "b"}"#,
        r#"{"name": "a", "at": [{"x": -1}]}"#,
        r#"{"name": "a", "n\u0061me": 1}"#,
        r#"{"name": "a",}"#,
    ];
    check(schema, &valid, &invalid);
}

#[test]
fn a_union_that_a_key_tells_apart_is_as_free() {
    let pet = |kind: &str| {
        let properties = json!({"kind": {"const": kind}, kind: {"type": "boolean"}});
        json!({"type": "object", "properties": properties, "required": ["kind"], "additionalProperties": false})
    };
    let schema =
        json!({"oneOf": [{"$ref": "#/$defs/cat"}, pet("dog")], "discriminator": {}, "$defs": {"cat": pet("cat")}});
    check(schema, &[r#"{"cat": true, "kind": "cat"}"#], &[r#"{"cat": true, "kind": "dog"}"#]);
    assert!(compile(&holding(json!({"oneOf": [pet("dog"), pet("dog")]}))).unwrap_err().contains("oneOf"));
}

#[test]
fn an_object_may_have_more_keys_than_a_parameter_has_bits() {
    let keys = Vec::from_iter((0..80).map(|n| format!("k{n}")));
    let object = |keys: &[String]| Value::from_iter(keys.iter().map(|key| (key.clone(), 1))).to_string();
    for required in [0, 64, 70] {
        let properties = Value::from_iter(keys.iter().map(|key| (key.clone(), json!({"type": "integer"}))));
        let schema = json!({"properties": properties, "required": keys[..required], "additionalProperties": false});
        let mut shuffled = keys.clone();
        shuffled[6..].reverse();
        let missing = Vec::from_iter((required > 0).then(|| object(&keys[..required - 1])));
        check(schema, &[&object(&keys), &object(&shuffled)], &Vec::from_iter(missing.iter().map(String::as_str)));
    }
}

#[test]
fn what_is_left_to_llguidance_fits_in_with_the_rest() {
    let pair =
        json!({"type": "array", "prefixItems": [{"$ref": "#/properties/a"}, {"enum": [1, "b"]}], "items": false});
    let either = json!({"anyOf": [pair, {"type": "array", "items": {"type": "null"}, "minItems": 1, "maxItems": 2}]});
    let schema = json!({"type": "object", "properties": {"a": {"type": "string"}, "b": either, "never": false}});
    let valid = [r#"{"b": [ "\u00e9", 1 ] , "a": ""}"#, r#"{"b": [ null, null ]}"#, r#"{"b":[]}"#];
    check(schema, &valid, &[r#"{"b": [1]}"#, r#"{"b": [null, null, null]}"#, r#"{"never": 1}"#]);
}

#[test]
fn a_model_that_is_steered_is_given_the_schemas_order() {
    let (flag, names) = (json!({"type": "boolean"}), ["working", "a", "result"]);
    let schema = json!({"type": "object", "properties": Value::from_iter(names.map(|name| (name, flag.clone()))), "required": names});
    let mut constraint = compile(&holding(schema)).unwrap();
    // It would rather write anything than JSON, and has no wish for whitespace or for more keys.
    let prefers = |logits: &mut [f32]| {
        [1, END, b'}'.into()].into_iter().chain(33..127).find(|&token: &Token| logits[token as usize] == 0.0)
    };
    let tokens = std::iter::repeat_with(|| constraint.choose(&mut [0.0; 257], prefers).unwrap().unwrap());
    let text: String = tokens.take_while(|&token| token != END).map(|token| char::from(token as u8)).collect();
    assert_eq!(text, r#"{"working":false,"a":false,"result":false}"#);
}

#[test]
fn whatever_a_schemas_grammar_allows_is_valid() {
    let properties = json!({
        "a": {"type": "string", "maxLength": 3},
        "b/": {"type": ["array", "null"], "items": {"type": "number", "minimum": -2, "maximum": 3}, "maxItems": 2},
        "c": {"type": "string", "pattern": "^[é\"\\\\]{2}$"},
    });
    let schema =
        json!({"type": "object", "properties": properties, "required": ["c", "a"], "additionalProperties": false});
    let (expected, mut rng) = (holding(schema), StdRng::seed_from_u64(4));
    let replies = Vec::from_iter((0..40).filter_map(|_| babble(&expected, &mut rng)));
    assert!(replies.len() > 30);
    for reply in replies {
        let value: Value = serde_json::from_str(&reply).expect(&reply);
        let [a, c] = ["a", "c"].map(|key| value[key].as_str().expect(&reply));
        assert!(a.chars().count() <= 3 && c.matches(['é', '"', '\\']).count() == 2, "{reply}");
        let numbers = value["b/"].as_array().into_iter().flatten();
        assert!(numbers.map(|number| number.as_f64().unwrap()).all(|number| (-2.0..=3.0).contains(&number)), "{reply}");
    }
}
