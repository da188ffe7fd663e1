//! Models from Ollama's store.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{BYTE_MODEL, Server, command, fixture, user};

const MANIFEST: &str = "manifests/registry.ollama.ai/library/tiny/latest";

/// A store with the byte model as `tiny:latest`, and these layers beside its weights.
fn store(layers: &[(&str, &str)]) -> TempDir {
    let contents = layers.iter().map(|&(kind, text)| (kind, text.as_bytes().to_vec()));
    store_of(contents.chain([("model", fs::read(BYTE_MODEL).unwrap())]))
}

fn store_of<'a>(layers: impl Iterator<Item = (&'a str, Vec<u8>)>) -> TempDir {
    let store = TempDir::new().unwrap();
    let (blobs, manifest) = (store.path().join("blobs"), store.path().join(MANIFEST));
    fs::create_dir_all(&blobs).and(fs::create_dir_all(manifest.parent().unwrap())).unwrap();
    let layers = layers.enumerate().map(|(index, (kind, bytes))| {
        fs::write(blobs.join(format!("sha256-{index:064}")), bytes).unwrap();
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{index:064}")})
    });
    fs::write(manifest, json!({"schemaVersion": 2, "layers": layers.collect::<Value>()}).to_string()).unwrap();
    store
}

/// The trained window of the model that the command plans for, or the refusal.
fn trained(command: &mut Command, name: &str) -> Result<u64, String> {
    let output = command.args(["plan", "--json", "--ctx", "64", "--model", name]).output().unwrap();
    let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
    plan["trained"].as_u64().ok_or_else(|| plan["error"]["message"].as_str().unwrap().to_owned())
}

fn with_store(store: &TempDir, args: &[&str]) -> Command {
    let mut command = command(args);
    command.env("OLLAMA_MODELS", store.path());
    command
}

#[test]
fn a_stored_model_brings_its_settings() {
    let parameters =
        r#"{"num_ctx": 96, "temperature": 0.5, "top_k": 7, "num_predict": 2, "stop": ["zz"], "num_gpu": 1}"#;
    let store = store(&[("params", parameters), ("system", "Be brief."), ("template", "{{ .Prompt }}")]);
    let server = Server::spawn(with_store(&store, &["serve", "--model", "ollama:Tiny", "--top-k", "3"]));
    for phrase in ["Go template is unused", "temperature=0.5 (stored)", "top_k=3 (flag)", "num_gpu has no effect"] {
        assert!(server.log().contains(phrase), "{}", server.log());
    }
    let prompt = |messages: Value| server.post("/apply-template", &json!({"messages": messages})).ok()["prompt"].take();
    assert!(prompt(json!([user("Hi")])).as_str().unwrap().starts_with("<|im_start|>system\nBe brief."));
    assert!(!prompt(json!([{"role": "system", "content": "Ramble."}])).as_str().unwrap().contains("brief"));

    let fields = json!({"max_tokens": null, "ignore_eos": true, "truncation": "auto"});
    let body = server.chat(vec![user("A question that takes room"); 2], fields).ok();
    assert_eq!(json!([body["model"], body["usage"]["completion_tokens"]]), json!(["tiny:latest", 2]));
    assert_eq!(body["context"]["truncation"]["dropped_messages"], json!([0]));
    assert!(server.post("/api/show", &json!({})).ok()["parameters"].as_str().unwrap().contains(r#"stop "zz""#));
}

#[test]
fn the_window_comes_from_the_first_place_that_asks() {
    let (with, without) = (store(&[("params", r#"{"num_ctx": 300}"#)]), store(&[]));
    let cases = [
        (&with, &["-c", "100"][..], "200", "400", 100, "by the flag"),
        (&with, &[], "200", "400", 200, "by LLAMA_ARG_CTX_SIZE"),
        (&with, &[], "", "400", 300, "by the stored num_ctx"),
        (&without, &[], "", "400", 400, "by OLLAMA_CONTEXT_LENGTH"),
        (&without, &[], "", "0", 4096, "--ctx auto"),
    ];
    for (store, flags, llama, ollama, window, source) in cases {
        let mut plan = with_store(store, &["plan", "--json", "--model", "ollama:tiny:latest"]);
        let output =
            plan.args(flags).env("LLAMA_ARG_CTX_SIZE", llama).env("OLLAMA_CONTEXT_LENGTH", ollama).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(log.contains(source), "{log}");
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["window"], window);
    }
}

#[test]
fn what_cannot_be_served_as_stored_is_refused() {
    let cases = [
        ("ollama:other", ("license", ""), "[tiny:latest]"),
        ("ollama:tiny", ("adapter", ""), "LoRA adapter"),
        ("ollama:tiny", ("params", r#"{"mirostat": 2}"#), "mirostat 2"),
        ("ollama:tiny", ("params", "{"), "cannot read"),
    ];
    for (model, layer, phrase) in cases {
        let output = with_store(&store(&[layer]), &["plan", "--model", model]).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(phrase), "{message}");
    }
}

#[test]
fn a_split_model_is_whole_in_any_order_of_its_layers_or_refused() {
    let shard = |number: &u8| ("model", fs::read(fixture(&format!("laguna-s-0000{number}-of-00003.gguf"))).unwrap());
    let planned = |numbers: &[u8]| trained(&mut with_store(&store_of(numbers.iter().map(shard)), &[]), "ollama:tiny");
    assert_eq!([planned(&[1, 2, 3]), planned(&[3, 1, 2])], [Ok(262144), Ok(262144)]);
    assert!(planned(&[1, 3]).unwrap_err().contains("shard"));
}

#[cfg(unix)]
#[test]
fn the_newer_layout_is_read_with_its_lists_of_manifests() {
    let store = store(&[]);
    let (blob, tags) =
        (|name| store.path().join("blobs").join(name), store.path().join("manifests-v2/ollama.com/library/tiny"));
    fs::rename(store.path().join(MANIFEST), blob("sha256-aa")).and(fs::create_dir_all(&tags)).unwrap();
    let variants = [("safetensors", "sha256:cc"), ("gguf", "sha256:dd"), ("gguf", "sha256:aa")];
    let variants = variants.map(|(format, digest)| json!({"format": format, "digest": digest}));
    fs::write(blob("sha256-bb"), json!({"schemaVersion": 2, "manifests": variants}).to_string()).unwrap();
    for (tag, digest) in [("latest", "aa"), ("listed", "bb")] {
        std::os::unix::fs::symlink(format!("../../../../blobs/sha256-{digest}"), tags.join(tag)).unwrap();
        assert_eq!(trained(&mut with_store(&store, &[]), &format!("ollama:ollama.com/library/tiny:{tag}")), Ok(4096));
    }
}

#[test]
fn variables_are_read_however_they_are_quoted() {
    let store = store(&[]);
    for quote in ["\"", "'", " "] {
        let mut plan = command(&["plan", "--json", "--model", "ollama:tiny"]);
        plan.env("OLLAMA_MODELS", format!(" {quote}{}{quote}", store.path().display()));
        let output = plan.env("OLLAMA_CONTEXT_LENGTH", format!("{quote}400{quote}")).output().unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["window"], 400);
    }
}
