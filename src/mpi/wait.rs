//! Waiting in a collective. Like an MPI library's own wait, it never sleeps, since that library could not wake it.

use std::{cell::RefCell, ffi::c_int};

use super::library::{Handle, Library};
use crate::{engine::Backoff, ucp::take_sign_of_work};

/// The MPI library gets a turn after this many of ours.
const POLLS_PER_TURN: u32 = 64;
/// The same once each of ours is a yield.
const YIELDS_PER_TURN: u32 = 8;
/// After a turn in which it had work, it gets this many in a row.
const BUSY_TURNS: u32 = 512;
/// Other peers' traffic must not hide that the awaited rank will never come.
const MOST_UNCHECKED: u32 = 1 << 16;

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
    polls_per_turn: u32,
    busy_turns: u32,
    /// Something has happened since the last pause.
    pub(super) has_news: bool,
}

impl<'a> Waiter<'a> {
    /// # Safety
    /// The communicator outlives this, and the caller has that `rank` in it.
    #[inline(always)]
    pub(super) unsafe fn new(mpi: &'a Library, comm: Handle, rank: usize) -> Self {
        Self {
            mpi,
            comm,
            rank,
            polls: 0,
            polls_per_turn: POLLS_PER_TURN,
            busy_turns: 0,
            has_news: true,
        }
    }

    /// Lets a moment pass, and the program's other requests go on. Says whether it is time to ask if the wait can end.
    pub(super) fn pause(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        let is_turn = self.busy_turns != 0 || self.polls.is_multiple_of(self.polls_per_turn);
        // A peer that accesses a window of ours waits for each answer, so serving it is no idling.
        let has_served = is_turn && self.give_turn();
        self.busy_turns = if has_served { BUSY_TURNS } else { self.busy_turns.saturating_sub(1) };
        let pause = |backoff: &mut Backoff| {
            if std::mem::take(&mut self.has_news) || has_served {
                backoff.reset();
                return false;
            }
            !backoff.pause()
        };
        let is_late = BACKOFF.with_borrow_mut(pause);
        self.polls_per_turn = if is_late { YIELDS_PER_TURN } else { POLLS_PER_TURN };
        if is_late {
            std::thread::yield_now();
        }
        is_late || self.polls.is_multiple_of(MOST_UNCHECKED)
    }

    /// Has the MPI library make progress. Says whether our libucp, if it uses that, has had something to do.
    fn give_turn(&mut self) -> bool {
        take_sign_of_work();
        match self.mpi.opal_progress {
            // SAFETY: Open MPI polls so in any wait.
            Some(progress) => unsafe { progress() },
            None => self.probe(),
        }
        take_sign_of_work()
    }

    /// A probe that finds a message need not make progress, so this asks for one that is unlikely to be there.
    fn probe(&self) {
        let (rank, tag) = (self.rank as c_int, (self.polls / POLLS_PER_TURN) as c_int & 0x7fff);
        let mut status = [0_u64; 8];
        // SAFETY: the promise that was made to `new`, and no library's status is longer.
        unsafe { (self.mpi.Iprobe)(rank, tag, self.comm, &mut 0, status.as_mut_ptr().cast()) };
    }
}
