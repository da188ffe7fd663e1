//! What each token is: its type, the bytes it stands for, and whether it starts or ends a sequence.
//!
//! Converters have typed the same tokens differently over the years, so the types are evened out here.

use super::{PreTokenizer, TokenizerError, alphabet};
use crate::Token;
use crate::gguf::Metadata;

pub(crate) const TOKENS: &str = "tokenizer.ggml.tokens";
pub(super) const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TYPES: &str = "tokenizer.ggml.token_type";
/// A checkpoint's whole list of end tokens, which Ollama's converter and candor's write.
pub(crate) const END_IDS: &str = "tokenizer.ggml.eos_token_ids";

/// SentencePiece's stand-in for a space.
pub(super) const SPACE_MARK: char = '▁';

/// Tokens that end a generation in every vocabulary that has them as special tokens. Files name at most three by id.
const END_SPELLINGS: [&str; 23] = [
    "</s>",
    "<eos>",
    "<EOT>",
    "<end_of_turn>",
    "<|call|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|file_sep|>",
    "<|fim_pad|>",
    "<|im_end|>",
    "<|repo_name|>",
    "<|return|>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<|observation|>",
    "[EOS]",
    "[EOT]",
    "[e~[",
];

/// Of those, the ones that are ordinary text elsewhere: Gemma has `</s>` among its tokens for HTML. They end a
/// generation only as control tokens, or if the chat template writes them.
const AMBIGUOUS_SPELLINGS: [&str; 3] = ["</s>", "<eos>", "<EOT>"];

/// Harmony's replies are made of several messages, so their structure is printed for the reply parser, and
/// `<|end|>` closes one message without ending the generation.
const HARMONY_STRUCTURE: [&str; 5] = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"];

/// The discriminants are the values in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TokenType {
    Normal = 1,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

impl TokenType {
    /// Whether such a token is found by its spelling, as opposed to being reached by merges.
    pub(super) fn is_special(self) -> bool {
        matches!(self, TokenType::Unknown | TokenType::Control | TokenType::UserDefined)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Scheme {
    /// With `listed_merges`, the file's merges are applied in their order, and the tokens' scores are not read.
    SentencePiece {
        space_prefix: bool,
        listed_merges: bool,
    },
    ByteLevel {
        pre: &'static PreTokenizer,
        nfc: bool,
    },
    WordPiece {
        lowercase: bool,
        strip_accents: bool,
    },
    Unigram {
        space_prefix: bool,
    },
}

impl Scheme {
    fn read(metadata: &Metadata, texts: &[&[u8]]) -> Result<Scheme, TokenizerError> {
        let required = |key| metadata.string(key)?.ok_or(TokenizerError::Missing(key));
        // Ollama's blobs leave out, or misstate, settings that hold for a whole family.
        let architecture = metadata.string("general.architecture")?.unwrap_or_default();
        match required(MODEL)? {
            model @ ("llama" | "gemma4") => {
                let listed_merges = model == "gemma4" || metadata.string(PRE)? == Some("gemma4");
                let stated = metadata.boolean("tokenizer.ggml.add_space_prefix")?;
                let space_prefix = stated.unwrap_or(!listed_merges && architecture != "gemma3");
                Ok(Scheme::SentencePiece { space_prefix, listed_merges })
            }
            "gpt2" => {
                let is_llama3 = texts.get(128009).is_some_and(|text| *text == b"<|eot_id|>");
                let name = match (architecture, metadata.string(PRE)?, family_pre_tokenizer(architecture)) {
                    ("gptoss", ..) => "gpt-4o",
                    (_, None | Some("default"), Some(settled)) => settled,
                    ("llama", None | Some("default"), _) if is_llama3 => "llama-bpe",
                    _ => required(PRE)?,
                };
                if name == "default" {
                    tracing::warn!(
                        "{PRE} is \"default\", which converters write for a tokenizer that they do not know; text may be cut otherwise than in training"
                    );
                }
                let pre = PreTokenizer::named(name).ok_or_else(|| TokenizerError::UnknownPreTokenizer(name.into()))?;
                Ok(Scheme::ByteLevel {
                    pre,
                    nfc: metadata.boolean("tokenizer.ggml.normalizer.nfc")?.unwrap_or(pre.nfc),
                })
            }
            "bert" => {
                // Older files do not say. A vocabulary with capitals in it was made from text that kept them.
                let is_cased = || texts.contains(&"▁A".as_bytes());
                let lowercase = metadata.boolean("tokenizer.ggml.normalizer.lowercase")?.unwrap_or_else(|| !is_cased());
                let strip_accents = metadata.boolean("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowercase);
                Ok(Scheme::WordPiece { lowercase, strip_accents })
            }
            "t5" => Ok(Scheme::Unigram {
                space_prefix: metadata.boolean("tokenizer.ggml.add_space_prefix")? != Some(false),
            }),
            other => Err(TokenizerError::UnknownModel(other.to_owned())),
        }
    }

    /// Appends the bytes that a token stands for.
    fn spell(self, text: &[u8], kind: TokenType, out: &mut Vec<u8>) {
        let byte = |text: &str| u8::from_str_radix(text.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok();
        match (self, kind, str::from_utf8(text)) {
            (_, TokenType::Byte, Ok(text)) => out.extend(byte(text)),
            (_, TokenType::Normal, Ok(text)) => text.chars().for_each(|letter| {
                let byte = match self {
                    Scheme::ByteLevel { .. } => alphabet::byte(letter),
                    _ => (letter == SPACE_MARK).then_some(b' '),
                };
                match byte {
                    Some(byte) => out.push(byte),
                    None => out.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes()),
                }
            }),
            // Gemma's runs of spaces are user-defined tokens, and not every converter has spelled them out.
            (Scheme::SentencePiece { .. }, TokenType::UserDefined, Ok(text))
                if text.chars().all(|c| c == SPACE_MARK) =>
            {
                out.extend(text.chars().map(|_| b' '));
            }
            (Scheme::WordPiece { .. }, _, Ok(text)) => out.extend(text.trim_start_matches(SPACE_MARK).bytes()),
            _ => out.extend_from_slice(text),
        }
    }
}

/// For the architectures whose models all have the same one.
fn family_pre_tokenizer(architecture: &str) -> Option<&'static str> {
    Some(match architecture {
        "mistral3" | "nemotron_h" | "nemotron_h_moe" | "nemotron_h_omni" => "tekken",
        "qwen2" | "qwen25vl" | "qwen3" | "qwen3moe" | "qwen3next" | "qwen3vl" | "qwen3vlmoe" => "qwen2",
        "qwen35" | "qwen35moe" => "qwen35",
        "glm4moe" | "glm4moelite" => "glm4",
        "lfm2" | "lfm2moe" => "lfm2",
        "gpt-oss" => "gpt-4o",
        "laguna" => "laguna",
        _ => return None,
    })
}

pub(super) struct Vocabulary {
    pub(super) scheme: Scheme,
    pub(super) types: Vec<TokenType>,
    pub(super) bos: Option<Token>,
    pub(super) eos: Option<Token>,
    pub(super) unknown: Token,
    pub(super) adds_bos: bool,
    /// Only an embedder's inputs get it.
    pub(super) adds_eos: bool,
    pub(super) ends: Vec<Token>,
    /// Token `n` stands for `spellings[bounds[n]..bounds[n + 1]]`.
    spellings: Vec<u8>,
    bounds: Vec<u32>,
}

impl Vocabulary {
    pub(super) fn read(metadata: &Metadata) -> Result<Vocabulary, TokenizerError> {
        let texts =
            metadata.strings(TOKENS)?.filter(|texts| !texts.is_empty()).ok_or(TokenizerError::Missing(TOKENS))?;
        let scheme = Scheme::read(metadata, &texts)?;
        let mut types = read_types(metadata, &texts)?;
        let id = |name: &str| read_id(metadata, name, texts.len());
        let find = |spelling: &str| texts.iter().position(|text| *text == spelling.as_bytes()).map(|id| id as Token);
        let (usual_bos, usual_eos, usually_adds_bos) = match scheme {
            Scheme::SentencePiece { listed_merges: false, .. } if texts.len() > 2 => (Some(1), Some(2), true),
            Scheme::SentencePiece { .. } => (None, None, true),
            Scheme::ByteLevel { pre, .. } => (None, None, pre.adds_bos),
            Scheme::WordPiece { .. } => (id("cls")?.or(find("[CLS]")), None, true),
            Scheme::Unigram { .. } => (None, None, true),
        };
        let is_wordpiece = matches!(scheme, Scheme::WordPiece { .. });
        let eos = if is_wordpiece { separator(metadata)? } else { id("eos")?.or(usual_eos) };
        let bos = id("bos")?.or(usual_bos);
        // Gemma 4 needs it, and its first files say otherwise.
        let needs_bos = is_wordpiece || matches!(scheme, Scheme::SentencePiece { listed_merges: true, .. });
        let stated = metadata.boolean("tokenizer.ggml.add_bos_token")?;
        let adds_bos = bos.is_some() && (needs_bos || stated.unwrap_or(usually_adds_bos));
        let stated = metadata.boolean("tokenizer.ggml.add_eos_token")?;
        let adds_eos = is_wordpiece || stated.unwrap_or(matches!(scheme, Scheme::Unigram { .. }));

        let mut ends: Vec<Token> = [eos, id("eot")?, id("eom")?].into_iter().flatten().collect();
        for end in metadata.integers(END_IDS)?.unwrap_or_default() {
            ends.push(in_range(END_IDS, end, texts.len())?);
        }
        let template = metadata.string("tokenizer.chat_template")?.unwrap_or_default();
        let ends = settle_ends(ends, &texts, &mut types, template);
        for &token in ends.iter().chain(&bos) {
            if str::from_utf8(texts[token as usize]).is_ok_and(is_tag) {
                types[token as usize] = TokenType::Control;
            }
        }

        let (mut spellings, mut bounds) = (Vec::new(), vec![0]);
        for (text, &kind) in texts.iter().zip(&types) {
            scheme.spell(text, kind, &mut spellings);
            bounds.push(spellings.len() as u32);
        }
        let unknown = id("unknown")?.or_else(|| find(if is_wordpiece { "[UNK]" } else { "<unk>" })).unwrap_or(0);
        Ok(Vocabulary { scheme, types, bos, eos, unknown, adds_bos, adds_eos, ends, spellings, bounds })
    }

    pub(super) fn spelling(&self, token: Token) -> &[u8] {
        match self.bounds.get(token as usize..) {
            Some(&[start, end, ..]) => &self.spellings[start as usize..end as usize],
            _ => &[],
        }
    }

    /// The length in bytes of the longest token.
    pub(super) fn longest(&self) -> usize {
        self.bounds.windows(2).map(|pair| (pair[1] - pair[0]) as usize).fold(1, usize::max)
    }
}

/// WordPiece's `[SEP]`. The key's spelling is llama.cpp's.
pub(super) fn separator(metadata: &Metadata) -> Result<Option<Token>, TokenizerError> {
    let texts = metadata.strings(TOKENS)?.unwrap_or_default();
    let spelled = || texts.iter().position(|text| *text == b"[SEP]").map(|id| id as Token);
    Ok(read_id(metadata, "seperator", texts.len())?.or_else(spelled).or(read_id(metadata, "eos", texts.len())?))
}

/// Whether a spelling is bracketed, as the names of special tokens are.
pub(super) fn is_tag(text: &str) -> bool {
    text.starts_with(['<', '[', '〈']) && text.ends_with(['>', ']', '〉']) && text.contains(char::is_alphabetic)
}

fn read_types(metadata: &Metadata, texts: &[&[u8]]) -> Result<Vec<TokenType>, TokenizerError> {
    let ids = metadata.integers(TYPES)?.unwrap_or_else(|| vec![1; texts.len()]);
    if ids.len() < texts.len() {
        return Err(TokenizerError::Damaged(format!("{TYPES} has {} entries for {} tokens", ids.len(), texts.len())));
    }
    // Some converters left the chat format's tokens typed as normal, where no merge would ever reach them.
    let is_mistyped_marker = |text: &[u8]| match text {
        [b'<', b'|', name @ .., b'|', b'>'] => {
            !name.is_empty() && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
        }
        _ => matches!(text, b"<start_of_turn>" | b"<end_of_turn>"),
    };
    let classify = |(text, id): (&&[u8], u64)| match id {
        2 => TokenType::Unknown,
        3 => TokenType::Control,
        4 => TokenType::UserDefined,
        5 => TokenType::Unused,
        6 => TokenType::Byte,
        _ if is_mistyped_marker(text) => TokenType::UserDefined,
        _ => TokenType::Normal,
    };
    Ok(texts.iter().zip(ids).map(classify).collect())
}

fn read_id(metadata: &Metadata, name: &str, count: usize) -> Result<Option<Token>, TokenizerError> {
    let key = format!("tokenizer.ggml.{name}_token_id");
    // Old converters wrote -1, as either type, for "none".
    if metadata.float(&key)?.is_some_and(|id| id == -1.0 || id == f64::from(u32::MAX)) {
        return Ok(None);
    }
    metadata.integer(&key)?.map(|id| in_range(&key, id, count)).transpose()
}

fn in_range(key: &str, id: u64, count: usize) -> Result<Token, TokenizerError> {
    if id >= count as u64 {
        return Err(TokenizerError::Damaged(format!("{key} is {id}, but there are only {count} tokens")));
    }
    Ok(id as Token)
}

/// Adds the end tokens known by their spelling to those that the file names.
fn settle_ends(mut ends: Vec<Token>, texts: &[&[u8]], types: &mut [TokenType], template: &str) -> Vec<Token> {
    let specials: Vec<_> = (0..).zip(texts).filter(|&(token, _)| types[token as usize].is_special()).collect();
    let find = |name: &str| specials.iter().find(|(_, text)| **text == name.as_bytes()).map(|&(token, _)| token);
    let is_end = |name: &str, token: Token| {
        !AMBIGUOUS_SPELLINGS.contains(&name) || types[token as usize] == TokenType::Control || template.contains(name)
    };
    ends.extend(END_SPELLINGS.into_iter().filter_map(|name| find(name).filter(|&token| is_end(name, token))));
    if find("<|return|>").and(find("<|call|>")).is_some() {
        for token in HARMONY_STRUCTURE.into_iter().filter_map(find) {
            types[token as usize] = TokenType::UserDefined;
            ends.retain(|&end| end != token);
        }
    }
    ends.sort_unstable();
    ends.dedup();
    ends
}
