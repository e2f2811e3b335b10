//! Slots for the frames that have been sent, and may have to be sent again. All peers share them.

use std::{io, sync::Arc, time::Duration};

use memmap2::MmapMut;

use crate::rdma::{
    nic::{FRAME_OFFSET, Nic, SLOT, Span},
    registry::{Access, Pinned},
};

/// Slabs double from the first to the largest. The pool grows, so that a peer that does not answer
/// cannot hold the slots that others need.
const FIRST_SLAB: usize = 2;
const LARGEST_SLAB: usize = 128;
const MOST_SLOTS: usize = 8192;
/// Registering is slow, so after a refusal it is not tried again for this long.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    slab: u16,
    index: u16,
}

#[derive(Debug)]
struct Slab {
    pinned: Arc<Pinned>,
    memory: MmapMut,
}

#[derive(Debug, Default)]
pub(super) struct Pool {
    slabs: Vec<Slab>,
    free: Vec<Slot>,
    count: usize,
    paused_until: Duration,
}

impl Pool {
    /// Makes sure that there are some slots, free or not.
    pub(super) fn ensure_slots(&mut self, nic: &dyn Nic) -> io::Result<()> {
        if self.count == 0 { self.grow(nic) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<Slot> {
        self.free.pop()
    }

    #[cold]
    pub(super) fn take_or_grow(&mut self, nic: &dyn Nic) -> Option<Slot> {
        let may_grow =
            self.free.is_empty() && self.count < MOST_SLOTS && nic.now() >= self.paused_until;
        if may_grow && self.grow(nic).is_err() {
            self.paused_until = nic.now() + PAUSE;
        }
        self.take()
    }

    #[inline]
    pub(super) fn give(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    #[inline]
    pub(super) fn frame_mut(&mut self, slot: Slot, len: usize) -> &mut [u8] {
        let start = usize::from(slot.index) * SLOT;
        &mut self.slabs[usize::from(slot.slab)].memory[start..start + SLOT][FRAME_OFFSET..][..len]
    }

    #[inline]
    pub(super) fn span(&self, slot: Slot, len: usize, rail: u8) -> Span {
        let Slab { pinned, memory } = &self.slabs[usize::from(slot.slab)];
        let start = memory.as_ptr().expose_provenance() + usize::from(slot.index) * SLOT;
        pinned.span(rail, start + FRAME_OFFSET, len)
    }

    fn grow(&mut self, nic: &dyn Nic) -> io::Result<()> {
        let count = self.count.clamp(FIRST_SLAB, LARGEST_SLAB);
        let memory = MmapMut::map_anon(count * SLOT)?;
        // Registered as writable, so that the kernel pins the pages that we go on to write.
        let pinned = nic.registry().pin(
            memory.as_ptr().expose_provenance(),
            memory.len(),
            Access::Target,
        )?;
        let slab = self.slabs.len() as u16;
        self.free.extend((0..count as u16).rev().map(|index| Slot { slab, index }));
        self.slabs.push(Slab { pinned, memory });
        self.count += count;
        Ok(())
    }
}
