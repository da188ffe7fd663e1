//! Turns a reply's token bytes into text that is safe to send: whole characters, and nothing that may yet turn out
//! to begin a stop string. Each byte is looked at once for each stop string.

/// One stop string, matched by Knuth, Morris and Pratt's method.
struct Stop {
    text: String,
    /// For each prefix, the length of its longest proper suffix that is a prefix too.
    borders: Vec<usize>,
    /// How much of it the text now ends with.
    matched: usize,
}

impl Stop {
    fn new(text: String) -> Self {
        let mut stop = Self { text, borders: vec![0], matched: 0 };
        for index in 1..stop.text.len() {
            stop.feed(stop.text.as_bytes()[index]);
            stop.borders.push(stop.matched);
        }
        Self { matched: 0, ..stop }
    }

    fn feed(&mut self, byte: u8) {
        let bytes = self.text.as_bytes();
        while self.matched > 0 && bytes[self.matched] != byte {
            self.matched = self.borders[self.matched - 1];
        }
        self.matched += usize::from(bytes[self.matched] == byte);
    }
}

/// Joins tokens' bytes into characters.
#[derive(Default)]
pub(crate) struct Characters {
    unfinished: Vec<u8>,
}

impl Characters {
    /// The characters that these bytes complete.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let end = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
        String::from_utf8_lossy(self.unfinished.drain(..end).as_slice()).into_owned()
    }
}

pub(super) struct TextStream {
    stops: Vec<Stop>,
    characters: Characters,
    text: String,
    sent: usize,
}

impl TextStream {
    pub fn new(stops: Vec<String>) -> Self {
        let stops = stops.into_iter().filter(|stop| !stop.is_empty()).map(Stop::new).collect();
        Self { stops, characters: Characters::default(), text: String::new(), sent: 0 }
    }

    /// Returns the text that can now be sent, and the stop string if one is complete, which ends the stream.
    pub fn push(&mut self, piece: &[u8]) -> (String, Option<String>) {
        let checked = self.text.len();
        self.text += &self.characters.push(piece);
        for end in checked + 1..=self.text.len() {
            let byte = self.text.as_bytes()[end - 1];
            self.stops.iter_mut().for_each(|stop| stop.feed(byte));
            let complete = self.stops.iter().filter(|stop| stop.matched == stop.text.len());
            if let Some(stop) = complete.max_by_key(|stop| stop.matched).map(|stop| stop.text.clone()) {
                self.text.truncate(end - stop.len());
                self.characters.unfinished.clear();
                return (self.send(self.text.len()), Some(stop));
            }
        }
        let held = self.stops.iter().map(|stop| stop.matched).max().unwrap_or(0);
        (self.send(self.text.len() - held), None)
    }

    /// As [`Self::push`], for the opening of a reply, in which no stop string counts.
    pub fn pass(&mut self, piece: &[u8]) -> String {
        self.characters.push(piece)
    }

    /// The stop string that is exactly these bytes.
    pub fn stop_spelled(&self, spelling: &[u8]) -> Option<String> {
        self.stops.iter().find(|stop| stop.text.as_bytes() == spelling).map(|stop| stop.text.clone())
    }

    /// What is still held back when the reply ends.
    pub fn finish(&mut self) -> String {
        self.send(self.text.len()) + &String::from_utf8_lossy(&self.characters.unfinished)
    }

    fn send(&mut self, end: usize) -> String {
        self.text[std::mem::replace(&mut self.sent, end)..end].to_owned()
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use super::*;

    #[test]
    fn text_is_held_only_while_it_may_be_a_stop_string() {
        let mut stream = TextStream::new(vec!["DEF".into(), String::new()]);
        let pieces: [&[u8]; 5] = [b"a\xf0", b"\x9f\x98\xb8D", b"E", b"xD", b"\xf0"];
        assert_eq!(pieces.map(|piece| stream.push(piece).0), ["a", "😸", "", "DEx", ""]);
        assert_eq!(stream.finish(), "D\u{fffd}");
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
                hits.min().map_or((whole.to_string(), None), |(_, at, stop)| (whole[..at].into(), Some(stop)));

            let mut stream = TextStream::new(stops);
            let (mut text, mut stop, mut rest) = (String::new(), None, &bytes[..]);
            while !rest.is_empty() && stop.is_none() {
                let piece = rest.split_off(..rng.random_range(0..=rest.len().min(5))).unwrap();
                let sent;
                (sent, stop) = stream.push(piece);
                text += &sent;
            }
            assert_eq!((text + &stream.finish(), stop), expected);
        }
    }
}
