//! The reading end of a ring.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::BorrowedFd,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::{End, FRAMES, MARK, PARTIAL, RELEASED, WHOLE, WRAP, footprint, max_frame};
use crate::shm::{LINE, copy::prefetch, segment::Segment};

/// Room is handed back once this much has been read.
fn batch(capacity: usize) -> u64 {
    (capacity / 4).min(4096) as u64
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
    /// Bytes read since the ring was made. The next frame is here, modulo the capacity.
    read: u64,
    /// Bytes zeroed and handed back. Trails `read` by less than a batch and a frame.
    released: u64,
    /// When `read` gets here, a batch is handed back.
    release_at: u64,
    /// The length of the frame at `read`, once it has been seen whole and within the ring.
    front: Option<usize>,
    /// How much of the unfinished frame at `read` has been prefetched.
    prefetched: usize,
}

impl Consumer {
    /// Takes the reading end of a ring from [`create`](super::create). It can be taken only once.
    pub fn attach(ring: BorrowedFd<'_>) -> io::Result<Self> {
        let segment = super::attach(ring, End::Consumer)?;
        let capacity = segment.len() - FRAMES;
        Ok(Self {
            segment,
            capacity,
            read: 0,
            released: 0,
            release_at: batch(capacity),
            front: None,
            prefetched: 0,
        })
    }

    /// The oldest frame, in place. It stays in the ring until [`pop`](Self::pop).
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<&[u8]>, Corrupt> {
        self.look(|_| ())?;
        Ok(self.front())
    }

    /// Drops the frame that [`peek`](Self::peek) returned, if it returned one. Its room is handed
    /// back by a later `peek`, which keeps that work off the path from a request to its reply.
    #[inline(always)]
    pub fn pop(&mut self) {
        if let Some(len) = self.front.take() {
            self.read += footprint(len) as u64;
            self.prefetched = 0;
        }
    }

    /// Looks for the next frame. Calls `released` after handing room back.
    #[inline(always)]
    pub(crate) fn look(&mut self, released: impl Fn(&Segment)) -> Result<(), Corrupt> {
        if self.read >= self.release_at {
            self.release(0);
            released(&self.segment);
        }
        while self.front.is_none() {
            let offset = self.offset(self.read);
            // Acquire: pairs with the release in `Producer::publish`.
            let mark = self.segment.word(FRAMES + offset).load(Acquire);
            if let Some(len) = self.length(mark, WHOLE, offset) {
                self.front = Some(len);
                break;
            }
            if mark == 0 || !self.follow(mark, offset)? {
                break;
            }
            released(&self.segment);
        }
        Ok(())
    }

    /// The length in a mark of this `kind`, if a frame at `offset` can be so long.
    #[inline(always)]
    fn length(&self, mark: u64, kind: u64, offset: usize) -> Option<usize> {
        let len = (mark ^ kind) as usize;
        (len <= max_frame(self.capacity) && offset + MARK + len <= self.capacity).then_some(len)
    }

    /// Acts on a mark that is not a whole frame's. True if it was a wrap, which hands room back.
    #[inline(never)]
    fn follow(&mut self, mark: u64, offset: usize) -> Result<bool, Corrupt> {
        if mark == WRAP && offset != 0 {
            self.read += LINE as u64;
            self.release(self.capacity - offset - LINE);
            return Ok(true);
        }
        let ready = self.length(mark, PARTIAL, offset).ok_or(Corrupt)?;
        let body = self.segment.at(FRAMES + offset, ready).wrapping_add(LINE);
        for at in (self.prefetched..ready).step_by(LINE) {
            prefetch(body.wrapping_add(at));
        }
        self.prefetched = ready;
        Ok(false)
    }

    /// The frame that [`look`](Self::look) found.
    #[inline(always)]
    pub(crate) fn front(&self) -> Option<&[u8]> {
        let at = FRAMES + self.offset(self.read) + MARK;
        // SAFETY: the frame is inside the ring and published, and the producer writes there again only after `release`,
        // which needs `&mut self`.
        self.front.map(|len| unsafe { self.segment.bytes(at, len) })
    }

    /// Pops the frame that [`look`](Self::look) found, and lends it until the next call.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Option<&[u8]> {
        let (at, len) = (FRAMES + self.offset(self.read) + MARK, self.front?);
        self.pop();
        // SAFETY: as in `front`; `pop` releases nothing.
        Some(unsafe { self.segment.bytes(at, len) })
    }

    /// Changes with every frame that is popped.
    pub(crate) fn position(&self) -> u64 {
        self.read
    }

    pub(crate) fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Hands back what has been read, and `skipped` bytes after it that the producer left unused.
    #[inline(never)]
    fn release(&mut self, skipped: usize) {
        for line in (self.released..self.read).step_by(LINE) {
            // Relaxed: published by the release below.
            self.segment.word(FRAMES + self.offset(line)).store(0, Relaxed);
        }
        self.read += skipped as u64;
        (self.released, self.release_at) = (self.read, self.read + batch(self.capacity));
        // Release: pairs with the acquire in `Producer::make_room`.
        self.segment.word(RELEASED).store(self.released, Release);
    }

    #[inline(always)]
    fn offset(&self, position: u64) -> usize {
        position as usize & (self.capacity - 1)
    }
}
