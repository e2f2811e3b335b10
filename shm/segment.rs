//! Nameless shared memory. It lives as long as a descriptor or a mapping does, takes no room in
//! `/dev/shm`, and is sealed, so that no peer can shrink it into a SIGBUS.
#![allow(unsafe_code)]

use std::{
    io,
    mem::ManuallyDrop,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    slice,
    sync::atomic::AtomicU64,
};

use memmap2::{Advice, MmapOptions, MmapRaw, RemapOptions, UncheckedAdvice};
use rustix::{
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create},
    process::{Resource, getrlimit},
};

use super::fork::Origin;

/// A word that processes share. The loom models swap it, along with the rest of this file.
pub(crate) type Word = AtomicU64;

/// The largest file that this process may make. Past it the kernel would send SIGXFSZ.
pub(crate) fn largest_file() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Makes `len` zero bytes. `name` shows in `/proc/PID/maps`.
pub(crate) fn create_file(name: &str, len: u64) -> io::Result<OwnedFd> {
    if len > largest_file() {
        let cure = format!("the file size limit is below {len} bytes; raise `ulimit -f`");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cure));
    }
    let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, len)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// The length of a file, which is certain never to shrink.
pub(crate) fn sealed_len(file: BorrowedFd<'_>) -> io::Result<u64> {
    if !fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "not a sealed memory file"));
    }
    Ok(fstat(file)?.st_size as u64)
}

/// A mapped part of a sealed file.
#[derive(Debug)]
pub(crate) struct Segment {
    map: ManuallyDrop<MmapRaw>,
    /// How far the file goes on from the start of the mapping.
    extent: u64,
    origin: Origin,
}

impl Segment {
    /// Maps `len` bytes from `offset`, a multiple of the page size. Touches no page.
    pub(crate) fn map(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        let extent = sealed_len(file)?.saturating_sub(offset);
        check_extent(len, extent)?;
        let map = MmapOptions::new().offset(offset).len(len).map_raw(file.as_raw_fd())?;
        map.advise(Advice::DontFork)?;
        Ok(Self { origin: Origin::here()?, map: ManuallyDrop::new(map), extent })
    }

    /// Maps at least `len` bytes of the file, maybe at a new address. Needs no descriptor.
    pub(crate) fn grow(&mut self, len: usize) -> io::Result<()> {
        check_extent(len, self.extent)?;
        let len = (len + len / 4).min(self.extent as usize);
        // SAFETY: the file is sealed at this length or more, and `&mut self` means that nothing
        // borrows the old addresses.
        unsafe { self.map.remap(len, RemapOptions::new().may_move(true)) }
    }

    pub(crate) fn mapping(&self) -> &MmapRaw {
        &self.map
    }

    /// Frees the whole pages in `range`, which then read as zero in every process. Returns where they start, if the
    /// kernel has done it.
    ///
    /// # Safety
    /// Nobody accesses the range during the call, or needs its bytes.
    pub(crate) unsafe fn discard(&self, range: Range<usize>) -> Option<usize> {
        let page = rustix::param::page_size();
        let start = range.start.next_multiple_of(page);
        let end = if range.end >= self.len() { self.len() } else { range.end / page * page };
        let len = end.checked_sub(start).filter(|&len| len != 0)?;
        // SAFETY: the caller's promise.
        unsafe { self.map.unchecked_advise_range(UncheckedAdvice::Remove, start, len) }.ok()?;
        Some(start)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.map.len()
    }

    /// Whether this is the parent's mapping, seen from a forked child in which it does not exist.
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_ancestor()
    }

    /// The address of `len` bytes at `offset`. Panics unless they are inside the mapping.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= self.len() && offset <= self.len() - len);
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    #[inline(always)]
    pub(crate) fn word(&self, offset: usize) -> &Word {
        assert!(
            offset.is_multiple_of(size_of::<Word>())
                && offset | (size_of::<Word>() - 1) < self.len()
        );
        // SAFETY: that has just been checked.
        unsafe { self.word_unchecked(offset) }
    }

    /// # Safety
    /// The word is aligned, and inside the mapping.
    #[inline(always)]
    pub(crate) unsafe fn word_unchecked(&self, offset: usize) -> &Word {
        // SAFETY: the word is mapped while `self` lives. Callers of `bytes` and `fill` promise not to race
        // with it.
        unsafe { Word::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    /// # Safety
    /// The range is inside the mapping, and nobody writes it while the slice lives.
    #[inline(always)]
    pub(crate) unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        debug_assert!(offset + len <= self.len());
        // SAFETY: the caller's promise, and mapped bytes are initialised. They are not at null, which
        // spares each caller that puts them in an `Option` a test.
        unsafe {
            let start = self.map.as_ptr().add(offset);
            std::hint::assert_unchecked(!start.is_null());
            slice::from_raw_parts(start, len)
        }
    }

    /// # Safety
    /// The range is inside the mapping, and nobody else accesses it during the call.
    #[inline(always)]
    pub(crate) unsafe fn fill(&self, offset: usize, len: usize, write: impl FnOnce(&mut [u8])) {
        debug_assert!(offset + len <= self.len());
        // SAFETY: the caller's promise, and mapped bytes are initialised.
        write(unsafe { slice::from_raw_parts_mut(self.map.as_mut_ptr().add(offset), len) });
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.map) }
        }
    }
}

fn check_extent(len: usize, extent: u64) -> io::Result<()> {
    if len as u64 > extent {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the memory file is too short"));
    }
    Ok(())
}
