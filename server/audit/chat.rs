//! Asks a model things, on the first route that works.

use serde_json::{Value, json};

use super::Result;
use super::endpoint::{Answer, Endpoint, count};
use super::search::fresh_opening;
use crate::terminal::Progress;

/// The last is for a model that has no chat template.
const ROUTES: [&str; 3] = ["/v1/chat/completions", OLLAMA_ROUTE, RAW_ROUTE];
const OLLAMA_ROUTE: &str = "/api/chat";
const RAW_ROUTE: &str = "/v1/completions";
const REFUSALS: [u16; 3] = [400, 413, 422];
/// Some servers refuse a long prompt as if the fault were their own.
const LENGTH_WORDS: [&str; 5] = ["context", "token", "length", "too long", "too large"];

pub(crate) struct ChatClient<'a> {
    endpoint: &'a Endpoint,
    model: Option<String>,
    pub(super) progress: &'a Progress,
    route: &'static str,
    /// The server's count of the first chat, of which it is least likely to have had anything cached.
    first_count: usize,
}

pub(super) struct Completion {
    /// The prompt's tokens, and those of them that were cached. Some servers leave the second out of the first.
    pub counted: Option<usize>,
    pub cached: usize,
    /// Whether the reply says that some of the prompt was dropped.
    pub admits_loss: bool,
    /// With any reasoning.
    pub text: String,
    pub ran_out_while_reasoning: bool,
}

/// The error is the server's refusal.
pub(super) type Outcome = std::result::Result<Completion, String>;

impl<'a> ChatClient<'a> {
    /// This loads the model, on a server that loads on demand.
    pub fn open(endpoint: &'a Endpoint, model: Option<String>, progress: &'a Progress) -> Result<ChatClient<'a>> {
        progress.step("waiting for the model's first token".to_owned());
        let (mut client, mut complaint) = (ChatClient { endpoint, model, progress, route: "", first_count: 0 }, None);
        for route in ROUTES {
            client.route = route;
            let answer = client.send(&[fresh_opening()], 1)?;
            if let Some(completion) = Completion::read(&answer) {
                return Ok(ChatClient { first_count: completion.counted.unwrap_or(0), ..client });
            }
            let speaks_of_error = !answer.is_success()
                && answer
                    .body
                    .as_object()
                    .is_some_and(|body| body.contains_key("error") || body.contains_key("message"));
            complaint = complaint.or(speaks_of_error.then(|| format!("{route} answered {}", answer.complaint())));
        }
        let base = &endpoint.base;
        Err(match complaint {
            Some(complaint) => format!("{base} does not complete a short chat: {complaint}. Check --model"),
            None => format!(
                "{base} is not an LLM server that speaks OpenAI's or Ollama's API; check the address and its port"
            ),
        })
    }

    /// Sends another chat like the first, which must work. Gives the tokens that its count lacks: those that the server
    /// puts before every chat, if it leaves cached ones out.
    pub(super) fn greet(&self) -> Result<usize> {
        match self.ask(&[fresh_opening()], 1)? {
            Ok(completion) => Ok(self.first_count.saturating_sub(completion.counted.unwrap_or(0))),
            Err(refusal) => Err(format!("the server now refuses even a short chat, with {refusal}. See its log")),
        }
    }

    /// `turns` are the user's and the assistant's in turn. A failure counts only if it comes twice.
    pub(super) fn ask(&self, turns: &[String], max_tokens: usize) -> Result<Outcome> {
        let answer = self.send(turns, max_tokens)?;
        let answer = if answer.is_success() { answer } else { self.send(turns, max_tokens)? };
        if let Some(completion) = Completion::read(&answer) {
            return Ok(Ok(completion));
        }
        let complaint = answer.complaint();
        if REFUSALS.contains(&answer.status.as_u16())
            || LENGTH_WORDS.iter().any(|word| !answer.is_success() && complaint.to_lowercase().contains(word))
        {
            return Ok(Err(complaint));
        }
        let bytes: usize = turns.iter().map(String::len).sum();
        Err(format!(
            "the server failed on a prompt of {bytes} bytes, with {complaint}. See its log, or stay lower with --ceiling"
        ))
    }

    fn send(&self, turns: &[String], max_tokens: usize) -> Result<Answer> {
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages = Value::from_iter(roles.zip(turns).map(|(role, text)| json!({"role": role, "content": text})));
        let body = match self.route {
            OLLAMA_ROUTE => json!({"messages": messages, "options": {"num_predict": max_tokens, "temperature": 0}}),
            RAW_ROUTE => json!({"prompt": turns.join("\n"), "max_tokens": max_tokens, "temperature": 0}),
            _ => json!({"messages": messages, "max_tokens": max_tokens, "temperature": 0}),
        };
        self.post(self.route, body)
    }

    pub(super) fn post(&self, route: &str, mut body: Value) -> Result<Answer> {
        (body["model"], body["stream"]) = (json!(self.model.as_deref().unwrap_or("default")), json!(false));
        let answer = self.endpoint.post(route, &body)?;
        // llama-server fails on a reply that ends inside a character. Its log-probabilities are from before the bias.
        if answer.status.is_server_error() && answer.complaint().contains("Failed to parse input") {
            body["logit_bias"] = json!([["a", 100]]);
            return self.endpoint.post(route, &body);
        }
        Ok(answer)
    }
}

impl Completion {
    pub fn read(answer: &Answer) -> Option<Completion> {
        let (body, choice) = (&answer.body, &answer.body["choices"][0]);
        if !answer.is_success() || !(choice.is_object() || body["message"].is_object() || body["done"] == true) {
            return None;
        }
        let message = if choice.is_object() { &choice["message"] } else { &body["message"] };
        let text = |fields: &[&str]| String::from_iter(fields.iter().filter_map(|field| message[field].as_str()));
        let (reasoning, content) = (text(&["reasoning_content", "reasoning", "thinking"]), text(&["content"]));
        let ran_out = choice["finish_reason"] == "length" || body["done_reason"] == "length";
        let usage = &body["usage"];
        let cached = [
            &usage["prompt_tokens_details"]["cached_tokens"],
            &body["timings"]["cache_n"],
            &body["prompt_eval_cached_count"],
        ];
        let warnings = [&body["warnings"], &body["warning"]].map(|said| said.to_string().to_lowercase());
        Some(Completion {
            counted: count(&usage["prompt_tokens"]).or(count(&body["prompt_eval_count"])),
            cached: cached.into_iter().find_map(count).unwrap_or(0),
            admits_loss: body["truncated"] == true
                || ["context", "context_report"].iter().any(|report| body[report]["truncation"].is_object())
                || warnings.iter().any(|said| said.contains("truncat"))
                || answer.headers.contains_key("x-context-dropped-messages"),
            ran_out_while_reasoning: ran_out && (!reasoning.is_empty() || content.contains("<think>")),
            text: reasoning + &content + choice["text"].as_str().unwrap_or_default(),
        })
    }
}
