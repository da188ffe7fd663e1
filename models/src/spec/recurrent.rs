//! Reading a layer's recurrent mixer, in each of the layouts that converters have written.

use candor_kernels::{CausalConv, Linear, MAX_CONV_KERNEL, RmsNorm, Scan, ScanRule};

use super::block::{Block, parts};
use super::layer::{Mixer, Recurrence, RecurrentMixer};
use crate::error::{Result, refuse};

/// The widest key or value of a recurrent head. Published models have 128.
const WIDEST_HEAD: usize = 1024;

impl Block<'_, '_> {
    /// `stem.weight`, with as many taps as the key `kernel` says, and perhaps a bias.
    fn causal_conv(&mut self, stem: &str, kernel: &str, channels: usize, silu: bool) -> Result<CausalConv> {
        let (key, kernel) = (self.keys.key(kernel), self.keys.required_count(kernel)?);
        if kernel > MAX_CONV_KERNEL {
            refuse!("{key} is {kernel}; candor runs up to {MAX_CONV_KERNEL}");
        }
        let weight = self.tensors.vector(&self.name(&format!("{stem}.weight")), channels, kernel)?;
        let bias = self.tensors.optional_vector(&self.name(&format!("{stem}.bias")), 1, channels)?;
        Ok(CausalConv { id: self.next_cache_id(), weight, kernel, bias, silu })
    }

    /// The number and the width of a scan's key heads, and then of its value heads.
    fn scan_heads(&self) -> Result<[usize; 4]> {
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
        Ok([key_heads, key_dim, heads, values / heads])
    }

    /// `input` gives the queries, keys and values.
    fn scanning_mixer(&mut self, scan: Scan, [input, z, alpha]: [Linear; 3], beta: Option<Linear>) -> Result<Mixer> {
        Ok(Mixer::Recurrent(Box::new(RecurrentMixer {
            norm: self.norm("attn_norm", self.width)?,
            conv: self.causal_conv("ssm_conv1d", "ssm.conv_kernel", input.weight.rows(), true)?,
            input,
            output: self.linear("ssm_out", self.width, z.weight.rows())?,
            recurrence: Recurrence::Scan { scan, z, beta, alpha },
        })))
    }

    /// Gated DeltaNet. `tiled` is that of [`ScanRule::Delta`].
    pub fn delta_net(&mut self, tiled: bool) -> Result<Mixer> {
        let [key_heads, key_dim, heads, value_dim] = self.scan_heads()?;
        let scan = Scan {
            id: self.next_cache_id(),
            rule: ScanRule::Delta { tiled },
            key_heads,
            key_dim,
            value_dim,
            a: self.tensors.vector(&self.name("ssm_a"), 1, heads)?,
            dt_bias: self.tensors.vector(&self.name("ssm_dt.bias"), 1, heads)?,
            norm: self.norm("ssm_norm", value_dim)?,
        };
        let ([input, z], [beta, alpha]) = (self.qkv_and_z(&scan, tiled)?, self.beta_and_alpha(&scan, tiled)?);
        self.scanning_mixer(scan, [input, z, alpha], Some(beta))
    }

    pub fn mamba2(&mut self) -> Result<Mixer> {
        let [key_heads, key_dim, heads, value_dim] = self.scan_heads()?;
        let (values, convolved) = (heads * value_dim, heads * value_dim + 2 * key_heads * key_dim);
        let weight = self.tensors.vector(&self.name("ssm_norm.weight"), key_heads, values / key_heads)?;
        let scan = Scan {
            id: self.next_cache_id(),
            rule: ScanRule::Selective { skip: self.tensors.vector(&self.name("ssm_d"), heads, 1)? },
            key_heads,
            key_dim,
            value_dim,
            a: self.tensors.vector(&self.name("ssm_a"), heads, 1)?,
            dt_bias: self.tensors.vector(&self.name("ssm_dt.bias"), 1, heads)?,
            norm: RmsNorm { weight, epsilon: self.epsilon },
        };
        let [z, input, dt] =
            parts(&self.linear("ssm_in", values + convolved + heads, self.width)?, [values, convolved, heads]);
        self.scanning_mixer(scan, [input, z, dt], None)
    }

    /// LFM2's gated short convolution.
    pub fn short_conv(&mut self) -> Result<Mixer> {
        let width = self.width;
        let [before, after, input] = parts(&self.linear("shortconv.in_proj", 3 * width, width)?, [width; 3]);
        Ok(Mixer::Recurrent(Box::new(RecurrentMixer {
            norm: self.norm("attn_norm", width)?,
            conv: self.causal_conv("shortconv.conv", "shortconv.l_cache", width, false)?,
            input,
            recurrence: Recurrence::Gates([before, after]),
            output: self.linear("shortconv.out_proj", width, width)?,
        })))
    }

    fn qkv_and_z(&mut self, scan: &Scan, tiled: bool) -> Result<[Linear; 2]> {
        let (width, key, values) = (self.width, scan.key_dim, scan.value_heads() * scan.value_dim);
        let qkv = 2 * scan.key_heads * key + values;
        if self.has("attn_qkv_gate") {
            let both = self.linear("attn_qkv_gate", qkv + values, width)?;
            return Ok(parts(&both, [qkv, values]));
        }
        // The checkpoint's own order: each key head's query, key, values and their gates.
        if self.has("ssm_in") && !tiled {
            let (all, own) = (self.linear("ssm_in", qkv + values, width)?, values / scan.key_heads);
            let mut take = |runs: &[_]| self.interleaved(&all, 2 * (key + own), runs);
            return Ok([take(&[(0, key), (key, key), (2 * key, own)]), take(&[(2 * key + own, own)])]);
        }
        Ok([self.linear("attn_qkv", qkv, width)?, self.linear("attn_gate", values, width)?])
    }

    fn beta_and_alpha(&mut self, scan: &Scan, tiled: bool) -> Result<[Linear; 2]> {
        let (width, heads) = (self.width, scan.value_heads());
        if self.has("ssm_beta_alpha") {
            let both = self.linear("ssm_beta_alpha", 2 * heads, width)?;
            return Ok(parts(&both, [heads; 2]));
        }
        // The checkpoint's own order: each key head's betas, and then its alphas.
        if self.has("ssm_ba") && !tiled {
            let (both, own) = (self.linear("ssm_ba", 2 * heads, width)?, heads / scan.key_heads);
            return Ok([0, own].map(|start| self.interleaved(&both, 2 * own, &[(start, own)])));
        }
        Ok([self.linear("ssm_beta", heads, width)?, self.linear("ssm_alpha", heads, width)?])
    }
}
