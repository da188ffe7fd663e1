//! What every operation works with: a model's weights, caches and scratch memory on a card, and the current batch.

use super::batch::BatchTable;
use super::driver::{DeviceBuffer, DevicePtr};
use super::kv_cache::CudaCaches;
use super::queue::Queue;
use super::scratch::{CudaScratch, SPLIT_BLOCKS};
use super::staged::{RowSource, StagedRows};
use super::weights::GpuWeights;
use crate::error::Result;
use crate::flat_batch::FlatBatch;
use crate::{Allocation, Buffer, Output};

/// Where results go: a row for each slot.
#[derive(Clone, Copy, Default)]
pub(super) struct Destination {
    pub start: DevicePtr,
    pub stride: usize,
    pub add: bool,
}

/// The shape of the routing that is in the scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Picked {
    pub experts: usize,
    pub used: usize,
}

pub(super) struct CudaState {
    pub weights: GpuWeights,
    pub queue: Queue,
    pub batch: FlatBatch,
    pub table: BatchTable,
    pub scratch: CudaScratch<DeviceBuffer>,
    pub caches: CudaCaches,
    /// Contexts are split until a launch has about this many blocks. The checks vary it.
    pub busy_blocks: usize,
    /// The most rows in a panel, if the scratch has room for them. The checks lower it.
    pub panel_rows: usize,
    pub picked: Option<Picked>,
    /// The staged input that the operation before this one left intact, and that this one leaves for the next. Routing
    /// leaves its own, so the experts do not stage it again.
    pub staged_before: Option<(RowSource, StagedRows)>,
    pub staged_after: Option<(RowSource, StagedRows)>,
    /// What each buffer's rows hold now.
    pub widths: Vec<usize>,
}

impl CudaState {
    pub fn new(weights: &GpuWeights, allocation: Allocation) -> Result<CudaState> {
        let (context, Allocation { layout, limits, .. }) = (weights.gpu().context(), allocation);
        let batch = FlatBatch::new(allocation)?;
        Ok(CudaState {
            weights: weights.clone(),
            queue: Queue::new(weights.gpu()),
            table: BatchTable::new(context, &batch, limits)?,
            batch,
            scratch: CudaScratch::sizes(layout, limits).allocate(context)?,
            caches: CudaCaches::new(context, allocation)?,
            busy_blocks: SPLIT_BLOCKS.min(4 * context.properties.multiprocessors),
            panel_rows: usize::MAX,
            picked: None,
            staged_before: None,
            staged_after: None,
            widths: vec![0; layout.buffers.len()],
        })
    }

    /// A buffer's start and width.
    pub fn source(&self, buffer: Buffer) -> (DevicePtr, usize) {
        (self.scratch.buffers[buffer.0].start, self.widths[buffer.0])
    }

    /// Readies a buffer for the batch's rows of `width` values.
    pub fn destination(&mut self, out: Output, width: usize) -> Result<Destination> {
        self.widths[out.buffer().0] = width;
        let start = self.scratch.buffers[out.buffer().0].room::<f32>(self.batch.rows() * width)?;
        Ok(Destination { start, stride: width, add: matches!(out, Output::Add(_)) })
    }

    /// Runs what is waiting, and copies values to the host.
    pub fn download<T: bytemuck::Pod>(&mut self, from: DevicePtr, values: &mut [T]) -> Result<()> {
        self.queue.replay()?;
        if values.is_empty() { Ok(()) } else { self.weights.gpu().context().download(from, values) }
    }
}
