//! Compares a tier's kernels with the reference at start, on inputs so small that it takes milliseconds.

use std::sync::Arc;

use super::{ThreadPool, Tier, backend};
use crate::error::{Result, fail};
use crate::reference::distance;
use crate::{
    Allocation, Attention, Backend, BackendNeeds, Buffer, CacheId, Chunk, Format, Input, KvCache, KvType, Limits,
    Linear, Matrix, Output, PAGE_TOKENS, PageId, Recorder, Reference, Rope, RopeStyle, SynthRng,
};

const X: Buffer = Buffer(0);
const OUT: Buffer = Buffer(1);
/// Each takes another way through a quantized matmul. The rows are one panel's, and one more.
const BATCHES: [usize; 3] = [1, 2, 22];
/// The same for attention: too short for integers, with a second full block that one query sees, and with one that many do.
const CONTEXTS: [usize; 3] = [2, 256, 268];
const ROWS: usize = 33;
const PAGES: usize = CONTEXTS[2].div_ceil(PAGE_TOKENS);
const COLS: usize = 256;
const HEAD: usize = 32;
/// Activations are rounded to bytes. A value from the wrong place is off by 1 or more.
const MATMUL_TOLERANCE: f32 = 0.1;
const ATTENTION_TOLERANCE: f32 = 0.02;

type Operations<'a> = &'a dyn Fn(&mut dyn Backend, &[Chunk]);

/// Checks the matmul of each format among some weights, and attention.
pub fn check(tier: Tier, needs: &BackendNeeds) -> Result<()> {
    let is_used = |format: &&Format| needs.weights.matrices.iter().any(|matrix| matrix.format() == **format);
    for &format in Format::ALL.iter().filter(is_used) {
        let linear =
            Linear::from(Matrix::new(format, [1, ROWS, COLS], SynthRng(1).blocks(format, ROWS * COLS, 0.02).into()));
        compare(tier, &format!("a matmul of {format:?}"), &BATCHES, MATMUL_TOLERANCE, &|backend, chunks| {
            backend.write(X, COLS, &SynthRng(2).values(chunks[0].tokens.len() * COLS));
            backend.matmul(Input(X, None), &[(&linear, Output::Set(OUT))]);
        })?;
    }
    let rope = Arc::new(Rope { frequencies: vec![0.1; HEAD / 2], magnitude: 1.0, style: RopeStyle::Neox, first: 0 });
    let cache = KvCache::plain(CacheId(0), 1, HEAD, rope);
    compare(tier, "attention", &CONTEXTS, ATTENTION_TOLERANCE, &|backend, chunks| {
        backend.write(X, HEAD, &SynthRng(3).values(chunks[0].tokens.len() * HEAD));
        backend.store_kv(&cache, X, X);
        backend.write(X, HEAD, &SynthRng(4).values(chunks[0].tokens.len() * HEAD));
        backend.attend(chunks, &Attention::plain(1, HEAD), &cache, X, None, OUT);
    })
}

fn compare(tier: Tier, name: &str, batches: &[usize], tolerance: f32, operations: Operations) -> Result<()> {
    let (block_tables, tokens) = (&[Vec::from_iter((0..PAGES as u32).map(PageId))], &[0; CONTEXTS[2]]);
    let run = |backend: &mut dyn Backend| -> Result<Vec<f32>> {
        let mut results = Vec::new();
        for &count in batches {
            let chunks =
                [Chunk { sequence: 0, tokens: &tokens[..count], start: 0, block_tables, outputs: 0, drafts: 0 }];
            backend.begin(&chunks)?;
            operations(backend, &chunks);
            results.extend(backend.read(OUT)?);
        }
        Ok(results)
    };
    let mut recorder = Recorder::default();
    run(&mut recorder)?;
    let limits = Limits { batch_tokens: tokens.len(), logit_rows: 1, sequences: 1, snapshots: 0, draft_tokens: 0 };
    let allocation = Allocation { layout: &recorder.finish().layout, limits, kv: KvType::F16, pages: &[PAGES] };
    let found = run(&mut *backend(tier, &ThreadPool::new(1)?, allocation)?)?;
    match distance(&found, &run(&mut Reference::new(allocation)?)?) {
        error if error > tolerance => {
            fail!("in the {tier} tier, {name} is off by {error:.1e}, where {tolerance:.0e} is allowed")
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::WeightSet;

    #[test]
    fn every_tier_passes_with_every_format() {
        let matrix = |format: &Format| Matrix::new(*format, [1, 1, COLS], vec![0; format.bytes_for(COLS)].into());
        let weights = WeightSet::new(Format::ALL.iter().map(matrix).collect(), Vec::new());
        let needs = BackendNeeds { weights, ..BackendNeeds::default() };
        Tier::available().for_each(|tier| check(tier, &needs).unwrap());
    }

    #[test]
    fn a_difference_is_named() {
        let seed = std::cell::Cell::new(0);
        let unsteady: Operations = &|backend, chunks| {
            backend.write(OUT, 4, &SynthRng(seed.replace(seed.get() + 1)).values(4 * chunks[0].tokens.len()))
        };
        let error = compare(Tier::Portable, "chance", &BATCHES, 0.1, unsteady).unwrap_err().to_string();
        assert!(error.starts_with("in the portable tier, chance is off by"), "{error}");
    }
}
