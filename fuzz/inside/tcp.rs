//! What anybody may send to a port, and what a client may send once it is in.

use super::Input;
use crate::{
    Address,
    transport::tcp::{handshake::Message, inbox::Inbox},
};

/// Reads `bytes` as a handshake message, and as records that come in pieces.
pub fn tcp(bytes: &[u8]) {
    message(bytes);
    // No fuzzer guesses the checksum of an address.
    if let Some((&[kind, split], rest)) = bytes.split_first_chunk() {
        let (start, fields) = rest.split_at(rest.len().min(split.into()));
        let address = crate::codec::checksummed(&[&Address::new(0, 0).to_bytes()[..3], fields]);
        let body = [start, &address, &[0; 16]].concat();
        message(&[b"nwT\x01", &[kind][..], &(body.len() as u16).to_le_bytes(), &body].concat());
    }

    let (cuts, stream) = bytes.split_at(bytes.len().min(16));
    let mut cuts = Input(cuts);
    assert_eq!(records(stream, || 1 + cuts.below(200)), records(stream, || usize::MAX));
}

fn message(bytes: &[u8]) {
    match Message::decode(bytes) {
        // It is shown to the user.
        Ok(Ok(Message::Refusal(_, why))) => assert!(!why.contains(char::is_control)),
        Ok(Ok(message)) => assert_eq!(Message::decode(&message.encode()), Ok(Ok(message))),
        Ok(Err(wanted)) => assert!(bytes.len() < wanted && wanted < 2000),
        Err(_) => {}
    }
}

/// The bodies, and whether garbage has ended them.
fn records(mut stream: &[u8], mut cut: impl FnMut() -> usize) -> (Vec<Vec<u8>>, bool) {
    let (mut inbox, mut bodies) = (Inbox::default(), Vec::new());
    loop {
        match inbox.front() {
            Ok(Some((header, body))) => {
                bodies.push(inbox.get(body).to_vec());
                inbox.pop(header);
            }
            Ok(None) if !stream.is_empty() => {
                let room = inbox.room();
                assert!((1..1 << 19).contains(&room.len()));
                let len = room.len().min(stream.len()).min(cut());
                room[..len].copy_from_slice(stream.split_off(..len).unwrap());
                let is_full = len == room.len();
                inbox.advance(len, is_full);
            }
            end => return (bodies, end.is_err()),
        }
    }
}
