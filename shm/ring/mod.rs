//! A lock-free ring of byte frames, from one producer to one consumer, in shared memory.
//!
//! ```
//! let (mut producer, mut consumer) = nearwire::ring::channel(64 << 10)?;
//! producer.push(b"hello")?;
//! assert_eq!(consumer.peek()?, Some(&b"hello"[..]));
//! consumer.pop();
//! assert_eq!(consumer.peek()?, None);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Between processes, [`create`] the ring, pass its descriptor, and `attach` one end on each side.
//! That is `unsafe`, because whoever holds the descriptor can write to the ring.
//! The ends never block or make a system call, and know nothing of each other's death. They do not
//! work in a forked child.
//!
//! # Layout
//! A header, then the frames. Each frame starts on a cache line with an eight-byte mark, so a
//! short frame reaches the consumer in the line that it polls. A zero mark means "nothing yet". The
//! consumer zeroes the first word of every line before it hands the line back, so stale payload
//! never passes for a mark. Only the body of a bulk frame is left as it is, and the producer then zeroes
//! those words just ahead of itself.

mod consumer;
mod lap;
mod producer;
#[cfg(test)]
mod tests;

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
};

pub(crate) use consumer::Lines;
pub use consumer::{Consumer, Corrupt};
pub(crate) use lap::LapEnd;
pub use producer::{Producer, PushError};

use super::{
    LINE,
    segment::{self, Segment},
};

/// Offset of the count of bytes that the consumer has handed back.
const RELEASED: usize = 0;
/// Offset of the bits that say which ends are taken.
const ATTACHED: usize = 2 * LINE;
/// From here to [`FRAMES`] the header is left to the ring's owner.
pub(super) const SPARE: usize = 4 * LINE;
/// A little under a page, so that two pages hold the header and a frame of 4 KiB.
pub(super) const FRAMES: usize = 60 * LINE;

const MARK: usize = size_of::<u64>();
/// Marks have one of these in their upper half, and a length in their lower half.
const WHOLE: u64 = 1 << 32;
/// The frame is still being written, and this many of its bytes are worth prefetching.
const PARTIAL: u64 = 2 << 32;
/// The next frame is at the start of the ring.
const WRAP: u64 = 3 << 32;
/// A whole frame, of which the consumer zeroes only the mark. It is longer than [`BATCH`].
const BULK: u64 = 4 << 32;
/// The consumer hands room back after at most this many bytes.
const BATCH: usize = 4096;

const CAPACITIES: std::ops::RangeInclusive<usize> = 4 * LINE..=1 << 30;

/// Makes a ring, and returns its two ends. See [`create`].
pub fn channel(capacity: usize) -> io::Result<(Producer, Consumer)> {
    let file = create(capacity)?;
    Ok((Producer::attach_private(file.as_fd())?, Consumer::attach_private(file.as_fd())?))
}

/// Makes the memory of a ring. `capacity` is in bytes: a power of two from 256 to 1 GiB. A frame
/// takes its length plus 8, rounded up to 64, and may take up to a quarter of the ring.
pub fn create(capacity: usize) -> io::Result<OwnedFd> {
    check_capacity(capacity)?;
    segment::create_file("nearwire-ring", (FRAMES + capacity) as u64)
}

fn check_capacity(capacity: usize) -> io::Result<()> {
    if capacity.is_power_of_two() && CAPACITIES.contains(&capacity) {
        return Ok(());
    }
    let cure = format!("a ring cannot hold {capacity} bytes; use a power of two from 256 to 1 GiB");
    Err(io::Error::new(io::ErrorKind::InvalidInput, cure))
}

#[derive(Clone, Copy)]
enum End {
    Producer = 1,
    Consumer = 2,
}

/// Maps a ring, and takes one of its ends for good.
fn attach(file: BorrowedFd<'_>, end: End) -> io::Result<Segment> {
    let len = segment::sealed_len(file)? as usize;
    check_capacity(len.saturating_sub(FRAMES))?;
    let segment = Segment::map(file, 0, len)?;
    // Relaxed: only one caller can find the bit clear, and it guards no earlier writes.
    if segment.word(ATTACHED).fetch_or(end as u64, Relaxed) & end as u64 != 0 {
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, "that end of the ring is taken"));
    }
    Ok(segment)
}

/// The room that a frame of `len` bytes takes.
#[inline]
pub(crate) const fn footprint(len: usize) -> usize {
    (MARK + len + LINE - 1) & !(LINE - 1)
}

#[inline]
const fn max_frame(capacity: usize) -> usize {
    capacity / 4 - MARK
}
