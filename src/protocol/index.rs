//! A hash index from each pattern to a queue of slots, for the lists that are too long to walk.

use std::hash::BuildHasher;

use hashbrown::{HashTable, hash_table::Entry};
use rustc_hash::FxBuildHasher;

use super::message::Pattern;

/// A search walks this many entries of a list before it turns to an index.
pub(super) const LONGEST_WALK: usize = 16;

/// The patterns stay in the caller's slots, so every call takes a function that reads them.
#[derive(Debug, Default)]
pub(super) struct Index {
    /// The oldest slot of each pattern.
    oldest: HashTable<u32>,
    /// By slot: the older and the newer neighbour, in a circle of the slots with the same pattern.
    links: Vec<[u32; 2]>,
}

impl Index {
    pub(super) fn push(&mut self, slot: u32, pattern_of: impl Fn(u32) -> Pattern) {
        self.links.resize(self.links.len().max(slot as usize + 1), [0; 2]);
        let pattern = pattern_of(slot);
        let is_same = |&other: &u32| pattern_of(other) == pattern;
        self.links[slot as usize] =
            match self.oldest.entry(hash(pattern), is_same, |&other| hash(pattern_of(other))) {
                Entry::Vacant(vacancy) => [*vacancy.insert(slot).get(); 2],
                Entry::Occupied(oldest) => {
                    let oldest = *oldest.get();
                    let newest = std::mem::replace(&mut self.links[oldest as usize][0], slot);
                    self.links[newest as usize][1] = slot;
                    [newest, oldest]
                }
            };
    }

    pub(super) fn oldest(
        &self,
        pattern: Pattern,
        pattern_of: impl Fn(u32) -> Pattern,
    ) -> Option<u32> {
        self.oldest.find(hash(pattern), |&slot| pattern_of(slot) == pattern).copied()
    }

    /// `slot` is in the index, under `pattern`.
    pub(super) fn remove(&mut self, slot: u32, pattern: Pattern) {
        let [older, newer] = self.links[slot as usize];
        self.links[older as usize][1] = newer;
        self.links[newer as usize][0] = older;
        if let Ok(mut oldest) = self.oldest.find_entry(hash(pattern), |&oldest| oldest == slot) {
            if newer == slot { _ = oldest.remove() } else { *oldest.get_mut() = newer }
        }
    }
}

#[inline]
fn hash(pattern: Pattern) -> u64 {
    FxBuildHasher.hash_one(pattern)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_slot_may_leave_its_queue_and_the_others_keep_their_order() {
        let pattern = Pattern::default();
        for gone in [3, 0, 5] {
            let mut index = Index::default();
            [3, 0, 5].into_iter().for_each(|slot| index.push(slot, |_| pattern));
            index.remove(gone, pattern);
            index.push(gone, |_| pattern);
            for slot in [3, 0, 5].into_iter().filter(|&slot| slot != gone).chain([gone]) {
                assert_eq!(index.oldest(pattern, |_| pattern), Some(slot));
                index.remove(slot, pattern);
            }
            assert!(index.oldest.is_empty());
        }
    }

    /// With one hash for all, matching would still be right, but would search every pattern.
    #[test]
    fn neighbouring_tags_hash_apart() {
        let of = |tag| hash(Pattern { tag, mask: u64::MAX, ..Pattern::default() });
        assert_eq!((0..100).map(of).collect::<std::collections::HashSet<_>>().len(), 100);
    }
}
