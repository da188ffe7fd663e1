//! Reads a file into a [`Spec`]: its architecture describes each layer, and every tensor must find a place.

use std::ops::Range;
use std::sync::OnceLock;

use candor_kernels::RmsNorm;

use crate::arch::{self, Structure};
use crate::draft::is_only_prediction_layer;
use crate::error::{ModelError, Result, refuse};
use crate::gguf::Gguf;
use crate::keys::Keys;
use crate::rope::{Nope, Positions, RopeOverrides};
use crate::spec::{
    ANY, BertEmbeddings, Block, Embedder, HyperConnection, PerLayerEmbeddings, Pooling, Spec, Tensors, assign_groups,
    make_bidirectional,
};
use crate::tokenizer::segment_separator;

const ADDS_EOS: &str = "tokenizer.ggml.add_eos_token";

impl Spec {
    pub fn read(file: &Gguf, rope: &RopeOverrides) -> Result<Spec> {
        Spec::read_unnamed(file, rope, 0).map_err(blame(file))
    }

    /// Its caches are numbered from `cache_count` on.
    pub(crate) fn read_unnamed(file: &Gguf, flags: &RopeOverrides, mut cache_count: usize) -> Result<Spec> {
        if let Some(what) = file.metadata().companion() {
            refuse!("this is not a model, but {what}");
        }
        if is_only_prediction_layer(file) {
            refuse!(
                "this is not a model, but the prediction layer of one; serve that model, and give this file to -md"
            );
        }
        let keys = Keys::new(file.metadata())?;
        let mut tensors = Tensors::new(file.tensors());
        let architecture = arch::of_file(keys, &tensors)?;
        let bidirectional =
            architecture.structure != Structure::Decoder || keys.flag("attention.causal")? == Some(false);
        let pooling = Pooling::read(keys, &tensors)?;
        if bidirectional && pooling.is_none() {
            refuse!(
                "this is an encoder, and {} does not say how it pools; pass the one that its model card names, as \
                 --pooling mean, cls or last",
                keys.key("pooling_type")
            );
        }
        let mut positions = Positions::read(keys, architecture.rope, flags)?;
        positions.read_divisors(&mut tensors)?;

        let width = keys.required_count("embedding_length")?;
        let (blocks, mut predictors) =
            (keys.required_count("block_count")?, keys.count("nextn_predict_layers")?.unwrap_or(0));
        // Some files count prediction layers that they leave out of both their tensors and `block_count`.
        let predicts = file.tensors().iter().any(|tensor| tensor.name.contains(".nextn."));
        if predictors < blocks && !predicts && tensors.has(&format!("blk.{}.attn_norm.weight", blocks - 1)) {
            predictors = 0;
        }
        let count = blocks.saturating_sub(predictors);
        if count == 0 {
            let key = keys.key("nextn_predict_layers");
            refuse!("{key} is {predictors}, which leaves no layer to run; use the main model's file");
        }
        let name = "attention.layer_norm_rms_epsilon";
        let epsilon = keys.required(name, keys.number(name)?.or(architecture.epsilon))? as f32;

        let embedding = tensors.matrix("token_embd.weight", [1, ANY, width])?;
        let mut layers = Vec::new();
        for index in 0..count {
            // An encoder's window is as wide, and has the query in its middle.
            let reach = |window: usize| if bidirectional { window / 2 + 1 } else { window };
            let sliding_window = architecture.sliding_window(keys, index)?.map(reach);
            let (tensors, positions, cache_count) = (&mut tensors, &mut positions, &mut cache_count);
            let vocab = embedding.rows();
            let mut block = Block {
                index,
                layers: count,
                width,
                vocab,
                epsilon,
                sliding_window,
                keys,
                tensors,
                positions,
                earlier: &layers,
                cache_count,
            };
            let layer = (architecture.layer)(&mut block)?;
            layers.push(layer);
        }
        if bidirectional {
            make_bidirectional(&mut layers)?;
        }
        let (trained_context, scaled_context) = (positions.trained_context(), positions.scaled_context());
        let (rope, mut warnings) = positions.into_reports()?;
        let is_bert = architecture.structure == Structure::Bert;
        let learned = (architecture.rope.nope == Nope::Learned).then_some(scaled_context);
        let mut bert_embeddings =
            is_bert.then(|| BertEmbeddings::read(&mut tensors, width, epsilon, learned)).transpose()?;
        if let Some(embeddings) = bert_embeddings.as_mut().filter(|_| pooling == Some(Pooling::Rank)) {
            embeddings.separator = segment_separator(keys.metadata);
        }
        let per_layer_embeddings = PerLayerEmbeddings::read(&mut tensors, &layers, &embedding, epsilon)?;
        let read_hc = || HyperConnection::read(keys, &mut tensors, "output_hc", width, epsilon, true);
        let output_hc = architecture.hyper_connections.then(read_hc).transpose()?;
        let output_norm = (!is_bert).then(|| tensors.vector("output_norm.weight", 1, width)).transpose()?;
        let output_norm = output_norm.map(|weight| RmsNorm { weight, epsilon });
        let read_embedder = |pooling| Embedder::read(keys, &mut tensors, &embedding, (pooling, bidirectional));
        let (embedder, head) = pooling.map(read_embedder).transpose()?.unzip();
        let mut output = match (embedder, tensors.has("output.weight")) {
            (Some(_), _) => None,
            (None, true) => Some(tensors.linear("output", [1, embedding.rows(), width])?),
            (None, false) => Some(embedding.clone().into()),
        };

        let scales = (architecture.scales)(keys, count)?;
        output.iter_mut().for_each(|output| output.rescale(scales.logits as f32));
        if pooling == Some(Pooling::Last) && !bidirectional && keys.metadata.boolean(ADDS_EOS)? != Some(true) {
            warnings.push(format!(
                "the last token is pooled, but the file adds no end token to a text. If the model card has one, as \
                 Qwen3-Embedding's does, pass --override-kv {ADDS_EOS}=bool:true"
            ));
        }
        let groups = assign_groups(&mut layers);
        let slides =
            layers.iter().filter_map(|layer| layer.self_attn()).any(|self_attn| self_attn.cache.window.is_some());
        let listed = keys.has("attention.sliding_window_pattern");
        if keys.count("attention.sliding_window")?.is_some_and(|window| window < scaled_context) && !slides && !listed {
            let key = keys.key("attention.sliding_window");
            warnings
                .push(format!("{key} is set, but the file does not say which layers slide; all see the whole window"));
        }
        skip_known_unused(&mut tensors, count..count + predictors);
        tensors.check_all_read(architecture.name)?;
        Ok(Spec {
            architecture: architecture.name,
            trained_context,
            scaled_context,
            rope,
            warnings,
            weights_bytes: tensors.bytes + tensors.made_bytes,
            made_bytes: tensors.made_bytes,
            groups,
            embedding,
            shares_embedding: false,
            embedding_scale: scales.embedding as f32,
            bert_embeddings,
            per_layer_embeddings,
            prediction_input: None,
            layers,
            cache_count,
            output_hc,
            output_norm,
            output,
            embedder,
            head: head.unwrap_or_default(),
            logit_cap: scales.logit_cap.map(|cap| cap as f32),
            draft: None,
            layer_needs: OnceLock::new(),
        })
    }
}

/// Puts a file's name before a refusal.
pub(crate) fn blame(file: &Gguf) -> impl Fn(ModelError) -> ModelError {
    |error| ModelError::Refused(format!("{}: {error}", file.path().display()))
}

fn skip_known_unused(tensors: &mut Tensors, prediction_layers: Range<usize>) {
    let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
    let is_predictor = |name: &str| layer_of(name).is_some_and(|layer| prediction_layers.contains(&layer));
    tensors.skip(|name| is_predictor(name) || name.starts_with("mtp."));
    let towers =
        tensors.skip(|name| ["v.", "mm.", "a.", "model.vision_tower."].iter().any(|prefix| name.starts_with(prefix)));
    if towers > 0 {
        tracing::info!("skipping {towers} tensors for images or audio, which text generation does not use");
    }
}
