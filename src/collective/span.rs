//! Bytes that a collective reads or writes. Input and output may be the same, and transfers write
//! them asynchronously, so these are not slices.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ops::Range, ptr};

use bytemuck::Pod;

use crate::shm::copy::{Stores, copy};

/// Bytes that are valid to read for `'a`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source<'a> {
    start: *const u8,
    len: usize,
    life: PhantomData<&'a [u8]>,
}

/// Bytes that are valid to write for `'a`, and may take any value. Copies alias, as `&[Cell<u8>]` do.
#[derive(Clone, Copy, Debug, derive_more::Deref)]
pub(crate) struct Target<'a>(Source<'a>);

impl<'a> Source<'a> {
    #[inline(always)]
    pub(crate) fn of<T: Pod>(items: &'a [T]) -> Self {
        Self { start: items.as_ptr().cast(), len: size_of_val(items), life: PhantomData }
    }

    /// # Safety
    /// The bytes are valid to read for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(bytes: *const [u8]) -> Self {
        Self { start: bytes.cast(), len: bytes.len(), life: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn raw(self) -> *const [u8] {
        ptr::slice_from_raw_parts(self.start, self.len)
    }

    #[inline(always)]
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }
}

impl<'a> Target<'a> {
    #[inline(always)]
    pub(crate) fn of<T: Pod>(items: &'a mut [T]) -> Self {
        let len = size_of_val(items);
        Self(Source { start: items.as_mut_ptr().cast(), len, life: PhantomData })
    }

    #[inline(always)]
    pub(crate) fn empty() -> Self {
        Self::of::<u8>(&mut [])
    }

    /// # Safety
    /// The bytes are valid to read and write for `'a`, and no reference to them is used meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(bytes: *mut [u8]) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Source::from_raw(bytes) })
    }

    #[inline(always)]
    pub(crate) fn raw(self) -> *mut [u8] {
        self.0.raw().cast_mut()
    }

    #[inline(always)]
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }

    #[inline(always)]
    pub(crate) fn source(self) -> Source<'a> {
        self.0
    }

    /// Copies `from`, which is as long.
    #[inline(always)]
    pub(crate) fn fill(self, from: Source) {
        self.fill_by(from, Stores::for_message(from.len));
    }

    #[inline(always)]
    pub(crate) fn fill_by(self, from: Source, stores: Stores) {
        assert!(from.len == self.len());
        let (to, len) = (self.raw().cast(), from.len);
        match from.start.addr().abs_diff(self.0.start.addr()) {
            0 => {}
            // SAFETY: both are valid.
            apart if apart < len => unsafe { from.start.copy_to(to, len) },
            // SAFETY: both are valid, and they do not overlap.
            _ => unsafe { copy(from.start, to, len, stores) },
        }
    }
}
