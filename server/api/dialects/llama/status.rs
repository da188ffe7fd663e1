//! `GET /props` and `GET /slots`: the server's settings, and what it is working on.

use std::sync::Arc;

use axum::Json;
use axum::extract::{RawQuery, State};
use serde_json::{Value, json};

use super::tokens::spelled;
use crate::api::error::ApiError;
use crate::api::request::Options;
use crate::api::service::Service;
use crate::engine::Sampling;

pub(super) async fn props(State(service): State<Arc<Service>>) -> Json<Value> {
    let (model, window) = (&service.model, service.model.plan.window);
    Json(json!({
        "default_generation_settings": {"n_ctx": window, "params": settings(&service.model.defaults.options, window)},
        "total_slots": model.plan.limits.sequences,
        "model_alias": model.name,
        "model_path": model.path.to_string_lossy(),
        "chat_template": service.model.templates.source.as_deref().unwrap_or_default(),
        "bos_token": spelled(&model.tokenizer, model.tokenizer.bos()),
        "eos_token": spelled(&model.tokenizer, model.tokenizer.eos()),
        "modalities": {"vision": false, "audio": false},
        "endpoint_slots": service.shows_slots,
        "webui": service.shows_page,
        "endpoint_metrics": true,
        "build_info": concat!("candor-", env!("CARGO_PKG_VERSION")),
    }))
}

/// A reply has no fixed slot here, so the running ones are listed first, from the oldest.
pub(super) async fn slots(State(service): State<Arc<Service>>, query: RawQuery) -> Result<Json<Value>, ApiError> {
    if !service.shows_slots {
        return Err(ApiError::NotServed("/slots".into(), "the server was started with --no-slots"));
    }
    let (model, running) = (&service.model, service.model.engine.stats().running);
    if running.len() == model.plan.limits.sequences && query.0.is_some_and(|query| query.contains("fail_on_no_slot=1"))
    {
        return Err(ApiError::NoSlot);
    }
    let slot = |id| {
        let tokens = running.get(id).copied().unwrap_or(0);
        json!({"id": id, "n_ctx": model.plan.window, "is_processing": id < running.len(), "n_past": tokens})
    };
    Ok(Json((0..model.plan.limits.sequences).map(slot).collect()))
}

/// The options under the names that a request would set them by.
pub(super) fn settings(options: &Options, window: usize) -> Value {
    let sampling = &options.sampling;
    let count = |count: usize| i64::try_from(count).unwrap_or(-1);
    let mut settings = json!({
        "n_ctx": window,
        "n_predict": options.max_tokens.map_or(-1, count),
        "seed": sampling.seed.map_or(json!(-1), Value::from),
        "ignore_eos": options.ignore_eos,
        "samplers": Value::from_iter(sampling.order.iter().map(|kind| kind.name())),
        "dry_sequence_breakers": sampling.dry_sequence_breakers[..],
    });
    Sampling::REALS.iter().for_each(|real| settings[real.name] = json!(real.get(sampling)));
    Sampling::COUNTS.iter().for_each(|whole| settings[whole.name] = count(whole.get(sampling)).into());
    settings
}
