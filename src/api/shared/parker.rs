//! How a thread that blocks on a shared worker sleeps, and is woken.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{
            AtomicU8,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
    task::Wake,
    thread::{self, Thread},
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

const RUNNING: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
const POLLING: u8 = 3;

pub(super) struct Parker {
    state: AtomicU8,
    thread: Thread,
    /// Ends a `poll`. The worker's own descriptor would not do, since any thread may empty that.
    event: Arc<OwnedFd>,
}

impl Parker {
    pub(super) fn new(event: &Arc<OwnedFd>) -> Arc<Self> {
        let (state, event) = (AtomicU8::new(RUNNING), Arc::clone(event));
        Arc::new(Self { state, thread: thread::current(), event })
    }

    pub(super) fn is_woken(&self) -> bool {
        // Relaxed: `take` does the acquiring.
        self.state.load(Relaxed) == WOKEN
    }

    /// Whether it has been woken since the last call.
    pub(super) fn take(&self) -> bool {
        // Acquire: pairs with the swap in `wake_by_ref`.
        self.is_woken() && self.state.swap(RUNNING, Acquire) == WOKEN
    }

    pub(super) fn park(&self, longest: Duration) {
        self.sleep(PARKED, || thread::park_timeout(longest));
    }

    /// Also ends when `descriptor` is readable. Only one thread at a time may do this.
    pub(super) fn poll(&self, descriptor: BorrowedFd<'_>, longest: Duration) {
        let timeout = Timespec::try_from(longest.min(Duration::from_secs(3600))).ok();
        self.sleep(POLLING, || {
            let mut both =
                [PollFd::new(&self.event, PollFlags::IN), PollFd::new(&descriptor, PollFlags::IN)];
            // A signal ends it early, and the caller comes back.
            if poll(&mut both, timeout.as_ref()).is_ok() && !both[0].revents().is_empty() {
                let _ = rustix::io::read(&self.event, &mut [0; 8]);
            }
        });
    }

    fn sleep(&self, how: u8, sleep: impl FnOnce()) {
        // Relaxed: updates of one word are seen in one order, and these publish nothing else.
        if self.state.compare_exchange(RUNNING, how, Relaxed, Relaxed).is_ok() {
            sleep();
            let _ = self.state.compare_exchange(how, RUNNING, Relaxed, Relaxed);
        }
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // AcqRel: pairs with the swap in `take`, and publishes whatever the wake-up is about.
        match self.state.swap(WOKEN, AcqRel) {
            PARKED => self.thread.unpark(),
            // It fails only if the count is full.
            POLLING => _ = rustix::io::write(&self.event, &1u64.to_ne_bytes()),
            _ => {}
        }
    }
}
