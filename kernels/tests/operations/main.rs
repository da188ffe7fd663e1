//! Every operation of every tier that this CPU has, against the reference back end.

mod attention;
mod batches;
mod elementwise;
mod formats;
mod full_blocks;
mod matmul;
mod recurrent;
mod threads;

use candor_kernels::{
    Allocation, Backend, BackendLayout, Buffer, Chunk, KvCache, KvType, Limits, PageId, Reference, RmsNorm, SynthRng,
    ThreadPool, Tier, Vector, cpu,
};

const X: Buffer = Buffer(0);
const Y: Buffer = Buffer(1);
const Z: Buffer = Buffer(2);
const OUT: Buffer = Buffer(3);
const MOST_TOKENS: usize = 256;
const PAGES: usize = 128;
const LIMITS: Limits =
    Limits { batch_tokens: MOST_TOKENS, logit_rows: 8, sequences: 8, snapshots: 2, draft_tokens: 48 };

fn layout(caches: &[KvCache]) -> BackendLayout {
    BackendLayout {
        buffers: vec![3072; 4],
        intermediate: 2048,
        experts: 16,
        experts_used: 4,
        output_width: 256,
        heads: 96,
        caches: caches.to_vec(),
        ..BackendLayout::default()
    }
}

fn allocation(layout: &BackendLayout, kv: KvType) -> Allocation<'_> {
    Allocation { layout, limits: LIMITS, kv, pages: &[PAGES; 2] }
}

/// On ARM these tests run under an emulator, where the portable tier would take minutes.
fn tiers() -> impl Iterator<Item = Tier> {
    Tier::available().filter(|tier| *tier != Tier::Portable || *tier == Tier::best() || !cfg!(target_arch = "aarch64"))
}

fn tier(tier: Tier, threads: usize, layout: &BackendLayout, kv: KvType) -> Box<dyn Backend> {
    cpu::backend(tier, &ThreadPool::new(threads).unwrap(), allocation(layout, kv)).unwrap()
}

/// With no outputs.
fn chunk(sequence: usize, start: usize, count: usize, block_tables: &[Vec<PageId>]) -> Chunk<'_> {
    Chunk { sequence, tokens: &[0; 2 * MOST_TOKENS][..count], start, block_tables, outputs: 0, drafts: 0 }
}

/// Runs `operation` on the reference and on each tier, with one thread and with several. No result may be further from
/// the reference's than `tolerance` times their root mean square.
#[track_caller]
fn compare(
    what: &str,
    layout: &BackendLayout,
    kv: KvType,
    tolerance: f32,
    operation: impl Fn(&mut dyn Backend) -> Vec<f32>,
) {
    let expected = operation(&mut Reference::new(allocation(layout, kv)).unwrap());
    let typical = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    assert!(typical > 1e-3, "{what}: the results are too small to compare");
    for (name, threads) in tiers().flat_map(|name| [(name, 1), (name, 5)]) {
        let found = operation(tier(name, threads, layout, kv).as_mut());
        assert_eq!(found.len(), expected.len());
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let near = (found - expected).abs() <= tolerance * typical;
            assert!(near, "{what}, {name}, {threads} threads: result {index} is {found}, not {expected}");
        }
    }
}

/// Starts a batch of one chunk, with `values` in `X`.
fn begin(backend: &mut dyn Backend, width: usize, values: &[f32]) {
    backend.begin(&[chunk(0, 0, values.len() / width, &[])]).unwrap();
    backend.write(X, width, values);
}

fn read(backend: &mut dyn Backend, buffer: Buffer) -> Vec<f32> {
    backend.read(buffer).unwrap().to_vec()
}

fn norm(rng: &mut SynthRng, len: usize) -> RmsNorm {
    RmsNorm { weight: Vector::from((0..len).map(|_| 1.0 + 0.2 * rng.value()).collect::<Vec<_>>()), epsilon: 1e-5 }
}
