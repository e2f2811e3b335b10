//! How many ranks a launcher says that it has started on this machine.

/// The counts of ranks on this machine and in the job, from Open MPI, Hydra (MPICH, Intel MPI), MVAPICH, PALS,
/// Cray's PMI, and torchrun. They come before Slurm's, which a launcher's own daemons leave in the environment.
const COUNTS: [(&str, &str); 6] = [
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    ("PALS_LOCAL_SIZE", "PMI_SIZE"),
    ("PMI_LOCAL_SIZE", "PMI_SIZE"),
    ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),
];

/// Another program's variable that makes no sense is passed over.
pub(super) fn local_ranks(variable: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let number = |name: &str| variable(name)?.trim().parse().ok();
    COUNTS.into_iter().find_map(|(local, _)| number(local)).or_else(|| {
        // Only a step's count is of ranks. The job's is also set in a batch script's own shell.
        slurm_tasks(&variable("SLURM_STEP_TASKS_PER_NODE")?, number("SLURM_NODEID")?)
    })
}

/// Whether a launcher says that all its ranks are here. With one launcher inside another, each must.
pub(super) fn shows_one_host(variable: impl Fn(&str) -> Option<String>) -> bool {
    let number = |name: &str| variable(name)?.trim().parse::<usize>().ok();
    let ranks = COUNTS.into_iter().filter_map(|(local, all)| Some(number(local)? == number(all)?));
    let hosts = ["SLURM_STEP_NUM_NODES", "FLUX_JOB_NNODES"].into_iter().filter_map(number);
    ranks.chain(hosts.map(|hosts| hosts == 1)).reduce(|one, other| one && other) == Some(true)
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
            assert_eq!(super::local_ranks(variables(&environment)), expected, "{environment}");
        }
    }

    #[test]
    fn one_host_is_shown_only_if_every_launcher_says_so() {
        for (environment, expected) in [
            ("OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_SIZE=4", true),
            ("OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_SIZE=8", false),
            ("MPI_LOCALNRANKS=2 PMI_SIZE=2", true),
            ("SLURM_STEP_NUM_NODES=1", true),
            ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=16 SLURM_STEP_NUM_NODES=1", false),
            ("PMI_SIZE=2", false),
            ("", false),
        ] {
            assert_eq!(super::shows_one_host(variables(environment)), expected, "{environment}");
        }
    }

    fn variables(environment: &str) -> impl Fn(&str) -> Option<String> {
        move |name| {
            let value = |word: &str| Some(word.strip_prefix(name)?.strip_prefix('=')?.into());
            environment.split(' ').find_map(value)
        }
    }
}
