//! What is done for a worker while its owner is away, and how a worker asks that of its peers.

use std::{thread, time::Duration};

use super::{biased::Visitor, close::guarded, parts::Engine, poll::NO_INTEREST};
use crate::shm::lane::CloseReason;

/// A visit goes on for this long after its last work, since a peer's next step is often on its way.
const LINGER: Duration = Duration::from_micros(100);
/// After this long, other workers get their turn.
const STINT: Duration = Duration::from_millis(4);
/// Frames that wait for the owner's `unpack` keep a remote lane due, so a visit that leaves any is not repeated sooner.
const PACKING_PAUSE: Duration = Duration::from_millis(8);
/// A peer does not call for a message that has fitted in its lane, so tasks are looked at this often.
const TASK_PAUSE: Duration = Duration::from_millis(1);
const EXIT_POLL: Duration = Duration::from_millis(1);
/// At exit, a worker that stays in another thread's call for this many polls is left to that thread.
const EXIT_TRIES: u32 = 100;

/// Does what peers are waiting for, until the owner is back or it `must_end`. Says how soon the next
/// visit is due, or `None` if the engine could not be had. With `is_away`, it arms the remote lanes.
pub(super) fn visit(
    visitor: &Visitor<Engine>,
    is_away: bool,
    must_end: &dyn Fn() -> bool,
) -> Option<Duration> {
    visitor.visit(|engine, owner_waits| {
        guarded(engine, |engine| engine.stand_in(is_away, &|| owner_waits() || must_end()))
    })?
}

/// A frame outlives its sender in a ring, but not in a network. So this waits until each remote peer has
/// taken what was sent. It touches none of the user's buffers, which may have gone with `main`.
pub(super) fn deliver_before_exit<'a>(workers: impl Iterator<Item = &'a Visitor<Engine>>) {
    let is_closing = |engine: &mut Engine| {
        // To its peers, a process that exits with its worker open has died.
        engine.base.transport.close_remotes(CloseReason::Panicked);
        engine.base.transport.tick_remotes();
        engine.base.transport.is_closing()
    };
    // All at once, since they may be each other's peers.
    let mut left = Vec::from_iter(workers.map(|visitor| (visitor, EXIT_TRIES)));
    while !left.is_empty() {
        left.retain_mut(|(visitor, tries)| {
            visitor.visit_at_exit(is_closing).unwrap_or_else(|| {
                *tries -= 1;
                *tries != 0
            })
        });
        thread::sleep(EXIT_POLL);
    }
}

impl Engine {
    /// Calls the service of each local peer that has kept us waiting, and says when to look again. It
    /// looks only now and then, unless it is `last` to do so before a sleep.
    #[inline(never)]
    pub(super) fn knock(&mut self, last: bool) -> Duration {
        self.rma.note_slow_targets(|| self.base.transport.now(), last);
        let (protocol, rma) = (&self.base.protocol, &self.rma);
        let awaits = |peer| protocol.awaits(peer) || rma.awaits(peer);
        self.base.transport.knock(&awaits, last)
    }

    /// For a caller that may have opened the first remote lane, or seen the last go, or the same for tasks. Each change
    /// wakes the service, so tasks that follow each other closely count as one.
    pub(super) fn tell_service(&self) {
        let is_on = self.base.transport.has_remotes() || self.has_tasks() || self.queues.is_lively;
        self.alarms.watch.iter().for_each(|watch| watch.set(is_on));
    }

    /// `None` if a round would read a lane under a handler.
    fn stand_in(&mut self, is_away: bool, must_end: &dyn Fn() -> bool) -> Option<Duration> {
        (!self.base.in_handler).then_some(())?;
        let (news, unreported) = (self.news(), std::mem::take(&mut self.stood_in));
        let is_packing = self.base.requests.any_packed();
        (self.base.requests.bars_packing, self.lending.is_owner_away) = (is_packing, true);
        let next = self.serve_peers(is_away, must_end);
        (self.base.requests.bars_packing, self.lending.is_owner_away) = (false, false);
        self.stood_in = unreported || self.news() != news;
        // The visit has emptied the descriptor on which the owner may be asleep.
        if let Some(wakeup) = self.alarms.wakeup.clone().filter(|_| self.alarms.is_armed) {
            let stood_in = std::mem::take(&mut self.stood_in);
            // An owner that has not answered the last wake-up is not waiting, so nothing is armed or lent for it.
            if wakeup.is_pending()
                || self.alarms.is_nudged
                || is_packing
                || self.queues.need_owner()
                || !self.arm().unwrap_or(false)
            {
                self.alarms.is_nudged = true;
                wakeup.interrupt();
            }
            (self.alarms.is_armed, self.stood_in) = (true, stood_in);
        }
        self.tick_owed |= self.stood_in;
        Some(next)
    }

    fn serve_peers(&mut self, is_away: bool, must_end: &dyn Fn() -> bool) -> Duration {
        let (start, mut last_work) = (self.base.transport.now(), None);
        let is_packing = self.base.requests.bars_packing;
        let round = |engine: &mut Self| {
            if is_packing { engine.round_without_packing() } else { engine.round(NO_INTEREST) }
        };
        self.tick_owed = true;
        loop {
            // A receive that has been dropped must not take a message.
            self.adopt_dropped();
            let busy = self.attend() | round(self);
            let now = self.base.transport.now();
            last_work = if busy { Some(now) } else { last_work };
            if last_work.is_none_or(|then| now - then >= LINGER) {
                break;
            }
            if must_end() || now - start >= STINT {
                return Duration::ZERO;
            }
        }
        if !is_away {
            return Duration::MAX;
        }
        self.base.transport.arm_remotes(self.base.protocol.backlogged());
        let least = if is_packing { PACKING_PAUSE } else { Duration::ZERO };
        let most = if self.has_tasks() { TASK_PAUSE } else { Duration::MAX };
        if round(self) {
            Duration::ZERO
        } else {
            self.base.transport.next_timer().min(most).max(least)
        }
    }
}
