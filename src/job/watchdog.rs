//! The start-up watchdog, which bounds the wait for the other ranks.
//!
//! No launcher but `nearwire run` tells anyone of a rank that exits before it has initialised PMI. So
//! the ranks that wait count the launcher's children on their machine. The first to give up exits
//! without finalizing, and `mpirun` then ends the ranks on all machines. Slurm and Hydra must be asked to.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::{
    ancestry::{Kind, Parent, procfs},
    error::{Error, Result},
    log,
};

/// How often a rank that waits counts them.
const INTERVAL: Duration = Duration::from_millis(200);
/// A launcher that has too few children for this long is not still starting them.
const SETTLED: Duration = Duration::from_secs(3);

/// Calls `poll`, which blocks for the time that it is given, until it has an answer or waiting is
/// pointless. `abort` asks the launcher to end the job.
pub(super) fn wait<T>(
    timeout: Duration,
    mut poll: impl FnMut(Duration) -> Option<T>,
    abort: impl FnOnce(),
) -> Result<T> {
    let parent = Parent::find().filter(|parent| parent.kind != Kind::NearwireRun);
    let start = Instant::now();
    let (mut seen, mut changed) = (None, start);
    loop {
        if let Some(answer) = poll(INTERVAL) {
            return Ok(answer);
        }
        if let Some((parent, expected)) = parent.and_then(|it| Some((it, it.ranks()?))) {
            let running = procfs::running_children(parent.pid);
            if running != seen {
                (seen, changed) = (running, Instant::now());
            } else if let Some(running) = running.filter(|&running| running < expected)
                && changed.elapsed() > SETTLED
            {
                let why = format!(
                    "a rank has ended without joining the job: only {running} of this machine's \
                     {expected} still run"
                );
                if matches!(parent.kind, Kind::Slurm | Kind::Hydra) {
                    // The signal may come before the caller has shown the error.
                    log::print_all("error", &format!("{why}; ending the job"));
                    // The launcher forwards no output once it has been asked.
                    thread::sleep(INTERVAL);
                    abort();
                }
                return Err(Error::Job(why));
            }
        }
        if start.elapsed() >= timeout {
            return Err(Error::Job(format!(
                "not every rank has joined within {}; look for one that has ended or is stuck \
                 before `Job::from_env`, or raise NEARWIRE_START_TIMEOUT",
                humantime::format_duration(timeout)
            )));
        }
    }
}
