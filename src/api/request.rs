//! Operations that run while the caller does something else.
#![allow(unsafe_code)]

use std::{mem::ManuallyDrop, ops::DerefMut, sync::Arc};

use stable_deref_trait::StableDeref;

use super::{Aliased, Envelope, Filter, Worker};
use crate::{
    engine::{Deferred, Engine, Kept, Memory, Posted, Refusal, RequestId, Token},
    error::{Error, Result},
    status::{Endpoint, Status},
};

/// A send, receive or collective that has been started, with its buffer. [`Worker::wait`] ends it.
///
/// If a request that owns its buffer is dropped early, the worker keeps the buffer for as long as it
/// must. A send then goes on, and a receive is cancelled. A forgotten request leaks its buffer.
///
/// Dropping a receive that is already matched discards its message. To keep it, use
/// [`Worker::cancel`] and then wait, or receive with [`SharedWorker::recv`](crate::SharedWorker::recv).
///
/// A dropped request of a [`Scope`](crate::Scope) goes on, and the scope ends it. A raw request may
/// be dropped too, but its memory must then last as long as the worker.
#[must_use = "wait for it to learn how it ended; only a scope does that for a dropped request"]
#[derive(derive_more::Debug)]
#[debug("Request({state:?})")]
pub struct Request<B> {
    state: State,
    /// Taken only as the request ends.
    buffer: ManuallyDrop<Aliased<B>>,
    /// Set if an unfinished operation needs the buffer to be kept.
    guardian: Option<Guardian<B>>,
}

type Guardian<B> = (Arc<Deferred>, fn(Aliased<B>) -> Kept);

/// Laid out in whole words, which the compiler can keep in registers.
#[derive(Clone, Copy, Debug)]
#[repr(C, u64)]
enum State {
    Done(Status),
    Refused(Refusal),
    Started { worker: u32, id: RequestId },
}

/// The error of a request, with its buffer. `?` turns it into an [`Error`].
#[derive(derive_more::Debug, thiserror::Error)]
#[debug("{error:?}")]
#[error("{error}")]
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// `None` only if the operation may still be using it: in the wrong worker, in a handler, or after a
    /// fork.
    pub buffer: Option<B>,
}

impl Worker {
    /// Starts to send `buffer`: a [`Buffer`](crate::Buffer), `Vec<u8>`, `Arc<[u8]>` or the like.
    #[inline]
    pub fn start_send<B>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        buffer: B,
    ) -> Request<B>
    where
        B: StableDeref<Target = [u8]> + Send + 'static,
    {
        let envelope = envelope.into();
        // SAFETY: `start` keeps the buffer until the operation has ended, and leaking is harmless.
        let memory = |buffer: &mut B| unsafe { Memory::new(&raw const **buffer) };
        self.start(
            buffer,
            memory,
            #[inline(always)]
            |engine, memory| envelope.post(engine, to, memory),
        )
    }

    /// Starts to receive into `buffer`: a [`Buffer`](crate::Buffer), `Vec<u8>` or the like.
    ///
    /// The room is a `Vec`'s length, not its capacity. It is not shortened: the status has the
    /// message's length.
    #[inline]
    pub fn start_recv<B>(&mut self, filter: impl Into<Filter>, buffer: B) -> Request<B>
    where
        B: StableDeref<Target = [u8]> + DerefMut + Send + 'static,
    {
        let filter = filter.into();
        // SAFETY: as in `start_send`.
        let memory = |buffer: &mut B| unsafe { Memory::new(&raw mut **buffer) };
        self.start(
            buffer,
            memory,
            #[inline(always)]
            |engine, memory| filter.post(engine, memory),
        )
    }

    /// The same, but if the request is dropped, its message goes to the next receive that accepts it.
    pub(super) fn start_returnable_recv<B>(&mut self, filter: Filter, buffer: B) -> Request<B>
    where
        B: StableDeref<Target = [u8]> + DerefMut + Send + 'static,
    {
        // SAFETY: as in `start_send`. The buffer is then kept until its message has been passed on.
        let memory = |buffer: &mut B| unsafe { Memory::new(&raw mut **buffer) };
        self.start(buffer, memory, |engine, memory| {
            let posted = filter.post(engine, memory)?;
            Ok(Posted::Pending(engine.make_returnable(posted, memory)))
        })
    }

    /// Starts a send from memory that the caller manages, as a runtime does.
    ///
    /// # Safety
    /// The bytes must stay valid and unchanged until the request is done or the worker is dropped.
    /// Dropping the request does not end the send.
    #[inline(always)]
    pub unsafe fn start_send_raw(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        bytes: *const [u8],
    ) -> Request<()> {
        // SAFETY: the caller's promise.
        let (envelope, memory) = (envelope.into(), unsafe { Memory::new(bytes) });
        self.start_raw(
            #[inline(always)]
            |engine| envelope.post(engine, to, memory),
        )
    }

    /// Starts a receive into memory that the caller manages. The buffers of several receives may
    /// overlap, and those bytes then end up with no meaning.
    ///
    /// # Safety
    /// The bytes must stay valid, and nothing but receives may touch them, until the request is done
    /// or the worker is dropped. Dropping the request does not end a receive that is matched.
    #[inline(always)]
    pub unsafe fn start_recv_raw(
        &mut self,
        filter: impl Into<Filter>,
        buffer: *mut [u8],
    ) -> Request<()> {
        // SAFETY: the caller's promise.
        let (filter, memory) = (filter.into(), unsafe { Memory::new(buffer) });
        self.start_raw(
            #[inline(always)]
            |engine| filter.post(engine, memory),
        )
    }

    /// Whether the operation is over, so that [`wait`](Self::wait) returns at once. It makes no
    /// progress.
    ///
    /// It stays false where only `wait` would give up: for an operation that nothing but this worker
    /// could match, and for a receive from any source when no peer is left after a death.
    #[inline]
    pub fn is_done<B>(&self, request: &Request<B>) -> bool {
        request.id_in(self).is_none_or(|id| !self.core.read(|engine| engine.is_pending(id)))
    }

    /// Cancels the operation, unless it has been matched or its bytes have begun to move. Either way
    /// it must still be waited for, which gives [`Error::Cancelled`] if it was cancelled.
    ///
    /// Cancelling a collective ends its [`Group`](crate::Group), as a failure would, and so fails the
    /// group's other unfinished ones, earlier or later.
    pub fn cancel<B>(&mut self, request: &Request<B>) {
        if let Some(id) = request.id_in(self) {
            _ = self.core.run(|engine| engine.cancel(id));
        }
    }

    /// Waits for the operation, and returns the message's description and the buffer.
    #[inline(always)]
    pub fn wait<B>(&mut self, request: Request<B>) -> Result<(Status, B), Failed<B>> {
        let id = match request.state {
            State::Done(status) => return Ok((status, request.into_buffer(self))),
            State::Refused(why) => {
                return Err(Failed { error: why.into(), buffer: Some(request.into_buffer(self)) });
            }
            State::Started { worker, id } if worker == self.id && !self.core.is_inherited() => id,
            State::Started { worker, .. } => {
                let why = if worker == self.id { Refusal::Forked } else { Refusal::ForeignRequest };
                return Err(Failed { error: why.into(), buffer: None });
            }
        };
        // `finish` begins the same way, but its result would pass through memory.
        let done = self.core.lock().take_done(id, |it| it);
        if let Some(status) = done {
            return Ok((status, request.into_buffer(self)));
        }
        match self.finish(id) {
            Ok(status) => Ok((status, request.into_buffer(self))),
            Err(error) => {
                let is_in_use = self.core.is_inherited() || self.core.lock().requests().holds(id);
                Err(Failed { error, buffer: (!is_in_use).then(|| request.into_buffer(self)) })
            }
        }
    }

    /// Has [`next_done`](Self::next_done) give `token` once, when the request is done. That may be
    /// at once. If it is waited for before then, the token may never come.
    ///
    /// ```
    /// # let mut worker = nearwire::Context::new()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// let mut requests = std::collections::HashMap::new();
    /// for tag in 0..1000 {
    ///     let request = worker.start_recv(tag, vec![0; 64]);
    ///     worker.watch(&request, tag);
    ///     requests.insert(tag, request);
    /// }
    /// # worker.send(peer, 617, b"ping")?;
    /// worker.progress();
    /// while let Some(token) = worker.next_done() {
    ///     let (status, _buffer) = worker.wait(requests.remove(&token).unwrap())?;
    /// #   assert_eq!(status.tag, 617);
    /// }
    /// # assert_eq!(requests.len(), 999);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    #[inline]
    pub fn watch<B>(&mut self, request: &Request<B>, token: u64) {
        let id = request.id_in(self).unwrap_or(RequestId::NONE);
        self.core.lock().requests().watch(id, Token { word: token, flags: 0 });
    }

    /// The token of the [watched](Self::watch) request that was done first. It makes no progress.
    #[inline]
    pub fn next_done(&mut self) -> Option<u64> {
        self.core.lock().requests().completions.pop_front().map(|(_, token)| token.word)
    }

    /// Posts an operation on the memory that `point` finds in `buffer`, which is kept until the operation
    /// has ended, even if the request is dropped.
    #[inline(always)]
    pub(crate) fn start<B: Send + 'static, M>(
        &mut self,
        buffer: B,
        point: impl FnOnce(&mut B) -> M,
        post: impl FnOnce(&mut Engine, M) -> Result<Posted, Refusal>,
    ) -> Request<B> {
        let (state, buffer) = self.begin(buffer, point, post);
        let guardian: Option<Guardian<B>> = matches!(state, State::Started { .. }).then(
            #[inline(always)]
            || {
                let deferred =
                    self.spare_deferred.pop().unwrap_or_else(|| Arc::clone(self.core.deferred()));
                (deferred, (|buffer| Box::new(buffer)) as fn(Aliased<B>) -> Kept)
            },
        );
        Request { state, buffer, guardian }
    }

    #[inline(always)]
    pub(super) fn start_raw(
        &mut self,
        post: impl FnOnce(&mut Engine) -> Result<Posted, Refusal>,
    ) -> Request<()> {
        self.start(
            (),
            |()| (),
            #[inline(always)]
            |engine, ()| post(engine),
        )
    }

    /// The same for a borrowed buffer, which the caller must see outlast the operation.
    #[inline(always)]
    pub(super) fn start_borrowed<B, M>(
        &mut self,
        buffer: B,
        point: impl FnOnce(&mut B) -> M,
        post: impl FnOnce(&mut Engine, M) -> Result<Posted, Refusal>,
    ) -> Request<B> {
        let (state, buffer) = self.begin(buffer, point, post);
        Request { state, buffer, guardian: None }
    }

    /// If it unwinds, the engine has shut down before the buffer is dropped.
    #[inline(always)]
    fn begin<B, M>(
        &mut self,
        buffer: B,
        point: impl FnOnce(&mut B) -> M,
        post: impl FnOnce(&mut Engine, M) -> Result<Posted, Refusal>,
    ) -> (State, ManuallyDrop<Aliased<B>>) {
        let (buffer, memory) = Aliased::new(buffer, point);
        let state = match self.core.enter(
            #[inline(always)]
            |engine| post(engine, memory),
        ) {
            Ok(Posted::Done(message)) => State::Done(self.status(message)),
            Ok(Posted::Pending(id)) => State::Started { worker: self.id, id },
            Err(why) => State::Refused(why),
        };
        (state, ManuallyDrop::new(buffer))
    }
}

impl<B> Request<B> {
    /// The engine's request, if `owner` has started it, and in this process.
    #[inline]
    pub(super) fn id_in(&self, owner: &Worker) -> Option<RequestId> {
        match self.state {
            State::Started { worker, id } if worker == owner.id && !owner.core.is_inherited() => {
                Some(id)
            }
            _ => None,
        }
    }

    #[inline]
    pub(super) fn refusal(&self) -> Option<Refusal> {
        if let State::Refused(why) = self.state { Some(why) } else { None }
    }

    /// For a request of `owner`'s whose operation is over.
    #[inline(always)]
    fn into_buffer(self, owner: &mut Worker) -> B {
        let mut request = ManuallyDrop::new(self);
        if let Some((deferred, _)) = request.guardian.take() {
            owner.spare_deferred.push(deferred);
        }
        // SAFETY: the request is not dropped, so the buffer is taken just once.
        unsafe { ManuallyDrop::take(&mut request.buffer) }.into_inner()
    }
}

impl<B> Drop for Request<B> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the buffer is not used again.
        let buffer = unsafe { ManuallyDrop::take(&mut self.buffer) };
        if let (State::Started { id, .. }, Some((deferred, erase))) =
            (self.state, self.guardian.take())
        {
            deferred.drop_request(id, erase(buffer));
        }
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
