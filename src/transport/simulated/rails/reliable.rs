//! The RC transport: sequence numbers, acknowledgements, retries and flushes.
//!
//! A queue pair's timer runs only once a packet has really been lost, so that a healthy run has no
//! timers at all.

use std::{collections::VecDeque, time::Duration};

use super::{Attempt, Body, Cards, Command, End, Entry, Packet, PairId, Timer, pins::Use};
use crate::rdma::{
    atomics::CardAtomic,
    nic::{Fault, RETRY_SPAN, Span, Work},
};

/// The first try, and three more.
const TRIES: u32 = 4;
const RNR_WAIT: Duration = Duration::from_micros(80);
const SEQUENCES: u32 = 1 << 24;
pub(super) const FLUSHED: Fault = Fault::Link("Work Request Flushed Error");

#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) id: u64,
    pub(super) signal: bool,
    pub(super) work: Work,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Peer {
    pub(super) end: End,
    pub(super) lid: u16,
    pub(super) number: u32,
    pub(super) reads: u8,
}

#[derive(Debug, Default)]
pub(super) struct Pair {
    pub(super) id: PairId,
    pub(super) peer: Option<Peer>,
    pub(super) failed: bool,
    /// It sends no request, and its timer never runs. It still answers its peer.
    stuck: bool,
    /// Unacknowledged. The first has the sequence number `oldest`.
    pub(super) queue: VecDeque<Request>,
    /// Its share of [`Queues::requests`](super::Queues).
    pub(super) requests: usize,
    /// Finished unsignalled requests that no completion has covered yet.
    unreported: usize,
    oldest: u32,
    expected: u32,
    round: u32,
    /// It will send its queue again, so there is no use in sending more.
    waiting: bool,
    /// Rounds lost since the last answer.
    losses: u32,
    /// The last atomics' sequence numbers and old values, with which their duplicates are answered.
    answers: VecDeque<(u32, u64)>,
}

impl Pair {
    pub(super) fn new(id: PairId) -> Self {
        Self { id, ..Self::default() }
    }

    pub(super) fn connect(&mut self, peer: Peer, first: u32) {
        (self.peer, self.oldest, self.expected) =
            (Some(peer), first % SEQUENCES, first % SEQUENCES);
    }

    /// The packet for the request `at` this place in the queue.
    pub(super) fn packet(&self, at: usize) -> Option<Packet> {
        let (peer, work) =
            (self.peer.filter(|_| !self.waiting && !self.stuck)?, self.queue.get(at)?.work);
        let sequence = (self.oldest + at as u32) % SEQUENCES;
        let body = Body::Request(
            Attempt { pair: self.id, round: self.round, sequence, work },
            peer.number,
        );
        let len = source(work).map_or(0, |span| span.len as usize);
        Some(Packet {
            from: self.id.end,
            to: peer.end,
            len,
            lid: peer.lid,
            body,
            bytes: Vec::new(),
        })
    }

    /// Where the attempt's request is in the queue, if it is not over.
    fn place(&self, attempt: Attempt) -> Option<usize> {
        Some(ahead(attempt.sequence, self.oldest) as usize).filter(|&at| at < self.queue.len())
    }
}

fn ahead(sequence: u32, of: u32) -> u32 {
    sequence.wrapping_sub(of) % SEQUENCES
}

fn source(work: Work) -> Option<Span> {
    local(work).filter(|_| !is_answered(work))
}

/// Whether its acknowledgement brings bytes.
pub(super) fn is_answered(work: Work) -> bool {
    matches!(work, Work::Read(..) | Work::Atomic(..))
}

pub(super) fn local(work: Work) -> Option<Span> {
    match work {
        Work::Frame(span, _)
        | Work::Read(span, _)
        | Work::Write(span, _)
        | Work::Atomic(span, ..) => Some(span),
        Work::Probe => None,
    }
}

impl Cards {
    /// The packet is about to leave its card. False if it never will.
    pub(crate) fn load(&mut self, packet: &mut Packet) -> bool {
        match packet.body {
            Body::Datagram => {
                let gone = self.ranks[packet.from.rank].gone;
                if !gone {
                    self.complete(packet.from, Entry::DatagramSent);
                }
                !gone
            }
            Body::Request(attempt, _) => {
                let pair = self.working(attempt.pair).filter(|pair| !pair.stuck);
                let wanted = pair.and_then(|pair| pair.place(attempt)).is_some();
                if let Some(span) = source(attempt.work).filter(|_| wanted) {
                    packet.bytes =
                        self.pins.read(packet.from, span, Use::OwnRead).unwrap_or_default();
                }
                wanted
            }
            Body::Ack(attempt @ Attempt { work: Work::Read(_, span), .. }, by) => {
                if self.working(by).is_none() {
                    self.lose(packet);
                    return false;
                }
                match self.pins.read(by.end, span, Use::PeerRead) {
                    Some(bytes) => packet.bytes = bytes,
                    None => packet.body = self.refuse(by, attempt),
                }
                true
            }
            // The card has sent it before software could know of the request.
            Body::Ack(..) | Body::Nak(_) => true,
        }
    }

    /// Makes the queue pair that sends this request stick, as Soft-RoCE's do when a retransmission
    /// leaves them with no timer running.
    pub(crate) fn stick(&mut self, packet: &Packet) {
        if let Body::Request(attempt, _) = packet.body
            && let Some(pair) = self.working(attempt.pair)
        {
            pair.stuck = true;
        }
    }

    /// The packet has not arrived, or was not answered.
    pub(crate) fn lose(&mut self, packet: &Packet) {
        self.pins.end_atomic(packet.from.rank);
        let (Body::Request(attempt, _) | Body::Ack(attempt, _) | Body::Nak(attempt)) = packet.body
        else {
            return;
        };
        if let Some(pair) = self.working(attempt.pair)
            && pair.round == attempt.round
            && !std::mem::replace(&mut pair.waiting, true)
        {
            pair.losses += 1;
            let timer = Timer { pair: attempt.pair, round: attempt.round };
            self.commands.push(Command::Timer(RETRY_SPAN / TRIES, timer));
        }
    }

    pub(crate) fn deliver(&mut self, packet: Packet) {
        // What a card has sent since an atomic finds that in memory, and so does any other access through it.
        self.pins.end_atomic(packet.from.rank);
        if matches!(
            packet.body,
            Body::Request(Attempt { work: Work::Read(..) | Work::Write(..), .. }, _)
        ) {
            self.pins.end_atomic(packet.to.rank);
        }
        if packet.lid != self.lid(packet.to.rank) {
            return self.lose(&packet);
        }
        match packet.body {
            Body::Datagram => {
                let (room, gone) = (self.limits.datagrams, self.ranks[packet.to.rank].gone);
                let queues = self.queues(packet.to);
                if !gone && queues.datagrams_in < room {
                    queues.datagrams_in += 1;
                    self.complete(packet.to, Entry::Datagram(packet.bytes.into()));
                }
            }
            Body::Request(attempt, number) => self.respond(packet, attempt, number),
            Body::Ack(attempt, _) => self.acknowledge(attempt, Some(&packet.bytes)),
            Body::Nak(attempt) => self.acknowledge(attempt, None),
        }
    }

    /// Sends a queue again, or gives up.
    pub(crate) fn on_timer(&mut self, timer: Timer) {
        let Some(pair) =
            self.working(timer.pair).filter(|pair| pair.round == timer.round && !pair.stuck)
        else {
            return;
        };
        (pair.round, pair.waiting) = (pair.round + 1, false);
        if let Some(peer) = pair.peer.filter(|_| pair.losses >= TRIES && !pair.queue.is_empty()) {
            self.commands.push(Command::RetriesExceeded(timer.pair.end, peer.end.rank));
            return self.fail(timer.pair, Fault::Link("transport retry counter exceeded"));
        }
        let packets = Vec::from_iter((0..pair.queue.len()).filter_map(|at| pair.packet(at)));
        self.commands.extend(packets.into_iter().map(Command::Send));
    }

    /// Schedules a retry for each sender that got an RNR NAK from `end`.
    pub(super) fn retry_rnr(&mut self, end: End) {
        let waiting = std::mem::take(&mut self.queues(end).rnr_senders);
        self.commands.extend(waiting.into_iter().map(|timer| Command::Timer(RNR_WAIT, timer)));
    }

    /// Puts a queue pair in the error state. Its oldest request gets the `fault`.
    pub(super) fn fail(&mut self, id: PairId, mut fault: Fault) {
        let Some(pair) = self.pair(id) else { return };
        pair.failed = true;
        for _ in 0..pair.queue.len() {
            self.retire(id, Err(std::mem::replace(&mut fault, FLUSHED)));
        }
        self.retry_rnr(id.end);
    }

    fn respond(&mut self, packet: Packet, attempt: Attempt, number: u32) {
        let reads = self.pair(attempt.pair).and_then(|pair| pair.peer).map_or(0, |peer| peer.reads);
        let found = self.queues(packet.to).pairs.get(&number).filter(|pair| !pair.failed);
        let Some((id, peer, expected)) = found.and_then(|it| Some((it.id, it.peer?, it.expected)))
        else {
            return self.lose(&packet);
        };
        let fresh = attempt.sequence == expected;
        if (peer.end, peer.number) != (packet.from, attempt.pair.number) {
            // A request does not say which queue pair sent it, so a card cannot tell.
            if fresh && peer.end == packet.from {
                self.breach(id.end.rank, "took an old connection's packet for a new one's");
            }
            return self.lose(&packet);
        }
        if !fresh && ahead(attempt.sequence, expected) < SEQUENCES / 2 {
            return self.lose(&packet);
        }
        let (mut body, mut len, mut bytes) = (Body::Ack(attempt, id), 0, Vec::new());
        match attempt.work {
            Work::Read(..) if reads > peer.reads => {
                self.breach(packet.from.rank, "allows itself more reads than its peer does");
            }
            Work::Read(to, _) => len = to.len as usize,
            Work::Atomic(_, word, atomic) => {
                match self.answer(id, attempt.sequence, fresh, word, atomic) {
                    Some(old) => (len, bytes) = (size_of::<u64>(), old.to_ne_bytes().into()),
                    None if fresh => body = self.refuse(id, attempt),
                    // Its requester has long had the answer.
                    None => return,
                }
            }
            // A duplicate is acknowledged again, and nothing else.
            _ if !fresh => {}
            Work::Probe => {}
            Work::Write(_, span) => {
                if !self.pins.write(id.end, span, Use::PeerWrite, &packet.bytes) {
                    body = self.refuse(id, attempt);
                }
            }
            Work::Frame(_, frame) => {
                let free = self.queues(id.end).free_slots.as_mut();
                let Some(slot) = free.and_then(VecDeque::pop_front) else {
                    return self.rnr_nak(id.end, attempt);
                };
                self.complete(
                    id.end,
                    Entry::Frame { on: number, slot, bytes: packet.bytes, number: frame },
                );
            }
        }
        if let Some(pair) = self.pair(id).filter(|_| fresh) {
            pair.expected = (expected + 1) % SEQUENCES;
        }
        let (from, to) = (packet.to, packet.from);
        self.commands.push(Command::Send(Packet { from, to, len, lid: peer.lid, body, bytes }));
    }

    fn answer(
        &mut self,
        by: PairId,
        sequence: u32,
        fresh: bool,
        word: Span,
        atomic: CardAtomic,
    ) -> Option<u64> {
        if fresh {
            let (old, pair) = (self.pins.begin_atomic(by.end, word, atomic)?, self.pair(by)?);
            pair.answers.push_front((sequence, old));
            pair.answers.truncate(pair.peer?.reads.into());
        }
        self.pair(by)?.answers.iter().find(|answer| answer.0 == sequence).map(|answer| answer.1)
    }

    /// Receiver not ready. That is an answer, so it uses up no retry.
    fn rnr_nak(&mut self, end: End, attempt: Attempt) {
        if let Some(pair) = self.working(attempt.pair).filter(|pair| pair.round == attempt.round) {
            (pair.round, pair.waiting, pair.losses) = (pair.round + 1, true, 0);
            let timer = Timer { pair: attempt.pair, round: pair.round };
            self.queues(end).rnr_senders.push(timer);
        }
    }

    /// A wrong key ends both queue pairs.
    fn refuse(&mut self, by: PairId, attempt: Attempt) -> Body {
        self.fail(by, FLUSHED);
        Body::Nak(attempt)
    }

    /// Ends the attempt's request and those before it. With no `bytes`, it was refused.
    fn acknowledge(&mut self, attempt: Attempt, bytes: Option<&[u8]>) {
        let Some(pair) = self.working(attempt.pair) else { return };
        let Some(at) = pair.place(attempt) else { return };
        // The answer to an earlier read has been lost.
        if pair.queue.range(..at).any(|request| is_answered(request.work)) {
            return;
        }
        pair.losses = 0;
        (0..at).for_each(|_| self.retire(attempt.pair, Ok(())));
        let Some(bytes) = bytes else { return self.fail(attempt.pair, Fault::Access) };
        if let Work::Read(to, _) | Work::Atomic(to, ..) = attempt.work {
            self.pins.write(attempt.pair.end, to, Use::OwnWrite, bytes);
        }
        self.retire(attempt.pair, Ok(()));
    }

    /// Ends the oldest request. A failed one completes even if it was not signalled.
    fn retire(&mut self, id: PairId, result: Result<(), Fault>) {
        let Some(pair) = self.pair(id) else { return };
        let Some(request) = pair.queue.pop_front() else { return };
        pair.oldest = (pair.oldest + 1) % SEQUENCES;
        pair.unreported += 1;
        if request.signal || result.is_err() {
            let requests = std::mem::take(&mut pair.unreported);
            self.complete(id.end, Entry::Done { on: id.number, id: request.id, result, requests });
        }
        self.pins.hold(local(request.work), -1);
    }

    fn pair(&mut self, id: PairId) -> Option<&mut Pair> {
        self.queues(id.end).pairs.get_mut(&id.number).filter(|pair| pair.id == id)
    }

    fn working(&mut self, id: PairId) -> Option<&mut Pair> {
        self.pair(id).filter(|pair| !pair.failed)
    }
}
