//! The flags that say which model runs, where, and with what window.

use std::error::Error;

use bytesize::ByteSize;
use candor_kernels::{KvType, Tier};
use candor_models::gguf::Gguf;
use candor_models::source::{self, Resolved};
use candor_models::tokenizer::Tokenizer;
use candor_models::{RopeOverrides, RopeScaling, Spec};
use clap::builder::RangedU64ValueParser;
use tracing::subscriber::NoSubscriber;

use super::embedding::EmbeddingArgs;
use super::experts::{ExpertArgs, ExpertRules};
use super::hardware::Hardware;
use super::key_override::KeyOverride;
use super::speculation::{DraftReading, Opener, SpeculationArgs, WITHOUT_LAYER};
use super::window::{self, Asked, context, tokens};
use crate::device::Readings;
use crate::engine::Speculation;
use crate::plan::{Context, GpuLayers, PlanFlags, USUAL_PARALLEL};
use crate::supervisor::Budget;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct ModelArgs {
    /// A GGUF file or any shard of one, a folder of safetensors, hf:ORG/REPO[@REVISION][:QUANT], or ollama:NAME[:TAG]
    #[arg(short, long, required = true)]
    pub model: Option<String>,
    /// A supervisor's, in place of a measurement.
    #[arg(skip)]
    pub readings: Option<Readings>,
    /// Use only the cached files of a hub model
    #[arg(long)]
    offline: bool,
    /// Give a key of the file another value, such as llama.context_length=int:8192. May be repeated
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_delimiter = ',', value_parser = KeyOverride::parse)]
    override_kv: Vec<KeyOverride>,

    /// The window: auto (the trained window, or what fits), max (the trained window), or tokens, such as 32k
    /// [default: auto]
    #[arg(long, help_heading = "Window", value_name = "N", value_parser = context)]
    ctx: Option<Context>,
    /// llama-server's name for it
    #[arg(short, long, hide = true, overrides_with = "ctx", value_parser = context)]
    ctx_size: Option<Context>,
    /// Refuse to start with a smaller window than this
    #[arg(long, help_heading = "Window", value_name = "N", value_parser = tokens)]
    min_ctx: Option<usize>,
    /// How the cache stores keys and values: f16, bf16, q8_0 in about half the memory, or q4_0 in about a quarter.
    /// KEYS/VALUES, such as q8_0/q4_0, gives each its own
    #[arg(long, help_heading = "Window", default_value = "f16", value_name = "TYPE")]
    kv_type: KvType,
    /// How many requests run at once. Each may use the whole window [default: 4]
    #[arg(long, help_heading = "Window", value_name = "N", value_parser = from_one_to(256))]
    parallel: Option<usize>,
    /// The most memory that the process may use on each device that holds layers, weights included, such as 24GiB
    #[arg(long, help_heading = "Window", value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
    /// Plan for this much available memory instead of measuring it. With a GPU, it is each card's
    #[arg(long, help_heading = "Window", value_name = "SIZE")]
    assume_memory: Option<ByteSize>,
    /// Plan for this much available memory on the host, apart from the cards
    #[arg(long, help_heading = "Window", value_name = "SIZE")]
    assume_host_memory: Option<ByteSize>,
    /// Let weights that do not fit stay on disk and be read as they are used, which is slow
    #[arg(long, help_heading = "Window")]
    page_weights: bool,

    /// Where the model runs: auto (the GPUs, if there are any that work), cpu, cuda, or cards such as CUDA0,CUDA2
    #[arg(long, help_heading = "Hardware", default_value = "auto", value_parser = device)]
    pub device: DeviceKind,
    /// How many layers run on GPUs, counted from the last: a number, all, or auto (as many as fit beside the
    /// window)
    #[arg(long, help_heading = "Hardware", default_value = "auto", value_name = "N", value_parser = gpu_layers)]
    #[arg(allow_negative_numbers = true)]
    gpu_layers: GpuLayers,
    #[command(flatten)]
    experts: ExpertArgs,
    /// Compute threads [default: the physical cores that the process may use]
    #[arg(long, help_heading = "Hardware", value_name = "N", value_parser = from_one_to(1024))]
    pub threads: Option<usize>,
    /// The instruction set of the CPU kernels [default: the best that this CPU has]
    #[arg(long, help_heading = "Hardware", value_name = "TIER")]
    pub cpu_tier: Option<Tier>,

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
    /// Multiply that factor by this
    #[arg(long, help_heading = "RoPE", value_name = "X")]
    yarn_attn_factor: Option<f64>,
    /// Replace the rotations above which YaRN leaves a frequency alone
    #[arg(long, help_heading = "RoPE", value_name = "X")]
    yarn_beta_fast: Option<f64>,
    /// Replace the rotations below which it scales one in full
    #[arg(long, help_heading = "RoPE", value_name = "X")]
    yarn_beta_slow: Option<f64>,
    /// Replace the weight of YaRN's ramp, from 0 to 1
    #[arg(long, help_heading = "RoPE", value_name = "X")]
    yarn_ext_factor: Option<f64>,
    /// Warn about RoPE keys that are not understood, instead of refusing the file
    #[arg(long, help_heading = "RoPE")]
    allow_unknown_rope_keys: bool,

    #[command(flatten)]
    embedding: EmbeddingArgs,
}

#[derive(Clone)]
pub(super) enum DeviceKind {
    Auto,
    Cpu,
    /// The cards of these names, or without any, all.
    Cuda(Vec<String>),
}

/// A model whose header has been read, and what the flags ask of it.
pub(super) struct ModelFile {
    pub source: Resolved,
    pub gguf: Gguf,
    /// The file of the spec's draft, if that is another.
    pub draft: Option<Gguf>,
    pub spec: Spec,
    pub flags: PlanFlags,
    pub expert_rules: ExpertRules,
}

impl ModelFile {
    fn warn(&self) {
        self.spec.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}

impl ModelArgs {
    /// Only `serve` may be without one, and then it loads none itself.
    fn source(&self) -> &str {
        self.model.as_deref().unwrap_or_default()
    }

    pub fn budget(&self) -> Budget {
        let [limit, assumed, assumed_host] =
            [self.memory_limit, self.assume_memory, self.assume_host_memory].map(|size| size.map(|size| size.0));
        let uses_cards = !matches!(self.device, DeviceKind::Cpu) && self.gpu_layers != GpuLayers::Last(0);
        Budget { limit, assumed, assumed_host, uses_cards }
    }

    /// The model, without the weights if they have yet to be downloaded.
    pub fn preview(&self, speculation: &SpeculationArgs) -> Result<ModelFile, Box<dyn Error>> {
        let (source, asked) = self.resolve()?;
        let file = self.read(source.preview()?, source, asked).inspect(ModelFile::warn)?;
        self.with_draft(file, Some(speculation), Resolved::preview)
    }

    /// For the commands that measure the model alone.
    pub fn open(&self) -> Result<ModelFile, Box<dyn Error>> {
        let file = self.open_with(None)?;
        if file.spec.embedder().is_some() {
            return Err(format!(
                "{} is an embedding model, and this command is for those that write text",
                self.source()
            )
            .into());
        }
        Ok(file)
    }

    /// A model on the hub is downloaded only once its header has shown that it would run.
    pub fn open_with(&self, speculation: Option<&SpeculationArgs>) -> Result<ModelFile, Box<dyn Error>> {
        let (mut source, asked) = self.resolve()?;
        if let Some(outline) = source.outline()? {
            let trial = || -> Result<Resolved, Box<dyn Error>> {
                let file = self.with_draft(self.read(outline, source, asked)?, speculation, Resolved::preview)?;
                Tokenizer::new(file.gguf.metadata())?;
                Hardware::estimate(self, &file)?;
                Ok(file.source)
            };
            // What it has to say is said again of the real file.
            source = tracing::subscriber::with_default(NoSubscriber::default(), trial)?;
        }
        self.with_draft(self.read(source.open()?, source, asked).inspect(ModelFile::warn)?, speculation, Resolved::open)
    }

    fn with_draft(
        &self,
        mut file: ModelFile,
        speculation: Option<&SpeculationArgs>,
        open: Opener,
    ) -> Result<ModelFile, Box<dyn Error>> {
        let reading =
            DraftReading { open, offline: self.offline, model: self.source(), rope: self.rope(file.flags.context) };
        let Some(speculation) = speculation.filter(|_| file.spec.embedder().is_none()) else { return Ok(file) };
        speculation.apply(&mut file, &reading)?;
        // A window that was asked for comes before a prediction layer that was not.
        let fails =
            || tracing::subscriber::with_default(NoSubscriber::default(), || Hardware::estimate(self, &file).is_err());
        if speculation.is_default() && file.spec.draft().is_some() && file.flags.context != Context::Auto && fails() {
            tracing::warn!("{WITHOUT_LAYER}: the window does not fit beside it");
            file.spec.remove_draft();
            file.draft = None;
        }
        Ok(file)
    }

    fn resolve(&self) -> Result<(Resolved, Asked), Box<dyn Error>> {
        if matches!(self.device, DeviceKind::Cuda(_)) && self.gpu_layers == GpuLayers::Last(0) {
            return Err("--device cuda and --gpu-layers 0 contradict each other; drop one of them".into());
        }
        if self.page_weights && self.memory_limit.is_some() {
            return Err("--page-weights cannot keep to --memory-limit, because the kernel decides which mapped \
                        weights stay in memory; drop --memory-limit and limit the process's cgroup instead"
                .into());
        }
        let source = source::resolve(self.source(), self.offline)?;
        let flag = self.ctx.or(self.ctx_size).map(|context| Asked {
            context,
            is_total: self.ctx.is_none(),
            is_ollamas: false,
        });
        let asked = window::requested(flag, source.stored.as_ref())?;
        Ok((source, asked))
    }

    fn read(&self, mut gguf: Gguf, source: Resolved, asked: Asked) -> Result<ModelFile, Box<dyn Error>> {
        self.override_kv.iter().for_each(|key| key.apply(gguf.metadata_mut()));
        self.embedding.apply(gguf.metadata_mut());
        let (mut context, mut spec) = (asked.context, Spec::read(&gguf, &self.rope(asked.context))?);
        if let Some(share) = self.parallel.and_then(|slots| asked.share(slots, spec.scaled_context())) {
            (context, spec) = (share, Spec::read(&gguf, &self.rope(share))?);
        }
        self.embedding.check(&spec)?;
        if spec.embedder().is_some() || self.readings.is_some() {
            context = asked.within(spec.scaled_context()).unwrap_or(context);
        }
        let expert_rules = self.experts.resolve(gguf.tensors().iter().map(|tensor| tensor.name.as_str()))?;
        let flags = PlanFlags {
            context,
            min_context: self.min_ctx,
            gpu_layers: self.gpu_layers,
            experts: expert_rules.placed(),
            needs_card: matches!(self.device, DeviceKind::Cuda(_)),
            kv: self.kv_type,
            parallel: self.parallel.unwrap_or(USUAL_PARALLEL),
            speculation: Speculation::OFF,
            page_weights: self.page_weights,
            has_neighbours: self.readings.is_some(),
            has_small_pool: self.readings.is_some() && self.parallel.is_none(),
            memory_limit: self.memory_limit.map(|size| size.0),
            assume_memory: self.assume_memory.map(|size| size.0),
            assume_host_memory: self.assume_host_memory.map(|size| size.0),
        };
        Ok(ModelFile { source, gguf, draft: None, spec, flags, expert_rules })
    }

    fn rope(&self, context: Context) -> RopeOverrides {
        RopeOverrides {
            scaling: self.rope_scaling,
            scale: self.rope_scale,
            original_context: self.yarn_orig_ctx,
            base: self.rope_freq_base,
            magnitude: self.rope_magnitude,
            attn_factor: self.yarn_attn_factor,
            beta_fast: self.yarn_beta_fast,
            beta_slow: self.yarn_beta_slow,
            ext_factor: self.yarn_ext_factor,
            window: if let Context::Exactly(tokens) = context { Some(tokens) } else { None },
            allow_unknown_keys: self.allow_unknown_rope_keys,
        }
    }
}

pub(super) fn from_one_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// `none` is llama-server's word.
fn device(text: &str) -> Result<DeviceKind, &'static str> {
    let names = Vec::from_iter(text.split(',').map(|name| name.trim().to_uppercase()));
    let is_card = |name: &String| name.strip_prefix("CUDA").is_some_and(|number| number.parse::<u8>().is_ok());
    match text {
        "auto" => Ok(DeviceKind::Auto),
        "cpu" | "none" => Ok(DeviceKind::Cpu),
        "cuda" => Ok(DeviceKind::Cuda(Vec::new())),
        _ if names.iter().all(is_card) => Ok(DeviceKind::Cuda(names)),
        _ => Err("expected auto, cpu, cuda, or cards such as CUDA0,CUDA1"),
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
