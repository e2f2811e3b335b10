//! When frames are written. A packet costs the kernel about the same whatever its length, so a burst shares them.
//!
//! Short frames are written at once, and Nagle's algorithm packs them. They are then safe with the kernel, whatever
//! becomes of this process. That does not work for longer frames, which the peer's kernel takes for whole segments
//! and acknowledges at once. Those are gathered here instead,
//! and their sends do not end until the next poll has written them.

use super::{Tcp, record::Kind};
use crate::protocol::{OpId, PeerId};

pub(crate) const LEAST_BATCHED: usize = 32;
const BATCH: usize = 256 << 10;

/// What has been gathered for one peer since [`Tcp::cork`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cork {
    Nothing,
    Frames,
    /// The last of them ends a send that is held.
    HeldFrames,
}

impl Tcp {
    /// Until [`uncork`](Self::uncork), frames are only gathered. They must all be for one peer.
    pub(crate) fn cork(&mut self) {
        self.cork = Some(Cork::Nothing);
    }

    pub(crate) fn uncork(&mut self, peer: PeerId) {
        match self.cork.take() {
            Some(Cork::HeldFrames)
                if self.is_in_burst(peer) && self.sessions[peer].outbox.unwritten_len() < BATCH => {
            }
            Some(Cork::Frames | Cork::HeldFrames) => self.write(peer),
            Some(Cork::Nothing) | None => {}
        }
    }

    /// Whether a long frame for the peer had better come with a send that can be [held](Self::hold).
    #[inline]
    pub(crate) fn is_in_burst(&self, peer: PeerId) -> bool {
        self.sessions.get(peer).is_some_and(|session| session.is_in_burst(self.attention.round))
    }

    /// Keeps a send whose last frame has been gathered, if the lane needs its bytes or may put off writing it.
    pub(crate) fn hold(&mut self, peer: PeerId, op: OpId) -> bool {
        let is_in_burst = self.is_in_burst(peer);
        let session = self.sessions.get_mut(peer).filter(|it| is_in_burst || it.outbox.has_loans());
        let Some(session) = session else { return false };
        session.outbox.hold(op);
        self.cork
            .iter_mut()
            .filter(|cork| **cork == Cork::Frames)
            .for_each(|cork| *cork = Cork::HeldFrames);
        if !self.lenders.contains(&peer) {
            self.lenders.push(peer);
        }
        true
    }

    /// A frame has been added to the peer's outbox.
    #[inline]
    pub(super) fn commit(&mut self, peer: PeerId) {
        self.sessions[peer].note_added(Kind::Frame);
        match &mut self.cork {
            Some(cork) => *cork = Cork::Frames,
            None => self.write(peer),
        }
    }

    pub(super) fn write(&mut self, peer: PeerId) {
        let session = &mut self.sessions[peer];
        let is_short = session.outbox.unwritten_len() < 4 * LEAST_BATCHED;
        session.write(&mut *self.sockets);
        session.count_write();
        if let Some(socket) = session.socket().filter(|_| session.is_in_burst(self.attention.round))
        {
            if std::mem::replace(&mut session.is_coalescing, is_short) != is_short {
                self.sockets.coalesce(socket, is_short);
            }
            if !std::mem::replace(&mut session.is_bursting, true) {
                self.bursting.push(peer);
            }
        }
        self.attention.note_traffic(peer);
        self.note_use(peer);
    }

    /// Sends all that has been held back.
    #[inline]
    pub(super) fn end_bursts(&mut self) {
        for peer in self.bursting.drain(..) {
            let Some(session) = self.sessions.get_mut(peer) else { continue };
            if let Some(socket) =
                session.socket().filter(|_| std::mem::take(&mut session.is_coalescing))
            {
                self.sockets.coalesce(socket, false);
            }
            session.end_burst();
            session.write(&mut *self.sockets);
        }
    }
}
