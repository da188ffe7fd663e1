//! The server's log-probabilities against those of transformers. `reference/README.md` describes the cases.
//! Run with `--nocapture` to see each error.

use std::fs;

use candor_kernels::Tier;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::harness::{CHAT_MODEL, Server, fixture};

#[derive(Deserialize)]
pub struct Case {
    pub model: String,
    flags: Vec<String>,
    tolerance: f64,
    mean_error_of_known_mistakes: Value,
    #[serde(flatten)]
    text: Text,
    greedy_logprobs: Vec<f64>,
}

#[derive(Deserialize)]
struct Text {
    prompt: Vec<u32>,
    prompt_logprobs: Vec<f64>,
}

const REAL: &str = "smollm2-real.json";

fn read<T: serde::de::DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

pub fn cases() -> Vec<Case> {
    let names = fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| name.ends_with(".json") && name != REAL).collect();
    names.sort();
    names.iter().map(|name| read(name)).collect()
}

fn errors(found: &[Value], expected: &[f64]) -> Vec<f64> {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(found, expected)| (found.as_f64().unwrap() - expected).abs()).collect()
}

fn prefill_error(server: &Server, text: &Text) -> f64 {
    let reply = server.complete(text.prompt.clone(), json!({"echo": true, "logprobs": 1})).ok();
    let found = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    errors(&found[1..text.prompt.len()], &text.prompt_logprobs).iter().sum::<f64>() / (text.prompt.len() - 1) as f64
}

fn check(case: &Case, more: &[&str]) {
    let flags = ["--ctx", "4096"].into_iter().chain(case.flags.iter().map(String::as_str)).chain(more.iter().copied());
    let server = Server::start(&fixture(&case.model), &flags.collect::<Vec<_>>());
    let reply = server
        .complete(case.text.prompt.clone(), json!({"max_tokens": case.greedy_logprobs.len(), "logprobs": 1}))
        .ok();
    // The median, because a near tie between two experts may go either way, and change the tokens after it.
    let mut decode =
        errors(reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap(), &case.greedy_logprobs);
    decode.sort_by(f64::total_cmp);
    let (prefill, decode) = (prefill_error(&server, &case.text), decode[decode.len() / 2]);

    let result = format!("{} {more:?}: prefill is off by {prefill:.4}, decode by {decode:.4}", case.model);
    println!("{result}");
    assert!(prefill.max(decode) < case.tolerance, "{result}; compare {}", case.mean_error_of_known_mistakes);
}

#[test]
fn every_case_agrees_in_prefill_and_decode() {
    cases().iter().for_each(|case| check(case, &["--threads", "2"]));
}

#[test]
fn every_tier_agrees() {
    for tier in Tier::available().filter(|tier| *tier != Tier::best()) {
        for name in ["gpt-oss.json", "deepseek-v3.json"] {
            check(&read(name), &["--cpu-tier", &tier.to_string()]);
        }
    }
}

#[test]
fn a_real_model_in_eight_bits_stays_close_to_f32() {
    for kv in ["f16", "q8_0"] {
        let error = prefill_error(&Server::start(CHAT_MODEL, &["--ctx", "2048", "--kv-type", kv]), &read(REAL));
        println!("with a cache of {kv}, the real model is off by {error:.4}");
        assert!(error < 0.057, "{kv}: {error}");
    }
}
