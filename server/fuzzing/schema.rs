//! Any schema is refused, or has a grammar that can be followed, and whose answers are JSON.

use std::sync::LazyLock;

use candor_models::Token;
use serde_json::{Value, json};

use super::{Dice, SIGNS};
use crate::engine::GrammarCompiler;
use crate::output::{OutputFormat, OutputOptions, Schema, Start, Syntax, ToolChoice};

const END: Token = 256;
const LONGEST_REPLY: usize = 200;
const KEYS: [&str; 6] = ["a", "b", "ab", "", "é\"\n", "$ref"];
const OF_ONE: [&str; 6] = ["items", "additionalProperties", "not", "contains", "propertyNames", "if"];
const OF_SEVERAL: [&str; 4] = ["anyOf", "oneOf", "allOf", "prefixItems"];
const OF_NAMED: [&str; 4] = ["properties", "properties", "$defs", "patternProperties"];

/// The other keywords, in groups, with the values that they are given.
static PLAIN: LazyLock<Value> = LazyLock::new(|| {
    let counts = json!([0, 1, 2, 70, 256, 257, 3000, 2147483647u32, 4294967296u64, u64::MAX, -1, 1.5, "1"]);
    json!([
        [["type"], ["object", "array", "string", "integer", "number", "boolean", "null", ["string", "null"], [], "x", 1]],
        [["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], counts],
        [["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"], [0, -1, 7, 0.25, 1e-9, 1e300, true]],
        [["$ref"], ["#", "#/", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/anyOf/0", "#/type", "other.json"]],
        [["required"], [["a"], ["a", "b", "a"], [""], [], [1], "a"]],
        [["enum", "const"], [["a", "b"], [1, null, "1"], [], [[], {"a": 1}], "", "</parameter>", 1.0]],
        [["pattern"], ["^a+$", "", "[", "\\d{2,300}", "(?=a)", "^[^\\s\\S]$", "a|\\bb", "^(é|\")*$"]],
        [["format"], ["date", "uuid", "email", "x"]],
        [["$id", "$schema", "x-guidance", "description"], ["a", {"lenient": true}]],
    ])
});

static COMPILER: LazyLock<GrammarCompiler> = LazyLock::new(|| {
    let bytes = Vec::from_iter(0..=u8::MAX);
    GrammarCompiler::new(bytes.chunks(1).chain([&[][..]]), &[END]).unwrap()
});

fn build(dice: &mut Dice, depth: usize) -> Value {
    let mut schema = json!({});
    let keywords = dice.below(5);
    for _ in 0..keywords.min(3) {
        let parts = |dice: &mut Dice| Vec::from_iter((0..dice.below(4)).map(|_| build(dice, depth + 1)));
        let (keyword, value) = match if depth < 6 { dice.below(6) } else { 0 } {
            3 => (*dice.pick(&OF_ONE), build(dice, depth + 1)),
            4 => (*dice.pick(&OF_SEVERAL), parts(dice).into()),
            5 => (*dice.pick(&OF_NAMED), parts(dice).into_iter().map(|part| (*dice.pick(&KEYS), part)).collect()),
            _ => {
                let group = dice.pick(PLAIN.as_array().unwrap());
                let [keyword, value] = [0, 1].map(|column| dice.pick(group[column].as_array().unwrap()));
                (keyword.as_str().unwrap(), value.clone())
            }
        };
        schema[keyword] = value;
    }
    if keywords == 4 && depth > 0 && dice.below(4) == 0 { (dice.below(2) == 0).into() } else { schema }
}

pub fn schema(bytes: &[u8]) -> bool {
    let mut dice = Dice(bytes);
    let (signs, schema) = (SIGNS.get(dice.below(2 * SIGNS.len())), build(&mut dice, 0));
    let format = match signs {
        Some(signs) => {
            let tools = vec![json!({"function": {"name": "f", "parameters": schema}})];
            let options = OutputOptions { tool_choice: ToolChoice::Required, ..OutputOptions::default() };
            OutputFormat::new(Syntax::detect(signs), Start::Answer, tools, options)
        }
        None => {
            let schema = Some(Schema { field: "", value: schema.clone() });
            OutputFormat::raw(OutputOptions { schema, ..OutputOptions::default() })
        }
    };
    let Ok(mut constraint) = format.grammar().and_then(|grammar| COMPILER.compile(grammar.unwrap())) else {
        return false;
    };
    let mut reply = Vec::new();
    while reply.len() < LONGEST_REPLY {
        // Out of choices, it closes what it can.
        let draw = |logits: &mut [f32]| {
            let closers = b"\"}]<".map(Token::from);
            let order = [END].into_iter().chain(closers).chain(33..END).chain(0..33);
            let allowed = Vec::from_iter(order.filter(|&token| logits[token as usize].is_finite()));
            (!allowed.is_empty()).then(|| *dice.pick(&allowed))
        };
        match constraint.choose(&mut [0.0; 257], draw) {
            Ok(Some(END)) => {
                let is_json = || serde_json::from_slice::<Value>(&reply).is_ok();
                assert!(signs.is_some() || is_json(), "{schema} gives {}", reply.escape_ascii());
                break;
            }
            Ok(Some(byte)) => reply.push(byte as u8),
            // A schema that nothing satisfies may show that only now, and its request then gets 400.
            Ok(None) | Err(_) => return false,
        }
    }
    true
}
