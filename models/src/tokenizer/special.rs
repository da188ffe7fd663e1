//! Tokens that are found by their spelling, and the disguise that keeps untrusted text from spelling a marker.
//!
//! A *marker* is a control token, or a user-defined one that marks a turn or a role. Only a template or a raw prompt
//! may make one. The other user-defined tokens, such as `<think>` or a run of spaces, are content and always match.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use aho_corasick::{AhoCorasick, Input, MatchKind};

use super::vocabulary::{TokenType, Vocabulary, is_tag};
use super::{AtLeast, TokenizerError};
use crate::Token;
use crate::gguf::Metadata;

/// Tags that occur inside a turn. Templates search messages for them, and past replies hold them as tokens.
const CONTENT_TAGS: [&str; 6] = ["think", "thinking", "tool_call", "tool_response", "arg_key", "arg_value"];
const ROLE_WORDS: [&str; 11] =
    ["system", "sys", "developer", "user", "human", "assistant", "model", "bot", "tool", "inst", "turn"];

pub(super) enum Fragment<'a> {
    Token(Token),
    Text(&'a str),
}

type Sink<'a> = dyn FnMut(Fragment) -> Result<(), AtLeast> + 'a;

pub(super) struct Specials {
    markers: Spellings,
    content: Spellings,
    /// Put after the first character of a marker to break its spelling, and taken out once markers have been found.
    /// It is made of characters that no quoting, trimming or change of case alters, and is random so that no text
    /// holds it already.
    disguise: String,
}

impl Specials {
    pub(super) fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Specials, TokenizerError> {
        let template = metadata.string("tokenizer.chat_template")?.unwrap_or_default();
        let name = metadata.string("general.name")?.unwrap_or_default().to_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");

        let (mut markers, mut content) = (Vec::new(), Vec::new());
        for (token, &kind) in (0..).zip(&vocabulary.types).filter(|(_, kind)| kind.is_special()) {
            let Ok(text) = str::from_utf8(vocabulary.spelling(token)) else { continue };
            let eats_whitespace = is_phi3 && !matches!(text, "<unk>" | "<s>" | "<|endoftext|>");
            let is_marker = kind != TokenType::UserDefined || marks_turn(text, template);
            let special = Special { text: text.to_owned(), token, eats_whitespace };
            if is_marker { markers.push(special) } else { content.push(special) }
        }
        let disguise = format!("~{:011}", RandomState::new().hash_one(()) % 10u64.pow(11));
        Ok(Specials { markers: Spellings::new(markers)?, content: Spellings::new(content)?, disguise })
    }

    /// Passes on the special tokens in `text` and the non-empty stretches between them, in order.
    pub(super) fn split(&self, text: &str, find_markers: bool, sink: &mut Sink) -> Result<(), AtLeast> {
        let mut find_content = |fragment: Fragment| match fragment {
            Fragment::Text(text) => self.content.split(&self.unescape(text), &self.disguise, sink),
            token => sink(token),
        };
        if find_markers {
            self.markers.split(text, &self.disguise, &mut find_content)
        } else {
            find_content(Fragment::Text(text))
        }
    }

    pub(super) fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let (mut escaped, mut done) = (String::new(), 0);
        let cut_off = self.markers.cut_off_starts(text);
        let mut whole = self.markers.next_start(text, 0);
        while let Some(start) = whole.into_iter().chain(cut_off.iter().copied().find(|&start| start >= done)).min() {
            let second = text.ceil_char_boundary(start + 1);
            escaped.extend([&text[done..second], &self.disguise]);
            done = second;
            // Searching again from the spelling's second character catches those that overlap it.
            whole = self.markers.next_start(text, done);
        }
        if done == 0 { Cow::Borrowed(text) } else { Cow::Owned(escaped + &text[done..]) }
    }

    pub(super) fn unescape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if text.contains(&self.disguise) { Cow::Owned(text.replace(&self.disguise, "")) } else { Cow::Borrowed(text) }
    }
}

/// Whether a user-defined token is part of the chat format: a tag with a bar or a role in its name, or one that the
/// template writes. That leaves out such tokens as Gemma's `<table>`.
fn marks_turn(text: &str, template: &str) -> bool {
    let name = text.trim_matches(['<', '>', '[', ']', '/']).to_lowercase();
    let names_role = name.split(['_', '-']).any(|word| ROLE_WORDS.contains(&word));
    is_tag(text)
        && !CONTENT_TAGS.contains(&&*name)
        && (text.contains(['|', '｜']) || names_role || template.contains(text))
}

struct Special {
    text: String,
    token: Token,
    /// Phi-3's rule: whitespace after the token is dropped.
    eats_whitespace: bool,
}

/// A set of special tokens to search for. Where several start at one place, the longest wins.
struct Spellings {
    /// Sorted by text.
    specials: Vec<Special>,
    searcher: AhoCorasick,
    longest: usize,
}

impl Spellings {
    fn new(mut specials: Vec<Special>) -> Result<Spellings, TokenizerError> {
        specials.retain(|special| !special.text.is_empty());
        specials.sort_by(|a, b| a.text.cmp(&b.text));
        let texts = specials.iter().map(|special| &special.text);
        let longest = texts.clone().map(String::len).max().unwrap_or(0);
        let searcher = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(texts);
        let searcher = searcher.map_err(|error| TokenizerError::Damaged(error.to_string()))?;
        Ok(Spellings { specials, searcher, longest })
    }

    fn split(&self, text: &str, disguise: &str, sink: &mut Sink) -> Result<(), AtLeast> {
        let mut done = 0;
        let mut from = 0;
        while let Some(found) = self.searcher.find(Input::new(text).range(from..)) {
            from = found.end();
            // A spelling of one character has its disguise after it, not inside.
            if text[from..].starts_with(disguise) {
                continue;
            }
            let special = &self.specials[found.pattern()];
            if done < found.start() {
                sink(Fragment::Text(&text[done..found.start()]))?;
            }
            sink(Fragment::Token(special.token))?;
            if special.eats_whitespace {
                from = text.len() - text[from..].trim_start().len();
            }
            done = from;
        }
        if done < text.len() { sink(Fragment::Text(&text[done..])) } else { Ok(()) }
    }

    fn next_start(&self, text: &str, from: usize) -> Option<usize> {
        self.searcher.find(Input::new(text).range(from..)).map(|found| found.start())
    }

    /// Where spellings start that the end of the text cuts off, and that text put after it could finish.
    fn cut_off_starts(&self, text: &str) -> Vec<usize> {
        let text = text.trim_end_matches(|c: char| c.is_whitespace() || c.is_control());
        let starts_spelling = |tail: &str| {
            let next = self.specials.partition_point(|special| special.text.as_str() < tail);
            self.specials.get(next).is_some_and(|special| special.text.starts_with(tail))
        };
        let starts = text.len().saturating_sub(self.longest)..text.len();
        starts.filter(|&start| text.get(start..).is_some_and(starts_spelling)).collect()
    }
}
