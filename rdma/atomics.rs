//! The atomics that a card does. They are atomic with each other on one card, and not with a CPU's.
#![cfg_attr(not(feature = "rdma"), allow(dead_code, reason = "only a device reads all of this"))]

use std::{fmt, io};

use super::registry::Span;

/// On an aligned word of 8 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CardAtomic {
    Add(u64),
    CompareSwap { expected: u64, new: u64 },
}

/// A card's way to this process's own memory, so that our atomics can join those of peers.
pub(crate) trait AtomicLoopback: Send + fmt::Debug {
    /// Waits for the card, and returns the old value. `word` has a remote key. After an error the atomic may or may
    /// not have taken effect, and this is of no more use.
    fn apply(&mut self, word: Span, atomic: CardAtomic) -> io::Result<u64>;
}
