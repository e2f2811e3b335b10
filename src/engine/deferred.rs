//! Buffers that are to be freed later, on the thread that owns the worker.

use std::{
    any::Any,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crossbeam_utils::CachePadded;

use super::request_id::RequestId;

/// Whatever must live as long as a request, such as the owner of its memory.
pub(crate) type Kept = Box<dyn Any + Send>;

#[derive(Debug, Default)]
struct Frees {
    /// Requests that their callers have dropped, on any thread, each with its buffer.
    dropped: Vec<(RequestId, Kept)>,
    /// Buffers that no request needs any more.
    unused: Vec<Kept>,
}

#[derive(Debug, Default)]
pub(crate) struct Deferred {
    /// Read in every call, so it is kept away from the reference count. Relaxed throughout: it is
    /// changed only under the lock, which orders the lists.
    occupied: CachePadded<AtomicBool>,
    frees: Mutex<Frees>,
}

impl Deferred {
    /// Has the request's operation go on without its caller, or be cancelled if it is a receive.
    pub(crate) fn drop_request(&self, id: RequestId, buffer: Kept) {
        self.update(|frees| frees.dropped.push((id, buffer)));
    }

    pub(super) fn free(&self, buffer: Kept) {
        self.update(|frees| frees.unused.push(buffer));
    }

    #[inline(always)]
    pub(super) fn is_occupied(&self) -> bool {
        self.occupied.load(Relaxed)
    }

    pub(super) fn take_dropped(&self) -> Vec<(RequestId, Kept)> {
        self.update(|frees| std::mem::take(&mut frees.dropped))
    }

    pub(super) fn take_unused(&self) -> Vec<Kept> {
        self.update(|frees| std::mem::take(&mut frees.unused))
    }

    fn update<R>(&self, change: impl FnOnce(&mut Frees) -> R) -> R {
        let mut frees = self.frees.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut frees);
        self.occupied.store(!(frees.dropped.is_empty() && frees.unused.is_empty()), Relaxed);
        result
    }
}
