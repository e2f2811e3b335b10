//! One round of work: read the lanes, move bulk bytes, write what has been waiting. It never blocks.

use std::ops::Range;

use super::{
    base::{Base, ROUND_BYTES, ROUND_FRAMES},
    parts::Engine,
    rendezvous::Rendezvous,
    requests::Requests,
};
use crate::{
    error::Loss,
    protocol::{
        Arrival, Frames, Host, Notice, OpId, Outcome, Pattern, PeerId, Sink, Verdict,
        wire::{Header, SHORT_PAYLOAD},
    },
    route::Way,
    shm::{lane::CloseReason, ring::Consumer},
    transport::{Event, Transport},
};

/// More frames than any lane holds. A corrupt one could yield them for ever.
const MOST_LAST_FRAMES: usize = 1 << 16;

/// Which messages a round leaves in their lanes for its caller.
#[derive(Clone, Copy)]
pub(super) struct Interest<'a> {
    /// The caller will run handlers. Otherwise active messages are stored.
    pub(super) handlers: bool,
    /// The round stops at a message that no receive accepts, but this does.
    pub(super) watch: Option<&'a Pattern>,
}

const NO_INTEREST: Interest<'_> = Interest { handlers: false, watch: None };

impl Engine {
    /// Says whether anything happened. The caller then asks for [`next_active`](Self::next_active).
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        self.attend() | self.round(Interest { handlers: true, watch: None })
    }

    /// For a caller that is only starting an operation, and may hold a lock that a handler needs.
    pub(super) fn poll_without_handlers(&mut self) {
        self.attend();
        self.round(NO_INTEREST);
    }

    /// Looks for new and lost peers, if it is time to.
    #[inline(always)]
    pub(super) fn attend(&mut self) -> bool {
        (self.base.transport.tick_due() || self.tick_owed) && self.tick()
    }

    #[cold]
    pub(super) fn tick(&mut self) -> bool {
        self.tick_owed = self.base.in_handler;
        if self.tick_owed {
            return false;
        }
        self.base.transport.tick();
        self.stop_if_asked(None);
        self.handle_events() | self.flush()
    }

    #[inline(never)]
    pub(super) fn round(&mut self, interest: Interest<'_>) -> bool {
        if self.base.in_handler {
            return self.flush();
        }
        (self.found, self.unpolled) = (None, 0);
        self.active.clear_turns();
        // Once the caller has something to collect, its next receive is probably on its way, and a
        // message that waits for that in the lane is copied once instead of twice. Chunks to copy are
        // work that will end a receive, so they count too.
        let ended =
            if self.rendezvous.is_copying() { u64::MAX } else { self.base.requests.ended() };
        let mut busy = false;
        for at in 0..self.base.transport.begin_round() {
            busy |= self.drain(self.base.transport.ready(at), interest, Some(ended));
            if self.found.is_some() {
                break;
            }
        }
        if self.rendezvous.has_work() || self.rma.has_work() || self.active.has_backlog() {
            busy |= self.advance_parts(interest.handlers);
        }
        if !self.base.protocol.backlogged().is_empty() {
            busy |= self.flush();
        }
        self.base.events += u64::from(busy);
        busy
    }

    /// Hands a lane's frames to the protocol, up to one round's worth. It stores unexpected messages
    /// only while the count of requests that have ended is `stop_after`, if there is one.
    #[inline(always)]
    fn drain(&mut self, peer: PeerId, interest: Interest<'_>, stop_after: Option<u64>) -> bool {
        let mut left = (ROUND_FRAMES, ROUND_BYTES);
        while left.0 != 0 && left.1 != 0 {
            // The first message in a while is likely to be answered.
            let plain = match self.base.transport.peek(peer, left.0 == ROUND_FRAMES) {
                Ok(Some(frame)) => Header::decode_plain(frame)
                    .filter(|(label, _)| !label.is_active())
                    .map(|(_, it)| it.len()),
                Ok(None) => break,
                Err(corrupt) => return self.reject(peer, corrupt.into()),
            };
            let ended = self.base.requests.ended();
            let may_store = stop_after.is_none_or(|it| it == ended);
            let mut taken = (0, 0);
            if let Some(len) = plain {
                let may_store = may_store && interest.watch.is_none();
                let Base { transport, protocol, requests, .. } = &mut self.base;
                taken = match transport.ring(peer).filter(|_| len <= SHORT_PAYLOAD) {
                    Some(ring) => protocol.on_plain_frames(peer, ring, left, may_store, requests),
                    None => protocol.on_plain_frames(
                        peer,
                        &mut (transport, peer),
                        left,
                        may_store,
                        requests,
                    ),
                };
            }
            if taken.0 == 0 {
                let Some(frame) = self.take_frame(peer, interest, may_store) else { return true };
                taken = frame;
            }
            left = (left.0.saturating_sub(taken.0), left.1.saturating_sub(taken.1));
            // A look at the next line would delay the reply to the message just received.
            if self.base.requests.ended() != ended && !self.base.protocol.has_posted() {
                break;
            }
        }
        left.0 != ROUND_FRAMES
    }

    /// Takes one frame of any kind, and says what it counts as. `None` ends the lane's turn.
    #[inline(never)]
    fn take_frame(
        &mut self,
        peer: PeerId,
        interest: Interest<'_>,
        may_store: bool,
    ) -> Option<(usize, usize)> {
        let base = &mut self.base;
        let frame = base.transport.peek(peer, false).ok()??;
        let len = frame.len();
        if interest.handlers && self.active.add_lane_turn(peer, frame, &base.protocol) {
            return None;
        }
        let is_watched = |message: &Arrival| interest.watch.is_some_and(|it| it.accepts(message));
        let leave = |it: &Arrival| !it.label.is_active() && (!may_store || is_watched(it));
        let taken = match base.protocol.on_frame(peer, frame, leave, &mut base.requests) {
            Ok(Verdict::Consumed) => {
                base.transport.pop(peer);
                Ok(())
            }
            Ok(Verdict::Left(message)) => {
                self.found = Some(message).filter(is_watched);
                return None;
            }
            Ok(Verdict::OneSided) => self.rma.take_frame(base, peer),
            Err(violation) => Err(Loss::Corrupt(violation.0)),
        };
        taken.map_err(|loss| self.reject(peer, loss)).ok()?;
        if !(self.base.protocol.has_notices() && self.take_notices()) {
            return Some((1, len));
        }
        // A round stores fewer active messages than it handles, or a flood would never let the backlog
        // end. Once a long one has its room, the rest of it goes straight there.
        (!interest.handlers || !self.base.protocol.is_assembling(peer)).then_some((2, 2 * len))
    }

    #[inline(never)]
    fn advance_parts(&mut self, handlers: bool) -> bool {
        let mut busy = self.end_transfers();
        busy |= self.rendezvous.advance(&mut self.base);
        busy |= self.rma.advance_feeds(&mut self.base);
        busy | self.active.advance(&mut self.base, handlers)
    }

    /// Hands the outcomes of RDMA transfers to the parts that began them.
    pub(super) fn end_transfers(&mut self) -> bool {
        let mut any = false;
        while let Some((id, result)) =
            self.base.transport.rails_mut().and_then(|it| it.next_ended())
        {
            any = true;
            if !self.rendezvous.end_transfer(&mut self.base, id, result.is_ok()) {
                self.rma.end_transfer(&mut self.base, id, result);
            }
        }
        any
    }

    #[cold]
    pub(super) fn reject(&mut self, peer: PeerId, loss: Loss) -> bool {
        self.close(peer, loss, CloseReason::Failed);
        true
    }

    /// Says whether there were any.
    pub(super) fn handle_events(&mut self) -> bool {
        self.tick_owed |= self.base.in_handler;
        let before = self.base.events;
        while !self.base.in_handler
            && let Some(event) = self.base.transport.next_event()
        {
            let base = &mut self.base;
            base.events += 1;
            match event {
                Event::Opened(peer, terms, site) => {
                    base.admit(peer);
                    base.log.info(format_args!(
                        "peer {} is connected, {}",
                        peer.0,
                        base.planner.describe(site)
                    ));
                    base.protocol.open(peer, terms);
                    base.peers.open(peer, base.planner.route(site));
                }
                Event::Lost(peer, loss) => {
                    base.admit(peer);
                    // What it sent before it went is still delivered.
                    (0..MOST_LAST_FRAMES).find(|_| !self.drain(peer, NO_INTEREST, None));
                    self.close(peer, loss, CloseReason::Closed);
                }
            }
        }
        self.base.events != before
    }

    /// Starts whatever a call into the protocol has set off.
    #[inline(always)]
    pub(super) fn follow_up(&mut self) {
        if self.base.protocol.has_notices() {
            self.take_notices();
            // Invite the sender now: it can then copy while our caller is busy elsewhere.
            self.rendezvous.begin_fetches(&mut self.base);
        }
        self.flush_if_backlogged();
    }

    /// Hands the protocol's notices to the parts. Says whether one was of an active message.
    #[inline(never)]
    pub(super) fn take_notices(&mut self) -> bool {
        let (base, mut stored) = (&mut self.base, false);
        while let Some(notice) = base.protocol.next_notice() {
            match notice {
                Notice::Fetch(fetch) => self.rendezvous.push(fetch),
                Notice::Active(serial, message) => {
                    self.active.note_stored(serial, message);
                    stored = true;
                }
                Notice::Help(peer, op, invitation) => {
                    self.rendezvous.invited(peer, base.requests.id_of(op), invitation);
                }
                Notice::Expose(peer, op, len) => self.rendezvous.expose(base, peer, op, len),
                Notice::Unexpose(op) => self.rendezvous.unexpose(op),
                Notice::Keys(peer, ticket, keys) => {
                    self.rendezvous.on_keys(base, peer, ticket, &keys)
                }
                Notice::Streaming(peer, class) => {
                    if let Some(link) = base.peers.link_mut(peer) {
                        link.route.begin_eager(class, || base.transport.now());
                    }
                }
                Notice::Streamed(peer, class, len) => {
                    base.route_end(peer, class, Way::RING, len);
                    self.rendezvous.end_pull(peer, len);
                }
            }
        }
        stored
    }

    #[inline(always)]
    pub(super) fn flush_if_backlogged(&mut self) {
        if !self.base.protocol.backlogged().is_empty() {
            self.flush();
        }
    }

    /// Writes the frames that have been waiting. Says whether any went.
    #[inline(never)]
    pub(super) fn flush(&mut self) -> bool {
        let (base, mut any) = (&mut self.base, false);
        for at in (0..base.protocol.backlogged().len()).rev() {
            let peer = base.protocol.backlogged()[at];
            any |= self.rma.goes_first(peer) && self.rma.advance(base, peer);
            let mut transmit = Transmit {
                transport: &mut base.transport,
                requests: &mut base.requests,
                rendezvous: &self.rendezvous,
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
        }
        any
    }
}

impl Frames for Consumer {
    #[inline(always)]
    fn peek(&mut self) -> Option<&[u8]> {
        self.peek_line()
    }

    #[inline(always)]
    fn pop(&mut self) {
        self.pop();
    }
}

impl Frames for (&mut Transport, PeerId) {
    fn peek(&mut self) -> Option<&[u8]> {
        self.0.peek(self.1, false).ok()?
    }

    fn pop(&mut self) {
        self.0.pop(self.1);
    }
}

/// The protocol's way into one lane, for one round.
struct Transmit<'a> {
    transport: &'a mut Transport,
    requests: &'a mut Requests,
    rendezvous: &'a Rendezvous,
    peer: PeerId,
    written: usize,
    full: bool,
}

impl Host for Transmit<'_> {
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        self.requests.write(op, offset, bytes);
    }

    fn finish(&mut self, op: OpId, outcome: Outcome) {
        self.requests.finish(op, outcome);
    }
}

impl Sink for Transmit<'_> {
    fn transmit(&mut self, header: &Header, payload: Option<(OpId, Range<usize>)>) -> bool {
        if self.written >= ROUND_BYTES {
            return false;
        }
        let (head, peer) = (header.encode(), self.peer);
        let (sent, len) = match payload.map(|(op, range)| (self.requests.memory(op), range)) {
            Some((memory, range)) => {
                let pack = |room: &mut [u8]| memory.read(range.start, room);
                let sent = match memory.contiguous() {
                    Some(bytes) => self.transport.send(peer, &head, &bytes.bytes()[range.clone()]),
                    None => self.transport.send_with(peer, &head, range.len(), pack),
                };
                (sent, range.len())
            }
            None => {
                let keys = self.rendezvous.keys_for(self.transport, self.requests, peer, header);
                (self.transport.send(peer, &head, &keys), keys.len())
            }
        };
        self.full = !sent;
        self.written += if sent { head.bytes().len() + len } else { 0 };
        sent
    }
}
