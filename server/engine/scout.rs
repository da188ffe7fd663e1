//! Looks ahead in a reply's grammar for text that it leaves no choice about.
//!
//! llguidance's own search for such text goes on to its end, which may be megabytes away. This one tries each printable
//! character in turn, and stops after a few.

use candor_models::Token;
use llguidance::Matcher;

/// The most text that is found at once.
const MOST_BYTES: usize = 40;

#[derive(Clone)]
pub(super) struct Scout {
    /// It shares no lexer with the reply's own, whose fuel it therefore cannot use up.
    matcher: Matcher,
    /// What is left of the text that was last found.
    forced: Vec<u8>,
}

impl Scout {
    pub fn new(matcher: &Matcher) -> Scout {
        Scout { matcher: matcher.deep_clone(), forced: Vec::new() }
    }

    /// Moves past the reply's next token. False if the reply has left its grammar. One that has failed stays, and finds
    /// nothing more, as another would only fail again.
    pub fn follows(&mut self, token: Token) -> bool {
        let Ok(vocabulary) = self.matcher.tok_env() else { return true };
        self.forced = self.forced.strip_prefix(vocabulary.tok_trie().token(token)).unwrap_or_default().to_vec();
        matches!(self.matcher.try_consume_tokens(&[token]), Ok(1) | Err(_))
    }

    /// Up to `most` tokens, each the longest that fits.
    pub fn forced_tokens(&mut self, most: usize) -> Vec<Token> {
        let Ok(vocabulary) = self.matcher.tok_env() else { return Vec::new() };
        let (trie, mut spelled) = (vocabulary.tok_trie(), Vec::new());
        while self.forced.len() == spelled.len() && spelled.len() < MOST_BYTES {
            let characters = (b' '..=b'~').chain([b'\n']).filter_map(|byte| Some((byte, trie.token_id(&[byte])?)));
            let mut allowed = characters.filter(|(_, token)| {
                spelled.push(*token);
                let fits = self.matcher.validate_tokens(&spelled).is_ok_and(|count| count == spelled.len());
                spelled.pop();
                fits
            });
            let (Some((byte, token)), None) = (allowed.next(), allowed.next()) else { break };
            self.forced.push(byte);
            spelled.push(token);
        }
        let tokens = trie.greedy_tokenize(&self.forced);
        tokens[..most.min(tokens.len())].to_vec()
    }
}
