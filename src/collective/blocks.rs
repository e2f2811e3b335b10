//! How a buffer is divided among the ranks.

use std::ops::Range;

use super::group::digest;
use crate::engine::Refusal;

/// One block for each rank. Lengths are in bytes.
#[derive(Debug)]
pub(crate) enum Blocks {
    /// Back to back in rank order.
    Equal(usize),
    /// Anywhere in the buffer. A rank that does not have the buffer has none.
    Unequal(Vec<Range<usize>>),
}

/// How many items each rank's block has, and the size of an item. `None` if the blocks are equal.
pub(crate) type Counts<'a> = Option<(&'a [usize], usize)>;

pub(crate) fn counted<T>(counts: &[usize]) -> Counts<'_> {
    Some((counts, size_of::<T>()))
}

impl Blocks {
    /// Cuts `whole` bytes into blocks that lie back to back. That of `rank` must have `own` bytes.
    #[inline(always)]
    pub(super) fn cut(
        whole: usize,
        counts: Counts,
        (rank, ranks): (usize, usize),
        own: usize,
    ) -> Result<Self, Refusal> {
        let Some(counts) = counts else {
            let fits = own.checked_mul(ranks) == Some(whole);
            return if fits { Ok(Self::Equal(own)) } else { Err(Refusal::WrongTotal) };
        };
        let blocks = Self::counted(whole, counts, ranks)?;
        if blocks.of(rank).len() == own { Ok(blocks) } else { Err(Refusal::WrongOwnCount) }
    }

    pub(super) fn counted(
        whole: usize,
        (counts, item): (&[usize], usize),
        ranks: usize,
    ) -> Result<Self, Refusal> {
        if counts.len() != ranks {
            return Err(Refusal::MissingCounts);
        }
        let sum = counts.iter().try_fold(0, |sum: usize, &count| sum.checked_add(count));
        if sum.and_then(|sum| sum.checked_mul(item)) != Some(whole) {
            return Err(Refusal::WrongSum);
        }
        Ok(Self::back_to_back(counts.iter().map(|count| count * item)))
    }

    pub(crate) fn back_to_back(lens: impl Iterator<Item = usize>) -> Self {
        let ranges = lens.scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end));
        Self::Unequal(ranges.collect())
    }

    #[inline(always)]
    pub(crate) fn of(&self, rank: usize) -> Range<usize> {
        match self {
            Self::Equal(len) => rank * len..(rank + 1) * len,
            Self::Unequal(ranges) => ranges[rank].clone(),
        }
    }

    /// The length of every block, if that is known to be the same.
    #[inline(always)]
    pub(super) fn each(&self) -> Option<usize> {
        if let Self::Equal(len) = *self { Some(len) } else { None }
    }

    #[inline(always)]
    pub(crate) fn total(&self, ranks: usize) -> usize {
        match self {
            Self::Equal(len) => len * ranks,
            Self::Unequal(ranges) => ranges.iter().map(Range::len).sum(),
        }
    }

    #[inline(always)]
    pub(crate) fn longest(&self) -> usize {
        match self {
            Self::Equal(len) => *len,
            Self::Unequal(ranges) => ranges.iter().map(Range::len).fold(0, usize::max),
        }
    }

    /// What ranks compare, to see that they agree.
    #[inline(always)]
    pub(super) fn digest(&self) -> u64 {
        match self {
            Self::Equal(len) => *len as u64,
            Self::Unequal(ranges) => digest(ranges.iter().map(|range| range.len() as u64)),
        }
    }
}
