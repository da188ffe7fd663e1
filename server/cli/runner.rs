//! Runs a model with no scheduler, for the commands that measure it. Each stream has pages of its own.

use candor_kernels::{Chunk, Limits, PAGE_TOKENS, PageId};
use candor_models::{LoadedStage, Model, ModelError, PagePolicy, Spec, Token};

use super::hardware::Hardware;
use crate::plan::Plan;

/// A plan's devices, opened with room for some streams.
pub(super) struct Streams {
    stages: Vec<LoadedStage>,
    limits: Limits,
    tables: Vec<Vec<Vec<PageId>>>,
}

impl Streams {
    /// Each stream has a run of pages in each group, which a sliding group goes round and round.
    pub fn open(hardware: Hardware, plan: &Plan, streams: usize, tokens: usize) -> Result<Streams, ModelError> {
        let length = tokens.div_ceil(PAGE_TOKENS);
        let ring = |window: usize| (window + plan.limits.batch_tokens).div_ceil(PAGE_TOKENS) + 1;
        let groups = || plan.pool_sizes.groups.iter().map(|group| group.policy);
        let run = |group: PagePolicy| group.window.map_or(length, ring).min(length).div_ceil(group.stride);
        let table = |stream: usize, group: PagePolicy| {
            (0..length).map(|page| PageId((stream * run(group) + page / group.stride % run(group)) as u32)).collect()
        };
        Ok(Streams {
            stages: hardware.open(plan, groups().map(|group| run(group) * streams).collect())?,
            limits: plan.limits,
            tables: (0..streams).map(|stream| groups().map(|group| table(stream, group)).collect()).collect(),
        })
    }

    pub fn run(self, spec: Spec) -> Result<Runner, ModelError> {
        Ok(Runner { model: Model::new(spec, self.stages)?, limits: self.limits, tables: self.tables })
    }
}

pub(super) struct Runner {
    pub model: Model,
    pub limits: Limits,
    /// For each stream, a block table for each cache group.
    pub tables: Vec<Vec<Vec<PageId>>>,
}

impl Runner {
    /// Runs any number of tokens in the first stream. The last can then be read as logits.
    pub fn prefill(&mut self, tokens: &[Token], start: usize) -> Result<(), ModelError> {
        let (batch, end) = (self.limits.batch_tokens, start + tokens.len());
        let mut parts = (start..).step_by(batch).zip(tokens.chunks(batch));
        parts.try_for_each(|(start, part)| self.forward(part, start, usize::from(start + part.len() == end)))
    }

    /// Runs one batch of the first stream. Its last `outputs` tokens can then be read as logits.
    pub fn forward(&mut self, tokens: &[Token], start: usize, outputs: usize) -> Result<(), ModelError> {
        self.model.forward(&[Chunk { sequence: 0, tokens, start, block_tables: &self.tables[0], outputs, drafts: 0 }])
    }
}
