//! Measures the window by the server's own count of a prompt's tokens.
//!
//! A probe is a chat of one long message and a short exchange after it. Its length in tokens can be foreseen from
//! shorter ones, so a count that falls short shows that something was dropped, and how much shows what.

use serde::Serialize;

use super::chat::ChatClient;
use super::search::{FILLER, PRECISION, Ruler, Search, filler, fresh_opening, fresh_text};
use super::{Advertisement, Result, recall};

/// The words of the two probes that the ruler is made from.
const SHORT: usize = FILLER.len();
const LONGER: usize = 5 * FILLER.len();
/// A cache of large blocks is not used by short prompts. Up to this length it is cheap to rule out for a short count.
const CACHE_SHOWS_BY: usize = 3000;
/// Where to stop if the server gives no hint of its window.
const USUAL_CEILING: usize = 1 << 21;

/// What becomes of a prompt that is too long, from the least harmful.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fate {
    Error,
    Reported,
    /// The rest are silent. This is known only by what the model cannot recall.
    Forgotten,
    Cut,
    Halved,
    DroppedTurns,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Method {
    Usage,
    Recall,
}

#[derive(Serialize)]
pub(crate) struct MeasuredWindow {
    /// The longest prompt that was served whole.
    #[serde(skip)]
    pub measured: usize,
    /// The shortest that was not. There is none if the ceiling was reached first.
    pub(super) too_long: Option<usize>,
    pub(super) long_chat: Option<Fate>,
    pub(super) long_message: Option<Fate>,
    pub(super) method: Method,
    /// False if the limit may be the model's own.
    pub(super) is_certain: bool,
    /// False if the lengths take a word for a token, since the server's counts are of no use.
    pub(super) is_counted: bool,
    /// How much of the real window `measured` is at least.
    #[serde(skip)]
    pub(super) least_share: f64,
    #[serde(skip)]
    pub(super) ruler: Ruler,
}

/// How a server's count of a prompt is to be read.
#[derive(Clone, Copy, PartialEq)]
enum Counting {
    Whole,
    /// It leaves out the cached tokens, and gives them apart.
    PlusCached,
    /// It leaves them out altogether, so each probe must open differently.
    Uncached,
}

struct Prober<'a> {
    chat: &'a ChatClient<'a>,
    counting: Counting,
    opening: String,
    /// The tokens before every chat, which stay cached whatever it opens with.
    uncounted: usize,
}

/// What came of a probe.
enum Verdict {
    Whole(usize),
    Lost(Loss),
}

struct Loss {
    fate: Fate,
    /// The tokens that the server counted.
    kept: usize,
    /// The windows that the answer hints at.
    hints: Vec<usize>,
}

impl Loss {
    /// Whether a prompt was cut to fit or to half shows only once the window is known.
    fn fate(&self, window: usize) -> Fate {
        if self.fate == Fate::Cut && self.kept < window * 3 / 4 { Fate::Halved } else { self.fate }
    }
}

pub(crate) fn measure(
    chat: &ChatClient,
    server: &Advertisement,
    expected: Option<usize>,
    ceiling: Option<usize>,
) -> Result<MeasuredWindow> {
    let likely = Vec::from_iter([server.advertised, server.trained, expected].into_iter().flatten());
    let usual = [server.advertised, server.trained]
        .into_iter()
        .flatten()
        .max()
        .map(|known| 2 * known.max(expected.unwrap_or(0)));
    let limit = ceiling.or(usual).unwrap_or(USUAL_CEILING);
    let mut prober = Prober { chat, counting: Counting::Whole, opening: fresh_opening(), uncounted: 0 };
    let counted = loop {
        let Some(ruler) = prober.calibrate()? else { break None };
        match prober.search(Search::new(ruler, limit, prober.counting != Counting::Uncached, &likely))? {
            Some(window) => break Some(window),
            None => prober.counting = Counting::Uncached,
        }
    };
    // A count that goes well past what the server claims, and never falls short, may be of the prompt as it was sent.
    let claimed = server.advertised.or(server.trained).unwrap_or(USUAL_CEILING / 2);
    let window = match counted {
        Some(window) if window.measured <= claimed + claimed / 8 || window.long_chat > Some(Fate::Error) => window,
        doubtful => recall::measure(chat, doubtful.map(|window| window.ruler), limit, &likely)?,
    };
    // Refusals say something of length only if the server has not simply stopped working.
    chat.greet().map(|_| window)
}

impl Prober<'_> {
    fn chat_of(&self, words: usize) -> [String; 3] {
        let long =
            if self.counting == Counting::Uncached { fresh_text(words) } else { self.opening.clone() + &filler(words) };
        [long, "Yes.".to_owned(), "Go on.".to_owned()]
    }

    fn count(&self, counted: Option<usize>, cached: usize) -> usize {
        counted
            .map_or(0, |counted| counted + if self.counting == Counting::PlusCached { cached } else { self.uncounted })
    }

    /// None if the server's counts do not follow the prompts.
    fn calibrate(&mut self) -> Result<Option<Ruler>> {
        let ask = |prober: &Prober, words| match prober.chat.ask(&prober.chat_of(words), 1)? {
            Ok(completion) => Ok((completion.counted, completion.cached)),
            Err(refusal) => Err(format!("the server refuses a chat of some {words} words, with {refusal}")),
        };
        if self.counting == Counting::Whole {
            let [first, again] = [ask(self, LONGER)?, ask(self, LONGER)?];
            let sum = |(counted, cached): (Option<usize>, usize)| counted.unwrap_or(0) + cached;
            if again.0 < first.0 {
                self.counting = if sum(again) == sum(first) { Counting::PlusCached } else { Counting::Uncached };
            }
        }
        if self.counting == Counting::Uncached {
            self.uncounted = self.chat.greet()?;
        }
        let [short, tokens] =
            [ask(self, SHORT)?, ask(self, LONGER)?].map(|(counted, cached)| self.count(counted, cached));
        let tokens_per_word = (tokens as f64 - short as f64) / (LONGER - SHORT) as f64;
        let ruler = Ruler { words: LONGER, tokens, tokens_per_word };
        Ok((short > 0 && (0.5..=8.0).contains(&tokens_per_word)).then_some(ruler))
    }

    /// None if counts that fell short have turned out to be the work of the cache.
    fn search(&self, mut search: Search) -> Result<Option<MeasuredWindow>> {
        let (first, mut chats, mut message) = (search.ruler, Vec::new(), None::<Loss>);
        while let Some(words) = search.next() {
            let ruler = search.ruler;
            match self.probe(&self.chat_of(words), ruler, ruler.tokens(words), first.tokens)? {
                Verdict::Whole(tokens) => {
                    let tokens_per_word = ((tokens - first.tokens) as f64 / (words - first.words) as f64).max(0.5);
                    // The rate is taken anew only over a stretch that makes it more exact.
                    let ruler = if words >= 2 * first.words { Ruler { tokens_per_word, ..ruler } } else { ruler };
                    search.ruler = Ruler { words, tokens, ..ruler };
                }
                Verdict::Lost(loss) => {
                    if loss.fate > Fate::Reported && self.is_work_of_cache(ruler, words)? {
                        return Ok(None);
                    }
                    search.suspect(&loss.hints);
                    if search.too_long.replace(words).is_none() {
                        match self.long_message(ruler, words)? {
                            Verdict::Lost(own) => search.suspect(&message.insert(own).hints),
                            Verdict::Whole(_) if loss.fate > Fate::Reported && self.counting != Counting::Uncached => {
                                return Ok(None);
                            }
                            Verdict::Whole(_) => {}
                        }
                    }
                    chats.push(loss);
                }
            }
        }
        let (ruler, method) = (search.ruler, Method::Usage);
        let (measured, too_long) = (ruler.tokens, search.too_long.map(|words| ruler.tokens(words)));
        Ok(Some(MeasuredWindow {
            measured,
            too_long,
            // The first silent loss says most, since a later one may find what is left of it in the cache.
            long_chat: chats
                .iter()
                .find(|loss| loss.fate > Fate::Reported)
                .or(chats.first())
                .map(|loss| loss.fate(measured)),
            long_message: message.map(|loss| loss.fate(measured)),
            method,
            is_certain: true,
            is_counted: true,
            // Tokens that were cached before the audit began may have stayed out of every count.
            least_share: if self.counting == Counting::Uncached { 0.75 } else { 1.0 - PRECISION },
            ruler,
        }))
    }

    /// Whether a chat whose count fell short is counted in full when none of it is cached.
    fn is_work_of_cache(&self, ruler: Ruler, words: usize) -> Result<bool> {
        if self.counting == Counting::Uncached || ruler.tokens > CACHE_SHOWS_BY {
            return Ok(false);
        }
        let fresh = Prober { counting: Counting::Uncached, opening: String::new(), ..*self };
        Ok(matches!(fresh.probe(&fresh.chat_of(words), ruler, ruler.tokens(words), 0)?, Verdict::Whole(_)))
    }

    /// One message that is plainly longer than a chat of these words, with nothing cached.
    fn long_message(&self, ruler: Ruler, words: usize) -> Result<Verdict> {
        // A chat's other turns are taken to be at most so many tokens.
        let (turns, words) = (64, words + words / 8 + 128);
        self.probe(&[fresh_opening() + &filler(words)], ruler, ruler.tokens(words) - turns, 0)
    }

    /// `least` is what a chat that has lost its long message could count at most.
    fn probe(&self, turns: &[String], ruler: Ruler, expected: usize, least: usize) -> Result<Verdict> {
        self.chat.progress.step(format!("trying {expected} tokens"));
        let completion = match self.chat.ask(turns, 1)? {
            Ok(completion) => completion,
            Err(refusal) => {
                let numbers =
                    refusal.split(|c: char| !c.is_ascii_digit()).skip(1).filter_map(|digits| digits.parse().ok());
                return Ok(Verdict::Lost(Loss { fate: Fate::Error, kept: 0, hints: numbers.collect() }));
            }
        };
        let counted = self.count(completion.counted, completion.cached);
        if counted == 0 {
            return Err("the server has stopped counting the tokens of prompts; see its log".to_owned());
        }
        // The ruler is exact near its own mark. An opening may share a few tokens with an earlier one.
        let near = if self.counting == Counting::Uncached { 8 } else { 2 };
        let slack = near + expected.saturating_sub(ruler.tokens) / 16;
        let fate = match counted {
            _ if completion.admits_loss => Fate::Reported,
            // Without growth, a server that cuts to fit would stay within the slack for ever.
            _ if counted + slack >= expected && counted > ruler.tokens => return Ok(Verdict::Whole(counted)),
            _ if counted < least => Fate::DroppedTurns,
            _ => Fate::Cut,
        };
        Ok(Verdict::Lost(Loss { fate, kept: counted, hints: vec![counted, 2 * counted] }))
    }
}
