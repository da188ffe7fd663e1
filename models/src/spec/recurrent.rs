//! Reading a layer's recurrent mixer, in each of the layouts that converters have written.

use candor_kernels::{CausalConv, DeltaRule, Linear, MAX_CONV_KERNEL};

use super::block::{Block, slice};
use super::layer::{Mixer, Recurrence, RecurrentMixer};
use crate::error::{Result, refuse};

/// The widest key or value of a recurrent head. Published models have 128.
const WIDEST_HEAD: usize = 1024;

impl Block<'_, '_> {
    fn causal_conv(&mut self, channels: usize) -> Result<CausalConv> {
        let kernel = self.keys.required_count("ssm.conv_kernel")?;
        if kernel > MAX_CONV_KERNEL {
            refuse!("{} is {kernel}; candor runs up to {MAX_CONV_KERNEL}", self.keys.key("ssm.conv_kernel"));
        }
        let weight = self.tensors.vector(&self.name("ssm_conv1d.weight"), channels, kernel)?;
        let bias = self.tensors.optional_vector(&self.name("ssm_conv1d.bias"), 1, channels)?;
        Ok(CausalConv { id: self.next_cache_id(), weight, kernel, bias, silu: true })
    }

    /// Gated DeltaNet. `tiled` is [`DeltaRule::tiled`].
    pub fn delta_net(&mut self, tiled: bool) -> Result<Mixer> {
        let keys = self.keys;
        let [key_heads, key_dim, heads, values] = ["group_count", "state_size", "time_step_rank", "inner_size"]
            .map(|name| keys.required_count(&format!("ssm.{name}")));
        let (key_heads, key_dim, heads, values) = (key_heads?, key_dim?, heads?, values?);
        let divisions =
            [("group_count", key_heads, "time_step_rank", heads), ("time_step_rank", heads, "inner_size", values)];
        if let Some((name, count, of, all)) = divisions.into_iter().find(|(_, count, _, all)| all % count != 0) {
            let [key, of] = [name, of].map(|name| keys.key(&format!("ssm.{name}")));
            refuse!("{key} is {count}, which does not divide {of} ({all}); the file needs converting again");
        }
        let dims = [("ssm.state_size", key_dim), ("ssm.inner_size", values / heads)];
        if let Some((name, dim)) = dims.into_iter().find(|(_, dim)| *dim > WIDEST_HEAD) {
            refuse!("{} gives recurrent heads of {dim}; candor runs up to {WIDEST_HEAD}", keys.key(name));
        }
        let rule = DeltaRule {
            id: self.next_cache_id(),
            key_heads,
            key_dim,
            tiled,
            a: self.tensors.vector(&self.name("ssm_a"), 1, heads)?,
            dt_bias: self.tensors.vector(&self.name("ssm_dt.bias"), 1, heads)?,
            norm: self.norm("ssm_norm", values / heads)?,
        };
        let ([input, z], [beta, alpha]) = (self.qkv_and_z(&rule)?, self.beta_and_alpha(&rule)?);
        Ok(Mixer::Recurrent(Box::new(RecurrentMixer {
            norm: self.norm("attn_norm", self.width)?,
            conv: self.causal_conv(input.weight.rows())?,
            input,
            recurrence: Recurrence::Delta { rule, z, beta, alpha },
            output: self.linear("ssm_out", self.width, values)?,
        })))
    }

    fn qkv_and_z(&mut self, rule: &DeltaRule) -> Result<[Linear; 2]> {
        let (width, key, values) = (self.width, rule.key_dim, rule.value_heads() * rule.value_dim());
        let qkv = 2 * rule.key_heads * key + values;
        if self.has("attn_qkv_gate") {
            let both = self.linear("attn_qkv_gate", qkv + values, width)?;
            return Ok([slice(&both, 0..qkv), slice(&both, qkv..qkv + values)]);
        }
        // The checkpoint's own order: each key head's query, key, values and their gates.
        if self.has("ssm_in") && !rule.tiled {
            let (all, own) = (self.linear("ssm_in", qkv + values, width)?, values / rule.key_heads);
            let mut take = |runs: &[_]| self.interleaved(&all, 2 * (key + own), runs);
            return Ok([take(&[(0, key), (key, key), (2 * key, own)]), take(&[(2 * key + own, own)])]);
        }
        Ok([self.linear("attn_qkv", qkv, width)?, self.linear("attn_gate", values, width)?])
    }

    fn beta_and_alpha(&mut self, rule: &DeltaRule) -> Result<[Linear; 2]> {
        let (width, heads) = (self.width, rule.value_heads());
        if self.has("ssm_beta_alpha") {
            let both = self.linear("ssm_beta_alpha", 2 * heads, width)?;
            return Ok([slice(&both, 0..heads), slice(&both, heads..2 * heads)]);
        }
        // The checkpoint's own order: each key head's betas, and then its alphas.
        if self.has("ssm_ba") && !rule.tiled {
            let (both, own) = (self.linear("ssm_ba", 2 * heads, width)?, heads / rule.key_heads);
            return Ok([0, own].map(|start| self.interleaved(&both, 2 * own, &[(start, own)])));
        }
        Ok([self.linear("ssm_beta", heads, width)?, self.linear("ssm_alpha", heads, width)?])
    }
}
