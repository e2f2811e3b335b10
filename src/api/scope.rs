//! Non-blocking operations on borrowed buffers.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use super::{Envelope, Filter, Request, Worker};
use crate::{
    engine::{Batch, Engine, Memory, Posted, Refusal},
    error::{Error, Result},
    log,
    status::Endpoint,
};

/// A worker that can also start operations on buffers that outlive `'env`. See [`Worker::scope`].
#[derive(Debug)]
pub struct Scope<'worker, 'env> {
    worker: &'worker mut Worker,
    /// The id of the worker that holds the operations.
    owner: u32,
    started: Batch,
    /// Why the first operation that could not be started was turned away.
    refused: Option<Refusal>,
    /// Invariant, so that `'env` cannot be shortened to a buffer inside the closure.
    env: PhantomData<&'env mut &'env ()>,
}

impl Worker {
    /// Runs `body`, which may start operations on borrowed buffers, and ends them all.
    ///
    /// If `body` succeeds, the scope waits for the operations that it did not wait for, and returns
    /// the first error among them. After an error or a panic, it cancels them and then waits.
    ///
    /// An operation that could not even be started, as with another worker's endpoint, always fails
    /// the scope, even if `body` has waited for it and seen the error.
    ///
    /// ```
    /// # let mut worker = nearwire::Context::new()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// let (ours, mut theirs) = ([1; 100_000], [0; 100_000]);
    /// worker.scope(|scope| {
    ///     let _ = scope.start_recv((peer, 7), &mut theirs);
    ///     let _ = scope.start_send(peer, 7, &ours);
    ///     Ok(())
    /// })?;
    /// # assert_eq!(ours, theirs);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    ///
    /// The process aborts if `body` swaps the worker for another, and leaves operations behind in it.
    pub fn scope<'env, R>(
        &mut self,
        body: impl FnOnce(&mut Scope<'_, 'env>) -> Result<R>,
    ) -> Result<R> {
        self.core.lock().may_block()?;
        let mut scope = Scope {
            owner: self.id,
            worker: self,
            started: Batch::default(),
            refused: None,
            env: PhantomData,
        };
        let result = body(&mut scope)?;
        scope.check_owner();
        if let Some(refusal) = scope.refused {
            return Err(refusal.into());
        }
        while let Some(id) = scope.worker.core.read(|engine| scope.started.oldest(engine)) {
            scope.worker.core.prepare()?;
            match scope.worker.finish(id) {
                Ok(_) | Err(Error::Cancelled) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(result)
    }
}

impl<'env> Scope<'_, 'env> {
    /// Starts to send `bytes`. Dropping the request leaves the operation to the scope.
    #[inline]
    pub fn start_send(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        bytes: &'env [u8],
    ) -> Request<&'env [u8]> {
        let envelope = envelope.into();
        // SAFETY: the bytes are borrowed for longer than the scope, which outlasts the operation.
        let memory = |it: &mut &[u8]| unsafe { Memory::new(*it) };
        self.start(bytes, memory, |engine, memory| envelope.post(engine, to, memory))
    }

    /// Starts an active message, as [`Worker::start_send_active`] does, with a borrowed payload.
    #[inline]
    pub fn start_send_active(
        &mut self,
        to: Endpoint,
        id: u16,
        header: &[u8],
        payload: &'env [u8],
    ) -> Request<&'env [u8]> {
        // SAFETY: as in `start_send`.
        self.start(
            payload,
            |it| unsafe { Memory::new(*it) },
            |engine, memory| engine.send_active(engine.peer(to)?, id, header, memory),
        )
    }

    /// Starts to receive into `buffer`. Waiting for the request gives the buffer back, and dropping
    /// it leaves the operation to the scope.
    #[inline]
    pub fn start_recv(
        &mut self,
        filter: impl Into<Filter>,
        buffer: &'env mut [u8],
    ) -> Request<&'env mut [u8]> {
        let filter = filter.into();
        // SAFETY: as in `start_send`, and only a finished request gives the borrow back.
        let memory = |it: &mut &mut [u8]| unsafe { Memory::new(&raw mut **it) };
        self.start(buffer, memory, |engine, memory| filter.post(engine, memory))
    }

    /// Posts an operation on the memory that `point` finds in `buffer`, and notes that it must be ended.
    #[inline(always)]
    pub(crate) fn start<B: 'env, M>(
        &mut self,
        buffer: B,
        point: impl FnOnce(&mut B) -> M,
        post: impl FnOnce(&mut Engine, M) -> Result<Posted, Refusal>,
    ) -> Request<B> {
        self.check_owner();
        let request = self.worker.start_borrowed(buffer, point, post);
        if let Some(id) = request.id_in(self.worker) {
            self.started.add(&*self.worker.core.lock(), id);
        }
        self.refused = self.refused.or(request.refusal());
        request
    }

    /// With another worker, the operations are out of reach, and their buffers about to be freed.
    #[inline]
    fn check_owner(&mut self) {
        if std::mem::replace(&mut self.owner, self.worker.id) != self.worker.id
            && !self.started.is_empty()
        {
            log::abort("a scope's worker was replaced while it had operations");
        }
    }
}

impl Drop for Scope<'_, '_> {
    fn drop(&mut self) {
        self.check_owner();
        if !self.started.is_empty() {
            self.worker.abandon(&mut self.started);
        }
    }
}

impl Deref for Scope<'_, '_> {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        self.worker
    }
}

impl DerefMut for Scope<'_, '_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Worker {
        self.worker
    }
}
