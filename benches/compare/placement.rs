//! How close the two CPUs are just now. A hypervisor moves them unseen, which changes results
//! severalfold, so the only way to know is to time a cache line's trip.

use std::{
    fmt,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Instant,
};

use anyhow::{Result, anyhow};
use crossbeam_utils::CachePadded;
use nearwire::numa;

/// Round trips in a batch, each through lines of its own, as in a ring.
const TRIPS: usize = 256;
/// The median batch counts, so that an interrupt does not.
const BATCHES: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Placement {
    /// Two threads of one core: under 40 ns one way
    Core,
    /// Two cores that share a cache: under 150 ns
    Near,
    /// Anything slower
    Far,
}

impl Placement {
    pub fn of(nanoseconds: f64) -> Self {
        match nanoseconds {
            ..40.0 => Self::Core,
            ..150.0 => Self::Near,
            _ => Self::Far,
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Core => "same core",
            Self::Near => "near",
            Self::Far => "far",
        })
    }
}

type Line = CachePadded<AtomicUsize>;

/// The one-way latency between `cpus`, in nanoseconds.
pub fn probe(cpus: [usize; 2]) -> Result<f64> {
    let lines = [(); 2].map(|()| (0..TRIPS).map(|_| Line::default()).collect::<Vec<_>>());
    let side = |me: usize| {
        // A side that cannot be pinned still plays, or the other would spin for ever.
        let pinned = numa::pin(&[cpus[me]]);
        let batches = (1..=BATCHES).map(|batch| volley(me == 0, batch, &lines[me], &lines[1 - me]));
        let mut times: Vec<f64> = batches.collect();
        times.sort_by(f64::total_cmp);
        pinned.map(|()| times[BATCHES / 2])
    };
    let [first, second] = thread::scope(|scope| {
        [0, 1].map(|me| scope.spawn(move || side(me))).map(|thread| thread.join())
    })
    .map(|joined| joined.map_err(|_| anyhow!("the probe panicked")));
    second??;
    Ok(first??)
}

fn volley(serves: bool, batch: usize, outs: &[Line], ins: &[Line]) -> f64 {
    let start = Instant::now();
    for (out, back) in outs.iter().zip(ins) {
        if serves {
            out.store(batch, Ordering::Relaxed);
        }
        while back.load(Ordering::Relaxed) != batch {}
        if !serves {
            out.store(batch, Ordering::Relaxed);
        }
    }
    start.elapsed().as_secs_f64() * 1e9 / (2 * TRIPS) as f64
}
