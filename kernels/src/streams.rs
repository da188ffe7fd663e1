//! Hyper-connections: several residual streams side by side in a row, which each half of a layer reads and adds to
//! through gates.

use crate::Vector;

/// The GPU's kernel keeps a square of this many gates in registers.
pub const MOST_STREAMS: usize = 4;

/// Makes a token's gates from its logits: one for reading each stream, one for adding to each, and then a square in
/// which row `i` carries stream `i` over to the others. After the last layer there are only the first.
#[derive(Clone)]
pub struct Gating {
    pub streams: usize,
    /// Multiplies the logits of each kind.
    pub scales: Vector,
    pub bias: Vector,
    /// The rounds that bring the square's rows and columns to sum to one.
    pub rounds: usize,
    pub epsilon: f32,
}

impl Gating {
    /// Turns logits into gates.
    pub(crate) fn open(&self, gates: &mut [f32]) {
        let Gating { streams, rounds, epsilon, .. } = *self;
        for (index, gate) in gates.iter_mut().enumerate() {
            let logit = *gate * self.scales[(index / streams).min(2)] + self.bias[index];
            *gate = match index / streams {
                0 => 1.0 / (1.0 + (-logit).exp()) + epsilon,
                1 => 2.0 / (1.0 + (-logit).exp()),
                _ => logit,
            };
        }
        let Some(square) = gates.get_mut(2 * streams..) else { return };
        for row in square.chunks_mut(streams) {
            let peak = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let total: f32 = row.iter().map(|logit| (logit - peak).exp()).sum();
            row.iter_mut().for_each(|logit| *logit = (*logit - peak).exp() / total + epsilon);
        }
        // The softmax was the first round's pass over the rows.
        for pass in 1..2 * rounds {
            let [across, along] = if pass % 2 == 0 { [streams, 1] } else { [1, streams] };
            for line in 0..streams {
                let cells = (0..streams).map(|cell| line * across + cell * along);
                let total = cells.clone().map(|cell| square[cell]).sum::<f32>() + epsilon;
                cells.for_each(|cell| square[cell] /= total);
            }
        }
    }
}
