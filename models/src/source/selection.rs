//! Which of a folder's or a repository's files make the model that was asked for. Only their names are looked at.
//!
//! An error here completes a sentence that starts with the folder or repository.

use std::collections::BTreeMap;

use super::convert::{DESCRIPTION_FILES, is_module_folder};
use crate::gguf::ShardName;

/// What is taken when no quantization is named: the usual four-bit files first, then ever larger ones.
const PREFERRED: [&str; 14] = [
    "Q4_K_M",
    "Q4_K_XL",
    "Q4_K_S",
    "Q4_0",
    "MXFP4",
    "MXFP4_MOE",
    "IQ4_XS",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
    "F16",
    "FP16",
    "BF16",
    "F32",
];

/// How the names of draft heads begin. A model that has such a head inside has the word later in its name.
const DRAFTS: [&str; 4] = ["mtp", "dflash", "eagle3", "dspark"];

#[derive(Debug, PartialEq)]
pub(super) enum FileSelection {
    /// Every shard, in order.
    Gguf(Vec<String>),
    /// The weights come last, so that a download that has them has the rest too.
    Safetensors(Vec<String>),
}

impl FileSelection {
    pub(super) fn files(&self) -> &[String] {
        let (FileSelection::Gguf(files) | FileSelection::Safetensors(files)) = self;
        files
    }
}

/// A GGUF's name without its extension and shard number.
pub(super) fn stem(name: &str) -> &str {
    ShardName::parse(name).map_or(name.strip_suffix(".gguf").unwrap_or(name), |shard| shard.prefix)
}

/// A folder may hold unrelated models, so there is no default among several.
pub(super) fn in_folder(files: &[String]) -> Result<FileSelection, String> {
    let models = gguf_models(files);
    match models[..] {
        [] => safetensors(files),
        [only] => Ok(shards_of(only)),
        _ => Err(format!("holds several models; name one of them: {}", models.join(", "))),
    }
}

/// `wanted` is a quantization such as `Q4_K_M`, in either case, or a file's name.
pub(super) fn in_repository(files: &[String], wanted: Option<&str>) -> Result<FileSelection, String> {
    if let Some(wanted) = wanted.filter(|wanted| is_prediction_file(wanted) || wanted.eq_ignore_ascii_case("mtp")) {
        return prediction_file(files, wanted);
    }
    let models = gguf_models(files);
    if models.is_empty() {
        let selection = safetensors(files)?;
        return match wanted.filter(|wanted| !wanted.eq_ignore_ascii_case("Q8_0")) {
            Some(wanted) => Err(format!("has only safetensors, which convert to Q8_0; leave out \":{wanted}\"")),
            None => Ok(selection),
        };
    }
    let found = match wanted {
        Some(wanted) => matching(&models, wanted),
        None => PREFERRED
            .iter()
            .map(|quant| matching(&models, quant))
            .find(|found| !found.is_empty())
            .unwrap_or(models.clone()),
    };
    let remedy =
        |among: &[&str]| format!("after a colon, name the quantization or the file, from: {}", among.join(", "));
    match found[..] {
        [only] => Ok(shards_of(only)),
        [] => Err(format!("has no {} file; {}", wanted.unwrap_or_default(), remedy(&models))),
        _ => Err(format!("has several files that fit; {}", remedy(&found))),
    }
}

/// Each of a repository's models, with what asks for it after a colon: its quantization, or else its file's name.
pub(super) fn every_choice(files: &[String]) -> Vec<(Option<String>, FileSelection)> {
    let models = gguf_models(files);
    if models.is_empty() {
        return Vec::from_iter(safetensors(files).map(|selection| (None, selection)));
    }
    let choice = |&file: &&str| {
        let quant = stem(file).rsplit(['-', '.', '/']).next().filter(|quant| matching(&models, quant) == [file]);
        (Some(quant.unwrap_or(stem(file)).to_owned()), shards_of(file))
    };
    models.iter().map(choice).collect()
}

fn file_name(file: &str) -> String {
    file.rsplit('/').next().unwrap_or(file).to_lowercase()
}

fn is_prediction_file(file: &str) -> bool {
    file_name(file).starts_with("mtp-")
}

fn prediction_files(files: &[String]) -> Vec<&str> {
    let mut found = Vec::from_iter(
        files.iter().map(String::as_str).filter(|file| is_prediction_file(file) && file.ends_with(".gguf")),
    );
    found.sort_unstable();
    found
}

/// `wanted` is `mtp`, `mtp-` and a quantization, or a file's name.
fn prediction_file(files: &[String], wanted: &str) -> Result<FileSelection, String> {
    let (all, name) = (prediction_files(files), file_name(wanted));
    let choices = match name.strip_prefix("mtp-") {
        Some(quant) => vec![wanted, quant],
        None => [&PREFERRED[..], &["mtp"]].concat(),
    };
    match choices.iter().find_map(|choice| matching(&all, choice).first().copied()) {
        Some(file) => Ok(shards_of(file)),
        None if all.is_empty() => Err("has no mtp- file".into()),
        None => Err(format!("has no {wanted} file; after a colon, name one of: {}", all.join(", "))),
    }
}

/// The `mtp-` file that is named as a model's is, best with the same quantization too.
pub(super) fn prediction_file_of<'a>(model: &str, files: &'a [String]) -> Option<&'a str> {
    let without_quant =
        |stem: &str| stem.rsplit_once(['-', '.']).map(|(name, _)| name.trim_end_matches("-ud").to_owned());
    let (model, all) = (file_name(stem(model)), prediction_files(files));
    let named = || all.iter().filter_map(|file| Some((*file, file_name(stem(file)).strip_prefix("mtp-")?.to_owned())));
    let is_of_model = |name: &String| {
        [Some(name.clone()), without_quant(name)].iter().any(|own| own.is_some() && *own == without_quant(&model))
    };
    named()
        .find(|(_, name)| *name == model)
        .or_else(|| named().find(|(_, name)| is_of_model(name)))
        .map(|(file, _)| file)
}

/// One file of each model, leaving out the GGUFs that only accompany a model.
pub(super) fn gguf_models(files: &[String]) -> Vec<&str> {
    let is_model = |file: &&str| {
        let name = file_name(file);
        let is_draft = |kind: &&str| name.strip_prefix(kind).is_some_and(|rest| rest.starts_with(['-', '_', '.']));
        let is_companion = name.contains("mmproj") || name.starts_with('.') || DRAFTS.iter().any(is_draft);
        file.ends_with(".gguf") && !is_companion && !name.ends_with("imatrix.gguf") && !name.starts_with("imatrix")
    };
    let mut by_stem = BTreeMap::new();
    for file in files.iter().map(String::as_str).filter(is_model) {
        by_stem.entry(stem(file)).and_modify(|kept| *kept = file.min(*kept)).or_insert(file);
    }
    by_stem.into_values().collect()
}

fn matching<'a>(models: &[&'a str], wanted: &str) -> Vec<&'a str> {
    let wanted = stem(wanted).to_lowercase();
    let mut found: Vec<_> = models.iter().filter_map(|&model| Some((fit(model, &wanted)?, model))).collect();
    let best = found.iter().map(|&(fit, _)| fit).min();
    found.retain(|&(fit, _)| Some(fit) == best);
    found.into_iter().map(|(_, model)| model).collect()
}

/// How well a model's name fits, 0 being best. `Q4_K` is not `Q4_K_M`, nor `F16` `BF16`; `UD-Q4_K_M` is a last resort.
fn fit(model: &str, wanted: &str) -> Option<u8> {
    let name = stem(model).to_lowercase();
    let fits = name.match_indices(wanted).filter_map(|(start, _)| {
        let (before, after) = (&name[..start], &name[start + wanted.len()..]);
        let is_word =
            !before.ends_with(char::is_alphanumeric) && (after.is_empty() || after.starts_with(['.', '-', '/']));
        is_word.then_some(if name == wanted { 0 } else { 1 + u8::from(before.ends_with("ud-")) })
    });
    fits.min()
}

fn shards_of(file: &str) -> FileSelection {
    FileSelection::Gguf(match ShardName::parse(file) {
        Some(name) => (0..name.count.max(1)).map(|index| name.shard(index)).collect(),
        None => vec![file.to_owned()],
    })
}

fn safetensors(files: &[String]) -> Result<FileSelection, String> {
    let has = |name: &str| files.iter().any(|file| file == name);
    let is_weights = |file: &&String| match file.strip_suffix(".safetensors") {
        Some(name) if has("model.safetensors") => name == "model",
        Some(name) => {
            !name.contains('/') && !["consolidated", "adapter", "."].iter().any(|other| name.starts_with(other))
        }
        None => false,
    };
    let mut weights: Vec<_> = files.iter().filter(is_weights).cloned().collect();
    weights.sort();
    if weights.is_empty() {
        return Err("has neither a GGUF model nor safetensors weights; name one that has".to_owned());
    }
    if let Some(missing) = ["config.json", "tokenizer.json"].into_iter().find(|name| !has(name)) {
        return Err(format!("has safetensors but no {missing}, which converting them needs"));
    }
    let descriptions = DESCRIPTION_FILES.into_iter().filter(|name| has(name)).map(str::to_owned);
    let of_modules = |name: &str| {
        let is_wanted =
            |file: &&String| file.split_once('/').is_some_and(|(folder, own)| is_module_folder(folder) && own == name);
        std::collections::BTreeSet::from_iter(files.iter().filter(is_wanted).filter(|_| has("modules.json")).cloned())
    };
    let modules = of_modules("config.json").into_iter().chain(of_modules("model.safetensors"));
    Ok(FileSelection::Safetensors(descriptions.chain(modules).chain(weights).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_mtp_file_is_chosen_by_its_name_or_its_quantization_or_for_its_model() {
        let files =
            ["M-9B-Q4_K_M.gguf", "MTP/mtp-M-9B-BF16.gguf", "mtp-M-9B-Q8_0.gguf", "mtp-N.gguf"].map(String::from);
        for (wanted, nth) in
            [("mtp", 2), ("mtp-bf16", 1), ("mtp-N.gguf", 3), ("MTP/mtp-M-9B-BF16.gguf", 1), ("Q4_K_M", 0)]
        {
            assert_eq!(in_repository(&files, Some(wanted)).unwrap().files(), &files[nth..=nth], "{wanted}");
        }
        assert_eq!(prediction_file_of("m.gguf", &["mtp-00001-of-00002.gguf".into()]), None);
        assert_eq!(in_repository(&files[..1], Some("mtp")), Err("has no mtp- file".into()));
        let models =
            ["M-9B-Q8_0.gguf", "m-9b-UD-Q4_K_XL-00001-of-00002.gguf", "N.Q4_0.gguf", "M-27B-Q8_0.gguf", "x.gguf"];
        let found = models.map(|model| prediction_file_of(model, &files));
        assert_eq!(found, [Some(2), Some(1), Some(3), None, None].map(|nth| nth.map(|nth| &*files[nth])));
    }

    fn choose(files: &str, wanted: Option<&str>) -> Result<String, String> {
        let files: Vec<_> = files.split_whitespace().map(str::to_owned).collect();
        in_repository(&files, wanted).map(|selection| selection.files().join(" "))
    }

    #[test]
    fn a_quantization_is_matched_as_a_whole_word() {
        let files =
            "m-BF16.gguf m.f16.gguf mmproj-F16.gguf m-UD-Q4_K_M.gguf m-Q4_K_M.gguf m-UD-Q5_K_XL.gguf m-IQ4_XS.gguf";
        assert_eq!(choose(files, None).unwrap(), "m-Q4_K_M.gguf");
        assert_eq!(choose(files, Some("F16")).unwrap(), "m.f16.gguf");
        assert_eq!(choose(files, Some("q5_k_xl")).unwrap(), "m-UD-Q5_K_XL.gguf");
        assert_eq!(choose(files, Some("UD-Q4_K_M")).unwrap(), "m-UD-Q4_K_M.gguf");
        for absent in ["Q4_K", "Q4_XS"] {
            let refusal = choose(files, Some(absent)).unwrap_err();
            assert!(refusal.contains(absent) && refusal.contains("m-BF16.gguf") && !refusal.contains("mmproj"));
        }
    }

    #[test]
    fn every_model_has_a_label_that_chooses_it() {
        let files =
            ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "Q8_0/m-Q8_0-00001-of-00001.gguf", "mmproj.gguf"].map(String::from);
        let mut labels = Vec::new();
        for (label, selection) in every_choice(&files) {
            assert_eq!(in_repository(&files, label.as_deref()), Ok(selection));
            labels.extend(label);
        }
        assert_eq!(labels, ["Q8_0", "Q4_K_M", "m-UD-Q4_K_M"]);
    }

    #[test]
    fn a_doubtful_choice_is_left_to_the_user() {
        assert_eq!(
            choose(
                "model.gguf mmproj.gguf dflash-m.gguf MTP/mtp-m.gguf EAGLE3_m.gguf dspark.gguf model.safetensors",
                None
            )
            .unwrap(),
            "model.gguf"
        );
        let files = "big-Q8_0.gguf small-Q8_0.gguf";
        assert!(choose(files, None).unwrap_err().contains("several"));
        assert_eq!(choose(files, Some("small-Q8_0.gguf")).unwrap(), "small-Q8_0.gguf");
    }

    #[test]
    fn a_split_model_needs_every_shard_whichever_are_listed() {
        let shards = "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf";
        assert_eq!(choose("Q8_0/m-00002-of-00002.gguf m-F16.gguf", None).unwrap(), shards);
    }

    #[test]
    fn safetensors_come_with_their_description_and_nothing_else() {
        let files =
            "model-1.safetensors consolidated.safetensors onnx/model.safetensors tokenizer.json config.json README.md";
        assert_eq!(choose(files, Some("q8_0")).unwrap(), "config.json tokenizer.json model-1.safetensors");
        assert!(choose(files, Some("Q4_0")).unwrap_err().contains("only safetensors"));
        assert!(choose("model.safetensors config.json", None).unwrap_err().contains("no tokenizer.json"));
    }
}
