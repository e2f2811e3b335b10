//! The two ways to give a collective its turns: in a call that blocks, or from the engine's queue.
#![allow(unsafe_code)]

use std::{
    panic::resume_unwind,
    pin::{Pin, pin},
    task::{Context, Poll},
};

use super::{Group, arguments::Collective, choice::perform};
use crate::{
    Error, Result, Worker,
    engine::{Cue, Engine, Posted, Refusal, Wait},
};

impl Group {
    /// Returns once this rank's part is done, after the collectives that have been started on the group.
    #[inline(never)]
    pub(crate) fn run(&self, worker: &mut Worker, collective: &Collective) -> Result<()> {
        let is_queued = |engine: &mut Engine| {
            engine.may_block().and(self.check_owner(engine)).map(|()| engine.has_tasks_of(self.id))
        };
        if worker.core.enter(is_queued)? {
            worker
                .wait_with(None, |it, _| (!it.core.lock().has_tasks_of(self.id)).then_some(()))?;
        }
        // SAFETY: the task is resumed until it ends or the engine has shut down, even if this call unwinds.
        let task = pin!(unsafe { perform(self, collective) });
        let result = Blocked { worker, group: self.id, task, is_waiting: false }.finish();
        result.map_err(|error| collective.panic.take().map_or(*error, |panic| resume_unwind(panic)))
    }

    /// Queues the collective behind those that have been started on the group.
    ///
    /// # Safety
    /// Its buffers and its kernel are valid, on any thread, until the request has ended.
    pub(crate) unsafe fn start(
        &self,
        engine: &mut Engine,
        collective: Collective<'static>,
    ) -> Result<Posted, Refusal> {
        self.check_owner(engine)?;
        let (group, needs_owner) = (self.clone(), collective.kernel.is_foreign());
        // SAFETY: the engine resumes a task until it ends, or shuts down.
        let task = async move { unsafe { perform(&group, &collective) }.await.is_ok() };
        engine.spawn(self.id, needs_owner, Box::pin(Sent(task))).map(Posted::Pending)
    }
}

struct Blocked<'a, F: Future<Output = super::Result<()>>> {
    worker: &'a mut Worker,
    group: u64,
    task: Pin<&'a mut F>,
    /// The task is between two turns. A panic within a turn shuts the engine down.
    is_waiting: bool,
}

impl<F: Future<Output = super::Result<()>>> Blocked<'_, F> {
    #[inline(always)]
    fn finish(&mut self) -> super::Result<()> {
        let (mut wait, mut cue, mut refusal) = (Wait::default(), Cue::News, None);
        loop {
            self.is_waiting = false;
            let turn = self.worker.core.enter_again(|engine| {
                engine.set_blocked(Some(self.group));
                let turn = engine.resume(self.task.as_mut(), cue);
                engine.set_blocked(turn.is_pending().then_some(self.group));
                turn
            });
            if let Poll::Ready(result) = turn.ok_or_else(|| Box::new(Error::Forked))? {
                return result
                    .map_err(|error| refusal.map_or(error, |why: Refusal| Box::new(why.into())));
            }
            self.is_waiting = true;
            cue = match self.worker.step(&mut wait, None) {
                Err(_) if refusal.is_some() => Cue::Force,
                Err(why) => {
                    refusal = Some(why);
                    Cue::Cancel
                }
                Ok(()) if refusal.is_some() => Cue::Cancel,
                Ok(()) if wait.is_about_to_sleep() => Cue::Idle,
                Ok(()) => Cue::News,
            };
        }
    }
}

impl<F: Future<Output = super::Result<()>>> Drop for Blocked<'_, F> {
    /// A handler has panicked, and the caller is about to free the buffers.
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_waiting {
            abandon(self.worker, self.task.as_mut());
        }
    }
}

#[cold]
fn abandon(worker: &mut Worker, mut task: Pin<&mut dyn Future<Output = super::Result<()>>>) {
    worker.core.enter_again(|engine| {
        let has_ended = |it: &mut Engine| it.resume(task.as_mut(), Cue::Cancel).is_ready();
        if engine.wait_without_handlers(has_ended).is_err() {
            engine.shut_down();
        }
        engine.set_blocked(None);
    });
}

/// A task that goes wherever its engine goes.
struct Sent<F>(F);

// SAFETY: its pointers are to the engine, and to what the caller of `start` has vouched for.
unsafe impl<F> Send for Sent<F> {}

impl<F: Future> Future for Sent<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<F::Output> {
        // SAFETY: the field is never moved.
        unsafe { self.map_unchecked_mut(|it| &mut it.0) }.poll(context)
    }
}
