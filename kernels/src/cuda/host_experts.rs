//! Experts that stay in the host's memory, while the rest of their layers is on a card.
//!
//! For a few tokens the CPU computes them, and only activations and picks cross the bus. For a long prompt the weights
//! cross it instead: the experts that the batch needs are streamed through a fixed buffer, some of a matrix at a time.

use std::collections::HashSet;
use std::sync::Arc;

use super::driver::{CudaContext, DeviceBuffer, DevicePtr};
use super::matmul::{Projection, TileSlots, copy_columns};
use super::queue::int;
use super::scratch::{FEW_ROWS, GRANULE};
use super::staged::StagedRows;
use super::state::{CudaState, Picked};
use super::weights::{Planes, transfer_bytes};
use crate::error::{Result, fail};
use crate::weights::MatrixKey;
use crate::{Backend, BackendLayout, Buffer, Chunk, Input, Matrix, Mlp, Output, WeightSet};

/// The most bytes of experts that are on the card at one time, unless one alone is larger.
const STREAMED_BYTES: usize = 128 << 20;
/// An expert is streamed if it has this many tokens on average. A bus that carries 10 GB/s brings a four-bit weight in
/// the time that a CPU of 300 G multiply-adds a second uses it about so many times.
const TOKENS_PER_EXPERT: usize = 16;

/// The host back end's buffers.
const INPUT: Buffer = Buffer(0);
const RESULT: Buffer = Buffer(1);

pub struct HostExperts {
    /// Their scales and biases must be on the card too.
    pub stacks: Vec<Mlp>,
    /// Made for [`host_experts_layout`], with no pages.
    pub backend: Box<dyn Backend>,
}

/// That of a back end which computes only the experts of a card's layers.
pub fn host_experts_layout(layout: &BackendLayout) -> BackendLayout {
    let &BackendLayout { intermediate, experts, experts_used, .. } = layout;
    let buffers = vec![layout.buffers.first().copied().unwrap_or(0); 2];
    BackendLayout { buffers, intermediate, experts, experts_used, ..BackendLayout::default() }
}

/// The fewest tokens in a batch for which the experts are streamed to the card.
pub fn streaming_rows(layout: &BackendLayout) -> usize {
    (TOKENS_PER_EXPERT * layout.experts).div_ceil(layout.experts_used.max(1)).max(FEW_ROWS + 1)
}

/// What streaming these experts takes on a card.
pub fn streaming_bytes(stacks: &[Mlp]) -> usize {
    buffer_sizes(&WeightSet::matrices_of(stacks).matrices).iter().map(|bytes| bytes.next_multiple_of(GRANULE)).sum()
}

/// The experts of a matrix that are on the card together.
fn parts_at_once(matrix: &Matrix) -> usize {
    (STREAMED_BYTES / Planes::extent(matrix, matrix.rows())[1]).clamp(1, matrix.parts())
}

/// For the planes, and for the bytes on their way into those.
fn buffer_sizes(matrices: &[Matrix]) -> [usize; 2] {
    let planes = matrices.iter().map(|matrix| Planes::extent(matrix, parts_at_once(matrix) * matrix.rows())[1]);
    [planes.max().unwrap_or(0), matrices.iter().map(transfer_bytes).max().unwrap_or(0)]
}

pub(super) struct ExpertOffload {
    backend: Box<dyn Backend>,
    keys: HashSet<MatrixKey>,
    planes: DeviceBuffer,
    transfer: DeviceBuffer,
    /// Whether any token of the batch picked each expert.
    needed: Vec<bool>,
    streaming_rows: usize,
    /// The most experts in the buffer, if it has room for them. The checks lower it.
    pub most_parts: usize,
}

impl ExpertOffload {
    pub fn new(context: &Arc<CudaContext>, layout: &BackendLayout, experts: HostExperts) -> Result<ExpertOffload> {
        let matrices = WeightSet::matrices_of(&experts.stacks).matrices;
        let [planes, transfer] = buffer_sizes(&matrices).map(|bytes| DeviceBuffer::new(context, bytes));
        Ok(ExpertOffload {
            keys: matrices.iter().map(Matrix::key).collect(),
            needed: vec![false; matrices.iter().map(Matrix::parts).max().unwrap_or(0)],
            backend: experts.backend,
            planes: planes?,
            transfer: transfer?,
            streaming_rows: streaming_rows(layout),
            most_parts: usize::MAX,
        })
    }
}

fn offload(offload: &mut Option<ExpertOffload>) -> Result<&mut ExpertOffload> {
    let Some(offload) = offload else { fail!("no experts are on the host") };
    Ok(offload)
}

impl CudaState {
    pub(super) fn is_on_host(&self, matrix: &Matrix) -> bool {
        self.offload.as_ref().is_some_and(|offload| offload.keys.contains(&matrix.key()))
    }

    /// Whether this batch brings the host's experts to the card.
    pub(super) fn streams(&self) -> bool {
        self.offload.as_ref().is_some_and(|offload| self.batch.rows() >= offload.streaming_rows)
    }

    /// The card computes the dense MLP meanwhile.
    pub(super) fn feed_forward_on_host(
        &mut self,
        x: Input,
        dense: Option<&Mlp>,
        (experts, picked): (&Mlp, Picked),
        out: Output,
    ) -> Result<()> {
        let (rows, width) = (self.batch.rows(), self.source(x.0).1);
        self.download_rows(x.0)?;
        self.download_picks()?;
        if dense.is_some() {
            self.feed_forward(x, dense, None, out)?;
            self.queue.flush()?;
        }
        let out = self.destination(if dense.is_some() { Output::Add(out.buffer()) } else { out }, width)?;
        let (host, tokens) = (&mut offload(&mut self.offload)?.backend, &self.batch.tokens()[..rows]);
        host.begin(&[Chunk { sequence: 0, tokens, start: 0, block_tables: &[], outputs: 0, drafts: 0 }])?;
        host.write(INPUT, width, &self.copies.rows);
        host.write_picks(&self.copies.picks, picked.experts)?;
        host.feed_forward(Input(INPUT, x.1), None, Some(experts), Output::Set(RESULT));
        let results = self.scratch.results.room::<f32>(rows * width)?;
        self.queue.upload(results, host.read(RESULT)?)?;
        copy_columns(&mut self.queue, (results, width), [rows, width], [DevicePtr::NULL; 3], out)
    }

    pub(super) fn note_needed_experts(&mut self) -> Result<()> {
        self.download_picks()?;
        let needed = &mut offload(&mut self.offload)?.needed;
        needed.fill(false);
        self.copies.picks.iter().for_each(|pick| needed[pick.expert as usize] = true);
        Ok(())
    }

    pub(super) fn multiply_streamed(&mut self, x: StagedRows, slots: TileSlots, projection: Projection) -> Result<()> {
        let matrix = &projection.0.weight;
        let step = parts_at_once(matrix).min(offload(&mut self.offload)?.most_parts);
        for first in (0..matrix.parts()).step_by(step) {
            let ExpertOffload { planes, transfer, needed, .. } = offload(&mut self.offload)?;
            let (planes, mut end) = (Planes::at(planes.start, matrix, step * matrix.rows()), first);
            for run in needed[first..matrix.parts().min(first + step)].chunk_by(|a, b| a == b) {
                if run[0] {
                    let place = planes.skip_rows(matrix, (end - first) * matrix.rows());
                    place.upload(&mut self.queue, matrix, end..end + run.len(), transfer)?;
                }
                end += run.len();
            }
            let slots = TileSlots { first_part: int(first), end_part: int(end), ..slots };
            self.multiply_tiles(x, slots, matrix.format(), &[self.target(projection, planes, x.cols)?])?;
        }
        Ok(())
    }
}
