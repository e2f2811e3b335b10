//! Ownership of the objects that libibverbs makes.
#![allow(unsafe_code)]

use std::{ffi::c_int, io, ptr::NonNull};

use crate::shm::fork::Origin;

/// A verbs object. Its holder drops it before the objects that it was made from.
#[derive(derive_more::Debug)]
#[debug("{object:?}")]
pub(super) struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    origin: Origin,
}

// SAFETY: libibverbs is thread-safe, and its objects belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// `object` is null with `errno` set, or is a new object that `destroy` frees.
    pub(super) unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destroy, origin: Origin::here()? })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // A forked child shares the device's descriptor, and would destroy the parent's object.
        if !self.origin.is_ancestor() {
            // SAFETY: by `new`. If the object is still in use the call fails, and it is leaked.
            unsafe { (self.destroy)(self.raw()) };
        }
    }
}

/// Verbs returns an error number, or in a few places -1 with `errno` set.
#[inline]
pub(super) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
