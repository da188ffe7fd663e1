//! The outcome: a plan with each device's arithmetic, or a refusal with the arithmetic of the device that is short.

use std::fmt;

use bytesize::ByteSize;
use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::{Embedder, RopeReport};
use serde::Serialize;

use super::cost::DevicePlan;
use super::inputs::{Context, DraftFacts, LayerKinds, Planner};
use super::placement::{Offload, Placement, largest, pages};
use super::planner::{Obstacle, Solution};
use crate::engine::PoolSizes;

/// The most snapshots for each running request, beyond the secured ones.
const SPARE_SNAPSHOTS: usize = 3;

/// The decision, in the shape that `plan --json` and `GET /v1/context` give it.
#[derive(Clone, Serialize)]
pub(crate) struct Plan {
    pub window: usize,
    pub trained: usize,
    pub limited_by: LimitedBy,
    pub(super) kv: KvPlan,
    /// The cards that hold layers, in the order of those, and last the host.
    pub devices: Vec<DevicePlan>,
    pub(super) rope: Vec<RopeReport>,
    pub(super) draft: Option<DraftFacts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedder: Option<Embedder>,
    pub(super) remedies: Vec<String>,
    #[serde(skip)]
    pub(super) layer_kinds: LayerKinds,
    #[serde(skip)]
    pub offloads: Vec<Offload>,
    /// How many layers left the cards to make room for the window.
    #[serde(skip)]
    pub moved_layers: usize,
    #[serde(skip)]
    pub host_experts: HostExpertsPlan,
    #[serde(skip)]
    pub pool_sizes: PoolSizes,
    #[serde(skip)]
    pub limits: Limits,
    /// The most tokens of prompts in a step that running replies wait for.
    #[serde(skip)]
    pub prefill_beside_decodes: usize,
    /// The tokens to which an encoder's pass is filled with whole inputs.
    #[serde(skip)]
    pub packed_tokens: Option<usize>,
    /// What the bodies of requests and their replies may take together.
    #[serde(skip)]
    pub request_bytes: u64,
    /// The part of that which is in the host's reserve.
    #[serde(skip)]
    pub(super) reserved_request_bytes: u64,
}

/// The experts that are on the host although their layers are on cards.
#[derive(Clone)]
pub(crate) struct HostExpertsPlan {
    pub layers: Vec<usize>,
    pub(super) bytes: u64,
    /// How many of the layers no flag named. Their experts left the cards to make room for the window.
    pub moved: usize,
    pub(super) moved_bytes: u64,
    /// The fewest tokens in a batch for which they are streamed to the cards.
    pub(super) streaming_rows: usize,
}

impl Plan {
    pub(crate) fn host(&self) -> &DevicePlan {
        &self.devices[self.offloads.len()]
    }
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
pub(super) struct KvPlan {
    #[serde(rename = "type")]
    pub kind: String,
    pub bytes_per_token: u64,
    pub pool_tokens: usize,
    /// Of recurrent state, for each running request and each snapshot.
    pub state_bytes: u64,
    pub snapshots: usize,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(transparent)]
    Flags(Obstacle),
    #[error("{cause}.\n  {}", remedies.join("\n  "))]
    Memory { cause: String, remedies: Vec<String> },
}

impl Planner<'_> {
    pub(crate) fn decide(&self) -> Result<Plan, Refusal> {
        let solution @ Solution { window, split } = self.solve().map_err(|obstacle| self.refusal(obstacle))?;
        // What the window leaves goes first to snapshots, on no more cards than it needs, and then to the pool.
        let placement = self.place(split, window);
        let spare = largest(SPARE_SNAPSHOTS * self.flags.parallel, |spare| {
            self.with_spare_snapshots(spare).fits(&placement, window, pages(window))
        });
        Ok(self.with_spare_snapshots(spare).plan(solution, self.remedies(solution)))
    }

    fn plan(&self, Solution { window, split }: Solution, remedies: Vec<String>) -> Plan {
        let (placement, offloaded) = (self.place(split, window), split.offloaded > 0);
        let pool_pages = largest(self.most_pages(window), |pages| self.fits(&placement, window, pages));
        let limits = self.limits_with(offloaded, pool_pages);
        let (offloads, mut devices) = (placement.offloads(), self.cost(&placement, window, pool_pages));
        let host_experts = self.host_experts_plan(&offloads);
        for &layer in &self.model.expert_layers {
            let with_layer = devices.iter().position(|device| device.layers.contains(&layer));
            let holder = with_layer.filter(|_| !host_experts.layers.contains(&layer)).unwrap_or(offloads.len());
            devices[holder].experts.push(layer);
        }
        let pool_tokens = pool_pages.saturating_mul(PAGE_TOKENS).min(window.saturating_mul(limits.sequences));
        Plan {
            window,
            trained: self.trained(),
            limited_by: match self.flags.context {
                Context::Exactly(_) => LimitedBy::Flag,
                _ if window == self.trained() => LimitedBy::Model,
                _ => LimitedBy::Memory,
            },
            kv: KvPlan {
                kind: self.flags.kv.to_string(),
                bytes_per_token: self.bytes_per_token(),
                pool_tokens,
                state_bytes: self.slot_bytes(),
                snapshots: limits.snapshots,
            },
            rope: self.model.rope.clone(),
            draft: self.model.draft.clone(),
            embedder: self.model.embedder,
            remedies,
            layer_kinds: self.model.layer_kinds,
            moved_layers: self.fixed_split().map_or(self.model.layers - split.offloaded, |_| 0),
            host_experts,
            pool_sizes: PoolSizes::new(pool_pages, self.groups().iter().map(|group| group.policy), limits),
            limits,
            prefill_beside_decodes: self.prefill_beside_decodes(split),
            packed_tokens: self.is_encoder().then(|| self.limits(offloaded).batch_tokens),
            request_bytes: self.request_bytes(&devices[offloads.len()], window),
            reserved_request_bytes: self.reserved_for_requests(window),
            devices,
            offloads,
        }
    }

    fn host_experts_plan(&self, offloads: &[Offload]) -> HostExpertsPlan {
        let layers: Vec<_> = offloads.iter().flat_map(|offload| offload.stage.host_experts.clone()).collect();
        let moved: Vec<_> = layers.iter().copied().filter(|layer| !self.flags.experts.contains_key(layer)).collect();
        let [bytes, moved_bytes] = [&layers, &moved].map(|layers| self.expert_bytes(self.host.device, layers));
        HostExpertsPlan { layers, bytes, moved: moved.len(), moved_bytes, streaming_rows: self.streaming_rows() }
    }

    /// The cards that the plan would use, or that its refusal would be about.
    pub(crate) fn cards_needed(&self) -> Vec<usize> {
        let runs = match self.solve() {
            Ok(Solution { window, split }) => self.place(split, window).runs,
            Err(Obstacle::Memory) => self.nearest_placement().runs,
            Err(_) => Vec::new(),
        };
        runs.into_iter().map(|(card, _)| card).collect()
    }

    /// The placement that comes nearest to running the required window.
    fn nearest_placement(&self) -> Placement {
        self.place(self.fixed_split().unwrap_or_else(|| self.splits(self.required())[0]), self.required())
    }

    fn refusal(&self, obstacle: Obstacle) -> Refusal {
        let cause = match obstacle {
            Obstacle::AboveTrained { .. } | Obstacle::BelowFloor { .. } | Obstacle::PartsTiedLayers { .. } => {
                return Refusal::Flags(obstacle);
            }
            Obstacle::NoRoomOnCards(_) => format!("{obstacle}. To run without a GPU, use --device cpu"),
            Obstacle::Memory => format!("{obstacle} for {}", self.shortage()),
        };
        Refusal::Memory { cause, remedies: self.ways_to_start() }
    }

    /// What does not fit, and the arithmetic of the device where it does not.
    fn shortage(&self) -> String {
        let (required, placement) = (self.required(), self.nearest_placement());
        let devices = self.cost(&placement, required, pages(required));
        let device = devices.iter().find(|device| !device.fits()).unwrap_or(&devices[0]);
        let what = match self.flags.context {
            _ if device.weights_bytes > device.available_bytes => "the weights alone".into(),
            Context::Auto if required <= PAGE_TOKENS => "even the smallest window".into(),
            Context::Auto => format!("--min-ctx {required}"),
            Context::Max => format!("--ctx max, the trained window of {required} tokens"),
            Context::Exactly(_) => format!("--ctx {required}"),
        };
        let place = if placement.runs.is_empty() { String::new() } else { format!(" on {}", device.name) };
        let state = match device.state_bytes {
            0 => String::new(),
            bytes => format!(" + recurrent state {}", size(bytes)),
        };
        format!(
            "{what}{place}: weights {} + cache for {required} tokens {}{state} + scratch {} + reserve {} = {}, but {} is available {}",
            size(device.weights_bytes),
            size(device.kv_bytes - device.state_bytes),
            size(device.scratch_bytes),
            size(device.reserve_bytes),
            size(device.total_bytes()),
            size(device.available_bytes),
            device.measured_by,
        )
    }
}

pub(crate) fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes).display().iec())
}
