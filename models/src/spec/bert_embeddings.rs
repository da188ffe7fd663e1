//! The way into BERT and its kin: embeddings of a token, of its position and of its segment, added up and normalized.

use candor_kernels::{Chunk, LayerNorm, Matrix};

use super::tensors::{ANY, Tensors};
use crate::Token;
use crate::error::{Result, refuse};

pub(crate) struct BertEmbeddings {
    /// None in a model that has RoPE instead.
    positions: Option<Matrix>,
    segments: Option<Matrix>,
    /// If inputs are pairs of texts: the token after which the second segment begins.
    pub separator: Option<Token>,
    pub norm: LayerNorm,
}

impl BertEmbeddings {
    /// With `learned_positions`, the window that they must cover.
    pub fn read(tensors: &mut Tensors, width: usize, epsilon: f32, learned_positions: Option<usize>) -> Result<Self> {
        const SEGMENTS: &str = "token_types.weight";
        let positions =
            learned_positions.map(|_| tensors.matrix("position_embd.weight", [1, ANY, width])).transpose()?;
        if let Some((window, rows)) = learned_positions.zip(positions.as_ref().map(Matrix::rows))
            && rows < window
        {
            refuse!(
                "the file declares a window of {window} tokens, but position_embd.weight has only {rows} positions; \
                 correct its context_length with --override-kv"
            );
        }
        Ok(BertEmbeddings {
            positions,
            segments: tensors.has(SEGMENTS).then(|| tensors.matrix(SEGMENTS, [1, ANY, width])).transpose()?,
            separator: None,
            norm: tensors.layer_norm("token_embd_norm", width, epsilon)?,
        })
    }

    pub fn tables(&self) -> impl Iterator<Item = &Matrix> {
        self.positions.iter().chain(&self.segments)
    }

    /// Gives the sum for each row of a batch. The tables are on the host.
    pub fn add_up(&self, tokens: &Matrix, chunks: &[Chunk], rows: &mut Vec<f32>) -> Result<()> {
        let (width, count) = (tokens.cols(), chunks.iter().map(|chunk| chunk.tokens.len()).sum::<usize>());
        rows.reserve_exact(((count + 1) * width).saturating_sub(rows.len()));
        rows.resize((count + 1) * width, 0.0);
        let (sums, addend) = rows.split_at_mut(count * width);
        let mut sums = sums.chunks_mut(width);
        for chunk in chunks {
            if self.positions.as_ref().is_some_and(|table| chunk.positions().end > table.rows()) {
                refuse!("position {} has no embedding", chunk.positions().end - 1);
            }
            let mut segment = 0;
            for ((position, &token), sum) in chunk.positions().zip(chunk.tokens).zip(&mut sums) {
                tokens.decode_row(0, token as usize, sum);
                for (table, row) in [(&self.positions, position), (&self.segments, segment)] {
                    let Some(table) = table else { continue };
                    table.decode_row(0, row.min(table.rows() - 1), addend);
                    sum.iter_mut().zip(&*addend).for_each(|(sum, value)| *sum += value);
                }
                segment = segment.max(usize::from(Some(token) == self.separator));
            }
        }
        rows.truncate(count * width);
        Ok(())
    }
}
