//! `candor list`: the models that `serve` has with the same flags, as its supervisor would describe them.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::several::SeveralArgs;
use crate::plan::size;
use crate::supervisor::catalog::{self, CatalogEntry};
use crate::supervisor::{Described, Supervisor};
use crate::terminal::printable;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct ListArgs {
    /// Print a list of objects
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    several: SeveralArgs,
}

pub(super) fn run(ListArgs { json, several }: ListArgs, words: &[OsString]) -> Result<(), Box<dyn Error>> {
    if several.serve.model.model.is_some() {
        return Err("`list` is of all models. For one, use `candor plan --model`".into());
    }
    let (settings, runtime) =
        (several.supervision(words)?, tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    let all = runtime.block_on(async { Supervisor::start(settings).await?.describe_all().await })?;
    let rows = Vec::from_iter(all.iter().map(row));
    let text = match (json, rows.is_empty()) {
        (true, _) => serde_json::to_string_pretty(&rows)?,
        (false, true) => catalog::known(&[]),
        (false, false) => printable(&table(&rows)),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn row((entry, described): &(CatalogEntry, Described)) -> Value {
    let (name, source) = (entry.name(), &entry.listed.source);
    match described.as_deref() {
        Ok(model) => json!({
            "name": name,
            "source": source,
            "size_bytes": model.tags["size"],
            "trained": model.plan["trained"],
            "window": model.plan["window"],
            "limited_by": model.plan["limited_by"],
            "capabilities": model.tags["capabilities"],
        }),
        Err(failure) => json!({"name": name, "source": source, "error": failure.message}),
    }
}

fn table(rows: &[Value]) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let width = rows.iter().map(|row| text(&row["name"]).chars().count()).max().unwrap_or(0).max("name".len());
    let line = |[name, size, trained, window, limit]: [&str; 5]| {
        format!("{name:width$}  {size:>11}  {trained:>8}  {window:>8}  {limit}")
    };
    let of_row = |row: &Value| {
        let [name, trained, window, limit] = ["name", "trained", "window", "limited_by"].map(|field| text(&row[field]));
        match row["size_bytes"].as_u64() {
            Some(bytes) => line([&name, &size(bytes), &trained, &window, &limit]),
            None => {
                format!("{name:width$}  cannot be served: {}", text(&row["error"]).lines().next().unwrap_or_default())
            }
        }
    };
    Vec::from_iter(
        [line(["name", "size", "trained", "window", "limited by"])].into_iter().chain(rows.iter().map(of_row)),
    )
    .join("\n")
}
