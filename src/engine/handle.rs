//! The owner's way into its engine.
#![allow(unsafe_code)]

use std::{sync::Arc, time::Duration};

use super::{
    biased::{Guard, Owner},
    close::guarded,
    deferred::Deferred,
    parts::Engine,
    refusal::Refusal,
    service::Registration,
    stand_in::visit,
};
use crate::shm::{fence::Fences, fork::Origin};

/// An engine, as the thread that owns it holds it. Dropping it closes every connection.
pub(crate) struct Core {
    engine: Owner<Engine>,
    deferred: Arc<Deferred>,
    origin: Origin,
    service: Option<Registration>,
}

impl Core {
    pub(crate) fn new(engine: Engine, fences: Fences, origin: Origin) -> Self {
        let deferred = Arc::clone(&engine.base.requests.deferred);
        Self { engine: Owner::new(engine, fences), deferred, origin, service: None }
    }

    /// Lets the service thread stand in for the owner.
    pub(crate) fn join_service(&mut self, registration: Registration) {
        let poller = self.lock().base.transport.poller().cloned();
        let life_lock = self.lock().base.transport.life_lock();
        let watch = poller.and_then(|it| registration.attach(self.engine.visitor(), it, life_lock));
        let mut engine = self.lock();
        engine.alarms.watch = watch;
        engine.tell_service();
        drop(engine);
        self.service = Some(registration);
    }

    /// Does on this thread what the service thread would, until it `must_end`. Says how soon that is due
    /// again.
    pub(crate) fn stand_in(&self, must_end: &dyn Fn() -> bool) -> Option<Duration> {
        visit(&self.engine.visitor(), true, must_end)
    }

    /// Makes a call that may touch shared memory or match a message.
    ///
    /// A panic that unwinds through it shuts the engine down. The call may have been halfway through
    /// a message, and its caller is about to free the buffer.
    #[inline(always)]
    pub(crate) fn enter<R>(
        &mut self,
        call: impl FnOnce(&mut Engine) -> Result<R, Refusal>,
    ) -> Result<R, Refusal> {
        self.prepare()?;
        guarded(&mut self.lock(), call)
    }

    /// The same, for a call that refuses nothing.
    #[inline(always)]
    pub(crate) fn run<R>(&mut self, call: impl FnOnce(&mut Engine) -> R) -> Result<R, Refusal> {
        self.prepare()?;
        Ok(guarded(&mut self.lock(), call))
    }

    /// The same, to end what an earlier call has begun. No buffer's `drop` can come between, and panic.
    #[inline(always)]
    pub(crate) fn enter_again<R>(&mut self, call: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        if self.is_inherited() { None } else { Some(guarded(&mut self.lock(), call)) }
    }

    /// The same for a step that may be left undone, as it is unless the engine is free.
    #[inline(always)]
    pub(crate) fn try_enter<R>(
        &mut self,
        step: impl FnOnce(&mut Engine) -> Option<R>,
    ) -> Option<R> {
        (!self.is_inherited()).then_some(())?;
        guarded(&mut *self.try_lock()?, step)
    }

    /// For a call that only changes the engine's books, and so works in a forked child too.
    #[inline(always)]
    pub(crate) fn lock(&mut self) -> Guard<'_, Engine> {
        self.engine.lock()
    }

    /// The same, unless that would take a call.
    #[inline(always)]
    pub(crate) fn try_lock(&mut self) -> Option<Guard<'_, Engine>> {
        self.engine.try_lock()
    }

    #[inline(always)]
    pub(crate) fn read<R>(&self, read: impl FnOnce(&Engine) -> R) -> R {
        self.engine.read(read)
    }

    /// Lends bytes that lie in a lane. The engine then counts as entered until its next call has ended.
    #[inline(always)]
    pub(crate) fn lend(
        &mut self,
        find: impl FnOnce(&mut Engine) -> Option<&[u8]>,
    ) -> Option<&[u8]> {
        let mut engine = self.engine.lock();
        let bytes = guarded(&mut engine, |engine| find(engine).map(std::ptr::from_ref));
        if bytes.is_some() {
            engine.lend();
        }
        // SAFETY: they are borrowed from the engine, which stays borrowed, and which no visitor can enter.
        bytes.map(|bytes| unsafe { &*bytes })
    }

    /// Lets the service in again, once nothing that was lent is in use.
    #[inline(always)]
    pub(crate) fn end_loan(&mut self) {
        drop(self.lock());
    }

    /// What [`enter`](Self::enter) does first.
    #[inline(always)]
    pub(crate) fn prepare(&mut self) -> Result<(), Refusal> {
        if self.is_inherited() {
            return Err(Refusal::Forked);
        }
        if self.deferred.is_occupied() {
            self.free_deferred();
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_ancestor()
    }

    pub(crate) fn deferred(&self) -> &Arc<Deferred> {
        &self.deferred
    }

    /// A buffer's `drop` is the user's code, so it runs with the engine free.
    #[cold]
    fn free_deferred(&mut self) {
        guarded(&mut self.engine.lock(), Engine::adopt_dropped);
        drop(self.deferred.take_unused());
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.service = None;
        if self.is_inherited() {
            self.lock().base.transport.leak_remotes();
        } else {
            // The first try may have to send, and so to run a caller's `pack`. A second, while unwinding, does not.
            guarded(&mut self.lock(), Engine::shut_down);
        }
    }
}
