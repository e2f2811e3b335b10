//! Lets the other ranks of a job use cross-memory attach on this process, under Yama's scope 1.
//!
//! At that scope a process is open only to its ancestors, and to the descendants of one process that it
//! names. So it names its launcher, if that has no descendants but the job.

use rustix::process::{PTracer, Pid, set_ptracer};

use crate::{
    ancestry::{Parent, procfs},
    log::Log,
};

/// The launcher to name.
pub(super) fn ptracer() -> Option<Parent> {
    Parent::find().filter(|parent| parent.serves_this_job_alone())
}

/// It replaces any process that has been named before.
pub(crate) fn open_to_job(log: Log) {
    let Some(Parent { pid, kind }) = ptracer() else { return };
    let Some(launcher) = Pid::from_raw(pid as i32) else { return };
    // A kernel without Yama refuses, and needs nothing.
    _ = set_ptracer(PTracer::ProcessID(launcher));
    // Had the launcher ended just before, its number could be a stranger's.
    if procfs::ancestors().any(|ancestor| ancestor == pid) {
        log.debug(format_args!("cma is open to the descendants of launcher {pid} ({kind:?})"));
    } else {
        _ = set_ptracer(PTracer::None);
    }
}
