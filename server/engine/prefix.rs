//! The prefix tree: which pages hold the keys and values of which exact tokens, and which to give up first.
//!
//! The root's children are apart for each [`CacheScope`], and so is everything below them. A node stands for one page's
//! worth of tokens after its parent's; only a leaf may have fewer. It has a page in every full-attention group. Its page
//! in a sliding group can be evicted alone, which leaves a hole in the path.

use std::collections::BTreeSet;

use candor_kernels::{Limits, PAGE_TOKENS, PageId};
use candor_models::Token;

use super::job::CacheScope;
use super::pool::PagePool;
use super::snapshots::SnapshotPool;

/// What tells a node from its siblings.
type NodeKey<'a> = (CacheScope, &'a [Token]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeId(usize);

pub(super) const ROOT: NodeId = NodeId(0);

/// For how many other requests the place where a conversation stands is held.
const HELD_FOR: u64 = 32;

#[derive(Default)]
struct Node {
    parent: NodeId,
    scope: CacheScope,
    tokens: Box<[Token]>,
    /// Sorted by their keys, so that the closest match is next to where a search ends.
    children: Vec<NodeId>,
    pages: Box<[Option<PageId>]>,
    /// How many sequences' paths end here.
    pins: usize,
    /// When this node, or one that was below it, was last used.
    used: u64,
    /// When this node was last just before a point from which a request is likely to resume; 0 for never.
    marked: u64,
    /// Until which request its sliding pages outlast all that are only marked.
    held_until: u64,
}

pub(super) struct PrefixTree {
    nodes: Vec<Node>,
    vacant: Vec<NodeId>,
    /// The unpinned leaves, least recently used first.
    leaves: BTreeSet<(u64, NodeId)>,
    /// For each sliding group, the nodes that have a page in it.
    sliding: Vec<Option<BTreeSet<NodeId>>>,
    pub snapshots: SnapshotPool,
    clock: u64,
    requests: u64,
}

pub(crate) fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl PrefixTree {
    /// `slides` says of each cache group whether it has a sliding window.
    pub fn new(slides: impl Iterator<Item = bool>, limits: Limits) -> Self {
        let sliding = slides.map(|slides| slides.then(BTreeSet::new)).collect();
        let root = Node { pins: 1, ..Node::default() };
        let (nodes, snapshots) = (vec![root], SnapshotPool::new(limits));
        Self { nodes, vacant: Vec::new(), leaves: BTreeSet::new(), sliding, snapshots, clock: 0, requests: 0 }
    }

    pub fn len(&self) -> usize {
        self.nodes.len() - self.vacant.len() - 1
    }

    pub fn page(&self, node: NodeId, group: usize) -> Option<PageId> {
        self.nodes[node.0].pages[group]
    }

    /// The nodes that spell the longest known prefix of `tokens`, and its length. The last may match only in part.
    pub fn walk(&self, scope: CacheScope, tokens: &[Token]) -> (Vec<NodeId>, usize) {
        let mut path = Vec::new();
        let mut matched = 0;
        for block in tokens.chunks(PAGE_TOKENS) {
            let Some((node, common)) = self.closest(path.last().copied().unwrap_or(ROOT), (scope, block)) else {
                break;
            };
            path.push(node);
            matched += common;
            if common < PAGE_TOKENS {
                break;
            }
        }
        (path, matched)
    }

    /// The child that is exactly this whole block, or else the one without holes that shares most with it.
    fn closest(&self, parent: NodeId, (scope, block): NodeKey) -> Option<(NodeId, usize)> {
        let children = &self.nodes[parent.0].children;
        let (before, after) = match self.search(parent, (scope, block)) {
            Ok(index) if block.len() == PAGE_TOKENS => return Some((children[index], PAGE_TOKENS)),
            Ok(index) | Err(index) => children.split_at(index),
        };
        let nearest = |side: &mut dyn Iterator<Item = &NodeId>| {
            side.take_while(|child| self.nodes[child.0].scope == scope)
                .map(|&child| (child, common_prefix(&self.nodes[child.0].tokens, block)))
                .take_while(|&(_, common)| common > 0)
                .find(|(child, _)| self.nodes[child.0].pages.iter().all(Option::is_some))
        };
        let sides = [nearest(&mut before.iter().rev()), nearest(&mut after.iter())];
        sides.into_iter().flatten().max_by_key(|&(_, common)| common)
    }

    fn search(&self, parent: NodeId, key: NodeKey) -> Result<usize, usize> {
        let key_of = |child: &NodeId| (self.nodes[child.0].scope, &*self.nodes[child.0].tokens);
        self.nodes[parent.0].children.binary_search_by(|child| key_of(child).cmp(&key))
    }

    /// Records that `pages` hold `block` after `parent`. Where the tree already has a page for it, that one stays.
    pub fn insert(
        &mut self,
        parent: NodeId,
        (scope, block): NodeKey,
        pages: &[PageId],
        pools: &mut [PagePool],
    ) -> NodeId {
        // The block replaces any leaf that is only its beginning.
        let (mut marked, mut held_until) = (0, 0);
        for shorter in 1..block.len() {
            if let Ok(index) = self.search(parent, (scope, &block[..shorter])) {
                let leaf = self.nodes[parent.0].children[index];
                marked = marked.max(self.nodes[leaf.0].marked);
                held_until = held_until.max(self.nodes[leaf.0].held_until);
                self.remove(leaf, pools);
            }
        }
        let id = match self.search(parent, (scope, block)) {
            Ok(index) => self.nodes[parent.0].children[index],
            Err(index) => {
                let id = self.vacant.pop().unwrap_or_else(|| {
                    self.nodes.push(Node::default());
                    NodeId(self.nodes.len() - 1)
                });
                let holes = vec![None; pages.len()].into();
                self.nodes[id.0] = Node { parent, scope, tokens: block.into(), pages: holes, ..Node::default() };
                self.edit(parent, |parent| parent.children.insert(index, id));
                id
            }
        };
        for (group, &page) in pages.iter().enumerate() {
            if self.page(id, group).is_none() {
                self.nodes[id.0].pages[group] = Some(page);
                pools[group].cache(page);
                if let Some(nodes) = &mut self.sliding[group] {
                    nodes.insert(id);
                }
            }
        }
        self.nodes[id.0].marked = self.nodes[id.0].marked.max(marked);
        self.nodes[id.0].held_until = self.nodes[id.0].held_until.max(held_until);
        self.touch(id);
        id
    }

    /// Protects the path down to `node` from eviction.
    pub fn pin(&mut self, node: NodeId) {
        self.edit(node, |node| node.pins += 1);
    }

    pub fn unpin(&mut self, node: NodeId) {
        self.edit(node, |node| node.pins -= 1);
        self.touch(node);
    }

    pub fn touch(&mut self, node: NodeId) {
        self.clock += 1;
        let now = self.clock;
        self.edit(node, |node| node.used = now);
    }

    /// Keeps this node's sliding pages in preference to those marked earlier or never. With `hold`, they also
    /// outlast those that other requests mark in the next while.
    pub fn mark(&mut self, node: NodeId, hold: bool) {
        self.clock += 1;
        self.nodes[node.0].marked = self.clock;
        if hold {
            self.nodes[node.0].held_until = self.requests + HELD_FOR;
        }
    }

    /// Counts a request that begins with `path`. Whatever was held there was held for this, and is let go.
    pub fn resume(&mut self, path: &[NodeId]) {
        self.requests += 1;
        path.iter().for_each(|node| self.nodes[node.0].held_until = 0);
    }

    /// Gives up the least valuable thing that may free a page of `group`. False if there is nothing left.
    pub fn evict(&mut self, group: usize, pools: &mut [PagePool]) -> bool {
        let Some(nodes) = &self.sliding[group] else { return self.evict_leaf(pools) };
        let idle = nodes.iter().filter(|&&id| self.page(id, group).is_some_and(|page| !pools[group].is_in_use(page)));
        let worth = |node: &Node| (node.held_until > self.requests, node.marked, node.used);
        let victim = idle.copied().min_by_key(|id| worth(&self.nodes[id.0]));
        victim.inspect(|&id| self.drop_page(id, group, pools)).is_some()
    }

    /// Removes the least recently used leaf, so that a cached prefix shrinks from its end and stays usable.
    pub fn evict_leaf(&mut self, pools: &mut [PagePool]) -> bool {
        self.leaves.first().copied().inspect(|&(_, id)| self.remove(id, pools)).is_some()
    }

    fn remove(&mut self, leaf: NodeId, pools: &mut [PagePool]) {
        for group in 0..pools.len() {
            self.drop_page(leaf, group, pools);
        }
        let Node { parent, used, .. } = std::mem::take(&mut self.nodes[leaf.0]);
        self.leaves.remove(&(used, leaf));
        self.snapshots.forget(leaf);
        self.vacant.push(leaf);
        self.edit(parent, |parent| {
            parent.children.retain(|&child| child != leaf);
            parent.used = parent.used.max(used);
        });
    }

    fn drop_page(&mut self, node: NodeId, group: usize, pools: &mut [PagePool]) {
        if let Some(page) = self.nodes[node.0].pages[group].take() {
            pools[group].uncache(page);
        }
        if let Some(nodes) = &mut self.sliding[group] {
            nodes.remove(&node);
        }
    }

    /// Changes a node and keeps `leaves` true to it.
    fn edit(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let node = &mut self.nodes[id.0];
        self.leaves.remove(&(node.used, id));
        change(node);
        if node.pins == 0 && node.children.is_empty() {
            self.leaves.insert((node.used, id));
        }
    }

    #[cfg(test)]
    pub fn pages(&self, group: usize) -> impl Iterator<Item = PageId> {
        self.nodes.iter().filter_map(move |node| *node.pages.get(group)?)
    }
}
