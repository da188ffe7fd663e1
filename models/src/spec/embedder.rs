//! What makes a model an embedder or a reranker: how it pools its hidden states, and the layers that follow.

use std::fmt;

use candor_kernels::{Linear, Matrix};
use serde::Serialize;

use super::tensors::{ANY, Tensors};
use crate::error::{Result, refuse};
use crate::keys::Keys;
use crate::tokenizer::TOKENS;

/// The discriminants are the values of a file's `pooling_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Mean = 1,
    /// The first token.
    Cls,
    Last,
    /// One score, from an encoder's first token or a decoder's last.
    Rank,
}

impl fmt::Display for Pooling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl Pooling {
    pub const ALL: [Pooling; 4] = [Pooling::Mean, Pooling::Cls, Pooling::Last, Pooling::Rank];

    /// None for a model that generates text. Rerankers' files often leave the key out.
    pub(crate) fn read(keys: Keys, tensors: &Tensors) -> Result<Option<Pooling>> {
        let name = keys.metadata.string("general.name")?.unwrap_or_default().to_lowercase();
        let ranks = tensors.has(SCORES) || keys.architecture == "qwen3" && name.contains("reranker");
        let Some(stated) = keys.count("pooling_type")? else { return Ok(ranks.then_some(Pooling::Rank)) };
        match Pooling::ALL.get(stated - 1) {
            Some(&pooling) => Ok(Some(pooling)),
            None => refuse!(
                "{} is {stated}; candor has 1 (mean), 2 (cls), 3 (last) and 4 (rank), of which --pooling chooses one",
                keys.key("pooling_type")
            ),
        }
    }
}

const SCORES: &str = "cls.output.weight";

/// What a model makes of each input, as the plan shows it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Embedder {
    pub pooling: Pooling,
    /// A reranker's result has one.
    pub dimensions: usize,
    /// Whether its vectors are scaled to length 1. They are, unless the file compares them by a similarity in which length counts.
    pub normalizes: bool,
    /// Whether it is an encoder, whose tokens all see each other. An input is then computed in one pass.
    pub bidirectional: bool,
}

/// A layer that pooled vectors go through.
pub(crate) struct HeadLayer {
    pub linear: Linear,
    pub tanh: bool,
}

impl Embedder {
    /// `embedding` is the model's table of tokens.
    pub(crate) fn read(
        keys: Keys,
        tensors: &mut Tensors,
        embedding: &Matrix,
        (pooling, bidirectional): (Pooling, bool),
    ) -> Result<(Embedder, Vec<HeadLayer>)> {
        let head = match (pooling, bidirectional) {
            (Pooling::Rank, true) => classifier(tensors, embedding.cols())?,
            (Pooling::Rank, false) => vec![HeadLayer { linear: yes_and_no(keys, tensors, embedding)?, tanh: false }],
            (Pooling::Cls, false) => {
                refuse!(
                    "cls pooling reads the first token, which in this model sees no other; pass --pooling last or mean"
                )
            }
            _ => dense_layers(keys, tensors, embedding.cols())?,
        };
        if keys.architecture == "gemma-embedding" && head.is_empty() && keys.flag("has_dense_layers")? != Some(false) {
            refuse!(
                "tensor dense_2.weight is missing, so the vectors would not be EmbeddingGemma's. llama.cpp's converter keeps it \
                 only with --sentence-transformers-dense-modules; serve the original repository as hf:ORG/REPO. For a model \
                 that has no such layer, pass --override-kv gemma-embedding.has_dense_layers=bool:false"
            );
        }
        tensors.skip(|name| name.starts_with("cls.") || name == "output.weight");
        let outputs = head.last().map_or(embedding.cols(), |layer| layer.linear.weight.rows());
        let ranks = pooling == Pooling::Rank;
        let normalizes = !ranks && keys.text("similarity")?.is_none_or(|name| name == "cosine");
        Ok((Embedder { pooling, dimensions: if ranks { 1 } else { outputs }, normalizes, bidirectional }, head))
    }

    pub fn ranks(self) -> bool {
        self.pooling == Pooling::Rank
    }

    /// The positions whose hidden states are averaged, in an input of so many tokens.
    pub fn pooled(self, tokens: usize) -> std::ops::Range<usize> {
        match (self.pooling, self.bidirectional) {
            (Pooling::Mean, _) => 0..tokens,
            (Pooling::Cls, _) | (Pooling::Rank, true) => 0..1,
            (Pooling::Last, _) | (Pooling::Rank, false) => tokens - 1..tokens,
        }
    }
}

/// sentence-transformers' `Dense` modules, which are named after their places among the modules.
fn dense_layers(keys: Keys, tensors: &mut Tensors, mut width: usize) -> Result<Vec<HeadLayer>> {
    let mut layers = Vec::new();
    for stem in ["dense_2", "dense_3"] {
        if tensors.has(&format!("{stem}.weight")) {
            let linear = tensors.linear(stem, [1, ANY, width])?;
            width = linear.weight.rows();
            layers.push(HeadLayer { linear, tanh: keys.flag(&format!("{stem}_tanh"))? == Some(true) });
        }
    }
    Ok(layers)
}

fn classifier(tensors: &mut Tensors, width: usize) -> Result<Vec<HeadLayer>> {
    if !tensors.has(SCORES) {
        refuse!("tensor {SCORES} is missing, so this model gives no scores; leave out --rerank, or serve a reranker");
    }
    if !tensors.has("cls.weight") {
        refuse!(
            "tensor cls.weight is missing, so the scores would be wrong. llama.cpp's converter drops that layer of a \
             BERT cross-encoder; serve the original repository as hf:ORG/REPO"
        );
    }
    let (pooler, scores) = (tensors.linear("cls", [1, width, width])?, tensors.linear("cls.output", [1, ANY, width])?);
    if let labels @ 2.. = scores.weight.rows() {
        refuse!("this is a classifier of {labels} labels, and a reranker has one; --pooling cls serves its embeddings");
    }
    Ok(vec![HeadLayer { linear: pooler, tanh: true }, HeadLayer { linear: scores, tanh: false }])
}

/// A decoder judges a document by answering "yes" or "no". One that was tuned to give a score has a single row.
fn yes_and_no(keys: Keys, tensors: &mut Tensors, embedding: &Matrix) -> Result<Linear> {
    let width = embedding.cols();
    if tensors.has(SCORES) {
        let scores = tensors.linear("cls.output", [1, ANY, width])?;
        let labels = keys.metadata.strings(&keys.key("classifier.output_labels"))?.unwrap_or_default();
        if scores.weight.rows() > 2 || scores.weight.rows() == 2 && labels != [&b"yes"[..], b"no"] {
            refuse!("{SCORES} has neither one score nor the labels yes and no, so this is not a reranker");
        }
        return Ok(scores);
    }
    let output = match tensors.has("output.weight") {
        true => tensors.matrix("output.weight", [1, embedding.rows(), width])?,
        false => embedding.clone(),
    };
    let tokens = keys.metadata.strings(TOKENS)?.unwrap_or_default();
    let row = |word: &[u8]| tokens.iter().take(output.rows()).position(|token| *token == word).map(|id| id..id + 1);
    let Some((yes, no)) = row(b"yes").zip(row(b"no")) else {
        refuse!("the vocabulary has no tokens for yes and no, so this model gives no scores; serve a reranker")
    };
    let scores = output.gather(vec![yes, no]);
    tensors.made_bytes += scores.size_bytes() as u64;
    Ok(scores.into())
}
