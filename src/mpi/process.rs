//! What the process has for all its communicators: one worker, which its threads take turns with.

use std::{
    cell::Cell,
    ffi::c_int,
    fmt::{Display, Write},
};

use rustc_hash::FxHashMap;
use spin::{mutex::SpinMutex, relax::Yield};

use super::{
    communicator::{Communicator, Counts},
    library::{Handle, Library},
    loaded,
};
use crate::{
    Address, Config, Mover, Result, Worker,
    engine::Engine,
    job::rank_info,
    log,
    numa::{self, Place},
    ucp::current_context,
};

/// The runtimes of GPUs whose memory we could not tell from the host's.
const OTHER_GPUS: [&str; 2] = ["libamdhip64", "libze_loader"];

/// It is held for one poll at most, and never while the MPI library is called. It spins, since another lock's
/// release would wait for the stores to the peers' rings.
pub(super) static PROCESS: SpinMutex<Process, Yield> = SpinMutex::new(Process::new());

pub(super) struct Process {
    /// Made at the first collective. `Some(None)` if this rank leaves them all to the library.
    member: Option<Option<Member>>,
    /// `None` for one whose collectives are all passed on. An entry goes when its communicator is freed.
    pub(super) communicators: FxHashMap<Handle, Option<Box<Communicator>>>,
    /// Those that have been freed, oldest first.
    #[allow(clippy::vec_box)]
    pub(super) spares: Vec<Box<Communicator>>,
    /// How many of either have boards.
    pub(super) boards: usize,
    /// The calls that were run by communicators which are gone, and those that were passed on.
    runs: Counts,
    pub(super) passed: Counts,
}

pub(super) struct Member {
    pub(super) worker: Worker,
    /// What other ranks need to know of this one.
    pub(super) card: Vec<u8>,
    /// The same of them, by their ranks in `MPI_COMM_WORLD`.
    pub(super) known: FxHashMap<c_int, (Address, Place)>,
    /// Counts the communicators.
    pub(super) serial: c_int,
    pub(super) may_use_cma: bool,
    /// How many CPUs it may run on, unless it is bound to a core.
    pub(super) unbound_cpus: Option<usize>,
}

impl Process {
    const fn new() -> Self {
        Self {
            member: None,
            communicators: FxHashMap::with_hasher(rustc_hash::FxBuildHasher),
            spares: Vec::new(),
            boards: 0,
            runs: [const { Cell::new(0) }; 14],
            passed: [const { Cell::new(0) }; 14],
        }
    }

    pub(super) fn member(&mut self) -> Option<&mut Member> {
        let join = || {
            let config = Config::from_env().ok()?;
            let why = |why: &dyn Display| format!("the MPI library runs the collectives: {why}");
            if let Some(obstacle) = obstacle(&config) {
                config.log.info(format_args!("{}", why(&obstacle)));
                return None;
            }
            Member::new(&config)
                .inspect_err(|error| config.log.warn(format_args!("{}", why(error))))
                .ok()
        };
        self.member.get_or_insert_with(join).as_mut()
    }

    #[inline(always)]
    pub(super) fn enter<R>(&mut self, call: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        self.member.as_mut()?.as_mut()?.worker.core.enter_again(call)
    }

    #[allow(clippy::boxed_local)]
    pub(super) fn discard(&mut self, communicator: Box<Communicator>) {
        self.runs
            .iter()
            .zip(&communicator.runs)
            .for_each(|(all, its)| all.set(all.get() + its.get()));
        self.boards -= usize::from(communicator.local.is_some());
        self.enter(|engine| communicator.group.forget(engine));
    }

    fn report(mut self, names: &[&str]) -> String {
        let live = std::mem::take(&mut self.communicators).into_values().flatten();
        live.chain(std::mem::take(&mut self.spares)).for_each(|it| self.discard(it));
        let mut report = String::new();
        for (heading, counts) in [("run", &self.runs), ("passed on", &self.passed)] {
            _ = write!(
                report,
                "MPI collectives {heading}: {}",
                counts.iter().map(Cell::get).sum::<u64>()
            );
            let used = names.iter().zip(counts).filter(|(_, count)| count.get() != 0);
            used.for_each(|(name, count)| _ = write!(report, ", {name} {}", count.get()));
            report.push('\n');
        }
        report
    }
}

impl Member {
    fn new(config: &Config) -> Result<Self> {
        let context = current_context()?;
        let worker = context.worker()?;
        let card = rank_info::encode(Ok((context.here(), worker.address())));
        let unbound_cpus = context.here().core.is_none().then(|| numa::allowed_cpus().len());
        let may_use_cma = config.movers.contains(Mover::Cma);
        Ok(Self { worker, card, may_use_cma, unbound_cpus, known: FxHashMap::default(), serial: 0 })
    }
}

fn obstacle(config: &Config) -> Option<&'static str> {
    let is_gpus =
        |file: &std::ffi::CString| OTHER_GPUS.iter().any(|it| file.to_string_lossy().contains(it));
    if !config.collectives {
        Some("NEARWIRE_COLLECTIVES is off")
    } else if !config.service {
        // Nothing would answer this worker's peers while the rank waits in the MPI library.
        Some("NEARWIRE_SERVICE is off")
    } else {
        loaded::names()
            .iter()
            .any(is_gpus)
            .then_some("the program has a GPU runtime other than CUDA's")
    }
}

/// Says why a collective has failed, and calls the communicator's error handler.
#[cold]
pub(super) fn fail(mpi: &Library, comm: Handle, why: impl Display) -> c_int {
    let log = Config::from_env().unwrap_or_default().log;
    log.error(format_args!(
        "a collective has failed: {why}. With NEARWIRE_COLLECTIVES=off, the MPI library runs it"
    ));
    // SAFETY: the communicator has been set up, so it is valid.
    unsafe { (mpi.Comm_call_errhandler)(comm, mpi.err_other) };
    mpi.err_other
}

/// Drops everything. `names` are those of the counts.
pub(super) fn finish(names: &[&str]) {
    let process = std::mem::replace(&mut *PROCESS.lock(), Process::new());
    if Config::from_env().is_ok_and(|config| config.stats) {
        log::print_all("stats", &process.report(names));
    }
}
