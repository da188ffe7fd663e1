//! Cases for compressed attention, and for several residual streams.

use std::sync::Arc;

use super::{Case, OUT, X, Y, Z, begin, norm, read};
use crate::{Attention, Chunk, Compression, Gating, Indexer, KvType, Noise, PageId, Pairing, Pooling, Rope};

/// Each step's new tokens in two sequences. They end inside runs, at their ends, and at the end of a page.
const STEPS: [[usize; 2]; 6] = [[1, 0], [31, 3], [LONG, 0], [1, 1], [3, 37], [30, 6]];
/// This step is only pooled, to spare the reference.
const LONG: usize = 93;
const HEADS: usize = 3;
const INDEX_HEADS: usize = 10;
const INDEX_DIM: usize = 96;

pub(super) fn all() -> Vec<Case> {
    let layers = [(64, None), (160, Some((4, true))), (64, Some((128, false))), (32, Some((16, false)))];
    let mut cases = Vec::new();
    for (dim, pooling) in layers {
        cases.extend([KvType::F16, KvType::Q8_0].map(|kv| case(dim, pooling, kv)));
    }
    cases.extend([streams(4, false), streams(3, false), streams(4, true)]);
    cases
}

/// A case with the layer's width and ratio.
pub(super) fn like(layer: &Attention, kv: KvType) -> Case {
    let pooling = layer.poolings().next().map(|entries| (entries.ratio.clamp(4, 128), layer.indexer().is_some()));
    case(layer.key_dim, pooling, kv)
}

fn latent(heads: usize, dim: usize, group: usize) -> Attention {
    let frequencies = (0..8).map(|pair| 0.3f64.powi(pair)).collect();
    Attention {
        heads,
        kv_heads: 1,
        key_dim: dim,
        value_dim: dim,
        latent: true,
        window: (group == 0).then_some(20),
        group,
        scale: (dim as f32).powf(-0.5),
        query_norm: None,
        key_norm: Some(norm(dim)),
        rope: Arc::new(Rope { frequencies, magnitude: 1.1, pairing: Pairing::Adjacent, first: dim - 16 }),
        temperature: None,
        sinks: None,
        compression: None,
    }
}

/// `pooling` is a ratio, and whether runs overlap and an indexer chooses among them.
fn case(dim: usize, pooling: Option<(usize, bool)>, kv: KvType) -> Case {
    let compression = pooling.map(|(ratio, indexed)| {
        let pooling = |attention: Attention| {
            let bias = Noise(3).values(ratio * attention.key_dim * (1 + usize::from(indexed))).into();
            Pooling { attention, ratio, overlaps: indexed, bias }
        };
        let keys = Attention { key_norm: None, ..latent(INDEX_HEADS, INDEX_DIM, 1) };
        let indexer = indexed.then(|| Indexer { keys: pooling(keys), top: 9 });
        Box::new(Compression { entries: pooling(latent(HEADS, dim, 1)), indexer })
    });
    let (query_norm, sinks) = (Some(norm(dim)), Some(Noise(1).values(HEADS).into()));
    let layer = Attention { query_norm, sinks, compression, ..latent(HEADS, dim, 0) };
    let (name, widths) = (
        format!("entries {dim} wide, pooled by {pooling:?}, {kv}"),
        layer.poolings().map(Pooling::width).collect::<Vec<_>>(),
    );
    let (size, tolerance) =
        ([LONG, (HEADS * dim).max(INDEX_HEADS * INDEX_DIM)], if kv == KvType::F16 { 0.02 } else { 0.2 });
    let case = Case::new(name, size, tolerance, move |backend| {
        let (mut noise, mut results, mut starts) = (Noise(2), Vec::new(), [0, 0]);
        let tables =
            [0, 1].map(|n| [3, 5].map(|by| (0..8).map(|page| PageId(page * by % 8 * 2 + n)).collect::<Vec<_>>()));
        for counts in STEPS {
            let chunk =
                |n: usize| Chunk { tokens: &[0; LONG][..counts[n]], start: starts[n], pages: &tables[n], outputs: 0 };
            let (chunks, rows) =
                ((0..2).filter(|n| counts[*n] > 0).map(chunk).collect::<Vec<_>>(), counts[0] + counts[1]);
            backend.begin(&chunks);
            backend.write(Y, dim, &noise.values(rows * dim));
            backend.store(&chunks, 0, Y, Y);
            for (index, &width) in widths.iter().enumerate() {
                let values = match pooling {
                    Some((ratio, _)) if index == 1 => unit_keys(&chunks, ratio),
                    _ => noise.values(rows * width),
                };
                backend.write(Y, width, &values);
                backend.write(Z, width, &noise.values(rows * width));
                backend.pool(&chunks, 0, index, [Y, Z]);
            }
            if counts[0] < LONG {
                let sixteenths = |value: &f32| (value * 16.0).round() / 16.0;
                let queries: Vec<_> = noise.values(rows * INDEX_HEADS * INDEX_DIM).iter().map(sixteenths).collect();
                backend.write(X, HEADS * dim, &noise.values(rows * HEADS * dim));
                backend.write(Y, INDEX_HEADS * INDEX_DIM, &queries);
                backend.write(Z, INDEX_HEADS, &noise.values(rows * INDEX_HEADS));
                backend.attend_compressed(&chunks, 0, X, [Y, Z], OUT);
                results.push(read(backend, OUT)?);
            }
            starts = [starts[0] + counts[0], starts[1] + counts[1]];
        }
        Ok(results)
    });
    Case { attention: Some((layer, kv)), ..case }
}

/// Values that make an indexer's key `n` the unit vector `n`, which every cache type rounds alike for all keys.
fn unit_keys(chunks: &[Chunk], ratio: usize) -> Vec<f32> {
    let of_token = |position: usize| {
        let ones = [position / ratio + 1, INDEX_DIM + position / ratio];
        (0..2 * INDEX_DIM).map(move |at| f32::from(ones.contains(&at)))
    };
    chunks.iter().flat_map(Chunk::positions).flat_map(of_token).collect()
}

/// Starting the streams, adding to them and reading them. The `last` gating only reads.
pub(super) fn streams(count: usize, last: bool) -> Case {
    let (mut noise, rows, width) = (Noise(400), 35, 300);
    let gates = if last { count } else { (2 + count) * count };
    let (scales, bias) = (vec![0.5, 1.0, 2.0].into(), noise.values(gates).into());
    let gating = Gating { streams: count, scales, bias, rounds: 20, epsilon: 1e-6 };
    let [x, streams, logits] = [width, count * width, gates].map(|width| noise.values(rows * width));
    Case::new(format!("{count} streams through {gates} gates"), [rows, count * width], 1e-3, move |backend| {
        begin(backend, width, &x);
        backend.expand(X, None, count, Y);
        let started = read(backend, Y)?;
        backend.write(Y, count * width, &streams);
        backend.write(Z, gates, &logits);
        backend.collapse(Y, Z, &gating, OUT);
        if !last {
            backend.expand(X, Some(Z), count, Y);
        }
        Ok(vec![started, read(backend, OUT)?, read(backend, Y)?])
    })
}
