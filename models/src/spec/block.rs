//! The words that architectures are written in: each reads one familiar piece of a layer from the file.

use std::ops::Range;

use bytes::Bytes;
use candor_kernels::{
    Activation, Attention, CacheId, ExpertGroups, Format, GatedMlp, KvCache, Linear, Matrix, RmsNorm, Router, Routing,
    Scoring, Vector,
};
use half::f16;

use super::hyper_connection::HyperConnection;
use super::layer::{AttentionKind, FeedForward, Layer, Moe, SelfAttention};
use super::tensors::{ANY, Tensors};
use crate::error::{Result, refuse};
use crate::keys::Keys;
use crate::rope::Positions;

/// Reads the tensors `blk.INDEX.*`.
pub(crate) struct Block<'r, 'a> {
    pub index: usize,
    /// The layers that are run: prediction layers do not count.
    pub layers: usize,
    pub width: usize,
    pub vocab: usize,
    pub epsilon: f32,
    pub sliding_window: Option<usize>,
    pub keys: Keys<'a>,
    pub tensors: &'r mut Tensors<'a>,
    pub positions: &'r mut Positions<'a>,
    /// The caches of the layers so far.
    pub cache_count: &'r mut usize,
}

impl Block<'_, '_> {
    pub(super) fn name(&self, name: &str) -> String {
        format!("blk.{}.{name}", self.index)
    }

    pub fn has(&self, stem: &str) -> bool {
        self.tensors.has(&self.name(&format!("{stem}.weight")))
    }

    pub fn vector(&mut self, stem: &str, len: usize) -> Result<Vector> {
        self.tensors.vector(&self.name(&format!("{stem}.weight")), 1, len)
    }

    pub fn norm(&mut self, stem: &str, len: usize) -> Result<RmsNorm> {
        Ok(RmsNorm { weight: self.vector(stem, len)?, epsilon: self.epsilon })
    }

    pub fn linear(&mut self, stem: &str, rows: usize, cols: usize) -> Result<Linear> {
        self.tensors.linear(&self.name(stem), [1, rows, cols])
    }

    pub(super) fn heads(&self) -> Result<usize> {
        self.keys.required("attention.head_count", self.keys.layer_count("attention.head_count", self.index)?)
    }

    /// Attention without a norm or sinks.
    pub(super) fn attention(&self, heads: usize, key_dim: usize) -> Attention {
        Attention { temperature: self.positions.temperature(), ..Attention::plain(heads, key_dim) }
    }

    pub(super) fn next_cache_id(&mut self) -> CacheId {
        *self.cache_count += 1;
        CacheId(*self.cache_count - 1)
    }

    /// A new cache of the layer's tokens, with no norm. It has the sliding layers' RoPE for `only_window`.
    pub(super) fn cache(&mut self, kv_heads: usize, dim: usize, only_window: bool) -> Result<KvCache> {
        let window = self.sliding_window.filter(|window| *window < self.positions.scaled_context());
        let rope = self.positions.rope(self.index, only_window, dim)?;
        Ok(KvCache { window, ..KvCache::plain(self.next_cache_id(), kv_heads, dim, rope) })
    }

    /// Grouped-query attention, from three projections or a fused one.
    pub fn grouped_attention(&mut self) -> Result<SelfAttention> {
        let (keys, width, heads) = (self.keys, self.width, self.heads()?);
        let kv_heads = keys.layer_count("attention.head_count_kv", self.index)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let key = keys.key("attention.head_count_kv");
            refuse!("{key} is {kv_heads}, which does not divide {heads} heads; the file needs converting again");
        }
        let key_dim = keys.count("attention.key_length")?.unwrap_or(width.div_ceil(heads));
        let value_dim = keys.count("attention.value_length")?.unwrap_or(key_dim);
        let (queries, all_keys, values) = (heads * key_dim, kv_heads * key_dim, kv_heads * value_dim);
        let [query, key, value] = if self.has("attn_qkv") {
            let fused = self.linear("attn_qkv", queries + all_keys + values, width)?;
            let starts = [0, queries, queries + all_keys, fused.weight.rows()];
            [0, 1, 2].map(|part| slice(&fused, starts[part]..starts[part + 1]))
        } else {
            let mut read = |stem, rows| self.linear(stem, rows, width);
            [read("attn_q", queries)?, read("attn_k", all_keys)?, read("attn_v", values)?]
        };
        Ok(SelfAttention {
            norm: self.norm("attn_norm", width)?,
            kind: AttentionKind::Gqa { query, key, value, gate: None },
            output: self.linear("attn_output", width, heads * value_dim)?,
            attention: self.attention(heads, key_dim),
            cache: KvCache { value_dim, ..self.cache(kv_heads, key_dim, self.sliding_window.is_some())? },
        })
    }

    /// Grouped-query attention in which each head's query and key are normalized before RoPE.
    pub fn normalized_attention(&mut self) -> Result<SelfAttention> {
        let mut self_attn = self.grouped_attention()?;
        self_attn.attention.query_norm = Some(self.norm("attn_q_norm", self_attn.cache.key_dim)?);
        self_attn.cache.key_norm = Some(self.norm("attn_k_norm", self_attn.cache.key_dim)?);
        Ok(self_attn)
    }

    /// Multi-head latent attention. Its inner norms have a fixed epsilon, as in transformers.
    pub fn latent_attention(&mut self) -> Result<SelfAttention> {
        let (keys, width, heads) = (self.keys, self.width, self.heads()?);
        let (rank, rotated) =
            (keys.required_count("attention.kv_lora_rank")?, keys.required_count("rope.dimension_count")?);
        let expanded = |name: &str| keys.count(&format!("{name}_mla"))?.map_or_else(|| keys.required_count(name), Ok);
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
            norm: self.norm("attn_norm", width)?,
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

    /// `ffn_gate`, `ffn_up` and `ffn_down` with a suffix. The first two may be fused, gate first.
    fn mlp(&mut self, suffix: &str, parts: usize, activation: Activation) -> Result<GatedMlp> {
        let width = self.width;
        let stem = |half: &str| format!("ffn_{half}{suffix}");
        let fused = self.has(&stem("gate_up"));
        let mut read = |half, rows, cols| self.tensors.linear(&self.name(&stem(half)), [parts, rows, cols]);
        let down = read("down", width, ANY)?;
        let hidden = down.weight.cols();
        let (gate, up) = if fused {
            let both = read("gate_up", 2 * hidden, width)?;
            (slice(&both, 0..hidden), slice(&both, hidden..2 * hidden))
        } else {
            (read("gate", hidden, width)?, read("up", hidden, width)?)
        };
        Ok(GatedMlp { gate, up, down, activation })
    }

    pub fn dense(&mut self, activation: Activation) -> Result<FeedForward> {
        Ok(FeedForward { dense: Some(self.mlp("", 1, activation)?), moe: None })
    }

    /// Experts, with a shared one if there is one, in a layer that has a router; a dense MLP in any other.
    /// `scoring` and `normalize` hold unless the file's keys say otherwise.
    pub fn experts(&mut self, activation: Activation, scoring: Scoring, normalize: bool) -> Result<FeedForward> {
        if !self.has("ffn_gate_inp") {
            return self.dense(activation);
        }
        if self.has("ffn_gate.0") {
            refuse!(
                "the file stores each expert as a tensor of its own, a layout given up in 2024; use a newer conversion"
            );
        }
        let count = self.keys.required_count("expert_count")?;
        let logits = self.linear("ffn_gate_inp", count, self.width)?;
        let router = Router { logits, routing: self.routing(count, scoring, normalize)? };
        let moe = Moe { router, experts: self.mlp("_exps", count, activation)? };
        let shared = self.has("ffn_down_shexp").then(|| self.mlp("_shexp", 1, activation)).transpose()?;
        Ok(FeedForward { dense: shared, moe: Some(moe) })
    }

    fn routing(&mut self, count: usize, scoring: Scoring, normalize: bool) -> Result<Routing> {
        let keys = self.keys;
        let used = keys.required("expert_used_count", keys.layer_count("expert_used_count", self.index)?)?;
        let bias = self.tensors.optional_vector(&self.name("exp_probs_b.bias"), 1, count)?;
        let scoring = match keys.count("expert_gating_func")? {
            // Softmax routers are not trained with a bias; some files that have one omit the key.
            None if bias.is_some() && scoring == Scoring::Softmax => Scoring::Sigmoid,
            None => scoring,
            Some(1) => Scoring::Softmax,
            Some(2) => Scoring::Sigmoid,
            Some(4) => Scoring::RootSoftplus,
            Some(other) => {
                refuse!(
                    "{} is {other}; candor runs 1 (softmax), 2 (sigmoid) and 4 (root of softplus)",
                    keys.key("expert_gating_func")
                )
            }
        };
        let group_count = keys.count("expert_group_count")?.unwrap_or(1);
        let groups_used = keys.count("expert_group_used_count")?.unwrap_or(group_count);
        if !count.is_multiple_of(group_count) || groups_used > group_count || used > count / group_count * groups_used {
            let key = keys.key("expert_used_count");
            refuse!(
                "{key} is {used}, which cannot be chosen from {count} experts in {groups_used} of {group_count} \
                 groups; the file needs converting again"
            );
        }
        // DeepSeek-V2 rates a group by its best expert; V3, which scores by sigmoid, by its best two.
        let rated_by = if scoring == Scoring::Sigmoid { 2.min(count / group_count) } else { 1 };
        let table = self.has("ffn_gate_tid2eid").then(|| self.name("ffn_gate_tid2eid.weight"));
        Ok(Routing {
            by_token: table.map(|name| self.tensors.integers(&name, [self.vocab, used])).transpose()?,
            used,
            scoring,
            bias,
            groups: (groups_used < group_count).then_some(ExpertGroups {
                count: group_count,
                used: groups_used,
                rated_by,
            }),
            normalize: keys.flag("expert_weights_norm")?.or(keys.flag("norm_top_k_prob")?).unwrap_or(normalize),
            scale: keys.positive("expert_weights_scale")?.unwrap_or(1.0) as f32,
        })
    }

    /// The usual layer: each half is normalized on the way in, and added to the residual as it is.
    pub fn layer(&mut self, self_attn: SelfAttention, feed_forward: FeedForward) -> Result<Layer> {
        let stem =
            if self.has("post_attention_norm") && !self.has("ffn_norm") { "post_attention_norm" } else { "ffn_norm" };
        let ffn_norm = self.norm(stem, self.width)?;
        Ok(Layer {
            self_attn,
            post_attn_norm: None,
            ffn_norm,
            feed_forward,
            post_ffn_norm: None,
            hyper_connections: None,
        })
    }

    pub fn hyper_connection(&mut self, stem: &str) -> Result<HyperConnection> {
        HyperConnection::read(self.keys, self.tensors, &self.name(stem), self.width, self.epsilon, false)
    }
}

/// One of the projections in a fused one.
fn slice(fused: &Linear, rows: Range<usize>) -> Linear {
    let of_each_part = |bias: &Vector| {
        Vector::from(bias.chunks(fused.weight.rows()).flat_map(|part| &part[rows.clone()]).copied().collect::<Vec<_>>())
    };
    Linear { weight: fused.weight.slice(rows.clone()), bias: fused.bias.as_ref().map(of_each_part) }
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
