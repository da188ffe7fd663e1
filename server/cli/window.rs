//! Which of the places that can ask for a window is heard. The log names it.

use std::env;

use candor_models::source::Stored;

use super::model::context;
use crate::plan::Context;

pub(super) const LLAMA_VARIABLE: &str = "LLAMA_ARG_CTX_SIZE";
const OLLAMA_VARIABLE: &str = "OLLAMA_CONTEXT_LENGTH";

/// `stored` is there for a model from Ollama's store, and only such a model is subject to Ollama's variable.
pub(super) fn requested(flag: Option<Context>, stored: Option<&Stored>) -> Result<Context, String> {
    let variable = |name| env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
    let from_ollama = variable(OLLAMA_VARIABLE);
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
        return Ok(Context::Auto);
    };
    let context = context(&text).map_err(|why| format!("{place} is {text:?}: {why}. Change it, or pass --ctx"))?;
    tracing::info!("the window is asked for by {place}, which is taken as --ctx {text}");
    Ok(context)
}
