//! Tools and formats: their definitions, and what a request demands of them.

use serde_json::{Map, Value, json};

use super::fields::{Fields, shorten};
use crate::api::error::ApiError;
use crate::output::{OutputOptions, Schema, ToolChoice};

/// A request's `tool_choice`.
pub(in crate::api) struct ToolSelection {
    choice: ToolChoice,
    /// The only tools that the model may use, if it may not use all.
    allowed: Option<Vec<String>>,
}

pub(in crate::api) fn choice(fields: &Fields) -> Result<ToolSelection, ApiError> {
    // Chat nests a choice's fields in an object named after its type, and Responses does not.
    fn inner(choice: &Value) -> &Value {
        choice["type"].as_str().and_then(|kind| choice.get(kind)).unwrap_or(choice)
    }
    let name = |tool: &Value| Some(inner(tool)["name"].as_str()?.to_owned());
    let mode = |mode: &Value| match mode.as_str()? {
        "auto" => Some(ToolChoice::Auto),
        "required" => Some(ToolChoice::Required),
        _ => None,
    };
    let read = |wire: &Value| {
        let (choice, allowed) = match wire["type"].as_str() {
            None if wire == "none" => (ToolChoice::Auto, Some(Vec::new())),
            None => (mode(wire)?, None),
            Some("function") => (ToolChoice::Named(name(wire)?), None),
            Some("allowed_tools") => {
                let names = inner(wire)["tools"].as_array()?.iter().map(name).collect::<Option<_>>()?;
                (mode(&inner(wire)["mode"])?, Some(names))
            }
            Some(_) => return None,
        };
        Some(ToolSelection { choice, allowed })
    };
    let problem = "must be auto, none or required, or an object of the type function or allowed_tools";
    read(&fields.get("tool_choice")?.unwrap_or(json!("auto"))).ok_or_else(|| ApiError::field("tool_choice", problem))
}

impl ToolSelection {
    pub(in crate::api) fn demand(&self, fields: &Fields, output: &mut OutputOptions) -> Result<(), ApiError> {
        output.tool_choice = self.choice.clone();
        output.single_call = fields.get("parallel_tool_calls")? == Some(false);
        Ok(())
    }

    /// The model is not shown a tool that it may not use.
    pub(in crate::api) fn narrow(&self, tools: &mut Vec<Value>) {
        if let Some(allowed) = &self.allowed {
            tools.retain(|tool| allowed.iter().any(|name| tool["function"]["name"] == **name));
        }
    }
}

/// A tool in the shape that templates read.
pub(in crate::api) fn definition(
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
) -> Value {
    let mut function = Map::from_iter([("name".into(), name.into())]);
    function.extend(description.map(|text| ("description".into(), text.into())));
    function.extend(parameters.map(|schema| ("parameters".into(), schema)));
    function.extend((strict == Some(true)).then(|| ("strict".into(), true.into())));
    json!({"type": "function", "function": function})
}

pub(in crate::api) fn built_in(field: impl Into<String>, kind: &str) -> ApiError {
    let problem = "and only function tools, which the client runs, are supported. Turn that tool off in the client";
    ApiError::field(field, format!("is a tool of the type {}, {problem}", shorten(kind)))
}

/// The schema that a format asks for. It may stand beside the format's `type`, or inside `json_schema`.
pub(in crate::api) fn schema(field: &'static str, mut format: Value) -> Result<Option<Schema>, ApiError> {
    let given = ["/json_schema/schema", "/schema"].into_iter().find_map(|path| Some(format.pointer_mut(path)?.take()));
    match (format["type"].as_str(), given) {
        (Some("text"), None) => Ok(None),
        (None, None) if format == json!({}) => Ok(None),
        (Some("json_object"), None) => bare_schema(field, json!({"type": "object"})),
        (Some("json_object" | "json_schema"), Some(schema)) => bare_schema(field, schema),
        _ => Err(ApiError::field(field, "must have the type text or json_object, or json_schema with a `schema`")),
    }
}

pub(in crate::api) fn bare_schema(field: &'static str, value: Value) -> Result<Option<Schema>, ApiError> {
    match value {
        Value::Object(_) | Value::Bool(true) => Ok(Some(Schema { field, value })),
        _ => Err(ApiError::field(field, "must give its JSON schema as an object")),
    }
}
