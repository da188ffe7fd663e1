//! Decides the context window, and which device runs which layers.
//!
//! A [`Planner`] holds all that the decision depends on: the [`PlanFlags`], the [`ModelFacts`] and the devices.
//! [`Planner::decide`] is a pure function from those to a [`Plan`], or to a [`Refusal`] that shows the arithmetic.
//! `planner` has the rules for the window, `split` chooses the layers and experts that stay on the host, `placement`
//! shares the rest among cards, and `cost` adds up a device's memory. `remedies` runs the same planner under other
//! flags, so a remedy gives the window that it names.

mod claims;
mod cost;
mod decision;
mod inputs;
mod placement;
mod planner;
mod remedies;
mod split;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use claims::Claim;
pub(crate) use decision::{LimitedBy, Plan, Refusal, size};
pub(crate) use inputs::{
    Context, DraftFacts, ExpertsOn, GpuLayers, LayerKinds, ModelFacts, PlanFlags, Planner, USUAL_PARALLEL,
};
