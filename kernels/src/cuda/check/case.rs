//! One case: some operations that are run on the reference and on a card, and how far apart the results may be.

use std::fmt;

use crate::cuda::backend::CudaBackend;
use crate::cuda::gpu::Gpu;
use crate::cuda::host_experts::{HostExperts, host_experts_layout};
use crate::cuda::weights::GpuWeights;
use crate::error::Result;
use crate::reference::distance;
use crate::{
    Allocation, Backend, BackendNeeds, Buffer, Chunk, KvType, Limits, Mlp, PageId, Recorder, Reference, RmsNorm,
    SynthRng,
};

pub(super) const X: Buffer = Buffer(0);
pub(super) const Y: Buffer = Buffer(1);
pub(super) const Z: Buffer = Buffer(2);
pub(super) const SPARE: Buffer = Buffer(3);
pub(super) const OUT: Buffer = Buffer(4);

/// The tokens of a case's batch are below this.
pub(super) const TOKEN_IDS: usize = 7;
/// In each of two groups.
pub(super) const PAGES: usize = 17;

/// What a case reads back. Each list is judged against its own size.
type CaseResults = Vec<Vec<f32>>;
type CaseOperations = dyn Fn(&mut dyn Backend) -> Result<CaseResults>;

pub(super) struct CheckCase {
    pub name: String,
    pub kv: KvType,
    /// Experts that the card is not given.
    pub on_host: Option<Mlp>,
    batch_tokens: usize,
    tolerance: f32,
    run: Box<CaseOperations>,
}

impl CheckCase {
    pub fn new(
        name: String,
        batch_tokens: usize,
        tolerance: f32,
        run: impl Fn(&mut dyn Backend) -> Result<CaseResults> + 'static,
    ) -> CheckCase {
        CheckCase { name, kv: KvType::F16, on_host: None, batch_tokens, tolerance, run: Box::new(run) }
    }

    pub fn judge(self, gpu: &Gpu) -> Result<CheckOutcome> {
        let mut recorder = Recorder::default();
        (self.run)(&mut recorder)?;
        let BackendNeeds { weights, mut layout, .. } = recorder.finish();
        // A model's first buffer is its residual, which sizes other scratch memory. A case uses any buffer for that.
        layout.buffers = vec![layout.widest(); OUT.0 + 1];
        let limits =
            Limits { batch_tokens: self.batch_tokens, logit_rows: 16, sequences: 4, snapshots: 1, draft_tokens: 16 };
        let allocation = Allocation { layout: &layout, limits, kv: self.kv, pages: &[PAGES; 2] };
        let weights = weights.without_matrices_of(self.on_host.as_slice());
        let (expected, weights) = ((self.run)(&mut Reference::new(allocation)?)?, GpuWeights::load(gpu, &weights)?);
        let (host_layout, mut error) = (host_experts_layout(&layout), 0f32);
        // Launches are split only where they would leave some of the card idle.
        for busy_blocks in [0, 24] {
            let host = |stack: &Mlp| -> Result<_> {
                let backend = Box::new(Reference::new(Allocation { layout: &host_layout, pages: &[], ..allocation })?);
                Ok(HostExperts { stacks: vec![stack.clone()], backend })
            };
            let mut backend = CudaBackend::new(&weights, allocation, self.on_host.as_ref().map(host).transpose()?)?;
            // Small matrices are to go through cuBLAS, or over the bus, in several pieces, as large ones do.
            (backend.state.busy_blocks, backend.state.panel_rows) = (busy_blocks, 64);
            backend.state.offload.iter_mut().for_each(|offload| offload.most_parts = 5);
            let found = (self.run)(&mut backend)?;
            error =
                found.iter().zip(&expected).map(|(found, expected)| distance(found, expected)).fold(error, f32::max);
        }
        Ok(CheckOutcome { name: self.name, error, tolerance: self.tolerance })
    }
}

/// How far one case's results are from the reference's.
pub struct CheckOutcome {
    name: String,
    error: f32,
    tolerance: f32,
}

impl CheckOutcome {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

impl fmt::Display for CheckOutcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: off by {:.1e}, where {:.0e} is allowed", self.name, self.error, self.tolerance)
    }
}

/// Up to 128 tokens, with no outputs.
pub(super) fn chunk(sequence: usize, start: usize, count: usize, block_tables: &[Vec<PageId>]) -> Chunk<'_> {
    Chunk { sequence, tokens: &[0; 128][..count], start, block_tables, outputs: 0, drafts: 0 }
}

/// Starts a batch of one chunk, with `values` in `X`.
pub(super) fn begin(backend: &mut dyn Backend, width: usize, values: &[f32]) -> Result<()> {
    let tokens: Vec<_> = (0..values.len() / width).map(|row| ((row + 1) % TOKEN_IDS) as u32).collect();
    backend.begin(&[Chunk { tokens: &tokens, ..chunk(0, 0, 0, &[]) }])?;
    backend.write(X, width, values);
    Ok(())
}

pub(super) fn read(backend: &mut dyn Backend, buffer: Buffer) -> Result<Vec<f32>> {
    backend.read(buffer).map(<[f32]>::to_vec)
}

pub(super) fn norm(len: usize) -> RmsNorm {
    let weights: Vec<f32> = SynthRng(len as u64).values(len).iter().map(|value| 1.0 + 0.2 * value).collect();
    RmsNorm { weight: weights.into(), epsilon: 1e-5 }
}

/// The reference keeps a cache in f32. A value from the wrong place is off by 3 or more.
pub(super) fn cache_tolerance(kv: KvType) -> f32 {
    [0.02, 0.1, 0.2, 1.5][(kv.keys as usize).max(kv.values as usize)]
}
