//! Which launcher started this process, and the one exchange that a job needs of it.

use std::time::Duration;

use crate::{
    ancestry::{procfs, variable},
    error::{Error, Result},
};

/// Variables that give the size of a job. Slurm's is the step's, which a batch script lacks. The last
/// is torchrun's.
const SIZE_VARIABLES: [&str; 7] = [
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_SIZE",
    "WORLD_SIZE",
];
/// Variables that show a launcher, but not how many ranks it has started.
const OTHER_VARIABLES: [&str; 5] = ["PMI_RANK", "PMI_PORT", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE"];

/// A connection to whatever started the job.
pub(super) trait Launcher: Send {
    fn rank(&self) -> usize;

    /// An allgather: publishes this rank's bytes, and returns every rank's, in order.
    fn exchange(&mut self, ours: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>>;

    /// Reports a normal exit to the launcher. It waits for no other rank.
    fn finalize(&mut self);

    /// Makes sure that the launcher takes this rank for failed.
    fn abandon(&mut self) {}
}

pub(super) fn unusable_launcher() -> Option<Error> {
    let present = |name| Some((name, variable(name)?));
    let sizes = Vec::from_iter(SIZE_VARIABLES.into_iter().filter_map(present));
    let (name, value) = match &sizes[..] {
        [] => OTHER_VARIABLES.into_iter().find_map(present)?,
        _ => sizes.into_iter().find(|(_, size)| size != "1")?,
    };
    Some(Error::Job(format!(
        "{name}={value} shows that a launcher started this process, but it offers neither PMIx \
         (PMIX_NAMESPACE) nor PMI-1 (PMI_FD); use `srun --mpi=pmix`, `srun --mpi=pmi2`, `mpirun`, \
         `mpiexec` or `nearwire run`, or unset {name} to run alone"
    )))
}

/// torchrun passes an outer launcher's variables on to all its processes, which would then claim one rank.
pub(super) fn check_rank_is_ours(rank_variable: &str) -> Result<()> {
    const MARK: &str = "TORCHELASTIC_RUN_ID";
    let is_the_rank = |pid| procfs::was_given(pid, rank_variable) && !procfs::was_given(pid, MARK);
    match variable(MARK).and(variable("LOCAL_WORLD_SIZE")) {
        Some(count) if count != "1" && procfs::ancestors().any(is_the_rank) => {
            Err(Error::Job(format!(
                "torchrun has started {count} processes that share one {rank_variable}, and it offers \
             neither PMIx nor PMI-1 itself; have the outer launcher start each rank"
            )))
        }
        _ => Ok(()),
    }
}
