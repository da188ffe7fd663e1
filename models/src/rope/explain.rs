//! What a file's context and RoPE keys mean, in sentences, even if candor cannot run its architecture.

use std::cmp::Ordering;

use candor_kernels::Pairing;

use super::settings::{Settings, unknown_keys};
use super::{RopeOverrides, RopeScaling, Rules};
use crate::arch;
use crate::error::Result;
use crate::gguf::Metadata;
use crate::keys::Keys;

pub fn explain_rope(metadata: &Metadata) -> Vec<String> {
    let mut sentences = Vec::new();
    if let Err(error) = explain(metadata, &mut sentences) {
        sentences.push(format!("candor would refuse this file: {error}."));
    }
    sentences
}

fn explain(metadata: &Metadata, sentences: &mut Vec<String>) -> Result<()> {
    let keys = Keys::new(metadata)?;
    let declared = keys.required_count("context_length")?;
    sentences.push(format!("The file declares a window of {declared} tokens."));
    let rules = match arch::find(keys.architecture) {
        Ok(architecture) => architecture.rope,
        Err(error) => {
            sentences.push(format!("{error}. What follows reads the keys in the usual way."));
            Rules::paired(Pairing::Halves)
        }
    };
    for key in unknown_keys(keys) {
        sentences.push(format!("candor does not understand {key}, and would refuse to load the file."));
    }
    let settings = Settings::read(keys, &rules, &RopeOverrides { allow_unknown_keys: true, ..Default::default() })?;
    let (scaling, factor) = (&settings.scaling, settings.scaling.factor.value);
    sentences.push(match (scaling.kind.value, scaling.yarn) {
        (_, Some(yarn)) => {
            let original = yarn.original_context.value;
            let reach = (factor * original as f64).round() as usize;
            let verdict = match reach.cmp(&declared) {
                Ordering::Equal => "which is the declared window".to_owned(),
                Ordering::Less => "less than the declared window: quality may fall past that point".to_owned(),
                Ordering::Greater => format!(
                    "more than the declared window: --rope-scaling yarn --rope-scale {factor} --yarn-orig-ctx \
                     {original} serves all of it"
                ),
            };
            format!(
                "YaRN stretches an original window of {original} tokens: {factor} x {original} = {reach}, {verdict}."
            )
        }
        (RopeScaling::Linear, _) => format!("Linear scaling divides every position by {factor}."),
        _ => "No key scales positions, though a rope_freqs tensor may (Llama 3.1 and later). A file without scaling \
              may declare more than the native window on its model card: Qwen3 declares 40960 and is native to 32768. \
              If the card offers a longer window through YaRN, pass --rope-scaling yarn --rope-scale FACTOR \
              --yarn-orig-ctx NATIVE."
            .to_owned(),
    });
    if scaling.kind.source == "architecture" {
        sentences.push("No key states that scaling: the architecture implies it.".to_owned());
    }
    if scaling.yarn.is_some() || scaling.magnitude.value != 1.0 {
        sentences.push(format!("Cosines and sines are multiplied by {:.4}.", scaling.magnitude.value));
    }
    sentences.extend(scaling.notes.iter().map(|note| format!("Note: {note}.")));
    if let Some(window) = keys.count("attention.sliding_window")? {
        if keys.has("attention.compress_ratios") {
            sentences.push(
                "Layers with a compression ratio also see pooled entries, and do not count as sliding.".to_owned(),
            );
        }
        let unscaled = if rules.scale_sliding_layers { "" } else { ", and their positions are not scaled" };
        sentences.push(format!("Sliding layers see only the last {window} tokens{unscaled}."));
    }
    let warnings = settings.warnings.iter().filter(|warning| !warning.starts_with("not understood"));
    sentences.extend(warnings.map(|warning| format!("Warning: {warning}.")));
    Ok(())
}
