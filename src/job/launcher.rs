//! Which launcher started this process, and the one exchange that a job needs of it.

use std::{env, time::Duration};

use crate::error::{Error, Result};

/// Variables that give the size of a job. Slurm's is the step's, which a batch script lacks.
const SIZE_VARIABLES: [&str; 6] = [
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_SIZE",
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

/// Trimmed. An empty one counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}
