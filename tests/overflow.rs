//! Prompts and replies that meet the end of the window: the error, trimming, and the reports of both.

use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Server, user};

/// With the byte model: 38 tokens for the system message, the last question and the reply's header, 60 for each turn.
fn long_chat(turns: usize) -> Vec<Value> {
    let turn = |n| [user(&format!("{n:<30}")), json!({"role": "assistant", "content": "An answer"})];
    let system = json!({"role": "system", "content": "Be."});
    [system].into_iter().chain((0..turns).flat_map(turn)).chain([user("Final?")]).collect()
}

#[test]
fn the_error_is_the_one_that_clients_recognise() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "512"]);
    for stream in [false, true] {
        let reply = server.chat(long_chat(20), json!({"stream": stream}));
        assert_eq!(reply.headers["content-type"], "application/json");
        let expected = json!({
            "message": "prompt is too long: 1238 tokens > 512 maximum; request (1238 tokens) exceeds the available \
                context size (512 tokens). This model's maximum context length is 512 tokens on this server (file \
                allows 4096; the --ctx flag is the cause). Nothing was dropped. Shorten the chat, or set truncation \
                to auto to have its oldest messages dropped.",
            "type": "exceed_context_size_error", "code": "context_length_exceeded", "param": "messages",
            "n_prompt_tokens": 1238, "n_ctx": 512, "n_ctx_train": 4096, "limited_by": "flag",
        });
        assert_eq!(reply.error(400), expected);
    }
    let huge = user(&"word ".repeat(400_000));
    for (messages, truncation) in [(vec![huge.clone()], "auto"), (vec![huge, user("So?")], "disabled")] {
        let error = server.chat(messages, json!({"truncation": truncation})).error(400);
        assert_eq!(error["n_prompt_tokens_is_lower_bound"], true);
        assert!((513..=2_000_019).contains(&error["n_prompt_tokens"].as_u64().unwrap()), "{error}");
    }
}

#[test]
fn a_prompt_fits_when_it_leaves_room_for_one_token() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "64", "--on-overflow", "truncate"]);
    assert_eq!(server.complete(vec![65; 63], json!({})).ok()["usage"]["total_tokens"], 64);
    for prompt in [json!(vec![65; 64]), json!("A".repeat(64)), json!(["fits", "A".repeat(64)])] {
        let error = server.complete(prompt, json!({"truncation": "auto"})).error(400);
        assert_eq!((&error["param"], &error["n_prompt_tokens"]), (&json!("prompt"), &json!(64)));
    }
}

#[test]
fn a_reply_that_the_window_ends_says_so() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "64"]);
    let body = server.complete(vec![65; 56], json!({"max_tokens": 32000, "ignore_eos": true, "n": 2})).ok();
    assert_eq!(
        (&body["usage"]["completion_tokens"], &body["choices"][1]["finish_reason"]),
        (&json!(16), &json!("length"))
    );
    assert_eq!(body["warnings"].as_array().unwrap().len(), 1);
    assert_eq!(body["warnings"][0]["code"], "context_window_reached");

    let events =
        server.complete(vec![65; 56], json!({"max_tokens": null, "ignore_eos": true, "stream": true})).events();
    assert_eq!((&events[0]["warnings"], &events.last().unwrap()["warnings"]), (&json!([]), &body["warnings"]));
    assert_eq!(server.complete(vec![65; 56], json!({"max_tokens": 8, "ignore_eos": true})).ok()["warnings"], json!([]));
}

#[test]
fn trimming_is_reported_in_the_body_the_header_and_the_log() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "512", "--on-overflow", "truncate"]);
    let messages = long_chat(10);
    let reply = server.chat(messages.clone(), json!({"logprobs": true, "cache_prompt": false}));
    let body = reply.ok();
    // Three turns would be enough; a fourth fits in the same step of 128 tokens.
    let report =
        json!({"dropped_messages": [1, 2, 3, 4, 5, 6, 7, 8], "dropped_tokens": 240, "original_prompt_tokens": 638});
    assert_eq!(body["context"], json!({"window": 512, "prompt_tokens": 398, "truncation": report}));
    assert_eq!(body["warnings"][0]["code"], "context_truncated");
    assert_eq!(reply.headers["x-context-dropped-messages"], "8");
    assert!(server.log().lines().any(|line| line.contains("WARN") && line.contains("240 of 638 tokens")));

    let kept = server.chat([&messages[..1], &messages[9..]].concat(), json!({"logprobs": true, "cache_prompt": false}));
    assert_eq!(kept.ok()["choices"], body["choices"]);
    assert!(kept.ok()["context"]["truncation"].is_null() && !kept.headers.contains_key("x-context-dropped-messages"));

    let stream = server.chat(messages.clone(), json!({"stream": true}));
    assert_eq!(stream.headers["x-context-dropped-messages"], "8");
    assert!(stream.events().iter().all(|event| event["context"] == body["context"]));
    assert_eq!(server.chat(messages, json!({"truncation": "disabled"})).error(400)["n_prompt_tokens"], 638);
}

#[test]
fn the_reserve_is_a_quarter_of_the_window_or_max_tokens() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "512"]);
    let prompt_tokens = |messages: Vec<Value>, max_tokens: usize| {
        let fields = json!({"truncation": "auto", "max_tokens": max_tokens});
        server.chat(messages, fields).ok()["context"]["prompt_tokens"].take()
    };
    assert_eq!(prompt_tokens(long_chat(6), 114), 398);
    assert_eq!(prompt_tokens(long_chat(6), 115), 278);
    assert_eq!(prompt_tokens(long_chat(5), 9999), 338);

    // What must stay is served even without the reserve, and refused only if it does not fit.
    let ending_with = |length| [long_chat(2), vec![user(&"x".repeat(length))]].concat();
    assert_eq!(prompt_tokens(ending_with(479), 9999), 511);
    let error = server.chat(ending_with(480), json!({"truncation": "auto"})).error(400);
    assert!(error["message"].as_str().unwrap().contains("must stay") && error["n_prompt_tokens"] == 646, "{error}");
}

#[test]
fn a_chat_far_longer_than_the_window_is_still_counted_exactly() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "512"]);
    let context = server.chat(long_chat(2000), json!({"truncation": "auto"})).ok()["context"].take();
    assert_eq!(context["truncation"]["original_prompt_tokens"], 120_038);
    assert_eq!(context["truncation"]["dropped_tokens"], 120_038 - context["prompt_tokens"].as_u64().unwrap());
}

#[test]
fn a_growing_chat_keeps_hitting_the_cache() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "2048", "--on-overflow", "truncate"]);
    let hits = (40..64).filter(|&turns| {
        let usage = server.chat(long_chat(turns), json!({})).ok()["usage"].take();
        let cached = usage["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap();
        cached > 0.8 * usage["prompt_tokens"].as_f64().unwrap()
    });
    // The first turn misses, and so does one for each 512 tokens that the chat grows.
    assert!(hits.count() >= 20);
}
