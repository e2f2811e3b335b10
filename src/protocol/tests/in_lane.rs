//! Messages that go straight into a lane, or come straight out. What cannot must be left as it was.

use super::*;

#[test]
fn a_whole_message_that_fits_is_received_at_once_and_counted() {
    for (len, capacity) in [(0, 0), (32, 33), (33, 33), (EAGER_FLOOR, EAGER_FLOOR)] {
        let mut net = Net::with(None, WIDE);
        let send = net.send(A, B, Message { context: 7, ..message(1, len) });
        let pattern = Pattern { context: 7, ..tagged(1) };
        let (receive, _) = net.receive_in_lane(B, A, pattern, capacity).unwrap();
        net.assert_delivered(receive, send);
        let counts = Counts { eager_messages: 1, eager_bytes: len as u64, ..Counts::default() };
        assert_eq!(net.counts(B, A), counts);
        assert!(!net.protocols[B].has_notices());
    }
}

#[test]
fn any_other_message_is_left_in_its_lane() {
    let (narrow, wide) = ((LIMIT, TERMS), (2 * EAGER_FLOOR, WIDE));
    for (why, (limit, terms), message, pattern, capacity) in [
        ("another tag", narrow, message(1, SMALL), tagged(2), SMALL),
        ("another source", narrow, message(1, SMALL), directed(B, C), SMALL),
        ("too long", narrow, message(1, SMALL), ANY, SMALL - 1),
        ("wants an answer", narrow, synchronous(1, SMALL), ANY, SMALL),
        ("in pieces", narrow, message(1, MEDIUM), ANY, MEDIUM),
        ("an offer", narrow, message(1, LARGE), ANY, LARGE),
        ("needs a notice", wide, message(1, EAGER_FLOOR + 1), ANY, EAGER_FLOOR + 1),
    ] {
        let mut net = Net::with(Some(limit), terms);
        let send = net.send(A, B, message);
        assert_eq!(net.receive_in_lane(B, A, pattern, capacity), None, "{why}");
        assert_eq!(net.counts(B, A), Counts::default(), "{why}");
        net.assert_next(ANY, message.len, send);
    }
}

#[test]
fn a_plain_frame_that_breaks_the_rules_is_not_received_at_once() {
    let mut net = Net::new();
    net.inject(A, B, &frame(&eager(MEDIUM, None), &[1; FRAME])).unwrap();
    for (from, len, why) in [
        (A, 8, "a message began inside another"),
        (C, BUDGET, "an eager message was sent without credit"),
    ] {
        let frame = frame(&eager(len, None), &vec![1; len]);
        assert_eq!(net.protocols[B].plain(peer(B, from), &frame), None);
        net.post(B, directed(B, from), len);
        assert_eq!(net.inject(from, B, &frame), Err(Violation(why)));
    }
}

#[test]
fn messages_received_at_once_return_their_credit() {
    let mut net = Net::new();
    for _ in 0..3 * BUDGET / (SMALL + OVERHEAD) {
        let send = net.send_at_once(A, B, message(1, SMALL)).expect("credit ran out");
        let (receive, _) = net.receive_in_lane(B, A, ANY, SMALL).unwrap();
        net.assert_delivered(receive, send);
        net.deliver_all(B, A);
    }
}

#[test]
fn a_message_that_goes_at_once_is_bounded_by_the_frame_and_by_the_limit_or_floor() {
    for (limit, terms, longest) in [
        (Some(LIMIT), TERMS, FRAME),
        (Some(SMALL), TERMS, SMALL),
        (Some(9), TERMS, 9),
        (Some(0), TERMS, 0),
        (None, TERMS, FRAME),
        (None, WIDE, EAGER_FLOOR),
        (Some(EAGER_FLOOR + 1), WIDE, EAGER_FLOOR + 1),
    ] {
        let mut net = Net::with(limit, terms);
        assert_eq!(net.send_at_once(A, B, message(1, longest + 1)), None, "{limit:?}");
        let send = net.send_at_once(A, B, message(1, longest)).unwrap();
        net.assert_next(ANY, longest, send);
    }
}
