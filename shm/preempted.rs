//! Whether other threads want this one's core.
#![allow(unsafe_code)]

/// How often the calling thread has lost its core, or yielded it, while it could have run on.
pub(crate) fn count() -> u64 {
    // SAFETY: the structure is all integers, and the kernel only fills it.
    unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nivcsw as u64
    }
}
