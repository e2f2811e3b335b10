//! Sending: the choice between eager and rendezvous, and the queues behind a full lane.

use std::{collections::VecDeque, ops::Range};

use rustc_hash::FxHashMap;

use super::{
    Host, Notice, Outcome, Peer, Protocol, Sink, Terms,
    credit::{Allowance, OVERHEAD},
    message::{Advice, BufferKind, Class, EAGER_FLOOR, Label, OpId, PeerId, Region, Ticket},
    queued::{Outgoing, Queued},
    wire::{Control, Header, Invitation, Violation},
};

/// Bytes that are to follow in frames. The send ends with them, or else with its receipt.
#[derive(Debug)]
struct Stream {
    ticket: Ticket,
    rest: Range<usize>,
}

/// A send that waits for the receiver's answer.
#[derive(Debug)]
struct Waiting {
    ticket: Ticket,
    len: usize,
    withdrawing: bool,
    /// Its keys have been asked for.
    exposed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// Zero until the lane is open.
    frame_payload: usize,
    /// Overrides the floor and the receiver's advice.
    eager_limit: Option<usize>,
    /// The longest message that may be injected.
    inject_limit: usize,
    pub(super) allowance: Allowance,
    advice: Advice,
    /// See [`Terms::loans`].
    loans: bool,
    /// In `Protocol::backlogged`. Always so if the lane is open and anything waits for room in it.
    scheduled: bool,
    /// It is scheduled, or messages wait for credit. Either way none may be injected.
    is_behind: bool,
    /// The receiver has been asked for credit, and has sent none since.
    is_starved: bool,
    /// Goes first, so a ticket is always withdrawn before it is used again.
    pub(super) control: VecDeque<Control>,
    /// The rest of an eager message, which no other message may pass.
    eager_rest: Option<Stream>,
    queued: Queued,
    pulled: VecDeque<Stream>,
    /// New messages and pulled bytes take turns, so that neither starves the other.
    pulled_is_next: bool,
    waiting: FxHashMap<OpId, Waiting>,
    /// How often a message has had to wait, or be offered, for lack of credit.
    pub(super) throttled: u64,
}

impl Outbox {
    pub(super) fn open(&mut self, terms: Terms, eager_limit: Option<usize>) {
        self.inject_limit = eager_limit.unwrap_or(EAGER_FLOOR).min(terms.frame_payload);
        (self.frame_payload, self.eager_limit) = (terms.frame_payload, eager_limit);
        (self.allowance, self.loans) = (Allowance::new(terms.eager_budget), terms.loans);
    }

    pub(super) fn is_open(&self) -> bool {
        self.frame_payload != 0
    }

    /// Whether a message of this length may wait for credit. Both ends agree on it.
    pub(super) fn may_wait(&self, len: usize) -> bool {
        // The receiver keeps up to a batch of credit back, and that alone must not hold a message up.
        self.loans && len <= EAGER_FLOOR && len + OVERHEAD <= self.allowance.budget / 2
    }

    /// A synchronous send waits for its receive anyway, so it may as well be offered.
    #[inline]
    fn must_wait(&self, &Outgoing { len, synchronous, .. }: &Outgoing) -> bool {
        !self.allowance.covers(len)
            && !synchronous
            && self.may_wait(len)
            && self.eager_limit.is_none_or(|limit| len <= limit)
    }

    fn note_starved(&mut self) {
        self.is_starved = true;
        self.throttled += 1;
    }

    pub(super) fn into_ops(self) -> impl Iterator<Item = OpId> {
        let streams =
            self.eager_rest.into_iter().chain(self.pulled).map(|stream| stream.ticket.op());
        streams.chain(self.waiting.into_keys()).chain(self.queued.into_ops())
    }

    pub(super) fn awaits_peer(&self) -> bool {
        self.scheduled || !self.is_clear() || !self.waiting.is_empty()
    }

    /// Whether a new message could go without passing anything that it must follow.
    #[inline]
    fn is_clear(&self) -> bool {
        self.control.is_empty() && self.eager_rest.is_none() && self.queued.is_empty()
    }

    #[inline(always)]
    fn inject(&mut self, label: Label, len: usize, transmit: impl FnOnce(&Header) -> bool) -> bool {
        let sent = !self.is_behind
            && self.allowance.covers(len)
            && transmit(&Header::Eager { label, len, kind: BufferKind::Private, ack: None });
        if sent {
            self.allowance.spend(len);
        }
        sent
    }

    /// Writes frames until none is left that has credit. `None` if the sink is full first.
    fn flush(&mut self, sink: &mut impl Sink) -> Option<()> {
        while let Some(control) = self.control.front() {
            sink.transmit(&Header::Control(control.clone()), None).then_some(())?;
            self.control.pop_front();
        }
        let mut lacks_credit = false;
        while !(lacks_credit || self.is_clear()) || !self.pulled.is_empty() {
            if self.pulled_is_next {
                if let Some(stream) = self.pulled.front_mut()
                    && stream.advance(&Header::Data, self.frame_payload, sink)?
                {
                    self.pulled.pop_front().inspect(|stream| self.written(stream.ticket, sink));
                }
            } else if let Some(stream) = &mut self.eager_rest {
                if stream.advance(&Header::More, self.frame_payload, sink)? {
                    self.eager_rest.take().inspect(|stream| self.written(stream.ticket, sink));
                }
            } else if let Some(&send) = self.queued.front() {
                lacks_credit = self.must_wait(&send);
                if !lacks_credit {
                    self.begin(send, sink)?;
                    self.queued.pop_front();
                } else if !self.is_starved {
                    let request = Header::Control(Control::Starved(send.len));
                    sink.transmit(&request, None).then_some(())?;
                    self.note_starved();
                }
            }
            self.pulled_is_next = !(self.pulled_is_next || self.pulled.is_empty());
        }
        Some(())
    }

    /// Writes a message's first frame. `None` if the sink is full.
    fn begin(&mut self, send: Outgoing, sink: &mut impl Sink) -> Option<()> {
        let Outgoing { op, label, len, region, synchronous, confirmed } = send;
        let kind = region.kind();
        let small = match self.eager_limit {
            Some(limit) => len <= limit,
            None => len <= EAGER_FLOOR || self.advice.is_eager(Class::of(len, kind)),
        };
        // An answer must not arrive while the message is still being written.
        let eager =
            small && self.allowance.covers(len) && !(synchronous && len > self.frame_payload);
        // The answer to a synchronous eager message says more than a receipt would.
        let ticket = Ticket::new(op, confirmed && !(eager && synchronous));
        if !eager {
            sink.transmit(&Header::Offer { label, len, ticket, region }, None).then_some(())?;
            self.throttled += u64::from(small && !self.allowance.covers(len));
            self.await_answer(ticket, len);
            return Some(());
        }

        let first = len.min(self.frame_payload);
        let ack = (synchronous || confirmed).then_some(ticket);
        let header = Header::Eager { label, len, kind, ack };
        match ack {
            Some(_) => sink.transmit(&header, Some((op, 0..first))),
            None => sink.transmit_unanswered(&header, op, 0..first),
        }
        .then_some(())?;
        self.allowance.spend(len);
        if synchronous {
            self.await_answer(ticket, len);
        } else if first < len {
            self.eager_rest = Some(Stream { ticket, rest: first..len });
        } else {
            self.written(ticket, sink);
        }
        Some(())
    }

    /// The last byte of a send is in the lane.
    fn written(&mut self, ticket: Ticket, host: &mut impl Host) {
        if ticket.wants_receipt() {
            // With no length, it can be asked for no more bytes.
            self.await_answer(ticket, 0);
        } else {
            host.finish(ticket.op(), Outcome::Sent);
        }
    }

    fn await_answer(&mut self, ticket: Ticket, len: usize) {
        self.waiting
            .insert(ticket.op(), Waiting { ticket, len, withdrawing: false, exposed: false });
    }

    fn answered(&mut self, op: OpId, notices: &mut VecDeque<Notice>) -> Result<OpId, Violation> {
        if self.waiting.remove(&op).ok_or(UNKNOWN_SEND)?.exposed {
            notices.push_back(Notice::Unexpose(op));
        }
        Ok(op)
    }

    /// The send of which the receiver asks for `range`.
    fn asked(&mut self, ticket: Ticket, range: &Range<usize>) -> Result<&mut Waiting, Violation> {
        let send = self.waiting.get_mut(&ticket.op()).ok_or(UNKNOWN_SEND)?;
        let within = !range.is_empty() && range.end <= send.len;
        within.then_some(send).ok_or(Violation("a frame asks for bytes outside its message"))
    }
}

const UNKNOWN_SEND: Violation = Violation("a frame answers a message that was not sent");

impl Stream {
    /// Writes one frame, and says whether it was the last. `None` if the sink is full.
    fn advance(&mut self, header: &Header, most: usize, sink: &mut impl Sink) -> Option<bool> {
        let end = self.rest.end.min(self.rest.start + most);
        let (op, range) = (self.ticket.op(), self.rest.start..end);
        match self.ticket.wants_receipt() {
            true => sink.transmit(header, Some((op, range))),
            false => sink.transmit_unanswered(header, op, range),
        }
        .then_some(())?;
        self.rest.start = end;
        Some(self.rest.is_empty())
    }
}

impl Protocol {
    /// Sends a message as one frame with no operation, if it may go that way now. `transmit` is to
    /// write the header and all `len` bytes, or say false.
    #[inline(always)]
    pub(crate) fn inject(
        &mut self,
        peer: PeerId,
        label: Label,
        len: usize,
        transmit: impl FnOnce(&Header) -> bool,
    ) -> bool {
        let Peer { id, outbox, .. } = &mut self.peers[peer.index()];
        *id == peer && len <= outbox.inject_limit && outbox.inject(label, len, transmit)
    }

    /// The same for a caller that can only try again later. The eager limit does not apply to it, and the
    /// peer is told if it lacks credit.
    pub(crate) fn inject_or_ask(
        &mut self,
        peer: PeerId,
        label: Label,
        len: usize,
        transmit: impl FnOnce(&Header) -> bool,
    ) -> bool {
        let outbox = &mut self.peers[peer.index()].outbox;
        if len <= outbox.frame_payload && outbox.inject(label, len, transmit) {
            return true;
        }
        let lacks_credit = outbox.is_clear() && !outbox.allowance.covers(len);
        if lacks_credit && outbox.may_wait(len) && !outbox.is_starved {
            outbox.note_starved();
            outbox.control.push_back(Control::Starved(len));
            self.schedule(peer);
        }
        false
    }

    /// Whether only a lack of credit would keep a new message from being eager.
    pub(crate) fn lacks_credit(&self, peer: PeerId, len: usize) -> bool {
        let outbox = &self.peers[peer.index()].outbox;
        outbox.is_starved
            || (outbox.frame_payload != 0 && outbox.is_clear() && !outbox.allowance.covers(len))
    }

    /// Whether messages wait to begin, and the credit would run out within so many bytes of them.
    pub(crate) fn queue_lacks_credit(&self, peer: PeerId, bytes: usize) -> bool {
        let outbox = &self.peers[peer.index()].outbox;
        outbox.frame_payload != 0 && !outbox.is_clear() && !outbox.allowance.covers(bytes)
    }

    /// Whether `peer` has been asked for credit, and has sent none since.
    pub(crate) fn awaits_credit(&self, peer: PeerId) -> bool {
        self.peers[peer.index()].outbox.is_starved
    }

    pub(crate) fn awaits_any_credit(&self) -> bool {
        self.peers.iter().any(|state| state.outbox.is_starved)
    }

    /// Whether a send to `peer` waits for its receive.
    pub(crate) fn awaits_answer(&self, peer: PeerId) -> bool {
        !self.peers[peer.index()].outbox.waiting.is_empty()
    }

    /// Whether any peer has yet to be told that a message of its has been received.
    pub(crate) fn owes_receipts(&self) -> bool {
        let mut waiting =
            self.backlogged.iter().flat_map(|it| &self.peers[it.index()].outbox.control);
        waiting.any(|control| matches!(control, Control::Done(_)))
    }

    /// How often messages to `peer` have been held up for lack of credit.
    pub(crate) fn throttled(&self, peer: PeerId) -> u64 {
        self.peers[peer.index()].outbox.throttled
    }

    /// Queues a message to another worker, for [`flush`](Self::flush).
    pub(crate) fn send(&mut self, peer: PeerId, send: Outgoing, host: &mut impl Host) {
        let state = &mut self.peers[peer.index()];
        if state.is_lost_as(peer) {
            return host.finish(send.op, Outcome::Lost(peer));
        }
        state.outbox.queued.push_back(send);
        self.schedule(peer);
    }

    /// The sends to `peer` that have yet to begin, oldest first.
    pub(crate) fn queued(&self, peer: PeerId) -> impl Iterator<Item = OpId> {
        self.peers[peer.index()].outbox.queued.iter().map(|send| send.op)
    }

    /// Gives each of those a new region.
    pub(crate) fn readdress(&mut self, peer: PeerId, regions: Vec<Region>) {
        let sends = self.peers[peer.index()].outbox.queued.iter_mut();
        sends.zip(regions).for_each(|(send, region)| send.region = region);
    }

    /// Makes the send that has just been queued a confirmed one. One to this worker itself needs no receipt.
    pub(crate) fn ask_for_receipt(&mut self, peer: PeerId, op: OpId) {
        let newest = self.peers[peer.index()].outbox.queued.back_mut();
        newest.filter(|send| send.op == op).into_iter().for_each(|send| send.confirmed = true);
    }

    /// Sends a message to this worker itself. It is copied at once, whatever its length, since
    /// nobody else could make room for it. False if there is no memory to keep it in.
    #[must_use]
    pub(crate) fn send_to_self(
        &mut self,
        send: Outgoing,
        bytes: &[u8],
        host: &mut impl Host,
    ) -> bool {
        if self.peers[PeerId::OWN.index()].lost {
            host.finish(send.op, Outcome::Lost(PeerId::OWN));
            return true;
        }
        let ticket = send.synchronous.then_some(Ticket(send.op.0));
        if send.synchronous {
            self.peers[PeerId::OWN.index()].outbox.await_answer(Ticket(send.op.0), send.len);
        }
        let delivered = self.deliver_own(send.label, bytes, ticket, host);
        if !delivered {
            self.peers[PeerId::OWN.index()].outbox.waiting.remove(&send.op);
        } else if !send.synchronous {
            host.finish(send.op, Outcome::Sent);
        }
        delivered
    }

    /// Cancels a send, unless its bytes have begun to move. That may take the receiver's answer.
    pub(crate) fn cancel_send(&mut self, peer: PeerId, op: OpId, host: &mut impl Host) {
        let outbox = &mut self.peers[peer.index()].outbox;
        if let Some(send) = outbox.waiting.get_mut(&op) {
            if !std::mem::replace(&mut send.withdrawing, true) {
                let ticket = send.ticket;
                self.send_control(peer, Control::Withdraw(ticket), host);
            }
        } else if outbox.queued.remove(op).is_some() {
            host.finish(op, Outcome::Cancelled);
            // It may have been the one that lacked credit.
            outbox.is_starved &= !outbox.queued.is_empty();
            self.schedule(peer);
        }
    }

    /// The sink adds the keys themselves, as it writes the frame.
    pub(crate) fn send_keys(&mut self, peer: PeerId, op: OpId, host: &mut impl Host) {
        let waiting = self.peers[peer.index()].outbox.waiting.get(&op);
        let ticket = waiting.map_or(Ticket(op.0), |send| send.ticket);
        self.send_control(peer, Control::Keys(ticket), host);
    }

    pub(crate) fn advise(&mut self, peer: PeerId, advice: Advice, host: &mut impl Host) {
        self.send_control(peer, Control::Advice(advice), host);
    }

    /// The peers that have frames waiting for room in their lanes.
    #[inline]
    pub(crate) fn backlogged(&self) -> &[PeerId] {
        &self.backlogged
    }

    /// Whether frames for the peer are waiting, for room or for credit.
    pub(crate) fn is_backlogged(&self, peer: PeerId) -> bool {
        self.peers[peer.index()].outbox.is_behind
    }

    /// Writes what it can for the peer at `at` in [`backlogged`](Self::backlogged). If that is
    /// everything that has credit, the last peer in the list takes its place.
    pub(crate) fn flush(&mut self, at: usize, sink: &mut impl Sink) {
        let outbox = &mut self.peers[self.backlogged[at].index()].outbox;
        if outbox.flush(sink).is_some() {
            (outbox.scheduled, outbox.is_behind) = (false, !outbox.queued.is_empty());
            self.backlogged.swap_remove(at);
        }
    }

    /// Control frames need no credit, and wait for room as long as they must.
    #[cold]
    pub(super) fn send_control(&mut self, peer: PeerId, control: Control, host: &mut impl Host) {
        if self.peers[peer.index()].is_lost_as(peer) {
            return;
        }
        if peer == PeerId::OWN {
            let handled = self.on_control(peer, control, host);
            debug_assert_eq!(handled, Ok(()));
        } else {
            self.peers[peer.index()].outbox.control.push_back(control);
            self.schedule(peer);
        }
    }

    /// The most payload in one frame. Zero unless the lane is open.
    pub(crate) fn frame_payload(&self, peer: PeerId) -> usize {
        self.peers[peer.index()].outbox.frame_payload
    }

    /// Puts the peer in [`backlogged`](Self::backlogged), if its lane is open.
    pub(crate) fn schedule(&mut self, peer: PeerId) {
        let outbox = &mut self.peers[peer.index()].outbox;
        if outbox.frame_payload != 0 && !std::mem::replace(&mut outbox.scheduled, true) {
            outbox.is_behind = true;
            self.backlogged.push(peer);
        }
    }

    pub(super) fn on_answer(
        &mut self,
        peer: PeerId,
        ticket: Ticket,
        outcome: Outcome,
        host: &mut impl Host,
    ) -> Result<(), Violation> {
        let (outbox, op) = (&mut self.peers[peer.index()].outbox, ticket.op());
        let wanted = |send: &Waiting| !send.withdrawing;
        if outcome == Outcome::Cancelled && outbox.waiting.get(&op).is_some_and(wanted) {
            return Err(Violation("a frame withdraws a message that was not cancelled"));
        }
        host.finish(outbox.answered(op, &mut self.notices)?, outcome);
        Ok(())
    }

    pub(super) fn on_pull(
        &mut self,
        peer: PeerId,
        ticket: Ticket,
        range: Range<usize>,
    ) -> Result<(), Violation> {
        let outbox = &mut self.peers[peer.index()].outbox;
        let ticket = outbox.asked(ticket, &range)?.ticket;
        outbox.answered(ticket.op(), &mut self.notices)?;
        outbox.pulled.push_back(Stream { ticket, rest: range });
        self.schedule(peer);
        Ok(())
    }

    pub(super) fn on_help(
        &mut self,
        peer: PeerId,
        invitation: Invitation,
    ) -> Result<(), Violation> {
        self.peers[peer.index()].outbox.asked(invitation.ticket, &(0..invitation.len))?;
        self.notices.push_back(Notice::Help(peer, invitation.ticket.op(), invitation));
        Ok(())
    }

    pub(super) fn on_expose(
        &mut self,
        peer: PeerId,
        ticket: Ticket,
        len: usize,
    ) -> Result<(), Violation> {
        let send = self.peers[peer.index()].outbox.asked(ticket, &(0..len))?;
        if std::mem::replace(&mut send.exposed, true) {
            return Err(Violation("a frame asks for the same keys again"));
        }
        self.notices.push_back(Notice::Expose(peer, ticket.op(), len));
        Ok(())
    }

    pub(super) fn on_credit(&mut self, peer: PeerId, bytes: usize) -> Result<(), Violation> {
        let outbox = &mut self.peers[peer.index()].outbox;
        outbox.allowance.refund(bytes)?;
        outbox.is_starved = false;
        if !outbox.queued.is_empty() {
            self.schedule(peer);
        }
        Ok(())
    }

    pub(super) fn on_advice(&mut self, peer: PeerId, advice: Advice) {
        self.peers[peer.index()].outbox.advice = advice;
    }
}
