//! A server with one model answers to any name, and its log says when that is not the model's.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

const MOST_NAMES: usize = 32;
const NAME_CHARS: usize = 100;

/// Those that have been logged.
#[derive(Default)]
pub(in crate::api) struct OtherNames(Mutex<HashSet<String>>);

impl OtherNames {
    pub(in crate::api) fn note(&self, asked: &str, own: &str) {
        let is_own = [own, own.trim_end_matches(":latest"), ""].iter().any(|name| name.eq_ignore_ascii_case(asked));
        let asked = String::from_iter(asked.chars().take(NAME_CHARS));
        let mut names = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_own && names.len() < MOST_NAMES && names.insert(asked.clone()) {
            tracing::warn!(
                "requests for {asked:?} are answered by {own}, the only model here. `candor serve` without --model serves several"
            );
        }
    }
}
