//! Text to tokens and back, from the vocabulary in a model's file.
//!
//! A [`Tokenizer`] cuts text at special tokens (`special`), cuts what is between them into words (`splitter`), and
//! merges each word's characters (`encoder`). `vocabulary` says what every token is and what it prints. Encoders'
//! vocabularies have `subwords` in place of merges, and `framing` gives the special tokens around their inputs.

mod alphabet;
mod encoder;
mod framing;
mod special;
mod splitter;
mod subwords;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::OnceLock;

use crate::Token;
use crate::gguf::{GgufError, Metadata, Value};
use encoder::{BoundedTokens, BpeEncoder, Encode};
pub use framing::PairFormat;
pub(crate) use framing::segment_separator;
use special::{Fragment, Specials};
pub(crate) use splitter::{PreTokenizer, Stage};
pub(crate) use subwords::CHARSMAP;
use subwords::{UnigramEncoder, WordPieceEncoder};
pub(crate) use vocabulary::{END_IDS, TOKENS, TokenType};
use vocabulary::{Scheme, Vocabulary};

#[derive(Debug, thiserror::Error)]
pub enum TokenizerError {
    #[error(transparent)]
    Gguf(#[from] GgufError),
    #[error("the model has no {0}, which its tokenizer needs; convert the model again")]
    Missing(&'static str),
    #[error(
        "tokenizer.ggml.model is {0:?}; candor has \"llama\" (SentencePiece), \"gemma4\", \"gpt2\" (byte-level BPE), \
         \"bert\" (WordPiece) and \"t5\" (Unigram)"
    )]
    UnknownModel(String),
    #[error(
        "the pre-tokenizer {0:?} (tokenizer.ggml.pre) is unknown, and a guess would give wrong tokens; candor has {known}",
        known = PreTokenizer::names().join(", ")
    )]
    UnknownPreTokenizer(String),
    #[error("the model's vocabulary is damaged: {0}; convert the model again")]
    Damaged(String),
}

/// Counting stopped early: the text has at least this many tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtLeast(pub usize);

pub struct Tokenizer {
    metadata: Metadata,
    vocabulary: Vocabulary,
    specials: Specials,
    /// Nine tenths of the time and memory, so it is built by the first text that needs it.
    encoder: OnceLock<Box<dyn Encode>>,
}

impl Tokenizer {
    /// Checks everything that encoding will rely on.
    pub fn new(metadata: &Metadata) -> Result<Tokenizer, TokenizerError> {
        let vocabulary = Vocabulary::read(metadata)?;
        match vocabulary.scheme {
            Scheme::WordPiece { .. } => {}
            Scheme::Unigram { .. } => UnigramEncoder::check(metadata, &vocabulary)?,
            _ => BpeEncoder::check(metadata, &vocabulary)?,
        }
        let specials = Specials::new(metadata, &vocabulary)?;
        Ok(Tokenizer { metadata: metadata.clone(), vocabulary, specials, encoder: OnceLock::new() })
    }

    /// An upper estimate of the peak memory of the tokenizer that `metadata` describes.
    pub fn resident_bytes(metadata: &Metadata) -> u64 {
        let count =
            |key| if let Some(Value::Array(array)) = metadata.get(key) { Some(array.len() as u64) } else { None };
        let tokens = count(TOKENS).unwrap_or(0);
        // Unigram's trie has a hash map for each byte of each token.
        if matches!(metadata.string(vocabulary::MODEL), Ok(Some("t5"))) {
            return (8 << 20) + 1280 * tokens;
        }
        // SentencePiece's merges are derived from its tokens, about two from each.
        let merges = count(encoder::MERGES).unwrap_or(2 * tokens);
        (8 << 20) + 320 * tokens + 192 * merges
    }

    /// Adds no BOS. With `special`, the spelling of a marker (a control, turn or role token) becomes that token.
    pub fn encode(&self, text: &str, special: bool) -> Vec<Token> {
        self.encode_up_to(text, special, usize::MAX).expect("no count is above usize::MAX")
    }

    /// As [`Self::encode`], but stops as soon as the text is known to have more than `limit` tokens.
    pub fn encode_up_to(&self, text: &str, special: bool, limit: usize) -> Result<Vec<Token>, AtLeast> {
        let (encoder, mut output) = (self.encoder(), BoundedTokens::new(limit));
        self.specials.split(text, special, &mut |fragment| match fragment {
            Fragment::Token(token) => output.push(token),
            Fragment::Text(text) => encoder.encode(text, &mut output),
        })?;
        Ok(output.into_tokens())
    }

    /// The characters of `text` that have no tokens. Encoding leaves them out or gives the unknown token, as the
    /// publisher's tokenizer does.
    pub fn unknown_characters(&self, text: &str) -> BTreeSet<char> {
        let (encoder, mut unknown) = (self.encoder(), BTreeSet::new());
        if encoder.may_lack_any() {
            _ = self.specials.split(text, true, &mut |fragment| {
                if let Fragment::Text(text) = fragment {
                    unknown.extend(text.chars().filter(|&character| encoder.lacks(character)));
                }
                Ok(())
            });
        }
        unknown
    }

    /// `text` with a visible sign for each of the `unknown` characters, so that its neighbours do not run together:
    /// Unicode's picture of a control character, or else the replacement character.
    pub fn with_stand_ins(&self, text: String, unknown: &BTreeSet<char>) -> String {
        let stand_in = |character: char| {
            let picture = char::from_u32(0x2400 + u32::from(character)).filter(|_| character < ' ');
            picture.into_iter().chain([char::REPLACEMENT_CHARACTER]).find(|&sign| !self.encoder().lacks(sign))
        };
        let shown =
            |character| if unknown.contains(&character) { stand_in(character).unwrap_or('?') } else { character };
        if unknown.is_empty() { text } else { text.chars().map(shown).collect() }
    }

    /// Builds now what the first text would.
    pub fn prepare(&self) {
        self.encoder();
    }

    fn encoder(&self) -> &dyn Encode {
        let Tokenizer { metadata, vocabulary, .. } = self;
        let build = || -> Box<dyn Encode> {
            match vocabulary.scheme {
                Scheme::WordPiece { lowercase, strip_accents } => {
                    Box::new(WordPieceEncoder::new(metadata, vocabulary, lowercase, strip_accents))
                }
                Scheme::Unigram { .. } => Box::new(UnigramEncoder::new(metadata, vocabulary)),
                _ => Box::new(BpeEncoder::new(metadata, vocabulary)),
            }
        };
        self.encoder.get_or_init(build).as_ref()
    }

    /// What stands for text that the vocabulary cannot spell. Byte-level BPE has none.
    pub fn unknown(&self) -> Option<Token> {
        (!matches!(self.vocabulary.scheme, Scheme::ByteLevel { .. })).then_some(self.vocabulary.unknown)
    }

    /// The special tokens that `text` spells. Unlike encoding, this costs nothing at start.
    pub fn markers_in(&self, text: &str) -> Vec<Token> {
        let mut tokens = Vec::new();
        _ = self.specials.split(text, true, &mut |fragment| {
            if let Fragment::Token(token) = fragment {
                tokens.push(token);
            }
            Ok(())
        });
        tokens
    }

    /// Disguises the markers spelled in untrusted text, so that `encode(_, true)` takes them as the plain text they
    /// were, even after a template has trimmed the text, joined it to other escaped text or written it as JSON.
    pub fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.specials.escape(text)
    }

    pub fn unescape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.specials.unescape(text)
    }

    /// The bytes that a token prints: none for control tokens and ids out of range.
    pub fn piece(&self, token: Token) -> &[u8] {
        match self.vocabulary.types.get(token as usize) {
            Some(TokenType::Normal | TokenType::UserDefined | TokenType::Byte) => self.spelling(token),
            _ => &[],
        }
    }

    /// As [`Self::piece`], but control tokens are spelled out.
    pub fn spelling(&self, token: Token) -> &[u8] {
        self.vocabulary.spelling(token)
    }

    /// The text of whole sequences: it drops the spaces that SentencePiece adds when it encodes.
    pub fn decode(&self, tokens: &[Token], special: bool) -> String {
        let adds_space = matches!(
            self.vocabulary.scheme,
            Scheme::SentencePiece { space_prefix: true, .. }
                | Scheme::Unigram { space_prefix: true }
                | Scheme::WordPiece { .. }
        );
        let (mut bytes, mut starts_fragment) = (Vec::new(), true);
        for &token in tokens {
            let piece = if special { self.spelling(token) } else { self.piece(token) };
            let is_special = self.vocabulary.types.get(token as usize).is_some_and(|kind| kind.is_special());
            let added = adds_space && starts_fragment && !is_special && piece.starts_with(b" ");
            bytes.extend_from_slice(&piece[usize::from(added)..]);
            // A token that printed nothing leaves the next space in place, to keep words apart.
            starts_fragment = is_special && (!piece.is_empty() || bytes.is_empty());
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary is refused")]
    pub fn len(&self) -> usize {
        self.vocabulary.types.len()
    }

    /// A prompt begins with one BOS if the model wants one, whether or not its text spells it.
    pub fn add_bos(&self, tokens: &mut Vec<Token>) {
        if let Some(bos) = self.bos().filter(|bos| self.adds_bos() && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
    }

    pub fn bos(&self) -> Option<Token> {
        self.vocabulary.bos
    }

    pub fn eos(&self) -> Option<Token> {
        self.vocabulary.eos
    }

    /// Whether the model expects BOS at the start of every prompt.
    pub fn adds_bos(&self) -> bool {
        self.vocabulary.adds_bos
    }

    /// Every token that ends a generation, in ascending order.
    pub fn end_tokens(&self) -> &[Token] {
        &self.vocabulary.ends
    }
}
