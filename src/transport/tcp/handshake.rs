//! What the two ends of a connection say before its records.
//!
//! ```text
//! caller                                 callee
//!                 <- Greeting            who has answered, and a nonce
//!   Hello ->                             a nonce, the caller's address, and a proof
//!                 <- Welcome | Refusal   the callee's address, and a proof
//! ```
//!
//! A proof covers its message and both nonces. Its key is the callee's secret, or for a connection that is made
//! again, one that both ends derived from the first. No address has its secret here.

use std::io;

use super::sockets::{Socket, Sockets};
use crate::{
    address::Address,
    codec::take,
    protocol::PeerId,
    secret::{self, Proof, Purpose, Secret},
};

const MAGIC: &[u8; 3] = b"nwT";
/// Covers the records too.
const VERSION: u8 = 1;
/// The magic, the version, the kind and the length.
const HEADER: usize = 7;
/// An address, and a little more.
const LONGEST_BODY: usize = 1200;
const LONGEST_REASON: usize = 300;

pub(crate) type Nonce = [u8; secret::LEN];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    Greeting {
        worker: u64,
        nonce: Nonce,
    },
    Hello(Call, Party),
    /// A listener's client is given its key, since it has no secret to derive one from.
    Welcome(Option<Ticket>, Party),
    Refusal(Refusal, String),
}

/// Why the caller has connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    /// It has the worker's address.
    First,
    /// The same, but it can do without the connection for now.
    Spare,
    /// It makes again the connection that the callee has this number for.
    Again(PeerId),
    /// It is a listener's client, with a word for the owner.
    Client(u64),
}

/// What each end says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Party {
    pub(crate) address: Address,
    /// Its number for the other.
    pub(crate) number: PeerId,
    /// How many connections the two have had.
    pub(crate) epoch: u32,
    /// How many bytes of records it has had by them.
    pub(crate) received: u64,
    pub(crate) nonce: Nonce,
    pub(crate) proof: Proof,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub(crate) key: Secret,
    pub(crate) is_trusted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum Refusal {
    /// For the reason in the text.
    Other,
    /// By a listener's owner.
    Rejected,
    Closing,
    /// It has no room, for the reason in the text.
    Full,
}

/// Why bytes are no message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub(crate) enum Garbage {
    #[display("something other than nearwire answered")]
    Foreign,
    #[display("it runs another version of nearwire; use one for the whole job")]
    Version,
}

impl Message {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (kind, body) = match self {
            Self::Refusal(refusal, why) => {
                (0, [*refusal as u8].into_iter().chain(why.bytes().take(LONGEST_REASON)).collect())
            }
            Self::Greeting { worker, nonce } => (1, [&worker.to_le_bytes()[..], nonce].concat()),
            Self::Hello(call, party) => {
                let (kind, word) = match *call {
                    Call::First => (2, 0),
                    Call::Spare => (3, 0),
                    Call::Again(number) => (4, number.0.into()),
                    Call::Client(word) => (5, word),
                };
                (kind, party.encode(&word.to_le_bytes()))
            }
            Self::Welcome(None, party) => (6, party.encode(&[])),
            Self::Welcome(Some(ticket), party) => {
                (7 + u8::from(ticket.is_trusted), party.encode(&ticket.key.0))
            }
        };
        [&MAGIC[..], &[VERSION, kind], &(body.len() as u16).to_le_bytes(), &body].concat()
    }

    /// The message that is all of `bytes`, or else how many bytes it has at least.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Result<Self, usize>, Garbage> {
        bytes.iter().zip(MAGIC).all(|(a, b)| a == b).then_some(()).ok_or(Garbage::Foreign)?;
        let Some((&[_, _, _, version, kind, low, high], body)) = bytes.split_first_chunk() else {
            return Ok(Err(HEADER));
        };
        match usize::from(u16::from_le_bytes([low, high])) {
            _ if version != VERSION => Err(Garbage::Version),
            len if len > LONGEST_BODY || len < body.len() => Err(Garbage::Foreign),
            len if len > body.len() => Ok(Err(HEADER + len)),
            _ => Self::decode_body(kind, body).map(Ok).ok_or(Garbage::Foreign),
        }
    }

    fn decode_body(kind: u8, mut body: &[u8]) -> Option<Self> {
        let body = &mut body;
        Some(match kind {
            0 => {
                let [refusal] = take(body)?;
                let why = String::from_utf8_lossy(body).replace(char::is_control, " ");
                Self::Refusal(Refusal::from_repr(refusal.into())?, why)
            }
            1 => {
                let worker = u64::from_le_bytes(take(body)?);
                Self::Greeting { worker, nonce: (*body).try_into().ok()? }
            }
            2..=5 => {
                let call = match (kind, u64::from_le_bytes(take(body)?)) {
                    (2, 0) => Call::First,
                    (3, 0) => Call::Spare,
                    (4, number) => Call::Again(PeerId(number.try_into().ok()?)),
                    (5, word) => Call::Client(word),
                    _ => return None,
                };
                Self::Hello(call, Party::decode(body)?)
            }
            6 => Self::Welcome(None, Party::decode(body)?),
            7 | 8 => {
                let ticket = Ticket { key: Secret(take(body)?), is_trusted: kind == 8 };
                Self::Welcome(Some(ticket), Party::decode(body)?)
            }
            _ => return None,
        })
    }

    /// The bytes of a `Hello` or `Welcome`, with its proof made. `challenge` is the other end's nonce.
    pub(super) fn proven(&self, key: Option<Secret>, challenge: &Nonce) -> Vec<u8> {
        let mut bytes = self.encode();
        let (body, proof) = bytes.split_last_chunk_mut().expect("it ends with its proof");
        key.inspect(|key| *proof = key.prove(self.purpose(), &[challenge, body]));
        bytes
    }

    pub(super) fn is_proven(&self, key: Secret, challenge: &Nonce) -> bool {
        let bytes = self.encode();
        let verifies = |(body, proof)| key.verifies(self.purpose(), &[challenge, body], proof);
        bytes.split_last_chunk().is_some_and(verifies)
    }

    fn purpose(&self) -> Purpose {
        if matches!(self, Self::Hello(..)) { Purpose::Hello } else { Purpose::Welcome }
    }
}

impl Party {
    fn encode(&self, first: &[u8]) -> Vec<u8> {
        let words = [self.number.0, self.epoch].map(u32::to_le_bytes).concat();
        let address = self.address.public().to_bytes();
        [first, &words, &self.received.to_le_bytes(), &self.nonce, &address, &self.proof].concat()
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let number =
            Some(PeerId(u32::from_le_bytes(take(bytes)?))).filter(|&it| it != PeerId::OWN)?;
        let (epoch, received) =
            (u32::from_le_bytes(take(bytes)?), u64::from_le_bytes(take(bytes)?));
        let (nonce, (address, &proof)) = (take(bytes)?, bytes.split_last_chunk()?);
        let address =
            Address::from_bytes(address).ok().filter(|it| it.secret.is_none() && !it.is_brief())?;
        Some(Self { address, number, epoch, received, nonce, proof })
    }
}

/// The key for the later connections of a pair whose first had these nonces.
pub(super) fn session_key(secret: Secret, callee: &Nonce, caller: &Nonce) -> Secret {
    Secret(secret.prove(Purpose::Session, &[callee, caller]))
}

/// The part of a message that has come. It reads no further, since records may follow.
#[derive(Debug, Default)]
pub(super) struct Reader(Vec<u8>);

#[derive(Debug)]
pub(super) enum Unread {
    Garbage(Garbage),
    Ended(io::Error),
}

impl Reader {
    pub(super) fn read(
        &mut self,
        sockets: &mut dyn Sockets,
        socket: Socket,
    ) -> Result<Option<Message>, Unread> {
        loop {
            let len = match Message::decode(&self.0).map_err(Unread::Garbage)? {
                Ok(message) => {
                    self.0.clear();
                    return Ok(Some(message));
                }
                Err(len) => len,
            };
            let mut room = [0; LONGEST_BODY];
            match sockets.read(socket, &mut room[..len - self.0.len()]) {
                Ok(0) => return Err(Unread::Ended(io::Error::other("it hung up"))),
                Ok(len) => self.0.extend(&room[..len]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(Unread::Ended(error)),
            }
        }
    }
}

/// A new socket has room for these few bytes. If it has failed, the next read says so.
pub(super) fn say(sockets: &mut dyn Sockets, socket: Socket, bytes: &[u8]) {
    _ = sockets.write(socket, &[io::IoSlice::new(bytes)]);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn party() -> Party {
        let address = Address { port: 9, ips: vec![[10, 0, 0, 1].into()], ..Address::new(5, 0) };
        Party { address, number: PeerId(3), epoch: 2, received: 99, nonce: [1; 16], proof: [0; 16] }
    }

    #[test]
    fn messages_survive_the_trip_and_a_part_of_one_asks_for_more() {
        let ticket = Ticket { key: Secret([4; 16]), is_trusted: true };
        let calls = [Call::First, Call::Spare, Call::Again(PeerId(8)), Call::Client(u64::MAX)];
        let others = [
            Message::Greeting { worker: 7, nonce: [2; 16] },
            Message::Welcome(None, party()),
            Message::Welcome(Some(ticket), party()),
            Message::Refusal(Refusal::Full, "no".into()),
        ];
        for message in calls.map(|call| Message::Hello(call, party())).into_iter().chain(others) {
            let bytes = message.encode();
            for len in 0..bytes.len() {
                let wanted = Message::decode(&bytes[..len]).unwrap().unwrap_err();
                assert!(len < wanted && wanted <= bytes.len());
            }
            assert_eq!(Message::decode(&bytes), Ok(Ok(message)));
        }
        assert_eq!(Message::decode(b"G"), Err(Garbage::Foreign));
        assert_eq!(Message::decode(b"nwT\x09\x01\0\0"), Err(Garbage::Version));
    }

    #[test]
    fn a_proof_holds_only_for_its_key_its_challenge_and_every_bit_of_its_message() {
        let (key, challenge) = (Secret([6; 16]), [7; 16]);
        let bytes = Message::Hello(Call::First, party()).proven(Some(key), &challenge);
        let holds = |bytes: &[u8], key, challenge| matches!(Message::decode(bytes), Ok(Ok(message)) if message.is_proven(key, challenge));
        assert!(holds(&bytes, key, &challenge));
        assert!(!holds(&bytes, Secret([5; 16]), &challenge) && !holds(&bytes, key, &[8; 16]));
        assert!(crate::codec::damaged(&bytes).all(|bytes| !holds(&bytes, key, &challenge)));
    }
}
