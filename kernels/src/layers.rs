//! The pieces that a decoder is made of, as data. Back ends give them their arithmetic.

use std::sync::Arc;

use crate::{Compression, KvType, Matrix, Routing, Vector};

/// `weight · x + bias`. The bias of a stack has one run per part.
#[derive(Clone)]
pub struct Linear {
    pub weight: Matrix,
    pub bias: Option<Vector>,
}

impl From<Matrix> for Linear {
    fn from(weight: Matrix) -> Linear {
        Linear { weight, bias: None }
    }
}

/// Root-mean-square normalization of as many leading values as there are weights.
#[derive(Clone)]
pub struct Norm {
    pub weight: Vector,
    pub epsilon: f32,
}

/// Which two values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + pairs`.
    Halves,
}

/// A rotary embedding with all scaling already folded in.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position, for each pair.
    pub frequencies: Vec<f64>,
    /// Multiplies both cosine and sine.
    pub magnitude: f64,
    pub pairing: Pairing,
    /// Where the rotated values start in a head.
    pub first: usize,
}

impl Rope {
    /// The cosine and sine of each pair. Angles are formed in `f64`: `f32` loses 0.03 rad at position 262144.
    pub fn turns(&self, position: usize) -> impl Iterator<Item = (f32, f32)> {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            ((cos * self.magnitude) as f32, (sin * self.magnitude) as f32)
        })
    }
}

/// Queries grow by `1 + beta · ln(1 + ⌊position / length⌋)`.
#[derive(Clone, Copy, Debug)]
pub struct Temperature {
    pub beta: f32,
    pub length: usize,
}

/// Causal attention over one layer's paged cache.
#[derive(Clone)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The values are the leading `value_dim` entries of the keys, and are cached only once.
    pub latent: bool,
    /// Key `j` is visible to query `p` if `p - j` is less than this.
    pub window: Option<usize>,
    /// Which of a chunk's page tables addresses this layer's cache.
    pub group: usize,
    pub scale: f32,
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    pub rope: Arc<Rope>,
    pub temperature: Option<Temperature>,
    /// For each head, a logit that joins the softmax and has no value.
    pub sinks: Option<Vector>,
    pub compression: Option<Box<Compression>>,
}

impl Attention {
    pub fn page_bytes(&self, kv: KvType) -> usize {
        self.kv_heads * self.tiles_per_head() * kv.tile_bytes()
    }

    /// A page holds each head's keys and values in tiles of 32 tokens by 32 dimensions.
    pub(crate) fn tiles_per_head(&self) -> usize {
        self.key_dim.div_ceil(32) + if self.latent { 0 } else { self.value_dim.div_ceil(32) }
    }

    /// The factor on the logits of the query at `position`.
    pub(crate) fn scale_at(&self, position: usize) -> f32 {
        self.scale * self.temperature.map_or(1.0, |t| 1.0 + t.beta * ((position / t.length) as f32).ln_1p())
    }

    pub(crate) fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// How a gate `g` and an up projection `u` combine.
#[derive(Clone, Copy, Debug)]
pub enum Activation {
    /// `u · g · sigmoid(g)`.
    Silu,
    /// `u · gelu(g)`, in the tanh approximation.
    Gelu,
    /// `(u + 1) · g · sigmoid(1.702 g)`, with `g` at most 7 and `u` within ±7.
    ClampedSilu,
    /// `u · g · sigmoid(g)`, with `g` at most this limit and `u` within it.
    BoundedSilu(f32),
}

/// `down(activation(gate(x), up(x)))`: one network, or a stack with one for each expert.
#[derive(Clone)]
pub struct Gated {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

#[derive(Clone)]
pub struct Experts {
    pub router: Linear,
    pub routing: Routing,
    pub networks: Gated,
}

/// The sum of a network that sees every token and of the experts that each token is routed to.
#[derive(Clone)]
pub struct FeedForward {
    pub dense: Option<Gated>,
    pub experts: Option<Experts>,
}
