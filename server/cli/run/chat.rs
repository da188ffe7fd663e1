//! The turns of `candor run`. Replies go to standard output, and reasoning and what became of the window to standard error.

use std::io::{self, Write};

use candor_models::source::root_cause;
use reqwest::{Client, Method};
use serde_json::{Value, json};

use crate::supervisor::ChildAddress;
use crate::terminal::printable;

pub(super) struct TerminalChat {
    client: Client,
    address: ChildAddress,
    messages: Vec<Value>,
}

#[derive(Default)]
struct Turn {
    text: String,
    is_reasoning: bool,
    /// The last event that had the report.
    report: Value,
}

impl TerminalChat {
    pub(super) fn new(client: Client, address: ChildAddress, system: Option<String>) -> TerminalChat {
        let messages = Vec::from_iter(system.map(|text| json!({"role": "system", "content": text})));
        TerminalChat { client, address, messages }
    }

    pub(super) fn clear(&mut self) {
        self.messages.retain(|message| message["role"] == "system");
    }

    /// A question that gets no reply leaves the chat as it was.
    pub(super) async fn ask(&mut self, question: String) -> Result<(), String> {
        self.messages.push(json!({"role": "user", "content": question}));
        let mut turn = Turn::default();
        let ended = tokio::select! {
            ended = self.stream(&mut turn) => ended.map(|()| ""),
            _ = tokio::signal::ctrl_c() => Ok("stopped; "),
        };
        turn.end_reasoning();
        if turn.text.is_empty() {
            self.messages.pop();
        } else {
            _ = writeln!(io::stdout());
            self.messages.push(json!({"role": "assistant", "content": turn.text}));
        }
        eprintln!("[{}{}]", ended?, printable(&summary(&turn.report)));
        Ok(())
    }

    async fn stream(&self, turn: &mut Turn) -> Result<(), String> {
        let lost = |error: reqwest::Error| format!("the model's process does not answer: {}", root_cause(&error));
        let body = json!({"messages": self.messages, "stream": true, "truncation": "auto"});
        let request = self.address.request(&self.client, Method::POST, "/v1/chat/completions").json(&body);
        let mut response = request.send().await.map_err(lost)?;
        if !response.status().is_success() {
            return Err(refusal(&response.json::<Value>().await.map_err(lost)?["error"]));
        }
        let mut pending = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(lost)? {
            pending.extend_from_slice(&chunk);
            let whole =
                Vec::from_iter(pending.drain(..pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1)));
            let events = whole.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data: "));
            events.filter_map(|json| serde_json::from_slice(json).ok()).try_for_each(|event| turn.show(event))?;
        }
        Ok(())
    }
}

impl Turn {
    fn show(&mut self, event: Value) -> Result<(), String> {
        if !event["error"].is_null() {
            return Err(refusal(&event["error"]));
        }
        let part = |name| event["choices"][0]["delta"][name].as_str().filter(|text| !text.is_empty());
        let shown = |text: &str| Vec::from_iter(text.replace('\r', "").split('\t').map(printable)).join("\t");
        if let Some(reasoning) = part("reasoning_content") {
            eprint!("{}{}", if self.is_reasoning { "" } else { "[thinking] " }, shown(reasoning));
            self.is_reasoning = true;
        }
        if let Some(text) = part("content") {
            self.end_reasoning();
            self.text.push_str(text);
            write!(io::stdout(), "{}", shown(text))
                .and_then(|()| io::stdout().flush())
                .map_err(|error| error.to_string())?;
        }
        if !event["context"].is_null() {
            self.report = event;
        }
        Ok(())
    }

    fn end_reasoning(&mut self) {
        std::mem::take(&mut self.is_reasoning).then(|| eprintln!("\n"));
    }
}

fn refusal(error: &Value) -> String {
    match (error["n_prompt_tokens"].as_u64(), &error["n_ctx"]) {
        (Some(tokens), window) => format!(
            "this message takes {tokens} tokens or more even with no earlier turn, and the window is {window}. Nothing was \
             dropped: shorten it, or see what `candor plan` says of a larger window"
        ),
        _ => error["message"].as_str().unwrap_or("the request failed").to_owned(),
    }
}

/// How full the window is, and every warning.
fn summary(report: &Value) -> String {
    let count = |value: &Value| value.as_u64().unwrap_or(0);
    let (context, timings) = (&report["context"], &report["timings"]);
    let (used, window) = (count(&context["prompt_tokens"]) + count(&timings["predicted_n"]), count(&context["window"]));
    let meter = (window > 0).then(|| format!("{used} of {window} tokens, {}% full", 100 * used / window));
    let speed = timings["predicted_per_second"]
        .as_f64()
        .filter(|speed| *speed > 0.0)
        .map(|speed| format!("{speed:.1} tokens/s"));
    let warnings =
        report["warnings"].as_array().into_iter().flatten().filter_map(|warning| warning["message"].as_str());
    Vec::from_iter(meter.into_iter().chain(speed).chain(warnings.map(str::to_owned))).join("; ")
}
