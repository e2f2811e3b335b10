//! Sockets that a forked child does not keep. If it did, a killed parent's connections would stay open.

use std::{
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{
        Once,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use crate::shm::fork::Origin;

/// A bit for each descriptor, up to the kernel's usual ceiling. A lock could be held across the fork.
///
/// Relaxed throughout: a bit is set only while its descriptor is open, and the system calls around it order that.
static OPEN: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// How many of its words have been used.
static WORDS: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
pub(crate) struct Descriptor {
    fd: ManuallyDrop<OwnedFd>,
    origin: Origin,
}

impl Descriptor {
    pub(super) fn new(fd: OwnedFd, origin: Origin) -> Self {
        static INSTALLED: Once = Once::new();
        // SAFETY: the handler only closes descriptors. The C library forgets it if we are unloaded.
        INSTALLED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
        let number = fd.as_raw_fd() as usize;
        if let Some(word) = OPEN.get(number / 64) {
            WORDS.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self { fd: ManuallyDrop::new(fd), origin }
    }

    /// Whether this is a forked child, in which the number may be another file's by now.
    pub(super) fn is_inherited(&self) -> bool {
        self.origin.is_ancestor()
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let number = self.fd.as_raw_fd() as usize;
            OPEN.get(number / 64)
                .inspect(|word| _ = word.fetch_and(!(1 << (number % 64)), Relaxed));
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

extern "C" fn close_all() {
    for (at, word) in OPEN[..WORDS.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: its `Descriptor` is inherited now, and no worker works in a child.
            unsafe { libc::close(64 * at as i32 + bit) };
        }
    }
}
