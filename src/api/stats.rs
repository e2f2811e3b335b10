//! Counters that show which way messages came.

use crate::{engine::Tally, mover::Mover, protocol::Counts};

/// An amount of traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The number of messages.
    pub messages: u64,
    /// Their payload.
    pub bytes: u64,
}

/// What a worker has received from one endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Messages that came through the lane without asking first.
    pub eager: Traffic,
    /// Of the bytes [`moved`](Self::moved), those that the sender copied.
    pub helped_bytes: u64,
    /// Messages whose first mover gave up.
    pub fallbacks: u64,
    /// Messages that arrived before their receive.
    pub unexpected: u64,
    /// The payload that is held now for such messages.
    pub unexpected_bytes: u64,
    moved: [Traffic; Mover::ALL.len()],
}

impl Stats {
    /// What came by rendezvous with this mover. After a fallback each mover has its share of the
    /// bytes, and the message counts for the last.
    pub fn moved(&self, mover: Mover) -> Traffic {
        self.moved[mover as usize]
    }

    pub(super) fn new((counts, tally): (Counts, Tally)) -> Self {
        let mut moved = tally.moved.map(|(messages, bytes)| Traffic { messages, bytes });
        moved[Mover::Ring as usize] =
            Traffic { messages: counts.pulled_messages, bytes: counts.pulled_bytes };
        Self {
            eager: Traffic { messages: counts.eager_messages, bytes: counts.eager_bytes },
            helped_bytes: tally.helped_bytes,
            fallbacks: tally.fallbacks,
            unexpected: counts.unexpected,
            unexpected_bytes: counts.held_bytes,
            moved,
        }
    }
}
