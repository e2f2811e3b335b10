//! The thread that moves the kernel's events into the journal.
//!
//! A thread in `munmap` waits for it, and may hold any lock meanwhile, even malloc's. So once it has
//! started, the monitor takes no lock, and neither allocates nor frees.
//!
//! It runs until the process ends. Mappings stay registered for as long as any forked child has the
//! descriptor, and with no reader their `munmap` would never return.
#![allow(unsafe_code)]

use std::{
    io,
    mem::MaybeUninit,
    ops::Range,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::{
    journal::Journal,
    userfaultfd::{Probe, Userfaultfd},
};
use crate::shm::signals::with_signals_blocked;

const STARTING: i32 = -1;
/// How often a probe is repeated while other threads have events pending.
const MOST_PROBES: usize = 32;
/// The pauses that only yield. Later ones sleep, in case the monitor has a lower priority.
const YIELDS: usize = 16;
const SLEEP: Duration = Duration::from_micros(20);

#[derive(Debug)]
pub(super) struct Monitor {
    pub(super) journal: Journal,
    file: Userfaultfd,
    /// [`STARTING`], and then zero or an error number. Relaxed: it guards no other memory.
    status: AtomicI32,
}

impl Monitor {
    /// One with no thread yet.
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { journal: Journal::new(), file: Userfaultfd::open()?, status: STARTING.into() })
    }

    pub(super) fn start() -> io::Result<&'static Self> {
        let this = &*Box::leak(Box::new(Self::new()?));
        stay_loaded();
        let thread = thread::Builder::new().name("nearwire-unmaps".into());
        with_signals_blocked(|| thread.spawn(|| this.run()))?;
        // A new thread allocates, so nothing may be registered until it has got past that.
        let mut pause = backoff();
        loop {
            match this.status.load(Relaxed) {
                STARTING => pause(),
                0 => return Ok(this),
                errno => return Err(io::Error::from_raw_os_error(errno)),
            }
        }
    }

    fn run(&self) {
        // SAFETY: the loop below uses no other descriptor.
        if let Err(error) = unsafe { self.file.isolate_thread() } {
            return self.status.store(error.raw_os_error().unwrap_or(libc::EIO), Relaxed);
        }
        self.status.store(0, Relaxed);
        loop {
            self.record_next();
        }
    }

    pub(super) fn record_next(&self) {
        self.file.wait();
        self.journal.record(|| self.file.read());
    }

    /// Has a whole mapping reported from now on.
    pub(super) fn watch(&self, mapping: &Range<usize>) -> io::Result<()> {
        self.file.register(mapping)
    }

    /// If the answer is [`Probe::Watched`], the journal has every event of these pages so far.
    ///
    /// The kernel reports an unmapping only after it, when another thread may have mapped the address
    /// again. But it counts the event as pending from before, so the probe waits for it.
    pub(super) fn probe(&self, pages: &Range<usize>) -> Probe {
        let mut pause = backoff();
        for _ in 0..MOST_PROBES {
            match self.file.probe(pages) {
                Probe::EventPending => pause(),
                answer => {
                    self.journal.await_record(pause);
                    return answer;
                }
            }
        }
        Probe::EventPending
    }
}

/// Lets the monitor run, which often shares the caller's core.
fn backoff() -> impl FnMut() {
    let mut pauses = 0;
    move || {
        pauses += 1;
        if pauses <= YIELDS { thread::yield_now() } else { thread::sleep(SLEEP) }
    }
}

/// Keeps `dlclose` from unmapping the monitor's code. libfabric closes its providers.
fn stay_loaded() {
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills the struct if it succeeds. With `RTLD_NOLOAD`, no code is loaded or run.
    unsafe {
        if libc::dladdr(stay_loaded as *const _, found.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // It finds nothing if we are part of the program itself, which is never unloaded.
            libc::dlopen(found.assume_init().dli_fname, flags);
        }
    }
}
