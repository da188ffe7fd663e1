//! The books of the KV cache: which sequence holds which pages, and what a new one can take over from the prefix tree.
//!
//! Nothing here touches keys or values. A sequence holds a [`SequencePages`]; whole pages are shared, and a page that
//! matches only in part is copied, because its new holder will write to it. Recurrent state is copied to and from
//! snapshots.

use candor_kernels::{Limits, PAGE_TOKENS, PageId, StateSlot};
use candor_models::Token;

use super::job::{Branch, CacheScope};
use super::pool::{BLANK, PagePool};
use super::pool_sizes::{PoolSize, PoolSizes};
use super::prefix::{NodeId, PrefixTree, ROOT};
use super::snapshots::Lineage;
use super::stats::PageCounts;
use super::stops::Stop;

/// Fills the entries of a page table that lie before a sliding window, and are never read.
const NO_PAGE: PageId = PageId(u32::MAX);

/// A copy to make before the next forward pass. Copies are made in order, so the source need not stay held.
#[derive(Clone, Copy, Debug)]
pub(super) enum CacheCopy {
    Page { group: usize, from: PageId, to: PageId },
    State { from: StateSlot, to: StateSlot },
}

/// What the tree has of some tokens. It is valid until the cache next changes.
pub(super) struct PrefixMatch {
    scope: CacheScope,
    path: Vec<NodeId>,
    /// How many tokens the tree knows.
    pub matched: usize,
    /// How many of them need not be computed: fewer if sliding pages have been evicted, or there is no snapshot.
    reusable: usize,
    /// The recurrent state after those.
    snapshot: Option<StateSlot>,
}

/// One sequence's pages.
pub(super) struct SequencePages {
    scope: CacheScope,
    tables: Vec<Vec<PageId>>,
    /// For each group, the first entry of its table that is held.
    first: Vec<usize>,
    /// How many tokens the pages hold.
    computed: usize,
    /// The nodes of the whole pages so far, or none for a sequence that stays out of the tree.
    path: Option<Vec<NodeId>>,
    /// Where the sequence leaves what the tree knew. Others are likely to leave there too.
    fork: usize,
}

impl SequencePages {
    pub fn tables(&self) -> &[Vec<PageId>] {
        &self.tables
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    fn pages(&self, group: usize) -> &[PageId] {
        &self.tables[group][self.first[group]..]
    }

    fn pages_at(&self, index: usize) -> Vec<PageId> {
        self.tables.iter().map(|table| table[index]).collect()
    }
}

fn tip(path: &[NodeId]) -> NodeId {
    path.last().copied().unwrap_or(ROOT)
}

pub(super) struct KvCacheManager {
    groups: Vec<PoolSize>,
    pools: Vec<PagePool>,
    tree: PrefixTree,
    /// Bounds the tree of a model that has no full-attention group to do so.
    max_nodes: usize,
    has_state: bool,
    copies: Vec<CacheCopy>,
}

impl KvCacheManager {
    pub fn new(pool_sizes: &PoolSizes, limits: Limits) -> Self {
        Self {
            groups: pool_sizes.groups.clone(),
            pools: pool_sizes.groups.iter().map(|group| PagePool::new(group.pages)).collect(),
            tree: PrefixTree::new(pool_sizes.groups.iter().map(|group| group.policy.window.is_some()), limits),
            max_nodes: pool_sizes.pages,
            has_state: limits.has_state(),
            copies: Vec::new(),
        }
    }

    pub fn pages(&self) -> PageCounts {
        self.pools.iter().fold(PageCounts::default(), |pages, pool| pool.count(pages))
    }

    /// Finds the furthest point in `tokens` before which every group still has all that the next token attends to.
    /// With recurrent state, it must have a snapshot too.
    pub fn find(&self, scope: CacheScope, tokens: &[Token]) -> PrefixMatch {
        let (path, matched) = self.tree.walk(scope, tokens);
        let mut after_hole = vec![0; self.groups.len()];
        let snapshots: Vec<_> =
            self.tree.snapshots.along(Lineage { path: &path, tokens: &tokens[..matched] }).collect();
        let mut best = (0, None);
        for (index, &node) in path.iter().enumerate() {
            for (group, after_hole) in after_hole.iter_mut().enumerate() {
                if self.tree.page(node, group).is_none() {
                    *after_hole = index + 1;
                }
            }
            let end = matched.min((index + 1) * PAGE_TOKENS);
            let in_node = snapshots.iter().filter(|(position, _)| position.div_ceil(PAGE_TOKENS) == index + 1);
            let points = in_node.map(|&(position, slot)| (position, Some(slot)));
            for point @ (end, _) in points.chain((!self.has_state).then_some((end, None))) {
                let has_all = |(group, &first): (&PoolSize, &usize)| {
                    first <= group.first_visible(end) && (group.policy.rewinds || end.is_multiple_of(PAGE_TOKENS))
                };
                if end > best.0 && self.groups.iter().zip(&after_hole).all(has_all) {
                    best = point;
                }
            }
        }
        PrefixMatch { scope, path, matched, reusable: best.0, snapshot: best.1 }
    }

    /// Whether a new sequence can grow from `found` to `goal` tokens while each of `others` grows to its own goal.
    pub fn has_room(&self, found: &PrefixMatch, goal: usize, others: &[(&SequencePages, usize)]) -> bool {
        self.groups.iter().zip(&self.pools).enumerate().all(|(index, (group, pool))| {
            let shared = self.shared_pages(found, index).filter(|&page| pool.is_in_use(page)).count();
            let held = |owned: &SequencePages| group.pages_among(owned.pages(index).len());
            let promised = others.iter().map(|(owned, goal)| group.demand(*goal).saturating_sub(held(owned)));
            group.demand(goal) - shared + promised.sum::<usize>() <= pool.available()
        })
    }

    /// The whole pages that a sequence takes over in one group, last first.
    fn shared_pages(&self, found: &PrefixMatch, group: usize) -> impl Iterator<Item = PageId> {
        let nodes = &found.path[self.groups[group].first_held(found.reusable)..found.reusable / PAGE_TOKENS];
        nodes.iter().rev().map_while(move |&node| self.tree.page(node, group))
    }

    /// Starts a sequence for which [`Self::has_room`] holds. With `publish`, what it computes joins the tree.
    pub fn open(&mut self, found: PrefixMatch, slot: StateSlot, publish: bool) -> SequencePages {
        self.copies.extend(found.snapshot.map(|from| CacheCopy::State { from, to: slot }));
        let whole = found.reusable / PAGE_TOKENS;
        let path = found.path[..whole].to_vec();
        self.tree.pin(tip(&path));
        let (mut tables, mut first) = (Vec::new(), Vec::new());
        for group in 0..self.groups.len() {
            let mut table: Vec<PageId> = self.shared_pages(&found, group).collect();
            table.iter().for_each(|&page| self.pools[group].hold(page));
            first.push(whole - table.len());
            table.resize(whole, NO_PAGE);
            table.reverse();
            tables.push(table);
        }
        self.tree.resume(&found.path);
        self.mark(&found.path, found.reusable, false);
        if !found.reusable.is_multiple_of(PAGE_TOKENS) {
            let sources: Vec<_> = (0..tables.len()).map(|group| self.tree.page(found.path[whole], group)).collect();
            for (group, from) in sources.into_iter().enumerate() {
                let (from, to) = (from.expect("a partial match has no holes"), self.allocate(group, whole));
                tables[group].push(to);
                // They are the same page when evicting the source was the only way to make room.
                if from != to {
                    self.copies.push(CacheCopy::Page { group, from, to });
                }
            }
        }
        let PrefixMatch { scope, reusable: computed, matched: fork, .. } = found;
        SequencePages { scope, tables, first, computed, path: publish.then_some(path), fork }
    }

    /// Finds pages for up to `wanted` more tokens, evicting if need be, and returns how many tokens have one.
    pub fn grow(&mut self, owned: &mut SequencePages, wanted: usize) -> usize {
        let reach = owned
            .tables
            .iter()
            .zip(&self.pools)
            .zip(&self.groups)
            .map(|((table, pool), group)| group.entries_for(group.pages_among(table.len()) + pool.available()));
        let pages = reach.fold((owned.computed + wanted).div_ceil(PAGE_TOKENS), usize::min);
        for (group, table) in owned.tables.iter_mut().enumerate() {
            while table.len() < pages {
                table.push(self.allocate(group, table.len()));
            }
        }
        wanted.min(pages * PAGE_TOKENS - owned.computed)
    }

    /// A page for entry `index` of a table.
    fn allocate(&mut self, group: usize, index: usize) -> PageId {
        if !self.groups[group].needs_page(index) {
            return BLANK;
        }
        loop {
            if let Some(page) = self.pools[group].take() {
                return page;
            }
            assert!(self.tree.evict(group, &mut self.pools), "an available page is free or can be evicted");
        }
    }

    pub fn take_copies(&mut self) -> Vec<CacheCopy> {
        std::mem::take(&mut self.copies)
    }

    /// Records that the pages now hold `tokens`: whole pages join the tree, sliding windows move on, and pages past
    /// the end are given back.
    pub fn advance(&mut self, owned: &mut SequencePages, tokens: &[Token]) {
        let before = std::mem::replace(&mut owned.computed, tokens.len());
        if let Some(mut path) = owned.path.take() {
            for (index, block) in tokens.chunks_exact(PAGE_TOKENS).enumerate().skip(path.len()) {
                let node = self.insert(owned, &path, block);
                self.tree.pin(node);
                self.tree.unpin(tip(&path));
                path.push(node);
                // Trade a duplicate for the tree's page, or the pinned path would hold pages that nobody is charged for.
                for (group, table) in owned.tables.iter_mut().enumerate() {
                    let page = self.tree.page(node, group).expect("insertion fills every hole");
                    self.pools[group].hold(page);
                    self.pools[group].release(std::mem::replace(&mut table[index], page));
                }
            }
            if (before / PAGE_TOKENS..path.len()).contains(&(owned.fork / PAGE_TOKENS)) {
                self.mark(&path, owned.fork, false);
            }
            owned.path = Some(path);
        }
        for (index, group) in self.groups.iter().enumerate() {
            let unused = owned.tables[index].drain(tokens.len().div_ceil(PAGE_TOKENS)..);
            unused.for_each(|page| self.pools[index].release(page));
            while owned.first[index] < group.first_held(owned.computed) {
                self.pools[index].release(std::mem::replace(&mut owned.tables[index][owned.first[index]], NO_PAGE));
                owned.first[index] += 1;
            }
        }
    }

    /// Makes the end of a prompt a point to resume from. A prompt that was mostly known is the latest turn of a
    /// conversation, so its end is held while an agent's side requests come and go.
    pub fn checkpoint(&mut self, owned: &SequencePages, tokens: &[Token]) {
        self.keep_end(owned, tokens, owned.fork * 2 > tokens.len());
    }

    /// Makes the sequence's present end a point to resume from, down to its last token. The sequence may go on
    /// writing to its last page: it only appends, and others only copy.
    fn keep_end(&mut self, owned: &SequencePages, tokens: &[Token], hold: bool) {
        let Some(path) = &owned.path else { return };
        self.mark(path, owned.computed, hold);
        let tail = &tokens[path.len() * PAGE_TOKENS..owned.computed];
        if !tail.is_empty() {
            let node = self.insert(owned, path, tail);
            self.tree.mark(node, hold);
        }
    }

    /// Keeps the recurrent state that a sequence has in `slot`, so that its present end is a point to resume from.
    pub fn snapshot(&mut self, owned: &SequencePages, tokens: &[Token], slot: StateSlot, stop: Stop) {
        self.keep_end(owned, tokens, stop.branch > Some(Branch::End));
        let Some(path) = owned.path.as_deref().filter(|path| !path.is_empty()) else { return };
        let lineage = Lineage { path, tokens: &tokens[..owned.computed] };
        let to = self.tree.snapshots.keep(lineage, stop);
        self.copies.extend(to.map(|to| CacheCopy::State { from: slot, to }));
    }

    /// Ends a sequence. What it computed stays cached until the room is needed.
    pub fn close(&mut self, owned: SequencePages, tokens: &[Token]) {
        self.keep_end(&owned, tokens, false);
        self.tree.unpin(tip(owned.path.as_deref().unwrap_or_default()));
        for (group, pool) in self.pools.iter_mut().enumerate() {
            owned.pages(group).iter().for_each(|&page| pool.release(page));
        }
    }

    /// Adds the sequence's page that follows `path`.
    fn insert(&mut self, owned: &SequencePages, path: &[NodeId], block: &[Token]) -> NodeId {
        while self.tree.len() > self.max_nodes && self.tree.evict_leaf(&mut self.pools) {}
        self.tree.insert(tip(path), (owned.scope, block), &owned.pages_at(path.len()), &mut self.pools)
    }

    /// Favours the sliding pages that resuming at `position`, or a little before it, needs.
    fn mark(&mut self, path: &[NodeId], position: usize, hold: bool) {
        let sliding = self.groups.iter().filter(|group| group.policy.window.is_some());
        let Some(first) = sliding.map(|group| group.first_held(position)).min() else { return };
        for &node in path.iter().take(position / PAGE_TOKENS + 1).skip(first) {
            self.tree.mark(node, hold);
        }
    }

    /// Asserts that no page is lost or counted twice, and that no sequence holds more than its window.
    #[cfg(test)]
    pub fn audit(&self, sequences: &[&SequencePages]) {
        for (index, (group, pool)) in self.groups.iter().zip(&self.pools).enumerate() {
            pool.audit(sequences.iter().flat_map(|owned| owned.pages(index)).copied(), self.tree.pages(index));
            assert!(
                sequences
                    .iter()
                    .all(|owned| group.pages_among(owned.pages(index).len()) <= group.demand(owned.computed + 1))
            );
        }
    }
}
