//! Confirmed sends, which end only once the receiver has every byte.

use super::*;

#[test]
fn a_confirmed_eager_send_ends_when_its_last_frame_has_been_read_and_needs_no_receive() {
    for len in [0, FRAME, 3 * FRAME] {
        let mut net = Net::new();
        let send = net.send_confirmed(A, B, message(1, len));
        while !net.lanes[A][B].frames.is_empty() {
            net.flush(B);
            net.deliver_all(B, A);
            assert_eq!(net.outcome(send), None);
            net.deliver(A, B);
        }
        // It is too late for that.
        net.cancel(send);
        net.settle();
        assert_eq!(net.outcome(send), Some(Outcome::Sent));
        net.assert_next(ANY, len, send);
    }
}

#[test]
fn a_confirmed_send_that_is_pulled_fails_if_its_receiver_goes_before_the_last_frame() {
    for is_lost in [false, true] {
        let mut net = Net::new();
        let receive = net.post(B, ANY, LIMIT + 1);
        let send = net.send_confirmed(A, B, message(1, LIMIT + 1));
        net.deliver_all(A, B);
        net.pull_all(B);
        net.flush(B);
        net.deliver_all(B, A);
        net.flush(A);
        assert!(net.lanes[A][B].frames.len() > LIMIT / FRAME && net.outcome(send).is_none());
        if is_lost {
            net.lose(A, B);
            assert_eq!(net.outcome(send), Some(Outcome::Lost(peer(A, B))));
        } else {
            net.assert_settles(receive, send);
        }
    }
}

#[test]
fn a_confirmed_send_that_is_synchronous_or_long_waits_for_its_receive_and_can_be_cancelled() {
    for message in [synchronous(1, 8), synchronous(1, LIMIT), message(1, LIMIT + 1)] {
        let mut net = Net::new();
        let [cancelled, kept] = [(); 2].map(|()| net.send_confirmed(A, B, message));
        net.settle();
        net.cancel(cancelled);
        net.settle();
        assert_eq!([cancelled, kept].map(|it| net.outcome(it)), [Some(Outcome::Cancelled), None]);
        let receive = net.post(B, ANY, message.len);
        net.assert_settles(receive, kept);
    }
}
