//! The memory that one-sided operations register: windows, and room to stage copies in.

use std::{io, sync::Arc};

use memmap2::MmapMut;

use crate::rdma::registry::{Access, Keys, Pinned, Registry, memlock_limit};

/// The bytes of one staged transfer.
pub(super) const SLOT: usize = 8 << 10;
/// The first of these that can be registered is the number of slots.
const SLOT_COUNTS: [usize; 3] = [64, 8, 1];
/// Under a limit on locked memory, a window leaves this much to the lanes, or a quarter of it.
const HEADROOM: usize = 1 << 20;

/// Registered pages of our own.
#[derive(Debug)]
pub(super) struct Pages {
    pub(super) pinned: Arc<Pinned>,
    memory: MmapMut,
}

impl Pages {
    pub(super) fn new(registry: &Registry, len: usize, access: Access) -> io::Result<Self> {
        let mut memory = MmapMut::map_anon(len)?;
        let pinned = registry.pin(memory.as_mut_ptr().expose_provenance(), len, access)?;
        Ok(Self { pinned, memory })
    }

    pub(super) fn at(&mut self, offset: usize) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(offset)
    }

    pub(super) fn keys(&self) -> Keys {
        self.pinned.keys(self.memory.as_ptr().addr())
    }
}

/// Fails if the last of the limit has been taken. A window can do without, and a lane cannot.
pub(super) fn check_headroom(registry: &Registry, window: &Pinned) -> io::Result<()> {
    let Some(limit) = memlock_limit() else { return Ok(()) };
    let headroom = (limit as usize / 4).min(HEADROOM) / window.keys.len().max(1);
    Pages::new(registry, headroom.max(1), Access::Target).map(drop)
}

#[derive(Debug)]
pub(super) struct Staging {
    pub(super) pages: Pages,
    /// The offsets of the free slots.
    pub(super) free: Vec<usize>,
    /// How many one peer may hold, so that one that does not answer holds up no other.
    pub(super) share: usize,
}

impl Staging {
    pub(super) fn new(registry: &Registry) -> io::Result<Self> {
        let with = |count: usize| {
            let pages = Pages::new(registry, count * SLOT, Access::Target)?;
            let free = (0..count).map(|slot| slot * SLOT).collect();
            Ok(Self { pages, free, share: count.div_ceil(2) })
        };
        let [most, fewer @ ..] = SLOT_COUNTS;
        fewer.into_iter().fold(with(most), |made, count| made.or_else(|_| with(count)))
    }
}
