//! `nearwire bench`: the OSU micro-benchmarks' tests, as the ranks of a job.

mod collective;
mod memory;
mod pair;
mod report;

use std::iter;

use anyhow::{Context as _, Result, bail, ensure};
use clap::{ValueEnum, value_parser};
use memory::Arrays;
use nearwire::{Group, Job, Op, parse_size};
use report::{Report, Row};

use crate::perftest::Buffers;

/// Longer messages get fewer iterations.
const LARGE: usize = 8 << 10;

#[derive(clap::Args)]
#[command(after_help = "Start it with a launcher: nearwire run -n 2 -- nearwire bench latency")]
pub struct Args {
    /// What to measure
    #[arg(ignore_case = true)]
    test: Test,
    /// The sizes in bytes, doubling from MIN [default: 1:4m for two-rank tests, or else 1:1m]
    #[arg(short, long, value_name = "[MIN:]MAX", value_parser = sizes)]
    message_size: Option<[Option<usize>; 2]>,
    /// Timed iterations of each size [default: as in OSU's test, and fewer above 8 KiB]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    iterations: Option<u32>,
    /// Iterations before those, which are not timed
    #[arg(short = 'x', long, value_name = "N")]
    warmup: Option<u32>,
    /// Messages under way at once, in bw and bibw
    #[arg(short = 'W', long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u16).range(1..))]
    window_size: u16,
    /// Show the fastest and the slowest rank of a collective too
    #[arg(short, long)]
    full: bool,
    /// Send new data each time and check it, outside the timing
    #[arg(short, long, alias = "validation")]
    check: bool,
    /// Where the messages lie
    #[arg(long, ignore_case = true, default_value = "heap")]
    buffers: Buffers,
    /// Print comma-separated values
    #[arg(long)]
    csv: bool,
    /// Print a JSON object on a line for each size
    #[arg(long, conflicts_with = "csv")]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Test {
    Latency,
    Bw,
    Bibw,
    Barrier,
    Bcast,
    Scatter,
    Scatterv,
    Gather,
    Gatherv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Reduce,
    Allreduce,
    #[value(alias = "reduce_scatter")]
    ReduceScatter,
}

impl Test {
    fn is_pair(self) -> bool {
        matches!(self, Self::Latency | Self::Bw | Self::Bibw)
    }

    fn is_reduction(self) -> bool {
        matches!(self, Self::Reduce | Self::Allreduce | Self::ReduceScatter)
    }
}

/// The least and the most, either of which may be left out.
fn sizes(text: &str) -> nearwire::Result<[Option<usize>; 2]> {
    let end = |text: &str| (!text.trim().is_empty()).then(|| parse_size(text)).transpose();
    match text.split_once(':') {
        Some((least, most)) => Ok([end(least)?, end(most)?]),
        None => Ok([None, Some(parse_size(text)?)]),
    }
}

/// One size of a test.
#[derive(Clone, Copy)]
struct Trial {
    test: Test,
    size: usize,
    warmup: u64,
    iterations: u64,
    window: usize,
    check: bool,
}

impl Args {
    fn sizes(&self) -> Result<Vec<usize>> {
        if self.test == Test::Barrier {
            return Ok(vec![0]);
        }
        let item = if self.test.is_reduction() { size_of::<f32>() } else { 1 };
        let [least, most] = self.message_size.unwrap_or_default();
        let usual = if self.test.is_pair() { 4 << 20 } else { 1 << 20 };
        let most = most.unwrap_or(usual.max(least.unwrap_or(0)));
        let least = least.unwrap_or(most.min(1));
        ensure!(least <= most, "-m goes from {least} down to {most} bytes; give MIN:MAX");
        let doubling =
            iter::successors(Some(least), |size| size.checked_mul(2).map(|it| it.max(1)));
        let sizes = doubling.take_while(|&size| size <= most);
        let sizes = Vec::from_iter(sizes.filter(|size| size.is_multiple_of(item)));
        ensure!(!sizes.is_empty(), "a reduction sums floats; give -m a multiple of {item} bytes");
        Ok(sizes)
    }

    fn trial(&self, size: usize) -> Trial {
        let (iterations, warmup) = match (self.test, size > LARGE) {
            (Test::Latency, false) => (10_000, 100),
            (Test::Latency, true) => (1000, 10),
            (Test::Bw | Test::Bibw, false) => (100, 10),
            (Test::Bw | Test::Bibw, true) => (20, 2),
            (_, false) => (1000, 100),
            (_, true) => (100, 10),
        };
        Trial {
            test: self.test,
            size,
            warmup: self.warmup.unwrap_or(warmup).into(),
            iterations: self.iterations.unwrap_or(iterations).into(),
            window: self.window_size.into(),
            check: self.check,
        }
    }
}

pub fn main(args: &Args) -> Result<()> {
    let sizes = args.sizes()?;
    let mut job = Job::from_env()?;
    let (world, ranks) = (job.world()?, job.size());
    if args.test.is_pair() && ranks != 2 {
        bail!("this test needs 2 ranks, and has {ranks}; start it with `nearwire run -n 2 --`");
    }
    let longest = args.trial(sizes[sizes.len() - 1]);
    let mut mem = Arrays::new(&job, args.buffers, longest)?;
    let report = (job.rank() == 0).then(|| Report::begin(args, ranks)).transpose()?;
    for trial in sizes.into_iter().map(|size| args.trial(size)) {
        let measure = if args.test.is_pair() { pair::measure } else { collective::measure };
        let row = measure(&mut job, &world, trial, &mut mem)
            .and_then(|seconds| combine(&mut job, &world, trial, seconds))
            .with_context(|| format!("rank {}, at {} bytes", job.rank(), trial.size))?;
        report.iter().try_for_each(|report| report.add(&row))?;
    }
    Ok(())
}

/// A two-rank test goes by rank 0's clock, and a collective by the mean of all.
fn combine(job: &mut Job, world: &Group, trial: Trial, seconds: f64) -> Result<Row> {
    let mut all = |op| {
        let mut value = [seconds];
        world.allreduce_in_place(job, &mut value, op).map(|()| value[0])
    };
    let (sum, least, most) = (all(Op::Sum)?, all(Op::Min)?, all(Op::Max)?);
    let mean = if trial.test.is_pair() { seconds } else { sum / world.size() as f64 };
    Ok(Row { trial, mean, least, most })
}
