//! Keeps threads apart in a domain.
//!
//! Under `FI_THREAD_DOMAIN` the caller keeps its data calls apart, but any thread may make a control call
//! at any time. A data call then only sets one flag and reads another, as in Dekker's algorithm, and a
//! control call pays for both sides' fences. Otherwise every call takes the mutex.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{
        AtomicBool,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        compiler_fence,
    },
};

use crossbeam_utils::Backoff;

use crate::{log, shm::fence::Fences};

pub(super) struct DomainLock {
    /// A data call is running without the mutex.
    in_data_call: AtomicBool,
    /// Data calls must take the mutex. It is always set unless there are `fences`.
    is_contended: AtomicBool,
    fences: Option<Fences>,
    mutex: Mutex<()>,
}

pub(super) struct Guard<'a> {
    /// The flag that the call has set. It is cleared before the mutex is unlocked.
    flag: &'a AtomicBool,
    _held: Option<MutexGuard<'a, ()>>,
}

impl DomainLock {
    /// With `is_serialised`, no two threads make data calls at once.
    pub(super) fn new(is_serialised: bool) -> Self {
        let fences = is_serialised.then(Fences::register).filter(|fences| fences.has_heavy());
        let (in_data_call, is_contended) = (false.into(), fences.is_none().into());
        Self { in_data_call, is_contended, fences, mutex: Mutex::new(()) }
    }

    #[inline(always)]
    pub(super) fn for_data(&self) -> Guard<'_> {
        // Relaxed: the fence orders it before the load. That pairs with the heavy fence in `for_control`.
        self.in_data_call.store(true, Relaxed);
        compiler_fence(SeqCst);
        // Acquire: pairs with the release as a control call's guard is dropped.
        let held = self.is_contended.load(Acquire).then(|| self.queue());
        Guard { flag: &self.in_data_call, _held: held }
    }

    pub(super) fn for_control(&self) -> Guard<'_> {
        let Some(fences) = self.fences else { return self.for_data() };
        let held = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        // Relaxed: the heavy fence orders it, and pairs with the fence in `for_data`.
        self.is_contended.store(true, Relaxed);
        if !fences.heavy_here() {
            log::abort(
                "the kernel has begun to refuse membarrier; allow it, or use FI_THREAD_SAFE",
            );
        }
        let backoff = Backoff::new();
        // Acquire: pairs with the release as a data call's guard is dropped, or in `queue`.
        while self.in_data_call.load(Acquire) {
            backoff.snooze();
        }
        Guard { flag: &self.is_contended, _held: Some(held) }
    }

    #[inline(never)]
    fn queue(&self) -> MutexGuard<'_, ()> {
        // Release: pairs with the load in `for_control`, which may not have seen the last call end.
        self.in_data_call.store(false, Release);
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the other kind of call's load of this flag.
        self.flag.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::{hint::black_box, sync::atomic::AtomicU64, thread};

    use super::*;

    #[test]
    fn control_calls_and_data_calls_never_overlap() {
        const CONTROL_CALLS: u64 = 2000;
        for is_serialised in [true, false] {
            let (lock, count) = (DomainLock::new(is_serialised), AtomicU64::new(0));
            // Relaxed: only the lock is to order the two halves.
            let add = |_guard| count.store(black_box(count.load(Relaxed)) + 1, Relaxed);
            let control = || (0..CONTROL_CALLS).for_each(|_| add(lock.for_control()));
            let mut data_calls = 0;
            thread::scope(|threads| {
                let others = [threads.spawn(control), threads.spawn(control)];
                while !others.iter().all(|other| other.is_finished()) {
                    add(lock.for_data());
                    data_calls += 1;
                }
            });
            assert_eq!(count.load(Relaxed), data_calls + 2 * CONTROL_CALLS);
        }
    }
}
