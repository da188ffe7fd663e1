//! Who gets in, and how the server behaves while it loads, when it is full and when it is told to stop.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use reqwest::Method;
use reqwest::blocking::{Client, Response};
use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Reply, Server, TempFile, candor, command, refusal, rewrite, tireless, user};

fn ask(server: &Server, method: Method, path: &str, headers: &[(&str, &str)]) -> Reply {
    let request = server.client.request(method, format!("{}{path}", server.url));
    Reply::to(headers.iter().fold(request, |request, &(name, value)| request.header(name, value)))
}

#[test]
fn a_key_guards_all_but_health_and_the_page() {
    let file = TempFile::new("keys", "\u{feff}in-file\r\n\r\n# a comment\r\n");
    let mut serve = command(&["serve", "--model", BYTE_MODEL, "--api-key-file", &file]);
    serve.env("CANDOR_API_KEY", "first-key,second-key");
    let server = Server::spawn(serve);
    for path in ["/v1/models", "/v1/context", "/metrics", "/props", "/api/tags", "/nothing"] {
        assert_eq!(server.get(path).status, 401, "{path}");
    }
    assert_eq!(server.chat(vec![user("Hi")], json!({})).error(401)["code"], "invalid_api_key");
    assert!(server.post("/api/chat", &json!({})).error(401).is_string());
    assert_eq!([server.get("/health").status, server.get("/").status], [200; 2]);
    let cases = [
        ("authorization", "Bearer first-key", 200),
        ("authorization", "bearer in-file", 200),
        ("x-api-key", "second-key", 200),
        ("authorization", "Bearer first", 401),
        ("x-api-key", "", 401),
        ("x-api-key", "# a comment", 401),
    ];
    for (name, value, status) in cases {
        assert_eq!(ask(&server, Method::GET, "/v1/models", &[(name, value)]).status, status, "{value}");
    }
    assert!(!["first-key", "in-file"].iter().any(|key| server.log().contains(key)), "{}", server.log());

    let empty = TempFile::new("keys", "\n");
    for flags in [["--api-key", ""], ["--api-key-file", &empty]] {
        assert!(refusal(&[&["-m", BYTE_MODEL, "--port", "0"], &flags[..]].concat(), b"").contains(flags[0]));
    }
}

#[test]
fn other_sites_are_kept_out_unless_allowed() {
    let flags = ["--cors-origin", "http://app.example/", "--allow-host", "proxy.example", "--api-key", "k"];
    let server = Server::start(BYTE_MODEL, &flags);
    let get = |name, value| ask(&server, Method::GET, "/v1/models", &[(name, value), ("x-api-key", "k")]);
    let cases = [
        ("host", "elsewhere.example:8080", 403),
        ("host", "proxy.example", 200),
        ("host", "localhost:1", 200),
        ("origin", "http://elsewhere.example", 403),
        ("origin", "http://localhost:1", 403),
        ("origin", "null", 403),
        ("origin", &server.url, 200),
    ];
    for (name, value, status) in cases {
        let reply = get(name, value);
        assert_eq!((reply.status, reply.headers.get("access-control-allow-origin")), (status, None), "{value}");
    }
    assert_eq!(get("origin", "http://app.example").headers["access-control-allow-origin"], "http://app.example");
    let asking = [("origin", "http://app.example"), ("access-control-request-headers", "authorization")];
    let preflight = ask(&server, Method::OPTIONS, "/v1/chat/completions", &asking);
    assert_eq!(preflight.status, 200);
    assert_eq!(preflight.headers["access-control-allow-headers"], "authorization");
}

#[test]
fn the_log_can_be_json_and_never_has_a_prompt() {
    let server = Server::start(BYTE_MODEL, &["--log-format", "json", "--ctx", "64"]);
    server.chat(vec![user("private")], json!({})).ok();
    server.chat(vec![user(&"private".repeat(20))], json!({})).error(400);
    let refused = refusal(&["plan", "--model", "missing.gguf", "--log-format", "json"], b"");
    for line in server.log().lines().chain(refused.lines()) {
        let entry: Value = serde_json::from_str(line).unwrap();
        assert!(entry["level"].is_string() && !entry["message"].as_str().unwrap().contains("private"), "{line}");
    }
}

/// The model comes from a hub that takes the connection and does not answer.
#[test]
fn every_route_gives_503_while_the_model_loads() {
    let (hub, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let mut serve = command(&["serve", "--model", "hf:org/repo", "--port", "0"]);
    serve.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap())).env("HF_HOME", home.path());
    let mut process = serve.env_remove("HF_HUB_OFFLINE").env("NO_PROXY", "*").stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
    let url = log.find_map(|line| line.unwrap().split(' ').find(|word| word.starts_with("http://")).map(str::to_owned));
    let client = Client::builder().no_proxy().build().unwrap();
    let replies = ["/health", "/v1/models"].map(|path| Reply::to(client.get(url.clone().unwrap() + path)));
    signal(process.id());
    assert!(process.wait().unwrap().success());
    replies.iter().for_each(|reply| assert_eq!(reply.error(503)["message"], "Loading model"));
}

fn signal(process: u32) {
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {process}")]).status().unwrap().success());
}

/// A stream that the server has accepted.
fn stream(server: &Server, max_tokens: i32) -> Response {
    let body = json!({"prompt": "Once", "ignore_eos": true, "stream": true, "max_tokens": max_tokens});
    server.client.post(format!("{}/v1/completions", server.url)).json(&body).send().unwrap().error_for_status().unwrap()
}

#[test]
fn a_full_queue_says_when_to_come_back() {
    let (server, _model) = tireless(&["--parallel", "1", "--max-queue", "1"]);
    let (mut running, waiting) = (stream(&server, -1), stream(&server, 1));
    running.read_exact(&mut [0]).unwrap();
    let refused = server.complete("Hi", json!({}));
    assert!(refused.error(503)["message"].as_str().unwrap().contains("--max-queue"));
    assert_eq!(refused.headers["retry-after"], "1");
    assert_eq!([server.metric("candor:queue_depth"), server.metric("candor:queue_full_total")], [1.0; 2]);
    assert_eq!([server.get("/slots?fail_on_no_slot=1").status, server.get("/health").status], [503, 200]);
    drop(running);
    assert!(waiting.text().unwrap().ends_with("[DONE]\n\n"));
    server.complete("Hi", json!({})).ok();
}

#[test]
fn a_signal_lets_queued_replies_finish() {
    let (mut server, _model) = tireless(&["--parallel", "1", "--drain-seconds", "600"]);
    let (endless, waiting) = (stream(&server, -1), stream(&server, 5));
    signal(server.process.id());
    server.wait_for_log("shutting down");
    drop(endless);
    assert!(waiting.text().unwrap().contains(r#""finish_reason":"length""#));
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_reply_that_outlasts_the_deadline_ends_in_an_error() {
    let (mut server, _model) = tireless(&["--drain-seconds", "0"]);
    let endless = stream(&server, -1);
    signal(server.process.id());
    assert!(endless.text().unwrap().contains("shut down before the reply was complete"));
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn nesting_is_limited_only_where_it_is_read() {
    let server = Server::start(BYTE_MODEL, &[]);
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let post = |field| {
        let body = format!(r#"{{"messages": [{}], "max_tokens": 1, "{field}": {deep}}}"#, user("Hi"));
        Reply::to(server.client.post(format!("{}/v1/chat/completions", server.url)).body(body))
    };
    assert!(post("json_schema").error(400)["message"].as_str().unwrap().contains("recursion limit"));
    post("metadata").ok();
}

#[test]
fn plan_objects_to_the_tokenizers_and_templates_that_serve_does() {
    let unknown = rewrite(BYTE_MODEL, |file| file.set("tokenizer.ggml.pre", "unheard-of"));
    let broken = TempFile::new("chat.jinja", "{% if %}");
    for (flags, cause) in [
        (&["--model", &*unknown][..], "unheard-of"),
        (&["--model", BYTE_MODEL, "--chat-template-file", &broken], "does not compile"),
        (&["--model", BYTE_MODEL, "--chat-template-file", "missing.jinja"], "cannot read"),
    ] {
        for command in ["plan", "serve"] {
            let message = refusal(&[&[command, "--port", "0"], flags].concat(), b"");
            assert!(message.contains(cause), "{message}");
        }
    }
    let raw_only = rewrite(BYTE_MODEL, |file| file.set("tokenizer.chat_template", "{% if %}"));
    let output = candor(&["plan", "--model", &raw_only], b"");
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("chat requests will be"));
}

#[test]
fn the_binary_describes_itself() {
    let printed = |args| String::from_utf8(candor(args, b"").stdout).unwrap();
    assert_eq!(printed(&["--version"]), concat!("candor ", env!("CARGO_PKG_VERSION"), "\n"));
    assert!(printed(&["completions", "bash"]).contains("--on-overflow"));
}
