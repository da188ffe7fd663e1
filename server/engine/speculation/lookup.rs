//! Guesses how a sequence goes on from what followed similar tokens earlier in it.
//!
//! It keeps no index. One pass over the tokens for each step is little beside attention's pass over their keys.

use candor_models::Token;

use super::acceptance::{Evidence, Guess};

/// A longer match says no more.
const LONGEST_MATCH: usize = 16;
/// The most tokens, here or there, of an edit that a match is followed across.
const LONGEST_EDIT: usize = 3;
/// The earlier places that vote on each token.
const VOTERS: usize = 8;
/// A token with less than this share of the votes is contested.
const CLEAR_SHARE: f32 = 0.8;

/// An earlier place that ends as the sequence does.
#[derive(Clone, Copy)]
struct Place {
    matched: usize,
    /// The position of the token that followed.
    next: usize,
}

fn common_suffix(a: &[Token], b: &[Token]) -> usize {
    a.iter().rev().zip(b.iter().rev()).take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
}

/// How many last tokens are the same, and half of those before an edit. That finds the place in a file again right
/// after a renamed word, and the same field of a list's last entry.
fn similarity(earlier: &[Token], tokens: &[Token]) -> usize {
    let run = common_suffix(earlier, tokens);
    let ends = |length: usize| (0..=LONGEST_EDIT).filter_map(move |edit| length.checked_sub(run + edit));
    // A place just before the end would match the sequence with itself.
    let edits = ends(earlier.len())
        .flat_map(|there| ends(tokens.len()).filter(move |here| *here != there).map(move |here| (there, here)));
    let resumed = edits.map(|(there, here)| common_suffix(&earlier[..there], &tokens[..here]));
    if run == LONGEST_MATCH { run } else { LONGEST_MATCH.min(run + resumed.max().unwrap_or(0) / 2) }
}

/// The best places, and among equals the latest.
fn places(tokens: &[Token]) -> Vec<Place> {
    let (mut best, Some((last, earlier))) = (Vec::<Place>::new(), tokens.split_last()) else { return Vec::new() };
    let mut end = earlier.len();
    while let Some(at) = earlier[..end].iter().rposition(|token| token == last) {
        let place = Place { matched: similarity(&tokens[..=at], tokens), next: at + 1 };
        best.insert(best.partition_point(|other| other.matched >= place.matched), place);
        best.truncate(VOTERS);
        end = if best.get(VOTERS - 1).is_some_and(|worst| worst.matched == LONGEST_MATCH) { 0 } else { at };
    }
    best
}

/// Up to `most` tokens to follow `tokens`.
pub(super) fn guesses(tokens: &[Token], most: usize) -> Vec<Guess> {
    let (mut voters, mut guesses) = (places(tokens), Vec::<Guess>::new());
    while guesses.len() < most && !voters.is_empty() {
        // A short period runs on into the guesses themselves.
        let next =
            |place: &Place| tokens.get(place.next).copied().unwrap_or_else(|| guesses[place.next - tokens.len()].token);
        let weight = |place: &Place| 3f32.powi(place.matched.min(LONGEST_MATCH) as i32);
        let votes = |token: Token| voters.iter().filter(|place| next(place) == token).map(weight).sum::<f32>();
        let token =
            voters.iter().rev().map(next).max_by(|a, b| votes(*a).total_cmp(&votes(*b))).expect("there is a voter");
        let is_contested = votes(token) < CLEAR_SHARE * voters.iter().map(weight).sum::<f32>();
        voters.retain(|place| next(place) == token);
        guesses.push(Guess { token, evidence: Evidence::Lookup { matched: voters[0].matched, is_contested } });
        voters.iter_mut().for_each(|place| *place = Place { matched: place.matched + 1, next: place.next + 1 });
    }
    guesses
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(text: &str, most: usize) -> String {
        let tokens = Vec::from_iter(text.chars().map(Token::from));
        guesses(&tokens, most).iter().map(|guess| char::from(guess.token as u8)).collect()
    }

    #[test]
    fn the_longest_match_is_followed_and_among_equals_the_latest() {
        assert_eq!(after("xabc1 ybc2 zabc", 2), "1 ");
        assert_eq!(after("1a5 2a6 3a", 1), "6");
        assert_eq!((after("abc", 4), after("a", 4), after("", 4)), Default::default());
    }

    #[test]
    fn a_short_period_is_repeated() {
        assert_eq!(after("xabab", 5), "ababa");
        assert_eq!(after(&"a".repeat(100_000), 3), "aaa");
    }

    #[test]
    fn the_place_is_found_again_after_an_edit() {
        assert_eq!(after("return OLD;right, first;wrong, second;wrong. return N;", 5), "right");
        assert_eq!(after("quite a long text, xy-z; xy-a-", 1), "z");
    }
}
