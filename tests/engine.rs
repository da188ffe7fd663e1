//! Caching, queueing and sampling on real models. The engine's own tests explore the scheduler far more widely.

use std::thread;

use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Server, fixture, rewrite};

fn prompt(step: u32, length: u32) -> Vec<u32> {
    (0..length).map(|n| n * step % 251).collect()
}

/// The cached tokens, and the log-probability of the likeliest next token.
fn probe(server: &Server, prompt: &[u32]) -> (u64, f64) {
    let body = server.complete(prompt, json!({"logprobs": 1})).ok();
    let cached = body["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    (cached, body["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap())
}

#[test]
fn a_prefix_is_reused_down_to_the_token_and_changes_no_result() {
    for (model, kv) in
        [("llama2.gguf", "f16"), ("llama2.gguf", "q8_0"), ("gemma3.gguf", "f16"), ("gpt-oss.gguf", "f16")]
    {
        let start = || Server::start(&fixture(model), &["--ctx", "2048", "--parallel", "1", "--kv-type", kv]);
        let (warm, first) = (start(), prompt(7, 1800));
        probe(&warm, &first);
        for shared in [1799, 1733] {
            let branch = [&first[..shared], &[255]].concat();
            let ((cached, found), (_, expected)) = (probe(&warm, &branch), probe(&start(), &branch));
            assert_eq!(cached, shared as u64, "{model}");
            assert_eq!(found, expected, "{model} {kv}");
        }
    }
}

#[test]
fn a_pool_of_one_window_serves_more_than_it_holds() {
    let model = rewrite(BYTE_MODEL, |file| file.set("llama.context_length", 1u32 << 24));
    let roomy = Server::start(&model, &["--ctx", "256", "--memory-limit", "1GiB"]);
    let device = roomy.get("/v1/context").ok()["devices"][0].take();
    let fixed = ["weights_bytes", "scratch_bytes", "reserve_bytes"].map(|name| device[name].as_u64().unwrap());
    let limit = fixed.iter().sum::<u64>() + 256 * 2048;
    let tight = Server::start(&model, &["--ctx", "256", "--memory-limit", &limit.to_string()]);
    assert_eq!(tight.get("/v1/context").ok()["kv"]["pool_tokens"], 256);

    let ask = |step| tight.complete(prompt(step, 20), json!({"max_tokens": 200, "ignore_eos": true})).ok();
    let replies = thread::scope(|scope| {
        [1, 2, 3, 4, 5, 6].map(|step| scope.spawn(move || ask(step))).map(|client| client.join().unwrap())
    });
    assert_eq!(replies.map(|body| body["usage"]["completion_tokens"].as_u64()), [Some(200); 6]);
}

#[test]
fn sampling_comes_from_the_request_then_the_flags_then_the_file() {
    let model = rewrite(BYTE_MODEL, |file| {
        file.set("general.sampling.temp", 1.5f32)
            .set("general.sampling.top_k", 7i32)
            .set("general.sampling.mirostat", 2i32)
    });
    let server = Server::start(&model, &["--top-k", "1"]);
    for phrase in ["temperature=1.5 (file)", "top_k=1 (flag)", "top_p=0.95 ", "mirostat, which is not applied"] {
        assert!(server.log().contains(phrase), "{}", server.log());
    }
    let text = |mut fields: Value| {
        (fields["prompt"], fields["max_tokens"], fields["ignore_eos"]) = (json!("Once"), json!(30), json!(true));
        server.post("/v1/completions", &fields).ok()["choices"][0]["text"].take()
    };
    let seeded = |seed| text(json!({"top_k": 50, "seed": seed}));
    assert_eq!(text(json!({})), text(json!({"temperature": 0})));
    assert_eq!(seeded(1), seeded(1));
    assert_ne!(seeded(1), seeded(2));
}

#[test]
fn a_damaged_embedding_fails_only_the_requests_that_use_it() {
    const WIDTH: usize = 64;
    let values = (0..288 * WIDTH).map(|index| if index / WIDTH == 9 { f32::NAN } else { (index % 13) as f32 });
    let table: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
    let model = rewrite(BYTE_MODEL, |file| file.set_tensor("token_embd.weight", &[WIDTH, 288], 0, table));
    let server = Server::start(&model, &["--ctx", "64", "--parallel", "1"]);
    let error = server.complete([9; 63].to_vec(), json!({})).error(500);
    assert!(error["message"].as_str().unwrap().contains("not finite"), "{error}");
    // These get the same pages, with the NaNs still in the places that they have not yet written.
    server.complete([1, 2, 3].to_vec(), json!({})).ok();
    server.complete([4; 40].to_vec(), json!({})).ok();
    server.get("/health").ok();
}

#[test]
fn a_token_without_an_embedding_is_refused_and_the_engine_lives() {
    let model = rewrite(BYTE_MODEL, |file| {
        for name in ["token_embd.weight", "output.weight"] {
            file.set_tensor(name, &[64, 256], 0, vec![0; 64 * 256 * 4]);
        }
        file.remove("llama.vocab_size")
    });
    let server = Server::start(&model, &[]);
    assert_eq!(server.complete("<|im_end|>", json!({})).error(400)["param"], "prompt");
    assert_eq!(server.complete([259].to_vec(), json!({})).error(400)["param"], "prompt");
    server.complete("Hi", json!({"ignore_eos": true})).ok();
}
