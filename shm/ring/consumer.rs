//! The reading end of a ring.
#![allow(unsafe_code)]

use std::{
    io,
    ops::Range,
    os::fd::BorrowedFd,
    slice,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::{BATCH, BULK, End, FRAMES, MARK, PARTIAL, RELEASED, WHOLE, WRAP, footprint, max_frame};
use crate::shm::{
    LINE,
    copy::{prefetch, prefetch_for_write},
    segment::{Segment, Word},
};

/// How many lines of a long frame are asked for as soon as it is seen.
const EARLY_LINES: usize = 8;
const AHEAD: usize = 32 * LINE;

/// Room is handed back once this much has been read from `read` on. It is less early in a lap, which may be a short one.
fn batch(capacity: usize, read: usize) -> usize {
    ((read - FRAMES) / (4 * LINE) * LINE).clamp(BATCH / 4, BATCH).min(capacity / 4)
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
    /// Where the frames end. This and the other places are offsets in the segment.
    end: usize,
    max_frame: usize,
    /// The bytes of the laps before this one.
    laps: u64,
    /// Where the next frame is.
    read: usize,
    /// The lines of this lap before this have had their first word zeroed.
    zeroed: usize,
    /// Where a bulk frame has been seen that is not yet handed back. It is the last of its batch.
    bulk: usize,
    /// When `read` gets here, a batch is handed back. It is never past the end.
    release_at: usize,
    /// Where the frame after that one is, once that one has been seen. Until then, `read`.
    next: usize,
    /// The position up to which unfinished frames have been prefetched.
    prefetched: u64,
    /// How far ahead of a short frame to prefetch. The lines will be zeroed, so they are fetched for writing.
    ahead: usize,
    /// The ring has been found empty since room was last handed back.
    caught_up: bool,
}

/// A run of short frames. It makes no call, so a loop over it keeps its place in registers.
pub(crate) struct Lines<'a> {
    ring: &'a mut Consumer,
    /// The lines from `at` to `end` are within the ring.
    start: *const u8,
    at: *const u8,
    end: *const u8,
    /// The line after `at`, once a frame has been seen there. Until then, `at`.
    next: *const u8,
    ahead: usize,
}

impl Lines<'_> {
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Option<&[u8]> {
        (self.at < self.end).then_some(())?;
        // SAFETY: it starts a line within the ring, whose first word is atomic while it may be written.
        let len = (read_mark(unsafe { &*self.at.cast() }) ^ WHOLE) as usize;
        (len <= LINE - MARK).then_some(())?;
        self.next = self.at.wrapping_add(LINE);
        prefetch_for_write(self.at.wrapping_add(self.ahead));
        // SAFETY: as in `Consumer::frame`.
        Some(unsafe { slice::from_raw_parts(self.at.add(MARK), len) })
    }

    /// Drops the frame that [`peek`](Self::peek) returned, if it returned one.
    #[inline(always)]
    pub(crate) fn pop(&mut self) {
        self.at = self.next;
    }

    /// Drops so many frames, which an earlier run over the same lines has shown.
    #[inline(always)]
    pub(crate) fn skip(mut self, frames: usize) {
        self.at = self.at.wrapping_add(
            LINE * frames.min((self.end.addr().saturating_sub(self.at.addr())) / LINE),
        );
    }

    /// Leaves all the frames in the ring after all.
    #[inline(always)]
    pub(crate) fn rewind(mut self) {
        self.at = self.start;
    }
}

impl Drop for Lines<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring.read += self.at.addr() - self.start.addr();
        self.ring.next = self.ring.read;
    }
}

#[inline(always)]
fn read_mark(mark: &Word) -> u64 {
    // Acquire: pairs with the release in the producer's `set_whole`.
    mark.load(Acquire)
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
            end: FRAMES + capacity,
            max_frame: max_frame(capacity),
            laps: 0,
            read: FRAMES,
            zeroed: FRAMES,
            bulk: usize::MAX,
            release_at: FRAMES + batch(capacity, FRAMES),
            next: FRAMES,
            prefetched: 0,
            ahead: 0,
            caught_up: true,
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

    /// The frames that come next, for as long as each is one line long, and no room is due to be handed back.
    #[inline(always)]
    pub(crate) fn lines(&mut self) -> Lines<'_> {
        let base = self.segment.at(0, 0).cast_const();
        let (at, end) = (base.wrapping_add(self.read), base.wrapping_add(self.release_at));
        Lines { start: at, at, next: at, end, ahead: self.ahead, ring: self }
    }

    /// Starts to fetch the next mark.
    pub(crate) fn warm(&self) {
        prefetch(self.segment.at(self.read, 0));
    }

    /// False if [`look`](Self::look) would surely find nothing, and has no room to hand back.
    #[inline(always)]
    pub(crate) fn may_have_frame(&self) -> bool {
        // SAFETY: as in `look`. Relaxed: nothing is read on the strength of it.
        self.owes_room() || unsafe { self.segment.word_unchecked(self.read) }.load(Relaxed) != 0
    }

    #[inline(always)]
    pub(crate) fn owes_room(&self) -> bool {
        self.read >= self.release_at
    }

    /// The next frame, if it is an ordinary one and no room is due to be handed back.
    #[inline(always)]
    pub(crate) fn peek_in_batch(&mut self) -> Option<&[u8]> {
        (!self.owes_room()).then_some(())?;
        // SAFETY: as in `look`.
        let mark = read_mark(unsafe { self.segment.word_unchecked(self.read) });
        Some(self.frame(self.length(mark, WHOLE)?))
    }

    /// [`peek`](Self::peek), which also calls `released` after handing room back.
    #[inline(always)]
    pub(crate) fn look(&mut self, released: impl Fn(&Segment)) -> Result<Option<&[u8]>, Corrupt> {
        if self.owes_room() {
            self.release(0);
            released(&self.segment);
        }
        loop {
            // SAFETY: it starts a line, and is before `release_at`.
            let mark = read_mark(unsafe { self.segment.word_unchecked(self.read) });
            if let Some(len) = self.length(mark, WHOLE) {
                return Ok(Some(self.frame(len)));
            }
            if mark == 0 {
                (self.ahead, self.caught_up) = (0, true);
                // With nothing else to do, so that a batch of it never delays a frame.
                if self.zeroed != self.read {
                    self.zero();
                }
                return Ok(None);
            }
            if let Some(len) = self.length(mark, BULK).filter(|&len| len > BATCH) {
                self.bulk = self.read;
                return Ok(Some(self.frame(len)));
            }
            if !self.follow(mark)? {
                return Ok(None);
            }
            released(&self.segment);
        }
    }

    /// The whole frame whose `len` has been found in the next mark.
    #[inline(always)]
    fn frame(&mut self, len: usize) -> &[u8] {
        self.next = self.read + footprint(len);
        // SAFETY: the frame is inside the ring and published. The producer writes there
        // again only after `release`, which needs `&mut self`.
        let frame = unsafe { self.segment.bytes(self.read + MARK, len) };
        if len <= LINE - MARK {
            prefetch_for_write(frame.as_ptr().wrapping_add(self.ahead));
        } else {
            // The rest is on its way while the caller reads the head.
            let (mut at, end) = (LINE - MARK, len.min(EARLY_LINES * LINE + LINE - MARK));
            while at < end {
                prefetch(frame.as_ptr().wrapping_add(at));
                at += LINE;
            }
        }
        frame
    }

    /// The length in a mark of this `kind`, if the next frame can be so long.
    #[inline(always)]
    fn length(&self, mark: u64, kind: u64) -> Option<usize> {
        let len = (mark ^ kind) as usize;
        (len <= self.max_frame && self.read + MARK + len <= self.end).then_some(len)
    }

    /// Acts on a mark that is not a whole frame's. True if it was a wrap, which hands room back.
    #[cold]
    fn follow(&mut self, mark: u64) -> Result<bool, Corrupt> {
        if mark == WRAP && self.read != FRAMES {
            self.read += LINE;
            self.release(self.end - self.read);
            return Ok(true);
        }
        let ready = self.length(mark, PARTIAL).ok_or(Corrupt)?;
        let body = self.segment.at(self.read, ready).wrapping_add(LINE);
        for at in (self.prefetched.saturating_sub(self.position()) as usize..ready).step_by(LINE) {
            prefetch(body.wrapping_add(at));
        }
        self.prefetched = self.position() + ready as u64;
        Ok(false)
    }

    /// Pops the frame that [`look`](Self::look) found, and lends its bytes in `range` until the next call.
    #[inline(always)]
    pub(crate) fn take(&mut self, range: Range<usize>) -> &[u8] {
        let at = self.read + MARK;
        assert!(
            range.start <= range.end
                && range.end < (self.next - self.read).saturating_sub(MARK - 1)
        );
        self.pop();
        // SAFETY: as in `look`; the range is within the frame's lines, and `pop` releases nothing.
        unsafe { self.segment.bytes(at + range.start, range.len()) }
    }

    /// The bytes read since the ring was made.
    pub(crate) fn position(&self) -> u64 {
        self.laps + (self.read - FRAMES) as u64
    }

    pub(crate) fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Hands back what has been read, and `skipped` bytes after it that the producer left unused.
    #[cold]
    fn release(&mut self, skipped: usize) {
        // Close behind the producer, that would take away the lines that it is about to write.
        if !std::mem::take(&mut self.caught_up) {
            self.ahead = AHEAD;
        }
        self.zero();
        self.read += skipped;
        let (capacity, position) = (self.end - FRAMES, self.position());
        if self.read == self.end {
            (self.laps, self.read) = (position, FRAMES);
        }
        (self.next, self.zeroed) = (self.read, self.read);
        self.release_at = self.end.min(self.read + batch(capacity, self.read));
        // Release: pairs with the acquire in `Producer::make_room`.
        self.segment.word(RELEASED).store(position, Release);
    }

    #[inline(never)]
    fn zero(&mut self) {
        let bulk = std::mem::replace(&mut self.bulk, usize::MAX);
        for at in (self.zeroed..self.read.min(bulk.saturating_add(LINE))).step_by(LINE) {
            // SAFETY: it starts a line within the ring. Relaxed: published by the next release.
            unsafe { self.segment.word_unchecked(at) }.store(0, Relaxed);
        }
        self.zeroed = self.read;
    }
}
