//! Blocking access to a peer's window.
#![allow(unsafe_code)]

use super::{Atomic, Signal, Word};
use crate::{
    api::Worker,
    engine::{
        Engine, Posted, RawSlice, Refusal,
        rma::{Order, Remote},
    },
    error::{Error, Result},
    key::WindowKey,
    status::Endpoint,
};

/// A peer's [`Window`](crate::Window), as one worker knows it. Other workers refuse it.
///
/// It holds no resources. Accesses to it take effect in no particular order, except that one
/// worker's atomics keep theirs, and that [`Worker::fence`] and [`Worker::flush`] impose one.
#[derive(Clone, Copy, derive_more::Debug)]
#[debug("RemoteWindow({} bytes of {})", self.len(), self.endpoint())]
pub struct RemoteWindow {
    worker: u32,
    pub(crate) remote: Remote,
}

impl RemoteWindow {
    /// The window's owner.
    #[inline]
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { owner: self.worker, number: self.remote.peer.0 }
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.remote.layout.len as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub(crate) fn post(&self, engine: &mut Engine, order: Order) -> Result<Posted, Refusal> {
        if self.worker != engine.id() {
            return Err(Refusal::ForeignEndpoint);
        }
        Ok(engine.access(&self.remote, order))
    }
}

impl Worker {
    /// The window that `key` names, which may be this worker's own.
    ///
    /// Like [`connect`](Self::connect), it returns at once. The first access opens the link.
    pub fn attach(&mut self, key: &WindowKey) -> Result<RemoteWindow> {
        if key.owner.secret.is_none() {
            return Err(Error::Key(
                "it is a client's key, and names no worker; use `attach_at`".into(),
            ));
        }
        let owner = self.connect(&key.owner)?;
        self.attach_at(owner, key)
    }

    /// The same through an endpoint to the window's owner, such as one from [`connect_to`](Self::connect_to).
    /// Accesses fail as stale if that is some other worker.
    pub fn attach_at(&mut self, owner: Endpoint, key: &WindowKey) -> Result<RemoteWindow> {
        Ok(RemoteWindow { worker: self.id, remote: Remote::new(self.peer(owner)?, key.layout) })
    }

    /// Copies `bytes` into the window, and returns once they may be reused.
    ///
    /// They may not have arrived yet. [`flush`](Self::flush) waits for that, and reports a failure
    /// that came too late for this call.
    #[inline(always)]
    pub fn put(&mut self, to: &RemoteWindow, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: `complete` neither returns nor unwinds while the operation is unfinished.
        self.access(to, Order::put(offset, unsafe { RawSlice::new(bytes) }, None)).map(drop)
    }

    /// A [`put`](Self::put), and then an atomic. Whoever sees the atomic sees the bytes.
    #[inline(always)]
    pub fn put_signal(
        &mut self,
        to: &RemoteWindow,
        offset: usize,
        bytes: &[u8],
        signal: Signal,
    ) -> Result<()> {
        // SAFETY: as in `put`.
        self.access(to, put_order(offset, unsafe { RawSlice::new(bytes) }, Some(signal))).map(drop)
    }

    /// Fills `buffer` from the window.
    #[inline(always)]
    pub fn get(&mut self, from: &RemoteWindow, offset: usize, buffer: &mut [u8]) -> Result<()> {
        // SAFETY: as in `put`.
        self.access(from, Order::get(offset, unsafe { RawSlice::new(&raw mut *buffer) })).map(drop)
    }

    /// Changes a word atomically. As with a [`put`](Self::put), that may happen after the return.
    #[inline(always)]
    pub fn atomic<T: Word>(
        &mut self,
        to: &RemoteWindow,
        offset: usize,
        atomic: Atomic<T>,
    ) -> Result<()> {
        self.access(to, Order::atomic(offset, atomic.update())).map(drop)
    }

    /// Changes a word atomically, and returns its old value.
    #[inline(always)]
    pub fn fetch<T: Word>(
        &mut self,
        from: &RemoteWindow,
        offset: usize,
        atomic: Atomic<T>,
    ) -> Result<T> {
        self.access(from, Order::fetch(offset, atomic.update())).map(T::narrow)
    }

    /// Makes the accesses to the endpoint's windows that have been started take effect before any
    /// later ones. It does not wait, and orders nothing against messages.
    #[inline]
    pub fn fence(&mut self, endpoint: Endpoint) -> Result<()> {
        Ok(self.core.enter(|engine| engine.peer(endpoint).map(|peer| engine.fence(peer)))?)
    }

    /// Waits until every access to the endpoint's windows that has been started has taken effect.
    ///
    /// It fails if the endpoint is lost, or if a put or atomic since the last flush has failed after
    /// its own call returned.
    #[inline]
    pub fn flush(&mut self, endpoint: Endpoint) -> Result<()> {
        self.complete(|engine| Ok(engine.flush_accesses(engine.peer(endpoint)?))).map(drop)
    }

    /// A [`flush`](Self::flush) of every endpoint that has been accessed since its last. It waits
    /// for them all, and returns the first error.
    pub fn flush_all(&mut self) -> Result<()> {
        let flushes: Vec<_> = self.core.enter(|engine| {
            engine.may_block()?;
            let peers = engine.unflushed();
            let flush = |peer| {
                let posted = engine.flush_accesses(peer);
                engine.request_for(posted)
            };
            Ok(peers.into_iter().map(flush).collect())
        })?;
        flushes.into_iter().map(|id| self.finish(id).map(drop)).fold(Ok(()), Result::and)
    }

    /// Returns a fetch's old value.
    #[inline(always)]
    pub(super) fn access(&mut self, to: &RemoteWindow, order: Order) -> Result<u64> {
        self.complete(
            #[inline(always)]
            |engine| to.post(engine, order),
        )
        .map(|status| status.data)
    }
}

#[inline(always)]
pub(crate) fn put_order(offset: usize, bytes: RawSlice, signal: Option<Signal>) -> Order {
    Order::put(offset, bytes, signal.map(|(offset, atomic)| (offset, atomic.update())))
}
