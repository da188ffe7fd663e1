//! The seam between the decoder and the hardware: a few fused operations on a batch of rows.
//!
//! Activations stay inside the back end, in numbered buffers. Operations allocate nothing and report
//! nothing, so a device may queue them; a fault shows when results are read.

use std::ops::Range;

use crate::{Attention, Chunk, FeedForward, Gating, KvType, Limits, Linear, Matrix, Norm, PageId};

/// One row of activations for each token of the batch. Its width is set by whatever wrote it last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer(pub usize);

/// A buffer, normalized on the way in if there is a norm.
#[derive(Clone, Copy)]
pub struct Input<'a>(pub Buffer, pub Option<&'a Norm>);

#[derive(Clone, Copy, Debug)]
pub enum Output {
    Set(Buffer),
    Add(Buffer),
}

impl Output {
    pub(crate) fn buffer(self) -> Buffer {
        let (Output::Set(buffer) | Output::Add(buffer)) = self;
        buffer
    }
}

/// The largest things that a back end will be asked to hold for one token.
#[derive(Clone, Default)]
pub struct Layout {
    /// The greatest width of each buffer. The first is as wide as any embedding or feed-forward result.
    pub buffers: Vec<usize>,
    /// The values between a gated network's two halves, over all of a token's experts.
    pub hidden: usize,
    pub experts: usize,
    pub experts_used: usize,
    pub vocab: usize,
    /// One for each cache, in order.
    pub attention: Vec<Attention>,
}

impl Layout {
    pub fn allow_width(&mut self, buffer: Buffer, width: usize) {
        self.buffers.resize(self.buffers.len().max(buffer.0 + 1), 0);
        self.buffers[buffer.0] = self.buffers[buffer.0].max(width);
    }

    pub fn allow_feed_forward(&mut self, network: &FeedForward) {
        self.hidden = self.hidden.max(network.dense.as_ref().map_or(0, |dense| dense.down.weight.cols()));
        if let Some(experts) = &network.experts {
            self.hidden = self.hidden.max(experts.routing.used * experts.networks.down.weight.cols());
            self.experts = self.experts.max(experts.router.weight.rows());
            self.experts_used = self.experts_used.max(experts.routing.used);
        }
    }
}

/// Everything that a back end allocates when it is made.
#[derive(Clone, Copy)]
pub struct Allocation<'a> {
    pub layout: &'a Layout,
    pub limits: Limits,
    pub kv: KvType,
    /// The pages of each cache group.
    pub pages: &'a [usize],
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

pub trait Backend: Send {
    /// Starts on a batch. Buffers keep what they hold.
    fn begin(&mut self, chunks: &[Chunk]);

    /// Looks up each token's row of `table`.
    fn embed(&mut self, chunks: &[Chunk], table: &Matrix, scale: f32, out: Buffer);

    /// `x` and `out` differ.
    fn norm(&mut self, x: Buffer, norm: &Norm, out: Output);

    /// Applies several projections to one input.
    fn project(&mut self, x: Input, targets: &[(&Linear, Output)]);

    /// Applies part `h` of `stack` to the leading values of head `h`; the head's other values follow unchanged.
    /// `x` and `out` differ.
    fn project_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer);

    /// Normalizes and rotates the keys, and writes them and the values to the chunks' pages.
    fn store(&mut self, chunks: &[Chunk], cache: usize, keys: Buffer, values: Buffer);

    /// Normalizes and rotates the queries and attends to the cache. The result is multiplied by the softplus of
    /// `gate`, which has a value for each head or for each output. `out` differs from both.
    fn attend(&mut self, chunks: &[Chunk], cache: usize, queries: Buffer, gate: Option<Buffer>, out: Buffer);

    /// Takes tokens' values and gates into one of a layer's [`Attention::poolings`], and stores the entries that they
    /// finish. The values are overwritten.
    fn pool(&mut self, chunks: &[Chunk], cache: usize, pooling: usize, values_and_gates: [Buffer; 2]);

    /// Attends to a latent cache whose values are its whole keys, and to the layer's entries, and then rotates the
    /// result back. An indexer reads its queries and its heads' weights from `index`.
    fn attend_compressed(&mut self, chunks: &[Chunk], cache: usize, queries: Buffer, index: [Buffer; 2], out: Buffer);

    /// Turns the logits in `gates` into gates, and reads the streams through them. The three buffers differ.
    fn collapse(&mut self, streams: Buffer, gates: Buffer, gating: &Gating, out: Buffer);

    /// Mixes `count` streams and adds `x` to them, through the gates that `collapse` left. Without gates, each stream
    /// starts as `x`.
    fn expand(&mut self, x: Buffer, gates: Option<Buffer>, count: usize, streams: Buffer);

    fn feed_forward(&mut self, x: Input, network: &FeedForward, out: Output);

    /// Moves the rows that need logits to the front of `x`.
    fn keep_outputs(&mut self, chunks: &[Chunk], x: Buffer);

    fn logits(&mut self, x: Input, rows: Range<usize>, head: &Linear) -> Result<&mut [f32], DeviceError>;

    /// Copies a page in every cache of a group. Models that pool never need it.
    fn copy_page(&mut self, group: usize, from: PageId, to: PageId);

    /// With `write`, carries activations from one device's layers to the next one's.
    fn read(&mut self, x: Buffer) -> Result<&[f32], DeviceError>;

    fn write(&mut self, x: Buffer, width: usize, rows: &[f32]);
}
