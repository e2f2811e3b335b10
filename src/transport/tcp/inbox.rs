//! The records that have been read from a peer, and not yet taken.

use std::ops::Range;

use super::record::{HEADER, Header};
use crate::shm::ring::Corrupt;

/// A read grows from the first of these to the second while it fills its room. That keeps an idle peer small,
/// and a busy one's bytes in the L2 cache.
const FIRST_READ: usize = 1 << 10;
const LONGEST_READ: usize = 256 << 10;

#[derive(Default, derive_more::Debug)]
#[debug("Inbox({start}..{end})")]
pub(crate) struct Inbox {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// How far a read may go, unless the first record ends beyond that.
    reach: usize,
    /// All that has ever been read.
    pub(super) received: u64,
}

impl Inbox {
    /// The first record and the place of its body, once it is whole.
    #[inline]
    pub(crate) fn front(&self) -> Result<Option<(Header, Range<usize>)>, Corrupt> {
        let header = self.header().transpose()?.filter(|it| self.start + it.size() <= self.end);
        Ok(header.map(|header| (header, self.start + HEADER..self.start + HEADER + header.len)))
    }

    /// Its bytes stay where they are until the next [`room`](Self::room) or [`trim`](Self::trim).
    #[inline]
    pub(crate) fn pop(&mut self, header: Header) {
        self.start += header.size();
    }

    #[inline]
    pub(crate) fn get(&self, range: Range<usize>) -> &[u8] {
        &self.bytes[range]
    }

    /// Where to read to. It ends where a record does once that is past the reach, so no body is ever moved.
    pub(crate) fn room(&mut self) -> &mut [u8] {
        let least_end = match self.header() {
            Some(Ok(header)) if self.start + header.size() > self.end => self.start + header.size(),
            // Only a peer that has gone is read further than its first whole record.
            Some(_) => self.end + FIRST_READ.max(self.reach),
            None => {
                self.bytes.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
                FIRST_READ
            }
        };
        let end = least_end.max(self.reach);
        if self.bytes.len() < end {
            self.bytes.resize(end, 0);
        }
        &mut self.bytes[self.end..end]
    }

    /// `len` bytes have been read into the room, which `is_full` or not.
    #[inline]
    pub(crate) fn advance(&mut self, len: usize, is_full: bool) {
        self.end += len;
        self.received += len as u64;
        if is_full {
            self.reach = (4 * self.end).min(LONGEST_READ);
        }
    }

    /// Frees what it does not need now.
    pub(super) fn trim(&mut self) {
        self.bytes = self.bytes[self.start..self.end].to_vec();
        (self.start, self.end, self.reach) = (0, self.bytes.len(), 0);
    }

    #[inline]
    fn header(&self) -> Option<Result<Header, Corrupt>> {
        self.bytes[self.start..self.end].first_chunk().map(|&bytes| Header::decode(bytes))
    }
}
