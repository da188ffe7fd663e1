//! The seam's operations on a GPU. Most report nothing, so the first fault is kept, stops all later work, and is what
//! every later read returns.
//!
//! No operation allocates device memory, but the driver takes some for a graph, and the queue takes host memory for its
//! launches, the first time that a batch has some shape.

use std::ops::Range;

use super::driver::{DevicePtr, LaunchConfig, PinnedBuffer};
use super::host_experts::HostExperts;
use super::modules::Module;
use super::queue::{arguments, int};
use super::state::{CudaState, Destination, Picked};
use super::weights::GpuWeights;
use crate::error::{DeviceError, Result};
use crate::{
    Allocation, Attention, Backend, Buffer, CacheId, CausalConv, Chunk, CompressedKv, ExpertPick, Factor,
    GateActivation, HcWeights, Input, KvCache, LayerNorm, Linear, Matrix, Mlp, Output, PageId, RmsNorm, Router, Scan,
    StateSlot,
};

/// A back end that has these weights, those experts on the host, and no others.
/// Any number of back ends may share a card, or the weights.
pub fn backend(weights: &GpuWeights, allocation: Allocation, host: Option<HostExperts>) -> Result<Box<dyn Backend>> {
    Ok(Box::new(CudaBackend::new(weights, allocation, host).map_err(|error| weights.gpu().blame(error))?))
}

/// The host's side of what goes to and from the device.
struct HostBuffers {
    /// Logits or hidden states.
    outputs: PinnedBuffer,
    /// A batch's rows of embeddings.
    embeddings: Vec<u8>,
}

pub(super) struct CudaBackend {
    pub state: CudaState,
    host: HostBuffers,
    /// The most that a routing may have.
    most_picked: Picked,
    fault: Option<String>,
}

impl CudaBackend {
    pub fn new(weights: &GpuWeights, allocation: Allocation, experts: Option<HostExperts>) -> Result<CudaBackend> {
        let Allocation { layout, limits, .. } = allocation;
        let host = HostBuffers {
            outputs: PinnedBuffer::new(weights.gpu().context(), limits.logit_rows * layout.output_width)?,
            embeddings: Vec::with_capacity(limits.batch_tokens * layout.embedded * size_of::<f32>()),
        };
        let most_picked = Picked { experts: layout.experts, used: layout.experts_used };
        Ok(CudaBackend { state: CudaState::new(weights, allocation, experts)?, host, most_picked, fault: None })
    }

    fn attempt(&mut self, operation: impl FnOnce(&mut CudaState, &mut HostBuffers) -> Result<()>) {
        if self.fault.is_none() {
            self.state.staged_before = self.state.staged_after.take();
            let stored = self.state.unstored.take().map_or(Ok(()), |store| self.state.store_kv(store));
            let result = stored.and_then(|()| operation(&mut self.state, &mut self.host));
            self.fault = result.err().map(|error| self.state.weights.gpu().blame(error).0);
        }
    }

    fn health(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), |fault| Err(DeviceError(fault)))
    }

    /// Runs an operation that leaves `count` values where it is told to, and gives them.
    fn read_back(
        &mut self,
        count: usize,
        operation: impl FnOnce(&mut CudaState, DevicePtr) -> Result<()>,
    ) -> Result<&mut [f32]> {
        self.attempt(|cuda, host| {
            let start = cuda.scratch.read_back.room::<f32>(count)?;
            operation(cuda, start)?;
            cuda.queue.download(start, &mut host.outputs.floats()[..count])?;
            cuda.queue.start_step(None);
            Ok(())
        });
        self.health().map(|()| &mut self.host.outputs.floats()[..count])
    }
}

impl CudaState {
    fn upload_batch(&mut self, chunks: &[Chunk]) -> Result<()> {
        self.picked = None;
        self.table.set(&mut self.queue, &self.batch, chunks)?;
        let decodes = chunks.iter().all(|chunk| chunk.tokens.len() == 1 && chunk.outputs == 1);
        self.queue.start_step(decodes.then_some(chunks.len()));
        Ok(())
    }

    fn keep_outputs(&mut self, chunks: &[Chunk], buffers: &[Buffer]) -> Result<()> {
        for x in buffers {
            let ((x, width), mut kept) = (self.source(*x), 0);
            for rows in self.batch.chunks().iter().map(|chunk| chunk.output_rows()) {
                let [from, to, count] = [rows.start, kept, rows.len()].map(int);
                let config = LaunchConfig::flat(if from == to || count == 0 { 0 } else { width }, 256);
                self.queue.launch(Module::Rows, "move_rows", config, arguments![x, int(width), from, to, count])?;
                kept += rows.len();
            }
        }
        self.batch.keep_outputs();
        self.upload_batch(chunks)
    }
}

impl Backend for CudaBackend {
    fn begin(&mut self, chunks: &[Chunk]) -> Result<()> {
        // A batch that is refused is no fault of the device's.
        let accepted = self.state.batch.set(chunks);
        self.attempt(|cuda, _| cuda.upload_batch(chunks));
        self.health().and(accepted)
    }

    fn embed(&mut self, table: &Matrix, scale: f32, out: Buffer) {
        self.attempt(|cuda, host| cuda.embed(&mut host.embeddings, table, scale, out));
    }

    fn rms_norm(&mut self, x: Buffer, norm: &RmsNorm, out: Output) {
        self.attempt(|cuda, _| {
            let out = cuda.destination(out, cuda.source(x).1)?;
            cuda.rms_norm(x, 0..cuda.batch.rows(), (norm, 1), out)
        });
    }

    fn layer_norm(&mut self, x: Buffer, norm: &LayerNorm) {
        self.attempt(|cuda, _| cuda.layer_norm(x, norm));
    }

    fn multiply(&mut self, x: Buffer, columns: Range<usize>, factor: Factor, out: Output) {
        self.attempt(|cuda, _| cuda.multiply_values(x, columns, factor, out));
    }

    fn matmul(&mut self, x: Input, targets: &[(&Linear, Output)]) {
        self.attempt(|cuda, _| cuda.linears(x, targets));
    }

    fn matmul_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer) {
        self.attempt(|cuda, _| cuda.multiply_heads(x, stack, out));
    }

    fn store_kv(&mut self, cache: &KvCache, keys: Buffer, values: Buffer) {
        self.attempt(|cuda, _| {
            cuda.unstored = Some(cuda.kv_store(cache, cuda.source(keys).0, cuda.source(values).0)?);
            Ok(())
        });
    }

    fn attend(
        &mut self,
        _: &[Chunk],
        attention: &Attention,
        cache: &KvCache,
        queries: Buffer,
        gate: Option<(Buffer, GateActivation)>,
        out: Buffer,
    ) {
        let unstored = self.state.unstored.take();
        self.attempt(|cuda, _| cuda.attend(unstored, (attention, cache), queries, gate, out));
    }

    fn compress(&mut self, cache: &KvCache, values_and_gates: [Buffer; 2]) {
        self.attempt(|cuda, _| cuda.compress(cache, values_and_gates));
    }

    fn attend_compressed(
        &mut self,
        _: &[Chunk],
        attention: &Attention,
        window: &KvCache,
        compressed: Option<&CompressedKv>,
        queries: [Buffer; 3],
        out: Buffer,
    ) {
        self.attempt(|cuda, _| cuda.attend_compressed(attention, window, compressed, queries, out));
    }

    fn causal_conv(&mut self, conv: &CausalConv, x: Buffer) {
        self.attempt(|cuda, _| cuda.causal_conv(conv, x));
    }

    fn scan(&mut self, scan: &Scan, inputs: [Buffer; 4], out: Buffer) {
        self.attempt(|cuda, _| cuda.scan(scan, inputs, out));
    }

    fn save_drafts(&mut self, id: CacheId, buffers: &[Buffer]) {
        self.attempt(|cuda, _| buffers.iter().try_for_each(|x| cuda.save_drafts(id, *x)));
    }

    fn restore_drafts(&mut self, id: CacheId, buffers: &[Buffer]) {
        self.attempt(|cuda, _| buffers.iter().try_for_each(|x| cuda.restore_drafts(id, *x)));
    }

    fn hc_pre(&mut self, residual: Buffer, mixes: Buffer, weights: &HcWeights, out: Buffer) {
        self.attempt(|cuda, _| cuda.hc_pre(residual, mixes, weights, out));
    }

    fn hc_post(&mut self, x: Buffer, mixes: Option<Buffer>, hc_mult: usize, residual: Buffer) {
        self.attempt(|cuda, _| cuda.hc_post(x, mixes, hc_mult, residual));
    }

    fn route(&mut self, x: Input, router: &Router) {
        self.attempt(|cuda, _| cuda.route(x, router));
    }

    fn feed_forward(&mut self, x: Input, dense: Option<&Mlp>, experts: Option<&Mlp>, out: Output) {
        self.attempt(|cuda, _| cuda.feed_forward(x, dense, experts, out));
    }

    fn keep_outputs(&mut self, chunks: &[Chunk], buffers: &[Buffer]) {
        self.attempt(|cuda, _| cuda.keep_outputs(chunks, buffers));
    }

    fn logits(&mut self, x: Input, rows: Range<usize>, head: &Linear, cap: Option<f32>) -> Result<&mut [f32]> {
        self.health().and(self.state.batch.check_readable(&rows))?;
        let count = rows.len() * head.weight.rows();
        self.read_back(count, |cuda, start| {
            // A warm-up reads the logits of all its rows, once.
            if rows.len() != cuda.batch.rows() {
                cuda.queue.start_step(None);
            }
            cuda.project(x, rows, (head, Destination { start, stride: head.weight.rows(), add: false }))?;
            cap.map_or(Ok(()), |cap| cuda.soft_cap(start, count, cap))
        })
    }

    fn hidden_states(&mut self, Input(x, norm): Input, rows: Range<usize>) -> Result<&mut [f32]> {
        self.health().and(self.state.batch.check_readable(&rows))?;
        let stride = self.state.source(x).1;
        self.read_back(rows.len() * stride, |cuda, start| {
            // No warm-up reads hidden states, so this way to end a step has no graph.
            cuda.queue.start_step(None);
            match norm {
                Some(norm) => cuda.rms_norm(x, rows, (norm, 1), Destination { start, stride, add: false }),
                None => cuda.queue.copy::<f32>(
                    cuda.source(x).0.after::<f32>(rows.start * stride),
                    start,
                    rows.len() * stride,
                ),
            }
        })
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) {
        self.attempt(|cuda, _| {
            cuda.queue.flush().and_then(|()| cuda.caches.copy_page(cuda.weights.gpu().context(), group, from, to))
        });
    }

    fn copy_state(&mut self, from: StateSlot, to: StateSlot) -> Result<()> {
        self.attempt(|cuda, _| cuda.copy_state(from, to));
        self.health()
    }

    fn read(&mut self, x: Buffer) -> Result<&[f32]> {
        self.attempt(|cuda, _| cuda.download_rows(x));
        self.health().map(|()| &self.state.copies.rows[..])
    }

    fn write(&mut self, x: Buffer, width: usize, rows: &[f32]) {
        self.attempt(|cuda, _| {
            cuda.widths[x.0] = width;
            cuda.queue.upload(cuda.scratch.buffers[x.0].room::<f32>(rows.len())?, rows)
        });
    }

    fn read_picks(&mut self) -> Result<&[ExpertPick]> {
        self.attempt(|cuda, _| cuda.download_picks());
        self.health().map(|()| &self.state.copies.picks[..])
    }

    fn write_picks(&mut self, picks: &[ExpertPick], experts: usize) -> Result<()> {
        let experts = experts.min(self.most_picked.experts);
        let picked = Picked { experts, used: self.state.batch.check_picks(picks, experts, self.most_picked.used)? };
        self.attempt(|cuda, _| {
            let (start, pick_words) = (cuda.route_lists(picked)?[0], &mut cuda.copies.pick_words);
            pick_words.clear();
            pick_words.extend(picks.iter().map(|pick| pick.expert));
            pick_words.extend(picks.iter().map(|pick| pick.weight.to_bits()));
            cuda.picked = Some(picked);
            cuda.queue.upload(start, pick_words)
        });
        self.health()
    }
}
