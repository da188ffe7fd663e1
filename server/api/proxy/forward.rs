//! Passes a request to the child of the model that it names, and its response back as it comes.
//!
//! A child gets the body and the caller's key, which keeps callers' prefix caches apart. A client that leaves drops the
//! connection to the child, which cancels the request there.

use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header::{CONNECTION, CONTENT_TYPE, TRANSFER_ENCODING};
use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use candor_models::source::root_cause;
use futures_util::stream;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::{Proxy, cannot_serve, name_in};
use crate::api::access::Caller;
use crate::api::error::{ApiError, ErrorFormat};
use crate::api::reply::{off_thread, wire};
use crate::api::service::Upload;
use crate::supervisor::catalog::CatalogEntry;
use crate::supervisor::{KeepAlive, Lease};

/// Of the fields that are read here.
const FIELD_BYTES: usize = 4096;

/// The fields that say where a request goes. The rest is the child's to read.
#[derive(Deserialize)]
struct Routing<'a> {
    #[serde(borrow)]
    model: Option<&'a RawValue>,
    /// Ollama's older word for it.
    name: Option<&'a RawValue>,
    keep_alive: Option<&'a RawValue>,
    prompt: Option<&'a RawValue>,
    messages: Option<&'a RawValue>,
}

pub(super) struct Posted {
    pub entry: CatalogEntry,
    keep_alive: Option<KeepAlive>,
    asks_for_text: bool,
    caller: Caller,
    body: Bytes,
}

fn text(field: &str, json: Option<&RawValue>) -> Result<Option<String>, ApiError> {
    let read =
        |json: &RawValue| serde_json::from_str::<String>(json.get()).ok().filter(|text| text.len() <= FIELD_BYTES);
    let text = json.map(|json| read(json).ok_or_else(|| ApiError::field(field, "must be a short text"))).transpose()?;
    Ok(text.filter(|text| !text.is_empty()))
}

fn route(body: &[u8]) -> Result<(Option<String>, Option<KeepAlive>, bool), ApiError> {
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(ApiError::Body("it does not begin with {".into()));
    }
    let Routing { model, name, keep_alive, prompt, messages } =
        serde_json::from_slice(body).map_err(|error| ApiError::Body(error.to_string()))?;
    let name = text("model", model)?.map_or_else(|| text("name", name), |model| Ok(Some(model)))?;
    let keep_alive = keep_alive.map(|json| json.get().trim_matches('"').parse()).transpose();
    let is_empty = |json: &RawValue| json.get() == "\"\"" || json.get().chars().all(|mark| "[] \t\r\n".contains(mark));
    let asks_for_text = ![prompt, messages].into_iter().flatten().all(is_empty);
    Ok((name, keep_alive.map_err(|problem: &str| ApiError::field("keep_alive", problem))?, asks_for_text))
}

impl Posted {
    pub(super) async fn read(proxy: &Proxy, uri: &Uri, upload: Upload) -> Result<Posted, ApiError> {
        let mut holding = proxy.allowance.holding();
        let (body, caller) = upload.read(proxy.allowance.limit(), &mut holding).await?;
        let (body, (name, keep_alive, asks_for_text)) =
            off_thread(move || route(&body).map(|found| (body, found))).await?;
        let entry = proxy.find(name.or_else(|| name_in(uri)).as_deref()).await?;
        Ok(Posted { entry, keep_alive, asks_for_text, caller, body: wire::held(body, holding) })
    }
}

pub(super) async fn pass_on(State(proxy): State<Arc<Proxy>>, uri: Uri, upload: Upload) -> Result<Response, ApiError> {
    let Posted { entry, keep_alive, asks_for_text, caller, body } = Posted::read(&proxy, &uri, upload).await?;
    // This is how Ollama's clients unload a model.
    if keep_alive == Some(KeepAlive::ZERO) && !asks_for_text && ["/api/chat", "/api/generate"].contains(&uri.path()) {
        proxy.supervisor.release(|name| name == entry.name(), "a request has asked for that");
        let (now, message) = (jiff::Timestamp::now().to_string(), json!({"role": "assistant", "content": ""}));
        let line = json!({"model": entry.name(), "created_at": now, "done": true, "done_reason": "unload"});
        let content = if uri.path() == "/api/chat" { json!({"message": message}) } else { json!({"response": ""}) };
        return Ok(Json(wire::merged(line, content)).into_response());
    }
    send(&proxy, (&entry, keep_alive), (Method::POST, &uri), |request| caller.sign(request).body(body.clone())).await
}

pub(super) async fn load_and_look(State(proxy): State<Arc<Proxy>>, uri: Uri) -> Result<Response, ApiError> {
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "autoload=false")) {
        return look(State(proxy), uri).await;
    }
    let entry = proxy.find(name_in(&uri).as_deref()).await?;
    send(&proxy, (&entry, None), (Method::GET, &uri), |request| request).await
}

/// A monitor neither loads a model nor keeps it loaded.
pub(super) async fn look(State(proxy): State<Arc<Proxy>>, uri: Uri) -> Result<Response, ApiError> {
    let entry = proxy.find(name_in(&uri).as_deref()).await?;
    let not_loaded = || ApiError::NotLoaded(entry.name().to_owned());
    let request =
        proxy.supervisor.address(&entry).ok_or_else(not_loaded)?.request(&proxy.client, Method::GET, path(&uri));
    Ok(relayed(request.send().await.map_err(|_| not_loaded())?, None, &entry, &uri))
}

fn path(uri: &Uri) -> &str {
    uri.path_and_query().map_or("/", |path| path.as_str())
}

async fn send(
    proxy: &Proxy,
    (entry, keep_alive): (&CatalogEntry, Option<KeepAlive>),
    (method, uri): (Method, &Uri),
    complete: impl Fn(reqwest::RequestBuilder) -> reqwest::RequestBuilder,
) -> Result<Response, ApiError> {
    let mut may_repeat = true;
    loop {
        let lease = match proxy.supervisor.try_lease(entry, keep_alive) {
            Some(lease) => lease,
            None => {
                let _place = proxy.places.try_acquire().map_err(|_| ApiError::QueueFull(proxy.capacity))?;
                match proxy.supervisor.lease(entry, keep_alive).await {
                    Err(_) if proxy.supervisor.is_stopping() => return Err(ApiError::ShutDown),
                    other => other.map_err(cannot_serve(entry))?,
                }
            }
        };
        match complete(lease.address.request(&proxy.client, method.clone(), path(uri))).send().await {
            Ok(response) => return Ok(relayed(response, Some(lease), entry, uri)),
            // The child has died, and never saw the request.
            Err(error) if may_repeat && error.is_connect() && root_cause(&error).contains("refused") => lease.give_up(),
            Err(error) => {
                return Err(ApiError::ChildLost { model: entry.name().to_owned(), cause: root_cause(&error) });
            }
        }
        may_repeat = false;
    }
}

/// The body keeps the lease. A stream whose child dies ends with an error in its dialect, and any other body breaks off.
fn relayed(response: reqwest::Response, lease: Option<Lease>, entry: &CatalogEntry, uri: &Uri) -> Response {
    let (mut head, body) = axum::http::Response::from(response).into_parts();
    for name in [CONNECTION, TRANSFER_ENCODING] {
        head.headers.remove(name);
    }
    let kind = head.headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes()).unwrap_or_default();
    let error = ApiError::ChildLost { model: entry.name().to_owned(), cause: "it ended in mid-reply".into() };
    let error = ErrorFormat::of(uri.path()).body(&error);
    let last_words = match kind {
        b"application/x-ndjson" => Some(format!("{error}\n")),
        b"text/event-stream" if uri.path().ends_with("/messages") || uri.path().ends_with("/responses") => {
            let event = wire::merged(json!({"type": "error", "message": error["error"]["message"]}), error);
            Some(format!("event: error\ndata: {event}\n\n"))
        }
        b"text/event-stream" => Some(format!("data: {error}\n\n")),
        _ => None,
    };
    let chunks = stream::unfold(Some((body, lease, last_words)), async |state| {
        let (mut body, lease, last_words) = state?;
        Some(match body.frame().await? {
            Ok(frame) => (Ok(frame.into_data().unwrap_or_default()), Some((body, lease, last_words))),
            Err(error) => (last_words.map(Bytes::from).ok_or(error), None),
        })
    });
    Response::from_parts(head, Body::from_stream(chunks))
}
