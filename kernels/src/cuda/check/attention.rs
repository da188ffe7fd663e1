//! Cases for storing and attending, through scattered pages, in prefill and in decode.

use std::sync::Arc;

use super::case::{CheckCase, OUT, PAGES, SPARE, X, Y, Z, cache_tolerance, chunk, norm, read};
use crate::cuda::modules::HeadWidths;
use crate::{
    Attention, CacheId, GateActivation, KvCache, KvType, PAGE_TOKENS, PageId, Rope, RopeStyle, SynthRng, Temperature,
};

/// Each step's new tokens in two sequences. The long step is only stored, to spare the reference.
const STEPS: [[usize; 2]; 5] = [[1, 0], [36, 3], [LONG, 0], [1, 1], [3, 2]];
const LONG: usize = 100;
/// Where the second sequence starts if it has a window: angles must be exact that far out.
const FAR: usize = 1_000_000;

pub(super) fn all() -> Vec<CheckCase> {
    let mut cases = Vec::new();
    let widest = HeadWidths::ALL.map(|widths| (widths.key, widths.value, widths.latent));
    // Narrower heads are padded, and a small latent cache is read as keys and again as values.
    let narrower = [(100, 48, false), (8, 8, false), (96, 64, true), (288, 160, true)];
    for (index, (key_dim, value_dim, latent)) in widest.into_iter().chain(narrower).enumerate() {
        let (pairs, odd) = ((key_dim - if latent { value_dim } else { 0 }).min(64) / 2, index % 2 == 1);
        let frequencies = (0..pairs).map(|pair| 1e4f64.powf(-(pair as f64) / pairs as f64)).collect();
        let (style, first) = if latent { (RopeStyle::Interleaved, value_dim) } else { (RopeStyle::Neox, 0) };
        let attention = Attention {
            query_norm: odd.then(|| norm(key_dim)),
            temperature: odd.then_some(Temperature { beta: 0.1, length: 1 }),
            logit_cap: (index % 3 == 2).then_some(1.0),
            sinks: (!odd).then(|| vec![].into()),
            ..Attention::plain([16, 2, 3, 5, 20, 2, 6, 1, 4, 2][index], key_dim)
        };
        let rope = Arc::new(Rope { frequencies, magnitude: 1.0, style, first });
        let cache = KvCache {
            value_dim,
            latent,
            window: [Some(50), None, Some(32), None, None, None, None, Some(1), None, None][index],
            key_norm: (odd || latent).then(|| norm(value_dim)),
            value_norm: (!latent && index % 4 != 1).then(|| norm(value_dim)),
            ..KvCache::plain(CacheId(0), [2, 2, 1, 1, 1, 1, 2, 1, 1, 1][index], key_dim, rope)
        };
        let other = [KvType::Q4_0, KvType::BF16, KvType::Q8_0_Q4_0][index % 3];
        cases.extend([KvType::F16, KvType::Q8_0, other].map(|kv| like(&attention, &cache, kv)));
        if [1, 2, 6, 7].contains(&index) {
            cases.push(like(&attention, &KvCache { bidirectional: true, ..cache }, KvType::F16));
        }
    }
    cases
}

/// A case with the layer's shape and features. Its numbers are made up, so that the tolerance suits any model.
pub(super) fn like(attention: &Attention, cache: &KvCache, kv: KvType) -> CheckCase {
    let (kv_heads, group) = (cache.kv_heads.min(2), (attention.heads / cache.kv_heads).min(20));
    let (heads, &KvCache { key_dim, value_dim, latent, bidirectional, .. }) = (kv_heads * group, cache);
    let attention = Attention {
        query_norm: attention.query_norm.as_ref().map(|real| norm(real.weight.len())),
        temperature: attention.temperature.map(|_| Temperature { beta: 0.1, length: 30 }),
        logit_cap: attention.logit_cap.map(|_| 1.5),
        sinks: attention.sinks.as_ref().map(|_| SynthRng(1).values(heads).into()),
        ..Attention::plain(heads, key_dim)
    };
    let (window, rope) =
        (cache.window.map(|window| window.min(50)), Rope { magnitude: 1.1, ..Rope::clone(&cache.rope) });
    let [key_norm, value_norm] =
        [&cache.key_norm, &cache.value_norm].map(|real| real.as_ref().map(|real| norm(real.weight.len())));
    let cache = KvCache {
        value_dim,
        latent,
        window,
        bidirectional,
        key_norm,
        value_norm,
        ..KvCache::plain(CacheId(0), kv_heads, key_dim, Arc::new(rope))
    };
    let features =
        format!("{} rotated pairs, window {window:?}, cap {:?}", cache.rope.frequencies.len(), attention.logit_cap);
    let ways = if bidirectional { ", bidirectional" } else { "" };
    let name = format!("{heads} heads on {kv_heads}, {key_dim} and {value_dim} wide, {features}{ways}, {kv}");
    let mut case = CheckCase::new(name, LONG, cache_tolerance(kv), move |backend| {
        let (mut rng, mut results) = (SynthRng(2), Vec::new());
        let mut starts = [0, 0];
        let mut tables = [0, 1].map(|n| [(0..8).map(|page| PageId(page * 3 % 8 * 2 + n)).collect::<Vec<_>>()]);
        let far = window.map(|window| ([0, window], false));
        if far.is_some() {
            // Pages before the window are not real ones, and the first tokens only fill it.
            tables[1][0].splice(..0, vec![PageId(u32::MAX); FAR / PAGE_TOKENS - 2]);
            starts[1] = FAR;
        }
        for (step, (counts, attends)) in
            far.into_iter().chain(STEPS.map(|counts| (counts, counts[0] < LONG))).enumerate()
        {
            if counts == [1, 1] {
                // The first sequence goes on in a copy of its last page.
                let page = &mut tables[0][0][starts[0] / PAGE_TOKENS];
                let spare = PageId(PAGES as u32 - 1);
                backend.copy_page(0, std::mem::replace(page, spare), spare);
            }
            let chunk = |n: usize| chunk(n, starts[n], counts[n], &tables[n]);
            let chunks: Vec<_> = (0..2).filter(|n| counts[*n] > 0).map(chunk).collect();
            let mut values = |width: usize| rng.values((counts[0] + counts[1]) * width);
            backend.begin(&chunks)?;
            backend.write(Y, kv_heads * key_dim, &values(kv_heads * key_dim));
            backend.write(Z, kv_heads * value_dim, &values(kv_heads * value_dim));
            // No gate, one for each head, and one for each output.
            let gates = [0, heads, heads * value_dim][step % 3];
            let activation = if step < 3 { GateActivation::Softplus } else { GateActivation::Sigmoid };
            backend.write(X, heads * key_dim, &values(heads * key_dim));
            backend.write(SPARE, gates.max(1), &values(gates.max(1)));
            backend.store_kv(&cache, Y, Z);
            if attends {
                backend.attend(&chunks, &attention, &cache, X, (gates > 0).then_some((SPARE, activation)), OUT);
                results.push(read(backend, OUT)?);
            }
            starts = [starts[0] + counts[0], starts[1] + counts[1]];
        }
        Ok(results)
    });
    case.kv = kv;
    case
}
