//! An eventually fair mutex.
//!
//! A plain mutex lets a thread that takes it in a loop keep it from all others. A queue makes every
//! hand-over wait for the scheduler once threads outnumber cores. So threads race for this one, and
//! join the queue only after `STARVATION`. An unlock hands it straight to the first in the queue.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use crossbeam_utils::{Backoff, CachePadded};
use parking_lot::{FairMutex, FairMutexGuard};

use crate::shm::fork::Origin;

const STARVATION: Duration = Duration::from_micros(200);
/// Pauses for which a poller lets others go first: some microseconds in all.
const DEFERRALS: u32 = 10;

/// Every atomic here is relaxed: they only decide who tries, and the mutex orders the value.
pub(super) struct FairLock<T> {
    value: FairMutex<T>,
    /// The thread that holds it, or 0.
    holder: AtomicUsize,
    waiting: CachePadded<AtomicUsize>,
    origin: Origin,
}

#[derive(derive_more::Deref, derive_more::DerefMut)]
pub(super) struct Guard<'a, T> {
    #[deref(forward)]
    #[deref_mut(forward)]
    value: FairMutexGuard<'a, T>,
    holder: &'a AtomicUsize,
}

impl<T> FairLock<T> {
    pub(super) fn new(value: T) -> io::Result<Self> {
        let (holder, waiting) = Default::default();
        Ok(Self { value: FairMutex::new(value), holder, waiting, origin: Origin::here()? })
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, T> {
        self.lock_pausing(Backoff::snooze)
    }

    #[inline]
    fn lock_pausing(&self, pause: fn(&Backoff)) -> Guard<'_, T> {
        let value = self.value.try_lock().unwrap_or_else(|| self.contend(pause));
        self.holder.store(this_thread(), Relaxed);
        Guard { value, holder: &self.holder }
    }

    /// False if this thread holds it, or if it was copied by a fork, perhaps while another did.
    pub(super) fn can_lock(&self) -> bool {
        self.holder.load(Relaxed) != this_thread() && !self.origin.is_ancestor()
    }

    /// For a thread that polls: those that wait go first, unless they never stop coming. It never yields, since on a
    /// crowded core each yield would cost it a time slice, and all the others depend on it.
    pub(super) fn lock_last(&self) -> Guard<'_, T> {
        let backoff = Backoff::new();
        (0..DEFERRALS).take_while(|_| self.waiting.load(Relaxed) != 0).for_each(|_| backoff.spin());
        self.lock_pausing(Backoff::spin)
    }

    #[cold]
    fn contend(&self, pause: fn(&Backoff)) -> FairMutexGuard<'_, T> {
        assert!(
            self.holder.load(Relaxed) != this_thread(),
            "a SharedWorker was used inside one of its own calls; use the closure's worker, or \
             in a handler, the message's `worker` or `reply`"
        );
        assert!(!self.origin.is_ancestor(), "a SharedWorker was in use when its process forked");
        let (backoff, start) = (Backoff::new(), Instant::now());
        self.waiting.fetch_add(1, Relaxed);
        let value = loop {
            pause(&backoff);
            if let Some(value) = self.value.try_lock() {
                break value;
            }
            if start.elapsed() >= STARVATION {
                break self.value.lock();
            }
        };
        self.waiting.fetch_sub(1, Relaxed);
        value
    }
}

#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.holder.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, sync::mpsc, thread};

    use super::*;

    #[test]
    fn a_thread_that_has_waited_long_goes_before_one_that_comes_straight_back() {
        let lock = FairLock::new(0).unwrap();
        for round in 1..=20 {
            thread::scope(|threads| {
                let held = lock.lock();
                let ((tell, told), lock) = (mpsc::channel(), &lock);
                threads.spawn(move || {
                    tell.send(rustix::thread::gettid().as_raw_nonzero()).unwrap();
                    *lock.lock() += 1;
                });
                // Once it waits for the lock, it sleeps only in the queue.
                let stat = format!("/proc/self/task/{}/stat", told.recv().unwrap());
                while lock.waiting.load(Relaxed) == 0
                    || !fs::read_to_string(&stat).unwrap().contains(") S ")
                {
                    thread::yield_now();
                }
                drop(held);
                // Until it has waited as long itself, it cannot have the lock.
                if let Some(value) = lock.value.try_lock() {
                    assert_eq!(*value, round);
                }
            });
        }
    }
}
