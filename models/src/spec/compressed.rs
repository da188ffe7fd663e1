//! Reading compressed attention.

use std::sync::Arc;

use candor_kernels::{Attention, Compression, Indexer, Linear, Norm, PAGE_TOKENS, Pooling, Rope};

use super::layer::{Compressed, Mixer, Mixing};
use super::{ANY, Block};
use crate::error::{Result, refuse};

/// The most entries that an indexer may choose. A GPU holds twice as many in a block's shared memory.
const MOST_CHOSEN: usize = 2048;

impl Block<'_, '_> {
    pub fn compressed_attention(&mut self) -> Result<Mixing> {
        const RATIOS: &str = "attention.compress_ratios";
        let (keys, width, heads) = (self.keys, self.width, self.heads()?);
        let (dim, groups) = (self.tiled("attention.key_length")?, keys.required_count("attention.output_group_count")?);
        let ratio = keys.layer_count(RATIOS, self.index)?;
        if let Some(ratio) =
            ratio.filter(|ratio| !(ratio.is_multiple_of(PAGE_TOKENS) || PAGE_TOKENS.is_multiple_of(*ratio)))
        {
            refuse!("{} has {ratio}; candor runs divisors and multiples of {PAGE_TOKENS}", keys.key(RATIOS));
        }
        // Pooling goes on from the page of the token before, which must still be in the window.
        keys.required("attention.sliding_window", self.sliding_window.filter(|window| *window > 1))?;

        let query_down = self.linear("attn_q_a", ANY, width)?;
        let rank = query_down.weight.rows();
        let query = self.linear("attn_q_b", heads * dim, rank)?;
        let output_down = self.linear("attn_output_a", ANY, heads * dim / groups)?.weight;
        if !heads.is_multiple_of(groups) || !output_down.rows().is_multiple_of(groups) {
            let key = keys.key("attention.output_group_count");
            refuse!(
                "{key} is {groups}, which does not divide the heads and their output; the file needs converting again"
            );
        }
        let plain = Attention { kv_heads: 1, latent: true, ..self.attention(heads, dim, dim, ratio.is_none())? };
        let mut mixer = Compressed {
            query_down: (query_down, self.norm("attn_q_a_norm", rank)?),
            query,
            latent: self.linear("attn_kv", dim, width)?,
            pooled: Vec::new(),
            index: None,
            output_down: output_down.split(groups),
        };
        let compression = ratio.map(|ratio| self.compression(&plain, ratio, &mut mixer).map(Box::new)).transpose()?;
        Ok(Mixing {
            norm: self.norm("attn_norm", width)?,
            output: self.linear("attn_output_b", width, output_down.rows())?,
            mixer: Mixer::Compressed(mixer),
            attention: Attention {
                query_norm: Some(Norm { weight: vec![1.0; dim].into(), epsilon: self.epsilon }),
                key_norm: Some(self.norm("attn_kv_a_norm", dim)?),
                sinks: Some(self.vector("attn_sinks", heads)?),
                compression,
                ..plain
            },
        })
    }

    /// A width that the kernels take in whole tiles.
    fn tiled(&self, name: &str) -> Result<usize> {
        match self.keys.required_count(name)? {
            dim if dim.is_multiple_of(32) => Ok(dim),
            dim => refuse!("{} is {dim}; candor runs multiples of 32 in compressed attention", self.keys.key(name)),
        }
    }

    fn compression(&mut self, plain: &Attention, ratio: usize, mixer: &mut Compressed) -> Result<Compression> {
        let (keys, plain) = (self.keys, Attention { window: None, ..plain.clone() });
        let entries = self.pooling("attn_compressor", plain.clone(), ratio, &mut mixer.pooled)?;
        if !self.has("indexer.proj") {
            return Ok(Compression { entries, indexer: None });
        }
        let (heads, dim) =
            (keys.required_count("attention.indexer.head_count")?, self.tiled("attention.indexer.key_length")?);
        let top = keys.required_count("attention.indexer.top_k")?;
        if top > MOST_CHOSEN {
            refuse!("{} is {top}; candor runs up to {MOST_CHOSEN}", keys.key("attention.indexer.top_k"));
        }
        let Some(first) = dim.checked_sub(plain.key_dim - plain.rope.first) else {
            refuse!(
                "{} is less than RoPE turns; the file needs converting again",
                keys.key("attention.indexer.key_length")
            )
        };
        let query = self.linear("indexer.attn_q_b", heads * dim, mixer.query.weight.cols())?;
        mixer.index = Some([query, self.linear("indexer.proj", heads, self.width)?]);
        let rope = Arc::new(Rope { first, ..Rope::clone(&plain.rope) });
        let attention = Attention { heads, key_dim: dim, value_dim: dim, rope, ..plain };
        let keys = self.pooling("indexer_compressor", attention, ratio, &mut mixer.pooled)?;
        Ok(Compression { entries, indexer: Some(Indexer { keys, top }) })
    }

    /// Adds the projections of its values and gates to `pooled`.
    fn pooling(
        &mut self,
        stem: &str,
        attention: Attention,
        ratio: usize,
        pooled: &mut Vec<[Linear; 2]>,
    ) -> Result<Pooling> {
        // Runs overlap in the layers that have an indexer.
        let (dim, overlaps) = (attention.key_dim, self.has("indexer.proj") || !pooled.is_empty());
        let width = dim * (1 + usize::from(overlaps));
        let mut linear = |part| self.linear(&format!("{stem}_{part}"), width, self.width);
        pooled.push([linear("kv")?, linear("gate")?]);
        Ok(Pooling {
            attention: Attention { key_norm: Some(self.norm(&format!("{stem}_norm"), dim)?), ..attention },
            ratio,
            overlaps,
            bias: self.tensors.vector(&self.name(&format!("{stem}_ape.weight")), ratio, width)?,
        })
    }
}
