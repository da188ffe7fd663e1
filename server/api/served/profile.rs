//! What the routes that list and show models know of one. None of it needs the weights.

use std::path::Path;

use candor_models::gguf::Metadata;

use super::WeightsSummary;
use crate::api::request::defaults::Defaults;
use crate::chat::Templates;
use crate::plan::Plan;

#[derive(Clone, Copy)]
pub(in crate::api) struct Profile<'a> {
    pub name: &'a str,
    pub path: &'a Path,
    pub since: jiff::Timestamp,
    pub plan: &'a Plan,
    pub tokens: usize,
    pub metadata: &'a Metadata,
    pub weights: &'a WeightsSummary,
    pub templates: &'a Templates,
    pub defaults: &'a Defaults,
}

impl Profile<'_> {
    /// In Ollama's words. Clients offer tools and show reasoning only for a model that lists them.
    pub(in crate::api) fn capabilities(self) -> Vec<&'static str> {
        let all = [
            ("completion", self.plan.embedder.is_none()),
            ("embedding", self.plan.embedder.is_some_and(|embedder| !embedder.ranks())),
            ("reranking", self.plan.embedder.is_some_and(|embedder| embedder.ranks())),
            ("tools", self.templates.calls_tools()),
            ("thinking", self.templates.reasons()),
        ];
        all.into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
    }
}
