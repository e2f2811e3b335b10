//! A worker's messages to itself.

use super::*;

#[test]
fn a_message_to_self_is_copied_at_once_whatever_its_length() {
    let mut net = Net::new();
    let early = net.post(A, directed(A, A), 100);
    let sends = [(); 2].map(|()| net.send(A, A, message(1, 2 * BUDGET)));
    assert_eq!(net.outcome(sends[1]), Some(Outcome::Sent));
    let Counts { eager_messages, unexpected, held_bytes, .. } = net.counts(A, A);
    assert_eq!((eager_messages, unexpected, held_bytes), (2, 1, 2 * BUDGET as u64));
    let late = net.post(A, ANY, 2 * BUDGET);
    net.assert_delivered(early, sends[0]);
    net.assert_delivered(late, sends[1]);
    assert_eq!(net.counts(A, A).held_bytes, 0);
}

#[test]
fn a_synchronous_send_to_self_ends_when_it_is_matched() {
    let mut net = Net::new();
    let early = net.post(A, ANY, LARGE);
    let sends = [(); 2].map(|()| net.send(A, A, synchronous(1, LARGE)));
    net.assert_delivered(early, sends[0]);
    assert_eq!(net.outcome(sends[1]), None);
    let late = net.post(A, ANY, LARGE);
    net.assert_delivered(late, sends[1]);
}

#[test]
fn a_synchronous_send_to_self_is_withdrawn_at_once() {
    let mut net = Net::new();
    let send = net.send(A, A, synchronous(1, SMALL));
    net.cancel(send);
    assert_eq!((net.outcome(send), net.probe(A, ANY)), (Some(Outcome::Cancelled), None));
}

/// A panic in a blocking call shuts the worker down, and the caller may go on to use it.
#[test]
fn a_message_to_self_can_be_received_after_a_shutdown_has_failed_its_send() {
    let mut net = Net::new();
    let send = net.send(A, A, synchronous(1, SMALL));
    net.lose(A, A);
    let receive = net.post(A, ANY, SMALL);
    net.assert_received(receive, send);
    let later = net.send(A, A, synchronous(1, SMALL));
    assert_eq!([send, later].map(|op| net.outcome(op)), [Some(Outcome::Lost(PeerId::OWN)); 2]);
}
