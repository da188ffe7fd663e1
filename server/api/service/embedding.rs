//! Takes a request for embeddings or scores from its texts to its vectors.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::response::{IntoResponse, Response};
use candor_models::Embedder;
use serde::Serialize;

use super::{Admission, Service, Upload};
use crate::allowance::Holding;
use crate::api::error::ApiError;
use crate::api::prompt::{self, Report};
use crate::api::reply::{off_thread, wire};
use crate::api::request::Naming;
use crate::api::request::embedding::EmbeddingRequest;
use crate::api::request::fields::Fields;
use crate::api::served::ServedModel;
use crate::engine::CacheScope;

/// The longest that an `f32` gets in JSON, with its comma.
const WRITTEN_BYTES: usize = 17;
/// An input's sequence in the engine, and the JSON around its result.
const INPUT_BYTES: usize = 320;

/// A request's results.
pub(in crate::api) struct Embedded {
    pub model: Arc<ServedModel>,
    pub report: Report,
    pub tokens: usize,
    pub arrived: Instant,
    values: Vec<f32>,
    dimensions: usize,
    holding: Holding,
}

impl Embedded {
    pub fn vectors(&self) -> impl Iterator<Item = &[f32]> + Clone {
        self.values.chunks(self.dimensions)
    }

    /// `write` gives the body, which goes out with the report's headers.
    pub async fn respond(
        self,
        write: impl FnOnce(&Embedded, &mut BodyWriter) + Send + 'static,
    ) -> Result<Response, ApiError> {
        off_thread(move || {
            let mut body = BodyWriter(Vec::with_capacity(self.values.len() * WRITTEN_BYTES));
            write(&self, &mut body);
            Ok((self.report.headers(), wire::JSON, wire::held(body.0, self.holding)).into_response())
        })
        .await
    }
}

/// It has room for the vectors from the start, because growing would take twice their memory.
pub(in crate::api) struct BodyWriter(Vec<u8>);

impl BodyWriter {
    pub fn json(&mut self, body: impl Serialize) {
        serde_json::to_writer(&mut self.0, &body).expect("every key in a reply is a string");
    }
}

fn check(embedder: Embedder, request: &EmbeddingRequest) -> Result<(), ApiError> {
    match (embedder.ranks(), &request.query, request.dimensions) {
        (true, None, _) => {
            Err(ApiError::WrongKindOfModel("this model is a reranker, which gives no embeddings. Use /v1/rerank"))
        }
        (false, Some(_), _) => {
            Err(ApiError::WrongKindOfModel("this is an embedding model, which gives no scores. Serve a reranker"))
        }
        _ if request.inputs.is_empty() => Err(ApiError::field(request.field, "must not be empty")),
        (.., Some(asked)) if !(1..=embedder.dimensions).contains(&asked) => {
            Err(ApiError::field("dimensions", format!("must be from 1 to {}, not {asked}", embedder.dimensions)))
        }
        _ => Ok(()),
    }
}

/// Shortens each vector, and then scales it to length 1 if it `normalizes`.
fn finish(values: &mut Vec<f32>, (from, to): (usize, usize), normalizes: bool) {
    let count = values.len() / from;
    (0..count).for_each(|index| values.copy_within(index * from..index * from + to, index * to));
    values.truncate(count * to);
    for vector in values.chunks_mut(to).filter(|_| normalizes) {
        let length = vector.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt().max(1e-12);
        vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
    }
}

impl Service {
    /// As [`Self::admit`], for a route that a model which writes text does not have.
    pub(in crate::api) async fn admit_inputs<T: Send + 'static>(
        &self,
        route: &'static str,
        upload: Upload,
        read: fn(&Fields) -> Result<T, ApiError>,
    ) -> Result<(T, Admission), ApiError> {
        let why = "this model writes text. Serve an embedding model or a reranker, or give this one --pooling";
        let refusal = ApiError::NotServed(route.to_owned(), why);
        self.admit(upload, move |model, fields| model.plan.embedder.ok_or(refusal).and_then(|_| read(fields))).await
    }

    pub(in crate::api) async fn embed(
        &self,
        mut request: EmbeddingRequest,
        admission: Admission,
    ) -> Result<Embedded, ApiError> {
        let (model, embedder) = (Arc::clone(&self.model), self.model.plan.embedder.expect("the request was admitted"));
        check(embedder, &request)?;
        let (dimensions, normalizes) = (request.dimensions.unwrap_or(embedder.dimensions), request.normalizes);
        let (count, salt) = (request.inputs.len(), request.cache_salt.take());
        let results = count * (INPUT_BYTES + embedder.dimensions * size_of::<f32>() + dimensions * WRITTEN_BYTES);
        if results > self.allowance.limit() {
            return Err(ApiError::ReplyTooLarge { needed: results, limit: self.allowance.limit() });
        }
        let ((inputs, mut report), admission) =
            admission.prepare(move || prompt::prepare_inputs(&model, request)).await?;
        let Admission { arrived, caller, memory, omissions, place: _place, .. } = admission;
        let (mut holding, needed) = (memory.holding, memory.used + results);
        if needed > holding.limit() {
            return Err(ApiError::ReplyTooLarge { needed, limit: holding.limit() });
        }
        holding.resize(needed).await;
        report.warn_of(omissions);

        let (model, tokens, start) = (Arc::clone(&self.model), inputs.iter().map(Vec::len).sum(), Instant::now());
        let scope = model.defaults.options.use_cache.then(|| CacheScope::of((caller, salt)));
        let (pending, mut closing) =
            (model.engine.embed(inputs, scope).expect("the model embeds"), self.closing.clone());
        let result = tokio::select! {
            result = pending => result.unwrap_or_else(|_| Err("the engine has stopped".into())),
            Ok(_) = closing.wait_for(|closing| *closing) => return Err(ApiError::ShutDown),
        };
        model.files.check()?;
        let mut values = result.map_err(ApiError::Internal)?;
        log(&model, count, tokens, start.elapsed());
        let normalizes = !embedder.ranks() && normalizes.unwrap_or(embedder.normalizes);
        finish(&mut values, (embedder.dimensions, dimensions), normalizes);
        Ok(Embedded { model, report, tokens, arrived, values, dimensions, holding })
    }
}

fn log(model: &ServedModel, inputs: usize, tokens: usize, time: Duration) {
    model.metrics.count(|totals| totals.add_inputs(tokens, time));
    let (id, ms) = (Naming::new("embd-").id, time.as_secs_f64() * 1e3);
    tracing::info!(
        "{id} {inputs} inputs of {tokens} tokens in {ms:.2} ms ({:.2} tokens per second)",
        tokens as f64 / ms * 1e3
    );
}
