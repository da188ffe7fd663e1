//! The server's log-probabilities against those of transformers. `reference/README.md` describes the cases.
//! Run with `--nocapture` to see each error.

use std::fs;

use candor_kernels::Tier;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::harness::{CHAT_MODEL, Server, fixture};

#[derive(Deserialize)]
pub struct ReferenceCase {
    pub model: String,
    flags: Vec<String>,
    tolerance: f64,
    mean_error_of_known_mistakes: Value,
    #[serde(skip)]
    text: ScoredText,
    greedy_logprobs: Vec<f64>,
}

#[derive(Default, Deserialize)]
struct ScoredText {
    prompt: Vec<u32>,
    prompt_logprobs: Vec<f64>,
}

const REAL: &str = "smollm2-real.json";

fn read<T: serde::de::DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

/// The text is read by itself, as serde cannot flatten numbers of arbitrary precision.
fn read_case(name: &str) -> ReferenceCase {
    ReferenceCase { text: read(name), ..read(name) }
}

pub fn cases() -> Vec<ReferenceCase> {
    let names = fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| name.ends_with(".json") && name != REAL).collect();
    names.sort();
    names.iter().map(|name| read_case(name)).collect()
}

fn errors(found: &[Value], expected: &[f64]) -> Vec<f64> {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(found, expected)| (found.as_f64().unwrap() - expected).abs()).collect()
}

/// The mean error of a prompt's scores, and the scores of so many greedy tokens after it.
fn score(server: &Server, text: &ScoredText, more: usize) -> (f64, Vec<Value>) {
    let reply = server.complete(text.prompt.clone(), json!({"echo": true, "logprobs": 1, "max_tokens": more})).ok();
    let (prompt, rest) =
        reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().split_at(text.prompt.len());
    (errors(&prompt[1..], &text.prompt_logprobs).iter().sum::<f64>() / (prompt.len() - 1) as f64, rest.to_vec())
}

impl ReferenceCase {
    pub fn flags(&self) -> Vec<&str> {
        ["--ctx", "4096"].into_iter().chain(self.flags.iter().map(String::as_str)).collect()
    }

    #[track_caller]
    fn judge(&self, prefill: f64, decoded: &[Value], how: &str) {
        // The median, because a near tie between two experts may go either way, and change the tokens after it.
        let mut decode = errors(decoded, &self.greedy_logprobs);
        decode.sort_by(f64::total_cmp);
        let decode = decode[decode.len() / 2];
        let result = format!("{} {how}: prefill is off by {prefill:.4}, decode by {decode:.4}", self.model);
        println!("{result}");
        assert!(prefill.max(decode) < self.tolerance, "{result}; compare {}", self.mean_error_of_known_mistakes);
    }
}

/// Checks prefill and decode with one pass over the prompt.
#[cfg(target_os = "linux")]
pub fn agree(case: &ReferenceCase, server: &Server, how: &str) {
    let (prefill, decoded) = score(server, &case.text, case.greedy_logprobs.len());
    case.judge(prefill, &decoded, how);
}

fn check(case: &ReferenceCase, more: &[&str]) {
    let server = Server::start(&fixture(&case.model), &[&case.flags(), more].concat());
    let fields = json!({"max_tokens": case.greedy_logprobs.len(), "logprobs": 1});
    let reply = server.complete(case.text.prompt.clone(), fields).ok();
    let decoded = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    case.judge(score(&server, &case.text, 1).0, decoded, &more.join(" "));
}

#[test]
fn every_case_agrees_in_prefill_and_decode() {
    cases().iter().for_each(|case| check(case, &["--threads", "2"]));
}

#[test]
fn every_tier_agrees() {
    for tier in Tier::available().filter(|tier| *tier != Tier::best()) {
        for name in
            "gpt-oss deepseek-v3 deepseek4-other-ratios qwen35-odd gemma4-odd gemma2 nemotron-h-moe lfm2".split(' ')
        {
            check(&read_case(&format!("{name}.json")), &["--cpu-tier", &tier.to_string()]);
        }
    }
}

#[test]
fn a_real_model_in_eight_bits_stays_close_to_f32() {
    for (kv, bound) in [("f16", 0.04), ("q8_0", 0.045), ("bf16", 0.045), ("q8_0/q4_0", 0.1), ("q4_0", 0.2)] {
        let (error, _) = score(&Server::start(CHAT_MODEL, &["--ctx", "2048", "--kv-type", kv]), &read(REAL), 1);
        println!("with a cache of {kv}, the real model is off by {error:.4}");
        assert!(error < bound, "{kv}: {error}");
    }
}
