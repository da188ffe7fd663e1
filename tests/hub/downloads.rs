//! What is downloaded, and what becomes of a download that goes wrong.

use std::fs;

use super::{Hub, model, sha256};
use crate::harness::{BYTE_MODEL, fixture, interrupt_writes};

/// The byte model with zeros among its weights, as a power cut leaves them.
fn damaged() -> Vec<u8> {
    let mut bytes = model();
    bytes[100_000..104_096].fill(0);
    bytes
}

/// Leaves the first 200,000 bytes of a download, and the hub as it was.
fn break_off(hub: &Hub) {
    hub.state().cut = Some(50_000);
    hub.state().outage = Some(200_000);
    assert!(hub.trained("hf:org/repo", &[]).unwrap_err().contains("stopped at 200000 of"));
    hub.state().cut = None;
    hub.state().outage = None;
}

#[test]
fn the_chosen_file_is_downloaded_once_into_the_standard_cache() {
    let other = fixture("llama3.gguf");
    let hub = Hub::new(&[("m-Q8_0.gguf", &other), ("mmproj-Q4_K_M.gguf", &other), ("m-Q4_K_M.gguf", BYTE_MODEL)]);
    assert_eq!(hub.trained("hf:org/repo:q8_0", &[]), Ok(131072));
    assert_eq!(hub.trained("hf:org/repo", &[]), Ok(4096));
    assert_eq!(hub.downloads().len(), 2);

    let cache = hub.home.path().join("hub/models--org--repo");
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), "c0ffee");
    let link = fs::read_link(cache.join("snapshots/c0ffee/m-Q4_K_M.gguf")).unwrap();
    assert_eq!(link, format!("../../blobs/{}", sha256(&model())));

    hub.state().requests.clear();
    assert_eq!(hub.trained("hf:org/repo", &[]), Ok(4096));
    assert!(hub.state().requests.is_empty());
    assert!(hub.trained("hf:org/repo:Q2_K", &[]).unwrap_err().contains("m-Q4_K_M.gguf, m-Q8_0.gguf"));
}

#[test]
fn every_shard_of_a_split_model_is_downloaded() {
    let names = [1, 2, 3].map(|number| format!("laguna-s-0000{number}-of-00003.gguf"));
    let files = names.map(|name| (format!("F16/{name}"), fixture(&name)));
    let hub = Hub::new(&files.each_ref().map(|(name, path)| (name.as_str(), path.as_str())));
    assert_eq!(hub.trained("hf:org/repo:F16", &[]), Ok(262144));
}

#[test]
fn a_broken_download_is_never_a_model_and_is_carried_on() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    break_off(&hub);
    assert!(hub.trained("hf:org/repo", &[("HF_HUB_OFFLINE", "1")]).unwrap_err().contains("HF_HUB_OFFLINE"));

    hub.assert_serves_the_byte_model();
    assert!(hub.downloads().last().unwrap().contains("range: bytes=200000-"));
}

#[test]
fn a_download_that_is_killed_or_fills_the_disk_is_never_a_model() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    interrupt_writes(&hub.command(&["pull", "hf:org/repo"], &[]), || {
        assert!(hub.trained("hf:org/repo", &[("HF_HUB_OFFLINE", "1")]).unwrap_err().contains("HF_HUB_OFFLINE"));
    });
    hub.assert_serves_the_byte_model();
}

#[test]
fn a_partial_file_is_used_only_if_the_whole_has_its_hash() {
    let longer = [model(), vec![1; 9]].concat();
    for (partial, downloads) in
        [(&model()[..200_000], 1), (&damaged()[..200_000], 2), (&model(), 0), (&damaged(), 1), (&longer, 1)]
    {
        let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
        fs::write(hub.blob(".incomplete"), partial).unwrap();
        hub.assert_serves_the_byte_model();
        assert_eq!(hub.downloads().len(), downloads);
    }
}

#[test]
fn a_download_that_arrives_damaged_is_refused_and_not_kept() {
    // The second is what `git hash-object` gives for the byte model.
    for etag in [&*sha256(&model()).leak(), "89a520c49a879f516eb07053166e5b50455ae758"] {
        let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
        hub.state().etag = Some(etag);
        hub.state().files[0].1 = damaged();
        let refusal = hub.trained("hf:org/repo", &[]).unwrap_err();
        assert!(refusal.contains("m.gguf") && refusal.contains(&format!("hash {etag}")), "{refusal}");
        assert!(hub.downloads().len() == 1 && !hub.blob("").exists() && !hub.blob(".incomplete").exists());
        hub.state().files[0].1 = model();
        hub.assert_serves_the_byte_model();
    }
}

#[test]
fn without_a_hash_only_a_part_that_is_as_it_was_left_is_carried_on() {
    for spoil in [false, true] {
        let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
        hub.state().etag = Some("5f3a-61c");
        break_off(&hub);
        if spoil {
            fs::write(hub.blob(".incomplete"), &damaged()[..200_000]).unwrap();
        }
        hub.assert_serves_the_byte_model();
        assert_eq!(hub.downloads().last().unwrap().contains("range: bytes=200000-"), !spoil);
    }
}

#[test]
fn an_answer_from_another_offset_is_not_appended() {
    for skew in [-700, 700] {
        // With no hash to fall back on, the answer's range is all that protects the file.
        let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
        hub.state().etag = Some("5f3a-61c");
        break_off(&hub);
        hub.state().skew = skew;
        hub.assert_serves_the_byte_model();
    }
}

#[test]
fn a_cached_file_that_nobody_checked_is_checked_once_and_replaced_if_damaged() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    let checks = || String::from_utf8(hub.command(&["pull", "hf:org/repo"], &[]).output().unwrap().stderr).unwrap();
    let forget = || fs::remove_dir_all(hub.home.path().join("hub/models--org--repo/.checked")).unwrap();
    assert!(!checks().contains("against its hash") && !checks().contains("against its hash"));
    forget();
    assert!(checks().contains("against its hash") && !checks().contains("against its hash"));
    assert_eq!(hub.downloads().len(), 1);

    forget();
    fs::write(hub.blob(""), damaged()).unwrap();
    let refusal = hub.trained("hf:org/repo", &[("HF_HUB_OFFLINE", "1")]).unwrap_err();
    assert!(refusal.contains("cannot fetch m.gguf") && refusal.contains("does not match its hash"), "{refusal}");
    hub.assert_serves_the_byte_model();
    assert_eq!(hub.downloads().len(), 2);
}

#[test]
fn processes_that_start_together_share_one_download() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    let children = [(); 3].map(|()| hub.command(&["pull", "hf:org/repo"], &[]).spawn().unwrap());
    assert!(children.map(|child| child.wait_with_output().unwrap()).iter().all(|output| output.status.success()));
    assert_eq!(hub.downloads().len(), 1);
}

#[test]
fn a_download_goes_on_while_connections_bring_something_and_waits_for_a_busy_hub() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    hub.state().cut = Some(9000);
    hub.state().busy = 2;
    hub.assert_serves_the_byte_model();
    assert!(hub.state().busy == 0 && hub.downloads().len() > model().len() / 9000);
}

#[test]
fn a_plan_and_an_inspection_read_the_header_alone() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    hub.state().files[0].1.resize(4 << 20, 0);
    let plan = hub.run(&["plan", "--json", "--ctx", "64", "--model", "hf:org/repo"], &[]).unwrap();
    assert_eq!(serde_json::from_str::<serde_json::Value>(&plan).unwrap()["trained"], 4096);
    assert!(hub.run(&["inspect", "hf:org/repo"], &[]).unwrap().contains("4096"));
    assert!(hub.state().sent_bytes < 1 << 20 && !hub.blob("").exists());
}

#[test]
fn a_model_that_cannot_run_or_cannot_be_stored_is_refused_before_its_download() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    hub.state().size = Some(1 << 44);
    let refusal = hub.trained("hf:org/repo", &[]).unwrap_err();
    assert!(refusal.contains("16.00 TiB") && refusal.contains("HF_HOME"), "{refusal}");

    hub.state().size = None;
    let at = model().windows(5).position(|bytes| bytes == b"llama").unwrap();
    hub.state().files[0].1[at..at + 5].copy_from_slice(b"bloom");
    for args in [&["pull", "hf:org/repo"][..], &["serve", "--port", "0", "--model", "hf:org/repo"]] {
        assert!(hub.run(args, &[]).unwrap_err().contains("bloom"));
    }
    assert!(hub.downloads().is_empty());
}
