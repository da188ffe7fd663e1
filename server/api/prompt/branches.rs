//! The points at which later requests are likely to part from a prompt. A model with recurrent state can resume only
//! where it was told beforehand.

use candor_models::Token;

use super::encode;
use crate::api::served::ServedModel;
use crate::chat::{Renderer, Role};
use crate::engine::{Branch, common_prefix};

/// A client that writes its own chat format sends the last few tokens back differently.
const RAW_TAIL: usize = 4;

pub(super) fn of_raw(tokens: &[Token]) -> Vec<(usize, Branch)> {
    vec![(tokens.len().saturating_sub(RAW_TAIL), Branch::Turn)]
}

/// They are found by comparing the prompt with that of a new chat, so they hold for any template.
pub(super) fn of_chat(model: &ServedModel, renderer: &Renderer, tokens: &[Token]) -> Vec<(usize, Branch)> {
    let around = model.plan.limits.has_state().then(|| renderer.around_first_question()).flatten();
    let Some((before, after)) = around else { return of_raw(tokens) };
    let opening = encode(model, &before, tokens.len()).unwrap_or_default();
    // Its last token may merge with the start of a question.
    let opening = common_prefix(&opening, tokens).saturating_sub(1);
    let ending = model.tokenizer.encode(&after, true);
    let ending = ending.iter().rev().zip(tokens.iter().rev()).take_while(|(a, b)| a == b).count();
    let asks = renderer.messages().last().is_some_and(|last| last.role == Role::User);
    let turn = tokens.len().saturating_sub(ending.max(RAW_TAIL)).max(opening);
    vec![(opening, Branch::Opening), (turn, if asks { Branch::Question } else { Branch::Turn })]
}
