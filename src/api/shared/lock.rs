//! An eventually fair mutex.
//!
//! A plain mutex lets a thread that takes it in a loop keep it from all others. A queue makes every
//! hand-over wait for the scheduler once threads outnumber cores. So threads race for this one, and
//! the rest stand back only once one has waited for `STARVATION`.

use std::{
    io,
    sync::{
        Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crossbeam_utils::{Backoff, CachePadded};

use crate::shm::fork::Origin;

const STARVATION: Duration = Duration::from_micros(200);

/// Every atomic here is relaxed: they only decide who tries, and the mutex orders the value.
pub(super) struct FairLock<T> {
    value: Mutex<T>,
    /// The thread that holds it, or 0.
    holder: AtomicUsize,
    waiters: CachePadded<Waiters>,
    origin: Origin,
}

#[derive(Default)]
struct Waiters {
    waiting: AtomicUsize,
    /// Those of them that have waited for too long.
    starving: AtomicUsize,
}

pub(super) struct Guard<'a, T> {
    pub(super) value: MutexGuard<'a, T>,
    holder: &'a AtomicUsize,
}

impl<T> FairLock<T> {
    pub(super) fn new(value: T) -> io::Result<Self> {
        let (holder, waiters) = Default::default();
        Ok(Self { value: Mutex::new(value), holder, waiters, origin: Origin::here()? })
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, T> {
        let value = self.try_lock().unwrap_or_else(|| self.contend());
        self.holder.store(this_thread(), Relaxed);
        Guard { value, holder: &self.holder }
    }

    /// For a thread that polls: those that wait go first, unless they never stop coming.
    pub(super) fn lock_last(&self) -> Guard<'_, T> {
        let backoff = Backoff::new();
        while self.waiters.waiting.load(Relaxed) != 0 && !backoff.is_completed() {
            backoff.snooze();
        }
        self.lock()
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        (self.waiters.starving.load(Relaxed) == 0).then_some(())?;
        match self.value.try_lock() {
            Ok(value) => Some(value),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[cold]
    fn contend(&self) -> MutexGuard<'_, T> {
        assert!(
            self.holder.load(Relaxed) != this_thread(),
            "a SharedWorker was used inside one of its own calls; use the closure's worker, or \
             in a handler, the message's `worker` or `reply`"
        );
        assert!(!self.origin.is_ancestor(), "a SharedWorker was in use when its process forked");
        let Waiters { waiting, starving } = &*self.waiters;
        let (backoff, start) = (Backoff::new(), Instant::now());
        waiting.fetch_add(1, Relaxed);
        let value = loop {
            backoff.snooze();
            if self.holder.load(Relaxed) == 0
                && let Some(value) = self.try_lock()
            {
                break value;
            }
            if start.elapsed() >= STARVATION {
                starving.fetch_add(1, Relaxed);
                let value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
                starving.fetch_sub(1, Relaxed);
                break value;
            }
        };
        waiting.fetch_sub(1, Relaxed);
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
    use std::thread;

    use super::*;

    #[test]
    fn a_thread_that_has_waited_long_goes_before_one_that_comes_straight_back() {
        let lock = FairLock::new(0).unwrap();
        for round in 1..=20 {
            thread::scope(|threads| {
                let held = lock.lock();
                threads.spawn(|| *lock.lock().value += 1);
                while lock.waiters.starving.load(Relaxed) == 0 {
                    thread::yield_now();
                }
                drop(held);
                // Until it has waited as long itself, it cannot have the lock.
                if let Some(value) = lock.try_lock() {
                    assert_eq!(*value, round);
                }
            });
        }
    }
}
