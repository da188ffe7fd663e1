//! A checkpoint's tokenizer, chat template and generation settings as GGUF keys.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::description::{ConvertError, read_json, read_text};
use super::subwords::{describe_unigram, describe_wordpiece};
use crate::gguf::Metadata;
use crate::tokenizer::{END_IDS, PreTokenizer, Stage, TokenType};

/// `tokenizer.json`.
#[derive(Deserialize)]
pub(super) struct Pipeline {
    pub model: TokenizerModel,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Deserialize)]
pub(super) struct TokenizerModel {
    /// Each token's id, or Unigram's list of tokens with their scores.
    pub vocab: Value,
    /// Only BPE has them.
    merges: Option<Vec<Merge>>,
    unk_token: Option<String>,
    unk_id: Option<u32>,
    pub continuing_subword_prefix: Option<String>,
    /// What tells SentencePiece from byte-level BPE.
    #[serde(default)]
    pub byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
}

/// `size` is the number of rows in the embedding, which may be more than the tokenizer has tokens.
pub(super) fn describe(folder: &Path, size: usize, metadata: &mut Metadata) -> Result<(), ConvertError> {
    let pipeline: Pipeline = read_json(folder, "tokenizer.json")?;
    let (mut texts, types) = tokens(&pipeline, size)?;
    let merges = pipeline.model.merges.iter().flatten().map(|merge| match merge {
        Merge::Joined(pair) => pair.clone(),
        Merge::Pair(pair) => pair.join(" "),
    });
    let lowercases = read_json::<Value>(folder, "sentence_bert_config.json")?["do_lower_case"] == true;
    if pipeline.model.merges.is_none() && !pipeline.model.vocab.is_array() {
        describe_wordpiece(&pipeline, (&mut texts, &types), lowercases, metadata)?;
    } else if lowercases {
        return Err("sentence_bert_config.json's do_lower_case cannot be carried over".into());
    } else if pipeline.model.vocab.is_array() {
        describe_unigram(&pipeline, size, metadata)?;
    } else if pipeline.model.byte_fallback {
        describe_sentence_piece(&pipeline, merges, size, metadata)?;
    } else {
        describe_byte_level(&pipeline, merges, metadata)?;
    }

    let settings: Value = read_json(folder, "tokenizer_config.json")?;
    let generation: Value = read_json(folder, "generation_config.json")?;
    let config: Value = read_json(folder, "config.json")?;
    let names: Value = read_json(folder, "special_tokens_map.json")?;
    let id_of = |text: &str| (0u32..).zip(&texts).find_map(|(id, candidate)| (candidate == text).then_some(id));
    let ids = |value: &Value| -> Vec<u32> {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        values.iter().filter_map(Value::as_u64).filter(|&id| id < size as u64).map(|id| id as u32).collect()
    };
    for (role, key) in [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")]
    {
        let text =
            [&settings[role], &names[role]].into_iter().find_map(|token| token.as_str().or(token["content"].as_str()));
        if let Some(id) = text.and_then(id_of).or(ids(&config[format!("{role}_id")]).first().copied()) {
            metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id);
        }
    }
    if let Some(id) = pipeline.model.unk_token.as_deref().and_then(id_of).or(pipeline.model.unk_id) {
        metadata.set("tokenizer.ggml.unknown_token_id", id);
    }
    metadata.set(END_IDS, [ids(&generation["eos_token_id"]), ids(&config["eos_token_id"])].concat());
    let starts_with_token =
        steps(&pipeline.post_processor).iter().any(|step| step["single"][0]["SpecialToken"].is_object());
    metadata.set("tokenizer.ggml.add_bos_token", settings["add_bos_token"].as_bool().unwrap_or(starts_with_token));
    let architecture = metadata.string("general.architecture")?.unwrap_or_default();
    if ["pooling_type", "attention.causal"].iter().any(|name| metadata.get(&format!("{architecture}.{name}")).is_some())
    {
        describe_frame(&pipeline.post_processor, id_of, metadata);
    }
    metadata.set("tokenizer.ggml.tokens", texts).set("tokenizer.ggml.token_type", types);

    describe_templates(read_text(folder, "chat_template.jinja")?, &settings["chat_template"], metadata);
    describe_sampling(&generation, metadata);
    Ok(())
}

/// The special tokens around an embedder's text. They need not be those that start and end a chat.
fn describe_frame(post_processor: &Value, id_of: impl Fn(&str) -> Option<u32>, metadata: &mut Metadata) {
    let token = |role: &str, piece: fn(&[Value]) -> Option<&Value>| {
        steps(post_processor).into_iter().find_map(|step| {
            let templated = step["single"].as_array().and_then(|pieces| piece(pieces)?["SpecialToken"]["id"].as_str());
            id_of(templated.or(step[role][0].as_str())?)
        })
    };
    let (start, end) = (token("cls", <[_]>::first), token("sep", <[_]>::last));
    metadata.set("tokenizer.ggml.add_bos_token", start.is_some()).set("tokenizer.ggml.add_eos_token", end.is_some());
    for (name, id) in [("bos", start), ("eos", end), ("seperator", end)] {
        id.into_iter().for_each(|id| _ = metadata.set(&format!("tokenizer.ggml.{name}_token_id"), id));
    }
}

fn tokens(pipeline: &Pipeline, size: usize) -> Result<(Vec<String>, Vec<i32>), ConvertError> {
    let model = &pipeline.model;
    let is_byte = |text: &str| model.byte_fallback && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
    let by_id = model.vocab.as_object().into_iter().flatten().map(|(text, id)| Some((id.as_u64()?, text.as_str())));
    let listed =
        (0..).zip(model.vocab.as_array().into_iter().flatten()).map(|(id, entry)| Some((id, entry[0].as_str()?)));
    let learnt: Vec<_> = by_id.chain(listed).collect::<Option<_>>().ok_or("its tokenizer.json has a damaged vocab")?;
    let learnt = learnt
        .into_iter()
        .map(|(id, text)| (id, text, if is_byte(text) { TokenType::Byte } else { TokenType::Normal }));
    let added = pipeline.added_tokens.iter().map(|token| {
        (
            token.id.into(),
            token.content.as_str(),
            if token.special { TokenType::Control } else { TokenType::UserDefined },
        )
    });
    let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), TokenType::Unused as i32)).collect();
    for (id, text, kind) in learnt.chain(added) {
        let slot = tokens.get_mut(id as usize);
        *slot.ok_or_else(|| format!("its tokenizer has the id {id}, but its embedding only {size} rows"))? =
            (text.to_owned(), kind as i32);
    }
    Ok(tokens.into_iter().unzip())
}

/// The steps of one part of the pipeline, with sequences flattened.
pub(super) fn steps(part: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "processors"].into_iter().find_map(|key| part[key].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None if part.is_null() => Vec::new(),
        None => vec![part],
    }
}

pub(super) fn unknown(part: &str, step: &Value) -> ConvertError {
    format!("the {part} in its tokenizer.json is not one that candor has: {step}").into()
}

fn describe_byte_level(
    pipeline: &Pipeline,
    merges: impl Iterator<Item = String>,
    metadata: &mut Metadata,
) -> Result<(), ConvertError> {
    let normalizers = steps(&pipeline.normalizer);
    if let Some(step) = normalizers.iter().find(|step| step["type"] != "NFC") {
        return Err(unknown("normalizer", step));
    }
    let mut stages = Vec::new();
    for step in steps(&pipeline.pre_tokenizer) {
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
            (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
                stages.extend((step["use_regex"] != false).then_some(PreTokenizer::BYTE_LEVEL));
            }
            (Some("Digits"), _) if step["individual_digits"] == true => stages.push(Stage::Isolate(r"\p{N}")),
            (Some("Split"), Some(pattern)) if step["behavior"] == "Isolated" => stages.push(Stage::Isolate(pattern)),
            _ => return Err(unknown("pre-tokenizer", step)),
        }
    }
    let pre = PreTokenizer::all().find(|pre| pre.stages == stages && pre.whole_words == pipeline.model.ignore_merges);
    let pre = pre.ok_or_else(|| unknown("pre-tokenizer", &pipeline.pre_tokenizer))?;
    metadata.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", pre.names[0]);
    metadata.set("tokenizer.ggml.normalizer.nfc", !normalizers.is_empty());
    metadata.set("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
    Ok(())
}

fn describe_sentence_piece(
    pipeline: &Pipeline,
    merges: impl Iterator<Item = String>,
    size: usize,
    metadata: &mut Metadata,
) -> Result<(), ConvertError> {
    let mut space_prefix = false;
    for step in [steps(&pipeline.normalizer), steps(&pipeline.pre_tokenizer)].concat() {
        match step["type"].as_str() {
            Some("Replace") if step["content"] == "▁" => {}
            // Gemma splits at spaces once there are none left.
            Some("Split") if step["pattern"]["String"] == " " && pipeline.normalizer["content"] == "▁" => {}
            Some("Prepend") if step["prepend"] == "▁" => space_prefix = true,
            Some("Metaspace") => space_prefix |= step["prepend_scheme"] != "never" && step["add_prefix_space"] != false,
            _ => return Err(unknown("step", step)),
        }
    }
    // The merges were listed from the scores, best first, so the first merge that makes a token gives its rank.
    let mut scores = vec![-1e9f32; size];
    for (rank, merge) in merges.enumerate() {
        if let Some(id) = pipeline.model.vocab[merge.replacen(' ', "", 1)].as_u64() {
            scores[id as usize] = scores[id as usize].max(-(rank as f32));
        }
    }
    metadata.set("tokenizer.ggml.model", "llama").set("tokenizer.ggml.scores", scores);
    metadata.set("tokenizer.ggml.add_space_prefix", space_prefix);
    Ok(())
}

/// `chat_template.jinja` wins over the setting, which is one template or a list of named ones.
fn describe_templates(file: Option<String>, setting: &Value, metadata: &mut Metadata) {
    const KEY: &str = "tokenizer.chat_template";
    if let Some(template) = file.as_deref().or(setting.as_str()) {
        metadata.set(KEY, template);
        return;
    }
    for entry in setting.as_array().into_iter().flatten() {
        if let (Some(name), Some(template)) = (entry["name"].as_str(), entry["template"].as_str()) {
            metadata.set(&if name == "default" { KEY.to_owned() } else { format!("{KEY}.{name}") }, template);
        }
    }
}

fn describe_sampling(generation: &Value, metadata: &mut Metadata) {
    for (from, to) in
        [("temperature", "temp"), ("top_p", "top_p"), ("min_p", "min_p"), ("repetition_penalty", "penalty_repeat")]
    {
        if let Some(value) = generation[from].as_f64() {
            metadata.set(&format!("general.sampling.{to}"), value as f32);
        }
    }
    if let Some(top_k) = generation["top_k"].as_i64().and_then(|top_k| i32::try_from(top_k).ok()) {
        metadata.set("general.sampling.top_k", top_k);
    }
}
