//! The seam between the decoder and the hardware: a few fused operations on a batch of rows.
//!
//! Activations stay inside the back end, in numbered buffers. Operations allocate nothing, and most report nothing, so
//! a device may queue them; a fault shows when results are read.

use std::ops::Range;

use crate::error::Result;
use crate::{
    Attention, CacheId, CausalConv, Chunk, CompressedKv, ExpertPick, GateActivation, HcWeights, KvCache, LayerNorm,
    Linear, Matrix, Mlp, PageId, RmsNorm, Router, Scan, StateSlot, Vector,
};

/// One row of activations for each token of the batch. Its width is set by whatever wrote it last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer(pub usize);

/// A buffer, normalized on the way in if there is a norm.
#[derive(Clone, Copy)]
pub struct Input<'a>(pub Buffer, pub Option<&'a RmsNorm>);

#[derive(Clone, Copy, Debug)]
pub enum Output {
    Set(Buffer),
    Add(Buffer),
}

impl Output {
    pub fn buffer(self) -> Buffer {
        let (Output::Set(buffer) | Output::Add(buffer)) = self;
        buffer
    }
}

/// What [`Backend::multiply`] multiplies by.
#[derive(Clone, Copy)]
pub enum Factor<'a> {
    /// The one value of a weight.
    Scalar(&'a Vector),
    /// A gate with a value for each column, or one for the row.
    Gate(Buffer, GateActivation),
}

/// Where an operation takes `chunks`, they are those that were given to [`Backend::begin`].
pub trait Backend: Send {
    /// Starts on a batch, and fixes where its tokens will be cached. Buffers keep what they hold.
    ///
    /// A batch is refused, and leaves no rows, if it is over the limits, holds a sequence twice, points outside a pool,
    /// or would write to a page twice.
    fn begin(&mut self, chunks: &[Chunk]) -> Result<()>;

    /// `out = scale · table[token]`.
    fn embed(&mut self, table: &Matrix, scale: f32, out: Buffer);

    /// Normalizes each run of as many values as the norm has weights. `x` and `out` differ.
    fn rms_norm(&mut self, x: Buffer, norm: &RmsNorm, out: Output);

    /// Normalizes `x` in place.
    fn layer_norm(&mut self, x: Buffer, norm: &LayerNorm);

    /// `x[columns] · factor`, value by value. `out` is not the gate, and is `x` only if those are all its columns.
    fn multiply(&mut self, x: Buffer, columns: Range<usize>, factor: Factor, out: Output);

    /// `scale · weight · x + bias`, for several linear layers with one input.
    fn matmul(&mut self, x: Input, targets: &[(&Linear, Output)]);

    /// A batched matmul: part `h` of `stack` multiplies the leading values of head `h`, and the head's other values
    /// follow unchanged. `x` and `out` differ.
    fn matmul_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer);

    /// Caches `rope(key_norm(keys))` and `value_norm(values)`. A latent cache does not read `values`.
    fn store_kv(&mut self, cache: &KvCache, keys: Buffer, values: Buffer);

    /// Paged attention: `softmax(scale · rope(query_norm(queries)) · Kᵀ) · V`, times a gate that has a value for each
    /// head or for each output. `out` differs from both.
    fn attend(
        &mut self,
        chunks: &[Chunk],
        attention: &Attention,
        cache: &KvCache,
        queries: Buffer,
        gate: Option<(Buffer, GateActivation)>,
        out: Buffer,
    );

    /// Takes tokens into a cache that has a [`crate::Compressor`], and stores the entries that they finish. The values
    /// are overwritten.
    fn compress(&mut self, cache: &KvCache, values_and_gates: [Buffer; 2]);

    /// Attends to a sliding `window`, whose values are its whole keys, and to the `compressed` entries, and then undoes
    /// RoPE on the result. `queries` are attention's, then an indexer's, then the weights of the indexer's heads.
    fn attend_compressed(
        &mut self,
        chunks: &[Chunk],
        attention: &Attention,
        window: &KvCache,
        compressed: Option<&CompressedKv>,
        queries: [Buffer; 3],
        out: Buffer,
    );

    /// Replaces `x` with its convolution, and moves each sequence's state on.
    fn causal_conv(&mut self, conv: &CausalConv, x: Buffer);

    /// Moves each sequence's state on. The inputs are the queries, keys and values in one buffer, then `z`, `beta` and
    /// `alpha`. A selective scan reads no `beta`, and overwrites `z`. `out` differs from them all.
    fn scan(&mut self, scan: &Scan, inputs: [Buffer; 4], out: Buffer);

    /// Keeps the drafts' rows of the buffers that the operation with the state `id` is about to read.
    fn save_drafts(&mut self, id: CacheId, buffers: &[Buffer]);

    /// Puts them back, in a batch whose chunks are the leading drafts of their sequences' last chunks.
    fn restore_drafts(&mut self, id: CacheId, buffers: &[Buffer]);

    /// The way out of hyper-connections. Turns the logits in `mixes` into the coefficients of [`HcWeights`], and sets
    /// `out = Σᵢ pre[i] · residual[i]`. The three buffers differ.
    fn hc_pre(&mut self, residual: Buffer, mixes: Buffer, weights: &HcWeights, out: Buffer);

    /// The way back in: `residual[j] = post[j] · x + Σᵢ comb[i][j] · residual[i]`, with the `mixes` that `hc_pre` left.
    /// Without them, the residual starts as `hc_mult` copies of `x`.
    fn hc_post(&mut self, x: Buffer, mixes: Option<Buffer>, hc_mult: usize, residual: Buffer);

    /// Top-k routing: picks each row's experts, and their weights, from `router.logits · x`.
    fn route(&mut self, x: Input, router: &Router);

    /// `dense(x) + Σ pick.weight · experts[pick.expert](x)`, over the picks that `route` or `write_picks` left.
    fn feed_forward(&mut self, x: Input, dense: Option<&Mlp>, experts: Option<&Mlp>, out: Output);

    /// Narrows the batch to its output rows, which move to the front of these buffers. No operation with a cache
    /// to write or a state to move may follow.
    fn keep_outputs(&mut self, chunks: &[Chunk], buffers: &[Buffer]);

    /// `head · x`, for up to [`crate::Limits::logit_rows`] of the batch's rows. With a `cap`, they are soft-capped:
    /// `cap · tanh(logit / cap)`.
    fn logits(&mut self, x: Input, rows: Range<usize>, head: &Linear, cap: Option<f32>) -> Result<&mut [f32]>;

    /// `x` itself, for as many rows.
    fn hidden_states(&mut self, x: Input, rows: Range<usize>) -> Result<&mut [f32]>;

    /// Copies a page in every cache of tokens in a group. Models with compressed caches never need it.
    fn copy_page(&mut self, group: usize, from: PageId, to: PageId);

    /// Copies every recurrent state, between batches.
    fn copy_state(&mut self, from: StateSlot, to: StateSlot) -> Result<()>;

    /// With `write`, carries activations from one device to another.
    fn read(&mut self, x: Buffer) -> Result<&[f32]>;

    fn write(&mut self, x: Buffer, width: usize, rows: &[f32]);

    /// With `write_picks`, carries a routing from one device to another: as many picks for each row, row by row.
    fn read_picks(&mut self) -> Result<&[ExpertPick]>;

    /// Each row's picks must be distinct, and below `experts`.
    fn write_picks(&mut self, picks: &[ExpertPick], experts: usize) -> Result<()>;
}
