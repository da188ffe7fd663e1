//! `hf:` models, against a small hub on loopback that answers as the real one does.

mod conventions;
mod downloads;
mod removal;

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

use crate::harness::{BYTE_MODEL, candor_json, command};

#[derive(Default)]
struct State {
    files: Vec<(String, Vec<u8>)>,
    /// What the revisions `main` and `v1` name.
    commit: &'static str,
    /// The most bytes of a file that one connection delivers.
    cut: Option<usize>,
    /// The store refuses to start at this byte, or beyond.
    outage: Option<usize>,
    /// How many more requests get 429.
    busy: usize,
    /// The size that is stated of every file, in place of its own.
    size: Option<u64>,
    token: Option<&'static str>,
    /// The entity tag of every file, in place of its SHA-256.
    etag: Option<&'static str>,
    /// How far from the byte that was asked for a partial answer starts.
    skew: isize,
    /// Each request's head, in lower case.
    requests: Vec<String>,
    /// Of the store, in all.
    sent_bytes: usize,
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
        let state = Arc::new(Mutex::new(State { files, commit: "c0ffee", ..State::default() }));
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

    fn command(&self, args: &[&str], variables: &[(&str, &str)]) -> Command {
        let mut command = command(args);
        command.env_clear().env("HF_ENDPOINT", &self.url);
        command.env("HF_HOME", self.home.path()).env("HOME", self.home.path());
        command.envs(variables.iter().copied()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// What the command prints, or its refusal.
    fn run(&self, args: &[&str], variables: &[(&str, &str)]) -> Result<String, String> {
        let output = self.command(args, variables).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    /// The trained window of the model that was pulled, which tells the files apart, or the refusal.
    fn trained(&self, model: &str, variables: &[(&str, &str)]) -> Result<u64, String> {
        let file = self.run(&["pull", model], variables)?;
        Ok(candor_json(&["plan", "--ctx", "64", "--model", file.trim_end()], b"")["trained"].as_u64().unwrap())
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

    /// The requests for a file up to its end, which a header's are not.
    fn downloads(&self) -> Vec<String> {
        let state = self.state();
        let is_download = |request: &&String| {
            let Some(index) = request.strip_prefix("get /store/") else { return false };
            let last = state.files[usize::from(index.as_bytes()[0] - b'0')].1.len() - 1;
            !request.contains("range:") || request.contains(&format!("-{last}"))
        };
        state.requests.iter().filter(is_download).cloned().collect()
    }
}

fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn model() -> Vec<u8> {
    fs::read(BYTE_MODEL).unwrap()
}

fn answer(mut stream: TcpStream, state: &Mutex<State>, store: &str) {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let path = lines[0].split(' ').nth(1).unwrap();
    let state = &mut *state.lock().unwrap();
    state.requests.push(lines.join("\n").to_lowercase());

    let commit = state.commit;
    let names: Vec<_> = state.files.iter().map(|(name, _)| json!({"rfilename": name})).collect();
    let listing = json!({"sha": commit, "siblings": names}).to_string();
    let resolved = state.files.iter().position(|(name, _)| path == format!("/org/repo/resolve/{commit}/{name}"));
    let (head, body): (String, &[u8]) = if state.busy > 0 {
        state.busy -= 1;
        ("429 Too Many Requests\r\nRateLimit: \"api\";r=0;t=0".into(), b"")
    } else if let Some(index) = path.strip_prefix("/store/") {
        let data = &state.files[index.parse::<usize>().unwrap()].1;
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        let [from, last] = range.map_or([0, usize::MAX], |(from, last)| [from, last].map(|at| at.parse().unwrap()));
        let from = if from > 0 { from.saturating_add_signed(state.skew) } else { 0 };
        let (part, size) = (&data[from..=last.min(data.len() - 1)], data.len());
        let status = match range {
            _ if state.outage.is_some_and(|outage| from >= outage) => "403 Forbidden".to_owned(),
            Some(_) => format!("206 Partial Content\r\nContent-Range: bytes {from}-{last}/{size}"),
            None => "200 OK".to_owned(),
        };
        let sent = part.len().min(state.cut.unwrap_or(usize::MAX));
        state.sent_bytes += sent;
        (format!("{status}\r\nContent-Length: {}", part.len()), &part[..sent])
    } else if state.token.is_some() && header("authorization: Bearer ") != state.token {
        ("401 Unauthorized".into(), b"")
    } else if let Some("main" | "v1") = path.strip_prefix("/api/models/org/repo/revision/") {
        ("200 OK".into(), listing.as_bytes())
    } else if let Some(index) = resolved {
        let data = &state.files[index].1;
        let etag = state.etag.map_or_else(|| sha256(data), str::to_owned);
        let described =
            format!("X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {}", state.size.unwrap_or(data.len() as u64));
        (format!("302 Found\r\nLocation: {store}/store/{index}\r\n{described}"), b"")
    } else {
        ("404 Not Found".into(), b"")
    };
    // A client may be gone before it has read everything.
    _ = stream.write_all(&[format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").as_bytes(), body].concat());
}
