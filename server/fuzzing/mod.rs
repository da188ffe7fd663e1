//! What the targets in `fuzz/` do with their bytes. It is here because it needs the crate's private items, and so that
//! the tests run a few seeded cases of each.

mod body;
mod header;
mod reply;
mod schema;

pub use body::request_body;
pub use header::gguf_header;
pub use reply::reply_parser;
pub use schema::schema;

/// What a template shows of each syntax.
const SIGNS: [&str; 11] = [
    "<tool_call><think>",
    "<tool_call><parameter=<think>",
    "<tool_call><arg_key><think>",
    r#"{"name": "probe_tool", "parameters": {"probe_key""#,
    "[TOOL_CALLS]",
    "[TOOL_CALLS][ARGS][THINK]",
    "<|channel|>",
    "<｜tool▁calls▁begin｜>function<｜tool▁sep｜><think>",
    "<｜tool▁calls▁begin｜>",
    "<｜DSML｜function_calls>",
    "<｜DSML｜tool_calls><think>",
];

/// A fuzzer's bytes as a series of choices. Once they run out, each is the first.
struct Dice<'a>(&'a [u8]);

impl Dice<'_> {
    fn below(&mut self, count: usize) -> usize {
        let mut byte = || usize::from(self.0.split_off_first().copied().unwrap_or(0));
        (if count > 256 { byte() << 8 | byte() } else { byte() }) % count
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    fn are_spent(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    /// Each target asserts what must hold, and says whether its input was accepted. Many must be, or it finds little.
    fn run(cases: usize, longest: usize, target: impl Fn(&[u8]) -> bool) {
        let mut rng = StdRng::seed_from_u64(1);
        let inputs = (0..cases).map(|_| Vec::from_iter((0..rng.random_range(0..longest)).map(|_| rng.random::<u8>())));
        let accepted = inputs.filter(|input| target(input)).count();
        assert!(accepted > cases / 10, "{accepted} of {cases}");
    }

    #[test]
    fn any_body_gets_a_reply_or_a_refusal() {
        for dialect in ["openai", "responses", "messages", "ollama", "llama"] {
            run(100, 16, |bytes| request_body(dialect, bytes));
        }
    }

    #[test]
    fn any_schema_is_refused_or_gives_replies_that_parse() {
        run(300, 60, schema);
    }

    #[test]
    fn any_reply_parses_alike_whole_and_in_pieces() {
        run(1000, 60, reply_parser);
    }

    #[test]
    fn any_header_is_refused_or_can_be_explained() {
        run(1000, 16, gguf_header);
    }
}
