//! The flags that say which model runs, where, and with what window, and their resolution into a plan.

use std::error::Error;

use bytesize::ByteSize;
use candor_kernels::{KvType, Limits, Tier, default_threads};
use candor_models::gguf::Gguf;
use candor_models::source::{self, Resolved};
use candor_models::tokenizer::Tokenizer;
use candor_models::{Device, ModelError, RopeOverrides, RopeScaling, Setup, Spec};
use clap::builder::RangedU64ValueParser;

use super::gpus::{Gpus, log_offload};
use crate::plan::{Card, Context, GpuLayers, Memory, Needs, Placement, Plan, Refusal, Request, Run, Source};

/// The most tokens in one forward pass. The CPU kernels gain nothing from more.
const BATCH_TOKENS: usize = 512;
/// The same on a GPU, which decodes each matrix once for a pass.
const GPU_BATCH_TOKENS: usize = 1024;

/// The window that `--gpu-layers auto` leaves room for, if no flag asks for one.
const GPU_WINDOW: usize = 4096;

/// The most rows of logits that exist at once.
const LOGIT_ROWS: usize = 32;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// A GGUF file or any shard of one, a folder of safetensors, hf:ORG/REPO[:QUANT], or ollama:NAME[:TAG]
    #[arg(short, long)]
    model: String,
    /// Use only the cached files of a hub model
    #[arg(long)]
    offline: bool,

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
    /// The most memory that the process may use on each device that holds layers, weights included, such as 24GiB
    #[arg(long, help_heading = "Window", value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
    /// Plan for this much available memory instead of measuring it
    #[arg(long, help_heading = "Window", value_name = "SIZE")]
    assume_memory: Option<ByteSize>,
    /// Let weights that do not fit stay on disk and be read as they are used, which is slow
    #[arg(long, help_heading = "Window")]
    page_weights: bool,

    /// Where the model runs. auto takes the GPUs if there are any that work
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

/// Everything that is decided before the model is loaded.
pub(super) struct Planned {
    pub source: Resolved,
    pub file: Gguf,
    pub spec: Spec,
    pub plan: Plan,
    pub setup: Setup,
}

impl Args {
    /// On a GPU this checks the kernels and loads the weights, in order to measure what is left.
    pub fn plan(&self) -> Result<Planned, Box<dyn Error>> {
        self.decide(true)
    }

    /// The plan without any loading. Its setup is not for use.
    pub fn estimate(&self) -> Result<Planned, Box<dyn Error>> {
        self.decide(false)
    }

    fn decide(&self, measure: bool) -> Result<Planned, Box<dyn Error>> {
        if self.device == DeviceChoice::Cuda && self.gpu_layers == GpuLayers::Last(0) {
            return Err("--device cuda and --gpu-layers 0 contradict each other; drop one of them".into());
        }
        if self.page_weights && self.memory_limit.is_some() {
            return Err(
                "--page-weights cannot keep to --memory-limit, because the kernel decides which mapped weights \
                        stay in memory; drop --memory-limit and limit the process's cgroup instead"
                    .into(),
            );
        }
        let source = source::resolve(&self.model, self.offline)?;
        let assumed = self.assume_memory.map(|size| Memory { bytes: size.0, source: Source::AssumeMemory });
        let host = Memory::measure().or_else(|refusal| assumed.ok_or(refusal))?;
        let file = Gguf::open(&source.path)?;
        let spec = Spec::read(&file, &self.rope())?;
        spec.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));

        let (threads, tier) = (self.threads.unwrap_or_else(default_threads), self.cpu_tier.unwrap_or_else(Tier::best));
        let context = super::window::requested(self.ctx, source.stored.as_ref())?;
        let vocabulary_bytes = Tokenizer::resident_bytes(file.metadata());
        let planner = Planner { args: self, spec: &spec, context, host, threads, vocabulary_bytes };
        let (gpus, runs, why) = match planner.offload(measure)? {
            Ok((gpus, runs)) => (gpus, runs, String::new()),
            Err(cause) if self.device == DeviceChoice::Cuda => {
                return Err(format!("--device cuda: {cause}. To run without a GPU, use --device cpu").into());
            }
            Err(cause) => (Gpus::default(), Vec::new(), cause),
        };
        let request = planner.request(&gpus.cards, runs);
        let plan = request.decide()?;

        let (Needs { cpu_layers, runs, limits, .. }, layers) = (request.needs, spec.layer_count());
        let (model, cpu) = (
            format!("{}: {}, {layers} layers", source.name, spec.architecture()),
            format!("threads={threads} tier={tier}"),
        );
        match (cpu_layers, self.gpu_layers) {
            (_, GpuLayers::Last(1..)) if runs.is_empty() => {
                tracing::warn!("{model}, on the CPU in spite of --gpu-layers ({why}), {cpu}");
            }
            _ if runs.is_empty() => tracing::info!("{model}, on the CPU ({why}), {cpu}"),
            (0, _) => tracing::info!("{model}, all on GPU"),
            (_, GpuLayers::Last(count)) => {
                tracing::info!("{model}, the first {cpu_layers} on the CPU (--gpu-layers {count}), {cpu}");
            }
            (_, GpuLayers::Auto) => tracing::warn!(
                "{model}, the first {cpu_layers} on the CPU (GPU memory holds no more beside a cache of {} tokens), {cpu}",
                planner.required(context)
            ),
        }
        if measure && !runs.is_empty() {
            log_offload(&plan, layers);
        }
        let setup = Setup {
            devices: [vec![(Device::Cpu { threads, tier }, cpu_layers)], gpus.devices(&runs)].concat(),
            kv: self.kv_type,
            limits,
            pages: plan.layout.groups.iter().map(|group| group.pages).collect(),
        };
        Ok(Planned { source, file, spec, plan, setup })
    }

    /// Whether `--assume-memory` makes the plan count on memory that the host does not have.
    pub fn assumes_too_much(&self) -> bool {
        self.assume_memory.is_some() && Memory::measure().is_ok_and(|real| self.reading(real).bytes > real.bytes)
    }

    /// What the flags make of the memory of a device that holds layers.
    fn reading(&self, measured: Memory) -> Memory {
        let assumed = self.assume_memory.map(|size| Memory { bytes: size.0, source: Source::AssumeMemory });
        assumed.unwrap_or(measured).capped(self.memory_limit.map(|size| size.0), Source::MemoryLimit)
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
}

/// Turns the flags and a model into requests for a plan.
struct Planner<'a> {
    args: &'a Args,
    spec: &'a Spec,
    context: Context,
    /// Measured before a GPU has taken any of it.
    host: Memory,
    threads: usize,
    vocabulary_bytes: u64,
}

/// The flags that a remedy may change.
#[derive(Clone, Copy)]
struct Choices {
    context: Context,
    gpu_layers: GpuLayers,
    kv: KvType,
    sequences: usize,
    page_weights: bool,
}

impl Choices {
    fn limits(self, on_gpu: bool) -> Limits {
        let batch_tokens = if on_gpu { GPU_BATCH_TOKENS } else { BATCH_TOKENS };
        Limits { batch_tokens, logit_rows: LOGIT_ROWS, sequences: self.sequences }
    }
}

/// The cards and their runs, or else why the model does not go on any.
type Offload = Result<(Gpus, Vec<Run>), String>;

impl Planner<'_> {
    fn chosen(&self) -> Choices {
        let Args { gpu_layers, kv_type: kv, parallel: sequences, page_weights, .. } = *self.args;
        Choices { context: self.context, gpu_layers, kv, sequences, page_weights }
    }

    /// The window that layers must leave room for on a GPU.
    fn required(&self, context: Context) -> usize {
        let tokens = match context {
            Context::Auto => self.args.min_ctx.unwrap_or(GPU_WINDOW),
            Context::Max => usize::MAX,
            Context::Exactly(tokens) => tokens,
        };
        tokens.min(self.spec.trained_context())
    }

    fn place(&self, cards: &[Card], choices: Choices) -> Vec<Run> {
        let (limits, required) = (choices.limits(true), self.required(choices.context));
        let wanted = if choices.context == Context::Auto { self.spec.trained_context() } else { required };
        let share = &|layers| self.spec.gpu_share(layers, choices.kv, limits);
        Placement { cards, layers: self.spec.layer_count(), share, limits }.place(choices.gpu_layers, required, wanted)
    }

    fn offload(&self, measure: bool) -> Result<Offload, Refusal> {
        let (args, chosen) = (self.args, self.chosen());
        let mut gpus = match (args.device, args.gpu_layers) {
            (DeviceChoice::Cpu, _) => return Ok(Err("--device cpu".into())),
            (_, GpuLayers::Last(0)) => return Ok(Err("--gpu-layers 0".into())),
            _ => match Gpus::find(|memory| args.reading(memory)) {
                Ok(gpus) => gpus,
                Err(_) if !measure && args.device == DeviceChoice::Cuda && args.assume_memory.is_some() => {
                    Gpus::assumed(args.reading(Memory { bytes: 0, source: Source::Driver }))
                }
                Err(error) => return Ok(Err(error.to_string())),
            },
        };
        let mut runs = self.place(&gpus.cards, chosen);
        if measure {
            let failed = |error: ModelError| {
                if args.device == DeviceChoice::Auto {
                    tracing::warn!("falling back to the CPU: {error}");
                }
                Ok(Err(error.to_string()))
            };
            if let Err(error) = gpus.check(&runs, self.spec, chosen.kv) {
                return failed(error);
            }
            // The warm-up adds to the overhead, which now and then takes the room of a layer.
            let (limits, required) = (chosen.limits(true), self.required(self.context));
            for _ in 0..2 {
                runs = self.place(&gpus.cards, chosen);
                if !runs.is_empty() {
                    self.request(&gpus.cards, runs.clone()).decide()?;
                }
                if let Err(error) = gpus.rehearse(&mut runs, self.spec, chosen.kv, limits) {
                    return failed(error);
                }
                if runs.iter().all(|run| run.holds(required, limits)) || args.gpu_layers != GpuLayers::Auto {
                    break;
                }
            }
        }
        let required = self.required(self.context);
        Ok(match runs.is_empty() {
            true => Err(format!("no GPU has room for one layer and a cache of {required} tokens")),
            false => Ok((gpus, runs)),
        })
    }

    fn needs(&self, choices: Choices, runs: Vec<Run>) -> Needs {
        let Self { spec, threads, vocabulary_bytes, .. } = *self;
        let (limits, page_weights) = (choices.limits(!runs.is_empty()), choices.page_weights);
        let cpu_layers = runs.first().map_or(spec.layer_count(), |run| run.layers.start);
        let host = spec.cpu_share(cpu_layers, choices.kv, limits, threads);
        Needs { host, cpu_layers, runs, vocabulary_bytes, logits: spec.vocab(), threads, limits, page_weights }
    }

    fn request(&self, cards: &[Card], runs: Vec<Run>) -> Request {
        let (args, chosen) = (self.args, self.chosen());
        let needs = self.needs(chosen, runs);
        let with = |choices| self.needs(choices, self.place(cards, choices));
        let slides = needs.host.groups.iter().any(|group| group.paging.window.is_some());
        let whole_window = if self.context == Context::Auto { Context::Max } else { self.context };
        let fewer = self.place(cards, Choices { context: whole_window, gpu_layers: GpuLayers::Auto, ..chosen });
        let fewer: usize = fewer.iter().map(|run| run.layers.len()).sum();
        let alternatives = [
            ("--kv-type q8_0".into(), true, Choices { kv: KvType::Q8_0, ..chosen }),
            ("--parallel 1".into(), slides, Choices { sequences: 1, ..chosen }),
            ("--page-weights".into(), args.memory_limit.is_none(), Choices { page_weights: true, ..chosen }),
            (
                "--gpu-layers auto".into(),
                args.gpu_layers != GpuLayers::Auto,
                Choices { gpu_layers: GpuLayers::Auto, ..chosen },
            ),
            (format!("--gpu-layers {fewer}"), fewer > 0, Choices { gpu_layers: GpuLayers::Last(fewer), ..chosen }),
        ];
        let offered = alternatives.into_iter().filter(|(_, offered, _)| *offered);
        // The memory flags are about the devices that hold layers.
        let holds_layers = needs.cpu_layers > 0 || cards.iter().any(|card| card.memory.source == Source::Shared);
        Request {
            context: self.context,
            min_context: args.min_ctx,
            trained: self.spec.trained_context(),
            memory: if holds_layers { args.reading(self.host) } else { self.host },
            kv: chosen.kv,
            alternatives: offered.map(|(flags, _, choices)| (flags, with(choices))).collect(),
            automatic: (self.context != Context::Auto).then(|| with(Choices { context: Context::Auto, ..chosen })),
            needs,
            rope: self.spec.rope().to_vec(),
        }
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
