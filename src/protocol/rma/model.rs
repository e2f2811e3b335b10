//! An origin and a target, joined by short lanes and by bypasses that a test controls. The tests and
//! the fuzzer share it.

use std::{collections::VecDeque, ops::Range};

use super::*;
use crate::{error::WindowError, protocol::OpId};

pub(super) const WINDOW: WindowId = WindowId(7);
pub(super) const LEN: usize = 200;
pub(super) const FRAME_PAYLOAD: usize = 32;
const LANE_FRAMES: usize = 3;
const CHUNK: usize = 48;

/// How an access is to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Lane,
    Direct,
    /// Direct for one chunk, and then denied.
    Denied,
    Transfer,
    /// A transfer from a copy of the buffer.
    Staged,
    /// The lane by choice, for one frame, and then direct.
    Asked,
}

/// One window of [`LEN`] bytes. Every atomic adds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Memory(pub(super) Vec<u8>);

impl Memory {
    fn at(&mut self, spot: Spot, len: usize) -> Option<&mut [u8]> {
        (spot.window == WINDOW).then_some(())?;
        self.0.get_mut(spot.offset as usize..)?.get_mut(..len)
    }
}

impl Windows for Memory {
    fn write(&mut self, spot: Spot, bytes: &[u8]) -> Option<()> {
        self.at(spot, bytes.len()).map(|room| room.copy_from_slice(bytes))
    }

    fn read(&mut self, spot: Spot, buffer: &mut [u8]) -> Option<()> {
        self.at(spot, buffer.len()).map(|bytes| buffer.copy_from_slice(bytes))
    }

    fn update(&mut self, spot: Spot, update: Update) -> Result<u64, WindowError> {
        let word = self.at(spot, 8).and_then(<[u8]>::first_chunk_mut).ok_or(WindowError::Stale)?;
        let old = u64::from_le_bytes(*word);
        *word = old.wrapping_add(update.operand).to_le_bytes();
        Ok(old)
    }
}

/// One worker's buffers, outbound lane and transfers, and the window that it may reach.
#[derive(Debug, Default)]
pub(super) struct Host {
    pub(super) ops: Vec<(Vec<u8>, Option<Ending>)>,
    pub(super) lane: VecDeque<Vec<u8>>,
    pub(super) transfers: Vec<(Access<Way>, Range<usize>)>,
    pub(super) memory: Memory,
    /// What a read back takes. The test ends those transfers itself.
    pub(super) rails: usize,
}

impl Host {
    fn buffer(&mut self, op: OpId) -> &mut [u8] {
        let (buffer, ending) = &mut self.ops[op.index()];
        assert_eq!(*ending, None, "an operation that has ended is used");
        buffer
    }

    /// Returns an atomic's old value.
    fn perform(&mut self, access: &Access<Way>, range: Range<usize>) -> Option<u64> {
        let (spot, buffer) = (access.next_spot(), &mut self.ops[access.op.index()].0);
        match access.action {
            Action::Put(_) => self.memory.write(spot, &buffer[range]).map(|()| 0),
            Action::Get(_) => self.memory.read(spot, &mut buffer[range]).map(|()| 0),
            Action::Atomic(update) | Action::Fetch(update) | Action::Signal(update) => {
                self.memory.update(spot, update).ok()
            }
        }
    }
}

impl Buffers for Host {
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        self.buffer(op)[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn end(&mut self, op: OpId, ending: Ending) {
        let holds =
            |(access, _): &(Access<Way>, _)| access.op == op && access.window != Way::Staged;
        assert!(!self.transfers.iter().any(holds), "a transfer still has the buffer");
        assert_eq!(self.ops[op.index()].1.replace(ending), None);
    }
}

impl Ways<Way> for Host {
    fn transmit(&mut self, frame: Frame, payload: Payload<'_>) -> bool {
        let bytes = match payload {
            Payload::Bytes(bytes) => bytes,
            Payload::Of(op, range) => &self.buffer(op)[range],
        };
        assert!(bytes.len() <= FRAME_PAYLOAD);
        let frame = [frame.encode(bytes.len()).bytes(), bytes].concat();
        (self.lane.len() < LANE_FRAMES).then(|| self.lane.push_back(frame)).is_some()
    }

    fn read_back(&mut self) -> usize {
        self.rails
    }

    fn may_bypass(&self, access: &Access<Way>) -> bool {
        access.window != Way::Lane
    }

    fn is_for_card(&self, _: &Access<Way>) -> bool {
        false
    }

    fn prefers_lane(&self, access: &Access<Way>) -> bool {
        access.window == Way::Asked && access.done == 0
    }

    fn bypass(&mut self, access: &Access<Way>) -> Bypass {
        let range = access.next(CHUNK);
        let len = range.len();
        match access.window {
            Way::Denied if access.done != 0 => Bypass::Declined,
            Way::Transfer | Way::Staged if self.transfers.len() == 4 => Bypass::Wait,
            Way::Transfer | Way::Staged => {
                self.transfers.push((*access, range));
                Bypass::Begun { len, holds: access.window == Way::Transfer }
            }
            _ => self
                .perform(access, range)
                .map_or(Bypass::Stale, |value| Bypass::Done { len, value }),
        }
    }
}

#[derive(Debug)]
pub(super) struct Pair {
    pub(super) origin: Exchange<Way>,
    /// It also holds the target's window.
    pub(super) near: Host,
    pub(super) target: Exchange<Way>,
    pub(super) far: Host,
}

impl Pair {
    pub(super) fn new() -> Self {
        let host = || Host { memory: Memory(vec![0; LEN]), ..Host::default() };
        Self { origin: Exchange::default(), near: host(), target: Exchange::default(), far: host() }
    }

    /// Starts an operation of these parts. A put's bytes are all its number, plus one.
    pub(super) fn start(&mut self, parts: &[(Way, Spot, Action)]) -> OpId {
        let op = OpId(self.near.ops.len() as u32);
        let len = parts.first().map_or(0, |(_, _, action)| action.len());
        self.near.ops.push((vec![(op.0 as u8).wrapping_add(1); len], None));
        for &(window, spot, action) in parts {
            self.origin.origin.push(Access { op, window, spot, action, done: 0 });
        }
        op
    }

    pub(super) fn flush(&mut self) -> OpId {
        let op = self.start(&[]);
        self.origin.origin.flush(op);
        op
    }

    pub(super) fn ending(&self, op: OpId) -> Option<Ending> {
        self.near.ops[op.index()].1
    }

    pub(super) fn advance(&mut self) {
        self.origin.advance(FRAME_PAYLOAD, &mut self.near);
    }

    pub(super) fn give_target(&mut self, frame: &[u8]) -> Result<(), Violation> {
        self.target.on_frame(frame, FRAME_PAYLOAD, &mut self.near.memory, &mut self.far)
    }

    pub(super) fn give_origin(&mut self, frame: &[u8]) -> Result<(), Violation> {
        self.origin.on_frame(frame, FRAME_PAYLOAD, &mut self.far.memory, &mut self.near)
    }

    pub(super) fn serve(&mut self) {
        if let Some(frame) = self.near.lane.pop_front() {
            self.give_target(&frame).unwrap();
        }
        self.target.advance(FRAME_PAYLOAD, &mut self.far);
    }

    pub(super) fn hear(&mut self) {
        if let Some(frame) = self.far.lane.pop_front() {
            self.give_origin(&frame).unwrap();
        }
    }

    /// Ends one of the transfers, if there is any.
    pub(super) fn end_transfer(&mut self, which: usize, outcome: Result<(), WindowError>) {
        let Some(at) = which.checked_rem(self.near.transfers.len()) else { return };
        let (access, range) = self.near.transfers.remove(at);
        let outcome = outcome
            .and_then(|()| self.near.perform(&access, range).map(drop).ok_or(WindowError::Stale));
        let holder = (access.window == Way::Transfer).then_some(access.op);
        let was_put = matches!(access.action, Action::Put(_));
        self.origin.origin.on_transfer(holder, was_put, outcome, &mut self.near);
    }

    /// Runs until every operation has ended.
    pub(super) fn settle(&mut self) {
        for _ in 0..1_000_000 {
            if self.near.ops.iter().all(|(_, ending)| ending.is_some()) {
                return;
            }
            self.advance();
            self.serve();
            self.hear();
            self.end_transfer(3, Ok(()));
        }
        panic!("an operation never ends: {self:?}");
    }
}

/// Reads `choices` as fenced accesses and a schedule, which must act as if done one at a time. Or
/// a hostile frame cuts it short, and every operation must still end exactly once.
pub(crate) fn play(choices: &[u8]) {
    let (mut pair, mut serial, mut expected) = (Pair::new(), Memory(vec![0; LEN]), Vec::new());
    for (at, &[choice, how, offset, len]) in choices.as_chunks().0.iter().enumerate() {
        let offset = usize::from(offset) % (LEN - 8);
        let (spot, len) = (Spot { window: WINDOW, offset: offset as u64 }, usize::from(len));
        let len = len % (LEN - offset + 1);
        let way = [Way::Lane, Way::Direct, Way::Denied, Way::Transfer, Way::Asked, Way::Staged]
            [usize::from(how) % [6, 5, 2, 2][usize::from(choice % 4)]];
        let (number, mut bytes, mut value) = (pair.near.ops.len() as u8, vec![0; len], None);
        let op = match choice % 16 {
            0 => {
                bytes.fill(number.wrapping_add(1));
                serial.write(spot, &bytes);
                let put = (way, spot, Action::Put(len));
                if how < 128 {
                    pair.start(&[put])
                } else {
                    // The engine maps a signal only if it maps the put.
                    let way = if way == Way::Direct { way } else { Way::Lane };
                    serial.update(spot, Update::add(1)).unwrap();
                    pair.start(&[put, (way, spot, Action::Signal(Update::add(1)))])
                }
            }
            1 => {
                serial.read(spot, &mut bytes);
                pair.start(&[(way, spot, Action::Get(len))])
            }
            fetch @ (2 | 3) => {
                let old = serial.update(spot, Update::add(how.into())).unwrap();
                value = (fetch == 2).then_some(old);
                let action = [Action::Fetch, Action::Atomic][usize::from(fetch - 2)];
                bytes.clear();
                pair.start(&[(way, spot, action(Update::add(how.into())))])
            }
            _ if choice == u8::MAX => return assail(pair, &choices[4 * at + 1..]),
            step => {
                match step {
                    4..8 => pair.advance(),
                    8..11 => pair.serve(),
                    11..14 => pair.hear(),
                    _ => pair.end_transfer(how.into(), Ok(())),
                }
                continue;
            }
        };
        pair.origin.origin.fence();
        expected.push((op, bytes, value));
    }
    let flush = pair.flush();
    pair.settle();
    assert_eq!(pair.ending(flush), Some(Ending::Done(0)));
    assert!(pair.origin.origin.is_settled());
    assert_eq!(pair.near.memory, serial);
    for (op, bytes, value) in expected {
        let (buffer, Some(Ending::Done(old))) = &pair.near.ops[op.index()] else { panic!() };
        assert!(buffer.starts_with(&bytes) && value.is_none_or(|value| value == *old), "{op:?}");
    }
}

fn assail(mut pair: Pair, frame: &[u8]) {
    if let Ok((decoded, payload)) = Frame::decode(frame) {
        let again = [decoded.encode(payload.len()).bytes(), payload].concat();
        assert_eq!(Frame::decode(&again), Ok((decoded, payload)));
    }
    let _ = (pair.give_target(frame), pair.give_origin(frame));
    pair.origin.lose(&mut pair.near);
    while !pair.near.transfers.is_empty() {
        pair.end_transfer(0, Err(WindowError::Interrupted));
    }
    assert!(pair.near.ops.iter().all(|(_, ending)| ending.is_some()));
}
