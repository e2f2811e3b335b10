//! The owner's side of a window, from its opening to the moment when nobody can touch it.
#![allow(unsafe_code)]

use std::{
    io,
    num::NonZeroU64,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

use super::{Remote, Rma, WindowMemory};
use crate::{
    engine::base::Base,
    error::Error,
    key::Layout,
    mover::Mover,
    numa::Home,
    protocol::rma::{Spot, Update, WindowId, Windows},
    rdma::registry::Pinned,
    shm::{
        fork::Origin,
        gate::{Gate, Seal},
        heap::{Block, Heap},
    },
};

/// A worker's windows. The worker holds the lock while it touches one, since any thread may drop it.
#[derive(Debug, Default)]
pub(super) struct Table(Mutex<FxHashMap<WindowId, (WindowMemory, Seal)>>);

impl Table {
    fn lock(&self) -> MutexGuard<'_, FxHashMap<WindowId, (WindowMemory, Seal)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lends the window that one of the worker's own keys names. `None` if it is stale or forged.
    pub(super) fn with<T>(&self, key: &Remote, touch: impl FnOnce(WindowMemory) -> T) -> Option<T> {
        let open = self.lock();
        let &(memory, seal) = open.get(&WindowId(key.layout.id.get()))?;
        (seal == key.seal).then(|| touch(memory))
    }
}

impl Windows for &Table {
    fn write(&mut self, spot: Spot, bytes: &[u8]) -> Option<()> {
        self.lock().get(&spot.window)?.0.write(spot.offset, bytes).ok()
    }

    fn read(&mut self, spot: Spot, buffer: &mut [u8]) -> Option<()> {
        self.lock().get(&spot.window)?.0.read(spot.offset, buffer).ok()
    }

    fn update(&mut self, spot: Spot, update: Update) -> Option<u64> {
        self.lock().get(&spot.window)?.0.update(spot.offset, update).ok()
    }
}

/// An open window.
#[derive(Debug)]
pub(crate) struct Exposure {
    memory: WindowMemory,
    pub(crate) layout: Layout,
    gate: Gate,
    /// Keeps the gate mapped.
    heap: Arc<Heap>,
    table: Arc<Table>,
    origin: Origin,
    /// Taken by `drop`.
    pinned: Option<Arc<Pinned>>,
    /// The memory, unless it is the caller's.
    _owned: Option<Block>,
}

impl Rma {
    /// Opens a window on `len` new zero bytes.
    pub(in crate::engine) fn open_window(
        &mut self,
        base: &Base,
        heap: &Arc<Heap>,
        len: usize,
    ) -> io::Result<Exposure> {
        let mut block = heap.allocate_for_good(len, home(base, heap))?;
        // SAFETY: the exposure keeps the block.
        let memory = unsafe { WindowMemory::new(&raw mut block.bytes_mut()[..len]) };
        self.expose(base, heap, memory, Some(block))
    }

    /// `memory` is used until the exposure has been dropped.
    pub(in crate::engine) fn expose(
        &mut self,
        base: &Base,
        heap: &Arc<Heap>,
        memory: WindowMemory,
        owned: Option<Block>,
    ) -> io::Result<Exposure> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let (origin, table) = (Origin::here()?, Arc::clone(&self.table));
        let (gate, site) = heap.take_gate(home(base, heap))?;
        let (address, len) = (memory.bytes().expose_provenance(), memory.bytes().len());
        let (pinned, rails) = self.pin_window(base, address, len).unzip();
        let layout = Layout {
            // Relaxed: the number guards nothing.
            id: NonZeroU64::MIN.saturating_add(OPENED.fetch_add(1, Relaxed)),
            len: len as u64,
            address: address as u64,
            gate: site,
            heap_offset: heap.offset_of(address, len).filter(|_| self.allows(Mover::Mapped)),
            cma: self.allows(Mover::Cma),
            lent: owned.is_none(),
            rails,
        };
        gate.open(&layout.seal());
        table.lock().insert(WindowId(layout.id.get()), (memory, layout.seal()));
        let heap = Arc::clone(heap);
        Ok(Exposure { memory, layout, gate, heap, table, origin, pinned, _owned: owned })
    }

    pub(in crate::engine) fn owns(&self, window: &Exposure) -> bool {
        window.is_in(Arc::as_ptr(&self.table))
    }
}

fn home(base: &Base, heap: &Heap) -> Home {
    heap.home(base.planner.place, base.planner.place)
}

impl Exposure {
    pub(super) fn is_in(&self, table: *const Table) -> bool {
        Arc::as_ptr(&self.table) == table
    }

    pub(crate) fn bytes(&self) -> *mut [u8] {
        self.memory.bytes()
    }

    /// Fails in a forked child, which does not have the heap.
    #[inline(always)]
    pub(crate) fn memory(&self) -> Result<&WindowMemory, Error> {
        if self.origin.is_ancestor() { Err(Error::Forked) } else { Ok(&self.memory) }
    }

    /// Has the next atomic by a local peer send the worker a frame.
    pub(crate) fn watch(&self) {
        if !self.origin.is_ancestor() {
            self.gate.watch();
        }
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        if self.origin.is_ancestor() {
            return;
        }
        // Once it is deregistered, no HCA touches the memory.
        drop(self.pinned.take());
        self.gate.close();
        // Our own pages are never reused, so a peer that has mapped them harms nothing. CMA goes by
        // their address, which may be.
        if self.layout.lent || self.layout.cma {
            self.gate.drain();
        }
        self.table.lock().remove(&WindowId(self.layout.id.get()));
        self.heap.return_gate(self.gate, self.layout.gate);
    }
}
