//! The messages that two local workers exchange over a Unix socket.
//!
//! The dialler sends `Hello`, the listener `Welcome`, and each then `Ready`. The middle two carry their sender's
//! inbound ring, doorbell, heap and pidfd. `Hello` carries none, since the kernel limits the descriptors that a user
//! has in flight, and a listener may be long in answering. Neither side writes a frame before both hold them all.
//! After that the socket carries only wake-ups, and its EOF signals disconnection.

use super::cma::Guard;
use crate::numa::Place;

/// Covers the layout of the rings and frames too.
const VERSION: u8 = 5;
const MAGIC: &[u8; 2] = b"nw";
const UNKNOWN: u64 = u64::MAX;

/// No message is longer.
pub(crate) const MAX_LEN: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    /// Worker ids.
    pub(crate) from: u64,
    pub(crate) to: u64,
    /// The sender's number for this connection, and the lane's place in its doorbell.
    pub(crate) number: u32,
    pub(crate) lane: u32,
    /// The receiver's number for it, if a listener's owner has given it one. Otherwise zero.
    pub(crate) callee: u32,
    pub(crate) guard: Guard,
    /// The sender's xpmem segment, or zero.
    pub(crate) xpmem: u64,
    pub(crate) place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    Hello(Greeting),
    Welcome(Greeting),
    Ready,
    Wake,
    /// The sender is closing the connection, for this reason.
    Refusal(String),
}

impl Message {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (kind, body) = match self {
            Self::Refusal(why) => (0, why.bytes().take(MAX_LEN - 4).collect()),
            Self::Hello(greeting) => (1, greeting.encode()),
            Self::Welcome(greeting) => (2, greeting.encode()),
            Self::Ready => (3, Vec::new()),
            Self::Wake => (4, Vec::new()),
        };
        [&MAGIC[..], &[VERSION, kind], &body].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, &'static str> {
        const GARBLED: &str = "the handshake was garbled";
        match bytes.strip_prefix(MAGIC).ok_or(GARBLED)? {
            // Every version understands a refusal.
            [_, 0, why @ ..] => {
                Ok(Self::Refusal(String::from_utf8_lossy(why).replace(char::is_control, " ")))
            }
            [VERSION, 1, body @ ..] => Greeting::decode(body).map(Self::Hello).ok_or(GARBLED),
            [VERSION, 2, body @ ..] => Greeting::decode(body).map(Self::Welcome).ok_or(GARBLED),
            [VERSION, 3] => Ok(Self::Ready),
            [VERSION, 4] => Ok(Self::Wake),
            [] | [VERSION, ..] => Err(GARBLED),
            _ => Err(
                "the two sides run incompatible versions of nearwire; use one for the whole job",
            ),
        }
    }
}

impl Greeting {
    fn encode(&self) -> Vec<u8> {
        let Place { core, l3, node, socket } = self.place;
        let place = [core, l3, node, socket].map(|id| id.map_or(UNKNOWN, u64::from));
        let numbers = [self.number, self.lane, self.callee].map(u64::from);
        let rest = [self.from, self.to, self.guard.address, self.guard.value, self.xpmem];
        numbers.into_iter().chain(rest).chain(place).flat_map(u64::to_le_bytes).collect()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (words, []) = bytes.as_chunks() else { return None };
        let words: [[u8; 8]; 12] = words.try_into().ok()?;
        let [number, lane, callee, from, to, address, value, xpmem, place @ ..] =
            words.map(u64::from_le_bytes);
        let [core, l3, node, socket] = place.map(|id| u32::try_from(id).ok());
        let (guard, place) = (Guard { address, value }, Place { core, l3, node, socket });
        let [number, lane, callee] = [number, lane, callee].map(|it| u32::try_from(it).ok());
        Some(Self { from, to, number: number?, lane: lane?, callee: callee?, guard, xpmem, place })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_the_trip_and_cut_ones_do_not() {
        let place = Place { core: None, l3: Some(3), node: Some(0), socket: Some(8) };
        let guard = Guard { address: 4, value: 5 };
        let greeting =
            Greeting { from: 1, to: 2, number: 7, lane: 3, callee: 9, guard, xpmem: 6, place };
        for message in
            [Message::Hello(greeting), Message::Welcome(greeting), Message::Ready, Message::Wake]
        {
            let bytes = message.encode();
            assert_eq!(Message::decode(&bytes), Ok(message));
            assert!((0..bytes.len()).all(|len| Message::decode(&bytes[..len]).is_err()));
        }
    }

    #[test]
    fn another_version_is_named_and_can_still_refuse() {
        assert!(Message::decode(b"nw\x01\x03").unwrap_err().contains("versions"));
        assert_eq!(Message::decode(b"nw\x01\x00no"), Ok(Message::Refusal("no".into())));
    }
}
