//! A peer is lost, at each stage of each kind of message.

use super::*;

fn lost(me: Rank, other: Rank) -> Option<Outcome> {
    Some(Outcome::Lost(peer(me, other)))
}

#[test]
fn sends_fail_at_every_stage() {
    let mut net = Net::new();
    net.post(B, tagged(1), LARGE);
    let pulled = net.send(A, B, message(1, LARGE));
    let offered = net.send(A, B, message(2, LARGE));
    let unanswered = net.send(A, B, synchronous(2, SMALL));
    net.deliver_all(A, B);
    net.lanes[A][B].room = 1;
    let begun = net.send(A, B, message(2, MEDIUM));
    let [queued, cancelled] = [(); 2].map(|()| net.send(A, B, message(2, SMALL)));
    net.cancel(cancelled);
    let newest = net.send(A, B, message(2, SMALL));
    net.pull_all(B);
    net.deliver_all(B, A);

    net.lose(A, B);
    let later = net.send(A, B, message(2, SMALL));
    for send in [pulled, offered, unanswered, begun, queued, newest, later] {
        assert_eq!(net.outcome(send), lost(A, B), "{send:?}");
    }
    net.lanes[A][B].room = 9;
    assert_eq!(net.send_at_once(A, B, message(2, 0)), None);
}

#[test]
fn receives_fail_at_every_stage() {
    let mut net = Net::new();
    let [pulling, fetching, assembling] = [(); 3].map(|()| net.post(B, ANY, LARGE));
    let posted = [(); 2].map(|()| net.post(B, directed(B, A), LARGE));
    for len in [LARGE, LARGE, MEDIUM] {
        net.send(A, B, message(1, len));
        net.deliver(A, B);
    }
    let fetch = net.next_fetch(B).unwrap();
    net.fetch(B, fetch, 0);

    net.lose(B, A);
    assert_eq!(net.outcome(fetching), None, "the engine holds it, and a helper may be writing");
    net.pull_all(B);
    let later = net.post(B, directed(B, A), LARGE);
    for receive in [pulling, fetching, assembling, posted[0], posted[1], later] {
        assert_eq!(net.outcome(receive), lost(B, A), "{receive:?}");
    }
}

#[test]
fn whole_messages_outlive_their_sender_and_partial_ones_fail_their_receive() {
    let mut net = Net::new();
    let messages = [synchronous(1, SMALL), message(1, LARGE), message(1, MEDIUM)];
    let [whole, ..] = messages.map(|message| {
        let send = net.send(A, B, message);
        net.deliver(A, B);
        send
    });
    net.lose(B, A);
    let receives = [directed(B, A), ANY, ANY].map(|pattern| net.post(B, pattern, LARGE));
    net.settle();
    net.assert_received(receives[0], whole);
    assert_eq!([net.outcome(receives[1]), net.outcome(receives[2])], [lost(B, A); 2]);
    assert_eq!((net.wire(B, A).as_str(), net.counts(B, A).held_bytes), ("", 0));
}

#[test]
fn other_peers_are_unharmed() {
    let mut net = Net::new();
    let doomed = net.post(B, directed(B, A), SMALL);
    let receives = [ANY, directed(B, C)].map(|pattern| net.post(B, pattern, SMALL));
    net.lanes[B][C].room = 0;
    let waiting = net.send(B, C, message(1, SMALL));
    net.lose(B, A);
    assert_eq!(net.outcome(doomed), lost(B, A));
    net.lanes[B][C].room = 1;
    for receive in receives {
        let send = net.send(C, B, message(1, SMALL));
        net.assert_settles(receive, send);
    }
    assert_eq!(net.outcome(waiting), Some(Outcome::Sent));
}

#[test]
fn a_peer_that_never_answered_can_be_lost() {
    let mut net = Net::unopened(None);
    let ops = [net.send(A, B, message(1, SMALL)), net.post(A, directed(A, B), SMALL)];
    net.lose(A, B);
    assert_eq!(ops.map(|op| net.outcome(op)), [lost(A, B); 2]);
}
