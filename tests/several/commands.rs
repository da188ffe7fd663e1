//! `candor list` and `candor run`, without a terminal.

use std::fs;

use serde_json::Value;

use super::Shelf;
use crate::harness::{candor, refusal, scripted};

#[test]
fn list_gives_each_models_size_and_windows() {
    let shelf = Shelf::of(&["long", "red"]);
    fs::write(shelf.0.path().join("broken.gguf"), "no model").unwrap();
    let list = |flags: &[&str]| {
        shelf.command("list", &[&["--memory-limit", "500MiB"], flags].concat()).output().unwrap().stdout
    };
    let rows: Value = serde_json::from_slice(&list(&["--json"])).unwrap();
    assert_eq!(
        rows[1]["window"],
        shelf.serve(&["--memory-limit", "500MiB"]).get("/v1/context?model=long").ok()["window"]
    );
    let text = String::from_utf8(list(&[])).unwrap();
    let lines = Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    assert!(lines[1].starts_with("broken cannot be served: "), "{text}");
    assert!(
        lines[2].ends_with(&format!("KiB 524288 {} memory", rows[1]["window"]))
            && lines[3].ends_with("KiB 4096 4096 model"),
        "{text}"
    );
}

#[test]
fn run_answers_a_prompt_or_what_is_piped_in_and_says_how_full_the_window_is() {
    let model = scripted(&[b"a\tb", b"\x1b[2J"]);
    for (words, input, tokens) in [(&["two", "words"][..], "", 31), (&["more"], "\u{feff}piped", 33)] {
        let output = candor(&[&["run", &model], words, &["--", "-c", "100", "--temp", "0"]].concat(), input.as_bytes());
        let status = String::from_utf8(output.stderr).unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), "a\tb\u{fffd}[2J\n");
        assert!(status.contains(&format!("[{tokens} of 100 tokens, {tokens}% full")), "{status}");
    }
    assert!(
        refusal(&["run", &model, "--", "--ctx", "64"], &[b'x'; 99]).contains("the window is 64. Nothing was dropped")
    );
    assert!(refusal(&["run", &model], b"").contains("there is no prompt"));
    assert!(refusal(&["run", "no-such-model", "Hi"], b"").contains("not found"));
}
