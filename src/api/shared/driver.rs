//! The task that makes progress for futures, on the host's executor.

use std::{
    future::poll_fn,
    io,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    task::{Context, Poll},
};

use super::{Inner, SharedWorker};
use crate::{
    api::Worker,
    engine::Backoff,
    error::{Error, Result},
};

impl SharedWorker {
    /// A task that makes progress, wakes the futures, and sleeps on [`event_fd`](Self::event_fd).
    /// Run one on any executor. It ends once every handle and [`Pending`](super::Pending) is gone.
    ///
    /// `poll_readable` is the executor's part: it says `Ready` if the descriptor has become readable
    /// since it last did, and otherwise arranges to wake the task then. A false `Ready` is harmless.
    ///
    /// Each poll of the task does one round of work. It keeps yielding for 200 µs after the last. While there is a
    /// driver and answers come quickly, a future looks for its own, for up to 20 µs, and so spares a trip through the
    /// executor. A thread's other tasks get their turn at least every 120 µs.
    pub fn drive<F>(&self, mut poll_readable: F) -> impl Future<Output = Result<()>> + use<F>
    where
        F: FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
    {
        let driver = Driver::new(self);
        async move { driver?.run(&mut poll_readable).await }
    }

    /// The same for tokio: spawn it on a runtime that has I/O enabled.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
    /// let worker = nearwire::Context::new()?.worker()?.into_shared()?;
    /// tokio::spawn(worker.drive_on_tokio());
    ///
    /// let peer = worker.with(|worker| worker.connect(&worker.address()))?;
    /// let received = worker.recv(7, vec![0; 64]);
    /// worker.send(peer, 7, b"ping".to_vec()).await?;
    /// let (status, buffer) = received.await?;
    /// assert_eq!(&buffer[..status.len], b"ping");
    /// # Ok::<(), nearwire::Error>(()) })?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[cfg(feature = "tokio")]
    #[allow(unsafe_code)]
    pub fn drive_on_tokio(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        use tokio::io::{Interest, unix::AsyncFd};
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
        let register = |fd| Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?);
        let driver = Driver::new(self);
        let copy = |fd: std::os::fd::BorrowedFd<'_>| fd.try_clone_to_owned();
        let descriptor = self.event_fd().map(copy);
        async move {
            let descriptor =
                descriptor?.and_then(register).map_err(Error::system("register with tokio"))?;
            let mut poll_readable = |context: &mut Context<'_>| {
                descriptor.poll_read_ready(context).map_ok(|mut ready| ready.clear_ready())
            };
            driver?.run(&mut poll_readable).await
        }
    }
}

struct Driver {
    shared: Weak<Inner>,
    backoff: Backoff,
    /// The count of events as of its last round. Futures make progress too.
    news: u64,
}

impl Driver {
    fn new(shared: &SharedWorker) -> Result<Self> {
        shared.event_fd()?;
        // Relaxed: the flag guards nothing.
        if shared.0.driven.swap(true, Relaxed) {
            return Err(Error::Misuse("the worker has a driver already; run only one"));
        }
        Ok(Self { shared: Arc::downgrade(&shared.0), backoff: Backoff::default(), news: 0 })
    }

    async fn run(
        mut self,
        poll_readable: &mut impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
    ) -> Result<()> {
        poll_fn(|context| {
            let Some(shared) = self.shared.upgrade().map(SharedWorker) else {
                return Poll::Ready(Ok(()));
            };
            if !self.round(&shared, context, poll_readable)? {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    /// Says whether the task may sleep.
    fn round(
        &mut self,
        shared: &SharedWorker,
        context: &mut Context<'_>,
        poll_readable: &mut impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
    ) -> Result<bool> {
        let mut is_readable = |context: &mut Context<'_>| match poll_readable(context) {
            Poll::Ready(Err(error)) => Err(Error::system("wait for the worker")(error)),
            readiness => Ok(readiness.is_ready()),
        };

        let mut locked = shared.lock_last().held_by(context.waker());
        let (busy, news) = (locked.worker.get().map(Worker::progress), locked.news);
        drop(locked);
        let Some(busy) = busy else {
            // The worker was only lent, and has been taken back.
            self.shared = Weak::new();
            return Ok(false);
        };
        if std::mem::replace(&mut self.news, news) != news || busy {
            self.backoff.reset();
        }
        if self.backoff.may_poll() {
            return Ok(false);
        }

        // Clears stale readiness. `arm` deals with whatever caused it.
        is_readable(context)?;
        let mut locked = shared.lock_last();
        locked.driver.0 = Some(context.waker().clone());
        // A blocked thread takes over, since it may be the one that should run this task.
        if locked.sleepers.is_empty() {
            if !locked.worker.get().map_or(Ok(false), Worker::arm)? {
                return Ok(false);
            }
            locked.armed = Some(context.waker().clone());
            drop(locked);
            if is_readable(context)? {
                return Ok(false);
            }
        }
        self.backoff.reset();
        Ok(true)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.upgrade() {
            shared.driven.store(false, Relaxed);
        }
    }
}
