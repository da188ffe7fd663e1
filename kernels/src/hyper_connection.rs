//! Manifold-constrained hyper-connections (mHC), as in DeepSeek-V4: the residual is `hc_mult` streams side by side in a
//! row, which each half of a layer reads and adds to with coefficients that depend on the token.

use crate::Vector;

/// The GPU's kernel keeps a square of this size in registers.
pub const MAX_HC_MULT: usize = 4;

/// Makes a token's coefficients from its logits, each first taken to `scale[kind] · logit + base`:
///
/// | Kind | Count | Value |
/// |---|---|---|
/// | `pre` | `hc_mult` | `sigmoid + epsilon` |
/// | `post` | `hc_mult` | `2 · sigmoid` |
/// | `comb` | `hc_mult²` | each row's softmax, made doubly stochastic by Sinkhorn-Knopp |
///
/// After the last layer there is only `pre`.
#[derive(Clone)]
pub struct HcWeights {
    pub hc_mult: usize,
    pub scale: Vector,
    pub base: Vector,
    pub sinkhorn_iterations: usize,
    pub epsilon: f32,
}

impl HcWeights {
    /// Turns logits into coefficients.
    pub(crate) fn sinkhorn(&self, mixes: &mut [f32]) {
        let HcWeights { hc_mult, sinkhorn_iterations, epsilon, .. } = *self;
        for (index, mix) in mixes.iter_mut().enumerate() {
            let logit = *mix * self.scale[(index / hc_mult).min(2)] + self.base[index];
            *mix = match index / hc_mult {
                0 => 1.0 / (1.0 + (-logit).exp()) + epsilon,
                1 => 2.0 / (1.0 + (-logit).exp()),
                _ => logit,
            };
        }
        let Some(comb) = mixes.get_mut(2 * hc_mult..) else { return };
        for row in comb.chunks_mut(hc_mult) {
            let peak = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let total: f32 = row.iter().map(|logit| (logit - peak).exp()).sum();
            row.iter_mut().for_each(|logit| *logit = (*logit - peak).exp() / total + epsilon);
        }
        // The softmax was the first iteration's pass over the rows.
        for pass in 1..2 * sinkhorn_iterations {
            let [across, along] = if pass % 2 == 0 { [hc_mult, 1] } else { [1, hc_mult] };
            for line in 0..hc_mult {
                let cells = (0..hc_mult).map(|cell| line * across + cell * along);
                let total = cells.clone().map(|cell| comb[cell]).sum::<f32>() + epsilon;
                cells.for_each(|cell| comb[cell] /= total);
            }
        }
    }
}
