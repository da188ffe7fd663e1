//! Reading the gates of several residual streams.

use candor_kernels::{Gating, Linear, MOST_STREAMS, Norm};

use super::tensors::Tensors;
use crate::error::{Result, refuse};
use crate::keys::Keys;

/// Far more than the square needs to settle.
const MOST_ROUNDS: usize = 1000;

/// The way into and out of the streams, for half of a layer or for the model's output.
pub(crate) struct Gate {
    /// Of all the streams together, on their way to `logits`.
    pub norm: Norm,
    pub logits: Linear,
    pub gating: Gating,
}

impl Gate {
    /// `width` is that of one stream. The output's gate is `reading_only`.
    pub fn read(
        keys: Keys,
        tensors: &mut Tensors,
        stem: &str,
        width: usize,
        epsilon: f32,
        reading_only: bool,
    ) -> Result<Gate> {
        let at_most = |name: &str, most: usize| match keys.required_count(name)? {
            count if count > most => refuse!("{} is {count}; candor runs up to {most}", keys.key(name)),
            count => Ok(count),
        };
        let streams = at_most("hyper_connection.count", MOST_STREAMS)?;
        let (kinds, gates) = if reading_only { (1, streams) } else { (3, (2 + streams) * streams) };
        let logits = tensors.linear(&format!("{stem}_fn"), [1, gates, streams * width])?;
        let gating = Gating {
            streams,
            scales: tensors.vector(&format!("{stem}_scale.weight"), 1, kinds)?,
            bias: tensors.vector(&format!("{stem}_base.weight"), 1, gates)?,
            rounds: at_most("hyper_connection.sinkhorn_iterations", MOST_ROUNDS)?,
            epsilon: keys.required("hyper_connection.epsilon", keys.positive("hyper_connection.epsilon")?)? as f32,
        };
        tensors.made_bytes += (streams * width * size_of::<f32>()) as u64;
        Ok(Gate { norm: Norm { weight: vec![1.0; streams * width].into(), epsilon }, logits, gating })
    }
}
