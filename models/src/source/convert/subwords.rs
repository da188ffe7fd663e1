//! The WordPiece and Unigram models of a `tokenizer.json` as GGUF keys.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::description::ConvertError;
use super::vocabulary::{Pipeline, steps, unknown};
use crate::gguf::Metadata;
use crate::tokenizer::{CHARSMAP, TokenType};

/// Respells `texts` as a GGUF has them: the tokens that begin a word are marked, and not those that continue one.
pub(super) fn describe_wordpiece(
    pipeline: &Pipeline,
    (texts, types): (&mut [String], &[i32]),
    lowercases: bool,
    metadata: &mut Metadata,
) -> Result<(), ConvertError> {
    let Pipeline { normalizer, pre_tokenizer, model, .. } = pipeline;
    if normalizer["type"] != "BertNormalizer"
        || ["clean_text", "handle_chinese_chars"].iter().any(|name| normalizer[name] == false)
    {
        return Err(unknown("normalizer", normalizer));
    } else if pre_tokenizer["type"] != "BertPreTokenizer" || model.continuing_subword_prefix.as_deref() != Some("##") {
        return Err(unknown("pre-tokenizer", pre_tokenizer));
    }
    for (text, _) in texts.iter_mut().zip(types).filter(|(_, kind)| **kind == TokenType::Normal as i32) {
        *text = text.strip_prefix("##").map_or_else(|| format!("▁{text}"), str::to_owned);
    }
    let lowercase = normalizer["lowercase"] != false;
    metadata.set("tokenizer.ggml.model", "bert").set("tokenizer.ggml.normalizer.lowercase", lowercase || lowercases);
    metadata.set("tokenizer.ggml.normalizer.strip_accents", normalizer["strip_accents"].as_bool().unwrap_or(lowercase));
    Ok(())
}

pub(super) fn describe_unigram(pipeline: &Pipeline, size: usize, metadata: &mut Metadata) -> Result<(), ConvertError> {
    let mut space_prefix = false;
    for step in [steps(&pipeline.normalizer), steps(&pipeline.pre_tokenizer)].concat() {
        match (step["type"].as_str(), step["precompiled_charsmap"].as_str()) {
            (Some("Precompiled"), Some(table)) => _ = metadata.set(CHARSMAP, BASE64_STANDARD.decode(table)?),
            (Some("Metaspace"), _) => {
                space_prefix = step["prepend_scheme"] != "never" && step["add_prefix_space"] != false
            }
            // White space always comes down to one space between words.
            (Some("WhitespaceSplit" | "Strip"), _) => {}
            (Some("Replace"), _) if step["pattern"]["Regex"] == " {2,}" => {}
            _ => return Err(unknown("step", step)),
        }
    }
    if pipeline.model.byte_fallback {
        return Err(unknown("model", &Value::from("Unigram with byte_fallback")));
    }
    let score = |id: usize| pipeline.model.vocab[id][1].as_f64().unwrap_or(0.0) as f32;
    metadata.set("tokenizer.ggml.model", "t5").set("tokenizer.ggml.scores", Vec::from_iter((0..size).map(score)));
    metadata.set("tokenizer.ggml.add_space_prefix", space_prefix).set("tokenizer.ggml.remove_extra_whitespaces", true);
    Ok(())
}
