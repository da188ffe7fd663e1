//! The seam's operations on a GPU. They report nothing, so the first fault is kept, stops all later work, and is what
//! every later read returns.

use std::ops::Range;

use super::attention::Caches;
use super::batch::Batch;
use super::driver::{Address, Geometry, Memory, Pinned};
use super::modules::Module;
use super::products::Destination;
use super::queue::{Queue, arguments, int};
use super::scratch::Scratch;
use super::weights::Planes;
use super::{FEW_ROWS, Gpu, Result};
use crate::batch::rows_of;
use crate::{
    Allocation, Backend, Buffer, Chunk, DeviceError, FeedForward, Gating, Input, Linear, Matrix, Norm, Output, PageId,
};

pub(super) struct Cuda {
    pub gpu: Gpu,
    pub queue: Queue,
    pub batch: Batch,
    pub scratch: Scratch<Memory>,
    pub caches: Caches,
    /// The most rows in a panel, if the scratch has room for them. The checks lower it.
    pub panel_rows: usize,
    /// What each buffer's rows hold now.
    widths: Vec<usize>,
    host_logits: Pinned,
    /// A batch's rows of embeddings, and its activations on their way to another device.
    gathered: Vec<u8>,
    read_back: Vec<f32>,
    fault: Option<String>,
}

impl Cuda {
    pub fn new(gpu: &Gpu, allocation: Allocation) -> Result<Cuda> {
        let (context, Allocation { layout, limits, .. }) = (gpu.context(), allocation);
        Ok(Cuda {
            gpu: gpu.clone(),
            queue: Queue::new(gpu),
            batch: Batch::new(context, allocation)?,
            scratch: Scratch::sizes(layout, limits).allocate(context)?,
            caches: Caches::new(context, allocation)?,
            panel_rows: usize::MAX,
            widths: vec![0; layout.buffers.len()],
            host_logits: Pinned::new(context, limits.logit_rows * layout.vocab)?,
            gathered: Vec::new(),
            read_back: Vec::new(),
            fault: None,
        })
    }

    fn attempt(&mut self, operation: impl FnOnce(&mut Cuda) -> Result<()>) {
        if self.fault.is_none() {
            self.fault = operation(self).err().map(|error| self.gpu.blame(error).0);
        }
    }

    fn health(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), |fault| Err(DeviceError(fault)))
    }

    /// A buffer's start and width.
    pub fn source(&self, buffer: Buffer) -> (Address, usize) {
        (self.scratch.buffers[buffer.0].start, self.widths[buffer.0])
    }

    /// Readies a buffer for the batch's rows of `width` values.
    pub fn destination(&mut self, out: Output, width: usize) -> Result<Destination> {
        self.widths[out.buffer().0] = width;
        let start = self.scratch.buffers[out.buffer().0].room::<f32>(self.batch.rows * width)?;
        Ok(Destination { start, stride: width, add: matches!(out, Output::Add(_)) })
    }

    /// The table stays on the host, where it costs the cache no room. Only these tokens' rows go to the device.
    fn look_up(&mut self, chunks: &[Chunk], table: &Matrix, scale: f32, out: Buffer) -> Result<()> {
        self.gathered.clear();
        for token in chunks.iter().flat_map(|chunk| chunk.tokens).map(|token| *token as usize) {
            self.gathered.extend_from_slice(table.bytes_of(0, token..token + 1));
        }
        let (rows, cols) = (self.batch.rows, table.cols());
        let planes = Planes::at(self.scratch.panel.room::<u8>(Planes::extent(table, rows)[1])?, table, rows);
        planes.fill(&mut self.queue, table, &self.gathered, &self.scratch.results)?;
        let (out, geometry) =
            (self.destination(Output::Set(out), cols)?, Geometry::flat(rows * cols.div_ceil(32), 256));
        let module = Module::Products(table.format());
        self.queue.launch(module, "expand_rows", geometry, arguments![planes, int(rows), int(cols), scale, out.start])
    }
}

impl Backend for Cuda {
    fn begin(&mut self, chunks: &[Chunk]) {
        self.attempt(|cuda| cuda.batch.set(&mut cuda.queue, chunks));
        self.queue.deferring = self.batch.rows <= FEW_ROWS;
    }

    fn embed(&mut self, chunks: &[Chunk], table: &Matrix, scale: f32, out: Buffer) {
        self.attempt(|cuda| cuda.look_up(chunks, table, scale, out));
    }

    fn norm(&mut self, x: Buffer, norm: &Norm, out: Output) {
        self.attempt(|cuda| {
            let ((x, width), norm) = (cuda.source(x), cuda.gpu.norm(Some(norm))?);
            let (out, geometry) = (cuda.destination(out, width)?, Geometry::whole_rows(cuda.batch.rows, width));
            let add = i32::from(out.add);
            cuda.queue.launch(Module::Rows, "normalize", geometry, arguments![x, int(width), norm, out.start, add])
        });
    }

    fn project(&mut self, x: Input, targets: &[(&Linear, Output)]) {
        self.attempt(|cuda| {
            let x = cuda.stage_input(x, 0..cuda.batch.rows)?;
            let targets =
                targets.iter().map(|&(linear, out)| Ok((linear, cuda.destination(out, linear.weight.rows())?)));
            let targets: Vec<_> = targets.collect::<Result<_>>()?;
            cuda.multiply(x, x.each_row(), &targets)
        });
    }

    fn project_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer) {
        self.attempt(|cuda| cuda.multiply_heads(x, stack, out));
    }

    fn store(&mut self, _: &[Chunk], cache: usize, keys: Buffer, values: Buffer) {
        self.attempt(|cuda| cuda.store_heads(cache, keys, values));
    }

    fn attend(&mut self, chunks: &[Chunk], cache: usize, queries: Buffer, gate: Option<Buffer>, out: Buffer) {
        self.attempt(|cuda| cuda.attend_heads(chunks, cache, queries, gate, out));
    }

    fn pool(&mut self, chunks: &[Chunk], cache: usize, pooling: usize, values_and_gates: [Buffer; 2]) {
        self.attempt(|cuda| cuda.pool_tokens(chunks.len(), cache, pooling, values_and_gates));
    }

    fn attend_compressed(&mut self, _: &[Chunk], cache: usize, queries: Buffer, index: [Buffer; 2], out: Buffer) {
        self.attempt(|cuda| cuda.attend_entries(cache, queries, index, out));
    }

    fn collapse(&mut self, streams: Buffer, gates: Buffer, gating: &Gating, out: Buffer) {
        self.attempt(|cuda| cuda.collapse_streams(streams, gates, gating, out));
    }

    fn expand(&mut self, x: Buffer, gates: Option<Buffer>, count: usize, streams: Buffer) {
        self.attempt(|cuda| cuda.expand_streams(x, gates, count, streams));
    }

    fn feed_forward(&mut self, x: Input, network: &FeedForward, out: Output) {
        self.attempt(|cuda| cuda.run_feed_forward(x, network, out));
    }

    fn keep_outputs(&mut self, chunks: &[Chunk], x: Buffer) {
        self.attempt(|cuda| {
            let ((x, width), mut kept) = (cuda.source(x), 0);
            for (chunk, rows) in rows_of(chunks).filter(|(chunk, _)| chunk.outputs > 0) {
                let [from, to, count] = [rows.end - chunk.outputs, kept, chunk.outputs].map(int);
                let geometry = Geometry::flat(if from == to { 0 } else { width }, 256);
                cuda.queue.launch(Module::Rows, "move_rows", geometry, arguments![x, int(width), from, to, count])?;
                kept += chunk.outputs;
            }
            Ok(())
        });
    }

    fn logits(&mut self, x: Input, rows: Range<usize>, head: &Linear) -> Result<&mut [f32]> {
        let count = rows.len() * head.weight.rows();
        self.attempt(|cuda| {
            let (x, start) = (cuda.stage_input(x, rows)?, cuda.scratch.logits.room::<f32>(count)?);
            cuda.multiply(x, x.each_row(), &[(head, Destination { start, stride: head.weight.rows(), add: false })])?;
            cuda.queue.replay()?;
            cuda.gpu.context().download(start, &mut cuda.host_logits.floats()[..count])
        });
        self.health().map(|()| &mut self.host_logits.floats()[..count])
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) {
        self.attempt(|cuda| {
            cuda.queue.flush().and_then(|()| cuda.caches.copy_page(cuda.gpu.context(), group, from, to))
        });
    }

    fn read(&mut self, x: Buffer) -> Result<&[f32]> {
        self.attempt(|cuda| {
            let (x, width) = cuda.source(x);
            cuda.read_back.resize(cuda.batch.rows * width, 0.0);
            cuda.queue.replay()?;
            cuda.gpu.context().download(x, &mut cuda.read_back)
        });
        self.health().map(|()| &self.read_back[..])
    }

    fn write(&mut self, x: Buffer, width: usize, rows: &[f32]) {
        self.widths[x.0] = width;
        self.attempt(|cuda| cuda.queue.upload(cuda.scratch.buffers[x.0].room::<f32>(rows.len())?, rows));
    }
}
