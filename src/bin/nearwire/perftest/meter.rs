//! Times iterations: each by the cycle counter, for the percentile, and all by the system's clock.

use std::{sync::LazyLock, time::Instant};

use anyhow::Result;
use quanta::Clock;

use super::params::Params;

/// The percentile covers this many of the latest iterations.
const SAMPLES: usize = 2048;
const MIB: f64 = (1 << 20) as f64;

static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::new);

/// Takes a row about once a second.
pub type OnRow<'a> = &'a mut dyn FnMut(&Row) -> Result<()>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Row {
    pub iterations: u64,
    /// Microseconds per message.
    pub percentile: f64,
    /// Since the previous row.
    pub average: Speed,
    pub overall: Speed,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Speed {
    /// Microseconds per message.
    pub latency: f64,
    /// MiB per second.
    pub bandwidth: f64,
    /// Messages per second.
    pub rate: f64,
}

#[derive(Clone, Copy)]
struct Mark {
    iterations: u64,
    time: Instant,
}

pub struct Meter<'a> {
    pub params: &'a Params,
    pub iterations: u64,
    on_row: OnRow<'a>,
    ticks_per_second: f64,
    /// The ticks that iteration `i` took, at `i % SAMPLES`.
    samples: [u64; SAMPLES],
    start: Mark,
    previous_row: Mark,
}

impl<'a> Meter<'a> {
    pub fn new(params: &'a Params, iterations: u64, on_row: OnRow<'a>) -> Self {
        let many_ticks = 1 << 32;
        let start = Mark { iterations: 0, time: Instant::now() };
        let ticks_per_second = many_ticks as f64 / CLOCK.delta(0, many_ticks).as_secs_f64();
        let (samples, previous_row) = ([0; SAMPLES], start);
        Self { params, iterations, on_row, ticks_per_second, samples, start, previous_row }
    }

    /// Starts the clock and runs every iteration.
    #[inline]
    pub fn time(&mut self, mut iteration: impl FnMut() -> Result<()>) -> Result<()> {
        let clock = &*CLOCK;
        let second = self.ticks_per_second as u64;
        self.start.time = Instant::now();
        self.previous_row = self.start;
        let mut before = clock.raw();
        let mut next_row = before + second;
        for index in 0..self.iterations {
            iteration()?;
            let now = clock.raw();
            self.samples[index as usize % SAMPLES] = now.wrapping_sub(before);
            before = now;
            if now >= next_row {
                self.interim(index + 1)?;
                next_row = now + second;
            }
        }
        Ok(())
    }

    /// Times iterations that run elsewhere, and so give no percentile. `poll` says how many are
    /// done, and `None` once all are.
    #[cfg(feature = "cuda")]
    pub fn follow(
        &mut self,
        start: impl FnOnce() -> Result<()>,
        mut poll: impl FnMut() -> Result<Option<u64>>,
    ) -> Result<()> {
        self.start.time = Instant::now();
        self.previous_row = self.start;
        start()?;
        while let Some(done) = poll()? {
            let Mark { iterations, time } = self.previous_row;
            if done > iterations && time.elapsed().as_secs() >= 1 {
                self.interim(done)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn interim(&mut self, done: u64) -> Result<()> {
        // The last row's average needs an iteration of its own.
        if done == self.iterations {
            return Ok(());
        }
        let row = self.row_after(done);
        (self.on_row)(&row)
    }

    /// Its time ends now.
    pub fn row_after(&mut self, iterations: u64) -> Row {
        let now = Mark { iterations, time: Instant::now() };
        let mut samples = self.samples[..iterations.min(SAMPLES as u64) as usize].to_vec();
        let rank = ((samples.len() - 1) as f64 * self.params.percentile / 100.0) as usize;
        let ticks = *samples.select_nth_unstable(rank).1 as f64;
        // In a ping-pong, an iteration is a round trip.
        let messages = if self.params.is_ping_pong() { 2.0 } else { 1.0 };
        // On a GPU, how many groups of threads run each iteration, and how many blocks count it.
        let (groups, blocks) =
            self.params.launch.map_or((1, 1), |it| (it.groups(), it.independent_blocks()));
        let [average, overall] = [self.previous_row, self.start].map(|from| {
            let seconds = (now.time - from.time).as_secs_f64();
            let rate = (iterations - from.iterations) as f64 * messages / seconds;
            let (latency, rate) = (1e6 / rate, rate * groups as f64);
            Speed { latency, bandwidth: rate * self.params.size as f64 / MIB, rate }
        });
        self.previous_row = now;
        let percentile = ticks / self.ticks_per_second / messages * 1e6;
        Row { iterations: iterations.saturating_mul(blocks), percentile, average, overall }
    }
}
