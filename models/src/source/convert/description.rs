//! The JSON and text files that describe a checkpoint.

use std::io;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::source::text;

/// The files besides the weights that a conversion reads, if they are there.
pub(in crate::source) const DESCRIPTION_FILES: [&str; 9] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

/// Whether it is named as sentence-transformers names its modules' folders: `1_Pooling`, `2_Dense`.
pub(in crate::source) fn is_module_folder(name: &str) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
    name.split_once('_').is_some_and(|(number, class)| number.parse::<u8>().is_ok() && is_word(class))
}

/// Why a checkpoint cannot be converted, as the end of a sentence.
pub(super) type ConvertError = Box<dyn std::error::Error>;

/// A description file's text, if there is such a file.
pub(super) fn read_text(folder: &Path, name: &str) -> Result<Option<String>, ConvertError> {
    match text::read_text(&folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => Ok(Some(result.map_err(|error| format!("{name}: {error}"))?)),
    }
}

/// An absent file reads as an empty object.
pub(super) fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T, ConvertError> {
    let text = read_text(folder, name)?;
    Ok(serde_json::from_str(text.as_deref().unwrap_or("{}")).map_err(|error| format!("{name}: {error}"))?)
}
