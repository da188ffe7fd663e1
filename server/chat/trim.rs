//! Chooses the messages to drop from a chat that is too long. Pure: it sees the template only through a count.
//!
//! A *cut* at message `c` drops every message before `c` that may go. Later cuts give shorter prompts, so two binary
//! searches find the one to make.

use std::collections::HashMap;

use serde::Serialize;

use super::conversation::{Message, Role};

/// The space that a prompt has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    window: usize,
    /// The longest prompt that leaves the reply its reserve.
    budget: usize,
    /// How far the cut moves at a time.
    step: usize,
}

impl Room {
    pub(crate) fn new(window: usize, max_tokens: Option<usize>) -> Room {
        let step = (window / 4).max(1);
        let reserve = max_tokens.unwrap_or(step).min(step);
        Room { window, budget: window.saturating_sub(reserve), step }
    }

    /// Whether a prompt of this length needs no trimming.
    pub(crate) fn holds(self, tokens: usize) -> bool {
        tokens <= self.budget
    }
}

/// What was dropped, as the response reports it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Truncation {
    pub(crate) dropped_messages: Vec<usize>,
    pub(crate) dropped_tokens: usize,
    pub(crate) original_prompt_tokens: usize,
}

/// Trims a chat that `room` does not hold. `None` means that dropping does not help: nothing may go, or what must
/// stay does not fit the window.
///
/// `count(dropped, limit)` is the length of the prompt without the messages `dropped`. Past `limit` it may stop
/// counting and give any larger number.
pub(crate) fn trim<E>(
    messages: &[Message],
    room: Room,
    mut count: impl FnMut(&[usize], usize) -> Result<usize, E>,
) -> Result<Option<Truncation>, E> {
    let cuts = CutPoints::new(messages);
    let Some(last) = cuts.at.len().checked_sub(1) else { return Ok(None) };
    let shortest = count(cuts.dropped(last), room.window)?;
    if shortest >= room.window && !room.holds(shortest) {
        return Ok(None);
    }
    let original = count(&[], usize::MAX)?;

    let (mut cut, mut tokens) = (last, shortest);
    if room.holds(shortest) {
        // The earliest cut that leaves the reserve.
        let mut low = 0;
        while low < cut {
            let middle = low.midpoint(cut);
            match count(cuts.dropped(middle), room.window)? {
                length if room.holds(length) => (cut, tokens) = (middle, length),
                _ => low = middle + 1,
            }
        }
        // That cut would move on every turn and spoil the prefix cache. So go on to the last cut before the next
        // multiple of the step, counted from the chat's start, which later turns do not change.
        let floor = original.saturating_sub(original.saturating_sub(tokens).next_multiple_of(room.step));
        let mut high = last;
        while cut < high {
            let middle = cut.midpoint(high) + 1;
            match count(cuts.dropped(middle), room.window)? {
                length if length >= floor && room.holds(length) => (cut, tokens) = (middle, length),
                _ => high = middle - 1,
            }
        }
    }
    Ok((tokens < original).then(|| Truncation {
        dropped_messages: cuts.dropped(cut).to_vec(),
        dropped_tokens: original - tokens,
        original_prompt_tokens: original,
    }))
}

pub(super) struct CutPoints {
    /// The messages that may go, oldest first.
    droppable: Vec<usize>,
    /// For each allowed cut, how many of those it drops. Increasing, and never zero.
    pub(super) at: Vec<usize>,
}

impl CutPoints {
    pub(super) fn new(messages: &[Message]) -> CutPoints {
        let last_user = messages.iter().rposition(|message| message.role == Role::User);
        let last_results = last_results(messages);
        let mut cuts = CutPoints { droppable: Vec::new(), at: Vec::new() };
        let mut answered_at = 0;
        for (index, message) in messages.iter().enumerate() {
            let parts_a_call = index <= answered_at;
            let starts_with_user = message.role == Role::User || last_user.is_none_or(|user| user < index);
            let drops_more = cuts.droppable.len() > cuts.at.last().copied().unwrap_or(0);
            if starts_with_user && drops_more && !parts_a_call {
                cuts.at.push(cuts.droppable.len());
            }
            if !message.role.instructs() && Some(index) != last_user {
                cuts.droppable.push(index);
            }
            answered_at = answered_at.max(last_results[index]);
        }
        cuts
    }

    fn dropped(&self, cut: usize) -> &[usize] {
        &self.droppable[..self.at[cut]]
    }

    /// What the last cut drops.
    pub(super) fn most(&self) -> &[usize] {
        &self.droppable[..self.at.last().copied().unwrap_or(0)]
    }
}

/// For each message, the position of the last tool result that answers it, or 0. A result whose id names no call
/// answers the assistant message before it.
fn last_results(messages: &[Message]) -> Vec<usize> {
    let mut last = vec![0; messages.len()];
    let mut callers = HashMap::new();
    let mut assistant = None;
    for (index, message) in messages.iter().enumerate() {
        if message.role == Role::Assistant {
            assistant = Some(index);
            callers.extend(message.tool_calls.iter().filter_map(|call| Some((call.id.as_ref()?, index))));
        } else if message.role == Role::Tool
            && let Some(caller) = message.tool_call_id.as_ref().and_then(|id| callers.get(id).copied()).or(assistant)
        {
            last[caller] = index;
        }
    }
    last
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::ToolCall;
    use super::*;

    /// What the imagined template adds to every prompt.
    const FRAME: usize = 7;

    fn message(role: Role, tokens: usize) -> Message {
        Message { role, content: "x".repeat(tokens), ..Message::default() }
    }

    fn length(messages: &[Message], dropped: &[usize]) -> usize {
        let tokens = |message: &Message| message.content.len();
        FRAME + messages.iter().map(tokens).sum::<usize>()
            - dropped.iter().map(|&i| tokens(&messages[i])).sum::<usize>()
    }

    /// The result, and how many renderings it took. Counting stops as early as it is allowed to.
    fn run(messages: &[Message], room: Room) -> (Option<Truncation>, u32) {
        let mut renderings = 0;
        let Ok(report) = trim(messages, room, |dropped, limit| {
            renderings += 1;
            Ok::<_, Infallible>(length(messages, dropped).min(limit.saturating_add(1)))
        });
        (report, renderings)
    }

    /// Any order of roles. A tool result answers one of the last three calls, so other messages may come between.
    fn chats() -> impl Strategy<Value = Vec<Message>> {
        prop::collection::vec((0..12, 1..60usize, 0..3usize), 1..40).prop_map(|draws| {
            let mut calls = 0;
            let build = |(kind, tokens, back): (i32, usize, usize)| match kind {
                0 => message(Role::System, tokens),
                1 => message(Role::Developer, tokens),
                2..=5 => message(Role::User, tokens),
                6 | 7 => {
                    calls += 1;
                    let call = ToolCall { id: Some(calls.to_string()), name: "f".into(), arguments: ().into() };
                    Message { tool_calls: vec![call], ..message(Role::Assistant, tokens) }
                }
                8 | 9 if calls > back => {
                    Message { tool_call_id: Some((calls - back).to_string()), ..message(Role::Tool, tokens) }
                }
                _ => message(Role::Assistant, tokens),
            };
            draws.into_iter().map(build).collect()
        })
    }

    /// Every set of messages that the rules allow to be dropped, smallest first, found by trying them all.
    fn allowed(messages: &[Message]) -> Vec<Vec<usize>> {
        let last_user = messages.iter().rposition(|message| message.role == Role::User);
        let instructs = |i: usize| matches!(messages[i].role, Role::System | Role::Developer);
        let may_go: Vec<_> = (0..messages.len() - 1).filter(|&i| !instructs(i) && Some(i) != last_user).collect();
        let answers = |result: usize, call: usize| {
            messages[call].tool_calls.iter().any(|call| call.id == messages[result].tool_call_id)
        };
        let follows_rules = |dropped: &Vec<usize>| {
            let kept: Vec<_> = (0..messages.len()).filter(|&i| !dropped.contains(&i) && !instructs(i)).collect();
            (last_user.is_none() || messages[kept[0]].role == Role::User)
                && !kept.iter().any(|&result| dropped.iter().any(|&call| answers(result, call)))
        };
        (1..=may_go.len()).map(|count| may_go[..count].to_vec()).filter(follows_rules).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn follows_the_rules(messages in chats(), percent in 10..130usize, max_tokens in prop::option::of(0..200usize)) {
            let original = length(&messages, &[]);
            let window = (original * percent / 100).max(4);
            let reserve = max_tokens.unwrap_or(window).min(window / 4).max(1);
            let room = Room::new(window, max_tokens);
            prop_assert_eq!(room.holds(original), original + reserve <= window);
            if room.holds(original) {
                return Ok(());
            }
            let allowed = allowed(&messages);
            let Some(report) = run(&messages, room).0 else {
                prop_assert!(allowed.iter().all(|dropped| length(&messages, dropped) >= window));
                return Ok(());
            };
            let kept = length(&messages, &report.dropped_messages);
            prop_assert!(allowed.contains(&report.dropped_messages));
            prop_assert!(kept < window);
            prop_assert_eq!((report.original_prompt_tokens, report.dropped_tokens), (original, original - kept));
            match allowed.iter().map(|dropped| length(&messages, dropped)).find(|tokens| tokens + reserve <= window) {
                Some(longest) => prop_assert!(kept <= longest && longest - kept < window / 4),
                None => prop_assert_eq!(Some(&report.dropped_messages), allowed.last()),
            }
        }

        #[test]
        fn the_cut_of_a_growing_chat_moves_forward_once_a_step(sizes in prop::collection::vec(1..50usize, 30..50)) {
            let room = Room::new(600, None);
            let mut messages = vec![message(Role::System, 20)];
            let mut cuts = Vec::new();
            for size in sizes {
                messages.push(message(Role::User, size));
                if !room.holds(length(&messages, &[])) {
                    cuts.push(run(&messages, room).0.unwrap().dropped_tokens);
                }
                messages.push(message(Role::Assistant, 10));
            }
            cuts.dedup();
            prop_assert!(cuts.is_sorted_by(|a, b| a.div_ceil(150) < b.div_ceil(150)), "{:?}", cuts);
        }
    }

    #[test]
    fn renders_a_logarithmic_number_of_times() {
        let messages: Vec<_> = (0..16385).map(|i| message([Role::User, Role::Assistant][i % 2], 10)).collect();
        let (report, renderings) = run(&messages, Room::new(80_000, None));
        assert_eq!(report.unwrap().dropped_tokens, 120_000);
        assert!(renderings <= 2 + 2 * 13, "{renderings}");
    }

    #[test]
    fn results_without_ids_stay_with_the_call_before_them() {
        let roles = [Role::User, Role::Assistant, Role::Tool, Role::Assistant, Role::Tool, Role::Tool];
        let messages = roles.map(|role| message(role, 10));
        assert_eq!(run(&messages, Room::new(48, None)).0.unwrap().dropped_messages, [1, 2]);
        assert_eq!(run(&messages, Room::new(47, None)).0, None);
    }
}
