//! The templates for files that have none.

use candor_models::gguf::Gguf;
use serde_json::json;

use crate::agents::own_calls_are_read;
use crate::harness::{Server, TempFile, fixture, rewrite, user};

/// A case's model with no template, and with this marker among its control tokens.
fn without_template(case: &str, marker: &str) -> TempFile {
    let path = fixture(&format!("{case}.gguf"));
    let plain = Gguf::open(path.as_ref()).unwrap();
    let tokens = plain.metadata().strings("tokenizer.ggml.tokens").unwrap().unwrap();
    let tokens = tokens.into_iter().map(|token| str::from_utf8(token).unwrap().replace("<|im_start|>", marker));
    rewrite(&path, |file| file.remove("tokenizer.chat_template").set("tokenizer.ggml.tokens", Vec::from_iter(tokens)))
}

#[test]
fn a_family_is_known_by_its_architecture_and_its_vocabulary() {
    for (case, marker, name, end) in [
        ("gemma3", "<start_of_turn>", "gemma", "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"),
        ("gpt-oss", "<|channel|>", "gpt-oss", "<|start|>user<|message|>Hi<|end|><|start|>assistant"),
        ("phi-short", "<|im_sep|>", "phi4", "<|im_start|>user<|im_sep|>Hi<|im_end|><|im_start|>assistant<|im_sep|>"),
        ("phi-short", "<|assistant|>", "phi3", "<|user|>\nHi<|end|>\n<|assistant|>\n"),
        ("glm4-flash", "<|observation|>", "glm", "<|user|>Hi<|assistant|><think>"),
        ("qwen2vl", "<|im_start|>", "qwen", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
    ] {
        let server = Server::start(&without_template(case, marker), &["--ctx", "512"]);
        let prompt = server.post("/apply-template", &json!({"messages": [user("Hi")]})).ok()["prompt"].take();
        assert!(prompt.as_str().unwrap().ends_with(end), "{case}: {prompt}");
        assert!(server.log().contains(&format!("the built-in {name},")), "{}", server.log());
    }
    let server = Server::start(&without_template("gemma3", "<|other|>"), &["--ctx", "512"]);
    assert!(
        server.chat(vec![user("Hi")], json!({})).error(400)["message"].as_str().unwrap().contains("--chat-template")
    );
}

#[test]
fn each_template_with_tools_has_its_own_calls_read_and_allowed() {
    for name in ["gpt-oss", "gemma4", "gemma4-large", "laguna", "laguna-s", "qwen", "qwen3", "qwen35", "glm", "lfm2"] {
        assert!(own_calls_are_read(&["--chat-template", name]), "{name}");
    }
}
