//! JSON strings whose length has a high bound, as a series of short lexemes.
//!
//! A lexer that counts needs new states for each character, about 2 KB of them. So it counts only a chunk, and the
//! parser counts the chunks.

use super::json_string::ANY;
use super::lark::{Lark, repeated};

/// A string's first chunk, which most strings end inside, and each later one.
pub(super) const HEAD_CHARACTERS: u64 = 256;
const CHUNK_CHARACTERS: u64 = 64;

impl Lark {
    /// A JSON string of `least` to `most` characters.
    pub(super) fn long_string(&mut self, least: u64, most: Option<u64>) -> String {
        const QUOTE: &str = r#""\"""#;
        let character = &self.define("CHARACTER", ANY);
        let mut lexeme = |before, least, most, after| {
            self.define("STRING", &format!("{before} {} {after}", repeated(character, least, Some(most))))
        };
        let longest_short = most.unwrap_or(u64::MAX).min(HEAD_CHARACTERS - 1);
        let mut ways = Vec::from_iter((least <= longest_short).then(|| lexeme(QUOTE, least, longest_short, QUOTE)));
        if most.is_none_or(|most| most >= HEAD_CHARACTERS) {
            let head = lexeme(QUOTE, HEAD_CHARACTERS, HEAD_CHARACTERS, "");
            let chunk = lexeme("", CHUNK_CHARACTERS, CHUNK_CHARACTERS, "");
            for (fewest_chunks, most_chunks, [shortest, longest]) in chunkings(least, most) {
                let (chunks, tail) =
                    (repeated(&chunk, fewest_chunks, most_chunks), lexeme("", shortest, longest, QUOTE));
                ways.push(format!("{head} {chunks} {tail}"));
            }
        }
        self.define("string", &ways.join(" | "))
    }
}

/// The lengths from `least` to `most` that have a head, as ranges of a number of chunks and of a tail's length.
fn chunkings(least: u64, most: Option<u64>) -> Vec<(u64, Option<u64>, [u64; 2])> {
    let split = |length: u64| {
        let rest = length.saturating_sub(HEAD_CHARACTERS);
        (rest / CHUNK_CHARACTERS, rest % CHUNK_CHARACTERS)
    };
    let ((first, shortest), full) = (split(least), CHUNK_CHARACTERS - 1);
    match most.map(split) {
        None => vec![(first, Some(first), [shortest, full]), (first + 1, None, [0, full])],
        Some((last, longest)) if last == first => vec![(first, Some(first), [shortest, longest])],
        Some((last, longest)) => {
            let between = (last > first + 1).then_some((first + 1, Some(last - 1), [0, full]));
            [(first, Some(first), [shortest, full]), (last, Some(last), [0, longest])]
                .into_iter()
                .chain(between)
                .collect()
        }
    }
}
