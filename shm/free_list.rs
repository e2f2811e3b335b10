//! Which parts of a range of offsets are free.

use std::collections::{BTreeMap, BTreeSet};

/// Best fit, with neighbours merged. Both operations take logarithmic time.
#[derive(Debug, Default)]
pub(super) struct FreeList {
    len_by_start: BTreeMap<u64, u64>,
    /// The same runs, as `(len, start)`.
    by_len: BTreeSet<(u64, u64)>,
}

impl FreeList {
    /// Takes `len` bytes at a multiple of `align`, and returns their start.
    pub(super) fn take(&mut self, len: u64, align: u64) -> Option<u64> {
        let fits =
            |&&(run, start): &&(u64, u64)| start.next_multiple_of(align) + len <= start + run;
        let tightest = self.by_len.range((len, 0)..).next().filter(fits);
        let &(run, start) = tightest.or_else(|| self.by_len.range((len + align, 0)..).next())?;
        self.remove(start, run);
        let taken = start.next_multiple_of(align);
        self.insert(start, taken - start);
        self.insert(taken + len, start + run - (taken + len));
        Some(taken)
    }

    pub(super) fn give(&mut self, mut start: u64, mut len: u64) {
        if let Some((&before, &run)) = self.len_by_start.range(..start).next_back()
            && before + run == start
        {
            self.remove(before, run);
            (start, len) = (before, run + len);
        }
        if let Some(&run) = self.len_by_start.get(&(start + len)) {
            self.remove(start + len, run);
            len += run;
        }
        self.insert(start, len);
    }

    fn insert(&mut self, start: u64, len: u64) {
        if len != 0 {
            self.len_by_start.insert(start, len);
            self.by_len.insert((len, start));
        }
    }

    fn remove(&mut self, start: u64, len: u64) {
        self.len_by_start.remove(&start);
        self.by_len.remove(&(len, start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_disjoint_and_merge_again() {
        let mut list = FreeList::default();
        list.give(0, 1 << 20);
        let mut taken: Vec<_> = (1..200)
            .map(|n| (n * 64 % 5000, if n % 3 == 0 { 4096 } else { 64 }))
            .map(|(len, align)| (list.take(len, align).filter(|at| at % align == 0).unwrap(), len))
            .collect();
        taken.sort_unstable();
        assert!(taken.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
        assert_eq!(list.take(1 << 20, 64), None);

        taken.sort_by_key(|&(_, len)| len);
        taken.into_iter().for_each(|(start, len)| list.give(start, len));
        assert_eq!(list.take(1 << 20, 4096), Some(0));
    }
}
