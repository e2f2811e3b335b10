//! How a message is cut up for the direct movers. Both sides work it out from its length.

use crate::{
    mover::Mover,
    protocol::Region,
    shm::{LINE, claim::MAX_CHUNKS, copy::Stores},
    transport::Chunk,
};

/// Long enough to hide a system call, and short enough to share out evenly.
const CHUNK: usize = 256 << 10;
/// Up to this length a reused buffer stays in the two cores' caches, so the helper is kept to its
/// own half even when it is ahead.
const CACHED: usize = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Chunks {
    len: usize,
    size: usize,
}

impl Chunks {
    /// For a receiver that copies it all.
    pub(super) fn alone(len: usize) -> Self {
        Self { len, size: CHUNK.max(len / MAX_CHUNKS as usize) }
    }

    pub(super) fn shared(len: usize) -> Self {
        // An even number of equal chunks, so that the halves are equal too.
        let count = len.div_ceil(CHUNK).next_multiple_of(2).clamp(2, MAX_CHUNKS as usize - 1);
        Self { len, size: len.div_ceil(count).next_multiple_of(LINE).max(LINE) }
    }

    pub(super) fn count(self) -> u32 {
        self.len.div_ceil(self.size) as u32
    }

    /// The first chunks, which the receiver does not offer to the helper.
    pub(super) fn kept(self) -> u32 {
        if self.len <= CACHED { self.count().div_ceil(2) } else { 1 }
    }

    /// Where a chunk starts, or the message ends.
    pub(super) fn offset(self, index: u32) -> usize {
        (index as usize).saturating_mul(self.size).min(self.len)
    }

    /// Empty if there is no such chunk.
    pub(super) fn chunk(self, index: u32, mover: Mover, ours: *mut u8, theirs: Region) -> Chunk {
        let offset = self.offset(index);
        let len = self.size.min(self.len - offset);
        Chunk { mover, ours, theirs, offset, len, stores: Stores::for_message(self.len) }
    }
}
