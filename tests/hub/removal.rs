//! What has been pulled is listed, and only what candor downloaded is removed.

use std::fs;

use serde_json::{Value, json};

use super::{Hub, model};
use crate::harness::{BYTE_MODEL, Server, TempFile, fixture};

fn listed(hub: &Hub) -> Vec<String> {
    let rows: Vec<Value> = serde_json::from_str(&hub.run(&["list", "--json"], &[]).unwrap()).unwrap();
    assert!(rows.iter().all(|row| row["window"].is_u64()), "{rows:?}");
    rows.iter().map(|row| row["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn each_quantization_is_listed_and_removed_by_itself() {
    let hub =
        Hub::new(&[("m-Q8_0.gguf", BYTE_MODEL), ("m-Q4_0.gguf", &fixture("llama3.gguf")), ("m-F16.gguf", BYTE_MODEL)]);
    for name in ["hf:org/repo:Q8_0", "hf:org/repo:q4_0", "hf:org/repo@v1:F16"] {
        hub.run(&["pull", name], &[]).unwrap();
    }
    let requests = hub.state().requests.len();
    assert_eq!(listed(&hub)[..3], ["org/repo:F16", "org/repo:Q4_0", "org/repo:Q8_0"]);
    assert!(hub.run(&["rm", "org/repo"], &[]).unwrap_err().contains("could be any of"));
    assert!(hub.run(&["rm", "org/other"], &[]).unwrap_err().contains("has not downloaded"));

    // Two of the files are one blob.
    assert_eq!(hub.run(&["rm", "hf:org/repo:q8_0"], &[]).unwrap(), "org/repo:Q8_0: 0 B freed\n");
    assert!(hub.blob("").exists() && hub.run(&["rm", "org/repo@v1:F16"], &[]).unwrap().contains("KiB freed"));
    assert!(!hub.blob("").exists() && listed(&hub) == ["org/repo:Q4_0", "org/repo@v1:Q4_0"]);
    assert_eq!(hub.state().requests.len(), requests);
    assert_eq!(hub.trained("hf:org/repo:Q8_0", &[]), Ok(4096));
}

#[test]
fn what_another_program_downloaded_stays() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    fs::write(hub.blob(""), model()).unwrap();
    let file = hub.run(&["pull", "hf:org/repo"], &[]).unwrap();
    assert!(hub.run(&["rm", "org/repo"], &[]).unwrap().contains("kept, since another program may have downloaded it"));
    assert!(fs::read(file.trim_end()).unwrap() == model() && listed(&hub).is_empty());
}

#[test]
fn a_presets_model_is_listed_from_its_header_and_downloaded_when_it_is_named() {
    let (hub, presets) = (Hub::new(&[("m.gguf", BYTE_MODEL)]), TempFile::new("p.ini", "[mine]\nhf = org/repo"));
    let server = Server::spawn(hub.command(&["serve", "--models-preset", &presets], &[]));
    assert!(server.get("/v1/models").ok()["data"][0]["max_model_len"] == 4096 && !hub.blob("").exists());
    assert_eq!(server.complete("x", json!({"model": "mine"})).ok()["model"], "mine");
    assert_eq!(listed(&hub), ["org/repo:m"]);
}
