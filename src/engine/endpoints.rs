//! Closing one endpoint, at its user's wish.

use super::{
    parts::Engine,
    post::Posted,
    records::{Closing, Manner},
    refusal::Refusal,
    requests::{Role, State},
};
use crate::{
    error::Loss,
    protocol::{Arrival, Host, Label, Outcome, PeerId},
    shm::lane::CloseReason,
};

impl Engine {
    /// It fails only if the peer is lost meanwhile, and not by closing too.
    pub(crate) fn start_close(
        &mut self,
        peer: PeerId,
        mut manner: Manner,
    ) -> Result<Posted, Refusal> {
        if peer == PeerId::OWN {
            return Err(Refusal::ClosesItself);
        }
        self.base.requests.check_room()?;
        if self.loss(peer).is_some() && manner == Manner::Graceful {
            manner = Manner::Abrupt;
        }
        if manner == Manner::Graceful {
            self.confirm_accesses(peer);
        }
        let request = self.base.requests.start(super::Memory::EMPTY, Role::Close, peer);
        self.base.describe(request, Arrival { source: peer, label: Label::default(), len: 0 });
        self.closings.push(Closing { peer, request, manner, stored: None, is_delivering: false });
        // A handler may be reading the peer's lane.
        if !self.base.in_handler {
            self.advance_closings();
        }
        Ok(Posted::Pending(request))
    }

    /// The same, for a caller that does not wait.
    pub(crate) fn close_soon(&mut self, peer: PeerId, manner: Manner) -> Result<(), Refusal> {
        if let Posted::Pending(id) = self.start_close(peer, manner)? {
            self.base.requests.detach(id);
        }
        Ok(())
    }

    /// Says whether any has ended.
    #[cold]
    pub(super) fn advance_closings(&mut self) -> bool {
        let mut closings = std::mem::take(&mut self.closings);
        let before = closings.len();
        closings.retain_mut(|closing| !self.advance_closing(closing));
        self.closings = closings;
        self.closings.len() != before
    }

    fn advance_closing(&mut self, closing: &mut Closing) -> bool {
        let Closing { peer, request, manner, .. } = *closing;
        if !self.base.peers.knows(peer) {
            self.base.requests.end(request.op(), State::Done);
            return true;
        }
        // Two sides that close at once would otherwise wait for each other's receives.
        let stored = Some(self.base.protocol.counts(peer).unexpected);
        if manner != Manner::Flushed && std::mem::replace(&mut closing.stored, stored) != stored {
            self.discard_from(peer);
        }
        let loss = self.loss(peer).cloned();
        if loss.is_none() && manner != Manner::Abrupt {
            let is_sending = match manner {
                Manner::Graceful => self.base.protocol.awaits(peer) || self.rma.is_moving(peer),
                _ => self.base.protocol.backlogged().contains(&peer),
            };
            let was_delivering = std::mem::replace(&mut closing.is_delivering, !is_sending);
            if is_sending || !self.base.transport.is_delivered(peer) {
                let tcp = self.base.transport.tcp_mut().filter(|_| !is_sending && !was_delivering);
                tcp.into_iter().for_each(|tcp| tcp.hurry(peer));
                return false;
            }
        }
        self.base.transport.roster_mut().close(peer);
        self.close(peer, Loss::ClosedHere, CloseReason::Closed);
        match loss {
            Some(Loss::Closed) | None => self.base.requests.end(request.op(), State::Done),
            Some(_) if manner != Manner::Graceful => {
                self.base.requests.end(request.op(), State::Done)
            }
            Some(_) => self.base.requests.finish(request.op(), Outcome::Lost(peer)),
        }
        true
    }

    /// Discards the peer's messages that no receive has matched or claimed, and those that wait for a handler.
    pub(super) fn discard_from(&mut self, peer: PeerId) {
        let kept = self.active.take_kept(peer);
        self.base
            .protocol
            .listed_from(peer)
            .into_iter()
            .chain(kept)
            .for_each(|it| self.discard(it));
    }
}
