//! Where large payloads land unless a handler chooses: buffers of the shared heap, used again.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use stable_deref_trait::StableDeref;

use crate::engine::{Allocator, Buffer};

/// The most that is staged on a peer's word, which may be garbled.
const MOST_STAGED: usize = 1 << 30;
const MOST_SPARE: usize = 64;
const MOST_SPARE_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub(in crate::api) struct Staging(Arc<Pool>);

struct Pool {
    allocator: Allocator,
    /// The last used is last. A new buffer would have to be zeroed, and would be cold.
    spare: Mutex<Vec<Buffer>>,
}

/// Goes back to its pool when it is dropped, on any thread.
pub(super) struct Lent {
    buffer: Option<Buffer>,
    pool: Arc<Pool>,
}

impl Staging {
    pub(in crate::api) fn new(allocator: Allocator) -> Self {
        Self(Arc::new(Pool { allocator, spare: Mutex::default() }))
    }

    /// At least `len` bytes, and at most twice that, since a handler may keep them.
    pub(super) fn lend(&self, len: usize) -> Option<Lent> {
        (len <= MOST_STAGED).then_some(())?;
        let mut spare = self.0.spare();
        let at = spare.iter().rposition(|buffer| (len..=2 * len).contains(&buffer.len()));
        let buffer = at.map(|at| spare.remove(at));
        drop(spare);
        let buffer = buffer.or_else(|| self.0.allocator.allocate(len).ok())?;
        Some(Lent { buffer: Some(buffer), pool: Arc::clone(&self.0) })
    }
}

impl Pool {
    fn spare(&self) -> MutexGuard<'_, Vec<Buffer>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // After a fork the lock may be held by a thread that is gone.
        if self.pool.allocator.origin.is_ancestor() {
            return;
        }
        let mut spare = self.pool.spare();
        spare.extend(self.buffer.take());
        while spare.len() > MOST_SPARE
            || spare.iter().map(|buffer| buffer.len()).sum::<usize>() > MOST_SPARE_BYTES
        {
            spare.remove(0);
        }
    }
}

impl Deref for Lent {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Lent {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }
}

// SAFETY: as for `Buffer`, which it holds until it is dropped.
unsafe impl StableDeref for Lent {}
