//! Whether to ask a local target for a short copy.
//!
//! One that is polling answers several times sooner than CMA copies. One that is computing keeps us waiting for
//! its service thread. So each slow answer is followed by a run of copies by CMA, ever longer while they go on.

use std::time::Duration;

use super::Rma;
use crate::{mover::Mover, protocol::PeerId};

pub(super) const LONGEST_ASKED: usize = 4 << 10;
const SHORTEST_RUN: u32 = 8;
const LONGEST_RUN: u32 = 4096;
/// An answer that takes longer is slow.
const PATIENCE: Duration = Duration::from_micros(5);
/// The same for the first after a run, in which a target that waits has begun to yield. Its service would take longer.
const FIRST_PATIENCE: Duration = Duration::from_micros(50);

#[derive(Debug, Default)]
pub(super) struct Attention {
    /// The accesses for which the target is still left alone.
    left: u32,
    /// The length of the last such run. Each access that is not part of one wears it down.
    run: u32,
    /// The accesses since then.
    asks: u32,
    is_watched: bool,
    /// When the latest was first seen to wait.
    since: Option<Duration>,
}

impl Attention {
    pub(super) fn is_expected(&self) -> bool {
        self.left == 0
    }

    /// Says whether the target is to be watched from now on.
    fn count_access(&mut self) -> bool {
        self.left = self.left.saturating_sub(1);
        if !self.is_expected() {
            return false;
        }
        (self.run, self.asks) = (self.run.saturating_sub(1), self.asks.saturating_add(1));
        self.since = None;
        !std::mem::replace(&mut self.is_watched, true)
    }

    /// For an answer that is still missing. Says whether it is to be watched further.
    fn note_wait(&mut self, now: Duration, is_last: bool) -> bool {
        let patience = if self.asks > 1 { PATIENCE } else { FIRST_PATIENCE };
        let is_slow = is_last || now - *self.since.get_or_insert(now) >= patience;
        if is_slow {
            self.run = (4 * self.run).clamp(SHORTEST_RUN, LONGEST_RUN);
            (self.left, self.asks) = (self.run, 0);
        }
        !is_slow
    }
}

impl Rma {
    /// For a front end whose clients know that a target's worker may have a part in any access.
    pub(in crate::engine) fn ask_targets(&mut self) {
        self.asked = Some(Vec::new()).filter(|_| self.movers.contains(Mover::Ring));
    }

    /// For each access that is queued.
    pub(super) fn count_access(&mut self, peer: PeerId) {
        if let Some(asked) = &mut self.asked
            && self.links[peer.index()].attention.count_access()
        {
            asked.push(peer);
        }
    }

    /// For a worker that has been idle for some polls, or `is_last` before a sleep.
    pub(in crate::engine) fn note_slow_targets(
        &mut self,
        now: impl Fn() -> Duration,
        is_last: bool,
    ) {
        let Some(asked) = &mut self.asked else { return };
        asked.retain(|peer| {
            let link = &mut self.links[peer.index()];
            let waits = link.exchange.as_ref().is_some_and(|it| it.origin.awaits_reply());
            link.attention.is_watched = waits && link.attention.note_wait(now(), is_last);
            link.attention.is_watched
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 20,000 accesses are asked of a target. `delay` is told how many have passed it by since the last.
    fn asked(delay: impl Fn(u32) -> u64) -> usize {
        let (mut attention, mut clock, mut passed) = (Attention::default(), 0, u32::MAX);
        let is_asked = |_: &u32| {
            attention.count_access();
            if !attention.is_expected() {
                passed += 1;
                return false;
            }
            let end = clock + delay(std::mem::take(&mut passed));
            // A worker that spins looks about three times a microsecond.
            (clock..end)
                .step_by(300)
                .all(|now| attention.note_wait(Duration::from_nanos(now), false));
            clock = end;
            true
        };
        (0..20_000).filter(is_asked).count()
    }

    #[test]
    fn a_target_that_waits_is_asked_though_it_is_far_and_slow_to_begin() {
        assert_eq!(asked(|passed| if passed == 0 { 1000 } else { 20_000 }), 20_000);
    }

    #[test]
    fn a_target_that_computes_is_left_alone_though_its_service_would_go_on_answering() {
        assert!(asked(|passed| if passed == 0 { 1000 } else { 120_000 }) < 20);
    }

    #[test]
    fn so_is_one_that_polls_seldom() {
        assert!(asked(|_| 20_000) < 40);
    }
}
