//! What a file's context and RoPE keys mean, in sentences, even if candor cannot run its architecture.
//!
//! The keys go through the code that a load uses, layer by layer, so the two refuse the same keys.

use std::cmp::Ordering;

use candor_kernels::RopeStyle;

use crate::arch::{self, Structure};
use crate::error::Result;
use crate::gguf::Metadata;
use crate::keys::Keys;
use crate::rope::{Nope, Positions, RopeOverrides, RopeScaling, Rules, Scaling};

/// Far above any model's depth, this bounds the work that a damaged `block_count` can ask for.
const MOST_LAYERS: usize = 1024;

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
    if let Err(error) = arch::find(keys.architecture) {
        sentences.push(format!("{error}. What follows reads the keys in the usual way."));
    }
    let rules = rules(keys);
    let mut positions = Positions::read(keys, rules, &RopeOverrides::default())?;
    let is_learned = rules.nope == Nope::Learned;
    match is_learned {
        true => {
            sentences.push("Each position has a learned embedding, so no scaling can extend that window.".to_owned())
        }
        false => explain_scaling(positions.scaling(), declared, positions.scaled_context(), sentences),
    }

    let layers = layers(keys)?;
    let usual = arch::find(keys.architecture).ok().and_then(|architecture| architecture.window);
    if let Some(window) =
        keys.count("attention.sliding_window")?.or(usual).filter(|_| layers.iter().any(|layer| layer.1))
    {
        if keys.has("attention.compress_ratios") {
            sentences.push(
                "Layers with a compression ratio also see pooled entries, and do not count as sliding.".to_owned(),
            );
        }
        let unscaled = if rules.scale_sliding_layers { "" } else { ", and their positions are not scaled" };
        let encodes = arch::find(keys.architecture).is_ok_and(|known| known.structure != Structure::Decoder);
        let which = if encodes || keys.flag("attention.causal")? == Some(false) { "nearest" } else { "last" };
        sentences.push(format!("Sliding layers see only the {which} {window} tokens{unscaled}."));
    }
    sentences.extend(positions.warnings().iter().map(|warning| format!("Warning: {warning}.")));
    let (all, mut unrotated) = (layers.len(), 0);
    for (index, sliding, head_dim) in layers {
        unrotated += usize::from(positions.describe(index, sliding, head_dim)?.dims == 0);
    }
    if unrotated > 0 && !is_learned {
        sentences.push(format!("Of {all} layers with attention, {unrotated} have no position embedding."));
    }
    positions.into_reports().map(drop)
}

fn explain_scaling(scaling: &Scaling, declared: usize, longest: usize, sentences: &mut Vec<String>) {
    let (kind, factor, magnitude) = (scaling.kind.value, scaling.factor.value, scaling.magnitude.value);
    let stretch = |original: usize| {
        let reach = (factor * original as f64).round() as usize;
        let verdict = match reach.cmp(&declared) {
            Ordering::Equal => "which is the declared window".to_owned(),
            Ordering::Less => "less than the declared window: quality may fall past that point".to_owned(),
            Ordering::Greater if longest > declared => {
                format!("more than the declared window: --ctx {longest} serves all of it")
            }
            Ordering::Greater => format!(
                "more than the declared window: if the model card confirms that original window, --yarn-orig-ctx \
                 {original} serves all of it"
            ),
        };
        format!("an original window of {original} tokens: {factor} x {original} = {reach}, {verdict}")
    };
    sentences.push(match (kind, scaling.original_context.map(|original| stretch(original.value))) {
        (RopeScaling::Yarn, Some(stretch)) => format!("YaRN stretches {stretch}."),
        (RopeScaling::Linear, Some(stretch)) => format!("Linear scaling stretches {stretch}."),
        (RopeScaling::LongRope, _) => format!(
            "LongRoPE stretches an original window of {} tokens. Its long factors hold at every position, unless \
             --ctx keeps within that window, which chooses the short ones.",
            scaling.original_context.map_or(declared, |original| original.value)
        ),
        (RopeScaling::Linear, None) => format!("Linear scaling divides every position by {factor}."),
        _ => "No key scales positions, though a rope_freqs tensor may (Llama 3.1 and later). A file without scaling \
              may declare more than the native window on its model card: Qwen3 declares 40960 and is native to 32768. \
              If the card offers a longer window through YaRN, pass --rope-scaling yarn --rope-scale FACTOR \
              --yarn-orig-ctx NATIVE."
            .to_owned(),
    });
    if scaling.kind.source == "architecture" {
        sentences.push("No key states that scaling: the architecture implies it.".to_owned());
    }
    if scaling.factor.source == "derived" {
        sentences.push("No key states the factor: it is the declared window over the original one.".to_owned());
    }
    if kind == RopeScaling::Yarn || magnitude != 1.0 {
        sentences.push(format!("Cosines and sines are multiplied by {magnitude:.4}."));
    }
    sentences.extend(scaling.notes.iter().map(|note| format!("Note: {note}.")));
}

pub(crate) fn rules(keys: Keys) -> Rules {
    arch::find(keys.architecture).map_or(Rules::paired(RopeStyle::Neox), |architecture| architecture.rope)
}

/// Each layer with attention: its number, whether it only slides, and the size of its heads, as far as the keys tell.
pub(crate) fn layers(keys: Keys) -> Result<Vec<(usize, bool, usize)>> {
    let Ok(architecture) = arch::find(keys.architecture) else {
        // Which layers are which is not known, so there is one of each kind, and a head may be as wide as it likes.
        let kinds = [false].into_iter().chain(keys.count("attention.sliding_window")?.map(|_| true));
        let layer = |sliding| Ok((0, sliding, head_dim(keys, 0, sliding)?.unwrap_or(usize::MAX - 1)));
        return kinds.map(layer).collect();
    };
    let (blocks, predictors) = (keys.required_count("block_count")?, keys.count("nextn_predict_layers")?.unwrap_or(0));
    let layer = |index| {
        let pools = keys.layer_count("attention.compress_ratios", index)?.is_some();
        let sliding = architecture.sliding_window(keys, index)?.is_some() && !pools;
        let head_dim = match architecture.rope.latent {
            true => keys.required_count("attention.kv_lora_rank")? + keys.required_count("rope.dimension_count")?,
            false => keys.required("attention.head_count", head_dim(keys, index, sliding)?)?,
        };
        Ok((index, sliding, head_dim))
    };
    let attends = |index: &usize| !matches!(keys.layer_entry("attention.head_count_kv", *index), Ok(Some(0)));
    (0..blocks.saturating_sub(predictors).clamp(1, MOST_LAYERS)).filter(attends).map(layer).collect()
}

fn head_dim(keys: Keys, layer: usize, sliding: bool) -> Result<Option<usize>> {
    let stated = keys.head_length("attention.key_length", sliding)?;
    let shape = keys.count("embedding_length")?.zip(keys.layer_count("attention.head_count", layer)?);
    Ok(stated.or(shape.map(|(width, heads)| width.div_ceil(heads))))
}
