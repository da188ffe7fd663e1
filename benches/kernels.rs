//! Each kernel's speed, and its share of what the machine can do.
//!
//!     cargo bench --bench kernels -- [--tier avx2] [--threads N] [Q4_K ...] [attention] [verification]

use std::error::Error;
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use candor_kernels::cpu::{self, roofline};
use candor_kernels::{
    Allocation, Attention, Backend, BackendLayout, Buffer, CacheId, Chunk, Format, Input, KvCache, KvType, Limits,
    Linear, Matrix, Output, PAGE_TOKENS, PageId, Rope, RopeStyle, SynthRng, ThreadPool, Tier, default_threads,
};
use clap::Parser;

/// Weights and caches are this large, so that they come from memory and not from the last-level cache.
const STREAMED_BYTES: usize = 512 << 20;
const BATCH: usize = 512;
const ROWS: usize = 8192;
const DEPTH: usize = 4096;
const X: Buffer = Buffer(0);
const OUT: Buffer = Buffer(1);

#[derive(Parser)]
struct KernelArgs {
    #[arg(long, default_value_t = Tier::best())]
    tier: Tier,
    #[arg(long, default_value_t = default_threads())]
    threads: usize,
    /// The width of a row of weights
    #[arg(long, default_value_t = 2048)]
    cols: usize,
    /// The batch sizes to multiply with
    #[arg(long, value_delimiter = ',', default_value = "1,4,8,32,512")]
    tokens: Vec<usize>,
    /// Block formats, `attention` and `verification`; all by default
    only: Vec<String>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct KernelBench {
    args: KernelArgs,
    read_limit: f64,
}

fn main() -> Result<()> {
    let args = KernelArgs::parse();
    let read_limit =
        roofline::read_rate(args.tier, args.threads, &mapped(&[1; 4096])?).ok_or("cannot start the threads")?;
    println!("{}, {} threads; a mapped file is read at {:.1} GB/s", args.tier, args.threads, read_limit / 1e9);
    println!("{:34}{:>8}{:>9}{:>9}  share of the limit", "", "GB/s", "G MAC/s", "limit");
    let bench = KernelBench { args, read_limit };
    let is_named = |name: &str| bench.args.only.iter().any(|only| only.eq_ignore_ascii_case(name));
    let wanted = |name: &str| bench.args.only.is_empty() || is_named(name);
    for &format in Format::ALL.iter().filter(|format| wanted(&format!("{format:?}"))) {
        bench.matmul(format)?;
    }
    if wanted("verification") {
        let named = Vec::from_iter(Format::ALL.iter().copied().filter(|format| is_named(&format!("{format:?}"))));
        bench.verification(if named.is_empty() { &[Format::Q8_0, Format::Q4_K, Format::Q6_K] } else { &named })?;
    }
    for kv in [KvType::F16, KvType::BF16, KvType::Q8_0, KvType::Q4_0].into_iter().filter(|_| wanted("attention")) {
        for (heads, kv_heads, dim) in [(32, 8, 64), (16, 8, 128), (32, 4, 128)] {
            bench.attention(kv, heads, kv_heads, dim)?;
        }
    }
    Ok(())
}

/// A mapped file that repeats `pattern`, as a model's weights are mapped.
fn mapped(pattern: &[u8]) -> Result<Bytes> {
    let mut file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR"))?;
    file.write_all(&pattern.repeat(STREAMED_BYTES.div_ceil(pattern.len())))?;
    // SAFETY: the file has no name, so nothing else can change it.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&file)? }))
}

/// In seconds.
fn time_once(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// The best of five runs.
fn time(mut work: impl FnMut()) -> f64 {
    (0..5).map(|_| time_once(&mut work)).fold(f64::INFINITY, f64::min)
}

fn multiply(backend: &mut dyn Backend, matrices: &[Linear]) {
    matrices.iter().for_each(|matrix| backend.matmul(Input(X, None), &[(matrix, Output::Set(OUT))]));
}

impl KernelBench {
    fn backend(&self, heads: usize, caches: &[KvCache], kv: KvType) -> Result<Box<dyn Backend>> {
        let buffers = vec![ROWS.max(self.args.cols); 2];
        let layout = &BackendLayout { buffers, heads, caches: caches.to_vec(), ..BackendLayout::default() };
        let limits = Limits { batch_tokens: BATCH, logit_rows: 1, sequences: 1, snapshots: 0, draft_tokens: 0 };
        let allocation = Allocation { layout, limits, kv, pages: &[DEPTH / PAGE_TOKENS] };
        Ok(cpu::backend(self.args.tier, &ThreadPool::new(self.args.threads)?, allocation)?)
    }

    fn multiply_limit(&self, format: Format) -> Result<f64> {
        Ok(roofline::multiply_rate(self.args.tier, self.args.threads, format).ok_or("cannot start the threads")?)
    }

    fn report(&self, what: String, bytes: usize, multiplies: usize, multiply_limit: f64, seconds: f64) {
        let (read, multiplied) = (bytes as f64 / seconds, multiplies as f64 / seconds);
        let shares = [(read / self.read_limit, "memory"), (multiplied / multiply_limit, "arithmetic")];
        let (share, of) = shares[usize::from(shares[1].0 > shares[0].0)];
        let [read, multiplied, limit] = [read, multiplied, multiply_limit].map(|rate| rate / 1e9);
        println!("{what:34}{read:8.1}{multiplied:9.0}{limit:9.0}  {:3.0}% of {of}", 100.0 * share);
    }

    fn matrices(&self, format: Format) -> Result<Vec<Linear>> {
        let (cols, size) = (self.args.cols, format.bytes_for(ROWS * self.args.cols));
        let file = mapped(&SynthRng(1).blocks(format, ROWS * cols, 0.02))?;
        let matrix = |start| Linear::from(Matrix::new(format, [1, ROWS, cols], file.slice(start..start + size)));
        Ok((0..file.len()).step_by(size).map(matrix).collect())
    }

    fn begin(&self, backend: &mut dyn Backend, count: usize) -> Result<()> {
        let tokens = &[0; BATCH][..count];
        backend.begin(&[Chunk { sequence: 0, tokens, start: 0, block_tables: &[], outputs: 0, drafts: 0 }])?;
        backend.write(X, self.args.cols, &SynthRng(2).values(count * self.args.cols));
        Ok(())
    }

    fn matmul(&self, format: Format) -> Result<()> {
        let (matrices, limit) = (self.matrices(format)?, self.multiply_limit(format)?);
        let mut backend = self.backend(0, &[], KvType::F16)?;
        for &tokens in self.args.tokens.iter().filter(|tokens| **tokens <= BATCH) {
            self.begin(&mut *backend, tokens)?;
            let matrices = &matrices[..matrices.len().min(2048 / tokens / 2)];
            let (seconds, weights) =
                (time(|| multiply(&mut *backend, matrices)), matrices.len() * ROWS * self.args.cols);
            self.report(format!("{format:?} x {tokens}"), format.bytes_for(weights), weights * tokens, limit, seconds);
        }
        Ok(())
    }

    /// The time that each size of batch takes, over that of one token. The sizes take turns, so that a busy spell on
    /// the machine falls on them all.
    fn verification(&self, formats: &[Format]) -> Result<()> {
        let sizes = Vec::from_iter((1..=17).chain([20, 21, 32]));
        println!("{:8}{}", "rows", String::from_iter(sizes.iter().map(|rows| format!("{rows:5}"))));
        let mut backend = self.backend(0, &[], KvType::F16)?;
        for &format in formats {
            let (matrices, mut best) = (self.matrices(format)?, vec![f64::INFINITY; sizes.len()]);
            for nth in (0..9).flat_map(|_| 0..sizes.len()) {
                self.begin(&mut *backend, sizes[nth])?;
                best[nth] = best[nth].min(time_once(|| multiply(&mut *backend, &matrices)));
            }
            let costs = String::from_iter(best.iter().map(|seconds| format!("{:5.2}", seconds / best[0])));
            println!("{:8}{costs}", format!("{format:?}"));
        }
        Ok(())
    }

    fn attention(&self, kv: KvType, heads: usize, kv_heads: usize, dim: usize) -> Result<()> {
        let rope =
            Arc::new(Rope { frequencies: vec![0.01; dim / 2], magnitude: 1.0, style: RopeStyle::Neox, first: 0 });
        let (attention, cache) =
            (Attention::plain(heads, dim), |id| KvCache::plain(CacheId(id), kv_heads, dim, rope.clone()));
        let layer_bytes = cache(0).page_bytes(kv) * DEPTH / PAGE_TOKENS;
        let layers = STREAMED_BYTES / layer_bytes;
        let caches: Vec<_> = (0..layers).map(cache).collect();
        let mut backend = self.backend(heads, &caches, kv)?;
        let block_tables = &[(0..(DEPTH / PAGE_TOKENS) as u32).map(PageId).collect()];
        let chunk = |start, tokens| {
            [Chunk { sequence: 0, tokens: &[0; BATCH][..tokens], start, block_tables, outputs: 0, drafts: 0 }]
        };
        backend.write(X, kv_heads * dim, &SynthRng(3).values(BATCH * kv_heads * dim));
        for chunks in (0..DEPTH).step_by(BATCH).map(|start| chunk(start, BATCH)) {
            backend.begin(&chunks)?;
            caches.iter().for_each(|cache| backend.store_kv(cache, X, X));
        }
        for (tokens, layers) in [(1, layers), (BATCH, 1)] {
            let chunks = chunk(DEPTH - tokens, tokens);
            backend.begin(&chunks)?;
            backend.write(X, heads * dim, &SynthRng(4).values(tokens * heads * dim));
            let seconds = time(|| {
                caches[..layers].iter().for_each(|cache| backend.attend(&chunks, &attention, cache, X, None, OUT))
            });
            let multiplies = layers * tokens * (DEPTH - tokens / 2) * heads * 2 * dim;
            let what = format!("attention {heads}/{kv_heads}/{dim} {kv} x {tokens}");
            self.report(what, layers * layer_bytes, multiplies, self.multiply_limit(Format::F32)?, seconds);
        }
        Ok(())
    }
}
