//! The largest schemas that become grammars. Compiling one cannot be interrupted, so these bound its time and its stack.

use std::collections::HashSet;

use serde_json::Value;

use super::{GrammarError, schema};

/// The items of any list or object but an `enum`: keys, choices or tools. A parser's work for a token grows with them.
pub(super) const MAX_WIDTH: usize = 5000;
/// The JSON values in all of a request's schemas.
pub(super) const MAX_VALUES: usize = 100_000;
/// The levels of a schema, plus those of each part that it refers to, since references may lead through them all.
pub(super) const MAX_DEPTH: usize = 4096;
/// The lexer has a state for each remainder of a `multipleOf` without its point, and computes in 32 bits.
const MAX_REMAINDERS: usize = 100_000;
const MAX_DECIMALS: usize = 8;
/// The rules that are written for a request.
pub(super) const MAX_RULE_BYTES: usize = 4 << 20;

/// The most stack that llguidance takes for a level of a schema.
pub(crate) const LEVEL_STACK_BYTES: usize = 12 << 10;
/// For any thread that compiles or follows a grammar. Only what is touched takes memory.
pub(crate) const GRAMMAR_STACK_BYTES: usize = MAX_DEPTH * LEVEL_STACK_BYTES + (16 << 20);

#[derive(Clone, Default)]
pub(super) struct SchemaSize {
    pub values: usize,
    /// As [`MAX_DEPTH`] counts it.
    pub depth: usize,
    /// The largest `minLength` or `maxLength`.
    pub longest_string: u64,
    pub most_properties: usize,
}

impl SchemaSize {
    /// `earlier_values` are those of the request's other schemas.
    pub fn of(root: &Value, earlier_values: usize) -> Result<SchemaSize, GrammarError> {
        let (mut size, mut references) =
            (SchemaSize { values: earlier_values, ..SchemaSize::default() }, HashSet::new());
        let (mut pending, mut remainders) = (vec![("", root)], 0usize);
        while let Some((key, value)) = pending.pop() {
            let before = pending.len();
            match (key, value) {
                ("$ref", Value::String(reference)) => _ = references.insert(reference),
                ("minLength" | "maxLength", Value::Number(length)) => {
                    size.longest_string = size.longest_string.max(length.as_u64().unwrap_or(0));
                }
                ("multipleOf", Value::Number(step)) => {
                    let step = step.as_f64().unwrap_or(f64::MAX).abs().to_string();
                    let (whole, decimals) = step.split_once('.').unwrap_or((&step, ""));
                    remainders = remainders.saturating_add([whole, decimals].concat().parse().unwrap_or(usize::MAX));
                    within(decimals.len(), MAX_DECIMALS, "decimals in a `multipleOf`")?;
                    within(remainders, MAX_REMAINDERS, "possible remainders under `multipleOf`")?;
                }
                (_, Value::Array(items)) => pending.extend(items.iter().map(|item| ("", item))),
                (_, Value::Object(items)) => pending.extend(items.iter().map(|(key, item)| (key.as_str(), item))),
                _ => {}
            }
            size.values += 1;
            within(size.values, MAX_VALUES, "JSON values")?;
            if key == "properties" {
                size.most_properties = size.most_properties.max(pending.len() - before);
            }
            if key != "enum" || !value.is_array() {
                within(pending.len() - before, MAX_WIDTH, "keys or choices in one place")?;
            }
        }
        let referred = references.into_iter().map(|reference| schema::target(reference, root).unwrap_or(root));
        for part in referred.chain([root]) {
            size.depth += levels(part);
            within(size.depth, MAX_DEPTH, "levels of nesting, with those of every part that it refers to")?;
        }
        Ok(size)
    }
}

fn levels(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(levels).max().unwrap_or(0),
        Value::Object(items) => 1 + items.values().map(levels).max().unwrap_or(0),
        _ => 0,
    }
}

pub(super) fn within(count: usize, limit: usize, what: &str) -> Result<(), GrammarError> {
    let cause = || format!("it has more than {limit} {what}. Send a smaller schema, or do not have it enforced");
    if count <= limit { Ok(()) } else { Err(GrammarError::Unenforceable(cause())) }
}
