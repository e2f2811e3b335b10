//! A peer's window, and what a caller wants done to it.

use super::{memory, pins::SLOT};
use crate::{
    engine::memory::RawSlice,
    error::WindowError,
    key::Layout,
    protocol::{
        PeerId,
        rma::{Action, Update},
    },
    shm::gate::{Gate, Seal},
};

/// A key, with all worked out that each access would need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remote {
    pub(crate) peer: PeerId,
    pub(crate) layout: Layout,
    pub(super) seal: Seal,
    /// Of the window, if it has one.
    pub(super) heap_offset: usize,
    /// How much of the owner's heap holds the gate and the window.
    pub(super) heap_end: usize,
    /// It may be mapped, and needs no pass.
    pub(super) is_plain: bool,
}

impl Remote {
    pub(crate) fn new(peer: PeerId, layout: Layout) -> Self {
        let window_end = layout.heap_offset.map_or(0, |offset| offset + layout.len);
        Self {
            peer,
            layout,
            seal: layout.seal(),
            heap_offset: layout.heap_offset.unwrap_or(0) as usize,
            heap_end: (window_end as usize).max(layout.gate.offset() as usize + Gate::LEN),
            is_plain: layout.heap_offset.is_some() && !layout.lent,
        }
    }

    /// For puts of `len` bytes in all. Their signal takes the lane anyway, and there it need not
    /// wait for short ones.
    pub(crate) fn before_signal(mut self, len: usize) -> Self {
        self.layout.rails = self.layout.rails.filter(|_| len > SLOT);
        self
    }

    #[inline(always)]
    pub(crate) fn check(&self, order: Order) -> Result<(), WindowError> {
        let Layout { address, len, .. } = self.layout;
        memory::check(address, len, order.offset as u64, order.action)?;
        let Some((offset, update)) = order.signal else { return Ok(()) };
        memory::check(address, len, offset as u64, Action::Signal(update))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    pub(super) offset: usize,
    /// A copy is of the whole buffer.
    pub(super) action: Action,
    pub(super) buffer: RawSlice,
    pub(super) signal: Option<(usize, Update)>,
}

impl Order {
    #[inline(always)]
    pub(crate) fn put(offset: usize, buffer: RawSlice, signal: Option<(usize, Update)>) -> Self {
        Self { offset, action: Action::Put(buffer.len()), buffer, signal }
    }

    /// The buffer is on the terms of a receive's.
    #[inline(always)]
    pub(crate) fn get(offset: usize, buffer: RawSlice) -> Self {
        Self { offset, action: Action::Get(buffer.len()), buffer, signal: None }
    }

    #[inline(always)]
    pub(crate) fn atomic(offset: usize, update: Update) -> Self {
        Self { offset, action: Action::Atomic(update), buffer: RawSlice::EMPTY, signal: None }
    }

    /// An atomic that passes no earlier put.
    #[inline(always)]
    pub(crate) fn signal(offset: usize, update: Update) -> Self {
        Self { offset, action: Action::Signal(update), buffer: RawSlice::EMPTY, signal: None }
    }

    #[inline(always)]
    pub(crate) fn fetch(offset: usize, update: Update) -> Self {
        Self { offset, action: Action::Fetch(update), buffer: RawSlice::EMPTY, signal: None }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Each offset and its action, in order.
    pub(super) fn parts(self) -> impl Iterator<Item = (u64, Action)> {
        let signal = self.signal.map(|(offset, update)| (offset as u64, Action::Signal(update)));
        [(self.offset as u64, self.action)].into_iter().chain(signal)
    }
}
