//! `candor tokenize`, with a real model's own `tokenizer.json` as the oracle.

use std::env;

use serde_json::json;

use crate::harness::{BYTE_MODEL, CHAT_MODEL, candor, candor_json, refusal, rewrite};

#[test]
fn it_counts_without_bos_and_without_parsing_control_tokens() {
    let model = rewrite(BYTE_MODEL, |file| file.set("tokenizer.ggml.add_bos_token", true));
    assert_eq!(candor_json(&["tokenize", "--model", &model], b"Hi\n"), json!({"tokens": [72, 105, 10]}));
    assert_eq!(candor(&["tokenize", "--model", &model], b"<|im_end|>").stdout, b"10\n");
    assert_eq!(candor(&["tokenize", "--model", &model], b"").stdout, b"0\n");
}

#[test]
fn bad_input_is_named() {
    assert!(refusal(&["tokenize", "--model", BYTE_MODEL], b"\xff").contains("UTF-8"));
    assert!(refusal(&["tokenize", "--model", "org/repo"], b"").contains("hf:ORG/REPO"));
    let model = rewrite(BYTE_MODEL, |file| file.set("tokenizer.ggml.pre", "spiral"));
    assert!(refusal(&["tokenize", "--model", &model], b"").contains("\"spiral\""));
}

#[test]
fn a_converted_model_tokenizes_as_its_publisher_does() {
    let hub = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = format!("{hub}/{}/resolve/main/tokenizer.json", CHAT_MODEL.strip_prefix("hf:").unwrap());
    let published = reqwest::blocking::get(url).unwrap().error_for_status().unwrap().bytes().unwrap();
    let mut oracle = tokenizers::Tokenizer::from_bytes(published).unwrap();
    oracle.set_encode_special_tokens(true);

    let code = include_str!("harness.rs");
    let one_long_word: String = code.chars().filter(char::is_ascii_alphabetic).collect();
    let text = [
        code,
        &code.replace('\n', "\r\n"),
        "I'LL pay 1234567.89 ½  3\t\u{a0}e\u{301} 👩‍👩‍👧 привет мир 你好，世界 こんにちは 안녕 مرحبا नमस्ते <|im_end|>\0\x04 ",
        &one_long_word.repeat(8),
        &" ".repeat(40_001),
    ]
    .concat();
    let expected = oracle.encode(text.as_str(), false).unwrap();
    assert!(candor_json(&["tokenize", "--model", CHAT_MODEL], text.as_bytes())["tokens"] == json!(expected.get_ids()));
}
