//! `--cpu-moe`, `--n-cpu-moe` and `--override-tensor`, as llama.cpp reads them: each is a rule about tensors, and a
//! tensor goes where the first rule on the command line that matches its name says. `rules` applies them to a file.

mod rules;
#[cfg(test)]
mod tests;

use clap::{ArgMatches, Args, Command, FromArgMatches};
use fancy_regex::Regex;

pub(super) use rules::ExpertRules;

#[derive(Args)]
#[group(skip)]
struct UnorderedArgs {
    /// Keep the experts of every layer in the host's memory, while attention and the cache are on GPUs
    #[arg(long, help_heading = "Hardware")]
    cpu_moe: bool,
    /// The same for the first N layers. Without --gpu-layers, more follow if the window needs the room
    #[arg(long, help_heading = "Hardware", value_name = "N")]
    n_cpu_moe: Vec<usize>,
    /// The same for layers whose experts' names match, such as exps=CPU. With CUDA0 for CPU, they stay with their
    /// layer. The first match counts
    #[arg(long, help_heading = "Hardware", value_name = "REGEX=BUFFER,...", value_delimiter = ',', value_parser = pattern)]
    override_tensor: Vec<Rule>,
}

/// The rules in the order in which they were given.
pub(super) struct ExpertArgs(Vec<Rule>);

#[derive(Clone)]
struct Rule {
    /// The flag and its value.
    words: String,
    matcher: Matcher,
    buffer: BufferType,
}

#[derive(Clone)]
enum Matcher {
    /// The experts of the layers before this one.
    ExpertsBefore(usize),
    /// Tensors whose names have a match anywhere.
    Pattern(Regex),
}

/// What follows the `=`.
#[derive(Clone, PartialEq)]
enum BufferType {
    Cpu,
    /// By the plan's name for it.
    Card(String),
    /// One of a back end that candor does not have.
    Foreign,
}

fn pattern(text: &str) -> Result<Rule, String> {
    let Some((regex, buffer)) = text.rsplit_once('=') else {
        return Err(
            "expected REGEX=BUFFER, such as exps=CPU. A comma ends a pattern, so there can be none in one".into()
        );
    };
    let regex = Regex::new(regex).map_err(|cause| format!("{regex} is not a regular expression: {cause}"))?;
    let buffer = match buffer.trim().to_lowercase() {
        name if name.starts_with("cpu") || name == "cuda_host" => BufferType::Cpu,
        name if name.strip_prefix("cuda").is_some_and(|number| number.parse::<u32>().is_ok()) => BufferType::Card(name),
        _ => BufferType::Foreign,
    };
    Ok(Rule { words: format!("--override-tensor {text}"), matcher: Matcher::Pattern(regex), buffer })
}

impl FromArgMatches for ExpertArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let UnorderedArgs { cpu_moe, n_cpu_moe, override_tensor } = UnorderedArgs::from_arg_matches(matches)?;
        let places = |id| matches.indices_of(id).into_iter().flatten();
        let before = |words, layer| Rule { words, matcher: Matcher::ExpertsBefore(layer), buffer: BufferType::Cpu };
        let mut rules: Vec<_> = places("override_tensor").zip(override_tensor).collect();
        rules.extend(places("cpu_moe").zip(cpu_moe.then(|| before("--cpu-moe".into(), usize::MAX))));
        rules.extend(places("n_cpu_moe").zip(n_cpu_moe.into_iter().map(|n| before(format!("--n-cpu-moe {n}"), n))));
        rules.sort_by_key(|(place, _)| *place);
        Ok(ExpertArgs(rules.into_iter().map(|(_, rule)| rule).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|later| self.0.extend(later.0))
    }
}

impl Args for ExpertArgs {
    fn augment_args(command: Command) -> Command {
        UnorderedArgs::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        UnorderedArgs::augment_args_for_update(command)
    }
}
