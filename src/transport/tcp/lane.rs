//! Frames in and out of the sessions.

use std::{io, ops::Range};

use super::{
    News, Role, Tcp,
    attention::Look,
    record::Kind,
    session::{ACK_EVERY, Connection, Ending},
    sockets::{Interest, Socket},
};
use crate::{
    error::Loss,
    protocol::{OpId, PeerId, wire::Head},
    transport::loss_of,
};

/// What may be unacknowledged at once. It covers 10 Gb/s over 6 ms.
const WINDOW: usize = 8 << 20;
/// A shorter payload is copied, which costs less than holding its send.
pub(crate) const LEAST_LENT: usize = 16 << 10;

impl Tcp {
    /// Opens the lane to the engine.
    pub(crate) fn announce(&mut self, peer: PeerId) {
        if let Some(session) = self.sessions.get_mut(peer) {
            session.is_announced = true;
            self.list(peer);
        }
    }

    /// Writes a frame, with `write` making its payload in place. False if the lane is full.
    #[inline]
    pub(crate) fn send_with(
        &mut self,
        peer: PeerId,
        head: &Head,
        len: usize,
        write: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        // A send that is over must not wait behind lent bytes, which an exit would abandon.
        if self.sessions.get(peer).is_some_and(|session| session.outbox.has_unwritten_loan()) {
            self.sessions[peer].write(&mut *self.sockets);
        }
        if !self.has_room(peer) {
            return false;
        }
        let (session, head) = (&mut self.sessions[peer], head.bytes());
        let header = session.header(Kind::Frame, head.len() + len, self.attention.round);
        session.outbox.push(header, |body| {
            let (start, payload) = body.split_at_mut(head.len());
            write(payload);
            start.copy_from_slice(head);
        });
        self.commit(peer);
        true
    }

    /// The same with no copy.
    ///
    /// # Safety
    /// The payload stays valid and unchanged until its send has been [held](Self::hold) and returned, or the
    /// peer has been left.
    pub(crate) unsafe fn lend(&mut self, peer: PeerId, head: &Head, payload: &[u8]) -> bool {
        if !self.has_room(peer) {
            return false;
        }
        let (session, head) = (&mut self.sessions[peer], head.bytes());
        let header = session.header(Kind::Frame, head.len() + payload.len(), self.attention.round);
        // SAFETY: the caller's promise. Leaving drops the outbox.
        unsafe { session.outbox.lend(header, head, payload) };
        self.commit(peer);
        true
    }

    /// Says which number the next frame has in the RDMA lane.
    pub(crate) fn renumber(&mut self, peer: PeerId, number: u32) {
        self.sessions[peer].add_control(Kind::Renumber, number, self.attention.round);
    }

    /// Adds a frame that another lane has accepted, however full this one is. [`flush`](Self::flush) follows.
    pub(crate) fn adopt(&mut self, peer: PeerId, frame: &[u8]) {
        let session = &mut self.sessions[peer];
        let header = session.header(Kind::Frame, frame.len(), self.attention.round);
        session.outbox.push(header, |body| body.copy_from_slice(frame));
        session.note_added(Kind::Frame);
    }

    /// Writes what is waiting, and an acknowledgement. That also tells a peer that we use the lane.
    pub(crate) fn flush(&mut self, peer: PeerId) {
        self.sessions[peer].add_control(Kind::Ack, 0, self.attention.round);
        self.write(peer);
    }

    /// A send that was held, and whether its bytes are safe with the lane or the peer.
    pub(crate) fn next_returned(&mut self) -> Option<(PeerId, OpId, bool)> {
        let mut at = 0;
        while let Some(&peer) = self.lenders.get(at) {
            let Some(outbox) =
                self.sessions.get_mut(peer).map(|it| &mut it.outbox).filter(|it| it.has_lenders())
            else {
                self.lenders.swap_remove(at);
                continue;
            };
            let returned = outbox.next_returned().or_else(|| {
                // No acknowledgement is due for so few bytes.
                (outbox.has_loans() && outbox.is_written() && outbox.unacknowledged() <= ACK_EVERY)
                    .then(|| outbox.copy_loans())?;
                outbox.next_returned()
            });
            if let Some(op) = returned {
                return Some((peer, op, true));
            }
            at += 1;
        }
        self.returned.pop()
    }

    /// Starts a round, and lists the lanes that may hold frames.
    #[inline]
    pub(crate) fn poll(&mut self) -> &[PeerId] {
        self.departed.clear();
        self.end_bursts();
        match self.attention.next_round() {
            Look::AtAll => self.look_at_all(),
            Look::At(peer) => {
                self.mute(Some(peer));
                self.serve(peer);
            }
            Look::Away => {}
        }
        self.ready.retain(|&peer| {
            self.sessions.get_mut(peer).is_some_and(|session| {
                session.is_listed = session.front.is_some();
                session.is_listed
            })
        });
        if self.ready.len() > 1 {
            self.ready.rotate_left(1);
        }
        &self.ready
    }

    /// Has every socket wake the worker again, and reads what has come.
    pub(crate) fn prepare_sleep(&mut self) {
        self.attention.note_sleep();
        self.mute(None);
        self.look_at_all();
    }

    /// Tells epoll to ignore the one peer that is read directly, which spares each of its packets the wake-ups.
    #[inline]
    fn mute(&mut self, peer: Option<PeerId>) {
        let last = std::mem::replace(&mut self.muted, peer);
        if last == peer {
            return;
        }
        for (changed, interest) in [(last, Interest::Bytes), (peer, Interest::Nothing)] {
            if let Some(session) = changed.and_then(|it| self.sessions.get(it))
                && let Some(socket) = session.socket().filter(|_| !session.is_blocked)
            {
                self.sockets.set_interest(socket, interest);
            }
        }
    }

    fn look_at_all(&mut self) {
        self.due |= !self.serve_streams().is_empty();
    }

    /// The oldest frame, and its number if it is part of an RDMA lane.
    #[inline]
    pub(crate) fn peek(&self, peer: PeerId) -> Option<(&[u8], u32)> {
        let session = self.sessions.get(peer).filter(|session| session.is_announced)?;
        Some((session.inbox.get(session.front.as_ref()?.1.clone()), session.number))
    }

    /// Removes that frame. Its bytes in `range` stay valid until the next poll or tick.
    #[inline]
    pub(crate) fn take(&mut self, peer: PeerId, range: Range<usize>) -> &[u8] {
        let Some((header, body)) = self.sessions.get_mut(peer).and_then(|it| it.front.take())
        else {
            return &[];
        };
        let session = &mut self.sessions[peer];
        session.inbox.pop(header);
        session.number = session.number.wrapping_add(1);
        self.find_front(peer);
        &self.sessions[peer].inbox.get(body)[range]
    }

    /// Reads all that the kernel holds, for a peer that another lane has found to be gone.
    pub(crate) fn read_rest(&mut self, peer: PeerId) {
        let Some(session) = self.sessions.get_mut(peer) else { return };
        let (socket, most) = (session.socket(), session.inbox.received + WINDOW as u64);
        while session.inbox.received < most
            && socket.is_some_and(|socket| {
                matches!(session.read(&mut *self.sockets, socket), Ok(Some(_)))
            })
        {}
        if session.front.is_none() {
            self.find_front(peer);
        }
    }

    /// Serves the connections that are ready, and returns the other sockets that are.
    pub(super) fn serve_streams(&mut self) -> Vec<(Socket, Role)> {
        self.mute(self.muted.filter(|&peer| self.attention.is_hot(peer)));
        self.muted.into_iter().for_each(|peer| self.serve(peer));
        let ((ready, has_more), mut others) = (self.sockets.ready(), Vec::new());
        self.due |= has_more;
        for socket in ready {
            match self.roles.get(&socket) {
                Some(&Role::Stream(peer)) => self.serve(peer),
                other => others.extend(other.map(|&role| (socket, role))),
            }
        }
        others
    }

    /// Writes what has been waiting, and reads until there is a frame.
    #[inline]
    fn serve(&mut self, peer: PeerId) {
        let Some(session) = self.sessions.get_mut(peer) else { return };
        if session.is_blocked {
            session.write(&mut *self.sockets);
        }
        let (before, mut has_more) = (session.inbox.received, true);
        // A peer that sends no frame must not keep us here.
        while let session = &mut self.sessions[peer]
            && let (Some(socket), None, true) = (session.socket(), &session.front, has_more)
            && session.inbox.received < before + ACK_EVERY as u64
        {
            match session.read(&mut *self.sockets, socket) {
                Ok(None) => break,
                Ok(Some(is_full)) => has_more = is_full,
                Err(error) => return self.on_break(peer, &error),
            }
            self.attention.note_traffic(peer);
            self.note_use(peer);
            self.find_front(peer);
        }
        let session = &self.sessions[peer];
        if session.inbox.received != before {
            // Acknowledgements too take room, for ever if the peer sends none.
            if session.is_ack_due() && session.outbox.unacknowledged() < 2 * WINDOW {
                self.flush(peer);
            }
            if !self.sessions[peer].is_announced {
                self.report(News::Stirred(peer));
            }
        }
    }

    #[inline]
    fn find_front(&mut self, peer: PeerId) {
        match self.sessions[peer].find_front(&mut *self.sockets) {
            Ok(()) => self.list(peer),
            Err(Ending::Goodbye(reason)) => self.lose(peer, loss_of(reason, "")),
            Err(Ending::Corrupt) => {
                self.lose(peer, Loss::Corrupt("a record on its TCP connection is garbled"))
            }
        }
    }

    #[inline]
    fn list(&mut self, peer: PeerId) {
        let session = &mut self.sessions[peer];
        if session.front.is_some()
            && session.is_announced
            && !std::mem::replace(&mut session.is_listed, true)
        {
            self.ready.push(peer);
        }
    }

    #[inline]
    fn has_room(&self, peer: PeerId) -> bool {
        self.sessions.get(peer).is_some_and(|it| {
            matches!(it.connection, Connection::Up(_))
                && !(it.is_blocked || it.outbox.is_cut)
                && it.outbox.unacknowledged() < WINDOW
        })
    }

    #[cold]
    fn on_break(&mut self, peer: PeerId, error: &io::Error) {
        self.log.info(format_args!("the TCP connection with peer {} has ended: {error}", peer.0));
        let was_reset = matches!(
            error.kind(),
            io::ErrorKind::ConnectionReset | io::ErrorKind::ConnectionAborted
        );
        self.hang_up(peer, true);
        self.start_dial(peer, Some(was_reset));
    }
}
