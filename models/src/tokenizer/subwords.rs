//! Plain text to tokens for encoders' vocabularies: WordPiece and Unigram, with the tokenizers crate's normalizers and models.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokenizers::models::bpe::Vocab;
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, Precompiled};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
};

use super::encoder::{BoundedTokens, Encode, SCORES, UNKNOWN_KEY, read_scores};
use super::vocabulary::{SPACE_MARK, Scheme, TOKENS, TokenType, Vocabulary};
use super::{AtLeast, TokenizerError};
use crate::gguf::Metadata;

pub(crate) const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";
const CHECKED: &str = "the metadata was checked when the tokenizer was made";
/// Normalizing takes tens of bytes for each byte, so a longer run of text without white space is cut here.
const LONGEST_RUN: usize = 64 << 10;

/// The stretches between ASCII white space, which every normalizer leaves as the end of a word.
fn runs(text: &str) -> impl Iterator<Item = &str> {
    text.split([' ', '\t', '\n', '\r']).flat_map(|mut rest| {
        std::iter::from_fn(move || {
            let run;
            (run, rest) = rest.split_at(rest.floor_char_boundary(LONGEST_RUN));
            Some(run).filter(|run| !run.is_empty())
        })
    })
}

fn normalized(normalizer: &impl Normalizer, text: &str) -> NormalizedString {
    let mut text = NormalizedString::from(text);
    normalizer.normalize(&mut text).expect("these normalizers do not fail");
    text
}

fn push_word(model: &impl Model, word: &str, output: &mut BoundedTokens) -> Result<(), AtLeast> {
    let tokens = model.tokenize(word).expect("the unknown token is in the vocabulary");
    tokens.iter().try_for_each(|token| output.push(token.id))
}

/// Each token's text, if plain text can become it.
fn plain_tokens<'a>(metadata: &'a Metadata, vocabulary: &'a Vocabulary) -> impl Iterator<Item = Option<&'a str>> {
    let texts = metadata.strings(TOKENS).ok().flatten().expect(CHECKED).into_iter().zip(&vocabulary.types);
    texts.map(|(text, kind)| str::from_utf8(text).ok().filter(|text| *kind == TokenType::Normal && !text.is_empty()))
}

pub(super) struct WordPieceEncoder {
    model: WordPiece,
    normalizer: BertNormalizer,
}

impl WordPieceEncoder {
    /// A file marks the tokens that begin a word, where WordPiece marks those that do not.
    pub(super) fn new(metadata: &Metadata, vocabulary: &Vocabulary, lowercase: bool, strip_accents: bool) -> Self {
        let unmarked = |text: &str| text.strip_prefix(SPACE_MARK).map_or_else(|| format!("##{text}"), str::to_owned);
        let tokens = plain_tokens(metadata, vocabulary).zip(0..).filter_map(|(text, id)| Some((unmarked(text?), id)));
        let vocab: Vocab = tokens.chain([(UNKNOWN_KEY.to_owned(), vocabulary.unknown)]).collect();
        let model = WordPiece::builder().vocab(vocab).unk_token(UNKNOWN_KEY.to_owned()).build();
        let normalizer = BertNormalizer::new(true, true, Some(strip_accents), lowercase);
        WordPieceEncoder { model: model.expect("no file is read"), normalizer }
    }
}

impl Encode for WordPieceEncoder {
    fn encode(&self, text: &str, output: &mut BoundedTokens) -> Result<(), AtLeast> {
        for run in runs(text) {
            // Most runs are such words, which the normalizer would take ten times as long to leave as they are.
            if run.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit()) {
                push_word(&self.model, run, output)?;
                continue;
            }
            let mut words = PreTokenizedString::from(normalized(&self.normalizer, run));
            BertPreTokenizer.pre_tokenize(&mut words).expect("splitting at punctuation does not fail");
            let words = words.get_splits(OffsetReferential::Normalized, OffsetType::Byte);
            words.into_iter().try_for_each(|(word, ..)| push_word(&self.model, word, output))?;
        }
        Ok(())
    }
}

pub(super) struct UnigramEncoder {
    model: Unigram,
    normalizer: Option<Precompiled>,
    space_prefix: bool,
}

/// SentencePiece's table of replacements. Some of Ollama's blobs have it in base64, with a string for each letter.
fn read_charsmap(metadata: &Metadata) -> Result<Option<Precompiled>, TokenizerError> {
    let damaged = || TokenizerError::Damaged(format!("{CHARSMAP} is not a table of replacements"));
    let bytes = match metadata.strings(CHARSMAP) {
        Ok(letters) => BASE64_STANDARD.decode(letters.unwrap_or_default().concat()).map_err(|_| damaged())?,
        Err(_) => metadata.bytes(CHARSMAP)?.unwrap_or_default().to_vec(),
    };
    match bytes.split_first_chunk() {
        None => Ok(None),
        // The trie is indexed in blocks of 256 words.
        Some((&size, rest)) if (1024..=rest.len()).contains(&(u32::from_le_bytes(size) as usize)) => {
            Precompiled::from(&bytes).map(Some).map_err(|_| damaged())
        }
        Some(_) => Err(damaged()),
    }
}

impl UnigramEncoder {
    pub(super) fn check(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<(), TokenizerError> {
        if !read_scores(metadata, vocabulary)?.iter().all(|score| score.is_finite()) {
            return Err(TokenizerError::Damaged(format!("{SCORES} has an entry that is not finite")));
        }
        read_charsmap(metadata).map(drop)
    }

    pub(super) fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Self {
        // No word has a space, so a token that is spelled with one is never reached.
        let entry = |(id, (text, score)): (usize, (Option<&str>, f64))| match text {
            Some(text) => (text.to_owned(), score),
            None => (format!(" {id}"), 0.0),
        };
        let scored = plain_tokens(metadata, vocabulary).zip(read_scores(metadata, vocabulary).expect(CHECKED));
        let model = Unigram::from(scored.enumerate().map(entry).collect(), Some(vocabulary.unknown as usize), false);
        let mut model = model.expect("the unknown token is in the vocabulary");
        // The model's own cache would outgrow the memory plan.
        model.resize_cache(0);
        let space_prefix = matches!(vocabulary.scheme, Scheme::Unigram { space_prefix: true });
        UnigramEncoder { model, normalizer: read_charsmap(metadata).expect(CHECKED), space_prefix }
    }
}

impl Encode for UnigramEncoder {
    fn encode(&self, text: &str, output: &mut BoundedTokens) -> Result<(), AtLeast> {
        let mut follows_space = self.space_prefix;
        for run in runs(text) {
            let normalized = self.normalizer.as_ref().map(|normalizer| normalized(normalizer, run));
            for word in normalized.as_ref().map_or(run, NormalizedString::get).split_whitespace() {
                let is_marked = std::mem::replace(&mut follows_space, true) && !word.starts_with(SPACE_MARK);
                let word: String = is_marked.then_some(SPACE_MARK).into_iter().chain(word.chars()).collect();
                push_word(&self.model, &word, output)?;
            }
        }
        Ok(())
    }
}
