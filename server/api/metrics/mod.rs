//! `GET /metrics`, in Prometheus's text format: llama-server's series under its names, and then candor's own.

mod timings;

use std::sync::{Mutex, PoisonError};

use self::timings::PhaseTiming;
pub(super) use self::timings::Timings;
use crate::engine::EngineStats;
use crate::plan::Plan;

#[derive(Default)]
pub(super) struct Metrics(Mutex<Totals>);

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) truncations: u64,
    pub(super) overflows: u64,
    pub(super) windows_not_granted: u64,
    pub(super) turned_away: u64,
    /// The rest are over the replies that have finished.
    replies: u64,
    cached: usize,
    longest: usize,
    prompt: PhaseTiming,
    reply: PhaseTiming,
}

impl Metrics {
    pub(super) fn count<T>(&self, change: impl FnOnce(&mut Totals) -> T) -> T {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// `admitted` requests are running or waiting.
    pub(super) fn render(&self, plan: &Plan, engine: &EngineStats, admitted: usize) -> String {
        render(self.count(|all| *all), plan, engine, admitted)
    }
}

impl Totals {
    pub(super) fn add(&mut self, timings: &Timings) {
        self.replies += 1;
        self.cached += timings.cached;
        self.longest = self.longest.max(timings.total_tokens());
        self.prompt.add(timings.prompt);
        self.reply.add(timings.reply);
    }
}

fn render(totals: Totals, plan: &Plan, engine: &EngineStats, admitted: usize) -> String {
    let (Totals { prompt, reply, .. }, pages, running) = (totals, engine.pages, engine.running.len());
    let queued = admitted.saturating_sub(running);
    let ratio = |part: f64, whole: f64| part / whole.max(1.0);
    #[rustfmt::skip]
    let series = [
        ("llamacpp:prompt_tokens_total", prompt.tokens as f64, "Prompt tokens computed for finished replies."),
        ("llamacpp:prompt_seconds_total", prompt.time.as_secs_f64(), "Time spent on those prompts."),
        ("llamacpp:prompt_tokens_seconds", prompt.per_second(), "Mean speed of a prompt since the start."),
        ("llamacpp:tokens_predicted_total", reply.tokens as f64, "Tokens of finished replies."),
        ("llamacpp:tokens_predicted_seconds_total", reply.time.as_secs_f64(), "Time spent on those replies."),
        ("llamacpp:predicted_tokens_seconds", reply.per_second(), "Mean speed of a reply since the start."),
        ("llamacpp:requests_processing", running as f64, "Replies that the engine is working on."),
        ("llamacpp:requests_deferred", engine.waiting as f64, "Replies that wait for a slot or for pages."),
        ("llamacpp:n_tokens_max", totals.longest as f64, "The longest prompt and reply so far."),
        ("llamacpp:n_decode_total", engine.steps as f64, "Forward passes."),
        ("llamacpp:n_busy_slots_per_decode", ratio(engine.jobs_stepped as f64, engine.steps as f64), "Replies in a pass."),
        ("llamacpp:kv_cache_usage_ratio", ratio(pages.in_use as f64, pages.total as f64), "Share of pages in use."),
        ("llamacpp:kv_cache_tokens", engine.running.iter().sum::<usize>() as f64, "Tokens that running replies hold."),
        ("candor:window_tokens", plan.window as f64, "The served window."),
        ("candor:trained_window_tokens", plan.trained as f64, "The window that the model was trained for."),
        ("candor:truncations_total", totals.truncations as f64, "Chats that had messages dropped."),
        ("candor:overflows_total", totals.overflows as f64, "Requests refused as too long for the window."),
        ("candor:num_ctx_not_granted_total", totals.windows_not_granted as f64, "Requests for a larger window."),
        ("candor:replies_total", totals.replies as f64, "Finished replies."),
        ("candor:cached_prompt_tokens_total", totals.cached as f64, "Their prompt tokens that came from the cache."),
        ("candor:prefilled_tokens_total", engine.prefilled as f64, "Tokens computed in prefill, counted as they run."),
        ("candor:decoded_tokens_total", engine.decoded as f64, "Tokens computed in decode, counted as they run."),
        ("candor:cache_pages", pages.total as f64, "Pages in the cache."),
        ("candor:cache_pages_in_use", pages.in_use as f64, "Pages that running replies hold."),
        ("candor:cache_pages_cached", pages.cached as f64, "Pages kept only for later prompts."),
        ("candor:queue_depth", queued as f64, "Requests that have been let in and are not running."),
        ("candor:queue_full_total", totals.turned_away as f64, "Requests refused because the queue was full."),
    ];
    let lines = series.map(|(name, value, help)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}\n")
    });
    lines.concat()
}
