//! What the rules ask of one file's tensors, and where a plan departs from that. Only a layer's experts can be placed
//! apart from it, and only together. Placement changes no result, so the rest earns warnings and no refusal.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{BufferType, ExpertArgs, Matcher, Rule};
use crate::plan::ExpertsOn;

pub(in crate::cli) struct ExpertRules {
    rules: Vec<Rule>,
    tensors: Vec<RuledTensor>,
}

struct RuledTensor {
    name: String,
    role: TensorRole,
    /// The first rule that matches it.
    rule: Option<usize>,
}

/// What decides a tensor's device.
#[derive(Clone, Copy, PartialEq)]
enum TensorRole {
    ExpertMatrix(usize),
    InLayer(usize),
    Embeddings,
    Output,
    /// It is small, and is wherever it is needed: an expert's bias, or RoPE's factors.
    Anywhere,
}

impl TensorRole {
    fn of(name: &str) -> TensorRole {
        let in_block = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        match in_block.and_then(|(layer, part)| Some((layer.parse().ok()?, part))) {
            Some((layer, part)) if part.ends_with("_exps.weight") => TensorRole::ExpertMatrix(layer),
            Some((_, part)) if part.ends_with("_exps.bias") => TensorRole::Anywhere,
            Some((layer, _)) => TensorRole::InLayer(layer),
            None if name.starts_with("token_embd.") => TensorRole::Embeddings,
            None if name.starts_with("output") => TensorRole::Output,
            None => TensorRole::Anywhere,
        }
    }
}

/// One device's part in a plan: its name, its layers, and the layers whose experts it holds.
pub(in crate::cli) type Holder<'a> = (&'a str, &'a Range<usize>, &'a [usize]);

impl ExpertArgs {
    pub(in crate::cli) fn resolve<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<ExpertRules, String> {
        let ruled = |name: &str| {
            let role = TensorRole::of(name);
            Ok(RuledTensor { name: name.to_owned(), role, rule: self.first_match(name, role)? })
        };
        let tensors = names.filter(|_| !self.0.is_empty()).map(ruled).collect::<Result<_, String>>()?;
        Ok(ExpertRules { rules: self.0.clone(), tensors })
    }

    fn first_match(&self, name: &str, role: TensorRole) -> Result<Option<usize>, String> {
        for (index, Rule { words, matcher, .. }) in self.0.iter().enumerate() {
            let matches = match matcher {
                Matcher::ExpertsBefore(end) => matches!(role, TensorRole::ExpertMatrix(layer) if layer < *end),
                Matcher::Pattern(regex) => regex
                    .is_match(name)
                    .map_err(|cause| format!("{words} cannot be matched with {name}: {cause}; simplify the pattern"))?,
            };
            if matches {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }
}

impl ExpertRules {
    /// What is asked for each of a layer's expert matrices.
    fn by_layer(&self) -> BTreeMap<usize, Vec<Option<&BufferType>>> {
        let mut layers = BTreeMap::<_, Vec<_>>::new();
        for tensor in &self.tensors {
            if let TensorRole::ExpertMatrix(layer) = tensor.role {
                layers.entry(layer).or_default().push(tensor.rule.map(|rule| &self.rules[rule].buffer));
            }
        }
        layers
    }

    /// One matrix on the CPU takes the others there. Experts are held to a card only if all their matrices are, since
    /// a further `--n-cpu-moe` would match any other.
    pub(in crate::cli) fn placed(&self) -> BTreeMap<usize, ExpertsOn> {
        let place = |asked: Vec<Option<&BufferType>>| match asked.contains(&Some(&BufferType::Cpu)) {
            true => Some(ExpertsOn::Cpu),
            false => asked.iter().all(|buffer| matches!(buffer, Some(BufferType::Card(_)))).then_some(ExpertsOn::Gpu),
        };
        self.by_layer().into_iter().filter_map(|(layer, asked)| Some((layer, place(asked)?))).collect()
    }

    /// The flags as they were given.
    pub(in crate::cli) fn words(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().map(|rule| rule.words.as_str())
    }

    /// Whatever a plan with these devices, of which the host is the last, does not do as it was asked to.
    pub(in crate::cli) fn warnings(&self, devices: &[Holder]) -> Vec<String> {
        let mut warnings: Vec<_> = (0..self.rules.len()).filter_map(|rule| self.departure(rule, devices)).collect();
        let on_cpu = |buffer: &Option<&BufferType>| *buffer == Some(&BufferType::Cpu);
        let in_part =
            self.by_layer().into_values().filter(|asked| asked.iter().any(on_cpu) && !asked.iter().all(on_cpu));
        if let layers @ 1.. = in_part.count() {
            warnings.push(format!(
                "--override-tensor sends only some expert matrices of {layers} layers to the CPU. A layer's gate, up \
                 and down move together, so all of them go"
            ));
        }
        warnings
    }

    fn departure(&self, rule: usize, devices: &[Holder]) -> Option<String> {
        let Rule { words, matcher, buffer } = &self.rules[rule];
        let mut matched = self.tensors.iter().filter(|tensor| tensor.rule == Some(rule)).peekable();
        let asked = match (matcher, buffer) {
            (Matcher::ExpertsBefore(0), _) => return None,
            (Matcher::ExpertsBefore(_), _) if self.by_layer().is_empty() => {
                return Some(format!("{words} has no effect: the model has no experts"));
            }
            _ if matched.peek().is_none() => {
                return Some(format!("{words} has no effect: it matches no tensor, or only those of an earlier flag"));
            }
            (_, BufferType::Foreign) => {
                return Some(format!("{words} is not followed: candor's buffer types are CPU, CUDA0, CUDA1 and so on"));
            }
            (_, BufferType::Cpu) => devices.last()?.0,
            (_, BufferType::Card(name)) => name,
        };
        let placed = matched.filter_map(|tensor| Some((&tensor.name, holder(tensor.role, devices)?)));
        let elsewhere: Vec<_> = placed.filter(|(_, device)| *device != asked).collect();
        let ((example, device), count) = (elsewhere.first()?, elsewhere.len());
        let why = match buffer {
            BufferType::Cpu => "only routed experts can leave their layer; --gpu-layers moves whole layers",
            _ => "the plan chooses each layer's device, among the cards in CUDA_VISIBLE_DEVICES",
        };
        Some(format!(
            "{words} is not followed for {count} of its tensors, such as {example}, which is on {device}: {why}"
        ))
    }
}

/// None for a tensor that may be anywhere, or is not used.
fn holder<'a>(role: TensorRole, devices: &[Holder<'a>]) -> Option<&'a str> {
    let device = match role {
        TensorRole::ExpertMatrix(layer) => devices.iter().find(|(_, _, experts)| experts.contains(&layer)),
        TensorRole::InLayer(layer) => devices.iter().find(|(_, layers, _)| layers.contains(&layer)),
        TensorRole::Embeddings => devices.last(),
        TensorRole::Output => devices.iter().max_by_key(|(_, layers, _)| layers.end),
        TensorRole::Anywhere => None,
    };
    device.map(|(name, ..)| *name)
}
