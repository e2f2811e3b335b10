//! Where workers and buffers come from.

use std::sync::{Arc, atomic::AtomicBool};

use super::{Buffer, Worker, lanes::RemoteLanes};
use crate::{
    config::Config,
    engine::{Allocator, Engine, Registration, rma::Exposer},
    error::{Error, Result},
    mover::Mover,
    rdma::CacheStats,
    route::{Planner, Profile},
    shm::{fork::Origin, yama},
    transport::{
        AnyNode, Transport,
        local::{Local, Machine},
    },
};

/// A process's settings, topology, RDMA devices and shared heap. One is enough, and clones share it.
///
/// It installs no signal handler and hooks no allocator. A process has one service thread while it has
/// a worker, unless `NEARWIRE_SERVICE` is `off`. The first use of the [registration
/// cache](Self::cache_stats) starts another, which lasts as long as the process.
#[derive(Clone, Debug)]
pub struct Context {
    machine: Arc<Machine>,
    profile: Arc<Profile>,
    lanes: Arc<RemoteLanes>,
    allocator: Allocator,
    warned: Arc<AtomicBool>,
}

impl Context {
    /// Takes its settings from the environment. See [`Config`].
    pub fn new() -> Result<Self> {
        Self::with_config(Config::from_env()?)
    }

    /// Takes its settings from `config` alone.
    pub fn with_config(config: Config) -> Result<Self> {
        let origin = Origin::here().map_err(Error::system("watch for forks"))?;
        if config.movers.contains(Mover::Cma) {
            yama::open_to_job(config.log);
        }
        let machine = Arc::new(Machine::open(config.for_launcher())?);
        let profile = Arc::new(Profile::of(&machine.config, Some(&machine.topology))?);
        let lanes = Arc::new(RemoteLanes::open(&machine)?);
        let registry = lanes.registry().cloned();
        let allocator = Allocator { heap: Arc::clone(&machine.heap), registry, origin };
        Ok(Self { machine, profile, lanes, allocator, warned: Arc::default() })
    }

    /// Makes a worker. [Pin](crate::numa::pin) the thread first: the worker's place in the machine
    /// is taken now, and decides where its rings go and which routes it starts with.
    pub fn worker(&self) -> Result<Worker> {
        if self.is_inherited() {
            return Err(Error::Forked);
        }
        let service = self.machine.config.service.then(Registration::new).transpose();
        let service = service.map_err(Error::system("start the service thread"))?;
        let mut local =
            Local::new(Arc::clone(&self.machine), service.as_ref().map(|it| it.echo.clone()))?;
        let Machine { config, topology, fences, .. } = &*self.machine;
        let cache = self.lanes.registry().map_or(0, |registry| registry.cache_bound());
        let planner = |hcas| {
            Planner::new(config, Arc::clone(&self.profile), topology.here(), hcas).with_cache(cache)
        };
        let (planner, remote) = self.lanes.join(config, planner, &mut local)?;
        let transport = Transport::new(AnyNode::Local(local), remote);
        let (warned, allocator) = (Arc::clone(&self.warned), self.allocator.clone());
        let mut engine = Engine::new(transport, config, planner, warned, allocator);
        engine.share_lender(self.allocator.registry.clone());
        let mut worker = Worker::new(engine, *fences, config.stats);
        service.into_iter().for_each(|registration| worker.core.join_service(registration));
        Ok(worker)
    }

    /// Allocates `len` zero bytes in the shared heap.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.allocator.allocate(len)
    }

    /// What the registration cache has done, or why there is none. `None` if there are no rails.
    pub fn cache_stats(&self) -> Option<CacheStats> {
        self.lanes.registry().map(|registry| registry.cache_stats())
    }

    /// Opens windows that any of the context's workers can be told to serve.
    pub(crate) fn exposer(&self) -> Exposer {
        let (Allocator { heap, registry, .. }, machine) = (self.allocator.clone(), &self.machine);
        Exposer::new(&machine.config, heap, registry, machine.topology.here())
    }

    /// The place of the calling thread.
    pub(crate) fn here(&self) -> crate::numa::Place {
        self.machine.topology.here()
    }

    /// Whether this process is a fork of the one that made the context.
    pub(crate) fn is_inherited(&self) -> bool {
        self.allocator.origin.is_ancestor()
    }
}
