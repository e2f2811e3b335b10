//! Shows peers, with no system call, that a worker's pid still names the process that made it.
//!
//! One of its threads holds a robust lock in the doorbell's page. The kernel marks that when the thread ends, which comes
//! before the pid is freed, and before an `exec` replaces the memory.
#![allow(unsafe_code)]

use std::{io, marker::PhantomData, os::fd::BorrowedFd};

use libc::pthread_mutex_t;

use super::{LINE, doorbell::LIFE_LOCK, gate::initialise_robust, segment::Segment};

/// What one thread may hold. The kernel marks no more than 2,048 robust locks.
pub(crate) const MOST_HELD: usize = 1024;

#[derive(Debug)]
pub(crate) struct LifeLock(Segment);

/// It stays on its thread, whose list of robust locks leads through the mapping.
#[derive(Debug)]
pub(crate) struct HeldLife(LifeLock, PhantomData<*mut ()>);

impl LifeLock {
    /// For a worker's own doorbell, once.
    pub(crate) fn map(doorbell: BorrowedFd<'_>) -> io::Result<Self> {
        Segment::map(doorbell, 0, LIFE_LOCK + LINE).map(Self)
    }

    /// `None` unless the kernel is sure to mark it.
    pub(crate) fn hold(self) -> Option<HeldLife> {
        let (mut list, mut len) = (0usize, 0usize);
        // SAFETY: the first call writes two words. The line is zero, aligned and mapped, and nobody else takes the lock.
        let is_held = unsafe {
            // A sandbox or an emulator may keep no list. Peers read the lock's first word, as glibc lays it out.
            libc::syscall(libc::SYS_get_robust_list, 0, &raw mut list, &raw mut len) == 0
                && list != 0
                && cfg!(target_env = "gnu")
                && initialise_robust(self.raw())
                && libc::pthread_mutex_trylock(self.raw()) == 0
        };
        is_held.then(|| HeldLife(self, PhantomData))
    }

    fn raw(&self) -> *mut pthread_mutex_t {
        self.0.at(LIFE_LOCK, size_of::<pthread_mutex_t>()).cast()
    }
}

impl Drop for HeldLife {
    fn drop(&mut self) {
        // SAFETY: this thread holds the lock, which is unmapped only afterwards.
        unsafe { libc::pthread_mutex_unlock(self.0.raw()) };
    }
}

#[cfg(test)]
mod tests {
    use std::{mem::ManuallyDrop, os::fd::AsFd, thread};

    use super::*;
    use crate::shm::doorbell::Doorbell;

    #[test]
    fn life_shows_until_the_lock_is_dropped_or_its_thread_ends() {
        for is_dropped in [true, false] {
            let file = Doorbell::create().unwrap();
            let (peer, lock) =
                (Doorbell::attach(file.as_fd()).unwrap(), LifeLock::map(file.as_fd()).unwrap());
            assert!(!peer.shows_life());
            let hold = move || {
                let held = ManuallyDrop::new(lock.hold());
                assert!(peer.shows_life());
                is_dropped.then(|| ManuallyDrop::into_inner(held));
                peer
            };
            assert!(!thread::spawn(hold).join().unwrap().shows_life());
        }
    }
}
