//! Memory that peers know only by a number, and whose window is opened when one first asks for it.
//!
//! A lookup is a get from a window that has no memory, at an offset that the number gives. So the owner
//! serves it as it does any other, with no handler.

use std::{
    num::NonZeroU64,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use rustc_hash::FxHashMap;

use super::{Exposure, Order, Remote, Rma, WindowMemory, table::Table};
use crate::{
    codec::take,
    engine::{base::Base, memory::RawSlice},
    error::WindowError,
    key::{Layout, MAX_LEN},
    protocol::{
        PeerId,
        rma::{Frame, Spot, Update, WindowId, Windows},
    },
    shm::{gate::GateSite, heap::Heap},
};

/// No window's own number gets this far.
const WINDOW: NonZeroU64 = NonZeroU64::MAX;

/// Numbered memory, which any thread may add to or take from. Several workers may serve it.
#[derive(Debug, Default)]
pub(crate) struct Directory(Mutex<Listings>);

#[derive(Debug, Default)]
struct Listings {
    by_number: FxHashMap<u64, Listing>,
    last_number: u64,
}

#[derive(Debug)]
struct Listing {
    memory: WindowMemory,
    rights: u64,
    /// One for each worker that has been asked.
    windows: Vec<Exposure>,
}

impl Directory {
    /// Returns its number. None is used twice, so a peer may remember what each stands for.
    ///
    /// `memory` is used until it has been removed. Peers are told the `rights`, which mean nothing here,
    /// except that memory with none is never opened.
    pub(crate) fn add(&self, memory: WindowMemory, rights: u64) -> u64 {
        let Listings { by_number, last_number } = &mut *self.lock();
        *last_number += 1;
        by_number.insert(*last_number, Listing { memory, rights, windows: Vec::new() });
        *last_number
    }

    /// Returns once no peer can touch the memory.
    pub(crate) fn remove(&self, number: u64) {
        let listing = self.lock().by_number.remove(&number);
        // Closing a window may wait for a peer's copy, so the lock is free by now.
        drop(listing);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lock().by_number.is_empty()
    }

    fn lock(&self) -> MutexGuard<'_, Listings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The answer to a lookup: the rights, the window's layout, and zeros.
#[derive(Debug)]
pub(crate) struct Record(pub(crate) [u8; Record::LEN]);

impl Record {
    /// More than a layout with the keys of the most rails.
    const LEN: usize = 256;
    pub(crate) const BLANK: Self = Self([0; Self::LEN]);

    fn new(rights: u64, layout: Layout) -> Self {
        let (bytes, mut record) =
            ([&rights.to_le_bytes()[..], &layout.to_bytes()].concat(), Self::BLANK);
        record.0[..bytes.len()].copy_from_slice(&bytes);
        record
    }

    /// The window and the rights to it. `None` if the owner has sent nonsense.
    pub(crate) fn parse(&self, owner: PeerId) -> Option<(Remote, u64)> {
        let mut rest = &self.0[..];
        let rights = u64::from_le_bytes(take(&mut rest)?);
        Some((Remote::new(owner, Layout::read(&mut rest)?), rights))
    }

    /// The get that fills `room`, which is a record's. It fails if `owner` lists no such number.
    pub(crate) fn lookup(owner: PeerId, number: u64, room: RawSlice) -> (Remote, Order) {
        // It allows no mover, so the get takes the lane.
        let layout = Layout {
            id: WINDOW,
            len: MAX_LEN,
            address: 0,
            gate: GateSite::new(0, 0).expect("a heap has a first gate"),
            heap_offset: None,
            cma: false,
            lent: true,
            rails: None,
        };
        (Remote::new(owner, layout), Order::get((number as usize).saturating_mul(Self::LEN), room))
    }
}

/// It stands in for the worker's windows while the get that has asked for it is served.
impl Windows for Record {
    fn write(&mut self, _: Spot, _: &[u8]) -> Option<()> {
        None
    }

    fn read(&mut self, spot: Spot, buffer: &mut [u8]) -> Option<()> {
        let rest = &self.0[spot.offset as usize % Self::LEN..];
        buffer.copy_from_slice(rest.get(..buffer.len())?);
        Some(())
    }

    fn update(&mut self, _: Spot, _: Update) -> Result<u64, WindowError> {
        Err(WindowError::Stale)
    }
}

/// A directory, as one worker serves it. That worker's windows close with this.
#[derive(Debug)]
pub(super) struct Served {
    directory: Arc<Directory>,
    heap: Arc<Heap>,
    table: Arc<Table>,
}

impl Drop for Served {
    fn drop(&mut self) {
        for listing in self.directory.lock().by_number.values_mut() {
            listing.windows.retain(|window| !window.is_in(Arc::as_ptr(&self.table)));
        }
    }
}

/// The place that a one-sided frame asks for, if it is a get.
pub(super) fn asked_for(frame: &[u8]) -> Option<Spot> {
    if let Ok((Frame::Get(spot, _), _)) = Frame::decode(frame) { Some(spot) } else { None }
}

impl Rma {
    pub(in crate::engine) fn serve(&mut self, directory: Arc<Directory>, heap: Arc<Heap>) {
        self.served = Some(Served { directory, heap, table: Arc::clone(&self.table) });
    }

    /// The record at `spot`, if that is in the directory. Its window is opened now, unless it has been.
    pub(super) fn record_at(&mut self, base: &Base, spot: Spot) -> Option<Record> {
        let served = self.served.as_ref().filter(|_| spot.window == WindowId(WINDOW.get()))?;
        let (directory, heap) = (Arc::clone(&served.directory), Arc::clone(&served.heap));
        let mut listings = directory.lock();
        let listing = listings.by_number.get_mut(&(spot.offset / Record::LEN as u64));
        let Listing { memory, rights, windows } = listing.filter(|it| it.rights != 0)?;
        if !windows.iter().any(|window| self.owns(window)) {
            let report = |error| base.log.warn(format_args!("cannot make a window: {error}"));
            windows.push(self.exposer(base, &heap).expose(*memory).map_err(report).ok()?);
        }
        let window = windows.iter().find(|window| self.owns(window))?;
        Some(Record::new(*rights, window.layout))
    }
}

#[cfg(test)]
mod tests {
    #![allow(unsafe_code)]

    use super::*;
    use crate::{Context, Error, WindowError, Worker, engine::Posted};

    /// The owner, if it is another worker, only polls as a thread that runs no handler would.
    fn get(
        origin: &mut Worker,
        mut owner: Option<&mut Worker>,
        (from, order): (Remote, Order),
    ) -> crate::Result<()> {
        let Posted::Pending(id) = origin.core.lock().access(&from, order) else { return Ok(()) };
        while origin.core.lock().is_pending(id) {
            origin.progress();
            owner.iter_mut().for_each(|it| it.core.lock().poll_without_handlers());
        }
        origin.core.lock().collect(id).map(drop)
    }

    #[test]
    fn a_number_gives_its_window_with_no_handler_until_it_is_removed() {
        let (context, directory) = (Context::new().unwrap(), Arc::<Directory>::default());
        let [mut origin, mut other] = [(); 2].map(|()| context.worker().unwrap());
        [&mut origin, &mut other].into_iter().for_each(|it| it.serve(Arc::clone(&directory)));
        let mut bytes = *b"listed";
        // SAFETY: the bytes outlive their listings.
        let memory = unsafe { WindowMemory::new(&raw mut bytes[..]) };
        for is_own in [false, true] {
            let address = if is_own { origin.address() } else { other.address() };
            let owner = origin.connect(&address).unwrap();
            let owner = origin.peer(owner).unwrap();
            let mut run = |get_one| get(&mut origin, (!is_own).then_some(&mut other), get_one);
            let (open, shut) = (directory.add(memory, 5), directory.add(memory, 0));
            let (mut record, mut seen) = (Record::BLANK, [0; 6]);
            // SAFETY: each get has ended before its bytes are read.
            let [room, copy] =
                [&raw mut record.0[..], &raw mut seen[..]].map(|it| unsafe { RawSlice::new(it) });

            run(Record::lookup(owner, open, room)).unwrap();
            let (window, rights) = record.parse(owner).unwrap();
            run((window, Order::get(0, copy))).unwrap();
            assert_eq!((rights, &seen), (5, b"listed"));

            directory.remove(open);
            let lookups = [open, shut, 99].map(|number| Record::lookup(owner, number, room));
            for refused in lookups.into_iter().chain([(window, Order::get(0, copy))]) {
                assert!(matches!(run(refused), Err(Error::Window(WindowError::Stale))));
            }
            directory.remove(shut);
        }
    }
}
