//! The words that a context has lent to a card, so that remote peers can change them with no help from their owner.
//!
//! A card's atomics are not atomic with a CPU's. So every other atomic on such a word goes through the same card, by
//! loopback. Only single words are lent, so that the rest of a window keeps the CPU's speed. Windows may overlap, also
//! those of different workers, so one lender knows them all.

use std::{ops::Range, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    atomics::{AtomicLoopback, CardAtomic},
    registry::{Pinned, Span},
};
use crate::shm::gate::Gate;

pub(crate) const WORD: usize = size_of::<u64>();
/// Each pins a page.
const MOST_WORDS: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Lender {
    /// By id.
    windows: FxHashMap<u64, (Range<usize>, Gate)>,
    /// By address.
    words: FxHashMap<usize, Word>,
    card: Card,
}

#[derive(Debug)]
struct Word {
    window: u64,
    /// Of this word alone, so that a card can touch no other atomically. `None` once it has been taken back.
    pinned: Option<Arc<Pinned>>,
}

#[derive(Debug, Default)]
enum Card {
    #[default]
    Unopened,
    /// On this rail.
    Open(u8, Box<dyn AtomicLoopback>),
    Failed,
}

fn overlaps(bytes: &Range<usize>, word: usize) -> bool {
    word < bytes.end && bytes.start < word + WORD
}

impl Lender {
    /// Before anybody can reach the window.
    pub(crate) fn add_window(&mut self, id: u64, bytes: Range<usize>, gate: Gate) {
        let lent = Vec::from_iter(self.words_in(&bytes));
        // A peer that was late for the gate's last window may have claimed it.
        if !lent.is_empty() && !gate.claim_for_owner() {
            lent.into_iter().for_each(|word| self.take_back(word));
        }
        self.windows.insert(id, (bytes, gate));
    }

    /// On return no card touches a word through it.
    pub(crate) fn remove_window(&mut self, id: u64) {
        self.windows.remove(&id);
        self.words.retain(|_, word| word.window != id);
    }

    /// Lends the aligned word at `address`, unless a CPU may be doing atomics on it without this lock. Returns the rail
    /// and the key by which peers reach it.
    pub(crate) fn lend(
        &mut self,
        (window, address): (u64, usize),
        open: impl FnOnce() -> Option<(u8, Box<dyn AtomicLoopback>)>,
        pin: impl FnOnce() -> Option<Arc<Pinned>>,
    ) -> Option<(u8, Span)> {
        if let Card::Unopened = self.card {
            self.card = open().map_or(Card::Failed, |(rail, card)| Card::Open(rail, card));
        }
        let Card::Open(rail, _) = self.card else { return None };
        let mut holders = self.windows.values().filter(|(bytes, _)| overlaps(bytes, address));
        if !self.words.contains_key(&address)
            && self.words.len() < MOST_WORDS
            && holders.all(|(_, gate)| gate.claim_for_owner())
        {
            self.words.insert(address, Word { window, pinned: Some(pin()?) });
        }
        // A key must go stale with its own window.
        let word = self.words.get(&address).filter(|word| word.window == window)?;
        Some((rail, remote_span(word.pinned.as_ref()?, rail, address)))
    }

    pub(crate) fn words_in(&self, bytes: &Range<usize>) -> impl Iterator<Item = usize> {
        let lent = self.words.iter().filter(|(_, word)| word.pinned.is_some());
        lent.map(|(&address, _)| address).filter(|&address| overlaps(bytes, address))
    }

    /// Returns the old value, or `Some(None)` if the card has failed under it. `None` if the word is not lent.
    pub(crate) fn apply(&mut self, address: usize, atomic: CardAtomic) -> Option<Option<u64>> {
        let pinned = self.words.get(&address)?.pinned.as_ref()?;
        let Card::Open(rail, card) = &mut self.card else { return None };
        let old = card.apply(remote_span(pinned, *rail, address), atomic).ok();
        if old.is_none() {
            self.card = Card::Failed;
            self.words.clear();
        }
        Some(old)
    }

    /// From now on the word is the CPU's. Peers that still have its key are refused, and take the lane.
    pub(crate) fn take_back(&mut self, address: usize) {
        self.words.entry(address).and_modify(|word| word.pinned = None);
    }
}

fn remote_span(pinned: &Pinned, rail: u8, address: usize) -> Span {
    let key = pinned.keys(address).by_rail[usize::from(rail)];
    Span { key, ..pinned.span(rail, address, WORD) }
}
