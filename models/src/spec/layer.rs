//! One layer of the decoder, as data.

use std::sync::LazyLock;

use candor_kernels::{Attention, FeedForward, Linear, Matrix, Norm};

use super::Gate;

pub(crate) struct Layer {
    pub mixing: Mixing,
    /// Normalizes the mixer's result before it joins the residual stream.
    pub after_mixing: Option<Norm>,
    pub feed_forward_norm: Norm,
    pub feed_forward: FeedForward,
    pub after_feed_forward: Option<Norm>,
    /// One for each half, if there are several residual streams.
    pub gates: Option<[Gate; 2]>,
}

/// The half of a layer in which tokens see each other.
pub(crate) struct Mixing {
    pub norm: Norm,
    pub mixer: Mixer,
    pub attention: Attention,
    pub output: Linear,
}

/// How queries, keys and values are made.
pub(crate) enum Mixer {
    /// A key and a value for each group of query heads. The gate's softplus multiplies the result.
    Grouped { query: Linear, key: Linear, value: Linear, gate: Option<Linear> },
    /// One compressed vector serves all heads as key and value. Instead of expanding it, each head's query is carried
    /// into its space by `key_up`, and the result out of it by `value_up`.
    Latent { query_down: Option<(Linear, Norm)>, query: Linear, latent: Linear, key_up: Deferred, value_up: Matrix },
    /// One vector is key and value for all heads, and runs of tokens are pooled into entries of the same kind.
    Compressed(Compressed),
}

pub(crate) struct Compressed {
    pub query_down: (Linear, Norm),
    pub query: Linear,
    pub latent: Linear,
    /// The values and gates for each of the attention's poolings.
    pub pooled: Vec<[Linear; 2]>,
    /// The indexer's queries, from the compressed query, and its heads' weights.
    pub index: Option<[Linear; 2]>,
    /// Narrows each group of heads on its way to the output.
    pub output_down: Matrix,
}

/// A matrix that may take work to make, which planning has no need to do.
pub(crate) type Deferred = LazyLock<Matrix, Box<dyn FnOnce() -> Matrix + Send>>;
