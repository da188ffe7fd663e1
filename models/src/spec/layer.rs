//! One layer of the decoder, as data.

use candor_kernels::{
    Attention, CausalConv, CompressedKv, GateActivation, KvCache, LayerNorm, Linear, Matrix, Mlp, RmsNorm, Router,
    Scan, Vector,
};

use super::hyper_connection::HyperConnection;
use super::per_layer::PerLayerInput;

/// Most layers have both halves.
#[derive(Default)]
pub(crate) struct Layer {
    pub mixer: Option<Mixer>,
    /// Normalizes the mixer's result before it joins the residual.
    pub post_attn_norm: Option<RmsNorm>,
    /// With the norm of its input, if it has one.
    pub feed_forward: Option<(Option<RmsNorm>, FeedForward)>,
    pub post_ffn_norm: Option<RmsNorm>,
    /// In a post-norm layer, each half ends by normalizing the residual itself.
    pub residual_norms: Option<[LayerNorm; 2]>,
    /// One for each half, in place of plain residual connections.
    pub hyper_connections: Option<[HyperConnection; 2]>,
    pub per_layer_input: Option<PerLayerInput>,
    /// One value, which multiplies the residual at the layer's end.
    pub output_scale: Option<Vector>,
}

/// The half of a layer in which tokens see each other.
pub(crate) enum Mixer {
    Attention(Box<SelfAttention>),
    Recurrent(Box<RecurrentMixer>),
}

impl From<SelfAttention> for Mixer {
    fn from(self_attn: SelfAttention) -> Mixer {
        Mixer::Attention(Box::new(self_attn))
    }
}

impl Mixer {
    pub fn output_mut(&mut self) -> &mut Linear {
        match self {
            Mixer::Attention(self_attn) => &mut self_attn.output,
            Mixer::Recurrent(mixer) => &mut mixer.output,
        }
    }
}

/// Projects the residual, convolves that over time, takes it through a recurrence, and projects the result back.
pub(crate) struct RecurrentMixer {
    pub norm: RmsNorm,
    /// What is convolved.
    pub input: Linear,
    pub conv: CausalConv,
    pub recurrence: Recurrence,
    pub output: Linear,
}

/// What goes with the convolution, and the further projections of the residual that it reads.
#[expect(clippy::large_enum_variant, reason = "there is one for each layer, and it never moves")]
pub(crate) enum Recurrence {
    /// Only the delta rule has a `beta`.
    Scan { scan: Scan, z: Linear, beta: Option<Linear>, alpha: Linear },
    /// A short convolution is its own recurrence. One gate multiplies its input, and one its result.
    Gates([Linear; 2]),
}

pub(crate) struct SelfAttention {
    pub norm: Option<RmsNorm>,
    pub kind: AttentionKind,
    pub attention: Attention,
    /// Where the layer keeps its tokens, and what its queries read.
    pub cache: KvCache,
    pub output: Linear,
}

/// How queries, keys and values are made.
pub(crate) enum AttentionKind {
    Gqa(Gqa),
    /// Multi-head latent attention, with its up-projections absorbed. One latent serves all heads as key and value:
    /// each head's query is carried into its space by `key_up`, and the result out of it by `value_up`.
    Mla {
        query_down: Option<(Linear, RmsNorm)>,
        query: Linear,
        latent: Linear,
        key_up: Matrix,
        value_up: Matrix,
    },
    /// One vector is key and value for all heads, and runs of tokens are compressed into entries of the same kind.
    Compressed(Box<CompressedAttention>),
}

/// Grouped-query attention: a key and a value for each group of query heads.
pub(crate) struct Gqa {
    pub query: Linear,
    /// None in a layer that only reads the cache of an earlier one.
    pub key: Option<Linear>,
    /// Without it, what the key projection gives is the value too.
    pub value: Option<Linear>,
    /// Multiplies the result.
    pub gate: Option<(Linear, GateActivation)>,
    /// Norms of the queries and of the keys that are operations of their own, and so may take all the heads together.
    /// They come with no gate.
    pub row_norms: Option<[RmsNorm; 2]>,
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

/// An MLP that sees every token, which beside experts is the shared expert, and a mixture of experts.
pub(crate) struct FeedForward {
    pub dense: Option<Mlp>,
    pub moe: Option<Moe>,
}

pub(crate) struct Moe {
    pub router: Router,
    pub experts: Mlp,
    pub combination: Combination,
}

/// How the experts' result and the dense MLP's are put together.
pub(crate) enum Combination {
    Sum,
    /// The sigmoid of this one-row projection weighs the dense MLP.
    GatedDense(Linear),
    /// The experts work on narrower vectors, which these projections lead to and back from.
    Latent([Linear; 2]),
    /// The layer's own norm serves only the dense MLP, and the two results are normalized before they are summed.
    Normalized {
        router_input: RmsNorm,
        experts_input: RmsNorm,
        dense_output: RmsNorm,
        experts_output: RmsNorm,
    },
}

impl Layer {
    pub fn self_attn(&self) -> Option<&SelfAttention> {
        match self.mixer.as_ref()? {
            Mixer::Attention(self_attn) => Some(self_attn),
            Mixer::Recurrent(_) => None,
        }
    }

    pub fn self_attn_mut(&mut self) -> Option<&mut SelfAttention> {
        match self.mixer.as_mut()? {
            Mixer::Attention(self_attn) => Some(self_attn),
            Mixer::Recurrent(_) => None,
        }
    }

    pub fn moe(&self) -> Option<&Moe> {
        self.feed_forward.as_ref()?.1.moe.as_ref()
    }

    /// Its caches of compressed entries.
    pub fn compressors(&self) -> impl Iterator<Item = &KvCache> {
        self.self_attn().into_iter().flat_map(SelfAttention::compressors)
    }

    /// The cache that the layer reads, if an earlier layer writes it.
    pub fn shared_cache(&self) -> Option<&KvCache> {
        let shares = |self_attn: &&SelfAttention| matches!(self_attn.kind, AttentionKind::Gqa(Gqa { key: None, .. }));
        self.self_attn().filter(shares).map(|self_attn| &self_attn.cache)
    }
}

impl SelfAttention {
    pub fn compressors(&self) -> impl Iterator<Item = &KvCache> {
        let compressed = if let AttentionKind::Compressed(kind) = &self.kind { kind.compressed.as_ref() } else { None };
        compressed.into_iter().flat_map(CompressedKv::caches)
    }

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
