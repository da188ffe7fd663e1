//! Log-probabilities in OpenAI's two shapes.
//!
//! An echoed window has a great many, so they are spelled as they are written out and never held as a tree of values.

use std::borrow::Cow;

use candor_models::Token;
use candor_models::tokenizer::Tokenizer;
use serde::{Serialize, Serializer};

use super::{Part, TokenScore};
use crate::engine::Logprobs;

/// Writes an iterator as a list.
pub(in crate::api) struct List<I>(pub(in crate::api) I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// A token that is not whole characters is named by its bytes, so that different ones keep different names.
fn name(tokenizer: &Tokenizer, token: Token) -> Cow<'_, str> {
    let bytes = tokenizer.spelling(token);
    let escaped = || bytes.iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| escaped().into(), Cow::from)
}

#[derive(Serialize)]
struct Columns<A, B, C, D, E> {
    tokens: A,
    token_logprobs: B,
    top_logprobs: C,
    text_offset: D,
    content: E,
}

/// The shape of raw completions. llama-server's rows go beside the columns, and as there, are of the reply alone.
pub(in crate::api) fn columns<'a>(part: &'a Part, tokenizer: &'a Tokenizer) -> impl Serialize + 'a {
    let scores = &part.scores;
    let alternatives = move |score: &'a TokenScore| {
        score.scored.as_ref().map(|scored| Alternatives { token: score.token, scored, tokenizer })
    };
    Columns {
        tokens: List(scores.iter().map(|score| name(tokenizer, score.token))),
        token_logprobs: List(scores.iter().map(|score| score.scored.as_ref().map(|scored| scored.logprob))),
        top_logprobs: List(scores.iter().map(alternatives)),
        text_offset: List(scores.iter().map(|score| score.offset)),
        content: list(&scores[part.echoed_scores..], tokenizer, true),
    }
}

/// The likeliest tokens and the actual one, as a map from names.
struct Alternatives<'a> {
    token: Token,
    scored: &'a Logprobs,
    tokenizer: &'a Tokenizer,
}

impl Serialize for Alternatives<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut entries = Vec::new();
        for &(token, logprob) in self.scored.top.iter().chain([&(self.token, self.scored.logprob)]) {
            // Two tokens may share a name, and a reader would keep the later and less likely one.
            let name = name(self.tokenizer, token);
            if entries.iter().all(|(known, _)| *known != name) {
                entries.push((name, logprob));
            }
        }
        serializer.collect_map(entries)
    }
}

#[derive(Serialize)]
struct Rows<L> {
    content: L,
    refusal: (),
}

#[derive(Serialize)]
struct Row<'a, L> {
    #[serde(flatten)]
    entry: Entry<'a>,
    top_logprobs: L,
}

#[derive(Serialize)]
struct Entry<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Token>,
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
}

/// The shape of chat.
pub(in crate::api) fn rows<'a>(scores: &'a [TokenScore], tokenizer: &'a Tokenizer) -> impl Serialize + 'a {
    Rows { content: list(scores, tokenizer, false), refusal: () }
}

/// Chat's rows alone, which is how Ollama gives them, and llama-server too, with ids.
pub(in crate::api) fn list<'a>(scores: &'a [TokenScore], tokenizer: &'a Tokenizer, ids: bool) -> impl Serialize + 'a {
    let entry = move |(token, logprob)| Entry {
        id: ids.then_some(token),
        token: name(tokenizer, token),
        logprob,
        bytes: tokenizer.piece(token),
    };
    let row = move |score: &'a TokenScore| {
        let Logprobs { logprob, top } = score.scored.as_ref()?;
        Some(Row { entry: entry((score.token, *logprob)), top_logprobs: List(top.iter().copied().map(entry)) })
    };
    List(scores.iter().filter_map(row))
}
