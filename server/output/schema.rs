//! Reads JSON schemas: their keys, choices and references, and the type of an argument that is written without quotes.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Map, Value, json};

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
                && tags.is_some_and(|tags| tags.iter().all(|tag| tag.as_str().is_some_and(|tag| seen.insert(tag))))
                && object["required"].as_array().is_some_and(|required| required.contains(key))
        })
    };
    objects.first().and_then(|first| first["required"].as_array()).is_some_and(|keys| keys.iter().any(tells_apart))
}

/// The part of `root` that a reference points to.
pub(super) fn target<'a>(reference: &str, root: &'a Value) -> Option<&'a Value> {
    if reference == "#/" { Some(root) } else { root.pointer(reference.strip_prefix('#')?) }
}

/// What a schema that is only a reference points to.
fn referred<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    target(schema["$ref"].as_str().filter(|_| other_keyword(schema, &["$ref"]).is_none())?, root)
}

/// Calls `change` on every object in `value`.
pub(super) fn each_object(value: &mut Value, change: &mut impl FnMut(&mut Map<String, Value>)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| each_object(item, change)),
        Value::Object(object) => {
            change(object);
            object.values_mut().for_each(|item| each_object(item, change));
        }
        _ => {}
    }
}

/// A part of `root` as a document of its own, with a copy of each part that its references lead to. `None` as soon as
/// `may_copy` refuses one.
pub(super) fn standalone(part: &Value, root: &Value, mut may_copy: impl FnMut(&Value) -> bool) -> Option<Value> {
    if std::ptr::eq(part, root) {
        return Some(part.clone());
    }
    let (mut parts, mut positions, mut copies) = (vec![part], HashMap::new(), Vec::new());
    while let Some(&part) = parts.get(copies.len()) {
        let mut copy = may_copy(part).then(|| part.clone())?;
        each_object(&mut copy, &mut |object| {
            if let Some(referred) = object.get("$ref").and_then(|reference| target(reference.as_str()?, root)) {
                let position = *positions.entry(std::ptr::from_ref(referred)).or_insert(parts.len());
                parts.extend((position == parts.len()).then_some(referred));
                object["$ref"] = format!("#/$defs/parts/allOf/{}", position - 1).into();
            }
        });
        copies.push(copy);
    }
    let alone = copies.remove(0);
    Some(if copies.is_empty() { alone } else { json!({"allOf": [alone], "$defs": {"parts": {"allOf": copies}}}) })
}

/// The values of one type that a schema allows, or all of them where it does not give their types.
pub(super) struct Alternative<'a> {
    pub kind: Option<&'a str>,
    pub schema: &'a Value,
}

impl<'a> Alternative<'a> {
    pub fn narrowed(&self) -> Cow<'a, Value> {
        let mut schema = Cow::Borrowed(self.schema);
        if let Some(kind) = self.kind.filter(|&kind| schema["type"] != kind) {
            schema.to_mut()["type"] = kind.into();
        }
        schema
    }
}

/// The alternatives that `schema` allows, through any choices and references into `root`, which may form a loop.
pub(super) fn alternatives<'a>(schema: &'a Value, root: &'a Value) -> Vec<Alternative<'a>> {
    let (mut pending, mut seen, mut settled) = (vec![schema], HashSet::new(), Vec::new());
    while let Some(schema) = pending.pop() {
        if !seen.insert(std::ptr::from_ref(schema)) {
            continue;
        }
        let alone = |keyword| schema[keyword].as_array().filter(|_| other_keyword(schema, &[keyword]).is_none());
        let choices = alone("anyOf").or(alone("oneOf")).or(alone("allOf").filter(|parts| parts.len() == 1));
        if let Some(parts) = referred(schema, root).map(std::slice::from_ref).or(choices.map(Vec::as_slice)) {
            pending.extend(parts);
            continue;
        }
        let kinds: BTreeSet<_> = match (&schema["type"], listed(schema)) {
            (Value::Array(kinds), _) => kinds.iter().map(Value::as_str).collect(),
            (Value::Null, Some(listed)) => listed.iter().map(|value| Some(type_of(value))).collect(),
            (kind, _) => [kind.as_str()].into(),
        };
        settled.extend(kinds.into_iter().map(|kind| Alternative { kind, schema }));
    }
    settled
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
    let allows = |kind: &str| alternatives.iter().any(|alternative| alternative.kind == Some(kind));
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
