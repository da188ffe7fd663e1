//! Attention to whole blocks of pages, which some tiers round to 16-bit integers.

use std::sync::Arc;

use candor_kernels::{Attention, CacheId, Rope, RopeStyle};

use super::*;

/// Attends without rotation from the last of 512 tokens, and then from the last 20. Those see three or four full blocks of
/// pages. `element` takes the buffer of queries, keys or values, a dimension, and a number drawn for it.
fn attend_to_full_blocks(
    backend: &mut dyn Backend,
    cache: &KvCache,
    element: impl Fn(Buffer, usize, f32) -> f32,
) -> Vec<f32> {
    let (mut rng, table, dim) = (SynthRng(15), [Vec::from_iter((0..16).map(PageId))], cache.key_dim);
    let mut write = |backend: &mut dyn Backend, buffer, rows: usize| {
        backend.write(buffer, dim, &Vec::from_iter((0..rows * dim).map(|at| element(buffer, at % dim, rng.value()))));
    };
    for start in [0, 256] {
        backend.begin(&[chunk(0, start, 256, &table)]).unwrap();
        [Y, Z].into_iter().for_each(|buffer| write(backend, buffer, 256));
        backend.store_kv(cache, Y, Z);
    }
    let attend = |count: usize| {
        let chunks = [chunk(0, 512 - count, count, &table)];
        backend.begin(&chunks).unwrap();
        write(backend, X, count);
        backend.attend(&chunks, &Attention::plain(1, dim), cache, X, None, OUT);
        read(backend, OUT)
    };
    [1, 20].map(attend).concat()
}

fn unrotated(dim: usize) -> [KvCache; 1] {
    let rope = Rope { frequencies: vec![0.0; dim / 2], magnitude: 1.0, style: RopeStyle::Neox, first: 0 };
    [KvCache::plain(CacheId(0), 1, dim, Arc::new(rope))]
}

#[test]
fn large_channels_do_not_coarsen_small_ones() {
    // Queries are small where keys are large, so every channel counts alike in a score.
    let (caches, size) = (unrotated(128), |dim: usize| [1.0, 4e3, 0.01, 30.0, 1.0][dim % 5]);
    compare("channels of many sizes", &layout(&caches), KvType::F16, 0.005, |backend| {
        let element = |buffer, dim, drawn: f32| if buffer == X { drawn / size(dim) } else { drawn * size(dim) };
        let found = attend_to_full_blocks(backend, &caches[0], element);
        found.iter().enumerate().map(|(at, value)| value / size(at % 128)).collect()
    });
}

#[test]
fn the_largest_sums_of_attention_do_not_overflow() {
    // Just under a power of two, a value has the most steps. Keys that differ a little would show a score that wrapped.
    let top = 2.0 - 1.0 / 1024.0;
    for (dim, sign) in [(32, 1.0), (128, -1.0), (576, 1.0)] {
        let caches = unrotated(dim);
        compare(&format!("{dim} equal channels"), &layout(&caches), KvType::F16, 0.003, |backend| {
            attend_to_full_blocks(backend, &caches[0], |buffer, dim, drawn| match buffer {
                X => 0.1,
                Y if dim == 0 && drawn > 0.0 => 0.0,
                Z if dim == 0 => drawn,
                _ => sign * top,
            })
        });
    }
}

#[test]
fn a_full_block_takes_zeros_and_passes_on_a_query_that_is_no_number() {
    let caches = unrotated(32);
    for zeroed in [X, Y] {
        compare("zeros", &layout(&caches), KvType::F16, 0.005, |backend| {
            let is_zero = |buffer, dim| buffer == zeroed || dim == 7;
            attend_to_full_blocks(
                backend,
                &caches[0],
                |buffer, dim, drawn| if is_zero(buffer, dim) { 0.0 } else { drawn },
            )
        });
    }
    for name in tiers() {
        let spoiled = |buffer, dim, drawn| if (buffer, dim) == (X, 3) { f32::NAN } else { drawn };
        let found = attend_to_full_blocks(&mut *tier(name, 1, &layout(&caches), KvType::F16), &caches[0], spoiled);
        assert!(found.iter().all(|value| value.is_nan()), "{name}");
    }
}
