//! The worker of a shared handle, which is its own or is lent to it.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, DerefMut},
    ptr::NonNull,
    task::Wake,
};

use super::SharedWorker;
use crate::{api::Worker, error::Result};

#[derive(Default)]
pub(super) struct Slot(Option<Holding>);

enum Holding {
    Owned(Box<Worker>),
    /// Borrowed mutably, until `Loan` takes it back.
    Lent(NonNull<Worker>),
}

// SAFETY: it is a `Worker` or stands for a `&mut Worker`, and `Worker` is `Send`.
unsafe impl Send for Holding where Worker: Send {}

const LOAN_ENDED: &str =
    "a SharedWorker was used after its `share` had returned; use `into_shared`";

impl Slot {
    #[inline]
    pub(super) fn get(&mut self) -> Option<&mut Worker> {
        Some(match self.0.as_mut()? {
            Holding::Owned(worker) => worker,
            // SAFETY: the borrow lasts while the slot holds it, and this is its only user.
            Holding::Lent(worker) => unsafe { worker.as_mut() },
        })
    }
}

impl Deref for Slot {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        match self.0.as_ref().expect(LOAN_ENDED) {
            Holding::Owned(worker) => worker,
            // SAFETY: as in `get`.
            Holding::Lent(worker) => unsafe { worker.as_ref() },
        }
    }
}

impl DerefMut for Slot {
    #[inline]
    fn deref_mut(&mut self) -> &mut Worker {
        self.get().expect(LOAN_ENDED)
    }
}

/// Takes the worker back from all handles, on return and on unwind.
struct Loan(SharedWorker);

impl Drop for Loan {
    fn drop(&mut self) {
        let mut locked = self.0.lock();
        locked.worker.0 = None;
        // Blocked threads would otherwise sleep for ever. Once awake, they find the worker gone.
        locked.sleepers.iter().for_each(|sleeper| sleeper.parker.wake_by_ref());
    }
}

impl Worker {
    /// Makes this worker usable from many threads, and with futures.
    pub fn into_shared(self) -> Result<SharedWorker> {
        SharedWorker::new(Slot(Some(Holding::Owned(Box::new(self)))))
    }

    /// The same while `body` runs, for a worker that is only borrowed, as a [`Job`](crate::Job)'s is.
    ///
    /// # Panics
    /// A handle or a future that outlives `body` is safe to drop, but panics if it is used.
    pub fn share<R>(&mut self, body: impl FnOnce(&SharedWorker) -> R) -> Result<R> {
        let loan = Loan(SharedWorker::new(Slot(Some(Holding::Lent(self.into()))))?);
        Ok(body(&loan.0))
    }
}
