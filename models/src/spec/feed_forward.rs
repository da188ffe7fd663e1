//! Reading a layer's feed-forward half: a gated MLP, or experts with their router.

use candor_kernels::{Activation, ExpertGroups, GatedMlp, Router, Routing, Scoring};

use super::block::{Block, slice};
use super::layer::{Combination, FeedForward, Moe};
use super::tensors::ANY;
use crate::error::{Result, refuse};

impl Block<'_, '_> {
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
        let shared = self.has("ffn_down_shexp").then(|| self.mlp("_shexp", 1, activation)).transpose()?;
        let moe = Moe { router, experts: self.mlp("_exps", count, activation)?, combination: Combination::Sum };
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
