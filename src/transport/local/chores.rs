//! What has to be done by the clock. One timer calls the owner for it, or else the service thread.

use std::time::Duration;

use super::{
    Local,
    connect::Handshake,
    doubt::{NAP, Remedy},
    spans::IDLE,
};
use crate::shm::{alarm::set_timer, poller::Watched};

/// How often a peer that is slow with its handshake is checked for life.
const BETWEEN_CHECKS: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Chores {
    timer: Watched,
    due: Option<Duration>,
    next_check: Duration,
}

impl Chores {
    pub(super) fn new(timer: Watched) -> Self {
        Self { timer, due: None, next_check: Duration::ZERO }
    }

    fn set(&mut self, now: Duration, after: Option<Duration>) {
        // It fails only for a time that is out of range.
        _ = set_timer(&self.timer, after);
        self.due = after.map(|after| now + after);
    }

    fn plan(&mut self, now: Duration, within: Duration) {
        if self.due.is_none_or(|due| due > now + within) {
            self.set(now, Some(within));
        }
    }
}

impl Local {
    /// The timer has fired.
    pub(super) fn do_chores(&mut self) {
        let now = self.pace.now();
        self.retry_handshakes();
        if now >= self.chores.next_check {
            self.chores.next_check = now + BETWEEN_CHECKS / 2;
            self.check_handshakes();
        }
        self.spans.review(&mut self.rings, now);
        self.chores.set(now, self.time_to_chores());
    }

    pub(super) fn plan_for_handshake(&mut self, needs_retry: bool) {
        self.chores.plan(self.pace.now(), if needs_retry { NAP } else { BETWEEN_CHECKS });
    }

    pub(super) fn plan_after_handshake(&mut self) {
        if self.handshakes.is_empty() {
            self.chores.set(self.pace.now(), self.time_to_chores());
        }
    }

    /// For when a ring may have grown.
    pub(super) fn plan_for_spans(&mut self) {
        if self.chores.due.is_none() && self.spans.has_holders() {
            self.chores.plan(self.pace.now(), IDLE);
        }
    }

    /// For a worker that makes calls. It puts the timer off, so that the service thread sleeps on.
    pub(super) fn review(&mut self, now: Duration) {
        if self.rings.stop_polling_idle() {
            self.doubt.raise(now);
        }
        self.spans.review(&mut self.rings, now);
        if self.handshakes.is_empty() && self.chores.due.is_some_and(|due| due < now + IDLE / 2) {
            self.chores.set(now, self.time_to_chores());
        }
    }

    /// Applies the remedy for lanes in doubt, if one is due. A round must follow.
    pub(super) fn settle_doubt(&mut self, now: Duration) {
        match self.doubt.take_remedy(now) {
            Some(Remedy::Look) => self.rings.look_again(),
            Some(Remedy::Fence) if !self.rings.make_sure() => self.doubt.persist(now),
            _ => {}
        }
    }

    fn time_to_chores(&self) -> Option<Duration> {
        if self.handshakes.values().any(Handshake::needs_retry) {
            Some(NAP)
        } else if !self.handshakes.is_empty() {
            Some(BETWEEN_CHECKS)
        } else {
            self.spans.has_holders().then_some(IDLE)
        }
    }
}
