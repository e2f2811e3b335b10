//! Waiting in a collective. Like an MPI library's own wait, it never sleeps, since that library could not wake it.

use std::{cell::RefCell, ffi::c_int};

use super::library::{Handle, Library};
use crate::engine::Backoff;

/// The MPI library gets a turn after this many of ours.
const POLLS_PER_TURN: u32 = 64;

thread_local! {
    /// It remembers from one wait to the next whether other ranks want this CPU.
    static BACKOFF: RefCell<Backoff> = RefCell::default();
}

/// Where a collective waits.
#[derive(Clone, Copy)]
pub(super) struct Waiter<'a> {
    mpi: &'a Library,
    comm: Handle,
    rank: usize,
    polls: u32,
    /// Something has happened since the last pause.
    pub(super) has_news: bool,
}

impl<'a> Waiter<'a> {
    /// # Safety
    /// The communicator outlives this, and the caller has that `rank` in it.
    #[inline(always)]
    pub(super) unsafe fn new(mpi: &'a Library, comm: Handle, rank: usize) -> Self {
        Self { mpi, comm, rank, polls: 0, has_news: true }
    }

    /// Lets a moment pass, and the program's other requests go on. Says whether it has long had no news.
    pub(super) fn pause(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_TURN) {
            // A probe that finds a message need not make progress, so it asks for one that is unlikely to be there.
            let (tag, mut status) = ((self.polls / POLLS_PER_TURN) as c_int & 0x7fff, [0_u64; 8]);
            // SAFETY: the promise that was made to `new`, and no library's status is longer.
            unsafe {
                (self.mpi.Iprobe)(
                    self.rank as c_int,
                    tag,
                    self.comm,
                    &mut 0,
                    status.as_mut_ptr().cast(),
                )
            };
        }
        let pause = |backoff: &mut Backoff| {
            if std::mem::take(&mut self.has_news) {
                backoff.reset();
                return false;
            }
            !backoff.pause()
        };
        let is_late = BACKOFF.with_borrow_mut(pause);
        if is_late {
            std::thread::yield_now();
        }
        is_late
    }
}
