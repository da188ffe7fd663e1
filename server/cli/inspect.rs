//! `candor inspect`: what any GGUF's header says about its context, whether or not candor can run the model.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use candor_models::gguf::{Gguf, GgufError, Header, Metadata, Value, type_name};
use candor_models::{explain_rope, source};
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

/// Parts of the names of the keys that decide how long a context is and how positions are encoded.
const CONTEXT_KEYS: [&str; 4] = ["context_length", "rope", "sliding_window", "attention.temperature"];

#[derive(clap::Args)]
pub(crate) struct InspectArgs {
    /// A GGUF file or any shard of one, hf:ORG/REPO[:QUANT], ollama:NAME[:TAG], or - for standard input. Only the header
    /// is read
    model: PathBuf,
    /// Use only the cached files of a hub model
    #[arg(long)]
    offline: bool,
    /// Print JSON, with every key of the file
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
}

impl Inspection {
    fn new(path: &Path, version: u32, metadata: &Metadata, type_ids: impl Iterator<Item = u32>) -> Inspection {
        let mut tensor_types = BTreeMap::new();
        type_ids.for_each(|id| *tensor_types.entry(type_name(id)).or_default() += 1);
        let explanation = match metadata.companion() {
            Some(what) => vec![format!("This is not a model, but {what}.")],
            None => explain_rope(metadata),
        };
        let (file, metadata) = (path.display().to_string(), metadata.clone());
        Inspection { file, version, metadata, tensor_types, explanation, warnings: Vec::new() }
    }

    fn of_model(model: &Gguf) -> Inspection {
        Inspection::new(
            model.path(),
            model.version(),
            model.metadata(),
            model.tensors().iter().map(|tensor| tensor.type_id),
        )
    }

    fn of_header(Header { path, version, metadata, tensors, .. }: &Header) -> Inspection {
        Inspection::new(path, *version, metadata, tensors.iter().map(|tensor| tensor.type_id))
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

pub(crate) fn run(args: InspectArgs) -> Result<(), Box<dyn Error>> {
    let report = match args.model.to_str() {
        Some("-") => Inspection::of_header(&Header::read(io::stdin(), Path::new("standard input"))?),
        Some(name) if name.starts_with("hf:") || name.starts_with("ollama:") => {
            Inspection::of_model(&source::resolve(name, args.offline)?.preview()?)
        }
        _ => Inspection::of_file(&args.model)?,
    };
    let text = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { printable(&report.to_string()) };
    Ok(io::stdout().write_all(text.as_bytes())?)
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

/// A stranger's file should not be able to drive the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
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
        self.warnings.iter().try_for_each(|warning| writeln!(f, "Warning: {warning}."))
    }
}
