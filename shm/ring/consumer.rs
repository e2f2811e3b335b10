//! The reading end of a ring.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::BorrowedFd,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::{End, FRAMES, MARK, PARTIAL, RELEASED, WHOLE, WRAP, footprint, max_frame};
use crate::shm::{LINE, copy::prefetch, segment::Segment};

/// Room is handed back once this much has been read, or a quarter of a small ring.
const BATCH: usize = 4096;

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
    /// The length of the frame at `read`, once it has been seen whole.
    front: Option<usize>,
    /// How much of the unfinished frame at `read` has been prefetched.
    prefetched: usize,
}

impl Consumer {
    /// Takes the reading end of a ring from [`create`](super::create). It can be taken only once.
    pub fn attach(ring: BorrowedFd<'_>) -> io::Result<Self> {
        let segment = super::attach(ring, End::Consumer)?;
        let capacity = segment.len() - FRAMES;
        Ok(Self { segment, capacity, read: 0, released: 0, front: None, prefetched: 0 })
    }

    /// The oldest frame, in place. It stays in the ring until [`pop`](Self::pop).
    #[inline]
    pub fn peek(&mut self) -> Result<Option<&[u8]>, Corrupt> {
        self.look(|_| ())?;
        Ok(self.front())
    }

    /// Drops the frame that [`peek`](Self::peek) returned, if it returned one. Its room is handed
    /// back by a later `peek`, which keeps that work off the path from a request to its reply.
    #[inline]
    pub fn pop(&mut self) {
        if let Some(len) = self.front.take() {
            self.read += footprint(len) as u64;
            self.prefetched = 0;
        }
    }

    /// Looks for the next frame. Calls `released` after handing room back.
    #[inline]
    pub(crate) fn look(&mut self, released: impl Fn(&Segment)) -> Result<(), Corrupt> {
        if self.read - self.released >= BATCH.min(self.capacity / 4) as u64 {
            self.release(0);
            released(&self.segment);
        }
        while self.front.is_none() {
            let offset = self.offset(self.read);
            // Acquire: pairs with the release in `Producer::publish`.
            let mark = self.segment.word(FRAMES + offset).load(Acquire);
            if mark == 0 {
                break;
            }
            let len = mark as u32 as usize;
            if len > max_frame(self.capacity) || offset + MARK + len > self.capacity {
                return Err(Corrupt);
            }
            match mark - len as u64 {
                WHOLE => self.front = Some(len),
                PARTIAL => {
                    self.prefetch(offset, len);
                    break;
                }
                WRAP if offset != 0 => {
                    self.read += LINE as u64;
                    self.release(self.capacity - offset - LINE);
                    released(&self.segment);
                }
                _ => return Err(Corrupt),
            }
        }
        Ok(())
    }

    /// The frame that [`look`](Self::look) found.
    #[inline]
    pub(crate) fn front(&self) -> Option<&[u8]> {
        let at = FRAMES + self.offset(self.read) + MARK;
        // SAFETY: the frame is published, and the producer writes there again only after `release`,
        // which needs `&mut self`.
        self.front.map(|len| unsafe { self.segment.bytes(at, len) })
    }

    /// Pops the frame that [`look`](Self::look) found, and lends it until the next call.
    #[inline]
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
        self.released = self.read;
        // Release: pairs with the acquire in `Producer::make_room`.
        self.segment.word(RELEASED).store(self.released, Release);
    }

    fn prefetch(&mut self, offset: usize, ready: usize) {
        let body = self.segment.at(FRAMES + offset, ready).wrapping_add(LINE);
        for at in (self.prefetched..ready).step_by(LINE) {
            prefetch(body.wrapping_add(at));
        }
        self.prefetched = ready;
    }

    #[inline]
    fn offset(&self, position: u64) -> usize {
        position as usize & (self.capacity - 1)
    }
}
