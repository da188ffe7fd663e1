//! The sampling settings that a request starts from: a flag, or else what Ollama's store keeps with the model, or else
//! the file's `general.sampling.*` key, or else llama-server's default.

use std::error::Error;
use std::ops::RangeInclusive;

use candor_models::gguf::Metadata;
use candor_models::source::Stored;

use crate::engine::Sampling;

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
    /// Makes replies repeatable; -1 is a new seed for each request [default: -1]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    seed: Option<i64>,
}

/// Looks settings up, and remembers what it found where.
struct Lookup<'a> {
    metadata: &'a Metadata,
    stored: &'a Stored,
    keys: Vec<String>,
    report: Vec<String>,
}

impl Lookup<'_> {
    /// `name` is the request's field, and the flag is named after it.
    fn get(
        &mut self,
        name: &str,
        flag: Option<impl Into<f64>>,
        key: Option<&str>,
        default: f64,
        valid: RangeInclusive<f32>,
    ) -> Result<f64, Box<dyn Error>> {
        let flag_name = format!("--{}", name.replace('_', "-"));
        let key = key.map(|key| format!("{PREFIX}{key}"));
        self.keys.extend(key.clone());
        let (value, source, origin) = if let Some(value) = flag {
            (value.into(), " (flag)", flag_name.clone())
        } else if let Some(value) = self.stored.number(name) {
            (value, " (stored)", format!("the stored {name}"))
        } else if let Some(key) = key
            && let Some(value) = self.metadata.float(&key).map_err(|error| format!("{error}; pass {flag_name}"))?
        {
            (value, " (file)", format!("the file's {key}"))
        } else {
            (default, "", String::new())
        };
        if !valid.contains(&(value as f32)) {
            let (least, most) = valid.into_inner();
            return Err(format!("{origin} is {value}; pass {flag_name} with a value from {least} to {most}").into());
        }
        self.report.push(format!("{name}={}{source}", value as f32));
        Ok(value)
    }
}

impl SamplingArgs {
    /// Resolves the settings and logs each with its source.
    pub fn resolve(&self, metadata: &Metadata, stored: &Stored) -> Result<Sampling, Box<dyn Error>> {
        let base = Sampling::default();
        let mut lookup = Lookup { metadata, stored, keys: Vec::new(), report: Vec::new() };
        let mut real = |name, flag: Option<f64>, key, default: f32, valid| {
            lookup.get(name, flag, key, default.into(), valid).map(|value| value as f32)
        };
        let mut sampling = Sampling {
            temperature: real("temperature", self.temperature, Some("temp"), base.temperature, Sampling::TEMPERATURE)?,
            top_p: real("top_p", self.top_p, Some("top_p"), base.top_p, Sampling::PROBABILITY)?,
            min_p: real("min_p", self.min_p, Some("min_p"), base.min_p, Sampling::PROBABILITY)?,
            repeat_penalty: real("repeat_penalty", self.repeat_penalty, Some("penalty_repeat"), 1.0, Sampling::FACTOR)?,
            presence_penalty: real("presence_penalty", self.presence_penalty, None, 0.0, Sampling::PENALTY)?,
            frequency_penalty: real("frequency_penalty", self.frequency_penalty, None, 0.0, Sampling::PENALTY)?,
            seed: self.seed.or(stored.number("seed").map(|seed| seed as i64)).and_then(|seed| seed.try_into().ok()),
            ..base
        };
        // -1 means "all tokens" for both.
        let mut count = |name, flag: Option<i32>, key, default: usize| {
            let value = lookup.get(name, flag, Some(key), default as f64, -1.0..=i32::MAX as f32);
            value.map(|value| (value >= 0.0).then_some(value as usize))
        };
        sampling.top_k = count("top_k", self.top_k, "top_k", sampling.top_k)?.unwrap_or(0);
        sampling.repeat_last_n =
            count("repeat_last_n", self.repeat_last_n, "penalty_last_n", sampling.repeat_last_n)?.unwrap_or(usize::MAX);

        let source = if self.seed.is_some() { "flag" } else { "stored" };
        lookup.report.extend(sampling.seed.map(|seed| format!("seed={seed} ({source})")));
        tracing::info!("sampling defaults: {}", lookup.report.join(" "));
        for key in metadata.keys().filter(|key| key.starts_with(PREFIX) && !lookup.keys.iter().any(|used| used == key))
        {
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
