//! How long a future looks for its own outcome before it yields. A trip through the executor and the driver costs many
//! times what an answer through shared memory does.
//!
//! It is kept for each thread, since what must not starve is the other tasks of that thread.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// The longest that one future looks.
const LOOK: Duration = Duration::from_micros(20);
/// After this, no future looks until one has yielded and has been woken.
const TURN: Duration = Duration::from_micros(100);
/// Each miss in a row after the first two doubles the number of futures that do not look, up to 63.
const MOST_MISSES: u8 = 8;

thread_local! {
    static TURN_END: Cell<Option<Instant>> = const { Cell::new(None) };
    static MISSES: Cell<u8> = const { Cell::new(0) };
    static SKIPS: Cell<u8> = const { Cell::new(0) };
}

/// Until when a future may look, if at all.
pub(super) fn begin() -> Option<Instant> {
    if SKIPS.replace(SKIPS.get().saturating_sub(1)) != 0 {
        return None;
    }
    let now = Instant::now();
    let end = TURN_END.get().unwrap_or(now + TURN);
    TURN_END.set(Some(end));
    (now < end).then_some(now + LOOK)
}

pub(super) fn end(has_found: bool) {
    MISSES.set(if has_found { 0 } else { MOST_MISSES.min(MISSES.get() + 1) });
    SKIPS.set((1 << MISSES.get().saturating_sub(2)) - 1);
}

/// A future that had yielded is over. If the turn was, none has looked since, so the driver has run.
pub(super) fn note_wakeup() {
    TURN_END.set(TURN_END.get().filter(|&end| Instant::now() < end));
}
