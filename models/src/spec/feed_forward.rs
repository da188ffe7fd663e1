//! Reading a layer's feed-forward half: an MLP, or experts with their router.

use candor_kernels::{Activation, ExpertGroups, Mlp, Router, Routing, Scoring};

use super::block::{Block, parts};
use super::layer::{Combination, FeedForward, Moe};
use super::tensors::ANY;
use crate::error::{Result, refuse};

impl Block<'_, '_> {
    /// `ffn_gate`, `ffn_up` and `ffn_down` with a suffix. The first two may be fused, gate first.
    fn mlp(&mut self, suffix: &str, shape: [usize; 2], activation: Activation) -> Result<Mlp> {
        self.mlp_fused_as(self.has(&format!("ffn_gate_up{suffix}")).then_some("gate_up"), suffix, shape, activation)
    }

    fn mlp_fused_as(
        &mut self,
        fused: Option<&str>,
        suffix: &str,
        [count, width]: [usize; 2],
        activation: Activation,
    ) -> Result<Mlp> {
        let stem = |half: &str| format!("ffn_{half}{suffix}");
        let mut read = |half, rows, cols| self.tensors.linear(&self.name(&stem(half)), [count, rows, cols]);
        let down = read("down", width, ANY)?;
        let hidden = down.weight.cols();
        let (gate, up) = if !activation.has_gate() {
            (None, read("up", hidden, width)?)
        } else if let Some(fused) = fused {
            let [gate, up] = parts(&read(fused, 2 * hidden, width)?, [hidden; 2]);
            (Some(gate), up)
        } else {
            (Some(read("gate", hidden, width)?), read("up", hidden, width)?)
        };
        Ok(Mlp { gate, up, down, activation })
    }

    pub fn dense(&mut self, activation: Activation) -> Result<FeedForward> {
        Ok(FeedForward { dense: Some(self.mlp("", [1, self.width], activation)?), moe: None })
    }

    /// An MLP whose `ffn_up` starts with the gate.
    pub fn fused_dense(&mut self, activation: Activation) -> Result<FeedForward> {
        Ok(FeedForward { dense: Some(self.mlp_fused_as(Some("up"), "", [1, self.width], activation)?), moe: None })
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
        let shared = self.has("ffn_down_shexp").then(|| self.mlp("_shexp", [1, self.width], activation)).transpose()?;
        let (mut width, mut combination) = (self.width, Combination::Sum);
        if self.has("ffn_latent_down") && activation == Activation::SquaredRelu {
            let down = self.linear("ffn_latent_down", ANY, width)?;
            width = down.weight.rows();
            combination = Combination::Latent([down, self.linear("ffn_latent_up", self.width, width)?]);
        }
        let moe = Moe { router, experts: self.mlp("_exps", [count, width], activation)?, combination };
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
            bias,
            groups: (groups_used < group_count).then_some(ExpertGroups {
                count: group_count,
                used: groups_used,
                rated_by,
            }),
            normalize: keys.flag("expert_weights_norm")?.or(keys.flag("norm_top_k_prob")?).unwrap_or(normalize),
            scale: keys.positive("expert_weights_scale")?.unwrap_or(1.0) as f32,
            ..Routing::plain(used, scoring)
        })
    }
}
