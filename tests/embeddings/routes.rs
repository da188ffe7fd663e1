//! Each dialect's requests for embeddings and scores, and what becomes of an input that does not fit.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::{dot, embed, embedder, floats, vectors};
use crate::harness::{BYTE_MODEL, Server, candor_json, number, rewrite, used_bytes, user};

fn start(name: &str, flags: &[&str]) -> Server {
    Server::start(&embedder(&format!("{name}.gguf")), flags)
}

fn codes(reply: &Value) -> Vec<&str> {
    reply["warnings"].as_array().unwrap().iter().map(|warning| warning["code"].as_str().unwrap()).collect()
}

#[test]
fn every_route_gives_the_same_vector() {
    let (server, text) = (start("bert", &[]), "the pilot waits");
    let (wanted, ids) =
        (&embed(&server, text)[0], server.post("/tokenize", &json!({"prompt": text})).ok()["tokens"].take());
    for (path, body, place) in [
        ("/v1/embeddings", json!({"input": ids}), "/data/0/embedding"),
        ("/v1/embeddings", json!({"input": [[2, 3], ids]}), "/data/1/embedding"),
        ("/v1/embeddings", json!({"input": "[CLS] the pilot waits [SEP]"}), "/data/0/embedding"),
        ("/api/embed", json!({"input": ["a", text]}), "/embeddings/1"),
        ("/api/embeddings", json!({"prompt": text}), "/embedding"),
        ("/embedding", json!({"content": text}), "/0/embedding/0"),
        ("/embeddings", json!({"input": ["a", text]}), "/1/embedding/0"),
    ] {
        assert_eq!(&floats(server.post(path, &body).ok().pointer(place).unwrap()), wanted, "{path} {body}");
    }
    let reply = server.post("/v1/embeddings", &json!({"input": text, "encoding_format": "base64"})).ok();
    let bytes = BASE64_STANDARD.decode(reply["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let decoded = bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
    assert!(decoded.eq(wanted.iter().map(|value| *value as f32)) && codes(&reply).is_empty());

    let short = &vectors(&server.post("/v1/embeddings", &json!({"input": [text, text], "dimensions": 8})).ok())[1];
    assert!(
        (dot(short, short) - 1.0).abs() < 1e-6
            && (dot(short, &wanted[..8]).powi(2) - dot(&wanted[..8], &wanted[..8])).abs() < 1e-6
    );
    let raw = floats(&start("nomic-bert", &[]).post("/api/embeddings", &json!({"prompt": text})).ok()["embedding"]);
    assert!(dot(&raw, &raw) > 2.0);
    assert_eq!(server.post("/api/show", &json!({})).ok()["capabilities"], json!(["embedding"]));
    assert_eq!(server.post("/api/embed", &json!({"keep_alive": 0, "input": ""})).ok()["embeddings"], json!([]));
}

#[test]
fn a_bad_input_is_named() {
    let server = start("bert", &["--ctx", "16"]);
    for (body, param, words) in [
        (json!({"input": ["a", ""]}), "input[1]", "is empty"),
        (json!({"input": ""}), "input", "is empty"),
        (json!({"input": []}), "input", "must not be empty"),
        (json!({"input": [[2, 3], []]}), "input[1]", "is empty"),
        (json!({}), "input", "is required"),
        (json!({"input": [[9906, 1917]]}), "input[0]", "check_embedding_ctx_length"),
        (json!({"input": "a", "dimensions": 65}), "dimensions", "from 1 to 64"),
        (json!({"input": "a", "dimensions": 0}), "dimensions", "from 1 to 64"),
        (json!({"input": "a", "truncate_prompt_tokens": 4}), "truncate_prompt_tokens", "not supported"),
        (json!({"input": ["a", "a", "a ".repeat(15)]}), "input[2]", "17 tokens > 16 maximum"),
    ] {
        let error = server.post("/v1/embeddings", &body).error(400);
        assert!(error["param"] == param && error["message"].as_str().unwrap().contains(words), "{error}");
    }
    let error = server.post("/api/embed", &json!({"input": ["a", "a ".repeat(15)]})).error(400);
    assert!(
        error.as_str().unwrap().contains("input[1] that does not fit: split it, or set truncate to true"),
        "{error}"
    );
    let warned = |input: Value| server.post("/v1/embeddings", &json!({"input": input})).ok();
    assert_eq!(codes(&warned(json!(["a", "潮"]))), ["text_not_in_vocabulary"]);
    assert_eq!(codes(&warned(json!([5, 6]))), ["token_ids_not_framed"]);
    assert_eq!(codes(&warned(json!(["a", " \u{200b}\n"]))), ["input_without_tokens"]);
    for (path, field) in [("/api/embed", "prompt"), ("/api/embeddings", "input")] {
        assert!(server.post(path, &json!({field: "a"})).error(400).as_str().unwrap().contains("Ollama's other route"));
    }
    let ranked =
        start("xlm-roberta-reranker", &[]).post("/rerank", &json!({"query": "潮", "documents": ["water"]})).ok();
    assert!(ranked["warnings"][0]["message"].as_str().unwrap().contains("some of the query, so"), "{ranked}");
}

#[test]
fn a_cut_keeps_the_end_token_and_is_reported() {
    let (server, fits) = (start("bert", &["--ctx", "16"]), "a ".repeat(14));
    let input = json!(["b", fits.clone() + "b c d", fits]);
    let reply = server.post("/v1/embeddings", &json!({"input": input, "truncation": "auto"}));
    let (cut, truncation) =
        (reply.ok(), json!({"truncated_inputs": [1], "dropped_tokens": 3, "original_prompt_tokens": 19}));
    assert_eq!(cut["context"], json!({"window": 16, "prompt_tokens": 16, "truncation": truncation}));
    assert_eq!(
        (&vectors(&cut)[1], codes(&cut), &cut["usage"]["prompt_tokens"]),
        (&vectors(&cut)[2], vec!["context_truncated"], &json!(35))
    );
    assert!(reply.headers["x-context-truncated-inputs"] == "1" && server.metric("candor:truncations_total") == 1.0);
    assert_eq!(
        server.post("/api/embed", &json!({"input": input, "truncate": true})).ok()["context_report"],
        cut["context"]
    );
    assert_eq!(
        server.post("/embedding", &json!({"content": input, "truncate": true})).ok()[0]["context"],
        cut["context"]
    );

    let endless = server.post("/v1/embeddings", &json!({"input": "a ".repeat(500_000), "truncation": "auto"})).ok();
    assert!(endless["context"]["truncation"]["is_lower_bound"] == true && vectors(&endless)[0] == vectors(&cut)[2]);
    let lenient = start("bert", &["--ctx", "16", "--on-overflow", "truncate"]);
    assert_eq!(codes(&lenient.post("/v1/embeddings", &json!({"input": input})).ok()), ["context_truncated"]);
    lenient.post("/api/embed", &json!({"input": input, "truncate": false})).error(400);
}

#[test]
fn documents_are_ranked_and_only_they_are_cut() {
    for (name, window) in [("xlm-roberta-reranker", "40"), ("qwen3-reranker", "400")] {
        let server = start(name, &["--ctx", window]);
        let rank = |path, fields: Value| server.post(path, &fields);
        let documents = ["the tide", "a pilot", "noon"];
        let all = rank("/rerank", json!({"query": "water", "documents": documents})).ok()["results"].take();
        let scores = Vec::from_iter((0..3).map(|n| all[n]["relevance_score"].as_f64().unwrap()));
        assert!(scores.is_sorted_by(|a, b| a > b), "{all}");
        let objects = documents.map(|text| json!({"text": text}));
        let best =
            rank("/v1/rerank", json!({"query": "water", "documents": objects, "top_n": 1, "return_documents": true}))
                .ok();
        let mut first = all[0].clone();
        first["document"] = objects[number(&first["index"]) as usize].clone();
        assert_eq!(best["results"], json!([first]));
        assert_eq!(rank("/rerank", json!({"query": "water", "texts": documents})).ok()[2]["score"], scores[2]);

        let [long, longer] = [100, 200].map(|words| "the tide ".repeat(words));
        assert_eq!(
            rank("/rerank", json!({"query": "water", "documents": ["a", long]})).error(400)["param"],
            "documents[1]"
        );
        let cut = rank("/rerank", json!({"query": "water", "documents": [long, longer], "truncation": "auto"})).ok();
        assert_eq!(cut["context"]["truncation"]["truncated_inputs"], json!([0, 1]));
        assert_eq!(cut["results"][0]["relevance_score"], cut["results"][1]["relevance_score"]);
        assert_eq!(
            rank("/rerank", json!({"query": long, "documents": ["a"], "truncation": "auto"})).error(400)["param"],
            "query"
        );

        let tokens = |text: &str| {
            number(&rank("/rerank", json!({"query": "a", "documents": [text]})).ok()["usage"]["prompt_tokens"])
        };
        assert!(tokens("a</s><|im_end|>") > tokens("a") + 6, "{name} takes a document's markers as tokens");
    }
}

#[test]
fn a_model_does_only_its_own_kind_of_work() {
    let (embedder, reranker) = (start("qwen3", &[]), start("qwen3-reranker", &[]));
    let says = |error: Value, words: &str| assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    says(embedder.chat([user("Hi")], json!({})).error(400), "/v1/embeddings");
    says(reranker.complete("Hi", json!({})).error(400), "/v1/rerank");
    says(embedder.post("/rerank", &json!({"query": "a", "documents": ["b"]})).error(400), "gives no scores");
    says(reranker.post("/v1/embeddings", &json!({"input": "a"})).error(400), "gives no embeddings");
    says(Server::start(BYTE_MODEL, &[]).post("/v1/embeddings", &json!({"input": "a"})).error(501), "--pooling");
    assert!(!embedder.log().contains("WARN"), "{}", embedder.log());
}

#[test]
fn an_encoders_window_is_what_memory_holds_of_one_pass_and_a_full_input_runs() {
    let model = rewrite(&embedder("nomic-bert.gguf"), |file| file.set("nomic-bert.context_length", 1u32 << 20));
    let plan = |flags: &[&str]| candor_json(&[&["plan", "--threads", "1", "--model", &model], flags].concat(), b"");
    let limit = used_bytes(&plan(&["--ctx", "3000", "--assume-memory", "1GiB"])["devices"][0]).to_string();
    let server = Server::start(&model, &["--memory-limit", &limit]);
    let plan = server.get("/v1/context").ok();
    let window = number(&plan["window"]) as usize;
    assert!(plan["limited_by"] == "memory" && (3000..4000).contains(&window), "{plan}");
    assert_eq!(
        plan["embedder"],
        json!({"pooling": "mean", "dimensions": 64, "normalizes": true, "bidirectional": true})
    );
    assert_eq!(embed(&server, ["a", &"a ".repeat(window - 2), "b"]).len(), 3);
}
