//! A back end that computes nothing, and notes what the operations that it is given would need.
//!
//! Running the forward pass on it is the only way in which weights are listed and scratch memory is sized, so neither
//! can leave out something that the forward pass uses. It reads no weight.

use std::ops::Range;

use crate::error::Result;
use crate::{
    Activation, Attention, Backend, BackendLayout, Buffer, CacheId, CausalConv, Chunk, CompressedKv, DraftInput,
    ExpertPick, Factor, Format, GateActivation, HcWeights, Input, KvCache, LayerNorm, Linear, Matrix, Mlp, Output,
    PageId, RmsNorm, Router, Routing, Scan, StateSlot, Vector, WeightSet,
};

/// What some operations need of the back end that runs them.
#[derive(Clone, Default)]
pub struct BackendNeeds {
    /// What they read, but for a table of embeddings: that stays on the host.
    pub weights: WeightSet,
    pub layout: BackendLayout,
    pub(crate) kernels: Vec<KernelUse>,
}

/// An operation that a GPU has variants of, which its check at start must cover.
#[derive(Clone)]
pub(crate) enum KernelUse {
    Embed(Format),
    LayerNorm,
    Attend(Attention, KvCache),
    /// The entries' width, and their ratio with whether an indexer picks among them.
    AttendCompressed(usize, Option<(usize, bool)>),
    /// With the number of experts.
    Route(Routing, usize),
    Mlp(Activation),
    HyperConnection(usize),
    CausalConv(CausalConv),
    Scan(Scan),
}

impl BackendNeeds {
    /// That of all the parts' operations together.
    pub fn union(parts: &[BackendNeeds]) -> BackendNeeds {
        let mut layout = BackendLayout::default();
        parts.iter().for_each(|part| layout.allow(&part.layout));
        let kernels = parts.iter().flat_map(|part| &part.kernels).cloned().collect();
        BackendNeeds { weights: WeightSet::union(parts.iter().map(|part| &part.weights)), layout, kernels }
    }
}

#[derive(Default)]
pub struct Recorder {
    layout: BackendLayout,
    matrices: Vec<Matrix>,
    vectors: Vec<Vector>,
    kernels: Vec<KernelUse>,
    /// What each buffer's rows hold now.
    widths: Vec<usize>,
    rows: usize,
    /// The picks that each row has now.
    experts_used: usize,
}

impl Recorder {
    pub fn finish(self) -> BackendNeeds {
        BackendNeeds {
            weights: WeightSet::new(self.matrices, self.vectors),
            layout: self.layout,
            kernels: self.kernels,
        }
    }

    /// Gives the width of what is read.
    fn input(&mut self, Input(x, norm): Input) -> usize {
        self.norm(norm);
        self.widths.get(x.0).copied().unwrap_or(0)
    }

    fn output(&mut self, out: Buffer, width: usize) {
        self.widths.resize(self.widths.len().max(out.0 + 1), 0);
        self.widths[out.0] = width;
        self.layout.allow_width(out, width);
    }

    fn norm(&mut self, norm: Option<&RmsNorm>) {
        self.vectors.extend(norm.map(|norm| norm.weight.clone()));
    }

    fn linear(&mut self, linear: &Linear) {
        self.matrices.push(linear.weight.clone());
        self.vectors.extend(linear.scale.iter().chain(&linear.bias).cloned());
    }

    /// `used` is how many of its parts each row goes through.
    fn mlp(&mut self, mlp: &Mlp, used: usize) {
        mlp.linears().for_each(|linear| self.linear(linear));
        self.kernels.push(KernelUse::Mlp(mlp.activation));
        raise(&mut self.layout.intermediate, used * mlp.down.weight.cols());
    }

    fn attention(&mut self, attention: &Attention) {
        self.norm(attention.query_norm.as_ref());
        self.vectors.extend(attention.sinks.clone());
    }

    fn picks(&mut self, experts: usize, used: usize) {
        self.experts_used = used;
        raise(&mut self.layout.experts, experts);
        raise(&mut self.layout.experts_used, used);
    }
}

fn raise(most: &mut usize, size: usize) {
    *most = size.max(*most);
}

impl Backend for Recorder {
    fn begin(&mut self, chunks: &[Chunk]) -> Result<()> {
        self.rows = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        Ok(())
    }

    fn embed(&mut self, table: &Matrix, _: f32, out: Buffer) {
        self.kernels.push(KernelUse::Embed(table.format()));
        raise(&mut self.layout.embedded, table.cols());
        self.output(out, table.cols());
    }

    fn rms_norm(&mut self, x: Buffer, norm: &RmsNorm, out: Output) {
        let width = self.input(Input(x, Some(norm)));
        self.output(out.buffer(), width);
    }

    fn layer_norm(&mut self, _: Buffer, norm: &LayerNorm) {
        self.vectors.extend([norm.weight.clone(), norm.bias.clone()]);
        self.kernels.push(KernelUse::LayerNorm);
    }

    fn multiply(&mut self, _: Buffer, columns: Range<usize>, factor: Factor, out: Output) {
        if let Factor::Scalar(weight) = factor {
            self.vectors.push(weight.clone());
        }
        self.output(out.buffer(), columns.len());
    }

    fn matmul(&mut self, x: Input, targets: &[(&Linear, Output)]) {
        self.input(x);
        for (linear, out) in targets {
            self.linear(linear);
            self.output(out.buffer(), linear.weight.rows());
        }
    }

    fn matmul_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer) {
        let width = self.input(Input(x, None));
        self.matrices.push(stack.clone());
        raise(&mut self.layout.heads, stack.parts());
        self.output(out, width + stack.parts() * stack.rows() - stack.parts() * stack.cols());
    }

    fn store_kv(&mut self, cache: &KvCache, _: Buffer, _: Buffer) {
        self.norm(cache.key_norm.as_ref());
        self.norm(cache.value_norm.as_ref());
        self.layout.allow_cache(cache);
    }

    fn attend(
        &mut self,
        _: &[Chunk],
        attention: &Attention,
        cache: &KvCache,
        _: Buffer,
        _: Option<(Buffer, GateActivation)>,
        out: Buffer,
    ) {
        self.attention(attention);
        self.kernels.push(KernelUse::Attend(attention.clone(), cache.clone()));
        raise(&mut self.layout.heads, attention.heads);
        self.output(out, attention.heads * cache.value_dim);
    }

    fn compress(&mut self, cache: &KvCache, [values, gates]: [Buffer; 2]) {
        self.vectors.extend(cache.compressor.as_ref().map(|compressor| compressor.bias.clone()));
        self.store_kv(cache, values, gates);
    }

    fn attend_compressed(
        &mut self,
        _: &[Chunk],
        attention: &Attention,
        window: &KvCache,
        compressed: Option<&CompressedKv>,
        _: [Buffer; 3],
        out: Buffer,
    ) {
        self.attention(attention);
        if let Some(indexer) = compressed.and_then(|compressed| compressed.indexer.as_ref()) {
            self.attention(&indexer.queries);
            raise(&mut self.layout.indexer_heads, indexer.queries.heads);
            raise(&mut self.layout.indexer_dim, indexer.keys.key_dim);
            raise(&mut self.layout.indexer_top_k, indexer.top_k);
        }
        let entries = compressed.map(|compressed| (compressed.entries.ratio(), compressed.indexer.is_some()));
        self.kernels.push(KernelUse::AttendCompressed(window.key_dim, entries));
        raise(&mut self.layout.heads, attention.heads);
        self.output(out, attention.heads * window.key_dim);
    }

    fn causal_conv(&mut self, conv: &CausalConv, _: Buffer) {
        self.vectors.extend([&conv.weight].into_iter().chain(&conv.bias).cloned());
        self.kernels.push(KernelUse::CausalConv(conv.clone()));
        self.layout.allow_state(conv.state());
    }

    fn scan(&mut self, scan: &Scan, _: [Buffer; 4], out: Buffer) {
        self.vectors.extend([&scan.a, &scan.dt_bias, &scan.norm.weight].into_iter().chain(scan.skip()).cloned());
        self.kernels.push(KernelUse::Scan(scan.clone()));
        self.layout.allow_state(scan.state());
        raise(&mut self.layout.recurrent_dim, scan.key_dim.max(scan.value_dim));
        self.output(out, scan.value_heads() * scan.value_dim);
    }

    fn save_drafts(&mut self, id: CacheId, buffers: &[Buffer]) {
        for &buffer in buffers {
            self.layout.allow_draft_input(DraftInput { id, buffer, width: self.widths[buffer.0] });
        }
    }

    fn restore_drafts(&mut self, _: CacheId, _: &[Buffer]) {}

    fn hc_pre(&mut self, residual: Buffer, _: Buffer, weights: &HcWeights, out: Buffer) {
        let width = self.input(Input(residual, None));
        self.vectors.extend([weights.scale.clone(), weights.base.clone()]);
        self.kernels.push(KernelUse::HyperConnection(weights.hc_mult));
        self.output(out, width / weights.hc_mult);
    }

    fn hc_post(&mut self, x: Buffer, _: Option<Buffer>, hc_mult: usize, residual: Buffer) {
        let width = self.input(Input(x, None));
        self.output(residual, hc_mult * width);
    }

    fn route(&mut self, x: Input, Router { logits, routing }: &Router) {
        self.input(x);
        self.linear(logits);
        self.vectors.extend(routing.bias.iter().chain(&routing.by_token).cloned());
        self.kernels.push(KernelUse::Route(routing.clone(), logits.weight.rows()));
        self.picks(logits.weight.rows(), routing.used);
    }

    fn feed_forward(&mut self, x: Input, dense: Option<&Mlp>, experts: Option<&Mlp>, out: Output) {
        let width = self.input(x);
        dense.into_iter().for_each(|dense| self.mlp(dense, 1));
        experts.into_iter().for_each(|experts| self.mlp(experts, self.experts_used));
        self.output(out.buffer(), width);
    }

    fn keep_outputs(&mut self, chunks: &[Chunk], _: &[Buffer]) {
        self.rows = chunks.iter().map(|chunk| chunk.outputs).sum();
    }

    fn logits(&mut self, x: Input, _: Range<usize>, head: &Linear, _: Option<f32>) -> Result<&mut [f32]> {
        self.input(x);
        self.linear(head);
        raise(&mut self.layout.output_width, head.weight.rows());
        Ok(&mut [])
    }

    fn hidden_states(&mut self, x: Input, _: Range<usize>) -> Result<&mut [f32]> {
        let width = self.input(x);
        raise(&mut self.layout.output_width, width);
        Ok(&mut [])
    }

    fn copy_page(&mut self, _: usize, _: PageId, _: PageId) {}

    fn copy_state(&mut self, _: StateSlot, _: StateSlot) -> Result<()> {
        Ok(())
    }

    fn read(&mut self, _: Buffer) -> Result<&[f32]> {
        Ok(&[])
    }

    fn write(&mut self, x: Buffer, width: usize, _: &[f32]) {
        self.output(x, width);
    }

    fn read_picks(&mut self) -> Result<&[ExpertPick]> {
        Ok(&[])
    }

    fn write_picks(&mut self, picks: &[ExpertPick], experts: usize) -> Result<()> {
        self.picks(experts, picks.len() / self.rows.max(1));
        Ok(())
    }
}
