//! How many ranks a launcher says that it has started on this machine.

/// Open MPI, Hydra (MPICH, Intel MPI), MVAPICH, PALS, Cray's PMI, and torchrun. They come before
/// Slurm's, which a launcher's own daemons leave in the environment.
const COUNTS: [&str; 6] = [
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
];

/// Another program's variable that makes no sense is passed over.
pub(super) fn local_ranks(variable: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let number = |name: &str| variable(name)?.trim().parse().ok();
    COUNTS.into_iter().find_map(number).or_else(|| {
        // Only a step's count is of ranks. The job's is also set in a batch script's own shell.
        slurm_tasks(&variable("SLURM_STEP_TASKS_PER_NODE")?, number("SLURM_NODEID")?)
    })
}

/// `2(x3),1` means two tasks on each of three nodes, and one on the fourth.
fn slurm_tasks(list: &str, mut node: usize) -> Option<usize> {
    for run in list.trim().split(',') {
        let (tasks, nodes) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(rest) => node = rest,
            None => return tasks.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_launcher_is_understood() {
        let slurm = "SLURM_STEP_TASKS_PER_NODE=96(x2),7,48(x3) SLURM_NODEID";
        for (environment, expected) in [
            (format!("{slurm}=0 OMPI_COMM_WORLD_LOCAL_SIZE=12"), Some(12)),
            ("OMPI_COMM_WORLD_LOCAL_SIZE=many MPI_LOCALNRANKS=3".into(), Some(3)),
            (format!("{slurm}=0 LOCAL_WORLD_SIZE=8"), Some(8)),
            ("PALS_LOCAL_SIZE=64".into(), Some(64)),
            (format!("{slurm}=1"), Some(96)),
            (format!("{slurm}=2"), Some(7)),
            (format!("{slurm}=5"), Some(48)),
            (format!("{slurm}=6"), None),
            (String::new(), None),
        ] {
            let variable = |name: &str| {
                let value = |word: &str| Some(word.strip_prefix(name)?.strip_prefix('=')?.into());
                environment.split(' ').find_map(value)
            };
            assert_eq!(super::local_ranks(variable), expected, "{environment}");
        }
    }
}
