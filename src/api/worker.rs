//! The worker: its peers, and looking for messages.

use std::sync::Arc;

use super::{
    Buffer, Claimed, Filter,
    active::{Slot, Staging},
    stream::Places,
};
use crate::{
    address::Address,
    engine::{Allocator, Core, Deferred, Engine, Refusal, status_for},
    error::Result,
    log,
    protocol::{Arrival, PeerId},
    shm::fence::Fences,
    status::{Endpoint, Status},
};

/// Sends and receives messages. It belongs to one thread at a time, and does its work inside that thread's
/// calls. While that thread is away, the library's service thread does what peers are waiting for.
///
/// Messages from one sender match in the order sent, and receives match in the order posted.
/// Dropping a worker fails its unfinished operations, and its peers' with it.
#[derive(derive_more::Debug)]
#[debug("Worker {{ address: {:?}, .. }}", self.address())]
pub struct Worker {
    pub(crate) core: Core,
    /// The engine's, which tells this worker's endpoints and requests from others'.
    pub(crate) id: u32,
    /// References that requests have given back. Counting one would wait for the stores to the ring.
    pub(super) spare_deferred: Vec<Arc<Deferred>>,
    pub(super) handlers: Vec<Slot>,
    pub(super) allocator: Allocator,
    /// For messages that cannot be written or read in place after all.
    pub(super) staging: Option<Buffer>,
    pub(super) landing: Staging,
    pub(super) streams: Places,
    prints_stats: bool,
}

impl Worker {
    pub(crate) fn new(engine: Engine, fences: Fences, prints_stats: bool) -> Self {
        let allocator = engine.groups.allocator.clone();
        Self {
            id: engine.id(),
            core: Core::new(engine, fences, allocator.origin),
            spare_deferred: Vec::new(),
            handlers: Vec::new(),
            landing: Staging::new(allocator.clone()),
            allocator,
            staging: None,
            streams: Places::default(),
            prints_stats,
        }
    }

    /// What a peer needs to [`connect`](Self::connect) to this worker.
    pub fn address(&self) -> Address {
        self.core.read(Engine::address)
    }

    /// The endpoint of the worker at `address`: the same one until either side has [closed](Self::close) it.
    /// This worker's own address works too.
    ///
    /// It returns at once. The link is opened by the first send or receive that names the endpoint,
    /// and the peer answers even while it is computing. Only one side needs to connect.
    pub fn connect(&mut self, address: &Address) -> Result<Endpoint> {
        Ok(self.core.enter(|engine| engine.connect(address))?)
    }

    /// Allocates `len` zero bytes in the context's shared heap.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.allocator.allocate(len)
    }

    /// Describes the message that a receive with this filter would get, if one has arrived.
    pub fn probe(&mut self, filter: impl Into<Filter>) -> Result<Option<Status>> {
        Ok(self.find(filter.into(), false)?.map(|found| found.status))
    }

    /// Like [`probe`](Self::probe), but also keeps every other receive from matching the message.
    pub fn claim(&mut self, filter: impl Into<Filter>) -> Result<Option<Claimed>> {
        self.find(filter.into(), true)
    }

    /// The endpoint's failure, if it has failed. Opens the link and makes [`progress`](Self::progress),
    /// so repeated calls notice a death by themselves. It also gives
    /// [`Error::Unhandled`](crate::Error::Unhandled), once, if the peer has dropped active messages of ours.
    pub fn check(&mut self, endpoint: Endpoint) -> Result<()> {
        let peer = self.peer(endpoint)?;
        self.drive(|engine| {
            engine.dial(peer);
            engine.poll(true)
        })?;
        self.core.lock().take_error(peer)
    }

    fn find(&mut self, filter: Filter, claims: bool) -> Result<Option<Claimed>> {
        let look = |engine: &mut Engine| {
            Ok(filter.probe(engine)?.inspect(|&(serial, _)| {
                if claims {
                    engine.claim(serial)
                }
            }))
        };
        let mut found = self.core.enter(look)?;
        if found.is_none() {
            self.progress();
            found = self.core.enter(look)?;
        }
        if let (None, Some(source)) = (found, filter.source) {
            let peer = self.peer(source)?;
            let alive = self.core.lock().check(peer);
            if alive.is_err() {
                // The service may have stored its last message since we looked.
                found = self.core.enter(look)?;
                found.map_or(alive, |_| Ok(()))?;
            }
        }
        Ok(found.map(|(serial, message)| Claimed { serial, status: self.status(message) }))
    }

    #[inline(always)]
    pub(crate) fn peer(&self, endpoint: Endpoint) -> Result<PeerId, Refusal> {
        self.core.read(|engine| engine.peer(endpoint))
    }

    #[inline(always)]
    pub(crate) fn endpoint(&self, peer: PeerId) -> Endpoint {
        Endpoint { owner: self.id, number: peer.0 }
    }

    #[inline(always)]
    pub(crate) fn status(&self, message: Arrival) -> Status {
        status_for(self.id, message)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.core.is_inherited() {
            return;
        }
        if self.core.lock().may_block().is_err() {
            log::abort("a worker was dropped inside its own handler");
        }
        if self.prints_stats {
            log::print_all("stats", &self.report());
        }
    }
}
