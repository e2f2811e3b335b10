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
    lent::update_by_card,
    pins::{Pages, check_headroom},
};
use crate::{
    engine::memory::Memory,
    error::WindowError,
    key::Layout,
    protocol::rma::{Action, Lease, Spot, Update, Width, WindowId, Windows},
    rdma::{
        lender::WORD,
        registry::{Access, Registry, Span},
    },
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
    windows: Mutex<FxHashMap<WindowId, Entry>>,
    /// Those of them that are watched, and have lent words or may come to. It is locked first.
    watched: Mutex<Vec<WindowId>>,
    /// Relaxed throughout: it is changed under the lock of `watched`, and a worker is told of a watch by its own thread, or a lock.
    is_watched: AtomicBool,
    /// Relaxed throughout: it is changed under the lock of `windows`, and only decides how eagerly lanes are read.
    is_in_use: AtomicBool,
    /// A few bytes that outlive the windows, for reading back: peers read them, and we read into them.
    flush_word: Mutex<Option<Pages>>,
    /// Why a window is not registered, until a remote peer has needed it to be.
    refusal: Mutex<Option<io::Error>>,
}

#[derive(Debug)]
struct Entry {
    backing: Backing,
    seal: Seal,
    gate: Gate,
    /// Local peers may map it.
    is_mappable: bool,
    /// Its lender knows the window, if that is host memory.
    registry: Option<Arc<Registry>>,
    /// The values of its lent words, when it was watched.
    watched: Option<Vec<u64>>,
}

impl Entry {
    fn host(&self) -> Option<WindowMemory> {
        if let Backing::Host(memory) = self.backing { Some(memory) } else { None }
    }

    fn update(&self, offset: u64, update: Update) -> Result<u64, WindowError> {
        let memory = self.host().ok_or(WindowError::Stale)?;
        let address = memory.locate(offset, Action::Fetch(update))?.addr();
        let mut lender = self.registry.as_ref().map(|registry| registry.lender());
        let by_card = lender.as_mut().and_then(|it| update_by_card(it, address, update));
        by_card.unwrap_or_else(|| memory.update(offset, update))
    }

    fn lent_values(&self) -> Vec<u64> {
        let (Some(memory), Some(registry)) = (self.host(), &self.registry) else {
            return Vec::new();
        };
        let bytes = memory.addresses();
        let load =
            |word: usize| memory.load(word.wrapping_sub(bytes.start) as u64, Width::Eight).ok();
        registry.lender().words_in(&bytes).filter_map(load).collect()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Table {
    pub(super) fn insert(
        &self,
        backing: Backing,
        layout: &Layout,
        gate: Gate,
        registry: Option<Arc<Registry>>,
    ) {
        let (id, is_mappable) = (layout.id.get(), layout.heap_offset.is_some());
        let entry =
            Entry { backing, seal: layout.seal(), gate, is_mappable, registry, watched: None };
        if let (Some(memory), Some(registry)) = (entry.host(), &entry.registry) {
            registry.lender().add_window(id, memory.addresses(), gate);
        }
        let mut windows = lock(&self.windows);
        windows.insert(WindowId(id), entry);
        self.is_in_use.store(true, Relaxed);
    }

    pub(super) fn remove(&self, id: WindowId) {
        let mut windows = lock(&self.windows);
        if let Some(registry) = windows.remove(&id).and_then(|entry| entry.registry) {
            registry.lender().remove_window(id.0);
        }
        self.is_in_use.store(!windows.is_empty(), Relaxed);
    }

    /// Lends a word to a card, if that is safe. With `has_neighbours` a window that they could map is not lent, since
    /// they would lose far more than remote peers gain.
    pub(super) fn lend(
        &self,
        spot: Spot,
        network: &Network,
        has_neighbours: bool,
    ) -> Option<Lease> {
        let windows = lock(&self.windows);
        let entry = windows.get(&spot.window).filter(|it| !(it.is_mappable && has_neighbours))?;
        let at = entry.host()?.locate(spot.offset, Action::Fetch(Update::add(0))).ok()?;
        let (registry, address) = (entry.registry.as_ref()?, at.expose_provenance());
        let pin = || {
            let pinned = registry.pin(address, WORD, Access::Word).ok()?;
            check_headroom(registry, &pinned).ok().map(|()| pinned)
        };
        let (rail, Span { address, key, .. }) =
            registry.lender().lend((spot.window.0, address), || network.atomic_loopback(), pin)?;
        Some(Lease { address, key, rail })
    }

    /// For a window that has lent words, whose changes send no frame.
    pub(super) fn watch(&self, id: WindowId) {
        let mut watched = lock(&self.watched);
        let mut windows = lock(&self.windows);
        let Some(entry) = windows.get_mut(&id) else { return };
        let values = entry.lent_values();
        match &mut entry.watched {
            // A change since the last watch is still news, even if the next undoes it.
            Some(before) if *before != values => before.clear(),
            Some(_) => {}
            none => {
                *none = Some(values);
                watched.push(id);
            }
        }
        self.is_watched.store(true, Relaxed);
    }

    /// Whether a card may change a watched word.
    pub(super) fn is_watching(&self) -> bool {
        self.is_watched.load(Relaxed) && {
            let (watched, windows) = (lock(&self.watched), lock(&self.windows));
            watched.iter().filter_map(|id| windows.get(id)).any(|it| !it.lent_values().is_empty())
        }
    }

    /// Whether it has. That ends the window's watch.
    pub(super) fn take_change(&self) -> bool {
        self.is_watched.load(Relaxed) && {
            let (mut watched, mut windows) = (lock(&self.watched), lock(&self.windows));
            let before = watched.len();
            watched.retain(|id| {
                windows.get_mut(id).is_some_and(|entry| {
                    let values = entry.lent_values();
                    entry.watched.take_if(|before| *before != values).is_none()
                })
            });
            self.is_watched.store(!watched.is_empty(), Relaxed);
            watched.len() != before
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
        let windows = lock(&self.windows);
        let entry = windows.get(&WindowId(key.layout.id.get()))?;
        Some((entry.host().filter(|_| entry.seal == key.seal)?.bytes().cast(), entry.gate))
    }

    /// Carries out an order that has been checked against one of the table's own keys.
    pub(super) fn perform(&self, key: &Remote, order: Order) -> Result<u64, WindowError> {
        let windows = lock(&self.windows);
        let entry = windows.get(&WindowId(key.layout.id.get())).filter(|it| it.seal == key.seal);
        let entry = entry.ok_or(WindowError::Stale)?;
        let mut parts = order.parts().map(|(offset, action)| match (&entry.backing, action) {
            (_, Action::Atomic(update) | Action::Fetch(update) | Action::Signal(update)) => {
                entry.update(offset, update)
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
        match &lock(&self.windows).get(&spot.window)?.backing {
            Backing::Host(memory) => memory.write(spot.offset, bytes).ok(),
            Backing::Staged(staged) => staged.write(spot.offset, bytes),
        }
    }

    fn read(&mut self, spot: Spot, buffer: &mut [u8]) -> Option<()> {
        match &lock(&self.windows).get(&spot.window)?.backing {
            Backing::Host(memory) => memory.read(spot.offset, buffer).ok(),
            Backing::Staged(staged) => staged.read(spot.offset, buffer),
        }
    }

    fn update(&mut self, spot: Spot, update: Update) -> Result<u64, WindowError> {
        lock(&self.windows).get(&spot.window).ok_or(WindowError::Stale)?.update(spot.offset, update)
    }
}
