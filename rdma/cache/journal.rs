//! The latest address ranges that have lost their pages.
//!
//! It is a ring under a sequence lock. Its one writer, the monitor, never waits for a reader.

use std::{
    ops::Range,
    sync::atomic::{
        AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
};

pub(super) const CAPACITY: u64 = 1024;
/// The ranges of one event.
const MOST_AT_ONCE: usize = 2;

/// A count of the ranges that have been recorded.
pub(super) type Position = u64;

#[derive(derive_more::Debug)]
#[debug("Journal at {}", self.position())]
pub(super) struct Journal {
    /// Twice the position, plus one while an event is being read and recorded.
    sequence: AtomicU64,
    /// Starts and ends. Relaxed: `sequence` and the fences order them.
    ranges: [(AtomicUsize, AtomicUsize); CAPACITY as usize],
}

impl Journal {
    pub(super) fn new() -> Self {
        Self { sequence: 0.into(), ranges: std::array::from_fn(|_| Default::default()) }
    }

    /// Records the event that `read` takes from the kernel. Only one thread may call this.
    pub(super) fn record(&self, read: impl FnOnce() -> [Option<Range<usize>>; MOST_AT_ONCE]) {
        // Reading the event lets its thread go on, so the sequence must be odd before that.
        let mut position = self.sequence.fetch_add(1, Relaxed) / 2;
        // Pairs with the fence in `Userfaultfd::probe`, and with the one in `since`.
        fence(SeqCst);
        for range in read().into_iter().flatten() {
            let (start, end) = &self.ranges[(position % CAPACITY) as usize];
            start.store(range.start, Relaxed);
            end.store(range.end, Relaxed);
            position += 1;
        }
        // Pairs with the loads in `position` and `await_record`.
        self.sequence.store(2 * position, Release);
    }

    pub(super) fn position(&self) -> Position {
        // Pairs with the last store in `record`. The odd value after it is in its release sequence.
        self.sequence.load(Acquire) / 2
    }

    /// Returns once every event that had been read from the kernel is in the journal.
    pub(super) fn await_record(&self, mut pause: impl FnMut()) {
        // Both pair with the last store in `record`.
        let seen = self.sequence.load(Acquire);
        while seen % 2 == 1 && self.sequence.load(Acquire) == seen {
            pause();
        }
    }

    /// Visits the ranges from `from` on, and returns the position after them. If some have been
    /// overwritten, it visits the whole address space.
    pub(super) fn since(&self, from: Position, mut visit: impl FnMut(Range<usize>)) -> Position {
        let to = self.position();
        for position in from..to.min(from + CAPACITY) {
            let (start, end) = &self.ranges[(position % CAPACITY) as usize];
            visit(start.load(Relaxed)..end.load(Relaxed));
        }
        // Pairs with the fence in `record`: if we saw a later lap's range, we see its sequence.
        fence(Acquire);
        if self.sequence.load(Relaxed) / 2 + MOST_AT_ONCE as u64 > from + CAPACITY {
            visit(0..usize::MAX);
        }
        to
    }
}
