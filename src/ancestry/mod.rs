//! The launcher's process on this machine, found among this one's ancestors.

pub(crate) mod procfs;

use std::env;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    NearwireRun,
    /// Open MPI 5.
    Prrte,
    /// Open MPI 4.
    Orte,
    /// MPICH and Intel MPI.
    Hydra,
    /// MPICH's other launcher, for one machine.
    Gforker,
    /// MVAPICH's `mpirun_rsh`.
    Mpispawn,
    Slurm,
    FluxShell,
    /// It starts many jobs, and may itself be the one task of an outer launcher's.
    FluxBroker,
    Torchrun,
}

/// The nearest launcher above this process. Wrappers, such as shell scripts, may lie between.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parent {
    pub(crate) pid: u32,
    pub(crate) kind: Kind,
}

impl Parent {
    pub(crate) fn find() -> Option<Self> {
        procfs::ancestors().find_map(|pid| {
            let is_run = || procfs::first_argument(pid).is_some_and(|word| word == "run");
            let kind = Kind::of(&procfs::name(pid)?);
            Some(Self { pid, kind: kind.filter(|&it| it != Kind::NearwireRun || is_run())? })
        })
    }

    /// How many ranks of this job it has started, if it says.
    pub(crate) fn ranks(self) -> Option<usize> {
        self.kind.ranks(&variable)
    }

    /// Whether its descendants are several ranks of this job, what those start, and nothing else.
    pub(crate) fn serves_this_job_alone(self) -> bool {
        self.kind.serves_one_job(&variable)
    }
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Kind {
    fn of(name: &str) -> Option<Self> {
        // Debian adds a suffix, as in `mpirun.openmpi` and `slurmstepd-wlm`.
        Some(match name.split('.').next()? {
            _ if name == "mpiexec.gforker" => Self::Gforker,
            "nearwire" => Self::NearwireRun,
            "prterun" | "prte" | "prted" => Self::Prrte,
            "mpirun" | "mpiexec" | "orterun" | "orted" => Self::Orte,
            "hydra_pmi_proxy" => Self::Hydra,
            "mpispawn" => Self::Mpispawn,
            "slurmstepd" | "slurmstepd-wlm" => Self::Slurm,
            "flux-shell" => Self::FluxShell,
            "torchrun" | "pt_elastic" => Self::Torchrun,
            name if name.starts_with("flux-broker") => Self::FluxBroker,
            _ => return None,
        })
    }

    fn ranks(self, variable: Variables<'_>) -> Option<usize> {
        let name = match self {
            Self::NearwireRun | Self::Hydra => "MPI_LOCALNRANKS",
            Self::Prrte | Self::Orte => "OMPI_COMM_WORLD_LOCAL_SIZE",
            Self::Gforker => "PMI_SIZE",
            Self::Mpispawn => "MV2_COMM_WORLD_LOCAL_SIZE",
            Self::Torchrun => "LOCAL_WORLD_SIZE",
            // The step's daemon lists its own tasks here.
            Self::Slurm => return Some(variable("SLURM_GTIDS")?.split(',').count()),
            Self::FluxShell | Self::FluxBroker => return None,
        };
        variable(name)?.parse().ok()
    }

    fn serves_one_job(self, variable: Variables<'_>) -> bool {
        let number = |name| variable(name)?.parse::<usize>().ok();
        // A launcher of one task may be running a batch script, a login shell or a daemon.
        let has_several = self.ranks(variable).is_some_and(|ranks| ranks > 1);
        match self {
            // The same daemons serve a persistent DVM, whose jobs are named after `prte` instead.
            Self::Prrte => {
                let job = variable("PMIX_NAMESPACE").unwrap_or_default();
                has_several
                    && ["prterun-", "mpirun-", "mpiexec-"].iter().any(|it| job.starts_with(it))
            }
            // `srun --pty` runs a shell for its user.
            Self::Slurm => has_several && variable("SLURM_PTY_PORT").is_none(),
            Self::FluxShell => {
                number("FLUX_JOB_SIZE").zip(number("FLUX_JOB_NNODES")).is_some_and(|it| it.0 > it.1)
            }
            _ => has_several,
        }
    }
}

/// Trimmed. An empty one counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::Kind;

    #[test]
    fn only_a_launcher_of_several_ranks_of_one_job_serves_it_alone() {
        let open_mpi = "OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE";
        for (name, environment, expected) in [
            ("prted", &*format!("{open_mpi}=prterun-host-7@1"), true),
            ("prted", &format!("{open_mpi}=prte-host-7@2"), false),
            ("prte", &format!("{open_mpi}=prte-host-7@2"), false),
            ("mpirun.openmpi", &format!("{open_mpi}=123"), true),
            ("bash", &format!("{open_mpi}=prterun-host-7@1"), false),
            ("mpirun", "", false),
            ("hydra_pmi_proxy", "MPI_LOCALNRANKS=2", true),
            ("hydra_pmi_proxy", "MPI_LOCALNRANKS=1", false),
            ("slurmstepd", "SLURM_GTIDS=4,5", true),
            ("slurmstepd", "SLURM_GTIDS=0 SLURM_NTASKS=8", false),
            ("slurmstepd", "SLURM_GTIDS=0,1 SLURM_PTY_PORT=4000", false),
            ("slurmstepd-wlm", "SLURM_GTIDS=4,5", true),
            ("slurmd", "SLURM_GTIDS=4,5", false),
            ("flux-shell", "FLUX_JOB_SIZE=8 FLUX_JOB_NNODES=2", true),
            ("flux-shell", "FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=2", false),
            ("flux-broker-0", "FLUX_JOB_SIZE=8 FLUX_JOB_NNODES=2", false),
            ("pt_elastic", "LOCAL_WORLD_SIZE=8", true),
        ] {
            let variable = |name: &str| {
                let value = |word: &str| Some(word.strip_prefix(name)?.strip_prefix('=')?.into());
                environment.split(' ').find_map(value)
            };
            let alone = Kind::of(name).is_some_and(|kind| kind.serves_one_job(&variable));
            assert_eq!(alone, expected, "{name}: {environment}");
        }
    }
}
