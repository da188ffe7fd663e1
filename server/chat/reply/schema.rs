//! The types of a tool's arguments, for the syntaxes in which only the schema tells the number 1 from the string "1".

use serde_json::{Value, json};

/// How many schemas one argument's may unfold into. References can form a loop.
const MAX_STEPS: usize = 256;

/// Keywords that describe a value without constraining it.
const ANNOTATIONS: [&str; 11] = [
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "readOnly",
    "title",
];

/// A keyword of `schema` that constrains values and is not among `known`.
pub(super) fn other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a str> {
    let mut keywords = schema.as_object()?.keys().map(String::as_str);
    keywords.find(|keyword| !known.contains(keyword) && !ANNOTATIONS.contains(keyword) && !keyword.starts_with("x-"))
}

/// The alternatives that `schema` allows. Where it can be done exactly, each has a single `type`. `root` is the schema
/// that references point into.
pub(super) fn alternatives(schema: &Value, root: &Value) -> Vec<Value> {
    let (mut pending, mut settled) = (vec![schema.clone()], Vec::new());
    for _ in 0..MAX_STEPS {
        let Some(schema) = pending.pop() else { break };
        match unfold(&schema, root) {
            Some(parts) => pending.extend(parts),
            None => settled.push(schema),
        }
    }
    settled.extend(pending);
    settled
}

fn unfold(schema: &Value, root: &Value) -> Option<Vec<Value>> {
    let alone = |keyword| schema.get(keyword).filter(|_| other_keyword(schema, &[keyword]).is_none());
    let with_type = |kind: Value| {
        let mut schema = schema.clone();
        schema["type"] = kind;
        schema
    };
    if let Some(reference) = alone("$ref") {
        return Some(vec![root.pointer(reference.as_str()?.strip_prefix('#')?)?.clone()]);
    }
    if let Some(parts) = alone("anyOf").or(alone("oneOf")).or(alone("allOf").filter(|parts| parts.get(1).is_none())) {
        return parts.as_array().cloned();
    }
    let kinds = match schema.get("type") {
        Some(kinds) => kinds.as_array()?.clone(),
        None => {
            let mut kinds: Vec<_> = listed(schema)?.iter().map(type_of).collect();
            kinds.sort_unstable();
            kinds.dedup();
            kinds.into_iter().map(Value::from).collect()
        }
    };
    Some(kinds.into_iter().map(with_type).collect())
}

/// The values of a schema that lists them.
pub(super) fn listed(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| Some(schema.get("enum")?.as_array()?))
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The value of the argument `key`, written as `text` without quotes. It is a string unless it reads as JSON of some
/// other type, and then too if the schema allows strings but not that type.
pub(super) fn value(text: &str, key: &str, parameters: &Value) -> Value {
    let parsed = match text.trim() {
        // Some templates print past arguments as Python does, and the model follows them.
        "True" => json!(true),
        "False" => json!(false),
        "None" => Value::Null,
        json => match serde_json::from_str(json) {
            Ok(Value::String(_)) | Err(_) => return text.into(),
            Ok(parsed) => parsed,
        },
    };
    let alternatives = alternatives(&parameters["properties"][key], parameters);
    let allows = |kind: &str| alternatives.iter().any(|schema| schema["type"] == kind);
    let fits = allows(type_of(&parsed)) || (parsed.is_i64() && allows("integer"));
    if allows("string") && !fits { text.into() } else { parsed }
}

#[test]
fn the_schema_decides_what_bare_text_is() {
    let cases = [
        (json!({"type": "string"}), "12", json!("12")),
        (json!({"type": "string"}), "None", json!("None")),
        (json!({"type": "string"}), "{\"a\": 1}\n", json!("{\"a\": 1}\n")),
        (json!({"type": "string"}), "\"quoted\"", json!("\"quoted\"")),
        (json!({"type": "integer"}), " 12\n", json!(12)),
        (json!({"type": "integer"}), "twelve", json!("twelve")),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": ["string", "null"]}), "null", json!(null)),
        (json!({"type": ["string", "null"]}), "1.10", json!("1.10")),
        (json!({"anyOf": [{"type": "string"}, {"type": "integer"}]}), "7", json!(7)),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"allOf": [{"$ref": "#/$defs/id"}], "description": "An id"}), "007e1", json!("007e1")),
        (json!({"$ref": "#/$defs/id"}), "7", json!("7")),
        (json!({"$ref": "#/properties/a"}), "7", json!(7)),
        (json!(null), "[1]", json!([1])),
    ];
    for (schema, text, expected) in cases {
        let parameters = json!({"properties": {"a": schema}, "$defs": {"id": {"type": "string"}}});
        assert_eq!(value(text, "a", &parameters), expected, "{schema}");
    }
}
