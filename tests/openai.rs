//! The OpenAI routes: shapes, streams, usage, log-probabilities and refusals.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, CHAT_MODEL, Reply, Server, refusal, rewrite, scripted, user};

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

#[test]
fn a_real_model_answers_whole_and_streamed() {
    let server = Server::start(CHAT_MODEL, &[]);
    let ask = [user("What is the capital of France?")];
    let whole = server.chat(&ask[..], json!({"max_tokens": null})).ok();
    let text = whole["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(text.contains("Paris"), "{text}");
    assert_eq!(whole["choices"][0]["finish_reason"], "stop");
    assert_eq!(whole["context"], json!({"window": 8192, "prompt_tokens": 37, "truncation": null}));
    assert_eq!(whole["warnings"], json!([]));

    let stream =
        server.chat(&ask[..], json!({"max_tokens": null, "stream": true, "stream_options": {"include_usage": true}}));
    assert_eq!(stream.streamed(), text);
    let usage = stream.events().pop().unwrap()["usage"].take();
    assert_eq!(usage["total_tokens"], whole["usage"]["total_tokens"]);
    assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() >= 32, "{usage}");

    let echoed = server.complete("Café 😸 au lait", json!({"echo": true, "logprobs": 0, "max_tokens": 0})).ok();
    let offsets = echoed["choices"][0]["logprobs"]["text_offset"].as_array().unwrap();
    assert_eq!(offsets[offsets.len() - 3..], [6, 9, 12]);
}

#[test]
fn a_chat_has_openais_shape() {
    let server = Server::start(&scripted(&[b"Hel", b"lo!"]), &[]);
    let whole = server.chat(vec![user("Hi")], json!({"max_tokens": 9, "model": "any"})).ok();
    assert_eq!((&whole["object"], &whole["model"]), (&json!("chat.completion"), &json!("model")));
    let message = json!({"role": "assistant", "content": "Hello!"});
    assert_eq!(whole["choices"], json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}]));
    let cached = json!({"cached_tokens": 0});
    let mut usage =
        json!({"prompt_tokens": 21, "completion_tokens": 3, "total_tokens": 24, "prompt_tokens_details": cached});
    usage["completion_tokens_details"] = json!({"reasoning_tokens": 0});
    assert_eq!(whole["usage"], usage);

    let fields =
        json!({"max_tokens": 9, "stream": true, "stream_options": {"include_usage": true}, "cache_prompt": false});
    let reply = server.chat(vec![user("Hi")], fields);
    assert_eq!(reply.headers["content-type"], "text/event-stream");
    let events = reply.events();
    let choices: Value = events.iter().map(|event| event["choices"][0].clone()).collect();
    let deltas = json!([{"role": "assistant", "content": "Hel"}, {"content": "lo!"}, {}, null]);
    assert_eq!(column(&choices, "delta"), deltas);
    assert_eq!(column(&choices, "finish_reason"), json!([null, null, "stop", null]));
    assert!(events.iter().all(|event| event["id"] == events[0]["id"] && event["object"] == "chat.completion.chunk"));
    let events = Value::from(events);
    assert_eq!(column(&events, "context"), json!([whole["context"], null, whole["context"], null]));
    assert_eq!(column(&events, "usage"), json!([null, null, null, usage]));
}

#[test]
fn characters_and_stop_strings_may_span_tokens() {
    let server = Server::start(&scripted(&[b"a\xf0", b"\x9f\x98\xb8b", b"cDE", b"FG", b"Hij"]), &[]);
    let cases = [
        (json!({"stop": "DEFGH"}), "a😸bc", "stop"),
        (json!({"stop": ["DEFx", ""]}), "a😸bcDEFGHij", "stop"),
        (json!({"stop": ["DEFGH"], "max_completion_tokens": 4}), "a😸bcDEFG", "length"),
    ];
    for (mut fields, text, reason) in cases {
        fields["max_tokens"] = json!(-1);
        let choice = server.complete("Hi", fields.clone()).ok()["choices"][0].take();
        assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!(text), &json!(reason)));
        fields["stream"] = json!(true);
        assert_eq!(server.complete("Hi", fields.clone()).streamed(), text);
        assert_eq!(server.chat(vec![user("Hi")], fields).streamed(), text);
    }
}

#[test]
fn logprobs_name_and_place_every_token() {
    let server = Server::start(&scripted(&[b"a\xf0", b"\x9f\x98\xb8b", b"cd"]), &[]);
    let mut fields = json!({"echo": true, "logprobs": 2, "max_tokens": 9});
    let choice = server.complete("é<|im_end|>!", fields.clone()).ok()["choices"][0].take();
    assert_eq!(choice["text"], "é<|im_end|>!a😸bcd");
    let logprobs = &choice["logprobs"];
    let prompt = [r"bytes:\xc3", r"bytes:\xa9", "<|im_end|>", "!"];
    let reply = [r"bytes:\x61\xf0", r"bytes:\x9f\x98\xb8\x62", "cd", "<|im_end|>"];
    assert_eq!(logprobs["tokens"], json!([prompt, reply].concat()));
    assert_eq!(logprobs["text_offset"], json!([0, 0, 1, 11, 12, 13, 15, 17]));
    assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
    for (index, name) in [prompt, reply].concat().into_iter().enumerate().skip(1) {
        let logprob = logprobs["token_logprobs"][index].as_f64().unwrap();
        assert_eq!(logprobs["top_logprobs"][index][name], logprob);
        assert!((logprob - if index < 4 { -40.0 } else { 0.0 }).abs() < 0.1, "{index}: {logprob}");
    }

    fields["stream"] = json!(true);
    let stream = server.complete("é<|im_end|>!", fields);
    assert_eq!(stream.streamed(), "é<|im_end|>!a😸bcd");
    let offsets: Value =
        stream.events().iter().map(|event| event["choices"][0]["logprobs"]["text_offset"].clone()).collect();
    assert_eq!(offsets, json!([[0, 0, 1, 11, 12], [13], [15], [17], null]));

    let chat = server.chat(vec![user("Hi")], json!({"logprobs": true, "top_logprobs": 3, "max_tokens": 3})).ok();
    let rows = &chat["choices"][0]["logprobs"]["content"];
    assert_eq!(column(rows, "bytes"), json!([b"a\xf0", b"\x9f\x98\xb8b", b"cd"]));
    assert_eq!(rows[2]["top_logprobs"].as_array().unwrap().len(), 3);
    assert_eq!(rows[2]["top_logprobs"][0], json!({"token": "cd", "logprob": rows[2]["logprob"], "bytes": b"cd"}));

    // OpenAI's client would count the log-probabilities of a choice's first event twice.
    let events = server.chat(vec![user("Hi")], json!({"logprobs": true, "stream": true})).events();
    let choices: Value = events.iter().map(|event| event["choices"][0].clone()).collect();
    assert_eq!(choices[0]["delta"], json!({"role": "assistant", "content": ""}));
    assert!(choices[0]["logprobs"].is_null());
    assert_eq!(column(&choices[1]["logprobs"]["content"], "bytes"), json!([b"a\xf0"]));
    assert_eq!(choices[1]["delta"], json!({"content": "a"}));
}

#[test]
fn batches_and_samples_are_numbered_and_counted() {
    let server = Server::start(BYTE_MODEL, &[]);
    for prompts in [json!(["Hi!", "Yo"]), json!([[72, 105, 33], [89, 111]])] {
        let body = server.complete(prompts, json!({"n": 2, "echo": true, "max_tokens": 0})).ok();
        assert_eq!(column(&body["choices"], "index"), json!([0, 1, 2, 3]));
        assert_eq!(column(&body["choices"], "text"), json!(["Hi!", "Hi!", "Yo", "Yo"]));
        assert_eq!((&body["usage"]["total_tokens"], &body["context"]["prompt_tokens"]), (&json!(5), &json!(3)));
    }

    let fields = json!({"n": 3, "seed": 7, "temperature": 2, "top_k": -1, "max_tokens": 12, "ignore_eos": true});
    let [first, second] = [(); 2].map(|()| server.complete("Hi", fields.clone()).ok());
    assert_eq!(first["choices"], second["choices"]);
    assert_eq!(first["usage"]["completion_tokens"], 36);
    let texts: HashSet<_> = (0..3).map(|index| first["choices"][index]["text"].as_str()).collect();
    assert_eq!(texts.len(), 3);
}

#[test]
fn sampling_fields_reach_the_sampler() {
    let server = Server::start(BYTE_MODEL, &[]);
    let text = |fields: &Value| {
        let mut all = json!({"max_tokens": 6, "seed": 1, "ignore_eos": true});
        all.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        server.complete("Hi", all).ok()["choices"][0]["text"].as_str().unwrap().to_owned()
    };
    let greedy = text(&json!({}));
    assert_ne!(text(&json!({"temperature": 50})), greedy);
    for (name, value) in [("top_k", 1), ("top_p", 0), ("min_p", 1)] {
        assert_eq!(text(&json!({"temperature": 50, name: value})), greedy, "{name}");
    }
    assert_eq!(text(&json!({"logit_bias": {"65": 100}})), "AAAAAA");
    assert_eq!(text(&json!({"logit_bias": [[66, 100], [65, false]]})), "BBBBBB");
    let bias = json!({"65": 100, "66": 70});
    assert_eq!(text(&json!({"logit_bias": bias, "presence_penalty": 50})), "ABAAAA");
    assert!(text(&json!({"logit_bias": bias, "frequency_penalty": 50})).starts_with("ABAB"));
}

#[test]
fn nulls_neutral_values_and_unknown_fields_are_accepted() {
    let server = Server::start(BYTE_MODEL, &[]);
    let fields = json!({
        "stop": null, "logprobs": null, "seed": -1, "n": null, "tools": [], "tool_choice": "auto", "user": "me",
        "response_format": {"type": "text"}, "typical_p": 1.0, "mirostat": 0, "best_of": 1, "repetition_penalty": 1.0,
        "stream_options": {"continuous_usage_stats": true}, "metadata": {"a": [1]}, "grammar": null, "store": false,
    });
    let message = json!({"role": "user", "content": "Hi", "name": null, "tool_calls": null, "cache_control": {}});
    assert_eq!(server.chat(vec![message], fields.clone()).ok()["usage"]["completion_tokens"], 1);
    assert_eq!(server.complete("Hi", fields).ok()["usage"]["completion_tokens"], 1);
}

#[test]
fn a_refusal_names_its_field() {
    let server = Server::start(BYTE_MODEL, &[]);
    let image = json!([{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    let chat = [
        ("messages", json!({"messages": null})),
        ("messages", json!({"messages": []})),
        ("messages", json!({"messages": vec![user(""); 100_001]})),
        ("messages[0]", json!({"messages": ["Hi"]})),
        ("messages[0].role", json!({"messages": [{"role": "wizard", "content": "Hi"}]})),
        ("messages[0].content", json!({"messages": [{"role": "user", "content": 7}]})),
        ("messages[0].content[1]", json!({"messages": [{"role": "user", "content": image}]})),
        ("messages[0].images", json!({"messages": [{"role": "user", "content": "", "images": ["AA=="]}]})),
        ("logit_bias", json!({"logit_bias": {"word": 1}})),
        ("tools[0]", json!({"tools": [{"type": "function"}]})),
        ("chat_template_kwargs.messages", json!({"chat_template_kwargs": {"messages": []}})),
        ("top_logprobs", json!({"logprobs": true, "top_logprobs": 101})),
    ];
    let one_field = json!({
        "temperature": -1, "top_p": 1.5, "top_k": -2, "min_p": "low", "repeat_penalty": 0, "presence_penalty": 1e300,
        "n": 0, "max_tokens": -2, "seed": 1.5, "stop": [1], "logit_bias": {"288": 1}, "stream": "yes", "top_logprobs": 2,
        "truncation": "left", "response_format": {"type": "yaml"}, "tool_choice": "required", "best_of": 2,
        "grammar": "root ::= a", "mirostat": 2, "typical_p": 1.9, "min_tokens": 5, "samplers": ["top_z"],
    });
    let one_field = one_field.as_object().unwrap().iter().map(|(name, value)| (name.as_str(), json!({name: value})));
    let chat = chat.into_iter().chain(one_field).map(|(param, fields)| (param, server.chat(vec![user("Hi")], fields)));
    let raw = [
        ("prompt", json!({"prompt": null})),
        ("prompt", json!({"prompt": ""})),
        ("prompt", json!({"prompt": []})),
        ("prompt", json!({"prompt": [65, 288]})),
        ("prompt[1]", json!({"prompt": [65, "a"]})),
        ("prompt[0][0]", json!({"prompt": [[-1]]})),
        ("prompt", json!({"prompt": vec!["a"; 17], "n": 128})),
        ("suffix", json!({"suffix": "end"})),
        ("logprobs", json!({"logprobs": 101})),
    ];
    for (param, reply) in chat.chain(raw.map(|(param, fields)| (param, server.complete("Hi", fields)))) {
        let error = reply.error(400);
        assert_eq!((&error["param"], &error["type"]), (&json!(param), &json!("invalid_request_error")), "{error}");
        let message = error["message"].as_str().unwrap();
        // Clients take an error that mentions the context for an overflow.
        assert!(message.contains(param) && !message.contains("context"), "{message}");
    }
}

#[test]
fn failures_outside_the_fields_have_the_same_shape() {
    let server = Server::start(BYTE_MODEL, &[]);
    let post = |body: Vec<u8>| Reply::to(server.client.post(format!("{}/v1/completions", server.url)).body(body));
    let failures = [
        (post(b"{\"prompt\": ".into()), 400, "JSON"),
        (post(b"[]".into()), 400, "JSON"),
        (post(b"{\"prompt\": \"\xff\"}".into()), 400, "JSON"),
        (post(vec![b' '; 40 << 20]), 413, "limit"),
        (server.get("/v1/nothing"), 404, "/v1/nothing"),
        (server.get("/v1/completions"), 405, "GET"),
    ];
    for (reply, status, word) in failures {
        assert!(reply.error(status)["message"].as_str().unwrap().contains(word), "{}", reply.text);
    }
    // `curl -d` does not say that it sends JSON.
    assert_eq!(post(br#"{"prompt": [ 72 ], "max_tokens": 1}"#.into()).ok()["usage"]["total_tokens"], 2);
}

#[test]
fn the_served_window_shows_wherever_clients_look() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "512"]);
    assert_eq!(server.get("/health").ok(), json!({"status": "ok"}));
    assert_eq!(server.get("/v1/context").ok()["window"], 512);
    let model = server.get("/v1/models").ok()["data"][0].take();
    assert_eq!(
        [&model["max_model_len"], &model["context_length"], &model["meta"]["n_ctx"]],
        [512; 3].map(Value::from).each_ref()
    );
    assert_eq!((&model["meta"]["n_ctx_train"], &model["root"]), (&json!(4096), &json!(BYTE_MODEL)));
    assert_eq!(server.get("/v1/models/any/name").ok(), model);
}

#[test]
fn a_port_in_use_is_a_refusal() {
    let server = Server::start(BYTE_MODEL, &[]);
    let port = server.url.rsplit(':').next().unwrap();
    let message = refusal(&["serve", "--model", BYTE_MODEL, "--port", port], b"");
    assert!(message.contains("in use") && message.contains("--port"), "{message}");
}

/// The one place is held by a reply that would take hours, so the next request is answered only if that is cancelled.
#[test]
fn a_client_that_leaves_frees_its_place() {
    let model = rewrite(BYTE_MODEL, |file| file.set("llama.context_length", 1u32 << 19));
    let server = Server::start(&model, &["--parallel", "1"]);
    for stream in [true, false] {
        let body = json!({"prompt": "Once", "ignore_eos": true, "stream": stream}).to_string();
        let mut socket = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        write!(
            socket,
            "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        if stream {
            BufReader::new(&socket).lines().find(|line| line.as_ref().unwrap().starts_with("data:")).unwrap().unwrap();
        } else {
            // Nothing shows that a whole reply has begun, except that another request has to wait.
            let probe = || server.client.post(format!("{}/v1/completions", server.url));
            let probe = || probe().json(&json!({"prompt": "Hi", "max_tokens": 1})).timeout(Duration::from_millis(500));
            while probe().send().is_ok() {}
        }
        drop(socket);
        assert_eq!(server.complete("Hi", json!({})).ok()["usage"]["completion_tokens"], 1);
    }
}
