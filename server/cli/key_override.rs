//! `--override-kv`: a key of the model's file with another value.

use candor_models::gguf::{Metadata, Value};

#[derive(Clone)]
pub(super) struct KeyOverride {
    key: String,
    value: Value,
}

impl KeyOverride {
    /// `KEY=TYPE:VALUE`, as llama-server has it.
    pub fn parse(text: &str) -> Result<KeyOverride, &'static str> {
        let read = || {
            let (key, typed) = text.split_once('=')?;
            let value = match typed.split_once(':')? {
                ("int", number) => Value::I64(number.parse().ok()?),
                ("float", number) => Value::F64(number.parse().ok()?),
                ("bool", flag) => Value::Bool(flag.parse().ok()?),
                ("str", text) => text.into(),
                _ => return None,
            };
            Some(KeyOverride { key: key.trim().to_owned(), value })
        };
        read().ok_or("expected KEY=TYPE:VALUE, where the type is int, float, bool or str")
    }

    pub fn apply(&self, metadata: &mut Metadata) {
        let KeyOverride { key, value } = self;
        match metadata.get(key) {
            Some(old) => tracing::info!("{key} is {value} by the flag --override-kv, in place of the file's {old}"),
            None => tracing::warn!(
                "{key} is {value} by the flag --override-kv; the file has no such key, so check its spelling"
            ),
        }
        metadata.set(key, value.clone());
    }
}
