//! The engine's and the transport's parts, played by hand. Nothing moves until a test says so.

use std::collections::VecDeque;

use super::*;

/// A worker's place in the [`Net`].
pub type Rank = usize;
pub const A: Rank = 0;
pub const B: Rank = 1;
pub const C: Rank = 2;
pub const RANKS: [Rank; 3] = [A, B, C];

pub const FRAME: usize = 64;
pub const BUDGET: usize = 2048;
/// The charge for a message besides its bytes. Both ends must agree, so it is pinned here.
pub const OVERHEAD: usize = 64;
pub const TERMS: Terms =
    Terms { frame_payload: FRAME, eager_budget: BUDGET, loans: false, is_trusted: true };
pub const LENDING: Terms = Terms { loans: true, ..TERMS };
/// Terms under which the floor and the ceiling matter.
pub const WIDE: Terms =
    Terms { frame_payload: 16 << 10, eager_budget: 2 << 20, loans: true, is_trusted: true };

pub const LIMIT: usize = 200;
/// Lengths that take one frame, three frames, and an offer.
pub const SMALL: usize = 40;
pub const MEDIUM: usize = 150;
pub const LARGE: usize = 300;

pub const ANY: Pattern = Pattern { source: Source::ANY, context: 0, tag: 0, mask: 0 };
pub const PRIVATE: Region = Region { address: Some(0x1000), heap_offset: None };
pub const HEAP: Region = Region { address: Some(0x1000), heap_offset: Some(0x40) };

/// The number by which `me` knows `other`.
pub fn peer(me: Rank, other: Rank) -> PeerId {
    PeerId(((other + RANKS.len() - me) % RANKS.len()) as u32)
}

pub fn tagged(tag: u64) -> Pattern {
    Pattern { tag, mask: u64::MAX, ..ANY }
}

pub fn directed(me: Rank, source: Rank) -> Pattern {
    Pattern { source: peer(me, source).into(), ..ANY }
}

/// Names an operation for good, unlike an [`OpId`]. A message carries its send's as its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Op(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub context: u64,
    pub tag: u64,
    pub len: usize,
    pub region: Region,
    pub synchronous: bool,
}

pub fn message(tag: u64, len: usize) -> Message {
    Message { context: 0, tag, len, region: PRIVATE, synchronous: false }
}

pub fn synchronous(tag: u64, len: usize) -> Message {
    Message { synchronous: true, ..message(tag, len) }
}

#[derive(Debug)]
pub struct Record {
    pub rank: Rank,
    pub id: OpId,
    /// Where a send goes, and its label. `None` for a receive.
    pub sent: Option<(Rank, Label)>,
    pub bytes: Vec<u8>,
    pub outcome: Option<Outcome>,
}

/// A host that checks its contract. It reuses numbers at once, to provoke races over tickets.
#[derive(Debug, Default)]
pub struct Buffers {
    pub records: Vec<Record>,
    live: [Vec<Option<Op>>; 3],
    free: [Vec<OpId>; 3],
    /// Whose protocol is calling.
    rank: Rank,
}

impl Buffers {
    fn start(&mut self, rank: Rank, sent: Option<(Rank, Label)>, bytes: Vec<u8>) -> (Op, OpId) {
        let (op, live) = (Op(self.records.len()), &mut self.live[rank]);
        let id = self.free[rank].pop().unwrap_or_else(|| {
            live.push(None);
            OpId(live.len() as u32 - 1)
        });
        live[id.index()] = Some(op);
        self.records.push(Record { rank, id, sent, bytes, outcome: None });
        (op, id)
    }

    fn unfinished(&mut self, rank: Rank, id: OpId) -> &mut Record {
        let op = self.live[rank][id.index()].expect("a finished operation was named");
        &mut self.records[op.0]
    }

    fn read(&mut self, rank: Rank, id: OpId, range: Range<usize>) -> &[u8] {
        let record = self.unfinished(rank, id);
        assert!(record.sent.is_some(), "a receive's buffer was read");
        &record.bytes[range]
    }
}

impl Host for Buffers {
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        let record = self.unfinished(self.rank, op);
        assert!(record.sent.is_none(), "a send's buffer was written");
        record.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
    }

    fn finish(&mut self, op: OpId, outcome: Outcome) {
        let record = self.unfinished(self.rank, op);
        match outcome {
            Outcome::Sent => assert!(record.sent.is_some(), "a receive ended as a send"),
            Outcome::Received(_) => assert!(record.sent.is_none(), "a send ended as a receive"),
            Outcome::Cancelled | Outcome::Lost(_) => {}
        }
        record.outcome = Some(outcome);
        self.live[self.rank][op.index()] = None;
        self.free[self.rank].push(op);
    }
}

#[derive(Debug, Default)]
pub struct Lane {
    pub frames: VecDeque<Vec<u8>>,
    /// The most frames that it holds.
    pub room: usize,
    /// Every header written.
    pub log: Vec<Header>,
    frame_payload: usize,
}

impl Lane {
    fn write(&mut self, header: &Header, payload: &[u8]) -> bool {
        assert!(self.frame_payload != 0, "a frame was written before the lane was open");
        assert!(payload.len() <= self.frame_payload, "a frame is longer than was agreed");
        assert!(self.log.len() < 20_000, "the frames never end");
        let fits = self.frames.len() < self.room;
        if fits {
            self.frames.push_back(frame(header, payload));
            self.log.push(header.clone());
        }
        fits
    }
}

pub fn frame(header: &Header, payload: &[u8]) -> Vec<u8> {
    [header.encode().bytes(), payload].concat()
}

pub fn eager(len: usize, ack: Option<Ticket>) -> Header {
    Header::Eager { label: Label::default(), len, kind: BufferKind::Private, ack }
}

impl Frames for Option<&[u8]> {
    fn peek(&mut self) -> Option<&[u8]> {
        *self
    }

    fn pop(&mut self) {
        *self = None;
    }
}

struct Outlet<'a>(&'a mut Buffers, &'a mut Lane);

impl Host for Outlet<'_> {
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        self.0.write(op, offset, bytes);
    }

    fn finish(&mut self, op: OpId, outcome: Outcome) {
        self.0.finish(op, outcome);
    }
}

impl Sink for Outlet<'_> {
    fn transmit(&mut self, header: &Header, payload: Option<(OpId, Range<usize>)>) -> bool {
        let rank = self.0.rank;
        self.1.write(header, payload.map_or(&[], |(op, range)| self.0.read(rank, op, range)))
    }
}

#[derive(Debug)]
pub struct Net {
    pub protocols: [Protocol; 3],
    pub buffers: Buffers,
    /// By sender, and then by receiver.
    pub lanes: [[Lane; 3]; 3],
    /// Whether the first has lost the second.
    pub lost: [[bool; 3]; 3],
}

impl Net {
    pub fn new() -> Self {
        Self::with(Some(LIMIT), TERMS)
    }

    /// The lane from `A` to `B` holds this many frames.
    pub fn with_room(room: usize) -> Self {
        let mut net = Self::new();
        net.lanes[A][B].room = room;
        net
    }

    pub fn with(eager_limit: Option<usize>, terms: Terms) -> Self {
        let mut net = Self::unopened(eager_limit);
        for (one, other) in [(A, B), (A, C), (B, C)] {
            net.open(one, other, terms);
        }
        net
    }

    pub fn unopened(eager_limit: Option<usize>) -> Self {
        let mut protocols = RANKS.map(|_| Protocol::new(eager_limit));
        for protocol in &mut protocols {
            protocol.admit(PeerId(2));
            protocol.admit(PeerId(1));
        }
        let (buffers, lanes, lost) = Default::default();
        Self { protocols, buffers, lanes, lost }
    }

    pub fn open(&mut self, one: Rank, other: Rank, terms: Terms) {
        for (me, other) in [(one, other), (other, one)] {
            self.lanes[me][other] =
                Lane { room: 1000, frame_payload: terms.frame_payload, ..Lane::default() };
            self.protocols[me].open(peer(me, other), terms);
            self.flush(me);
        }
    }

    /// A protocol, and the host to call it with.
    pub fn at(&mut self, me: Rank) -> (&mut Protocol, &mut Buffers) {
        self.buffers.rank = me;
        (&mut self.protocols[me], &mut self.buffers)
    }

    pub fn flush(&mut self, me: Rank) {
        self.buffers.rank = me;
        for at in (0..self.protocols[me].backlogged().len()).rev() {
            let to = (me + self.protocols[me].backlogged()[at].index()) % RANKS.len();
            assert!(!self.lost[me][to], "a lost peer is backlogged");
            self.protocols[me].flush(at, &mut Outlet(&mut self.buffers, &mut self.lanes[me][to]));
        }
    }

    fn start_send(&mut self, me: Rank, to: Rank, message: Message) -> (Op, Outgoing) {
        let Message { context, tag, len, region, synchronous } = message;
        let number = self.buffers.records.len();
        let label = Label { context, tag, data: number as u64 };
        // No byte is zero, as an unwritten one is, and the period divides no frame's length.
        let period: Vec<_> =
            (0..len.min(251)).map(|at| ((at + 7 * number) % 251) as u8 + 1).collect();
        let mut bytes = period.repeat(len.div_ceil(251));
        bytes.truncate(len);
        let (op, id) = self.buffers.start(me, Some((to, label)), bytes);
        (op, Outgoing { op: id, label, len, region, synchronous, confirmed: false })
    }

    /// Starts a send, and writes as much as the lane takes.
    pub fn send(&mut self, me: Rank, to: Rank, message: Message) -> Op {
        let (op, send) = self.start_send(me, to, message);
        let (protocol, host) = self.at(me);
        if to == me {
            let bytes = host.records[op.0].bytes.clone();
            assert!(protocol.send_to_self(send, &bytes, host));
        } else {
            protocol.send(peer(me, to), send, host);
        }
        self.flush(me);
        op
    }

    /// The same for a send that asks for a receipt.
    pub fn send_confirmed(&mut self, me: Rank, to: Rank, message: Message) -> Op {
        let (op, send) = self.start_send(me, to, message);
        let (protocol, host) = self.at(me);
        protocol.send(peer(me, to), send, host);
        protocol.ask_for_receipt(peer(me, to), send.op);
        self.flush(me);
        op
    }

    pub fn send_at_once(&mut self, me: Rank, to: Rank, message: Message) -> Option<Op> {
        let (op, send) = self.start_send(me, to, message);
        let (lane, bytes) = (&mut self.lanes[me][to], &self.buffers.records[op.0].bytes);
        let transmit = |header: &Header| lane.write(header, bytes);
        let sent = self.protocols[me].inject(peer(me, to), send.label, send.len, transmit);
        self.at(me).1.finish(send.op, if sent { Outcome::Sent } else { Outcome::Cancelled });
        sent.then_some(op)
    }

    pub fn post(&mut self, me: Rank, pattern: Pattern, capacity: usize) -> Op {
        let (op, id) = self.buffers.start(me, None, vec![0; capacity]);
        let (protocol, host) = self.at(me);
        let mut bytes = Vec::new();
        let oldest = protocol.take_recent(host, |message, short| {
            bytes = short.to_vec();
            pattern.accepts(message) && message.len <= capacity
        });
        let receive = Receive { op: id, capacity };
        match (oldest, protocol.probe(&pattern)) {
            (Some(message), _) => host.deliver(receive, message, &bytes),
            (None, Some((serial, _))) => protocol.receive_stored(serial, receive, host),
            (None, None) => protocol.post(pattern, receive, host),
        }
        op
    }

    /// Receives the frame at the front of a lane without posting, if the protocol allows that.
    pub fn receive_in_lane(
        &mut self,
        me: Rank,
        from: Rank,
        pattern: Pattern,
        capacity: usize,
    ) -> Option<(Op, Header)> {
        let frame = self.lanes[from][me].frames.front().filter(|_| !self.lost[me][from])?.clone();
        let (protocol, host) = self.at(me);
        (!protocol.has_posted() && protocol.probe(&pattern).is_none()).then_some(())?;
        let (message, payload) = protocol.plain(peer(me, from), &frame)?;
        (pattern.accepts(&message) && message.len <= capacity).then_some(())?;
        protocol.pass(message.source, message.len, host);
        let (op, id) = host.start(me, None, vec![0; capacity]);
        host.deliver(Receive { op: id, capacity }, message, payload);
        self.lanes[from][me].frames.pop_front();
        Some((op, Header::decode(&frame).unwrap().0))
    }

    pub fn receive_stored(&mut self, me: Rank, serial: Serial, capacity: usize) -> Op {
        let (op, id) = self.buffers.start(me, None, vec![0; capacity]);
        let (protocol, host) = self.at(me);
        protocol.receive_stored(serial, Receive { op: id, capacity }, host);
        op
    }

    pub fn take_whole(&mut self, me: Rank, serial: Serial) -> Option<Vec<u8>> {
        let (protocol, host) = self.at(me);
        protocol.take_whole(serial, host)
    }

    /// The send whose message a receive would get.
    pub fn probe(&mut self, me: Rank, pattern: Pattern) -> Option<Op> {
        self.protocols[me].probe(&pattern).map(|(_, arrival)| Op(arrival.label.data as usize))
    }

    pub fn claim(&mut self, me: Rank, pattern: Pattern) -> Serial {
        let (serial, _) = self.protocols[me].probe(&pattern).expect("there is nothing to claim");
        self.protocols[me].claim(serial);
        serial
    }

    pub fn cancel(&mut self, op: Op) {
        let Record { rank, id, sent, outcome: None, .. } = self.buffers.records[op.0] else {
            return;
        };
        let (protocol, host) = self.at(rank);
        match sent {
            Some((to, _)) => protocol.cancel_send(peer(rank, to), id, host),
            None => {
                assert_eq!(protocol.cancel_receive(id, host), host.records[op.0].outcome.is_some());
            }
        }
    }

    pub fn lose(&mut self, me: Rank, other: Rank) {
        self.lost[me][other] = true;
        let (protocol, host) = self.at(me);
        protocol.lose(peer(me, other), host);
    }

    /// Hands `to` a frame, as if `from` had written it.
    pub fn inject(&mut self, from: Rank, to: Rank, frame: &[u8]) -> Result<Verdict, Violation> {
        let (protocol, host) = self.at(to);
        let (source, lane, most) = (peer(to, from), || Some(frame), (1, 1 << 20));
        if protocol.deliver_run(source, lane, most, host).0 == 1
            || protocol.store_run(source, lane, most).0 == 1
        {
            return Ok(Verdict::Consumed);
        }
        protocol.on_frame(source, frame, |_| false, host)
    }

    /// Delivers one frame, if there is one and it is still wanted.
    pub fn deliver(&mut self, from: Rank, to: Rank) -> Option<Header> {
        let frame = self.lanes[from][to].frames.pop_front().filter(|_| !self.lost[to][from])?;
        assert_eq!(self.inject(from, to, &frame), Ok(Verdict::Consumed));
        Some(Header::decode(&frame).unwrap().0)
    }

    /// Has `from` write what it can, and delivers that.
    pub fn deliver_all(&mut self, from: Rank, to: Rank) {
        self.flush(from);
        while self.deliver(from, to).is_some() {}
    }

    /// Lends to each peer that is starved, and says whether there was any.
    pub fn lend(&mut self, me: Rank) -> bool {
        let (protocol, host) = self.at(me);
        protocol.prune_starved();
        let starved = protocol.starved().to_vec();
        starved.iter().for_each(|&peer| protocol.lend(peer, usize::MAX, host).unwrap());
        !starved.is_empty()
    }

    /// Skips other notices.
    pub fn next_fetch(&mut self, me: Rank) -> Option<Fetch> {
        std::iter::from_fn(|| self.protocols[me].next_notice()).find_map(|notice| match notice {
            Notice::Fetch(fetch) => Some(fetch),
            _ => None,
        })
    }

    /// Plays a direct mover that fails after `direct` bytes, and pulls the rest.
    pub fn fetch(&mut self, me: Rank, fetch: Fetch, direct: usize) {
        let from = (me + fetch.arrival.source.index()) % RANKS.len();
        let cut_off = self.lost[me][from] || self.lost[from][me];
        let missing = if cut_off { 0 } else { direct.min(fetch.len) }..fetch.len;
        let (protocol, host) = self.at(me);
        if missing.start != 0 {
            let bytes = host.read(from, fetch.ticket.op(), 0..missing.start).to_vec();
            host.write(fetch.op, 0, &bytes);
        }
        if missing.is_empty() {
            protocol.fetched(fetch, host);
        } else {
            protocol.pull(fetch, missing, host);
        }
    }

    /// Pulls the whole of every matched offer.
    pub fn pull_all(&mut self, me: Rank) {
        while let Some(fetch) = self.next_fetch(me) {
            self.fetch(me, fetch, 0);
        }
    }

    /// Delivers an offer from `A` to `B`, and the pull that answers it.
    pub fn begin_pull(&mut self) {
        self.deliver(A, B);
        self.pull_all(B);
        self.deliver_all(B, A);
    }

    /// Runs until nothing moves.
    pub fn settle(&mut self) {
        self.settle_with(|_, _, _| {});
    }

    /// The same, showing `watch` each frame delivered, with its sender and receiver.
    pub fn settle_with(&mut self, mut watch: impl FnMut(Rank, Rank, Header)) {
        let mut busy = true;
        while std::mem::take(&mut busy) {
            for from in RANKS {
                self.pull_all(from);
                self.flush(from);
                for to in RANKS {
                    while let Some(header) = self.deliver(from, to) {
                        watch(from, to, header);
                        busy = true;
                    }
                }
            }
        }
    }

    /// The kinds of the frames written since the last call, as words.
    pub fn wire(&mut self, from: Rank, to: Rank) -> String {
        let kind = |header| {
            let text = match header {
                Header::Control(control) => format!("{control:?}"),
                header => format!("{header:?}"),
            };
            text.chars().take_while(|c| c.is_alphabetic()).collect::<String>()
        };
        self.lanes[from][to].log.drain(..).map(kind).collect::<Vec<_>>().join(" ")
    }

    pub fn counts(&self, me: Rank, other: Rank) -> Counts {
        self.protocols[me].counts(peer(me, other))
    }

    pub fn outcome(&self, op: Op) -> Option<Outcome> {
        self.buffers.records[op.0].outcome
    }

    pub fn bytes(&self, op: Op) -> &[u8] {
        &self.buffers.records[op.0].bytes
    }

    pub fn ticket(&self, send: Op) -> Ticket {
        Ticket(self.buffers.records[send.0].id.0)
    }

    /// What the receiver is to be told of a send.
    pub fn arrival(&self, send: Op) -> Arrival {
        let Record { rank, sent, ref bytes, .. } = self.buffers.records[send.0];
        let (to, label) = sent.expect("a receive has no arrival");
        Arrival { source: peer(to, rank), label, len: bytes.len() }
    }

    /// The receive has ended with as much of the message as fits, and nothing else.
    #[track_caller]
    pub fn assert_received(&self, receive: Op, send: Op) {
        assert_eq!(self.outcome(receive), Some(Outcome::Received(self.arrival(send))));
        let mut expected = self.bytes(send).to_vec();
        expected.resize(self.bytes(receive).len(), 0);
        assert!(self.bytes(receive) == expected, "{receive:?} does not hold the bytes of {send:?}");
    }

    /// The same, and the send has ended too.
    #[track_caller]
    pub fn assert_delivered(&self, receive: Op, send: Op) {
        self.assert_received(receive, send);
        assert_eq!(self.outcome(send), Some(Outcome::Sent));
    }

    /// The same, once nothing moves.
    #[track_caller]
    pub fn assert_settles(&mut self, receive: Op, send: Op) {
        self.settle();
        self.assert_delivered(receive, send);
    }

    /// The same, for a receive that `B` posts now.
    #[track_caller]
    pub fn assert_next(&mut self, pattern: Pattern, capacity: usize, send: Op) {
        let receive = self.post(B, pattern, capacity);
        self.assert_settles(receive, send);
    }
}
