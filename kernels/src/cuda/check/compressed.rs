//! Cases for compressed attention, and for hyper-connections.

use std::sync::Arc;

use super::case::{CheckCase, OUT, X, Y, Z, begin, chunk, norm, read};
use crate::{
    Attention, CacheId, Chunk, CompressedKv, Compressor, HcWeights, Indexer, KvCache, KvType, PageId, Rope, RopeStyle,
    SynthRng,
};

/// Each step's new tokens in two sequences. They end inside runs, at their ends, and at the end of a page.
const STEPS: [[usize; 2]; 6] = [[1, 0], [31, 3], [LONG, 0], [1, 1], [3, 37], [30, 6]];
/// The drafts that follow them, which no later step is to see.
const DRAFTS: [[usize; 2]; 6] = [[0, 0], [0, 2], [0, 0], [3, 0], [0, 0], [0, 0]];
/// This step is only compressed, to spare the reference.
const LONG: usize = 93;
const HEADS: usize = 3;
const INDEX_HEADS: usize = 10;
const INDEX_DIM: usize = 96;

pub(super) fn all() -> Vec<CheckCase> {
    let layers = [(64, None), (160, Some((4, true))), (64, Some((128, false))), (32, Some((16, false)))];
    let mut cases = Vec::new();
    for (dim, compression) in layers {
        cases.extend([KvType::F16, KvType::Q8_0, KvType::Q4_0].map(|kv| case(dim, compression, kv)));
    }
    cases.extend([(4, false), (3, false), (4, true)].map(|(hc_mult, last)| hyper_connection(hc_mult, last)));
    cases
}

fn latent(id: usize, dim: usize) -> KvCache {
    let frequencies = (0..8).map(|pair| 0.3f64.powi(pair)).collect();
    let rope = Arc::new(Rope { frequencies, magnitude: 1.1, style: RopeStyle::Interleaved, first: dim - 16 });
    KvCache { latent: true, key_norm: Some(norm(dim)), ..KvCache::plain(CacheId(id), 1, dim, rope) }
}

/// `compression` is a ratio, and whether runs overlap and an indexer picks among them.
pub(super) fn case(dim: usize, compression: Option<(usize, bool)>, kv: KvType) -> CheckCase {
    let compressed = compression.map(|(ratio, indexed)| {
        let entries = |cache: KvCache| {
            let bias = SynthRng(3).values(ratio * cache.key_dim * (1 + usize::from(indexed))).into();
            KvCache {
                group: 1,
                compressor: Some(Compressor { ratio, overlaps: indexed, bias, state_group: 0 }),
                ..cache
            }
        };
        let keys = entries(KvCache { key_norm: None, ..latent(2, INDEX_DIM) });
        let indexer = Indexer { queries: Attention::plain(INDEX_HEADS, INDEX_DIM), keys, top_k: 9 };
        CompressedKv { entries: entries(latent(1, dim)), indexer: indexed.then_some(indexer) }
    });
    let (query_norm, sinks) = (Some(norm(dim)), Some(SynthRng(1).values(HEADS).into()));
    let attention = Attention { query_norm, sinks, ..Attention::plain(HEADS, dim) };
    let window = KvCache { window: Some(20), ..latent(0, dim) };
    let name = format!("entries {dim} wide, compressed by {compression:?}, {kv}");
    let mut case = CheckCase::new(name, LONG, super::case::cache_tolerance(kv), move |backend| {
        let (mut rng, mut results, mut starts) = (SynthRng(2), Vec::new(), [0, 0]);
        let tables =
            [0, 1].map(|n| [3, 5].map(|by| (0..8).map(|page| PageId(page * by % 8 * 2 + n)).collect::<Vec<_>>()));
        for (counts, drafts) in STEPS.into_iter().zip(DRAFTS) {
            let chunk =
                |n: usize| Chunk { drafts: drafts[n], ..chunk(n, starts[n], counts[n] + drafts[n], &tables[n]) };
            let (chunks, rows) = (
                (0..2).filter(|n| counts[*n] > 0).map(chunk).collect::<Vec<_>>(),
                counts.iter().chain(&drafts).sum::<usize>(),
            );
            backend.begin(&chunks)?;
            backend.write(Y, dim, &rng.values(rows * dim));
            backend.store_kv(&window, Y, Y);
            for (index, cache) in compressed.iter().flat_map(CompressedKv::caches).enumerate() {
                let width = cache.compressor_width();
                let values = match compression {
                    Some((ratio, _)) if index == 1 => unit_keys(&chunks, ratio),
                    _ => rng.values(rows * width),
                };
                backend.write(Y, width, &values);
                backend.write(Z, width, &rng.values(rows * width));
                backend.compress(cache, [Y, Z]);
            }
            if counts[0] < LONG {
                let sixteenths = |value: &f32| (value * 16.0).round() / 16.0;
                let queries: Vec<_> = rng.values(rows * INDEX_HEADS * INDEX_DIM).iter().map(sixteenths).collect();
                backend.write(X, HEADS * dim, &rng.values(rows * HEADS * dim));
                backend.write(Y, INDEX_HEADS * INDEX_DIM, &queries);
                backend.write(Z, INDEX_HEADS, &rng.values(rows * INDEX_HEADS));
                backend.attend_compressed(&chunks, &attention, &window, compressed.as_ref(), [X, Y, Z], OUT);
                results.push(read(backend, OUT)?);
            }
            starts = [starts[0] + counts[0], starts[1] + counts[1]];
        }
        Ok(results)
    });
    case.kv = kv;
    case
}

/// Values that make an indexer's key `n` the unit vector `n`, which every cache type rounds alike for all keys.
fn unit_keys(chunks: &[Chunk], ratio: usize) -> Vec<f32> {
    let of_token = |position: usize| {
        let ones = [position / ratio + 1, INDEX_DIM + position / ratio];
        (0..2 * INDEX_DIM).map(move |at| f32::from(ones.contains(&at)))
    };
    chunks.iter().flat_map(Chunk::positions).flat_map(of_token).collect()
}

/// Starting the residual, reading it and adding to it. After the `last` layer it is only read.
pub(super) fn hyper_connection(hc_mult: usize, last: bool) -> CheckCase {
    let (mut rng, rows, width) = (SynthRng(400), 35, 300);
    let mixes = if last { hc_mult } else { (2 + hc_mult) * hc_mult };
    let (scale, base) = (vec![0.5, 1.0, 2.0].into(), rng.values(mixes).into());
    let weights = HcWeights { hc_mult, scale, base, sinkhorn_iterations: 20, epsilon: 1e-6 };
    let [x, residual, logits] = [width, hc_mult * width, mixes].map(|width| rng.values(rows * width));
    CheckCase::new(format!("{hc_mult} hyper-connections with {mixes} coefficients"), rows, 1e-3, move |backend| {
        begin(backend, width, &x)?;
        backend.hc_post(X, None, hc_mult, Y);
        let started = read(backend, Y)?;
        backend.write(Y, hc_mult * width, &residual);
        backend.write(Z, mixes, &logits);
        backend.hc_pre(Y, Z, &weights, OUT);
        if !last {
            backend.hc_post(X, Some(Z), hc_mult, Y);
        }
        Ok(vec![started, read(backend, OUT)?, read(backend, Y)?])
    })
}
