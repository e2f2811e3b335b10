//! Bytes that a collective reads or writes. Input and output may be the same, and transfers write
//! them asynchronously, so these are not slices.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ops::Range, ptr};

use bytemuck::Pod;

use crate::shm::copy::{Stores, copy};

/// Bytes that are valid to read for `'a`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Source<'a> {
    start: *const u8,
    len: usize,
    life: PhantomData<&'a [u8]>,
}

/// Bytes that are valid to write for `'a`, and may take any value. Copies alias, as `&[Cell<u8>]` do.
#[derive(Clone, Copy, Debug, derive_more::Deref)]
pub(super) struct Target<'a>(Source<'a>);

impl<'a> Source<'a> {
    #[inline]
    pub(super) fn of<T: Pod>(items: &'a [T]) -> Self {
        Self { start: items.as_ptr().cast(), len: size_of_val(items), life: PhantomData }
    }

    /// # Safety
    /// The bytes are valid to read for `'a`.
    #[inline]
    pub(super) unsafe fn from_raw(bytes: *const [u8]) -> Self {
        Self { start: bytes.cast(), len: bytes.len(), life: PhantomData }
    }

    #[inline]
    pub(super) fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn raw(self) -> *const [u8] {
        ptr::slice_from_raw_parts(self.start, self.len)
    }

    #[inline]
    pub(super) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }
}

impl<'a> Target<'a> {
    #[inline]
    pub(super) fn of<T: Pod>(items: &'a mut [T]) -> Self {
        let len = size_of_val(items);
        Self(Source { start: items.as_mut_ptr().cast(), len, life: PhantomData })
    }

    #[inline]
    pub(super) fn empty() -> Self {
        Self::of::<u8>(&mut [])
    }

    /// # Safety
    /// The bytes are valid to read and write for `'a`, and no reference to them is used meanwhile.
    #[inline]
    pub(super) unsafe fn from_raw(bytes: *mut [u8]) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Source::from_raw(bytes) })
    }

    #[inline]
    pub(super) fn raw(self) -> *mut [u8] {
        self.0.raw().cast_mut()
    }

    #[inline]
    pub(super) fn part(self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }

    #[inline]
    pub(super) fn source(self) -> Source<'a> {
        self.0
    }

    /// Copies `from`, which is as long, and is either the same bytes or apart from them.
    #[inline]
    pub(super) fn fill(self, from: Source) {
        assert_eq!(from.len, self.len());
        if from.start != self.0.start {
            assert!(from.start.addr().abs_diff(self.0.start.addr()) >= from.len);
            // SAFETY: both are valid, and they do not overlap.
            unsafe { copy(from.start, self.raw().cast(), from.len, Stores::for_message(from.len)) };
        }
    }
}
