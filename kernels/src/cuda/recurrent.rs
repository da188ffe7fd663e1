//! The recurrent mixers' operations, and the slots that hold their states.

use std::sync::Arc;

use super::driver::{CudaContext, DeviceBuffer, DevicePtr, LaunchConfig};
use super::modules::Module;
use super::queue::{arguments, int, parameters};
use super::state::CudaState;
use crate::error::{Result, fail};
use crate::recurrent::{L2_EPSILON, SlotLayout};
use crate::{Allocation, Buffer, CausalConv, DeltaRule, Output, RecurrentState, StateSlot};

/// These two are those of `recurrent.cu`.
const WIDEST_KEY: usize = 128;
const BLOCK_COLUMNS: usize = 16;

parameters! {
    struct StateParams {
        first_slot: DevicePtr,
        slot_floats: i64,
    }

    struct ConvParams {
        weight: DevicePtr,
        bias: DevicePtr,
        channels: i32,
        kernel: i32,
        silu: i64,
    }

    struct DeltaParams {
        a: DevicePtr,
        dt_bias: DevicePtr,
        key_heads: i32,
        key_dim: i32,
        value_heads: i32,
        value_dim: i32,
        tiled: i32,
        epsilon: f32,
    }
}

pub(super) struct CudaSlots {
    layout: SlotLayout,
    floats: DeviceBuffer,
}

impl CudaSlots {
    pub fn new(context: &Arc<CudaContext>, Allocation { layout, limits, .. }: Allocation) -> Result<CudaSlots> {
        let layout = SlotLayout::new(&layout.states, limits);
        Ok(CudaSlots {
            floats: DeviceBuffer::new(context, layout.slots * layout.slot_floats * size_of::<f32>())?,
            layout,
        })
    }

    fn params(&self, state: RecurrentState) -> Result<StateParams> {
        let first_slot = self.floats.start.after::<f32>(self.layout.offset(state)?);
        Ok(StateParams { first_slot, slot_floats: self.layout.slot_floats as i64 })
    }
}

pub(super) fn check_width(rule: &DeltaRule) -> Result<()> {
    if rule.key_dim > WIDEST_KEY {
        fail!("recurrent heads with keys of {} are too wide for the GPU's kernels", rule.key_dim);
    }
    Ok(())
}

impl CudaState {
    pub(super) fn copy_state(&mut self, from: StateSlot, to: StateSlot) -> Result<()> {
        let CudaSlots { layout, floats } = &self.slots;
        let (from, to) = (layout.slot(from)?, layout.slot(to)?);
        if from == to {
            return Ok(());
        }
        self.queue.flush()?;
        let [from, to] = [from, to].map(|slot| floats.start.after::<f32>(slot.start));
        self.weights.gpu().context().copy(from, to, layout.slot_floats * size_of::<f32>())
    }

    pub(super) fn causal_conv(&mut self, conv: &CausalConv, x: Buffer) -> Result<()> {
        let params = ConvParams {
            weight: self.weights.vector(Some(&conv.weight))?,
            bias: self.weights.vector(conv.bias.as_ref())?,
            channels: int(conv.channels()),
            kernel: int(conv.kernel),
            silu: conv.silu.into(),
        };
        let (chunks, state, x) = (self.table.view(0).chunks, self.slots.params(conv.state())?, self.source(x).0);
        let config = LaunchConfig::new([conv.channels().div_ceil(64), self.batch.chunks().len(), 1], 64);
        self.queue.launch(Module::Recurrent, "causal_conv", config, arguments![chunks, state, params, x])
    }

    pub(super) fn delta_rule(&mut self, rule: &DeltaRule, inputs: [Buffer; 4], out: Buffer) -> Result<()> {
        check_width(rule)?;
        let (heads, dim) = (rule.value_heads(), rule.value_dim());
        let params = DeltaParams {
            a: self.weights.vector(Some(&rule.a))?,
            dt_bias: self.weights.vector(Some(&rule.dt_bias))?,
            key_heads: int(rule.key_heads),
            key_dim: int(rule.key_dim),
            value_heads: int(heads),
            value_dim: int(dim),
            tiled: rule.tiled.into(),
            epsilon: L2_EPSILON,
        };
        let (chunks, state) = (self.table.view(0).chunks, self.slots.params(rule.state())?);
        let [qkv, z, beta, alpha] = inputs.map(|input| self.source(input).0);
        let (out, module) = (self.destination(Output::Set(out), heads * dim)?.start, Module::Recurrent);
        let config = LaunchConfig::new([dim.div_ceil(BLOCK_COLUMNS), heads, self.batch.chunks().len()], 128);
        self.queue.launch(module, "delta_rule", config, arguments![chunks, state, params, qkv, beta, alpha, out])?;
        let (norm, count) = (self.weights.norm(Some(&rule.norm))?, self.batch.rows() * heads);
        self.queue.launch(
            module,
            "gated_norm",
            LaunchConfig::flat(32 * count, 128),
            arguments![out, z, norm, int(count)],
        )
    }
}
