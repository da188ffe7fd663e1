//! The special tokens around the texts that an embedder or a reranker is given.

use super::Tokenizer;
use super::vocabulary::{MODEL, Scheme, separator};
use crate::Token;
use crate::gguf::Metadata;

/// Qwen3-Reranker's, from its model card, for files that have no template of their own.
const QUESTION: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the \
    Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: Given \
    a web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: \
    {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
const TEMPLATE: &str = "tokenizer.chat_template.rerank";

/// The token that ends the first of two segments, in the vocabularies whose models tell segments apart.
pub(crate) fn segment_separator(metadata: &Metadata) -> Option<Token> {
    matches!(metadata.string(MODEL), Ok(Some("bert"))).then(|| separator(metadata).ok()?).flatten()
}

/// How a query and a document become one input.
pub enum PairFormat {
    /// For an encoder: the tokens before the query, between the two, and after the document.
    Segments([Vec<Token>; 3]),
    /// For a decoder: the text before the query, between the two, and after the document.
    Question([String; 3]),
}

impl Tokenizer {
    /// What goes before an embedder's text, and after it.
    pub fn frame(&self) -> [Option<Token>; 2] {
        [self.bos().filter(|_| self.adds_bos()), self.eos().filter(|_| self.vocabulary.adds_eos)]
    }

    /// The error says what the file lacks.
    pub fn pair_format(&self, is_encoder: bool) -> Result<PairFormat, String> {
        if is_encoder {
            // BERT has one separator between its segments, and RoBERTa two.
            let between = if matches!(self.vocabulary.scheme, Scheme::WordPiece { .. }) { 1 } else { 2 };
            let (start, end) =
                self.bos().zip(self.eos()).ok_or("its vocabulary has no tokens to start and end a text")?;
            return Ok(PairFormat::Segments([vec![start], vec![end; between], vec![end]]));
        }
        let stored = self.metadata.string(TEMPLATE).map_err(|error| error.to_string())?;
        let template = stored.or_else(|| (!self.markers_in("<|im_start|>").is_empty()).then_some(QUESTION));
        let parts = template.and_then(|template| template.split_once("{query}"));
        match parts.and_then(|(before, rest)| Some((before, rest.split_once("{document}")?))) {
            Some((before, (between, after))) => Ok(PairFormat::Question([before, between, after].map(str::to_owned))),
            None => Err(format!("it has no {TEMPLATE} with {{query}} and then {{document}}")),
        }
    }
}
