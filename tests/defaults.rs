//! With default settings nothing leaks, and nothing is lost or changed on the way to the model or back.

use std::fs;

use candor_models::gguf::Gguf;
use serde_json::{Value, json};

use crate::agents::{TEMPLATE, saying};
use crate::harness::{BYTE_MODEL, Reply, Server, TempFile, candor, refusal, rewrite, user};

pub fn codes(reply: &Value) -> Vec<&str> {
    reply["warnings"].as_array().unwrap().iter().map(|warning| warning["code"].as_str().unwrap()).collect()
}

/// The length of the prompt that a request becomes, and its reply.
fn shown(server: &Server, route: &str, mut body: Value) -> (u64, Value) {
    body["max_tokens"] = json!(1);
    let reply = server.post(route, &body).ok();
    (reply["context"]["prompt_tokens"].as_u64().unwrap(), reply)
}

#[test]
fn keys_and_salts_keep_the_cache_apart_in_every_dialect() {
    for flags in [&["--api-key", "one,two"][..], &[]] {
        let server = Server::start(BYTE_MODEL, flags);
        let routes = "v1/chat/completions v1/completions completion v1/messages v1/responses api/chat api/generate";
        for route in routes.split(' ') {
            let is_cached = |(header, key): (&str, &str), salt: &str| {
                let cached = || {
                    let metrics = server.client.get(format!("{}/metrics", server.url)).header("x-api-key", "one");
                    Reply::to(metrics).text.lines().find(|line| line.starts_with("candor:cached_")).unwrap().to_owned()
                };
                let (before, text) = (cached(), "The code is 4821");
                let body = json!({"messages": [user(text)], "prompt": text, "input": text, "max_tokens": 1,
                    "options": {"num_predict": 1}, "stream": false, "cache_salt": format!("{route}{salt}")});
                let mut body = body.as_object().unwrap().clone();
                body.retain(|name, _| name != "prompt" || route != "v1/responses");
                Reply::to(server.client.post(format!("{}/{route}", server.url)).header(header, key).json(&body)).ok();
                cached() != before
            };
            let (one, bearer, two) = (("x-api-key", "one"), ("authorization", "Bearer one"), ("x-api-key", "two"));
            let hits = [(one, "a"), (bearer, "a"), (two, "a"), (one, "b"), (two, "a")];
            assert_eq!(hits.map(|(key, salt)| is_cached(key, salt)), [false, true, false, false, true], "{route}");
        }
    }
}

#[test]
fn a_window_that_is_not_granted_is_logged_and_counted() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "64"]);
    for (tokens, messages, status) in
        [(101, vec![user("Hi")], 200), (102, vec![], 200), (103, vec![user(&"x".repeat(99))], 400)]
    {
        let body = json!({"messages": messages, "stream": false, "options": {"num_ctx": tokens, "num_predict": 1}});
        assert_eq!(server.post("/api/chat", &body).status, status);
        assert!(server.log().contains(&format!("num_ctx asks for {tokens} tokens")), "{}", server.log());
    }
    assert_eq!(server.metric("candor:num_ctx_not_granted_total"), 3.0);
}

#[test]
fn what_a_message_carries_beside_its_text_is_given_or_reported() {
    let server = Server::start(BYTE_MODEL, &[]);
    let messages = json!([
        {"role": "user", "name": "Ann", "content": "a"},
        {"role": "assistant", "name": "Bot", "content": "b", "refusal": "No."},
        {"role": "tool", "status": "error", "content": "c"},
    ]);
    let prompt = server.post("/apply-template", &json!({"messages": messages})).ok()["prompt"].take();
    for text in ["user\nAnn: a<", "assistant\nb\nNo.<", "tool\nError: c<"] {
        assert!(prompt.as_str().unwrap().contains(text), "{prompt}");
    }
    assert_eq!(codes(&server.chat(messages, json!({})).ok()), ["names_not_rendered"]);

    let sealed = json!({"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]});
    let (_, reply) = shown(&server, "/v1/messages", json!({"messages": [user("a"), sealed, user("b")]}));
    assert_eq!(codes(&reply), ["reasoning_not_readable"]);
    let sealed = json!({"type": "reasoning", "summary": [], "encrypted_content": "x"});
    let (_, reply) = shown(&server, "/v1/responses", json!({"input": [user("a"), sealed, user("b")]}));
    assert_eq!(codes(&reply), ["reasoning_not_readable"]);

    let length = |status: &str| {
        let output = json!({"type": "function_call_output", "call_id": "c", "output": "c", "status": status});
        shown(&server, "/v1/responses", json!({"input": [user("a"), output]})).0 as usize
    };
    let added = ["failed", "incomplete"].map(|status| length(status) - length("completed"));
    assert_eq!(added, ["Error: ".len(), "Status: incomplete\n".len()]);
}

#[test]
fn a_character_that_the_vocabulary_lacks_is_shown_in_a_chat_and_always_reported() {
    let file = Gguf::open(BYTE_MODEL.as_ref()).unwrap();
    let tokens = file.metadata().strings("tokenizer.ggml.tokens").unwrap().unwrap();
    let mut tokens = Vec::from_iter(tokens.into_iter().map(|token| str::from_utf8(token).unwrap()));
    tokens[0x1d] = "gap";
    let server = Server::start(&rewrite(BYTE_MODEL, |file| file.set("tokenizer.ggml.tokens", tokens)), &[]);
    let prompt = server.post("/apply-template", &json!({"messages": [user("1\x1d2")]})).ok();
    assert!(prompt["prompt"].as_str().unwrap().contains("1␝2"), "{prompt}");
    for reply in [server.chat(vec![user("1\x1d2")], json!({})).ok(), server.complete("1\x1d2", json!({})).ok()] {
        assert_eq!(codes(&reply), ["characters_not_in_vocabulary"]);
        assert!(reply["warnings"][0]["message"].as_str().unwrap().contains("U+001D"));
    }
}

#[test]
fn a_calls_numbers_keep_every_digit_both_ways() {
    let numbers = r#"{"wei": 25000000000000000001, "lon": 123.99186654901735, "pi": 3.14159265358979323846}"#;
    let call = format!("{{\"name\": \"pay\", \"arguments\": {numbers}}}");
    let server = Server::start(&saying(&["<tool_call>", &call, "</tool_call>"], TEMPLATE), &[]);
    let tools = json!([{"name": "pay", "function": {"name": "pay"}}]);
    for route in ["/v1/messages", "/api/chat"] {
        let body = json!({"messages": [user("q")], "tools": tools, "stream": false, "temperature": 0});
        let reply = server.post(route, &body).text;
        assert!(reply.contains(&numbers.replace(' ', "")), "{reply}");
    }
    let count = |input: &str| {
        let call = json!({"type": "tool_use", "id": "c", "name": "pay", "input": input.parse::<Value>().unwrap()});
        let body = json!({"messages": [user("q"), {"role": "assistant", "content": [call]}]});
        server.post("/v1/messages/count_tokens", &body).ok()["input_tokens"].as_u64().unwrap() as usize
    };
    assert_eq!(count(numbers) - count("{}"), numbers.len() - 2);
    for arguments in [json!(numbers), serde_json::from_str(numbers).unwrap()] {
        let past = json!({"role": "assistant", "tool_calls": [{"function": {"name": "pay", "arguments": arguments}}]});
        let prompt = server.post("/apply-template", &json!({"messages": [user("q"), past]})).ok();
        assert!(prompt["prompt"].as_str().unwrap().contains(numbers), "{prompt}");
    }
}

#[test]
fn a_stop_string_ends_the_answer_and_not_the_reasoning() {
    let pieces = ["<think>a", "\n\nb", "</think>\n\n", "    c", "\n\nd", " e"];
    let server = Server::start(&saying(&pieces, TEMPLATE), &[]);
    let reply = server.chat(vec![user("q")], json!({"max_tokens": 20, "stop": "\n\n"})).ok();
    let message = &reply["choices"][0]["message"];
    assert_eq!([&message["reasoning_content"], &message["content"]], ["a\n\nb", "    c"]);
    assert_eq!(reply["usage"]["completion_tokens"], 5);
}

#[test]
fn responses_says_that_it_was_cut_off_or_failed() {
    let server = Server::start(&saying(&["<think>a</think>", "Hel", "lo"], TEMPLATE), &["--ctx", "64"]);
    let ask = |input: &str, stream: bool| {
        server
            .post("/v1/responses", &json!({"input": input, "max_output_tokens": 2, "temperature": 0, "stream": stream}))
    };
    let whole = ask("q", false).ok();
    assert_eq!([&whole["output"][0]["status"], &whole["output"][1]["status"]], ["completed", "incomplete"]);
    let events = ask("q", true).named_events();
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(Vec::from_iter(done.map(|event| &event["item"]["status"])), ["completed", "incomplete"]);

    let events = ask(&"q".repeat(99), true).named_events();
    assert_eq!(
        Vec::from_iter(events.iter().map(|event| &event["type"])),
        ["response.created", "error", "response.failed"]
    );
    assert_eq!([&events[1]["code"], &events[1]["error"]["code"]], ["context_length_exceeded"; 2]);
}

#[test]
fn only_a_server_that_has_its_port_touches_the_log_file_and_it_appends() {
    let log = TempFile::new("log", "earlier\n");
    assert!(candor(&["plan", "--model", BYTE_MODEL, "--log-file", &log], b"").status.success());
    assert_eq!(fs::read_to_string(&*log).unwrap(), "earlier\n");

    let server = Server::start(BYTE_MODEL, &["--log-file", &log, "--mlock"]);
    let port = server.url.rsplit(':').next().unwrap();
    assert!(refusal(&["serve", "--model", BYTE_MODEL, "--log-file", &log, "--port", port], b"").contains("--port"));
    let text = fs::read_to_string(&*log).unwrap();
    assert!(
        text.starts_with("earlier\n") && text.contains("--mlock has no") && !text.contains("cannot listen"),
        "{text}"
    );

    // As logrotate's copytruncate does.
    fs::write(&*log, "").unwrap();
    server.complete("a", json!({})).ok();
    let text = fs::read_to_string(&*log).unwrap();
    assert!(text.contains("eval time") && !text.contains('\0'), "{text:?}");
}

#[test]
fn the_slots_and_the_page_can_be_turned_off() {
    let server = Server::start(BYTE_MODEL, &["--no-slots", "--no-webui"]);
    assert!(server.get("/slots").error(501)["message"].as_str().unwrap().contains("--no-slots"));
    assert_eq!(server.get("/props").ok()["endpoint_slots"], false);
    let root = Reply::to(server.client.get(&server.url).header("accept", "text/html"));
    assert_eq!((&*root.text, server.get("/page.js").status), ("Ollama is running", 404));
}
