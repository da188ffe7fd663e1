//! A model as data: what each layer computes, with views of its weights. Reading it touches no weights, so a plan
//! can be made from it before anything is loaded.

mod attention;
mod bert_embeddings;
mod bidirectional;
mod block;
mod cache_groups;
mod compressed;
mod embedder;
mod feed_forward;
mod hyper_connection;
mod layer;
mod per_layer;
mod prediction;
mod recurrent;
mod tensors;

use std::sync::OnceLock;

use candor_kernels::{BackendNeeds, Linear, Matrix, Mlp, RmsNorm};

use crate::rope::RopeReport;
pub(crate) use attention::GqaLayout;
pub(crate) use bert_embeddings::BertEmbeddings;
pub(crate) use bidirectional::make_bidirectional;
pub(crate) use block::Block;
pub use cache_groups::{CacheGroup, PagePolicy};
pub(crate) use cache_groups::{assign_groups, cache_groups};
pub(crate) use embedder::HeadLayer;
pub use embedder::{Embedder, Pooling};
pub(crate) use hyper_connection::HyperConnection;
pub(crate) use layer::{
    AttentionKind, Combination, FeedForward, Gqa, Layer, Mixer, Recurrence, RecurrentMixer, SelfAttention,
};
pub(crate) use per_layer::{PerLayerEmbeddings, PerLayerInput};
pub(crate) use prediction::PredictionInput;
pub(crate) use tensors::{ANY, Tensors};

pub struct Spec {
    pub(crate) architecture: &'static str,
    pub(crate) trained_context: usize,
    pub(crate) scaled_context: usize,
    pub(crate) rope: Vec<RopeReport>,
    pub(crate) warnings: Vec<String>,
    pub(crate) weights_bytes: u64,
    /// The part of the weights that is not mapped from the file, and so stays on the host even for layers on a GPU.
    pub(crate) made_bytes: u64,
    pub(crate) groups: Vec<PagePolicy>,
    pub(crate) embedding: Matrix,
    /// Whether that is the table of the model that this one drafts for.
    pub(crate) shares_embedding: bool,
    pub(crate) embedding_scale: f32,
    pub(crate) bert_embeddings: Option<BertEmbeddings>,
    pub(crate) per_layer_embeddings: Option<PerLayerEmbeddings>,
    /// In the spec of a prediction layer, which is its only one.
    pub(crate) prediction_input: Option<PredictionInput>,
    pub(crate) layers: Vec<Layer>,
    /// The ids that its caches and recurrent states have are below this.
    pub(crate) cache_count: usize,
    /// Makes one stream of the residual, if the layers have hyper-connections.
    pub(crate) output_hc: Option<HyperConnection>,
    pub(crate) output_norm: Option<RmsNorm>,
    /// A model has this matrix, or else is an embedder, whose pooled vectors go through the `head`.
    pub(crate) output: Option<Linear>,
    pub(crate) embedder: Option<Embedder>,
    pub(crate) head: Vec<HeadLayer>,
    /// Logits are squashed to within this, by a hyperbolic tangent.
    pub(crate) logit_cap: Option<f32>,
    /// A draft model or a prediction layer. It runs in the back end of the last layer, with its caches in the same
    /// pages and its state in the same slots, so the prefix cache holds both models' part of a prompt.
    pub(crate) draft: Option<Box<Spec>>,
    /// What each layer needs of a back end, once the forward pass has been recorded, and last what the draft does.
    pub(crate) layer_needs: OnceLock<Vec<BackendNeeds>>,
}

impl Spec {
    pub fn architecture(&self) -> &str {
        self.architecture
    }

    /// None for a model that generates text.
    pub fn embedder(&self) -> Option<Embedder> {
        self.embedder
    }

    /// The logits in a row. Token ids are below this.
    pub fn vocab(&self) -> usize {
        self.embedding.rows()
    }

    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// How many of the last layers must be on one device, because some of them read the caches of others. At least one.
    pub fn tied_layers(&self) -> usize {
        let shared: Vec<_> = self.layers.iter().filter_map(Layer::shared_cache).map(|cache| cache.id).collect();
        let is_shared = |layer: &Layer| layer.self_attn().is_some_and(|own| shared.contains(&own.cache.id));
        self.layers.iter().position(is_shared).map_or(1, |first| self.layers.len() - first)
    }

    /// How many layers read another's cache, and have none of their own.
    pub fn sharing_layers(&self) -> usize {
        self.layers.iter().filter_map(Layer::shared_cache).count()
    }

    /// How many layers have a recurrent state in place of a cache.
    pub fn recurrent_layers(&self) -> usize {
        self.layers.iter().filter(|layer| matches!(layer.mixer, Some(Mixer::Recurrent(_)))).count()
    }

    pub fn draft(&self) -> Option<&Spec> {
        self.draft.as_deref()
    }

    pub fn is_prediction_layer(&self) -> bool {
        self.prediction_input.is_some()
    }

    /// Whether it can go back to any token: it has no recurrent state and no compressor.
    pub fn rewinds(&self) -> bool {
        self.layers.iter().all(|layer| layer.compressors().next().is_none()) && self.recurrent_layers() == 0
    }

    /// A layer's routed experts, unless it is dense.
    pub fn experts(&self, layer: usize) -> Option<&Mlp> {
        self.layers.get(layer)?.moe().map(|moe| &moe.experts)
    }

    /// Those, and `with_draft` the draft's, which go wherever the last layer's do.
    pub fn expert_stacks(&self, layer: usize, with_draft: bool) -> impl Iterator<Item = &Mlp> {
        let draft = self.draft().filter(|_| with_draft && layer + 1 == self.layers.len());
        let of_draft = draft.into_iter().flat_map(|draft| &draft.layers).filter_map(Layer::moe);
        self.experts(layer).into_iter().chain(of_draft.map(|moe| &moe.experts))
    }

    /// The file's window, or the one that the RoPE flags make of it.
    pub fn trained_context(&self) -> usize {
        self.trained_context
    }

    /// The longest window that may be asked for: the trained one, or the file's factor times its original window.
    pub fn scaled_context(&self) -> usize {
        self.scaled_context
    }

    pub fn rope(&self) -> &[RopeReport] {
        &self.rope
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Without the draft's. A prediction layer's are those that it does not share with its model.
    pub fn weights_bytes(&self) -> u64 {
        self.weights_bytes
    }

    /// The weights that stay on the host wherever the layers are: the embeddings, and those that are not mapped.
    pub fn host_weights_bytes(&self) -> u64 {
        let per_layer = self.per_layer_embeddings.as_ref().map_or(0, |embeddings| embeddings.table.size_bytes());
        let embedding = if self.shares_embedding { 0 } else { self.embedding.size_bytes() };
        let bert: usize = self.bert_embeddings.iter().flat_map(BertEmbeddings::tables).map(Matrix::size_bytes).sum();
        (embedding + per_layer + bert) as u64 + self.made_bytes
    }

    /// The values in a hidden state.
    pub fn hidden_size(&self) -> usize {
        self.embedding.cols()
    }
}
