//! Any atomic on a word that is lent, from the two that a card has.

use super::memory::updated;
use crate::{
    error::WindowError,
    protocol::rma::{Operator, Update, Width},
    rdma::{
        atomics::CardAtomic,
        lender::{Lender, WORD},
    },
};

/// Peers that never stop adding would starve a loop of compare-and-swap. After this many, it takes the word back.
const MOST_SWAPS: usize = 1000;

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

/// `None` if `address` is in no lent word, and so the CPU is to do it.
pub(super) fn update_by_card(
    lender: &mut Lender,
    address: usize,
    update: Update,
) -> Option<Result<u64, WindowError>> {
    let (word, offset) = (address - address % WORD, address % WORD);
    if let Some(atomic) = native(update) {
        return Some(lender.apply(word, atomic)?.ok_or(WindowError::Interrupted));
    }
    // Both architectures are little-endian.
    let (shift, mask) = (8 * offset, u64::MAX >> (64 - 8 * update.width as usize));
    let part = |whole: u64| whole >> shift & mask;
    let change = |whole| whole & !(mask << shift) | (updated(part(whole), update) & mask) << shift;
    let mut expected = 0;
    for _ in 0..MOST_SWAPS {
        match lender.apply(word, CardAtomic::CompareSwap { expected, new: change(expected) })? {
            None => return Some(Err(WindowError::Interrupted)),
            Some(found) if found == expected || found == change(found) => {
                return Some(Ok(part(found)));
            }
            Some(found) => expected = found,
        }
    }
    lender.take_back(word);
    None
}

#[cfg(test)]
mod tests {
    use std::{io, sync::Arc};

    use super::*;
    use crate::rdma::{
        atomics::AtomicLoopback,
        registry::{Pinned, Span},
    };

    /// A peer adds one to its word before each of our atomics.
    #[derive(Debug)]
    struct Contended(u64);

    impl AtomicLoopback for Contended {
        fn apply(&mut self, _: Span, _: CardAtomic) -> io::Result<u64> {
            self.0 += 1;
            Ok(self.0)
        }
    }

    #[test]
    fn a_word_that_never_stands_still_can_be_read_and_is_taken_back_to_be_changed() {
        let mut lender = Lender::default();
        let lend = |lender: &mut Lender| {
            let pinned = Pinned { keys: vec![(1, 2)], shift: 0, _regions: Box::new(()) };
            lender.lend((7, 64), || Some((0, Box::new(Contended(0)))), || Some(Arc::new(pinned)))
        };
        let or = |operand| Update { operator: Operator::Or, ..Update::add(operand) };
        assert!(lend(&mut lender).is_some());
        assert_eq!(update_by_card(&mut lender, 64, or(0)), Some(Ok(1)));
        assert_eq!(update_by_card(&mut lender, 64, or(1 << 63)), None);
        assert_eq!(update_by_card(&mut lender, 64, Update::add(1)), None);
        assert!(lend(&mut lender).is_none());
    }
}
