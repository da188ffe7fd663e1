//! `GET /metrics`, in Prometheus's text format: llama-server's series under its names, and then candor's own.

mod timings;

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{Counter, Gauge, Histogram, HistogramOpts, TextEncoder};

use self::timings::PhaseTiming;
pub(super) use self::timings::Timings;
use crate::engine::EngineStats;
use crate::log_sink;
use crate::plan::Plan;

/// From a token on a GPU to a long prompt on a CPU, in seconds.
const BUCKETS: [f64; 18] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 1000.0];
const WELL_FORMED: &str = "the series' names are valid";

pub(super) struct Metrics {
    totals: Mutex<Totals>,
    pub(super) to_first_token: Histogram,
    pub(super) between_tokens: Histogram,
    pub(super) in_queue: Histogram,
}

impl Default for Metrics {
    fn default() -> Metrics {
        let histogram = |name, help| {
            Histogram::with_opts(HistogramOpts::new(name, help).buckets(BUCKETS.into())).expect(WELL_FORMED)
        };
        Metrics {
            totals: Mutex::default(),
            to_first_token: histogram(
                "candor:time_to_first_token_seconds",
                "From a request's arrival to a first token.",
            ),
            between_tokens: histogram("candor:inter_token_latency_seconds", "From one token of a reply to the next."),
            in_queue: histogram("candor:queue_wait_seconds", "What a finished reply waited for a slot or for pages."),
        }
    }
}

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
    drafts: usize,
    accepted_drafts: usize,
}

impl Metrics {
    pub(super) fn count<T>(&self, change: impl FnOnce(&mut Totals) -> T) -> T {
        change(&mut self.totals.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// `admitted` requests are running or waiting.
    pub(super) fn render(&self, plan: &Plan, engine: &EngineStats, admitted: usize) -> String {
        let mut families = Vec::new();
        for (name, value, help) in figures(self.count(|all| *all), plan, engine, admitted) {
            let family = match name.ends_with("_total") {
                true => Counter::new(name, help).inspect(|counter| counter.inc_by(value)).map(|it| it.collect()),
                false => Gauge::new(name, help).inspect(|gauge| gauge.set(value)).map(|it| it.collect()),
            };
            families.extend(family.expect(WELL_FORMED));
        }
        families.extend(
            [&self.to_first_token, &self.between_tokens, &self.in_queue].into_iter().flat_map(Collector::collect),
        );
        TextEncoder::new().encode_to_string(&families).expect(WELL_FORMED)
    }
}

impl Totals {
    /// For an embedder's request.
    pub(super) fn add_inputs(&mut self, tokens: usize, time: Duration) {
        self.replies += 1;
        self.prompt.add(PhaseTiming { tokens, timed: tokens, time });
    }

    pub(super) fn add(&mut self, timings: &Timings) {
        self.replies += 1;
        self.cached += timings.cached;
        self.longest = self.longest.max(timings.total_tokens());
        self.prompt.add(timings.prompt);
        self.reply.add(timings.reply);
        self.drafts += timings.drafts;
        self.accepted_drafts += timings.accepted_drafts;
    }
}

/// The name, value and help of each counter and gauge.
fn figures(
    totals: Totals,
    plan: &Plan,
    engine: &EngineStats,
    admitted: usize,
) -> Vec<(&'static str, f64, &'static str)> {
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
        ("llamacpp:spec_decode_num_draft_tokens_total", totals.drafts as f64, "Drafts of finished replies."),
        ("llamacpp:spec_decode_num_accepted_tokens_total", totals.accepted_drafts as f64, "Those that were accepted."),
        ("llamacpp:requests_processing", running as f64, "Replies that the engine is working on."),
        ("llamacpp:requests_deferred", engine.waiting as f64, "Replies that wait for a slot or for pages."),
        ("llamacpp:n_tokens_max", totals.longest as f64, "The longest prompt and reply so far."),
        ("llamacpp:n_decode_total", engine.steps as f64, "Forward passes."),
        ("llamacpp:n_busy_slots_per_decode", ratio(engine.jobs_stepped as f64, engine.steps as f64), "Replies in a pass."),
        ("llamacpp:kv_cache_usage_ratio", ratio(pages.in_use as f64, pages.total as f64), "Share of pages in use."),
        ("llamacpp:kv_cache_tokens", engine.running.iter().sum::<usize>() as f64, "Tokens that running replies hold."),
        ("candor:window_tokens", plan.window as f64, "The served window."),
        ("candor:trained_window_tokens", plan.trained as f64, "The window that the model was trained for."),
        ("candor:truncations_total", totals.truncations as f64, "Requests that had messages or tokens dropped."),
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
        ("candor:log_lines_dropped_total", log_sink::dropped_lines() as f64, "Lines that the log had no room for."),
    ];
    series.into()
}
