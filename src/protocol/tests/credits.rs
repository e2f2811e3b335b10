//! The cap on held bytes.

use super::*;

/// Eight of these spend the budget, and one is a batch of credit.
const EIGHTH: usize = BUDGET / 8 - OVERHEAD;

fn credits(net: &mut Net) -> Vec<Header> {
    net.settle();
    std::mem::take(&mut net.lanes[B][A].log)
}

#[test]
fn the_budget_can_be_spent_to_the_last_byte() {
    for (last, kind) in [(EIGHTH, "Eager More More"), (EIGHTH + 1, "Offer")] {
        let mut net = Net::new();
        for _ in 0..7 {
            net.send(A, B, message(1, EIGHTH));
        }
        net.wire(A, B);
        assert_eq!(net.protocols[A].lacks_credit(peer(A, B), last), kind == "Offer");
        net.send(A, B, message(1, last));
        net.settle();
        assert_eq!(net.wire(A, B), kind);
    }
}

#[test]
fn empty_messages_spend_credit_too() {
    let mut net = Net::new();
    let sent = (0..99).filter_map(|_| net.send_at_once(A, B, message(1, 0))).count();
    assert_eq!(sent, BUDGET / OVERHEAD);
}

#[test]
fn a_full_lane_costs_no_credit() {
    let mut net = Net::with_room(0);
    assert_eq!(net.send_at_once(A, B, message(1, SMALL)), None);
    let send = net.send(A, B, message(1, SMALL));
    net.cancel(send);
    assert!(!net.protocols[A].lacks_credit(peer(A, B), BUDGET - OVERHEAD));
}

#[test]
fn credit_is_not_what_a_closed_or_blocked_lane_lacks() {
    assert!(!Net::unopened(None).protocols[A].lacks_credit(peer(A, B), 1));
    let mut net = Net::new();
    assert!(net.protocols[A].lacks_credit(peer(A, B), BUDGET));
    net.lanes[A][B].room = 0;
    net.send(A, B, message(1, SMALL));
    assert!(!net.protocols[A].lacks_credit(peer(A, B), BUDGET));
}

#[test]
fn credit_returns_in_batches_of_an_eighth_once_messages_are_received() {
    let mut net = Net::new();
    for len in [EIGHTH - 1, 0, EIGHTH] {
        net.send(A, B, message(1, len));
    }
    assert_eq!(credits(&mut net), []);
    net.post(B, ANY, 0);
    assert_eq!(credits(&mut net), []);
    for batch in [BUDGET / 8 - 1 + OVERHEAD, BUDGET / 8] {
        net.post(B, ANY, 0);
        assert_eq!(credits(&mut net), [Header::Control(Control::Credit(batch))]);
    }
    assert!(!net.protocols[A].lacks_credit(peer(A, B), BUDGET - OVERHEAD));
    assert!(net.protocols[A].lacks_credit(peer(A, B), BUDGET - OVERHEAD + 1));
}

#[test]
fn a_steady_stream_stays_eager() {
    let mut net = Net::new();
    for _ in 0..50 {
        net.post(B, ANY, FRAME);
        assert!(net.send_at_once(A, B, message(1, FRAME)).is_some());
        net.settle();
    }
}

#[test]
fn a_flood_is_capped_and_its_last_message_can_be_received_first() {
    let mut net = Net::new();
    let sends: Vec<_> = (0..40).map(|tag| (tag, net.send(A, B, message(tag, EIGHTH)))).collect();
    net.settle();
    assert_eq!(net.counts(B, A).held_bytes, 8 * EIGHTH as u64);
    assert!(net.send_at_once(C, B, message(99, SMALL)).is_some(), "another peer was held up");
    for (tag, send) in sends.into_iter().rev() {
        net.assert_next(tagged(tag), EIGHTH, send);
    }
    assert_eq!(net.counts(B, A).held_bytes, 0);
}
