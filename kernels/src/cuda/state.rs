//! What every operation works with: a model's weights, caches and scratch memory on a card, and the current batch.

use super::attention::KvStore;
use super::batch::BatchTable;
use super::driver::{DeviceBuffer, DevicePtr};
use super::host_experts::{ExpertOffload, HostExperts};
use super::kv_cache::CudaCaches;
use super::queue::Queue;
use super::recurrent::CudaSlots;
use super::scratch::{CudaScratch, SPLIT_BLOCKS};
use super::staged::{RowSource, StagedRows};
use super::weights::GpuWeights;
use crate::drafts::DraftLayout;
use crate::error::Result;
use crate::flat_batch::FlatBatch;
use crate::{Allocation, Buffer, ExpertPick, Output};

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

/// The host's side of activations and picks that cross the bus.
pub(super) struct HostCopies {
    pub rows: Vec<f32>,
    pub picks: Vec<ExpertPick>,
    /// The picks as the device has them: all the experts, and then all the weights.
    pub pick_words: Vec<u32>,
}

pub(super) struct CudaState {
    pub weights: GpuWeights,
    pub queue: Queue,
    pub batch: FlatBatch,
    pub table: BatchTable,
    pub scratch: CudaScratch<DeviceBuffer>,
    pub caches: CudaCaches,
    pub slots: CudaSlots,
    pub drafts: DraftLayout,
    pub offload: Option<ExpertOffload>,
    pub copies: HostCopies,
    /// Keys and values that wait for the next operation, which may store them in its own launch.
    pub unstored: Option<KvStore>,
    /// Four for each multiprocessor: launches are sized and split by it. The checks vary it.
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
    pub fn new(weights: &GpuWeights, allocation: Allocation, host: Option<HostExperts>) -> Result<CudaState> {
        let (context, Allocation { layout, limits, .. }) = (weights.gpu().context(), allocation);
        let (batch, slots) = (FlatBatch::new(allocation)?, limits.batch_tokens * layout.experts_used);
        Ok(CudaState {
            weights: weights.clone(),
            queue: Queue::new(weights.gpu()),
            table: BatchTable::new(context, &batch, limits)?,
            batch,
            scratch: CudaScratch::sizes(layout, limits).allocate(context)?,
            caches: CudaCaches::new(context, allocation)?,
            slots: CudaSlots::new(context, allocation)?,
            drafts: DraftLayout::new(layout, limits),
            offload: host.map(|experts| ExpertOffload::new(context, layout, experts)).transpose()?,
            copies: HostCopies {
                rows: Vec::with_capacity(limits.batch_tokens * layout.widest()),
                picks: Vec::with_capacity(slots),
                pick_words: Vec::with_capacity(2 * slots),
            },
            unstored: None,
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

    /// Copies a buffer to [`HostCopies::rows`].
    pub fn download_rows(&mut self, x: Buffer) -> Result<()> {
        let (x, width) = self.source(x);
        self.copies.rows.resize(self.batch.rows() * width, 0.0);
        self.queue.download(x, &mut self.copies.rows)
    }

    /// Copies the routing, if there is one, to [`HostCopies::picks`].
    pub fn download_picks(&mut self) -> Result<()> {
        self.copies.picks.clear();
        let Some(picked) = self.picked else { return Ok(()) };
        let (count, start) = (self.batch.rows() * picked.used, self.route_lists(picked)?[0]);
        let HostCopies { picks, pick_words, .. } = &mut self.copies;
        pick_words.resize(2 * count, 0);
        self.queue.download(start, pick_words)?;
        let pick = |slot| ExpertPick { expert: pick_words[slot], weight: f32::from_bits(pick_words[count + slot]) };
        picks.extend((0..count).map(pick));
        Ok(())
    }
}
