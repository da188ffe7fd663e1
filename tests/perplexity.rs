//! `candor perplexity` against the server's scores, which the reference cases hold to transformers'.

use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Server, TempFile, candor, candor_json, fixture, refusal, rewrite};

fn text(bytes: usize) -> String {
    (0..).flat_map(|day| format!("On day {day} the ferry left. ").into_bytes()).take(bytes).map(char::from).collect()
}

fn scored(model: &str, text: &str, flags: &[&str]) -> Value {
    candor_json(&[&["perplexity", "--model", model, "--threads", "1"], flags].concat(), text.as_bytes())
}

fn served_scores(server: &Server, prompt: &str) -> Vec<f64> {
    let reply = server.complete(prompt, json!({"max_tokens": 0, "echo": true, "logprobs": 0})).ok();
    reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

#[track_caller]
fn assert_perplexity(figures: &Value, scores: &[f64]) {
    let expected = (-scores.iter().sum::<f64>() / scores.len() as f64).exp();
    assert_eq!(figures["tokens"], scores.len());
    assert!((figures["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 1e-5, "{expected} {figures}");
}

#[test]
fn every_kind_of_cache_gives_the_servers_scores_in_each_window() {
    let text = text(1700);
    for name in ["llama2", "gpt-oss", "qwen35", "deepseek4", "gemma4-edge"] {
        let model = fixture(&format!("{name}.gguf"));
        let server = Server::start(&model, &["--ctx", "1500"]);
        let [first, second] = [&text[..1500], &text[1499..]].map(|window| served_scores(&server, window));
        let report = scored(&model, &text, &["--ctx", "1500"]);
        assert_perplexity(&report, &[&first[..], &second].concat());
        assert_perplexity(&report["by_position"][0], &[&first[..128], &second[..128]].concat());
        assert_perplexity(&report["by_position"][11], &first[1408..]);
        assert_eq!(
            [&report["windows"], &report["by_position"][11]["from"], &report["by_position"][11]["to"]],
            [2, 1409, 1499]
        );
    }
}

#[test]
fn each_window_opens_with_bos_if_the_model_wants_one() {
    let (model, text) = (rewrite(BYTE_MODEL, |file| file.set("tokenizer.ggml.add_bos_token", true)), text(100));
    let server = Server::start(&model, &[]);
    let scores = [&text[..63], &text[63..]].map(|window| served_scores(&server, window)).concat();
    assert_perplexity(&scored(&model, &text, &["--ctx", "64"]), &scores);
}

#[test]
fn a_second_run_is_compared_with_the_first() {
    let (model, text) = (fixture("qwen2-yarn.gguf"), text(300));
    let against = |other| scored(&model, &text, &["--against", other])["against"].take();
    let [same, coarser, unscaled] = [&*model, "--kv-type q8_0", "--rope-scaling 'none'"].map(against);
    assert_eq!([&same["kl_divergence"], &same["same_top_token"]], [0.0, 1.0]);
    assert_eq!(unscaled["perplexity"], scored(&model, &text, &["--rope-scaling", "none"])["perplexity"]);
    let [small, large] = [&coarser, &unscaled].map(|run| run["kl_divergence"].as_f64().unwrap());
    assert!(0.0 < small && small < 0.01 && large > 0.05 && coarser["kv_type"] == "q8_0", "{small} {large}");
}

#[test]
fn a_file_is_read_as_standard_input_is_and_plotted() {
    let (text, run) =
        (text(200), |file: &str, input: &str| candor(&["perplexity", "-m", BYTE_MODEL, file], input.as_bytes()).stdout);
    let plot = String::from_utf8(run("-", &text)).unwrap();
    assert!(
        plot.contains("over 199 tokens in 1 window\n") && plot.contains("193 - 199") && plot.contains('█'),
        "{plot}"
    );
    assert_eq!(run(&TempFile::new("marked.txt", format!("\u{feff}{text}")), ""), plot.as_bytes());
}

#[test]
fn what_cannot_be_scored_is_refused() {
    let other = rewrite(BYTE_MODEL, |file| file.set("tokenizer.ggml.add_bos_token", true));
    let cases: [(&[&str], &[u8], &str); 6] = [
        (&[], b"a", "too short"),
        (&[], b"a\xffb", "UTF-8"),
        (&["absent.txt"], b"", "absent.txt"),
        (&["--against", "--nonsense"], b"ab", "--against: unexpected argument"),
        (&["--against", "--ctx 64"], b"ab", "same windows"),
        (&["--against", &other], b"ab", "vocabulary"),
    ];
    for (flags, input, cause) in cases {
        assert!(refusal(&[&["perplexity", "-m", BYTE_MODEL], flags].concat(), input).contains(cause), "{cause}");
    }
}
