//! Each request reaches the model that it names, with that model's flags.

use std::fs;

use serde_json::json;

use super::{Shelf, ask, column, loaded, said};
use crate::harness::{BYTE_MODEL, Reply, Server, TempFile, refusal, user};

#[test]
fn every_dialect_streams_from_the_model_that_it_names() {
    let shelf = Shelf::of(&["red", "blue", "embedder"]);
    let server = shelf.serve(&[]);
    let listed = server.get("/v1/models").ok()["data"].take();
    assert_eq!(
        [column(&listed, "/id"), column(&listed, "/status/value")],
        ["blue embedder red", "unloaded unloaded unloaded"]
    );
    assert_eq!(
        server.post("/api/show", &json!({"model": "", "name": "red"})).ok()["model_info"]["llama.context_length"],
        4096
    );
    assert_eq!(server.get("/v1/context?model=embedder").ok()["window"], 1024);
    assert_eq!(server.get("/metrics?model=red").error(409)["code"], "model_not_loaded");
    assert_eq!(loaded(&server), "");

    for name in ["red", "blue"] {
        for (path, field, input) in [
            ("/v1/chat/completions", "messages", json!([user("Hi")])),
            ("/v1/messages", "messages", json!([user("Hi")])),
            ("/api/chat", "messages", json!([user("Hi")])),
            ("/v1/responses", "input", json!("Hi")),
            ("/v1/completions", "prompt", json!("Hi")),
            ("/completion", "prompt", json!("Hi")),
        ] {
            let body = json!({"model": name, field: input, "stream": true});
            let reply = server.post(path, &body);
            assert!(reply.status == 200 && reply.text.contains(&format!("\"{name}\",")), "{path}: {}", reply.text);
        }
        assert_eq!(said(&server, &name.to_uppercase()), name);
    }
    assert!(
        server.post("/api/embed", &json!({"model": "embedder", "input": "water"})).ok()["embeddings"][0].is_array()
    );
    assert_eq!(loaded(&server), "blue embedder red");
    assert_eq!(server.get("/props?model=red").ok()["model_alias"], "red");
    assert_eq!(server.complete("x".repeat(5000), json!({"model": "red"})).error(400)["n_ctx"], 4096);
    let trimmed = server.chat(vec![user(&"x".repeat(3000)); 2], json!({"model": "red", "truncation": "auto"}));
    assert_eq!(trimmed.headers["x-context-dropped-messages"], "1");
    server.wait_for_log("[red] context decision window=4096");
}

#[test]
fn a_name_is_one_of_the_known_and_never_a_path() {
    let shelf = Shelf::of(&["red", "blue"]);
    fs::write(shelf.0.path().join("broken.gguf"), "no model").unwrap();
    shelf.put("two\nlines", "forged");
    let server = shelf.serve(&[]);
    for name in ["green", BYTE_MODEL, "../red", "hf:org/repo", "--help", "red\nblue"] {
        let error = ask(&server, name).error(404);
        assert!(error["message"].as_str().unwrap().ends_with("There are: blue, broken, red"), "{error}");
    }
    assert_eq!(server.chat([user("Hi")], json!({})).error(400)["param"], "model");
    assert_eq!(server.chat([user("Hi")], json!({"model": 7})).error(400)["param"], "model");
    assert!(server.post("/api/chat", &json!(["red"])).error(400).as_str().unwrap().contains("JSON object"));
    assert_eq!([server.get("/nowhere").status, server.post("/api/pull", &json!({"model": "red"})).status], [404, 501]);

    let others = [
        server.post("/models/unload", &json!({"model": "red"})),
        server.get("/completion"),
        server.get("/props?model=red&autoload=false"),
    ];
    assert_eq!(others.map(|reply| reply.status), [404, 405, 409]);
    assert!(ask(&server, "broken").error(500)["message"].as_str().unwrap().contains("broken.gguf"));
    assert_eq!(column(&server.get("/v1/models").ok()["data"], "/status/value"), "unloaded failed unloaded");
    assert_eq!([column(&server.get("/api/tags").ok()["models"], "/name"), loaded(&server)], ["blue red", ""]);
}

#[test]
fn a_model_that_is_added_replaced_or_removed_is_so_at_once() {
    let shelf = Shelf::of(&["red"]);
    let server = shelf.serve(&[]);
    assert_eq!(said(&server, "red"), "red");
    shelf.put("green", "green");
    shelf.put("red", "crimson");
    assert_eq!([said(&server, "green"), said(&server, "red"), loaded(&server)], ["green", "crimson", "green red"]);
    fs::remove_file(shelf.0.path().join("red.gguf")).unwrap();
    assert_eq!((ask(&server, "red").status, loaded(&server)), (404, "green".into()));
}

#[test]
fn presets_give_each_model_its_flags_below_the_command_lines() {
    let shelf = Shelf::of(&["red", "blue"]);
    let text = format!(
        "\u{feff}[*]\r\nignore-eos = true\r\nc = 256\r\ntop-k = 5\r\n[RED]\r\nignore-eos = false\r\nctx = 128\r\ntop-k = 6\r\n[own]\r\nmodel = {BYTE_MODEL}\r\n[gone]\r\n"
    );
    let file = TempFile::new("models.ini", text);
    let server = shelf.serve(&["--models-preset", &file, "--top-k", "7"]);
    let settings =
        |name: &str| server.get(&format!("/props?model={name}")).ok()["default_generation_settings"]["params"].take();
    let found = ["red", "blue", "own"].map(settings).map(|own| [own["n_ctx"].clone(), own["top_k"].clone()]);
    assert_eq!(found, [[128, 7], [256, 7], [256, 7]]);
    assert_eq!([&settings("red")["ignore_eos"], &settings("blue")["ignore_eos"]], [false, true]);
    assert!(server.log().contains("has no effect: model \"gone\" not found"));
    assert!(
        refusal(&["serve", "--port", "0", "-m", BYTE_MODEL, "--models-preset", &file], b"")
            .contains("--model serves one model")
    );
}

#[test]
fn keys_are_checked_in_front_and_keep_their_caches_apart() {
    let shelf = Shelf::of(&["red"]);
    let server = shelf.serve(&["--api-key", "one,two"]);
    assert_eq!(
        [ask(&server, "red").status, server.get("/v1/models").status, server.get("/health").status],
        [401, 401, 200]
    );
    let cached = |key: &str| {
        let request =
            server.client.post(format!("{}/v1/completions", server.url)).bearer_auth("shared").header("x-api-key", key);
        let reply = Reply::to(request.json(&json!({"prompt": "x".repeat(100), "max_tokens": 1}))).ok();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"] != 0
    };
    assert_eq!(["one", "one", "two"].map(cached), [false, true, false]);
}

#[test]
fn a_server_of_one_model_logs_another_name_once_and_as_text() {
    let server = Server::start(BYTE_MODEL, &[]);
    for name in ["llama2", "other\nforged", "other\nforged", "last"] {
        ask(&server, name).ok();
    }
    server.wait_for_log("requests for \"last\" are answered by llama2");
    assert_eq!(
        [server.log().matches("requests for").count(), server.log().matches(r#""other\nforged""#).count()],
        [2, 1]
    );
}
