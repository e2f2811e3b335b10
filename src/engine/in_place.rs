//! Messages that are read where they lie: in their lane, in the store, or in the sender's heap.

use super::parts::Engine;
use crate::{
    error::Loss,
    mover::Mover,
    protocol::{Arrival, Pattern, Serial, wire::Header},
    shm::copy::copy_slice,
};

/// Where a message was found.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Found {
    Stored(Serial, Arrival),
    /// At the front of its lane, until the next poll or receive, which may be the service's.
    InLane(Arrival),
}

impl Found {
    #[inline(always)]
    pub(crate) fn message(self) -> Arrival {
        let (Self::InLane(message) | Self::Stored(_, message)) = self;
        message
    }
}

/// What came of trying to read a message in its sender's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InPlace {
    Read,
    /// It is untouched, and must be received in the usual way.
    Declined,
    /// The sender has left, and may have reused the bytes while they were read.
    Spoilt,
}

impl Engine {
    /// The message that a receive would get now, or that the last [`step`](Self::step) has left.
    #[inline(always)]
    pub(crate) fn find(&mut self, pattern: &Pattern) -> Option<Found> {
        if let Some((serial, message)) = self.probe(pattern) {
            return Some(Found::Stored(serial, message));
        }
        let left = self.found.filter(|message| !self.base.in_handler && pattern.accepts(message));
        self.found = left.or_else(|| Some(self.front(pattern)?.0));
        self.found.map(Found::InLane)
    }

    /// The bytes of the message [`Found::InLane`], if it is one plain frame. It stays there.
    #[inline]
    pub(crate) fn peek_in_lane(&mut self, message: &Arrival) -> Option<&[u8]> {
        (self.found == Some(*message)).then_some(())?;
        let frame = self.base.transport.peek(message.source, false).ok()??;
        let (label, bytes) = Header::decode_plain(frame)?;
        (label == message.label && bytes.len() == message.len).then_some(bytes)
    }

    /// Receives the message [`Found::InLane`], if it is one whole frame.
    #[inline]
    pub(crate) fn take_in_lane(&mut self, message: &Arrival) -> Option<&[u8]> {
        (self.found == Some(*message)).then_some(())?;
        let (base, peer) = (&mut self.base, message.source);
        let frame = base.transport.peek(peer, false).ok()??;
        let end = frame.len();
        match base.protocol.accept_in_place(peer, frame, &mut base.requests) {
            Ok(payload) => _ = payload.filter(|payload| payload.len() == message.len)?,
            Err(violation) => {
                self.found = None;
                self.reject(peer, Loss::Corrupt(violation.0));
                return None;
            }
        }
        self.found = None;
        self.follow_up();
        Some(self.base.transport.take(peer, end - message.len..end))
    }

    /// Receives the next messages end to end into `room`, for as long as each lies whole at the front of its lane, is not
    /// empty, and fits. Says how many bytes that was.
    #[inline]
    pub(crate) fn gather(&mut self, pattern: &Pattern, room: &mut [u8]) -> usize {
        if self.probe(pattern).is_some() {
            return 0;
        }
        let mut filled = 0;
        while filled < room.len()
            && let Some((message @ Arrival { len: 1.., .. }, bytes)) = self.front(pattern)
            && let Some(part) = room.get_mut(filled..filled + message.len)
        {
            copy_slice(bytes, part);
            self.base.transport.pop(message.source);
            self.base.protocol.pass(message.source, message.len, &mut self.base.requests);
            (filled, self.found) = (filled + message.len, None);
        }
        self.flush_if_backlogged();
        filled
    }

    /// Receives a stored message by taking over its bytes, if they are all here.
    pub(crate) fn take_stored(&mut self, serial: Serial) -> Option<Vec<u8>> {
        let bytes = self.base.protocol.take_whole(serial, &mut self.base.requests);
        self.follow_up();
        bytes
    }

    /// Receives a stored offer by lending it to `read`, if it lies in a local peer's heap.
    pub(crate) fn read_in_place(&mut self, serial: Serial, read: &dyn Fn(*const [u8])) -> InPlace {
        let base = &mut self.base;
        let offset = base.protocol.offered_region(serial).and_then(|region| region.heap_offset);
        let Some((Arrival { source, len, .. }, offset)) = base.protocol.stored(serial).zip(offset)
        else {
            return InPlace::Declined;
        };
        if !base.movers.contains(Mover::Mapped) || base.peers.loss(source).is_some() {
            return InPlace::Declined;
        }
        match base.transport.view(source, offset, len, read) {
            Err(_) => InPlace::Declined,
            Ok(false) => InPlace::Spoilt,
            Ok(true) => {
                if let Some(link) = base.peers.link_mut(source) {
                    link.counters.note_move(Mover::Mapped, len, true);
                }
                self.discard(serial);
                InPlace::Read
            }
        }
    }
}
