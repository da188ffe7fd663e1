//! A card, which is its own context and has one stream. Work waits in the stream until someone waits for it.

use std::cell::Cell;
use std::mem;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use crate::memory::{GlobalMemory, Mapping};
use crate::{Result, fault, require, settings};

pub const MIB: usize = 1 << 20;

pub type Work = Arc<dyn Fn(&mut GlobalMemory) -> Result + Send + Sync>;

#[derive(Default)]
pub struct Card {
    pub ordinal: usize,
    pub total_bytes: usize,
    pub allocated_bytes: usize,
    /// What other programs, the driver and cuBLAS have taken.
    pub taken_bytes: usize,
    pub retained: usize,
    pub memory: GlobalMemory,
    pub captured: Option<Vec<Work>>,
    waiting: Vec<Work>,
}

pub static CARDS: LazyLock<Vec<Mutex<Card>>> = LazyLock::new(|| {
    let card = |(ordinal, mib): (usize, &str)| {
        let total_bytes = mib.parse::<usize>().expect("a card's size is a number") * MIB;
        Mutex::new(Card { ordinal, total_bytes, ..Card::default() })
    };
    settings::text("MIB").unwrap_or("4096".into()).split_terminator(',').enumerate().map(card).collect()
});

thread_local! {
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

impl Card {
    pub fn current() -> MutexGuard<'static, Card> {
        let card = CURRENT.get().map(|ordinal| CARDS[ordinal].lock().unwrap()).filter(|card| card.retained > 0);
        card.unwrap_or_else(|| fault("the calling thread has no context"))
    }

    /// For calls that a capture forbids.
    pub fn idle() -> MutexGuard<'static, Card> {
        let card = Card::current();
        require(card.captured.is_none(), "only launches can be captured");
        card
    }

    /// That of the context and of the stream.
    pub fn handle(&self) -> usize {
        self.ordinal + 1
    }

    pub fn expect_own(&self, handle: usize) {
        require(handle == self.handle(), "a stream or a function belongs to one context");
    }

    pub fn free_bytes(&self) -> usize {
        self.total_bytes.saturating_sub(self.allocated_bytes + self.taken_bytes)
    }

    /// Gives the address. No two cards have one in common.
    pub fn map(&mut self, mapping: Mapping) -> u64 {
        while self.memory.0.len() % CARDS.len() != self.ordinal {
            self.memory.0.push(Mapping::FREED);
        }
        self.memory.0.push(mapping);
        GlobalMemory::address(self.memory.0.len() - 1)
    }

    /// Whether there was room.
    pub fn take(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.free_bytes();
        self.taken_bytes += if fits { bytes } else { 0 };
        fits
    }

    pub fn enqueue(&mut self, stream: usize, work: Work) {
        self.expect_own(stream);
        self.captured.as_mut().unwrap_or(&mut self.waiting).push(work);
    }

    /// Whether the card still works.
    pub fn drain(&mut self) -> bool {
        let waiting = mem::take(&mut self.waiting);
        let works = !settings::text("FAULT").is_some_and(|path| std::path::Path::new(&path).exists());
        for work in waiting.into_iter().filter(|_| works) {
            work(&mut self.memory).unwrap_or_else(|message| fault(message));
        }
        works
    }
}
