//! Handing active messages to the front end, which runs their handlers with the engine free.

use super::{
    active::{ActiveEvent, InLane, Placed},
    parts::Engine,
};
use crate::{
    error::{Error, Result},
    protocol::{Nack, PeerId},
};

impl Engine {
    /// Notes that the handler of `id` has been set, or removed. Until the first such call, its messages are kept.
    pub(crate) fn note_handler(&mut self, id: u16, is_set: bool) {
        self.active.decide(&mut self.base, id, is_set);
    }

    /// Whether the last poll may have found active messages.
    #[inline(always)]
    pub(crate) fn has_active(&self) -> bool {
        self.active.has_turns() && !self.base.in_handler
    }

    /// The next thing to do for those that were stored, once those in lanes have been handled.
    pub(crate) fn next_queued_active(&mut self) -> Option<ActiveEvent> {
        let event = self.active.next_queued(&mut self.base);
        self.follow_up();
        self.begin_active(event)
    }

    /// The next of those in their lanes, up to one round's worth. Until the caller has answered it, the
    /// engine refuses to block.
    #[inline(always)]
    pub(crate) fn next_active_in_lane(&mut self) -> Option<InLane> {
        let message = self.active.next_in_lane(&mut self.base);
        self.flush_if_backlogged();
        self.begin_active(message)
    }

    /// Fills the start of `run` with the messages that follow in the same lane, and says how many there are.
    /// If there are any, the engine refuses to block until [`end_active_run`](Self::end_active_run).
    pub(crate) fn begin_active_run(&mut self, run: &mut [InLane]) -> usize {
        let count = self.active.peek_run(&mut self.base, run).filter(|&count| count != 0);
        self.begin_active(count).unwrap_or(0)
    }

    #[inline(always)]
    pub(crate) fn may_go_on_in_run(&self) -> bool {
        self.active.may_go_on()
    }

    /// `handled` is the start of the run, and `outcome` that of its last message. The rest stay in the lane.
    #[inline(never)]
    pub(crate) fn end_active_run(&mut self, handled: &[InLane], outcome: Result<(), Nack>) {
        let Some(&InLane { source, id, .. }) = handled.last() else { return };
        self.active.pass_run(&mut self.base, source, handled);
        self.end_active(source, id, outcome);
        self.flush_if_backlogged();
    }

    #[inline(always)]
    fn begin_active<E>(&mut self, event: Option<E>) -> Option<E> {
        self.base.events += u64::from(event.is_some());
        self.base.in_handler = event.is_some();
        event
    }

    /// Answers an event that had a message.
    #[inline(always)]
    pub(crate) fn end_active(&mut self, source: PeerId, id: u16, handled: Result<(), Nack>) {
        self.base.in_handler = false;
        if let Err(nack) = handled {
            self.active.refuse(&mut self.base, source, id, nack);
            self.follow_up();
        }
    }

    /// Leaves the rest of the peer's lane for the next poll.
    pub(crate) fn end_active_turn(&mut self, source: PeerId) {
        self.active.end_turn_of(source);
    }

    /// Answers [`ActiveEvent::NeedsRoom`].
    pub(crate) fn land_active(&mut self, room: Placed) {
        self.base.in_handler = false;
        self.active.land(&mut self.base, room);
        self.follow_up();
    }

    /// Whether any reply has yet to be sent.
    pub(crate) fn owes_replies(&self) -> bool {
        self.active.owes_replies(&self.base)
    }

    /// Whether [`take_error`](Self::take_error) has one.
    #[inline]
    pub(crate) fn has_error(&self, peer: PeerId) -> bool {
        self.active.nacks.contains_key(&peer) || self.is_gone(peer)
    }

    /// Whether the peer is lost, and its last messages have been handled.
    #[inline]
    pub(crate) fn is_gone(&self, peer: PeerId) -> bool {
        self.loss(peer).is_some() && !self.active.has_unhandled(peer)
    }

    /// That the peer has dropped an active message, once; or that it has failed, after its last
    /// messages have been handled.
    pub(crate) fn take_error(&mut self, peer: PeerId) -> Result<()> {
        if let Some((id, nack)) = self.active.nacks.remove(&peer) {
            return Err(Error::Unhandled { endpoint: self.endpoint(peer), id, cause: nack.into() });
        }
        if self.active.has_unhandled(peer) { Ok(()) } else { self.check(peer) }
    }
}
