//! What every operation works with: the threads, the current batch and its activations.

use std::ops::Range;

use super::attention::scratch::{AttentionScratch, AttentionSizes};
use super::compressed::scratch::{CompressedScratch, CompressedSizes};
use super::matmul::{InputForm, PANEL_BYTES, StagedInput, TILE_ROWS};
use super::recurrent::block_floats;
use super::region::{Activations, Region};
use super::rope::RopeTables;
use super::thread_pool::{PoolWorkers, ThreadPool};
use crate::error::Result;
use crate::flat_batch::FlatBatch;
use crate::{Allocation, BackendLayout, Buffer, Limits};

/// The rows in one task of an operation that treats each row alone.
pub(super) const ROWS_PER_TASK: usize = 4;

pub(super) fn task_rows(rows: usize, task: usize) -> Range<usize> {
    task * ROWS_PER_TASK..rows.min((task + 1) * ROWS_PER_TASK)
}

/// The lengths of the state's parts, in their own elements.
pub(super) struct StateSizes {
    /// The layout's buffers, then the router's logits, then what is read back.
    buffers: Vec<usize>,
    inputs: [usize; InputForm::ALL.len()],
    counting: usize,
    results: usize,
    row: usize,
    recurrent: usize,
    pub attention: AttentionSizes,
    pub compressed: CompressedSizes,
}

impl StateSizes {
    pub fn new(layout: &BackendLayout, limits: Limits) -> StateSizes {
        let (tokens, widest) = (limits.batch_tokens, layout.widest());
        let rows = layout.buffers.iter().chain([&layout.experts]).map(|width| tokens * width);
        StateSizes {
            buffers: rows.chain([limits.logit_rows * layout.output_width]).collect(),
            // A batched matmul has a row for each head, and each may end in a word of marks.
            inputs: InputForm::ALL.map(|form| tokens * (form.bytes_for(widest) + layout.heads * size_of::<u32>())),
            counting: tokens * layout.heads.max(layout.experts_used).max(1),
            results: 2 * tokens * TILE_ROWS,
            row: widest.max(2 * layout.experts),
            recurrent: block_floats(layout),
            attention: AttentionSizes::of(layout),
            compressed: CompressedSizes::of(layout),
        }
    }

    pub fn bytes(&self, threads: usize) -> usize {
        let shared = (self.buffers.iter().sum::<usize>() + self.counting) * size_of::<f32>();
        let own = (self.results + self.row + self.recurrent) * size_of::<f32>() + PANEL_BYTES;
        shared + self.inputs.iter().sum::<usize>() + threads * (own + self.attention.bytes() + self.compressed.bytes())
    }
}

/// What each thread has to itself.
pub(super) struct Workspace {
    /// The results of two tiles.
    pub results: Region<f32>,
    pub panel: Region<u8>,
    pub row: Region<f32>,
    /// A block of tokens' queries, keys and values.
    pub recurrent: Region<f32>,
    pub attention: AttentionScratch,
    pub compressed: CompressedScratch,
}

pub(super) struct CpuState {
    pub workers: PoolWorkers<Workspace>,
    pub batch: FlatBatch,
    pub rope: RopeTables,
    pub buffers: Vec<Activations>,
    pub router_logits: Buffer,
    /// Logits or hidden states.
    pub read_back: Buffer,
    /// The last input that was staged, in each [`InputForm`] that was asked for.
    pub inputs: Vec<StagedInput>,
    /// 0, 1, 2 and so on: the list of tokens for a matmul with consecutive rows.
    pub counting: Vec<u32>,
}

impl CpuState {
    pub fn new(pool: &ThreadPool, allocation: Allocation, sizes: &StateSizes) -> Result<CpuState> {
        let workspace = || {
            Ok(Workspace {
                results: Region::new(sizes.results)?,
                panel: Region::new(PANEL_BYTES)?,
                row: Region::new(sizes.row)?,
                recurrent: Region::new(sizes.recurrent)?,
                attention: AttentionScratch::new(sizes.attention)?,
                compressed: CompressedScratch::new(sizes.compressed)?,
            })
        };
        let input = |form: InputForm| StagedInput::new(sizes.inputs[form as usize], form);
        Ok(CpuState {
            workers: PoolWorkers::new(pool, workspace)?,
            batch: FlatBatch::new(allocation)?,
            rope: RopeTables::new(allocation.layout, allocation.limits.batch_tokens)?,
            buffers: sizes.buffers.iter().map(|len| Activations::new(*len)).collect::<Result<_>>()?,
            router_logits: Buffer(allocation.layout.buffers.len()),
            read_back: Buffer(allocation.layout.buffers.len() + 1),
            inputs: InputForm::ALL.into_iter().map(input).collect::<Result<_>>()?,
            counting: (0..sizes.counting as u32).collect(),
        })
    }
}
