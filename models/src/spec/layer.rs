//! One layer of the decoder, as data.

use candor_kernels::{Attention, CompressedKv, GatedMlp, KvCache, Linear, Matrix, RmsNorm, Router};

use super::hyper_connection::HyperConnection;

pub(crate) struct Layer {
    pub self_attn: SelfAttention,
    /// Normalizes attention's result before it joins the residual.
    pub post_attn_norm: Option<RmsNorm>,
    pub ffn_norm: RmsNorm,
    pub feed_forward: FeedForward,
    pub post_ffn_norm: Option<RmsNorm>,
    /// One for each half, in place of plain residual connections.
    pub hyper_connections: Option<[HyperConnection; 2]>,
}

/// The half of a layer in which tokens see each other.
pub(crate) struct SelfAttention {
    pub norm: RmsNorm,
    pub kind: AttentionKind,
    pub attention: Attention,
    /// Where the layer keeps its tokens, and what its queries read.
    pub cache: KvCache,
    pub output: Linear,
}

/// How queries, keys and values are made.
pub(crate) enum AttentionKind {
    /// Grouped-query attention: a key and a value for each group of query heads. The gate's softplus multiplies the
    /// result.
    Gqa { query: Linear, key: Linear, value: Linear, gate: Option<Linear> },
    /// Multi-head latent attention, with its up-projections absorbed. One latent serves all heads as key and value:
    /// each head's query is carried into its space by `key_up`, and the result out of it by `value_up`.
    Mla { query_down: Option<(Linear, RmsNorm)>, query: Linear, latent: Linear, key_up: Matrix, value_up: Matrix },
    /// One vector is key and value for all heads, and runs of tokens are compressed into entries of the same kind.
    Compressed(Box<CompressedAttention>),
}

pub(crate) struct CompressedAttention {
    pub query_down: (Linear, RmsNorm),
    pub query: Linear,
    pub latent: Linear,
    /// None in a layer that sees only its window.
    pub compressed: Option<CompressedKv>,
    /// The values and gates for each of its caches.
    pub compressor_inputs: Vec<[Linear; 2]>,
    /// The indexer's queries, from the compressed query, and its heads' weights.
    pub index: Option<[Linear; 2]>,
    /// Narrows each group of heads on its way to the output.
    pub output_down: Matrix,
}

/// The sum of an MLP that sees every token, which beside experts is the shared expert, and of a mixture of experts.
pub(crate) struct FeedForward {
    pub dense: Option<GatedMlp>,
    pub moe: Option<Moe>,
}

pub(crate) struct Moe {
    pub router: Router,
    pub experts: GatedMlp,
}

impl SelfAttention {
    pub fn caches_mut(&mut self) -> impl Iterator<Item = &mut KvCache> {
        let compressed = match &mut self.kind {
            AttentionKind::Compressed(kind) => kind.compressed.as_mut(),
            _ => None,
        };
        let entries = compressed.into_iter().flat_map(|CompressedKv { entries, indexer }| {
            [entries].into_iter().chain(indexer.as_mut().map(|indexer| &mut indexer.keys))
        });
        [&mut self.cache].into_iter().chain(entries)
    }
}
