//! How a window is spelled, and which of the places that can ask for one is heard. The log names it.

use std::env;

use candor_models::source::{Stored, ollama_variable};

use crate::plan::Context;

pub(super) const LLAMA_VARIABLE: &str = "LLAMA_ARG_CTX_SIZE";
const OLLAMA_VARIABLE: &str = "OLLAMA_CONTEXT_LENGTH";

/// A window as it was asked for.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub context: Context,
    /// Whether it is in llama-server's words, in which it is the sum of all slots' windows.
    pub is_total: bool,
    /// Whether it comes from Ollama's store or its variable, where it may be more than a model has.
    pub is_ollamas: bool,
}

impl Asked {
    /// The model's own window, if Ollama would give that for what was asked: nomic-embed-text is stored with four times its own.
    pub fn within(self, longest: usize) -> Option<Context> {
        let Asked { context: Context::Exactly(tokens), is_ollamas: true, .. } = self else { return None };
        (tokens > longest).then(|| {
            tracing::warn!("Ollama's setting asks for {tokens} tokens, and gets the {longest} that the model has, as it would there");
            Context::Exactly(longest)
        })
    }

    /// A slot's share of a total that is over the `longest` window of the model, if that share is not.
    pub fn share(self, slots: usize, longest: usize) -> Option<Context> {
        let Asked { context: Context::Exactly(total), is_total: true, .. } = self else { return None };
        let share = total / slots;
        (total > longest && (2..=longest).contains(&share)).then(|| {
            tracing::info!(
                "-c {total} is more than the model's {longest} tokens, so it is divided among {slots} slots as \
                 llama-server would divide it: each request may use {share}"
            );
            Context::Exactly(share)
        })
    }
}

/// `stored` is there for a model from Ollama's store, and only such a model is subject to Ollama's variable.
pub(super) fn requested(flag: Option<Asked>, stored: Option<&Stored>) -> Result<Asked, String> {
    let variable = |name| env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
    let from_ollama = ollama_variable(OLLAMA_VARIABLE);
    if stored.is_none() && from_ollama.is_some() {
        tracing::warn!("{OLLAMA_VARIABLE} applies only to ollama: models; use --ctx for this one");
    }
    if let Some(flag) = flag {
        tracing::info!("the window is asked for by the flag --ctx");
        return Ok(flag);
    }
    let num_ctx = stored.and_then(|stored| stored.num_ctx).filter(|&tokens| tokens > 0);
    let places = [
        (LLAMA_VARIABLE, variable(LLAMA_VARIABLE)),
        ("the stored num_ctx", num_ctx.map(|tokens| tokens.to_string())),
        // To Ollama 0 is its own choice, where to llama-server it is the trained window.
        (OLLAMA_VARIABLE, stored.and(from_ollama).map(|text| if text == "0" { "auto".into() } else { text })),
    ];
    let Some((place, text)) = places.into_iter().find_map(|(place, text)| Some((place, text?))) else {
        return Ok(Asked { context: Context::Auto, is_total: false, is_ollamas: false });
    };
    let context = context(&text).map_err(|why| format!("{place} is {text:?}: {why}. Change it, or pass --ctx"))?;
    tracing::info!("the window is asked for by {place}, which is taken as --ctx {text}");
    Ok(Asked { context, is_total: place == LLAMA_VARIABLE, is_ollamas: place != LLAMA_VARIABLE })
}

pub(super) fn tokens(text: &str) -> Result<usize, &'static str> {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let count = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    count.ok_or("expected a number of tokens, such as 8192 or 32k")
}

pub(super) fn context(text: &str) -> Result<Context, &'static str> {
    match (text, tokens(text)) {
        ("auto", _) => Ok(Context::Auto),
        ("max", _) | (_, Ok(0)) => Ok(Context::Max),
        (_, Ok(1)) => Err("a window needs at least 2 tokens: one of prompt and one of reply"),
        (_, Ok(tokens)) => Ok(Context::Exactly(tokens)),
        (_, Err(_)) => Err("expected auto, max, or a number of tokens such as 8192 or 32k"),
    }
}
