//! The open windows, as those who serve them see them. Several workers may serve one table.
#![allow(unsafe_code)]

use std::{
    fmt, io,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

use super::{
    Order, Remote, WindowMemory,
    lent::{LentWords, overlaps},
    pins::Pages,
};
use crate::{
    engine::memory::Memory,
    error::WindowError,
    key::Layout,
    protocol::rma::{Action, Lease, Spot, Update, Width, WindowId, Windows},
    rdma::registry::{Access, Registry},
    shm::gate::{Gate, Seal},
    transport::network::Network,
};

/// Bytes that the CPU cannot touch, such as a GPU's. Any thread may be asked to copy them.
pub(crate) trait Staged: Send + fmt::Debug {
    /// `None` if the bytes are not all there, or the copy has failed.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Option<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> Option<()>;
}

#[derive(Debug)]
pub(super) enum Backing {
    Host(WindowMemory),
    /// It takes no atomics.
    Staged(Box<dyn Staged>),
}

#[derive(Debug, Default)]
pub(super) struct Table {
    /// A worker holds the lock while it touches a window, since any thread may drop that.
    open: Mutex<Open>,
    /// Relaxed throughout: it is changed under that lock, and a worker is told of a watch by its own thread, or a lock.
    is_watched: AtomicBool,
    /// Relaxed throughout: it is changed under that lock, and only decides how eagerly lanes are read.
    is_in_use: AtomicBool,
    /// A few bytes that outlive the windows, for reading back: peers read them, and we read into them.
    flush_word: Mutex<Option<Pages>>,
    /// Why a window is not registered, until a remote peer has needed it to be.
    refusal: Mutex<Option<io::Error>>,
}

#[derive(Debug, Default)]
struct Open {
    windows: FxHashMap<WindowId, Entry>,
    lent: LentWords,
    /// The lent words' values, when one of their windows was watched.
    watched: Option<Vec<u64>>,
}

#[derive(Debug)]
struct Entry {
    backing: Backing,
    seal: Seal,
    gate: Gate,
    /// Local peers may map it.
    is_mappable: bool,
}

impl Entry {
    fn host(&self) -> Option<WindowMemory> {
        if let Backing::Host(memory) = self.backing { Some(memory) } else { None }
    }
}

impl Open {
    fn lent_values(&self) -> Vec<u64> {
        let load = |(window, address): (WindowId, usize)| {
            let memory = self.windows.get(&window)?.host()?;
            memory.load((address - memory.bytes().addr()) as u64, Width::Eight).ok()
        };
        self.lent.words().filter_map(load).collect()
    }

    fn update(&mut self, spot: Spot, update: Update) -> Result<u64, WindowError> {
        let memory = self.windows.get(&spot.window).and_then(Entry::host);
        let memory = memory.ok_or(WindowError::Stale)?;
        let at = memory.locate(spot.offset, Action::Fetch(update))?;
        self.lent.update(at.addr(), update).unwrap_or_else(|| memory.update(spot.offset, update))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Table {
    /// Opens the window's gate too.
    pub(super) fn insert(&self, backing: Backing, layout: &Layout, gate: Gate) {
        let (mut open, is_mappable) = (lock(&self.open), layout.heap_offset.is_some());
        let entry = Entry { backing, seal: layout.seal(), gate, is_mappable };
        // Windows may overlap.
        gate.open(&entry.seal, entry.host().is_some_and(|it| open.lent.any_in(it.bytes())));
        open.windows.insert(WindowId(layout.id.get()), entry);
        self.is_in_use.store(true, Relaxed);
    }

    pub(super) fn remove(&self, id: WindowId) {
        let mut open = lock(&self.open);
        open.windows.remove(&id);
        open.lent.take_back(id);
        self.is_in_use.store(!open.windows.is_empty(), Relaxed);
    }

    /// Lends a word to a card, unless a CPU may be doing atomics on it without the lock. With `has_neighbours` a window
    /// that they could map is not lent, since they would lose far more than remote peers gain.
    pub(super) fn lend(
        &self,
        spot: Spot,
        network: &Network,
        has_neighbours: bool,
    ) -> Option<Lease> {
        let Open { windows, lent, .. } = &mut *lock(&self.open);
        let entry = windows.get(&spot.window).filter(|it| !(it.is_mappable && has_neighbours))?;
        let at = entry.host()?.locate(spot.offset, Action::Fetch(Update::add(0))).ok()?;
        let address = at.expose_provenance();
        let holds = |it: WindowMemory| overlaps(it.bytes(), address);
        let mut holders = windows.values().filter(|entry| entry.host().is_some_and(holds));
        lent.lend(network, (spot.window, address), || holders.all(|it| it.gate.claim_for_owner()))
    }

    /// For a window that has lent words, whose changes send no frame.
    pub(super) fn watch(&self) {
        let mut open = lock(&self.open);
        open.watched = open.watched.take().or_else(|| Some(open.lent_values()));
        self.is_watched.store(true, Relaxed);
    }

    pub(super) fn is_watching(&self) -> bool {
        self.is_watched.load(Relaxed) && lock(&self.open).lent.words().next().is_some()
    }

    pub(super) fn take_change(&self) -> bool {
        self.is_watched.load(Relaxed) && {
            let mut open = lock(&self.open);
            let values = open.lent_values();
            let has_changed = open.watched.take_if(|before| *before != values).is_some();
            self.is_watched.store(!has_changed && open.watched.is_some(), Relaxed);
            has_changed
        }
    }

    #[inline(always)]
    pub(super) fn is_in_use(&self) -> bool {
        self.is_in_use.load(Relaxed)
    }

    pub(super) fn with_flush_word<T>(
        &self,
        registry: &Arc<Registry>,
        read: impl FnOnce(&mut Pages) -> T,
    ) -> io::Result<T> {
        Ok(read(match &mut *lock(&self.flush_word) {
            Some(flush_word) => flush_word,
            none => none.insert(Pages::new(registry, 8, Access::Buffer)?),
        }))
    }

    pub(super) fn refusal(&self) -> MutexGuard<'_, Option<io::Error>> {
        lock(&self.refusal)
    }

    /// Where the window of one of the table's own keys begins, if that is host memory, and its gate.
    pub(super) fn host_bytes(&self, key: &Remote) -> Option<(*mut u8, Gate)> {
        let open = lock(&self.open);
        let entry = open.windows.get(&WindowId(key.layout.id.get()))?;
        Some((entry.host().filter(|_| entry.seal == key.seal)?.bytes().cast(), entry.gate))
    }

    /// Carries out an order that has been checked against one of the table's own keys.
    pub(super) fn perform(&self, key: &Remote, order: Order) -> Result<u64, WindowError> {
        let (mut open, window) = (lock(&self.open), WindowId(key.layout.id.get()));
        open.windows.get(&window).filter(|it| it.seal == key.seal).ok_or(WindowError::Stale)?;
        let mut parts =
            order.parts().map(|(offset, action)| match (&open.windows[&window].backing, action) {
                (_, Action::Atomic(update) | Action::Fetch(update) | Action::Signal(update)) => {
                    open.update(Spot { window, offset }, update)
                }
                // SAFETY: a copy is of the order's buffer.
                (Backing::Host(memory), _) => unsafe {
                    memory.perform(offset, action, order.buffer.start())
                },
                (Backing::Staged(staged), Action::Put(_)) => {
                    staged.write(offset, order.buffer.bytes()).map(|()| 0).ok_or(WindowError::Stale)
                }
                (Backing::Staged(staged), Action::Get(len)) => {
                    let mut bytes = vec![0; len];
                    staged.read(offset, &mut bytes).ok_or(WindowError::Stale)?;
                    Memory::Contiguous(order.buffer).write(0, &bytes);
                    Ok(0)
                }
            });
        let old = parts.next().unwrap_or(Ok(0))?;
        parts.try_fold(old, |old, signal| signal.map(|_| old))
    }
}

impl Windows for &Table {
    fn write(&mut self, spot: Spot, bytes: &[u8]) -> Option<()> {
        match &lock(&self.open).windows.get(&spot.window)?.backing {
            Backing::Host(memory) => memory.write(spot.offset, bytes).ok(),
            Backing::Staged(staged) => staged.write(spot.offset, bytes),
        }
    }

    fn read(&mut self, spot: Spot, buffer: &mut [u8]) -> Option<()> {
        match &lock(&self.open).windows.get(&spot.window)?.backing {
            Backing::Host(memory) => memory.read(spot.offset, buffer).ok(),
            Backing::Staged(staged) => staged.read(spot.offset, buffer),
        }
    }

    fn update(&mut self, spot: Spot, update: Update) -> Result<u64, WindowError> {
        lock(&self.open).update(spot, update)
    }
}
