//! How replies travel: as one JSON body, as server-sent events, or as lines of JSON.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::HeaderName;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;
use tokio::time::timeout;

use crate::allowance::Holding;

pub(in crate::api) const JSON: [(HeaderName, &str); 1] = [(CONTENT_TYPE, "application/json")];

/// Filler goes out after this much silence, so that no proxy gives up on a long prefill or a queue.
pub(in crate::api) const KEEP_ALIVE: Duration = Duration::from_secs(10);
const STRING_KEYS: &str = "every key in a reply is a string";

pub(in crate::api) fn encode(data: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&data).expect(STRING_KEYS)
}

/// A body that keeps its request's memory, down to its own length, until the client has read it.
pub(in crate::api) fn held(mut json: Vec<u8>, mut holding: Holding) -> Bytes {
    struct Held {
        json: Vec<u8>,
        _holding: Holding,
    }
    impl AsRef<[u8]> for Held {
        fn as_ref(&self) -> &[u8] {
            &self.json
        }
    }
    json.shrink_to_fit();
    holding.try_resize(json.len());
    Bytes::from_owner(Held { json, _holding: holding })
}

/// An object with the fields of another added.
pub(in crate::api) fn merged(mut object: Value, more: impl Into<Value>) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more.into()) {
        object.extend(more);
    }
    object
}

pub(in crate::api) fn event(data: impl Serialize) -> Event {
    Event::default().json_data(data).expect(STRING_KEYS)
}

/// The filler is a comment.
pub(in crate::api) fn sse(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new().interval(KEEP_ALIVE)).into_response()
}

/// The filler is a space before the next object, because clients fail on an empty line.
pub(in crate::api) fn lines(objects: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    let chunks = stream::unfold(objects.boxed(), async |mut objects| {
        let chunk = match timeout(KEEP_ALIVE, objects.next()).await {
            Ok(object) => [object?, vec![b'\n']].concat(),
            Err(_) => vec![b' '],
        };
        Some((Ok::<_, Infallible>(chunk), objects))
    });
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(chunks)).into_response()
}
