//! The rules for arguments that are written one by one between tags, with strings unquoted.

use serde_json::{Value, json};

use super::GrammarError::{self, Unenforceable};
use super::json::Notation;
use super::lark::{Items, Lark, Rule, mark, quote, repeated, without};
use super::schema::{self, Alternative};
use super::syntax::Pair;

impl Lark {
    /// A call's arguments, in any order.
    pub(super) fn pairs(&mut self, pair: &Pair, parameters: &Value) -> Rule {
        if let Some(keyword) =
            schema::other_keyword(parameters, &["type", "properties", "required", "additionalProperties"])
        {
            return Err(untaggable(keyword));
        }
        self.begin(parameters)?;
        let malformed = || Unenforceable("`properties` must be an object, and `required` a list of its keys".into());
        let (properties, other) = schema::properties(parameters).ok_or_else(malformed)?;
        // A key and the mark that closes it are one lexeme, so that one key may be the beginning of another.
        let keys = properties.iter().map(|property| quote(property.key)).chain([quote("")]);
        let unlisted = format!(r#"/[^<>"\n]{{1,64}}/ & ~({})"#, Vec::from_iter(keys).join(" | "));
        let marks: Vec<_> = pair.middle[1..].iter().map(|text| mark(text)).collect();
        let mut argument = |key: &str, schema| -> Rule {
            let key = self.define("KEY", &format!("({key}) {}", quote(pair.middle[0])));
            let value = self.tagged_value(pair, schema, parameters)?;
            Ok(self.define("argument", &format!("{} {key} {} {value}", mark(pair.open), marks.join(" "))))
        };
        let mut items = Items::default();
        for property in &properties {
            let list = if property.is_required { &mut items.required } else { &mut items.optional };
            list.push(argument(&quote(property.key), property.schema)?);
        }
        items.extra = (*other != false).then(|| argument(&unlisted, other)).transpose()?;
        Ok(self.any_order(items, "", r#""""#))
    }

    /// One value and its closing marker.
    fn tagged_value(&mut self, pair: &Pair, schema: &Value, root: &Value) -> Rule {
        let [string, other] = pair.types.unwrap_or_default().map(mark);
        let (padding, close) = (quote(pair.padding), quote(pair.close));
        let mut rules = Vec::new();
        let (mut alternatives, anything) = (schema::alternatives(schema, root), &json!({}));
        if alternatives.iter().any(|one| schema::other_keyword(one.schema, &[]).is_none() && *one.schema != false) {
            alternatives = vec![Alternative { kind: Some("string"), schema: anything }];
            alternatives.extend(pair.types.map(|_| Alternative { kind: None, schema: anything }));
        }
        for schema in alternatives.iter().map(Alternative::narrowed) {
            self.spend(0)?;
            if schema["type"] == "string" {
                let text = self.define("STRING", &format!("{padding} ({}) {padding} {close}", text(pair, &schema)?));
                rules.push(format!("{string} {text}"));
                continue;
            }
            if schema.get("type").is_none() && pair.types.is_none() {
                return Err(untaggable(schema::other_keyword(&schema, &[]).unwrap_or("false")));
            }
            let padding = if pair.padding.is_empty() { "" } else { &padding };
            // Templates that print past arguments as Python does teach the model its spellings.
            let python =
                match schema["type"].as_str().filter(|_| pair.types.is_none() && schema::listed(&schema).is_none()) {
                    Some("boolean") => r#"| "True" | "False""#,
                    Some("null") => r#"| "None""#,
                    _ => "",
                };
            let json = self.value(&schema, root, Notation::Json);
            rules.push(format!("{other} {padding} ({json} {python}) {}", mark(pair.close)));
        }
        match rules.is_empty() {
            true => Err(Unenforceable("an argument's schema allows no value".into())),
            false => Ok(format!("({})", rules.join(" | "))),
        }
    }
}

/// The strings that a schema allows, written without quotes.
fn text(pair: &Pair, schema: &Value) -> Rule {
    if let Some(keyword) = schema::other_keyword(schema, &["type", "enum", "const", "minLength", "maxLength"]) {
        return Err(untaggable(keyword));
    }
    if let Some(listed) = schema::listed(schema) {
        return Ok(Vec::from_iter(listed.iter().filter_map(Value::as_str).map(quote)).join(" | "));
    }
    let counted = repeated("/(?s:.)/", schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
    Ok(format!("{counted} & {}", without(&[pair.open, pair.close])))
}

fn untaggable(keyword: &str) -> GrammarError {
    Unenforceable(format!("this model writes arguments as tags, in which `{keyword}` is not supported"))
}
