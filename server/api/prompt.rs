//! From a request's input to tokens that fit the window, or to the overflow error.

use candor_models::Token;
use candor_models::tokenizer::AtLeast;

use super::error::{ApiError, Overflow};
use super::report::{Report, Warning};
use super::request::{Input, OnOverflow, Options, RawPrompt, known};
use super::{Served, Service};
use crate::chat::{Conversation, Role, Room, trim};

/// An overflow is counted exactly up to this many windows, and at least this many tokens.
const COUNTED_WINDOWS: usize = 4;
const COUNTED_TOKENS: usize = 1 << 16;
const HUGE_BYTES: usize = 1 << 20;

const CHAT_ADVICE: &str = "Shorten the chat, or set truncation to auto to have its oldest messages dropped.";
const TRIMMED_ADVICE: &str = "Trimming cannot help, because the messages that must stay do not fit.";
const RAW_ADVICE: &str = "Shorten the prompt: a raw one is never trimmed.";

/// Tokens that leave room in the window for a reply.
pub(super) struct Prompt {
    pub(super) tokens: Vec<Token>,
    /// The text to begin each reply with, if the request asks for an echo.
    pub(super) echo: Option<String>,
}

type Counted = Result<Vec<Token>, AtLeast>;

pub(super) fn prepare(service: &Service, input: Input, options: &Options) -> Result<(Vec<Prompt>, Report), ApiError> {
    match input {
        Input::Chat(conversation) => chat(service, &conversation, options),
        Input::Raw(prompts) => raw(&service.model, prompts, options.echo),
    }
}

fn chat(service: &Service, chat: &Conversation, options: &Options) -> Result<(Vec<Prompt>, Report), ApiError> {
    let model = &service.model;
    let may_trim = options.on_overflow.unwrap_or(service.on_overflow) == OnOverflow::Truncate;
    let advice = if may_trim { TRIMMED_ADVICE } else { CHAT_ADVICE };
    // Rendering copies a message several times, so a question that alone is many windows long is refused before that.
    let question = chat.messages.iter().rfind(|message| message.role == Role::User).map(|user| user.content.trim());
    if let Some(question) = question.filter(|question| question.len() > HUGE_BYTES)
        && let counted @ Err(_) = encode(model, question, counting_limit(model))
    {
        return Err(overflow(model, &counted, "messages", advice));
    }

    let draft = service.templates.draft(chat)?;
    let encode_without = |dropped: &[usize], limit| draft.render(dropped).map(|text| encode(model, &text, limit));
    let mut counted = encode_without(&[], counting_limit(model))?;

    let room = Room::new(model.plan.window, options.max_tokens);
    let truncation = if may_trim && !room.holds(length(&counted)) {
        trim(&chat.messages, room, |dropped, limit| encode_without(dropped, limit).map(|counted| length(&counted)))?
    } else {
        None
    };
    let dropped = truncation.as_ref().map_or(&[][..], |cut| &cut.dropped_messages);
    if !dropped.is_empty() {
        counted = encode_without(dropped, model.plan.window)?;
    }
    let tokens = admit(model, counted, "messages", advice)?;

    let skipped = draft.skipped(dropped);
    let mut report = Report::new(model.plan.window, tokens.len(), truncation);
    if !skipped.is_empty() {
        report.warn(Warning::NotRendered(skipped));
    }
    if !chat.tools.is_empty() {
        report.warn(Warning::ToolCallsNotParsed);
    }
    Ok((vec![Prompt { tokens, echo: None }], report))
}

fn raw(model: &Served, prompts: Vec<RawPrompt>, echo: bool) -> Result<(Vec<Prompt>, Report), ApiError> {
    let prepare = |prompt| {
        let (counted, text) = match prompt {
            RawPrompt::Text(text) => (encode(model, &text, counting_limit(model)), Some(text)),
            RawPrompt::Tokens(tokens) => (Ok(tokens), None),
        };
        let tokens = admit(model, counted, "prompt", RAW_ADVICE)?;
        let echo = echo.then(|| text.unwrap_or_else(|| model.tokenizer.decode(&tokens, true)));
        Ok(Prompt { tokens, echo })
    };
    let prompts: Vec<_> = prompts.into_iter().map(prepare).collect::<Result<_, ApiError>>()?;
    let longest = prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
    Ok((prompts, Report::new(model.plan.window, longest, None)))
}

/// Tokenizes a whole prompt. It begins with one BOS if the model wants one, whether or not the text spells it.
fn encode(model: &Served, text: &str, limit: usize) -> Counted {
    let mut tokens = model.tokenizer.encode_up_to(text, true, limit)?;
    if let Some(bos) = model.tokenizer.bos().filter(|bos| model.tokenizer.adds_bos() && tokens.first() != Some(bos)) {
        tokens.insert(0, bos);
    }
    Ok(tokens)
}

fn counting_limit(model: &Served) -> usize {
    model.plan.window.saturating_mul(COUNTED_WINDOWS).max(COUNTED_TOKENS)
}

fn length(counted: &Counted) -> usize {
    counted.as_ref().map_or_else(|at_least| at_least.0, Vec::len)
}

/// A prompt fits when it leaves room for one token.
fn admit(model: &Served, counted: Counted, field: &'static str, advice: &'static str) -> Result<Vec<Token>, ApiError> {
    match counted {
        Ok(tokens) if tokens.is_empty() => Err(ApiError::field(field, "must give the model at least one token")),
        // Some files spell tokens that their model has no embedding for, and text can name them.
        Ok(tokens) if tokens.len() < model.plan.window => {
            known(field, tokens.iter().copied(), model.vocabulary).map(|()| tokens)
        }
        _ => Err(overflow(model, &counted, field, advice)),
    }
}

fn overflow(model: &Served, counted: &Counted, field: &'static str, advice: &'static str) -> ApiError {
    let plan = &model.plan;
    tracing::warn!(prompt_tokens = length(counted), window = plan.window, "refused a prompt that is too long");
    ApiError::Overflow(Overflow {
        field,
        n_prompt_tokens: length(counted),
        n_ctx: plan.window,
        n_ctx_train: plan.trained,
        limited_by: plan.limited_by,
        n_prompt_tokens_is_lower_bound: counted.is_err(),
        advice,
    })
}
