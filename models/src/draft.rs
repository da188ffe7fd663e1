//! Gives a [`Spec`] what drafts for it: a smaller model, or a prediction layer that was trained with it.

use std::sync::OnceLock;

use crate::arch;
use crate::error::{Result, refuse};
use crate::gguf::{Gguf, Metadata};
use crate::keys::Keys;
use crate::reader::blame;
use crate::rope::{Positions, RopeOverrides};
use crate::spec::{Block, PredictionInput, Spec, Tensors, assign_groups};
use crate::tokenizer::TOKENS;

/// The sizes of one family have the same tokens, but for the padding at their end and a few that are named anew.
const MOST_OTHER_TOKENS: usize = 128;

/// Ollama's blobs have such layers under other names, which are not read.
pub fn has_prediction_layer(file: &Gguf) -> bool {
    file.tensors().iter().any(|tensor| tensor.name.ends_with(".nextn.eh_proj.weight"))
}

/// Whether it is an `mtp-` file, which has its model's header and none of its other layers.
pub fn is_only_prediction_layer(file: &Gguf) -> bool {
    has_prediction_layer(file) && !file.tensors().iter().any(|tensor| tensor.name.starts_with("blk.0."))
}

fn check_vocabulary(own: &Metadata, draft: &Metadata) -> Result<()> {
    let [own, draft] = [own.strings(TOKENS)?, draft.strings(TOKENS)?].map(Option::unwrap_or_default);
    let is_padding = |token: &[u8]| token.starts_with(b"[PAD");
    let differs = |id: &usize| match (own.get(*id), draft.get(*id)) {
        (Some(own), Some(draft)) => own != draft && !is_padding(own) && !is_padding(draft),
        (own, draft) => !own.or(draft).is_some_and(|token| is_padding(token)),
    };
    let others = Vec::from_iter((0..own.len().max(draft.len())).filter(differs));
    // In a small vocabulary, few tokens are a large part.
    if others.len() <= MOST_OTHER_TOKENS.min(own.len() / 32) {
        return Ok(());
    }
    let spelled = |tokens: &[&[u8]]| {
        tokens.get(others[0]).map_or("missing".into(), |token| format!("{:?}", String::from_utf8_lossy(token)))
    };
    refuse!(
        "its vocabulary is not the model's: it has {} tokens where the model has {}, and {} differ, such as token {}, which \
         is {} here and {} in the model; use a smaller model of the same family, or leave the draft model out",
        draft.len(),
        own.len(),
        others.len(),
        others[0],
        spelled(&draft),
        spelled(&own)
    )
}

impl Spec {
    /// `own` is the header of this spec's file.
    pub fn add_draft_model(&mut self, own: &Metadata, file: &Gguf, rope: &RopeOverrides) -> Result<()> {
        let draft = Spec::read_unnamed(file, rope, self.cache_count).map_err(blame(file))?;
        if draft.embedder.is_some() {
            refuse!("{} is an embedding model, which cannot draft; leave it out", file.path().display());
        }
        check_vocabulary(own, file.metadata()).map_err(blame(file))?;
        self.add_draft(draft);
        Ok(())
    }

    /// Reads the first prediction layer of the model's own file, or of its `mtp-` file.
    pub fn add_prediction_layer(&mut self, file: &Gguf, rope: &RopeOverrides) -> Result<()> {
        self.add_draft(self.read_prediction_layer(file, rope).map_err(blame(file))?);
        Ok(())
    }

    pub fn remove_draft(&mut self) {
        (self.groups, self.draft, self.layer_needs) = (assign_groups(&mut self.layers), None, OnceLock::new());
    }

    fn add_draft(&mut self, mut draft: Spec) {
        self.groups = assign_groups(self.layers.iter_mut().chain(&mut draft.layers));
        draft.groups.clone_from(&self.groups);
        (self.draft, self.layer_needs) = (Some(Box::new(draft)), OnceLock::new());
    }

    fn read_prediction_layer(&self, file: &Gguf, flags: &RopeOverrides) -> Result<Spec> {
        let keys = Keys::new(file.metadata())?;
        let (architecture, index, width) = (arch::find(keys.architecture)?, self.layers.len(), self.hidden_size());
        let (its_width, predictors) = (keys.required_count("embedding_length")?, keys.count("nextn_predict_layers")?);
        let its_layers = keys.required_count("block_count")?.saturating_sub(predictors.unwrap_or(0));
        if (architecture.name, its_layers, its_width) != (self.architecture, index, width) {
            refuse!(
                "this predicts for a {} of {its_layers} layers, {its_width} wide, and the model is a {} of {index} layers, \
                 {width} wide; use the mtp- file that was made with the model",
                architecture.name,
                self.architecture
            );
        }
        let (true, Some(own_norm)) = (architecture.predicts, &self.output_norm) else {
            refuse!("candor does not run the prediction layers of {}", architecture.name);
        };
        let (mut tensors, mut cache_count) = (Tensors::new(file.tensors()), self.cache_count);
        let mut positions = Positions::read(keys, architecture.rope, flags)?;
        positions.read_divisors(&mut tensors)?;
        let mut block = Block {
            index,
            layers: index,
            width,
            vocab: self.vocab(),
            epsilon: own_norm.epsilon,
            sliding_window: None,
            keys,
            tensors: &mut tensors,
            positions: &mut positions,
            earlier: &[],
            cache_count: &mut cache_count,
        };
        let (input, layer) = (PredictionInput::read(&mut block)?, (architecture.layer)(&mut block)?);
        // An `mtp-` file has copies of the model's own tables too, which need not take memory twice.
        let mut table = |stem: &str| block.has(stem).then(|| block.linear(stem, self.vocab(), width)).transpose();
        let (embedding, output) = (table("nextn.embed_tokens")?, table("nextn.shared_head_head")?);
        let output_norm = match block.has("nextn.shared_head_norm") {
            true => block.norm("nextn.shared_head_norm", width)?,
            false => own_norm.clone(),
        };
        let prefix = block.name("");
        tensors.skip(|name| !name.starts_with(&prefix));
        tensors.check_all_read(architecture.name)?;
        Ok(Spec {
            rope: Vec::new(),
            warnings: Vec::new(),
            weights_bytes: tensors.bytes + tensors.made_bytes,
            made_bytes: tensors.made_bytes,
            groups: Vec::new(),
            shares_embedding: embedding.is_none(),
            embedding: embedding.map_or_else(|| self.embedding.clone(), |table| table.weight),
            bert_embeddings: None,
            per_layer_embeddings: None,
            prediction_input: Some(input),
            layers: vec![layer],
            cache_count,
            output_hc: None,
            output_norm: Some(output_norm),
            output: output.or_else(|| self.output.clone()),
            head: Vec::new(),
            draft: None,
            layer_needs: OnceLock::new(),
            ..*self
        })
    }
}
