//! `nearwire calibrate`: measures each mover between each class of core pair, and writes a profile.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use nearwire::{
    Config, Mover,
    numa::{self, Topology},
    parse_size,
    placement::{Case, Gauge, Routing, size_name},
    route::{Buffers, Profile},
};

use crate::{note, print};

/// Shorter messages always go through the ring.
const SHORTEST: usize = 16 << 10;
/// Once a message takes this many times a figure's time, the last rate stands for longer ones.
const TOO_SLOW: f64 = 2.0;

/// A CPU copies as fast from either kind of buffer, so only `rdma` is measured with both.
const CASES: [(Mover, Option<Buffers>); 6] = [
    (Mover::Ring, None),
    (Mover::Mapped, Some(Buffers::Heap)),
    (Mover::Cma, None),
    (Mover::Xpmem, None),
    (Mover::Rdma, Some(Buffers::Heap)),
    (Mover::Rdma, Some(Buffers::Malloc)),
];

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the profile
    #[arg(short, long, value_name = "FILE", default_value = "nearwire-profile.toml")]
    output: PathBuf,
    /// How long to spend on each figure, in milliseconds; it warms up for as long
    #[arg(long, value_name = "MS", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..=60_000))]
    time: u64,
    /// The longest message, from 16k to 1g
    #[arg(long, value_name = "N", default_value = "32m", value_parser = parse_size)]
    max_size: usize,
}

pub fn main(args: &Args) -> Result<()> {
    ensure!((SHORTEST..=1 << 30).contains(&args.max_size), "--max-size must be from 16k to 1g");
    // A damaged profile must not stop its own replacement.
    let config = Config::from_env()?.set("NEARWIRE_PROFILE", "auto")?;
    let machine = Topology::discover()?;
    let pairs = machine.pair_at_each_distance(&numa::allowed_cpus());
    ensure!(!pairs.is_empty(), "calibration needs two CPUs; widen the affinity mask or the cpuset");
    let unwritable = || format!("cannot write {}", args.output.display());
    check_writable(&args.output).with_context(unwritable)?;

    let mut cases = Vec::from(CASES);
    for &mover in Mover::ALL {
        if let Some(why) = config.obstacle(mover) {
            note(format_args!("skipping {mover}: {why}"));
            cases.retain(|case| case.0 != mover);
        }
    }
    let sizes = Vec::from_iter((0..=16).map(|n| SHORTEST << n).filter(|&len| len <= args.max_size));
    let total = pairs.len() * cases.len();
    let bar = ProgressBar::new((total * sizes.len()) as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {eta:>4} left  {msg}")?);
    let (mut profile, mut done) = (Profile::new(&machine), 0);
    let (mut gauge, time) = (Gauge::new(config), Duration::from_millis(args.time));
    for &(distance, cpus) in &pairs {
        for &(mover, buffers) in &cases {
            let from = buffers.map(|it| format!(" from {it}")).unwrap_or_default();
            let case = format!("{mover}{from}, {distance} (CPUs {} and {})", cpus[0], cpus[1]);
            bar.set_message(case.clone());
            let stream = |size| {
                let mut stream = Case::new(cpus, size);
                stream.mover = Routing::Forced(mover);
                stream.buffers = buffers.unwrap_or(Buffers::Malloc);
                stream
            };
            let streams = sizes.iter().copied().map(stream).inspect(|_| bar.inc(1));
            let outcome = match rates(&mut gauge, streams, time) {
                Ok(rates) => {
                    for &(len, rate) in &rates {
                        profile.record((mover, distance, buffers), len, rate)?;
                    }
                    let best = rates.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
                    let (len, rate) = best.unwrap_or_default();
                    format!("at best {:.0} MB/s, at {}", rate / 1e6, size_name(len))
                }
                Err(error) if mover != Mover::Ring => format!("skipped: {error:#}"),
                Err(error) => return Err(error.context(format!("cannot measure {case}"))),
            };
            done += 1;
            bar.set_position((done * sizes.len()) as u64);
            bar.suspend(|| note(format_args!("[{done}/{total}] {case}: {outcome}")));
        }
    }
    bar.finish_and_clear();
    fs::write(&args.output, profile.to_string()).with_context(unwritable)?;
    print(format_args!("Wrote {}. Name it in NEARWIRE_PROFILE.", args.output.display()))
}

/// Fails before the measuring does, and leaves an old profile as it is.
fn check_writable(path: &Path) -> std::io::Result<()> {
    let existed = path.symlink_metadata().is_ok();
    fs::File::options().append(true).create(true).open(path)?;
    if existed { Ok(()) } else { fs::remove_file(path) }
}

/// Bytes a second at each of the rising sizes.
fn rates(
    gauge: &mut Gauge,
    streams: impl Iterator<Item = Case>,
    time: Duration,
) -> Result<Vec<(usize, f64)>> {
    let mut rates = Vec::new();
    for stream in streams {
        let seconds = gauge.measure(stream, time)?.nanoseconds / 1e9;
        rates.push((stream.size, stream.size as f64 / seconds));
        if seconds > time.as_secs_f64() * TOO_SLOW {
            break;
        }
    }
    Ok(rates)
}
