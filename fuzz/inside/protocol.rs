//! A peer that sends anything at all can end its own operations, and do nothing else.

use std::ops::Range;

use super::Input;
use crate::protocol::{
    Fetch, Frames, Host, Label, Notice, OpId, Outcome, Outgoing, Pattern, PeerId, Protocol,
    Receive, Region, Serial, Sink, Source, Terms, Verdict, wire::Header,
};

const HOSTILE: PeerId = PeerId(1);
/// Never says anything.
const BYSTANDER: PeerId = PeerId(2);
/// Small, so that short inputs reach the limits.
const TERMS: Terms = Terms { frame_payload: 64, eager_budget: 1024, loans: true, is_trusted: true };
/// The most that may be lent.
const LIMIT: usize = 1500;

#[derive(Clone, Copy, Debug)]
enum Operation {
    Send { to: PeerId, len: usize },
    Receive { pattern: Pattern, capacity: usize, filled: usize },
}

/// The engine's table, with every promise of [`Host`] and [`Sink`] checked.
#[derive(Default)]
struct Table {
    /// Numbers are reused at once, as they are in the engine.
    slots: Vec<Option<Operation>>,
    /// How many more frames the lane takes.
    room: usize,
    /// A frame from [`HOSTILE`] is being handled.
    in_frame: bool,
}

impl Table {
    fn start(&mut self, operation: Operation) -> OpId {
        let at = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[at] = Some(operation);
        OpId(at as u32)
    }

    fn fill(&mut self, op: OpId, range: Range<usize>) {
        let Some(Operation::Receive { capacity, filled, .. }) = &mut self.slots[op.index()] else {
            panic!("a write to something other than an unfinished receive");
        };
        assert!(range.start == *filled && range.end <= *capacity);
        *filled = range.end;
    }
}

impl Host for Table {
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        self.fill(op, offset..offset + bytes.len());
    }

    fn finish(&mut self, op: OpId, outcome: Outcome) {
        match (self.slots[op.index()].take().expect("an operation finished twice"), outcome) {
            (Operation::Send { to, .. }, outcome) => {
                assert!(!matches!(outcome, Outcome::Received(_)));
                assert!(to == HOSTILE || !self.in_frame);
            }
            (Operation::Receive { pattern, capacity, filled }, Outcome::Received(message)) => {
                assert!(message.source == HOSTILE && pattern.accepts(&message));
                assert_eq!(filled, message.len.min(capacity));
            }
            (Operation::Receive { .. }, outcome) => {
                assert!(outcome != Outcome::Sent && !self.in_frame);
            }
        }
    }
}

impl Sink for Table {
    fn transmit(&mut self, header: &Header, payload: Option<(OpId, Range<usize>)>) -> bool {
        let Some(room) = self.room.checked_sub(1) else { return false };
        self.room = room;
        let mut frame = header.encode().bytes().to_vec();
        if let Some((op, range)) = payload {
            let send = self.slots[op.index()];
            assert!(matches!(send, Some(Operation::Send { len, .. }) if range.end <= len));
            assert!(range.start <= range.end && range.len() <= TERMS.frame_payload);
            frame.resize(frame.len() + range.len(), 0);
        }
        Header::decode(&frame).expect("we wrote a frame that a peer would refuse");
        true
    }
}

struct One<'a>(Option<&'a [u8]>);

impl Frames for &mut One<'_> {
    fn peek(&mut self) -> Option<&[u8]> {
        self.0
    }

    fn pop(&mut self) {
        self.0 = None;
    }
}

struct Victim {
    protocol: Protocol,
    table: Table,
    fetches: Vec<Fetch>,
    claimed: Vec<(Serial, Pattern)>,
    lost: bool,
}

/// Mixes a user's calls with frames that may say anything.
pub fn protocol(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let mut protocol = Protocol::new([None, Some(0), Some(100)][input.below(3)]);
    protocol.admit(BYSTANDER);
    let terms = Terms { loans: input.below(4) != 1, ..TERMS };
    [HOSTILE, BYSTANDER].into_iter().for_each(|peer| protocol.open(peer, terms));
    let mut victim =
        Victim { protocol, table: Table::default(), fetches: vec![], claimed: vec![], lost: false };
    while input.has_more() {
        match input.below(13) {
            0 => victim.send(input),
            1 | 2 => victim.receive(input),
            3 => victim.claim(input),
            4 => victim.cancel(OpId(input.below(8) as u32)),
            5 => victim.flush(input.below(8)),
            6 => victim.fetch(input),
            12 => victim.lend(),
            _ => victim.hear(input),
        }
        victim.take_notices();
        let (held, lent) = (victim.protocol.counts(HOSTILE).held_bytes, victim.protocol.lent());
        assert!(held <= (TERMS.eager_budget + lent) as u64 && lent <= LIMIT);
    }
    victim.shut_down();
}

impl Victim {
    fn send(&mut self, input: &mut Input<'_>) {
        let (to, len) = ([HOSTILE, BYSTANDER][input.below(2)], input.below(256));
        let op = self.table.start(Operation::Send { to, len });
        let (label, region) = (Label::default(), Region::default());
        let synchronous = input.below(2) == 0;
        let send = Outgoing { op, label, len, region, synchronous, confirmed: false };
        self.protocol.send(to, send, &mut self.table);
    }

    fn receive(&mut self, input: &mut Input<'_>) {
        let claimed = self.claimed.pop();
        let (pattern, capacity) = (claimed.map_or(pattern(input), |c| c.1), input.below(256));
        let op = self.table.start(Operation::Receive { pattern, capacity, filled: 0 });
        let receive = Receive { op, capacity };
        match claimed.map(|(serial, _)| serial).or_else(|| Some(self.protocol.probe(&pattern)?.0)) {
            Some(serial) => self.protocol.receive_stored(serial, receive, &mut self.table),
            None => self.protocol.post(pattern, receive, &mut self.table),
        }
    }

    fn claim(&mut self, input: &mut Input<'_>) {
        let pattern = pattern(input);
        let Some((serial, message)) = self.protocol.probe(&pattern) else { return };
        assert!(pattern.accepts(&message));
        if input.below(2) == 0 {
            self.protocol.claim(serial);
            self.claimed.push((serial, pattern));
        } else if let Some(bytes) = self.protocol.take_whole(serial, &mut self.table) {
            assert_eq!(bytes.len(), message.len);
        }
    }

    fn cancel(&mut self, op: OpId) {
        match self.table.slots.get(op.index()).copied().flatten() {
            Some(Operation::Send { to, .. }) => self.protocol.cancel_send(to, op, &mut self.table),
            Some(_) => _ = self.protocol.cancel_receive(op, &mut self.table),
            None => {}
        }
    }

    fn lend(&mut self) {
        self.protocol.prune_starved();
        let Some(&peer) = self.protocol.starved().first() else { return };
        assert!(peer == HOSTILE && !self.lost);
        if self.protocol.lend(peer, LIMIT, &mut self.table).is_err() {
            self.lost = true;
            self.protocol.lose(peer, &mut self.table);
        }
    }

    fn flush(&mut self, room: usize) {
        self.table.room = room;
        for at in (0..self.protocol.backlogged().len()).rev() {
            self.protocol.flush(at, &mut self.table);
        }
    }

    /// A direct mover copies some or all of a message, and the lane is asked for the rest.
    fn fetch(&mut self, input: &mut Input<'_>) {
        let Some(fetch) = self.fetches.pop() else { return };
        let missing = input.below(256).min(fetch.len)..fetch.len;
        self.table.fill(fetch.op, 0..missing.start);
        if missing.is_empty() {
            self.protocol.fetched(fetch, &mut self.table);
        } else {
            self.protocol.pull(fetch, missing, &mut self.table);
        }
    }

    fn hear(&mut self, input: &mut Input<'_>) {
        if self.lost {
            return;
        }
        let (frame, in_place) = (frame(input), input.below(4) == 0);
        let Self { protocol, table, .. } = self;
        table.in_frame = true;
        let mut lane = One(Some(&frame));
        protocol.deliver_run(HOSTILE, || &mut lane, (1, 1 << 20), table);
        if !in_place {
            protocol.store_run(HOSTILE, || &mut lane, (1, 1 << 20));
        }
        let verdict = lane.0.map(|frame| protocol.on_frame(HOSTILE, frame, |_| in_place, table));
        let violated = match verdict.unwrap_or(Ok(Verdict::Consumed)) {
            Ok(Verdict::Consumed | Verdict::OneSided) => false,
            Ok(Verdict::Left(message)) => {
                let payload = protocol.accept_in_place(HOSTILE, &frame, table).unwrap();
                assert!(payload.is_none_or(|payload| payload.len() == message.len));
                false
            }
            Err(_) => true,
        };
        table.in_frame = false;
        if violated {
            self.lost = true;
            protocol.lose(HOSTILE, table);
        }
    }

    fn take_notices(&mut self) {
        while let Some(notice) = self.protocol.next_notice() {
            match notice {
                Notice::Fetch(fetch) => {
                    self.table.fill(fetch.op, 0..0);
                    assert!((1..=fetch.arrival.len).contains(&fetch.len));
                    self.fetches.push(fetch);
                }
                Notice::Help(peer, op, invitation) => {
                    let send = self.table.slots[op.index()];
                    assert!(matches!(send, Some(Operation::Send { to, len })
                        if to == peer && invitation.len <= len));
                }
                Notice::Expose(peer, op, exposed) => {
                    let send = self.table.slots[op.index()];
                    assert!(matches!(send, Some(Operation::Send { to, len })
                        if to == peer && exposed <= len));
                    self.protocol.send_keys(peer, op, &mut self.table);
                }
                Notice::Active(_, message) => assert!(message.label.is_active()),
                Notice::Streaming(..) | Notice::Streamed(..) => {}
                Notice::Unexpose(_) | Notice::Keys(..) => {}
            }
        }
    }

    fn shut_down(mut self) {
        if !self.lost {
            self.protocol.lose(HOSTILE, &mut self.table);
        }
        self.protocol.lose(BYSTANDER, &mut self.table);
        for fetch in std::mem::take(&mut self.fetches) {
            self.protocol.pull(fetch, 0..0, &mut self.table);
        }
        (0..self.table.slots.len()).for_each(|op| self.cancel(OpId(op as u32)));
        assert!(self.table.slots.iter().all(Option::is_none), "an operation never ended");
    }
}

fn pattern(input: &mut Input<'_>) -> Pattern {
    let source = [Source::ANY, HOSTILE.into(), BYSTANDER.into()][input.below(3)];
    let mask = [0, 1, u64::MAX][input.below(3)];
    Pattern { source, context: input.below(2) as u64, tag: input.word() & mask, mask }
}

/// Seven words and some payload, or fewer bytes than that.
fn frame(input: &mut Input<'_>) -> Vec<u8> {
    let first = input.below(25) as u64 | input.word() << 32;
    let rest = [(); 6].map(|()| input.word());
    let mut frame: Vec<u8> = [first].into_iter().chain(rest).flat_map(u64::to_le_bytes).collect();
    if input.below(2) == 1 {
        frame.resize(input.below(256), 0);
    }
    frame
}
