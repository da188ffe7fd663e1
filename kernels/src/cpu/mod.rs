//! The CPU back end. Weights are read where the file maps them, and all other memory is set aside at the start.

/// Runs `$body` compiled for the vector instructions of `$s`.
macro_rules! vectorized {
    ($s:expr, $body:expr) => {
        $s.enter(
            #[inline(always)]
            || $body,
        )
    };
}

/// A closure that is compiled into its caller, and so with the caller's vector instructions.
macro_rules! inlined {
    ($($closure:tt)*) => {
        std::convert::identity(
            #[inline(always)]
            $($closure)*
        )
    };
}

/// A loop that is written out, so that `$index` is a constant however large the body is.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),*] $body:block) => {
        $({
            const $index: usize = $value;
            $body
        })*
    };
}

mod attention;
mod batch;
pub mod ceiling;
mod compressed;
mod feed_forward;
mod pool;
mod product;
mod project;
mod region;
mod rowwise;
mod simd;
mod streams;
mod tier;

use std::ops::Range;

use crate::batch::rows_of;
use crate::{
    Allocation, Backend, Buffer, Chunk, DeviceError, FeedForward, Gating, Input, Layout, Limits, Linear, Matrix, Norm,
    Output, PageId,
};
use attention::{Cache, Parts};
use batch::Batch;
use compressed::Pooled;
use feed_forward::Assignment;
use pool::Pool;
use product::{Form, PANEL_BYTES, Staged, TILE_ROWS};
use project::{Inputs, ROWS_PER_TASK, task_rows};
use region::{PAGE_BYTES, Region, Rows};
use simd::Simd;
pub use tier::Tier;
use tier::WithSimd;

/// One thread for each physical core that this process may use, within its control group's quota.
pub fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(num_cpus::get_physical())
}

pub fn backend(tier: Tier, threads: usize, allocation: Allocation) -> Result<Box<dyn Backend>, DeviceError> {
    struct Make<'a>(usize, Allocation<'a>);
    impl WithSimd for Make<'_> {
        type Output = Result<Box<dyn Backend>, DeviceError>;

        fn with<S: Simd>(self, s: S) -> Self::Output {
            Ok(Box::new(Cpu::new(s, self.0.max(1), self.1)?))
        }
    }
    tier.dispatch(Make(threads, allocation))
        .unwrap_or_else(|| Err(DeviceError(format!("this CPU lacks the {tier} tier"))))
}

/// The most memory that the back end takes besides weights and cache.
pub fn scratch_bytes(layout: &Layout, limits: Limits, threads: usize) -> usize {
    let sizes = Sizes::new(layout, limits);
    let shared = sizes.buffers.iter().sum::<usize>() * size_of::<f32>()
        + sizes.inputs.iter().sum::<usize>()
        + 2 * sizes.hidden * size_of::<f32>()
        + sizes.counting * size_of::<u32>()
        + sizes.compressed.bytes(limits.batch_tokens, threads)
        + limits.batch_tokens
            * (Batch::bytes_per_token(layout) + layout.experts_used.max(1) * Assignment::BYTES_PER_SLOT);
    let own = (sizes.results + sizes.row) * size_of::<f32>() + PANEL_BYTES + sizes.attention.bytes_per_thread();
    // Each allocation is rounded up to whole pages, and each thread has a stack.
    shared + 32 * PAGE_BYTES + threads * (own + 28 * PAGE_BYTES)
}

/// The lengths of the scratch memory's parts, in their own elements.
struct Sizes {
    /// The layout's buffers, then the router's logits, then the model's.
    buffers: Vec<usize>,
    inputs: [usize; 4],
    hidden: usize,
    counting: usize,
    results: usize,
    row: usize,
    attention: attention::Sizes,
    compressed: compressed::Sizes,
}

impl Sizes {
    fn new(layout: &Layout, limits: Limits) -> Sizes {
        let tokens = limits.batch_tokens;
        let widest = layout.buffers.iter().copied().max().unwrap_or(0);
        let rows = layout.buffers.iter().chain([&layout.experts]).map(|width| tokens * width);
        let heads = layout.attention.iter().map(|layer| layer.heads).max().unwrap_or(1);
        Sizes {
            buffers: rows.chain([limits.logit_rows * layout.vocab]).collect(),
            inputs: Form::ALL.map(|form| tokens * form.bytes_for(widest)),
            hidden: tokens * layout.hidden,
            counting: tokens * heads.max(layout.experts_used),
            results: 2 * tokens * TILE_ROWS,
            row: widest.max(2 * layout.experts),
            attention: attention::Sizes::of(layout),
            compressed: compressed::Sizes::of(layout),
        }
    }
}

/// What each thread has to itself.
struct Workspace {
    /// The results of two tiles.
    results: Region<f32>,
    panel: Region<u8>,
    row: Region<f32>,
    attention: attention::Scratch,
    compressed: compressed::Scratch,
}

struct Cpu<S> {
    s: S,
    pool: Pool<Workspace>,
    batch: Batch,
    buffers: Vec<Rows>,
    router_logits: Buffer,
    logits: Buffer,
    inputs: Inputs,
    /// The values between a gated network's halves, by slot.
    hidden: Rows,
    staged_hidden: Staged,
    assignment: Assignment,
    /// 0, 1, 2 and so on: the list of tokens for a product with consecutive rows.
    counting: Vec<u32>,
    caches: Vec<Cache>,
    parts: Parts,
    /// For each cache, its poolings.
    pooled: Vec<Vec<Pooled>>,
    /// The entries that an indexer chose.
    choices: Region<u64>,
}

impl<S: Simd> Cpu<S> {
    fn new(s: S, threads: usize, allocation: Allocation) -> Result<Cpu<S>, DeviceError> {
        let Allocation { layout, limits, kv, pages } = allocation;
        let sizes = Sizes::new(layout, limits);
        let workspace = |_| {
            let (results, panel, row) =
                (Region::new(sizes.results)?, Region::new(PANEL_BYTES)?, Region::new(sizes.row)?);
            let attention = attention::Scratch::new(sizes.attention)?;
            Ok(Workspace { results, panel, row, attention, compressed: compressed::Scratch::new(sizes.compressed)? })
        };
        let pool = Pool::new((0..threads).map(workspace).collect::<Result<_, _>>()?)
            .map_err(|error| DeviceError(format!("cannot start {threads} threads: {error}; lower --threads")))?;
        let buffer = |len: &usize| Ok(Rows { values: Region::new(*len)?, width: 0 });
        let [floats, bytes, long, words] = Form::ALL.map(|form| Staged::new(sizes.inputs[form as usize], form));
        Ok(Cpu {
            s,
            pool,
            batch: Batch::new(layout, limits.batch_tokens)?,
            buffers: sizes.buffers.iter().map(buffer).collect::<Result<_, _>>()?,
            router_logits: Buffer(layout.buffers.len()),
            logits: Buffer(layout.buffers.len() + 1),
            inputs: Inputs([floats?, bytes?, long?, words?]),
            hidden: buffer(&sizes.hidden)?,
            staged_hidden: Staged::new(Form::Floats.bytes_for(sizes.hidden), Form::Floats)?,
            assignment: Assignment::new(layout, limits.batch_tokens)?,
            counting: (0..sizes.counting as u32).collect(),
            caches: layout
                .attention
                .iter()
                .map(|layer| Cache::new(layer, kv, pages[layer.group]))
                .collect::<Result<_, _>>()?,
            parts: Parts::new(sizes.attention, threads)?,
            pooled: (layout.attention.iter())
                .map(|layer| layer.poolings().map(|pooling| Pooled::new(layer, pooling, allocation)).collect())
                .collect::<Result<_, _>>()?,
            choices: Region::new(sizes.compressed.choices(limits.batch_tokens, threads))?,
        })
    }
}

impl<S: Simd> Backend for Cpu<S> {
    fn begin(&mut self, chunks: &[Chunk]) {
        self.batch.set(chunks);
    }

    fn embed(&mut self, chunks: &[Chunk], table: &Matrix, scale: f32, out: Buffer) {
        self.buffers[out.0].width = table.cols();
        let (batch, out) = (&self.batch, &self.buffers[out.0]);
        self.pool.run(batch.rows().div_ceil(ROWS_PER_TASK), |task, _| {
            for row in task_rows(batch.rows(), task) {
                let (chunk, position) = batch.place(row);
                // SAFETY: each row belongs to one task.
                let values = unsafe { out.part(row, 0..out.width) };
                table.decode_row(0, chunks[chunk].tokens[position - chunks[chunk].start] as usize, values);
                rowwise::scale(values, scale);
            }
        });
    }

    fn norm(&mut self, x: Buffer, norm: &Norm, out: Output) {
        assert_ne!(x, out.buffer());
        self.buffers[out.buffer().0].width = self.buffers[x.0].width;
        let (s, rows, x, sums) = (self.s, self.batch.rows(), &self.buffers[x.0], &self.buffers[out.buffer().0]);
        self.pool.run(rows.div_ceil(ROWS_PER_TASK), |task, workspace| {
            vectorized!(s, {
                for row in task_rows(rows, task) {
                    let values = &mut workspace.row[..x.width];
                    values.copy_from_slice(x.row(row));
                    rowwise::normalize(s, values, Some(norm));
                    // SAFETY: each row belongs to one task.
                    let sum = unsafe { sums.part(row, 0..x.width) };
                    match out {
                        Output::Set(_) => sum.copy_from_slice(values),
                        Output::Add(_) => rowwise::add_scaled(sum, 1.0, values),
                    }
                }
            })
        });
    }

    fn project(&mut self, x: Input, targets: &[(&Linear, Output)]) {
        let rows = self.batch.rows();
        self.stage(x, 0..rows, targets.iter().map(|(linear, _)| &linear.weight));
        self.apply(rows, targets);
    }

    fn project_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer) {
        self.apply_by_head(x, stack, out);
    }

    fn store(&mut self, chunks: &[Chunk], cache: usize, keys: Buffer, values: Buffer) {
        self.store_heads(chunks, cache, keys, values);
    }

    fn attend(&mut self, chunks: &[Chunk], cache: usize, queries: Buffer, gate: Option<Buffer>, out: Buffer) {
        self.attend_heads(chunks, cache, queries, gate, out);
    }

    fn pool(&mut self, chunks: &[Chunk], cache: usize, pooling: usize, values_and_gates: [Buffer; 2]) {
        self.pool_tokens(chunks, cache, pooling, values_and_gates);
    }

    fn attend_compressed(&mut self, chunks: &[Chunk], cache: usize, queries: Buffer, index: [Buffer; 2], out: Buffer) {
        self.attend_entries(chunks, cache, queries, index, out);
    }

    fn collapse(&mut self, streams: Buffer, gates: Buffer, gating: &Gating, out: Buffer) {
        self.collapse_streams(streams, gates, gating, out);
    }

    fn expand(&mut self, x: Buffer, gates: Option<Buffer>, count: usize, streams: Buffer) {
        self.expand_streams(x, gates, count, streams);
    }

    fn feed_forward(&mut self, x: Input, network: &FeedForward, out: Output) {
        self.run_feed_forward(x, network, out);
    }

    fn keep_outputs(&mut self, chunks: &[Chunk], x: Buffer) {
        let (Rows { values, width }, mut kept) = (&mut self.buffers[x.0], 0);
        for (chunk, rows) in rows_of(chunks) {
            values.copy_within((rows.end - chunk.outputs) * *width..rows.end * *width, kept * *width);
            kept += chunk.outputs;
        }
    }

    fn logits(&mut self, x: Input, rows: Range<usize>, head: &Linear) -> Result<&mut [f32], DeviceError> {
        self.stage(x, rows.clone(), [&head.weight].into_iter());
        self.apply(rows.len(), &[(head, Output::Set(self.logits))]);
        Ok(&mut self.buffers[self.logits.0].values[..rows.len() * head.weight.rows()])
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) {
        self.caches
            .iter_mut()
            .filter(|cache| cache.attention.group == group)
            .for_each(|cache| cache.copy_page(from, to));
    }

    fn read(&mut self, x: Buffer) -> Result<&[f32], DeviceError> {
        let Rows { values, width } = &self.buffers[x.0];
        Ok(&values[..self.batch.rows() * width])
    }

    fn write(&mut self, x: Buffer, width: usize, rows: &[f32]) {
        self.buffers[x.0].width = width;
        self.buffers[x.0].values[..rows.len()].copy_from_slice(rows);
    }
}
