//! What a worker keeps from one collective to the next.

use rustc_hash::FxHashMap;

use super::Buffer;
use crate::{engine::Batch, error::Error, rdma::registry::Registration};

#[derive(Debug, Default)]
pub(crate) struct Collectives {
    /// How many calls each group has made, by its id.
    pub(crate) calls: FxHashMap<u64, u32>,
    pub(crate) endings: FxHashMap<u64, Ending>,
    pub(crate) scratch: Vec<Buffer>,
    /// The current call's.
    pub(crate) transfers: Batch,
    /// The current call's buffers, as far as they are registered for it.
    pub(crate) registrations: Vec<Registration>,
}

/// Why a group fails, from one of its calls on.
#[derive(Debug)]
pub(crate) struct Ending {
    pub(crate) call: u32,
    pub(crate) error: Error,
    /// This rank has come to that call, and has told the others.
    pub(crate) is_told: bool,
}
