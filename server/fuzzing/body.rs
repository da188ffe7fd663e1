//! Any body, on any route, gets a whole reply or a refusal, from a server on loopback with the smallest model.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::thread;

use serde_json::Value;

use super::Dice;

/// For each dialect, its `routes` with the least that each takes, and the `fields` that may be added. `shared` has the
/// fields of most dialects, and `values` what may replace any part.
static BODIES: LazyLock<Value> = LazyLock::new(|| serde_json::from_str(include_str!("bodies.json")).unwrap());

const MOST_EDITS: usize = 24;

static SERVER: LazyLock<SocketAddr> = LazyLock::new(|| {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    listener.set_nonblocking(true).unwrap();
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/cases/llama2.gguf");
    let template = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/tools.jinja");
    let flags =
        ["--model", model, "--chat-template-file", template, "--device", "cpu", "--threads", "1", "--ctx", "640"];
    thread::spawn(move || crate::cli::serve_without_a_log(&flags, listener).unwrap());
    while exchange(address, "GET /health", b"").0 == 503 {
        thread::yield_now();
    }
    address
});

/// The status and the body. HTTP/1.0 keeps a stream out of chunks.
fn exchange(server: SocketAddr, request: &str, body: &[u8]) -> (u16, String) {
    let mut socket = TcpStream::connect(server).unwrap();
    let head = format!("{request} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", body.len());
    socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
}

/// `value`, or any value inside it.
fn part<'a>(value: &'a mut Value, dice: &mut Dice) -> &'a mut Value {
    let count = value.as_array().map(Vec::len).or(value.as_object().map(|object| object.len())).unwrap_or(0);
    match (dice.below(2 * count + 1).checked_sub(1).map(|choice| choice / 2), value) {
        (Some(child), Value::Array(items)) => part(&mut items[child], dice),
        (Some(child), Value::Object(items)) => part(items.values_mut().nth(child).unwrap(), dice),
        (_, value) => value,
    }
}

fn any_of(list: &Value, dice: &mut Dice) -> Value {
    dice.pick(list.as_array().unwrap()).clone()
}

fn edit(body: &mut Value, dialect: &Value, dice: &mut Dice) {
    let kind = dice.below(8);
    let new = match kind {
        0..=2 => any_of(&dialect["fields"], dice),
        3 => any_of(&BODIES["shared"], dice),
        4 => part(body, dice).clone(),
        _ => any_of(&BODIES["values"], dice),
    };
    match (kind, if kind <= 3 { body } else { part(body, dice) }, new) {
        (0..=3, Value::Object(fields), Value::Object(more)) => fields.extend(more),
        (4, Value::Array(items), new) => items.push(new),
        (5, Value::Array(items), _) => _ = items.pop(),
        (5, Value::Object(items), _) if !items.is_empty() => {
            let key = items.keys().nth(dice.below(items.len())).unwrap().clone();
            items.remove(&key);
        }
        (_, old, new) => *old = new,
    }
}

/// The bytes choose a route of the dialect, and edit a body that it accepts.
pub fn request_body(dialect: &str, bytes: &[u8]) -> bool {
    let (mut dice, dialect) = (Dice(bytes), &BODIES[dialect]);
    let mut route = any_of(&dialect["routes"], &mut dice);
    let (mut body, corrupts) = (route[1].take(), dice.below(16) == 15);
    let (at, byte) = if corrupts { (dice.below(1 << 16), dice.below(256) as u8) } else { (0, 0) };
    for _ in 0..MOST_EDITS {
        if !dice.are_spent() && body.to_string().len() < 4000 {
            edit(&mut body, dialect, &mut dice);
        }
    }
    let mut text = body.to_string().into_bytes();
    if corrupts {
        let at = at % text.len();
        text[at] = byte;
    }
    let path = route[0].as_str().unwrap();
    let (status, reply) = exchange(*SERVER, &format!("POST {path}"), &text);
    let is_sound = |line: &str| match line.strip_prefix("data: ").unwrap_or(line) {
        line if line.is_empty() || line == "[DONE]" || line.starts_with([':', 'e']) => true,
        json => serde_json::from_str::<Value>(json).is_ok_and(|_| !json.contains("failed inside the server")),
    };
    let is_answered = status < 500 && !reply.is_empty() && reply.lines().all(is_sound);
    assert!(is_answered, "{path} {} gives {status} {reply}", text.escape_ascii());
    status == 200
}
