//! Progress and waiting: the core's steps, with the handlers run between them.

use std::time::Duration;

use super::Worker;
use crate::{
    engine::{Batch, Engine, Found, Posted, Refusal, RequestId, Wait},
    error::Result,
    protocol::Pattern,
    status::Status,
};

impl Worker {
    /// Does a bounded amount of work without blocking, and says whether there was any.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.try_progress().unwrap_or(false)
    }

    #[inline(always)]
    pub(crate) fn try_progress(&mut self) -> Result<bool, Refusal> {
        let poll =
            |engine: &mut Engine| (engine.poll(!self.handlers.is_empty()), engine.has_active());
        let (busy, has_active) = self.core.run(poll)?;
        Ok((has_active && self.run_handlers()) | busy)
    }

    /// Makes progress until `done` says true, or the timeout passes. Returns its last answer. In a
    /// handler it asks only once.
    ///
    /// This is how to wait for any of several requests, for a probe, or with a timeout. The thread
    /// sleeps while the worker has no news, so `done` should look at nothing but the worker, at
    /// what its handlers have done, and at what is followed by a call to its [`waker`](Self::waker).
    #[inline]
    pub fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        self.wait_with(timeout, |worker, _| done(worker).then_some(())).is_ok_and(|it| it.is_some())
    }

    /// Steps until `look` finds something. `None` once the timeout has passed, after one step at least.
    #[inline(always)]
    pub(crate) fn wait_with<T>(
        &mut self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut Self, &mut Wait) -> Option<T>,
    ) -> Result<Option<T>, Refusal> {
        let mut wait = self.core.lock().begin_wait(timeout);
        let mut is_late = false;
        loop {
            match look(self, &mut wait) {
                None if !is_late => self.step(&mut wait, None)?,
                found => return Ok(found),
            }
            is_late = timeout.is_some() && self.core.lock().has_expired(&wait);
        }
    }

    /// Makes progress, or lets some time pass.
    #[inline(never)]
    pub(crate) fn step(&mut self, wait: &mut Wait, watch: Option<&Pattern>) -> Result<(), Refusal> {
        self.drive(|engine| {
            engine.may_block()?;
            engine.take_interruption().map(|()| engine.step(wait, watch))
        })?
    }

    /// Makes a call that polls, and then runs the handlers of what it has found.
    #[inline(always)]
    pub(super) fn drive<R>(&mut self, poll: impl FnOnce(&mut Engine) -> R) -> Result<R, Refusal> {
        let (result, has_active) = self.core.enter(
            #[inline(always)]
            |engine| Ok((poll(engine), engine.has_active())),
        )?;
        if has_active {
            self.run_handlers();
        }
        Ok(result)
    }

    /// Posts an operation, and neither returns nor unwinds while that is unfinished.
    #[inline(always)]
    pub(crate) fn complete(
        &mut self,
        post: impl FnOnce(&mut Engine) -> Result<Posted, Refusal>,
    ) -> Result<Status> {
        match self.core.enter(
            #[inline(always)]
            |engine| {
                engine.may_block().and_then(
                    #[inline(always)]
                    |()| post(engine),
                )
            },
        )? {
            Posted::Done(message) => Ok(self.status(message)),
            Posted::Pending(id) => self.finish(id),
        }
    }

    /// Waits for a request, and frees it. It stays unfinished only in a handler, or after a fork.
    #[inline(always)]
    pub(crate) fn finish(&mut self, id: RequestId) -> Result<Status> {
        loop {
            if let Some(status) = self.core.lock().take_done(id, |it| it) {
                return Ok(status);
            }
            if !self.wait_for(id)? {
                return self.core.lock().collect(id);
            }
        }
    }

    /// Cancels the batch's operations, and returns once no peer can touch their memory.
    pub(crate) fn abandon(&mut self, batch: &mut Batch) {
        self.shut_down_on_unwind(|worker| {
            _ = worker.core.run(|engine| batch.ids().for_each(|id| engine.cancel(id)));
            while !worker.core.is_inherited()
                && let Some(id) = worker.core.read(|engine| batch.oldest(engine))
            {
                // The caller is failing already, for its own reason.
                _ = worker.finish(id);
            }
        });
    }

    /// Waits for a message that no posted receive accepts.
    #[inline(always)]
    pub(super) fn wait_for_message(&mut self, pattern: &Pattern) -> Result<Found> {
        let mut wait = Wait::default();
        loop {
            // In one entry, or the service could store a lost peer's last message between the two.
            let look = |engine: &mut Engine| match engine.find(pattern) {
                None => engine.check_source(pattern.source.peer()).map(|()| None),
                found => Ok(found),
            };
            if let Some(found) = self.core.run(look)?? {
                return Ok(found);
            }
            self.step(&mut wait, Some(pattern))?;
        }
    }

    /// Says whether the request was pending.
    #[inline(never)]
    fn wait_for(&mut self, id: RequestId) -> Result<bool, Refusal> {
        if !self.core.lock().is_pending(id) {
            return Ok(false);
        }
        let mut wait = Wait::default();
        self.shut_down_on_unwind(|worker| {
            while !worker.drive(|engine| engine.wait_for(id, &mut wait))?? {}
            Ok(true)
        })
    }

    /// For a caller that frees the memory of unfinished operations if a handler, or a buffer's `drop`,
    /// panics in `work`.
    #[inline(always)]
    fn shut_down_on_unwind<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        struct Guard<'a>(&'a mut Worker);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                if !self.0.core.is_inherited() {
                    self.0.core.lock().shut_down();
                }
            }
        }
        let guard = Guard(self);
        let result = work(guard.0);
        std::mem::forget(guard);
        result
    }
}
