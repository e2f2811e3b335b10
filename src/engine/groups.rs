//! What a worker keeps from one collective to the next, and what one must not take with it if it is dropped.

use rustc_hash::FxHashMap;

use super::{
    batch::Batch,
    buffer::{Allocator, Buffer},
};
use crate::{
    error::{Error, Result},
    rdma::registry::Registration,
};

/// Longer scratch is freed after its call.
const KEEP_SCRATCH: usize = 16 << 20;

/// A group goes by its id, and has one call under way at a time.
#[derive(Debug)]
pub(crate) struct Groups {
    pub(crate) allocator: Allocator,
    /// How many calls each has made.
    pub(crate) calls: FxHashMap<u64, u32>,
    pub(crate) endings: FxHashMap<u64, Ending>,
    /// An empty one, for its room.
    pub(crate) spare: Batch,
    /// The buffers that are registered for a group's call.
    pub(crate) registrations: Vec<(u64, Registration)>,
    /// Each with the group that is using it.
    scratch: Vec<(Option<u64>, Buffer)>,
}

/// Why a group fails, from one of its calls on.
#[derive(Debug)]
pub(crate) struct Ending {
    pub(crate) call: u32,
    pub(crate) error: Error,
    /// This rank has come to that call, and has told the others.
    pub(crate) is_told: bool,
}

impl Groups {
    pub(super) fn new(allocator: Allocator) -> Self {
        Self {
            allocator,
            calls: FxHashMap::default(),
            endings: FxHashMap::default(),
            spare: Batch::default(),
            registrations: Vec::new(),
            scratch: Vec::new(),
        }
    }

    /// Bytes of the shared heap with old contents. They stay where they are until the group's
    /// [`release`](Self::release).
    #[inline]
    pub(crate) fn scratch(&mut self, group: u64, len: usize) -> Result<*mut [u8]> {
        let fit = self.scratch.iter().position(|(user, it)| user.is_none() && it.len() >= len);
        let at = fit.map_or_else(|| self.add_scratch(len), Ok)?;
        let (user, buffer) = &mut self.scratch[at];
        *user = Some(group);
        Ok(&raw mut buffer[..len])
    }

    /// The new buffer takes the place of one that is too short, so there are no more than were ever in use.
    #[cold]
    fn add_scratch(&mut self, len: usize) -> Result<usize> {
        if let Some(at) = self.scratch.iter().position(|(user, _)| user.is_none()) {
            self.scratch.remove(at);
        }
        self.scratch.push((None, self.allocator.allocate(len)?));
        Ok(self.scratch.len() - 1)
    }

    /// For a call whose transfers have all ended.
    #[inline]
    pub(crate) fn release(&mut self, group: u64) {
        let mut is_long = false;
        for (user, buffer) in &mut self.scratch {
            is_long |= user.take_if(|user| *user == group).is_some() && buffer.len() > KEEP_SCRATCH;
        }
        if is_long || !self.registrations.is_empty() {
            self.registrations.retain(|(user, _)| *user != group);
            self.scratch.retain(|(user, buffer)| user.is_some() || buffer.len() <= KEEP_SCRATCH);
        }
    }
}
