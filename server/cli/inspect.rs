//! `candor inspect`: what any GGUF's header says about its context, whether or not candor can run the model.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use candor_models::explain_rope;
use candor_models::gguf::{Gguf, Header, Metadata, Value, type_name};
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

/// Parts of the names of the keys that decide how long a context is and how positions are encoded.
const CONTEXT_KEYS: [&str; 4] = ["context_length", "rope", "sliding_window", "attention.temperature"];

#[derive(clap::Args)]
pub(crate) struct InspectArgs {
    /// A GGUF file or any shard of one; - reads standard input, of which only the header is needed
    file: PathBuf,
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

pub(crate) fn run(args: InspectArgs) -> Result<(), Box<dyn Error>> {
    let piped = args.file == Path::new("-");
    let header = if piped { Header::read(io::stdin(), Path::new("standard input")) } else { Header::open(&args.file) }?;
    let mut type_ids: Vec<_> = header.tensors.iter().map(|tensor| tensor.type_id).collect();
    let mut warnings = Vec::new();
    if !piped && header.path.is_file() {
        match Gguf::open(&header.path) {
            Ok(whole) => type_ids = whole.tensors().iter().map(|tensor| tensor.type_id).collect(),
            Err(error) => warnings.push(error.to_string()),
        }
    }
    let mut tensor_types = BTreeMap::new();
    type_ids.into_iter().for_each(|id| *tensor_types.entry(type_name(id)).or_default() += 1);

    let Header { path, version, metadata, .. } = header;
    let explanation = explain_rope(&metadata);
    let report =
        Inspection { file: path.display().to_string(), version, metadata, tensor_types, explanation, warnings };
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
