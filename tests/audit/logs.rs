//! Logs, in the spellings of Ollama 0.24, of its later source, and of llama-server b9222.

use serde_json::{Value, json};

use super::{audit, text};
use crate::harness::{TempFile, candor};

const OLLAMA: &str = r#"
time=2026-01-02T06:45:14.340Z level=INFO source=server.go:433 msg="starting runner" cmd="ollama runner --ollama-engine --port 41863"
time=2026-01-02T06:45:14.386Z level=INFO source=routes.go:1914 msg="vram-based default context" total_vram="11.6 GiB" default_num_ctx=4096
time=2026-01-02T06:45:18.195Z level=INFO source=server.go:433 msg="starting runner" cmd="ollama runner --model blob --port 33519"
time=2026-01-02T06:45:18.252Z level=INFO source=runner.go:895 msg=load request="{Operation:commit LoraPath:[] Parallel:2 BatchSize:512 KvSize:3000 KvCacheType: NumThreads:2}"
llama_context: n_ctx_seq     = 1536
time=2026-01-02T06:45:52.427Z level=WARN source=runner.go:153 msg="truncating input prompt" limit=1500 prompt=4751 keep=4 new=1500
Jan 02 07:00:00 box ollama[7]: time=2026-01-02T07:00:00.000Z level=WARN source=server.go:114 msg="requested context size too large for model" num_ctx=32768 n_ctx_train=8192
Jan 02 07:00:00 box ollama[7]: time=2026-01-02T07:00:00.100Z level=INFO source=llama_server.go:433 msg="starting llama-server" cmd="llama-server --model blob -c 8192 -np 1"
Jan 02 07:00:01 box ollama[7]: srv    load_model: loading model 'blob'
Jan 02 07:00:01 box ollama[7]: slot   load_model: id  0 | task -1 | new slot, n_ctx = 8192
"#;
const DROPS: &str = r#"
time=2026-01-02T08:00:00.000Z level=DEBUG source=prompt.go:75 msg="truncating input messages which exceed context length" truncated=2
time=2026-01-02T08:00:01.000Z level=DEBUG source=routes.go:3087 msg="truncating native chat messages which exceed context length" truncated=6
"#;
const LLAMA_SERVER: &str = "
0.00.004.753 I srv    load_model: loading model 'm.gguf'
0.00.213.351 W llama_context: n_ctx_seq (16384) > n_ctx_train (8192) -- possible training context overflow
0.00.213.352 W srv    load_model: the slot context (16384) exceeds the training context of the model (8192) - capping
0.00.264.368 I slot   load_model: id  0 | task -1 | new slot, n_ctx = 8192
0.00.264.369 I slot   load_model: id  1 | task -1 | new slot, n_ctx = 8192
0.01.000.000 I slot      release: id  0 | task 0 | stop processing: n_tokens = 173, truncated = 0
0.02.000.000 E srv    send_error: task id = 3, error: request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it
";
const SHIFT: &str = "0.06.826.492 W slot update_slots: id  0 | task 0 | slot context shift, n_keep = 0, n_left = 255, n_discard = 127\n";

fn read(log: impl AsRef<[u8]>) -> (i32, Value) {
    let (status, mut report) = audit(&["--log", &TempFile::new("server.log", log)]);
    (status, report["log"].take())
}

fn column(entries: &Value, name: &str) -> Value {
    entries.as_array().unwrap().iter().map(|entry| entry[name].clone()).collect()
}

#[test]
fn ollamas_log_gives_its_default_each_runner_and_each_truncation() {
    let (status, log) = read(OLLAMA);
    assert_eq!((status, &log["default_window"], &log["total_vram"]), (1, &json!(4096), &json!("11.6 GiB")));
    assert_eq!(column(&log["runners"], "window"), json!([1500, 8192]));
    assert_eq!(column(&log["reductions"], "what"), json!(["32768 was lowered to 8192"]));
    assert_eq!(column(&log["truncations"], "what"), json!(["a prompt of 4751 tokens was cut to 1500"]));
    assert!(text(&["--log", &TempFile::new("server.log", OLLAMA)]).contains("OLLAMA_DEBUG=1"));

    let (_, log) = read(DROPS);
    let lost = ["a chat lost all but its last 2 messages", "a chat lost its first 6 messages"];
    assert_eq!((column(&log["truncations"], "what"), &log["may_hide_truncations"]), (json!(lost), &json!(false)));
}

#[test]
fn in_llama_servers_log_a_refusal_is_no_finding_and_a_shift_is() {
    let (status, log) = read(LLAMA_SERVER);
    assert_eq!((status, column(&log["runners"], "window"), &log["refusals"]), (0, json!([8192]), &json!(1)));
    assert_eq!(column(&log["reductions"], "window"), json!([8192]));
    let (status, log) = read([LLAMA_SERVER, SHIFT, LLAMA_SERVER].concat());
    assert_eq!((status, column(&log["runners"], "line")), (1, json!([6, 15])));
    assert_eq!(column(&log["truncations"], "what"), json!(["127 tokens were discarded in mid-reply"]));
}

#[test]
fn a_log_is_read_however_it_was_saved_and_anything_else_is_refused() {
    let windows = format!("\u{feff}{}", OLLAMA.replace('\n', "\r\n"));
    assert_eq!(read(Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes))), read(OLLAMA));
    assert_eq!(read([OLLAMA.as_bytes(), b"token = '\xe2\x80'"].concat()), read(OLLAMA));
    assert_eq!(candor(&["audit", "--log", "-"], OLLAMA.as_bytes()).status.code(), Some(1));
    assert_eq!([read("dear diary").0, audit(&["--log", "absent.log"]).0], [2, 2]);
}
