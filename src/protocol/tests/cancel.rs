//! Cancelling, and its races with matching and with the reuse of tickets.

use super::*;

const CANCELLED: Option<Outcome> = Some(Outcome::Cancelled);

/// The two kinds of message that wait for an answer.
fn answered() -> [Message; 2] {
    [synchronous(1, SMALL), message(1, LARGE)]
}

#[test]
fn any_receive_can_be_cancelled_and_the_rest_keep_their_order() {
    for (behind_another, victim) in (0..3).flat_map(|victim| [(false, victim), (true, victim)]) {
        let mut net = Net::new();
        if behind_another {
            net.post(B, tagged(9), 8);
        }
        let mut receives: Vec<_> = (0..3).map(|_| net.post(B, tagged(1), 8)).collect();
        let victim = receives.remove(victim);
        net.cancel(victim);
        assert_eq!(net.outcome(victim), CANCELLED);
        receives.push(net.post(B, tagged(1), 8));
        for receive in receives {
            let send = net.send(B, B, message(1, 8));
            net.assert_delivered(receive, send);
        }
    }
}

#[test]
fn a_matched_receive_cannot_be_cancelled() {
    for len in [MEDIUM, LARGE] {
        let mut net = Net::new();
        let (receive, send) = (net.post(B, ANY, len), net.send(A, B, message(1, len)));
        net.deliver(A, B);
        net.cancel(receive);
        net.assert_settles(receive, send);
    }
}

#[test]
fn a_queued_send_is_cancelled_at_once_and_the_rest_keep_their_order() {
    for victim in 0..3 {
        let mut net = Net::with_room(0);
        let mut sends: Vec<_> = (0..3).map(|_| net.send(A, B, message(1, 8))).collect();
        let victim = sends.remove(victim);
        net.cancel(victim);
        assert_eq!(net.outcome(victim), CANCELLED);
        net.lanes[A][B].room = 1;
        assert_eq!(net.send_at_once(A, B, message(1, 8)), None);
        sends.push(net.send(A, B, message(1, 8)));
        net.settle();
        for send in sends {
            let receive = net.post(B, ANY, 8);
            net.assert_delivered(receive, send);
        }
        assert_eq!(net.probe(B, ANY), None);
    }
}

#[test]
fn a_send_whose_bytes_have_begun_to_move_cannot_be_cancelled() {
    for len in [MEDIUM, LARGE] {
        let mut net = Net::with_room(1);
        let (receive, send) = (net.post(B, ANY, len), net.send(A, B, message(1, len)));
        net.begin_pull();
        net.cancel(send);
        net.assert_settles(receive, send);
    }
}

#[test]
fn an_unmatched_message_is_withdrawn_once_however_often_it_is_cancelled() {
    for (message, times) in answered().into_iter().flat_map(|m| [(m, 1), (m, 2)]) {
        let mut net = Net::new();
        let send = net.send(A, B, message);
        net.wire(A, B);
        (0..times).for_each(|_| net.cancel(send));
        assert_eq!(net.outcome(send), None);
        net.settle();
        assert_eq!(net.wire(A, B), "Withdraw");
        assert_eq!((net.outcome(send), net.probe(B, ANY)), (CANCELLED, None));
        assert_eq!(net.counts(B, A).held_bytes, 0);
    }
}

#[test]
fn a_withdrawn_message_returns_its_credit() {
    let mut net = Net::new();
    for _ in 0..2 {
        let send = net.send(A, B, synchronous(1, FRAME));
        net.cancel(send);
        net.settle();
    }
    assert!(!net.protocols[A].lacks_credit(peer(A, B), BUDGET - OVERHEAD));
}

#[test]
fn a_withdrawal_that_crosses_a_match_or_a_claim_is_ignored() {
    for (message, claimed) in answered().into_iter().flat_map(|m| [(m, false), (m, true)]) {
        let mut net = Net::new();
        let send = net.send(A, B, message);
        net.settle();
        net.cancel(send);
        let receive = if claimed {
            let serial = net.claim(B, ANY);
            net.settle();
            net.receive_stored(B, serial, LARGE)
        } else {
            net.post(B, ANY, LARGE)
        };
        net.assert_settles(receive, send);
    }
}

#[test]
fn a_late_withdrawal_spares_the_next_message_with_its_ticket() {
    let mut net = Net::new();
    net.post(B, ANY, SMALL);
    let first = net.send(A, B, synchronous(1, SMALL));
    net.deliver_all(A, B);
    net.lanes[A][B].room = 0;
    net.cancel(first);
    net.deliver_all(B, A);
    let second = net.send(A, B, synchronous(1, SMALL));
    assert_eq!(net.ticket(first), net.ticket(second));
    net.lanes[A][B].room = 1;
    net.settle();
    assert_eq!((net.outcome(second), net.probe(B, ANY)), (None, Some(second)));
}

#[test]
fn a_withdrawal_spares_another_peers_message_with_its_ticket() {
    let mut net = Net::new();
    let [ours, theirs] = [A, C].map(|from| net.send(from, B, message(1, LARGE)));
    assert_eq!(net.ticket(ours), net.ticket(theirs));
    net.settle();
    net.cancel(ours);
    net.settle();
    assert_eq!((net.outcome(ours), net.probe(B, ANY)), (CANCELLED, Some(theirs)));
}

#[test]
fn queued_sends_keep_their_order_through_rounds_of_cancelling() {
    let mut net = Net::with_room(1);
    let mut kept = Vec::new();
    for _ in 0..5 {
        let [first, victim, last] = [(); 3].map(|()| net.send(A, B, message(1, MEDIUM)));
        net.cancel(victim);
        kept.extend([first, last]);
        (0..3).for_each(|_| net.deliver_all(A, B));
    }
    for send in kept {
        net.assert_next(ANY, MEDIUM, send);
    }
}
