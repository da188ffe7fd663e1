//! What a range of layers needs of the device that runs it, found by running the forward pass on a recorder.

use std::ops::Range;

use candor_kernels::{BackendNeeds, Chunk, DeviceError, KvType, Recorder};

use crate::decoder;
use crate::spec::{CacheGroup, PagePolicy, Spec, cache_groups};

/// Consecutive layers on one device. The first stage looks up the embeddings, and the last has the output matrix. None
/// of it depends on the window.
pub struct PipelineStage {
    pub layers: Range<usize>,
    /// Its weights, and the layout of its back end.
    pub needs: BackendNeeds,
    policies: Vec<PagePolicy>,
}

impl PipelineStage {
    /// The model's cache groups, with what a page of each takes in these layers.
    pub fn cache_groups(&self, kv: KvType) -> Vec<CacheGroup> {
        cache_groups(&self.policies, &self.needs.layout.caches, kv)
    }
}

impl Spec {
    /// The last layer brings the draft with it. It reads no weight.
    pub fn stage(&self, layers: Range<usize>) -> PipelineStage {
        self.stage_with(layers, true)
    }

    /// Each layer is recorded only once, as a plan weighs thousands of stages.
    pub fn stage_with(&self, layers: Range<usize>, draft: bool) -> PipelineStage {
        let each_layer = || {
            let record = |layer| self.record(layer..layer + 1).expect("a recorder refuses nothing");
            let draft = self.draft().map(|draft| draft.stage(0..draft.layers.len()).needs);
            (0..self.layers.len()).map(record).chain(draft).collect()
        };
        let all = self.layer_needs.get_or_init(each_layer);
        let has_draft = draft && !layers.is_empty() && layers.end == self.layers.len();
        let needs = BackendNeeds::union(&all[layers.start..if has_draft { all.len() } else { layers.end }]);
        PipelineStage { layers, needs, policies: self.groups.clone() }
    }

    /// The cache groups, with what a page of each takes in all the layers.
    pub fn cache_groups(&self, kv: KvType) -> Vec<CacheGroup> {
        self.stage(0..self.layers.len()).cache_groups(kv)
    }

    /// Takes each way through the layers: a batch whose rows are all outputs, and one that the last layer narrows.
    fn record(&self, layers: Range<usize>) -> Result<BackendNeeds, DeviceError> {
        let mut recorder = Recorder::default();
        for outputs in [2, 1] {
            let chunk = Chunk { sequence: 0, tokens: &[0; 2], start: 0, block_tables: &[], outputs, drafts: 0 };
            decoder::forward(&mut recorder, self, layers.clone(), &[chunk], &[])?;
            if layers.end < self.layers.len() {
                break;
            }
            if self.embedder.is_none() {
                decoder::logits(&mut recorder, self, 0..outputs)?;
            }
            decoder::head(&mut recorder, self, outputs, &mut Vec::new())?;
            decoder::hidden_states(&mut recorder, self, 0..outputs)?;
        }
        Ok(recorder.finish())
    }
}
