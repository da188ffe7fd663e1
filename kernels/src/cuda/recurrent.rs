//! The recurrent mixers' operations, and the slots that hold their states.

use std::sync::Arc;

use super::driver::{CudaContext, DeviceBuffer, DevicePtr, LaunchConfig};
use super::modules::Module;
use super::queue::{arguments, int, parameters};
use super::state::CudaState;
use crate::error::{Result, fail};
use crate::recurrent::{L2_EPSILON, SlotLayout};
use crate::{Allocation, Buffer, CausalConv, Output, RecurrentState, Scan, StateSlot};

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

    struct ScanParams {
        a: DevicePtr,
        dt_bias: DevicePtr,
        skip: DevicePtr,
        key_heads: i32,
        key_dim: i32,
        value_heads: i32,
        value_dim: i32,
        tiled: i32,
        starts: [i32; 3],
        epsilon: f32,
        unused: f32,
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

pub(super) fn check_width(scan: &Scan) -> Result<()> {
    if scan.key_dim > WIDEST_KEY {
        fail!("recurrent heads with keys of {} are too wide for the GPU's kernels", scan.key_dim);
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
        let [from, to] = [from, to].map(|slot| floats.start.after::<f32>(slot.start));
        self.queue.copy::<f32>(from, to, layout.slot_floats)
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

    pub(super) fn scan(&mut self, scan: &Scan, inputs: [Buffer; 4], out: Buffer) -> Result<()> {
        check_width(scan)?;
        let (rows, heads, dim) = (self.batch.rows(), scan.value_heads(), scan.value_dim);
        let params = ScanParams {
            a: self.weights.vector(Some(&scan.a))?,
            dt_bias: self.weights.vector(Some(&scan.dt_bias))?,
            skip: self.weights.vector(scan.skip())?,
            key_heads: int(scan.key_heads),
            key_dim: int(scan.key_dim),
            value_heads: int(heads),
            value_dim: int(dim),
            tiled: scan.is_tiled().into(),
            starts: scan.starts().map(int),
            epsilon: L2_EPSILON,
            unused: 0.0,
        };
        let (chunks, state) = (self.table.view(0).chunks, self.slots.params(scan.state())?);
        let [qkv, z, beta, alpha] = inputs.map(|input| self.source(input).0);
        let (out, module) = (self.destination(Output::Set(out), heads * dim)?, Module::Recurrent);
        let config = LaunchConfig::new([dim.div_ceil(BLOCK_COLUMNS), heads, self.batch.chunks().len()], 128);
        if scan.skip().is_some() {
            self.queue.launch(module, "selective_scan", config, arguments![chunks, state, params, qkv, z, alpha, z])?;
            return self.rms_norm(inputs[1], 0..rows, (&scan.norm, scan.key_heads), out);
        }
        let (out, norm) = (out.start, self.weights.norm(Some(&scan.norm))?);
        self.queue.launch(module, "delta_rule", config, arguments![chunks, state, params, qkv, beta, alpha, out])?;
        let config = LaunchConfig::flat(32 * rows * heads, 128);
        self.queue.launch(module, "gated_norm", config, arguments![out, z, norm, int(rows * heads)])
    }
}
