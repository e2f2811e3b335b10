//! Leaving one peer, and closing the whole lane.

use std::time::Duration;

use super::{
    Tcp,
    record::{Header, Kind},
    session::Connection,
};
use crate::{protocol::PeerId, shm::lane::CloseReason};

/// Nothing announces that the peer's kernel has taken the last bytes.
const LOOK_AGAIN: Duration = Duration::from_micros(500);
/// How long a closing worker waits when only its goodbye is unacknowledged.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);

impl Tcp {
    /// Whether the peer, or its kernel, has every frame.
    pub(crate) fn is_delivered(&self, peer: PeerId) -> bool {
        self.sessions
            .get(peer)
            .is_none_or(|it| it.is_acknowledged() || it.is_delivered(&*self.sockets))
    }

    /// Asks the peer not to let its kernel put the acknowledgement off, which it would for 40 ms.
    pub(crate) fn hurry(&mut self, peer: PeerId) {
        if let Some(session) = self.sessions.get_mut(peer).filter(|it| it.is_established()) {
            let header = session.header(Kind::Ack, 0, self.attention.round);
            session.outbox.push(Header { hurries: true, ..header }, |_| ());
            session.write(&mut *self.sockets);
        }
    }

    /// Ends the session, with a goodbye if there is a `reason` and room for one. No lent byte is read afterwards.
    pub(crate) fn leave(&mut self, peer: PeerId, reason: Option<CloseReason>) {
        let Some(session) = self.sessions.get_mut(peer) else { return };
        let is_delivered = !session.outbox.is_cut && session.is_delivered(&*self.sockets);
        if let Some(reason) = reason.filter(|_| self.closing.is_none()) {
            session.add_control(Kind::Goodbye, reason as u32, self.attention.round);
            session.write(&mut *self.sockets);
        }
        self.hang_up(peer, reason.is_none());
        let Some(mut session) = self.sessions.remove(peer) else { return };
        let mut outbox = std::mem::take(&mut session.outbox);
        self.returned
            .extend(std::iter::from_fn(|| outbox.next_returned()).map(|op| (peer, op, true)));
        self.returned.extend(outbox.into_lenders().map(|op| (peer, op, is_delivered)));
        self.departed.push(session);
    }

    /// Stops reading, and says goodbye to every peer. The caller ticks for as long as it `is_closing`.
    pub(crate) fn close(&mut self, reason: CloseReason) {
        if self.closing.is_some() {
            return;
        }
        self.closing = Some(self.sockets.now());
        let listeners = Vec::from_iter(
            self.ports.iter().filter(|(_, it)| it.listening.is_some()).map(|(&port, _)| port),
        );
        listeners.into_iter().for_each(|port| self.close_port(port));
        for peer in self.sessions.peers() {
            let session = &mut self.sessions[peer];
            if session.is_established() {
                session.add_control(Kind::Goodbye, reason as u32, self.attention.round);
            }
            session.write(&mut *self.sockets);
        }
    }

    /// For a process that is exiting, and whose buffers may be gone.
    pub(crate) fn abandon_loans(&mut self) {
        self.sessions
            .peers()
            .into_iter()
            .for_each(|peer| self.sessions[peer].outbox.abandon_loans());
    }

    /// Whether some peer has yet to get what was sent to it, and is still worth waiting for.
    pub(crate) fn is_closing(&mut self) -> bool {
        let Some(start) = self.closing else { return false };
        let (now, mut is_waiting) = (self.sockets.now(), false);
        for peer in self.sessions.peers() {
            let session = &self.sessions[peer];
            if matches!(session.connection, Connection::Ended)
                || session.is_delivered(&*self.sockets)
            {
                continue;
            }
            if session.is_acknowledged() {
                is_waiting |= session.socket().is_some() && now < start + GOODBYE_TIMEOUT;
            } else if now < start + self.timeout {
                is_waiting = true;
            } else {
                self.log.warn(format_args!(
                    "closing without the last frames to peer {}, which has not taken them within \
                     NEARWIRE_TCP_TIMEOUT; let it receive before this worker is dropped",
                    peer.0
                ));
                self.hang_up(peer, true);
            }
        }
        self.wake_at(now + LOOK_AGAIN.max((now - start) / 16));
        is_waiting
    }

    /// A peer that is closing too waits for room, and its goodbye may lie behind its frames.
    pub(super) fn discard_frames(&mut self) {
        for peer in self.sessions.peers() {
            while self.sessions[peer].front.is_some() {
                self.take(peer, 0..0);
            }
        }
    }
}
