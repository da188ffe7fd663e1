//! Plain text to tokens, with the tokenizers crate's BPE model doing the merges for both kinds of vocabulary.

use std::borrow::Cow;
use std::cmp::Reverse;

use tokenizers::Model;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::splitter::Splitter;
use super::vocabulary::{SPACE_MARK, Scheme, TOKENS, TokenType, Vocabulary};
use super::{AtLeast, TokenizerError, alphabet};
use crate::Token;
use crate::gguf::Metadata;

pub(super) const MERGES: &str = "tokenizer.ggml.merges";
pub(super) const SCORES: &str = "tokenizer.ggml.scores";

/// Merging takes over a hundred bytes for each byte of a word, so a longer word than this is merged a window at a time.
const WINDOW_BYTES: usize = 16 << 10;
/// The end of a window is merged again with what follows it. A cut disturbs only the few tokens next to it.
const OVERLAP_BYTES: usize = 2 << 10;
/// A model's key for the unknown token. No text reaches it, since spaces are replaced or dropped first.
pub(super) const UNKNOWN_KEY: &str = " ";

/// Turns text that holds no special token into tokens.
pub(super) trait Encode: Send + Sync {
    fn encode(&self, text: &str, output: &mut BoundedTokens) -> Result<(), AtLeast>;

    /// Whether a character would be left out or become the unknown token, whatever is around it.
    fn lacks(&self, _character: char) -> bool {
        false
    }

    fn may_lack_any(&self) -> bool {
        false
    }
}

pub(super) fn read_scores(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Vec<f64>, TokenizerError> {
    let (scores, tokens) = (metadata.floats(SCORES)?.ok_or(TokenizerError::Missing(SCORES))?, vocabulary.types.len());
    if scores.len() < tokens {
        return Err(TokenizerError::Damaged(format!("{SCORES} has {} entries for {tokens} tokens", scores.len())));
    }
    Ok(scores)
}

pub(super) struct BpeEncoder {
    model: BPE,
    front: Front,
    longest_token: usize,
    /// Whether there is a token for each byte.
    has_byte: [bool; 256],
}

/// What turns text into the model's words.
enum Front {
    SentencePiece {
        space_prefix: bool,
    },
    ByteLevel {
        nfc: bool,
        splitter: &'static Splitter,
        /// The letter for each byte. Some vocabularies lack a few, which are skipped, as they were in training.
        letters: Vec<Option<char>>,
    },
}

/// The tokens so far, and how many are wanted at most.
pub(super) struct BoundedTokens {
    tokens: Vec<Token>,
    limit: usize,
}

impl BoundedTokens {
    pub(super) fn new(limit: usize) -> BoundedTokens {
        BoundedTokens { tokens: Vec::new(), limit }
    }

    pub(super) fn push(&mut self, token: Token) -> Result<(), AtLeast> {
        self.expect(1)?;
        self.tokens.push(token);
        Ok(())
    }

    fn expect(&self, more: usize) -> Result<(), AtLeast> {
        let total = self.tokens.len() + more;
        if total > self.limit { Err(AtLeast(total)) } else { Ok(()) }
    }

    pub(super) fn into_tokens(self) -> Vec<Token> {
        self.tokens
    }
}

impl BpeEncoder {
    /// Refuses metadata that [`Self::new`] could not use.
    pub(super) fn check(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<(), TokenizerError> {
        match vocabulary.scheme {
            Scheme::SentencePiece { listed_merges: false, .. } => _ = read_scores(metadata, vocabulary)?,
            _ => {
                let merges = metadata.strings(MERGES)?.ok_or(TokenizerError::Missing(MERGES))?;
                if let Some(index) = merges.iter().position(|merge| !merge.contains(&b' ')) {
                    return Err(TokenizerError::Damaged(format!("entry {index} of {MERGES} is not a pair")));
                }
            }
        }
        Ok(())
    }

    pub(super) fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> BpeEncoder {
        const CHECKED: &str = "the metadata was checked when the tokenizer was made";
        let mut vocab = mergeable_tokens(&metadata.strings(TOKENS).ok().flatten().expect(CHECKED), vocabulary);
        let has_byte = std::array::from_fn(|byte| match vocabulary.scheme {
            Scheme::ByteLevel { .. } => vocab.contains_key(&alphabet::letter(byte as u8).to_string()),
            _ => vocab.contains_key(&format!("<0x{byte:02X}>")),
        });
        // The model's own cache is per thread and would outgrow the memory plan.
        let builder = BPE::builder().cache_capacity(0);
        let listed = |vocab: &Vocab| listed_merges(vocab, &metadata.strings(MERGES).ok().flatten().expect(CHECKED));
        let (builder, merges, front) = match vocabulary.scheme {
            Scheme::SentencePiece { space_prefix, listed_merges } => {
                let merges = match listed_merges {
                    true => listed(&vocab),
                    false => merges_by_score(&vocab, &metadata.floats(SCORES).ok().flatten().expect(CHECKED)),
                };
                vocab.insert(UNKNOWN_KEY.to_owned(), vocabulary.unknown);
                let builder = builder.byte_fallback(true).unk_token(UNKNOWN_KEY.to_owned());
                (builder, merges, Front::SentencePiece { space_prefix })
            }
            Scheme::ByteLevel { pre, nfc } => {
                let merges = listed(&vocab);
                let letter = |byte| has_byte[usize::from(byte)].then(|| alphabet::letter(byte));
                let front =
                    Front::ByteLevel { nfc, splitter: Splitter::of(pre), letters: (0..=255).map(letter).collect() };
                (builder.ignore_merges(pre.whole_words), merges, front)
            }
            Scheme::WordPiece { .. } | Scheme::Unigram { .. } => unreachable!("they have no merges"),
        };
        let model = builder.vocab_and_merges(vocab, merges).build().expect("merges name only tokens of the vocabulary");
        BpeEncoder { model, front, longest_token: vocabulary.longest(), has_byte }
    }

    fn is_sentencepiece(&self) -> bool {
        matches!(self.front, Front::SentencePiece { .. })
    }

    fn merge(
        &self,
        mut letters: impl Iterator<Item = char> + Clone,
        output: &mut BoundedTokens,
    ) -> Result<(), AtLeast> {
        output.expect(letters.clone().count() / self.longest_token)?;
        let mut window = String::new();
        loop {
            let is_full = letters.any(|letter| {
                window.push(letter);
                window.len() >= WINDOW_BYTES
            });
            let tokens = self.model.tokenize(&window).expect("the unknown token is in the vocabulary");
            if !is_full {
                return tokens.iter().try_for_each(|token| output.push(token.id));
            }
            let can_cut = |end: usize| end >= WINDOW_BYTES - OVERLAP_BYTES && window.is_char_boundary(end);
            let last = tokens.iter().position(|token| can_cut(token.offsets.1)).expect("the tokens cover the window");
            tokens[..=last].iter().try_for_each(|token| output.push(token.id))?;
            window.drain(..tokens[last].offsets.1);
        }
    }
}

impl Encode for BpeEncoder {
    fn encode(&self, text: &str, output: &mut BoundedTokens) -> Result<(), AtLeast> {
        match &self.front {
            Front::SentencePiece { space_prefix } => {
                let letters = space_prefix.then_some(' ').into_iter().chain(text.chars());
                self.merge(letters.map(|letter| if letter == ' ' { SPACE_MARK } else { letter }), output)
            }
            Front::ByteLevel { nfc, splitter, letters } => {
                let text = if *nfc { compose(text) } else { Cow::Borrowed(text) };
                splitter.split(&text, &mut |word| {
                    self.merge(word.bytes().filter_map(|byte| letters[usize::from(byte)]), output)
                })
            }
        }
    }

    fn may_lack_any(&self) -> bool {
        self.has_byte.contains(&false)
    }

    fn lacks(&self, character: char) -> bool {
        let mut bytes = [0; 4];
        let text =
            &*if character == ' ' && self.is_sentencepiece() { SPACE_MARK } else { character }.encode_utf8(&mut bytes);
        text.bytes().any(|byte| !self.has_byte[usize::from(byte)])
            && !(self.is_sentencepiece() && self.model.token_to_id(text).is_some())
    }
}

fn compose(text: &str) -> Cow<'_, str> {
    match is_nfc_quick(text.chars()) {
        IsNormalized::Yes => Cow::Borrowed(text),
        _ => text.nfc().map(|(letter, _)| letter).collect(),
    }
}

/// The tokens that plain text can become. Special ones are left out, so that no sequence of merges makes a marker.
fn mergeable_tokens(texts: &[&[u8]], vocabulary: &Vocabulary) -> Vocab {
    let mut vocab = Vocab::with_capacity(texts.len());
    for (token, (text, kind)) in (0..).zip(texts.iter().zip(&vocabulary.types)) {
        if let (Ok(text), TokenType::Normal | TokenType::Byte) = (str::from_utf8(text), kind) {
            vocab.insert(text.to_owned(), token);
        }
    }
    vocab
}

/// The file's merges, less those that can never apply.
fn listed_merges(vocab: &Vocab, merges: &[&[u8]]) -> Merges {
    let pairs = merges.iter().filter_map(|merge| str::from_utf8(merge).ok()?.split_once(' '));
    let applies = |&(left, right): &(&str, &str)| {
        [left, right, &[left, right].concat()].into_iter().all(|text| vocab.contains_key(text))
    };
    pairs.filter(applies).map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
}

/// SentencePiece joins whichever neighbours make the token with the best score, so every way of cutting a token in
/// two is a merge. It breaks ties leftmost first, which for a run of one character means the longest left part first.
fn merges_by_score(vocab: &Vocab, scores: &[f64]) -> Merges {
    let mut merges = Vec::new();
    for (text, &token) in vocab {
        let cuts = text.char_indices().skip(1).map(|(cut, _)| text.split_at(cut));
        let pairs = cuts.filter(|&(left, right)| vocab.contains_key(left) && vocab.contains_key(right));
        merges.extend(pairs.map(|(left, right)| (token, left, right)));
    }
    merges.sort_unstable_by(|a, b| {
        let tie_break = |&(token, left, _): &(Token, &str, &str)| (Reverse(left.len()), token);
        scores[b.0 as usize].total_cmp(&scores[a.0 as usize]).then_with(|| tie_break(a).cmp(&tie_break(b)))
    });
    merges.into_iter().map(|(_, left, right)| (left.to_owned(), right.to_owned())).collect()
}
