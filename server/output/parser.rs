//! Takes a reply apart as it arrives. The result does not depend on where the text was cut into pieces.
//!
//! Text is held back while it may be the beginning of a marker. A tool call is held until it is whole, because only
//! then is it known to be one, unless it is long and may be streamed.

use std::mem;
use std::sync::Arc;

use super::call::{self, Call, CallError, Evidence, LONGEST_PIECE, Reading};
use super::delta::{Delta, ParseWarning};
use super::sent::SentCalls;
use super::syntax::{Bare, Calls, EMPTY_THOUGHT, Reasoning, THOUGHT, UNTAGGED, harmony};
use super::trimmer::Trimmer;
use super::{OutputFormat, Start};

/// A call is streamed once its arguments have so many bytes. A shorter one that goes wrong can still be given as text.
const STREAMED_BYTES: usize = 64;
/// The times that a held text is read, at most, for each of its bytes.
const LOOKS: usize = 256;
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
    Block(Block),
    /// In the reasoning, which `close` ends, the held text begins with the marker of a block.
    Draft {
        syntax: &'static Calls,
        close: &'static str,
    },
}

/// The held text begins with a block of calls, which does not end within the first `searched` bytes.
#[derive(Clone, Copy, Debug)]
struct Block {
    syntax: &'static Calls,
    evidence: Evidence,
    searched: usize,
}

impl Block {
    fn of(syntax: &'static Calls, evidence: Evidence) -> State {
        State::Block(Block { syntax, evidence, searched: 0 })
    }
}

pub(crate) struct Parser {
    format: Arc<OutputFormat>,
    reasoning_syntax: Option<Reasoning>,
    state: State,
    held: String,
    reasoning: Trimmer,
    text: Trimmer,
    /// How long the held text was when it was last read ahead of its end.
    looked_at: usize,
    sent: SentCalls,
    warnings: Vec<ParseWarning>,
}

impl Parser {
    pub(crate) fn new(format: Arc<OutputFormat>) -> Parser {
        Parser::with_reasoning(format.options.inline_reasoning, format)
    }

    pub(super) fn with_reasoning(is_inline: bool, format: Arc<OutputFormat>) -> Parser {
        // Harmony's calls are found by their headers, so with tools those are read whatever the request says.
        let reasoning_syntax = format
            .syntax
            .reasoning
            .filter(|&syntax| !is_inline || (syntax == Reasoning::Channels && format.calls().is_some()));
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
            looked_at: 0,
            sent: SentCalls::default(),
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
        if self.sent.count == 0 && !self.text.is_before_first_word() {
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
            State::Block(block) => self.block(block, over, delta),
            State::Draft { syntax, close } => self.draft(syntax, close, over, delta),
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
            return Some(Block::of(syntax, Evidence::Marked));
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
        let calls = self.format.calls().filter(|_| self.sent.count == 0 && !self.text.begun);
        let (ends, next): (&[&str], _) = match (self.reasoning_syntax, calls) {
            (Some(Reasoning::Tags([_, close])), Some(syntax)) => (&[close, syntax.open], State::Answer),
            (Some(Reasoning::Tags([_, close])), None) => (&[close], State::Answer),
            _ => (&NEXT_HEADER, State::Header { analysis: false }),
        };
        let (length, end) = scan(&self.held, ends, over);
        self.reasoning.pass(self.held.drain(..length).as_str(), &mut delta.reasoning);
        if let Some(syntax) = calls.filter(|syntax| end == Some(syntax.open)) {
            return Some(State::Draft { syntax, close: ends[0] });
        }
        self.skip(end?);
        self.text.trims_start = true;
        Some(next)
    }

    fn answer(&mut self, over: bool) -> Option<State> {
        let (syntax, starts) = match self.format.calls() {
            Some(syntax) if syntax.bare == Bare::Leading => (syntax, &["{"][..]),
            // Under a grammar, a call has its markers, and what has none is the answer.
            Some(_) if !self.format.needs_grammar() && self.format.start != Start::Text => (&UNTAGGED, UNTAGGED.signs),
            _ => return Some(State::Text),
        };
        Some(self.first_word(starts, over)?.map_or(State::Text, |_| Block::of(syntax, Evidence::Guessed)))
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
            Some(syntax) if !channels => {
                Block::of(syntax, if marker == syntax.open { Evidence::Marked } else { Evidence::Bare })
            }
            _ => State::Header { analysis: false },
        })
    }

    /// Tries to read the block at each closing marker, since one may be part of an argument, and then at the end.
    fn block(&mut self, block: Block, over: bool, delta: &mut Delta) -> Option<State> {
        let Block { syntax, evidence, searched } = block;
        let (distance, close) = match syntax.close {
            "" => (0, None),
            close => scan(&self.held[searched..], &[close], over),
        };
        if close.is_none() && !over {
            self.state = State::Block(Block { searched: searched + distance, ..block });
            return self.look_ahead(block, delta);
        }
        let end = close.map_or(self.held.len(), |close| searched + distance + close.len());
        let reading = call::read(&self.held[..end], evidence, syntax, &self.format);
        if reading.error == Some(CallError::Unfinished) && close.is_some() {
            return Some(State::Block(Block { searched: end, ..block }));
        }
        let (length, is_call) = (end - reading.rest.len(), reading.error.is_none() && self.format.calls().is_some());
        let Reading { calls, is_repaired, .. } = reading;
        if is_call {
            self.add(calls, is_repaired || syntax.name.is_empty(), delta);
            self.held.drain(..length);
        } else if self.sent.has_begun_block() {
            self.sent.send(calls, self.most_calls(), delta);
            self.warn(ParseWarning::BrokenCall);
            self.held.drain(..end);
        } else if evidence == Evidence::Guessed {
            self.warnings.extend((!calls.is_empty()).then_some(ParseWarning::MalformedCall));
        } else {
            self.warn(ParseWarning::MalformedCall);
            self.text.pass(self.held.drain(..end).as_str(), &mut delta.text);
        }
        self.sent.end_block();
        self.looked_at = 0;
        Some(State::Text)
    }

    /// Streams the arguments of an unfinished block once they are long, and lets go of an answer that is no call.
    fn look_ahead(&mut self, Block { syntax, evidence, .. }: Block, delta: &mut Delta) -> Option<State> {
        let streams = self.format.options.streams_calls;
        if !((streams || evidence == Evidence::Guessed) && self.has_grown()) {
            return None;
        }
        let reading = call::read(&self.held, evidence, syntax, &self.format);
        if evidence == Evidence::Guessed && reading.calls.is_empty() && reading.has_failed() {
            self.looked_at = 0;
            return Some(State::Text);
        }
        let is_begun = |call: &Call| call.arguments.starts_with('{') && self.format.tool(&call.name).is_some();
        let calls = Vec::from_iter(reading.calls.into_iter().take_while(is_begun));
        if streams && calls.iter().any(|call| call.arguments.len() >= STREAMED_BYTES) {
            self.sent.send(calls, self.most_calls(), delta);
        }
        None
    }

    /// Calls that end the reasoning, and the reply with it, are meant. Any others are only thought about.
    fn draft(&mut self, syntax: &'static Calls, close: &str, over: bool, delta: &mut Delta) -> Option<State> {
        if !(over || self.has_grown()) {
            return None;
        }
        let (mut calls, mut rest, mut has_failed) = (Vec::new(), &*self.held, None);
        while has_failed.is_none() && rest.starts_with(syntax.open) {
            let reading = call::read(rest, Evidence::Drafted, syntax, &self.format);
            (rest, has_failed) = (reading.rest.trim_start(), reading.error.map(|_| reading.has_failed()));
            calls.extend(reading.calls);
        }
        let after = rest.strip_prefix(close).unwrap_or(rest).trim_start();
        if over && has_failed.is_none() && after.is_empty() {
            self.add(calls, true, delta);
            self.held.clear();
            return Some(State::Text);
        }
        if !(over || has_failed.unwrap_or(after.len() > LONGEST_PIECE)) {
            return None;
        }
        self.reasoning.pass(self.held.drain(..syntax.open.len()).as_str(), &mut delta.reasoning);
        self.looked_at = 0;
        Some(State::Reasoning)
    }

    /// Whether the held text is worth reading again. As it is read from its start, that takes more of it each time.
    fn has_grown(&mut self) -> bool {
        let has_grown = self.held.len() > self.looked_at + self.looked_at / LOOKS;
        self.looked_at = if has_grown { self.held.len() } else { self.looked_at };
        has_grown
    }

    fn most_calls(&self) -> usize {
        if self.format.options.single_call { 1 } else { usize::MAX }
    }

    fn add(&mut self, calls: Vec<Call>, is_repaired: bool, delta: &mut Delta) {
        self.text.trims_start = true;
        let is_whole = self.sent.send(calls, self.most_calls(), delta);
        let warnings = [
            (!is_whole, ParseWarning::BrokenCall),
            (is_repaired, ParseWarning::RepairedCall),
            (self.sent.count > self.most_calls(), ParseWarning::ExtraCalls),
        ];
        warnings.into_iter().filter(|(holds, _)| *holds).for_each(|(_, warning)| self.warn(warning));
    }

    fn warn(&mut self, warning: ParseWarning) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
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
