//! Whether a layer has enough tasks for many threads. It counts them, and times nothing.

use std::sync::Arc;

use candor_kernels::{
    Activation, Allocation, Attention, Backend, CacheId, Format, Input, KvCache, KvType, Linear, Matrix, Mlp, Output,
    PageId, Recorder, Rope, RopeStyle, SynthRng, ThreadPool, Tier, cpu,
};

use crate::{LIMITS, OUT, X, Y, Z, chunk, norm};

const THREADS: usize = 32;

/// The tasks in each operation of a layer with the shape of Qwen3-0.6B, the narrowest in common use.
fn tasks(depth: usize, tokens: usize) -> Vec<usize> {
    let linear = |rows, cols| {
        Linear::from(Matrix::new(Format::Q4_K, [1, rows, cols], vec![0; Format::Q4_K.bytes_for(rows * cols)].into()))
    };
    let ([query, key, value], output) = ([2048, 1024, 1024].map(|rows| linear(rows, 1024)), linear(1024, 2048));
    let mlp = Mlp {
        gate: Some(linear(3072, 1024)),
        up: linear(3072, 1024),
        down: linear(1024, 3072),
        activation: Activation::Silu,
    };
    let rope = Arc::new(Rope { frequencies: vec![0.1; 64], magnitude: 1.0, style: RopeStyle::Neox, first: 0 });
    let (cache, norm) = (KvCache::plain(CacheId(0), 8, 128, rope), norm(&mut SynthRng(1), 1024));
    let tables = [Vec::from_iter((0..160).map(PageId))];
    let layer = |backend: &mut dyn Backend| {
        let (chunks, x) = ([chunk(0, depth, tokens, &tables)], Input(X, Some(&norm)));
        backend.begin(&chunks).unwrap();
        backend.write(X, 1024, &vec![0.0; tokens * 1024]);
        backend.matmul(x, &[(&query, Output::Set(Y)), (&key, Output::Set(Z)), (&value, Output::Set(OUT))]);
        backend.store_kv(&cache, Z, OUT);
        backend.attend(&chunks, &Attention::plain(16, 128), &cache, Y, None, OUT);
        backend.matmul(Input(OUT, None), &[(&output, Output::Add(X))]);
        backend.feed_forward(x, Some(&mlp), None, Output::Add(X));
    };
    let (mut recorder, pool) = (Recorder::default(), ThreadPool::new(THREADS).unwrap());
    layer(&mut recorder);
    let allocation = Allocation { layout: &recorder.finish().layout, limits: LIMITS, kv: KvType::F16, pages: &[160] };
    let mut backend = cpu::backend(Tier::best(), &pool, allocation).unwrap();
    pool.count_tasks(|| layer(&mut *backend))
}

#[test]
fn every_matmul_of_a_decode_has_two_tasks_for_each_of_32_threads() {
    // Staging the one row is left to the caller, which needs no barrier.
    assert_eq!(tasks(4096, 1), [1, 64, 8, 72, 8, 1, 64, 1, 96, 1, 64]);
}

#[test]
fn every_operation_of_a_prefill_has_more_tasks_than_threads() {
    let tasks = tasks(0, 256);
    assert!(tasks.iter().all(|tasks| *tasks > THREADS), "{tasks:?}");
}
