//! Posting and cancelling messages. None of it blocks.
//!
//! A send goes straight into its lane if it can. A receive takes the oldest stored message that it
//! accepts, or else the one at the front of the lane. What cannot end now gets a request.

use super::{
    active::Outbound,
    base::{Base, ROUND_BYTES},
    deferred::Kept,
    memory::Memory,
    parts::Engine,
    queues::Cue,
    refusal::Refusal,
    requests::{RequestId, Role},
};
use crate::protocol::{
    Arrival, Channel, EAGER_CEILING, EAGER_FLOOR, Label, Pattern, PeerId, Receive, Serial, Source,
    wire::SHORT_PAYLOAD,
};

/// How far an operation got when it was posted.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub(crate) enum Posted {
    /// It has succeeded, and needs no request.
    Done(Arrival),
    /// Its request may have ended too.
    Pending(RequestId),
}

/// What a send's caller is told of it.
#[inline(always)]
fn sent(label: Label, len: usize) -> Arrival {
    Arrival { source: PeerId::OWN, label, len }
}

/// Copies a message to a receive that accepts all of it, and says whether this one does.
#[inline(always)]
fn fill(pattern: &Pattern, memory: &Memory, message: &Arrival, bytes: &[u8]) -> bool {
    if !pattern.accepts(message) || bytes.len() > memory.len() {
        return false;
    }
    memory.write(0, bytes);
    true
}

impl Engine {
    /// The caller calls [`prepare_send`](Self::prepare_send) before it checks the peer, so that nothing comes
    /// between that check and the peer's use.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        to: PeerId,
        label: Label,
        synchronous: bool,
        memory: Memory,
    ) -> Result<Posted, Refusal> {
        if !synchronous && let Some(posted) = self.send_line(to, label, memory) {
            return Ok(posted);
        }
        let request =
            self.send_any(to, (label.context, label.tag), label.data, synchronous, &memory)?;
        Ok(request.map_or(Posted::Done(sent(label, memory.len())), Posted::Pending))
    }

    /// What [`send`](Self::send) tries first, which is all that a message of
    /// one line takes. After `None` nothing has been sent.
    #[inline(always)]
    pub(crate) fn send_line(&mut self, to: PeerId, label: Label, memory: Memory) -> Option<Posted> {
        self.base.inject_line(to, label, memory).then_some(Posted::Done(sent(label, memory.len())))
    }

    /// `None` if the message has left. The label comes in registers, and no [`Posted`] goes back, so that
    /// the caller need not keep either in memory.
    #[inline(never)]
    fn send_any(
        &mut self,
        to: PeerId,
        (context, tag): (u64, u64),
        data: u64,
        synchronous: bool,
        memory: &Memory,
    ) -> Result<Option<RequestId>, Refusal> {
        let label = Label { context, tag, data };
        if !synchronous && self.base.inject(to, label, memory) {
            return Ok(None);
        }
        let queue =
            move |engine: &mut Self| engine.base.queue_send(to, label, synchronous, *memory);
        self.queue(to, memory.len(), queue).map(Some)
    }

    /// Like [`send`](Self::send), but the memory is free at once: a request keeps a copy.
    #[inline(always)]
    pub(crate) fn send_copy(
        &mut self,
        to: PeerId,
        label: Label,
        synchronous: bool,
        memory: Memory,
    ) -> Result<RequestId, Refusal> {
        let queue = move |it: &mut Self| it.base.queue_copy(to, label, synchronous, (memory, &[]));
        self.queue(to, memory.len(), queue)
    }

    /// Like [`send`](Self::send), but it ends only once the peer's worker has all of the message, in a
    /// receive's buffer or its own. With `copy`, the memory is free at once.
    pub(crate) fn send_confirmed(
        &mut self,
        to: PeerId,
        label: Label,
        synchronous: bool,
        memory: Memory,
        copy: bool,
    ) -> Result<RequestId, Refusal> {
        self.prepare_send();
        self.queue(to, memory.len(), move |Self { base, .. }| {
            let id = match copy {
                true => base.queue_copy(to, label, synchronous, (memory, &[])),
                false => base.queue_send(to, label, synchronous, memory),
            }?;
            base.protocol.ask_for_receipt(to, id.op());
            Ok(id)
        })
    }

    /// Writes a message straight into the lane, or says false and does nothing.
    #[inline(always)]
    pub(crate) fn inject(&mut self, to: PeerId, label: Label, memory: Memory) -> bool {
        self.prepare_send();
        self.base.inject_line(to, label, memory) || self.base.inject(to, label, &memory)
    }

    /// The same, with `write` making the message in the lane. It is called only on success. Nothing else
    /// in it can unwind, so it leaves [`prepare_send`](Self::prepare_send) to its caller.
    #[inline(always)]
    pub(crate) fn inject_with(
        &mut self,
        to: PeerId,
        label: Label,
        len: usize,
        write: impl FnMut(&mut [u8]),
    ) -> bool {
        self.base.inject_with(to, label, len, write)
    }

    /// For a message that [`inject`](Self::inject) has refused, and whose caller may make no further call, so
    /// that it must not be left here. It gives back a request that has ended, which may be in an error.
    #[inline(never)]
    pub(crate) fn inject_or_refuse(
        &mut self,
        to: PeerId,
        label: Label,
        memory: Memory,
    ) -> Result<Option<RequestId>, Refusal> {
        let len = memory.len();
        self.dial(to);
        self.seek_credit(to, len);
        if to == PeerId::OWN || self.loss(to).is_some() {
            return self.send_copy(to, label, false, memory).map(Some);
        }
        let Base { protocol, transport, .. } = &mut self.base;
        let is_sent = protocol.inject_or_ask(to, label, len, |header| {
            transport.send_with(to, &header.encode(), len, |room| memory.read(0, room))
        });
        self.flush_if_backlogged();
        is_sent.then_some(None).ok_or(Refusal::WouldBlock)
    }

    /// Starts `send`, which copies its message, unless the last such to this peer has yet to leave.
    /// The end of that one is news, so a caller that is refused may sleep.
    #[inline(never)]
    pub(crate) fn send_one_copy(
        &mut self,
        to: PeerId,
        send: impl FnOnce(&mut Self) -> Result<RequestId, Refusal>,
    ) -> Result<Option<RequestId>, Refusal> {
        let last = self.base.peers.copied_sends.get(&to).copied();
        if let Some(last) = last.filter(|&last| self.is_pending(last)) {
            self.poll_without_handlers();
            (!self.is_pending(last)).then_some(()).ok_or(Refusal::WouldBlock)?;
        }
        let id = send(self)?;
        self.base.peers.copied_sends.insert(to, id);
        Ok(self.detach_if_pending(id))
    }

    /// The header is copied.
    #[inline(always)]
    pub(crate) fn send_active(
        &mut self,
        to: PeerId,
        id: u16,
        header: &[u8],
        payload: Memory,
    ) -> Result<Posted, Refusal> {
        let message = Outbound::request(to, id, header, payload);
        if self.inject_active(message) {
            return Ok(Posted::Done(message.sent()));
        }
        self.queue_active(message, false).map(Posted::Pending)
    }

    #[inline(always)]
    pub(crate) fn inject_active(&mut self, message: Outbound) -> bool {
        self.prepare_send();
        message.inject(&mut self.base)
    }

    /// With `copy`, the payload is free at once.
    #[inline(never)]
    pub(crate) fn queue_active(
        &mut self,
        message: Outbound,
        copy: bool,
    ) -> Result<RequestId, Refusal> {
        let len = message.header.len().saturating_add(message.payload.len());
        let queue = |engine: &mut Self| engine.active.queue(&mut engine.base, message, copy);
        self.queue(message.to, len, queue).inspect(|&id| self.base.describe(id, message.sent()))
    }

    /// Answers an active message. The payload is copied, unless `owner` keeps it.
    #[inline]
    pub(crate) fn reply(
        &mut self,
        to: PeerId,
        id: u16,
        header: &[u8],
        payload: Memory,
        owner: Option<Kept>,
    ) -> Result<(), Refusal> {
        let message = Outbound { to, channel: Channel::Reply, id, word: 0, header, payload };
        let result = self.active.reply(&mut self.base, message, owner);
        self.follow_up();
        result
    }

    #[inline(always)]
    pub(crate) fn receive(&mut self, pattern: Pattern, memory: Memory) -> Result<Posted, Refusal> {
        if let Some(posted) = self.receive_in_order(pattern, memory) {
            return Ok(posted);
        }
        self.receive_any(pattern.source, pattern.context, (pattern.tag, pattern.mask), &memory)
    }

    /// The first step of [`receive`](Self::receive): it takes the oldest stored message. With none stored,
    /// it takes the front of the lane, or is posted. After `None` nothing has been posted.
    #[inline(always)]
    pub(crate) fn receive_in_order(&mut self, pattern: Pattern, memory: Memory) -> Option<Posted> {
        self.found = None;
        let Base { protocol, requests, .. } = &mut self.base;
        (!protocol.has_listed()).then_some(())?;
        let message = if protocol.has_recent() {
            protocol.take_recent(
                requests,
                #[inline(always)]
                |message, bytes| fill(&pattern, &memory, message, bytes),
            )?
        } else if let Some(message) = self.receive_line(pattern, memory) {
            message
        } else {
            let is_dialled = pattern.source.peer().is_none_or(|it| self.base.peers.is_dialled(it));
            let must_wait = self.base.protocol.has_posted() || memory.len() <= SHORT_PAYLOAD;
            (is_dialled && must_wait && self.base.requests.has_free_slot()).then_some(())?;
            return Some(Posted::Pending(self.post_receive(pattern, memory)));
        };
        self.keeps_up = true;
        self.flush_if_backlogged();
        Some(Posted::Done(message))
    }

    /// Takes the [`front`](Self::front) message, if it is one line of a ring.
    #[inline(always)]
    fn receive_line(&mut self, pattern: Pattern, memory: Memory) -> Option<Arrival> {
        let peer = self.front_peer(&pattern)?;
        let Base { transport, protocol, requests, .. } = &mut self.base;
        let mut lines = transport.ring(peer)?.lines();
        let (message, bytes) = protocol.plain(peer, lines.peek()?)?;
        fill(&pattern, &memory, &message, bytes).then_some(())?;
        lines.pop();
        drop(lines);
        protocol.pass(peer, message.len, requests);
        Some(message)
    }

    /// For a receive that has to search the stored messages, dial, grow the pool, or look at a long frame.
    #[inline(never)]
    fn receive_any(
        &mut self,
        source: Source,
        context: u64,
        (tag, mask): (u64, u64),
        memory: &Memory,
    ) -> Result<Posted, Refusal> {
        let pattern = Pattern { source, context, tag, mask };
        self.base.requests.check_room()?;
        // This dials the source, since only an open link can tell us that it has died.
        if let Some((serial, _)) = self.probe(&pattern) {
            let Base { protocol, requests, .. } = &mut self.base;
            let read = |message: &Arrival, bytes: &[u8]| fill(&pattern, memory, message, bytes);
            let Some(message) = protocol.take_plain(serial, requests, read) else {
                return self.receive_stored(serial, *memory).map(Posted::Pending);
            };
            self.flush_if_backlogged();
            return Ok(Posted::Done(message));
        }
        let front = self.front(&pattern).filter(|(it, bytes)| fill(&pattern, memory, it, bytes));
        let Some((message, _)) = front else {
            return Ok(Posted::Pending(self.post_receive(pattern, *memory)));
        };
        self.base.transport.pop(message.source);
        self.base.protocol.pass(message.source, message.len, &mut self.base.requests);
        self.flush_if_backlogged();
        Ok(Posted::Done(message))
    }

    #[inline(always)]
    fn post_receive(&mut self, pattern: Pattern, memory: Memory) -> RequestId {
        let id = self.base.requests.start(memory, Role::Receive, pattern.source);
        let receive = Receive { op: id.op(), capacity: memory.len() };
        self.base.protocol.post(pattern, receive, &mut self.base.requests);
        id
    }

    /// Receives the message that `probe` has found, or that has been claimed.
    #[inline(never)]
    pub(crate) fn receive_stored(
        &mut self,
        serial: Serial,
        memory: Memory,
    ) -> Result<RequestId, Refusal> {
        self.base.requests.check_room()?;
        let source = self.stored(serial)?.source;
        let id = self.base.requests.start(memory, Role::Receive, source);
        let receive = Receive { op: id.op(), capacity: memory.len() };
        match self.base.protocol.take_returned(serial) {
            Some(returned) => self.bequeath(returned, receive.op),
            None => self.base.protocol.receive_stored(serial, receive, &mut self.base.requests),
        }
        self.follow_up();
        Ok(id)
    }

    /// The stored message that a receive would get now. It makes no progress.
    #[inline(always)]
    pub(crate) fn probe(&mut self, pattern: &Pattern) -> Option<(Serial, Arrival)> {
        self.keeps_up = false;
        pattern.source.peer().into_iter().for_each(|peer| self.dial(peer));
        self.base.protocol.probe(pattern)
    }

    /// What a receive would get, if that is the oldest stored message and a short one. It stays unlisted.
    #[inline(always)]
    pub(crate) fn peek_recent(&self, pattern: &Pattern) -> Option<Arrival> {
        self.base.protocol.oldest_recent().filter(|message| pattern.accepts(message))
    }

    /// The same as [`probe`](Self::probe) for a caller that waits for such a message, and so needs whatever lies before it to be taken in.
    #[inline]
    pub(crate) fn seek(&mut self, pattern: &Pattern) -> Option<(Serial, Arrival)> {
        let found = self.probe(pattern);
        if found.is_none() {
            self.look_for(pattern.source);
        }
        found
    }

    pub(crate) fn stored(&mut self, serial: Serial) -> Result<Arrival, Refusal> {
        self.base.protocol.stored(serial).ok_or(Refusal::StaleClaim)
    }

    /// Keeps a stored message from every receive but one that names it.
    pub(crate) fn claim(&mut self, serial: Serial) {
        self.base.protocol.claim(serial);
    }

    /// Receives a stored message into nothing.
    pub(crate) fn discard(&mut self, serial: Serial) {
        self.receive_stored(serial, Memory::EMPTY)
            .into_iter()
            .for_each(|id| self.base.requests.detach(id));
    }

    /// Asks for an operation to end early. It still has to end, one way or the other.
    pub(crate) fn cancel(&mut self, id: RequestId) {
        let base = &mut self.base;
        match base.requests.pending(id).map(|request| (request.role, request.peer.peer())) {
            Some((Role::Send, Some(to))) => {
                base.protocol.cancel_send(to, id.op(), &mut base.requests)
            }
            Some((Role::Access, Some(peer))) => self.rma.cancel(base, peer, id.op()),
            Some((Role::Close, _)) => {}
            Some((Role::Task, _)) => self.queues.cue(id, Cue::Cancel),
            Some(_) => _ = base.protocol.cancel_receive(id.op(), &mut base.requests),
            None => {}
        }
        self.follow_up();
    }

    /// The whole short message at the front of its lane, if a new receive with this pattern is the
    /// first in line for it.
    #[inline(always)]
    pub(super) fn front(&mut self, pattern: &Pattern) -> Option<(Arrival, &[u8])> {
        let peer = self.front_peer(pattern)?;
        let frame = self.base.transport.peek(peer, false).ok()??;
        self.base.protocol.plain(peer, frame).filter(|(message, _)| pattern.accepts(message))
    }

    #[inline(always)]
    fn front_peer(&mut self, pattern: &Pattern) -> Option<PeerId> {
        let base = &mut self.base;
        if base.protocol.has_posted() || base.in_handler {
            return None;
        }
        // A caller that never has to wait would never poll, and so serve no other peer.
        self.unpolled = self.unpolled.checked_add(1)?;
        match pattern.source.peer() {
            Some(peer) => base.protocol.knows(peer).then_some(peer),
            None => base.transport.only_busy_peer(),
        }
    }

    #[inline(always)]
    pub(crate) fn dial(&mut self, peer: PeerId) {
        if !self.base.peers.is_dialled(peer) {
            self.dial_first(peer);
        }
    }

    #[cold]
    fn dial_first(&mut self, peer: PeerId) {
        if self.knows(peer) {
            self.base.peers.set_dialled(peer);
            self.base.transport.dial(peer);
            self.handle_events();
        }
    }

    /// Looks for lost peers, if it is time to.
    #[inline(always)]
    pub(crate) fn prepare_send(&mut self) {
        let is_due;
        (self.unattended_sends, is_due) = self.unattended_sends.overflowing_sub(1);
        if is_due {
            self.attend_for_send();
        }
    }

    #[cold]
    fn attend_for_send(&mut self) {
        let is_due;
        (is_due, self.unattended_sends) = self.base.transport.tick_due_for_send();
        if is_due {
            self.tick();
        }
    }

    /// Has `queue` queue a message of `len` bytes, and writes what the lane takes.
    #[inline(never)]
    fn queue(
        &mut self,
        to: PeerId,
        len: usize,
        queue: impl FnOnce(&mut Self) -> Result<RequestId, Refusal>,
    ) -> Result<RequestId, Refusal> {
        self.base.requests.check_room()?;
        self.dial(to);
        self.seek_credit(to, len);
        let request = queue(self);
        self.follow_up();
        request
    }

    /// A sender that never waits never polls, and its credit may be lying in the lane.
    fn seek_credit(&mut self, to: PeerId, len: usize) {
        if len > EAGER_CEILING {
            return;
        }
        let protocol = &self.base.protocol;
        // A long message does not wait for credit. It is offered, and those behind it then arrive before its bytes.
        let is_at_risk = len > EAGER_FLOOR && protocol.queue_lacks_credit(to, ROUND_BYTES + len);
        if is_at_risk || protocol.lacks_credit(to, len) {
            self.poll_without_handlers();
        }
    }
}
