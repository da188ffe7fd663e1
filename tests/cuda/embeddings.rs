//! Embedders and rerankers on a card, and split between a card and the CPU.

use super::serve;
use crate::embeddings::embedder;
use crate::embeddings::fidelity::{CASES, UNROUNDED, agree, expected};

#[test]
#[ignore = "slow"]
fn every_embedder_agrees_with_transformers() {
    let whole = CASES.map(|name| (name, "all", "all on GPU"));
    for (name, layers, placement) in whole.into_iter().chain([("xlm-roberta-reranker", "1", "the first 1 on the CPU")])
    {
        let server = serve("", &embedder(&format!("{name}.gguf")), &["--device", "cuda", "--gpu-layers", layers]);
        assert!(server.log().contains(placement), "{}", server.log());
        agree(name, &server, &expected(name), UNROUNDED);
    }
}
