//! Holds a reply to a grammar, with llguidance.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::{fmt, panic, thread};

use candor_models::Token;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, Matcher, ParserFactory};

use super::scout::Scout;
use crate::allowance::{heap, work};
use crate::output::{GRAMMAR_STACK_BYTES, Grammar, GrammarError, LEVEL_STACK_BYTES};

/// The most that compiling takes at once: for any grammar, for each byte of its text, and for each unit of fuel.
const BASE_BYTES: usize = 4 << 20;
const TEXT_BYTES: usize = 112;
const FUEL_BYTES: usize = 48;
/// The work that a lexer's expressions may take to build, and llguidance's words for when they need more.
const LEXER_FUEL: RangeInclusive<usize> = 20_000..=1_000_000;
const OUT_OF_FUEL: [&str; 3] = ["fuel", "too big", "too many expressions"];
/// llguidance refuels its lexer only for a mask, so a reply that needs none still gets one every so many tokens.
const MASK_FUEL: u64 = 1_000_000;
const TOKENS_PER_MASK: usize = 256;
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
        ((limits.max_items_in_row, limits.step_max_items), limits.step_lexer_fuel) = (MAX_ITEMS, MASK_FUEL);
        // The states are counted in their request's memory.
        (limits.max_lexer_states, limits.verbose_errors) = (i32::MAX as usize, false);
        Ok(GrammarCompiler(factory))
    }

    pub(crate) fn compile(
        &self,
        Grammar { whole, direct, ordered, depth }: Grammar,
    ) -> Result<Constraint, GrammarError> {
        let matcher = |lark: String| self.matcher(&lark, depth);
        let (whole, direct) = (matcher(whole)?, direct.map(matcher).transpose()?);
        // The order is only a preference, so a reply can do without it.
        let ordered = ordered.and_then(|ordered| matcher(ordered).ok());
        Ok(Constraint { matcher: whole, direct, ordered, scout: None, tokens: 0 })
    }

    /// A short pattern can take much memory, in proportion to its fuel. So a grammar gets more fuel only if it needs it.
    fn matcher(&self, lark: &str, depth: usize) -> Result<Matcher, GrammarError> {
        let mut fuel = LEXER_FUEL.start() + lark.len();
        loop {
            work::reserve(BASE_BYTES + TEXT_BYTES * lark.len() + FUEL_BYTES * fuel + LEVEL_STACK_BYTES * depth)?;
            match with_a_deep_stack(|| self.build(lark, fuel))? {
                Err(cause) if fuel < *LEXER_FUEL.end() && OUT_OF_FUEL.iter().any(|sign| cause.contains(sign)) => {
                    fuel = (4 * fuel).min(*LEXER_FUEL.end());
                }
                built => return built.map_err(GrammarError::Unenforceable),
            }
        }
    }

    fn build(&self, lark: &str, fuel: usize) -> Result<Matcher, String> {
        let limits =
            ParserLimits { initial_lexer_fuel: fuel as u64, max_grammar_size: fuel / 2, ..self.0.limits().clone() };
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark.to_owned()));
        let (quiet, capabilities) = (Logger::new(0, 0), InferenceCapabilities::default());
        let mut matcher = Matcher::new(self.0.create_parser_from_init_ext(grammar, quiet, capabilities, limits));
        // Some faults only show in the first mask, and now they can still be the request's error.
        matcher.compute_mask_or_eos().map(|_| matcher).map_err(first_line)
    }
}

/// Runs `work` on a thread that has the stack for any grammar, and counts what it keeps as this thread's.
fn with_a_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, GrammarError> {
    let (result, bytes) = thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(GRAMMAR_STACK_BYTES).spawn_scoped(scope, || heap::growth(work));
        thread.map(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
    .map_err(|error| GrammarError::Unenforceable(format!("no thread can be started to compile it: {error}")))?;
    heap::add(bytes);
    Ok(result)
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
    scout: Option<Scout>,
    tokens: usize,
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
        self.tokens += 1;
        if self.tokens.is_multiple_of(TOKENS_PER_MASK) {
            // A fault stays, and shows below.
            let matchers = [&mut self.matcher].into_iter().chain(&mut self.direct).chain(&mut self.ordered);
            matchers.for_each(|matcher| _ = matcher.compute_mask_or_eos());
        }
        let mut token = draw(logits);
        if !takes(&mut self.matcher, token)? {
            token = self.steer(logits, draw)?;
        }
        for part in [&mut self.direct, &mut self.ordered] {
            part.take_if(|part| takes(part, token) != Ok(true));
        }
        self.scout.take_if(|scout| !token.is_some_and(|token| scout.follows(token)));
        Ok(token)
    }

    /// Up to `most` tokens that spell text which the grammar, or its preferred order, leaves no choice about.
    pub(super) fn forced_tokens(&mut self, most: usize) -> Vec<Token> {
        let scout = self.scout.get_or_insert_with(|| Scout::new(self.ordered.as_ref().unwrap_or(&self.matcher)));
        scout.forced_tokens(most)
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
