//! Drives the built binary from outside, and makes the small models that the tests need.

use std::io::Write;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use candor_models::gguf::{Gguf, Writer};
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

/// A real model, fetched from the hub.
pub const CHAT_MODEL: &str = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";
/// One token per byte, a ChatML template, and a trained window of 4096.
pub const BYTE_MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/cases/llama2.gguf");
/// How long to wait before calling the binary hung. The first start of the real model downloads it.
const PATIENCE: Duration = Duration::from_secs(600);

/// The path of a file among the reference cases.
pub fn fixture(name: &str) -> String {
    format!("{}/tests/reference/cases/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_candor"));
    // A test must not depend on whether this machine has a GPU.
    command.args(args).env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// Runs the binary to its end.
pub fn candor(args: &[&str], stdin: &[u8]) -> Output {
    let mut child = command(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    thread::scope(|scope| {
        // The binary may finish without reading all of its input.
        scope.spawn(move || pipe.write_all(stdin).ok());
        child.wait_with_output().unwrap()
    })
}

/// Runs a command twice with room for only 20 KiB in any file, and calls `check` after each run. At that limit the first
/// run is killed, and in the second the write fails, as on a full disk.
pub fn interrupt_writes(command: &Command, check: impl Fn()) {
    for (trap, status) in [("", None), ("trap '' XFSZ;", Some(1))] {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!(r#"ulimit -c 0; ulimit -f 40; {trap} exec "$@""#), "sh"]);
        shell.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let output = shell.arg(command.get_program()).args(command.get_args()).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), message.contains("too large")), (status, status.is_some()), "{message}");
        check();
    }
}

/// Runs the binary with `--json`, expecting success.
pub fn candor_json(args: &[&str], stdin: &[u8]) -> Value {
    let output = candor(&[args, &["--json"]].concat(), stdin);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Runs the binary, expecting a refusal, and gives its message.
pub fn refusal(args: &[&str], stdin: &[u8]) -> String {
    let output = candor(args, stdin);
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.code().is_some_and(|code| code > 0) && !message.contains("panicked"), "{message}");
    message
}

/// A running `candor serve` on a free port, killed when dropped.
pub struct Server {
    pub url: String,
    pub process: Child,
    pub client: Client,
    log: NamedTempFile,
}

impl Server {
    /// Tests run side by side, so a server gets one thread unless `flags` say otherwise.
    pub fn start(model: &str, flags: &[&str]) -> Server {
        let threads: &[&str] = if flags.contains(&"--threads") { &[] } else { &["--threads", "1"] };
        Server::spawn(command(&[&["serve", "--model", model], threads, flags].concat()))
    }

    /// Starts any `serve` command that has no `--port`, and waits until it listens.
    pub fn spawn(mut command: Command) -> Server {
        let log = NamedTempFile::new().unwrap();
        let process = command.args(["--port", "0"]).stderr(log.reopen().unwrap()).spawn().unwrap();
        let client = Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        let mut server = Server { url: String::new(), process, client, log };
        let start = Instant::now();
        loop {
            let log = server.log();
            if let Some((url, _)) = log.split_once("is listening on ").and_then(|(_, url)| url.split_once(['\n', '"']))
            {
                server.url = url.to_owned();
                return server;
            }
            assert!(server.process.try_wait().unwrap().is_none() && start.elapsed() < PATIENCE, "{}", server.log());
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// A server writes its log on a thread of its own.
    pub fn wait_for_log(&self, text: &str) {
        let start = Instant::now();
        while !self.log().contains(text) {
            assert!(start.elapsed() < Duration::from_secs(30), "{text} is not in {}", self.log());
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn get(&self, path: &str) -> Reply {
        Reply::to(self.client.get(format!("{}{path}", self.url)))
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::to(self.client.post(format!("{}{path}", self.url)).json(body))
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").text;
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).expect(name).parse().unwrap()
    }

    /// One greedy token of a chat, unless the object `fields` says otherwise.
    pub fn chat(&self, messages: impl Into<Value>, fields: Value) -> Reply {
        self.post("/v1/chat/completions", &greedy("messages", messages.into(), fields))
    }

    /// One greedy token after a raw prompt, unless the object `fields` says otherwise.
    pub fn complete(&self, prompt: impl Into<Value>, fields: Value) -> Reply {
        self.post("/v1/completions", &greedy("prompt", prompt.into(), fields))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

/// A server whose replies can go on for hours.
pub fn tireless(flags: &[&str]) -> (Server, TempFile) {
    let model = rewrite(BYTE_MODEL, |file| file.set("llama.context_length", 1u32 << 19));
    (Server::start(&model, flags), model)
}

fn greedy(name: &str, input: Value, fields: Value) -> Value {
    let mut body = json!({name: input, "max_tokens": 1, "temperature": 0});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// All that a plan charges one of its devices for.
pub fn used_bytes(device: &Value) -> u64 {
    ["weights_bytes", "scratch_bytes", "reserve_bytes", "kv_bytes"].iter().map(|name| number(&device[name])).sum()
}

pub fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub fn to(request: RequestBuilder) -> Reply {
        let response = request.send().unwrap();
        Reply {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            text: response.text().unwrap(),
        }
    }

    /// The body of a success.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// The `error` object of a failure with this status.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        serde_json::from_str::<Value>(&self.text).unwrap()["error"].take()
    }

    /// The events of a stream that ended properly.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        let events = self.text.strip_suffix("data: [DONE]\n\n").expect(&self.text).split_terminator("\n\n");
        let data = events.filter(|event| !event.starts_with(':')).map(|event| event.strip_prefix("data: ").unwrap());
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// The events of a stream in which each is named after its `type`.
    #[track_caller]
    pub fn named_events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        let read = |event: &str| {
            let (name, data) = event.strip_prefix("event: ")?.split_once("\ndata: ")?;
            serde_json::from_str(data).ok().filter(|data: &Value| data["type"] == name)
        };
        let events = self.text.split_terminator("\n\n").filter(|event| !event.starts_with(':'));
        events.map(|event| read(event).expect(event)).collect()
    }

    /// All the text of a streamed chat or completion.
    #[track_caller]
    pub fn streamed(&self) -> String {
        let events = self.events();
        let choices = events.iter().flat_map(|event| event["choices"].as_array().unwrap());
        choices.filter_map(|choice| choice["delta"]["content"].as_str().or(choice["text"].as_str())).collect()
    }
}

/// A file that is deleted when dropped. It dereferences to its path.
pub struct TempFile {
    path: PathBuf,
    _folder: TempDir,
}

impl TempFile {
    pub fn new(name: &str, contents: impl AsRef<[u8]>) -> TempFile {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join(name);
        fs::write(&path, contents).unwrap();
        TempFile { path, _folder: folder }
    }
}

impl Deref for TempFile {
    type Target = str;

    fn deref(&self) -> &str {
        self.path.to_str().unwrap()
    }
}

/// A changed copy of a model: `rewrite(BYTE_MODEL, |file| file.set("llama.context_length", 64u32))`.
pub fn rewrite(model: &str, change: impl FnOnce(&mut Writer) -> &mut Writer) -> TempFile {
    let copy = TempFile::new("model.gguf", "");
    change(&mut Writer::from(&Gguf::open(Path::new(model)).unwrap())).write(&copy.path).unwrap();
    copy
}

/// The byte model with weights that make it answer every prompt with `pieces`, one token each, and then end its
/// turn. The pieces must be distinct and longer than one byte; their ids start at 260.
pub fn scripted(pieces: &[&[u8]]) -> TempFile {
    const END_OF_TURN: usize = 259;
    const FIRST: usize = 260;
    const WIDTH: usize = 64;
    let source = Gguf::open(Path::new(BYTE_MODEL)).unwrap();
    let tokens = source.metadata().strings("tokenizer.ggml.tokens").unwrap().unwrap();
    let mut tokens: Vec<String> = tokens.into_iter().map(|token| str::from_utf8(token).unwrap().to_owned()).collect();
    let types = source.metadata().integers("tokenizer.ggml.token_type").unwrap().unwrap();
    let mut types: Vec<i32> = types.into_iter().map(|kind| kind as i32).collect();

    // The layers add nothing, so a token's embedding is a one-hot state, and the output maps it to the next token.
    let mut states = vec![0; tokens.len()];
    let mut output = vec![0.0; tokens.len() * WIDTH];
    for (step, piece) in pieces.iter().enumerate() {
        tokens[FIRST + step] = piece.iter().map(|&byte| tokens[usize::from(byte)].as_str()).collect();
        types[FIRST + step] = 1;
        states[FIRST + step] = step + 1;
        output[(FIRST + step) * WIDTH + step] = 5.0;
    }
    output[END_OF_TURN * WIDTH + pieces.len()] = 5.0;
    let embeddings: Vec<f32> =
        states.iter().flat_map(|&state| (0..WIDTH).map(move |i| f32::from(i == state))).collect();

    rewrite(BYTE_MODEL, |file| {
        for tensor in source.tensors() {
            let values = match tensor.name.as_str() {
                "token_embd.weight" => embeddings.clone(),
                "output.weight" => output.clone(),
                name => vec![f32::from(name.contains("norm")); tensor.dims.iter().product()],
            };
            let data: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
            file.set_tensor(&tensor.name, &tensor.dims, 0, data);
        }
        file.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", types)
    })
}
