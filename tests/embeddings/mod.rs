//! Embedders and rerankers: their results in `fidelity`, and what they are asked in `routes`.

pub mod fidelity;
mod routes;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Server, command};

pub fn embedder(name: &str) -> String {
    format!("{}/tests/reference/embedders/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// A server with a cache of its own, so that a checkpoint is converted by the code under test.
struct FreshServer(Server, #[expect(dead_code, reason = "the converted file must outlast the server")] TempDir);

fn convert_and_serve(model: &str) -> FreshServer {
    let (mut command, assets) = (command(&["serve", "--model", model, "--threads", "1"]), TempDir::new().unwrap());
    command.env("HF_ASSETS_CACHE", assets.path());
    FreshServer(Server::spawn(command), assets)
}

fn floats(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|value| value.as_f64().unwrap()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn vectors(reply: &Value) -> Vec<Vec<f64>> {
    reply["data"].as_array().unwrap().iter().map(|item| floats(&item["embedding"])).collect()
}

fn embed(server: &Server, input: impl Into<Value>) -> Vec<Vec<f64>> {
    vectors(&server.post("/v1/embeddings", &json!({"input": input.into()})).ok())
}
