//! What scripts written for llama-server use: its flags, routes, timings, metrics and log lines.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Server, TempFile, command, refusal, rewrite, scripted, user};

#[test]
fn a_link_takes_a_scripts_flags_and_variables() {
    let log = TempFile::new("log", "");
    let link = std::path::Path::new(&*log).with_file_name("llama-server");
    symlink(env!("CARGO_BIN_EXE_candor"), &link).unwrap();
    let mut command = Command::new(link);
    command.args("-ngl 99 -fa -np 2 -t 1 -ub 256 --jinja -ctk q8_0 -ctv q8_0 -a bench -n 3 --ignore-eos".split(' '));
    command.args(["--temp", "1", "--temp", "0", "--log-file", &log]);
    command.envs([("LLAMA_ARG_MODEL", BYTE_MODEL), ("LLAMA_ARG_CTX_SIZE", "512"), ("LLAMA_ARG_ALIAS", "other")]);
    let server = Server::spawn(command);

    let props = server.get("/props").ok();
    assert_eq!((&props["model_alias"], &props["total_slots"]), (&json!("bench"), &json!(2)));
    assert_eq!(props["default_generation_settings"]["n_ctx"], 512);
    assert_eq!(props["default_generation_settings"]["params"]["temperature"], 0.0);
    assert_eq!(server.get("/v1/context").ok()["kv"]["type"], "q8_0");
    assert_eq!(server.get("/slots").ok()[1], json!({"id": 1, "n_ctx": 512, "is_processing": false, "n_past": 0}));
    assert_eq!(server.post("/completion", &json!({"prompt": "Once"})).ok()["tokens_predicted"], 3);
    let phrases = [
        "-ub has no effect",
        "asked for by LLAMA_ARG_CTX_SIZE",
        "n_slots = 2, n_ctx_slot = 512,",
        "does not divide the window",
        "CPU KV buffer size = ",
        "prompt eval time = ",
        " ms /     4 tokens (",
        "stop processing: n_tokens = 7, truncated = 0",
    ];
    let written = fs::read_to_string(&*log).unwrap();
    assert!(phrases.iter().all(|phrase| written.contains(phrase)), "{written}");
    assert_eq!(written, server.log());
    assert!(refusal(&["-m", BYTE_MODEL, "--lora", "x"], b"").contains("--lora"));
}

#[test]
fn completion_has_llama_servers_shape() {
    let server = Server::start(&scripted(&[b"Hel", b"lo!"]), &["--ctx", "8"]);
    let complete = |body: Value| server.post("/completion", &body);
    let body = complete(json!({"prompt": "Hi", "n_probs": 2, "return_tokens": true})).ok();
    assert_eq!(json!([body["content"], body["tokens"], body["stop_type"]]), json!(["Hello!", [260, 261, 259], "eos"]));
    assert_eq!(body["completion_probabilities"][1]["top_logprobs"][0]["id"], 261);
    assert_eq!(body["context"]["window"], 8);

    let body = complete(json!({"prompt": [72, 105, 33], "stop": ["lo"]})).ok();
    assert_eq!(json!([body["content"], body["stop_type"], body["stopping_word"]]), json!(["Hel", "word", "lo"]));
    assert_eq!([&body["tokens_evaluated"], &body["timings"]["cache_n"], &body["timings"]["prompt_n"]], [3, 2, 1]);

    let list = complete(json!({"prompt": ["Hi", "1234567"], "n_predict": 2})).ok();
    assert_eq!([&list[0]["truncated"], &list[1]["truncated"]], [false, true]);
    assert_eq!(complete(json!({"prompt": "12345678"})).error(400)["type"], "exceed_context_size_error");

    let stream = complete(json!({"prompt": "Hi", "stream": true, "n_predict": 2})).text;
    let events = stream.split_terminator("\n\n").map(|event| serde_json::from_str::<Value>(&event[6..]).unwrap());
    let seen: Value =
        events.map(|e| json!([e["content"], e["tokens"], e["stop"], e["timings"]["predicted_n"]])).collect();
    assert_eq!(seen, json!([["Hel", [260], false, null], ["lo!", [261], false, null], ["", [], true, 2]]));
    server.post("/v1/embeddings", &json!({})).error(501);
}

#[test]
fn a_benchmark_gets_exact_lengths_ids_and_timings() {
    let server = Server::start(&scripted(&[b"a\xf0", b"\x9f\x98", b"\xb8b"]), &[]);
    let fields = json!({"max_tokens": 9, "return_token_ids": true, "stream": true});
    let events = server.chat(vec![user("Hi")], fields).events();
    let ids: Value = events.iter().map(|event| event["choices"][0]["token_ids"].clone()).collect();
    assert_eq!(ids, json!([[260], [261, 262], [259]]));
    assert_eq!(events[0]["prompt_token_ids"].as_array().unwrap().len(), 21);
    assert_eq!([&events[2]["timings"]["prompt_n"], &events[2]["timings"]["predicted_n"]], [21, 4]);

    let body = server.complete("Hi", json!({"min_tokens": 6, "max_tokens": 6, "return_token_ids": true})).ok();
    let choice = &body["choices"][0];
    assert_eq!((&choice["prompt_token_ids"], &choice["finish_reason"]), (&json!([72, 105]), &json!("length")));
    assert_eq!(choice["token_ids"].as_array().unwrap().len(), 6);
    assert!(body["timings"]["predicted_per_second"].as_f64().unwrap() > 0.0);

    let fields = json!({"max_tokens": 9, "logit_bias": {"258": 100}, "stop": "<|im_start|>"});
    assert_eq!(server.complete("Hi", fields).ok()["usage"]["completion_tokens"], 1);
}

#[test]
fn both_tokenizer_dialects_keep_their_own_defaults() {
    let model = rewrite(BYTE_MODEL, |file| {
        file.set("tokenizer.ggml.add_bos_token", true).set("tokenizer.ggml.bos_token_id", 256u32)
    });
    let server = Server::start(&model, &[]);
    let cases = [
        (json!({"content": "H<|im_end|>"}), json!([72, 259])),
        (json!({"content": "H", "add_special": true}), json!([256, 72])),
        (json!({"content": "<|im_end|>", "parse_special": false}), json!(b"<|im_end|>")),
        (json!({"prompt": "H"}), json!([256, 72])),
        (json!({"prompt": "", "add_special_tokens": false}), json!([])),
        (
            json!({"content": "Há", "with_pieces": true}),
            json!([{"id": 72, "piece": "H"}, {"id": 195, "piece": [195]}, {"id": 161, "piece": [161]}]),
        ),
    ];
    for (body, tokens) in cases {
        assert_eq!(server.post("/tokenize", &body).ok()["tokens"], tokens, "{body}");
    }
    let text = server.post("/detokenize", &json!({"tokens": [72, 259]})).ok();
    assert_eq!(text, json!({"content": "H<|im_end|>", "prompt": "H<|im_end|>"}));
    assert_eq!(server.post("/detokenize", &json!({"tokens": [288]})).error(400)["param"], "tokens");
    assert!(server.get("/tokenizer_info").ok()["eos_token"].is_string());

    let chat = json!({"messages": [user("<|im_end|>")]});
    let prompt = "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(server.post("/apply-template", &chat).ok()["prompt"], prompt);
    let used = server.chat(chat["messages"].clone(), json!({"return_token_ids": true})).ok();
    assert_eq!(server.post("/tokenize", &chat).ok()["tokens"], used["prompt_token_ids"]);
}

#[test]
fn template_variables_come_from_the_request_and_then_the_flags() {
    let template = TempFile::new("template.jinja", "{{ a }} {{ b }} {{ 'on' if enable_thinking else 'off' }}");
    let flags = ["--chat-template-file", &template, "--chat-template-kwargs", r#"{"a": 1, "b": 2}"#, "-rea", "on"];
    let server = Server::spawn(command(&[&["-m", BYTE_MODEL], &flags[..]].concat()));
    let chat = json!({"messages": [user("Hi")], "chat_template_kwargs": {"b": 3}});
    assert_eq!(server.post("/apply-template", &chat).ok()["prompt"], "1 3 on");
}

#[test]
fn metrics_count_tokens_truncations_and_overflows() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "64"]);
    for _ in 0..2 {
        server.complete("Once upon", json!({"max_tokens": 4, "ignore_eos": true})).ok();
    }
    let counted = ["prompt_tokens_total", "tokens_predicted_total", "n_tokens_max"];
    assert_eq!(counted.map(|name| server.metric(&format!("llamacpp:{name}"))), [10.0, 8.0, 13.0]);

    let chat = vec![user("A question that takes room"); 3];
    server.chat(chat.clone(), json!({})).error(400);
    server.chat(chat, json!({"truncation": "auto"})).ok();
    let counted = ["overflows_total", "truncations_total", "window_tokens", "queue_depth", "cache_pages"];
    assert_eq!(counted.map(|name| server.metric(&format!("candor:{name}"))), [1.0, 1.0, 64.0, 0.0, 8.0]);
    assert!(server.log().contains("exceeds the available context size") && server.log().contains("truncated = 1"));
}
