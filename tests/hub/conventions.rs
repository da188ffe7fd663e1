//! The names, variables and caches that candor shares with the hub's other clients.

use std::fs;

use tempfile::TempDir;

use super::Hub;
use crate::harness::{BYTE_MODEL, fixture};

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

#[test]
fn offline_asks_the_hub_for_nothing() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    let offline =
        || hub.command(&["plan", "--ctx", "64", "--offline", "--model", "hf:org/repo"], &[]).output().unwrap();
    let refused = offline();
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("--offline"));
    assert!(hub.state().requests.is_empty());

    hub.assert_serves_the_byte_model();
    hub.state().requests.clear();
    assert!(offline().status.success());
    // Without its list of the repository's files, a start that may use the network would ask for it.
    fs::remove_dir_all(hub.home.path().join("assets")).unwrap();
    assert!(offline().status.success() && hub.state().requests.is_empty());
}

#[test]
fn the_cache_is_under_the_users_cache_folder() {
    for (variable, below) in [("XDG_CACHE_HOME", "huggingface"), ("HOME", ".cache/huggingface")] {
        let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
        let variables = [("HF_HOME", ""), (variable, hub.home.path().to_str().unwrap())];
        assert_eq!(hub.trained("hf:org/repo", &variables), Ok(4096));
        assert!(hub.home.path().join(below).join("hub/models--org--repo/snapshots/c0ffee/m.gguf").exists());
    }
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_the_file_store() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    hub.state().token = Some("secret");
    let refusal = hub.trained("hf:org/repo", &[("HF_TOKEN", "mistaken")]).unwrap_err();
    assert!(refusal.contains("401") && refusal.contains("HF_TOKEN") && !refusal.contains("mistaken"), "{refusal}");
    fs::write(hub.home.path().join("token"), "secret\n").unwrap();
    assert_eq!(hub.trained("hf:org/repo", &[]), Ok(4096));
    assert!(!hub.downloads()[0].contains("secret"));
}

#[test]
fn another_clients_download_serves_offline() {
    let (hub, cache) = (Hub::new(&[]), TempDir::new().unwrap());
    let repository = cache.path().join("models--org--repo");
    fs::create_dir_all(repository.join("snapshots/abc")).and(fs::create_dir(repository.join("refs"))).unwrap();
    fs::write(repository.join("refs/main"), "abc").unwrap();
    fs::copy(BYTE_MODEL, repository.join("snapshots/abc/m-Q8_0.gguf")).unwrap();
    let variables = [("HF_HUB_CACHE", cache.path().to_str().unwrap()), ("HF_HUB_OFFLINE", "1")];
    assert_eq!(hub.trained("hf:org/repo", &variables), Ok(4096));
    assert!(hub.state().requests.is_empty());
}

#[test]
fn names_that_lead_nowhere_or_out_of_the_cache_are_refused() {
    let hub = Hub::new(&[("../../m.gguf", BYTE_MODEL)]);
    assert!(hub.trained("hf:org/repo", &[]).unwrap_err().contains("neither a GGUF"));
    assert!(hub.trained("hf:org/absent", &[]).unwrap_err().contains("404"));
    for name in ["hf:", "hf:repo", "hf:org/..", "hf:a/b/c", "hf:org/repo:"] {
        assert!(hub.trained(name, &[]).unwrap_err().contains("hf:ORG/REPO"), "{name}");
    }
}

#[test]
fn paths_are_expanded_and_older_variables_count() {
    for (variable, value, below) in [
        ("HF_HOME", "~/elsewhere", "elsewhere/hub"),
        ("HF_HUB_CACHE", "$HOME/models", "models"),
        ("HUGGINGFACE_HUB_CACHE", "~/older", "older"),
    ] {
        let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
        let file = hub.run(&["pull", "hf:org/repo"], &[(variable, value)]).unwrap();
        assert_eq!(file.trim_end(), &hub.home.path().join(below).join("models--org--repo/snapshots/c0ffee/m.gguf"));
    }
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    hub.state().token = Some("secret");
    let token = ("HUGGING_FACE_HUB_TOKEN", "secret");
    assert!(hub.trained("hf:org/repo", &[token, ("TRANSFORMERS_OFFLINE", "yes")]).unwrap_err().contains("OFFLINE"));
    assert!(hub.trained("hf:org/repo", &[token, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).unwrap_err().contains("401"));
    assert_eq!(hub.trained("hf:org/repo", &[token]), Ok(4096));
}

#[test]
fn each_revision_and_quantization_serves_offline_after_the_repository_has_moved_on() {
    let hub = Hub::new(&[("m-Q8_0.gguf", BYTE_MODEL), ("m-Q4_0.gguf", &fixture("llama3.gguf"))]);
    assert_eq!(hub.trained("hf:org/repo:Q8_0", &[]), Ok(4096));
    hub.state().commit = "decade";
    assert_eq!(hub.trained("hf:org/repo:Q4_0", &[]), Ok(131072));
    hub.state().commit = "facade";
    hub.state().files[0].1 = fs::read(fixture("gemma2.gguf")).unwrap();
    assert_eq!(hub.trained("hf:org/repo@v1:Q8_0", &[]), Ok(8192));
    for (name, trained) in [(":Q8_0", 4096), (":Q4_0", 131072), (":Q8_0@v1", 8192)] {
        assert_eq!(hub.trained(&format!("hf:org/repo{name}"), OFFLINE), Ok(trained));
    }
    assert!(hub.trained("hf:org/repo@v2", &[]).unwrap_err().contains("404"));
}

#[test]
fn what_llama_cpp_has_downloaded_is_not_downloaded_again() {
    let hub = Hub::new(&[("m-Q8_0.gguf", BYTE_MODEL)]);
    let cache = hub.home.path().join("llama");
    fs::create_dir(&cache).and(fs::copy(BYTE_MODEL, cache.join("org_repo_m-Q8_0.gguf"))).unwrap();
    let variable = ("LLAMA_CACHE", cache.to_str().unwrap());
    for variables in [&[variable, OFFLINE[0]][..], &[variable]] {
        assert_eq!(hub.trained("hf:org/repo:Q8_0", variables), Ok(4096));
    }
    assert_eq!(hub.state().sent_bytes, 0);
}

#[test]
fn a_download_of_a_repository_with_a_longer_name_is_not_taken() {
    let hub = Hub::new(&[("m-Q8_0.gguf", BYTE_MODEL)]);
    let cache = hub.home.path().join("llama");
    fs::create_dir(&cache).and(fs::copy(BYTE_MODEL, cache.join("org_repo_v2-GGUF_m-Q8_0.gguf"))).unwrap();
    let refusal = hub.trained("hf:org/repo:Q8_0", &[("LLAMA_CACHE", cache.to_str().unwrap()), OFFLINE[0]]).unwrap_err();
    assert!(refusal.contains("only what is in the cache"), "{refusal}");
}
