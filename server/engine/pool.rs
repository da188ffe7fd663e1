//! The reference counts of one cache group's pages.
//!
//! A page is *in use* while any sequence holds it, *cached* while only the prefix tree does, and otherwise free.

use candor_kernels::PageId;

use super::stats::PageCounts;

/// Fills the entries of a page table that need no page. It may be held and released like one, to no effect.
pub(super) const BLANK: PageId = PageId(u32::MAX - 1);

#[derive(Clone, Copy, Default)]
struct RefCounts {
    sequences: u32,
    nodes: u32,
}

pub(super) struct PagePool {
    capacity: usize,
    /// One entry for each page ever handed out. The memory behind the others has never been touched.
    holders: Vec<RefCounts>,
    free: Vec<PageId>,
    in_use: usize,
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, holders: Vec::new(), free: Vec::new(), in_use: 0 }
    }

    /// Pages that are free or can be evicted.
    pub fn available(&self) -> usize {
        self.capacity - self.in_use
    }

    /// Adds this pool's pages to a count.
    pub fn count(&self, PageCounts { total, in_use, cached }: PageCounts) -> PageCounts {
        let only_in_tree = self.holders.len() - self.free.len() - self.in_use;
        PageCounts { total: total + self.capacity, in_use: in_use + self.in_use, cached: cached + only_in_tree }
    }

    pub fn is_in_use(&self, page: PageId) -> bool {
        page != BLANK && self.holders[page.0 as usize].sequences > 0
    }

    /// Gives a sequence a free page, preferring one whose memory is already committed.
    pub fn take(&mut self) -> Option<PageId> {
        if self.free.is_empty() && self.holders.len() < self.capacity {
            self.free.push(PageId(self.holders.len() as u32));
            self.holders.push(RefCounts::default());
        }
        let page = self.free.pop()?;
        self.hold(page);
        Some(page)
    }

    pub fn hold(&mut self, page: PageId) {
        self.change(page, |holders| holders.sequences += 1);
    }

    pub fn release(&mut self, page: PageId) {
        self.change(page, |holders| holders.sequences -= 1);
    }

    pub fn cache(&mut self, page: PageId) {
        self.change(page, |holders| holders.nodes += 1);
    }

    pub fn uncache(&mut self, page: PageId) {
        self.change(page, |holders| holders.nodes -= 1);
    }

    fn change(&mut self, page: PageId, change: fn(&mut RefCounts)) {
        if page == BLANK {
            return;
        }
        let holders = &mut self.holders[page.0 as usize];
        self.in_use -= usize::from(holders.sequences > 0);
        change(holders);
        self.in_use += usize::from(holders.sequences > 0);
        if let RefCounts { sequences: 0, nodes: 0 } = holders {
            self.free.push(page);
        }
    }

    /// Asserts that the counts match the real holders, and that every other page is free exactly once.
    #[cfg(test)]
    pub fn audit(&self, sequences: impl Iterator<Item = PageId>, nodes: impl Iterator<Item = PageId>) {
        let mut found = vec![(0, 0, 0); self.holders.len()];
        sequences.filter(|page| *page != BLANK).for_each(|page| found[page.0 as usize].0 += 1);
        nodes.filter(|page| *page != BLANK).for_each(|page| found[page.0 as usize].1 += 1);
        self.free.iter().for_each(|page| found[page.0 as usize].2 += 1);
        for (held, found) in self.holders.iter().zip(&found) {
            assert_eq!(*found, (held.sequences, held.nodes, u32::from(held.sequences + held.nodes == 0)));
        }
        assert_eq!(self.in_use, found.iter().filter(|counts| counts.0 > 0).count());
    }
}
