//! DRY, which penalises a token by the length of the repetition that it would extend.

use std::collections::HashMap;

use candor_models::Token;

use super::sampling::Sampling;

/// The text of a token.
pub(super) type Pieces<'a> = &'a dyn Fn(Token) -> &'a [u8];

/// What to take off the logits of the tokens that may follow `history`.
pub(super) fn penalties(settings: &Sampling, history: &[Token], piece: Pieces) -> HashMap<Token, f32> {
    let latest_first = Vec::from_iter(history.iter().rev().take(settings.dry_penalty_last_n).copied());
    let breakers =
        Vec::from_iter(settings.dry_sequence_breakers.iter().map(String::as_bytes).filter(|text| !text.is_empty()));
    let matched = match_lengths(&latest_first);
    let longest = unbroken(&latest_first[..matched.iter().copied().max().unwrap_or(0)], &breakers, piece);
    // llama-server takes a base below 1 for none given.
    let base = if settings.dry_base < 1.0 { Sampling::default().dry_base } else { settings.dry_base };
    let mut penalties = HashMap::new();
    for (&follower, &length) in latest_first.iter().zip(matched.iter().skip(1)) {
        if let Some(excess) = length.min(longest).checked_sub(settings.dry_allowed_length) {
            let penalty: &mut f32 = penalties.entry(follower).or_default();
            *penalty = penalty.max((settings.dry_multiplier * base.powf(excess as f32)).min(f32::MAX));
        }
    }
    penalties.retain(|token, _| unbroken(&[*token], &breakers, piece) == 1);
    penalties
}

/// For each place but the first, how many tokens from there are the same as from the start. This is the Z algorithm.
fn match_lengths(tokens: &[Token]) -> Vec<usize> {
    let (mut lengths, mut start, mut end) = (vec![0; tokens.len()], 0, 0);
    for at in 1..tokens.len() {
        let known = if at < end { lengths[at - start].min(end - at) } else { 0 };
        lengths[at] = known + tokens[at + known..].iter().zip(&tokens[known..]).take_while(|(a, b)| a == b).count();
        if at + lengths[at] > end {
            (start, end) = (at, at + lengths[at]);
        }
    }
    lengths
}

/// How many of the latest tokens come after the end of the last breaker.
fn unbroken(latest_first: &[Token], breakers: &[&[u8]], piece: Pieces) -> usize {
    let (mut text, mut starts) = (Vec::new(), Vec::new());
    for &token in latest_first.iter().rev() {
        starts.push(text.len());
        text.extend_from_slice(piece(token));
    }
    let end = (1..=text.len()).rev().find(|&end| breakers.iter().any(|breaker| text[..end].ends_with(breaker)));
    starts.len() - starts.partition_point(|&start| start < end.unwrap_or(0))
}

#[test]
fn a_penalty_grows_with_the_repetition_up_to_a_breaker() {
    let settings = Sampling {
        dry_multiplier: 0.5,
        dry_base: 2.0,
        dry_sequence_breakers: [":".into(), "--".into()].into(),
        ..Sampling::default()
    };
    let bytes: Vec<u8> = (0..=u8::MAX).collect();
    let found = |settings: &Sampling, text: &str| {
        let history = Vec::from_iter(text.bytes().map(Token::from));
        let penalties = penalties(settings, &history, &|token| &bytes[token as usize..][..1]);
        let mut found = Vec::from_iter(penalties.into_iter().map(|(token, penalty)| (token as u8 as char, penalty)));
        found.sort_by_key(|(letter, _)| *letter);
        found
    };
    assert_eq!(found(&settings, "abcdX cdY dZ abcd"), [('X', 2.0), ('Y', 0.5)]);
    assert_eq!(found(&settings, "aaaaaa"), [('a', 4.0)]);
    assert_eq!(found(&settings, "a:bcdX a:bcd"), [('X', 1.0)]);
    assert_eq!(found(&settings, "a--cdX a--cd"), [('X', 0.5)]);
    assert_eq!(found(&settings, "abc: abc"), []);
    assert_eq!(found(&Sampling { dry_penalty_last_n: 8, ..settings }, "abcdX abcd"), [('X', 0.5)]);
}
