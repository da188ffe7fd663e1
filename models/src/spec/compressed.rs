//! Reading DeepSeek-V4's compressed attention, with its compressors and its indexer.

use std::sync::Arc;

use candor_kernels::{Attention, CompressedKv, Compressor, Indexer, KvCache, Linear, PAGE_TOKENS, RmsNorm, Rope};

use super::block::Block;
use super::layer::{AttentionKind, CompressedAttention, SelfAttention};
use super::tensors::ANY;
use crate::error::{Result, refuse};

/// The most entries that an indexer may choose. A GPU holds twice as many in a block's shared memory.
const MOST_CHOSEN: usize = 2048;

impl Block<'_, '_> {
    pub fn compressed_attention(&mut self) -> Result<SelfAttention> {
        const RATIOS: &str = "attention.compress_ratios";
        let (keys, width, heads) = (self.keys, self.width, self.heads()?);
        let (dim, groups) = (self.tiled("attention.key_length")?, keys.required_count("attention.output_group_count")?);
        let ratio = keys.layer_count(RATIOS, self.index)?;
        if let Some(ratio) =
            ratio.filter(|ratio| !(ratio.is_multiple_of(PAGE_TOKENS) || PAGE_TOKENS.is_multiple_of(*ratio)))
        {
            refuse!("{} has {ratio}; candor runs divisors and multiples of {PAGE_TOKENS}", keys.key(RATIOS));
        }
        // A compressor goes on from the page of the token before, which must still be in the window.
        keys.required("attention.sliding_window", self.sliding_window.filter(|window| *window > 1))?;

        let query_down = self.linear("attn_q_a", ANY, width)?;
        let rank = query_down.weight.rows();
        let query = self.linear("attn_q_b", heads * dim, rank)?;
        let output_down = self.tensors.matrix(&self.name("attn_output_a.weight"), [1, ANY, heads * dim / groups])?;
        if !heads.is_multiple_of(groups) || !output_down.rows().is_multiple_of(groups) {
            let key = keys.key("attention.output_group_count");
            refuse!(
                "{key} is {groups}, which does not divide the heads and their output; the file needs converting again"
            );
        }
        let plain = KvCache { latent: true, ..self.cache(1, dim, ratio.is_none())? };
        let mut kind = CompressedAttention {
            query_down: (query_down, self.norm("attn_q_a_norm", rank)?),
            query,
            latent: self.linear("attn_kv", dim, width)?,
            compressed: None,
            compressor_inputs: Vec::new(),
            index: None,
            output_down: output_down.split(groups),
        };
        kind.compressed = ratio.map(|ratio| self.compressed_kv(&plain, ratio, &mut kind)).transpose()?;
        Ok(SelfAttention {
            norm: Some(self.norm("attn_norm", width)?),
            output: self.linear("attn_output_b", width, output_down.rows())?,
            kind: AttentionKind::Compressed(Box::new(kind)),
            cache: KvCache { key_norm: Some(self.norm("attn_kv_a_norm", dim)?), ..plain },
            attention: Attention {
                query_norm: Some(RmsNorm { weight: self.tensors.ones(dim), epsilon: self.epsilon }),
                sinks: Some(self.vector("attn_sinks", heads)?),
                ..self.attention(heads, dim)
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

    fn compressed_kv(&mut self, plain: &KvCache, ratio: usize, kind: &mut CompressedAttention) -> Result<CompressedKv> {
        let keys = self.keys;
        let entries = self.compressed_cache("attn_compressor", plain, ratio, &mut kind.compressor_inputs)?;
        if !self.has("indexer.proj") {
            return Ok(CompressedKv { entries, indexer: None });
        }
        let (heads, dim) =
            (keys.required_count("attention.indexer.head_count")?, self.tiled("attention.indexer.key_length")?);
        let top_k = keys.required_count("attention.indexer.top_k")?;
        if top_k > MOST_CHOSEN {
            refuse!("{} is {top_k}; candor runs up to {MOST_CHOSEN}", keys.key("attention.indexer.top_k"));
        }
        let Some(first) = dim.checked_sub(plain.key_dim - plain.rope.first) else {
            refuse!(
                "{} is less than RoPE rotates; the file needs converting again",
                keys.key("attention.indexer.key_length")
            )
        };
        let query = self.linear("indexer.attn_q_b", heads * dim, kind.query.weight.cols())?;
        kind.index = Some([query, self.linear("indexer.proj", heads, self.width)?]);
        let rope = Arc::new(Rope { first, ..Rope::clone(&plain.rope) });
        let like = KvCache { key_dim: dim, value_dim: dim, rope, ..plain.clone() };
        let keys = self.compressed_cache("indexer_compressor", &like, ratio, &mut kind.compressor_inputs)?;
        let queries = self.attention(heads, plain.key_dim);
        Ok(CompressedKv { entries, indexer: Some(Indexer { queries, keys, top_k }) })
    }

    /// A new cache of entries that are `like` another's tokens. Adds the projections of its values and gates to `inputs`.
    fn compressed_cache(
        &mut self,
        stem: &str,
        like: &KvCache,
        ratio: usize,
        inputs: &mut Vec<[Linear; 2]>,
    ) -> Result<KvCache> {
        // Runs overlap in the layers that have an indexer.
        let (dim, overlaps) = (like.key_dim, self.has("indexer.proj") || !inputs.is_empty());
        let width = dim * (1 + usize::from(overlaps));
        let mut linear = |part| self.linear(&format!("{stem}_{part}"), width, self.width);
        inputs.push([linear("kv")?, linear("gate")?]);
        let key_norm = Some(self.norm(&format!("{stem}_norm"), dim)?);
        let bias = self.tensors.vector(&self.name(&format!("{stem}_ape.weight")), ratio, width)?;
        let compressor = Some(Compressor { ratio, overlaps, bias, state_group: 0 });
        Ok(KvCache { id: self.next_cache_id(), window: None, key_norm, compressor, ..like.clone() })
    }
}
