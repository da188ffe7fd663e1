//! Finds stop strings in a reply's answer, and holds back whatever may yet turn out to begin one. Each byte is looked at
//! once for each stop string.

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

pub(super) struct StopMatcher {
    stops: Vec<Stop>,
    held: String,
}

impl StopMatcher {
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops: stops.into_iter().filter(|stop| !stop.is_empty()).map(Stop::new).collect(), held: String::new() }
    }

    /// Returns the text that can now be sent, and the stop string if one is complete, which ends the answer.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        let checked = self.held.len();
        self.held += text;
        for (end, byte) in (checked + 1..).zip(text.bytes()) {
            self.stops.iter_mut().for_each(|stop| stop.feed(byte));
            let complete = self.stops.iter().filter(|stop| stop.matched == stop.text.len());
            if let Some(stop) = complete.max_by_key(|stop| stop.matched).map(|stop| stop.text.clone()) {
                self.held.truncate(end - stop.len());
                return (self.finish(), Some(stop));
            }
        }
        let open = self.stops.iter().map(|stop| stop.matched).max().unwrap_or(0);
        (self.held.drain(..self.held.len() - open).collect(), None)
    }

    pub fn has_matched(&self) -> bool {
        self.stops.iter().any(|stop| stop.matched == stop.text.len())
    }

    /// The stop string that is exactly these bytes.
    pub fn spelled(&self, spelling: &[u8]) -> Option<String> {
        self.stops.iter().find(|stop| stop.text.as_bytes() == spelling).map(|stop| stop.text.clone())
    }

    /// What is still held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
