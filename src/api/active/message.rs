//! What a handler sees.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::RefCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use stable_deref_trait::StableDeref;

use crate::{
    api::{Aliased, Worker},
    engine::{Landed, Memory, Room},
    error::Result,
    protocol::{INLINE, PeerId},
    status::Endpoint,
};

/// An active message, lent to its handler. If it has at most 8 KiB and has not had to wait, it is
/// read where it arrived. See [`Worker::set_handler`](crate::Worker::set_handler).
#[derive(derive_more::Debug)]
#[debug("ActiveMessage({} and {} bytes from {source})", header.len(), self.payload().len())]
pub struct ActiveMessage<'a> {
    worker: RefCell<&'a mut Worker>,
    source: Endpoint,
    header: &'a [u8],
    /// The payload, unless it has landed or been kept.
    lent: &'a [u8],
    pub(super) landed: Option<Landed>,
    /// Later releases may lend what must stay on this thread.
    not_send: PhantomData<*const ()>,
}

impl<'a> ActiveMessage<'a> {
    #[inline(always)]
    pub(super) fn new(
        worker: &'a mut Worker,
        source: PeerId,
        (header, lent): (&'a [u8], &'a [u8]),
        landed: Option<Landed>,
    ) -> Self {
        let source = worker.endpoint(source);
        Self { worker: RefCell::new(worker), source, header, lent, landed, not_send: PhantomData }
    }

    /// The worker that runs the handler, for any call that does not block: starting sends to anyone,
    /// receives, puts and gets, [`try_send`](Worker::try_send), cancelling, setting handlers, and so on.
    ///
    /// A call that could block gives [`Error::Misuse`](crate::Error::Misuse), and does nothing.
    /// Ask [`is_done`](Worker::is_done) before [`wait`](Worker::wait), which drops a request that is not.
    /// [`progress`](Worker::progress) only sends. The process aborts if the worker is dropped or replaced.
    ///
    /// ```
    /// # let mut worker = nearwire::Context::new()?.worker()?;
    /// # let next = worker.connect(&worker.address())?;
    /// worker.set_handler(0, move |message| {
    ///     let payload = message.keep();
    ///     drop(message.worker().start_send(next, 7, payload));
    /// });
    /// # worker.send_active(next, 0, &[], b"relay")?;
    /// # worker.progress();
    /// # assert_eq!(worker.recv(7, &mut [0; 5])?.len, 5);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    #[inline]
    pub fn worker(&mut self) -> &mut Worker {
        self.worker.get_mut()
    }

    /// The [`worker`](Self::worker) and the [`payload`](Self::payload) at once, to pass a message on.
    #[inline]
    pub fn split(&mut self) -> (&mut Worker, &[u8]) {
        (self.worker.get_mut(), self.landed.as_ref().map_or(self.lent, |(room, len)| &room[..*len]))
    }

    /// Who sent it.
    #[inline]
    pub fn source(&self) -> Endpoint {
        self.source
    }

    /// The header, which may lie at any alignment.
    #[inline]
    pub fn header(&self) -> &'a [u8] {
        self.header
    }

    /// The whole payload, until it is [kept](Self::keep).
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.landed.as_ref().map_or(self.lent, |(room, len)| &room[..*len])
    }

    /// Takes the payload, for use after the handler has returned. One of more than 8 KiB is not
    /// copied. What is kept no longer counts against the sender's credit.
    pub fn keep(&mut self) -> Payload {
        let lent = std::mem::take(&mut self.lent);
        let (room, len) =
            self.landed.take().unwrap_or_else(|| (Box::new(lent.to_vec()), lent.len()));
        Payload { room, len }
    }

    /// Sends an active message to the source's handler `id`. It is copied, and never waits.
    /// A handler may reply any number of times, to a reply too.
    ///
    /// While 3 MiB of replies to a peer are waiting to leave, its other messages are not handled.
    #[inline]
    pub fn reply(&self, id: u16, header: &[u8], payload: &[u8]) -> Result<()> {
        self.worker.borrow_mut().reply(self.source, id, header, payload)
    }

    /// Like [`reply`](Self::reply), but a large payload is not copied. It is dropped once sent.
    pub fn reply_owned<B>(&self, id: u16, header: &[u8], payload: B) -> Result<()>
    where
        B: StableDeref<Target = [u8]> + Send + 'static,
    {
        if payload.len() <= INLINE {
            return self.reply(id, header, &payload);
        }
        // SAFETY: the engine keeps the owner until the send has ended.
        let (owner, payload) = Aliased::new(payload, |it| unsafe { Memory::new(&raw const **it) });
        let (source, owner) = (PeerId(self.source.number), Box::new(owner));
        let core = &mut self.worker.borrow_mut().core;
        Ok(core.enter(|engine| engine.reply(source, id, header, payload, Some(owner)))?)
    }
}

/// An active message's payload, which a handler has kept. It may go to any thread, be sent on, and
/// outlive its worker.
#[derive(derive_more::Debug)]
#[debug("Payload({len} bytes)")]
pub struct Payload {
    room: Box<dyn Room>,
    len: usize,
}

impl Payload {
    /// The buffer that [`set_placing_handler`](crate::Worker::set_placing_handler) chose, if it is
    /// a `B`. A payload that was too short to be placed is in a `Vec<u8>`.
    pub fn into_buffer<B: Any>(self) -> Result<B, Self> {
        if !(&*self.room as &dyn Any).is::<B>() {
            return Err(self);
        }
        Ok(*(self.room as Box<dyn Any>).downcast().expect("its type has just been checked"))
    }
}

impl Deref for Payload {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.room[..self.len]
    }
}

impl DerefMut for Payload {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.room[..self.len]
    }
}

// SAFETY: every `Room` is `StableDeref`, and this is always the same part of it.
unsafe impl StableDeref for Payload {}
