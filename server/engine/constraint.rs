//! Holds a reply to a grammar, with llguidance.

use std::fmt;
use std::sync::Arc;

use candor_models::Token;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

/// A state takes a kilobyte or two. A string with a `maxLength` needs a few for each character written.
const MAX_LEXER_STATES: usize = 50_000;
/// The longest token that llguidance can index.
const MAX_TOKEN_BYTES: usize = 1024;

/// Compiles grammars for one vocabulary.
pub(crate) struct Compiler(ParserFactory);

impl Compiler {
    /// `pieces` are the bytes that each token prints. One that prints nothing is never allowed, unless it is among
    /// `ends` and the grammar is satisfied.
    pub(crate) fn new<'a>(pieces: impl Iterator<Item = &'a [u8]>, ends: &[Token]) -> Result<Compiler, String> {
        let word = |(token, piece): (Token, &[u8])| match piece.len() {
            1..=MAX_TOKEN_BYTES if !ends.contains(&token) => piece.to_vec(),
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat(),
        };
        let words: Vec<_> = (0..).zip(pieces).map(word).collect();
        let ends: Vec<_> = ends.iter().copied().filter(|&end| (end as usize) < words.len()).collect();
        let info = TokRxInfo::new(words.len() as u32, *ends.first().ok_or("the model has no end token")?);
        let trie = TokTrie::from(&info, &words);
        drop(words);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        // Slices would copy the index several times over to speed up masks, which few tokens need here.
        let mut factory = ParserFactory::new(&vocabulary, InferenceCapabilities::default(), &[]).map_err(first_line)?;
        let limits = factory.quiet().limits_mut();
        (limits.max_lexer_states, limits.verbose_errors) = (MAX_LEXER_STATES, false);
        Ok(Compiler(factory))
    }

    /// `narrower` is a part of `grammar`, which takes its place if the model needs steering before it has left that part.
    pub(crate) fn compile(&self, grammar: String, narrower: Option<String>) -> Result<Constraint, String> {
        let matcher = |lark| {
            let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(lark)));
            // Some faults only show in the first mask, and now they can still be the request's error.
            matcher.compute_mask_or_eos().map(|_| matcher).map_err(first_line)
        };
        Ok(Constraint { matcher: matcher(grammar)?, narrower: narrower.map(matcher).transpose()? })
    }
}

/// llguidance goes on to quote the grammar, which the client did not write and which may be huge.
fn first_line(error: impl fmt::Display) -> String {
    let error = error.to_string();
    let line = error.lines().next().unwrap_or_default();
    let line = line.strip_prefix("at ").and_then(|line| line.split_once(": ")).map_or(line, |(_, cause)| cause);
    line.chars().take(300).collect()
}

/// One reply's place in its grammar.
#[derive(Clone)]
pub(crate) struct Constraint {
    matcher: Matcher,
    narrower: Option<Matcher>,
}

impl Constraint {
    /// Draws a token that the grammar allows, and moves past it. A model that follows the grammar by itself costs one
    /// check of its token; only a draw that fails is repeated, with every token that would fail banned.
    pub(crate) fn choose(
        &mut self,
        logits: &mut [f32],
        mut draw: impl FnMut(&mut [f32]) -> Option<Token>,
    ) -> Result<Option<Token>, String> {
        let token = draw(logits);
        let takes = |matcher: &mut Matcher| matcher.try_consume_tokens(token.as_slice()).map(|taken| taken == 1);
        if takes(&mut self.matcher).map_err(first_line)? {
            self.narrower.take_if(|narrower| !takes(narrower).unwrap_or(false));
            return Ok(token);
        }
        if let Some(narrower) = self.narrower.take() {
            self.matcher = narrower;
        }
        let mut masked = vec![f32::NEG_INFINITY; logits.len()];
        self.matcher.compute_mask_or_eos().map_err(first_line)?.iter_set_entries(|token| {
            if let Some(&logit) = logits.get(token) {
                masked[token] = logit;
            }
        });
        let token = draw(&mut masked);
        if !self.matcher.is_stopped() {
            self.matcher.consume_tokens(token.as_slice()).map_err(first_line)?;
        }
        Ok(token)
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Constraint")
    }
}
