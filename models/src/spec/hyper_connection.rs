//! Reading hyper-connections, which take the place of residual connections in DeepSeek-V4.

use candor_kernels::{HcWeights, Linear, MAX_HC_MULT, RmsNorm};

use super::tensors::Tensors;
use crate::error::{Result, refuse};
use crate::keys::Keys;

/// Far more than Sinkhorn-Knopp needs to settle.
const MOST_ITERATIONS: usize = 1000;

/// The way out of the residual's streams and back in, for half of a layer. The model's output has only the way out.
pub(crate) struct HyperConnection {
    /// Of all the streams together, on their way to `mixes`. It has no weights of its own.
    pub norm: RmsNorm,
    /// `hc_fn`, which gives the logits of the coefficients.
    pub mixes: Linear,
    pub weights: HcWeights,
}

impl HyperConnection {
    /// `width` is that of one stream.
    pub fn read(
        keys: Keys,
        tensors: &mut Tensors,
        stem: &str,
        width: usize,
        epsilon: f32,
        is_output: bool,
    ) -> Result<HyperConnection> {
        let at_most = |name: &str, most: usize| match keys.required_count(name)? {
            count if count > most => refuse!("{} is {count}; candor runs up to {most}", keys.key(name)),
            count => Ok(count),
        };
        let hc_mult = at_most("hyper_connection.count", MAX_HC_MULT)?;
        let (kinds, count) = if is_output { (1, hc_mult) } else { (3, (2 + hc_mult) * hc_mult) };
        let mixes = tensors.linear(&format!("{stem}_fn"), [1, count, hc_mult * width])?;
        let weights = HcWeights {
            hc_mult,
            scale: tensors.vector(&format!("{stem}_scale.weight"), 1, kinds)?,
            base: tensors.vector(&format!("{stem}_base.weight"), 1, count)?,
            sinkhorn_iterations: at_most("hyper_connection.sinkhorn_iterations", MOST_ITERATIONS)?,
            epsilon: keys.required("hyper_connection.epsilon", keys.positive("hyper_connection.epsilon")?)? as f32,
        };
        Ok(HyperConnection { norm: RmsNorm { weight: tensors.ones(hc_mult * width), epsilon }, mixes, weights })
    }
}
