//! A supervisor: what it makes of `names`, of `memory` and of its `children`, and the `commands` that go with it.

mod children;
mod commands;
mod memory;
mod names;

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use reqwest::blocking::Response;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{BYTE_MODEL, Reply, Server, command, rewrite, scripted, user};

/// A folder in which each model says its own name. One called `long…` can talk for hours, and `embedder` is one.
pub struct Shelf(TempDir);

impl Shelf {
    pub fn of(names: &[&str]) -> Shelf {
        let shelf = Shelf(TempDir::new().unwrap());
        names.iter().for_each(|name| shelf.put(name, name));
        shelf
    }

    fn put(&self, name: &str, words: &str) {
        let file = match name {
            "embedder" => rewrite(&crate::embeddings::embedder("bert.gguf"), |file| file),
            _ if name.starts_with("long") => rewrite(BYTE_MODEL, |file| file.set("llama.context_length", 1u32 << 19)),
            _ => scripted(&[words.as_bytes()]),
        };
        let (new, path) = (self.0.path().join("new"), self.0.path().join(format!("{name}.gguf")));
        fs::copy(&*file, &new).and_then(|_| fs::rename(new, path)).unwrap();
    }

    pub fn command(&self, verb: &str, flags: &[&str]) -> Command {
        command(&[&[verb, "--threads", "1", "--models-dir", self.0.path().to_str().unwrap()], flags].concat())
    }

    fn serve(&self, flags: &[&str]) -> Server {
        Server::spawn(self.command("serve", flags))
    }
}

pub fn ask(server: &Server, model: &str) -> Reply {
    server.chat([user("Hi")], json!({"model": model, "max_tokens": 4}))
}

pub fn said(server: &Server, model: &str) -> String {
    ask(server, model).ok()["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
}

fn column(list: &Value, field: &str) -> String {
    Vec::from_iter(list.as_array().unwrap().iter().map(|item| item.pointer(field).unwrap().as_str().unwrap())).join(" ")
}

pub fn loaded(server: &Server) -> String {
    column(&server.get("/api/ps").ok()["models"], "/name")
}

/// A reply that has begun, and goes on until it is dropped.
fn endless(server: &Server, model: &str) -> Response {
    let body = json!({"model": model, "prompt": "x", "stream": true, "ignore_eos": true});
    server.client.post(format!("{}/v1/completions", server.url)).json(&body).send().unwrap().error_for_status().unwrap()
}

#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(10));
    }
}
