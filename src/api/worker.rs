//! The worker: its peers, its progress, and the checks that every call shares.

use std::{
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{Buffer, Claimed, Envelope, Filter, Stats, orphanage::Orphanage};
use crate::{
    address::Address,
    engine::{Completion, Engine, Handle, Loan, Role, Want},
    error::{Error, Loss, Result},
    protocol::{Arrival, Outcome, Pattern, PeerId},
    shm::{fork::Origin, heap::Heap},
    status::{Endpoint, Status},
};

/// Sends and receives messages. It belongs to one thread at a time, and does its work only inside
/// that thread's calls.
///
/// Messages from one sender match in the order sent, and receives match in the order posted.
/// Dropping a worker fails its unfinished operations, and its peers' with it.
pub struct Worker {
    pub(crate) engine: Engine,
    /// Tells this worker's endpoints and requests from others'.
    pub(super) id: u32,
    origin: Origin,
    pub(super) orphanage: Orphanage,
    heap: Arc<Heap>,
    /// For messages that cannot be written or read in place after all.
    pub(super) staging: Option<Buffer>,
}

impl Worker {
    pub(crate) fn new(engine: Engine, heap: Arc<Heap>, origin: Origin) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        // Relaxed: the number guards nothing.
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self { engine, id, origin, orphanage: Orphanage::default(), heap, staging: None }
    }

    /// What a peer needs to [`connect`](Self::connect) to this worker.
    pub fn address(&self) -> Address {
        self.engine.address()
    }

    /// The endpoint of the worker at `address`: always the same one, and this worker's own address
    /// works too.
    ///
    /// It returns at once. The link is opened by the first send or receive that names the endpoint,
    /// and sends wait until the peer has answered, which it does inside any of its own calls. Only
    /// one side needs to connect.
    pub fn connect(&mut self, address: &Address) -> Result<Endpoint> {
        self.enter()?;
        let peer = self.engine.connect(address);
        Ok(self.endpoint(peer))
    }

    /// Allocates `len` zero bytes in the context's shared heap.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Buffer::allocate(&self.heap, self.origin, len)
    }

    /// Describes the message that a receive with this filter would get, if one has arrived.
    pub fn probe(&mut self, filter: impl Into<Filter>) -> Result<Option<Status>> {
        Ok(self.find(filter.into())?.map(|found| found.status))
    }

    /// Like [`probe`](Self::probe), but also keeps every other receive from matching the message.
    pub fn claim(&mut self, filter: impl Into<Filter>) -> Result<Option<Claimed>> {
        Ok(self.find(filter.into())?.inspect(|found| self.engine.claim(found.serial)))
    }

    /// Does a bounded amount of work without blocking, and says whether there was any.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.enter().is_ok() && self.engine.progress()
    }

    /// Makes progress until `done` says true, or the timeout passes. Returns its last answer.
    ///
    /// This is how to wait for any of several requests, for a probe, or with a timeout. The thread
    /// sleeps while the worker has no news, so `done` should look at nothing but the worker.
    pub fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let mut patience = self.engine.patience(timeout);
        let mut stepped = false;
        while !done(self) {
            if self.enter().is_err() || (stepped && self.engine.is_out_of(&patience)) {
                return false;
            }
            self.engine.step(&mut patience);
            stepped = true;
        }
        true
    }

    /// The endpoint's failure, if it has failed. Opens the link, so that a later call can tell.
    pub fn check(&mut self, endpoint: Endpoint) -> Result<()> {
        self.enter()?;
        let peer = self.peer(endpoint)?;
        self.engine.dial(peer);
        self.engine.loss(peer).map_or(Ok(()), |_| Err(self.lost(peer)))
    }

    /// Counts what has come from the endpoint, and by which way.
    pub fn stats(&self, endpoint: Endpoint) -> Result<Stats> {
        Ok(Stats::new(self.engine.counts(self.peer(endpoint)?)))
    }

    fn find(&mut self, filter: Filter) -> Result<Option<Claimed>> {
        self.enter()?;
        let found = match self.want(filter)? {
            Want::Stored(serial, message) => Some((serial, message)),
            Want::Matching(pattern) => self.engine.probe(&pattern),
        };
        if let (None, Some(source)) = (found, filter.source) {
            self.check(source)?;
        }
        Ok(found.map(|(serial, message)| Claimed { serial, status: self.status(message) }))
    }

    /// Begins every call that may touch shared memory or match a message.
    #[inline(always)]
    pub(super) fn enter(&mut self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::Forked);
        }
        self.orphanage.tend(&mut self.engine);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn is_inherited(&self) -> bool {
        self.origin.is_ancestor()
    }

    /// `None` if the send finished at once.
    #[inline(always)]
    pub(super) fn begin_send(
        &mut self,
        to: Endpoint,
        envelope: Envelope,
        loan: Loan,
    ) -> Result<Option<Handle>> {
        self.enter()?;
        let peer = self.peer(to)?;
        if !envelope.synchronous && self.engine.send_at_once(peer, envelope.label, loan.bytes()) {
            return Ok(None);
        }
        let no_memory =
            || Error::system("keep a message to this worker itself")(io::ErrorKind::OutOfMemory);
        self.engine
            .send(peer, envelope.label, envelope.synchronous, loan)
            .map(Some)
            .ok_or_else(no_memory)
    }

    #[inline(always)]
    pub(super) fn begin_recv(&mut self, filter: Filter, loan: Loan) -> Result<Handle> {
        self.enter()?;
        let want = self.want(filter)?;
        Ok(self.engine.receive(want, loan))
    }

    /// Waits for an operation of this worker, and frees it.
    #[inline(always)]
    pub(super) fn finish(&mut self, handle: Handle) -> Result<Status> {
        let (self_only, deserted) = match self.engine.role(handle) {
            None => (false, None),
            Some(
                Role::Send { to: PeerId::OWN, .. } | Role::Receive { from: Some(PeerId::OWN) },
            ) => {
                self.engine.cancel(handle);
                (true, None)
            }
            Some(_) => (false, self.engine.wait(handle)),
        };
        let Some(Completion { role, outcome, capacity }) = self.engine.collect(handle) else {
            return Err(Error::Misuse(
                "the request's scope has ended; wait for it inside the scope",
            ));
        };
        match (outcome, role, deserted) {
            (Outcome::Received(message), ..) if message.len <= capacity => Ok(self.status(message)),
            (Outcome::Sent, Role::Send { message, .. }, _) => Ok(self.status(message)),
            (Outcome::Received(message), ..) => {
                Err(Error::Truncated { status: self.status(message), capacity })
            }
            (Outcome::Lost(peer), ..) | (_, _, Some(peer)) => Err(self.lost(peer)),
            _ if self_only => Err(WAITS_FOR_ITSELF),
            _ => Err(Error::Cancelled),
        }
    }

    #[inline(always)]
    pub(super) fn want(&mut self, filter: Filter) -> Result<Want> {
        let Filter { source, context, tag, mask, claimed } = filter;
        let Some((serial, owner)) = claimed else {
            let source = source.map(|source| self.peer(source)).transpose()?;
            return Ok(Want::Matching(Pattern { source, context, tag, mask }));
        };
        let message = self.engine.stored(serial).filter(|_| owner == self.id);
        let gone =
            Error::Misuse("the claimed message has been received already, or is another worker's");
        message.map(|message| Want::Stored(serial, message)).ok_or(gone)
    }

    #[inline(always)]
    pub(super) fn peer(&self, endpoint: Endpoint) -> Result<PeerId> {
        if endpoint.owner != self.id || !self.engine.knows(PeerId(endpoint.number)) {
            return Err(Error::Misuse("the endpoint is another worker's; connect with this one"));
        }
        Ok(PeerId(endpoint.number))
    }

    #[inline(always)]
    fn endpoint(&self, peer: PeerId) -> Endpoint {
        Endpoint { owner: self.id, number: peer.0 }
    }

    #[inline(always)]
    pub(super) fn status(&self, Arrival { source, label, len }: Arrival) -> Status {
        Status {
            source: self.endpoint(source),
            tag: label.tag,
            context: label.context,
            data: label.data,
            len,
        }
    }

    #[cold]
    pub(super) fn lost(&self, peer: PeerId) -> Error {
        let cause = self.engine.loss(peer).cloned().unwrap_or(Loss::Closed);
        Error::Peer { endpoint: self.endpoint(peer), cause }
    }
}

pub(super) const WAITS_FOR_ITSELF: Error = Error::Misuse(
    "the worker would wait for itself for ever; start the matching operation before waiting",
);

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.engine.shut_down();
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("address", &self.address()).finish_non_exhaustive()
    }
}
