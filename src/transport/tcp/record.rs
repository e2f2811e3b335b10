//! What a connection carries after its handshake: records, each a header of 8 bytes, a body, and padding to 8.
//!
//! | bytes | hold |
//! |---|---|
//! | 0 to 2 | the body's length |
//! | 3 | the kind, and in its top bit a request for TCP's own acknowledgement at once |
//! | 4 to 7 | the low half of how many bytes the sender has received, by all the pair's connections |

use crate::{protocol::wire::LONG_HEAD, shm::ring::Corrupt};

pub(super) const HEADER: usize = 8;
pub(super) const FRAME_PAYLOAD: usize = 64 << 10;
const HURRY: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum Kind {
    Frame = 1,
    /// It has only its header.
    Ack,
    /// The next frame has this number in its peer's RDMA lane, and those after it count on from there.
    Renumber,
    /// The last record. It has the reason.
    Goodbye,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    pub(crate) len: usize,
    pub(crate) ack: u32,
    /// The sender's kernel may be holding the next records back until this one is acknowledged.
    pub(crate) hurries: bool,
}

impl Header {
    #[inline]
    pub(crate) fn encode(self) -> [u8; HEADER] {
        let kind = self.kind as u8 | if self.hurries { HURRY } else { 0 };
        (self.len as u64 | u64::from(kind) << 24 | u64::from(self.ack) << 32).to_le_bytes()
    }

    #[inline]
    pub(crate) fn decode(bytes: [u8; HEADER]) -> Result<Self, Corrupt> {
        let word = u64::from_le_bytes(bytes);
        let (kind, len) = (
            Kind::from_repr((bytes[3] & !HURRY).into()).ok_or(Corrupt)?,
            word as usize % (1 << 24),
        );
        let is_valid = match kind {
            Kind::Frame => len <= LONG_HEAD + FRAME_PAYLOAD,
            Kind::Ack => len == 0,
            Kind::Renumber | Kind::Goodbye => len == size_of::<u32>(),
        };
        let header = Self { kind, len, ack: (word >> 32) as u32, hurries: bytes[3] & HURRY != 0 };
        is_valid.then_some(header).ok_or(Corrupt)
    }

    /// Of the whole record.
    #[inline]
    pub(crate) fn size(self) -> usize {
        HEADER + self.len.next_multiple_of(HEADER)
    }
}
