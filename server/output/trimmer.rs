//! Passes text on without the whitespace that only sets it apart from markers: at its start, blank lines or a lone
//! space. The first line's indentation is the text's own.

#[derive(Default)]
pub(super) struct Trimmer {
    pub trims_start: bool,
    /// Whether whitespace waits in `spaces` until more text shows that it is not the end.
    pub holds_end: bool,
    pub begun: bool,
    pub spaces: String,
}

impl Trimmer {
    pub fn is_before_first_word(&self) -> bool {
        self.trims_start && !self.begun
    }

    pub fn pass(&mut self, text: &str, out: &mut String) {
        let waits = self.holds_end || (self.is_before_first_word() && text.trim().is_empty());
        let (words, spaces) = text.split_at(if waits { text.trim_end().len() } else { text.len() });
        if !words.is_empty() {
            let words = std::mem::take(&mut self.spaces) + words;
            let gap = if self.is_before_first_word() { &words[..words.len() - words.trim_start().len()] } else { "" };
            *out += &words[gap.rfind('\n').map_or(usize::from(gap == " "), |line_break| line_break + 1)..];
            self.begun = true;
        }
        self.spaces += spaces;
    }
}
