//! When to look for slow news, and how to wait: spin, then yield, then sleep.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::transport::{Idleness, Next};

/// Rounds of spinning between two looks at the clock.
const ROUNDS: u32 = 64;
/// Waking from sleep takes some tens of microseconds, so a wait is first given several times that.
const SPIN: Duration = Duration::from_micros(20);
pub(crate) const YIELD: Duration = Duration::from_micros(200);
/// A yield that takes this long has let another thread run.
const CROWDED: Duration = Duration::from_nanos(1500);
/// The kernel may give the core straight back though others wait, so it takes this many quick yields
/// in a row to show that they have gone.
const QUICK_YIELDS: u8 = 8;
/// Rounds of spinning before a yield, while they are there.
const CROWDED_ROUNDS: u32 = 4;
/// More sends than this between two ticks are a burst.
const BURST: u64 = 32;
/// More short waits than this with nothing sent mean that the traffic is a stream, and nobody awaits a reply.
const STREAM: u32 = 8;
const LINGER: Duration = Duration::from_micros(6);
/// A lane stops being polled after it has been idle for about this long.
const REVIEW: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(crate) struct Pace {
    start: Instant,
    /// The kernel's coarse clock at the last tick. It steps every 1 to 10 ms.
    coarse: i64,
    calls: u32,
    /// Sends that have read the clock since the last tick.
    sends: u64,
    /// Short waits in a row since the last frame was sent.
    catch_ups: u32,
    last_review: Duration,
    /// Above zero while others want this core, perhaps the very peer that we wait for.
    crowding: u8,
}

impl Pace {
    pub(crate) fn new() -> Self {
        Self {
            start: Instant::now(),
            coarse: 0,
            calls: 0,
            sends: 0,
            catch_ups: 0,
            last_review: Duration::ZERO,
            crowding: 0,
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// In a burst the clock is a fifth of a send's cost, so only every fourth send reads it.
    #[inline(always)]
    pub(super) fn sends_to_skip(&mut self) -> u8 {
        self.sends += 1;
        if self.sends > BURST { 3 } else { 0 }
    }

    /// With `hurry`, also every few calls.
    #[inline(always)]
    pub(super) fn tick_due(&mut self, hurry: bool) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let coarse = now.tv_sec << 30 | now.tv_nsec;
        if std::mem::replace(&mut self.coarse, coarse) != coarse {
            self.sends = 0;
            return true;
        }
        hurry && {
            self.calls = self.calls.wrapping_add(1);
            self.calls.is_multiple_of(ROUNDS)
        }
    }

    pub(super) fn review_due(&mut self, now: Duration) -> bool {
        let due = now >= self.last_review + REVIEW;
        if due {
            self.last_review = now;
        }
        due
    }

    #[inline(always)]
    pub(crate) fn pause(&mut self, idleness: &mut Idleness) -> Next {
        idleness.rounds += 1;
        if idleness.rounds == 1 && idleness.since.is_none() {
            self.catch_ups = self.catch_ups.saturating_add(1);
            if self.catch_ups > STREAM {
                return self.linger();
            }
        } else if idleness.rounds == ROUNDS * 3 / 4 {
            // Too slow for a stream.
            self.catch_ups = 0;
        }
        if idleness.rounds < ROUNDS && (self.crowding == 0 || idleness.rounds <= CROWDED_ROUNDS) {
            // The hint takes longer than a round, and an answer that comes at once would wait for it.
            if idleness.since.is_some() {
                std::hint::spin_loop();
            }
            return Next::Poll;
        }
        self.pause_longer(idleness)
    }

    #[inline(always)]
    pub(crate) fn note_send(&mut self) {
        self.catch_ups = 0;
    }

    /// A receiver that polls just behind a streaming sender takes each line from under its hands,
    /// and halves its rate. So it lets the sender get ahead.
    #[inline(never)]
    fn linger(&mut self) -> Next {
        // The next wait shows whether the stream goes on.
        self.catch_ups = STREAM - 1;
        let until = self.now() + LINGER;
        while self.now() < until {
            std::hint::spin_loop();
        }
        Next::Poll
    }

    #[inline(never)]
    fn pause_longer(&mut self, idleness: &mut Idleness) -> Next {
        let now = self.now();
        let idle = now - *idleness.since.get_or_insert(now);
        if idle >= YIELD {
            return Next::Sleep;
        }
        if idle < SPIN && self.crowding == 0 {
            idleness.rounds = 0;
        } else {
            std::thread::yield_now();
            let was_slow = self.now() - now >= CROWDED;
            self.crowding = if was_slow { QUICK_YIELDS } else { self.crowding.saturating_sub(1) };
        }
        Next::Attend
    }
}
