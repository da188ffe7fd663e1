//! What the engine needs of a model, and the loaded model as such a one.

use std::error::Error;
use std::ops::Range;
use std::time::Instant;

use candor_kernels::Chunk;
use candor_models::gguf::FileWatch;
use candor_models::{DraftModel, Model};

use super::cache::CacheCopy;

/// Something after which the model's state cannot be trusted.
pub(super) type Fault = Box<dyn Error>;

/// Which of two models is meant. They share their scratch memory, so only the last run's outputs can be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ModelRole {
    Target,
    Draft,
}

/// What the engine must know of a draft model or a prediction layer.
#[derive(Clone, Copy, Debug)]
pub(super) struct DraftShape {
    /// The tokens that it has embeddings for.
    pub vocab: usize,
    /// The values of a hidden state that it reads with each token. A draft model reads none.
    pub hidden_size: usize,
    /// Whether it keeps nothing but each token's keys and values.
    pub rewinds: bool,
}

pub(super) trait Forward {
    fn draft_shape(&self) -> Option<DraftShape>;
    fn copy(&mut self, copy: CacheCopy) -> Result<(), Fault>;
    /// `hidden` is for a prediction layer.
    fn run(&mut self, role: ModelRole, chunks: &[Chunk], hidden: &[f32]) -> Result<(), Fault>;
    /// One row for each of these outputs of the last run, which are numbered across its chunks.
    fn logits(&mut self, role: ModelRole, outputs: Range<usize>) -> Result<&mut [f32], Fault>;
    fn hidden_states(&mut self, role: ModelRole, outputs: Range<usize>) -> Result<&[f32], Fault>;
    /// Each chunk has the leading drafts of one in the target's last run.
    fn accept_drafts(&mut self, chunks: &[Chunk]) -> Result<(), Fault>;

    /// The clock that its work is timed by.
    fn now(&self) -> Instant {
        Instant::now()
    }
}

fn draft(model: &mut Model) -> Result<DraftModel<'_>, Fault> {
    Ok(model.draft().ok_or("the model has no draft")?)
}

/// The files are checked after they have been read, so no token comes of weights that changed meanwhile.
impl Forward for (Model, FileWatch) {
    fn draft_shape(&self) -> Option<DraftShape> {
        self.0.spec().draft().map(|draft| DraftShape {
            vocab: draft.vocab(),
            hidden_size: if draft.is_prediction_layer() { draft.hidden_size() } else { 0 },
            rewinds: draft.rewinds(),
        })
    }

    fn copy(&mut self, copy: CacheCopy) -> Result<(), Fault> {
        Ok(match copy {
            CacheCopy::Page { group, from, to } => self.0.copy_page(group, from, to),
            CacheCopy::State { from, to } => self.0.copy_state(from, to),
        }?)
    }

    fn run(&mut self, role: ModelRole, chunks: &[Chunk], hidden: &[f32]) -> Result<(), Fault> {
        let (model, files) = self;
        match role {
            ModelRole::Target => model.forward(chunks),
            ModelRole::Draft => draft(model)?.forward(chunks, hidden),
        }?;
        Ok(files.check()?)
    }

    fn logits(&mut self, role: ModelRole, outputs: Range<usize>) -> Result<&mut [f32], Fault> {
        let (model, files) = self;
        let rows = match role {
            ModelRole::Target => model.logits(outputs),
            ModelRole::Draft => draft(model)?.logits(outputs),
        }?;
        files.check()?;
        Ok(rows)
    }

    fn hidden_states(&mut self, role: ModelRole, outputs: Range<usize>) -> Result<&[f32], Fault> {
        Ok(match role {
            ModelRole::Target => self.0.hidden_states(outputs),
            ModelRole::Draft => draft(&mut self.0)?.hidden_states(outputs),
        }?)
    }

    fn accept_drafts(&mut self, chunks: &[Chunk]) -> Result<(), Fault> {
        Ok(self.0.accept_drafts(chunks)?)
    }
}
