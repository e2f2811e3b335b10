//! One context's cached registrations, by address and by last use.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use crate::rdma::registry::Pinned;

/// Each takes a memory key of every device, and all the ranks of a node share those.
pub(super) const MOST_ENTRIES: usize = 4096;
/// A search for room gives up after this many entries that are in use. In a flood of sends they all are.
pub(super) const MOST_PASSED: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) pages: Range<usize>,
    /// The same pages, cut where one mapping ends and the next begins.
    pub(super) pieces: Arc<[Range<usize>]>,
    /// An operation that uses it holds a clone, so it outlasts its removal from the table.
    pub(super) pinned: Arc<Pinned>,
}

impl Entry {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.pinned) == 1
    }
}

/// The methods put what they remove in `removed`, for the caller to deregister outside its lock.
#[derive(Debug, Default)]
pub(super) struct Table {
    /// By start, each with its last use. Entries may overlap, but none contains another, so their
    /// ends are in order too. They are not merged, since a long array that is sent piece by piece
    /// would then be registered again for every piece.
    entries: BTreeMap<usize, (Entry, u64)>,
    /// The starts, least recently used first.
    by_use: BTreeMap<u64, usize>,
    uses: u64,
    bytes: usize,
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn covering(&self, pages: &Range<usize>) -> Option<&Entry> {
        let (_, (entry, _)) = self.entries.range(..=pages.start).next_back()?;
        (pages.end <= entry.pages.end).then_some(entry)
    }

    /// Makes it the most recently used. False if it has been removed.
    pub(super) fn touch(&mut self, entry: &Entry) -> bool {
        let found = self.entries.get(&entry.pages.start);
        let is_here = found.is_some_and(|(it, _)| Arc::ptr_eq(&it.pinned, &entry.pinned));
        if is_here {
            self.note_use(entry.pages.start);
        }
        is_here
    }

    /// Adds an entry, unless another covers it or those in use leave no room.
    pub(super) fn insert(&mut self, entry: Entry, bound: usize, removed: &mut Vec<Entry>) {
        if self.covering(&entry.pages).is_some() {
            return;
        }
        while let Some((&start, (inner, _))) = self.entries.range(entry.pages.clone()).next()
            && inner.pages.end <= entry.pages.end
        {
            self.remove(start, removed);
        }
        if self.make_room(entry.pages.len(), bound, removed) {
            (self.uses, self.bytes) = (self.uses + 1, self.bytes + entry.pages.len());
            self.by_use.insert(self.uses, entry.pages.start);
            self.entries.insert(entry.pages.start, (entry, self.uses));
        }
    }

    /// Whether [`make_room`](Self::make_room) would succeed.
    pub(super) fn has_room(&mut self, len: usize, bound: usize) -> bool {
        self.victims(len, bound).is_some()
    }

    /// Evicts idle entries, oldest first, until one of `len` bytes fits. If it cannot, evicts none.
    pub(super) fn make_room(&mut self, len: usize, bound: usize, removed: &mut Vec<Entry>) -> bool {
        let Some(victims) = self.victims(len, bound) else { return false };
        victims.into_iter().for_each(|start| self.remove(start, removed));
        true
    }

    pub(super) fn evict_idle(&mut self, removed: &mut Vec<Entry>) {
        let idle = self.entries.iter().filter(|(_, (entry, _))| entry.is_idle());
        let victims = Vec::from_iter(idle.map(|(&start, _)| start));
        victims.into_iter().for_each(|start| self.remove(start, removed));
    }

    /// Removes every entry that has any of these addresses.
    pub(super) fn invalidate(&mut self, addresses: &Range<usize>, removed: &mut Vec<Entry>) {
        while let Some((&start, (entry, _))) = self.entries.range(..addresses.end).next_back()
            && entry.pages.end > addresses.start
        {
            self.remove(start, removed);
        }
    }

    /// The starts of the entries that must go for one of `len` bytes to fit.
    fn victims(&mut self, len: usize, bound: usize) -> Option<Vec<usize>> {
        let (mut bytes, mut victims, mut busy) = (self.bytes + len, Vec::new(), Vec::new());
        let mut oldest = self.by_use.values().map(|start| &self.entries[start].0);
        let fits = loop {
            if bytes <= bound && self.len() - victims.len() < MOST_ENTRIES {
                break true;
            }
            match oldest.next().filter(|_| busy.len() < MOST_PASSED) {
                Some(entry) if entry.is_idle() => {
                    bytes -= entry.pages.len();
                    victims.push(entry.pages.start);
                }
                Some(entry) => busy.push(entry.pages.start),
                None => break false,
            }
        };
        // The next search then starts behind them.
        busy.into_iter().for_each(|start| self.note_use(start));
        fits.then_some(victims)
    }

    fn note_use(&mut self, start: usize) {
        let (_, used) = self.entries.get_mut(&start).expect("the caller has just found it");
        self.uses += 1;
        self.by_use.remove(&std::mem::replace(used, self.uses));
        self.by_use.insert(self.uses, start);
    }

    fn remove(&mut self, start: usize, removed: &mut Vec<Entry>) {
        let (entry, used) = self.entries.remove(&start).expect("the caller has just found it");
        self.by_use.remove(&used);
        self.bytes -= entry.pages.len();
        removed.push(entry);
    }
}
