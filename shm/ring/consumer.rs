//! The reading end of a ring.
#![allow(unsafe_code)]

use std::{
    io,
    ops::Range,
    os::fd::BorrowedFd,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::{End, FRAMES, MARK, PARTIAL, RELEASED, WHOLE, WRAP, footprint, max_frame};
use crate::shm::{LINE, copy::prefetch, segment::Segment};

/// How many lines of a long frame are asked for as soon as it is seen.
const EARLY_LINES: usize = 8;

/// Room is handed back once this much has been read.
fn batch(capacity: usize) -> usize {
    (capacity / 4).min(4096)
}

/// The ring holds a mark that no producer writes. It cannot be used any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the ring's memory was overwritten by something other than its producer")]
#[non_exhaustive]
pub struct Corrupt;

/// The reading end of a ring.
#[derive(Debug)]
pub struct Consumer {
    segment: Segment,
    capacity: usize,
    max_frame: usize,
    /// Bytes read since the ring was made. The next frame is here, modulo the capacity.
    read: u64,
    /// The lines before this have had their first word zeroed.
    zeroed: u64,
    /// When `read` gets here, a batch is handed back.
    release_at: u64,
    /// Where the frame after that one is, once that one has been seen. Until then, `read`.
    next: u64,
    /// How far unfinished frames have been prefetched.
    prefetched: u64,
}

impl Consumer {
    /// Takes the reading end of a ring from [`create`](super::create). It can be taken only once.
    ///
    /// # Safety
    /// While this end lives, nothing but the ring's two ends may write to its memory, in any
    /// process, by a descriptor or a mapping. The ends lend that memory as slices.
    pub unsafe fn attach(ring: BorrowedFd<'_>) -> io::Result<Self> {
        Self::attach_private(ring)
    }

    /// For a descriptor that never leaves the library.
    pub(crate) fn attach_private(ring: BorrowedFd<'_>) -> io::Result<Self> {
        let segment = super::attach(ring, End::Consumer)?;
        let capacity = segment.len() - FRAMES;
        Ok(Self {
            segment,
            capacity,
            max_frame: max_frame(capacity),
            read: 0,
            zeroed: 0,
            release_at: batch(capacity) as u64,
            next: 0,
            prefetched: 0,
        })
    }

    /// The oldest frame, in place. It stays in the ring until [`pop`](Self::pop).
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<&[u8]>, Corrupt> {
        self.look(|_| ())
    }

    /// Drops the frame that [`peek`](Self::peek) returned, if it returned one. Its room is handed
    /// back by a later `peek`, which keeps that work off the path from a request to its reply.
    #[inline(always)]
    pub fn pop(&mut self) {
        self.read = self.next;
    }

    /// The next frame, if it is one line long, and no room is due to be handed back first. It makes no
    /// call, so a loop over frames keeps its registers.
    #[inline(always)]
    pub(crate) fn peek_line(&mut self) -> Option<&[u8]> {
        let read = Some(self.read).filter(|&read| read < self.release_at)?;
        let (offset, mark) = self.mark();
        let len = (mark ^ WHOLE) as usize;
        (len <= LINE - MARK).then_some(())?;
        self.next = read + LINE as u64;
        // SAFETY: as in `frame`, since the ring is a whole number of lines.
        Some(unsafe { self.segment.bytes(FRAMES + offset + MARK, len) })
    }

    /// [`peek`](Self::peek), which also calls `released` after handing room back.
    #[inline(always)]
    pub(crate) fn look(&mut self, released: impl Fn(&Segment)) -> Result<Option<&[u8]>, Corrupt> {
        if self.read >= self.release_at {
            self.release(0);
            released(&self.segment);
        }
        loop {
            let (offset, mark) = self.mark();
            if let Some(len) = self.length(mark, WHOLE, offset) {
                return Ok(Some(self.frame(offset, len)));
            }
            if mark == 0 {
                // With nothing else to do, so that a batch of it never delays a frame.
                if self.zeroed != self.read {
                    self.zero();
                }
                return Ok(None);
            }
            if !self.follow(mark, offset)? {
                return Ok(None);
            }
            released(&self.segment);
        }
    }

    /// Where the next frame is, and its mark.
    #[inline(always)]
    fn mark(&self) -> (usize, u64) {
        let offset = self.offset(self.read);
        // SAFETY: positions are multiples of a line, and the offset is within the ring.
        let word = unsafe { self.segment.word_unchecked(FRAMES + offset) };
        // Acquire: pairs with the release in `Producer::publish`.
        (offset, word.load(Acquire))
    }

    /// The whole frame whose `len` has been found in the mark at `offset`.
    #[inline(always)]
    fn frame(&mut self, offset: usize, len: usize) -> &[u8] {
        self.next = self.read + footprint(len) as u64;
        // SAFETY: the frame is inside the ring and published. The producer writes there
        // again only after `release`, which needs `&mut self`.
        let frame = unsafe { self.segment.bytes(FRAMES + offset + MARK, len) };
        if len > LINE - MARK {
            // The rest is on its way while the caller reads the head.
            frame[LINE - MARK..]
                .chunks(LINE)
                .take(EARLY_LINES)
                .for_each(|line| prefetch(line.as_ptr()));
        }
        frame
    }

    /// The length in a mark of this `kind`, if a frame at `offset` can be so long.
    #[inline(always)]
    fn length(&self, mark: u64, kind: u64, offset: usize) -> Option<usize> {
        let len = (mark ^ kind) as usize;
        (len <= self.max_frame && offset + MARK + len <= self.capacity).then_some(len)
    }

    /// Acts on a mark that is not a whole frame's. True if it was a wrap, which hands room back.
    #[cold]
    fn follow(&mut self, mark: u64, offset: usize) -> Result<bool, Corrupt> {
        if mark == WRAP && offset != 0 {
            self.read += LINE as u64;
            self.release(self.capacity - offset - LINE);
            return Ok(true);
        }
        let ready = self.length(mark, PARTIAL, offset).ok_or(Corrupt)?;
        let body = self.segment.at(FRAMES + offset, ready).wrapping_add(LINE);
        for at in (self.prefetched.saturating_sub(self.read) as usize..ready).step_by(LINE) {
            prefetch(body.wrapping_add(at));
        }
        self.prefetched = self.read + ready as u64;
        Ok(false)
    }

    /// Pops the frame that [`look`](Self::look) found, and lends its bytes in `range` until the next call.
    #[inline(always)]
    pub(crate) fn take(&mut self, range: Range<usize>) -> &[u8] {
        let at = FRAMES + self.offset(self.read) + MARK;
        assert!(
            range.start <= range.end && range.end < (self.next - self.read) as usize - (MARK - 1)
        );
        self.pop();
        // SAFETY: as in `look`; the range is within the frame's lines, and `pop` releases nothing.
        unsafe { self.segment.bytes(at + range.start, range.len()) }
    }

    /// Changes with every frame that is popped.
    pub(crate) fn position(&self) -> u64 {
        self.read
    }

    pub(crate) fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Hands back what has been read, and `skipped` bytes after it that the producer left unused.
    #[cold]
    fn release(&mut self, skipped: usize) {
        self.zero();
        self.read += skipped as u64;
        (self.next, self.zeroed) = (self.read, self.read);
        // A batch never goes round the end, so that its lines are in one piece.
        self.release_at =
            self.read + batch(self.capacity).min(self.capacity - self.offset(self.read)) as u64;
        // Release: pairs with the acquire in `Producer::make_room`.
        self.segment.word(RELEASED).store(self.read, Release);
    }

    #[inline(never)]
    fn zero(&mut self) {
        let start = FRAMES + self.offset(self.zeroed);
        let end = FRAMES
            + self.capacity.min(self.offset(self.zeroed) + (self.read - self.zeroed) as usize);
        for at in (start..end).step_by(LINE) {
            // SAFETY: it starts a line within the ring. Relaxed: published by the next release.
            unsafe { self.segment.word_unchecked(at) }.store(0, Relaxed);
        }
        self.zeroed = self.read;
    }

    #[inline(always)]
    fn offset(&self, position: u64) -> usize {
        position as usize & (self.capacity - 1)
    }
}
