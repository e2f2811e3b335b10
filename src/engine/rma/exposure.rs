//! The owner's side of a window, from its opening to the moment when nobody can touch it.
#![allow(unsafe_code)]

use std::{io, num::NonZeroU64, sync::Arc};

use super::{
    Rma, WindowMemory, pins,
    table::{Backing, Staged, Table},
};
use crate::{
    config::Config,
    engine::base::Base,
    error::Error,
    key::{Layout, RailKeys},
    mover::{Mover, Movers},
    numa::{Home, Place},
    protocol::rma::{Spot, Update, WindowId, Windows},
    rdma::registry::{Access, Pinned, Registry},
    secret,
    shm::{
        fork::Origin,
        gate::Gate,
        heap::{Block, Heap},
    },
};

/// Opens windows in one table: a worker's own, or one that several workers serve.
#[derive(Debug)]
pub(crate) struct Exposer {
    pub(super) table: Arc<Table>,
    heap: Arc<Heap>,
    home: Home,
    registry: Option<Arc<Registry>>,
    /// The context's, whose lender must know every window, also of a worker that has no rails.
    lender: Option<Arc<Registry>>,
    movers: Movers,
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
    pub(in crate::engine) fn exposer(&self, base: &Base, heap: &Arc<Heap>) -> Exposer {
        let (table, registry) = (Arc::clone(&self.table), base.registry().cloned());
        let home = heap.home(base.planner.place, base.planner.place);
        let lender = registry.clone().or_else(|| self.lender.clone());
        Exposer { table, heap: Arc::clone(heap), home, registry, lender, movers: self.movers }
    }

    pub(in crate::engine) fn owns(&self, window: &Exposure) -> bool {
        window.is_in(Arc::as_ptr(&self.table))
    }
}

impl Exposer {
    /// With a new table, which no worker serves yet.
    pub(crate) fn new(
        config: &Config,
        heap: Arc<Heap>,
        registry: Option<Arc<Registry>>,
        place: Place,
    ) -> Self {
        let (home, movers) = (heap.home(place, place), super::movers(config));
        Self { table: Arc::default(), heap, home, lender: registry.clone(), registry, movers }
    }

    pub(crate) fn registry(&self) -> Option<&Arc<Registry>> {
        self.registry.as_ref()
    }

    /// Opens a window on `len` new zero bytes.
    pub(crate) fn open(&self, len: usize) -> io::Result<Exposure> {
        self.open_on(self.heap.allocate_for_good(len, self.home)?, len)
    }

    /// The same, but no page is touched yet. With an `address`, the bytes replace whatever is mapped there.
    ///
    /// # Safety
    /// Nothing uses the pages at `address`.
    pub(crate) unsafe fn open_untouched(
        &self,
        len: usize,
        address: Option<usize>,
    ) -> io::Result<Exposure> {
        // SAFETY: the caller's promise.
        self.open_on(unsafe { self.heap.allocate_untouched(len, self.home, address) }?, len)
    }

    /// `memory` is used until the exposure has been dropped.
    pub(crate) fn expose(&self, memory: WindowMemory) -> io::Result<Exposure> {
        let heap_offset = self.heap.offset_of(memory.bytes().addr(), memory.bytes().len());
        self.add(memory, Backing::Host(memory), heap_offset, None)
    }

    /// A window that is reached only through the lane. `bytes` says what peers call it, and is never touched.
    pub(crate) fn expose_staged(
        &self,
        bytes: *mut [u8],
        staged: Box<dyn Staged>,
    ) -> io::Result<Exposure> {
        // SAFETY: no mover is offered the address, and the table has `staged` instead.
        self.add(unsafe { WindowMemory::new(bytes) }, Backing::Staged(staged), None, None)
    }

    fn open_on(&self, mut block: Block, len: usize) -> io::Result<Exposure> {
        // SAFETY: the exposure keeps the block.
        let memory = unsafe { WindowMemory::new(&raw mut block.bytes_mut()[..len]) };
        self.add(memory, Backing::Host(memory), Some(block.offset()), Some(block))
    }

    fn add(
        &self,
        memory: WindowMemory,
        backing: Backing,
        heap_offset: Option<u64>,
        owned: Option<Block>,
    ) -> io::Result<Exposure> {
        // Nobody can guess it, so only a peer that has been given the key can reach the window.
        let id = NonZeroU64::MIN.saturating_add(u64::from_ne_bytes(secret::random()?) >> 1);
        let (origin, table, heap) =
            (Origin::here()?, Arc::clone(&self.table), Arc::clone(&self.heap));
        let allows = |mover| self.movers.contains(mover) && matches!(backing, Backing::Host(_));
        let (gate, site) = heap.take_gate(self.home)?;
        let (address, len) = (memory.bytes().expose_provenance(), memory.bytes().len());
        let (pinned, rails) = allows(Mover::Rdma).then(|| self.pin(address, len)).flatten().unzip();
        let layout = Layout {
            id,
            len: len as u64,
            address: address as u64,
            gate: site,
            heap_offset: heap_offset.filter(|_| allows(Mover::Mapped)),
            cma: allows(Mover::Cma),
            lent: owned.as_ref().is_none_or(Block::is_reusable),
            rails,
        };
        gate.open(&layout.seal());
        table.insert(backing, &layout, gate, self.lender.clone());
        Ok(Exposure { memory, layout, gate, heap, table, origin, pinned, _owned: owned })
    }

    /// Without a registration, remote peers take the lane. A job on one machine never hears of it.
    fn pin(&self, address: usize, len: usize) -> Option<(Arc<Pinned>, RailKeys)> {
        let registry = self.registry.as_ref().filter(|_| len != 0)?;
        let pinned = self.table.with_flush_word(registry, |it| it.keys()).and_then(|flush_word| {
            let pinned = registry.pin(address, len, Access::Window)?;
            pins::check_headroom(registry, &pinned)?;
            let keys = RailKeys { window: pinned.keys(address), flush_word };
            Ok((pinned, keys))
        });
        pinned.map_err(|error| *self.table.refusal() = Some(error)).ok()
    }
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

    #[inline]
    pub(crate) fn update(&self, offset: u64, update: Update) -> Result<u64, Error> {
        let (memory, window) = (self.memory()?, WindowId(self.layout.id.get()));
        Ok(match self.gate.claim_for_cpus() {
            true => memory.update(offset, update),
            false => (&*self.table).update(Spot { window, offset }, update),
        }?)
    }

    /// Has the next atomic send the worker a frame. One by a card sends none, so the window is lent to none from now on.
    pub(crate) fn watch(&self) {
        if !self.origin.is_ancestor() {
            self.gate.watch();
            if !self.gate.claim_for_cpus() {
                self.table.watch(WindowId(self.layout.id.get()));
            }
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
        self.table.remove(WindowId(self.layout.id.get()));
        self.heap.return_gate(self.gate, self.layout.gate);
    }
}
