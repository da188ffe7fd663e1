//! Storing and attending, through scattered pages, in prefill and in decode.

use std::sync::Arc;

use candor_kernels::{Attention, CacheId, GateActivation, PAGE_TOKENS, Rope, RopeStyle, Temperature};

use super::*;

fn rope(dims: usize, style: RopeStyle, first: usize) -> Arc<Rope> {
    let frequencies = (0..dims / 2).map(|pair| 1e4f64.powf(-2.0 * pair as f64 / dims as f64)).collect();
    Arc::new(Rope { frequencies, magnitude: 1.2, style, first })
}

pub fn cache(kv_heads: usize, dim: usize) -> KvCache {
    KvCache::plain(CacheId(0), kv_heads, dim, rope(dim, RopeStyle::Neox, 0))
}

fn latent_cache() -> KvCache {
    let (key_norm, rope) = (Some(norm(&mut SynthRng(11), 64)), rope(32, RopeStyle::Interleaved, 64));
    KvCache { latent: true, value_dim: 64, key_norm, rope, ..cache(1, 96) }
}

/// Sequence `n`'s pages. Those before its window at `start` are not real ones.
fn table(n: usize, start: usize, cache: &KvCache) -> [Vec<PageId>; 1] {
    let first = cache.window.map_or(0, |window| (start + 1).saturating_sub(window) / PAGE_TOKENS);
    [(0..PAGES / 2).map(|page| PageId(if page < first { u32::MAX } else { (page * 37 % 64 * 2 + n) as u32 })).collect()]
}

/// Stores a batch and, if `gate_width` is given, attends with it.
fn step(
    backend: &mut dyn Backend,
    (attention, cache): (&Attention, &KvCache),
    chunks: &[Chunk],
    gate_width: Option<usize>,
    rng: &mut SynthRng,
) -> Vec<f32> {
    let rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
    let mut fill = |backend: &mut dyn Backend, buffer, width| backend.write(buffer, width, &rng.values(rows * width));
    backend.begin(chunks).unwrap();
    fill(backend, Y, cache.kv_heads * cache.key_dim);
    fill(backend, Z, cache.kv_heads * cache.value_dim);
    backend.store_kv(cache, Y, Z);
    let Some(gate_width) = gate_width else { return Vec::new() };
    fill(backend, X, attention.heads * cache.key_dim);
    fill(backend, Z, gate_width.max(1));
    let activation = [GateActivation::Softplus, GateActivation::Sigmoid][rows % 2];
    backend.attend(chunks, attention, cache, X, (gate_width > 0).then_some((Z, activation)), OUT);
    read(backend, OUT)
}

fn check(what: &str, attention: Attention, cache: KvCache, gate_width: usize) {
    let (layout, layer) = (layout(std::slice::from_ref(&cache)), (&attention, &cache));
    // Each step has two sequences' new tokens. The long ones are only stored, to spare the reference.
    let steps = [[1, 0], [45, 3], [1, 70], [250, 0], [250, 6], [255, 0], [1, 0], [1, 1], [19, 2]];
    for (kv, tolerance) in [(KvType::F16, 0.01), (KvType::BF16, 0.08), (KvType::Q8_0, 0.15), (KvType::Q4_0, 1.5)] {
        compare(&format!("{what}, {kv}"), &layout, kv, tolerance, |backend| {
            let (mut rng, mut starts, mut results) = (SynthRng(9), [0, 0], Vec::new());
            for counts in steps {
                let tables = [0, 1].map(|n| table(n, starts[n], &cache));
                let chunk = |n: usize| chunk(n, starts[n], counts[n], &tables[n]);
                let chunks: Vec<_> = (0..2).filter(|n| counts[*n] > 0).map(chunk).collect();
                let found = step(backend, layer, &chunks, (counts[0] < 200).then_some(gate_width), &mut rng);
                // Deep contexts give small averages, which must count as much as the early large ones.
                let size = (found.iter().map(|value| value * value).sum::<f32>() / found.len() as f32).sqrt();
                results.extend(found.iter().map(|value| value / size).chain((!found.is_empty()).then_some(size)));
                starts = [starts[0] + counts[0], starts[1] + counts[1]];
            }
            results
        });
    }
}

#[test]
fn normalized_values() {
    let value_norm = Some(norm(&mut SynthRng(1), 40));
    check("normalized values", Attention::plain(4, 40), KvCache { value_norm, ..cache(2, 40) }, 160);
}

#[test]
fn groups_of_every_size() {
    for (heads, kv_heads) in [(2, 2), (4, 2), (3, 1), (8, 2), (5, 1), (7, 1)] {
        check(&format!("{heads} heads on {kv_heads}"), Attention::plain(heads, 64), cache(kv_heads, 64), 0);
    }
}

#[test]
fn heads_that_do_not_fill_their_tiles() {
    check("8 wide", Attention::plain(2, 8), cache(1, 8), 0);
    let uneven = KvCache { value_dim: 48, rope: rope(100, RopeStyle::Interleaved, 0), ..cache(1, 100) };
    check("100 and 48 wide", Attention::plain(2, 100), uneven, 0);
}

#[test]
fn windows_and_sinks() {
    for window in [1, 32, 50, 128, 150, 600] {
        let attention = Attention { sinks: Some(vec![3.0, -1.0, 0.5, 200.0].into()), ..Attention::plain(4, 32) };
        check(&format!("window {window}"), attention, KvCache { window: Some(window), ..cache(2, 32) }, 0);
    }
}

#[test]
fn both_directions() {
    for window in [None, Some(1), Some(17), Some(33)] {
        let cache = KvCache { window, bidirectional: true, ..cache(2, 32) };
        check(&format!("both directions, window {window:?}"), Attention::plain(2, 32), cache, 0);
    }
}

#[test]
fn queries_before_and_after_those_that_see_a_whole_block() {
    for (window, bidirectional) in [(128, false), (140, false), (65, true), (100, true)] {
        let cache = KvCache { window: Some(window), bidirectional, ..cache(1, 32) };
        compare(&format!("window {window}"), &layout(std::slice::from_ref(&cache)), KvType::F16, 0.01, |backend| {
            let (layer, mut rng, table) = ((&Attention::plain(2, 32), &cache), SynthRng(16), table(0, 0, &cache));
            step(backend, layer, &[chunk(0, 0, 100, &table)], None, &mut rng);
            step(backend, layer, &[chunk(0, 100, 200, &table)], Some(0), &mut rng)
        });
    }
}

#[test]
fn capped_logits() {
    check("capped logits", Attention { logit_cap: Some(0.5), ..Attention::plain(4, 32) }, cache(2, 32), 0);
}

#[test]
fn norms_gates_temperature_and_partial_rotation() {
    let mut rng = SynthRng(10);
    let (query_norm, temperature) = (Some(norm(&mut rng, 128)), Some(Temperature { beta: 0.1, length: 40 }));
    let attention = Attention { query_norm, temperature, ..Attention::plain(3, 128) };
    let cache = KvCache { key_norm: Some(norm(&mut rng, 128)), rope: rope(64, RopeStyle::Neox, 0), ..cache(1, 128) };
    check("a gate for each head", attention.clone(), cache.clone(), 3);
    check("a gate for each output", attention, cache, 3 * 128);
}

#[test]
fn latent_attention() {
    check("latent", Attention::plain(10, 96), latent_cache(), 0);
}

#[test]
fn a_cache_is_read_by_any_attention_and_apart_from_other_caches() {
    let caches = [5, 2].map(|id| KvCache { id: CacheId(id), ..cache(2, 32) });
    compare("two caches", &layout(&caches), KvType::F16, 0.01, |backend| {
        let (mut rng, table) = (SynthRng(14), [vec![PageId(1), PageId(0)]]);
        let chunks = [chunk(0, 0, 40, &table)];
        for cache in &caches {
            step(backend, (&Attention::plain(2, 32), cache), &chunks, None, &mut rng);
        }
        let attend = |(heads, cache): (usize, usize)| {
            backend.write(X, heads * 32, &rng.values(40 * heads * 32));
            backend.attend(&chunks, &Attention::plain(heads, 32), &caches[cache], X, None, OUT);
            read(backend, OUT)
        };
        [(2, 0), (6, 0), (4, 1)].map(attend).concat()
    });
}

#[test]
fn a_copied_page_continues_alone_whatever_its_other_slots_held() {
    let layer @ (_, cache) = (&Attention::plain(2, 64), &cache(1, 64));
    for (kv, tolerance) in [(KvType::F16, 0.01), (KvType::Q8_0, 0.1), (KvType::Q8_0_Q4_0, 1.0)] {
        compare("copy_page", &layout(std::slice::from_ref(cache)), kv, tolerance, |backend| {
            let (mut rng, [first, second]) = (SynthRng(12), [3, 5].map(|page| [vec![PageId(page)]]));
            let chunk = |count, start, pages| [chunk(0, start, count, pages)];
            backend.begin(&chunk(32, 0, &first)).unwrap();
            backend.write(Y, 64, &[f32::NAN, f32::INFINITY].repeat(32 * 32));
            backend.store_kv(cache, Y, Y);
            step(backend, layer, &chunk(20, 0, &first), None, &mut rng);
            backend.copy_page(0, PageId(3), PageId(5));
            let branched = step(backend, layer, &chunk(2, 10, &second), Some(0), &mut rng);
            [branched, step(backend, layer, &chunk(1, 20, &first), Some(0), &mut rng)].concat()
        });
    }
}

/// The bits of one sequence's results from `cuts[0]` on, in batches from each cut to the next. With `crowd`, another
/// sequence shares them. Its pages start full of `stale` values, and a token's inputs depend only on its position.
fn results_between(
    backend: &mut dyn Backend,
    (attention, cache): (&Attention, &KvCache),
    cuts: &[usize],
    (crowd, stale): (bool, f32),
) -> Vec<u32> {
    let tables = [0..PAGES - 1, PAGES - 1..PAGES].map(|pages| [pages.map(|page| PageId(page as u32)).collect()]);
    let widths = [attention.heads * cache.key_dim, cache.kv_heads * cache.key_dim, cache.kv_heads * cache.value_dim];
    let mut store = |chunks: &[Chunk], stale: Option<f32>, attends: bool| {
        backend.begin(chunks).unwrap();
        for (buffer, width) in [X, Y, Z].into_iter().zip(widths).skip(usize::from(!attends)) {
            let row = |position: usize| SynthRng((4 * position + buffer.0) as u64).values(width);
            let rows = chunks.iter().flat_map(Chunk::positions).flat_map(row);
            backend.write(buffer, width, &rows.map(|value| stale.unwrap_or(value)).collect::<Vec<_>>());
        }
        backend.store_kv(cache, Y, Z);
        if !attends {
            return Vec::new();
        }
        backend.attend(chunks, attention, cache, X, None, OUT);
        read(backend, OUT)[..chunks[0].tokens.len() * attention.heads * cache.value_dim].to_vec()
    };
    for start in (0..cuts[0]).step_by(MOST_TOKENS) {
        store(&[chunk(0, start, MOST_TOKENS.min(cuts[0] - start), &tables[0])], None, false);
    }
    store(&[chunk(0, cuts[0], (cuts[cuts.len() - 1] - cuts[0]) + PAGE_TOKENS, &tables[0])], Some(stale), false);
    let batch = |cut: &[usize]| {
        let chunks = [chunk(0, cut[0], cut[1] - cut[0], &tables[0]), chunk(1, 0, 7, &tables[1])];
        store(&chunks[..1 + usize::from(crowd)], None, true)
    };
    cuts.windows(2).flat_map(batch).map(f32::to_bits).collect()
}

#[test]
fn a_tokens_result_depends_neither_on_its_batch_nor_on_the_threads() {
    let sliding = KvCache { window: Some(700), ..cache(2, 32) };
    let sinks = Attention { sinks: Some(vec![3.0, -1.0, 0.5, 9.0].into()), ..Attention::plain(4, 32) };
    // Each range passes the end of a partition. With so many heads, the last takes several waves.
    let layers = [
        (Attention::plain(3, 64), cache(1, 64), 1500..1570),
        (sinks, sliding, 1200..1260),
        (Attention::plain(2, 32), KvCache { window: Some(140), ..cache(1, 32) }, 500..540),
        (Attention::plain(10, 96), latent_cache(), 1000..1040),
        (Attention::plain(96, 32), cache(1, 32), 3582..3587),
    ];
    for (attention, cache, positions) in layers {
        let (layout, (start, end)) = (layout(std::slice::from_ref(&cache)), (positions.start, positions.end));
        for (name, kv) in tiers().flat_map(|name| [(name, KvType::F16), (name, KvType::Q8_0), (name, KvType::Q4_0)]) {
            let run = |threads, cuts: &[usize], others| {
                results_between(tier(name, threads, &layout, kv).as_mut(), (&attention, &cache), cuts, others)
            };
            let (prefill, each) = (run(1, &[start, end], (false, 0.0)), Vec::from_iter(start..=end));
            let what = format!("{} heads, {name}, {kv}", attention.heads);
            assert!(run(2, &each, (false, 6e4)) == prefill, "decode alone, {what}");
            assert!(run(5, &each, (true, -6e4)) == prefill, "decode in a crowd, {what}");
            assert!(run(3, &[start, start + 1, end - 2, end], (true, 1.0)) == prefill, "uneven chunks, {what}");
        }
    }
}
