//! One context's cached registrations, by address and by last use.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use crate::rdma::registry::Pinned;

/// Each takes a memory key of every device, and all the ranks of a node share those.
pub(super) const MOST_ENTRIES: usize = 4096;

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
        let found = self.entries.get_mut(&entry.pages.start);
        let Some((_, used)) = found.filter(|(it, _)| Arc::ptr_eq(&it.pinned, &entry.pinned)) else {
            return false;
        };
        self.uses += 1;
        self.by_use.remove(&std::mem::replace(used, self.uses));
        self.by_use.insert(self.uses, entry.pages.start);
        true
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

    /// Evicts idle entries, oldest first, until one of `len` bytes fits. If it cannot, evicts none.
    pub(super) fn make_room(&mut self, len: usize, bound: usize, removed: &mut Vec<Entry>) -> bool {
        let (mut bytes, mut victims) = (self.bytes + len, Vec::new());
        let mut idle = self.idle();
        while bytes > bound || self.len() - victims.len() >= MOST_ENTRIES {
            let Some(entry) = idle.next() else { return false };
            bytes -= entry.pages.len();
            victims.push(entry.pages.start);
        }
        drop(idle);
        victims.into_iter().for_each(|start| self.remove(start, removed));
        true
    }

    pub(super) fn evict_idle(&mut self, removed: &mut Vec<Entry>) {
        let victims = Vec::from_iter(self.idle().map(|entry| entry.pages.start));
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

    fn idle(&self) -> impl Iterator<Item = &Entry> {
        self.by_use.values().map(|start| &self.entries[start].0).filter(|entry| entry.is_idle())
    }

    fn remove(&mut self, start: usize, removed: &mut Vec<Entry>) {
        let (entry, used) = self.entries.remove(&start).expect("the caller has just found it");
        self.by_use.remove(&used);
        self.bytes -= entry.pages.len();
        removed.push(entry);
    }
}
