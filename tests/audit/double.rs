//! A server with the faults that the audit looks for. A token is a word, and the model repeats the codes that it sees.

use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Beyond {
    Refuses,
    /// And cuts a last message that is too long by itself.
    DropsTurns,
    Halves,
    Cuts,
    /// The server keeps everything, and the model misses facts more and more often.
    Fades,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counts {
    Honestly,
    CachedApart,
    /// It leaves out the cached tokens, which it finds in blocks of this size.
    UncachedOnly(usize),
    WhatWasSent,
    Nothing,
}

#[derive(Clone, Copy)]
pub struct Faults {
    pub window: usize,
    pub advertised: usize,
    pub beyond: Beyond,
    pub counts: Counts,
    pub recalls: bool,
    /// The tokens that it puts before every chat.
    pub preamble: usize,
    /// The requests that fail, whatever they are.
    pub broken: (usize, usize),
}

/// The one slot's tokens, how many it has computed in all, and how many requests it has had.
#[derive(Default)]
pub struct Slot {
    cache: Vec<String>,
    pub computed: usize,
    requests: usize,
}

pub struct Double {
    pub url: String,
    pub slot: Arc<Mutex<Slot>>,
    _runtime: Runtime,
}

impl Double {
    pub fn start(faults: Faults) -> Double {
        let models = Json(json!({"data": [{"id": "m", "max_model_len": faults.advertised}]}));
        let slot = Arc::default();
        let routes = Router::new().route("/v1/models", get(models)).route("/v1/chat/completions", post(chat));
        Double { slot: Arc::clone(&slot), ..Double::of(routes.with_state((faults, slot))) }
    }

    pub fn of(routes: Router) -> Double {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(axum::serve(listener, routes).into_future());
        Double { url, slot: Arc::default(), _runtime: runtime }
    }
}

async fn chat(
    State((faults, slot)): State<(Faults, Arc<Mutex<Slot>>)>,
    Json(body): Json<Value>,
) -> (StatusCode, Json<Value>) {
    let words = |message: &Value| {
        Vec::from_iter(
            format!("< {} {} >", message["role"], message["content"].as_str().unwrap())
                .split_whitespace()
                .map(str::to_owned),
        )
    };
    let mut turns = Vec::from_iter(body["messages"].as_array().unwrap().iter().map(words));
    let (sent, window) = (turns.concat().len(), faults.window - faults.preamble);
    let mut slot = slot.lock().unwrap();
    slot.requests += 1;
    if (faults.broken.0..faults.broken.1).contains(&slot.requests) {
        return (StatusCode::BAD_REQUEST, Json(json!({"error": "Model unloaded."})));
    }
    while faults.beyond == Beyond::DropsTurns && turns.len() > 1 && turns.concat().len() > window {
        turns.remove(0);
    }
    let mut tokens = turns.concat();
    match faults.beyond {
        _ if tokens.len() <= window => {}
        Beyond::Refuses => return (StatusCode::BAD_REQUEST, Json(json!({"error": format!("the limit is {window}")}))),
        Beyond::Halves => drop(tokens.drain(2..tokens.len() - window / 2)),
        Beyond::Cuts | Beyond::DropsTurns => drop(tokens.drain(2..2 + tokens.len() - window)),
        Beyond::Fades => {}
    }

    tokens.splice(..0, vec!["system".to_owned(); faults.preamble]);
    let shared = slot.cache.iter().zip(&tokens).take_while(|(a, b)| a == b).count().min(tokens.len() - 1);
    (slot.cache, slot.computed) = (tokens.clone(), slot.computed + tokens.len() - shared);
    let usage = match faults.counts {
        Counts::Honestly => json!({"prompt_tokens": tokens.len(), "prompt_tokens_details": {"cached_tokens": shared}}),
        Counts::CachedApart => {
            json!({"prompt_tokens": tokens.len() - shared, "prompt_tokens_details": {"cached_tokens": shared}})
        }
        Counts::UncachedOnly(block) => json!({"prompt_tokens": tokens.len() - shared / block * block}),
        Counts::WhatWasSent => json!({"prompt_tokens": sent}),
        Counts::Nothing => Value::Null,
    };
    let is_lucky =
        faults.beyond != Beyond::Fades || sent <= window || slot.requests * 7919 % (8 * window) > sent - window;
    tokens.retain(|token| faults.recalls && is_lucky && token.starts_with(char::is_numeric));
    (StatusCode::OK, Json(json!({"choices": [{"message": {"content": tokens.join(" ")}}], "usage": usage})))
}
