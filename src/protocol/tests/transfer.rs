//! How bytes travel: thresholds, advice, fragments, movers, full lanes and notices.

use super::*;

/// The first frame of a message to `B`, which is then received.
fn first_frame(net: &mut Net, message: Message) -> String {
    let (receive, send) = (net.post(B, ANY, message.len), net.send(A, B, message));
    net.assert_settles(receive, send);
    net.wire(A, B).split(' ').next().unwrap().to_owned()
}

fn advise(net: &mut Net, advice: Advice) {
    let (protocol, host) = net.at(B);
    protocol.advise(peer(B, A), advice, host);
    net.settle();
}

/// Every notice that `me` has, in a form that can be compared.
fn notices(net: &mut Net, me: Rank) -> Vec<String> {
    let protocol = &mut net.protocols[me];
    let any = protocol.has_notices();
    let notices: Vec<_> = std::iter::from_fn(|| protocol.next_notice()).map(text).collect();
    assert_eq!(any, !notices.is_empty());
    notices
}

fn text(notice: Notice) -> String {
    format!("{notice:?}")
}

#[test]
fn every_length_meets_every_capacity_in_either_order() {
    let lens = [0, 1, 32, 33, FRAME, FRAME + 1, 2 * FRAME, LIMIT, LIMIT + 1];
    for (len, capacity) in lens.into_iter().flat_map(|len| lens.map(|capacity| (len, capacity))) {
        let mut net = Net::new();
        let early = net.post(B, ANY, capacity);
        let sends = [(); 2].map(|()| net.send(A, B, message(1, len)));
        net.settle();
        let late = net.post(B, ANY, capacity);
        net.assert_settles(early, sends[0]);
        net.assert_delivered(late, sends[1]);
    }
}

#[test]
fn an_eager_message_is_cut_into_full_frames() {
    for (len, frames) in
        [(FRAME, "Eager"), (FRAME + 1, "Eager More"), (3 * FRAME, "Eager More More")]
    {
        let mut net = Net::new();
        let send = net.send(A, B, message(1, len));
        assert_eq!(net.wire(A, B), frames);
        assert_eq!(net.outcome(send), Some(Outcome::Sent));
    }
}

#[test]
fn messages_are_eager_up_to_the_floor_or_if_advised_the_ceiling_unless_a_limit_is_set() {
    for (limit, advised, longest) in [
        (None, false, 8192),
        (None, true, 256 << 10),
        (Some(100), true, 100),
        (Some(9000), false, 9000),
    ] {
        let mut net = Net::with(limit, WIDE);
        if advised {
            advise(&mut net, Advice(u64::MAX));
        }
        for len in [longest, longest + 1, 9000] {
            let kind = if len <= longest { "Eager" } else { "Offer" };
            assert_eq!(first_frame(&mut net, message(1, len)), kind, "{len} under {limit:?}");
        }
    }
}

#[test]
fn advice_makes_one_class_eager_until_it_is_taken_back() {
    let mut net = Net::with(None, WIDE);
    let class = Class::of(32 << 10, BufferKind::Heap);
    let from_heap = |len| Message { region: HEAP, ..message(1, len) };
    let advice = Advice::default().with(class, true);
    advise(&mut net, advice);
    for (len, kind) in [(16384, "Offer"), (16385, "Eager"), (32768, "Eager"), (32769, "Offer")] {
        assert_eq!(first_frame(&mut net, from_heap(len)), kind, "{len}");
    }
    assert_eq!(first_frame(&mut net, message(1, 32768)), "Offer");
    advise(&mut net, advice.with(class, false));
    assert_eq!(first_frame(&mut net, from_heap(32768)), "Offer");
}

/// The engine sends advice whenever it differs from the last.
#[test]
fn advice_changes_only_when_it_has_something_new_to_say() {
    let class = |len| Class::of(len, BufferKind::Private);
    let advice = Advice::default().with(class(16 << 10), true);
    assert_eq!(advice.with(class(16 << 10), true), advice);
    assert_eq!(advice.with(class(32 << 10), false), advice);
    assert_eq!(advice.with(class(EAGER_FLOOR), true), advice);
    assert_eq!(advice.with(class(EAGER_CEILING + 1), true), advice);
}

#[test]
fn a_synchronous_send_ends_only_once_it_is_matched() {
    for (len, kind) in [(0, "Eager"), (FRAME, "Eager"), (FRAME + 1, "Offer")] {
        let mut net = Net::new();
        let send = net.send(A, B, synchronous(1, len));
        net.settle();
        assert_eq!((net.wire(A, B).as_str(), net.outcome(send)), (kind, None));
        net.assert_next(ANY, len, send);
        net.wire(A, B);
        assert_eq!(first_frame(&mut net, synchronous(1, len)), kind);
    }
}

#[test]
fn a_mover_may_fail_at_any_point_and_the_lane_brings_the_rest() {
    for (direct, answer, frames) in [
        (0, "Pull", "Offer Data Data Data Data Data"),
        (LARGE - FRAME - 1, "Pull", "Offer Data Data"),
        (LARGE - 1, "Pull", "Offer Data"),
        (LARGE, "Done", "Offer"),
    ] {
        let mut net = Net::new();
        let receive = net.post(B, ANY, LARGE);
        let send = net.send(A, B, Message { region: HEAP, ..message(1, LARGE) });
        net.deliver_all(A, B);
        let fetch = net.next_fetch(B).unwrap();
        assert_eq!((fetch.region, net.outcome(send), net.outcome(receive)), (HEAP, None, None));
        net.fetch(B, fetch, direct);
        net.assert_settles(receive, send);
        assert_eq!([net.wire(B, A), net.wire(A, B)], [answer, frames]);
        assert_eq!(net.counts(B, A).pulled_bytes, (LARGE - direct) as u64);
    }
}

#[test]
fn an_offer_to_an_empty_buffer_needs_no_mover() {
    let mut net = Net::new();
    let (receive, send) = (net.post(B, ANY, 0), net.send(A, B, message(1, LARGE)));
    net.assert_settles(receive, send);
    assert_eq!(net.wire(B, A), "Done");
}

#[test]
fn a_receive_takes_over_a_message_that_is_still_arriving() {
    let mut net = Net::new();
    let send = net.send(A, B, message(1, MEDIUM));
    net.deliver(A, B);
    net.deliver(A, B);
    let receive = net.post(B, ANY, MEDIUM);
    assert_eq!((net.outcome(receive), net.counts(B, A).held_bytes), (None, 0));
    net.assert_settles(receive, send);
}

#[test]
fn sends_wait_for_the_lane_to_open() {
    let mut net = Net::unopened(Some(LIMIT));
    let sends = [MEDIUM, LARGE, 0].map(|len| net.send(A, B, message(1, len)));
    assert_eq!(net.send_at_once(A, C, message(1, 0)), None);
    assert_eq!(net.protocols[A].backlogged(), []);
    net.open(A, B, TERMS);
    let receives = sends.map(|_| net.post(B, ANY, LARGE));
    net.settle();
    receives.into_iter().zip(sends).for_each(|(receive, send)| net.assert_delivered(receive, send));
}

#[test]
fn a_peer_is_backlogged_once_and_only_while_frames_wait() {
    let mut net = Net::with_room(0);
    for to in [B, C, B] {
        net.send(A, to, message(1, SMALL));
    }
    assert_eq!(net.protocols[A].backlogged(), [peer(A, B)]);
    net.lanes[A][B].room = 2;
    net.flush(A);
    assert_eq!(net.protocols[A].backlogged(), []);
}

#[test]
fn a_message_never_goes_at_once_past_another() {
    // Behind a whole message, and behind the rest of one.
    for room in [0, 1] {
        let mut net = Net::with_room(room);
        net.send(A, B, message(1, MEDIUM));
        net.lanes[A][B].room = 9;
        assert_eq!(net.send_at_once(A, B, message(1, 0)), None);
    }
}

#[test]
fn new_messages_and_pulled_bytes_take_turns() {
    let mut net = Net::new();
    net.post(B, ANY, LARGE);
    net.send(A, B, message(1, LARGE));
    net.begin_pull();
    net.lanes[A][B].room = 0;
    net.send(A, B, message(2, MEDIUM));
    net.send(A, B, message(3, SMALL));
    net.lanes[A][B].room = 99;
    net.settle();
    assert_eq!(net.wire(A, B), "Offer Eager Data More Data More Data Eager Data Data");
}

#[test]
fn an_unexpected_message_may_be_left_in_the_lane() {
    for len in [SMALL, MEDIUM, LARGE] {
        let mut net = Net::new();
        let send = net.send(A, B, message(1, len));
        let (arrival, frame) = (net.arrival(send), net.lanes[A][B].frames[0].clone());
        let offer = |net: &mut Net| {
            let (protocol, host) = net.at(B);
            protocol.on_frame(peer(B, A), &frame, |seen| *seen == arrival, host)
        };
        assert_eq!(offer(&mut net), Ok(Verdict::Left(arrival)));
        assert_eq!((net.probe(B, ANY), net.counts(B, A)), (None, Counts::default()));

        let receive = net.post(B, ANY, len);
        assert_eq!(offer(&mut net), Ok(Verdict::Consumed));
        net.lanes[A][B].frames.pop_front();
        net.assert_settles(receive, send);
    }
}

#[test]
fn a_message_is_read_in_place_only_if_it_is_one_frame() {
    for (message, whole) in
        [(synchronous(1, FRAME), true), (message(1, MEDIUM), false), (message(1, LARGE), false)]
    {
        let mut net = Net::new();
        let send = net.send(A, B, message);
        let frame = net.lanes[A][B].frames[0].clone();
        let (protocol, host) = net.at(B);
        let bytes = protocol.accept_in_place(peer(B, A), &frame, host);
        assert_eq!(bytes, Ok(whole.then(|| net.bytes(send))));
        assert_eq!(net.counts(B, A).eager_messages, u64::from(whole));
        net.flush(B);
        assert_eq!(net.wire(B, A), if whole { "Done" } else { "" });
    }
}

#[test]
fn eager_messages_above_the_floor_are_noticed_at_both_ends() {
    let mut net = Net::with(Some(1 << 20), WIDE);
    net.send(A, B, message(1, EAGER_FLOOR));
    net.deliver_all(A, B);
    assert_eq!(notices(&mut net, B), [""; 0]);

    let (source, class) = (peer(B, A), Class::of(20_000, BufferKind::Heap));
    net.send(A, B, Message { region: HEAP, ..message(1, 20_000) });
    net.deliver(A, B);
    assert_eq!(notices(&mut net, B), [text(Notice::Streaming(source, class))]);
    net.deliver(A, B);
    assert_eq!(notices(&mut net, B), [text(Notice::Streamed(source, class, 20_000))]);
}

#[test]
fn the_end_of_a_pull_is_noticed_in_the_class_of_the_bytes_moved() {
    let mut net = Net::new();
    net.post(B, ANY, 100);
    net.send(A, B, Message { region: HEAP, ..message(1, LARGE) });
    net.begin_pull();
    net.deliver_all(A, B);
    let streamed = Notice::Streamed(peer(B, A), Class::of(100, BufferKind::Heap), 100);
    assert_eq!(notices(&mut net, B), [text(streamed)]);
}

#[test]
fn an_invitation_is_noticed_and_leaves_the_send_waiting() {
    let mut net = Net::new();
    net.post(A, ANY, 0);
    let send = net.send(A, B, message(1, LARGE));
    let ticket = net.ticket(send);
    let invitation = Invitation { ticket, target: HEAP, len: LARGE, slot: 2, generation: 7 };
    net.inject(B, A, &frame(&Header::Control(Control::Help(invitation)), &[])).unwrap();
    assert_eq!(notices(&mut net, A), [text(Notice::Help(peer(A, B), OpId(ticket.0), invitation))]);
    assert_eq!(net.outcome(send), None);
}

#[test]
fn traffic_is_counted_for_each_peer() {
    let mut net = Net::new();
    for (tag, len) in [(1, SMALL), (2, LARGE), (2, LARGE)] {
        net.post(B, tagged(tag), len);
    }
    for (tag, len) in [(1, SMALL), (2, LARGE), (2, LARGE), (3, SMALL), (3, MEDIUM), (3, LARGE)] {
        net.send(A, B, message(tag, len));
    }
    net.settle();
    let expected = Counts {
        eager_messages: 3,
        eager_bytes: (2 * SMALL + MEDIUM) as u64,
        pulled_messages: 2,
        pulled_bytes: 2 * LARGE as u64,
        unexpected: 3,
        held_bytes: (SMALL + MEDIUM) as u64,
    };
    assert_eq!([net.counts(B, A), net.counts(B, C)], [expected, Counts::default()]);
}

#[test]
fn pulled_bytes_are_not_starved_by_a_lane_with_room_for_one_frame() {
    let mut net = Net::with_room(1);
    net.post(B, ANY, 2 * FRAME);
    net.send(A, B, message(1, LARGE));
    net.begin_pull();
    for _ in 0..4 {
        net.send(A, B, message(2, SMALL));
    }
    net.settle();
    assert_eq!(net.wire(A, B), "Offer Eager Data Eager Data Eager Eager");
}

#[test]
#[should_panic = "frames must hold a short message"]
fn a_transport_may_not_have_frames_that_would_cut_a_short_message() {
    Net::with(None, Terms { frame_payload: 31, ..TERMS });
}
