//! Takes a reply apart as it arrives. The result does not depend on where the text was cut into pieces.
//!
//! Text is held back while it may be the beginning of a marker. A tool call is held until it is whole, because only
//! then is it known to be one.

use std::mem;
use std::sync::Arc;

use super::call::{self, Call, CallError};
use super::syntax::{Bare, Calls, EMPTY_THOUGHT, Reasoning, THOUGHT, harmony};
use super::{OutputFormat, Start};

/// What Harmony's headers are made of, apart from a call's recipient.
const HEADER: [&str; 11] = [
    harmony::END,
    harmony::START,
    harmony::CHANNEL,
    harmony::CONSTRAIN,
    harmony::MESSAGE,
    "assistant",
    "analysis",
    "commentary",
    "final",
    "json",
    "JSON",
];
/// What may follow the body of a Harmony message.
const NEXT_HEADER: [&str; 3] = [harmony::END, harmony::START, harmony::CHANNEL];

/// A stretch of a reply, sorted by kind.
#[derive(Debug, Default)]
pub(crate) struct Delta {
    pub(crate) reasoning: String,
    pub(crate) text: String,
    pub(crate) calls: Vec<Call>,
}

impl Delta {
    pub(crate) fn append(&mut self, more: Delta) {
        self.reasoning += &more.reasoning;
        self.text += &more.text;
        self.calls.extend(more.calls);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.text.is_empty() && self.calls.is_empty()
    }
}

/// Something about a reply that the client should be told.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ParseWarning {
    /// What began as a tool call was given as text.
    MalformedCall,
    /// Calls after the first were left out.
    ExtraCalls,
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Before the first word of a turn, which may open the reasoning unless the prompt has.
    Opening {
        tags: [&'static str; 2],
        opened: bool,
    },
    /// In a Harmony header, and whether it has named the channel for reasoning.
    Header {
        analysis: bool,
    },
    Reasoning,
    /// Before the first word of the answer.
    Answer,
    Text,
    /// The held text begins with a block of calls, which does not end within the first `searched` bytes.
    Block {
        syntax: &'static Calls,
        bare: bool,
        searched: usize,
    },
}

pub(crate) struct Parser {
    format: Arc<OutputFormat>,
    reasoning_syntax: Option<Reasoning>,
    state: State,
    held: String,
    reasoning: Trimmer,
    text: Trimmer,
    calls: usize,
    warnings: Vec<ParseWarning>,
}

impl Parser {
    pub(crate) fn new(format: Arc<OutputFormat>) -> Parser {
        // Harmony's calls are found by their headers, so with tools those are read whatever the request says.
        let reasoning_syntax = format.syntax.reasoning.filter(|&syntax| {
            !format.options.inline_reasoning || (syntax == Reasoning::Channels && format.calls().is_some())
        });
        let state = match (reasoning_syntax, format.start) {
            (_, Start::Text) => State::Text,
            (Some(Reasoning::Channels), _) => State::Header { analysis: false },
            (Some(Reasoning::Tags(tags)), start) => State::Opening { tags, opened: start == Start::Reasoning },
            (None, _) => State::Answer,
        };
        Parser {
            reasoning_syntax,
            state,
            held: String::new(),
            reasoning: Trimmer { trims_start: true, holds_end: true, ..Trimmer::default() },
            text: Trimmer {
                trims_start: format.start == Start::Answer,
                holds_end: format.calls().is_some(),
                ..Trimmer::default()
            },
            calls: 0,
            warnings: Vec::new(),
            format,
        }
    }

    /// Adds to `delta` whatever `text` settles.
    pub(crate) fn push(&mut self, text: &str, delta: &mut Delta) {
        self.held += text;
        while self.step(false, delta) {}
    }

    /// Adds what was held back when the reply ended.
    pub(crate) fn finish(&mut self, delta: &mut Delta) {
        while self.step(true, delta) {}
        if self.calls == 0 && !self.text.is_before_first_word() {
            delta.text += &mem::take(&mut self.text.spaces);
        }
    }

    pub(crate) fn warnings(&self) -> &[ParseWarning] {
        &self.warnings
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning | State::Opening { opened: true, .. })
    }

    /// Makes one change of state, or returns false if that takes more text. `over` means that none will come.
    fn step(&mut self, over: bool, delta: &mut Delta) -> bool {
        let next = match self.state {
            State::Opening { tags, opened } => self.opening(tags, opened, over),
            State::Header { analysis } => self.header(analysis, over),
            State::Reasoning => self.reasoning(over, delta),
            State::Answer => self.answer(over),
            State::Text => self.text(over, delta),
            State::Block { syntax, bare, searched } => self.block(syntax, bare, searched, over, delta),
        };
        next.inspect(|&state| self.state = state).is_some()
    }

    fn opening(&mut self, [open, close]: [&'static str; 2], opened: bool, over: bool) -> Option<State> {
        Some(match self.first_word(&[open, close], over)? {
            Some(tag) => {
                self.skip(tag);
                self.text.trims_start = true;
                if tag == open { State::Reasoning } else { State::Answer }
            }
            None if opened => State::Reasoning,
            None => State::Answer,
        })
    }

    /// A header that the end of the reply cuts off is never left, so none of it shows.
    fn header(&mut self, analysis: bool, over: bool) -> Option<State> {
        let body = if analysis { State::Reasoning } else { State::Text };
        if let Some(syntax) = self.format.syntax.calls
            && self.first_word(&[syntax.open], over)?.is_some()
        {
            return Some(State::Block { syntax, bare: false, searched: 0 });
        }
        let Some(word) = self.first_word(&HEADER, false)? else { return Some(body) };
        self.skip(word);
        Some(match word {
            harmony::MESSAGE => body,
            "analysis" | "commentary" | "final" => State::Header { analysis: word == "analysis" },
            _ => self.state,
        })
    }

    fn reasoning(&mut self, over: bool, delta: &mut Delta) -> Option<State> {
        let (ends, next) = match &self.reasoning_syntax {
            Some(Reasoning::Tags([_, close])) => (std::slice::from_ref(close), State::Answer),
            _ => (&NEXT_HEADER[..], State::Header { analysis: false }),
        };
        let (length, end) = scan(&self.held, ends, over);
        self.reasoning.pass(self.held.drain(..length).as_str(), &mut delta.reasoning);
        self.skip(end?);
        self.text.trims_start = true;
        Some(next)
    }

    fn answer(&mut self, over: bool) -> Option<State> {
        match self.format.calls().filter(|syntax| syntax.bare == Bare::Leading) {
            Some(syntax) if self.first_word(&["{"], over)?.is_some() => {
                Some(State::Block { syntax, bare: true, searched: 0 })
            }
            _ => Some(State::Text),
        }
    }

    fn text(&mut self, over: bool, delta: &mut Delta) -> Option<State> {
        let channels = self.format.syntax.reasoning == Some(Reasoning::Channels);
        let thinks_anywhere = self.reasoning_syntax == Some(Reasoning::Tags(THOUGHT));
        let thoughts = [THOUGHT[0], THOUGHT[1], EMPTY_THOUGHT];
        let markers: &[&str] = match self.format.calls() {
            _ if channels && self.reasoning_syntax.is_some() => &NEXT_HEADER,
            Some(syntax) if thinks_anywhere => &[thoughts[0], thoughts[1], thoughts[2], syntax.open],
            None if thinks_anywhere => &thoughts,
            Some(&Calls { open, bare: Bare::At(first), .. }) => &[open, first],
            Some(syntax) => &[syntax.open],
            None => &[],
        };
        let (length, marker) = scan(&self.held, markers, over);
        self.text.pass(self.held.drain(..length).as_str(), &mut delta.text);
        let marker = marker?;
        if thoughts.contains(&marker) {
            self.skip(marker);
            return Some(if marker == THOUGHT[0] { State::Reasoning } else { State::Text });
        }
        Some(match self.format.calls() {
            Some(syntax) if !channels => State::Block { syntax, bare: marker != syntax.open, searched: 0 },
            _ => State::Header { analysis: false },
        })
    }

    /// Tries to read the block at each closing marker, since one may be part of an argument, and then at the end.
    fn block(
        &mut self,
        syntax: &'static Calls,
        bare: bool,
        from: usize,
        over: bool,
        delta: &mut Delta,
    ) -> Option<State> {
        let (distance, close) = match syntax.close {
            "" => (0, None),
            close => scan(&self.held[from..], &[close], over),
        };
        if close.is_none() && !over {
            self.state = State::Block { syntax, bare, searched: from + distance };
            return None;
        }
        let end = close.map_or(self.held.len(), |close| from + distance + close.len());
        let (block, format) = (&self.held[..end], &*self.format);
        // Text that merely begins with JSON may be an answer, so it takes a tool's name to make it a call.
        let may_be_answer = bare && syntax.bare == Bare::Leading;
        let is_meant = |call: &Call| format.calls().is_some() && (!may_be_answer || format.tool(&call.name).is_some());
        match call::read(block, bare, syntax, format) {
            Ok((calls, rest)) if calls.iter().all(is_meant) => {
                self.held.drain(..end - rest.len());
                calls.into_iter().for_each(|call| self.add(call, delta));
            }
            Err(CallError::Unfinished) if close.is_some() => return Some(State::Block { syntax, bare, searched: end }),
            _ => {
                if !may_be_answer || format.tools.iter().any(|tool| block.contains(&format!("\"{}\"", tool.name))) {
                    self.warnings.push(ParseWarning::MalformedCall);
                }
                self.text.pass(self.held.drain(..end).as_str(), &mut delta.text);
            }
        }
        Some(State::Text)
    }

    fn add(&mut self, call: Call, delta: &mut Delta) {
        self.text.trims_start = true;
        self.calls += 1;
        if self.calls > 1 && self.format.options.single_call {
            self.warnings.push(ParseWarning::ExtraCalls);
        } else {
            delta.calls.push(call);
        }
    }

    /// Which of `words`, if any, the held text begins with after whitespace. `None` while that is open.
    fn first_word(&self, words: &[&'static str], over: bool) -> Option<Option<&'static str>> {
        let text = self.held.trim_start();
        let word = words.iter().copied().find(|word| text.starts_with(word));
        (word.is_some() || over || !words.iter().any(|word| word.starts_with(text))).then_some(word)
    }

    /// Drops whitespace and then `word` from the beginning of the held text.
    fn skip(&mut self, word: &str) {
        self.held.drain(..self.held.len() - self.held.trim_start().len() + word.len());
    }
}

/// How much of `text` is certain to come before the first marker, and that marker if it is there in full.
fn scan(text: &str, markers: &[&'static str], over: bool) -> (usize, Option<&'static str>) {
    for (at, _) in text.char_indices() {
        let marker = markers.iter().copied().find(|marker| text[at..].starts_with(marker));
        if marker.is_some() || (!over && markers.iter().any(|marker| marker.starts_with(&text[at..]))) {
            return (at, marker);
        }
    }
    (text.len(), None)
}

/// Passes text on without the whitespace that only sets it apart from markers: at its start, blank lines or a lone
/// space. The first line's indentation is the text's own.
#[derive(Default)]
struct Trimmer {
    trims_start: bool,
    /// Whether whitespace waits in `spaces` until more text shows that it is not the end.
    holds_end: bool,
    begun: bool,
    spaces: String,
}

impl Trimmer {
    fn is_before_first_word(&self) -> bool {
        self.trims_start && !self.begun
    }

    fn pass(&mut self, text: &str, out: &mut String) {
        let waits = self.holds_end || (self.is_before_first_word() && text.trim().is_empty());
        let (words, spaces) = text.split_at(if waits { text.trim_end().len() } else { text.len() });
        if !words.is_empty() {
            let words = mem::take(&mut self.spaces) + words;
            let gap = if self.is_before_first_word() { &words[..words.len() - words.trim_start().len()] } else { "" };
            *out += &words[gap.rfind('\n').map_or(usize::from(gap == " "), |line_break| line_break + 1)..];
            self.begun = true;
        }
        self.spaces += spaces;
    }
}
