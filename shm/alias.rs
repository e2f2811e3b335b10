//! A second mapping of shared pages, which stays where it is when the first moves or goes.
#![allow(unsafe_code)]

use std::{ffi::c_void, io, ptr::NonNull};

use rustix::mm::{MremapFlags, mremap, mremap_fixed, munmap};

use super::fork::Origin;

#[derive(Debug)]
pub(crate) struct Alias {
    pages: *mut c_void,
    len: usize,
    /// How far into the first page the bytes start.
    skew: usize,
    origin: Origin,
}

// SAFETY: it only owns a mapping.
unsafe impl Send for Alias {}
// SAFETY: as above.
unsafe impl Sync for Alias {}

impl Alias {
    /// Maps the `len` bytes at `start` again. With an `address`, their first page replaces what is there.
    ///
    /// # Safety
    /// The bytes lie in one [`Segment`](super::segment::Segment), and nothing uses the pages at `address`.
    pub(crate) unsafe fn new(
        start: *mut u8,
        len: usize,
        address: Option<usize>,
    ) -> io::Result<Self> {
        let (skew, origin) = (start.addr() % rustix::param::page_size(), Origin::here()?);
        let (first, len) = (start.wrapping_sub(skew).cast(), (skew + len).max(1));
        // SAFETY: an old length of zero leaves the first mapping alone.
        let pages = unsafe {
            match address.map(std::ptr::with_exposed_provenance_mut) {
                Some(address) => mremap_fixed(first, 0, len, MremapFlags::MAYMOVE, address),
                None => mremap(first, 0, len, MremapFlags::MAYMOVE),
            }
        }?;
        Ok(Self { pages, len, skew, origin })
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        NonNull::new(self.pages.cast::<u8>().wrapping_add(self.skew))
            .expect("nothing is mapped at null")
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // Like the first mapping, it is not inherited.
        if !self.origin.is_ancestor() {
            // SAFETY: the mapping is ours.
            _ = unsafe { munmap(self.pages, self.len) };
        }
    }
}
