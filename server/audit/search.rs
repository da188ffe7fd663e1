//! Which length to try next, in the search for the longest prompt that is served whole.
//!
//! Lengths rise, so that each prompt finds the one before in the server's cache. One that is too long may empty that
//! cache, so likely windows are tried from just below and then from just above, and bisection is the last resort.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rand::seq::SliceRandom;

/// The search ends when the bounds are this close.
pub(super) const PRECISION: f64 = 0.02;

/// Words that are three letters long and a single token in any vocabulary, so that tokens grow evenly with words.
pub(super) const FILLER: [&str; 8] = [" the", " old", " man", " and", " his", " dog", " had", " one"];

pub(super) fn filler(words: usize) -> String {
    FILLER.into_iter().cycle().take(words).collect()
}

/// Filler that no earlier prompt shares, even once a server has cut its opening off.
pub(super) fn fresh_text(words: usize) -> String {
    let mut order = FILLER;
    order.shuffle(&mut rand::rng());
    fresh_opening() + &String::from_iter(order.into_iter().cycle().take(words))
}

/// Text of a fixed number of tokens that no earlier prompt began with. The digit that changes most comes first.
pub(super) fn fresh_opening() -> String {
    static COUNT: LazyLock<AtomicU32> = LazyLock::new(|| rand::random_range(0..1_000_000).into());
    let number = COUNT.fetch_add(1, Ordering::Relaxed);
    (0..6).fold("Note".to_owned(), |text, place| format!("{text} {}", number / 10u32.pow(place) % 10)) + ":"
}

/// Converts between a prompt's words of filler and its tokens.
#[derive(Clone, Copy)]
pub(super) struct Ruler {
    /// A prompt whose length is known.
    pub words: usize,
    pub tokens: usize,
    pub tokens_per_word: f64,
}

impl Ruler {
    pub fn tokens(self, words: usize) -> usize {
        (self.tokens as f64 + (words as f64 - self.words as f64) * self.tokens_per_word).round() as usize
    }

    /// The most words that are no more than these tokens.
    pub fn words(self, tokens: usize) -> usize {
        (self.words as f64 + (tokens as f64 - self.tokens as f64) / self.tokens_per_word) as usize
    }
}

pub(super) struct Search {
    /// It is set at the longest prompt that was whole.
    pub ruler: Ruler,
    /// The words of the shortest one that was not.
    pub too_long: Option<usize>,
    pub ceiling: usize,
    /// Whether prompts share a prefix, which makes one more that is whole cheap.
    shares_prefix: bool,
    likely: BTreeSet<usize>,
}

impl Search {
    pub fn new(ruler: Ruler, ceiling: usize, shares_prefix: bool, likely: &[usize]) -> Search {
        let likely = (8..32).map(|power| 1 << power).chain(likely.iter().copied()).collect();
        Search { ruler, too_long: None, ceiling, shares_prefix, likely }
    }

    pub fn suspect(&mut self, windows: &[usize]) {
        self.likely.extend(windows.iter().filter(|window| **window <= self.ceiling));
    }

    /// The words of the next prompt, which are always between the bounds.
    pub fn next(&self) -> Option<usize> {
        let (ruler, low) = (self.ruler, self.ruler.words);
        let high = self.too_long.unwrap_or(ruler.words(self.ceiling) + 1);
        let is_close = self.too_long.is_some() && ruler.tokens(high) as f64 <= ruler.tokens as f64 * (1.0 + PRECISION);
        if is_close || high <= low + 1 {
            return None;
        }
        let around = |&window: &usize| {
            let below = window.saturating_sub((window / 256).max(4));
            (self.shares_prefix || self.too_long.is_some())
                .then_some(below)
                .into_iter()
                .chain([window + (window / 128).max(8)])
        };
        // A length that is hardly past a bound tells nothing new.
        let least = ruler.tokens + ruler.tokens / 256;
        let is_new = |words: &usize| {
            (low + 1..high).contains(words) && self.too_long.is_none_or(|high| *words < high - high / 256)
        };
        let likely =
            self.likely.iter().flat_map(around).filter(|tokens| *tokens > least).map(|tokens| ruler.words(tokens));
        Some(likely.filter(is_new).min().unwrap_or(if self.too_long.is_some() { low.midpoint(high) } else { high - 1 }))
    }
}

#[test]
fn any_window_is_found_and_a_round_one_with_one_prompt_too_many() {
    for window in (300..200_000).step_by(997).chain([4096, 32768]) {
        for tokens_per_word in [1.0, 4.0] {
            let ruler = Ruler { words: 40, tokens: 250, tokens_per_word };
            let (mut search, mut overflows) = (Search::new(ruler, 1 << 20, true, &[]), 0);
            while let Some(words) = search.next() {
                match ruler.tokens(words) {
                    tokens if tokens < window => search.ruler = Ruler { words, tokens, ..ruler },
                    _ => (search.too_long, overflows) = (Some(words), overflows + 1),
                }
            }
            assert!((0.98 * window as f64..window as f64).contains(&(search.ruler.tokens as f64)), "{window}");
            assert!(overflows <= if window.is_power_of_two() { 1 } else { 7 }, "{window}");
        }
    }
}
