//! How a buffer is divided among the ranks.

use std::ops::Range;

use super::group::digest;
use crate::error::{Error, Result};

/// One block for each rank, back to back in rank order. Lengths are in bytes.
#[derive(Debug)]
pub(super) enum Blocks {
    Equal(usize),
    /// Where each starts, and the last one ends.
    Unequal(Vec<usize>),
}

impl Blocks {
    /// `whole` in blocks as long as `one`.
    #[inline]
    pub(super) fn equal<T>(whole: &[T], one: &[T], ranks: usize) -> Result<Self> {
        if one.len().checked_mul(ranks) != Some(whole.len()) {
            return Err(Error::Misuse(
                "the buffer of all ranks' blocks must be one rank's length times the number of ranks",
            ));
        }
        Ok(Self::Equal(size_of_val(one)))
    }

    pub(super) fn counted<T>(whole: &[T], counts: &[usize], ranks: usize) -> Result<Self> {
        if counts.len() != ranks {
            return Err(Error::Misuse("there must be one count for each rank"));
        }
        let sum = counts.iter().try_fold(0, |sum: usize, &count| sum.checked_add(count));
        if sum != Some(whole.len()) {
            return Err(Error::Misuse("the counts must add up to the length of their buffer"));
        }
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * size_of::<T>();
            Some(*end)
        });
        Ok(Self::Unequal([0].into_iter().chain(ends).collect()))
    }

    /// Makes sure that the block of `rank` is `len` bytes long.
    pub(super) fn with_own(self, rank: usize, len: usize) -> Result<Self> {
        let cure = "this rank's own count must be the length of its own block";
        if self.of(rank).len() == len { Ok(self) } else { Err(Error::Misuse(cure)) }
    }

    #[inline]
    pub(super) fn of(&self, rank: usize) -> Range<usize> {
        match self {
            Self::Equal(len) => rank * len..(rank + 1) * len,
            Self::Unequal(bounds) => bounds[rank]..bounds[rank + 1],
        }
    }

    /// What ranks compare, to see that they agree.
    #[inline]
    pub(super) fn digest(&self) -> u64 {
        match self {
            Self::Equal(len) => *len as u64,
            Self::Unequal(bounds) => digest(bounds.iter().map(|&bound| bound as u64)),
        }
    }
}
