//! The start-up watchdog, which bounds the wait for the other ranks.
//!
//! Neither `mpirun` nor `mpiexec` tells anyone of a rank that exits before it has initialised PMI.
//! So the ranks that wait count the launcher's children on their machine. The first to give up
//! exits without finalizing, and the launcher then ends the ranks on all machines.

use std::time::{Duration, Instant};

use super::{launcher::variable, procfs};
use crate::error::{Error, Result};

/// How often a rank that waits counts them.
const INTERVAL: Duration = Duration::from_millis(200);
/// A launcher that has too few children for this long is not still starting them.
const SETTLED: Duration = Duration::from_secs(3);

/// Calls `poll`, which blocks for the time that it is given, until it has an answer or waiting is
/// pointless. `parent` is the launcher's process on this machine, where it is known, and the
/// variable `count` says how many ranks it should have.
pub(super) fn wait<T>(
    timeout: Duration,
    parent: Option<u32>,
    count: &str,
    mut poll: impl FnMut(Duration) -> Option<T>,
) -> Result<T> {
    let (start, expected) = (Instant::now(), variable(count).and_then(|it| it.parse().ok()));
    let (mut seen, mut changed) = (None, start);
    loop {
        if let Some(answer) = poll(INTERVAL) {
            return Ok(answer);
        }
        if let Some((parent, expected)) = parent.zip::<usize>(expected) {
            let running = procfs::running_children(parent);
            if running != seen {
                (seen, changed) = (running, Instant::now());
            } else if let Some(running) = running.filter(|&running| running < expected)
                && changed.elapsed() > SETTLED
            {
                return Err(Error::Job(format!(
                    "a rank has ended without joining the job: only {running} of this machine's \
                     {expected} still run"
                )));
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
