//! Tools and formats: their definitions, and what a request demands of them.

use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::api::error::ApiError;
use crate::api::prompt::Omission;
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
        "required" | "any" => Some(ToolChoice::Required),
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

/// A function in the shape that templates read. `parameters` is the dialect's name for its schema.
pub(in crate::api) fn definition(tool: &Fields, parameters: &str) -> Result<Value, ApiError> {
    let mut function = Map::from_iter([("name".into(), tool.require::<String>("name")?.into())]);
    function.extend(tool.get::<String>("description")?.map(|text| ("description".into(), text.into())));
    function.extend(tool.get(parameters)?.map(|schema| ("parameters".into(), schema)));
    function.extend((tool.get("strict")? == Some(true)).then(|| ("strict".into(), true.into())));
    Ok(json!({"type": "function", "function": function}))
}

/// A tool of chat, whose `function` goes to the template as it is. One of another type is left out.
pub(in crate::api) fn nested_definition(tool: &Fields) -> Result<Option<Value>, ApiError> {
    match (&*tool.kind()?, tool.get::<Value>("function")?) {
        (_, Some(function)) if function["name"].is_string() => {
            Ok(Some(json!({"type": "function", "function": function})))
        }
        ("" | "function", _) => Err(ApiError::field(tool.path(), "must be a function tool, with `function.name`")),
        (kind, _) => {
            tool.omit(Omission::Tool, kind);
            Ok(None)
        }
    }
}

/// The schema that the format in the field `name` asks for. It may stand beside the format's `type`, or inside
/// `json_schema`. `field` is the whole name.
pub(in crate::api) fn schema(fields: &Fields, name: &str, field: &'static str) -> Result<Option<Schema>, ApiError> {
    let format = fields.object(name)?;
    let nested = format.object("json_schema")?;
    for labels in [&format, &nested] {
        labels.first::<Value>(&["name", "strict"])?;
    }
    match (&*format.kind()?, nested.get("schema")?.or(format.get("schema")?)) {
        ("" | "text", None) => Ok(None),
        ("json_object", None) => bare_schema(field, json!({"type": "object"})),
        ("json_object" | "json_schema", Some(schema)) => bare_schema(field, schema),
        _ => Err(ApiError::field(field, "must have the type text or json_object, or json_schema with a `schema`")),
    }
}

pub(in crate::api) fn bare_schema(field: &'static str, value: Value) -> Result<Option<Schema>, ApiError> {
    match value {
        Value::Object(_) | Value::Bool(true) => Ok(Some(Schema { field, value })),
        _ => Err(ApiError::field(field, "must give its JSON schema as an object")),
    }
}
