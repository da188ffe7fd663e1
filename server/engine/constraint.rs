//! Holds a reply to a grammar, with llguidance.

use std::sync::Arc;
use std::{fmt, panic, thread};

use candor_models::Token;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::allowance::{heap, work};
use crate::output::{GRAMMAR_STACK_BYTES, Grammar, GrammarError, LEVEL_STACK_BYTES};

/// The most that compiling takes at once: for any grammar, and for each byte of its text.
const COMPILING_BYTES: (usize, usize) = (1 << 20, 200);
/// What the parser may consider at one place, and for one mask. They allow for the widest schema that is accepted.
const MAX_ITEMS: (usize, usize) = (40_000, 500_000);
/// The longest token that llguidance can index.
const MAX_TOKEN_BYTES: usize = 1024;

/// Compiles grammars for one vocabulary.
pub(crate) struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// `pieces` are the bytes that each token prints. One that prints nothing is never allowed, unless it is among
    /// `ends` and the grammar is satisfied.
    pub(crate) fn new<'a>(pieces: impl Iterator<Item = &'a [u8]>, ends: &[Token]) -> Result<GrammarCompiler, String> {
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
        (limits.max_items_in_row, limits.step_max_items) = MAX_ITEMS;
        // The states are counted in their request's memory.
        (limits.max_lexer_states, limits.verbose_errors) = (i32::MAX as usize, false);
        Ok(GrammarCompiler(factory))
    }

    pub(crate) fn compile(
        &self,
        Grammar { whole, direct, ordered, depth }: Grammar,
    ) -> Result<Constraint, GrammarError> {
        let matcher = |lark| self.matcher(lark, depth);
        let (whole, direct) = (matcher(whole)?, direct.map(matcher).transpose()?);
        // The order is only a preference, so a reply can do without it.
        Ok(Constraint { matcher: whole, direct, ordered: ordered.and_then(|ordered| matcher(ordered).ok()) })
    }

    fn matcher(&self, lark: String, depth: usize) -> Result<Matcher, GrammarError> {
        work::reserve(COMPILING_BYTES.0 + COMPILING_BYTES.1 * lark.len() + LEVEL_STACK_BYTES * depth)?;
        let len = lark.len();
        let compile = || {
            let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(lark)));
            // Some faults only show in the first mask, and now they can still be the request's error.
            matcher.compute_mask_or_eos().map(|_| matcher).map_err(first_line)
        };
        let (matcher, bytes) = thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(GRAMMAR_STACK_BYTES);
            let thread = thread.spawn_scoped(scope, || {
                let t = std::time::Instant::now();
                #[cfg(test)]
                let (r, peak) = heap::peak(|| heap::growth(compile));
                #[cfg(not(test))]
                let (r, peak) = (heap::growth(compile), 0);
                eprintln!(
                    "  CAL text {len} depth {depth} peak {peak} ({}/B) kept {} {:?} {:?}",
                    peak / len,
                    r.1,
                    t.elapsed(),
                    r.0.as_ref().err()
                );
                r
            });
            thread.map(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
        })
        .map_err(|error| GrammarError::Unenforceable(format!("no thread can be started to compile it: {error}")))?;
        heap::add(bytes);
        matcher.map_err(GrammarError::Unenforceable)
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
    /// Each follows its part of the [`Grammar`] until the reply leaves that.
    direct: Option<Matcher>,
    ordered: Option<Matcher>,
}

impl Constraint {
    /// Draws a token that the grammar allows, and moves past it. A model that follows the grammar by itself costs one
    /// check of its token; only a draw that fails is repeated, with every token that would fail banned.
    pub(crate) fn choose(
        &mut self,
        logits: &mut [f32],
        mut draw: impl FnMut(&mut [f32]) -> Option<Token>,
    ) -> Result<Option<Token>, String> {
        let takes = |matcher: &mut Matcher, token: Option<Token>| {
            matcher.try_consume_tokens(token.as_slice()).map(|taken| taken == 1).map_err(first_line)
        };
        let mut token = draw(logits);
        if !takes(&mut self.matcher, token)? {
            token = self.steer(logits, draw)?;
        }
        for part in [&mut self.direct, &mut self.ordered] {
            part.take_if(|part| takes(part, token) != Ok(true));
        }
        Ok(token)
    }

    fn steer(
        &mut self,
        logits: &[f32],
        mut draw: impl FnMut(&mut [f32]) -> Option<Token>,
    ) -> Result<Option<Token>, String> {
        if let Some(direct) = self.direct.take() {
            self.matcher = direct;
        }
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(first_line)?;
        let preferred = self.ordered.as_mut().and_then(|ordered| ordered.compute_mask_or_eos().ok());
        if let Some(preferred) = preferred.filter(|preferred| !preferred.and_is_zero(&allowed)) {
            allowed.and(&preferred);
        }
        let mut masked = vec![f32::NEG_INFINITY; logits.len()];
        allowed.iter_set_entries(|token| {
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
