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

use super::{Order, Remote, WindowMemory, pins::Pages};
use crate::{
    engine::memory::Memory,
    error::WindowError,
    protocol::rma::{Action, Spot, Update, WindowId, Windows},
    rdma::registry::{Access, Registry},
    shm::gate::Seal,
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
    windows: Mutex<FxHashMap<WindowId, (Backing, Seal)>>,
    /// Relaxed throughout: it is changed under that lock, and only decides how eagerly lanes are read.
    is_in_use: AtomicBool,
    /// A few bytes that outlive the windows, for reading back: peers read them, and we read into them.
    flush_word: Mutex<Option<Pages>>,
    /// Why a window is not registered, until a remote peer has needed it to be.
    refusal: Mutex<Option<io::Error>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Table {
    pub(super) fn insert(&self, backing: Backing, seal: Seal) {
        let mut windows = lock(&self.windows);
        windows.insert(WindowId(seal.id.get()), (backing, seal));
        self.is_in_use.store(true, Relaxed);
    }

    pub(super) fn remove(&self, id: WindowId) {
        let mut windows = lock(&self.windows);
        windows.remove(&id);
        self.is_in_use.store(!windows.is_empty(), Relaxed);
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

    /// Where the window of one of the table's own keys begins, if that is host memory.
    pub(super) fn host_bytes(&self, key: &Remote) -> Option<*mut u8> {
        match lock(&self.windows).get(&WindowId(key.layout.id.get()))? {
            (Backing::Host(memory), seal) if *seal == key.seal => Some(memory.bytes().cast()),
            _ => None,
        }
    }

    /// Carries out an order that has been checked against one of the table's own keys.
    pub(super) fn perform(&self, key: &Remote, order: Order) -> Result<u64, WindowError> {
        let windows = lock(&self.windows);
        let window = windows.get(&WindowId(key.layout.id.get())).filter(|it| it.1 == key.seal);
        let (backing, _) = window.ok_or(WindowError::Stale)?;
        let mut parts = order.parts().map(|(offset, action)| match (backing, action) {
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
            (Backing::Staged(_), _) => Err(WindowError::Stale),
        });
        let old = parts.next().unwrap_or(Ok(0))?;
        parts.try_fold(old, |old, signal| signal.map(|_| old))
    }
}

impl Windows for &Table {
    fn write(&mut self, spot: Spot, bytes: &[u8]) -> Option<()> {
        match &lock(&self.windows).get(&spot.window)?.0 {
            Backing::Host(memory) => memory.write(spot.offset, bytes).ok(),
            Backing::Staged(staged) => staged.write(spot.offset, bytes),
        }
    }

    fn read(&mut self, spot: Spot, buffer: &mut [u8]) -> Option<()> {
        match &lock(&self.windows).get(&spot.window)?.0 {
            Backing::Host(memory) => memory.read(spot.offset, buffer).ok(),
            Backing::Staged(staged) => staged.read(spot.offset, buffer),
        }
    }

    fn update(&mut self, spot: Spot, update: Update) -> Option<u64> {
        match &lock(&self.windows).get(&spot.window)?.0 {
            Backing::Host(memory) => memory.update(spot.offset, update).ok(),
            Backing::Staged(_) => None,
        }
    }
}
