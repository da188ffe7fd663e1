//! The fields that chat and raw completions share, with the additions that llama-server and vLLM made to them.

use serde::Deserialize;

use super::defaults::ReasoningFormat;
use super::fields::Fields;
use super::{OnOverflow, Options, StreamUsage, sampling, tools};
use crate::api::error::ApiError;
use crate::output::{OutputOptions, Schema};

/// Fields that change the result on other servers and are not implemented here, with the values at which they do not.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    // Constraints on the reply.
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
    ("tfs_z", &["1"]),
    ("top_a", &["0"]),
    ("mirostat", &["0"]),
    ("dynatemp_range", &["0"]),
    ("adaptive_target", &["-1"]),
    ("min_keep", &["0", "1"]),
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

pub(in crate::api) fn read(fields: &Fields, defaults: &Options) -> Result<Options, ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    let samples = fields.first(&["n", "n_cmpl"])?.unwrap_or(1);
    if fields.get::<usize>("best_of")?.is_some_and(|best_of| best_of != samples) {
        return Err(ApiError::unsupported(fields.path_of("best_of")));
    }
    let max_tokens = first_count(fields, &["max_completion_tokens", "max_tokens", "n_predict"])?;
    let budget = first_count(fields, &["reasoning_budget", "thinking_budget_tokens", "thinking_token_budget"])?;
    Ok(Options {
        samples,
        max_tokens: max_tokens.or(defaults.max_tokens),
        min_tokens: fields.get("min_tokens")?.unwrap_or(0),
        reasoning_budget: budget.or(defaults.reasoning_budget),
        sampling: sampling::read(fields, &defaults.sampling)?,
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
        on_overflow: overflow_policy(fields)?,
        stream: fields.get("stream")?.unwrap_or(false),
        stream_usage: stream_usage(&fields.object("stream_options")?)?,
        ..defaults.clone()
    })
}

pub(super) fn overflow_policy(fields: &Fields) -> Result<Option<OnOverflow>, ApiError> {
    Ok(fields.get("truncation")?.map(|truncation| OnOverflow::truncating(matches!(truncation, WireTruncation::Auto))))
}

fn stream_usage(options: &Fields) -> Result<StreamUsage, ApiError> {
    Ok(match (options.get("include_usage")?, options.get("continuous_usage_stats")?) {
        (_, Some(true)) => StreamUsage::Every,
        (Some(true), _) => StreamUsage::Last,
        _ => StreamUsage::None,
    })
}

/// The first of several names for a count in which -1 is no limit.
fn first_count(fields: &Fields, names: &[&str]) -> Result<Option<usize>, ApiError> {
    names.iter().try_fold(None, |first, name| Ok(first.or(sampling::count(fields, name, usize::MAX)?)))
}

fn output(fields: &Fields, defaults: &OutputOptions) -> Result<OutputOptions, ApiError> {
    let format = tools::schema(fields, "response_format", "response_format")?;
    let bare =
        fields.get("json_schema")?.map(|schema| tools::bare_schema("json_schema", schema)).transpose()?.flatten();
    let grammar = fields.get::<String>("grammar")?.filter(|grammar| !grammar.trim().is_empty());
    let grammar = grammar.map(|grammar| Schema { field: "grammar", value: grammar.into() });
    let mut schemas = [format, bare, grammar].into_iter().flatten();
    let schema = schemas.next();
    if let (Some(first), Some(second)) = (&schema, schemas.next()) {
        return Err(fields.invalid(second.field, format!("cannot go with `{}`", first.field)));
    }
    let inline = fields.get("reasoning_format")?.map(|format: ReasoningFormat| format == ReasoningFormat::None);
    Ok(OutputOptions {
        schema: schema.or_else(|| defaults.schema.clone()),
        inline_reasoning: inline.unwrap_or(defaults.inline_reasoning),
        streams_calls: fields.get("stream")?.unwrap_or(false),
        ..OutputOptions::default()
    })
}
