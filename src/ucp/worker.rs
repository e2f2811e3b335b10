//! UCP's worker, and the way into it from any thread mode.

use std::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use parking_lot::{RawMutex, RawThreadId, lock_api::RawReentrantMutex};

use super::{
    abi::*,
    active::Outgoing,
    context::Context,
    endpoint::Endpoints,
    flush::Flushes,
    handler::Handlers,
    listener::Listener,
    query::name_or,
    request::Pool,
    status::{Answer, Status, invalid},
    stream,
    wake::Wake,
};
use crate::engine::{Backoff, Engine};

/// Threads may call at once, so each call takes the lock.
const SHARED: u8 = 1;
/// A thread may be asleep on the descriptor. Any call may undo the core's arming, so it wakes that thread.
const ARMED: u8 = 2;

pub(super) struct Worker {
    /// Relaxed throughout: `SHARED` never changes, and only whoever has the state changes the rest.
    mode: AtomicU8,
    /// Callbacks run with it held, as they do in UCX, and may call again.
    lock: RawReentrantMutex<RawMutex, RawThreadId>,
    state: UnsafeCell<State>,
    pub(super) wake: Option<Wake>,
    pub(super) thread_mode: u32,
    /// Its context has tags or streams.
    pub(super) sends_messages: bool,
    pub(super) name: Name,
    /// For the servers that it calls.
    pub(super) client_id: u64,
}

pub(super) struct State {
    /// First, so that it is dropped before the requests and buffers that it uses.
    pub(super) worker: crate::Worker,
    pub(super) pool: Pool,
    pub(super) endpoints: Endpoints,
    #[allow(clippy::vec_box, reason = "the client's handles point at them")]
    pub(super) listeners: Vec<Box<Listener>>,
    pub(super) handlers: Handlers,
    pub(super) outgoing: Outgoing,
    pub(super) flushes: Flushes,
    pub(super) backoff: Backoff,
}

/// One call's hold on the state. Callbacks are run only by its `&mut self` methods, so the calls that they make
/// find nothing borrowed.
pub(super) struct Entered<'a>(&'a Worker);

impl Worker {
    #[inline(always)]
    pub(super) fn enter(&self) -> Entered<'_> {
        if self.is_shared() {
            self.lock();
        }
        Entered(self)
    }

    /// `None` if another thread is in a call.
    #[inline(always)]
    pub(super) fn try_enter(&self) -> Option<Entered<'_>> {
        (!self.is_shared() || self.try_lock()).then(|| Entered(self))
    }

    /// The same, unless the call would need the lock or a wake-up. Leaving then takes no step.
    #[inline(always)]
    pub(super) fn enter_alone(&self) -> Option<std::mem::ManuallyDrop<Entered<'_>>> {
        (self.mode.load(Relaxed) == 0).then(|| std::mem::ManuallyDrop::new(Entered(self)))
    }

    #[inline(always)]
    fn is_shared(&self) -> bool {
        self.mode.load(Relaxed) & SHARED != 0
    }

    #[inline(never)]
    fn lock(&self) {
        self.lock.lock();
    }

    #[inline(never)]
    fn try_lock(&self) -> bool {
        self.lock.try_lock()
    }

    #[inline(never)]
    fn leave(&self, stays_armed: bool) {
        let mode = self.mode.load(Relaxed);
        self.mode.store(mode & SHARED | if stays_armed { ARMED } else { 0 }, Relaxed);
        if mode & ARMED != 0 && !stays_armed {
            self.wake.iter().for_each(Wake::ring);
        }
        if mode & SHARED != 0 {
            // SAFETY: the `Entered` that is ending has taken it.
            unsafe { self.lock.unlock() };
        }
    }
}

impl<'a> Entered<'a> {
    #[inline(always)]
    pub(super) fn handle(&self) -> &'a Worker {
        self.0
    }

    /// For a call that has armed the core.
    pub(super) fn leave_armed(self) {
        std::mem::ManuallyDrop::new(self).0.leave(true);
    }
}

impl State {
    #[inline(always)]
    pub(super) fn run<R>(&mut self, call: impl FnOnce(&mut Engine) -> R) -> Answer<R> {
        Ok(self.worker.core.run(call)?)
    }
}

impl Deref for Entered<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        // SAFETY: the lock or the thread mode keeps other threads out, and this one's outer calls borrow nothing.
        unsafe { &*self.0.state.get() }
    }
}

impl DerefMut for Entered<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.state.get() }
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.mode.load(Relaxed) != 0 {
            self.0.leave(false);
        }
    }
}

pub(super) extern "C" fn ucp_worker_create(
    context: Option<&Context>,
    params: Fields<ucp_worker_params_t>,
    handle: Out<'_, Box<Worker>>,
) -> Status {
    Status::of(|| {
        // Open MPI goes on after `ucp_init` has failed.
        let context = context.ok_or_else(|| invalid("ucp_worker_create needs a context"))?;
        let thread_mode = params.thread_mode().get().unwrap_or(UCS_THREAD_MODE_SINGLE);
        let alignment = params.am_alignment().get().unwrap_or(1).max(1);
        if thread_mode > UCS_THREAD_MODE_MULTI || !alignment.is_power_of_two() {
            return Err(invalid(
                "ucp_worker_create needs a thread mode, and an alignment that is a power of two",
            ));
        }
        let mut worker = context.shared.1.worker()?;
        let has_streams = context.features & UCP_FEATURE_STREAM != 0;
        worker.core.run(|engine| {
            engine.serve_windows(&context.exposer);
            // Without a service, a target that computes would keep us waiting.
            if context.shared.0.service {
                engine.ask_targets();
            }
            // An MPI library has handlers all the time, whatever its program waits for.
            engine.keep_handlers_in_background();
            if has_streams {
                engine.note_handler(stream::ID, true);
            }
        })?;
        let wake = (context.features & UCP_FEATURE_WAKEUP != 0)
            .then(|| Wake::new(&worker, params))
            .transpose()?;
        let sends_messages = has_streams || context.features & UCP_FEATURE_TAG != 0;
        let name = name_or(params.name(), &format!("{}:{}", std::process::id(), worker.id));
        let state = State {
            worker,
            pool: Pool::new(context.requests),
            endpoints: Endpoints::default(),
            listeners: Vec::new(),
            handlers: Handlers::new(alignment, has_streams),
            outgoing: Outgoing::default(),
            flushes: Flushes::default(),
            backoff: Backoff::default(),
        };
        let mode = AtomicU8::new(if thread_mode == UCS_THREAD_MODE_MULTI { SHARED } else { 0 });
        let (lock, state) = (RawReentrantMutex::INIT, UnsafeCell::new(state));
        handle.write(Box::new(Worker {
            mode,
            lock,
            state,
            wake,
            thread_mode,
            sends_messages,
            name,
            client_id: params.client_id().get().unwrap_or(0),
        }));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn ucp_worker_destroy(worker: *mut Worker) {
    // SAFETY: it came from `ucp_worker_create`. A datatype's or a request's last callback cannot need it.
    drop(unsafe { Box::from_raw(worker) });
}
