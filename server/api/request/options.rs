//! The fields that chat and raw completions share, with the additions that llama-server and vLLM made to them.

use std::collections::BTreeMap;

use candor_models::Token;
use serde::Deserialize;
use serde_json::Value;

use super::defaults::ReasoningFormat;
use super::fields::Fields;
use super::{OnOverflow, Options, tools};
use crate::api::error::ApiError;
use crate::engine::Sampling;
use crate::output::OutputOptions;

/// Fields that change the result on other servers and are not implemented here, with the values at which they do not.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    // Constraints on the reply.
    ("grammar", &[r#""""#]),
    ("structured_outputs", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("stop_token_ids", &["[]"]),
    ("n_indent", &["0"]),
    ("t_max_predict_ms", &["0", "-1"]),
    // Other samplers.
    ("typical_p", &["1"]),
    ("typ_p", &["1"]),
    ("tfs_z", &["1"]),
    ("top_a", &["0"]),
    ("top_n_sigma", &["0", "-1"]),
    ("mirostat", &["0"]),
    ("dynatemp_range", &["0"]),
    ("xtc_probability", &["0"]),
    ("dry_multiplier", &["0"]),
    ("adaptive_target", &["-1"]),
    ("min_keep", &["0", "1"]),
    ("samplers", &[]),
    ("use_beam_search", &["false"]),
    ("length_penalty", &["1"]),
    ("no_repeat_ngram_size", &["0"]),
    // Other prompts, weights and outputs.
    ("truncate_prompt_tokens", &[]),
    ("lora", &["[]"]),
    ("include_stop_str_in_output", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("prompt_logprobs", &[]),
    ("post_sampling_probs", &["false"]),
];

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum WireStop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum WireTruncation {
    Auto,
    Disabled,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub(in crate::api) fn read(fields: &Fields, defaults: &Options) -> Result<Options, ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    let samples = fields.get("n")?.or(fields.get("n_cmpl")?).unwrap_or(1);
    if fields.get::<usize>("best_of")?.is_some_and(|best_of| best_of != samples) {
        return Err(ApiError::unsupported("best_of"));
    }
    let names = ["max_completion_tokens", "max_tokens", "n_predict"];
    let max_tokens = names.into_iter().find_map(|name| count(fields, name, usize::MAX).transpose()).transpose()?;
    let stream_options = fields.get::<StreamOptions>("stream_options")?;
    Ok(Options {
        samples,
        max_tokens: max_tokens.or(defaults.max_tokens),
        min_tokens: fields.get("min_tokens")?.unwrap_or(0),
        sampling: sampling(fields, &defaults.sampling)?,
        output: output(fields, &defaults.output)?,
        stop: match fields.get("stop")? {
            Some(WireStop::One(stop)) => vec![stop],
            Some(WireStop::Many(stops)) => stops,
            None => defaults.stop.clone(),
        },
        ignore_eos: fields.get("ignore_eos")?.unwrap_or(defaults.ignore_eos),
        token_ids: fields.get("return_token_ids")?.unwrap_or(false),
        use_cache: fields.get("cache_prompt")?.unwrap_or(defaults.use_cache),
        cache_salt: fields.get("cache_salt")?,
        on_overflow: fields.get("truncation")?.map(|truncation| match truncation {
            WireTruncation::Auto => OnOverflow::Truncate,
            WireTruncation::Disabled => OnOverflow::Error,
        }),
        stream: fields.get("stream")?.unwrap_or(false),
        stream_usage: stream_options.and_then(|options| options.include_usage).unwrap_or(false),
        ..defaults.clone()
    })
}

fn output(fields: &Fields, defaults: &OutputOptions) -> Result<OutputOptions, ApiError> {
    let format = fields.get("response_format")?.map(|format| tools::schema("response_format", format));
    let bare = fields.get("json_schema")?.map(|schema| tools::bare_schema("json_schema", schema));
    let schema = match (format.transpose()?.flatten(), bare.transpose()?.flatten()) {
        (Some(_), Some(_)) => return Err(ApiError::field("json_schema", "cannot go with `response_format`")),
        (format, bare) => format.or(bare),
    };
    let inline = fields.get("reasoning_format")?.map(|format: ReasoningFormat| format == ReasoningFormat::None);
    Ok(OutputOptions {
        schema,
        inline_reasoning: inline.unwrap_or(defaults.inline_reasoning),
        ..OutputOptions::default()
    })
}

fn sampling(fields: &Fields, defaults: &Sampling) -> Result<Sampling, ApiError> {
    // vLLM's penalty is llama-server's over every token so far.
    let (repeat_penalty, repeat_last_n) = match (fields.get("repeat_penalty")?, fields.get("repetition_penalty")?) {
        (None, Some(penalty)) if penalty != 1.0 => (penalty, usize::MAX),
        (penalty, other) => (penalty.or(other).unwrap_or(defaults.repeat_penalty), defaults.repeat_last_n),
    };
    Ok(Sampling {
        temperature: fields.get("temperature")?.unwrap_or(defaults.temperature),
        top_k: count(fields, "top_k", 0)?.unwrap_or(defaults.top_k),
        top_p: fields.get("top_p")?.unwrap_or(defaults.top_p),
        min_p: fields.get("min_p")?.unwrap_or(defaults.min_p),
        repeat_penalty,
        repeat_last_n: count(fields, "repeat_last_n", usize::MAX)?.unwrap_or(repeat_last_n),
        presence_penalty: fields.get("presence_penalty")?.unwrap_or(defaults.presence_penalty),
        frequency_penalty: fields.get("frequency_penalty")?.unwrap_or(defaults.frequency_penalty),
        seed: match fields.raw("seed") {
            None => defaults.seed,
            // llama-server reports -1 as an unsigned number, and clients send that back.
            Some("-1" | "4294967295") => None,
            Some(seed) if seed.starts_with('-') => fields.get("seed")?.map(i64::cast_unsigned),
            Some(_) => fields.get("seed")?,
        },
        logit_bias: logit_bias(fields)?,
    })
}

/// A count in which -1 stands for `unlimited`.
fn count(fields: &Fields, name: &str, unlimited: usize) -> Result<Option<usize>, ApiError> {
    let convert = |number: i64| match number {
        -1 => Ok(unlimited),
        _ => number.try_into().map_err(|_| ApiError::field(name, "must be 0 or more, or -1 for no limit")),
    };
    fields.get(name)?.map(convert).transpose()
}

/// OpenAI's map from ids to biases, or llama-server's list of pairs. A bias of `false` bans its token.
fn logit_bias(fields: &Fields) -> Result<Vec<(Token, f32)>, ApiError> {
    const NAME: &str = "logit_bias";
    let pairs: Vec<(Token, Value)> = match fields.raw(NAME) {
        None => Vec::new(),
        Some(list) if list.starts_with('[') => fields.require(NAME)?,
        Some(_) => fields.require::<BTreeMap<_, _>>(NAME)?.into_iter().collect(),
    };
    let convert = |(token, bias): (Token, Value)| match bias.as_f64() {
        Some(bias) => Ok((token, bias as f32)),
        None if bias == false => Ok((token, f32::NEG_INFINITY)),
        None => Err(ApiError::field(NAME, format!("must give token {token} a number, or false to ban it"))),
    };
    pairs.into_iter().map(convert).collect()
}
