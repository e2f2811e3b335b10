//! The words that an owner has lent to a card, so that remote peers can change them with no help from it.
//!
//! A card's atomics are not atomic with a CPU's. So every other atomic on such a word goes through the same card,
//! by loopback. Only single words are lent, so that the rest of a window keeps the CPU's speed.

use std::{io, sync::Arc};

use rustc_hash::FxHashMap;

use super::{memory::updated, pins};
use crate::{
    error::WindowError,
    protocol::rma::{Lease, Operator, Update, Width, WindowId},
    rdma::{
        atomics::{AtomicLoopback, CardAtomic},
        nic::Span,
        registry::{Access, Pinned},
    },
    transport::network::Network,
};

/// Each pins a page.
const MOST_WORDS: usize = 64;

#[derive(Debug, Default)]
pub(super) struct LentWords {
    /// By address. Each has a registration of its own, so a card can touch no other word atomically.
    words: FxHashMap<usize, (WindowId, Arc<Pinned>)>,
    card: Card,
}

#[derive(Debug, Default)]
enum Card {
    #[default]
    Unopened,
    /// On this rail.
    Open(u8, Box<dyn AtomicLoopback>),
    Failed,
}

/// What a card does in one step, if anything.
pub(super) fn native(update: Update) -> Option<CardAtomic> {
    match update {
        Update { width: Width::Four, .. } => None,
        Update { operator: Operator::Add, operand, .. } => Some(CardAtomic::Add(operand)),
        Update { operator: Operator::CompareSwap, operand, expected, .. } => {
            Some(CardAtomic::CompareSwap { expected, new: operand })
        }
        _ => None,
    }
}

impl LentWords {
    /// Lends the aligned word at `address`, if the card can have it and `may_lend` then agrees.
    pub(super) fn lend(
        &mut self,
        network: &Network,
        (window, address): (WindowId, usize),
        may_lend: impl FnOnce() -> bool,
    ) -> Option<Lease> {
        if let Card::Unopened = self.card {
            let opened = network.atomic_loopback();
            self.card = opened.map_or(Card::Failed, |(rail, card)| Card::Open(rail, card));
        }
        let Card::Open(rail, _) = self.card else { return None };
        if !self.words.contains_key(&address) && self.words.len() < MOST_WORDS {
            let pinned = network.registry().pin(address, size_of::<u64>(), Access::Word).ok()?;
            pins::check_headroom(network.registry(), &pinned).ok()?;
            may_lend().then(|| self.words.insert(address, (window, pinned)));
        }
        let (_, pinned) = self.words.get(&address).filter(|(lender, _)| *lender == window)?;
        let Span { address, key, .. } = remote_span(pinned, rail, address);
        Some(Lease { address, key, rail })
    }

    /// Each with its window.
    pub(super) fn words(&self) -> impl Iterator<Item = (WindowId, usize)> {
        self.words.iter().map(|(&address, &(window, _))| (window, address))
    }

    pub(super) fn any_in(&self, bytes: *mut [u8]) -> bool {
        self.words.keys().any(|&word| overlaps(bytes, word))
    }

    /// On return no card touches them.
    pub(super) fn take_back(&mut self, window: WindowId) {
        self.words.retain(|_, (lender, _)| *lender != window);
    }

    /// Does an atomic through the card. `None` if `address` is in no lent word.
    pub(super) fn update(
        &mut self,
        address: usize,
        update: Update,
    ) -> Option<Result<u64, WindowError>> {
        let start = address - address % size_of::<u64>();
        let ((_, pinned), Card::Open(rail, card)) = (self.words.get(&start)?, &mut self.card)
        else {
            return None;
        };
        let word = remote_span(pinned, *rail, start);
        let outcome = apply(|atomic| card.apply(word, atomic), address - start, update);
        if outcome.is_err() {
            // From now on the words are the CPU's. Peers that still have keys are refused, and take the lane.
            *self = Self { card: Card::Failed, ..Self::default() };
        }
        Some(outcome.map_err(|_| WindowError::Interrupted))
    }
}

pub(super) fn overlaps(bytes: *mut [u8], word: usize) -> bool {
    word < bytes.addr() + bytes.len() && bytes.addr() < word + size_of::<u64>()
}

fn remote_span(pinned: &Pinned, rail: u8, address: usize) -> Span {
    let key = pinned.keys(address).by_rail[usize::from(rail)];
    Span { key, ..pinned.span(rail, address, size_of::<u64>()) }
}

/// Any atomic at `offset` in a word, from the two that a card has.
fn apply(
    mut card: impl FnMut(CardAtomic) -> io::Result<u64>,
    offset: usize,
    update: Update,
) -> io::Result<u64> {
    if let Some(atomic) = native(update) {
        return card(atomic);
    }
    // Both architectures are little-endian.
    let (shift, mask) = (8 * offset, u64::MAX >> (64 - 8 * update.width as usize));
    let mut expected = 0;
    loop {
        let old = expected >> shift & mask;
        let new = expected & !(mask << shift) | (updated(old, update) & mask) << shift;
        match card(CardAtomic::CompareSwap { expected, new })? {
            found if found == expected => return Ok(old),
            found => expected = found,
        }
    }
}
