//! Active messages: setting handlers, and sending to them.
#![allow(unsafe_code)]

mod dispatch;
mod message;
mod staging;

use std::ops::DerefMut;

pub use message::{ActiveMessage, Payload};
use stable_deref_trait::StableDeref;

use super::{Request, Worker};
use crate::{
    engine::{Engine, Memory, Refusal, Room},
    error::Result,
    status::Endpoint,
};
pub(crate) use dispatch::{Handler, Place};
pub(super) use {dispatch::Slot, staging::Staging};

impl Worker {
    /// Has `handler` run for each active message that is sent to `id`, in place of any before it.
    ///
    /// Handlers run inside the calls that receive, wait or make progress, and never in one that
    /// only starts a send. One peer's messages are handled in the order sent, and so are its
    /// replies. A message that comes before its handler is first set is kept, as an unexpected message is, and
    /// those for other ids pass it.
    ///
    /// Through [`ActiveMessage::worker`] a handler may make any call that does not block.
    ///
    /// ```
    /// use std::sync::mpsc::channel;
    ///
    /// const DOUBLE: u16 = 0;
    /// const ANSWER: u16 = 1;
    /// # let mut worker = nearwire::Context::new()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// worker.set_handler(DOUBLE, |message| {
    ///     message.reply(ANSWER, message.header(), &[message.payload()[0] * 2]).unwrap();
    /// });
    /// let (answer, answers) = channel();
    /// worker.set_handler(ANSWER, move |message| answer.send(message.keep()).unwrap());
    ///
    /// worker.send_active(peer, DOUBLE, b"job 7", &[21])?;
    /// worker.wait_until(None, |_| answers.try_recv().is_ok_and(|payload| *payload == [42]));
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    ///
    /// # Panics
    /// A handler's panic ends that message alone, and carries on from [`progress`](Self::progress),
    /// [`wait_until`](Self::wait_until) or a blocking call. The first two leave the worker usable.
    /// A blocking call has lent a buffer, and so closes the worker.
    pub fn set_handler(
        &mut self,
        id: u16,
        handler: impl FnMut(&mut ActiveMessage<'_>) + Send + 'static,
    ) {
        self.install(id, Some(Handler { handle: Box::new(handler), place: None }));
    }

    /// Like [`set_handler`](Self::set_handler), but `place` chooses where each payload of more than
    /// 8 KiB lands, given its source, header and length. `None` leaves that to the library.
    ///
    /// The handler runs once the payload is there, and [`keep`](ActiveMessage::keep) gives it the
    /// buffer back. `place` may be asked about later messages before then. If its buffer is too
    /// short, the message is dropped as if its handler had been [removed](Self::remove_handler).
    pub fn set_placing_handler<B>(
        &mut self,
        id: u16,
        mut place: impl FnMut(Endpoint, &[u8], usize) -> Option<B> + Send + 'static,
        handler: impl FnMut(&mut ActiveMessage<'_>) + Send + 'static,
    ) where
        B: StableDeref<Target = [u8]> + DerefMut + Send + 'static,
    {
        let place: Box<Place> = Box::new(move |_, source, header, len| {
            Some(Box::new(place(source, header, len)?) as Box<dyn Room>)
        });
        self.install(id, Some(Handler { handle: Box::new(handler), place: Some(place) }));
    }

    /// Drops the handler of `id`, if it has one. Until another is set, messages for `id` are dropped, even those
    /// that were kept, and their senders' [`check`](Self::check) gives [`Error::Unhandled`](crate::Error::Unhandled).
    pub fn remove_handler(&mut self, id: u16) {
        self.install(id, None);
    }

    /// Sends a header of at most 8 KiB and a payload to the peer's handler `id`. It returns when
    /// [`send`](Self::send) would, and runs this worker's handlers while it waits.
    #[inline]
    pub fn send_active(
        &mut self,
        to: Endpoint,
        id: u16,
        header: &[u8],
        payload: &[u8],
    ) -> Result<()> {
        // SAFETY: `complete` neither returns nor unwinds while the operation is unfinished.
        let payload = unsafe { Memory::new(payload) };
        self.complete(
            #[inline(always)]
            |engine| engine.send_active(engine.peer(to)?, id, header, payload),
        )
        .map(drop)
    }

    /// Starts an active message, as [`start_send`](Self::start_send) does a tagged one. The header
    /// is copied. It can be cancelled only until it enters the lane.
    #[inline]
    pub fn start_send_active<B>(
        &mut self,
        to: Endpoint,
        id: u16,
        header: &[u8],
        payload: B,
    ) -> Request<B>
    where
        B: StableDeref<Target = [u8]> + Send + 'static,
    {
        // SAFETY: `start` keeps the buffer until the operation has ended, and leaking is harmless.
        let memory = |payload: &mut B| unsafe { Memory::new(&raw const **payload) };
        self.start(payload, memory, |engine, payload| {
            engine.send_active(engine.peer(to)?, id, header, payload)
        })
    }

    /// Starts an active message from memory that the caller manages. The header is copied.
    ///
    /// # Safety
    /// As for [`start_send_raw`](Self::start_send_raw).
    #[inline(always)]
    pub unsafe fn start_send_active_raw(
        &mut self,
        to: Endpoint,
        id: u16,
        header: &[u8],
        payload: *const [u8],
    ) -> Request<()> {
        // SAFETY: the caller's promise.
        let payload = unsafe { Memory::new(payload) };
        self.start_raw(
            #[inline(always)]
            |engine| engine.send_active(engine.peer(to)?, id, header, payload),
        )
    }

    /// Waits until every reply so far has been sent, or its peer is lost. Dropping the worker gives
    /// them only a second.
    pub fn flush_replies(&mut self) {
        let is_over =
            |worker: &mut Self, _: &mut _| (!worker.core.read(Engine::owes_replies)).then_some(());
        // It could not report an interruption.
        while matches!(self.wait_with(None, is_over), Err(Refusal::Woken)) {}
    }

    /// See [`ActiveMessage::reply`].
    #[inline]
    pub(crate) fn reply(
        &mut self,
        to: Endpoint,
        id: u16,
        header: &[u8],
        payload: &[u8],
    ) -> Result<()> {
        // SAFETY: with no owner, the bytes are injected or copied before this returns.
        let payload = unsafe { Memory::new(payload) };
        Ok(self.core.enter(|engine| engine.reply(engine.peer(to)?, id, header, payload, None))?)
    }

    /// Whether [`check`](Self::check) is known to have an error for the endpoint. It makes no
    /// progress and opens no link, so it suits the condition of a [`wait_until`](Self::wait_until).
    #[inline]
    pub fn has_error(&self, endpoint: Endpoint) -> bool {
        self.core.read(|engine| engine.peer(endpoint).map_or(true, |peer| engine.has_error(peer)))
    }
}
