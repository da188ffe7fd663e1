//! What the reference computes for one row or one head.

use super::{CachedHeads, PlainRows};
use crate::recurrent::L2_EPSILON;
use crate::{
    Activation, Attention, CausalConv, GateActivation, KvCache, LayerNorm, Linear, Mlp, RmsNorm, Rope, RopeStyle, Scan,
};

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// The normal distribution's `Φ(x) = ½ + φ(x) · (x + x³/3 + x⁵/15 + …)`.
fn normal_cdf(x: f32) -> f32 {
    let x = f64::from(x).clamp(-8.0, 8.0);
    let terms = (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    (0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()) as f32
}

pub(super) fn gate(activation: GateActivation, g: f32) -> f32 {
    match activation {
        GateActivation::Sigmoid => sigmoid(g),
        GateActivation::Softplus => f64::from(g).exp().ln_1p() as f32,
        GateActivation::Gelu => g * 0.5 * (1.0 + (0.797_884_6 * (g + 0.044_715 * g.powi(3))).tanh()),
        GateActivation::Identity => g,
    }
}

/// Each value of `gates` serves an equal run of the row.
pub(super) fn gated(row: &[f32], gates: &[f32], activation: GateActivation) -> Vec<f32> {
    row.iter().enumerate().map(|(at, value)| value * gate(activation, gates[at / (row.len() / gates.len())])).collect()
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>() as f32
}

pub(super) fn add(sum: &mut [f32], weight: f32, row: &[f32]) {
    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
}

pub(super) fn normalized(row: &[f32], norm: Option<&RmsNorm>) -> Vec<f32> {
    let mut row = row.to_vec();
    if let Some(RmsNorm { weight, epsilon }) = norm {
        let part = &mut row[..weight.len()];
        let rms = (dot(part, part) / part.len() as f32 + epsilon).sqrt();
        part.iter_mut().zip(weight.iter()).for_each(|(value, weight)| *value *= weight / rms);
    }
    row
}

pub(super) fn layer_normalized(row: &[f32], LayerNorm { weight, bias, epsilon }: &LayerNorm) -> Vec<f32> {
    let mean = dot(row, &vec![1.0; row.len()]) / row.len() as f32;
    let centred: Vec<_> = row.iter().map(|value| value - mean).collect();
    let mut row = normalized(&centred, Some(&RmsNorm { weight: weight.clone(), epsilon: *epsilon }));
    add(&mut row, 1.0, bias);
    row
}

pub(super) fn rotated(head: &[f32], norm: Option<&RmsNorm>, cache: &KvCache, position: usize) -> Vec<f32> {
    apply_rope(normalized(head, norm), &cache.rope, position, 1.0)
}

/// `way` is -1 for the inverse.
pub(super) fn apply_rope(mut head: Vec<f32>, rope: &Rope, position: usize, way: f32) -> Vec<f32> {
    let part = &mut head[rope.first..];
    for (pair, (cos, sin)) in rope.cos_sin(position).map(|(cos, sin)| (cos, way * sin)).enumerate() {
        let (a, b) = match rope.style {
            RopeStyle::Interleaved => (2 * pair, 2 * pair + 1),
            RopeStyle::Neox => (pair, pair + rope.frequencies.len()),
        };
        (part[a], part[b]) = (part[a] * cos - part[b] * sin, part[a] * sin + part[b] * cos);
    }
    head
}

pub(super) fn capped(logit: f32, cap: Option<f32>) -> f32 {
    cap.map_or(logit, |cap| cap * (logit / cap).tanh())
}

/// The weight of each logit. A sink takes its share and is left out.
pub(super) fn softmax(logits: Vec<f32>, sink: Option<f32>) -> impl Iterator<Item = f32> {
    let peak = logits.iter().copied().chain(sink).fold(f32::NEG_INFINITY, f32::max);
    let total: f32 = logits.iter().copied().chain(sink).map(|logit| (logit - peak).exp()).sum();
    logits.into_iter().map(move |logit| (logit - peak).exp() / total)
}

/// One head's weighted sum of values.
pub(super) fn attended(
    (attention, cache): (&Attention, &KvCache),
    (head, query): (usize, &[f32]),
    position: usize,
    seen: &[&CachedHeads],
) -> Vec<f32> {
    let query = rotated(query, attention.query_norm.as_ref(), cache, position);
    let kv_head = head / (attention.heads / cache.kv_heads);
    let logits = seen.iter().map(|seen| dot(&query, &seen.keys[kv_head]) * attention.scale_at(position));
    let logits = logits.map(|logit| capped(logit, attention.logit_cap)).collect();
    let mut output = vec![0.0; cache.value_dim];
    for (seen, weight) in seen.iter().zip(softmax(logits, attention.sinks.as_ref().map(|sinks| sinks[head]))) {
        add(&mut output, weight, &seen.values[kv_head]);
    }
    output
}

pub(super) fn apply(linear: &Linear, part: usize, inputs: &[Vec<f32>]) -> PlainRows {
    let (matrix, mut outputs) = (&linear.weight, vec![Vec::new(); inputs.len()]);
    let (mut weights, scale) = (vec![0.0; matrix.cols()], linear.scale.as_ref().map_or(1.0, |scale| scale[part]));
    for row in 0..matrix.rows() {
        matrix.decode_row(part, row, &mut weights);
        let bias = linear.bias.as_ref().map_or(0.0, |bias| bias[part * matrix.rows() + row]);
        outputs.iter_mut().zip(inputs).for_each(|(output, input)| output.push(scale * dot(&weights, input) + bias));
    }
    outputs
}

pub(super) fn apply_mlp(mlp: &Mlp, part: usize, inputs: &[Vec<f32>]) -> PlainRows {
    let combine = |(&g, &u): (&f32, &f32)| match mlp.activation {
        Activation::Silu => u * g * sigmoid(g),
        Activation::Gelu => u * gate(GateActivation::Gelu, g),
        Activation::ClampedSilu => (u.clamp(-7.0, 7.0) + 1.0) * g.min(7.0) * sigmoid(1.702 * g.min(7.0)),
        Activation::BoundedSilu(limit) => u.clamp(-limit, limit) * g.min(limit) * sigmoid(g.min(limit)),
        Activation::SquaredRelu => u * u.max(0.0),
        Activation::ErfGelu => u * normal_cdf(u),
    };
    let (gates, ups) = (apply(mlp.gate.as_ref().unwrap_or(&mlp.up), part, inputs), apply(&mlp.up, part, inputs));
    let hidden: PlainRows =
        gates.iter().zip(&ups).map(|(gate, up)| gate.iter().zip(up).map(combine).collect()).collect();
    apply(&mlp.down, part, &hidden)
}

/// `history` is the rows before this one.
pub(super) fn convolved(conv: &CausalConv, history: &mut Vec<f32>, row: &[f32]) -> Vec<f32> {
    history.extend(row);
    let channel = |(channel, taps): (usize, &[f32])| {
        let inputs: Vec<f32> = history.iter().copied().skip(channel).step_by(row.len()).collect();
        let sum = dot(taps, &inputs) + conv.bias.as_ref().map_or(0.0, |bias| bias[channel]);
        if conv.silu { sum * sigmoid(sum) } else { sum }
    };
    let result = conv.weight.chunks(conv.kernel).enumerate().map(channel).collect();
    history.drain(..row.len());
    result
}

/// One token's step of a scan. A head's state has a run of `key_dim` for each value.
pub(super) fn scan_step(scan: &Scan, state: &mut [f32], [qkv, z, beta, alpha]: [&[f32]; 4]) -> Vec<f32> {
    let unit = |vector: &[f32]| -> Vec<f32> {
        let length = (dot(vector, vector) + L2_EPSILON).sqrt();
        vector.iter().map(|value| value / length).collect()
    };
    let mut output = Vec::new();
    for (head, state) in state.chunks_mut(scan.head_floats()).enumerate() {
        let [query, key, values] = scan.columns(head).map(|columns| &qkv[columns]);
        let (unit_query, unit_key) = (unit(query), unit(key));
        let dt = gate(GateActivation::Softplus, alpha[head] + scan.dt_bias[head]);
        for (column, value) in state.chunks_mut(scan.key_dim).zip(values) {
            column.iter_mut().for_each(|entry| *entry *= (scan.a[head] * dt).exp());
            if let Some(skip) = scan.skip() {
                add(column, value * dt, key);
                output.push(dot(column, query) + skip[head] * value);
            } else {
                add(column, (value - dot(column, &unit_key)) * sigmoid(beta[head]), &unit_key);
                output.push(dot(column, &unit_query) / (scan.key_dim as f32).sqrt());
            }
        }
    }
    let times_z = |row: Vec<f32>| -> Vec<f32> { row.iter().zip(z).map(|(value, z)| value * z * sigmoid(*z)).collect() };
    if scan.skip().is_none() {
        return times_z(output.chunks(scan.value_dim).flat_map(|head| normalized(head, Some(&scan.norm))).collect());
    }
    let (output, len) = (times_z(output), z.len() / scan.key_heads);
    let group = |(values, weight): (&[f32], &[f32])| {
        normalized(values, Some(&RmsNorm { weight: weight.to_vec().into(), epsilon: scan.norm.epsilon }))
    };
    output.chunks(len).zip(scan.norm.weight.chunks(len)).flat_map(group).collect()
}

/// The greatest difference, over the root mean square of what is expected.
pub(crate) fn distance(found: &[f32], expected: &[f32]) -> f32 {
    let typical = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    let errors = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs() / typical);
    let start = if found.len() == expected.len() { 0.0 } else { f32::INFINITY };
    errors.map(|error| if error.is_nan() { f32::INFINITY } else { error }).fold(start, f32::max)
}
