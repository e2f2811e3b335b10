//! The table of operations: the only place where the engine turns a number into a user's buffer.
#![allow(unsafe_code)]

use std::{ops::Range, slice};

use crate::{
    protocol::{Arrival, Host, OpId, Outcome, PeerId},
    shm::copy::copy_slice,
};

/// An operation's buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loan {
    start: *mut u8,
    len: usize,
}

// SAFETY: `new` makes the caller vouch for the bytes, whichever thread drives the worker.
unsafe impl Send for Loan {}

impl Loan {
    /// # Safety
    /// The bytes stay valid until the operation that is given them has finished, or its engine has
    /// been dropped. Until then a send's are not written, and a receive's are writable, and are
    /// touched by nothing but receives.
    #[inline]
    pub(crate) unsafe fn new(bytes: *const [u8]) -> Self {
        Self { start: bytes.cast_mut().cast(), len: bytes.len() }
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn start(self) -> *mut u8 {
        self.start
    }

    /// For a send that has not finished.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: by `new`, the bytes are valid and unchanging.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

/// Names one operation for good: the slot is reused, but not with this generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Handle {
    pub(super) id: OpId,
    generation: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Send { to: PeerId, message: Arrival },
    Receive { from: Option<PeerId> },
}

/// All that there is to say of a finished operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Completion {
    pub(crate) role: Role,
    pub(crate) outcome: Outcome,
    pub(crate) capacity: usize,
}

#[derive(Debug)]
struct Operation {
    loan: Loan,
    role: Role,
    outcome: Option<Outcome>,
    generation: u64,
    /// Nobody will collect it, so it goes to the completion queue.
    queued: bool,
}

#[derive(Debug, Default)]
pub(super) struct Operations {
    slots: Vec<Operation>,
    free: Vec<OpId>,
    completions: Vec<Handle>,
    /// How many have ever finished.
    finished: u64,
}

impl Operations {
    #[inline]
    pub(super) fn start(&mut self, loan: Loan, role: Role) -> Handle {
        let mut operation = Operation { loan, role, outcome: None, generation: 0, queued: false };
        let Some(id) = self.free.pop() else {
            self.slots.push(operation);
            return Handle { id: OpId(self.slots.len() as u32 - 1), generation: 0 };
        };
        let slot = &mut self.slots[id.index()];
        operation.generation = slot.generation;
        *slot = operation;
        Handle { id, generation: slot.generation }
    }

    #[inline]
    pub(super) fn handle(&self, id: OpId) -> Handle {
        Handle { id, generation: self.slots[id.index()].generation }
    }

    /// `None` once the operation has finished.
    #[inline]
    pub(super) fn pending(&self, handle: Handle) -> Option<(Loan, Role)> {
        let slot = self.slots.get(handle.id.index())?;
        (slot.generation == handle.generation && slot.outcome.is_none())
            .then_some((slot.loan, slot.role))
    }

    /// Whether the operation has yet to be collected.
    #[inline]
    pub(super) fn holds(&self, handle: Handle) -> bool {
        self.slots.get(handle.id.index()).is_some_and(|slot| slot.generation == handle.generation)
    }

    pub(super) fn all_pending(&self) -> Vec<Handle> {
        let handles = (0..self.slots.len() as u32).map(|id| self.handle(OpId(id)));
        handles.filter(|&handle| self.pending(handle).is_some()).collect()
    }

    /// Frees a finished operation. `None` if it is unfinished, or was collected before.
    #[inline]
    pub(super) fn collect(&mut self, handle: Handle) -> Option<Completion> {
        let slot = self
            .slots
            .get_mut(handle.id.index())
            .filter(|slot| slot.generation == handle.generation)?;
        let completion =
            Completion { role: slot.role, outcome: slot.outcome?, capacity: slot.loan.len };
        slot.generation += 1;
        self.free.push(handle.id);
        Some(completion)
    }

    /// Has the operation put in the completion queue when it finishes.
    pub(super) fn enqueue(&mut self, handle: Handle) {
        match self.pending(handle) {
            Some(_) => self.slots[handle.id.index()].queued = true,
            None => self.completions.push(handle),
        }
    }

    #[inline]
    pub(super) fn next_completed(&mut self) -> Option<Handle> {
        self.completions.pop()
    }

    #[inline]
    pub(super) fn finished(&self) -> u64 {
        self.finished
    }

    /// The buffer of an operation that the protocol or a transfer still holds.
    #[inline]
    pub(super) fn loan(&self, id: OpId) -> &Loan {
        let slot = &self.slots[id.index()];
        assert!(slot.outcome.is_none());
        &slot.loan
    }

    #[inline]
    pub(super) fn read(&self, id: OpId, range: Range<usize>) -> &[u8] {
        &self.loan(id).bytes()[range]
    }
}

impl Host for Operations {
    #[inline(always)]
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        let loan = self.loan(op);
        assert!(offset <= loan.len && bytes.len() <= loan.len - offset);
        // SAFETY: the range is inside an unfinished receive's buffer, which `Loan::new` vouches for.
        copy_slice(bytes, unsafe {
            slice::from_raw_parts_mut(loan.start.add(offset), bytes.len())
        });
    }

    #[inline(always)]
    fn finish(&mut self, op: OpId, outcome: Outcome) {
        let slot = &mut self.slots[op.index()];
        debug_assert_eq!(slot.outcome, None);
        slot.outcome = Some(outcome);
        self.finished += 1;
        if slot.queued {
            self.completions.push(Handle { id: op, generation: slot.generation });
        }
    }
}
