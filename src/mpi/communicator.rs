//! What runs one communicator's collectives.

use std::{
    cell::{Cell, OnceCell, RefCell},
    ffi::c_int,
    pin::pin,
    task::Poll,
};

use super::{
    library::{Handle, Library, Outcome},
    local::Local,
    process::{PROCESS, fail},
    wait::Waiter,
};
use crate::{
    Error, Group,
    collective::{Collective, Kernel, Result, perform},
    engine::Cue,
};

/// How many calls there have been of each function, in the order of the table.
pub(super) type Counts = [Cell<u64>; 14];

/// It outlives the MPI library's communicator, and may then serve another of the same ranks.
pub(super) struct Communicator {
    /// The same on all its ranks, and never 0.
    pub(super) serial: c_int,
    /// In `MPI_COMM_WORLD`.
    pub(super) ranks: Vec<c_int>,
    pub(super) group: Group,
    /// If the ranks are on one host.
    pub(super) local: Option<RefCell<Local>>,
    /// Why it can run no more calls.
    pub(super) failure: OnceCell<Error>,
    pub(super) runs: Counts,
    /// Of the last reduction, with its predefined datatype and operation.
    pub(super) last_kernel: Cell<([Handle; 2], Kernel<'static>)>,
}

// SAFETY: its kernel is one of ours, which have no state.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Returns once this rank's part is done. The program's other requests go on meanwhile.
    ///
    /// # Safety
    /// MPI's terms, and this serves `comm`.
    #[inline(always)]
    pub(super) unsafe fn run(
        &self,
        mpi: &Library,
        comm: Handle,
        collective: &Collective,
    ) -> Outcome {
        // SAFETY: the caller's promise.
        let waiter = unsafe { Waiter::new(mpi, comm, self.group.rank()) };
        let result = match (self.failure.get(), &self.local) {
            (Some(error), _) => return Err(fail(mpi, comm, error)),
            (None, Some(local)) => local.borrow_mut().run(&self.group, collective, waiter),
            // SAFETY: MPI allows one collective at a time on a communicator.
            (None, None) => unsafe { self.run_with_messages(collective, waiter) },
        };
        result.map_err(|error| fail(mpi, comm, self.failure.get_or_init(|| *error)))
    }

    /// # Safety
    /// No other call of the group is under way.
    #[inline(never)]
    unsafe fn run_with_messages(&self, collective: &Collective, mut waiter: Waiter) -> Result<()> {
        // SAFETY: the caller's promise. It is resumed to its end, since a panic aborts.
        let mut task = pin!(unsafe { perform(&self.group, collective) });
        let mut turn = PROCESS.lock().enter(|engine| engine.resume(task.as_mut(), Cue::News));
        loop {
            if let Poll::Ready(result) = turn.ok_or_else(|| Box::new(Error::Forked))? {
                return result;
            }
            let cue = if waiter.pause() { Cue::Idle } else { Cue::News };
            turn = PROCESS.lock().enter(|engine| {
                let (news, _) = (engine.news(), engine.poll(false));
                let turn = engine.resume(task.as_mut(), cue);
                waiter.has_news = engine.news() != news;
                turn
            });
        }
    }
}
