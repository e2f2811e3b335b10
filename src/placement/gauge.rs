//! Times one case, between two pinned threads that each have a context of their own.

use std::{
    collections::{HashMap, hash_map::Entry},
    panic::resume_unwind,
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::Duration,
};

use super::{
    Case, Routing,
    traffic::{STOP, Side},
};
use crate::{
    Address, Config, Context, Error, Mover, Result, Stats,
    config::Lanes,
    numa::{self, Placement},
};

pub(super) const LONGEST: usize = 1 << 30;
const FEWEST_BATCHES: usize = 3;

/// Measures single cases. An [`Experiment`](super::Experiment) repeats and compares them.
#[derive(Debug)]
pub struct Gauge {
    config: Config,
    /// Making one reads the topology, which on a large machine takes longer than a measurement.
    contexts: HashMap<(Routing, Placement), [Context; 2]>,
}

/// What one measurement gave.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reading {
    /// The time for each message, in the median batch.
    pub nanoseconds: f64,
    /// The mover of most of the bytes.
    pub carried_by: Mover,
}

impl Gauge {
    /// Each case overrules the placement in `config`. A forced mover also overrules the movers, the
    /// lanes and the eager limit.
    pub fn new(config: Config) -> Self {
        Self { config, contexts: HashMap::new() }
    }

    /// Connects two new workers, lets them warm up for `time`, and measures for as long again.
    ///
    /// # Errors
    /// [`Error::Placement`] for a CPU or node that is not allowed. [`Error::Setting`] for a size of
    /// zero or over 1 GiB, or if a forced mover did not carry the messages.
    pub fn measure(&mut self, case: Case, time: Duration) -> Result<Reading> {
        check_size(case.size)?;
        let contexts = self.contexts(case)?;
        let ((to_first, at_first), (to_second, at_second)) = (mpsc::channel(), mpsc::channel());
        // `Error::Cancelled` means that the other side has failed.
        let open = |index: usize, to: &Sender<Address>, from: &Receiver<Address>| {
            numa::pin(&[case.cpus[index]])?;
            let mut worker = contexts[index].worker()?;
            _ = to.send(worker.address());
            let peer = worker.connect(&from.recv().or(Err(Error::Cancelled))?)?;
            Side::new(worker, peer, case, index == 1)
        };
        let (followed, led) = thread::scope(|threads| {
            let follower = threads.spawn(move || open(0, &to_second, &at_first)?.follow());
            let leader = threads.spawn(move || lead(open(1, &to_first, &at_second)?, case, time));
            (follower.join(), leader.join())
        });
        let followed = followed.unwrap_or_else(|panic| resume_unwind(panic));
        match led.unwrap_or_else(|panic| resume_unwind(panic)) {
            // The leader has only noticed that the follower failed.
            Err(error @ (Error::Peer { .. } | Error::Cancelled)) => followed.and(Err(error)),
            led => led,
        }
    }

    fn contexts(&mut self, Case { mover, placement, .. }: Case) -> Result<&[Context; 2]> {
        let vacancy = match self.contexts.entry((mover, placement)) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let mut config = self.config.clone().placement(placement).one_host();
        if let Routing::Forced(mover) = mover {
            let eager_limit = (mover != Mover::Ring).then_some(0);
            config = Config { lanes: Lanes::ALL, eager_limit, ..config.movers([mover]) };
        }
        Ok(vacancy.insert([Context::with_config(config.clone())?, Context::with_config(config)?]))
    }
}

pub(super) fn check_size(size: usize) -> Result<()> {
    if (1..=LONGEST).contains(&size) {
        return Ok(());
    }
    Err(Error::Setting(format!("cannot measure messages of {size} bytes; choose from 1 to 1g")))
}

fn lead(mut side: Side, case: Case, time: Duration) -> Result<Reading> {
    // Pages are mapped, and the route makes its first trials.
    side.lead(1, time)?;
    let before = side.worker.stats(side.peer)?;
    let mut times = side.lead(FEWEST_BATCHES, time)?;
    let after = side.worker.stats(side.peer)?;
    side.worker.send(side.peer, STOP, &[])?;

    let carried = |mover: &Mover| bytes_by(&after, *mover) - bytes_by(&before, *mover);
    let carried_by = Mover::ALL.iter().copied().max_by_key(carried).unwrap_or(Mover::Ring);
    if let Routing::Forced(mover) = case.mover
        && (carried_by != mover || after.fallbacks != 0)
    {
        return Err(Error::Setting(format!(
            "messages fell back to the ring; NEARWIRE_LOG=debug shows why {mover} was not used"
        )));
    }
    // The median leaves out stalls, and the route's own trials.
    times.sort_by(f32::total_cmp);
    Ok(Reading { nanoseconds: times[times.len() / 2].into(), carried_by })
}

fn bytes_by(stats: &Stats, mover: Mover) -> u64 {
    stats.moved(mover).bytes + if mover == Mover::Ring { stats.eager.bytes } else { 0 }
}
