//! The queue through which GPU threads hand puts to a worker, as the host sees it.
//!
//! Its layout is `nearwire::layout::Queue` in `include/nearwire_device.cuh`. Positions count cells
//! and never repeat, so a record's mark, its position plus one, cannot be mistaken for an old one.
#![allow(unsafe_code)]

use std::{
    ops::DerefMut,
    ptr,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Release},
    },
};

use super::Order;
use crate::{engine::memory::RawSlice, protocol::rma::Update, shm::fork::Origin};

const CELL: usize = 256;
const CELLS: usize = 8192;
const RECORD_BYTES: usize = 32 << 10;
const MOST_SKEW: usize = 15;

const RELEASED: usize = 0;
const FAILURE: usize = 8;
const RECORDS: usize = 4096;
const RECORD: usize = 32;
const BYTES: usize = RECORDS + CELLS * RECORD;

/// Why a queue has stopped for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum Failure {
    /// Its list or its worker has been dropped.
    Closed = 1,
    Lost,
    Stale,
    Interrupted,
    Corrupt,
}

#[derive(derive_more::Debug)]
#[debug("Queue {{ failure: {:?}, .. }}", self.failure())]
pub(crate) struct Queue {
    bytes: *mut [u8],
    origin: Origin,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: the owner keeps the bytes, which are shared by design, and ordered by atomics.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    /// The length of one that carries no records, and only tells kernels of a failure.
    pub(crate) const BARE_LEN: usize = RECORDS;
    pub(crate) const LEN: usize = BYTES + CELLS * CELL + RECORD_BYTES + CELL;

    /// `memory` is zero, aligned to 16, and of one of the two lengths.
    pub(crate) fn new<M>(mut memory: M, origin: Origin) -> Self
    where
        M: stable_deref_trait::StableDeref<Target = [u8]> + DerefMut + Send + Sync + 'static,
    {
        assert!(matches!(memory.len(), Self::BARE_LEN | Self::LEN));
        assert!(memory.as_ptr().addr().is_multiple_of(16));
        Self { bytes: &raw mut *memory, origin, _owner: Box::new(memory) }
    }

    pub(crate) fn bytes(&self) -> *mut [u8] {
        self.bytes
    }

    /// The first failure stays.
    pub(crate) fn fail(&self, why: Failure) {
        // A forked child does not have the memory.
        if self.origin.is_ancestor() {
            return;
        }
        // Release: pairs with `failure`, and with the header's `has_failed`.
        _ = self.word(FAILURE).compare_exchange(0, why as u64, Release, Acquire);
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        let code = self.word(FAILURE).load(Acquire);
        (code != 0).then(|| Failure::from_repr(code as usize).unwrap_or(Failure::Corrupt))
    }

    /// Whether the worker has finished with every record that it could.
    pub(crate) fn is_drained(&self) -> bool {
        !self.has_record(self.word(RELEASED).load(Acquire))
    }

    /// Gives back the cells before `position`.
    pub(super) fn release(&self, position: u64) {
        // Release: pairs with the header's `reserve`, which then overwrites them, and its `test`.
        self.word(RELEASED).store(position, Release);
    }

    pub(super) fn has_record(&self, position: u64) -> bool {
        let record = RECORDS + position as usize % CELLS * RECORD;
        // Acquire: pairs with the header's `publish`.
        self.bytes.len() == Self::LEN && self.word(record).load(Acquire) == position + 1
    }

    /// The orders in the record that [`has_record`](Self::has_record) has found, and its cells.
    /// `None` if it is nothing that the header writes.
    ///
    /// # Safety
    /// The queue, and these cells, are kept until the orders have ended.
    pub(super) unsafe fn record(&self, position: u64) -> Option<([Option<Order>; 2], u64)> {
        let cell = position as usize % CELLS;
        let field = |index: usize| self.word(RECORDS + cell * RECORD + 8 * index).load(Acquire);
        let (offset, value) = (field(1) as usize, field(2));
        let [kind, skew]: [u32; 2] = bytemuck::cast(field(3));
        let (len, skew) = (value as usize, skew as usize);
        let add = |value| Some(Order::signal(offset, Update::add(value)));
        match kind {
            0 if (1..=RECORD_BYTES).contains(&len) && skew <= MOST_SKEW => {
                let start = self.bytes.cast::<u8>().wrapping_add(BYTES + cell * CELL + skew);
                // SAFETY: the caller's promise.
                let bytes = unsafe { RawSlice::new(ptr::slice_from_raw_parts(start, len)) };
                let cells = (skew + len).div_ceil(CELL) as u64;
                Some(([Some(Order::put(offset, bytes, None)), None], cells))
            }
            1 => Some(([add(value), None], 1)),
            // A flush. The link's own would take the errors of other windows, and miss this one's
            // end. The signal follows every put, and the fetch follows the signal.
            2 => Some(([add(0), Some(Order::fetch(offset, Update::add(0)))], 1)),
            _ => None,
        }
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.bytes.len());
        // SAFETY: the word is inside and aligned, and lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.bytes.cast::<u8>().add(offset).cast()) }
    }
}
