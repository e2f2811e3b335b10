//! Senders that wait for credit, and loans to them.

use super::*;

/// Sixteen of these spend the budget, and two are a batch of credit.
const LEN: usize = BUDGET / 16 - OVERHEAD;

/// `A` has started `count` sends, tagged from 0, and `B` has received none.
fn flooded(count: u64) -> (Net, Vec<Op>) {
    let mut net = Net::with(Some(LIMIT), LENDING);
    let sends = (0..count).map(|tag| net.send(A, B, message(tag, LEN))).collect();
    net.settle();
    (net, sends)
}

fn ended(net: &Net, sends: &[Op]) -> usize {
    sends.iter().filter(|&&send| net.outcome(send).is_some()).count()
}

#[test]
fn a_short_message_waits_for_credit_and_says_so_once() {
    let (mut net, sends) = flooded(20);
    assert_eq!(net.wire(A, B), "Eager ".repeat(16) + "Starved");
    assert_eq!(net.protocols[B].starved(), [peer(B, A)]);
    assert!(net.protocols[A].backlogged().is_empty(), "it waits for room");

    net.assert_next(ANY, LEN, sends[0]);
    assert_eq!(ended(&net, &sends), 16);
    net.assert_next(ANY, LEN, sends[1]);
    assert_eq!(net.wire(A, B), "Eager Eager Starved");
}

#[test]
fn no_message_passes_one_that_waits_but_pulled_bytes_do() {
    let mut net = Net::with(Some(LIMIT), LENDING);
    let offered = net.send(A, B, message(99, LARGE));
    (0..15).for_each(|_| _ = net.send(A, B, message(1, LEN)));
    let waiting = net.send(A, B, message(2, LEN + 1));
    assert_eq!(net.send_at_once(A, B, message(3, 0)), None);
    let behind = net.send(A, B, message(3, 0));
    net.assert_next(tagged(99), LARGE, offered);
    assert_eq!(ended(&net, &[waiting, behind]), 0);

    net.cancel(waiting);
    net.assert_next(tagged(3), 0, behind);
    assert!(net.protocols[A].throttled(peer(A, B)) == 1);
}

#[test]
fn loans_reach_the_last_message_and_are_paid_back_before_any_credit_returns() {
    let (mut net, sends) = flooded(40);
    while net.lend(B) {
        net.settle();
    }
    assert_eq!((ended(&net, &sends), net.protocols[B].lent()), (40, 2 * BUDGET));
    assert_eq!(net.protocols[A].loans_taken(), 2);
    net.assert_next(tagged(39), LEN, sends[39]);
    sends[..31].iter().for_each(|&send| net.assert_next(ANY, LEN, send));
    assert_eq!((net.wire(B, A), net.protocols[B].lent()), ("Loan Loan".into(), 0));
    sends[31..39].iter().for_each(|&send| net.assert_next(ANY, LEN, send));
    assert!(!net.protocols[A].lacks_credit(peer(A, B), BUDGET - OVERHEAD));
}

#[test]
fn loans_to_all_peers_stay_within_the_limit() {
    let (mut net, sends) = flooded(40);
    (0..40).for_each(|tag| _ = net.send(C, B, message(tag, LEN)));
    let lend = |net: &mut Net, to| {
        net.settle();
        let (protocol, host) = net.at(B);
        protocol.lend(peer(B, to), BUDGET + BUDGET / 4, host).is_ok()
    };
    assert_eq!([C, A, A, C].map(|to| lend(&mut net, to)), [true, true, false, false]);
    assert_eq!(ended(&net, &sends), 20);
}

#[test]
fn a_request_that_crosses_its_credit_needs_no_loan() {
    let (mut net, _) = flooded(16);
    (0..2).for_each(|_| _ = net.post(B, ANY, LEN));
    let send = net.send(A, B, message(1, LEN));
    assert_eq!(net.deliver(A, B), Some(Header::Control(Control::Starved(LEN))));
    assert!(!net.lend(B));
    net.settle();
    assert_eq!(net.outcome(send), Some(Outcome::Sent));
}

#[test]
fn a_refused_inject_asks_for_credit_once() {
    let (mut net, _) = flooded(16);
    net.wire(A, B);
    for _ in 0..3 {
        assert!(!net.protocols[A].inject_or_ask(peer(A, B), Label::default(), 0, |_| true));
        net.settle();
    }
    assert_eq!(net.wire(A, B), "Starved");
    assert!(net.lend(B));
    net.settle();
    assert!(net.protocols[A].inject_or_ask(peer(A, B), Label::default(), 0, |_| true));
}

#[test]
fn an_impossible_request_or_loan_is_refused() {
    let impossible = [
        (TERMS, Control::Starved(0)),
        (LENDING, Control::Starved(BUDGET)),
        (WIDE, Control::Starved(EAGER_FLOOR + 1)),
        (LENDING, Control::Loan(1)),
    ];
    for (terms, control) in impossible {
        let frame = frame(&Header::Control(control), &[]);
        assert!(Net::with(None, terms).inject(A, B, &frame).is_err(), "{frame:?}");
    }
}
