//! No request keeps another waiting, and no event takes the server down without a word. Nothing here is timed: each
//! heavy request would last for ever.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Reply, Server, TempFile, command, rewrite, tireless, user};

fn connect(server: &Server) -> TcpStream {
    TcpStream::connect(server.url.trim_start_matches("http://")).unwrap()
}

/// Sends a request, and reads nothing.
fn send(server: &Server, body: &Value) -> TcpStream {
    let (mut socket, body) = (connect(server), body.to_string());
    let head = format!("POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", body.len());
    socket.write_all((head + &body).as_bytes()).unwrap();
    socket
}

#[test]
fn stalled_uploads_keep_nobody_waiting() {
    let server = Server::start(BYTE_MODEL, &["--memory-limit", "72MiB", "--max-queue", "0"]);
    let stalled = ["Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n", "Content-Length: 700000\r\n\r\n{"].repeat(10);
    let stalled = Vec::from_iter(stalled.into_iter().map(|rest| {
        let mut socket = connect(&server);
        write!(socket, "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n{rest}").unwrap();
        socket
    }));
    server.complete("Hi", json!({})).ok();
    for mut socket in stalled {
        socket.set_nonblocking(true).unwrap();
        assert!(socket.read(&mut [0]).is_err(), "the answer came only after an upload was given up");
    }
}

#[test]
fn many_choices_and_an_unread_stream_keep_nobody_waiting() {
    let (server, _model) = tireless(&["--parallel", "2"]);
    let endless = |n, logprobs| json!({"prompt": "a", "ignore_eos": true, "max_tokens": -1, "stream": true, "n": n, "logprobs": logprobs});
    let _heavy = [send(&server, &endless(128, 0)), send(&server, &endless(1, 100))];
    while server.metric("candor:decoded_tokens_total") == 0.0 {}
    server.complete("Hi", json!({"max_tokens": 20})).ok();
}

#[test]
fn replies_that_outgrow_their_memory_are_refused_or_cut_off_with_a_warning() {
    let server = Server::start(BYTE_MODEL, &["--memory-limit", "64MiB"]);
    let mut fields = json!({"n": 48, "logprobs": 100, "max_tokens": 4000, "ignore_eos": true});
    server.complete("Hi", fields.clone()).error(400);
    // With a stop string the replies might have been short.
    fields["stop"] = "never written".into();
    let reply = server.complete("Hi", fields).ok();
    assert_eq!(reply["warnings"][0]["code"], "reply_memory_reached");
    assert_eq!(reply["choices"][47]["finish_reason"], "length");
}

#[test]
fn a_file_that_is_written_to_is_named_and_serves_nothing() {
    let changes: [fn(File); 2] = [|file| file.set_len(1000).unwrap(), |mut file| file.write_all(b"GGUF").unwrap()];
    for change in changes {
        let (server, model) = tireless(&[]);
        let body = json!({"prompt": "a", "ignore_eos": true, "max_tokens": -1, "stream": true});
        let running = server.client.post(format!("{}/v1/completions", server.url)).json(&body).send().unwrap();
        change(File::options().write(true).open(&*model).unwrap());
        assert!(running.text().unwrap().contains("model.gguf has changed"));
        for reply in [server.complete("Hi", json!({})), server.get("/health")] {
            assert!(reply.status == 503 && reply.text.contains("model.gguf has changed"), "{}", reply.text);
        }
        assert!(server.log().contains("model.gguf has changed"));
    }
}

#[test]
fn a_log_that_nobody_reads_is_dropped_and_counted() {
    let serve = ["serve", "--model", BYTE_MODEL, "--port", "0", "--threads", "1"];
    let mut process = command(&serve).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
    let url = log.find_map(|line| Some(line.unwrap().split_once("listening on ")?.1.to_owned())).unwrap();
    let (client, body) =
        (Client::builder().no_proxy().build().unwrap(), json!({"prompt": "a", "max_tokens": 1, "n": 128}));
    let has_dropped = (0..100).any(|_| {
        Reply::to(client.post(format!("{url}/v1/completions")).json(&body)).ok();
        !Reply::to(client.get(format!("{url}/metrics"))).text.contains("\ncandor:log_lines_dropped_total 0\n")
    });
    process.kill().and_then(|()| process.wait()).unwrap();
    assert!(has_dropped);
}

#[test]
fn idle_connections_give_way_when_descriptors_run_out() {
    let mut limited = Command::new("/bin/sh");
    limited.args(["-c", r#"ulimit -n 48; exec "$@""#, "sh", env!("CARGO_BIN_EXE_candor"), "serve"]);
    limited.args(["--model", BYTE_MODEL, "--device", "cpu", "--threads", "1"]);
    let server = Server::spawn(limited);
    let _idle = [(); 60].map(|()| connect(&server));
    server.complete("Hi", json!({})).ok();
    assert!(server.log().contains("out of file descriptors"));
}

#[test]
fn the_histograms_count_every_token_and_reply() {
    let server = Server::start(BYTE_MODEL, &[]);
    server.complete("Hi", json!({"max_tokens": 5, "ignore_eos": true, "n": 2})).ok();
    let names = ["time_to_first_token", "inter_token_latency", "queue_wait"];
    assert_eq!(names.map(|name| server.metric(&format!("candor:{name}_seconds_count"))), [2.0, 8.0, 2.0]);
}

/// It looks through the later messages for each one, as gpt-oss's template does.
const QUADRATIC: &str = "{% for message in messages %}{% for later in messages[loop.index:] %}{% endfor %}";
const LINEAR: &str = "{% for message in messages %}";

fn with_template(opening: &str, message: &str) -> (Server, [TempFile; 2]) {
    let template = TempFile::new("chat.jinja", [opening, message, "{% endfor %}>"].concat());
    let model = rewrite(BYTE_MODEL, |file| file.set("llama.context_length", 8192u32));
    (Server::start(&model, &["--chat-template-file", &template]), [template, model])
}

#[test]
fn a_template_that_is_slow_on_the_whole_chat_is_trimmed_alike() {
    let chat = Vec::from_iter(
        (0..20_001).map(|turn| if turn % 2 == 0 { user("a") } else { json!({"role": "assistant", "content": "bc"}) }),
    );
    let [quick, slow] = [LINEAR, QUADRATIC].map(|opening| {
        let (server, _files) = with_template(opening, "<{{ message.role }}>{{ message.content }}");
        assert_eq!(server.chat(chat.clone(), json!({})).error(400)["code"], "context_length_exceeded");
        server.chat(chat.clone(), json!({"truncation": "auto"})).ok()["context"].take()
    });
    assert_eq!(quick, slow);

    // Here a message is longer in the whole than in its block.
    let (server, _files) = with_template(QUADRATIC, "{{ 'x' * (loop.index // 40) }}{{ message.content }}");
    let context = &server.chat(chat, json!({"truncation": "auto"})).ok()["context"];
    assert!(context["prompt_tokens"].as_u64().unwrap() < 8192);
}
