//! Notices soon when HCA loopback slows down or recovers.
//!
//! An HCA's speed changes with the load from other ranks and the network, and the tuner's trials
//! are too rare to follow that. So while loopback is the chosen way, its cost is watched. While it
//! is not, a single message is sent through it now and then as a probe, and a full trial follows
//! only if the probe shows a change.

use std::time::Duration;

/// The messages between two probes.
const INTERVAL: f64 = 128.0;
/// Probes of a slow HCA are spaced out, so that they take at most this share of the time.
const MOST_SHARE: f64 = 0.25;
/// A cost that has moved by this factor has changed.
const CHANGE: f64 = 1.2;
/// Nanoseconds for which a busy receiver may not notice that the probe has arrived.
const POLL_DELAY: f64 = 100_000.0;

/// Costs are nanoseconds a byte.
#[derive(Debug)]
pub(super) struct LoopbackProbe {
    /// Loopback's cost while it is the chosen way.
    usual: f64,
    /// The costs of the last few probes. The least counts, since noise only ever adds.
    seen: [f64; 4],
    /// Messages until the next probe.
    wait: u32,
    started_at: Option<Duration>,
}

impl LoopbackProbe {
    pub(super) fn new(expected: f64) -> Self {
        Self { usual: expected, seen: [expected; 4], wait: INTERVAL as u32, started_at: None }
    }

    /// Records loopback's `cost` as the chosen way. Returns whether it has slowed down.
    pub(super) fn has_slowed(&mut self, cost: f64) -> bool {
        let slowed = cost > self.usual * CHANGE;
        if slowed || cost * CHANGE < self.usual {
            self.usual = cost;
        }
        slowed
    }

    /// A trial has measured loopback at this `cost`, and the best other way at `other`.
    pub(super) fn restart(&mut self, cost: f64, other: f64) {
        *self = Self { wait: interval(cost, other), ..Self::new(cost) };
    }

    /// A message has arrived by another way.
    pub(super) fn count(&mut self) {
        self.wait = self.wait.saturating_sub(1);
    }

    pub(super) fn is_due(&self) -> bool {
        self.wait == 0
    }

    pub(super) fn start(&mut self, now: Duration) {
        // If the probe falls back to another mover, it never arrives.
        (self.wait, self.started_at) = (INTERVAL as u32, Some(now));
    }

    /// A message has arrived by loopback. Returns whether loopback may now beat a cost of
    /// `threshold`.
    pub(super) fn finish(
        &mut self,
        len: usize,
        threshold: f64,
        now: impl Fn() -> Duration,
    ) -> bool {
        let Some(started_at) = self.started_at.take() else { return false };
        let len = len.max(1) as f64;
        let cost = (now() - started_at).as_nanos() as f64 / len;
        let before = self.seen.into_iter().fold(f64::INFINITY, f64::min);
        self.seen.rotate_right(1);
        self.seen[0] = cost;
        self.wait = interval(cost.min(before), threshold);
        // One message has no others to hide its latency behind, so it need only come close.
        let close = cost < 2.0 * threshold + POLL_DELAY / len;
        (cost < threshold && threshold <= before) || (close && cost * CHANGE < before)
    }
}

fn interval(hca: f64, other: f64) -> u32 {
    INTERVAL.max(hca / other / MOST_SHARE) as u32
}
