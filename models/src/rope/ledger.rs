//! Accounts for every key that speaks of RoPE, so that none can be left out or outvoted in silence.
//!
//! A key starts as open. It is settled when it is applied, agrees with what was applied, or is replaced by a flag. One
//! that is still open when the last layer has been read, or that was found to conflict, stops the load.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::gguf::Value;
use crate::keys::Keys;

/// Parts of the names of keys that belong to an image or audio encoder, which is not run.
const TOWERS: [&str; 3] = ["vision", "audio", "clip"];

pub(super) struct KeyLedger<'a> {
    /// Reading through this settles nothing.
    pub keys: Keys<'a>,
    open: BTreeMap<&'a str, &'a Value>,
    /// The keys that are not applied, each with the end of a sentence that says why.
    conflicts: BTreeMap<&'a str, (&'a Value, String)>,
}

impl<'a> KeyLedger<'a> {
    pub fn new(keys: Keys<'a>) -> KeyLedger<'a> {
        let open = keys.metadata.iter().filter(|(key, _)| speaks_of_rope(key)).collect();
        KeyLedger { keys, open, conflicts: BTreeMap::new() }
    }

    /// Reads a key that the caller applies. Any other spelling of it must have the same value.
    pub fn take<T>(&mut self, name: &str, read: impl FnOnce(Keys<'a>, &str) -> Result<T>) -> Result<T> {
        let (value, used) = (read(self.keys, name)?, self.keys.key(name));
        if let Some(applied) = self.keys.metadata.get(&used) {
            self.open.remove(used.as_str());
            self.expect(name, |other| same(other, applied), &format!("{used} is {applied}"));
        }
        Ok(value)
    }

    /// Settles a key in every spelling, because a flag replaces it or it cannot change an angle.
    pub fn replace(&mut self, name: &str) {
        for key in self.keys.spellings(name) {
            self.open.remove(key.as_str());
        }
    }

    /// Settles a key that is not applied, in each spelling that `agrees` with what is. Any other conflicts.
    pub fn expect(&mut self, name: &str, agrees: impl Fn(&Value) -> bool, but: &str) {
        for key in self.keys.spellings(name) {
            if let Some((key, value)) = self.open.remove_entry(key.as_str()).filter(|(_, value)| !agrees(value)) {
                self.conflicts.insert(key, (value, but.to_owned()));
            }
        }
    }

    /// As [`Self::expect`], for a number that must be one of `values`, or the zero that converters write for "unset".
    pub fn expect_among(&mut self, name: &str, values: &[f64], but: &str) {
        let agrees = |stated: f64| stated == 0.0 || values.iter().any(|value| near(stated, *value));
        self.expect(name, |value| value.as_float().is_some_and(agrees), but);
    }

    /// Records that a key has no effect, even if it was taken.
    pub fn conflict(&mut self, name: &str, but: &str) {
        let wanted = self.keys.key(name);
        if let Some((key, value)) = self.keys.metadata.iter().find(|(key, _)| *key == wanted) {
            self.open.remove(key);
            self.conflicts.insert(key, (value, but.to_owned()));
        }
    }

    /// A clause for each key that is not accounted for.
    pub fn unapplied(&self) -> Vec<String> {
        let conflicts = self.conflicts.iter().map(|(key, (value, but))| format!("{key} is {value:.80}, but {but}"));
        let unknown = self.open.iter().filter(|(key, value)| !self.repeats_own_key(key, value));
        conflicts.chain(unknown.map(|(key, _)| format!("candor does not understand {key}"))).collect()
    }

    /// Whether a key with another architecture's prefix, or with none, only says what the file's own key does.
    fn repeats_own_key(&self, key: &str, value: &Value) -> bool {
        let (prefix, rest) = key.split_once('.').unwrap_or_default();
        let own = |name| self.keys.metadata.get(&self.keys.key(name));
        prefix != self.keys.architecture && [key, rest].into_iter().filter_map(own).any(|own| same(own, value))
    }
}

fn speaks_of_rope(key: &str) -> bool {
    let key = key.to_lowercase();
    let is_rope = |word: &str| word.replace("proper", "").contains("rope") || ["rotary", "yarn"].contains(&word);
    (key.split(['.', '_']).any(is_rope) || key.contains(".attention.temperature"))
        && !key.split('.').any(|part| TOWERS.contains(&part))
}

/// Equal as far as an f32, in which files store numbers, can tell.
fn near(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-6 * b.abs()
}

fn same(a: &Value, b: &Value) -> bool {
    a == b || a.as_float().zip(b.as_float()).is_some_and(|(a, b)| near(a, b))
}
