//! Gemma's per-layer embeddings: each layer has an input of its own, which is made from the token alone.
//!
//! Two constant factors of the model stand just before norms. There, dividing by `c` is the same as multiplying the
//! norm's epsilon by `c²`, which spares an operation each.

use std::ops::Range;

use candor_kernels::{Linear, Matrix, RmsNorm};

use super::block::Block;
use super::layer::Layer;
use super::tensors::Tensors;
use crate::error::Result;

/// Makes all the layers' inputs side by side: `norm(projection · embedding) + √dim · table[token]`.
pub(crate) struct PerLayerEmbeddings {
    pub table: Matrix,
    pub projection: Linear,
    /// As wide as one layer's input.
    pub norm: RmsNorm,
}

/// Adds `norm(projection · (gelu(gate · residual) ⊙ input))` to the residual.
pub(crate) struct PerLayerInput {
    /// Of the layer's input, among them all.
    pub columns: Range<usize>,
    pub gate: Linear,
    pub projection: Linear,
    pub norm: RmsNorm,
}

impl PerLayerEmbeddings {
    /// None unless the layers take such inputs.
    pub fn read(tensors: &mut Tensors, layers: &[Layer], embedding: &Matrix, epsilon: f32) -> Result<Option<Self>> {
        let Some(last) = layers.last().and_then(|layer| layer.per_layer_input.as_ref()) else { return Ok(None) };
        let (dim, all, width) = (last.columns.len(), last.columns.end, embedding.cols());
        Ok(Some(PerLayerEmbeddings {
            table: tensors.matrix("per_layer_token_embd.weight", [1, embedding.rows(), all])?,
            projection: tensors.matrix("per_layer_model_proj.weight", [1, all, width])?.into(),
            // The projection is divided by √width.
            norm: RmsNorm {
                weight: tensors.vector("per_layer_proj_norm.weight", 1, dim)?,
                epsilon: epsilon * width as f32,
            },
        }))
    }
}

impl Block<'_, '_> {
    pub fn per_layer_input(&mut self) -> Result<Option<PerLayerInput>> {
        let Some(dim) = self.keys.count("embedding_length_per_layer_input")? else { return Ok(None) };
        Ok(Some(PerLayerInput {
            columns: self.index * dim..(self.index + 1) * dim,
            gate: self.linear("inp_gate", dim, self.width)?,
            projection: self.tensors.matrix(&self.name("proj.weight"), [1, self.width, dim])?.into(),
            // The input is divided by √2.
            norm: RmsNorm { epsilon: 2.0 * self.epsilon, ..self.norm("post_norm", self.width)? },
        }))
    }
}
