//! Ollama's dialect, and models from its store.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{BYTE_MODEL, Reply, Server, command, scripted, user};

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

/// A store with the byte model as `tiny:latest`, and these layers beside its weights.
fn store(layers: &[(&str, &str)]) -> TempDir {
    let store = TempDir::new().unwrap();
    let (blobs, model) = (store.path().join("blobs"), store.path().join("manifests/registry.ollama.ai/library/tiny"));
    [&blobs, &model].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    let contents = layers.iter().map(|&(kind, text)| (kind, text.as_bytes().to_vec()));
    let layers = contents.chain([("model", fs::read(BYTE_MODEL).unwrap())]).enumerate().map(|(index, (kind, bytes))| {
        fs::write(blobs.join(format!("sha256-{index:064}")), bytes).unwrap();
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{index:064}")})
    });
    fs::write(model.join("latest"), json!({"schemaVersion": 2, "layers": layers.collect::<Value>()}).to_string())
        .unwrap();
    store
}

fn with_store(store: &TempDir, args: &[&str]) -> Command {
    let mut command = command(args);
    command.env("OLLAMA_MODELS", store.path());
    command
}

#[test]
fn a_stored_model_brings_its_settings() {
    let parameters =
        r#"{"num_ctx": 96, "temperature": 0.5, "top_k": 7, "num_predict": 2, "stop": ["zz"], "num_gpu": 1}"#;
    let store = store(&[("params", parameters), ("system", "Be brief."), ("template", "{{ .Prompt }}")]);
    let server = Server::spawn(with_store(&store, &["serve", "--model", "ollama:Tiny", "--top-k", "3"]));
    for phrase in ["Go template is unused", "temperature=0.5 (stored)", "top_k=3 (flag)", "num_gpu has no effect"] {
        assert!(server.log().contains(phrase), "{}", server.log());
    }
    let prompt = |messages: Value| server.post("/apply-template", &json!({"messages": messages})).ok()["prompt"].take();
    assert!(prompt(json!([user("Hi")])).as_str().unwrap().starts_with("<|im_start|>system\nBe brief."));
    assert!(!prompt(json!([{"role": "system", "content": "Ramble."}])).as_str().unwrap().contains("brief"));

    let fields = json!({"max_tokens": null, "ignore_eos": true, "truncation": "auto"});
    let body = server.chat(vec![user("A question that takes room"); 2], fields).ok();
    assert_eq!(json!([body["model"], body["usage"]["completion_tokens"]]), json!(["tiny:latest", 2]));
    assert_eq!(body["context"]["truncation"]["dropped_messages"], json!([0]));
    assert!(server.post("/api/show", &json!({})).ok()["parameters"].as_str().unwrap().contains(r#"stop "zz""#));
}

#[test]
fn the_window_comes_from_the_first_place_that_asks() {
    let (with, without) = (store(&[("params", r#"{"num_ctx": 300}"#)]), store(&[]));
    let cases = [
        (&with, &["-c", "100"][..], "200", "400", 100, "by the flag"),
        (&with, &[], "200", "400", 200, "by LLAMA_ARG_CTX_SIZE"),
        (&with, &[], "", "400", 300, "by the stored num_ctx"),
        (&without, &[], "", "400", 400, "by OLLAMA_CONTEXT_LENGTH"),
        (&without, &[], "", "0", 4096, "--ctx auto"),
    ];
    for (store, flags, llama, ollama, window, source) in cases {
        let mut plan = with_store(store, &["plan", "--json", "--model", "ollama:tiny:latest"]);
        let output =
            plan.args(flags).env("LLAMA_ARG_CTX_SIZE", llama).env("OLLAMA_CONTEXT_LENGTH", ollama).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(log.contains(source), "{log}");
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["window"], window);
    }
}

#[test]
fn what_cannot_be_served_as_stored_is_refused() {
    let cases = [
        ("ollama:other", ("license", ""), "[tiny:latest]"),
        ("ollama:tiny", ("adapter", ""), "LoRA adapter"),
        ("ollama:tiny", ("params", r#"{"mirostat": 2}"#), "mirostat 2"),
        ("ollama:tiny", ("params", "{"), "cannot read"),
    ];
    for (model, layer, phrase) in cases {
        let output = with_store(&store(&[layer]), &["plan", "--model", model]).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(phrase), "{message}");
    }
}
