//! Compares the kernels with the reference back end, on the card itself and with made-up weights.
//!
//! Every start runs the cases for the kernels that its model uses. `candor check-gpu` runs them all.

mod attention;
mod compressed;
mod products;

use std::fmt;
use std::time::Instant;

use super::backend::Cuda;
use super::modules::{Module, Tiling};
use super::{Gpu, Manifest, Result, fail};
use crate::{Allocation, Attention, Backend, Buffer, Chunk, Format, KvType, Layout, Limits, Noise, Norm, Reference};

const X: Buffer = Buffer(0);
const Y: Buffer = Buffer(1);
const Z: Buffer = Buffer(2);
const OUT: Buffer = Buffer(3);

/// The tokens of a case's batch are below this.
const TOKEN_IDS: usize = 7;

/// What a case reads back. Each list is judged against its own size.
type Results = Vec<Vec<f32>>;
type Operations = dyn Fn(&mut dyn Backend) -> Result<Results>;

struct Case {
    name: String,
    /// The most tokens in a batch, and the widest row.
    size: [usize; 2],
    /// How many there are, and how many a token uses.
    experts: [usize; 2],
    attention: Option<(Attention, KvType)>,
    tolerance: f32,
    run: Box<Operations>,
}

impl Case {
    fn new(
        name: String,
        size: [usize; 2],
        tolerance: f32,
        run: impl Fn(&mut dyn Backend) -> Result<Results> + 'static,
    ) -> Case {
        Case { name, size, experts: [0, 0], attention: None, tolerance, run: Box::new(run) }
    }

    fn judge(self, gpu: &Gpu) -> Result<Outcome> {
        let ([batch_tokens, width], [experts, experts_used]) = (self.size, self.experts);
        let (attention, kv) = self.attention.map_or((vec![], KvType::F16), |(layer, kv)| (vec![layer], kv));
        // Attention takes another path when there are enough queries to keep the card busy without splitting.
        let splits: &[usize] = if attention.is_empty() { &[0] } else { &[0, 24] };
        let hidden = width * experts_used.max(1);
        let layout = &Layout { buffers: vec![width; 4], hidden, experts, experts_used, vocab: width, attention };
        let limits = Limits { batch_tokens, logit_rows: 16, sequences: 4 };
        let (expected, mut error) = ((self.run)(&mut Reference::new(layout))?, 0f32);
        for busy_blocks in splits {
            let mut backend = Cuda::new(gpu, Allocation { layout, limits, kv, pages: &[attention::PAGES; 2] })?;
            // Small matrices are to go through cuBLAS in several panels, as the largest real ones do.
            (backend.caches.busy_blocks, backend.panel_rows) = (*busy_blocks, 64);
            let found = (self.run)(&mut backend)?;
            error =
                found.iter().zip(&expected).map(|(found, expected)| distance(found, expected)).fold(error, f32::max);
        }
        gpu.unload();
        Ok(Outcome { name: self.name, error, tolerance: self.tolerance })
    }
}

/// The greatest difference, over the root mean square of what is expected.
fn distance(found: &[f32], expected: &[f32]) -> f32 {
    let typical = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    let errors = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs() / typical);
    let start = if found.len() == expected.len() { 0.0 } else { f32::INFINITY };
    errors.map(|error| if error.is_nan() { f32::INFINITY } else { error }).fold(start, f32::max)
}

/// How far one case's results are from the reference's.
pub struct Outcome {
    name: String,
    error: f32,
    tolerance: f32,
}

impl Outcome {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: off by {:.1e}, where {:.0e} is allowed", self.name, self.error, self.tolerance)
    }
}

impl Gpu {
    /// Compiles and checks the kernels for these layers. It frees any weights that the card holds.
    pub fn check_model(&self, manifest: &Manifest, layout: &Layout, kv: KvType) -> Result<()> {
        let (mut modules, mut cases) = (vec![Module::Rows, Module::Heads], products::fused(manifest.formats[0]));
        for format in &manifest.formats {
            modules.push(Module::Products(*format));
            cases.extend(products::format(*format));
        }
        for (routing, experts) in &manifest.routings {
            modules.extend([Module::Experts, Module::Products(Format::F32)]);
            cases.push(products::experts(routing, *experts, [Format::F32; 3]));
        }
        if let Some(streams) = manifest.streams {
            modules.push(Module::Streams);
            cases.extend([compressed::streams(streams, false), compressed::streams(streams, true)]);
        }
        for layer in &layout.attention {
            if layer.latent && layer.key_dim == layer.value_dim {
                modules.push(Module::Compressed);
                cases.push(compressed::like(layer, kv));
                continue;
            }
            let tiling = Tiling::of(layer, kv, self.context().card.shared_bytes).map_err(|error| self.blame(error))?;
            modules.push(Module::Attention(tiling));
            cases.push(attention::like(layer, kv));
        }
        cases.sort_by(|a, b| a.name.cmp(&b.name));
        cases.dedup_by(|a, b| a.name == b.name);

        let start = Instant::now();
        self.load_modules(modules).map_err(|error| self.blame(error))?;
        self.blas();
        let (loading, start, count) = (start.elapsed().as_secs_f32(), Instant::now(), cases.len());
        for case in cases {
            let outcome = case.judge(self)?;
            if !outcome.passed() {
                fail!("{}: a kernel disagrees with the CPU reference ({outcome})", self.name());
            }
        }
        let (name, checking) = (self.name(), start.elapsed().as_secs_f32());
        tracing::info!(
            "{name}: kernels ready in {loading:.2} s; {count} checks against the CPU passed in {checking:.2} s"
        );
        Ok(())
    }

    /// Checks every kernel, one case for each item that is taken. It frees any weights that the card holds.
    pub fn check_all(&self) -> Result<impl Iterator<Item = Result<Outcome>>> {
        self.load_modules(Module::all(self.context().card.shared_bytes)?).map_err(|error| self.blame(error))?;
        Ok(products::all().into_iter().chain(attention::all()).chain(compressed::all()).map(|case| case.judge(self)))
    }
}

/// Starts a batch of one chunk, with `values` in `X`.
fn begin(backend: &mut dyn Backend, width: usize, values: &[f32]) {
    let tokens: Vec<_> = (0..values.len() / width).map(|row| ((row + 1) % TOKEN_IDS) as u32).collect();
    backend.begin(&[Chunk { tokens: &tokens, start: 0, pages: &[], outputs: 0 }]);
    backend.write(X, width, values);
}

fn read(backend: &mut dyn Backend, buffer: Buffer) -> Result<Vec<f32>> {
    backend.read(buffer).map(<[f32]>::to_vec)
}

fn norm(len: usize) -> Norm {
    let weights: Vec<f32> = Noise(len as u64).values(len).iter().map(|value| 1.0 + 0.2 * value).collect();
    Norm { weight: weights.into(), epsilon: 1e-5 }
}
