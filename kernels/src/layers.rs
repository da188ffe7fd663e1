//! The pieces that a decoder is made of, as data. Back ends give them their arithmetic.

use crate::{Matrix, Vector};

/// `scale · weight · x + bias`. A stack has a scale, and a run of the bias, for each part.
#[derive(Clone)]
pub struct Linear {
    pub weight: Matrix,
    pub scale: Option<Vector>,
    pub bias: Option<Vector>,
}

impl From<Matrix> for Linear {
    fn from(weight: Matrix) -> Linear {
        Linear { weight, scale: None, bias: None }
    }
}

impl Linear {
    /// Makes its results so many times larger.
    pub fn rescale(&mut self, factor: f32) {
        if factor != 1.0 {
            let times = |vector: &Vector| Vector::from(vector.iter().map(|value| value * factor).collect::<Vec<_>>());
            self.scale = Some(self.scale.as_ref().map_or_else(|| vec![factor; self.weight.parts()].into(), times));
            self.bias = self.bias.as_ref().map(times);
        }
    }
}

/// `weight · x / √(mean(x²) + epsilon)`, over as many leading values as there are weights.
#[derive(Clone)]
pub struct RmsNorm {
    pub weight: Vector,
    pub epsilon: f32,
}

/// `weight · (x - mean(x)) / √(variance(x) + epsilon) + bias`, over a whole row.
#[derive(Clone)]
pub struct LayerNorm {
    pub weight: Vector,
    pub bias: Vector,
    pub epsilon: f32,
}

/// Which two values of a head are rotated together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// `2i` and `2i + 1`, as in GPT-J: llama.cpp's `NORM`.
    Interleaved,
    /// `i` and `i + pairs`, as in GPT-NeoX: transformers' `rotate_half`.
    Neox,
}

/// A rotary embedding with all scaling already folded in. With no pairs, it leaves heads as they are.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position, for each pair.
    pub frequencies: Vec<f64>,
    /// Multiplies both cosine and sine.
    pub magnitude: f64,
    pub style: RopeStyle,
    /// Where the rotated values start in a head.
    pub first: usize,
}

impl Rope {
    /// The cosine and sine of each pair. Angles are formed in `f64`: `f32` loses 0.03 rad at position 262144.
    pub fn cos_sin(&self, position: usize) -> impl Iterator<Item = (f32, f32)> {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            ((cos * self.magnitude) as f32, (sin * self.magnitude) as f32)
        })
    }
}

/// Attention temperature, as in Llama 4: queries grow by `1 + beta · ln(1 + ⌊position / length⌋)`.
#[derive(Clone, Copy, Debug)]
pub struct Temperature {
    pub beta: f32,
    pub length: usize,
}

/// The queries' side of attention. The [`crate::KvCache`] that they read gives their width, their RoPE and their mask.
#[derive(Clone)]
pub struct Attention {
    pub heads: usize,
    pub scale: f32,
    pub query_norm: Option<RmsNorm>,
    pub temperature: Option<Temperature>,
    /// Attention sinks: for each head, a logit that joins the softmax and has no value.
    pub sinks: Option<Vector>,
    /// Logits become `cap · tanh(logit / cap)`. Compressed attention has none.
    pub logit_cap: Option<f32>,
}

impl Attention {
    /// With no norm, temperature, sinks or cap, and the usual scale for heads of this width.
    pub fn plain(heads: usize, key_dim: usize) -> Attention {
        let scale = (key_dim as f32).powf(-0.5);
        Attention { heads, scale, query_norm: None, temperature: None, sinks: None, logit_cap: None }
    }

    /// The factor on the logits of the query at `position`.
    pub(crate) fn scale_at(&self, position: usize) -> f32 {
        self.scale * self.temperature.map_or(1.0, |t| 1.0 + t.beta * ((position / t.length) as f32).ln_1p())
    }
}

/// What a gate goes through before it multiplies something.
#[derive(Clone, Copy, Debug)]
pub enum GateActivation {
    Sigmoid,
    Softplus,
    /// In the tanh approximation.
    Gelu,
    Identity,
}

/// How a gate `g` and an up projection `u` combine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// SwiGLU: `u · g · sigmoid(g)`.
    Silu,
    /// GeGLU: `u · gelu(g)`, in the tanh approximation.
    Gelu,
    /// `(u + 1) · g · sigmoid(1.702 g)`, with `g` at most 7 and `u` within ±7.
    ClampedSilu,
    /// `u · g · sigmoid(g)`, with `g` at most this limit and `u` within it.
    BoundedSilu(f32),
    /// `max(u, 0)²`, for an MLP that has no gate.
    SquaredRelu,
    /// `u · Φ(u)`, which is GELU itself, for an MLP that has no gate.
    ErfGelu,
}

impl Activation {
    pub fn has_gate(self) -> bool {
        !matches!(self, Activation::SquaredRelu | Activation::ErfGelu)
    }
}

/// `down(activation(gate(x), up(x)))`: one MLP, or a stack with one for each expert.
#[derive(Clone)]
pub struct Mlp {
    /// None if, and only if, the activation reads no gate.
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

impl Mlp {
    /// The layers that read its input.
    pub fn inputs(&self) -> impl Iterator<Item = &Linear> {
        self.gate.iter().chain([&self.up])
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.inputs().chain([&self.down])
    }
}
