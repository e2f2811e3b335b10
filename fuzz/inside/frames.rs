//! Frames survive the trip in both directions.

use super::Input;
use crate::protocol::{
    BufferKind, Label, Region, Ticket,
    wire::{Control, Header, Invitation, LONG_HEAD, SHORT_HEAD},
};

/// Reads `bytes` as a frame, and as the choices that make a header.
pub fn frames(bytes: &[u8]) {
    let plain = match Header::decode(bytes) {
        Ok((Header::Eager { label, len, ack: None, .. }, payload)) if len == payload.len() => {
            Some((label, payload))
        }
        _ => None,
    };
    assert_eq!(Header::decode_plain(bytes), plain);

    if let Ok((header, payload)) = Header::decode(bytes) {
        assert!([SHORT_HEAD, LONG_HEAD].contains(&(bytes.len() - payload.len())));
        assert!(bytes.ends_with(payload));
        match header {
            // A short header has no length of its own. The protocol refuses these.
            Header::Eager { len, .. } if len != payload.len() && len <= LONG_HEAD => {}
            Header::Eager { .. } | Header::More | Header::Data => round_trip(header, payload),
            Header::Offer { .. } | Header::Control(Control::Keys(_)) => round_trip(header, payload),
            Header::Control(_) => {
                assert!(payload.is_empty());
                round_trip(header, payload);
            }
        }
    }

    let header = header(&mut Input(bytes));
    let payload = match header {
        Header::Eager { len, .. } => len.min(100),
        _ => 0,
    };
    round_trip(header, &vec![7; payload]);
}

fn round_trip(mut header: Header, payload: &[u8]) {
    let head = header.encode();
    // Nor does a short header carry the kind of buffer, which only routes of long messages need.
    if let (Header::Eager { kind, .. }, SHORT_HEAD) = (&mut header, head.bytes().len()) {
        *kind = BufferKind::Private;
    }
    let frame = [head.bytes(), payload].concat();
    assert_eq!(Header::decode(&frame), Ok((header, payload)));
    assert!(Header::decode(&frame[..head.bytes().len() - 1]).is_err());
}

/// Any header with fields that a correct sender might write.
fn header(input: &mut Input<'_>) -> Header {
    let label = Label { context: input.word() >> 8, tag: input.word(), data: input.word() };
    let [len, end] = [(); 2].map(|()| input.word().min(1 << 57) as usize);
    let [ticket, slot, generation] = [(); 3].map(|()| input.word() as u32);
    let [address, heap_offset] = [(); 2].map(|()| Some(input.word()).filter(|&at| at != u64::MAX));
    let (ticket, region) = (Ticket(ticket), Region { address, heap_offset });
    Header::Control(match input.below(13) {
        0 => return Header::Eager { label, len, kind: region.kind(), ack: None },
        1 => return Header::Eager { label, len, kind: region.kind(), ack: Some(ticket) },
        2 => return Header::Offer { label, len, ticket, region },
        3 => Control::Pull { ticket, range: len..end },
        4 => Control::Help(Invitation { ticket, target: region, len, slot, generation }),
        5 => Control::Done(ticket),
        6 => Control::Withdraw(ticket),
        7 => Control::Withdrawn(ticket),
        8 => Control::Expose { ticket, len },
        9 => Control::Keys(ticket),
        10 => Control::Starved(len),
        11 => Control::Loan(len),
        _ => Control::Credit(len),
    })
}
