//! Writing the frames that have been waiting for room in their lanes.

use std::ops::Range;

use super::{base::ROUND_BYTES, parts::Engine, rendezvous::Rendezvous, requests::Requests};
use crate::{
    protocol::{EAGER_FLOOR, Host, OpId, Outcome, PeerId, Sink, wire::Header},
    transport::Transport,
};

impl Engine {
    #[inline(always)]
    pub(super) fn flush_if_backlogged(&mut self) -> bool {
        !self.base.protocol.backlogged().is_empty() && self.flush()
    }

    /// Writes the frames that have been waiting. Says whether any went.
    #[inline(never)]
    pub(super) fn flush(&mut self) -> bool {
        let (base, mut any) = (&mut self.base, false);
        for at in (0..base.protocol.backlogged().len()).rev() {
            let peer = base.protocol.backlogged()[at];
            base.transport.cork();
            any |= self.rma.goes_first(peer) && self.rma.advance(base, peer);
            let mut transmit = Transmit {
                transport: &mut base.transport,
                requests: &mut base.requests,
                rendezvous: &mut self.rendezvous,
                peer,
                written: 0,
                full: false,
            };
            base.protocol.flush(at, &mut transmit);
            let Transmit { written, full, .. } = transmit;
            if let Some(link) = base.peers.link_mut(peer) {
                link.counters.note_flush(written != 0, full);
            }
            any |= written != 0;
            any |= self.rma.has_link(peer) && self.rma.advance(base, peer);
            base.transport.uncork(peer);
            base.transport.set_backlogged(peer, base.protocol.is_backlogged(peer));
        }
        any
    }
}

/// The protocol's way into one lane, for one round.
struct Transmit<'a> {
    transport: &'a mut Transport,
    requests: &'a mut Requests,
    rendezvous: &'a mut Rendezvous,
    peer: PeerId,
    written: usize,
    full: bool,
}

impl Host for Transmit<'_> {
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        self.requests.write(op, offset, bytes);
    }

    fn finish(&mut self, op: OpId, outcome: Outcome) {
        if outcome == Outcome::Sent
            && self.transport.hold(self.peer, op, self.requests.memory(op).len())
        {
            self.rendezvous.note_held();
        } else {
            self.requests.finish(op, outcome);
        }
    }
}

impl Sink for Transmit<'_> {
    fn transmit(&mut self, header: &Header, payload: Option<(OpId, Range<usize>)>) -> bool {
        self.write_frame(header, payload, false)
    }

    fn transmit_unanswered(&mut self, header: &Header, op: OpId, range: Range<usize>) -> bool {
        self.write_frame(header, Some((op, range)), true)
    }
}

impl Transmit<'_> {
    /// It `may_lend` the payload of a send that only `finish` or the peer's loss will end.
    #[allow(unsafe_code)]
    fn write_frame(
        &mut self,
        header: &Header,
        payload: Option<(OpId, Range<usize>)>,
        may_lend: bool,
    ) -> bool {
        if self.written >= self.transport.most_in_round(self.peer, ROUND_BYTES) {
            return false;
        }
        let (head, peer) = (header.encode(), self.peer);
        let (sent, len) = match payload.map(|(op, range)| (self.requests.memory(op), range)) {
            Some((memory, range)) => {
                let pack = |room: &mut [u8]| memory.read(range.start, room);
                let sent = match memory.contiguous() {
                    // SAFETY: `finish` has the lane hold the send, and a lost peer is left before its sends end.
                    Some(bytes) if may_lend => unsafe {
                        self.transport.lend(peer, &head, &bytes.bytes()[range.clone()])
                    },
                    Some(bytes) => self.transport.send(peer, &head, &bytes.bytes()[range.clone()]),
                    None if self.requests.bars_packing => return false,
                    None => self.transport.send_with(peer, &head, range.len(), pack),
                };
                (sent, range.len())
            }
            None => {
                if let Header::Offer { len: len @ EAGER_FLOOR.., .. } = *header {
                    self.transport.note_offer(peer, len);
                }
                let (keys, cached) =
                    self.rendezvous.keys_for(self.transport, self.requests, peer, header);
                let sent = self.transport.send(peer, &head, &keys);
                if let Some((op, pinned)) = cached.filter(|_| sent) {
                    self.requests.keep(self.requests.id_of(op), Box::new(pinned));
                }
                (sent, keys.len())
            }
        };
        self.full = !sent;
        self.written += if sent { head.bytes().len() + len } else { 0 };
        sent
    }
}
