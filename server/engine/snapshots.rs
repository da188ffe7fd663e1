//! The snapshots of recurrent state that hang on the prefix tree, and which to give up first.
//!
//! A state cannot be rewound, so a request resumes only where a snapshot was taken. Slots are few. A snapshot is worth
//! the tokens that it would spare, on top of a floor that rises to the worth of each one that is evicted or turned
//! away. That is GreedyDual: a long conversation outlasts many short requests, and not for ever.

use candor_kernels::{Limits, PAGE_TOKENS, StateSlot};
use candor_models::Token;

use super::job::Branch;
use super::prefix::NodeId;
use super::stops::Stop;

/// A point that has just lost its place keeps one part in so many of what it spared.
const SUPERSEDED_SHARE: usize = 4;

/// Some tokens, with the nodes of at least their whole pages.
#[derive(Clone, Copy)]
pub(super) struct Lineage<'a> {
    pub path: &'a [NodeId],
    pub tokens: &'a [Token],
}

#[derive(Default)]
struct Snapshot {
    /// No other has had it.
    number: u64,
    /// It is taken after this many tokens: the whole pages down to `node`, and then `tail`.
    position: usize,
    node: NodeId,
    tail: Box<[Token]>,
    /// The kind of point that it is in its conversation, until a later one takes its place.
    branch: Option<Branch>,
    /// The number of the conversation's point before it, and the tokens since that one.
    follows: Option<u64>,
    span: usize,
    /// If requests have parted here, the tokens that were computed again for want of it.
    fork_tokens: usize,
    worth: usize,
}

impl Snapshot {
    fn is_on(&self, Lineage { path, tokens }: Lineage) -> bool {
        let whole = self.position / PAGE_TOKENS;
        path.get(whole - 1) == Some(&self.node) && tokens.get(whole * PAGE_TOKENS..self.position) == Some(&self.tail)
    }
}

pub(super) struct SnapshotPool {
    first_slot: usize,
    slots: Vec<Option<Snapshot>>,
    floor: usize,
    taken: u64,
}

impl SnapshotPool {
    pub fn new(limits: Limits) -> Self {
        Self { first_slot: limits.sequences, slots: (0..limits.snapshots).map(|_| None).collect(), floor: 0, taken: 0 }
    }

    /// The positions that have a snapshot, with its slot.
    pub fn along<'a>(&'a self, lineage: Lineage<'a>) -> impl Iterator<Item = (usize, StateSlot)> + 'a {
        let taken = self.slots.iter().zip(self.first_slot..).filter_map(|(own, slot)| Some((own.as_ref()?, slot)));
        taken.filter(move |(own, _)| own.is_on(lineage)).map(|(own, slot)| (own.position, StateSlot(slot)))
    }

    /// Makes the end of a lineage, which has a page or more, a point to resume from. Gives the slot that its state must
    /// be copied to, unless one has it already or every slot has something that is worth more.
    pub fn keep(&mut self, lineage: Lineage, stop: Stop) -> Option<StateSlot> {
        let (position, whole) = (lineage.tokens.len(), lineage.tokens.len() / PAGE_TOKENS);
        self.supersede(lineage, stop.branch);
        let known = self.along(lineage).find(|(own, _)| *own == position).map(|(_, slot)| slot.0 - self.first_slot);
        let before = self.points(lineage).last().map_or(0, |point| point.position);
        let spared = stop.fork_tokens.max(if stop.branch.is_some() { position - before } else { 0 });
        let index = known.or_else(|| self.vacate(self.floor + spared))?;
        self.taken += 1;
        let snapshot = self.slots[index].get_or_insert_with(|| Snapshot {
            number: self.taken,
            position,
            node: lineage.path[whole - 1],
            tail: lineage.tokens[whole * PAGE_TOKENS..].into(),
            ..Snapshot::default()
        });
        snapshot.branch = snapshot.branch.max(stop.branch);
        snapshot.fork_tokens = snapshot.fork_tokens.max(stop.fork_tokens);
        snapshot.worth = snapshot.worth.max(self.floor + snapshot.fork_tokens);

        // Each of a conversation's points spares the tokens since the one before it.
        let (floor, mut before) = (self.floor, (0, None));
        for point in self.points(lineage) {
            (point.span, point.follows) = (point.position - before.0, before.1);
            point.worth = floor + point.fork_tokens.max(point.span);
            before = (point.position, Some(point.number));
        }
        known.is_none().then_some(StateSlot(self.first_slot + index))
    }

    /// A conversation's points, in order.
    fn points(&mut self, lineage: Lineage) -> Vec<&mut Snapshot> {
        let points = self.slots.iter_mut().flatten().filter(|own| own.branch.is_some() && own.is_on(lineage));
        let mut points: Vec<_> = points.collect();
        points.sort_by_key(|point| point.position);
        points
    }

    /// Lets a new point take the place of a conversation's earlier ones, and of those that followed them on branches
    /// that it has left. The last keeps some worth, as the new point may be that of a request on the side.
    fn supersede(&mut self, lineage: Lineage, branch: Option<Branch>) {
        let gives_way = |own: &Snapshot| {
            own.position < lineage.tokens.len() && own.branch <= branch && own.branch != Some(Branch::Opening)
        };
        let (floor, mut earlier) = (self.floor, self.points(lineage));
        earlier.retain(|own| gives_way(own));
        let Some(last) = earlier.last().map(|last| last.number) else { return };
        let kept = earlier.iter().map(|own| own.span).sum::<usize>() / SUPERSEDED_SHARE;
        let mut gone: Vec<_> = earlier.iter().map(|own| own.number).collect();
        let mut all: Vec<_> = self.slots.iter_mut().flatten().collect();
        all.sort_by_key(|own| own.position);
        for own in all {
            let is_left = own.follows.is_some_and(|before| gone.contains(&before));
            if if own.is_on(lineage) { gives_way(own) } else { is_left } {
                let worth = own.fork_tokens.max(if own.number == last { kept } else { 0 });
                (own.branch, own.follows, own.worth) = (None, None, if worth > 0 { floor + worth } else { 0 });
                gone.push(own.number);
            }
        }
    }

    /// Empties a slot for a snapshot of this worth: an unused one, or else the one of least worth if that has less.
    fn vacate(&mut self, worth: usize) -> Option<usize> {
        let rank = |index: &usize| self.slots[*index].as_ref().map(|own| (own.worth, own.position));
        let index = (0..self.slots.len()).min_by_key(rank)?;
        let least = rank(&index).map_or(0, |(worth, _)| worth);
        self.floor = self.floor.max(least.min(worth));
        (least <= worth).then(|| {
            self.slots[index] = None;
            index
        })
    }

    /// Drops those of a node that leaves the tree.
    pub fn forget(&mut self, node: NodeId) {
        self.slots.iter_mut().for_each(|slot| _ = slot.take_if(|own| own.node == node));
    }
}
