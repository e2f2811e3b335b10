//! What the caches of one process share, since they have one address space and one memlock limit.
#![allow(unsafe_code)]

use std::{
    io,
    ops::Range,
    ptr,
    sync::{
        Mutex, OnceLock, PoisonError,
        atomic::{
            AtomicPtr, AtomicU64,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
};

use slab::Slab;

use super::{
    monitor::Monitor,
    table::{Entry, Table},
};
use crate::{log::Log, shm::fork::Origin};

#[derive(Debug)]
pub(super) struct Process {
    origin: Origin,
    /// `None` if it could not be started.
    monitor: OnceLock<Option<&'static Monitor>>,
    tables: Mutex<Tables>,
    /// The journal's position that the tables reflect. Relaxed: it is changed only under the lock,
    /// and outside that it is a hint.
    applied: AtomicU64,
}

#[derive(Debug, Default)]
pub(super) struct Tables {
    pub(super) by_cache: Slab<Table>,
    /// Entries to deregister once the lock is free.
    pub(super) removed: Vec<Entry>,
}

impl Tables {
    pub(super) fn invalidate(&mut self, addresses: &Range<usize>) {
        for (_, table) in &mut self.by_cache {
            table.invalidate(addresses, &mut self.removed);
        }
    }
}

impl Process {
    /// A forked child gets a new one. It has no monitor thread, and may have inherited a held lock.
    pub(super) fn current() -> io::Result<&'static Self> {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
        loop {
            // Pairs with the exchange below.
            let seen = CURRENT.load(Acquire);
            // SAFETY: it is null, or a box that is never freed.
            if let Some(process) = unsafe { seen.as_ref() }.filter(|it| !it.is_inherited()) {
                return Ok(process);
            }
            let (origin, monitor, tables) = (Origin::here()?, OnceLock::new(), Mutex::default());
            let fresh = Box::leak(Box::new(Self { origin, monitor, tables, applied: 0.into() }));
            // Pairs with the load above. A thread that loses the race leaks a few words.
            _ = CURRENT.compare_exchange(seen, fresh, AcqRel, Acquire);
        }
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.origin.is_ancestor()
    }

    /// The monitor, if it is running.
    pub(super) fn monitor(&self) -> Option<&'static Monitor> {
        *self.monitor.get().filter(|_| !self.is_inherited())?
    }

    /// The same, and starts it on the first call.
    pub(super) fn start_monitor(&self, log: Log) -> Option<&'static Monitor> {
        let report = |error: &io::Error| {
            log.info(format_args!("the registration cache cannot start its thread: {error}"));
        };
        *self.monitor.get_or_init(|| Monitor::start().inspect_err(report).ok())
    }

    /// Whether the journal has ranges that the tables do not reflect yet.
    pub(super) fn is_behind(&self) -> bool {
        self.monitor().is_some_and(|it| it.journal.position() != self.applied.load(Relaxed))
    }

    /// Applies the journal to the tables, and then `change`.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut Tables) -> R) -> R {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(monitor) = self.monitor() {
            let applied = self.applied.load(Relaxed);
            let position = monitor.journal.since(applied, |range| tables.invalidate(&range));
            self.applied.store(position, Relaxed);
        }
        let result = change(&mut tables);
        let removed = std::mem::take(&mut tables.removed);
        // Deregistering is slow, so it is done outside the lock.
        drop(tables);
        drop(removed);
        result
    }
}
