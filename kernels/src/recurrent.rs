//! Recurrent mixers, as data: operations that keep a state of fixed size for each sequence, in place of a cache.
//!
//! A back end keeps all its operations' states side by side in a slot. Each running sequence has one, and the rest hold
//! snapshots. A chunk goes on from its sequence's slot, or from zeros if it starts at position 0. A state cannot be
//! rewound, so it stops before a chunk's drafts.

use std::ops::Range;

use crate::error::{Result, fail};
use crate::{CacheId, Limits, RmsNorm, Vector};

/// The most taps of a convolution. Published models have three or four.
pub const MAX_CONV_KERNEL: usize = 8;

/// Keeps the L2 norms of the delta rule's queries and keys from zero, as in transformers.
pub(crate) const L2_EPSILON: f32 = 1e-6;

/// The slots below [`Limits::sequences`] are those of [`crate::Chunk::sequence`]. The snapshots follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateSlot(pub usize);

/// One operation's part of a slot.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentState {
    pub id: CacheId,
    pub floats: usize,
}

/// A causal depthwise convolution over time. Its state is the inputs of the last `kernel - 1` tokens.
#[derive(Clone)]
pub struct CausalConv {
    pub id: CacheId,
    /// For each channel, `kernel` taps, the oldest token's first.
    pub weight: Vector,
    pub kernel: usize,
    pub bias: Option<Vector>,
    /// Whether SiLU follows.
    pub silu: bool,
}

impl CausalConv {
    pub fn channels(&self) -> usize {
        self.weight.len() / self.kernel
    }

    pub fn state(&self) -> RecurrentState {
        RecurrentState { id: self.id, floats: (self.kernel - 1) * self.channels() }
    }
}

/// A linear recurrence. Each value head has a matrix `S`, which every token first decays and then writes to.
/// With `dt = softplus(alpha + dt_bias)`, the decay is `S ← S · exp(a · dt)`.
#[derive(Clone)]
pub struct Scan {
    pub id: CacheId,
    pub rule: ScanRule,
    /// They divide the value heads.
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// These two have an entry for each value head.
    pub a: Vector,
    pub dt_bias: Vector,
    pub norm: RmsNorm,
}

#[derive(Clone)]
pub enum ScanRule {
    /// Gated DeltaNet. A row has all the queries, then the keys, then the values. `q` and `k` are scaled to a length of
    /// one, and the norm is as wide as a head.
    ///
    /// ```text
    /// S ← S + k ⊗ (v − Sᵀk) · sigmoid(beta)
    /// out = norm(Sᵀq / √key_dim) · silu(z)
    /// ```
    Delta {
        /// Whether the value heads take the key heads in turn, and not in runs.
        tiled: bool,
    },
    /// Mamba-2's selective scan, whose `x`, `B` and `C` are the values, keys and queries, in that order. The norm has a
    /// weight for every value, and takes the heads of each key head together.
    ///
    /// ```text
    /// S ← S + k ⊗ v · dt
    /// out = norm((Sᵀq + skip · v) · silu(z))
    /// ```
    Selective {
        /// `D`: an entry for each value head.
        skip: Vector,
    },
}

impl Scan {
    pub fn value_heads(&self) -> usize {
        self.a.len()
    }

    pub fn state(&self) -> RecurrentState {
        RecurrentState { id: self.id, floats: self.value_heads() * self.head_floats() }
    }

    pub(crate) fn skip(&self) -> Option<&Vector> {
        match &self.rule {
            ScanRule::Delta { .. } => None,
            ScanRule::Selective { skip } => Some(skip),
        }
    }

    pub(crate) fn is_tiled(&self) -> bool {
        matches!(self.rule, ScanRule::Delta { tiled: true })
    }

    /// Values are padded, so that kernels work in whole vectors.
    pub(crate) fn head_floats(&self) -> usize {
        self.key_dim * self.value_dim.next_multiple_of(32)
    }

    /// Where the queries, the keys and the values start in a row.
    pub(crate) fn starts(&self) -> [usize; 3] {
        let (keys, values) = (self.key_heads * self.key_dim, self.value_heads() * self.value_dim);
        match self.rule {
            ScanRule::Delta { .. } => [0, keys, 2 * keys],
            ScanRule::Selective { .. } => [values + keys, values, 0],
        }
    }

    /// Where a value head's query, key and value are in a row.
    pub(crate) fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let key_head =
            if self.is_tiled() { head % self.key_heads } else { head / (self.value_heads() / self.key_heads) };
        let [queries, keys, values] = self.starts();
        [(queries, key_head, self.key_dim), (keys, key_head, self.key_dim), (values, head, self.value_dim)]
            .map(|(start, nth, dim)| start + nth * dim..start + (nth + 1) * dim)
    }
}

/// Where each state is among the floats that a back end has for them all.
pub(crate) struct SlotLayout {
    states: Vec<(RecurrentState, usize)>,
    pub slot_floats: usize,
    pub slots: usize,
}

impl SlotLayout {
    pub fn new(states: &[RecurrentState], limits: Limits) -> SlotLayout {
        let (mut slot_floats, mut placed) = (0, Vec::new());
        for state in states {
            placed.push((*state, slot_floats));
            slot_floats += SlotLayout::room(state);
        }
        SlotLayout { states: placed, slot_floats, slots: limits.state_slots() }
    }

    /// Each state starts on a cache line.
    pub fn room(state: &RecurrentState) -> usize {
        state.floats.next_multiple_of(32)
    }

    /// Where a state starts in any slot.
    pub fn offset(&self, state: RecurrentState) -> Result<usize> {
        match self.states.iter().find(|(known, _)| known.id == state.id && known.floats == state.floats) {
            Some((_, offset)) => Ok(*offset),
            None => fail!("recurrent state {} is not on this device", state.id.0),
        }
    }

    pub fn slot(&self, StateSlot(slot): StateSlot) -> Result<Range<usize>> {
        if slot >= self.slots {
            fail!("state slot {slot} is not among the {} that were planned for", self.slots);
        }
        Ok(slot * self.slot_floats..(slot + 1) * self.slot_floats)
    }
}
