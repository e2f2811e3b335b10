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

fn with_word(mut frame: Vec<u8>, at: usize, word: u64) -> Vec<u8> {
    frame[8 * at..][..8].copy_from_slice(&word.to_le_bytes());
    frame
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
fn a_cut_header_is_refused() {
    for whole in [frame(&eager(0, None), &[]), frame(&offer(), &[])] {
        for len in 0..whole.len() {
            assert_refused(Net::new(), &whole[..len], "a frame is shorter than its header");
        }
    }
}

#[test]
fn an_unknown_kind_is_refused() {
    for kind in [0, 13, 255] {
        let frame = with_word(vec![0; 56], 0, kind);
        assert_refused(Net::new(), &frame, "a frame is of no known kind");
    }
}

#[test]
fn a_payload_on_a_control_frame_is_refused() {
    // An offer may bring its keys, and no more.
    for (header, len) in [(offer(), 81), (Header::Control(Control::Credit(0)), 1)] {
        assert_refused(Net::new(), &frame(&header, &vec![1; len]), "a control frame has a payload");
    }
}

#[test]
fn an_impossible_length_is_refused() {
    let pull = control(Control::Pull { ticket: Ticket(0), range: 0..1 });
    for (frame, at) in [
        (frame(&eager(SMALL, None), &[]), 3),
        (frame(&offer(), &[]), 3),
        (control(help(Ticket(0), 1)), 3),
        (pull.clone(), 1),
        (pull, 2),
        (control(Control::Credit(0)), 1),
    ] {
        let frame = with_word(frame, at, (1 << 57) + 1);
        assert_refused(Net::new(), &frame, "a frame has an impossible length");
    }
}

#[test]
fn an_impossible_ticket_slot_or_generation_is_refused() {
    for (frame, at) in [
        (frame(&eager(SMALL, None), &[]), 4),
        (frame(&offer(), &[]), 4),
        (control(help(Ticket(0), 1)), 1),
        (control(help(Ticket(0), 1)), 2),
    ] {
        let frame = with_word(frame, at, 1 << 32);
        assert_refused(Net::new(), &frame, "a frame has an impossible number");
    }
}

#[test]
fn an_eager_frame_that_disagrees_with_its_length_is_refused() {
    for header in [eager(SMALL - 1, None), eager(SMALL + 1, Some(Ticket(0)))] {
        let frame = frame(&header, &[1; SMALL]);
        assert_refused(Net::new(), &frame, "an eager frame disagrees with its length");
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
fn a_message_inside_another_is_refused() {
    for header in [eager(0, None), offer()] {
        assert_refused(assembling(), &frame(&header, &[]), "a message began inside another");
    }
}

#[test]
fn bytes_past_the_end_of_a_message_are_refused() {
    for net in [Net::new(), assembling()] {
        let frame = frame(&Header::More, &[1; 2]);
        assert_refused(net, &frame, "a frame goes past the end of its message");
    }
}

#[test]
fn bytes_that_were_not_pulled_are_refused() {
    let mut pulling = Net::new();
    pulling.post(B, ANY, 1);
    pulling.send(A, B, message(1, LARGE));
    pulling.deliver(A, B);
    pulling.pull_all(B);
    for net in [Net::new(), pulling] {
        let frame = frame(&Header::Data, &[1; 2]);
        assert_refused(net, &frame, "a frame brings bytes that were not asked for");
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

#[test]
fn more_credit_than_was_spent_is_refused() {
    let mut net = Net::new();
    net.send(B, A, message(1, SMALL));
    let credit = control(Control::Credit(SMALL + OVERHEAD + 1));
    assert_refused(net, &credit, "more credit was returned than was spent");
}

#[test]
fn a_withdrawal_that_was_not_asked_for_is_refused() {
    let (net, ticket) = offering();
    let withdrawn = control(Control::Withdrawn(ticket));
    assert_refused(net, &withdrawn, "a frame withdraws a message that was not cancelled");
}
