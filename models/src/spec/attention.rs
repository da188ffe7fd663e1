//! Reading a layer's attention: grouped-query, with its variants, or latent.

use bytes::Bytes;
use candor_kernels::{Attention, Format, GateActivation, KvCache, Matrix, RmsNorm};
use half::f16;

use super::block::{Block, parts};
use super::layer::{AttentionKind, Gqa, SelfAttention};
use super::tensors::ANY;
use crate::error::{Result, refuse};

/// How a file's grouped-query attention departs from the usual.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GqaLayout {
    Plain,
    /// Each head's query is followed by a sigmoid gate for its result.
    GatedQueries,
    /// Without `attn_v`, the key projection gives the values too.
    KeysAsValues,
    /// The input is not normalized, as in a post-norm layer.
    WithoutNorm,
}

impl Block<'_, '_> {
    pub(super) fn heads(&self) -> Result<usize> {
        self.keys.required("attention.head_count", self.keys.layer_count("attention.head_count", self.index)?)
    }

    /// Attention without a norm or sinks.
    pub(super) fn attention(&self, heads: usize, key_dim: usize) -> Attention {
        Attention { temperature: self.positions.temperature(), ..Attention::plain(heads, key_dim) }
    }

    /// A new cache of the layer's tokens, with no norm. It has the sliding layers' RoPE for `only_window`.
    pub(super) fn cache(&mut self, kv_heads: usize, dim: usize, only_window: bool) -> Result<KvCache> {
        let window = self.sliding_window.filter(|window| *window < self.positions.scaled_context());
        let rope = self.positions.rope(self.index, only_window, dim)?;
        Ok(KvCache { window, ..KvCache::plain(self.next_cache_id(), kv_heads, dim, rope) })
    }

    /// Grouped-query attention, from separate projections or a fused one.
    pub fn grouped_attention(&mut self, layout: GqaLayout) -> Result<SelfAttention> {
        let (keys, width, heads) = (self.keys, self.width, self.heads()?);
        let kv_heads = keys.layer_count("attention.head_count_kv", self.index)?.unwrap_or(heads);
        self.check_groups(heads, kv_heads)?;
        let sliding = self.sliding_window.is_some();
        let key_dim = keys.head_length("attention.key_length", sliding)?.unwrap_or(width.div_ceil(heads));
        let value_dim = keys.head_length("attention.value_length", sliding)?.unwrap_or(key_dim);
        let query_rows = key_dim + if layout == GqaLayout::GatedQueries { value_dim } else { 0 };
        let (queries, all_keys, values) = (heads * query_rows, kv_heads * key_dim, kv_heads * value_dim);
        let (mut query, key, value) = if self.has("attn_qkv") {
            let fused = self.linear("attn_qkv", queries + all_keys + values, width)?;
            let [query, key, value] = parts(&fused, [queries, all_keys, values]);
            (query, key, Some(value))
        } else {
            let has_values = layout != GqaLayout::KeysAsValues || self.has("attn_v") || value_dim != key_dim;
            let mut read = |stem, rows| self.linear(stem, rows, width);
            (
                read("attn_q", queries)?,
                read("attn_k", all_keys)?,
                has_values.then(|| read("attn_v", values)).transpose()?,
            )
        };
        let mut gate = None;
        if layout == GqaLayout::GatedQueries {
            gate = Some((self.interleaved(&query, query_rows, &[(key_dim, value_dim)]), GateActivation::Sigmoid));
            query = self.interleaved(&query, query_rows, &[(0, key_dim)]);
        }
        Ok(SelfAttention {
            norm: (layout != GqaLayout::WithoutNorm).then(|| self.norm("attn_norm", width)).transpose()?,
            kind: AttentionKind::Gqa(Gqa { query, key: Some(key), value, gate, row_norms: None }),
            output: self.linear("attn_output", width, heads * value_dim)?,
            attention: self.attention(heads, key_dim),
            cache: KvCache { value_dim, ..self.cache(kv_heads, key_dim, self.sliding_window.is_some())? },
        })
    }

    fn check_groups(&self, heads: usize, kv_heads: usize) -> Result<()> {
        if !heads.is_multiple_of(kv_heads) {
            let key = self.keys.key("attention.head_count_kv");
            refuse!("{key} is {kv_heads}, which does not divide {heads} heads; the file needs converting again");
        }
        Ok(())
    }

    /// Grouped-query attention in which each head's query and key are normalized before RoPE.
    pub fn normalized_attention(&mut self, layout: GqaLayout) -> Result<SelfAttention> {
        let mut self_attn = self.grouped_attention(layout)?;
        self_attn.attention.query_norm = Some(self.norm("attn_q_norm", self_attn.cache.key_dim)?);
        self_attn.cache.key_norm = Some(self.norm("attn_k_norm", self_attn.cache.key_dim)?);
        Ok(self_attn)
    }

    /// Grouped-query attention in which the queries of all the heads are normalized together, and likewise the keys.
    pub fn jointly_normalized_attention(&mut self) -> Result<SelfAttention> {
        let mut self_attn = self.grouped_attention(GqaLayout::Plain)?;
        let [queries, keys] =
            [self_attn.attention.heads, self_attn.cache.kv_heads].map(|heads| heads * self_attn.cache.key_dim);
        if let AttentionKind::Gqa(gqa) = &mut self_attn.kind {
            gqa.row_norms = Some([self.norm("attn_q_norm", queries)?, self.norm("attn_k_norm", keys)?]);
        }
        Ok(self_attn)
    }

    /// Attention whose normalized queries read the cache of an earlier layer that slides as this one does.
    pub fn sharing_attention(&mut self, cache: KvCache) -> Result<SelfAttention> {
        let (width, heads, &KvCache { key_dim, value_dim, .. }) = (self.width, self.heads()?, &cache);
        self.check_groups(heads, cache.kv_heads)?;
        self.positions.rope(self.index, self.sliding_window.is_some(), key_dim)?;
        // Checkpoints may hold these, though nothing ever reads them.
        let unused = ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"].map(|name| self.name(name));
        unused.iter().for_each(|name| self.tensors.set_aside(name));
        let query = self.linear("attn_q", heads * key_dim, width)?;
        Ok(SelfAttention {
            norm: Some(self.norm("attn_norm", width)?),
            kind: AttentionKind::Gqa(Gqa { query, key: None, value: None, gate: None, row_norms: None }),
            output: self.linear("attn_output", width, heads * value_dim)?,
            attention: Attention {
                query_norm: Some(self.norm("attn_q_norm", key_dim)?),
                ..self.attention(heads, key_dim)
            },
            cache,
        })
    }

    /// Multi-head latent attention. Its inner norms have a fixed epsilon, as in transformers. The keys for the lengths of
    /// its expanded heads end in `suffix`, if the file has such.
    pub fn latent_attention(&mut self, suffix: &str) -> Result<SelfAttention> {
        let (keys, width, heads) = (self.keys, self.width, self.heads()?);
        let (rank, rotated) =
            (keys.required_count("attention.kv_lora_rank")?, keys.required_count("rope.dimension_count")?);
        let expanded =
            |name: &str| keys.count(&format!("{name}{suffix}"))?.map_or_else(|| keys.required_count(name), Ok);
        let (head_dim, value_dim) = (expanded("attention.key_length")?, expanded("attention.value_length")?);
        if head_dim <= rotated {
            refuse!(
                "{} leaves no unrotated part of a head; the file needs converting again",
                keys.key("rope.dimension_count")
            );
        }
        let inner_norm =
            |block: &mut Self, stem, len| block.norm(stem, len).map(|norm| RmsNorm { epsilon: 1e-6, ..norm });
        let (query_down, query) = if self.has("attn_q_a") {
            let down = self.linear("attn_q_a", ANY, width)?;
            let inner = down.weight.rows();
            (Some((down, inner_norm(self, "attn_q_a_norm", inner)?)), self.linear("attn_q_b", heads * head_dim, inner)?)
        } else {
            (None, self.linear("attn_q", heads * head_dim, width)?)
        };
        let latent = self.linear("attn_kv_a_mqa", rank + rotated, width)?;
        let (key_up, value_up) = self.latent_projections(heads, rank, head_dim - rotated, value_dim)?;
        Ok(SelfAttention {
            norm: Some(self.norm("attn_norm", width)?),
            kind: AttentionKind::Mla { query_down, query, latent, key_up, value_up },
            output: self.linear("attn_output", width, heads * value_dim)?,
            attention: Attention {
                scale: (self.positions.logit_factor() / (head_dim as f64).sqrt()) as f32,
                ..self.attention(heads, head_dim)
            },
            cache: KvCache {
                value_dim: rank,
                latent: true,
                key_norm: Some(inner_norm(self, "attn_kv_a_norm", rank)?),
                ..self.cache(1, rank + rotated, self.sliding_window.is_some())?
            },
        })
    }

    fn latent_projections(
        &mut self,
        heads: usize,
        rank: usize,
        plain: usize,
        value_dim: usize,
    ) -> Result<(Matrix, Matrix)> {
        if self.has("attn_k_b") {
            let key_up = self.tensors.matrix(&self.name("attn_k_b.weight"), [heads, rank, plain])?;
            let value_up = self.tensors.matrix(&self.name("attn_v_b.weight"), [heads, value_dim, rank])?;
            return Ok((key_up, value_up));
        }
        // Older files have only the matrix that expands the latent, so the half for keys has to be transposed.
        let both =
            self.tensors.matrix(&self.name("attn_kv_b.weight"), [1, heads * (plain + value_dim), rank])?.split(heads);
        let keys = both.slice(0..plain);
        let key_up = Matrix::deferred(Format::F16, [heads, rank, plain], move || transposed(&keys));
        self.tensors.made_bytes += key_up.size_bytes() as u64;
        Ok((key_up, both.slice(plain..plain + value_dim)))
    }
}

/// Each part transposed, in `f16`.
fn transposed(stack: &Matrix) -> Bytes {
    let (parts, rows, cols) = (stack.parts(), stack.rows(), stack.cols());
    let (mut out, mut weights) = (vec![[0u8; 2]; parts * cols * rows], vec![0.0; cols]);
    for (part, out) in out.chunks_mut(cols * rows).enumerate() {
        for row in 0..rows {
            stack.decode_row(part, row, &mut weights);
            out.chunks_mut(rows)
                .zip(&weights)
                .for_each(|(line, weight)| line[row] = f16::from_f32(*weight).to_le_bytes());
        }
    }
    out.into_flattened().into()
}
