//! How long one reply took, under llama-server's names and in its log lines, which benchmark scripts read.

use std::fmt::Display;
use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::json;

use crate::engine::JobStats;

#[derive(Clone, Copy)]
pub(in crate::api) struct Timings {
    /// From the request's arrival to the start of its prompt's first pass.
    queue: Duration,
    pub(in crate::api) cached: usize,
    /// The part of the prompt that was not cached.
    pub(in crate::api) prompt: PhaseTiming,
    pub(in crate::api) reply: PhaseTiming,
    pub(super) drafts: usize,
    pub(super) accepted_drafts: usize,
}

#[derive(Clone, Copy, Default)]
pub(in crate::api) struct PhaseTiming {
    pub(in crate::api) tokens: usize,
    /// The tokens that `time` was spent on. A reply's first token comes of the prompt's last pass, so it is not one.
    pub(super) timed: usize,
    pub(in crate::api) time: Duration,
}

impl PhaseTiming {
    pub(in crate::api) fn add(&mut self, other: PhaseTiming) {
        *self = PhaseTiming {
            tokens: self.tokens + other.tokens,
            timed: self.timed + other.timed,
            time: self.time + other.time,
        };
    }

    fn ms(self) -> f64 {
        self.time.as_secs_f64() * 1e3
    }

    fn ms_per_token(self) -> f64 {
        if self.timed == 0 { 0.0 } else { self.ms() / self.timed as f64 }
    }

    pub(in crate::api) fn per_second(self) -> f64 {
        if self.time.is_zero() { 0.0 } else { self.timed as f64 / self.time.as_secs_f64() }
    }
}

impl Timings {
    /// `preparation` is the time before the engine had the request.
    pub(in crate::api) fn new(prompt_tokens: usize, preparation: Duration, stats: &JobStats) -> Timings {
        let (computed, generated) = (prompt_tokens - stats.cached_tokens, stats.completion_tokens);
        // Scripts divide by a reply's time, even when it has one token.
        let time = stats.generation_time.max(Duration::from_micros(1));
        Timings {
            queue: preparation + stats.queue_time,
            cached: stats.cached_tokens,
            prompt: PhaseTiming { tokens: computed, timed: computed, time: stats.prompt_time },
            reply: PhaseTiming { tokens: generated, timed: generated.saturating_sub(1), time },
            drafts: stats.drafts,
            accepted_drafts: stats.accepted_drafts,
        }
    }

    pub(in crate::api) fn prompt_tokens(&self) -> usize {
        self.cached + self.prompt.tokens
    }

    pub(in crate::api) fn total_tokens(&self) -> usize {
        self.prompt_tokens() + self.reply.tokens
    }

    /// Scripts split these lines at their punctuation, so the id brings none.
    pub(in crate::api) fn log(&self, id: impl Display, truncated: bool) {
        let Timings { prompt, reply, drafts, accepted_drafts, .. } = *self;
        for (name, phase) in [("prompt eval", prompt), ("eval", reply)] {
            tracing::info!(
                "{id} {name:>11} time = {:10.2} ms / {:5} tokens ({:8.2} ms per token, {:8.2} tokens per second)",
                phase.ms(),
                phase.tokens,
                phase.ms_per_token(),
                phase.per_second()
            );
        }
        let (ms, tokens) = (prompt.ms() + reply.ms(), prompt.tokens + reply.tokens);
        tracing::info!("{id}       total time = {ms:10.2} ms / {tokens:5} tokens");
        if drafts > 0 {
            let share = accepted_drafts as f64 / drafts as f64;
            tracing::info!("{id} draft acceptance = {share:.5} ({accepted_drafts:5} accepted / {drafts:5} generated)");
        }
        tracing::info!("{id} stop processing: n_tokens = {}, truncated = {}", self.total_tokens(), u8::from(truncated));
    }
}

impl Serialize for Timings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Timings { queue, cached, prompt, reply, drafts, accepted_drafts } = *self;
        let fields = json!({
            "queue_ms": queue.as_secs_f64() * 1e3,
            "cache_n": cached,
            "prompt_n": prompt.tokens,
            "prompt_ms": prompt.ms(),
            "prompt_per_token_ms": prompt.ms_per_token(),
            "prompt_per_second": prompt.per_second(),
            "predicted_n": reply.tokens,
            "predicted_ms": reply.ms(),
            "predicted_per_token_ms": reply.ms_per_token(),
            "predicted_per_second": reply.per_second(),
            "draft_n": drafts,
            "draft_n_accepted": accepted_drafts,
        });
        fields.serialize(serializer)
    }
}

#[test]
fn rates_count_only_the_tokens_that_took_the_time() {
    let (prompt_time, generation_time) = (Duration::from_millis(500), Duration::from_secs(2));
    let stats =
        JobStats { cached_tokens: 60, completion_tokens: 11, prompt_time, generation_time, ..JobStats::default() };
    let timings = json!(Timings::new(100, Duration::ZERO, &stats));
    assert_eq!([&timings["prompt_n"], &timings["predicted_n"]], [40, 11]);
    assert_eq!([&timings["prompt_per_second"], &timings["predicted_per_second"]], [80.0, 5.0]);
}
