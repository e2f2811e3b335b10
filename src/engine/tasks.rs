//! Tasks: operations of many steps, written as `async` functions that post and collect requests.
//!
//! A task has the engine to itself for a turn, and gives it back where it would wait. A started one gets its turns
//! at the start of rounds. A blocking call keeps its own on the stack, and [resumes](Engine::resume) it between steps.
#![allow(unsafe_code)]

use std::{
    future::poll_fn,
    ops::{Deref, DerefMut},
    pin::Pin,
    ptr,
    task::{Context, Poll, RawWaker, RawWakerVTable, Waker},
    time::Duration,
};

use super::{
    memory::Memory,
    parts::Engine,
    queues::{Cue, Queue, Task},
    refusal::Refusal,
    requests::{RequestId, Role, State},
};
use crate::protocol::{Arrival, Label, PeerId};

/// A waker only carries the turn to its task. Nothing wakes a task but news.
static CARRIER: RawWakerVTable =
    RawWakerVTable::new(|_| RawWaker::new(ptr::null(), &CARRIER), drop, drop, drop);

/// A task's hold on the engine. No borrow of the engine can outlast a turn, since waiting borrows this.
#[derive(Debug)]
pub(crate) struct Turn {
    engine: *mut Engine,
    pub(crate) cue: Cue,
}

impl Turn {
    /// # Safety
    /// Only [`Engine::resume`] polls the task. It has no other `Turn`, waits for nothing but [`next`](Self::next),
    /// and does not use this in a `drop`.
    #[inline(always)]
    pub(crate) async unsafe fn first() -> Self {
        // SAFETY: the caller's promise.
        poll_fn(|context| Poll::Ready(unsafe { Self::of(context) })).await
    }

    /// Gives the engine back until there may be news.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> impl Future<Output = ()> {
        let mut has_waited = false;
        poll_fn(move |context| {
            if !std::mem::replace(&mut has_waited, true) {
                return Poll::Pending;
            }
            // SAFETY: the promise that was made to `first`.
            *self = unsafe { Self::of(context) };
            Poll::Ready(())
        })
    }

    /// Has the next turn follow the next round, with no pause.
    #[inline]
    pub(crate) fn stay_busy(&mut self) {
        self.base.events += 1;
    }

    pub(crate) fn now(&self) -> Duration {
        self.base.transport.now()
    }

    /// Has the next sleep end by then.
    pub(crate) fn set_alarm(&mut self, time: Duration) {
        self.queues.alarm = Some(self.queues.alarm.map_or(time, |other| other.min(time)));
    }

    /// # Safety
    /// The context is that of [`Engine::resume`].
    #[inline(always)]
    unsafe fn of(context: &Context) -> Self {
        // SAFETY: its waker points to a turn.
        unsafe { context.waker().data().cast::<Self>().read() }
    }
}

impl Deref for Turn {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        // SAFETY: the task runs only within the `resume` that has given this pointer.
        unsafe { &*self.engine }
    }
}

impl DerefMut for Turn {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        // SAFETY: as in `deref`, and `resume` does not use the engine meanwhile.
        unsafe { &mut *self.engine }
    }
}

impl Engine {
    /// Gives a task one turn.
    #[inline(always)]
    pub(crate) fn resume<F: Future + ?Sized>(
        &mut self,
        task: Pin<&mut F>,
        cue: Cue,
    ) -> Poll<F::Output> {
        let turn = Turn { engine: self, cue };
        // SAFETY: the table's functions do nothing with the pointer.
        let waker = unsafe { Waker::new((&raw const turn).cast(), &CARRIER) };
        task.poll(&mut Context::from_waker(&std::mem::ManuallyDrop::new(waker)))
    }

    /// Queues a task behind the others of its `group`. If it fails, its request has the group's error.
    pub(crate) fn spawn(
        &mut self,
        group: u64,
        needs_owner: bool,
        body: Pin<Box<dyn Future<Output = bool> + Send>>,
    ) -> Result<RequestId, Refusal> {
        self.base.requests.check_room()?;
        let request = self.base.requests.start(Memory::EMPTY, Role::Task, PeerId::OWN);
        let task = Task { request, body, needs_owner, is_cancelled: false };
        match self.queues.all.iter_mut().find(|queue| queue.group == group) {
            Some(queue) => queue.tasks.push_back(task),
            None => {
                let queue = Queue { group, tasks: [task].into(), cue: Cue::News, news: None };
                self.queues.all.push(queue);
            }
        }
        self.queues.is_lively = true;
        if self.base.in_handler {
            self.tell_service();
        } else {
            self.advance_tasks(true);
        }
        Ok(request)
    }

    #[inline(always)]
    pub(crate) fn has_tasks(&self) -> bool {
        !self.queues.all.is_empty()
    }

    #[inline]
    pub(crate) fn has_tasks_of(&self, group: u64) -> bool {
        self.queues.all.iter().any(|queue| queue.group == group)
    }

    /// Holds back a group's tasks while a blocking call of its own is under way.
    #[inline(always)]
    pub(crate) fn set_blocked(&mut self, group: Option<u64>) {
        self.queues.blocked = group;
    }

    /// Says whether anything happened.
    #[inline(never)]
    pub(super) fn advance_tasks(&mut self, is_owner: bool) -> bool {
        // A task's send may poll, and that round must not give it a second turn.
        let (mut queues, news) = (std::mem::take(&mut self.queues.all), self.news());
        queues.retain_mut(|queue| self.advance_queue(queue, is_owner));
        self.queues.all = queues;
        // A tick within a turn has seen no tasks.
        self.tell_service();
        self.news() != news
    }

    /// Says whether any task is left.
    fn advance_queue(&mut self, queue: &mut Queue, is_owner: bool) -> bool {
        while let Some(task) = queue.tasks.front_mut() {
            let is_due =
                queue.news != Some(self.news()) && self.queues.blocked != Some(queue.group);
            if !is_due || (task.needs_owner && !is_owner) {
                return true;
            }
            let next = if queue.cue >= Cue::Cancel { Cue::Cancel } else { Cue::News };
            queue.news = Some(self.news());
            let cue = std::mem::replace(&mut queue.cue, next);
            let Poll::Ready(is_done) = self.resume(task.body.as_mut(), cue) else { return true };
            let label = Label { context: 0, tag: if is_done { 0 } else { queue.group }, data: 0 };
            self.base.describe(task.request, Arrival { source: PeerId::OWN, label, len: 0 });
            let state = match is_done {
                true => State::Done,
                false if task.is_cancelled => State::Cancelled,
                false => State::Aborted,
            };
            self.base.requests.end(task.request.op(), state);
            queue.tasks.pop_front();
        }
        false
    }
}
