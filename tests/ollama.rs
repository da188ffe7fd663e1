//! Ollama's dialect.

use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Reply, Server, scripted, user};

fn lines(reply: &Reply) -> Vec<Value> {
    assert_eq!(reply.headers["content-type"], "application/x-ndjson", "{}", reply.text);
    reply.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn chat_and_generate_answer_whole_and_streamed() {
    let server = Server::start(&scripted(&[b"Hel", b"lo!"]), &[]);
    let chat = lines(&server.post("/api/chat", &json!({"model": "any", "messages": [user("Hi")]})));
    let seen: Value = chat.iter().map(|line| json!([line["message"]["content"], line["done"]])).collect();
    assert_eq!(seen, json!([["Hel", false], ["lo!", false], ["", true]]));
    let last = &chat[2];
    assert_eq!(json!([last["done_reason"], last["prompt_eval_count"], last["eval_count"]]), json!(["stop", 21, 3]));
    let [total, prompt, reply] =
        ["total_duration", "prompt_eval_duration", "eval_duration"].map(|name| last[name].as_u64().unwrap());
    assert!(prompt > 0 && reply > 0 && total > prompt + reply, "{last}");
    assert!(chat[0]["context_report"]["window"] == 4096 && last["context_report"] == chat[0]["context_report"]);

    let generate = |mut body: Value| {
        body["stream"] = json!(false);
        server.post("/api/generate", &body).ok()
    };
    let first = generate(json!({"prompt": "Hi", "logprobs": true}));
    assert_eq!(json!([first["response"], first["logprobs"][1]["token"]]), json!(["Hello!", "lo!"]));
    assert_eq!(generate(json!({"prompt": "Hi", "context": first["context"]}))["prompt_eval_count"], 21 + 3 + 21);
    let raw = generate(json!({"prompt": "Hi", "raw": true, "options": {"num_predict": 1, "num_gpu": 99}}));
    assert_eq!(json!([raw["response"], raw["done_reason"], raw["prompt_eval_count"]]), json!(["Hel", "length", 2]));
    assert_eq!(generate(json!({"prompt": "Hi", "options": {"num_predict": -2, "stop": ["!"]}}))["response"], "Hello");
    assert_eq!(generate(json!({"model": "any"}))["done_reason"], "load");
}

#[test]
fn num_ctx_narrows_the_window_and_never_widens_it() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "128"]);
    let chat = |turns, num_ctx: u32, truncate: Option<bool>| {
        let options = json!({"num_ctx": num_ctx, "ignore_eos": true});
        let messages = vec![user("twelve bytes"); turns];
        server.post(
            "/api/chat",
            &json!({"messages": messages, "options": options, "stream": false, "truncate": truncate}),
        )
    };
    let narrow = chat(1, 40, None).ok();
    assert_eq!([&narrow["context_report"]["window"], &narrow["eval_count"]], [40, 9]);
    assert!(chat(2, 40, None).error(400).as_str().unwrap().starts_with("prompt is too long: 51 tokens > 40 maximum"));
    assert_eq!(chat(2, 40, Some(true)).ok()["context_report"]["truncation"]["dropped_messages"], json!([0]));

    let wide = chat(1, 32768, None).ok();
    assert_eq!(
        json!([wide["context_report"]["window"], wide["warnings"][0]["code"]]),
        json!([128, "num_ctx_above_window"])
    );
    assert!(chat(9, 32768, None).error(400).as_str().unwrap().contains("> 128 maximum"));
}

#[test]
fn the_served_window_shows_in_every_list() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "512"]);
    let show = server.post("/api/show", &json!({"name": "any"})).ok();
    let first = show["model_info"].as_object().unwrap().iter().find(|(key, _)| key.contains("context_length"));
    assert_eq!(first, Some((&"llama.context_length".to_owned(), &json!(512))));
    assert!(show["parameters"].as_str().unwrap().lines().any(|line| line == "num_ctx 512"));
    assert_eq!(server.get("/api/tags").ok()["models"][0]["details"]["context_length"], 512);
    assert_eq!(server.get("/api/ps").ok()["models"][0]["context_length"], 512);
    assert!(server.get("/api/version").ok()["version"].is_string());
    assert_eq!(server.get("/").text, "Ollama is running");
}

#[test]
fn refusals_have_ollamas_shape() {
    let server = Server::start(BYTE_MODEL, &[]);
    let cases = [
        ("/api/generate", json!({"prompt": "Hi", "options": {"mirostat": 2}}), 400, "`options.mirostat`"),
        ("/api/generate", json!({"prompt": "Hi", "options": {"num_ctx": "big"}}), 400, "`options.num_ctx`"),
        ("/api/generate", json!({"prompt": "Hi", "options": []}), 400, "`options`"),
        ("/api/generate", json!({"prompt": "Hi", "images": ["AA=="]}), 400, "`images`"),
        ("/api/generate", json!({"prompt": "Hi", "context": [288]}), 400, "288"),
        ("/api/chat", json!({"messages": [{"role": "user", "images": ["AA=="]}]}), 400, "`messages[0].images`"),
        ("/api/pull", json!({"model": "any"}), 501, "ollama:NAME"),
        ("/api/nothing", json!({}), 404, "/api/nothing"),
    ];
    for (path, body, status, phrase) in cases {
        let error = server.post(path, &body).error(status);
        assert!(error.as_str().unwrap().contains(phrase), "{error}");
    }
}
