//! Reads JSON schemas: their keys, choices and references, and the type of an argument that is written without quotes.

use std::collections::{BTreeSet, HashSet};

use serde_json::{Value, json};

/// How many schemas one argument's may unfold into. References can form a loop.
const MAX_STEPS: usize = 256;

/// The keywords of JSON Schema that constrain a value. Any other is a remark.
const ASSERTIONS: &str = "$dynamicRef $recursiveRef $ref additionalItems additionalProperties allOf anyOf const contains \
    dependencies dependentRequired dependentSchemas else enum exclusiveMaximum exclusiveMinimum format if items \
    maxContains maxItems maxLength maxProperties maximum minContains minItems minLength minProperties minimum multipleOf \
    not oneOf pattern patternProperties prefixItems properties propertyNames required then type unevaluatedItems \
    unevaluatedProperties uniqueItems";

pub(super) fn assertions(schema: &Value) -> impl Iterator<Item = &str> {
    let keywords = schema.as_object().into_iter().flat_map(|keywords| keywords.keys().map(String::as_str));
    keywords.filter(|keyword| ASSERTIONS.split(' ').any(|known| known == *keyword))
}

/// A keyword of `schema` that constrains values and is not among `known`.
pub(super) fn other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a str> {
    assertions(schema).find(|keyword| !known.contains(keyword))
}

pub(super) struct Property<'a> {
    pub key: &'a str,
    pub schema: &'a Value,
    pub is_required: bool,
}

/// The keys that an object's schema names, and the schema of any other. `None` if it is malformed.
pub(super) fn properties<'a>(schema: &'a Value) -> Option<(Vec<Property<'a>>, &'a Value)> {
    let other = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
    let required = schema.get("required").map_or(Some(&[][..]), |keys| keys.as_array().map(Vec::as_slice))?;
    let mut required: BTreeSet<&str> = required.iter().map(Value::as_str).collect::<Option<_>>()?;
    let listed = schema.get("properties").map_or(Some(None), |listed| listed.as_object().map(Some))?;
    let property = |(key, schema): (&'a String, _)| Property { key, schema, is_required: required.remove(&**key) };
    let mut properties: Vec<_> = listed.into_iter().flatten().map(property).collect();
    properties.extend(required.into_iter().map(|key| Property { key, schema: other, is_required: true }));
    Some((properties, other))
}

/// The schemas of which a value must match any one, if that is all that `schema` says.
pub(super) fn choices<'a>(schema: &'a Value, root: &Value) -> Option<&'a [Value]> {
    let alone = |keyword| schema[keyword].as_array().filter(|_| other_keyword(schema, &[keyword]).is_none());
    let exclusive = || alone("oneOf").filter(|choices| are_tagged(choices, root));
    alone("anyOf").or(alone("allOf").filter(|parts| parts.len() == 1)).or_else(exclusive).map(Vec::as_slice)
}

/// Whether these are objects that one required key tells apart, as in a discriminated union.
fn are_tagged(choices: &[Value], root: &Value) -> bool {
    let objects: Vec<_> = choices.iter().map(|choice| referred(choice, root).unwrap_or(choice)).collect();
    let tells_apart = |key: &Value| {
        let mut seen = HashSet::new();
        objects.iter().all(|object| {
            let tags = key.as_str().and_then(|key| listed(&object["properties"][key]));
            object["type"] == "object"
                && object["required"].as_array().is_some_and(|required| required.contains(key))
                && tags.is_some_and(|tags| tags.iter().all(|tag| tag.as_str().is_some_and(|tag| seen.insert(tag))))
        })
    };
    objects.first().and_then(|first| first["required"].as_array()).is_some_and(|keys| keys.iter().any(tells_apart))
}

/// What a schema that is only a reference points to.
fn referred<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str().filter(|_| other_keyword(schema, &["$ref"]).is_none())?.strip_prefix('#')?)
}

/// A part of `root` as a document of its own, in which its references still lead where they did.
pub(super) fn standalone(part: &Value, root: &Value) -> Value {
    fn redirect(schema: &mut Value) -> bool {
        if let Some(pointer) = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#')) {
            schema["$ref"] = format!("#/$defs/root{pointer}").into();
        }
        let has_own = schema.get("$ref").is_some();
        match schema {
            Value::Array(items) => items.iter_mut().fold(has_own, |found, item| redirect(item) | found),
            Value::Object(keywords) => keywords.values_mut().fold(has_own, |found, item| redirect(item) | found),
            _ => false,
        }
    }
    let mut alone = part.clone();
    if std::ptr::eq(part, root) || !redirect(&mut alone) {
        return alone;
    }
    let mut root = root.clone();
    redirect(&mut root);
    root.as_object_mut().map(|keywords| keywords.remove("$id"));
    json!({"allOf": [alone], "$defs": {"root": root}})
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
    if alone("$ref").is_some() {
        return Some(vec![referred(schema, root)?.clone()]);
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

pub(super) fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Whether a value is a number written as a whole one, of any length.
pub(super) fn is_integer(value: &Value) -> bool {
    value.as_number().is_some_and(|number| !number.as_str().contains(['.', 'e', 'E']))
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
    let fits = allows(type_of(&parsed)) || (is_integer(&parsed) && allows("integer"));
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
        (json!({"type": ["string", "integer"]}), "25000000000000000001", json!(25000000000000000001u128)),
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
