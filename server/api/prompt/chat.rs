//! From a chat to its prompt: rendered, trimmed if it may be, and with a warning for all that the model does not see.

use std::collections::BTreeSet;
use std::sync::Arc;

use candor_models::Token;
use candor_models::tokenizer::AtLeast;

use super::{Counted, Prompt, Report, Warning, Window, branches, constraint, encode, length};
use crate::api::error::ApiError;
use crate::api::request::{Naming, OnOverflow, Options};
use crate::api::served::ServedModel;
use crate::chat::{Conversation, Renderer, Role, Room, Survey, Truncation, trim};
use crate::engine::ReasoningBudget;
use crate::output::Start;

const HUGE_BYTES: usize = 1 << 20;

const TRIMMED_ADVICE: &str = "Trimming cannot help, because the messages that must stay do not fit.";

/// The text that a whole chat would be given as, whether or not it fits. Its control tokens are to be parsed.
pub(in crate::api) fn rendered(model: &ServedModel, mut chat: Conversation) -> Result<String, ApiError> {
    model.defaults.complete(&mut chat);
    Ok(legible(model, model.templates.renderer(chat)?.render(&[])?).0)
}

/// A chat's prompt with a stand-in for each character that the vocabulary lacks, and those characters.
fn legible(model: &ServedModel, text: String) -> (String, BTreeSet<char>) {
    let unknown = model.tokenizer.unknown_characters(&text);
    (model.tokenizer.with_stand_ins(text, &unknown), unknown)
}

pub(super) fn prepare(
    window: Window,
    mut chat: Conversation,
    options: &Options,
    Naming { chat_field, chat_advice, .. }: Naming,
) -> Result<(Vec<Prompt>, Report), ApiError> {
    let model = window.model;
    model.defaults.complete(&mut chat);
    let may_trim = options.on_overflow.unwrap_or(model.on_overflow) == OnOverflow::Truncate;
    let advice = if may_trim { TRIMMED_ADVICE } else { chat_advice };
    // Rendering copies a message several times, so a question that alone is many windows long is refused before that.
    let question = chat.messages.iter().rfind(|message| message.role == Role::User).map(|user| user.content.trim());
    if let Some(question) = question.filter(|question| question.len() > HUGE_BYTES)
        && let counted @ Err(_) = encode(model, question, window.counting_limit())
    {
        return Err(window.overflow(&counted, chat_field, advice));
    }

    let budget = chat.thinking.budget.or(options.reasoning_budget);
    let renderer = model.templates.renderer(chat)?;
    let room = may_trim.then(|| Room::new(window.size, options.max_tokens));
    let fitter = Fitter { window, room, renderer: &renderer, history: &options.history };
    let (EncodedChat { counted, unknown, start }, mut truncation) = match renderer.render_if_quick()? {
        Some(whole) => fitter.fit(whole)?,
        None => fitter.fit_by_survey()?,
    };
    let dropped = truncation.as_ref().map_or(&[][..], |cut| &cut.dropped_messages);
    let tokens = window.admit(counted, chat_field, advice)?;

    let about = |messages: Vec<usize>, warning: fn(Vec<usize>) -> Warning| {
        (!messages.is_empty()).then(|| warning(renderer.origins(&messages)))
    };
    let warnings = [
        about(renderer.skipped(dropped), Warning::NotRendered),
        about(renderer.given_as_text(dropped), Warning::ToolsAsText),
        about(renderer.unnamed(dropped), Warning::NamesNotRendered),
        about(renderer.sealed(dropped), Warning::SealedReasoning),
        (!unknown.is_empty()).then_some(Warning::UnknownCharacters { unknown, replaced: true }),
        renderer.unheeded().map(Warning::ReasoningNotSet),
        renderer.describes_tools().then_some(Warning::GenericToolPrompt),
        about(renderer.out_of_turn(dropped), Warning::OutOfTurn),
    ];
    if let Some(cut) = &mut truncation {
        cut.dropped_messages = renderer.origins(&cut.dropped_messages);
    }
    model.metrics.count(|totals| totals.truncations += u64::from(truncation.is_some()));
    let mut report = Report::new(window.size, tokens.len(), truncation);
    warnings.into_iter().flatten().for_each(|warning| report.warn(warning));
    let branches = branches::of_chat(model, &renderer, &tokens);
    let budget = renderer.must_cut_reasoning().then_some(0).or(budget);
    let format = renderer.into_output_format(start, options.output.clone());
    if format.misses_calls() {
        report.warn(Warning::ToolCallsNotParsed);
    }
    let (markers, (constraint, loosened)) =
        (Arc::clone(&model.structure.markers), constraint(model, &format, options)?);
    if !loosened.is_empty() {
        report.warn(Warning::SchemasLoosened(loosened));
    }
    let reasoning_budget = budget.zip(format.end_of_reasoning());
    let reasoning_budget = reasoning_budget
        .map(|(tokens, ending)| ReasoningBudget { tokens, ending: model.tokenizer.encode(&ending, true) });
    Ok((vec![Prompt { tokens, branches, echo: None, format, markers, constraint, reasoning_budget }], report))
}

struct EncodedChat {
    counted: Counted,
    unknown: BTreeSet<char>,
    start: Start,
}

/// Finds the messages of a chat that are to be its prompt. If none fit, the result is too long for the window.
struct Fitter<'a> {
    window: Window<'a>,
    /// `None` if the chat may not be trimmed.
    room: Option<Room>,
    renderer: &'a Renderer<'a>,
    history: &'a [Token],
}

type Fitted = Result<(EncodedChat, Option<Truncation>), ApiError>;

impl Fitter<'_> {
    fn encode(&self, text: String, limit: usize) -> EncodedChat {
        let (text, unknown) = legible(self.window.model, text);
        let counted = encode_after(self.window.model, self.history, &text, limit);
        EncodedChat { counted, unknown, start: self.renderer.start(&text) }
    }

    fn encode_without(&self, dropped: &[usize], limit: usize) -> Result<EncodedChat, ApiError> {
        Ok(self.encode(self.renderer.render(dropped)?, limit))
    }

    fn count(&self, dropped: &[usize], limit: usize) -> Result<usize, ApiError> {
        self.encode_without(dropped, limit).map(|encoded| length(&encoded.counted))
    }

    fn fit(&self, whole: String) -> Fitted {
        let whole = self.encode(whole, self.window.counting_limit());
        match self.room.filter(|room| !room.holds(length(&whole.counted))) {
            Some(room) => self.trimmed(room, whole, |dropped, limit| self.count(dropped, limit)),
            None => Ok((whole, None)),
        }
    }

    /// Gives `longer` if trimming does not help.
    fn trimmed(
        &self,
        room: Room,
        longer: EncodedChat,
        count: impl FnMut(&[usize], usize) -> Result<usize, ApiError>,
    ) -> Fitted {
        match trim(self.renderer.messages(), room, count)? {
            Some(cut) => Ok((self.encode_without(&cut.dropped_messages, self.window.size)?, Some(cut))),
            None => Ok((longer, None)),
        }
    }

    /// Renders no more at once than what is kept.
    fn fit_by_survey(&self) -> Fitted {
        let (messages, size) = (self.renderer.messages(), self.window.size);
        let survey = Survey::new(messages, |dropped| self.count(dropped, usize::MAX))?;
        let original = survey.count(&[])?;
        if let Some(room) = self.room.filter(|room| !room.holds(original))
            && let Some(cut) = trim(messages, room, |dropped, _| survey.count(dropped))?
        {
            let kept = self.encode_without(&cut.dropped_messages, usize::MAX)?;
            let (tokens, expected) = (length(&kept.counted), original - cut.dropped_tokens);
            let corrected = Truncation { original_prompt_tokens: tokens + cut.dropped_tokens, ..cut };
            if tokens <= expected || room.holds(tokens) {
                return Ok((kept, Some(corrected)));
            }
            // The sums fall short, so the later cuts are counted exactly.
            return self.trimmed(room, kept, |dropped, limit| match dropped.len() > corrected.dropped_messages.len() {
                true => self.count(dropped, limit),
                false => survey.count(dropped).map(|sum| sum + (tokens - expected)),
            });
        }
        // A sum that is near the window is not sure enough to refuse a chat by.
        if original > size + size / 8 {
            let counted = Err(AtLeast(original));
            return Ok((EncodedChat { counted, unknown: BTreeSet::new(), start: Start::Turn }, None));
        }
        self.fit(self.renderer.render(&[])?)
    }
}

/// As [`encode`], for a text that continues `history`, which has had its BOS.
fn encode_after(model: &ServedModel, history: &[Token], text: &str, limit: usize) -> Counted {
    let mut tokens = encode(model, text, limit)?;
    let repeats_bos = !history.is_empty() && model.tokenizer.bos().is_some_and(|bos| tokens.starts_with(&[bos]));
    tokens.splice(..usize::from(repeats_bos && model.tokenizer.adds_bos()), history.iter().copied());
    Ok(tokens)
}
