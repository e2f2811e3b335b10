//! Frames that no correct peer sends. Each is refused by name, and harms no operation.

use super::*;

fn offer() -> Header {
    Header::Offer { label: Label::default(), len: 9, ticket: Ticket(0), region: PRIVATE }
}

fn help(ticket: Ticket, len: usize) -> Control {
    Control::Help(Invitation { ticket, target: HEAP, len, slot: 0, generation: 0 })
}

fn control(control: Control) -> Vec<u8> {
    frame(&Header::Control(control), &[])
}

fn with_word(frame: &[u8], at: usize, word: u64) -> Vec<u8> {
    [&frame[..8 * at], &word.to_le_bytes(), &frame[8 * at + 8..]].concat()
}

/// `B` refuses the frame from `A`, and losing `A` then ends all of `B`'s operations.
#[track_caller]
fn assert_refused(mut net: Net, frame: &[u8], why: &'static str) {
    net.post(B, directed(B, A), LARGE);
    assert_eq!(net.inject(A, B, frame), Err(Violation(why)));
    net.lose(B, A);
    let mut records = net.buffers.records.iter();
    assert!(records.all(|record| record.rank != B || record.outcome.is_some()));
}

/// `B` has made an offer to `A`.
fn offering() -> (Net, Ticket) {
    let mut net = Net::new();
    let send = net.send(B, A, message(1, LARGE));
    let ticket = net.ticket(send);
    (net, ticket)
}

/// `B` has the first frame of a message from `A`.
fn assembling() -> Net {
    let mut net = Net::new();
    net.send(A, B, message(1, FRAME + 1));
    net.deliver(A, B);
    net
}

#[test]
fn a_malformed_frame_is_refused() {
    let refused = |why, frame: &[u8]| assert_refused(Net::new(), frame, why);
    let headers = [eager(0, None), eager(SMALL, None), offer()];
    let [empty, small, offered] = headers.map(|it| frame(&it, &[]));
    let pull = Control::Pull { ticket: Ticket(0), range: 0..1 };
    let [pull, help, credit] = [pull, help(Ticket(0), 1), Control::Credit(0)].map(control);
    for whole in [&empty, &offered] {
        (0..whole.len()).for_each(|n| refused("a frame is shorter than its header", &whole[..n]));
    }
    for kind in [0, 13, 255] {
        refused("a frame is of no known kind", &with_word(&[0; 56], 0, kind));
    }
    // An offer may bring its keys, and no more.
    for (header, len) in [(offer(), 81), (Header::Control(Control::Credit(0)), 1)] {
        refused("a control frame has a payload", &frame(&header, &vec![1; len]));
    }
    for (good, at) in [(&small, 3), (&offered, 3), (&help, 3), (&pull, 1), (&pull, 2), (&credit, 1)]
    {
        refused("a frame has an impossible length", &with_word(good, at, (1 << 57) + 1));
    }
    // A ticket, a slot or a generation.
    for (good, at) in [(&small, 4), (&offered, 4), (&help, 1), (&help, 2)] {
        refused("a frame has an impossible number", &with_word(good, at, 1 << 32));
    }
    for header in [eager(SMALL - 1, None), eager(SMALL + 1, Some(Ticket(0)))] {
        refused("an eager frame disagrees with its length", &frame(&header, &[1; SMALL]));
    }
}

#[test]
fn an_eager_message_without_credit_is_refused_before_it_is_given_memory() {
    const WHY: &str = "an eager message was sent without credit";
    for len in [BUDGET - OVERHEAD + 1, 1 << 57] {
        assert_refused(Net::new(), &frame(&eager(len, None), &[1; FRAME]), WHY);
    }

    let (mut net, empty) = (Net::new(), frame(&eager(0, None), &[]));
    // Credit that has been returned is good once more, and only once.
    for _ in 0..4 {
        net.post(B, ANY, 0);
    }
    for _ in 0..4 + BUDGET / OVERHEAD {
        net.inject(A, B, &empty).unwrap();
    }
    let (protocol, host) = net.at(B);
    assert_eq!(protocol.accept_in_place(peer(B, A), &empty, host), Err(Violation(WHY)));
    assert_refused(net, &empty, WHY);
}

#[test]
fn a_frame_that_does_not_follow_from_the_earlier_ones_is_refused() {
    let [mut pulling, mut spent] = [(); 2].map(|()| Net::new());
    pulling.post(B, ANY, 1);
    pulling.send(A, B, message(1, LARGE));
    pulling.deliver(A, B);
    pulling.pull_all(B);
    spent.send(B, A, message(1, SMALL));
    let (offering, ticket) = offering();
    let [more, data] = [Header::More, Header::Data].map(|header| frame(&header, &[1; 2]));
    let [credit, withdrawn] =
        [Control::Credit(SMALL + OVERHEAD + 1), Control::Withdrawn(ticket)].map(control);
    for (net, frame, why) in [
        (assembling(), &frame(&eager(0, None), &[]), "a message began inside another"),
        (assembling(), &frame(&offer(), &[]), "a message began inside another"),
        (Net::new(), &more, "a frame goes past the end of its message"),
        (assembling(), &more, "a frame goes past the end of its message"),
        (Net::new(), &data, "a frame brings bytes that were not asked for"),
        (pulling, &data, "a frame brings bytes that were not asked for"),
        (spent, &credit, "more credit was returned than was spent"),
        (offering, &withdrawn, "a frame withdraws a message that was not cancelled"),
    ] {
        assert_refused(net, frame, why);
    }
}

#[test]
fn an_answer_to_no_send_or_a_second_answer_is_refused() {
    const WHY: &str = "a frame answers a message that was not sent";
    let pull = |ticket| Control::Pull { ticket, range: 0..1 };
    let answers: [fn(Ticket) -> Control; 4] =
        [Control::Done, pull, Control::Withdrawn, |ticket| help(ticket, 1)];
    for answer in answers {
        assert_refused(offering().0, &control(answer(Ticket(7))), WHY);
        for first in &answers[..2] {
            let (mut net, ticket) = offering();
            net.inject(A, B, &control(first(ticket))).unwrap();
            assert_refused(net, &control(answer(ticket)), WHY);
        }
        let (mut net, ticket) = offering();
        assert_eq!(net.inject(C, B, &control(answer(ticket))), Err(Violation(WHY)));
    }
}

#[test]
fn a_request_for_bytes_outside_a_message_is_refused() {
    let (_, ticket) = offering();
    let pull = |start, end| Control::Pull { ticket, range: start..end };
    for request in
        [pull(0, LARGE + 1), pull(5, 5), pull(6, 5), help(ticket, 0), help(ticket, LARGE + 1)]
    {
        let why = "a frame asks for bytes outside its message";
        assert_refused(offering().0, &control(request), why);
    }
}
