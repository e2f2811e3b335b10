//! One round of work: read the lanes, move bulk bytes, write what has been waiting. It never blocks.

use super::{
    base::{Base, ROUND_BYTES, ROUND_FRAMES},
    parts::Engine,
};
use crate::{
    error::Loss,
    protocol::{
        Arrival, Frames, Notice, Pattern, PeerId, Verdict,
        wire::{Header, SHORT_PAYLOAD},
    },
    route::Way,
    shm::{
        lane::CloseReason,
        ring::{Consumer, Lines},
    },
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

pub(super) const NO_INTEREST: Interest<'_> = Interest { handlers: false, watch: None };
/// Active messages stay in their lanes, and count as news.
pub(super) const HANDLERS: Interest<'_> = Interest { handlers: true, watch: None };

impl Engine {
    /// Says whether anything happened. The caller then asks whether it [`has_active`](Self::has_active).
    ///
    /// The lane is left as it is for once if receives are finding their messages there, nothing could need what
    /// lies behind those, and their sender has room. A message is then copied once instead of twice.
    #[inline]
    pub(crate) fn poll(&mut self, has_handlers: bool) -> bool {
        let attended = self.attend();
        if std::mem::take(&mut self.keeps_up)
            && !(has_handlers || self.base.requests.any_pending() || self.rma.is_in_use())
            && self.base.transport.can_wait()
        {
            return attended | self.flush_if_backlogged();
        }
        let busy = attended | self.round_inline(HANDLERS);
        if !busy {
            self.idle_polls = self.idle_polls.wrapping_add(1);
            if self.idle_polls == 0 {
                self.knock(false);
            }
        }
        busy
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
        (self.unattended_sends, self.idle_since_tick) = (0, 0);
        self.base.transport.tick();
        self.lending.trim(&self.base.protocol);
        self.queues.note_idle();
        self.stop_if_asked(None);
        let busy = self.handle_events() | self.look_at_strangers() | self.flush();
        self.reclaim();
        self.queues.is_lively = false;
        // A wait that never sleeps would not look.
        let busy = busy | (self.alarms.is_interruptible && self.is_woken());
        self.knock(false);
        busy | std::mem::take(&mut self.stood_in)
    }

    #[inline(never)]
    pub(super) fn round(&mut self, interest: Interest<'_>) -> bool {
        self.round_inline(interest)
    }

    /// For the loops from which a message's answer is only a few returns away.
    #[inline(always)]
    pub(super) fn round_inline(&mut self, interest: Interest<'_>) -> bool {
        if self.base.in_handler {
            return self.flush();
        }
        // First, since a task takes from the lanes what the round might leave there for its caller.
        let mut busy = self.has_tasks() && self.advance_tasks(interest.handlers);
        self.begin_round();
        // Once the caller has something to collect, its next receive is probably on its way, and a
        // message that waits for that in the lane is copied once instead of twice. Chunks to copy are
        // work that will end a receive, so they count too.
        let ended =
            if self.rendezvous.is_copying() { u64::MAX } else { self.base.requests.ended() };
        for at in 0..self.base.transport.begin_round() {
            busy |= self.serve(self.base.transport.ready(at), interest, ended);
            if self.found.is_some() {
                break;
            }
        }
        self.end_round(interest, busy)
    }

    /// A round that runs no `pack` or `unpack`. Each lane stops at the first frame that would need one.
    pub(super) fn round_without_packing(&mut self) -> bool {
        self.begin_round();
        let mut busy = false;
        for at in 0..self.base.transport.begin_round() {
            let peer = self.base.transport.ready(at);
            let mut take =
                || !self.would_unpack(peer) && self.take_frame(peer, NO_INTEREST, true).is_some();
            busy |= (0..ROUND_FRAMES).take_while(|_| take()).count() != 0;
        }
        self.end_round(NO_INTEREST, busy)
    }

    fn would_unpack(&mut self, peer: PeerId) -> bool {
        let Base { transport, protocol, requests, .. } = &mut self.base;
        let frame = transport.peek(peer, false).ok().flatten();
        let receive = frame.and_then(|frame| protocol.filled_by(peer, frame));
        receive.is_some_and(|op| requests.memory(op).contiguous().is_none())
    }

    #[inline(always)]
    fn begin_round(&mut self) {
        (self.found, self.unpolled, self.keeps_up) = (None, 0, false);
        self.active.clear_turns();
    }

    #[inline(always)]
    pub(super) fn has_part_work(&self) -> bool {
        self.rendezvous.has_work()
            | self.rma.has_work()
            | self.active.has_backlog()
            | !self.closings.is_empty()
    }

    /// Does the work that does not come from a lane.
    #[inline(always)]
    fn end_round(&mut self, interest: Interest<'_>, mut busy: bool) -> bool {
        if self.has_part_work() {
            busy |= self.advance_parts(interest.handlers);
        }
        if !self.base.protocol.starved().is_empty() {
            busy |= self.consider_loans(interest, false);
        }
        busy |= self.flush_if_backlogged();
        self.base.events += u64::from(busy);
        busy
    }

    /// Gives a lane its turn. The first message in a while is likely to be answered, and the line for the
    /// answer stays ours for only some tens of nanoseconds, so no loop is set up for that message.
    #[inline(always)]
    fn serve(&mut self, peer: PeerId, interest: Interest<'_>, ended: u64) -> bool {
        let Base { transport, protocol, requests, .. } = &mut self.base;
        let frame = match transport.peek(peer, true) {
            Ok(Some(frame)) => frame,
            Ok(None) => return false,
            Err(corrupt) => return self.reject(peer, corrupt.into()),
        };
        if let Some((message, payload)) = protocol.plain(peer, frame) {
            if protocol.deliver_in_order(message, payload, requests) {
                transport.pop(peer);
                // A look at the next line would delay the answer too.
                if !protocol.has_posted() {
                    return true;
                }
            } else if interest.handlers && self.active.add_lane_turn(&message) {
                return true;
            }
        }
        self.drain(peer, interest, Some(ended));
        true
    }

    /// Hands a lane's frames to the protocol, up to one round's worth. It stores unexpected messages
    /// only while the count of requests that have ended is `stop_after`, if there is one.
    #[inline(never)]
    fn drain(&mut self, peer: PeerId, interest: Interest<'_>, stop_after: Option<u64>) -> bool {
        let mut left = (ROUND_FRAMES, ROUND_BYTES);
        while left.0 != 0 && left.1 != 0 {
            let plain = match self.base.transport.peek(peer, false) {
                Ok(Some(frame)) => Header::decode_plain(frame).map(|(_, it)| it.len()),
                Ok(None) => break,
                Err(corrupt) => return self.reject(peer, corrupt.into()),
            };
            let ended = self.base.requests.ended();
            let may_store = stop_after.is_none_or(|it| it == ended);
            let stores = may_store && interest.watch.is_none();
            let mut taken = plain.map_or((0, 0), |len| self.take_run(peer, len, left, stores));
            if taken.0 == 0 {
                let Some(frame) = self.take_frame(peer, interest, may_store) else { return true };
                taken = frame;
            }
            left = (left.0.saturating_sub(taken.0), left.1.saturating_sub(taken.1));
            if self.base.requests.ended() != ended && !self.base.protocol.has_posted() {
                break;
            }
        }
        left.0 != ROUND_FRAMES
    }

    /// Takes a run of plain messages, of which the first has `len` bytes.
    #[inline(always)]
    fn take_run(
        &mut self,
        peer: PeerId,
        len: usize,
        most: (usize, usize),
        may_store: bool,
    ) -> (usize, usize) {
        let Base { transport, protocol, requests, .. } = &mut self.base;
        let (is_short, mut taken) = (len <= SHORT_PAYLOAD, (0, 0));
        if protocol.has_posted() {
            taken = match transport.ring(peer) {
                Some(ring) if is_short => {
                    protocol.deliver_run(peer, move || ring.lines(), most, requests)
                }
                Some(ring) => protocol.deliver_run(peer, move || ring, most, requests),
                None => protocol.deliver_run(peer, || (&mut *transport, peer), most, requests),
            };
        }
        if taken.0 != 0 || !may_store {
            return taken;
        }
        match transport.ring(peer) {
            Some(ring) if is_short => protocol.store_run(peer, move || ring.lines(), most),
            Some(ring) => protocol.store_run(peer, move || ring, most),
            None => protocol.store_run(peer, || (transport, peer), most),
        }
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
        let plain = base.protocol.plain(peer, frame).filter(|_| interest.handlers);
        if plain.is_some_and(|(message, _)| self.active.add_lane_turn(&message)) {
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
        if self.base.protocol.is_flooding(peer) {
            self.close(peer, Loss::overrun(), CloseReason::Overrun);
            return None;
        }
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
        busy |= !self.closings.is_empty() && self.advance_closings();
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
        self.base.requests.pass_on_postponed();
        while let Some(event) = self.next_event() {
            let base = &mut self.base;
            base.events += 1;
            match event {
                Event::Called => base.requests.wakers.append(&mut self.awaiting_clients),
                // It may have been closed since.
                Event::Opened(peer, ..) | Event::Lost(peer, _)
                    if base.transport.roster().has_ended(peer) => {}
                Event::Opened(peer, terms, site) => {
                    base.admit(peer);
                    base.readdress(peer);
                    base.log.info(format_args!(
                        "peer {} is connected, {}",
                        peer.0,
                        base.planner.describe(site)
                    ));
                    base.protocol.open(peer, terms);
                    base.peers.open(peer, base.planner.route(site));
                    if !terms.is_trusted {
                        self.watch_stranger(peer);
                    }
                }
                Event::Lost(peer, loss) => {
                    base.admit(peer);
                    self.found.take_if(|message| message.source == peer);
                    // What it sent before it went is still delivered.
                    (0..MOST_LAST_FRAMES).find(|_| !self.drain(peer, NO_INTEREST, None));
                    self.close(peer, loss, CloseReason::Closed);
                }
            }
        }
        self.tell_service();
        self.base.events != before
    }

    /// A lost peer's last frames may need an `unpack`, so its loss waits until that may run.
    fn next_event(&mut self) -> Option<Event> {
        (!self.base.in_handler).then_some(())?;
        if !self.base.requests.bars_packing {
            return self.postponed.pop_front().or_else(|| self.base.transport.next_event());
        }
        loop {
            match self.base.transport.next_event()? {
                lost @ Event::Lost(..) => self.postponed.push_back(lost),
                opened => return Some(opened),
            }
            self.base.events += 1;
        }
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
                Notice::Fetch(fetch) => {
                    base.describe(base.requests.id_of(fetch.op), fetch.arrival);
                    self.rendezvous.push(fetch);
                }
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
}

impl Frames for Lines<'_> {
    #[inline(always)]
    fn peek(&mut self) -> Option<&[u8]> {
        Lines::peek(self)
    }

    #[inline(always)]
    fn pop(&mut self) {
        self.pop();
    }
}

impl Frames for &mut Consumer {
    #[inline(always)]
    fn peek(&mut self) -> Option<&[u8]> {
        self.peek_in_batch()
    }

    #[inline(always)]
    fn pop(&mut self) {
        Consumer::pop(self);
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
