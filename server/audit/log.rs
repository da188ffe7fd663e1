//! Reads the log of Ollama or llama-server: the windows that were chosen, and every truncation.
//!
//! Ollama's holds that of its runners, which may be llama-servers. Lines are matched anywhere, since the journal and
//! container tools put their own words in front.

use std::fmt;
use std::path::Path;

use candor_models::source::read_input;
use serde::Serialize;

use super::Result;
use super::discovery::{Advertisement, Product};

const MOST_BYTES: u64 = 1 << 30;
const MOST_SHOWN: usize = 10;

#[derive(Default, Serialize)]
pub(crate) struct LogFindings {
    server: Product,
    /// Ollama's choice at its last start, and the memory that it went by.
    default_window: Option<usize>,
    total_vram: Option<String>,
    /// `OLLAMA_CONTEXT_LENGTH`, which beats that.
    configured_window: Option<usize>,
    /// Each has the window of one request.
    runners: Vec<Entry>,
    /// Windows that were asked for and lowered.
    reductions: Vec<Entry>,
    pub(super) truncations: Vec<Entry>,
    /// Prompts that got an error for their length.
    refusals: usize,
    /// Ollama logs the turns that it drops only at its debug level.
    may_hide_truncations: bool,
}

#[derive(Serialize)]
pub(super) struct Entry {
    line: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    window: Option<usize>,
    what: String,
}

/// The number that follows `label`, past any spaces and `=`.
fn after(line: &str, label: &str) -> Option<usize> {
    line.match_indices(label).find_map(|(at, _)| {
        let rest = line[at + label.len()..].trim_start_matches([' ', '=']);
        rest[..rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len())].parse().ok()
    })
}

/// The value of one of the fields of Go's structured log.
fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = line.split_once(&format!("{name}="))?;
    rest.strip_prefix('"').map_or_else(|| rest.split(' ').next(), |quoted| quoted.split('"').next())
}

impl LogFindings {
    /// `-` is standard input.
    pub fn read(path: &Path) -> Result<LogFindings> {
        let name = path.display();
        let bytes = read_input(path, MOST_BYTES, "give its end, with tail")
            .map_err(|error| format!("--log {name}: {error}"))?;
        // A log quotes tokens that are not whole characters.
        let findings = LogFindings::of(&encoding_rs::UTF_8.decode(&bytes).0);
        match findings.server {
            Product::Unknown => Err(format!(
                "--log {name} has no line of Ollama's or llama-server's; docs/audit.md says where their logs are"
            )),
            _ => Ok(findings),
        }
    }

    /// What the log tells of its server.
    pub fn advertisement(&self) -> Advertisement {
        Advertisement { server: self.server, ..Advertisement::default() }
    }

    fn of(text: &str) -> LogFindings {
        let (mut log, mut has_debug, mut is_starting) = (LogFindings::default(), false, true);
        for (number, line) in (1..).zip(text.lines()) {
            let is_ollamas = line.contains("level=") && line.contains(" msg=");
            has_debug |= is_ollamas && (line.contains("level=DEBUG") || line.contains("level=TRACE"));
            let entry = |window, what| Entry {
                line: number,
                time: field(line, "time").filter(|_| is_ollamas).map(str::to_owned),
                window,
                what,
            };
            is_starting |= line.contains("msg=\"starting runner") || line.contains("msg=\"starting llama");
            is_starting |= log.server != Product::Ollama && line.contains("load_model: loading model");
            let (window, reduction, truncation) = (runner_window(line), reduction(line), truncation(line));
            let is_refusal = line.contains("exceeds the available context size");
            if is_ollamas {
                log.server = Product::Ollama;
                log.read_settings(line);
            } else if log.server == Product::Unknown
                && (window.is_some() || truncation.is_some() || is_refusal || line.contains("stop processing:"))
            {
                log.server = Product::LlamaServer;
            }
            // The later lines of one start are the more exact, but llama.cpp rounds up the window that Ollama keeps to.
            let corrects = is_ollamas || log.server != Product::Ollama && !line.contains("new prompt");
            let is_first = is_starting && (log.runners.is_empty() || !line.contains("new prompt"));
            if let Some(window) = window.filter(|_| is_first || corrects) {
                if !std::mem::take(&mut is_starting) {
                    log.runners.pop();
                }
                log.runners.push(entry(Some(window), format!("a window of {window}")));
            }
            log.reductions
                .extend(reduction.map(|(asked, got)| entry(Some(got), format!("{asked} was lowered to {got}"))));
            log.truncations.extend(truncation.map(|what| entry(after(line, "limit="), what)));
            log.refusals += usize::from(is_refusal && !is_ollamas && !line.contains("{\"error\""));
        }
        LogFindings { may_hide_truncations: log.server == Product::Ollama && !has_debug, ..log }
    }

    fn read_settings(&mut self, line: &str) {
        if line.contains("vram-based default context") {
            self.default_window = after(line, "default_num_ctx");
            self.total_vram = field(line, "total_vram").map(str::to_owned);
        } else if line.contains("server config") {
            self.configured_window = after(line, "OLLAMA_CONTEXT_LENGTH:").filter(|window| *window > 0);
        }
    }
}

fn runner_window(line: &str) -> Option<usize> {
    let share = |total: Option<usize>, slots: Option<usize>| total?.checked_div(slots.unwrap_or(1));
    if line.contains("Operation:commit") {
        share(after(line, "KvSize:"), after(line, "Parallel:"))
    } else if line.contains("msg=\"starting llama") {
        share(after(line, " --ctx-size ").or(after(line, " -c ")), after(line, " --parallel ").or(after(line, " -np ")))
    } else {
        ["n_ctx_slot", "new slot, n_ctx", ": n_ctx_seq", ": n_ctx_per_seq"].iter().find_map(|label| after(line, label))
    }
}

/// What was asked for, and what was given.
fn reduction(line: &str) -> Option<(usize, usize)> {
    let (asked, got) = match line {
        _ if line.contains("requested context size too large") => ("num_ctx", "n_ctx_train"),
        _ if line.contains("reducing automatic context") => ("old_num_ctx", "new_num_ctx"),
        _ if line.contains("context size reduced") => ("reduced from", " to"),
        _ if line.contains("- capping") => ("the slot context (", "of the model ("),
        _ => return None,
    };
    after(line, asked).zip(after(line, got))
}

fn truncation(line: &str) -> Option<String> {
    let number = |label| after(line, label).map_or("?".to_owned(), |number| number.to_string());
    Some(if line.contains("truncating input prompt") {
        format!(
            "a prompt of {} tokens was cut to {}",
            number(" prompt="),
            after(line, " new=").map_or(number("limit="), |new| new.to_string())
        )
    } else if line.contains("truncating native chat messages") {
        format!("a chat lost its first {} messages", number("truncated="))
    } else if line.contains("truncating input messages") {
        // Here the number is of those that stay.
        format!("a chat lost all but its last {} messages", number("truncated="))
    } else if line.contains("input truncated") {
        format!("a prompt was cut to {} tokens", number("n_prompt_tokens"))
    } else if line.contains("context limit hit - shifting") || line.contains("slot context shift") {
        format!("{} tokens were discarded in mid-reply", number("discard"))
    } else if line.contains("stop processing:") && after(line, "truncated") == Some(1) {
        "a request ran into the end of its window".to_owned()
    } else {
        return None;
    })
}

impl fmt::Display for LogFindings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(window) = self.default_window {
            writeln!(
                f,
                "default     {window}, chosen for {} of VRAM",
                self.total_vram.as_deref().unwrap_or("an unknown amount")
            )?;
        }
        if let Some(window) = self.configured_window {
            writeln!(f, "configured  {window}, by OLLAMA_CONTEXT_LENGTH")?;
        }
        for (name, entries) in
            [("runners", &self.runners), ("lowered", &self.reductions), ("truncated", &self.truncations)]
        {
            if entries.is_empty() && name != "lowered" {
                writeln!(f, "{name:12}none in this log")?;
            }
            let earlier = entries.len().saturating_sub(MOST_SHOWN);
            let more = (earlier > 0).then(|| format!("{} in all, which --json lists; the last are", entries.len()));
            let lines = entries[earlier..].iter().map(|Entry { line, time, what, .. }| match time {
                Some(time) => format!("{what} (line {line}, {time})"),
                None => format!("{what} (line {line})"),
            });
            for (nth, line) in more.into_iter().chain(lines).enumerate() {
                writeln!(f, "{:12}{line}", if nth == 0 { name } else { "" })?;
            }
        }
        if self.may_hide_truncations {
            writeln!(
                f,
                "{:12}Ollama logs the turns that it drops only under OLLAMA_DEBUG=1, which this log lacks.",
                ""
            )?;
        }
        if self.refusals > 0 {
            writeln!(f, "refused     {} for their length", self.refusals)?;
        }
        Ok(())
    }
}
