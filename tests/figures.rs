//! What benchmark harnesses and their scripts read.

use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Server, candor, candor_json, refusal, user};

#[test]
fn a_completions_scores_come_as_rows_with_ids_too() {
    let server = Server::start(BYTE_MODEL, &[]);
    for (echo, columns) in [(false, 2), (true, 7)] {
        let fields = json!({"logprobs": 3, "logit_bias": [[114, 100]], "max_tokens": 2, "echo": echo});
        let scores = server.complete("heron", fields).ok()["choices"][0]["logprobs"].take();
        let [first, second] = &scores["content"].as_array().unwrap()[..] else { panic!("{scores}") };
        assert_eq!([&first["id"], &second["id"]], [114, 114]);
        assert_eq!(second["logprob"], scores["token_logprobs"][columns - 1]);
        assert!(first["top_logprobs"][2]["id"].is_u64());
    }
}

#[test]
fn continuous_usage_counts_what_has_been_sent() {
    let server = Server::start(BYTE_MODEL, &[]);
    let options = json!({"continuous_usage_stats": true});
    let fields = json!({"max_tokens": 3, "logit_bias": {"109": 100}, "stream": true, "stream_options": options});
    for reply in [server.chat([user("Hum.")], fields.clone()), server.complete("Hum.", fields)] {
        let events = reply.events();
        let counts = Vec::from_iter(events.iter().map(|event| &event["usage"]["completion_tokens"]));
        assert_eq!(counts, [1, 2, 3, 3, 3]);
        assert_eq!(events[4]["usage"]["completion_tokens_details"], json!({"reasoning_tokens": 0}));
    }
}

#[test]
fn every_dialects_reply_has_the_id_of_its_lines_in_the_log() {
    let server = Server::start(BYTE_MODEL, &["--max-tokens", "1"]);
    let (chat, raw) = (json!({"messages": [user("Hi")], "stream": false}), json!({"prompt": "Hi", "stream": false}));
    let input = json!({"input": "Hi"});
    let routes = ["/v1/chat/completions", "/v1/messages", "/api/chat"].map(|route| (route, &chat)).into_iter();
    let routes = routes.chain(["/v1/completions", "/completion", "/api/generate"].map(|route| (route, &raw)));
    let ids = Vec::from_iter(
        routes.chain([("/v1/responses", &input)]).map(|(route, body)| server.post(route, body).ok()["id"].take()),
    );
    for id in ids {
        let id = id.as_str().unwrap();
        server.wait_for_log(&format!("{id} stop processing"));
        assert_eq!(server.log().matches(id).count(), 4);
    }
    let version = format!("version={} model=\"llama2\" formats=F16,F32 device=cpu", env!("CARGO_PKG_VERSION"));
    assert!(server.log().contains(&version), "{}", server.log());
}

#[test]
fn the_cache_and_the_queue_are_accounted_for() {
    let server = Server::start(BYTE_MODEL, &["--parallel", "1"]);
    let body = json!({"prompt": "tide ".repeat(40), "raw": true, "stream": false, "options": {"num_predict": 1}});
    let [cold, warm] = [(); 2].map(|()| server.post("/api/generate", &body).ok()["prompt_eval_cached_count"].take());
    assert!(cold == 0 && warm.as_u64() >= Some(192), "{cold} {warm}");

    // With one slot, the second prompt waits for all of the first.
    let both = server.post("/completion", &json!({"prompt": ["a".repeat(900), "b"], "n_predict": 1})).ok();
    let [prompt, queue] = [(0, "prompt_ms"), (1, "queue_ms")].map(|(nth, name)| both[nth]["timings"][name].as_f64());
    assert!(queue >= prompt && prompt > Some(0.0), "{both}");
    assert_eq!(server.get("/v1/models").ok()["data"][0]["max_input_tokens"], 4096);
}

#[test]
fn a_prompt_may_fill_the_window_if_it_asks_for_no_reply() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "64", "--parallel", "1"]);
    let scoring = json!({"max_tokens": 0, "echo": true, "logprobs": 0});
    let scored = server.complete(vec![65; 64], scoring.clone()).ok();
    assert_eq!(scored["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().len(), 64);
    server.complete(vec![65; 65], scoring).error(400);
    server.complete(vec![65; 64], json!({})).error(400);
    let chat = server
        .chat(
            [user("a"), json!({"role": "assistant", "content": "b"}), user(&"c".repeat(13))],
            json!({"max_tokens": 0, "truncation": "auto"}),
        )
        .ok();
    assert!(chat["context"]["truncation"].is_null(), "{chat}");
}

#[test]
fn an_overflow_names_the_fields_of_its_dialect() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "64"]);
    let long = "a".repeat(99);
    let ollama = server.post("/api/chat", &json!({"messages": [user(&long)]})).error(400);
    assert!(ollama.as_str().unwrap().contains("set truncate to true"), "{ollama}");
    let generate = server.post("/api/generate", &json!({"prompt": long})).error(400);
    assert!(!generate.as_str().unwrap().contains("trunc"), "{generate}");
    assert_eq!(server.post("/v1/responses", &json!({"input": long})).error(400)["param"], "input");
}

#[test]
fn llama_servers_total_is_divided_only_if_it_is_too_long_for_one_request() {
    let plan = |flags: &'static str| Vec::from_iter(["plan", "-m", BYTE_MODEL].into_iter().chain(flags.split(' ')));
    for (flags, window) in [
        ("-c 16384 -np 4", 4096),
        ("-c 8k -np 4", 2048),
        ("-c 4096 -np 4", 4096),
        ("-c 64 --ctx 99", 99),
        ("--ctx 99 -c 64", 64),
    ] {
        assert_eq!(candor_json(&plan(flags), b"")["window"], window, "{flags}");
    }
    for flags in ["-c 16384", "-c 16384 -np 2", "--ctx 16384 --parallel 4"] {
        assert!(refusal(&plan(flags), b"").contains("16384"), "{flags}");
    }
}

#[test]
fn a_refusal_under_json_is_json() {
    for (args, cause) in
        [("bench -m absent.gguf", "no such file"), ("bench --rounds 0", "--rounds"), ("plan -m x --lora y", "--lora")]
    {
        let output = candor(&Vec::from_iter(args.split(' ').chain(["--json"])), b"");
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(!output.status.success() && answer["error"]["message"].as_str().unwrap().contains(cause), "{answer}");
    }
}
