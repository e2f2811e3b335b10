//! Sleeping in the host's own event loop, and waking a worker from another thread.
#![allow(unsafe_code)]

use std::{os::fd::BorrowedFd, task::Waker};

use super::Worker;
use crate::{
    engine::Engine,
    error::{Error, Result},
};

pub(super) const NO_DESCRIPTOR: Error =
    Error::Misuse("a simulated worker has no descriptor; block in `wait_until` or `block_on`");

impl Worker {
    /// A descriptor for the host's own `epoll` or `poll`, level- or edge-triggered. After
    /// [`arm`](Self::arm) has said true, it becomes readable when the worker needs a call.
    ///
    /// It is the same for the worker's whole life. Do not read from it. A simulated worker has none.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        if self.core.is_inherited() {
            return Err(Error::Forked);
        }
        let descriptor = self.core.read(Engine::descriptor).ok_or(NO_DESCRIPTOR)?;
        // SAFETY: it is open for as long as the engine lives.
        Ok(unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Prepares to sleep on [`event_fd`](Self::event_fd), and says whether the caller may.
    ///
    /// It says false if anything has happened since its last call, even inside some other call. So
    /// this loop misses nothing: no message, room in a ring, new peer, death, timer or
    /// [`waker`](Self::waker). Any further call on the worker ends the arming.
    ///
    /// ```
    /// use rustix::event::{PollFd, PollFlags, poll};
    /// # let context = nearwire::Context::new()?;
    /// # let mut worker = context.worker()?;
    /// # let address = worker.address();
    /// # let sender = std::thread::spawn(move || {
    /// #     let mut worker = context.worker()?;
    /// #     let peer = worker.connect(&address)?;
    /// #     worker.send(peer, 7, b"ping")
    /// # });
    /// let request = worker.start_recv(7, vec![0; 64]);
    /// loop {
    ///     worker.progress();
    ///     if worker.is_done(&request) {
    ///         break;
    ///     }
    ///     if worker.arm()? {
    ///         poll(&mut [PollFd::new(&worker.event_fd()?, PollFlags::IN)], None)?;
    ///     }
    /// }
    /// # assert_eq!(worker.wait(request)?.0.len, 4);
    /// # sender.join().unwrap()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn arm(&mut self) -> Result<bool> {
        self.event_fd()?;
        let (armed, news) = self.drive(|engine| (engine.arm(), engine.news()))?;
        // A handler may have run since.
        Ok(armed.map_err(Error::system("set a timer"))? && self.core.lock().news() == news)
    }

    /// Has a signal or a [`waker`](Self::waker) end any blocking call, with [`Error::Woken`]. A signal does so if its
    /// handler runs on this thread while that sleeps.
    ///
    /// A wait for a message simply returns, and [`wait_until`](Self::wait_until) says false. An operation, or a request
    /// that is waited for, is cancelled first, and goes on if it is too late for that; a second interruption then
    /// [aborts](Self::abort) its endpoint. A [`close`](Self::close) becomes an abort at once.
    pub fn set_interruptible(&mut self, is_on: bool) {
        self.core.lock().set_interruptible(is_on);
    }

    /// Lets any thread end this worker's sleep, or its next one:
    /// [`wait_until`](Self::wait_until) asks its condition again, [`arm`](Self::arm) says false, or
    /// an armed descriptor becomes readable. Other blocking calls go on waiting, unless the worker is
    /// [interruptible](Self::set_interruptible).
    ///
    /// It may outlive the worker.
    pub fn waker(&mut self) -> Result<Waker> {
        let wakeup = self.core.run(|engine| engine.wakeup())?;
        Ok(wakeup.map_err(Error::system("make a waker"))?.into())
    }
}
