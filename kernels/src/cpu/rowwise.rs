//! Arithmetic on one row of activations. Call these inside `vectorized!`, where the plain loops are vectorized too.

use std::f32::consts::LOG2_E;

use super::simd::{SHIFTER, Simd};
use crate::routing::softplus;
use crate::{Activation, GateActivation, LayerNorm, Output, RmsNorm, Rope, RopeStyle};

#[inline(always)]
pub(super) fn squares<S: Simd>(s: S, row: &[f32]) -> f32 {
    let (mut even, mut odd) = (s.splat(0.0), s.splat(0.0));
    let mut pairs = row.chunks_exact(2 * S::LANES);
    for pair in &mut pairs {
        let (a, b) = (s.get(pair), s.get(&pair[S::LANES..]));
        (even, odd) = (s.mul_add(a, a, even), s.mul_add(b, b, odd));
    }
    s.sum(s.add(even, odd)) + pairs.remainder().iter().map(|value| value * value).sum::<f32>()
}

#[inline(always)]
pub(super) fn normalize<S: Simd>(s: S, row: &mut [f32], norm: Option<&RmsNorm>) {
    if let Some(RmsNorm { weight, epsilon }) = norm {
        normalize_by(s, &mut row[..weight.len()], weight, *epsilon);
    }
}

#[inline(always)]
pub(super) fn normalize_by<S: Simd>(s: S, row: &mut [f32], weight: &[f32], epsilon: f32) {
    let scale = 1.0 / (squares(s, row) / row.len() as f32 + epsilon).sqrt();
    for (value, weight) in row.iter_mut().zip(weight) {
        *value *= scale * weight;
    }
}

#[inline(always)]
pub(super) fn layer_normalize<S: Simd>(s: S, row: &mut [f32], LayerNorm { weight, bias, epsilon }: &LayerNorm) {
    let (mut sums, mut vectors) = (s.splat(0.0), row.chunks_exact(S::LANES));
    for values in &mut vectors {
        sums = s.add(sums, s.get(values));
    }
    let mean = (s.sum(sums) + vectors.remainder().iter().sum::<f32>()) / row.len() as f32;
    for value in &mut *row {
        *value -= mean;
    }
    normalize_by(s, row, weight, *epsilon);
    add_scaled(row, 1.0, bias);
}

/// `sum += weight · row`.
#[inline(always)]
pub(super) fn add_scaled(sum: &mut [f32], weight: f32, row: &[f32]) {
    for (sum, value) in sum.iter_mut().zip(row) {
        *sum += weight * value;
    }
}

#[inline(always)]
pub(super) fn put(out: Output, to: &mut [f32], values: &[f32]) {
    match out {
        Output::Set(_) => to.copy_from_slice(values),
        Output::Add(_) => add_scaled(to, 1.0, values),
    }
}

#[inline(always)]
pub(super) fn scale(row: &mut [f32], factor: f32) {
    for value in row {
        *value *= factor;
    }
}

/// `cos_sin` holds each pair's cosine, and then each pair's sine.
#[inline(always)]
pub(super) fn rotate(head: &mut [f32], rope: &Rope, cos_sin: &[f32]) {
    let (head, (cos, sin)) = (&mut head[rope.first..][..cos_sin.len()], cos_sin.split_at(cos_sin.len() / 2));
    match rope.style {
        RopeStyle::Interleaved => {
            for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(cos.iter().zip(sin)) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
        RopeStyle::Neox => {
            let (first, second) = head.split_at_mut(cos.len());
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
    }
}

#[inline(always)]
pub(super) fn sigmoid<S: Simd>(s: S, x: S::F) -> S::F {
    s.div(s.splat(1.0), s.add(s.splat(1.0), s.exp2(s.mul(x, s.splat(-LOG2_E)))))
}

/// `cap · tanh(x / cap)`.
#[inline(always)]
pub(super) fn soft_cap<S: Simd>(s: S, x: S::F, cap: f32) -> S::F {
    s.mul_add(sigmoid(s, s.mul(x, s.splat(2.0 / cap))), s.splat(2.0 * cap), s.splat(-cap))
}

/// `gelu(x) = x · sigmoid(slope · x)`.
#[inline(always)]
fn gelu_slope<S: Simd>(s: S, x: S::F) -> S::F {
    s.mul_add(s.mul(x, x), s.splat(1.595_769 * 0.044_715), s.splat(1.595_769))
}

/// `Φ(x) = sigmoid(slope · x)`. The polynomial is a minimax fit, with which `x · Φ(x)` is off by at most 3e-6.
#[inline(always)]
fn erf_gelu_slope<S: Simd>(s: S, x: S::F) -> S::F {
    let (square, mut slope) = (s.min(s.splat(36.0), s.mul(x, x)), s.splat(2.238_164e-6));
    for coefficient in [-6.116_201e-5, -2.497_233e-4, 7.293_758_5e-2, 1.595_656_3] {
        slope = s.mul_add(slope, square, s.splat(coefficient));
    }
    slope
}

/// Replaces each value with a function of it and its partner. They need not be whole vectors.
#[inline(always)]
pub(super) fn map_pairs<S: Simd>(s: S, values: &mut [f32], others: &[f32], map: impl Fn(S::F, S::F) -> S::F) {
    for (values, others) in values.chunks_mut(S::LANES).zip(others.chunks(S::LANES)) {
        if values.len() == S::LANES {
            s.set(values, map(s.get(values), s.get(others)));
        } else {
            let [mut padded, mut padded_others] = [[0.0; 16]; 2];
            padded[..values.len()].copy_from_slice(values);
            padded_others[..others.len()].copy_from_slice(others);
            let result = map(s.get(&padded), s.get(&padded_others));
            s.set(&mut padded, result);
            values.copy_from_slice(&padded[..values.len()]);
        }
    }
}

/// Multiplies values by a gate that has one value for each, or one for them all.
#[inline(always)]
pub(super) fn apply_gate<S: Simd>(s: S, values: &mut [f32], gates: &[f32], activation: GateActivation) {
    let mut factor = [1.0];
    let is_shared = gates.len() == 1;
    let own = if is_shared { &mut factor[..] } else { &mut *values };
    match activation {
        GateActivation::Sigmoid => map_pairs(s, own, gates, inlined!(|x, g| s.mul(x, sigmoid(s, g)))),
        GateActivation::Softplus => own.iter_mut().zip(gates).for_each(|(x, g)| *x *= softplus(*g)),
        GateActivation::Identity => map_pairs(s, own, gates, inlined!(|x, g| s.mul(x, g))),
        GateActivation::Gelu => {
            map_pairs(s, own, gates, inlined!(|x, g| s.mul(s.mul(x, g), sigmoid(s, s.mul(g, gelu_slope(s, g))))))
        }
    }
    if is_shared {
        scale(values, factor[0]);
    }
}

/// Combines `ups` into `gates`, whatever those hold if the activation has no gate. Both hold whole vectors.
#[inline(always)]
pub(super) fn activate<S: Simd>(s: S, activation: Activation, gates: &mut [f32], ups: &[f32]) {
    for (gates, ups) in gates.chunks_exact_mut(S::LANES).zip(ups.chunks_exact(S::LANES)) {
        let (mut gate, mut up) = (s.get(gates), s.get(ups));
        // Each activation with a gate is `up · gate · sigmoid(slope · gate)`.
        let slope = match activation {
            Activation::SquaredRelu => {
                s.set(gates, s.mul(up, s.max(s.splat(0.0), up)));
                continue;
            }
            Activation::ErfGelu => {
                (gate, up) = (up, s.splat(1.0));
                erf_gelu_slope(s, gate)
            }
            Activation::Silu => s.splat(1.0),
            Activation::Gelu => gelu_slope(s, gate),
            Activation::ClampedSilu => {
                gate = s.min(s.splat(7.0), gate);
                up = s.add(s.max(s.splat(-7.0), s.min(s.splat(7.0), up)), s.splat(1.0));
                s.splat(1.702)
            }
            Activation::BoundedSilu(limit) => {
                gate = s.min(s.splat(limit), gate);
                up = s.max(s.splat(-limit), s.min(s.splat(limit), up));
                s.splat(1.0)
            }
        };
        let decay = s.exp2(s.mul(gate, s.mul(slope, s.splat(-LOG2_E))));
        s.set(gates, s.div(s.mul(gate, up), s.add(s.splat(1.0), decay)));
    }
}

/// Rounds values to multiples of a step, which is returned, so that the largest is ±`top` steps.
#[inline(always)]
pub(super) fn quantize<const N: usize>(values: &[f32; N], top: f32) -> ([i32; N], f32) {
    // Compared as integers, magnitudes keep their order and a NaN wins, so that it reaches the step.
    let mut peak = 0;
    for value in values {
        peak = peak.max(value.to_bits() as i32 & i32::MAX);
    }
    let step = f32::from_bits(peak as u32) / top;
    let per_step = if step > 1e-30 { 1.0 / step } else { 0.0 };
    let mut steps = [0; N];
    for (steps, value) in steps.iter_mut().zip(values) {
        *steps = ((value * per_step + SHIFTER).to_bits() as i32).wrapping_sub(SHIFTER.to_bits() as i32);
    }
    (steps, step)
}

/// Returns the step.
#[inline(always)]
pub(super) fn round_to_bytes<const N: usize>(values: &[f32; N], bytes: &mut [i8; N]) -> f32 {
    let (steps, step) = quantize(values, 127.0);
    for (byte, steps) in bytes.iter_mut().zip(&steps) {
        *byte = *steps as i8;
    }
    step
}
