//! A buffer of the program's, as blocks of bytes. One that is not dense, or lies on a GPU, is staged: the MPI library
//! packs it into a copy, or unpacks it from one.

use std::{ffi::c_int, ops::Range, ptr};

use super::{
    library::{Handle, Library, Outcome, check},
    process,
    types::Datatype,
};
use crate::{
    collective::{Blocks, Target},
    ucp::is_on_gpu,
};

#[derive(Debug)]
pub(super) enum Layout {
    /// So many blocks of `count` items, back to back.
    Equal { blocks: usize, count: usize },
    /// Each block's displacement and count, in items.
    Listed(Vec<(isize, usize)>),
}

#[derive(Debug)]
pub(super) struct Buffer {
    start: *mut u8,
    datatype: Datatype,
    layout: Layout,
    /// Of all its data, in bytes.
    pub(super) len: usize,
    /// The processor can read and write its bytes where they are.
    pub(super) is_plain: bool,
    /// It is staged even so.
    needs_copy: bool,
    staging: Vec<u8>,
}

impl Layout {
    /// Of all items.
    pub(super) fn count(&self) -> Option<usize> {
        match self {
            Self::Equal { blocks, count } => blocks.checked_mul(*count),
            Self::Listed(blocks) => {
                blocks.iter().try_fold(0_usize, |sum, block| sum.checked_add(block.1))
            }
        }
    }
}

impl Buffer {
    /// `None` if the arguments cannot be right.
    #[inline(always)]
    pub(super) fn new(start: *mut u8, datatype: Datatype, layout: Layout) -> Option<Self> {
        let first = match &layout {
            Layout::Equal { .. } => 0,
            Layout::Listed(blocks) => {
                blocks.iter().find(|block| block.1 != 0).map_or(0, |block| block.0)
            }
        };
        let len = layout
            .count()?
            .checked_mul(datatype.size)
            .filter(|&len| isize::try_from(len).is_ok())?;
        let first = start.wrapping_offset(first.wrapping_mul(datatype.extent));
        (len == 0 || !datatype.is_dense || !first.is_null()).then_some(())?;
        let is_plain = len == 0 || (datatype.is_dense && !is_on_gpu(first));
        Some(Self {
            start,
            datatype,
            layout,
            len,
            is_plain,
            needs_copy: false,
            staging: Vec::new(),
        })
    }

    /// For a call that overwrites what it has yet to read.
    pub(super) fn copied(self) -> Self {
        Self { needs_copy: true, ..self }
    }

    /// Of one block, if they are equal.
    pub(super) fn block_len(&self) -> usize {
        match self.layout {
            Layout::Equal { count, .. } => count * self.datatype.size,
            Layout::Listed(_) => self.len,
        }
    }

    /// The bytes for a collective to work on. Those of the blocks in `read` are the program's.
    ///
    /// # Safety
    /// MPI's terms. The result is used only while this lives, and before it is [closed](Self::close).
    #[inline(always)]
    pub(super) unsafe fn open(
        &mut self,
        mpi: &Library,
        comm: Handle,
        read: Range<usize>,
    ) -> Outcome<(Target<'static>, Blocks)> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.layout {
                _ if self.is_staged() => self.stage(mpi, comm, read),
                Layout::Equal { .. } => {
                    Ok((bytes(self.start, self.len), Blocks::Equal(self.block_len())))
                }
                Layout::Listed(ref blocks) => Ok(self.span(blocks)),
            }
        }
    }

    /// Gives the program what the collective has written.
    ///
    /// # Safety
    /// MPI's terms, and every block has been written or read.
    pub(super) unsafe fn close(&mut self, mpi: &Library, comm: Handle) -> Outcome {
        if !self.is_staged() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.convert(mpi, comm, 0..usize::MAX, false) }
    }

    fn is_staged(&self) -> bool {
        !self.is_plain || self.needs_copy
    }

    /// From the first byte of any block to the last. A displacement may be negative.
    ///
    /// # Safety
    /// As for `open`.
    #[inline(always)]
    unsafe fn span(&self, blocks: &[(isize, usize)]) -> (Target<'static>, Blocks) {
        let size = self.datatype.size;
        let first =
            blocks.iter().filter(|block| block.1 != 0).map(|block| block.0).min().unwrap_or(0);
        let ranges = Vec::from_iter(blocks.iter().map(|&(displacement, count)| {
            let start = if count == 0 { 0 } else { displacement.abs_diff(first) * size };
            start..start + count * size
        }));
        let len = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        // SAFETY: the caller's promise, and a collective touches nothing between the blocks.
        (
            unsafe { bytes(self.start.wrapping_offset(first * size as isize), len) },
            Blocks::Unequal(ranges),
        )
    }

    /// # Safety
    /// As for `open`.
    #[inline(never)]
    unsafe fn stage(
        &mut self,
        mpi: &Library,
        comm: Handle,
        read: Range<usize>,
    ) -> Outcome<(Target<'static>, Blocks)> {
        if self.staging.try_reserve_exact(self.len).is_err() {
            return Err(process::fail(
                mpi,
                comm,
                "there is no memory for a packed copy of its buffer",
            ));
        }
        let blocks = match &self.layout {
            Layout::Equal { .. } => Blocks::Equal(self.block_len()),
            Layout::Listed(blocks) => {
                Blocks::back_to_back(blocks.iter().map(|it| it.1 * self.datatype.size))
            }
        };
        // SAFETY: the caller's promise, and the copy's bytes do not move.
        unsafe {
            self.convert(mpi, comm, read, true)?;
            Ok((bytes(self.staging.as_mut_ptr(), self.len), blocks))
        }
    }

    /// Packs some blocks, or unpacks them.
    ///
    /// # Safety
    /// MPI's terms, and the copy has room for all blocks.
    #[inline(never)]
    unsafe fn convert(
        &mut self,
        mpi: &Library,
        comm: Handle,
        which: Range<usize>,
        packs: bool,
    ) -> Outcome {
        let Datatype { handle, size, extent, .. } = self.datatype;
        // The library counts in `int`s.
        let most = if self.is_plain { usize::MAX } else { c_int::MAX as usize / size.max(1) };
        if most == 0 {
            return Err(process::fail(mpi, comm, "an item of its datatype has over 2 GiB"));
        }
        let copy = self.staging.as_mut_ptr();
        let convert = |displacement: isize, offset: usize, count: usize| {
            (0..count).step_by(most).try_for_each(|done| {
                let items = self.start.wrapping_offset((displacement + done as isize) * extent);
                let (count, packed) =
                    (most.min(count - done), copy.wrapping_add((offset + done) * size));
                let len = count * size;
                // SAFETY: the caller's promise.
                check(unsafe {
                    match (self.is_plain, packs) {
                        (true, true) => (bytes(packed, len).fill(bytes(items, len).source()), 0).1,
                        (true, false) => (bytes(items, len).fill(bytes(packed, len).source()), 0).1,
                        (false, true) => (mpi.Pack)(
                            items,
                            count as c_int,
                            handle,
                            packed,
                            len as c_int,
                            &mut 0,
                            comm,
                        ),
                        (false, false) => (mpi.Unpack)(
                            packed,
                            len as c_int,
                            &mut 0,
                            items,
                            count as c_int,
                            handle,
                            comm,
                        ),
                    }
                })
            })
        };
        match &self.layout {
            Layout::Equal { blocks, count } => {
                let first = which.start * count;
                convert(first as isize, first, which.end.min(*blocks) * count - first)
            }
            Layout::Listed(blocks) => {
                let mut offset = 0;
                blocks.iter().enumerate().try_for_each(|(at, &(displacement, count))| {
                    offset += count;
                    convert(
                        displacement,
                        offset - count,
                        if which.contains(&at) { count } else { 0 },
                    )
                })
            }
        }
    }
}

/// # Safety
/// They are valid for as long as the result is used. If it is written, they may be.
#[inline(always)]
unsafe fn bytes(start: *mut u8, len: usize) -> Target<'static> {
    // An empty buffer of the program's may be null.
    if len == 0 {
        return Target::empty();
    }
    // SAFETY: the caller's promise.
    unsafe { Target::from_raw(ptr::slice_from_raw_parts_mut(start, len)) }
}
