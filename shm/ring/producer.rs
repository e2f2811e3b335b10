//! The writing end of a ring.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::BorrowedFd,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::{
    BATCH, BULK, End, FRAMES, MARK, PARTIAL, RELEASED, WHOLE, WRAP, footprint,
    lap::{Lap, LapEnd},
    max_frame,
};
use crate::shm::{
    LINE,
    copy::{copy_slice, copy_words, overwrite, overwrites_unread, prefetch_for_write},
    segment::{Segment, Word},
};

/// A long frame is announced after every so many bytes, so that the consumer can fetch its lines
/// while the rest is written.
const STRIDE: usize = 2048;
/// Where such a frame is written by one string instruction instead, it is a bulk frame if it is longer than a batch.
/// A shorter lap holds too few of them to gain.
const LEAST_BULK_LAP: usize = 48 << 10;
const WARM_LINES: usize = 8;
const AHEAD: usize = 12 * LINE;

/// Why a frame was not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PushError {
    /// Try again once the consumer has taken some frames. A ring that has filled stays full until
    /// an eighth of it is free.
    #[error("the ring is full; try again later")]
    Full,
    /// The frame is longer than [`Producer::max_frame`], and will never fit.
    #[error("the frame is longer than a quarter of the ring; split it, or make a larger ring")]
    TooLong,
}

/// The writing end of a ring.
#[derive(Debug)]
pub struct Producer {
    segment: Segment,
    capacity: usize,
    max_frame: usize,
    /// Bytes used since the ring was made. The next frame goes here, modulo the capacity.
    written: u64,
    /// `written` may reach this without another look at the consumer's count.
    limit: u64,
    /// The same, without a wrap either.
    end: u64,
    /// Before this, a line is free.
    line_end: u64,
    /// From `zeroed` to `stale`, a line may begin with old payload. No frame ends there.
    zeroed: u64,
    stale: u64,
    /// Where the last bulk frame ended.
    bulk_end: u64,
    pub(crate) uses_strings: bool,
    /// What had been written when it was last found full.
    full_at: u64,
    lap: Lap,
    /// How many lines to warm for the next frame, which is likely to be as long as the last.
    expected_lines: usize,
}

impl Producer {
    /// Takes the writing end of a ring from [`create`](super::create). It can be taken only once.
    ///
    /// # Safety
    /// While this end lives, nothing but the ring's two ends may write to its memory, in any
    /// process, by a descriptor or a mapping. The ends lend that memory as slices.
    pub unsafe fn attach(ring: BorrowedFd<'_>) -> io::Result<Self> {
        Self::attach_private(ring)
    }

    /// For a descriptor that never leaves the library.
    pub(crate) fn attach_private(ring: BorrowedFd<'_>) -> io::Result<Self> {
        let segment = super::attach(ring, End::Producer)?;
        let capacity = segment.len() - FRAMES;
        Ok(Self {
            segment,
            capacity,
            max_frame: max_frame(capacity),
            written: 0,
            limit: capacity as u64,
            end: 0,
            line_end: 0,
            zeroed: 0,
            stale: 0,
            bulk_end: u64::MAX,
            uses_strings: overwrites_unread(),
            full_at: u64::MAX,
            lap: Lap::whole(capacity),
            expected_lines: 1,
        })
    }

    /// The length of the longest frame that this ring takes.
    #[inline]
    pub fn max_frame(&self) -> usize {
        self.max_frame
    }

    /// Writes one frame.
    #[inline]
    pub fn push(&mut self, frame: &[u8]) -> Result<(), PushError> {
        self.push_with(frame.len(), |room| copy_slice(frame, room))
    }

    /// Lends `write` the room for a frame of `len` bytes, and then publishes it. The room holds old
    /// bytes. If `write` panics, nothing is published.
    #[inline(always)]
    pub fn push_with(
        &mut self,
        len: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), PushError> {
        let at = self.reserve(len)?;
        let unwritten = Unwritten { segment: &self.segment, at, len };
        // SAFETY: `reserve` found the room free and inside the ring, and the consumer reads it only after `publish`.
        unsafe { self.segment.fill(at + MARK, len, write) };
        std::mem::forget(unwritten);
        self.publish(at, len);
        Ok(())
    }

    /// Writes a frame, if it is one line long, and there is known to be room.
    #[inline(always)]
    pub(crate) fn push_line(&mut self, head: &[u8], body: &[u8]) -> bool {
        let (at, len) = (FRAMES + self.offset(), head.len() + body.len());
        if len > LINE - MARK || self.written >= self.line_end {
            return false;
        }
        (self.written, self.expected_lines) = (self.written + LINE as u64, 1);
        // SAFETY: as in `push_with` and `publish`, with `line_end` for `reserve`.
        let mark = unsafe { self.segment.word_unchecked(at) };
        let ahead = self.segment.at(0, 0).wrapping_add(at + LINE + AHEAD);
        // SAFETY: as above.
        unsafe {
            self.segment.fill(
                at + MARK + head.len(),
                body.len(),
                #[inline(always)]
                |to| copy_slice(body, to),
            );
            self.segment.fill(at + MARK, head.len(), |to| to.copy_from_slice(head));
        }
        set_whole(mark, len);
        prefetch_for_write(ahead);
        true
    }

    /// Writes a frame whose `head` fills the rest of the mark's line, so that `body` is aligned.
    /// That line is written last, because the consumer keeps taking it away by polling.
    #[inline(always)]
    pub(crate) fn push_aligned(
        &mut self,
        head: &[u8; LINE - MARK],
        body: &[u8],
    ) -> Result<(), PushError> {
        if body.len() >= STRIDE {
            return if self.uses_strings {
                self.push_string(head, body)
            } else {
                self.push_strides(head, body)
            };
        }
        let len = head.len() + body.len();
        let at = self.reserve(len)?;
        // SAFETY: as in `push_with`.
        unsafe {
            self.segment.fill(
                at + LINE,
                body.len(),
                #[inline(always)]
                |to| copy_slice(body, to),
            );
            self.segment.fill(
                at + MARK,
                head.len(),
                #[inline(always)]
                |to| copy_words(head, to),
            );
        }
        self.publish(at, len);
        Ok(())
    }

    #[inline(never)]
    fn push_strides(&mut self, head: &[u8; LINE - MARK], body: &[u8]) -> Result<(), PushError> {
        let len = head.len() + body.len();
        let at = self.reserve(len)?;
        let mut done = 0;
        for part in body.chunks(STRIDE) {
            if done != 0 {
                // Relaxed: only a hint. The consumer reads nothing on the strength of it.
                self.segment.word(at).store(PARTIAL | done as u64, Relaxed);
            }
            // SAFETY: as in `push_with`.
            unsafe { self.segment.fill(at + LINE + done, part.len(), |to| copy_slice(part, to)) };
            done += part.len();
        }
        // SAFETY: as in `push_with`.
        unsafe { self.segment.fill(at + MARK, head.len(), |to| copy_words(head, to)) };
        self.publish(at, len);
        Ok(())
    }

    /// The same by one string instruction, which does not fetch the lines that it overwrites. If the consumer
    /// does not write to them either, each line crosses between the caches once instead of twice.
    #[inline(never)]
    fn push_string(&mut self, head: &[u8; LINE - MARK], body: &[u8]) -> Result<(), PushError> {
        let len = head.len() + body.len();
        let is_bulk = len > BATCH && len <= self.max_frame && self.lap.len >= LEAST_BULK_LAP;
        let at = if is_bulk { self.reserve_bulk(footprint(len)) } else { self.reserve(len) }?;
        // SAFETY: as in `push_with`.
        unsafe {
            self.segment.fill(at + LINE, body.len(), |to| overwrite(body, to));
            self.segment.fill(at + MARK, head.len(), |to| copy_words(head, to));
        }
        if !is_bulk {
            self.publish(at, len);
            return Ok(());
        }
        self.written += footprint(len) as u64;
        (self.bulk_end, self.expected_lines) = (self.written, 1);
        (self.zeroed, self.stale) =
            (self.zeroed.max(self.written), self.written + self.capacity as u64);
        self.zero_up_to(self.written + LINE as u64);
        (self.end, self.line_end) = (0, 0);
        // Release: as in `set_whole`.
        self.segment.word(at).store(BULK | len as u64, Release);
        Ok(())
    }

    /// Keeps to the first `span` bytes of the ring's memory, so that its other pages are not touched. A span of the
    /// ring's capacity is all of it. With a lesser one, a frame that would pass the end is refused until
    /// [`let_wrap`](Self::let_wrap) or a longer span.
    pub(crate) fn set_span(&mut self, span: usize) {
        self.lap.set_span(span, self.capacity, self.written != 0);
        (self.end, self.line_end) = (0, 0);
    }

    /// What the last refused frame needs, if it has come to the end of the span. It says so once.
    pub(crate) fn take_lap_end(&mut self) -> Option<LapEnd> {
        let (size, offset) = (self.lap.take_asked()?, self.offset());
        let next_lap = self.written + (self.capacity - offset) as u64;
        Some(LapEnd::new(offset, size, next_lap + size as u64 > self.limit))
    }

    pub(crate) fn let_wrap(&mut self) {
        self.lap.let_wrap();
    }

    /// Gives the system the free pages beyond the span. False if there will be more once the consumer has caught up.
    pub(crate) fn trim(&mut self) -> bool {
        let (released, offset) = (self.released(), self.offset());
        let (start, kept) = (self.written - offset as u64, self.lap.len + LINE);
        let read = released.saturating_sub(start).min(offset as u64) as usize;
        let unread = start.saturating_sub(released).min(self.capacity as u64) as usize;
        let [_, rest] = [0..read, offset + LINE..self.capacity - unread].map(|free| {
            // SAFETY: the consumer has handed these lines back, and the only one that it looks at, the next mark's,
            // is left out. A free line may always be zero.
            unsafe { self.segment.discard(FRAMES + free.start.max(kept)..FRAMES + free.end) }
        });
        if let Some(from) = rest.filter(|_| unread == 0) {
            self.lap.note_zero_from(from - FRAMES);
        }
        self.written.saturating_sub(released) < BATCH as u64 || (unread == 0 && offset < kept)
    }

    /// Starts to fetch the next frame's first lines, which the consumer holds. That
    /// takes as long as a frame's own crossing, and can overlap the work before the push.
    #[inline(always)]
    pub(crate) fn warm(&self) {
        let start = self.segment.at(0, 0).wrapping_add(FRAMES + self.offset());
        prefetch_for_write(start);
        for line in 1..self.expected_lines {
            prefetch_for_write(start.wrapping_add(line * LINE));
        }
    }

    /// A word of the header.
    #[inline(always)]
    pub(crate) fn header<const AT: usize>(&self) -> &Word {
        const { assert!(AT < FRAMES && AT.is_multiple_of(LINE)) };
        // SAFETY: every ring has a header.
        unsafe { self.segment.word_unchecked(AT) }
    }

    pub(crate) fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Whether a frame is known to fit, with no look at the consumer and no wrap.
    #[inline(always)]
    fn has_room(&self, len: usize) -> bool {
        self.written + footprint(len) as u64 <= self.end
    }

    /// Finds room for a frame, and returns its offset in the segment.
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Result<usize, PushError> {
        // One line fits in any ring.
        if len > LINE - MARK && len > self.max_frame() {
            return Err(PushError::TooLong);
        }
        if !self.has_room(len) {
            self.make_room(footprint(len))?;
        }
        Ok(FRAMES + self.offset())
    }

    /// The next mark's line is free too.
    fn reserve_bulk(&mut self, size: usize) -> Result<usize, PushError> {
        if self.written + (size + LINE) as u64 > self.limit.min(self.lap_end()) {
            self.find_room(size)?;
            self.check_room(size + LINE)?;
        }
        Ok(FRAMES + self.offset())
    }

    #[cold]
    fn make_room(&mut self, size: usize) -> Result<(), PushError> {
        self.find_room(size)?;
        self.end = self.limit.min(self.lap_end());
        let mut spare = 0;
        if self.written.max(self.zeroed) < self.stale {
            // Little at first, since another bulk frame is likely.
            let ahead = (self.written - self.bulk_end).clamp(LINE as u64, BATCH as u64);
            self.zero_up_to(self.limit.min(self.written + size as u64 + ahead));
            // The next mark's line must be zero before a frame is published. A lap's first always is.
            if self.zeroed < self.marks_end() {
                (self.end, spare) = (self.end.min(self.zeroed.saturating_sub(LINE as u64)), LINE);
            }
        }
        // Close to the consumer, the prefetch would take its lines. Those beyond a short lap are nobody's.
        self.line_end = self.end.min(self.limit.saturating_sub(AHEAD as u64));
        self.check_room(size + spare)
    }

    /// Looks at the consumer's count, and wraps if a frame would not fit in this lap.
    fn find_room(&mut self, size: usize) -> Result<(), PushError> {
        let limit = self.released().wrapping_add(self.capacity as u64);
        // Writing just behind the consumer would keep taking away the lines that it is working on,
        // and halve its speed. An empty ring always has this much room.
        if limit >= self.written + (self.lap.len / 8) as u64 {
            self.limit = limit;
        }

        let offset = self.offset();
        if offset + size > self.lap.len {
            self.lap.ask_to_wrap(size).then_some(()).ok_or(PushError::Full)?;
            self.check_room(LINE)?;
            // Relaxed: nothing is read on the strength of this mark but the next mark.
            self.segment.word(FRAMES + offset).store(WRAP, Relaxed);
            let (unzeroed, used) = (
                self.written.max(self.zeroed),
                self.written - offset as u64 + self.lap.wrap() as u64,
            );
            self.written += (self.capacity - offset) as u64;
            // What is skipped stays as it is for another lap.
            if unzeroed < self.stale.min(self.written).min(used) {
                self.stale = self.written + self.capacity as u64;
            }
            (self.end, self.line_end) = (0, 0);
        }
        Ok(())
    }

    /// The bytes that the consumer has handed back since the ring was made.
    pub(crate) fn released(&self) -> u64 {
        // Acquire: pairs with the release in `Consumer::release`. Its reads and zeroing of these
        // lines come before our writes.
        self.segment.word(RELEASED).load(Acquire)
    }

    fn lap_end(&self) -> u64 {
        self.written - self.offset() as u64 + self.lap.len as u64
    }

    /// A short lap has one more line, for the mark that wraps.
    fn marks_end(&self) -> u64 {
        self.written - self.offset() as u64 + self.capacity.min(self.lap.len + LINE) as u64
    }

    /// Zeroes the first word of each line of this lap before `end`, which are free.
    fn zero_up_to(&mut self, end: u64) {
        let (start, end) = (self.zeroed.max(self.written), end.min(self.marks_end()));
        for at in (start..end).step_by(LINE) {
            // Relaxed: published with the frame before it.
            self.segment.word(FRAMES + (at as usize & (self.capacity - 1))).store(0, Relaxed);
        }
        self.zeroed = start.max(end);
    }

    fn check_room(&mut self, size: usize) -> Result<(), PushError> {
        if self.written + size as u64 <= self.limit {
            return Ok(());
        }
        self.full_at = self.written;
        Err(PushError::Full)
    }

    #[inline(always)]
    fn publish(&mut self, at: usize, len: usize) {
        // SAFETY: `at` is from `reserve`, and so starts a line within the ring.
        set_whole(unsafe { self.segment.word_unchecked(at) }, len);
        self.written += footprint(len) as u64;
        self.expected_lines = (footprint(len) / LINE).min(WARM_LINES);
        // In a stream of short frames, each store would otherwise wait for its own line.
        if self.written + AHEAD as u64 <= self.limit {
            prefetch_for_write(self.segment.at(0, 0).wrapping_add(at + footprint(len) + AHEAD));
        }
    }

    /// The bytes used since the ring was made.
    pub(crate) fn position(&self) -> u64 {
        self.written
    }

    /// Whether a frame has been turned away since the last was written.
    pub(crate) fn was_full(&self) -> bool {
        self.full_at == self.written
    }

    /// Whether the consumer has yet to look past the last frame. It may miss that of a long frame.
    pub(crate) fn is_last_unread(&self) -> bool {
        if self.bulk_end == self.written || self.offset() == 0 {
            // Relaxed: only a hint.
            return self.segment.word(RELEASED).load(Relaxed) < self.written;
        }
        // Relaxed: only a hint. The consumer zeroes this word once it has looked.
        self.segment.word(FRAMES + self.offset() - LINE).load(Relaxed) != 0
    }

    /// Where in the ring the next frame goes.
    #[inline]
    pub(crate) fn offset(&self) -> usize {
        self.written as usize & (self.capacity - 1)
    }
}

#[inline(always)]
fn set_whole(mark: &Word, len: usize) {
    // Release: pairs with the acquire in the consumer's `read_mark`, and publishes the frame's bytes.
    mark.store(WHOLE | len as u64, Release);
}

/// Wipes a frame that a panic left half written. A shorter frame may take its place, and then its
/// later lines would be read as marks.
struct Unwritten<'a> {
    segment: &'a Segment,
    at: usize,
    len: usize,
}

impl Drop for Unwritten<'_> {
    fn drop(&mut self) {
        // SAFETY: the room is still reserved, and the slice lent to the writer is gone.
        unsafe { self.segment.fill(self.at + MARK, self.len, |room| room.fill(0)) };
    }
}
