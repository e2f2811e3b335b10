//! Which receive gets which message; probes and claims.

use super::*;

#[test]
fn a_pattern_looks_at_source_context_and_masked_tag() {
    let pattern = Pattern { source: PeerId(1).into(), context: 2, tag: 0x30, mask: 0xf0 };
    let accepts = |pattern: Pattern, source, context, tag| {
        let label = Label { context, tag, data: 9 };
        pattern.accepts(&Arrival { source: PeerId(source), label, len: 0 })
    };
    assert!(accepts(pattern, 1, 2, 0x30) && accepts(pattern, 1, 2, 0xf3f));
    assert!(!accepts(pattern, 2, 2, 0x30));
    assert!(!accepts(pattern, 1, 3, 0x30));
    assert!(!accepts(pattern, 1, 2, 0x70));
    assert!(accepts(Pattern { source: Source::ANY, ..pattern }, 2, 2, 0x30));
}

#[test]
fn the_oldest_receive_wins_whatever_its_shape() {
    let mut net = Net::new();
    let other = net.post(B, tagged(9), 8);
    let odd = Pattern { tag: 1, mask: 1, ..ANY };
    let patterns = [ANY, tagged(3), odd, directed(B, A), tagged(3), ANY, tagged(3)];
    for receive in patterns.map(|pattern| net.post(B, pattern, 8)) {
        let send = net.send(A, B, message(3, 8));
        net.assert_settles(receive, send);
    }
    assert_eq!(net.outcome(other), None);
}

#[test]
fn hundreds_of_like_receives_match_in_order() {
    let mut net = Net::new();
    let mut receives: VecDeque<_> = (0..300).map(|_| net.post(B, ANY, 1)).collect();
    // Room at the front must not let a new receive pass the older ones.
    for round in 0..310 {
        let send = net.send(B, B, message(1, 1));
        net.assert_delivered(receives.pop_front().unwrap(), send);
        if round < 10 {
            receives.push_back(net.post(B, ANY, 1));
        }
    }
}

#[test]
fn a_short_message_does_not_overtake_a_long_one() {
    let mut net = Net::new();
    let sends = [LARGE, MEDIUM, SMALL].map(|len| net.send(A, B, message(1, len)));
    net.settle();
    for send in sends {
        net.assert_next(tagged(1), LARGE, send);
    }
}

#[test]
fn the_oldest_message_is_found_deep_in_the_queue_by_any_number_of_masks() {
    let mut net = Net::new();
    let send_all = |net: &mut Net| -> Vec<_> {
        (0..20).map(|bit| net.send(B, B, message(1 << bit, 1))).collect()
    };
    let with_bit = |bit: usize| Pattern { tag: 1 << bit, mask: 1 << bit, ..ANY };
    let first = send_all(&mut net);
    assert_eq!(net.probe(B, with_bit(19)), Some(first[19]));
    assert_eq!(net.probe(B, tagged(3)), None);
    let second = send_all(&mut net);
    for sends in [first, second] {
        for bit in (0..20).rev() {
            let receive = net.post(B, with_bit(bit), 1);
            net.assert_delivered(receive, sends[bit]);
        }
    }
    assert_eq!(net.probe(B, ANY), None);
}

#[test]
fn a_probed_message_stays_and_a_claimed_one_goes_only_to_the_receive_that_names_it() {
    for len in [SMALL, MEDIUM, LARGE] {
        let mut net = Net::new();
        let send = net.send(A, B, message(1, len));
        net.deliver(A, B);
        // A probe describes the message, and leaves it.
        let (serial, arrival) = net.protocols[B].probe(&ANY).unwrap();
        assert_eq!((arrival, net.protocols[B].stored(serial)), (net.arrival(send), Some(arrival)));
        assert_eq!(net.claim(B, ANY), serial);
        let other = net.post(B, ANY, len);
        net.settle();
        assert_eq!(net.protocols[B].stored(serial), Some(net.arrival(send)));
        let receive = net.receive_stored(B, serial, len);
        net.assert_settles(receive, send);
        assert_eq!(net.outcome(other), None);
    }
}

#[test]
fn a_claim_is_good_once() {
    let mut net = Net::new();
    net.send(B, B, message(1, SMALL));
    let serial = net.claim(B, ANY);
    net.receive_stored(B, serial, SMALL);
    net.send(B, B, message(1, SMALL));
    let again = net.receive_stored(B, serial, SMALL);
    assert_eq!(net.outcome(again), Some(Outcome::Cancelled));
    assert_eq!((net.protocols[B].stored(serial), net.take_whole(B, serial)), (None, None));
}

#[test]
fn stored_bytes_are_handed_over_only_when_they_are_all_here() {
    let mut net = Net::new();
    let send = net.send(A, B, message(1, MEDIUM));
    net.send(A, B, message(2, LARGE));
    net.deliver(A, B);
    let serial = net.claim(B, ANY);
    assert_eq!(net.take_whole(B, serial), None);
    net.settle();
    assert_eq!(net.take_whole(B, serial).as_deref(), Some(net.bytes(send)));
    assert_eq!(net.counts(B, A).held_bytes, 0);
    let offer = net.claim(B, ANY);
    assert_eq!(net.take_whole(B, offer), None);
    assert!(net.protocols[B].stored(offer).is_some());
}

#[test]
fn handing_over_stored_bytes_ends_a_synchronous_send() {
    let mut net = Net::new();
    let send = net.send(A, B, synchronous(1, SMALL));
    net.settle();
    let serial = net.claim(B, ANY);
    assert_eq!(net.take_whole(B, serial).as_deref(), Some(net.bytes(send)));
    net.settle();
    assert_eq!(net.outcome(send), Some(Outcome::Sent));
}
