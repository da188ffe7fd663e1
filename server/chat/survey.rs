//! Counts a long chat's tokens a block of messages at a time.
//!
//! For each message, some templates look through all the others, such as gpt-oss's and Gemma 4's. The sum over blocks
//! takes linear time with those too. It is exact unless a message's text depends on one outside its block.

use super::conversation::Message;
use super::trim::CutPoints;

const BLOCK_MESSAGES: usize = 128;

pub(crate) struct Survey<F> {
    cuts: CutPoints,
    /// The length of the prompt without these messages.
    count: F,
    /// The length with all dropped that may be.
    shortest: usize,
    /// For each block, the last first: how many droppable messages are before it, and the length without those.
    blocks: Vec<(usize, usize)>,
}

impl<E, F: Fn(&[usize]) -> Result<usize, E>> Survey<F> {
    pub(crate) fn new(messages: &[Message], count: F) -> Result<Survey<F>, E> {
        let cuts = CutPoints::new(messages);
        let shortest = count(cuts.most())?;
        let mut survey = Survey { blocks: vec![(cuts.most().len(), shortest)], cuts, count, shortest };
        let mut end = survey.cuts.most().len();
        for start in survey.cuts.at.clone().into_iter().rev().chain([0]) {
            if end - start >= BLOCK_MESSAGES {
                survey.blocks.push((start, survey.count_from(start)?));
                end = start;
            }
        }
        Ok(survey)
    }

    /// The length of the prompt without the messages that a cut drops.
    pub(crate) fn count(&self, dropped: &[usize]) -> Result<usize, E> {
        self.count_from(dropped.len())
    }

    fn count_from(&self, start: usize) -> Result<usize, E> {
        let (end, from_end) = self.blocks[self.blocks.partition_point(|&(block, _)| block >= start) - 1];
        let droppable = self.cuts.most();
        let with_block = (self.count)(&[&droppable[..start], &droppable[end..]].concat())?;
        Ok(from_end + with_block.saturating_sub(self.shortest))
    }
}

#[test]
fn the_sum_is_the_length_and_no_rendering_is_long() {
    use super::Role::{Assistant, System, Tool, User};

    let roles = [System].into_iter().chain([User, Assistant, Tool, Assistant].into_iter().cycle().take(2001));
    let messages: Vec<_> = roles.map(|role| Message { role, ..Message::default() }).collect();
    let length = |dropped: &[usize]| 7 + (0..messages.len()).sum::<usize>() - dropped.iter().sum::<usize>();
    let count = |dropped: &[usize]| match messages.len() - dropped.len() {
        kept if kept > 2 * BLOCK_MESSAGES => Err(kept),
        _ => Ok(length(dropped)),
    };
    let (survey, cuts) = (Survey::new(&messages, count).unwrap(), CutPoints::new(&messages));
    for dropped in cuts.at.iter().chain(&[0]).map(|&cut| &cuts.most()[..cut]) {
        assert_eq!(survey.count(dropped), Ok(length(dropped)));
    }
}
