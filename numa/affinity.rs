//! Which CPUs the calling thread runs on.

use core_affinity::CoreId;
use hwlocality::{bitmap::Bitmap, cpu::binding::CpuBindingFlags};

use super::{
    Place, Topology,
    topology::{cpu_set, refused},
};
use crate::error::{Error, Result};

/// `core_affinity` has a fixed mask of this many CPUs, and aborts on a higher number.
const FIXED_MASK: usize = libc::CPU_SETSIZE as usize;

/// The CPUs that the calling thread may run on now, in rising order. [`pin`] narrows them.
///
/// The list is empty if the system will not say.
pub fn allowed_cpus() -> Vec<usize> {
    if let Some(cpus) = core_affinity::get_core_ids() {
        return cpus.into_iter().map(|cpu| cpu.id).collect();
    }
    // The kernel's mask is larger than the fixed one.
    let mask = || Topology::discover().ok()?.hwloc.cpu_binding(CpuBindingFlags::THREAD).ok();
    mask().map(|mask| mask.iter_set().map(usize::from).collect()).unwrap_or_default()
}

impl Topology {
    /// What the calling thread's affinity mask lies within.
    pub fn here(&self) -> Place {
        self.place_of(&allowed_cpus())
    }
}

/// Confines the calling thread to `cpus`.
///
/// # Errors
/// [`Error::Placement`] unless all of `cpus` are among the [`allowed_cpus`]. The kernel would let a
/// thread leave the mask that `taskset` or a launcher gave it, and take another rank's core.
pub fn pin(cpus: &[usize]) -> Result<()> {
    let allowed = allowed_cpus();
    let refuse = |what: &str| {
        let allowed = Bitmap::from(cpu_set(&allowed));
        Err(Error::Placement(format!("cannot pin to {what}: choose among CPUs {allowed}")))
    };
    if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        return refuse(&format!("CPU {cpu}, which is outside this thread's affinity mask"));
    }
    match *cpus {
        [] => refuse("an empty list of CPUs"),
        // The usual case needs no topology. If it fails, hwloc tries again and says why.
        [id] if id < FIXED_MASK && core_affinity::set_for_current(CoreId { id }) => Ok(()),
        _ => Topology::discover()?
            .hwloc
            .bind_cpu(&cpu_set(cpus), CpuBindingFlags::THREAD)
            .map_err(refused("pin the thread")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pinning_confines_the_calling_thread_alone() {
        let all = allowed_cpus();
        for cpus in [&all[..], &all[..1], &all[all.len() / 2..]] {
            let pinned = || pin(cpus).map(|()| allowed_cpus());
            assert_eq!(std::thread::scope(|s| s.spawn(pinned).join()).unwrap().unwrap(), cpus);
            assert_eq!(allowed_cpus(), all);
        }
    }

    #[test]
    fn pinning_never_leaves_the_current_mask() {
        let first = allowed_cpus()[0];
        pin(&[first]).unwrap();
        for cpus in [&[][..], &[first + 1], &[first, first + 1], &[1 << 20], &[usize::MAX]] {
            let error = pin(cpus).unwrap_err().to_string();
            assert!(error.ends_with(&format!("choose among CPUs {first}")), "{error}");
            assert_eq!(allowed_cpus(), [first]);
        }
    }
}
