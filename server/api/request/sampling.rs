//! The fields that say how tokens are drawn.

use std::collections::BTreeMap;

use candor_models::Token;
use serde_json::Value;

use super::fields::Fields;
use super::{MAX_STOP_BYTES, MAX_STOPS};
use crate::api::error::ApiError;
use crate::engine::{SamplerKind, Sampling};

pub(super) fn read(fields: &Fields, defaults: &Sampling) -> Result<Sampling, ApiError> {
    let mut sampling = defaults.clone();
    // vLLM's penalty is llama-server's over every token so far.
    if let Some(penalty) = fields.get("repetition_penalty")?.filter(|_| fields.raw("repeat_penalty").is_none()) {
        sampling.repeat_penalty = penalty;
        sampling.repeat_last_n = if penalty == 1.0 { sampling.repeat_last_n } else { usize::MAX };
    }
    for (other_name, value) in [("typ_p", &mut sampling.typical_p), ("nsigma", &mut sampling.top_n_sigma)] {
        *value = fields.get(other_name)?.unwrap_or(*value);
    }
    for setting in &Sampling::REALS {
        fields.get(setting.name)?.into_iter().for_each(|value| *(setting.field)(&mut sampling) = value);
    }
    for setting in &Sampling::COUNTS {
        count(fields, setting.name, *setting.valid.end())?
            .into_iter()
            .for_each(|value| *(setting.field)(&mut sampling) = value);
    }
    let unsigned = fields.get::<u64>("seed").map(|seed| seed.map(i128::from));
    if let Some(seed) = unsigned.or_else(|_| fields.get::<i64>("seed").map(|seed| seed.map(i128::from)))? {
        // llama-server reports -1 as an unsigned number, and clients send that back.
        sampling.seed = Some(seed as u64).filter(|_| ![-1, u32::MAX.into()].contains(&seed));
    }
    if let Some(order) = order(fields).map_err(|problem| fields.invalid("samplers", problem))? {
        sampling.order = order;
    }
    if let Some(breakers) = breakers(fields)? {
        sampling.dry_sequence_breakers = breakers.into();
    }
    Ok(Sampling { logit_bias: logit_bias(fields)?, ..sampling })
}

/// A list of names, or a string of their letters.
fn order(fields: &Fields) -> Result<Option<Vec<SamplerKind>>, String> {
    match (fields.get::<Vec<String>>("samplers"), fields.get::<String>("samplers")) {
        (Ok(names), _) => names.map(|names| SamplerKind::order(names.iter().map(String::as_str))).transpose(),
        (_, Ok(letters)) => letters.as_deref().map(SamplerKind::order_of_letters).transpose(),
        _ => Err("must be a list of names".into()),
    }
}

/// SillyTavern also sends the list as JSON in a string.
fn breakers(fields: &Fields) -> Result<Option<Vec<String>>, ApiError> {
    const NAME: &str = "dry_sequence_breakers";
    let quoted = || serde_json::from_str(&fields.get::<String>(NAME).ok()??).ok();
    let breakers: Option<Vec<String>> = fields.get(NAME).or_else(|error| quoted().ok_or(error))?;
    match breakers
        .iter()
        .all(|all| all.len() <= MAX_STOPS && all.iter().map(String::len).sum::<usize>() <= MAX_STOP_BYTES)
    {
        true => Ok(breakers),
        false => Err(fields.invalid(NAME, format!("may have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes in all"))),
    }
}

/// A count in which -1 stands for `unlimited`.
pub(super) fn count(fields: &Fields, name: &str, unlimited: usize) -> Result<Option<usize>, ApiError> {
    let convert = |number: i64| match number {
        -1 => Ok(unlimited),
        _ => number.try_into().map_err(|_| fields.invalid(name, "must be 0 or more, or -1 for no limit")),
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
        None => Err(fields.invalid(NAME, format!("must give token {token} a number, or false to ban it"))),
    };
    pairs.into_iter().map(convert).collect()
}
