//! A link's measured throughput, which sets its chunk size and how much it has in flight.

use std::time::Duration;

use crate::rdma::nic::Rail;

/// A chunk is what the link moves in this many seconds, within these lengths.
const CHUNK_TIME: f64 = 0.005;
pub(super) const LEAST_CHUNK: usize = 16 << 10;
const LONGEST_CHUNK: usize = 512 << 10;
const LONGEST_SOFTWARE_CHUNK: usize = 64 << 10;
/// A link is full with this many chunks' worth of bytes in flight.
const DEPTH: usize = 4;
/// The weight that the moving average keeps after each chunk.
const DECAY: f64 = 15.0 / 16.0;
/// A software device's nominal speed means nothing, so its estimate starts low.
const SOFTWARE_SPEED: f64 = 2e6;

#[derive(Debug, Default)]
pub(super) struct Throughput {
    /// Recent bytes, and the seconds for which the link was busy with them.
    bytes: f64,
    seconds: f64,
    longest_chunk: usize,
    /// When it last completed a chunk, or was given one while idle.
    last: Duration,
    pub(super) in_flight: usize,
    pub(super) bytes_in_flight: usize,
}

impl Throughput {
    pub(super) fn new(rail: &Rail) -> Self {
        let (speed, longest) = match rail.software {
            true => (SOFTWARE_SPEED, LONGEST_SOFTWARE_CHUNK),
            false => (rail.speed, LONGEST_CHUNK),
        };
        let (bytes, longest_chunk) = (LEAST_CHUNK as f64, longest.min(rail.longest));
        Self { bytes, seconds: bytes / speed, longest_chunk, ..Self::default() }
    }

    /// Bytes a second.
    pub(super) fn rate(&self) -> f64 {
        self.bytes / self.seconds.max(1e-9)
    }

    pub(super) fn chunk(&self) -> usize {
        ((self.rate() * CHUNK_TIME) as usize / 4096 * 4096).max(LEAST_CHUNK).min(self.longest_chunk)
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes_in_flight >= DEPTH * self.chunk()
    }

    /// The seconds from now in which it would finish `len` more bytes.
    pub(super) fn finish(&self, len: usize) -> f64 {
        (self.bytes_in_flight + len) as f64 / self.rate()
    }

    /// The seconds for which it has had nothing to do.
    pub(super) fn idle(&self, now: Duration) -> f64 {
        if self.in_flight == 0 { now.saturating_sub(self.last).as_secs_f64() } else { 0.0 }
    }

    pub(super) fn begin(&mut self, len: usize, now: Duration) {
        if self.in_flight == 0 {
            self.last = now;
        }
        self.in_flight += 1;
        self.bytes_in_flight += len;
    }

    /// Only a long, successful chunk updates the rate. A short one's time is all latency.
    pub(super) fn end(&mut self, len: usize, now: Duration, succeeded: bool) {
        let time = now.saturating_sub(std::mem::replace(&mut self.last, now));
        self.in_flight -= 1;
        self.bytes_in_flight -= len;
        if succeeded && len >= LEAST_CHUNK / 2 {
            self.bytes = self.bytes * DECAY + len as f64;
            self.seconds = self.seconds * DECAY + time.as_secs_f64();
        }
    }
}
