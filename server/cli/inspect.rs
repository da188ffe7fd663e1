//! `candor inspect`: what any GGUF's header says about its context, whether or not candor can run the model.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use candor_models::gguf::{Gguf, GgufError, Header, Metadata, Value, type_name};
use candor_models::{Agreement, compare_with_config, explain_rope, source};
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

use crate::terminal::printable;

/// Parts of the names of the keys that decide how long a context is and how positions are encoded.
const CONTEXT_KEYS: [&str; 4] = ["context_length", "rope", "sliding_window", "attention.temperature"];

#[derive(clap::Args)]
pub(crate) struct InspectArgs {
    /// Each a GGUF file or any shard of one, hf:ORG/REPO[:QUANT], ollama:NAME[:TAG], or - for standard input. Only
    /// headers are read
    #[arg(required = true)]
    models: Vec<PathBuf>,
    /// Compare the window and the RoPE keys with the original model's config.json: a path, or hf:ORG/REPO
    #[arg(long)]
    config: Option<String>,
    /// Use only the cached files of a hub model
    #[arg(long)]
    offline: bool,
    /// Print JSON, with every key of the file. Several files give a list
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Inspection {
    file: String,
    version: u32,
    #[serde(serialize_with = "without_long_arrays")]
    metadata: Metadata,
    /// How many tensors there are of each type.
    tensor_types: BTreeMap<String, usize>,
    explanation: Vec<String>,
    /// What is wrong beyond the header, such as weights that are cut off or a missing shard.
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    config: Option<ConfigVerdict>,
    #[serde(skip)]
    has_divisors: bool,
}

#[derive(Serialize)]
struct ConfigVerdict {
    agrees: bool,
    settings: Vec<Agreement>,
}

impl Inspection {
    /// `tensors` has the name and the type of each.
    fn new<'a>(
        path: &Path,
        version: u32,
        metadata: &Metadata,
        tensors: impl Iterator<Item = (&'a str, u32)>,
    ) -> Inspection {
        let (mut tensor_types, mut has_divisors) = (BTreeMap::new(), false);
        for (name, id) in tensors {
            *tensor_types.entry(type_name(id)).or_default() += 1;
            has_divisors |= name == "rope_freqs.weight";
        }
        let explanation = match metadata.companion() {
            Some(what) => vec![format!("This is not a model, but {what}.")],
            None => explain_rope(metadata),
        };
        let (file, metadata) = (path.display().to_string(), metadata.clone());
        Inspection {
            file,
            version,
            metadata,
            tensor_types,
            explanation,
            warnings: Vec::new(),
            config: None,
            has_divisors,
        }
    }

    fn of_model(model: &Gguf) -> Inspection {
        Inspection::new(
            model.path(),
            model.version(),
            model.metadata(),
            model.tensors().iter().map(|tensor| (&*tensor.name, tensor.type_id)),
        )
    }

    fn of_header(Header { path, version, metadata, tensors, .. }: &Header) -> Inspection {
        Inspection::new(path, *version, metadata, tensors.iter().map(|tensor| (&*tensor.name, tensor.type_id)))
    }

    fn of_file(path: &Path) -> Result<Inspection, GgufError> {
        let header = Header::open(path)?;
        Ok(match header.path.is_file().then(|| Gguf::open(&header.path)) {
            Some(Ok(whole)) => Inspection::of_model(&whole),
            Some(Err(error)) => Inspection { warnings: vec![error.to_string()], ..Inspection::of_header(&header) },
            None => Inspection::of_header(&header),
        })
    }
}

/// Of several files, one that cannot be read does not stop the others.
pub(crate) fn run(args: InspectArgs) -> Result<ExitCode, Box<dyn Error>> {
    let config = args.config.as_ref().map(|name| source::config(name, args.offline)).transpose()?;
    let (mut status, mut shown, mut objects) = (ExitCode::SUCCESS, Vec::new(), Vec::new());
    for model in &args.models {
        match inspect(model, args.offline, config.as_ref()) {
            Ok(report) if args.json => objects.push(serde_json::to_value(report)?),
            Ok(report) => shown.push(printable(&report.to_string())),
            Err(error) if args.models.len() == 1 => return Err(error),
            Err(error) => {
                eprintln!("error: {}", printable(&error.to_string()));
                let file = model.display().to_string();
                objects.push(serde_json::json!({"file": file, "error": {"message": error.to_string()}}));
                status = ExitCode::FAILURE;
            }
        }
    }
    let text = match &objects[..] {
        _ if !args.json => shown.join("\n"),
        [only] => serde_json::to_string_pretty(only)? + "\n",
        all => serde_json::to_string_pretty(all)? + "\n",
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(status)
}

fn inspect(model: &Path, offline: bool, config: Option<&serde_json::Value>) -> Result<Inspection, Box<dyn Error>> {
    let mut report = match model.to_str() {
        Some("-") => Inspection::of_header(&Header::read(io::stdin(), Path::new("standard input"))?),
        Some(name) if name.starts_with("hf:") || name.starts_with("ollama:") => {
            Inspection::of_model(&source::resolve(name, offline)?.preview()?)
        }
        _ => Inspection::of_file(model)?,
    };
    if let Some(config) = config {
        let settings = compare_with_config(&report.metadata, report.has_divisors, config)
            .map_err(|error| format!("{} cannot be compared: {error}", report.file))?;
        report.config = Some(ConfigVerdict { agrees: settings.iter().all(|setting| setting.agrees), settings });
    }
    Ok(report)
}

/// A vocabulary is given as `{"length": N}`.
fn without_long_arrays<S: Serializer>(metadata: &Metadata, serializer: S) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(None)?;
    for (key, value) in metadata.iter() {
        match value {
            Value::Array(array) if array.is_long() => {
                map.serialize_entry(key, &BTreeMap::from([("length", array.len())]))
            }
            _ => map.serialize_entry(key, value),
        }?;
    }
    map.end()
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: GGUF version {}", self.file, self.version)?;
        let counts: Vec<_> = self.tensor_types.iter().map(|(name, count)| format!("{count} {name}")).collect();
        if !counts.is_empty() {
            write!(f, "; tensors: {}", counts.join(", "))?;
        }
        writeln!(f, "\n")?;

        let is_shown = |key: &str| {
            matches!(key, "general.name" | "general.architecture") || CONTEXT_KEYS.iter().any(|part| key.contains(part))
        };
        let shown: Vec<_> = self.metadata.iter().filter(|(key, _)| is_shown(key)).collect();
        let width = shown.iter().map(|(key, _)| key.len().min(64)).max().unwrap_or(0);
        shown.iter().try_for_each(|(key, value)| writeln!(f, "  {key:width$}  {value}"))?;
        writeln!(f)?;
        self.explanation.iter().try_for_each(|sentence| writeln!(f, "{sentence}"))?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "Warning: {warning}."))?;
        self.config.iter().try_for_each(|verdict| write!(f, "\n{verdict}"))
    }
}

impl fmt::Display for ConfigVerdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "  {:34}{:>12}{:>14}", "", "file", "config.json")?;
        for Agreement { setting, file, config, agrees } in &self.settings {
            let [file, config] = [file, config].map(|value| match value {
                serde_json::Value::Null => "-".to_owned(),
                _ => value.as_str().map_or_else(|| value.to_string(), str::to_owned),
            });
            writeln!(f, "  {setting:34}{file:>12}{config:>14}{}", if *agrees { "" } else { "  differs" })?;
        }
        let verb = if self.agrees { "agree" } else { "do not agree" };
        writeln!(f, "\nThe file's window and RoPE keys {verb} with config.json.")
    }
}
