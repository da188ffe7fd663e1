//! Every operation of every tier that this CPU has, against the reference back end.

mod attention;
mod formats;
mod products;

use candor_kernels::{
    Allocation, Backend, Buffer, Chunk, KvType, Layout, Limits, Noise, Norm, Reference, Tier, Vector, cpu,
};

const X: Buffer = Buffer(0);
const Y: Buffer = Buffer(1);
const Z: Buffer = Buffer(2);
const OUT: Buffer = Buffer(3);
const MOST_TOKENS: usize = 256;
const PAGES: usize = 128;

fn layout() -> Layout {
    Layout { buffers: vec![2304; 4], hidden: 2048, experts: 16, experts_used: 4, vocab: 256, attention: Vec::new() }
}

fn tier(tier: Tier, threads: usize, layout: &Layout, kv: KvType) -> Box<dyn Backend> {
    let limits = Limits { batch_tokens: MOST_TOKENS, logit_rows: 8, sequences: 8 };
    cpu::backend(tier, threads, Allocation { layout, limits, kv, pages: &[PAGES] }).unwrap()
}

/// Runs `operation` on the reference and on each tier, with one thread and with several. No result may be further from
/// the reference's than `tolerance` times their root mean square.
#[track_caller]
fn compare(what: &str, layout: &Layout, kv: KvType, tolerance: f32, operation: impl Fn(&mut dyn Backend) -> Vec<f32>) {
    let expected = operation(&mut Reference::new(layout));
    let typical = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    assert!(typical > 1e-3, "{what}: the results are too small to compare");
    for (name, threads) in Tier::available().flat_map(|name| [(name, 1), (name, 5)]) {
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
    backend.begin(&[Chunk { tokens: &vec![0; values.len() / width], start: 0, pages: &[], outputs: 0 }]);
    backend.write(X, width, values);
}

fn read(backend: &mut dyn Backend, buffer: Buffer) -> Vec<f32> {
    backend.read(buffer).unwrap().to_vec()
}

fn norm(noise: &mut Noise, len: usize) -> Norm {
    Norm { weight: Vector::from((0..len).map(|_| 1.0 + 0.2 * noise.value()).collect::<Vec<_>>()), epsilon: 1e-5 }
}
