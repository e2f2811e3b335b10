//! Collectives. Each call is timed by itself, with a barrier before it. The root is rank 0.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nearwire::{
    Group, Job, Op,
    bytemuck::{cast_slice, cast_slice_mut},
};

use super::{
    Test::*,
    Trial,
    memory::{Arrays, share},
};
use crate::perftest::pattern;

/// Checked floats are whole numbers below this, so that every order of adding gives the same sum.
const PERIOD: usize = 61;

/// The seconds that a call takes on this rank.
pub(super) fn measure(job: &mut Job, world: &Group, trial: Trial, mem: &mut Arrays) -> Result<f64> {
    let ([input, output], ranks) = (mem.parts(trial), world.size());
    let count = |rank| {
        if trial.test == ReduceScatter { share(trial.size, rank, ranks) } else { trial.size }
    };
    let counts = Vec::from_iter((0..ranks).map(count));
    let mut total = Duration::ZERO;
    for round in 0..trial.warmup + trial.iterations {
        let data = Data { trial, round, rank: world.rank(), counts: &counts };
        if trial.check {
            data.write(input, output);
        }
        if trial.test != Barrier || round == 0 {
            world.barrier(job)?;
        }
        let start = Instant::now();
        match trial.test {
            Latency | Bw | Bibw | Barrier => world.barrier(job),
            Bcast => world.bcast(job, 0, output),
            Scatter => world.scatter(job, 0, input, output),
            Scatterv => world.scatterv(job, 0, input, &counts, output),
            Gather => world.gather(job, 0, input, output),
            Gatherv => world.gatherv(job, 0, input, output, &counts),
            Allgather => world.allgather(job, input, output),
            Allgatherv => world.allgatherv(job, input, output, &counts),
            Alltoall => world.alltoall(job, input, output),
            Alltoallv => world.alltoallv(job, input, &counts, output, &counts),
            Reduce => {
                world.reduce::<f32>(job, 0, cast_slice(input), cast_slice_mut(output), Op::Sum)
            }
            Allreduce => {
                world.allreduce::<f32>(job, cast_slice(input), cast_slice_mut(output), Op::Sum)
            }
            ReduceScatter => {
                let (input, output) = (cast_slice(input), cast_slice_mut(output));
                world.reduce_scatterv::<f32>(job, input, &counts, output, Op::Sum)
            }
        }?;
        let time = start.elapsed();
        total += if round < trial.warmup { Duration::ZERO } else { time };
        if trial.check {
            // Or this rank's checking would slow one that shares its core, and is still timing.
            world.barrier(job)?;
            data.check(output)?;
        }
    }
    Ok(total.as_secs_f64() / trial.iterations as f64)
}

/// What one rank sends and must receive in one round.
struct Data<'a> {
    trial: Trial,
    round: u64,
    rank: usize,
    counts: &'a [usize],
}

impl Data<'_> {
    fn write(&self, input: &mut [u8], output: &mut [u8]) {
        if self.trial.test.is_reduction() {
            let period: [f32; PERIOD] = std::array::from_fn(|at| self.float(self.rank, at));
            let chunks = cast_slice_mut(input).chunks_mut(PERIOD);
            return chunks.for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
        }
        let sent = if self.trial.test == Bcast && self.rank == 0 { output } else { input };
        for (to, block) in sent.chunks_mut(self.trial.size.max(1)).enumerate() {
            pattern::fill(self.seed(self.rank, to), block);
        }
    }

    fn check(&self, output: &[u8]) -> Result<()> {
        let wrong = if self.trial.test.is_reduction() {
            let first = match self.trial.test {
                ReduceScatter => self.counts[..self.rank].iter().sum(),
                _ => 0,
            };
            let sum = |at| (0..self.counts.len()).map(|rank| self.float(rank, first + at)).sum();
            let period: [f32; PERIOD] = std::array::from_fn(sum);
            let period: &[u8] = cast_slice(&period);
            let wrong = output.chunks(period.len()).position(|chunk| !period.starts_with(chunk));
            wrong.map(|chunk| chunk * period.len())
        } else {
            let is_personal = matches!(self.trial.test, Scatter | Scatterv | Alltoall | Alltoallv);
            let to = if is_personal { self.rank } else { 0 };
            output.chunks(self.trial.size.max(1)).enumerate().find_map(|(from, block)| {
                Some(from * self.trial.size + pattern::mismatch(self.seed(from, to), block)?.0)
            })
        };
        match wrong {
            Some(offset) => bail!("the result of round {} is wrong near byte {offset}", self.round),
            None => Ok(()),
        }
    }

    fn seed(&self, from: usize, to: usize) -> u64 {
        self.round + 3 * (from * self.counts.len() + to) as u64
    }

    fn float(&self, rank: usize, at: usize) -> f32 {
        ((at + rank + self.round as usize) % PERIOD) as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_damaged_result_is_caught() {
        for test in [Allgather, Allreduce] {
            let trial =
                Trial { test, size: 1000, warmup: 0, iterations: 2, window: 1, check: true };
            let data = |round| Data { trial, round, rank: 0, counts: &[1000] };
            let mut floats = [0f32; 250];
            let bytes = cast_slice_mut(&mut floats);
            data(1).write(bytes, &mut []);
            assert!(data(1).check(bytes).is_ok() && data(2).check(bytes).is_err());
            bytes[999] ^= 1;
            assert!(data(1).check(bytes).is_err());
        }
    }
}
