use super::{model::*, *};
use crate::error::WindowError::{Interrupted, Stale};

/// A line for each of [`examples`]: its name, and its bytes in hexadecimal words.
const GOLDEN: &str = include_str!("../../../tests/golden/one-sided-frames-v2.txt");
const HERE: Spot = Spot { window: WINDOW, offset: 0 };
const FLAG: Spot = Spot { window: WINDOW, offset: LEN as u64 - 8 };
const NOWHERE: Spot = Spot { window: WindowId(8), offset: 0 };
const SIGNAL: (Way, Spot, Action) = (Way::Lane, FLAG, Action::Signal(Update::add(1)));

fn bytes(frame: Frame, payload: &[u8]) -> Vec<u8> {
    [frame.encode(payload.len()).bytes(), payload].concat()
}

fn examples() -> Vec<(String, Frame, &'static [u8])> {
    let spot = Spot { window: WindowId(0xa1a2_a3a4_a5a6_a7a8), offset: 5 << 32 };
    let update = |operator, width| Update { operator, width, operand: 0xb1b2, expected: 0xc1c2 };
    let reply = |value, refused, refused_earlier| Reply {
        value,
        refused,
        refused_earlier,
        interrupted: false,
    };
    let others = [
        ("put", Frame::Put(spot), &b"ab"[..]),
        ("confirmed-put", Frame::ConfirmedPut(spot), &[7; 33]),
        ("get", Frame::Get(spot, 0x2000), b""),
        ("atomic", Frame::Atomic(spot, update(Operator::Add, Width::Four)), b""),
        ("flush", Frame::Flush, b""),
        ("reply", Frame::Reply(reply(0xd1d2, false, true)), b"cd"),
        ("refusal", Frame::Reply(reply(0, true, false)), b""),
        ("wake", Frame::Wake, b""),
    ];
    let fetches = (0..).map_while(Operator::from_repr).map(|operator| {
        let frame = Frame::Fetch(spot, update(operator, Width::Eight));
        (format!("fetch-{operator:?}"), frame, &b""[..])
    });
    let others = others.map(|(name, frame, payload)| (name.into(), frame, payload));
    others.into_iter().chain(fetches).collect()
}

#[test]
fn frames_are_those_of_version_2_and_read_back() {
    let line = |(name, frame, payload): (String, _, &[u8])| {
        let bytes = bytes(frame, payload);
        // A put that is cut within its long header is a short one.
        let cut = if payload.is_empty() { bytes.len() - 1 } else { 23 };
        assert!(Frame::is_one_sided(&bytes) && Frame::decode(&bytes[..cut]).is_err());
        assert_eq!(Frame::decode(&bytes), Ok((frame, payload)));
        let words: Vec<_> = bytes.chunks(8).map(hex::encode).collect();
        format!("{} {}", name.to_lowercase(), words.join(" "))
    };
    let lines: Vec<_> = examples().into_iter().map(line).collect();
    assert_eq!(lines, GOLDEN.lines().collect::<Vec<_>>());
}

#[test]
fn fenced_accesses_act_as_if_done_one_at_a_time_whatever_carries_them() {
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        play(&std::iter::repeat_with(|| random.u8(..)).take(400).collect::<Vec<_>>());
    }
}

#[test]
fn frames_that_no_peer_sends_are_violations() {
    let with = |frame, at: usize, byte| {
        let mut bytes = bytes(frame, &[]);
        bytes[at] = byte;
        bytes
    };
    let reply = Frame::Reply(Reply::default());
    for frame in [
        with(Frame::Flush, 1, 0),
        with(Frame::Atomic(HERE, Update::add(1)), 2, 6),
        with(Frame::Fetch(HERE, Update::add(1)), 3, 2),
        with(Frame::Get(HERE, 0), 28, 1),
        bytes(Frame::Flush, b"x"),
        bytes(Frame::Get(HERE, FRAME_PAYLOAD as u32 + 1), &[]),
        bytes(reply, &[]),
    ] {
        assert!(Pair::new().give_target(&frame).is_err(), "{frame:?}");
    }
    for len in [7, 9] {
        let mut pair = Pair::new();
        pair.start(&[(Way::Lane, HERE, Action::Get(8))]);
        pair.advance();
        assert!(pair.give_origin(&bytes(reply, &vec![0; len])).is_err());
    }
}

#[test]
fn an_origin_asks_for_exactly_as_many_replies_as_a_target_will_hold() {
    let mut pair = Pair::new();
    let most = REPLY_BUDGET / reply_cost(FRAME_PAYLOAD);
    (0..most + 9).for_each(|_| _ = pair.start(&[(Way::Lane, HERE, Action::Get(FRAME_PAYLOAD))]));
    let mut asked = 0;
    pair.advance();
    while let Some(frame) = pair.near.lane.pop_front() {
        pair.give_target(&frame).unwrap();
        pair.advance();
        asked += 1;
    }
    assert_eq!(asked, most);
    assert!(pair.give_target(&bytes(Frame::Get(HERE, FRAME_PAYLOAD as u32), &[])).is_err());
    pair.settle();
}

#[test]
fn a_refused_put_fails_the_next_flush_and_no_other() {
    for way in [Way::Lane, Way::Staged] {
        let mut pair = Pair::new();
        let ops = [
            pair.start(&[(way, NOWHERE, Action::Put(8))]),
            pair.start(&[(Way::Lane, HERE, Action::Get(8))]),
            pair.flush(),
            pair.flush(),
        ];
        pair.settle();
        let (done, stale) = (Some(Ending::Done(0)), Some(Ending::Failed(Stale)));
        assert_eq!(ops.map(|op| pair.ending(op)), [done, done, stale, done]);
    }
}

#[test]
fn a_flush_of_bypasses_alone_needs_nothing_of_the_target() {
    let mut pair = Pair::new();
    pair.start(&[(Way::Staged, HERE, Action::Put(8))]);
    pair.origin.origin.fence();
    pair.start(&[(Way::Direct, HERE, Action::Put(8))]);
    let flush = pair.flush();
    pair.advance();
    assert_eq!((pair.ending(flush), pair.near.memory.0[0]), (None, 0));
    pair.end_transfer(0, Ok(()));
    pair.advance();
    assert_eq!((pair.ending(flush), pair.near.memory.0[0]), (Some(Ending::Done(0)), 2));
    assert!(pair.near.lane.is_empty());
}

#[test]
fn a_signal_waits_until_its_put_has_been_read_back_on_every_rail() {
    let mut pair = Pair::new();
    pair.near.rails = 2;
    pair.start(&[(Way::Staged, HERE, Action::Put(8)), SIGNAL]);
    pair.advance();
    pair.end_transfer(0, Ok(()));
    for _ in 0..2 {
        pair.advance();
        assert!(pair.near.lane.is_empty());
        pair.origin.origin.on_transfer(None, false, Ok(()), &mut pair.near);
    }
    pair.advance();
    assert_eq!(pair.near.lane.len(), 1);
}

#[test]
fn nothing_that_is_ordered_after_an_interrupted_put_takes_effect_until_a_flush() {
    for way in [Way::Transfer, Way::Staged] {
        let mut pair = Pair::new();
        let put = pair.start(&[(way, HERE, Action::Put(8)), SIGNAL]);
        pair.origin.origin.fence();
        let atomic = pair.start(&[(Way::Lane, FLAG, Action::Atomic(Update::add(2)))]);
        let ops = [put, atomic, pair.flush()];
        let later = pair.start(&[(Way::Lane, FLAG, Action::Fetch(Update::add(4)))]);
        pair.advance();
        pair.end_transfer(0, Err(Interrupted));
        pair.settle();
        assert_eq!(ops.map(|op| pair.ending(op)), [Some(Ending::Failed(Interrupted)); 3]);
        assert_eq!(pair.ending(later), Some(Ending::Done(0)));
    }
}

#[test]
fn only_an_operation_that_has_not_begun_is_cancelled() {
    let mut pair = Pair::new();
    let begun = pair.start(&[(Way::Lane, HERE, Action::Put(LEN))]);
    let queued = pair.start(&[(Way::Lane, HERE, Action::Put(8)), SIGNAL]);
    pair.advance();
    for op in [begun, queued] {
        pair.origin.origin.cancel(op, &mut pair.near);
    }
    assert_eq!([begun, queued].map(|op| pair.ending(op)), [None, Some(Ending::Cancelled)]);
    pair.flush();
    pair.settle();
    assert_eq!(pair.near.memory.0, [1; LEN]);
}

#[test]
fn a_put_that_chose_the_lane_ends_with_its_reply_and_is_not_passed() {
    let mut pair = Pair::new();
    let asked = pair.start(&[(Way::Asked, HERE, Action::Put(8))]);
    let direct = pair.start(&[(Way::Direct, HERE, Action::Put(8))]);
    pair.advance();
    assert_eq!((pair.ending(asked), pair.ending(direct)), (None, None));
    pair.settle();
    assert_eq!(pair.near.memory.0[HERE.offset as usize], direct.0 as u8 + 1);
}
