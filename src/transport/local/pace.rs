//! When to look for slow news, and how to wait: spin, then yield, then sleep.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::transport::{Idleness, Next};

/// Rounds of spinning between two looks at the clock.
const ROUNDS: u32 = 64;
/// Waking from sleep takes some tens of microseconds, so a wait is first given several times that.
const SPIN: Duration = Duration::from_micros(20);
const YIELD: Duration = Duration::from_micros(200);
/// A yield that takes this long has let another thread run.
const CROWDED: Duration = Duration::from_nanos(1500);
/// A lane stops being polled after it has been idle for about this long.
const REVIEW: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Pace {
    start: Instant,
    /// The kernel's coarse clock at the last tick. It steps every 1 to 10 ms.
    coarse: i64,
    calls: u32,
    last_review: Duration,
    /// Others want this core, perhaps the very peer that we wait for.
    crowded: bool,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self {
            start: Instant::now(),
            coarse: 0,
            calls: 0,
            last_review: Duration::ZERO,
            crowded: false,
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// With `hurry`, also every few calls.
    #[inline(always)]
    pub(super) fn tick_due(&mut self, hurry: bool) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let coarse = now.tv_sec << 30 | now.tv_nsec;
        if std::mem::replace(&mut self.coarse, coarse) != coarse {
            return true;
        }
        hurry && {
            self.calls = self.calls.wrapping_add(1);
            self.calls.is_multiple_of(ROUNDS)
        }
    }

    pub(super) fn review_due(&mut self) -> bool {
        let now = self.now();
        let due = now >= self.last_review + REVIEW;
        if due {
            self.last_review = now;
        }
        due
    }

    #[inline(always)]
    pub(super) fn pause(&mut self, idleness: &mut Idleness) -> Next {
        idleness.rounds += 1;
        if idleness.rounds < ROUNDS && !(self.crowded && idleness.rounds > ROUNDS / 4) {
            std::hint::spin_loop();
            return Next::Poll;
        }
        self.pause_longer(idleness)
    }

    #[inline(never)]
    fn pause_longer(&mut self, idleness: &mut Idleness) -> Next {
        let now = self.now();
        let idle = now - *idleness.since.get_or_insert(now);
        if idle >= YIELD {
            return Next::Sleep;
        }
        if idle < SPIN && !self.crowded {
            idleness.rounds = 0;
        } else {
            std::thread::yield_now();
            self.crowded = self.now() - now >= CROWDED;
        }
        Next::Attend
    }
}
