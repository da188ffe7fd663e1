//! Changes that would give a larger window, or more layers or experts on the cards.
//!
//! Each is found by solving the plan again with that change made, so what it says is what following it does.

use std::fmt::Write;

use candor_kernels::KvType;

use super::inputs::{Context, ExpertsOn, GpuLayers, Planner};
use super::placement::largest;
use super::planner::Solution;
use super::split::Split;
use crate::engine::Speculation;

/// A window is given up for speed in these steps: to a half and to an eighth.
const SMALLER_BY: [usize; 2] = [2, 8];
/// More than any machine has.
const MOST_MIB: usize = 1 << 40;

/// The planner as it would be after a change, and the change in words: flags, unless no flag can make it.
#[derive(Clone)]
struct Change<'a> {
    words: Vec<String>,
    planner: Planner<'a>,
}

impl<'a> Change<'a> {
    fn and(mut self, words: impl Into<String>, make: impl FnOnce(&mut Planner<'a>)) -> Self {
        self.words.push(words.into());
        make(&mut self.planner);
        self
    }

    fn window(self, window: usize) -> Self {
        self.and(format!("--ctx {window}"), |planner| planner.flags.context = Context::Exactly(window))
    }

    fn automatic_window(self) -> Self {
        match self.planner.flags.context {
            Context::Auto => self,
            _ => self.and("--ctx auto", |planner| planner.flags.context = Context::Auto),
        }
    }

    /// Also lowers `--min-ctx`, if that is what stands in the way.
    fn any_window(self) -> Self {
        let change = self.automatic_window();
        let mut without_floor = change.planner.clone();
        without_floor.flags.min_context = None;
        match (change.planner.solve(), without_floor.solve()) {
            (Err(_), Ok(Solution { window, .. })) => {
                change.and(format!("--min-ctx {window}"), |planner| planner.flags.min_context = Some(window))
            }
            _ => change,
        }
    }

    fn automatic_layers(self) -> Self {
        match self.planner.fixed_split() {
            Some(Split { offloaded: 1.., .. }) => {
                self.and("--gpu-layers auto", |planner| planner.flags.gpu_layers = GpuLayers::Auto)
            }
            _ => self,
        }
    }

    /// Beside a number of layers, moves the fewest experts that secure the window, or else all.
    fn fewer_experts(self) -> Self {
        let planner = &self.planner;
        let Some(Split { offloaded, .. }) = planner.fixed_split() else { return self };
        let all = Split { offloaded, n_cpu_moe: planner.model.layers };
        let split = planner.fewest_experts_moved(offloaded, planner.secured()).unwrap_or(all);
        if planner.rank(split) == planner.rank(Split::of_layers(offloaded)) {
            return self;
        }
        self.and(format!("--n-cpu-moe {}", split.n_cpu_moe), |planner| {
            let on_cpu = planner.cpu_experts(split);
            planner.flags.experts.extend(on_cpu.into_iter().map(|layer| (layer, ExpertsOn::Cpu)));
        })
    }

    fn solved(self) -> Option<(Self, Solution)> {
        let solution = self.planner.solve().ok().filter(|_| !self.words.is_empty())?;
        Some((self, solution))
    }
}

impl<'a> Planner<'a> {
    /// Remedies for a plan that has `now`: ways to a larger window, ways to more speed, and the memory that gives both.
    pub(super) fn remedies(&self, now: Solution) -> Vec<String> {
        let better = |(change, then): &(Change, Solution)| {
            (then.window, change.planner.rank(then.split)) > (now.window, self.rank(now.split))
        };
        let automatic = self.unchanged().automatic_window().solved().filter(|(_, then)| then.window > now.window);
        let mut found = Vec::from_iter(automatic);
        found.extend(self.savings().into_iter().filter_map(Change::solved).filter(better));
        if !matches!(self.flags.context, Context::Exactly(_)) {
            found.extend(self.widest().filter(|(_, then)| then.window > now.window));
        }
        found.extend(self.faster(now));
        if now.window < self.wanted() {
            found.extend(self.more_memory(self.wanted()));
        }
        self.in_words(found, Some(now))
    }

    /// Remedies for flags that memory does not allow.
    pub(super) fn ways_to_start(&self) -> Vec<String> {
        let lowered = self.unchanged().any_window().solved();
        let least = lowered.as_ref().map_or(0, |(_, then)| then.window);
        let mut found = Vec::from_iter(lowered);
        for saving in self.savings() {
            let with_less = || saving.clone().any_window().solved().filter(|(_, then)| then.window > least);
            found.extend(saving.clone().solved().or_else(with_less));
        }
        if self.lacks_card() {
            found.extend(self.faster(Solution { window: self.secured(), split: Split::of_layers(0) }));
        }
        found.extend([self.required(), self.wanted()].into_iter().filter_map(|goal| self.more_memory(goal)));
        let is_too_large = found.is_empty() || (least == 0 && !self.lacks_card());
        let smaller = is_too_large.then(|| "a smaller model or quantization would need less".to_owned());
        smaller.into_iter().chain(self.in_words(found, None)).collect()
    }

    fn unchanged(&self) -> Change<'a> {
        Change { words: Vec::new(), planner: self.clone() }
    }

    /// Flags that spend less memory, or other memory.
    fn savings(&self) -> Vec<Change<'a>> {
        let size = |kv: KvType| kv.keys.tile_bytes() + kv.values.tile_bytes();
        let with = |kv: KvType| self.unchanged().and(format!("--kv-type {kv}"), |planner| planner.flags.kv = kv);
        // A coarser cache is offered only if it gives more than the one before.
        let (mut changes, mut best) = (Vec::new(), None);
        for change in [KvType::Q8_0, KvType::Q8_0_Q4_0, KvType::Q4_0]
            .into_iter()
            .filter(|kv| size(*kv) < size(self.flags.kv))
            .map(with)
        {
            let result = change.planner.solve().ok().map(|then| (then.window, change.planner.rank(then.split)));
            changes.extend((result.is_none() || result > best).then_some(change));
            best = result;
        }
        if self.slot_bytes() > 0 || self.groups().iter().any(|group| group.policy.window.is_some()) {
            changes.push(self.unchanged().and("--parallel 1", |planner| planner.flags.parallel = 1));
        }
        if self.model.draft.is_some() {
            changes
                .push(self.unchanged().and("--spec-type none", |planner| planner.flags.speculation = Speculation::OFF));
        }
        if self.flags.memory_limit.is_none() {
            changes.push(self.unchanged().and("--page-weights", |planner| planner.flags.page_weights = true));
        }
        changes.extend([self.unchanged().fewer_experts(), self.unchanged().automatic_layers()]);
        changes
    }

    /// The largest window that can be asked for by number.
    fn widest(&self) -> Option<(Change<'a>, Solution)> {
        let change = self.unchanged().automatic_layers();
        let window = change.planner.largest_split_window(self.model.scaled);
        change.window(window).solved()
    }

    /// Smaller windows with which more layers or experts stay on the cards.
    fn faster(&self, now: Solution) -> Vec<(Change<'a>, Solution)> {
        if self.fixed_split().is_some() {
            return Vec::new();
        }
        let smaller = SMALLER_BY.map(|share| (now.window / share).max(self.floor()));
        let splits = smaller.into_iter().map(|window| self.splits(window)[0]);
        let faster = splits.filter(|&split| self.rank(split) > self.rank(now.split));
        let windows = faster.map(|split| self.largest_window(split, now.window));
        let found = windows.filter(|&window| window > 1).filter_map(|window| self.unchanged().window(window).solved());
        found.collect()
    }

    /// The least memory that gives a window of `goal`, of the first kind that can: what the limit allows, what the
    /// devices that `--assume-memory` describes have, or what the host has.
    fn more_memory(&self, goal: usize) -> Option<(Change<'a>, Solution)> {
        let kinds = [Self::with_limit, Self::with_device_memory, Self::with_host_memory];
        kinds.into_iter().find_map(|with| {
            let solved = |mib: usize| with(self, mib as u64)?.solved().filter(|(_, then)| then.window >= goal);
            solved(MOST_MIB)?;
            solved(largest(MOST_MIB, |mib| solved(mib).is_none()) + 1)
        })
    }

    fn with_limit(&self, mib: u64) -> Option<Change<'a>> {
        self.flags.memory_limit.map(|_| self.allowing(self.unchanged(), mib))
    }

    fn with_device_memory(&self, mib: u64) -> Option<Change<'a>> {
        if self.flags.assume_memory.is_some() {
            let flag = format!("--assume-memory {mib}MiB");
            let change = self.unchanged().and(flag, |planner| planner.flags.assume_memory = Some(mib << 20));
            return Some(self.allowing(change, mib));
        }
        let change = self.unchanged().and(format!("{mib} MiB free on each card"), |planner| {
            planner.cards.iter_mut().for_each(|card| card.measured.bytes = mib << 20);
        });
        self.has_discrete_card().then(|| self.allowing(change, mib))
    }

    fn with_host_memory(&self, mib: u64) -> Option<Change<'a>> {
        let change = match self.flags.assume_host_memory {
            Some(_) => self.unchanged().and(format!("--assume-host-memory {mib}MiB"), |planner| {
                planner.flags.assume_host_memory = Some(mib << 20);
            }),
            None => self.unchanged().and(format!("{mib} MiB of available memory"), |planner| {
                planner.host.measured.bytes = mib << 20;
            }),
        };
        Some(self.allowing(change, mib))
    }

    /// Raises `--memory-limit` to `mib`, if it is lower.
    fn allowing(&self, change: Change<'a>, mib: u64) -> Change<'a> {
        if self.flags.memory_limit.is_none_or(|limit| limit >= mib << 20) {
            return change;
        }
        let joint = if change.words.first().is_some_and(|words| !words.starts_with("--")) { "and " } else { "" };
        change.and(format!("{joint}--memory-limit {mib}MiB"), |planner| planner.flags.memory_limit = Some(mib << 20))
    }

    /// A change that moves layers or experts says so, since that is its price or its gain.
    fn in_words(&self, found: Vec<(Change, Solution)>, now: Option<Solution>) -> Vec<String> {
        let (mut remedies, layers) = (Vec::new(), self.model.layers);
        for (change, Solution { window, split }) in found {
            let mut remedy = format!("{} would give a window of {window}", change.words.join(" "));
            if !self.cards.is_empty() && now.is_none_or(|now| self.rank(now.split) != change.planner.rank(split)) {
                _ = write!(remedy, ", with {} of {layers} layers on GPU", split.offloaded);
                if let experts @ 1.. = change.planner.host_expert_count(split) {
                    _ = write!(remedy, " and the experts of {experts} on the CPU");
                }
            }
            if !remedies.contains(&remedy) {
                remedies.push(remedy);
            }
        }
        remedies
    }
}
