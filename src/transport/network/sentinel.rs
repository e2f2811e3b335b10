//! Detects an RDMA read that completed successfully without delivering its data.
//!
//! Soft-RoCE may do that after packet loss. It fills a buffer from the front, so we write a pattern
//! over the last bytes before the read, and check afterwards that it is gone.
#![allow(unsafe_code)]

use std::{ops::Range, ptr};

#[derive(Clone, Copy, Debug)]
pub(super) struct Sentinel([u8; 8]);

impl Sentinel {
    /// The real data may happen to equal the pattern, so each attempt passes another `number`.
    ///
    /// # Safety
    /// The bytes at these exposed addresses are ours to write.
    pub(super) unsafe fn place(number: u64, bytes: Range<usize>) -> Self {
        let sentinel = Self(number.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes());
        // SAFETY: the caller's promise. Volatile, since other reads of meaningless bytes may land there.
        sentinel.places(bytes).for_each(|(at, byte)| unsafe { at.write_volatile(byte) });
        sentinel
    }

    /// # Safety
    /// The `bytes` are those in which it was placed, and are still valid.
    pub(super) unsafe fn is_intact(self, bytes: Range<usize>) -> bool {
        // SAFETY: the caller's promise.
        self.places(bytes).all(|(at, byte)| unsafe { at.read_volatile() } == byte)
    }

    fn places(self, bytes: Range<usize>) -> impl Iterator<Item = (*mut u8, u8)> {
        bytes.rev().map(ptr::with_exposed_provenance_mut).zip(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_lasts_until_a_read_reaches_the_end_and_touches_nothing_else() {
        for len in [1, 2, 8, 100] {
            let mut room = vec![0u8; len + 2];
            let start = room.as_mut_ptr().wrapping_add(1);
            let bytes = || start.expose_provenance()..start.expose_provenance() + len;
            // SAFETY: the bytes are inside `room`.
            unsafe {
                let sentinel = Sentinel::place(1, bytes());
                start.write_bytes(7, len.saturating_sub(8));
                assert!(sentinel.is_intact(bytes()));
                start.write_bytes(7, len);
                assert!(!sentinel.is_intact(bytes()));
            }
            assert_eq!((room[0], room[len + 1]), (0, 0));
        }
    }
}
