//! One worker for many threads and tasks.

mod blocked;
mod driver;
mod linger;
mod lock;
mod parker;
mod pending;
mod slot;
mod state;

use std::{
    future::poll_fn,
    io,
    ops::DerefMut,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    pin::pin,
    sync::{Arc, atomic::AtomicBool},
    task::{Context, Poll},
    time::Duration,
};

pub use pending::Pending;
use rustix::event::{EventfdFlags, eventfd};
use stable_deref_trait::StableDeref;

use super::{ConnectionRequest, Envelope, Filter, Listener, Request, Worker, sleep::NO_DESCRIPTOR};
use crate::{
    error::{Error, Result},
    status::Endpoint,
};
use blocked::Blocked;
use lock::FairLock;
use slot::Slot;
use state::{Locked, State};

/// A worker that any number of threads and tasks use at once. Clones are handles to the same one.
///
/// [`Worker::into_shared`] and [`Worker::share`] make one. Each call takes a lock, briefly. A thread that polls lets waiting senders go first, and no thread
/// is passed over for long. None of its calls holds the lock while it waits or sleeps. A worker for
/// each thread is faster, since those share nothing.
///
/// ```
/// let worker = nearwire::Context::new()?.worker()?.into_shared()?;
/// # let peer = worker.with(|worker| worker.connect(&worker.address()))?;
/// std::thread::scope(|threads| {
///     for tag in 0..4 {
///         let worker = &worker;
///         threads.spawn(move || worker.send(peer, tag, vec![1; 100]).wait().unwrap());
///     }
///     for tag in 0..4 {
///         let (status, _buffer) = worker.recv(tag, vec![0; 100]).wait().unwrap();
///         assert_eq!(status.len, 100);
///     }
/// });
/// # Ok::<(), nearwire::Error>(())
/// ```
///
/// # Panics
/// Closures and handlers run under the lock. If one uses the handle, and not the worker that it is
/// lent, it panics rather than hang.
#[derive(Clone, derive_more::Debug)]
#[debug("SharedWorker {{ .. }}")]
pub struct SharedWorker(Arc<Inner>);

struct Inner {
    state: FairLock<State>,
    /// A copy of the worker's, to sleep on without the lock.
    descriptor: Option<OwnedFd>,
    /// Wakes the thread that does.
    event: Arc<OwnedFd>,
    driven: AtomicBool,
}

impl SharedWorker {
    fn new(mut worker: Slot) -> Result<Self> {
        worker.core.enter(|engine| engine.may_block())?;
        let share = || -> io::Result<_> {
            let descriptor = worker.event_fd().ok().map(|fd| fd.try_clone_to_owned());
            Ok(Inner {
                descriptor: descriptor.transpose()?,
                event: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
                state: FairLock::new(State { worker, ..State::default() })?,
                driven: AtomicBool::new(false),
            })
        };
        Ok(Self(Arc::new(share().map_err(Error::system("share a worker"))?)))
    }

    /// Lends the worker to `work`, under the lock. Keep to calls that do not block, such as
    /// [`try_send`](Worker::try_send): one that does holds every other thread up.
    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&mut Worker) -> R) -> R {
        let mut locked = self.lock();
        locked.changed = true;
        work(&mut locked.worker)
    }

    /// Starts any operation: `start` makes its request, as with [`Worker::start_send_active`].
    #[inline]
    pub fn start<B>(&self, start: impl FnOnce(&mut Worker) -> Request<B>) -> Pending<B> {
        self.with(|worker| {
            let request = start(worker);
            Pending::new(self, worker, request)
        })
    }

    /// Starts a send, as [`Worker::start_send`] does.
    #[inline]
    pub fn send<B>(&self, to: Endpoint, envelope: impl Into<Envelope>, buffer: B) -> Pending<B>
    where
        B: StableDeref<Target = [u8]> + Send + 'static,
    {
        self.start(|worker| worker.start_send(to, envelope, buffer))
    }

    /// Starts a receive, as [`Worker::start_recv`] does.
    ///
    /// It is safe to drop at any time, as in a `select!`. A message that it has matched then goes to the
    /// next receive that accepts it, of any kind, ahead of those that have never been matched. A message
    /// that was too long for this buffer stays cut, and gives that receive [`Error::Truncated`].
    #[inline]
    pub fn recv<B>(&self, filter: impl Into<Filter>, buffer: B) -> Pending<B>
    where
        B: StableDeref<Target = [u8]> + DerefMut + Send + 'static,
    {
        Pending::of_receive(self, self.with(|it| it.start_returnable_recv(filter.into(), buffer)))
    }

    /// The listener's next client, as from [`Worker::incoming`]. It is safe to drop at any time.
    pub async fn incoming(&self, listener: &Listener) -> Result<ConnectionRequest> {
        let look = |context: &mut Context<'_>| {
            self.lock().worker.next_request(listener, Some(context.waker()))
        };
        poll_fn(|context| look(context).transpose().map_or(Poll::Pending, Poll::Ready)).await
    }

    /// As [`Worker::progress`], after any threads that are waiting for the lock.
    pub fn progress(&self) -> bool {
        let mut locked = self.lock_last();
        locked.polled = true;
        locked.worker.progress()
    }

    /// As [`Worker::wait_until`]. `done` runs under the lock, and is asked again after any news, any
    /// other thread's [`with`](Self::with), or a [`wake`](Self::wake).
    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Worker) -> bool,
    ) -> bool {
        let attempt = |waker: &_| done(&mut self.lock_last().held_by(waker).worker).then_some(());
        Blocked::new(self, true).until(timeout, attempt).is_some()
    }

    /// Has every [`wait_until`](Self::wait_until) ask its condition again.
    pub fn wake(&self) {
        self.with(|_| ());
    }

    /// Runs any future on this thread, and makes progress while it waits. It needs no driver, and
    /// works in the simulator too. It fails only in a forked child.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output> {
        let mut future = pin!(future.into_future());
        let attempt = |waker: &_| match future.as_mut().poll(&mut Context::from_waker(waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        };
        Blocked::new(self, false).until(None, attempt).ok_or(Error::Forked)
    }

    /// The descriptor for a [driver](Self::drive)'s executor to watch. See [`Worker::event_fd`].
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.descriptor.as_ref().map(AsFd::as_fd).ok_or(NO_DESCRIPTOR)
    }

    #[inline]
    fn lock(&self) -> Locked<'_> {
        Locked::new(self.0.state.lock())
    }

    /// Has the worker take over the requests that have been dropped, whose messages others may await.
    fn collect_dropped(&self) {
        // A call that holds the lock has woken whoever sleeps on the worker, who will do this.
        if self.0.state.can_lock() {
            _ = self.lock().worker.get().map(|worker| worker.core.prepare());
        }
    }

    fn lock_last(&self) -> Locked<'_> {
        Locked::new(self.0.state.lock_last())
    }
}
