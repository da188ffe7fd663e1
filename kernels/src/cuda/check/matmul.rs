//! Cases for the operations that are made of matmuls.

use super::case::{CheckCase, OUT, SPARE, TOKEN_IDS, X, Y, Z, begin, chunk, norm, read};
use crate::cuda::matmul::BLAS_ROWS;
use crate::cuda::scratch::FEW_ROWS;
use crate::error::Result;
use crate::{
    Activation, Backend, Buffer, Chunk, ExpertGroups, Factor, Format, GateActivation, Input, LayerNorm, Linear, Matrix,
    Mlp, Output, Router, Routing, Scoring, SynthRng,
};

/// The tensor cores take floats, and cuBLAS all weights, rounded to halves, and their activations likewise.
const HALVES: f32 = 4e-3;
/// Quantized weights take activations rounded to bytes, as on the CPU. Inputs are chosen to survive that, but what
/// an MLP makes of them does not.
const BYTES: f32 = 0.06;
/// Batches that take each kernel, with a remainder.
const BATCHES: [usize; 4] = [1, FEW_ROWS - 1, 90, BLAS_ROWS + 1];

pub(super) fn all() -> Vec<CheckCase> {
    use Format::*;
    let plain = Routing { scale: 2.5, ..Routing::plain(3, Scoring::Softmax) };
    let grouped = |rated_by, scoring| Routing {
        groups: Some(ExpertGroups { count: 8, used: 3, rated_by }),
        normalize: false,
        scoring,
        ..plain.clone()
    };
    let routed = [
        experts(&plain, 4, [Q4_K, Q6_K, Q8_0]),
        experts(&plain, 12, [MXFP4; 3]),
        experts(&Routing { logit_scale: 0.25, ..plain.clone() }, 12, [F32; 3]),
        without_gates(Q8_0, Activation::SquaredRelu),
        without_gates(F32, Activation::SquaredRelu),
        without_gates(F32, Activation::ErfGelu),
        experts(&plain, 5, [Q4_K, Q4_K, Q6_K]),
        experts_on_host(&plain, 12, [Q4_K, Q4_K, Q6_K]),
        experts_on_host(&grouped(1, Scoring::Softmax), 16, [MXFP4; 3]),
        experts(&grouped(1, Scoring::Softmax), 40, [BF16, F16, Q5_1]),
        experts(&Routing { used: 8, ..grouped(2, Scoring::Sigmoid) }, 256, [F32; 3]),
        // With this many experts some logits are equal, and both sides must break the tie alike.
        experts(&Routing { used: 8, ..plain.clone() }, 128, [F32; 3]),
        experts(&Routing { used: 10, scoring: Scoring::Sigmoid, ..plain.clone() }, 512, [F32; 3]),
        experts(&Routing { scoring: Scoring::RootSoftplus, ..plain.clone() }, 40, [F32; 3]),
        experts(
            &Routing { scoring: Scoring::RootSoftplus, by_token: Some(vec![].into()), ..plain.clone() },
            40,
            [F32; 3],
        ),
    ];
    let formats = Format::ALL.iter().flat_map(|each| [format(*each), fused(*each)]).flatten();
    formats.chain(routed).chain([huge_activations(), products(), layer_norm()]).collect()
}

fn linear(rng: &mut SynthRng, format: Format, shape: [usize; 3]) -> Linear {
    Linear {
        weight: rng.matrix(format, shape),
        scale: Some(norm(shape[0]).weight),
        bias: Some(rng.values(shape[0] * shape[1]).into()),
    }
}

/// Whole blocks, and for floats a number that needs padding.
fn cols(format: Format, about: usize) -> usize {
    if format.block_weights() == 1 { about + 19 } else { (about + 1).next_multiple_of(format.block_weights()) }
}

/// Rows of several blocks, since made-up blocks differ much in size and the errors of rounding go with them.
fn hidden_width(down: Format) -> usize {
    if down.block_weights() == 1 { 51 } else { 256 }
}

fn signs(rng: &mut SynthRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.value().round().clamp(-1.0, 1.0)).collect()
}

/// An MLP's results differ much in size from token to token, and so do the errors of rounding.
fn read_rows(backend: &mut dyn Backend, buffer: Buffer, width: usize) -> Result<Vec<Vec<f32>>> {
    Ok(backend.read(buffer)?.chunks(width).map(<[f32]>::to_vec).collect())
}

/// Every kernel of one format, with activations that rounding to bytes leaves as they are.
pub(super) fn format(format: Format) -> Vec<CheckCase> {
    let mut rng = SynthRng(format as u64);
    let mut case = |tokens: usize| {
        // Rows long enough for every loop of the matrix-vector kernels; or more than a tile in each direction.
        let [rows, cols] = if tokens <= FEW_ROWS { [11, cols(format, 5120)] } else { [131, cols(format, 128)] };
        let (linear, mut x) = (linear(&mut rng, format, [1, rows, cols]), signs(&mut rng, tokens * cols));
        for run in x.chunks_mut(cols).flat_map(|row| row.chunks_mut(32)) {
            let size = rng.value();
            run.iter_mut().for_each(|value| *value *= size);
        }
        CheckCase::new(format!("{format:?} times {tokens}"), tokens, HALVES, move |backend| {
            begin(backend, cols, &x)?;
            backend.matmul(Input(X, None), &[(&linear, Output::Set(OUT))]);
            Ok(vec![read(backend, OUT)?])
        })
    };
    let mut cases = Vec::from(BATCHES.map(&mut case));
    let table = rng.matrix(format, [1, 9, cols(format, 256)]);
    cases.push(CheckCase::new(format!("{format:?} embeddings"), 3, 1e-5, move |backend| {
        backend.begin(&[Chunk { tokens: &[8, 0, 3], ..chunk(0, 0, 0, &[]) }])?;
        backend.embed(&table, 3.0, OUT);
        Ok(vec![read(backend, OUT)?])
    }));
    cases
}

fn mlp(rng: &mut SynthRng, formats: [Format; 3], [parts, width, hidden]: [usize; 3], activation: Activation) -> Mlp {
    let [mut gate, mut up] = [formats[0], formats[1]].map(|format| linear(rng, format, [parts, hidden, width]));
    // The error of rounding to bytes goes with the largest value of a run. These biases keep that near the others.
    if formats[2].block_weights() > 1 {
        let mut biases =
            |shift: fn(f32) -> f32| Some(Vec::from_iter(rng.values(parts * hidden).into_iter().map(shift)).into());
        (gate.bias, up.bias) = (biases(|value| value + 1.5), biases(|value| value + 3f32.copysign(value)));
    }
    let gate = activation.has_gate().then_some(gate);
    Mlp { gate, up, down: linear(rng, formats[2], [parts, width, hidden]), activation }
}

/// What surrounds the matmuls: norms, sums, activations, heads, and the way to the outputs.
pub(super) fn fused(format: Format) -> Vec<CheckCase> {
    let (mut rng, width) = (SynthRng(100), cols(format, 32));
    let mut cases = Vec::new();
    let activations = [Activation::Silu, Activation::Gelu, Activation::ClampedSilu, Activation::BoundedSilu(0.5)];
    for (tokens, activation) in BATCHES.into_iter().zip(activations) {
        let norm = norm(width);
        let x: Vec<f32> =
            signs(&mut rng, tokens * width).iter().zip(norm.weight.iter().cycle()).map(|(x, by)| x / by).collect();
        let [a, b, c] = [width, 3 * (width + 8), 5].map(|rows| linear(&mut rng, format, [1, rows, width]));
        let stack = rng.matrix(format, [1, 3 * 12, width]).split(3).slice(2..12);
        let dense = mlp(&mut rng, [format; 3], [1, width, hidden_width(format)], activation);
        let tolerance = if format.block_weights() > 1 { BYTES } else { 2.0 * HALVES };
        let name = format!("{format:?} layer with {activation:?} times {tokens}");
        cases.push(CheckCase::new(name, tokens, tolerance, move |backend| {
            begin(backend, width, &x)?;
            backend.matmul(Input(X, Some(&norm)), &[(&a, Output::Add(X)), (&b, Output::Set(Y)), (&c, Output::Set(Z))]);
            backend.matmul_heads(Y, &stack, OUT);
            backend.matmul(Input(X, Some(&norm)), &[(&c, Output::Add(Z)), (&a, Output::Set(SPARE))]);
            let mut results =
                [X, Y, Z, SPARE, OUT].into_iter().map(|buffer| read(backend, buffer)).collect::<Result<Vec<_>>>()?;
            begin(backend, width, &x)?;
            backend.feed_forward(Input(X, Some(&norm)), Some(&dense), None, Output::Set(Y));
            backend.rms_norm(Y, &norm, Output::Add(X));
            results.extend([read_rows(backend, X, width)?, read_rows(backend, Y, width)?].concat());
            Ok(results)
        }));
    }
    // One block's warps go through more than 32 runs of these rows each.
    let (x, norm, head) = (rng.values(20 * width), norm(width), linear(&mut rng, format, [1, 1031, width]));
    cases.push(CheckCase::new(format!("{format:?} logits"), 20, BYTES, move |backend| {
        let chunk = |(sequence, count, outputs)| Chunk { outputs, ..chunk(sequence, 0, count, &[]) };
        let chunks = [(0, 3, 1), (1, 2, 0), (2, 15, 13)].map(chunk);
        backend.begin(&chunks)?;
        backend.write(X, width, &x);
        backend.keep_outputs(&chunks, &[X]);
        let mut results = Vec::new();
        for (rows, cap) in [(0..1, None), (1..14, None), (1..3, Some(3.0))] {
            results.push(backend.logits(Input(X, Some(&norm)), rows.clone(), &head, cap)?.to_vec());
            results.push(backend.hidden_states(Input(X, Some(&norm)), rows)?.to_vec());
        }
        Ok(results)
    }));
    cases
}

pub(super) fn experts(routing: &Routing, count: usize, formats: [Format; 3]) -> CheckCase {
    mixture(routing, count, formats, Activation::Silu).0
}

/// Experts and a dense MLP that have no gates.
pub(super) fn without_gates(format: Format, activation: Activation) -> CheckCase {
    mixture(&Routing::plain(3, Scoring::Softmax), 6, [format; 3], activation).0
}

/// The host computes them for the smaller batches, and the largest streams them.
fn experts_on_host(routing: &Routing, count: usize, formats: [Format; 3]) -> CheckCase {
    let (mut case, experts) = mixture(routing, count, formats, Activation::Silu);
    case.name += ", on the host";
    case.on_host = Some(experts);
    case
}

/// The router's logits are exact in any arithmetic, so that no rounding can change a pick.
fn mixture(routing: &Routing, count: usize, formats: [Format; 3], activation: Activation) -> (CheckCase, Mlp) {
    let (mut rng, width) = (SynthRng(200), formats[0].block_weights().max(64));
    let Routing { used, scoring, groups, normalize, .. } = *routing;
    let bias = (routing.bias.is_some() || groups.is_some())
        .then(|| rng.values(count).iter().map(|value| value / count as f32).collect::<Vec<_>>().into());
    let table = (0..TOKEN_IDS * used).map(|at| f32::from_bits((at % count) as u32));
    let by_token = routing.by_token.as_ref().map(|_| table.collect::<Vec<_>>().into());
    let features = (scoring, groups, normalize, bias.is_some(), by_token.is_some(), activation);
    let name = format!("{used} of {count} experts in {formats:?}, {features:?}");
    let router: Vec<f32> = (0..count * width).map(|_| (rng.value() * 100.0).round() / 1024.0).collect();
    let logits = Matrix::new(Format::F32, [1, count, width], bytemuck::cast_slice(&router).to_vec().into()).into();
    let router = Router { logits, routing: Routing { bias, by_token, ..routing.clone() } };
    let hidden = hidden_width(formats[2]);
    let stack = mlp(&mut rng, formats, [count, width, hidden], activation);
    let dense = groups.is_none().then(|| mlp(&mut rng, formats, [1, width, 2 * hidden], activation));
    let inputs = [1, 3, 90].map(|tokens| signs(&mut rng, tokens * width));
    let experts = stack.clone();
    let case = CheckCase::new(name, 90, BYTES, move |backend| {
        let run = |x: &Vec<f32>| {
            begin(backend, width, x)?;
            backend.route(Input(X, None), &router);
            backend.feed_forward(Input(X, None), dense.as_ref(), Some(&experts), Output::Set(OUT));
            let first = read_rows(backend, OUT, width)?;
            backend.feed_forward(Input(X, None), dense.as_ref(), Some(&experts), Output::Add(X));
            Ok([first, read_rows(backend, X, width)?].concat())
        };
        Ok(inputs.iter().map(run).collect::<Result<Vec<_>>>()?.concat())
    });
    (case, stack)
}

/// Products with gates and scalars, and a norm over runs of a row.
pub(super) fn products() -> CheckCase {
    let (mut rng, rows, width) = (SynthRng(600), 3, 300);
    let [x, gates, shared] = [2 * width, width, 1].map(|width| rng.values(rows * width));
    let (scalar, norm) = (vec![0.7].into(), norm(width / 3));
    CheckCase::new("gates, scalars and norms of runs".into(), rows, 1e-4, move |backend| {
        begin(backend, 2 * width, &x)?;
        backend.write(Y, width, &gates);
        backend.write(Z, 1, &shared);
        backend.multiply(X, width..2 * width, Factor::Gate(Y, GateActivation::Gelu), Output::Set(OUT));
        backend.multiply(X, 1..width + 1, Factor::Gate(Z, GateActivation::Sigmoid), Output::Add(OUT));
        backend.multiply(OUT, 0..width, Factor::Gate(Y, GateActivation::Identity), Output::Set(OUT));
        backend.multiply(OUT, 0..width, Factor::Scalar(&scalar), Output::Set(OUT));
        backend.rms_norm(OUT, &norm, Output::Add(Y));
        Ok(vec![read(backend, OUT)?, read(backend, Y)?])
    })
}

/// Rows for several warps, with a mean that is far from zero.
pub(super) fn layer_norm() -> CheckCase {
    let (mut rng, rows, width) = (SynthRng(700), 3, 600);
    let x: Vec<f32> = rng.values(rows * width).iter().map(|value| value - 20.0).collect();
    let norm = LayerNorm { weight: norm(width).weight, bias: rng.values(width).into(), epsilon: 1e-12 };
    CheckCase::new("layer norms".into(), rows, 1e-4, move |backend| {
        begin(backend, width, &x)?;
        backend.layer_norm(X, &norm);
        Ok(vec![read(backend, X)?, backend.hidden_states(Input(X, None), 1..3)?.to_vec()])
    })
}

/// Some models' activations pass the largest half. These rows are also wide enough for several warps.
fn huge_activations() -> CheckCase {
    let (mut rng, width) = (SynthRng(300), 600);
    let (dense, norm) = (mlp(&mut rng, [Format::BF16; 3], [1, width, 40], Activation::Gelu), norm(width));
    let x: Vec<f32> = rng.values(BLAS_ROWS * width).iter().map(|value| 1e6 * value).collect();
    CheckCase::new("activations of a million".into(), BLAS_ROWS, 3.0 * HALVES, move |backend| {
        let run = |tokens: usize| {
            begin(backend, width, &x[..tokens * width])?;
            backend.feed_forward(Input(X, None), Some(&dense), None, Output::Add(X));
            backend.rms_norm(X, &norm, Output::Set(OUT));
            Ok([read(backend, X)?, read(backend, OUT)?])
        };
        Ok([2, 20, BLAS_ROWS].into_iter().map(run).collect::<Result<Vec<_>>>()?.concat())
    })
}
