//! The same policy of waiting, for a caller that must pause outside the engine: one that shares it
//! under a lock, or that waits for several.

use std::time::Instant;

use crate::transport::{
    Idleness, Next,
    local::pace::{Pace, YIELD},
};

/// After this many polls in a row that find nothing, a rank that shares the CPU gets a turn.
const POLLS_PER_YIELD: u32 = 1024;

#[derive(Debug)]
pub(crate) struct Backoff {
    pace: Pace,
    idleness: Idleness,
    idle_polls: u32,
    idle_since: Option<Instant>,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { pace: Pace::new(), idleness: Idleness::default(), idle_polls: 0, idle_since: None }
    }
}

impl Backoff {
    /// After a poll that has found work.
    #[inline]
    pub(crate) fn reset(&mut self) {
        (self.idleness, self.idle_polls, self.idle_since) = (Idleness::default(), 0, None);
    }

    /// Spins or yields. False once the caller should sleep instead.
    pub(crate) fn pause(&mut self) -> bool {
        // The pause that lets a stream's sender get ahead is not for a caller that has other work.
        self.pace.note_send();
        self.pace.pause(&mut self.idleness) != Next::Sleep
    }

    /// The same answer, for a task that pauses by yielding to its executor.
    pub(crate) fn may_poll(&mut self) -> bool {
        self.idle_since.get_or_insert_with(Instant::now).elapsed() < YIELD
    }

    /// For a call that must not block, and whose caller may spin on it without ever yielding.
    #[inline(always)]
    pub(crate) fn note_poll(&mut self, busy: bool) {
        if self.is_yield_due(busy, 1) {
            std::thread::yield_now();
        }
    }

    /// The same for so many polls, and a caller that first lets go of a lock.
    #[inline(always)]
    pub(crate) fn is_yield_due(&mut self, busy: bool, polls: u32) -> bool {
        self.idle_polls = if busy { 0 } else { self.idle_polls.wrapping_add(polls) };
        !busy && self.idle_polls % POLLS_PER_YIELD < polls
    }
}
