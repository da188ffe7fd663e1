//! The flags that say which model runs, where, and with what window, and their resolution into a plan.

use std::error::Error;

use bytesize::ByteSize;
use candor_kernels::{KvType, Limits, Tier, default_threads};
use candor_models::gguf::Gguf;
use candor_models::source::{self, Resolved};
use candor_models::tokenizer::Tokenizer;
use candor_models::{Device, ModelError, RopeOverrides, RopeScaling, Setup, Spec};
use clap::builder::RangedU64ValueParser;

use crate::plan::{Context, Memory, Needs, Plan, Refusal, Request, Source};

/// The most tokens in one forward pass. The CPU kernels gain nothing from more.
const BATCH_TOKENS: usize = 512;

/// The most rows of logits that exist at once.
const LOGIT_ROWS: usize = 32;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// A GGUF file or any shard of one, a folder of safetensors, hf:ORG/REPO[:QUANT], or ollama:NAME[:TAG]
    #[arg(short, long)]
    model: String,

    /// The window: auto (the trained window, or what fits), max (the trained window), or tokens, such as 32k
    /// [default: auto]
    #[arg(long, help_heading = "Window", value_name = "N", value_parser = context)]
    ctx: Option<Context>,
    /// Refuse to start with a smaller window than this
    #[arg(long, help_heading = "Window", value_name = "N", value_parser = tokens)]
    min_ctx: Option<usize>,
    /// How the cache stores keys and values: f16, or q8_0 in about half the memory
    #[arg(long, help_heading = "Window", default_value = "f16", value_name = "TYPE")]
    kv_type: KvType,
    /// How many requests run at once. Each may use the whole window
    #[arg(long, help_heading = "Window", default_value_t = 4, value_name = "N", value_parser = from_one_to(256))]
    parallel: usize,
    /// The most memory that the process may use, weights included, such as 24GiB
    #[arg(long, help_heading = "Window", value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
    /// Plan for this much available memory instead of measuring it
    #[arg(long, help_heading = "Window", value_name = "SIZE")]
    assume_memory: Option<ByteSize>,
    /// Let weights that do not fit stay on disk and be read as they are used, which is slow
    #[arg(long, help_heading = "Window")]
    page_weights: bool,

    /// Where the model runs
    #[arg(long, help_heading = "Hardware", default_value = "auto")]
    device: DeviceChoice,
    /// How many layers run on GPUs, counted from the last: a number, all, or auto (as many as fit)
    #[arg(long, help_heading = "Hardware", default_value = "auto", value_name = "N", value_parser = gpu_layers)]
    #[arg(allow_negative_numbers = true)]
    gpu_layers: GpuLayers,
    /// Compute threads [default: the physical cores that the process may use]
    #[arg(long, help_heading = "Hardware", value_name = "N", value_parser = from_one_to(1024))]
    threads: Option<usize>,
    /// The instruction set of the CPU kernels [default: the best that this CPU has]
    #[arg(long, help_heading = "Hardware", value_name = "TIER")]
    cpu_tier: Option<Tier>,

    /// Replace the file's scaling: none, linear or yarn
    #[arg(long, help_heading = "RoPE", value_name = "TYPE")]
    rope_scaling: Option<RopeScaling>,
    /// The factor by which scaling extends the window
    #[arg(long, help_heading = "RoPE", value_name = "S")]
    rope_scale: Option<f64>,
    /// The window that the model had before scaling
    #[arg(long, help_heading = "RoPE", value_name = "L", value_parser = tokens)]
    yarn_orig_ctx: Option<usize>,
    /// Replace the file's frequency base
    #[arg(long, help_heading = "RoPE", value_name = "BASE")]
    rope_freq_base: Option<f64>,
    /// Replace the factor by which YaRN multiplies queries and keys
    #[arg(long, help_heading = "RoPE", value_name = "M")]
    rope_magnitude: Option<f64>,
    /// Warn about RoPE keys that are not understood, instead of refusing the file
    #[arg(long, help_heading = "RoPE")]
    allow_unknown_rope_keys: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq)]
enum GpuLayers {
    Auto,
    /// A number above the model's layers means all of them.
    Last(usize),
}

/// Everything that is decided before a weight is read.
pub(super) struct Planned {
    pub source: Resolved,
    pub file: Gguf,
    pub spec: Spec,
    pub plan: Plan,
    pub setup: Setup,
}

impl Args {
    pub fn plan(&self) -> Result<Planned, Box<dyn Error>> {
        if self.device == DeviceChoice::Cuda {
            return Err("--device cuda: this build has no CUDA back end; use --device cpu".into());
        }
        if matches!(self.gpu_layers, GpuLayers::Last(1..)) {
            tracing::warn!("--gpu-layers has no effect: no GPU is in use");
        }
        if self.page_weights && self.memory_limit.is_some() {
            return Err(
                "--page-weights cannot keep to --memory-limit, because the kernel decides which mapped weights \
                        stay in memory; drop --memory-limit and limit the process's cgroup instead"
                    .into(),
            );
        }
        let source = source::resolve(&self.model)?;
        let memory = self.memory()?;
        let file = Gguf::open(&source.path)?;
        let spec = Spec::read(&file, &self.rope())?;
        spec.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));

        let (threads, tier) = (self.threads.unwrap_or_else(default_threads), self.cpu_tier.unwrap_or_else(Tier::best));
        let context = super::window::requested(self.ctx, source.stored.as_ref())?;
        let request = Request { context, ..self.request(&file, &spec, memory, threads)? };
        let plan = request.decide()?;
        let why =
            if self.device == DeviceChoice::Auto { " (--device auto: this build has no GPU back end)" } else { "" };
        tracing::info!(
            "{}: {}, {} layers, on the CPU{why}, threads={threads} tier={tier}",
            source.name,
            spec.architecture(),
            spec.layer_count()
        );
        let setup = Setup {
            device: Device::Cpu { threads, tier },
            kv: self.kv_type,
            limits: request.needs.limits,
            pages: plan.layout.groups.iter().map(|group| group.pages).collect(),
        };
        Ok(Planned { source, file, spec, plan, setup })
    }

    /// Whether `--assume-memory` makes the plan count on memory that this machine does not have.
    pub fn assumes_too_much(&self) -> bool {
        self.assume_memory.is_some()
            && matches!((self.memory(), Memory::measure()), (Ok(assumed), Ok(real)) if assumed.bytes > real.bytes)
    }

    fn memory(&self) -> Result<Memory, Refusal> {
        let memory = match self.assume_memory {
            Some(size) => Memory { bytes: size.0, source: Source::AssumeMemory },
            None => Memory::measure()?,
        };
        Ok(memory.capped(self.memory_limit.map(|size| size.0), Source::MemoryLimit))
    }

    fn rope(&self) -> RopeOverrides {
        RopeOverrides {
            scaling: self.rope_scaling,
            scale: self.rope_scale,
            original_context: self.yarn_orig_ctx,
            base: self.rope_freq_base,
            magnitude: self.rope_magnitude,
            allow_unknown_keys: self.allow_unknown_rope_keys,
        }
    }

    fn request(&self, file: &Gguf, spec: &Spec, memory: Memory, threads: usize) -> Result<Request, ModelError> {
        let vocabulary_bytes = Tokenizer::resident_bytes(file.metadata());
        let needs = |kv, sequences, page_weights| -> Result<Needs, ModelError> {
            let limits = Limits { batch_tokens: BATCH_TOKENS, logit_rows: LOGIT_ROWS, sequences };
            Ok(Needs {
                weights_bytes: spec.weights_bytes(),
                scratch_bytes: spec.scratch_bytes(limits, threads),
                vocabulary_bytes,
                logits: spec.vocab(),
                threads,
                groups: spec.cache_groups(kv)?,
                limits,
                page_weights,
            })
        };
        let Self { kv_type, parallel, page_weights, .. } = *self;
        let chosen = needs(kv_type, parallel, page_weights)?;
        let slides = chosen.groups.iter().any(|group| group.window.is_some());
        let alternatives = [
            ("--kv-type q8_0", true, needs(KvType::Q8_0, parallel, page_weights)),
            ("--parallel 1", slides, needs(kv_type, 1, page_weights)),
            ("--page-weights", self.memory_limit.is_none(), needs(kv_type, parallel, true)),
        ];
        Ok(Request {
            context: Context::Auto,
            min_context: self.min_ctx,
            trained: spec.trained_context(),
            memory,
            kv: kv_type,
            needs: chosen,
            alternatives: (alternatives.into_iter())
                .filter_map(|(flags, offered, needs)| Some((flags, needs.ok().filter(|_| offered)?)))
                .collect(),
            rope: spec.rope().to_vec(),
        })
    }
}

pub(super) fn from_one_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

pub(super) fn tokens(text: &str) -> Result<usize, &'static str> {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let count = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    count.ok_or("expected a number of tokens, such as 8192 or 32k")
}

pub(super) fn context(text: &str) -> Result<Context, &'static str> {
    match (text, tokens(text)) {
        ("auto", _) => Ok(Context::Auto),
        ("max", _) | (_, Ok(0)) => Ok(Context::Max),
        (_, Ok(1)) => Err("a window needs at least 2 tokens: one of prompt and one of reply"),
        (_, Ok(tokens)) => Ok(Context::Exactly(tokens)),
        (_, Err(_)) => Err("expected auto, max, or a number of tokens such as 8192 or 32k"),
    }
}

/// The negative numbers are llama-server's spellings.
fn gpu_layers(text: &str) -> Result<GpuLayers, &'static str> {
    match text {
        "auto" | "-1" => Ok(GpuLayers::Auto),
        "all" | "-2" => Ok(GpuLayers::Last(usize::MAX)),
        _ => text.parse().map(GpuLayers::Last).map_err(|_| "expected auto, all, or a number of layers"),
    }
}
