//! From a request's input to tokens that fit the window, or to the overflow error.

mod branches;
mod chat;
mod inputs;
mod omissions;
mod report;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use candor_models::Token;
use candor_models::tokenizer::AtLeast;

pub(super) use self::chat::rendered;
pub(super) use self::inputs::prepare_inputs;
pub(super) use self::omissions::{Omission, Omissions};
pub(super) use self::report::{Report, Warning};
use super::error::{ApiError, Overflow, WindowLimit};
use super::request::{Naming, Options, RawPrompt, RequestInput, known};
use super::served::ServedModel;
use crate::allowance::work;
use crate::engine::{Branch, Constraint, ReasoningBudget};
use crate::output::OutputFormat;

/// An overflow is counted exactly up to this many windows, and at least this many tokens.
const COUNTED_WINDOWS: usize = 4;
const COUNTED_TOKENS: usize = 1 << 16;

const RAW_ADVICE: &str = "Shorten the prompt: a raw one is never trimmed.";

/// Tokens that fit the window.
pub(super) struct Prompt {
    pub(super) tokens: Vec<Token>,
    pub(super) branches: Vec<(usize, Branch)>,
    /// The text to begin each reply with, if the request asks for an echo.
    pub(super) echo: Option<String>,
    pub(super) format: Arc<OutputFormat>,
    /// The control tokens that the parser must see in the replies.
    pub(super) markers: Arc<[Token]>,
    pub(super) constraint: Option<Arc<Constraint>>,
    pub(super) reasoning_budget: Option<ReasoningBudget>,
}

/// The window that one request has.
#[derive(Clone, Copy)]
struct Window<'a> {
    model: &'a ServedModel,
    size: usize,
    limit: WindowLimit,
    /// The tokens that a prompt must leave free: one, unless no reply is asked for.
    kept_free: usize,
}

type Counted = Result<Vec<Token>, AtLeast>;

pub(super) fn prepare(
    model: &ServedModel,
    input: RequestInput,
    options: &Options,
    naming: Naming,
) -> Result<(Vec<Prompt>, Report), ApiError> {
    if let Some(embedder) = model.plan.embedder {
        return Err(ApiError::WrongKindOfModel(match embedder.ranks() {
            true => "this model is a reranker: like an embedding model, it writes no text. Use /v1/rerank",
            false => "this is an embedding model, which writes no text. Use /v1/embeddings or /api/embed",
        }));
    }
    let window = Window::new(model, options.window, usize::from(options.max_tokens != Some(0)));
    let not_granted = window_not_granted(model, options.window);
    let (prompts, mut report) = match input {
        RequestInput::Chat(conversation) => chat::prepare(window, conversation, options, naming),
        RequestInput::Raw(prompts) => raw(window, prompts, options),
    }?;
    not_granted.into_iter().for_each(|asked| report.warn(Warning::WindowNotGranted(asked)));
    Ok((prompts, report))
}

/// The window that a request asks for, if the server's is smaller. It goes into the log and the metrics too, because
/// Ollama's Python package discards a reply's warnings.
pub(super) fn window_not_granted(model: &ServedModel, asked: Option<usize>) -> Option<usize> {
    let (asked, window) = (asked?, model.plan.window);
    (asked > window).then(|| {
        tracing::warn!("a request's num_ctx asks for {asked} tokens, and gets the server's window of {window}");
        model.metrics.count(|totals| totals.windows_not_granted += 1);
        asked
    })
}

/// With the names of the tools that it holds to less than their schemas.
fn constraint(
    model: &ServedModel,
    format: &OutputFormat,
    options: &Options,
) -> Result<(Option<Arc<Constraint>>, Vec<String>), ApiError> {
    let (constraint, loosened) = model.structure.constraint(format)?;
    if constraint.is_some() && (options.ignore_eos || options.min_tokens > 0) {
        let problem = "decides where the reply ends, so it cannot go with `ignore_eos` or `min_tokens`";
        return Err(ApiError::field(format.demanding_field(), problem));
    }
    Ok((constraint, loosened))
}

fn raw(window: Window, prompts: Vec<RawPrompt>, options: &Options) -> Result<(Vec<Prompt>, Report), ApiError> {
    let (model, format) = (window.model, OutputFormat::raw(options.output.clone()));
    let (constraint, _) = constraint(window.model, &format, options)?;
    let mut unknown = BTreeSet::new();
    let prepare = |prompt| {
        work::check()?;
        let (counted, text) = match prompt {
            RawPrompt::Text(text) => (encode(model, &text, window.counting_limit()), Some(text)),
            RawPrompt::Tokens(tokens) => (Ok(tokens), None),
        };
        let tokens = window.admit(counted, "prompt", RAW_ADVICE)?;
        // A raw prompt is tokenized exactly as the publisher's tokenizer would, since it may be there to be scored.
        unknown.extend(text.iter().flat_map(|text| model.tokenizer.unknown_characters(text)));
        let echo = options.echo.then(|| text.unwrap_or_else(|| model.tokenizer.decode(&tokens, true)));
        Ok(Prompt {
            branches: branches::of_raw(&tokens),
            tokens,
            echo,
            format: Arc::clone(&format),
            markers: Arc::default(),
            constraint: constraint.clone(),
            reasoning_budget: None,
        })
    };
    let prompts: Vec<_> = prompts.into_iter().map(prepare).collect::<Result<_, ApiError>>()?;
    let longest = prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
    let mut report = Report::new(window.size, longest, None);
    if !unknown.is_empty() {
        report.warn(Warning::UnknownCharacters { unknown, replaced: false });
    }
    Ok((prompts, report))
}

/// Tokenizes a whole prompt.
fn encode(model: &ServedModel, text: &str, limit: usize) -> Counted {
    let mut tokens = model.tokenizer.encode_up_to(text, true, limit)?;
    model.tokenizer.add_bos(&mut tokens);
    Ok(tokens)
}

fn length(counted: &Counted) -> usize {
    counted.as_ref().map_or_else(|at_least| at_least.0, Vec::len)
}

impl<'a> Window<'a> {
    fn new(model: &'a ServedModel, asked: Option<usize>, kept_free: usize) -> Window<'a> {
        let (size, limit) = match asked {
            Some(size) if size < model.plan.window => (size, WindowLimit::Request),
            _ => (model.plan.window, WindowLimit::Plan(model.plan.limited_by)),
        };
        Window { model, size, limit, kept_free }
    }

    fn counting_limit(self) -> usize {
        self.size.saturating_mul(COUNTED_WINDOWS).max(COUNTED_TOKENS)
    }

    fn admit(self, counted: Counted, field: &'static str, advice: &'static str) -> Result<Vec<Token>, ApiError> {
        match counted {
            Ok(tokens) if tokens.is_empty() => Err(ApiError::field(field, "must give the model at least one token")),
            // Some files spell tokens that their model has no embedding for, and text can name them.
            Ok(tokens) if tokens.len() + self.kept_free <= self.size => {
                known(field, tokens.iter().copied(), self.model.vocabulary).map(|()| tokens)
            }
            _ => Err(self.overflow(&counted, field, advice)),
        }
    }

    fn overflow(
        self,
        counted: &Counted,
        field: impl Into<Cow<'static, str>>,
        advice: impl Into<Cow<'static, str>>,
    ) -> ApiError {
        let (tokens, window) = (length(counted), self.size);
        tracing::warn!("refused: request ({tokens} tokens) exceeds the available context size ({window} tokens)");
        self.model.metrics.count(|totals| totals.overflows += 1);
        ApiError::Overflow(Overflow {
            field: field.into(),
            n_prompt_tokens: tokens,
            n_ctx: window,
            n_ctx_train: self.model.plan.trained,
            limited_by: self.limit,
            n_prompt_tokens_is_lower_bound: counted.is_err(),
            advice: advice.into(),
        })
    }
}
