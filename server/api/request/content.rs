//! The text of a message's content, in any dialect.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::fields::Fields;
use crate::api::error::ApiError;
use crate::api::prompt::Omission;
use crate::chat::{Message, Role};

/// Parts of content, which get a line each.
#[derive(Default)]
pub(in crate::api) struct ContentText {
    lines: Vec<String>,
    /// The first part that the model cannot read.
    omitted: Option<String>,
    /// The model would copy a note in its own turn, so it is told of what is left out only in the others.
    is_own: bool,
}

impl ContentText {
    pub(in crate::api) fn of(role: Role) -> ContentText {
        ContentText { is_own: role == Role::Assistant, ..ContentText::default() }
    }

    /// Adds a field that is a string, a part or a list of parts, if it is there.
    pub(in crate::api) fn read(mut self, fields: &Fields, name: &str) -> Result<ContentText, ApiError> {
        self.add(fields, name).map(|()| self)
    }

    pub(in crate::api) fn add(&mut self, fields: &Fields, name: &str) -> Result<(), ApiError> {
        match fields.raw(name).map(|json| json.as_bytes()[0]) {
            None => {}
            Some(b'"') => self.lines.push(fields.require(name)?),
            Some(b'{') => self.add_part(&fields.object(name)?)?,
            Some(b'[') => match fields.get_compact::<Vec<String>>(name) {
                Ok(texts) => self.lines.extend(texts.into_iter().flatten()),
                Err(_) => fields.objects(name)?.try_for_each(|part| self.add_part(&part?))?,
            },
            Some(_) => return Err(fields.invalid(name, "must be a string or a list of parts")),
        }
        Ok(())
    }

    pub(in crate::api) fn add_part(&mut self, part: &Fields) -> Result<(), ApiError> {
        let kind = part.kind()?;
        let names: &[&str] = match &*kind {
            "" | "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                self.lines.push(part.require("text")?);
                &[]
            }
            "refusal" => &["refusal"],
            // A search for tools answers with these. The model has been shown every tool already.
            "tool_reference" => &["tool_name"],
            "search_result" => &["title", "source", "content"],
            "document" => return self.add_document(part),
            _ => {
                self.omit(part, &kind);
                &[]
            }
        };
        names.iter().try_for_each(|name| self.add(part, name))
    }

    fn add_document(&mut self, document: &Fields) -> Result<(), ApiError> {
        let source = document.object("source")?;
        ["title", "context"].into_iter().try_for_each(|name| self.add(document, name))?;
        source.raw("media_type");
        match &*source.kind()? {
            "text" => self.add(&source, "data"),
            "content" => self.add(&source, "content"),
            _ => {
                self.omit(&source, "document");
                Ok(())
            }
        }
    }

    fn omit(&mut self, part: &Fields, kind: &str) {
        let what = ["image", "audio", "video", "file", "document"].into_iter().find(|what| kind.contains(what));
        part.omit(Omission::Content, kind);
        self.stand_in(part.path().to_owned(), what.unwrap_or("content"));
    }

    /// Tells the model that it misses something, which is at this place in the request.
    pub(in crate::api) fn stand_in(&mut self, place: String, what: &str) {
        self.lines.extend((!self.is_own).then(|| format!("[{what} omitted: this model reads only text]")));
        self.omitted.get_or_insert(place);
    }

    pub(in crate::api) fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub(in crate::api) fn text(mut self) -> String {
        if self.lines.len() == 1 { self.lines.remove(0) } else { self.lines.join("\n") }
    }

    pub(in crate::api) fn message(mut self, role: Role) -> Message {
        Message { role, omitted: self.omitted.take(), content: self.text(), ..Message::default() }
    }
}

/// The keys in which a part has what it carries, besides the one that is named after its type.
const PAYLOAD_KEYS: [&str; 8] =
    ["text", "source", "data", "image_url", "tool_name", "file_id", "file_data", "file_url"];

/// Whether this is text or a list of parts. A tool's own records may have a `type` too, but no part's payload.
fn is_content(json: &str) -> bool {
    type Item<'a> = BTreeMap<String, &'a RawValue>;
    let is_part = |item: &Item| {
        let kind = item.get("type").and_then(|kind| serde_json::from_str::<String>(kind.get()).ok());
        kind.is_some_and(|kind| PAYLOAD_KEYS.iter().chain([&&*kind]).any(|key| item.contains_key(*key)))
    };
    let are_parts = |items: Vec<Item>| {
        items.iter().any(is_part) && items.iter().all(|item| item.contains_key("type") || item.contains_key("text"))
    };
    json.starts_with('"') || json == "[]" || serde_json::from_str(json).is_ok_and(are_parts)
}

/// A tool's result, with its status in front unless it succeeded. Templates have no other place for that.
pub(in crate::api) fn result(fields: &Fields, name: &str, call_id: Option<String>) -> Result<Message, ApiError> {
    // Some clients give a result as the JSON that their tool returned.
    let result = match fields.raw(name) {
        Some(json) if !is_content(json) => json.to_owned(),
        _ => ContentText::default().read(fields, name)?.text(),
    };
    let status = fields.get::<String>("status").ok().flatten();
    let content = match if fields.get("is_error")? == Some(true) { Some("error") } else { status.as_deref() } {
        None | Some("" | "completed" | "success" | "ok") => result,
        Some("failed" | "error") => format!("Error: {result}"),
        Some(status) => format!("Status: {status}\n{result}"),
    };
    Ok(Message { role: Role::Tool, content, tool_call_id: call_id, ..Message::default() })
}
