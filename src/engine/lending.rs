//! When to lend credit to a sender that has run out.
//!
//! A receiver that is merely late lends nothing, so its senders are slowed. One that has stopped receiving a
//! peer's messages, and waits for something that may lie behind them, lends. A wait can also lead back to the
//! peer through other workers, which none of them can see. So any long wait lends too, but slowly.

use std::time::Duration;

use super::{parts::Engine, poll::Interest, stalls::QUIET_TIMEOUT};
use crate::{
    error::Loss,
    protocol::{PeerId, Source},
    shm::lane::CloseReason,
};

/// A worker that has received none of a peer's messages for this many rounds has stopped receiving them.
const ROUNDS: u32 = 32;
/// A wait for something else lends once this has passed, however much news there is.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

impl Engine {
    /// For a front end whose handlers are its own, so that a caller who polls is not waiting for them.
    pub(crate) fn keep_handlers_in_background(&mut self) {
        self.lending.awaits_handlers = false;
    }

    /// Notes that the caller has looked in vain for something from `source`, with no receive to show for it.
    #[inline]
    pub(crate) fn look_for(&mut self, source: Source) {
        let protocol = &self.base.protocol;
        for &peer in protocol.starved() {
            let stall = self.lending.stall(protocol, peer);
            stall.has_probed = true;
            stall.is_sought |= source.peer().is_none_or(|source| source == peer);
        }
    }

    /// Lends to the starved peers that this worker cannot do without. Says whether there were any.
    #[cold]
    pub(super) fn consider_loans(&mut self, interest: Interest<'_>, before_sleep: bool) -> bool {
        self.base.protocol.prune_starved();
        if self.lending.is_closed
            || self.lending.is_owner_away
            || self.base.in_handler
            || self.found.is_some()
        {
            return false;
        }
        interest.watch.into_iter().for_each(|pattern| self.look_for(pattern.source));
        self.lending.is_timing &= !before_sleep;
        let mut any = false;
        for at in 0..self.base.protocol.starved().len() {
            let peer = self.base.protocol.starved()[at];
            let stall = self.lending.stall(&self.base.protocol, peer);
            stall.rounds += 1;
            if stall.rounds >= ROUNDS || before_sleep {
                stall.rounds = 0;
                if self.waits_for_peer(peer, interest) || self.has_waited_long(peer, interest) {
                    self.lend(peer);
                    any = true;
                }
            }
        }
        any
    }

    /// The same, for a worker that will have no more rounds until there is news.
    pub(super) fn lend_before_sleep(&mut self, interest: Interest<'_>) -> bool {
        let has_lent =
            !self.base.protocol.starved().is_empty() && self.consider_loans(interest, true);
        if has_lent {
            self.base.events += 1;
            self.flush();
        }
        has_lent
    }

    /// Whether what this worker waits for may come only after the peer's next messages.
    fn waits_for_peer(&mut self, peer: PeerId, interest: Interest<'_>) -> bool {
        let protocol = &self.base.protocol;
        let stall = self.lending.stall(protocol, peer);
        // A loan is passed on, so that one timeout sets a whole cycle of blocked senders going.
        let passes_on = stall.loans_taken != protocol.loans_taken() && protocol.awaits_any_credit();
        if stall.is_sought
            || passes_on
            || protocol.awaits_credit(peer)
            || protocol.has_posted_for(peer)
        {
            return true;
        }
        // Its active messages hold its credit only until they are handled, which no loan would hasten.
        if !interest.handlers || self.active.holds_up(peer) || self.active.has_unhandled(peer) {
            return false;
        }
        let has_other_wait =
            stall.has_probed || self.base.requests.any_pending() || protocol.awaits_any_credit();
        let has_handlers = self.lending.awaits_handlers && self.active.has_handlers();
        protocol.awaits_answer(peer) || (has_handlers && !has_other_wait)
    }

    /// Whether this worker has waited for something else for so long that the peer may be the cause.
    fn has_waited_long(&mut self, peer: PeerId, interest: Interest<'_>) -> bool {
        let (protocol, news, now) = (&self.base.protocol, self.news(), self.base.transport.now());
        let stall = self.lending.stall(protocol, peer);
        // Replies that hold up its requests wait for nothing but its handlers.
        let has_work = match self.active.holds_up(peer) {
            true => protocol.has_posted(),
            false => self.base.requests.any_pending() || self.active.has_handlers(),
        };
        let may_wait = stall.has_probed || has_work || self.rma.is_in_use();
        // A poll that runs no handlers is not a wait, unless it is a refused sender's.
        if !((interest.handlers && may_wait) || protocol.awaits_any_credit()) {
            stall.since.take_if(|_| interest.handlers);
            return false;
        }
        let since = *stall.since.get_or_insert(now);
        if self.lending.quiet.0 != news {
            self.lending.quiet = (news, now);
        }
        self.lending.is_timing = true;
        now - since.max(self.lending.quiet.1) >= QUIET_TIMEOUT || now - since >= BUSY_TIMEOUT
    }

    fn lend(&mut self, peer: PeerId) {
        let (base, lending) = (&mut self.base, &mut self.lending);
        let stall = lending.stall(&base.protocol, peer);
        (stall.is_sought, stall.since) = (false, None);
        stall.loans_taken = base.protocol.loans_taken();
        if base.protocol.lend(peer, lending.limit, &mut base.requests).is_ok() {
            lending.peak = lending.peak.max(base.protocol.lent());
        } else {
            // A wait for another peer would not learn of it.
            base.log.warn(format_args!("peer {} {}", peer.0, Loss::overrun()));
            self.close(peer, Loss::overrun(), CloseReason::Overrun);
        }
    }
}
