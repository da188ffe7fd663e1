//! From the bytes of a reply's tokens to what its client is sent: whole characters, sorted into reasoning, text and
//! calls, with the text ending at a stop string.

use std::sync::Arc;

use super::OutputFormat;
use super::delta::{Delta, ParseWarning};
use super::parser::Parser;
use super::stop::StopMatcher;

/// Joins tokens' bytes into characters.
#[derive(Default)]
pub(crate) struct Utf8Decoder {
    unfinished: Vec<u8>,
}

impl Utf8Decoder {
    /// The characters that these bytes complete.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let end = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
        String::from_utf8_lossy(self.unfinished.drain(..end).as_slice()).into_owned()
    }
}

/// Stop strings see only the text. Reasoning and a call's arguments are full of blank lines and the like.
pub(crate) struct Detokenizer {
    characters: Utf8Decoder,
    parser: Parser,
    /// Where reasoning stays in the text, this one still tells when the model is reasoning.
    watcher: Option<Parser>,
    stops: StopMatcher,
    stopped_at: Option<String>,
}

impl Detokenizer {
    pub(crate) fn new(format: Arc<OutputFormat>, stops: Vec<String>) -> Self {
        let watcher = format.options.inline_reasoning.then(|| Parser::with_reasoning(false, Arc::clone(&format)));
        let (parser, stops) = (Parser::new(format), StopMatcher::new(stops));
        Self { characters: Utf8Decoder::default(), parser, watcher, stops, stopped_at: None }
    }

    /// What a token's bytes settle. `may_stop` is false only for the reply's first tokens.
    pub(crate) fn push(&mut self, piece: &[u8], may_stop: bool) -> Delta {
        let (mut delta, text) = (Delta::default(), self.characters.push(piece));
        self.parser.push(&text, &mut delta);
        self.watcher.iter_mut().for_each(|watcher| watcher.push(&text, &mut Delta::default()));
        if may_stop {
            (delta.text, self.stopped_at) = self.stops.push(&delta.text);
        }
        delta
    }

    /// Notes a control token, which prints nothing but stops the reply if a stop string spells it.
    pub(crate) fn push_control(&mut self, spelling: &[u8]) {
        self.stopped_at = self.stops.spelled(spelling);
    }

    pub(crate) fn stopped_at(&self) -> Option<&str> {
        self.stopped_at.as_deref()
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        self.watcher.as_ref().unwrap_or(&self.parser).is_reasoning()
    }

    /// What was held back when the reply ended. A stop string may yet be found in it.
    pub(crate) fn finish(&mut self, may_stop: bool) -> (Delta, Vec<ParseWarning>) {
        if self.stops.has_matched() {
            return (Delta::default(), self.parser.warnings().to_vec());
        }
        let mut delta = Delta::default();
        self.parser.push(&String::from_utf8_lossy(&self.characters.unfinished), &mut delta);
        self.parser.finish(&mut delta);
        if may_stop {
            let (text, stop) = self.stops.push(&delta.text);
            (delta.text, self.stopped_at) = (text + &self.stops.finish(), stop.or(self.stopped_at.take()));
        }
        (delta, self.parser.warnings().to_vec())
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
    use serde_json::json;

    use super::super::{OutputOptions, Start, Syntax};
    use super::*;

    /// The reasoning, the text, the number of calls and the stop string.
    fn read<'a>(mut reply: Detokenizer, pieces: impl IntoIterator<Item = &'a [u8]>) -> (String, String, usize, String) {
        let mut all = Vec::new();
        for piece in pieces {
            all.push(reply.push(piece, true));
            if reply.stopped_at().is_some() {
                break;
            }
        }
        all.push(reply.finish(true).0);
        let joined = |part: fn(&Delta) -> &str| all.iter().map(part).collect();
        let (calls, stop) = (all.iter().map(|delta| delta.calls.len()).sum(), reply.stopped_at().unwrap_or("").into());
        (joined(|delta| &delta.reasoning), joined(|delta| &delta.text), calls, stop)
    }

    fn raw(stops: Vec<String>) -> Detokenizer {
        Detokenizer::new(OutputFormat::raw(OutputOptions::default()), stops)
    }

    #[test]
    fn text_is_held_only_while_it_may_be_a_stop_string() {
        let mut reply = raw(vec!["DEF".into(), String::new()]);
        let pieces: [&[u8]; 5] = [b"a\xf0", b"\x9f\x98\xb8D", b"E", b"xD", b"\xf0"];
        assert_eq!(pieces.map(|piece| reply.push(piece, true).text), ["a", "😸", "", "DEx", ""]);
        assert_eq!(reply.finish(true).0.text, "D\u{fffd}");
    }

    #[test]
    fn stop_strings_see_neither_reasoning_nor_calls() {
        let call = "<tool_call>\n\n{\"name\": \"f\"}</tool_call>";
        let channels = "<|channel|>analysis<|message|>a\n\nb<|end|><|start|>assistant<|channel|>final<|message|>c\n\nd";
        for (signs, inline_reasoning, reply, (reasoning, text, calls, stop)) in [
            ("<think>", false, "<think>a\n\nb\n</think>\n\nc\n\nd", ("a\n\nb", "c", 0, "\n\n")),
            ("<think>", true, "<think>a\n\nb\n</think>\n\nc", ("", "<think>a", 0, "\n\n")),
            ("<|channel|>", false, channels, ("a\n\nb", "c", 0, "\n\n")),
            ("<tool_call>", false, &format!("a\n\n{call}"), ("", "a", 1, "")),
            ("<tool_call>", false, "a\n\n", ("", "a", 0, "\n\n")),
        ] {
            let (tools, output) = (vec![json!({"function": {"name": "f"}})], OutputOptions::default());
            let format = OutputFormat::new(
                Syntax::detect(signs),
                Start::Turn,
                tools,
                OutputOptions { inline_reasoning, ..output },
            );
            for length in [1, 3, usize::MAX] {
                let detokenizer = Detokenizer::new(format.clone(), vec!["\n\n".into(), "final".into()]);
                let found = read(detokenizer, reply.as_bytes().chunks(length));
                assert_eq!(found, (reasoning.into(), text.into(), calls, stop.into()), "{reply}");
            }
        }
    }

    #[test]
    fn any_split_gives_the_text_before_the_first_stop_string() {
        let mut rng = StdRng::seed_from_u64(1);
        let letters = ["a", "a", "b", "é", "😸"];
        for _ in 0..3000 {
            let mut word = |most| -> String {
                (0..rng.random_range(1..most)).map(|_| *letters.choose(&mut rng).unwrap()).collect()
            };
            let (stops, mut bytes) = (vec![word(7), word(7)], word(40).into_bytes());
            bytes.remove(rng.random_range(0..bytes.len()));
            let whole = String::from_utf8_lossy(&bytes);
            let hits = stops.iter().filter_map(|stop| whole.find(stop).map(|at| (at + stop.len(), at, stop.clone())));
            let expected =
                hits.min().map_or((whole.to_string(), "".into()), |(_, at, stop)| (whole[..at].into(), stop));

            let (_, text, _, stop) = read(raw(stops), bytes.split_inclusive(|_| rng.random_bool(0.4)));
            assert_eq!((text, stop), expected);
        }
    }
}
