//! A loaded model: its spec, with a back end for each range of its layers. Which devices those are is the caller's
//! affair.

use std::ops::Range;

use candor_kernels::{
    Backend, BackendNeeds, Chunk, DeviceError, Limits, PAGE_TOKENS, PageId, Router, StateSlot, Vector,
};

use crate::decoder;
use crate::error::{Result, refuse};
use crate::spec::{Embedder, Layer, Spec};
use crate::stage::PipelineStage;

/// Some layers with the back end that runs them. It is the only way in which a model's weights reach one, so they are
/// always checked first.
pub struct LoadedStage {
    layers: Range<usize>,
    backend: Box<dyn Backend>,
}

impl LoadedStage {
    /// `open` makes a back end for what the stage needs.
    pub fn new(
        spec: &Spec,
        layers: Range<usize>,
        open: impl FnOnce(&BackendNeeds) -> std::result::Result<Box<dyn Backend>, DeviceError>,
    ) -> Result<LoadedStage> {
        if layers.is_empty() || layers.end > spec.layers.len() {
            refuse!("layers {layers:?} are not among the model's {}", spec.layers.len());
        }
        let tied = spec.layers.len() - spec.tied_layers()..spec.layers.len();
        if [layers.start, layers.end].iter().any(|edge| tied.contains(edge) && *edge != tied.start) {
            refuse!("layers {layers:?} part the layers {tied:?}, which share caches");
        }
        layers.clone().try_for_each(|index| check_expert_table(index, &spec.layers[index]))?;
        let mut draft_layers = spec.draft().into_iter().flat_map(|draft| draft.layers.iter().enumerate());
        draft_layers.try_for_each(|(index, layer)| check_expert_table(index, layer))?;
        let PipelineStage { layers, needs, .. } = spec.stage(layers);
        needs.weights.materialize();
        Ok(LoadedStage { backend: open(&needs)?, layers })
    }

    /// The pages that each cache group must have for a warm-up.
    pub fn warmup_pages(limits: Limits, decodes: usize) -> usize {
        limits.batch_tokens.div_ceil(PAGE_TOKENS).max(decodes)
    }

    /// Runs the layers as serving does: on decodes of 1 to `decodes` sequences, and then on the largest batch.
    pub fn warmup(&mut self, spec: &Spec, limits: Limits, decodes: usize) -> Result<()> {
        let pool = LoadedStage::warmup_pages(limits, decodes);
        let from = |first: usize| vec![(first..pool).map(|page| PageId(page as u32)).collect(); spec.groups.len()];
        let (tables, tokens) = ((0..decodes.max(1)).map(from).collect::<Vec<_>>(), vec![0; limits.batch_tokens]);
        let width = if self.layers.start > 0 || spec.bert_embeddings.is_some() { decoder::carried(spec).1 } else { 0 };
        let earlier = vec![0.0; limits.batch_tokens * width];
        let decodes = (1..=decodes.min(limits.sequences).min(limits.batch_tokens)).map(|sequences| (sequences, 1));
        for (sequences, count) in decodes.chain([(1, limits.batch_tokens)]) {
            let (tokens, outputs) = (&tokens[..count], count);
            let chunk = |sequence: usize| Chunk {
                sequence,
                tokens,
                start: 0,
                block_tables: &tables[sequence],
                outputs,
                drafts: 0,
            };
            let chunks: Vec<_> = (0..sequences).map(chunk).collect();
            self.forward(spec, &chunks, &earlier[..sequences * count * width])?;
            if self.layers.end == spec.layers.len() {
                let read = if spec.embedder.is_some() { decoder::hidden_states } else { decoder::logits };
                read(self.backend.as_mut(), spec, 0..sequences.min(limits.logit_rows))?;
            }
        }
        Ok(())
    }

    /// Gives what the layers leave for the next stage, which after the last is nothing.
    fn forward(&mut self, spec: &Spec, chunks: &[Chunk], earlier: &[f32]) -> Result<&[f32]> {
        decoder::forward(self.backend.as_mut(), spec, self.layers.clone(), chunks, earlier)?;
        Ok(if self.layers.end < spec.layers.len() { self.backend.read(decoder::carried(spec).0)? } else { &[] })
    }
}

/// The kernels trust a table of experts. It is checked here and not with the spec, because that means reading it.
fn check_expert_table(index: usize, layer: &Layer) -> Result<()> {
    let Some(Router { logits, routing }) = layer.moe().map(|moe| &moe.router) else {
        return Ok(());
    };
    let (table, count) = (routing.by_token.as_ref().map_or(&[][..], Vector::integers), logits.weight.rows());
    let sound = |row: &[u32]| (0..row.len()).all(|nth| (row[nth] as usize) < count && !row[..nth].contains(&row[nth]));
    match table.chunks(routing.used).position(|row| !sound(row)) {
        Some(token) => refuse!(
            "blk.{index}.ffn_gate_tid2eid.weight does not give token {token} distinct experts below {count}; \
             download or convert the file again"
        ),
        None => Ok(()),
    }
}

pub struct Model {
    spec: Spec,
    /// At least one.
    stages: Vec<LoadedStage>,
    /// The input of a prediction layer, or of BERT's first layer.
    joined: Vec<f32>,
}

impl Model {
    /// The stages are the spec's own, in the order of their layers.
    pub fn new(spec: Spec, stages: Vec<LoadedStage>) -> Result<Model> {
        let reached = stages.iter().try_fold(0, |end, stage| (stage.layers.start == end).then_some(stage.layers.end));
        if reached != Some(spec.layers.len()) {
            let ranges: Vec<_> = stages.iter().map(|stage| &stage.layers).collect();
            refuse!("stages of layers {ranges:?} are not the model's {} in order", spec.layers.len());
        }
        Ok(Model { spec, stages, joined: Vec::new() })
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Runs a batch, which leaves its keys and values in the chunks' pages. Its output rows are numbered across the
    /// chunks, and each may then be read as logits, as a hidden state, as both or not at all.
    pub fn forward(&mut self, chunks: &[Chunk]) -> Result<()> {
        check_tokens(&self.spec, chunks)?;
        let mut carried: &[f32] = &[];
        if let Some(embeddings) = &self.spec.bert_embeddings {
            embeddings.add_up(&self.spec.embedding, chunks, &mut self.joined)?;
            carried = &self.joined;
        }
        for stage in &mut self.stages {
            carried = stage.forward(&self.spec, chunks, carried)?;
        }
        Ok(())
    }

    /// [`Spec::vocab`] logits for each of these output rows, which are at most [`Limits::logit_rows`].
    pub fn logits(&mut self, outputs: Range<usize>) -> Result<&mut [f32]> {
        let last = self.stages.len() - 1;
        Ok(decoder::logits(self.stages[last].backend.as_mut(), &self.spec, outputs)?)
    }

    /// [`Spec::hidden_size`] values for each of as many output rows, after the final norm: transformers'
    /// `last_hidden_state`.
    pub fn hidden_states(&mut self, outputs: Range<usize>) -> Result<&mut [f32]> {
        let last = self.stages.len() - 1;
        Ok(decoder::hidden_states(self.stages[last].backend.as_mut(), &self.spec, outputs)?)
    }

    /// Turns pooled hidden states, side by side, into an embedder's vectors or a reranker's scores. They are no more than
    /// the last batch has outputs, or than [`Limits::logit_rows`].
    pub fn apply_head(&mut self, vectors: &mut Vec<f32>) -> Result<()> {
        let (last, count) = (self.stages.len() - 1, vectors.len() / self.spec.hidden_size());
        decoder::head(self.stages[last].backend.as_mut(), &self.spec, count, vectors)?;
        if self.spec.embedder.is_some_and(Embedder::ranks) && vectors.len() == 2 * count {
            // The logit of "yes" against "no".
            *vectors = vectors.chunks(2).map(|both| both[0] - both[1]).collect();
        }
        Ok(())
    }

    /// Makes some of the last batch's drafts part of their sequences. Each chunk has the first few of one's. The
    /// batch's outputs can no longer be read.
    pub fn accept_drafts(&mut self, chunks: &[Chunk]) -> Result<()> {
        for LoadedStage { layers, backend } in self.stages.iter_mut().filter(|_| !self.spec.rewinds()) {
            decoder::accept_drafts(backend.as_mut(), &self.spec.layers[layers.clone()], chunks)?;
        }
        Ok(())
    }

    /// The draft, if the spec has one. Its batches take the place of the model's own last one.
    pub fn draft(&mut self) -> Option<DraftModel<'_>> {
        let (spec, backend) = (self.spec.draft()?, self.stages.last_mut()?.backend.as_mut());
        Some(DraftModel { spec, backend, joined: &mut self.joined })
    }

    /// Copies the recurrent state of every layer.
    pub fn copy_state(&mut self, from: StateSlot, to: StateSlot) -> Result<()> {
        Ok(self.stages.iter_mut().try_for_each(|stage| stage.backend.copy_state(from, to))?)
    }

    pub fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.stages.iter_mut().for_each(|stage| stage.backend.copy_page(group, from, to));
        Ok(())
    }
}

fn check_tokens(spec: &Spec, chunks: &[Chunk]) -> Result<()> {
    match chunks.iter().flat_map(|chunk| chunk.tokens).find(|token| **token as usize >= spec.vocab()) {
        Some(token) => refuse!("token {token} is outside the model's {} embeddings", spec.vocab()),
        None => Ok(()),
    }
}

/// A model's draft model or prediction layer, with the methods of a [`Model`].
pub struct DraftModel<'a> {
    spec: &'a Spec,
    backend: &'a mut dyn Backend,
    joined: &'a mut Vec<f32>,
}

impl<'a> DraftModel<'a> {
    /// For each token, a prediction layer reads the `hidden` state of the one before it.
    pub fn forward(self, chunks: &[Chunk], hidden: &[f32]) -> Result<()> {
        let DraftModel { spec, backend, joined } = self;
        check_tokens(spec, chunks)?;
        joined.clear();
        if let Some(input) = &spec.prediction_input {
            let tokens = || chunks.iter().flat_map(|chunk| chunk.tokens);
            if hidden.len() != tokens().count() * spec.hidden_size() {
                refuse!("{} values are not a hidden state for each of {} tokens", hidden.len(), tokens().count());
            }
            joined.reserve_exact(2 * hidden.len());
            for (token, hidden) in tokens().zip(hidden.chunks(spec.hidden_size())) {
                input.join(&spec.embedding, *token, hidden, joined);
            }
        }
        Ok(decoder::forward(backend, spec, 0..spec.layers.len(), chunks, joined)?)
    }

    pub fn logits(self, outputs: Range<usize>) -> Result<&'a mut [f32]> {
        Ok(decoder::logits(self.backend, self.spec, outputs)?)
    }

    pub fn hidden_states(self, outputs: Range<usize>) -> Result<&'a mut [f32]> {
        Ok(decoder::hidden_states(self.backend, self.spec, outputs)?)
    }
}
