//! Decides the context window.
//!
//! [`Memory`] is a measurement, [`Needs`] is what the model costs, and a [`Request`] is what the flags ask for.
//! [`Request::decide`] is a pure function from those to a [`Plan`], or to a [`Refusal`] that shows the arithmetic.
//! With GPUs, a [`Placement`] first settles which layers each [`Card`] holds.

mod budget;
mod memory;
mod placement;
mod table;
#[cfg(test)]
mod tests;

use std::fmt;

use candor_kernels::{KvType, PAGE_TOKENS};
use candor_models::RopeReport;
use serde::Serialize;

use crate::engine::Layout;
pub(crate) use budget::Needs;
pub(crate) use memory::{Memory, Source};
pub(crate) use placement::{Card, GpuLayers, Placement, Run};
use table::size;

/// The decision, in the shape that `plan --json` and `GET /v1/context` give it.
#[derive(Clone, Serialize)]
pub(crate) struct Plan {
    pub window: usize,
    pub trained: usize,
    pub limited_by: LimitedBy,
    kv: Kv,
    pub devices: Vec<Device>,
    rope: Vec<RopeReport>,
    remedies: Vec<String>,
    #[serde(skip)]
    pub layout: Layout,
    /// What the bodies of requests and their replies may take together.
    #[serde(skip)]
    pub request_bytes: u64,
    /// Weights that do not fit and will be read from disk as they are used.
    #[serde(skip)]
    paged_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LimitedBy {
    Model,
    Memory,
    Flag,
}

impl fmt::Display for LimitedBy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Serialize)]
struct Kv {
    #[serde(rename = "type")]
    kind: String,
    bytes_per_token: u64,
    pool_tokens: usize,
}

/// Where one device's memory goes.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Device {
    pub name: String,
    pub layers: Vec<usize>,
    measured_by: Source,
    available_bytes: u64,
    pub weights_bytes: u64,
    pub scratch_bytes: u64,
    reserve_bytes: u64,
    reserve_is_estimate: bool,
    pub kv_bytes: u64,
}

/// The value of `--ctx`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Context {
    Auto,
    Max,
    Exactly(usize),
}

/// Everything that the decision depends on.
pub(crate) struct Request {
    pub context: Context,
    pub min_context: Option<usize>,
    pub trained: usize,
    /// The host's.
    pub memory: Memory,
    pub kv: KvType,
    pub needs: Needs,
    /// Flags that could be added, and what the model would need then.
    pub alternatives: Vec<(String, Needs)>,
    /// What it would need under `--ctx auto`, if its layers might be placed otherwise then.
    pub automatic: Option<Needs>,
    pub rope: Vec<RopeReport>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("cannot measure the available memory ({0}); state it with --assume-memory")]
    Unmeasured(sysinfo::Error),
    #[error(
        "{flag} {tokens} is above the model's trained window of {trained} tokens. Ask for {trained} or less, or extend \
         the model with --rope-scaling yarn --rope-scale S --yarn-orig-ctx L, which makes its trained window S x L"
    )]
    AboveTrained { flag: &'static str, tokens: usize, trained: usize },
    #[error("--ctx {tokens} is below --min-ctx {floor}; change one of them")]
    BelowFloor { tokens: usize, floor: usize },
    #[error("not enough memory for {what}: {arithmetic}.\n  {}", remedies.join("\n  "))]
    Memory { what: String, arithmetic: String, remedies: Vec<String> },
}

impl Request {
    pub(crate) fn decide(&self) -> Result<Plan, Refusal> {
        let Self { trained, memory, ref needs, .. } = *self;
        let (wanted, floor) = (self.wanted(), self.min_context.unwrap_or(1));
        for (flag, tokens) in [("--ctx", wanted), ("--min-ctx", floor)] {
            if tokens > trained {
                return Err(Refusal::AboveTrained { flag, tokens, trained });
            }
        }
        if wanted < floor {
            return Err(Refusal::BelowFloor { tokens: wanted, floor });
        }

        let window = needs.largest_window(memory, wanted);
        let required = if self.context == Context::Auto { floor } else { wanted };
        if window < required {
            return Err(self.shortage(required, window));
        }
        let (limited_by, remedies) = match self.context {
            Context::Exactly(_) => (LimitedBy::Flag, self.without_context_flag(window).into_iter().collect()),
            _ if window == trained => (LimitedBy::Model, Vec::new()),
            _ => (LimitedBy::Memory, self.memory_remedies(window, trained)),
        };
        let pool_pages = needs.largest_pool(memory, window);
        let devices = needs.cost(memory, window, pool_pages);
        let host = &devices[needs.runs.len()];
        let pool_tokens = pool_pages.saturating_mul(PAGE_TOKENS).min(window.saturating_mul(needs.limits.sequences));
        Ok(Plan {
            window,
            trained,
            limited_by,
            kv: Kv { kind: self.kv.to_string(), bytes_per_token: needs.bytes_per_token(), pool_tokens },
            paged_bytes: needs.host.weights_bytes - host.weights_bytes,
            request_bytes: needs.request_bytes(host, window),
            devices,
            rope: self.rope.clone(),
            remedies,
            layout: needs.layout(pool_pages),
        })
    }

    fn wanted(&self) -> usize {
        match self.context {
            Context::Auto | Context::Max => self.trained,
            Context::Exactly(tokens) => tokens,
        }
    }

    fn automatic_window(&self) -> usize {
        self.automatic.as_ref().unwrap_or(&self.needs).largest_window(self.memory, self.trained)
    }

    /// What `--ctx auto` would give, if that is more than `window`.
    fn without_context_flag(&self, window: usize) -> Option<String> {
        let auto = self.automatic_window();
        (auto > window).then(|| format!("--ctx auto would give a window of {auto}"))
    }

    /// Ways to a window above `window`. The last is the memory that `goal` takes.
    fn memory_remedies(&self, window: usize, goal: usize) -> Vec<String> {
        let mut remedies: Vec<String> = (self.alternatives.iter())
            .map(|(flags, needs)| (flags, needs.largest_window(self.memory, self.wanted())))
            .filter(|&(_, larger)| larger > window)
            .map(|(flags, larger)| format!("{flags} would give a window of {larger}"))
            .collect();
        remedies.push(self.more_memory(goal));
        remedies
    }

    fn more_memory(&self, goal: usize) -> String {
        let needed = self.needs.memory_for(self.memory.source, goal).div_ceil(1 << 20);
        if !self.needs.runs.is_empty() {
            let short = self.needs.least_cost(self.memory, goal).into_iter().filter(|device| !device.fits());
            let on_device = |device: Device| match device.measured_by {
                Source::Shared => None,
                _ if device.is_gpu() => {
                    Some(format!("{} MiB on {}", device.total_bytes().div_ceil(1 << 20), device.name))
                }
                _ => Some(format!("{needed} MiB on the host")),
            };
            let needed = short.filter_map(on_device).collect::<Vec<_>>().join(" and ");
            return format!("with the layers placed as they are, {needed} would give a window of {goal}");
        }
        match self.memory.source {
            Source::MemoryLimit => {
                format!("--memory-limit {needed}MiB, if that much is free, would give a window of {goal}")
            }
            _ => format!("{needed} MiB of available memory would give a window of {goal}"),
        }
    }

    /// The refusal of a `required` window when only `window` fits.
    fn shortage(&self, required: usize, window: usize) -> Refusal {
        let goal = required.div_ceil(PAGE_TOKENS).saturating_mul(PAGE_TOKENS).min(self.wanted());
        let devices = self.needs.least_cost(self.memory, goal);
        let device = devices.iter().find(|device| !device.fits()).unwrap_or(&devices[0]);
        let what = match self.context {
            _ if device.weights_bytes > device.available_bytes => "the weights alone".into(),
            _ if window == 0 => "even the smallest window".into(),
            Context::Auto => format!("--min-ctx {required}"),
            Context::Max => format!("--ctx max, the trained window of {required} tokens"),
            Context::Exactly(_) => format!("--ctx {required}"),
        };
        let what = if self.needs.runs.is_empty() { what } else { format!("{what} on {}", device.name) };
        let arithmetic = format!(
            "weights {} + cache for {goal} tokens {} + scratch {} + reserve {} = {}, but {} is available {}",
            size(device.weights_bytes),
            size(device.kv_bytes),
            size(device.scratch_bytes),
            size(device.reserve_bytes),
            size(device.total_bytes()),
            size(device.available_bytes),
            device.measured_by,
        );
        let mut remedies = self.memory_remedies(window, goal);
        let first = match (window, self.context) {
            (0, _) => "a smaller model or quantization would need less".into(),
            (_, Context::Auto) => format!("a lower --min-ctx would give a window of {window}"),
            _ => format!("--ctx auto would give a window of {}", self.automatic_window()),
        };
        remedies.insert(0, first);
        if goal < self.wanted() {
            remedies.push(self.more_memory(self.wanted()));
        }
        Refusal::Memory { what, arithmetic, remedies }
    }
}
