//! A stack for each rank, so that blocking code can be switched out on one thread.
#![allow(unsafe_code)]

use std::{any::Any, cell::Cell, io, marker::PhantomData, panic, time::Duration};

use corosensei::{Coroutine, Yielder, stack::DefaultStack};

use crate::mover::Mover;

/// Why a rank hands over to the scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pause {
    /// It makes a call into its worker.
    Call,
    /// The same, after this many in a row that found nothing to do.
    Spin(u32),
    /// It waits for an event, for at most this long.
    Sleep(Duration),
    /// It waits for an event with no timeout, but its network has a timer after this long.
    Doze(Duration),
    /// It is busy for this long, and no event wakes it.
    Work(Duration),
    /// It is about to copy a chunk. A helper holds its claim meanwhile.
    Copy { peer: usize, mover: Mover, len: usize, helping: bool },
    /// Its process ends.
    Die,
}

/// What the scheduler tells a rank as it runs again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cue {
    Go,
    FailCopy,
    DenyCopy,
    /// The run is over, and the stack is to be unwound.
    Stop,
}

/// Names one rank of one run, among all that exist.
pub(super) type Owner = (usize, usize);

thread_local! {
    /// The fiber on whose stack this thread is running.
    static RUNNING: Cell<Option<(Owner, *const Yielder<Cue, Pause>)>> = const { Cell::new(None) };
}

/// The payload that unwinds a stopped rank.
struct Stopped;

pub(crate) struct Fiber<'a> {
    coroutine: Coroutine<Cue, Pause, ()>,
    body: PhantomData<&'a ()>,
}

impl<'a> Fiber<'a> {
    /// # Safety
    /// The fiber must not be leaked while `body` is running, since that borrows for `'a`.
    pub(crate) unsafe fn new(
        owner: Owner,
        stack_bytes: usize,
        body: impl FnOnce() + 'a,
    ) -> io::Result<Self> {
        let root = move |yielder: &Yielder<Cue, Pause>, cue| {
            RUNNING.set(Some((owner, yielder)));
            if cue != Cue::Stop
                && let Err(payload) = panic::catch_unwind(panic::AssertUnwindSafe(body))
                && !is_stop(&*payload)
            {
                panic::resume_unwind(payload);
            }
        };
        let stack = DefaultStack::new(stack_bytes)?;
        // SAFETY: the fiber does not outlive `'a`, and dropping it unwinds what is left of `body`.
        let coroutine = unsafe { Coroutine::with_stack_unchecked(stack, root) };
        Ok(Self { coroutine, body: PhantomData })
    }

    /// Runs the rank up to its next pause. `None` once it has ended.
    pub(crate) fn resume(&mut self, cue: Cue) -> Option<Pause> {
        struct Restore(Option<(Owner, *const Yielder<Cue, Pause>)>);
        impl Drop for Restore {
            fn drop(&mut self) {
                RUNNING.set(self.0);
            }
        }

        if self.coroutine.done() {
            return None;
        }
        let _outer = Restore(RUNNING.get());
        self.coroutine.resume(cue).as_yield()
    }
}

pub(super) fn is_running(owner: Owner) -> bool {
    RUNNING.get().is_some_and(|(running, _)| running == owner)
}

/// Hands over to the scheduler. `None`, at once, if the caller is not on `owner`'s stack.
pub(super) fn suspend(owner: Owner, pause: Pause) -> Option<Cue> {
    let running = RUNNING.get().filter(|(running, _)| *running == owner)?;
    // SAFETY: `RUNNING` is set only while its fiber runs, and the yielder lives on that stack.
    let cue = unsafe { &*running.1 }.suspend(pause);
    RUNNING.set(Some(running));
    Some(cue)
}

/// Unwinds the running fiber, without the panic hook's message.
pub(super) fn unwind() -> ! {
    panic::resume_unwind(Box::new(Stopped))
}

/// Whether this is the payload of [`unwind`], and not of a panic.
pub(crate) fn is_stop(payload: &(dyn Any + Send)) -> bool {
    payload.is::<Stopped>()
}
