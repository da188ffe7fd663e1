//! Cases for the operations that are made of matrix products.

use super::{Case, OUT, TOKEN_IDS, X, Y, Z, begin, norm, read};
use crate::cuda::FEW_ROWS;
use crate::cuda::products::BLAS_ROWS;
use crate::{
    Activation, Chunk, Experts, FeedForward, Format, Gated, Groups, Input, Linear, Matrix, Noise, Output, Routing,
    Scoring,
};

/// The tensor cores take weights and activations rounded to halves.
const HALVES: f32 = 4e-3;
/// The matrix-vector kernels take activations rounded to bytes, twice over in a gated network.
const BYTES: f32 = 0.06;
/// Batches that take each kernel, with a remainder.
const BATCHES: [usize; 4] = [1, FEW_ROWS - 1, 70, BLAS_ROWS + 1];

pub(super) fn all() -> Vec<Case> {
    use Format::*;
    let plain = Routing {
        used: 3,
        scoring: Scoring::Softmax,
        bias: None,
        groups: None,
        by_token: None,
        normalize: true,
        scale: 2.5,
    };
    let grouped = |rated_by, scoring| Routing {
        groups: Some(Groups { count: 8, used: 3, rated_by }),
        normalize: false,
        scoring,
        ..plain.clone()
    };
    let routed = [
        experts(&plain, 4, [Q4_K, Q6_K, Q8_0]),
        experts(&plain, 12, [MXFP4; 3]),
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
    formats.chain(routed).chain([huge_activations()]).collect()
}

fn linear(noise: &mut Noise, format: Format, shape: [usize; 3]) -> Linear {
    Linear { weight: noise.matrix(format, shape), bias: Some(noise.values(shape[0] * shape[1]).into()) }
}

/// Whole blocks, and for floats a number that needs padding.
fn cols(format: Format, about: usize) -> usize {
    if format.block_weights() == 1 { about + 19 } else { (about + 1).next_multiple_of(format.block_weights()) }
}

fn signs(noise: &mut Noise, count: usize) -> Vec<f32> {
    (0..count).map(|_| noise.value().round().clamp(-1.0, 1.0)).collect()
}

/// Every kernel of one format, with activations that rounding to bytes leaves as they are.
pub(super) fn format(format: Format) -> Vec<Case> {
    let mut noise = Noise(format as u64);
    let mut product = |tokens: usize| {
        // Rows long enough for every loop of the matrix-vector kernels; or more than a tile in each direction.
        let [rows, cols] = if tokens <= FEW_ROWS { [11, cols(format, 5120)] } else { [67, cols(format, 128)] };
        let (linear, mut x) = (linear(&mut noise, format, [1, rows, cols]), signs(&mut noise, tokens * cols));
        for run in x.chunks_mut(cols).flat_map(|row| row.chunks_mut(16)) {
            let size = noise.value();
            run.iter_mut().for_each(|value| *value *= size);
        }
        Case::new(format!("{format:?} times {tokens}"), [tokens, cols], HALVES, move |backend| {
            begin(backend, cols, &x);
            backend.project(Input(X, None), &[(&linear, Output::Set(OUT))]);
            Ok(vec![read(backend, OUT)?])
        })
    };
    let mut cases = Vec::from(BATCHES.map(&mut product));
    let table = noise.matrix(format, [1, 9, cols(format, 256)]);
    cases.push(Case::new(format!("{format:?} embeddings"), [3, table.cols()], 1e-5, move |backend| {
        let chunks = [Chunk { tokens: &[8, 0, 3], start: 0, pages: &[], outputs: 0 }];
        backend.begin(&chunks);
        backend.embed(&chunks, &table, 3.0, OUT);
        Ok(vec![read(backend, OUT)?])
    }));
    cases
}

fn gated(noise: &mut Noise, formats: [Format; 3], [parts, width, hidden]: [usize; 3], activation: Activation) -> Gated {
    let [gate, up] = [formats[0], formats[1]].map(|format| linear(noise, format, [parts, hidden, width]));
    Gated { gate, up, down: linear(noise, formats[2], [parts, width, hidden]), activation }
}

/// What surrounds the products: norms, sums, activations, heads, and the way to the logits.
pub(super) fn fused(format: Format) -> Vec<Case> {
    let (mut noise, width) = (Noise(100), cols(format, 32));
    let mut cases = Vec::new();
    let activations = [Activation::Silu, Activation::Gelu, Activation::ClampedSilu, Activation::BoundedSilu(0.5)];
    for (tokens, activation) in BATCHES.into_iter().zip(activations) {
        let (x, norm) = (noise.values(tokens * width), norm(width));
        let [a, b, c] = [width, 3 * (width + 8), 5].map(|rows| linear(&mut noise, format, [1, rows, width]));
        let stack = noise.matrix(format, [1, 3 * 12, width]).split(3).slice(2..12);
        let dense = Some(gated(&mut noise, [format; 3], [1, width, width], activation));
        let (network, tolerance) =
            (FeedForward { dense, experts: None }, if tokens <= FEW_ROWS { BYTES } else { 2.0 * HALVES });
        let name = format!("{format:?} layer with {activation:?} times {tokens}");
        cases.push(Case::new(name, [tokens, 3 * (width + 32)], tolerance, move |backend| {
            begin(backend, width, &x);
            backend.project(Input(X, Some(&norm)), &[(&a, Output::Add(X)), (&b, Output::Set(Y)), (&c, Output::Set(Z))]);
            backend.project_heads(Y, &stack, OUT);
            backend.feed_forward(Input(X, Some(&norm)), &network, Output::Set(Y));
            backend.norm(Y, &norm, Output::Add(X));
            [X, Y, Z, OUT].into_iter().map(|buffer| read(backend, buffer)).collect()
        }));
    }
    let (x, norm, head) = (noise.values(20 * width), norm(width), linear(&mut noise, format, [1, 30, width]));
    cases.push(Case::new(format!("{format:?} logits"), [20, width], BYTES, move |backend| {
        let chunk = |(count, outputs)| Chunk { tokens: &[0; 20][..count], start: 0, pages: &[], outputs };
        let chunks = [(3, 1), (2, 0), (15, 13)].map(chunk);
        backend.begin(&chunks);
        backend.write(X, width, &x);
        backend.keep_outputs(&chunks, X);
        backend.begin(&chunks.map(|chunk| chunk.output_part()));
        let logits = |rows| Ok(backend.logits(Input(X, Some(&norm)), rows, &head)?.to_vec());
        [0..2, 2..14].into_iter().map(logits).collect()
    }));
    cases
}

/// The router's logits are exact in any arithmetic, so that no rounding can change a choice.
pub(super) fn experts(routing: &Routing, count: usize, formats: [Format; 3]) -> Case {
    let (mut noise, width) = (Noise(200), formats[0].block_weights().max(64));
    let Routing { used, scoring, groups, normalize, .. } = *routing;
    let bias = (routing.bias.is_some() || groups.is_some())
        .then(|| noise.values(count).iter().map(|value| value / count as f32).collect::<Vec<_>>().into());
    let table = (0..TOKEN_IDS * used).map(|at| f32::from_bits((at % count) as u32));
    let by_token = routing.by_token.as_ref().map(|_| table.collect::<Vec<_>>().into());
    let features = (scoring, groups, normalize, bias.is_some(), by_token.is_some());
    let name = format!("{used} of {count} experts in {formats:?}, {features:?}");
    let router: Vec<f32> = (0..count * width).map(|_| (noise.value() * 100.0).round() / 1024.0).collect();
    let router = Matrix::new(Format::F32, [1, count, width], bytemuck::cast_slice(&router).to_vec().into()).into();
    let networks = gated(&mut noise, formats, [count, width, 32], Activation::Silu);
    let network = FeedForward {
        dense: groups.is_none().then(|| gated(&mut noise, formats, [1, width, 64], Activation::Silu)),
        experts: Some(Experts { router, routing: Routing { bias, by_token, ..routing.clone() }, networks }),
    };
    let inputs = [1, 3, 90].map(|tokens| signs(&mut noise, tokens * width));
    let case = Case::new(name, [90, width], BYTES, move |backend| {
        let run = |x: &Vec<f32>| {
            begin(backend, width, x);
            backend.feed_forward(Input(X, None), &network, Output::Set(OUT));
            read(backend, OUT)
        };
        inputs.iter().map(run).collect()
    });
    Case { experts: [count, used], ..case }
}

/// Some models' activations pass the largest half. These rows are also wide enough for several warps.
fn huge_activations() -> Case {
    let (mut noise, width) = (Noise(300), 600);
    let dense = Some(gated(&mut noise, [Format::BF16; 3], [1, width, 40], Activation::Gelu));
    let (network, norm) = (FeedForward { dense, experts: None }, norm(width));
    let x: Vec<f32> = noise.values(BLAS_ROWS * width).iter().map(|value| 1e6 * value).collect();
    Case::new("activations of a million".into(), [BLAS_ROWS, width], 3.0 * HALVES, move |backend| {
        let run = |tokens: usize| {
            begin(backend, width, &x[..tokens * width]);
            backend.feed_forward(Input(X, None), &network, Output::Add(X));
            backend.norm(X, &norm, Output::Set(OUT));
            Ok([read(backend, X)?, read(backend, OUT)?])
        };
        Ok([2, 20, BLAS_ROWS].into_iter().map(run).collect::<super::Result<Vec<_>>>()?.concat())
    })
}
