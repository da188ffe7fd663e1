//! The sampling settings that a request starts from: a flag, or else what Ollama's store keeps with the model, or else
//! the file's `general.sampling.*` key, or else llama-server's default.

use std::error::Error;
use std::ops::RangeInclusive;

use candor_models::gguf::Metadata;
use candor_models::source::Stored;

use crate::engine::{SamplerKind, Sampling};

const PREFIX: &str = "general.sampling.";

#[derive(clap::Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Sampling (a request's fields come first; the file's general.sampling keys come next)")]
pub(super) struct SamplingArgs {
    /// 0 always takes the likeliest token [default: 0.8]
    #[arg(long, visible_alias = "temp", value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draw from the K likeliest tokens; 0 is off [default: 40]
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<i32>,
    /// Draw from the likeliest tokens that add up to P; 1 is off [default: 0.95]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Leave out tokens under P times as likely as the best; 0 is off [default: 0.05]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f64>,
    /// Damp the logits of recent tokens by this factor [default: 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repeat_penalty: Option<f64>,
    /// Subtract this from the logits of recent tokens [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f64>,
    /// Subtract this from a token's logit for each recent use [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f64>,
    /// How many tokens count as recent; -1 is all [default: 64]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    repeat_last_n: Option<i32>,
    /// Draw from the tokens of most typical surprise that add up to P; 1 is off [default: 1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    typical_p: Option<f64>,
    /// Leave out tokens over N standard deviations below the best; -1 is off [default: -1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    top_n_sigma: Option<f64>,
    /// How often XTC leaves out the likeliest tokens; 0 is off [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    xtc_probability: Option<f64>,
    /// How likely a token must be for XTC to leave it out [default: 0.1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    xtc_threshold: Option<f64>,
    /// DRY's penalty for extending a repetition; 0 is off [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    dry_multiplier: Option<f64>,
    /// The factor by which that grows with each repeated token [default: 1.75]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    dry_base: Option<f64>,
    /// How many tokens may repeat before it applies [default: 2]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    dry_allowed_length: Option<i32>,
    /// How many tokens DRY looks at; -1 is all [default: 64]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    dry_penalty_last_n: Option<i32>,
    /// Text that ends a repetition, or none. May be repeated [default: a line break, :, " and *]
    #[arg(long, value_name = "TEXT")]
    dry_sequence_breaker: Vec<String>,
    /// The samplers that apply, in order [default: penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature]
    #[arg(long, value_name = "NAMES", value_parser = order, overrides_with = "sampler_seq")]
    samplers: Option<SamplerOrder>,
    /// The same by their letters [default: edskypmxt]
    #[arg(long, value_name = "LETTERS", value_parser = order_of_letters)]
    sampler_seq: Option<SamplerOrder>,
    /// Makes replies repeatable; -1 is a new seed for each request [default: -1]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    seed: Option<i64>,
}

/// The settings that are logged only when something has set them.
const UNUSUAL: [&str; 4] = ["typical", "top_n", "xtc", "dry"];

fn order(names: &str) -> Result<SamplerOrder, String> {
    SamplerKind::order(names.split([';', ','])).map(SamplerOrder)
}

fn order_of_letters(letters: &str) -> Result<SamplerOrder, String> {
    SamplerKind::order_of_letters(letters).map(SamplerOrder)
}

#[derive(Clone)]
struct SamplerOrder(Vec<SamplerKind>);

impl SamplingArgs {
    /// Resolves the settings and logs each with its source.
    pub fn resolve(&self, metadata: &Metadata, stored: &Stored) -> Result<Sampling, Box<dyn Error>> {
        let (mut sampling, mut report, mut keys) = (Sampling::default(), Vec::new(), Vec::new());
        // `name` is the request's field, and the flag is named after it.
        let mut find = |name: &str, given: Option<f64>, key: Option<&str>, default: f64, valid: RangeInclusive<f32>| {
            let (flag, key) = (format!("--{}", name.replace('_', "-")), key.map(|key| format!("{PREFIX}{key}")));
            keys.extend(key.clone());
            let (value, source, origin) = if let Some(value) = given {
                (value, " (flag)", flag.clone())
            } else if let Some(value) = stored.number(name) {
                (value, " (stored)", format!("the stored {name}"))
            } else if let Some(key) = key
                && let Some(value) = metadata.float(&key).map_err(|error| format!("{error}; pass {flag}"))?
            {
                (value, " (file)", format!("the file's {key}"))
            } else {
                (default, "", String::new())
            };
            if !valid.contains(&(value as f32)) {
                let (least, most) = valid.into_inner();
                return Err(format!("{origin} is {value}; pass {flag} with a value from {least} to {most}"));
            }
            let is_told = !source.is_empty() || !UNUSUAL.iter().any(|start| name.starts_with(start));
            report.extend(is_told.then(|| format!("{name}={}{source}", value as f32)));
            Ok(value)
        };
        // In the order of the tables.
        let reals = [
            self.temperature,
            self.top_p,
            self.min_p,
            self.repeat_penalty,
            self.presence_penalty,
            self.frequency_penalty,
            self.typical_p,
            self.top_n_sigma,
            self.xtc_probability,
            self.xtc_threshold,
            self.dry_multiplier,
            self.dry_base,
        ];
        let counts = [self.top_k, self.repeat_last_n, self.dry_allowed_length, self.dry_penalty_last_n];
        for (real, given) in Sampling::REALS.iter().zip(reals) {
            *(real.field)(&mut sampling) =
                find(real.name, given, real.key, real.get(&sampling).into(), real.valid.clone())? as f32;
        }
        for (count, given) in Sampling::COUNTS.iter().zip(counts) {
            let value =
                find(count.name, given.map(f64::from), count.key, count.get(&sampling) as f64, -1.0..=i32::MAX as f32)?;
            *(count.field)(&mut sampling) = if value < 0.0 { *count.valid.end() } else { value as usize };
        }
        sampling.seed =
            self.seed.or(stored.number("seed").map(|seed| seed as i64)).and_then(|seed| seed.try_into().ok());
        let source = if self.seed.is_some() { "flag" } else { "stored" };
        report.extend(sampling.seed.map(|seed| format!("seed={seed} ({source})")));
        if let Some(SamplerOrder(order)) = self.sampler_seq.clone().or(self.samplers.clone()) {
            report.push(format!("samplers={} (flag)", Vec::from_iter(order.iter().map(|kind| kind.name())).join(";")));
            sampling.order = order;
        }
        if !self.dry_sequence_breaker.is_empty() {
            sampling.dry_sequence_breakers =
                self.dry_sequence_breaker.iter().filter(|text| *text != "none").cloned().collect();
        }
        tracing::info!("sampling defaults: {}", report.join(" "));
        for key in metadata.keys().filter(|key| key.starts_with(PREFIX) && !keys.iter().any(|used| used == key)) {
            tracing::warn!("the file suggests {key}, which is not applied: candor has no such sampling setting");
        }
        Ok(sampling)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_beats_the_file_which_beats_the_default() {
        let mut file = Metadata::default();
        assert_eq!(SamplingArgs::default().resolve(&file, &Stored::default()).unwrap(), Sampling::default());
        file.set("general.sampling.temp", 0.6f32).set("general.sampling.top_k", 20i32);
        file.set("general.sampling.penalty_last_n", -1i32);
        assert_eq!(
            SamplingArgs { top_k: Some(5), ..SamplingArgs::default() }.resolve(&file, &Stored::default()).unwrap(),
            Sampling { temperature: 0.6, top_k: 5, repeat_last_n: usize::MAX, ..Sampling::default() }
        );
        let off = SamplingArgs { top_k: Some(-1), ..SamplingArgs::default() }.resolve(&file, &Stored::default());
        assert_eq!(off.unwrap().top_k, 0);
    }

    #[test]
    fn each_flag_sets_the_field_of_its_name() {
        let with = |name: &str, value: &str| {
            let command = <SamplingArgs as clap::Args>::augment_args(clap::Command::new("candor"));
            let matches = command.get_matches_from(["candor", &format!("--{}", name.replace('_', "-")), value]);
            let args = <SamplingArgs as clap::FromArgMatches>::from_arg_matches(&matches).unwrap();
            args.resolve(&Metadata::default(), &Stored::default()).unwrap()
        };
        assert!(Sampling::REALS.iter().all(|real| real.get(&with(real.name, "0.375")) == 0.375));
        assert!(Sampling::COUNTS.iter().all(|count| count.get(&with(count.name, "7")) == 7));
    }

    #[test]
    fn a_flag_takes_what_a_request_does() {
        let flags =
            SamplingArgs { presence_penalty: Some(50.0), repeat_penalty: Some(0.01), ..SamplingArgs::default() };
        assert_eq!(flags.resolve(&Metadata::default(), &Stored::default()).unwrap().presence_penalty, 50.0);
    }

    #[test]
    fn a_bad_key_is_named_and_a_flag_gets_past_it() {
        let mut file = Metadata::default();
        file.set("general.sampling.top_p", 95.0f32);
        let message = SamplingArgs::default().resolve(&file, &Stored::default()).unwrap_err().to_string();
        assert!(message.contains("general.sampling.top_p is 95") && message.contains("--top-p"), "{message}");
        assert_eq!(
            SamplingArgs { top_p: Some(0.5), ..SamplingArgs::default() }
                .resolve(&file, &Stored::default())
                .unwrap()
                .top_p,
            0.5
        );
        assert!(
            SamplingArgs { top_p: Some(f64::NAN), ..SamplingArgs::default() }
                .resolve(&file, &Stored::default())
                .is_err()
        );
    }
}
