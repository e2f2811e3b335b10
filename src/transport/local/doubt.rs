//! When to make sure that no peer has missed a request for the doorbell.
//!
//! A heavy fence does that, but interrupts every core of the job, and the ranks that wait for a straggler would each
//! do so in turn. A peer misses the request only if it was storing a frame or handing room back at that instant. So
//! the worker looks again after a nap, which finds that store, and fences at most once a second.

use std::time::Duration;

/// The longest sleep when a wake-up cannot be counted on.
pub(super) const NAP: Duration = Duration::from_millis(1);
const BETWEEN_FENCES: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Remedy {
    Look,
    Fence,
}

#[derive(Debug, Default)]
pub(super) struct Doubt {
    look: Option<Duration>,
    fence: Option<Duration>,
}

impl Doubt {
    pub(super) fn raise(&mut self, now: Duration) {
        self.look = Some(now + NAP);
        self.fence.get_or_insert(now + BETWEEN_FENCES);
    }

    /// When the next remedy is due.
    pub(super) fn due(&self) -> Option<Duration> {
        self.look.or(self.fence)
    }

    pub(super) fn take_remedy(&mut self, now: Duration) -> Option<Remedy> {
        let look = self.look.take_if(|due| *due <= now).map(|_| Remedy::Look);
        self.fence.take_if(|due| *due <= now).map(|_| Remedy::Fence).or(look)
    }

    /// The kernel has refused the fence, so only looking helps.
    pub(super) fn persist(&mut self, now: Duration) {
        self.fence = Some(now + NAP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_that_sleeps_often_looks_again_each_time_and_fences_once_a_second() {
        let (mut doubt, mut fences) = (Doubt::default(), 0);
        for now in (0..500).map(|sleep| 5 * NAP * sleep) {
            doubt.raise(now);
            assert_eq!(doubt.due(), Some(now + NAP));
            fences += usize::from(doubt.take_remedy(now + NAP).unwrap() == Remedy::Fence);
        }
        assert_eq!(fences, 2);
        assert_eq!(doubt.take_remedy(doubt.due().unwrap()), Some(Remedy::Fence));
        assert_eq!(doubt.due(), None);
    }
}
