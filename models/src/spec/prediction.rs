//! The way into a prediction layer, which guesses the token after next from the next one and the model's hidden state.

use candor_kernels::{Linear, Matrix, RmsNorm};

use super::block::Block;
use crate::Token;
use crate::error::Result;

/// The layer's residual starts as `projection · [embedding_norm(embedding), hidden_norm(hidden state)]`.
pub(crate) struct PredictionInput {
    embedding_norm: RmsNorm,
    hidden_norm: RmsNorm,
    pub projection: Linear,
}

impl PredictionInput {
    pub fn read(block: &mut Block) -> Result<PredictionInput> {
        Ok(PredictionInput {
            embedding_norm: block.norm("nextn.enorm", block.width)?,
            hidden_norm: block.norm("nextn.hnorm", block.width)?,
            projection: block.linear("nextn.eh_proj", block.width, 2 * block.width)?,
        })
    }

    /// Appends what the projection reads for a token, given the hidden state of the one before it. Both are on the host.
    pub fn join(&self, embedding: &Matrix, token: Token, hidden: &[f32], rows: &mut Vec<f32>) {
        let start = rows.len();
        rows.resize(start + hidden.len(), 0.0);
        embedding.decode_row(0, token as usize, &mut rows[start..]);
        rows.extend(hidden);
        for (half, norm) in rows[start..].chunks_mut(hidden.len()).zip([&self.embedding_norm, &self.hidden_norm]) {
            let mean = half.iter().map(|value| value * value).sum::<f32>() / half.len() as f32;
            let scale = (mean + norm.epsilon).sqrt().recip();
            half.iter_mut().zip(&*norm.weight).for_each(|(value, weight)| *value *= scale * weight);
        }
    }
}
