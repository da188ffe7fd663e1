//! Pre-tokenizers: the patterns that cut text into words before merging, by their names in `tokenizer.ggml.pre`.
//!
//! The patterns are the publishers' own. Their one use of lookahead is carried out in code, so that they run on an
//! engine that takes linear time and cannot fail, whatever the text.

use std::sync::OnceLock;

use regex_automata::meta::Regex;

use super::AtLeast;

/// One cut. Each stage of a pre-tokenizer works on the pieces that the one before it made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage<'a> {
    /// Every match is a piece, and so is every stretch between matches.
    Isolate(&'a str),
    /// Every match starts a piece.
    StartAt(&'a str),
}

/// How most patterns end: a run of whitespace, less the last character if a word follows, which may take it.
const WHITESPACE: &str = r"|\s+(?!\S)|\s+";

const GPT2: Stage = Stage::Isolate(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+");
const LLAMA3: Stage = Stage::Isolate(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
));
const QWEN2: Stage = Stage::Isolate(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
));
const QWEN35: Stage = Stage::Isolate(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
));
const GPT4O: Stage = Stage::Isolate(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
));
const TEKKEN: Stage = Stage::Isolate(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
));
const DEEPSEEK3: [Stage; 3] = [
    Stage::Isolate(r"\p{N}{1,3}"),
    Stage::Isolate("[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+"),
    Stage::Isolate(concat!(
        r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )),
];
const LINE_BREAK: Stage = Stage::Isolate(r"[\r\n]");
const ASIAN: Stage = Stage::Isolate("[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+");
const DEEPSEEK_CODER: [Stage; 5] =
    [LINE_BREAK, Stage::Isolate(r"\s?\p{L}+"), Stage::Isolate(r"\s?\p{P}+"), ASIAN, Stage::Isolate(r"\p{N}")];
const DEEPSEEK_LLM: [Stage; 6] = [
    LINE_BREAK,
    // The publisher lists the letters that have a case, but for these.
    Stage::Isolate(concat!(
        r"\s?[\p{LC}--[\u{560}-\u{588}\u{10c7}-\u{10ff}\u{1c80}-\u{1c8f}\u{2d00}-\u{2d2d}\u{a790}-\u{a7ff}",
        r"\u{ab30}-\u{ab68}\u{10570}-\u{105bc}\u{10d50}-\u{10d85}\u{16e40}-\u{1dfff}]]+"
    )),
    Stage::Isolate("\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+"),
    Stage::Isolate(r"\s+$"),
    ASIAN,
    Stage::Isolate(r"\p{N}+"),
];
const KIMI_K2: Stage = Stage::Isolate(concat!(
    r"\p{Han}+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
));
const SEED_CODER: Stage = Stage::Isolate(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+"
));
const THREE_DIGITS: Stage = Stage::Isolate("[0-9]{3}");
const DEFAULT: [Stage; 4] = [Stage::Isolate(r"[\p{P}$+<=>^~|]+"), GPT2, Stage::Isolate(r"\p{N}+"), THREE_DIGITS];

pub(crate) struct PreTokenizer {
    /// The usual name first, then the others for the same behaviour.
    pub(crate) names: &'static [&'static str],
    pub(crate) stages: &'static [Stage<'static>],
    /// Whether a word that is in the vocabulary is taken whole, whatever the merges would make of it.
    pub(crate) whole_words: bool,
    /// The defaults for files that do not say.
    pub(super) nfc: bool,
    pub(super) adds_bos: bool,
}

const fn plain(names: &'static [&'static str], stages: &'static [Stage]) -> PreTokenizer {
    PreTokenizer { names, stages, whole_words: false, nfc: false, adds_bos: false }
}

const fn like_llama3(names: &'static [&'static str], stages: &'static [Stage]) -> PreTokenizer {
    PreTokenizer { whole_words: true, adds_bos: true, ..plain(names, stages) }
}

const PRE_TOKENIZERS: &[PreTokenizer] = &[
    plain(
        &[
            "gpt-2",
            "phi-2",
            "gigachat",
            "a.x-4.0",
            "mellum",
            "exaone4",
            "mpt",
            "olmo",
            "jais",
            "trillion",
            "granite-docling",
        ],
        &[GPT2],
    ),
    plain(
        &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"],
        &[Stage::Isolate(r"\p{N}"), GPT2],
    ),
    like_llama3(&["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"], &[LLAMA3]),
    plain(&["smaug-bpe", "dbrx", "chatglm-bpe"], &[LLAMA3]),
    PreTokenizer { whole_words: true, ..plain(&["glm4", "glm5"], &[LLAMA3]) },
    PreTokenizer { nfc: true, ..plain(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    plain(&["stablelm2", "megrez", "kormo", "hunyuan", "solar-open", "grok-2"], &[QWEN2]),
    PreTokenizer { nfc: true, ..plain(&["qwen35"], &[QWEN35]) },
    plain(&["gpt-4o", "llama4", "kanana2", "minimax-m2"], &[GPT4O]),
    like_llama3(&["tekken", "pixtral"], &[TEKKEN]),
    plain(&["deepseek-v3", "joyai-llm", "hunyuan-dense"], &DEEPSEEK3),
    plain(&["laguna"], &[Stage::StartAt(r"(?:\r?\n)+"), QWEN2]),
    plain(&["deepseek-coder"], &DEEPSEEK_CODER),
    plain(&["deepseek-llm"], &DEEPSEEK_LLM),
    PreTokenizer { whole_words: true, ..plain(&["kimi-k2"], &[KIMI_K2]) },
    PreTokenizer { whole_words: true, ..plain(&["minicpm5"], &[Stage::Isolate(r"\p{N}{1,3}"), LLAMA3]) },
    plain(&["seed-coder"], &[SEED_CODER]),
    plain(&["falcon"], &[Stage::Isolate(r"[\p{P}$+<=>^~|`]+"), GPT2, THREE_DIGITS]),
    plain(&["default"], &DEFAULT),
];

impl PreTokenizer {
    /// The stage that the tokenizers crate's `ByteLevel` pre-tokenizer has built in.
    pub(crate) const BYTE_LEVEL: Stage<'static> = GPT2;

    pub(crate) fn all() -> impl Iterator<Item = &'static PreTokenizer> {
        PRE_TOKENIZERS.iter()
    }

    pub(super) fn named(name: &str) -> Option<&'static PreTokenizer> {
        Self::all().find(|pre| pre.names.contains(&name))
    }

    pub(super) fn names() -> Vec<&'static str> {
        Self::all().map(|pre| pre.names[0]).collect()
    }
}

/// A pre-tokenizer's stages, compiled.
pub(super) struct Splitter(Vec<(Stage<'static>, Regex)>);

impl Splitter {
    /// Compiling takes milliseconds, so a process does it once.
    pub(super) fn of(pre: &PreTokenizer) -> &'static Splitter {
        static COMPILED: [OnceLock<Splitter>; PRE_TOKENIZERS.len()] = [const { OnceLock::new() }; PRE_TOKENIZERS.len()];
        let row = PreTokenizer::all().position(|other| other.names == pre.names).expect("each is a row of the table");
        COMPILED[row].get_or_init(|| Splitter::new(pre))
    }

    fn new(pre: &PreTokenizer) -> Splitter {
        let compile = |&stage: &Stage<'static>| {
            let (Stage::Isolate(pattern) | Stage::StartAt(pattern)) = stage;
            let regex = match pattern.strip_suffix(WHITESPACE) {
                Some(words) => Regex::new_many(&[words, r"\s+"]),
                None => Regex::new(pattern),
            };
            (stage, regex.expect("the built-in patterns are valid"))
        };
        Splitter(pre.stages.iter().map(compile).collect())
    }

    /// Passes on the words of `text` as it finds them, until `sink` has had enough.
    pub(super) fn split(&self, text: &str, sink: &mut impl FnMut(&str) -> Result<(), AtLeast>) -> Result<(), AtLeast> {
        split(&self.0, text, sink)
    }
}

fn split(
    stages: &[(Stage, Regex)],
    text: &str,
    sink: &mut impl FnMut(&str) -> Result<(), AtLeast>,
) -> Result<(), AtLeast> {
    let Some(((stage, regex), later)) = stages.split_first() else { return sink(text) };
    let mut done = 0;
    let mut cut_at = |end: usize| {
        let piece = &text[std::mem::replace(&mut done, end)..end];
        if piece.is_empty() { Ok(()) } else { split(later, piece, sink) }
    };
    let mut from = 0;
    while let Some(found) = regex.search(&regex_automata::Input::new(text).range(from..)) {
        from = found.end();
        let is_whitespace_before_word = found.pattern().as_usize() == 1 && from < text.len();
        let last_character = text.floor_char_boundary(from - 1);
        if is_whitespace_before_word && last_character > found.start() {
            from = last_character;
        }
        cut_at(found.start())?;
        if let Stage::Isolate(_) = stage {
            cut_at(from)?;
        }
    }
    cut_at(text.len())
}
