//! Plants facts in a prompt and asks for them: to find the window of a server whose counts are of no use, and to show
//! how much of a window the model can use.

use std::cell::Cell;

use serde::Serialize;

use super::Result;
use super::chat::{ChatClient, Outcome};
use super::search::{Ruler, Search, filler};
use super::window::{Fate, MeasuredWindow, Method};

/// In per cent of the prompt, each with the door that its fact is about.
const DEPTHS: [(usize, &str); 5] = [(0, "red"), (25, "blue"), (50, "green"), (75, "white"), (100, "black")];
const ANSWER_TOKENS: usize = 48;
const REASONING_TOKENS: usize = 2048;
/// About what the facts and the question come to, in words of filler.
const FRAME_WORDS: usize = 48;
/// How often a limit must show itself again, from both sides, to be taken for the server's.
const REPEATS: usize = 3;

/// A code is planted once, and is too long to guess.
fn code() -> String {
    rand::random_range(10_000..100_000).to_string()
}

fn fact(door: &str, code: &str) -> String {
    format!(" The code of the {door} door is {code}.")
}

fn question(door: &str) -> String {
    format!("What is the code of the {door} door?")
}

struct Examiner<'a> {
    chat: &'a ChatClient<'a>,
    /// It grows for a model that reasons.
    max_tokens: Cell<usize>,
}

impl<'a> Examiner<'a> {
    fn new(chat: &'a ChatClient<'a>) -> Examiner<'a> {
        Examiner { chat, max_tokens: Cell::new(ANSWER_TOKENS) }
    }

    fn ask(&self, turns: &[String]) -> Result<Outcome> {
        let outcome = self.chat.ask(turns, self.max_tokens.get())?;
        let needs_more = outcome.as_ref().is_ok_and(|completion| completion.ran_out_while_reasoning);
        if needs_more && self.max_tokens.replace(REASONING_TOKENS) < REASONING_TOKENS {
            self.ask(turns)
        } else {
            Ok(outcome)
        }
    }

    /// What became of a chat of so many words, or None if it was whole. Servers drop a chat's start, its middle or a
    /// message's end, so there is a fact in each. One in the last message shows whether the model can answer at all.
    fn fate(&self, words: usize, ruler: Ruler) -> Result<Option<(Fate, bool)>> {
        self.chat.progress.step(format!("asking for facts in about {} tokens", ruler.tokens(words)));
        let ([codes @ .., control], doors) = ([(); 4].map(|()| code()), ["red", "blue", "white"]);
        let facts = Vec::from_iter(doors.iter().zip(&codes).map(|(door, code)| fact(door, code)));
        let long = facts.join(&filler(words.saturating_sub(FRAME_WORDS) / 2));
        let recalls = |door, code: &str, more: String| -> Result<Option<Fate>> {
            Ok(match self.ask(&[long.clone(), "Yes.".to_owned(), more + &question(door)])? {
                Err(_) => Some(Fate::Error),
                Ok(completion) if completion.admits_loss => Some(Fate::Reported),
                Ok(completion) => (!completion.text.contains(code)).then_some(Fate::Forgotten),
            })
        };
        let mut answers = doors.iter().zip(&codes).map(|(door, code)| recalls(*door, code, String::new()));
        let lost = answers.find_map(Result::transpose).transpose()?;
        let is_sure =
            lost != Some(Fate::Forgotten) || recalls("green", &control, fact("green", &control) + " ")?.is_none();
        Ok(lost.map(|fate| (fate, is_sure)))
    }
}

/// Without a `counted` ruler, a word is taken for a token.
pub(super) fn measure(
    chat: &ChatClient,
    counted: Option<Ruler>,
    ceiling: usize,
    likely: &[usize],
) -> Result<MeasuredWindow> {
    let (examiner, words) = (Examiner::new(chat), 2 * FRAME_WORDS);
    let ruler = counted.unwrap_or(Ruler { words, tokens: words, tokens_per_word: 1.0 });
    let at = |words| Ruler { words, tokens: ruler.tokens(words), ..ruler };
    if examiner.fate(words, ruler)?.is_some() {
        let counts = if counted.is_some() { "go past the window that it claims" } else { "are missing or false" };
        return Err(format!(
            "the window cannot be measured: the server's counts of tokens {counts}, and the model does not recall a \
             fact even from a short chat. Try a more capable --model, or read the server's log with --log"
        ));
    }
    let (mut search, mut long_chat, mut is_certain) = (Search::new(at(words), ceiling, false, likely), None, true);
    while let Some(words) = search.next() {
        match examiner.fate(words, ruler)? {
            None => search.ruler = at(words),
            Some((fate, is_sure)) => (search.too_long, long_chat, is_certain) = (Some(words), Some(fate), is_sure),
        }
    }
    // A server's limit is sharp, where a model's recall fades.
    if let Some(too_long) = search.too_long.filter(|_| long_chat == Some(Fate::Forgotten)) {
        let whole = search.ruler.words;
        let trials = [(whole, true), (too_long, false), (whole * 3 / 4, true), (too_long * 5 / 4, false)];
        for (words, is_whole) in trials.repeat(REPEATS) {
            is_certain = is_certain && examiner.fate(words, ruler)?.is_none() == is_whole;
        }
    }
    let (measured, too_long) = (search.ruler.tokens, search.too_long.map(|words| ruler.tokens(words)));
    let (method, is_counted) = (Method::Recall, counted.is_some());
    // A word may be four tokens, and the server may add many of its own.
    let least_share = if is_counted { 0.75 } else { 0.125 };
    Ok(MeasuredWindow {
        measured,
        too_long,
        long_chat,
        long_message: None,
        method,
        is_certain,
        is_counted,
        least_share,
        ruler,
    })
}

#[derive(Serialize)]
pub(crate) struct RecallGrid {
    /// In per cent of the prompt.
    pub(super) depths: [usize; DEPTHS.len()],
    pub(super) rows: Vec<RecallRow>,
}

#[derive(Serialize)]
pub(super) struct RecallRow {
    pub tokens: usize,
    /// For each depth. None where the server refused the prompt.
    pub found: Vec<Option<bool>>,
}

/// Each length has one text with a fact at every depth, so that its questions share a prefix.
pub(crate) fn grid(chat: &ChatClient, window: &MeasuredWindow) -> Result<RecallGrid> {
    let (examiner, ruler, mut rows) = (Examiner::new(chat), window.ruler, Vec::new());
    let beyond = window.long_message.or(window.long_chat).filter(|fate| *fate > Fate::Error).map(|_| 12);
    for eighths in [1, 2, 4, 8].into_iter().chain(beyond) {
        // The longest that fits leaves room for the answer, and for facts that take more tokens than filler does.
        let room = window
            .measured
            .saturating_sub(examiner.max_tokens.get() + (FRAME_WORDS as f64 * ruler.tokens_per_word) as usize);
        let tokens = Some(window.measured * eighths / 8).filter(|_| eighths != 8).unwrap_or(room);
        let Some(words) = ruler.words(tokens).checked_sub(FRAME_WORDS) else { continue };
        let codes = DEPTHS.map(|_| code());
        let facts = Vec::from_iter(DEPTHS.iter().zip(&codes).map(|((_, door), code)| fact(door, code)));
        let text = facts.join(&filler(words / (DEPTHS.len() - 1)));
        let recalled = |(&(depth, door), code): (&(usize, &str), &String)| {
            chat.progress.step(format!("asking for the fact at {depth}% of {tokens} tokens"));
            let outcome = examiner.ask(&[format!("{}\n\n{}", text.trim_start(), question(door))])?;
            Ok(outcome.ok().map(|completion| completion.text.contains(code)))
        };
        rows.push(RecallRow { tokens, found: DEPTHS.iter().zip(&codes).map(recalled).collect::<Result<_>>()? });
    }
    Ok(RecallGrid { depths: DEPTHS.map(|(depth, _)| depth), rows })
}
