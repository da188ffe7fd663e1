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

/// The types that a schema allows a value, as far as they can be told.
pub(super) struct Expected<'a> {
    /// None allows anything.
    alternatives: Vec<Alternative<'a>>,
    root: &'a Value,
}

impl<'a> Expected<'a> {
    pub fn any() -> Self {
        Expected { alternatives: Vec::new(), root: &Value::Null }
    }

    /// The object of a call's arguments.
    pub fn arguments(parameters: Option<&'a Value>) -> Self {
        let root = parameters.unwrap_or(&Value::Null);
        Expected {
            alternatives: vec![Alternative { kind: Some("object"), schema: referred(root, root).unwrap_or(root) }],
            root,
        }
    }

    /// Whether a value that begins as `json` does has one of the types.
    pub fn allows(&self, json: &str) -> bool {
        let kinds: &[&str] = match json.as_bytes().first() {
            Some(b'{') => &["object"],
            Some(b'[') => &["array"],
            Some(b'"') => &["string"],
            Some(b't' | b'f') => &["boolean"],
            Some(b'n') => &["null"],
            _ if json.contains(['.', 'e', 'E']) => &["number"],
            _ => &["number", "integer"],
        };
        self.alternatives.is_empty()
            || self.alternatives.iter().any(|one| one.kind.is_none_or(|kind| kinds.contains(&kind)))
    }

    pub fn is_only_string(&self) -> bool {
        !self.alternatives.is_empty() && self.alternatives.iter().all(|one| one.kind == Some("string"))
    }

    pub fn member(&self, key: &str) -> Self {
        self.inside("object", |object| object["properties"].get(key))
    }

    pub fn item(&self) -> Self {
        self.inside("array", |array| array.get("items").filter(|_| array.get("prefixItems").is_none()))
    }

    /// A part of the one alternative of this kind.
    fn inside(&self, kind: &str, part: impl Fn(&'a Value) -> Option<&'a Value>) -> Self {
        let mut outer = self.alternatives.iter().filter(|one| one.kind.is_none_or(|own| own == kind));
        let part = outer.next().filter(|_| outer.next().is_none()).and_then(|only| part(only.schema));
        Expected { alternatives: part.map(|part| alternatives(part, self.root)).unwrap_or_default(), root: self.root }
    }
}

/// Takes out of a schema the keywords that a grammar may be unable to hold a value to. Its structure and types stay.
pub(super) fn loosen(schema: &mut Value) {
    const MAPS: [&str; 3] = ["properties", "$defs", "definitions"];
    const PARTS: [&str; 5] = ["items", "additionalProperties", "anyOf", "allOf", "prefixItems"];
    const KEPT: [&str; 9] = ["$ref", "type", "enum", "const", "required", "minimum", "maximum", "minItems", "maxItems"];
    match schema {
        Value::Array(parts) => parts.iter_mut().for_each(loosen),
        Value::Object(keywords) => {
            if let Some(choices) = keywords.remove("oneOf") {
                keywords.insert("anyOf".into(), choices);
            }
            keywords.retain(|keyword, _| [&MAPS[..], &PARTS, &KEPT].iter().any(|known| known.contains(&&**keyword)));
            for (keyword, value) in keywords {
                match value {
                    Value::Object(parts) if MAPS.contains(&&**keyword) => parts.values_mut().for_each(loosen),
                    part if PARTS.contains(&&**keyword) => loosen(part),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}
