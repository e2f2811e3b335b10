//! Start-up under a launcher.

mod launcher;
mod pmi;
mod pmix;
pub(crate) mod rank_info;
mod watchdog;

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use launcher::{Launcher, check_rank_is_ours, unusable_launcher};
use pmi::Pmi;
use pmix::Pmix;
use rustc_hash::FxHashMap;

use crate::{
    Address, Config, Context, Endpoint, Error, Group, Result, Worker,
    ancestry::variable,
    collective::{Start, Starter},
    engine::{Engine, Posted, Refusal},
    numa::{Place, Topology},
    shm::fork::Origin,
};

/// Ranks may take minutes to load their program from a busy file system.
const START_TIMEOUT: Duration = Duration::from_secs(300);

/// This process's part in a job: a [`Worker`], which it dereferences to, and every rank's endpoint.
///
/// It works under PMIx (`mpirun`, `srun --mpi=pmix`) and PMI-1 (`nearwire run`, `mpiexec`,
/// `srun --mpi=pmi2`). With no launcher, the job has one rank.
///
/// ```
/// let mut job = nearwire::Job::from_env()?;
/// let next = job.endpoint((job.rank() + 1) % job.size())?;
/// job.send(next, 7, b"hello")?;
/// let status = job.recv(7, &mut [0; 5])?;
/// println!("rank {} heard from rank {:?}", job.rank(), job.rank_of(status.source));
/// # Ok::<(), nearwire::Error>(())
/// ```
///
/// Drop it before the process exits, or the launcher takes the rank for failed and ends the job.
/// Dropping waits for no other rank.
#[derive(derive_more::Debug)]
#[debug("Job(rank {} of {})", self.rank(), self.size())]
pub struct Job {
    /// It closes before the session ends, since its last messages may still have to leave.
    /// It is boxed, so that the rest can be read while it is lent to a C callback.
    worker: Box<Worker>,
    context: Context,
    members: Vec<Member>,
    ranks: FxHashMap<Endpoint, usize>,
    session: Session,
}

impl std::ops::Deref for Job {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl<B: Send + 'static> Starter<B> for Job {}

impl<B: Send + 'static> Start<B> for Job {
    fn start<M>(
        &mut self,
        buffers: B,
        point: impl FnOnce(&mut B) -> M,
        post: impl FnOnce(&mut Engine, M) -> Result<Posted, Refusal>,
    ) -> crate::Request<B> {
        self.worker.start(buffers, point, post)
    }
}

impl std::ops::DerefMut for Job {
    #[inline]
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }
}

struct Member {
    address: Address,
    endpoint: Endpoint,
    host: usize,
    place: Place,
}

/// Finalizes with the launcher when dropped, unless the thread is panicking.
struct Session {
    launcher: Option<Box<dyn Launcher>>,
    origin: Origin,
}

impl Job {
    /// Joins the job, with the settings of the environment. It returns once all ranks have joined.
    ///
    /// No link is opened until a send or receive names its endpoint.
    ///
    /// # Errors
    /// [`Error::Job`] if a launcher is present but unusable, if another rank cannot start, or if one
    /// has not joined within `NEARWIRE_START_TIMEOUT`. [`Error::Misuse`] at a second call under a
    /// launcher.
    pub fn from_env() -> Result<Self> {
        Self::join(Config::from_env())
    }

    /// Like [`from_env`](Self::from_env), but takes its settings from `config` alone.
    pub fn with_config(config: Config) -> Result<Self> {
        Self::join(Ok(config))
    }

    pub(crate) fn join(config: Result<Config>) -> Result<Self> {
        let origin = Origin::here().map_err(Error::system("watch for forks"))?;
        let timeout = config.as_ref().ok().and_then(|it| it.start_timeout).unwrap_or(START_TIMEOUT);
        let declared = config.as_ref().is_ok_and(|config| config.local_ranks.is_some());
        let mut launcher = connect(timeout)?;

        // A rank that cannot start still takes part, or the others would wait for it.
        let own = config.and_then(|config| {
            let context = Context::with_config(config)?;
            Ok((context.worker()?, context, Topology::discover()?.here()))
        });
        let info = rank_info::encode(match &own {
            Ok((worker, _, place)) => Ok((*place, worker.address())),
            Err(error) => Err(error.to_string()),
        });
        let infos = match &mut launcher {
            Some(launcher) => launcher.exchange(&info, timeout),
            None => Ok(vec![info]),
        };
        let session = infos.map(|infos| (Session { launcher, origin }, infos));
        let (mut worker, context, _) = own?;
        let (session, infos) = session?;

        let members = connect_all(&mut worker, &infos)?;
        let ranks = members.iter().map(|member| member.endpoint).zip(0..).collect();
        let mut job = Self { worker: Box::new(worker), context, members, ranks, session };
        if !declared {
            let local = job.local_size();
            job.worker.core.lock().expect_local_ranks(local);
        }
        Ok(job)
    }

    /// This process's number, from 0 up.
    pub fn rank(&self) -> usize {
        self.session.launcher.as_ref().map_or(0, |launcher| launcher.rank())
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The number of ranks on this machine, this one included.
    pub fn local_size(&self) -> usize {
        let here = self.members[self.rank()].host;
        self.members.iter().filter(|member| member.host == here).count()
    }

    /// The endpoint of a rank, which may be this one.
    ///
    /// # Errors
    /// [`Error::Misuse`] if the job has no such rank.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        Ok(self.member(rank)?.endpoint)
    }

    /// The rank behind an endpoint, such as a message's source, if it is of this job.
    pub fn rank_of(&self, endpoint: Endpoint) -> Option<usize> {
        self.ranks.get(&endpoint).copied()
    }

    /// A rank's machine. They are numbered from 0, in the order of their lowest ranks. With
    /// `NEARWIRE_LANES=rdma`, each rank counts as a machine.
    pub fn host(&self, rank: usize) -> Result<usize> {
        Ok(self.member(rank)?.host)
    }

    /// Where in its machine a rank was bound when it joined.
    pub fn place(&self, rank: usize) -> Result<Place> {
        Ok(self.member(rank)?.place)
    }

    /// The group of all ranks, for collectives. Making it sends nothing.
    pub fn world(&mut self) -> Result<Group> {
        Group::with_places(&mut self.worker, places(&self.members))
    }

    /// The same, where the job's `worker` is borrowed already.
    pub(crate) fn world_of(&self, worker: &mut Worker) -> Result<Group> {
        Group::with_places(worker, places(&self.members))
    }

    /// For buffers and more workers.
    pub fn context(&self) -> &Context {
        &self.context
    }

    fn member(&self, rank: usize) -> Result<&Member> {
        self.members.get(rank).ok_or_else(|| Refusal::NoSuchRank.into())
    }
}

/// `None` if there is no launcher. Each of its answers must come within `timeout`.
fn connect(timeout: Duration) -> Result<Option<Box<dyn Launcher>>> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    let pmi = variable("PMI_FD").is_some();
    let pmix = variable("PMIX_NAMESPACE").or_else(|| variable("PMIX_RANK")).is_some();
    if !pmi && !pmix {
        return unusable_launcher().map_or(Ok(None), Err);
    }
    check_rank_is_ours(if pmi { "PMI_RANK" } else { "PMIX_RANK" })?;
    // Relaxed: the flag guards no memory.
    if JOINED.swap(true, Relaxed) {
        return Err(Error::Misuse("a process joins its launcher's job once; keep the first `Job`"));
    }
    // One launcher may run inside another. The outer one's descriptor is closed by then.
    match pmi.then(Pmi::inherited_socket) {
        Some(Ok(socket)) => Ok(Some(Box::new(Pmi::open(socket, timeout)?))),
        Some(Err(error)) if !pmix => Err(error),
        _ => Ok(Some(Box::new(Pmix::open()?))),
    }
}

fn places(members: &[Member]) -> impl Iterator<Item = (Address, Place)> {
    members.iter().map(|member| (member.address.clone(), member.place))
}

fn connect_all(worker: &mut Worker, infos: &[Vec<u8>]) -> Result<Vec<Member>> {
    let mut hosts = FxHashMap::default();
    let member = |(rank, info): (usize, &Vec<u8>)| {
        let (place, address) = rank_info::decode(info)
            .map_err(|cause| Error::Job(format!("rank {rank} cannot start: {cause}")))?;
        let (next, alone) = (hosts.len(), (address.host == Address::NO_HOST).then_some(rank));
        let host = *hosts.entry((address.host, alone)).or_insert(next);
        let endpoint = worker.connect(&address)?;
        worker.set_name(endpoint, &format!("rank {rank}"))?;
        Ok(Member { endpoint, address, host, place })
    };
    infos.iter().enumerate().map(member).collect()
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(launcher) = self.launcher.as_mut().filter(|_| !self.origin.is_ancestor()) {
            if std::thread::panicking() { launcher.abandon() } else { launcher.finalize() }
        }
    }
}
