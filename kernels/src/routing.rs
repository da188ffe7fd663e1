//! Top-k routing in a mixture of experts: picking a token's experts from the router's logits.

use crate::{Linear, Vector};

/// How logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    /// The square root of the softplus.
    RootSoftplus,
}

/// Group-limited routing: experts are split into `count` equal groups, and only the `used` best groups are chosen from.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
    /// A group is rated by the sum of this many of its best experts: one or two.
    pub rated_by: usize,
}

#[derive(Clone)]
pub struct Router {
    /// A row for each expert.
    pub logits: Linear,
    pub routing: Routing,
}

#[derive(Clone)]
pub struct Routing {
    /// The k of top-k.
    pub used: usize,
    /// Multiplies the logits before they are scored.
    pub logit_scale: f32,
    pub scoring: Scoring,
    /// Added to the scores for choosing experts, but not for weighting them.
    pub bias: Option<Vector>,
    pub groups: Option<ExpertGroups>,
    /// Hash routing: for each token id, as integers, `used` distinct experts. The scores then only weigh them.
    pub by_token: Option<Vector>,
    /// Whether the chosen experts' weights are made to sum to one, before `scale`.
    pub normalize: bool,
    pub scale: f32,
}

/// One of the experts that a token goes through, and the weight of its result.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ExpertPick {
    pub expert: u32,
    pub weight: f32,
}

pub(crate) fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

impl Routing {
    /// Top-k of the scores, whose weights sum to one.
    pub fn plain(used: usize, scoring: Scoring) -> Routing {
        Routing {
            used,
            logit_scale: 1.0,
            scoring,
            bias: None,
            groups: None,
            by_token: None,
            normalize: true,
            scale: 1.0,
        }
    }

    /// Fills `chosen` with distinct experts, whatever the logits hold. `work` has room for two values per expert.
    pub(crate) fn choose(&self, token: u32, logits: &[f32], work: &mut [f32], chosen: &mut [ExpertPick]) {
        let (scores, ranks) = work[..2 * logits.len()].split_at_mut(logits.len());
        let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max) * self.logit_scale;
        for (score, logit) in scores.iter_mut().zip(logits.iter().map(|logit| logit * self.logit_scale)) {
            *score = match self.scoring {
                Scoring::Softmax => (logit - peak).exp(),
                Scoring::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
                Scoring::RootSoftplus => softplus(logit).sqrt(),
            };
        }
        let total: f32 = if self.scoring == Scoring::Softmax { scores.iter().sum() } else { 1.0 };
        for (expert, (score, rank)) in scores.iter_mut().zip(ranks.iter_mut()).enumerate() {
            *score /= total;
            // `max` also replaces a NaN, which leaves minus infinity to mean "out of the running".
            *rank = (*score + self.bias.as_ref().map_or(0.0, |bias| bias[expert])).max(-1e30);
        }
        if let Some(groups) = self.groups {
            groups.exclude_worst(ranks);
        }
        for (nth, pick) in chosen.iter_mut().enumerate() {
            let best = match &self.by_token {
                Some(table) => table.integers()[token as usize * self.used + nth] as usize,
                None => {
                    (0..ranks.len()).fold(0, |best, expert| if ranks[expert] > ranks[best] { expert } else { best })
                }
            };
            ranks[best] = f32::NEG_INFINITY;
            *pick = ExpertPick { expert: best as u32, weight: scores[best] };
        }
        let total = if self.normalize { chosen.iter().map(|pick| pick.weight).sum::<f32>() + 1e-20 } else { 1.0 };
        chosen.iter_mut().for_each(|pick| pick.weight *= self.scale / total);
    }
}

impl ExpertGroups {
    fn exclude_worst(self, ranks: &mut [f32]) {
        let rating = |group: &[f32]| {
            let start = [f32::NEG_INFINITY; 2];
            let best =
                group.iter().fold(start, |[first, second], &rank| [first.max(rank), second.max(first.min(rank))]);
            best[..self.rated_by].iter().sum::<f32>()
        };
        let size = ranks.len() / self.count;
        for _ in self.used..self.count {
            let running = ranks.chunks_mut(size).filter(|group| group[0] > f32::NEG_INFINITY);
            if let Some(worst) = running.min_by(|a, b| rating(a).total_cmp(&rating(b))) {
                worst.fill(f32::NEG_INFINITY);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain(scoring: Scoring) -> Routing {
        Routing::plain(2, scoring)
    }

    fn choose(routing: &Routing, logits: &[f32]) -> [ExpertPick; 2] {
        let mut chosen = [ExpertPick::default(); 2];
        routing.choose(1, logits, &mut vec![0.0; 2 * logits.len()], &mut chosen);
        chosen
    }

    #[test]
    fn the_bias_chooses_but_does_not_weigh() {
        let routing = Routing { bias: Some(vec![0.0, 0.0, 9.0].into()), scale: 2.0, ..plain(Scoring::Sigmoid) };
        let chosen = choose(&routing, &[0.0, -1.0, 0.0]);
        assert_eq!(chosen, [ExpertPick { expert: 2, weight: 1.0 }, ExpertPick { expert: 0, weight: 1.0 }]);
    }

    #[test]
    fn the_logits_are_scaled_before_the_softmax() {
        let routing = Routing { logit_scale: 3f32.ln() / 8.0, ..plain(Scoring::Softmax) };
        let chosen = choose(&routing, &[0.0, -1.0, 8.0]);
        assert_eq!(chosen.map(|pick| (pick.expert, (pick.weight * 100.0).round())), [(2, 75.0), (0, 25.0)]);
    }

    #[test]
    fn a_table_chooses_and_the_scores_weigh() {
        let by_token = Some([0, 1, 2, 0].map(f32::from_bits).to_vec().into());
        let chosen = choose(&Routing { by_token, ..plain(Scoring::RootSoftplus) }, &[100.0, 9999.0, 900.0]);
        assert_eq!(chosen.map(|pick| (pick.expert, (pick.weight * 100.0).round())), [(2, 75.0), (0, 25.0)]);
    }

    #[test]
    fn a_group_is_rated_by_its_best_one_or_two() {
        for (rated_by, expected) in [(1, [0, 1]), (2, [3, 2])] {
            let routing =
                Routing { groups: Some(ExpertGroups { count: 2, used: 1, rated_by }), ..plain(Scoring::Sigmoid) };
            assert_eq!(choose(&routing, &[3.0, -3.0, 1.0, 2.0]).map(|pick| pick.expert), expected);
        }
    }

    #[test]
    fn broken_logits_still_give_distinct_experts() {
        assert_eq!(choose(&plain(Scoring::Softmax), &[f32::NAN; 4]).map(|pick| pick.expert), [0, 1]);
    }
}
