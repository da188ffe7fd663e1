//! Where each token begins in a reply's text, in code points, because that is how Python's clients index it.

use candor_models::Token;
use candor_models::tokenizer::Tokenizer;

use crate::output::Utf8Decoder;

/// The offset of each of a prompt's tokens in its text. One that begins inside a character is placed at it.
pub(super) fn in_prompt(tokenizer: &Tokenizer, tokens: &[Token], text: &str) -> Vec<usize> {
    let is_added_bos = |index, token| {
        index == 0 && Some(token) == tokenizer.bos() && !text.as_bytes().starts_with(tokenizer.spelling(token))
    };
    let spell = |(index, &token)| if is_added_bos(index, token) { &[][..] } else { tokenizer.spelling(token) };
    align(tokens.iter().enumerate().map(spell), text)
}

/// Tokens do not spell their text exactly: SentencePiece adds spaces and reads `▁` as one, and some vocabularies
/// swallow the white space after a control token.
fn align<'a>(spellings: impl Iterator<Item = &'a [u8]>, text: &str) -> Vec<usize> {
    let mut rest = text.chars().peekable();
    let mut characters = Utf8Decoder::default();
    let mut position = 0;
    let place = |spelling| {
        let start = position;
        for character in characters.push(spelling).chars() {
            while character != ' ' && rest.next_if(|&next| next != character && next.is_whitespace()).is_some() {
                position += 1;
            }
            position += usize::from(rest.next_if(|&next| character != ' ' || matches!(next, ' ' | '▁')).is_some());
        }
        start
    };
    spellings.map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(spellings: &[&[u8]], text: &str) -> Vec<usize> {
        align(spellings.iter().copied(), text)
    }

    #[test]
    fn counts_code_points() {
        assert_eq!(offsets(&[b"a\xf0", b"\x9f\x98", b"\xb8b", b"\xc3\xa9", b"c"], "a😸béc"), [0, 1, 1, 3, 4]);
        assert_eq!(offsets(&[b"\xff", b"\xc3", b"a", b"b"], "\u{fffd}\u{fffd}ab"), [0, 1, 1, 3]);
    }

    #[test]
    fn follows_the_text_where_tokens_differ_from_it() {
        assert_eq!(offsets(&[b"", b" Hi", b" you", b"</s>", b" ok", b"!"], "Hi▁you</s>ok!"), [0, 0, 2, 6, 10, 12]);
        assert_eq!(offsets(&[b"<|end|>", b" a", b"b"], "<|end|>\n\nab"), [0, 7, 10]);
    }
}
