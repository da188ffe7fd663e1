//! `hf:` models, against a small hub on loopback that answers as the real one does.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{BYTE_MODEL, command, fixture, interrupt_writes};

const COMMIT: &str = "c0ffee";

#[derive(Default)]
struct State {
    files: Vec<(String, Vec<u8>)>,
    /// The most bytes of a file that one connection delivers.
    cut: Option<usize>,
    token: Option<&'static str>,
    /// The entity tag of every file, in place of its SHA-256.
    etag: Option<&'static str>,
    /// How far from the byte that was asked for a partial answer starts.
    skew: isize,
    /// Each request's head, in lower case.
    requests: Vec<String>,
}

/// The hub, which redirects to a file store at another address, and an empty home for its client.
struct Hub {
    url: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

impl Hub {
    /// Serves each path under its name in the repository `org/repo`.
    fn new(files: &[(&str, &str)]) -> Hub {
        let files = files.iter().map(|(name, path)| (name.to_string(), fs::read(path).unwrap())).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, store] = listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        for listener in listeners {
            let (state, store) = (state.clone(), store.clone());
            thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &state, &store)));
        }
        Hub { url, state, home: TempDir::new().unwrap() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn command(&self, model: &str, variables: &[(&str, &str)]) -> Command {
        let mut command = command(&["plan", "--json", "--ctx", "64", "--model", model]);
        command.env_clear().env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.url);
        command.envs(variables.iter().copied()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// The trained window of the model that was found, which tells the files apart, or the refusal.
    fn trained(&self, model: &str, variables: &[(&str, &str)]) -> Result<u64, String> {
        let output = self.command(model, variables).output().unwrap();
        let plan = serde_json::from_slice::<serde_json::Value>(&output.stdout);
        plan.map(|plan| plan["trained"].as_u64().unwrap()).map_err(|_| String::from_utf8(output.stderr).unwrap())
    }

    /// Where the cache keeps the byte model, with this suffix.
    fn blob(&self, suffix: &str) -> PathBuf {
        let blobs = self.home.path().join("hub/models--org--repo/blobs");
        fs::create_dir_all(&blobs).unwrap();
        blobs.join(self.state().etag.map_or_else(|| sha256(&model()), str::to_owned) + suffix)
    }

    #[track_caller]
    fn assert_serves_the_byte_model(&self) {
        assert_eq!(self.trained("hf:org/repo", &[]), Ok(4096));
        let cached = self.home.path().join("hub/models--org--repo/snapshots/c0ffee/m.gguf");
        assert!(fs::read(cached).unwrap() == model());
    }

    fn downloads(&self) -> Vec<String> {
        self.state().requests.iter().filter(|request| request.starts_with("get /store/")).cloned().collect()
    }
}

fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn model() -> Vec<u8> {
    fs::read(BYTE_MODEL).unwrap()
}

/// The byte model with zeros among its weights, as a power cut leaves them.
fn damaged() -> Vec<u8> {
    let mut bytes = model();
    bytes[100_000..104_096].fill(0);
    bytes
}

fn answer(mut stream: TcpStream, state: &Mutex<State>, store: &str) {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let path = lines[0].split(' ').nth(1).unwrap();
    let mut state = state.lock().unwrap();
    state.requests.push(lines.join("\n").to_lowercase());

    let names: Vec<_> = state.files.iter().map(|(name, _)| json!({"rfilename": name})).collect();
    let listing = json!({"sha": COMMIT, "siblings": names}).to_string();
    let resolved = state.files.iter().position(|(name, _)| path == format!("/org/repo/resolve/{COMMIT}/{name}"));
    let (head, body): (String, &[u8]) = if let Some(index) = path.strip_prefix("/store/") {
        let from = header("range: bytes=").map(|range| range.trim_end_matches('-').parse::<usize>().unwrap());
        let from = from.map(|from| from.saturating_add_signed(state.skew));
        let data = &state.files[index.parse::<usize>().unwrap()].1;
        let (rest, size) = (&data[from.unwrap_or(0)..], data.len());
        let partial = |from| format!("206 Partial Content\r\nContent-Range: bytes {from}-{}/{size}", size - 1);
        let status = from.map_or("200 OK".to_owned(), partial);
        (
            format!("{status}\r\nContent-Length: {}", rest.len()),
            &rest[..rest.len().min(state.cut.unwrap_or(usize::MAX))],
        )
    } else if state.token.is_some() && header("authorization: Bearer ") != state.token {
        ("401 Unauthorized".into(), b"")
    } else if path == "/api/models/org/repo/revision/main" {
        ("200 OK".into(), listing.as_bytes())
    } else if let Some(index) = resolved {
        let data = &state.files[index].1;
        let etag = state.etag.map_or_else(|| sha256(data), str::to_owned);
        let described = format!("X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {}", data.len());
        (format!("302 Found\r\nLocation: {store}/store/{index}\r\n{described}"), b"")
    } else {
        ("404 Not Found".into(), b"")
    };
    // A client may be gone before it has read everything.
    _ = stream.write_all(&[format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").as_bytes(), body].concat());
}

#[test]
fn the_chosen_file_is_downloaded_once_into_the_standard_cache() {
    let other = fixture("llama3.gguf");
    let hub = Hub::new(&[("m-Q8_0.gguf", &other), ("mmproj-Q4_K_M.gguf", &other), ("m-Q4_K_M.gguf", BYTE_MODEL)]);
    assert_eq!(hub.trained("hf:org/repo:q8_0", &[]), Ok(131072));
    assert_eq!(hub.trained("hf:org/repo", &[]), Ok(4096));
    assert_eq!(hub.downloads().len(), 2);

    let cache = hub.home.path().join("hub/models--org--repo");
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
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
    hub.state().cut = Some(1000);
    assert!(hub.trained("hf:org/repo", &[]).unwrap_err().contains("stopped at 4000 of"));
    assert!(hub.trained("hf:org/repo", &[("HF_HUB_OFFLINE", "1")]).unwrap_err().contains("HF_HUB_OFFLINE"));

    hub.state().cut = None;
    hub.assert_serves_the_byte_model();
    assert!(hub.downloads().last().unwrap().contains("range: bytes=4000-"));
}

#[test]
fn a_download_that_is_killed_or_fills_the_disk_is_never_a_model() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    interrupt_writes(&hub.command("hf:org/repo", &[]), || {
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
        hub.state().cut = Some(50_000);
        assert!(hub.trained("hf:org/repo", &[]).unwrap_err().contains("stopped at 200000 of"));
        if spoil {
            fs::write(hub.blob(".incomplete"), &damaged()[..200_000]).unwrap();
        }
        hub.state().cut = None;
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
        hub.state().cut = Some(1000);
        hub.trained("hf:org/repo", &[]).unwrap_err();
        hub.state().cut = None;
        hub.state().skew = skew;
        hub.assert_serves_the_byte_model();
    }
}

#[test]
fn a_cached_file_that_nobody_checked_is_checked_once_and_replaced_if_damaged() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    let checks = || String::from_utf8(hub.command("hf:org/repo", &[]).output().unwrap().stderr).unwrap();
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
fn offline_asks_the_hub_for_nothing() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    let offline = || hub.command("hf:org/repo", &[]).arg("--offline").output().unwrap();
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
fn processes_that_start_together_share_one_download() {
    let hub = Hub::new(&[("m.gguf", BYTE_MODEL)]);
    let children = [(); 3].map(|()| hub.command("hf:org/repo", &[]).spawn().unwrap());
    assert!(children.map(|child| child.wait_with_output().unwrap()).iter().all(|output| output.status.success()));
    assert_eq!(hub.downloads().len(), 1);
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
