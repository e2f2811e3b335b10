//! The wire format.

use super::*;

/// A line for each of [`examples`]: its name, and its bytes in hexadecimal words.
const GOLDEN: &str = include_str!("../../../tests/golden/frames-v1.txt");

fn examples() -> Vec<(&'static str, Header, &'static [u8])> {
    let label =
        Label { context: 0xc1c2_c3c4, tag: 0xa1a2_a3a4_a5a6_a7a8, data: 0xd1d2_d3d4_d5d6_d7d8 };
    let ticket = Ticket(0x7172_7374);
    let eager = |len, kind, ack| Header::Eager { label, len, kind, ack };
    let offer = |len, region| Header::Offer { label, len, ticket, region };
    let help =
        |target| Control::Help(Invitation { ticket, target, len: 9, slot: 3, generation: 5 });
    let advice = Advice::default()
        .with(Class::of(16 << 10, BufferKind::Private), true)
        .with(Class::of(256 << 10, BufferKind::Heap), true);
    let control = |name, control| (name, Header::Control(control), &[][..]);
    vec![
        ("empty", eager(0, BufferKind::Private, None), b""),
        ("short", eager(32, BufferKind::Private, None), &[0x55; 32]),
        ("eager", eager(33, BufferKind::Private, None), &[0x55; 33]),
        ("eager-start", eager(0x1_0000, BufferKind::Heap, None), b"ab"),
        ("synchronous", eager(2, BufferKind::Private, Some(ticket)), b"ab"),
        ("more", Header::More, b"cd"),
        ("offer-heap", offer(5 << 32, HEAP), b""),
        ("offer-private", offer(1 << 57, PRIVATE), b""),
        ("offer-unreachable", offer(0, Region::default()), b""),
        ("data", Header::Data, b"ef"),
        control("pull", Control::Pull { ticket, range: 0x10..5 << 32 }),
        control("help-heap", help(HEAP)),
        control("help-unreachable", help(Region::default())),
        control("done", Control::Done(ticket)),
        control("withdraw", Control::Withdraw(ticket)),
        control("withdrawn", Control::Withdrawn(ticket)),
        control("credit", Control::Credit(0x4_0000)),
        control("advice", Control::Advice(advice)),
        control("expose", Control::Expose { ticket, len: 9 }),
        ("keys", Header::Control(Control::Keys(ticket)), b"gh"),
        control("starved", Control::Starved(9)),
        control("loan", Control::Loan(0x4_0000)),
    ]
}

#[test]
fn a_plain_frame_means_the_same_to_both_decoders_however_it_is_cut_or_relabelled() {
    for (name, header, payload) in examples() {
        let mut whole = frame(&header, payload);
        // Only a whole eager message that wants no answer is plain.
        let is_plain = matches!(name, "empty" | "short" | "eager");
        assert_eq!(Header::decode_plain(&whole).is_some(), is_plain, "{name}");
        for kind in 0..16 {
            whole[0] = kind;
            for cut in (0..=whole.len()).map(|len| &whole[..len]) {
                let expected = match Header::decode(cut) {
                    Ok((Header::Eager { label, len, ack: None, .. }, payload)) => {
                        (len == payload.len()).then_some((label, payload))
                    }
                    _ => None,
                };
                assert_eq!(Header::decode_plain(cut), expected, "{name} as kind {kind}");
            }
        }
    }
}

#[test]
fn frames_are_those_of_version_1_and_read_back() {
    let line = |(name, header, payload)| {
        let bytes = frame(&header, payload);
        assert_eq!(Header::decode(&bytes), Ok((header, payload)), "{name}");
        let words: Vec<_> = bytes.chunks(8).map(hex::encode).collect();
        format!("{name} {}", words.join(" "))
    };
    let lines: Vec<_> = examples().into_iter().map(line).collect();
    assert_eq!(lines, GOLDEN.lines().collect::<Vec<_>>());
}

#[test]
fn a_class_ends_at_a_power_of_two() {
    for (len, longest) in [(0, 1), (1, 1), (2, 2), (3, 4), (4096, 4096), (4097, 8192)] {
        assert_eq!(Class::of(len, BufferKind::Heap).longest(), longest, "{len}");
    }
    assert_eq!(Class::of(1 << 57, BufferKind::Heap).longest(), 1 << 57);
}
