//! The one description of an operation's memory: contiguous, or packed by callbacks in pieces.
//!
//! Memory in the shared heap is contiguous, and is known by its address. A list is packed.
#![allow(unsafe_code)]

use std::{
    mem::transmute,
    ptr::{self, NonNull},
    slice,
};

use crate::shm::copy::{Stores, copy, copy_slice};

/// A message that is not contiguous in memory, such as a column of a matrix. It is packed a piece at
/// a time, straight into the lane, so no whole copy is made. See
/// [`Worker::start_send_packed`](crate::Worker::start_send_packed).
///
/// A panic in `pack` closes the worker.
pub trait Pack {
    /// The length of the message. It is asked once, as the send starts.
    fn packed_len(&self) -> usize;

    /// Overwrites all of `room` with the bytes of the message from `offset` on. A piece may begin and
    /// end anywhere, and come in any order.
    fn pack(&mut self, offset: usize, room: &mut [u8]);
}

/// Room for a message that is not contiguous in memory. See
/// [`Worker::start_recv_packed`](crate::Worker::start_recv_packed).
///
/// A panic in `unpack` closes the worker.
pub trait Unpack {
    /// The length of the longest message that fits. It is asked once, as the receive starts.
    fn capacity(&self) -> usize;

    /// Stores the bytes of the message from `offset` on. A piece may begin and end anywhere, and
    /// come in any order.
    fn unpack(&mut self, offset: usize, bytes: &[u8]);
}

impl<P: Pack + ?Sized> Pack for Box<P> {
    fn packed_len(&self) -> usize {
        (**self).packed_len()
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) {
        (**self).pack(offset, room);
    }
}

impl<U: Unpack + ?Sized> Unpack for Box<U> {
    fn capacity(&self) -> usize {
        (**self).capacity()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        (**self).unpack(offset, bytes);
    }
}

/// Contiguous bytes that are on loan to an operation.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct RawSlice {
    len: usize,
    start: *mut u8,
}

/// Every variant has its length in the same place.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub(crate) enum Memory {
    Contiguous(RawSlice),
    Packed(usize, NonNull<dyn Pack>),
    Unpacked(usize, NonNull<dyn Unpack>),
}

// SAFETY: `new` makes the caller vouch for the bytes, whichever thread drives the worker.
unsafe impl Send for RawSlice {}
// SAFETY: so do the other constructors.
unsafe impl Send for Memory {}

impl RawSlice {
    pub(crate) const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0 };

    /// # Safety
    /// The bytes stay valid until the operation that is given them has finished, or its engine has
    /// shut down. Until then a send's are not written, and a receive's are writable, and are touched
    /// by nothing but receives.
    #[inline(always)]
    pub(crate) unsafe fn new(bytes: *const [u8]) -> Self {
        // An empty slice may be null.
        let start = NonNull::new(bytes.cast_mut().cast()).unwrap_or(NonNull::dangling());
        Self { start: start.as_ptr(), len: bytes.len() }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn start(self) -> *mut u8 {
        self.start
    }

    /// For a send that has not finished, or a receive that has, and whose request keeps the buffer.
    #[inline(always)]
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: by `new`, the bytes are valid and unchanging.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl Memory {
    pub(crate) const EMPTY: Self = Self::Contiguous(RawSlice::EMPTY);

    /// # Safety
    /// As for [`RawSlice::new`].
    #[inline(always)]
    pub(crate) unsafe fn new(bytes: *const [u8]) -> Self {
        // SAFETY: the caller's promise.
        Self::Contiguous(unsafe { RawSlice::new(bytes) })
    }

    /// # Safety
    /// The memory is given to a send. Until that has finished, or its engine has shut down, `source`
    /// stays where it is, and is left to whichever thread drives the worker.
    pub(crate) unsafe fn packed(source: &mut (dyn Pack + '_)) -> Self {
        let len = source.packed_len();
        // SAFETY: only the lifetime changes, which the caller vouches for.
        Self::Packed(len, unsafe {
            transmute::<NonNull<dyn Pack + '_>, NonNull<dyn Pack>>(source.into())
        })
    }

    /// # Safety
    /// The same for a receive.
    pub(crate) unsafe fn unpacked(target: &mut (dyn Unpack + '_)) -> Self {
        let len = target.capacity();
        // SAFETY: as in `packed`.
        Self::Unpacked(len, unsafe {
            transmute::<NonNull<dyn Unpack + '_>, NonNull<dyn Unpack>>(target.into())
        })
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        match *self {
            Self::Contiguous(RawSlice { len, .. })
            | Self::Packed(len, _)
            | Self::Unpacked(len, _) => len,
        }
    }

    #[inline(always)]
    pub(crate) fn contiguous(&self) -> Option<&RawSlice> {
        if let Self::Contiguous(bytes) = self { Some(bytes) } else { None }
    }

    pub(super) fn shorten(&mut self, most: usize) {
        let (Self::Contiguous(RawSlice { len, .. })
        | Self::Packed(len, _)
        | Self::Unpacked(len, _)) = self;
        *len = most.min(*len);
    }

    /// The first `len` bytes of contiguous memory and the rest, if it has more.
    #[inline(always)]
    pub(crate) fn split_at(self, len: usize) -> Option<(Self, Self)> {
        let &RawSlice { start, len: whole } = self.contiguous().filter(|it| it.len > len)?;
        let rest = RawSlice { start: start.wrapping_add(len), len: whole - len };
        Some((Self::Contiguous(RawSlice { start, len }), Self::Contiguous(rest)))
    }

    /// The address of contiguous memory.
    pub(crate) fn start(&self) -> Option<*mut u8> {
        self.contiguous().map(|bytes| bytes.start)
    }

    /// Fills `room` from a send that has not finished. Panics unless the bytes are there.
    #[inline(always)]
    pub(crate) fn read(&self, offset: usize, room: &mut [u8]) {
        match *self {
            Self::Contiguous(bytes) => copy_slice(&bytes.bytes()[offset..][..room.len()], room),
            // SAFETY: by `packed`, it is ours to call.
            Self::Packed(_, mut source) => unsafe { source.as_mut() }.pack(offset, room),
            Self::Unpacked(..) => unreachable!("a receive's memory is not sent"),
        }
    }

    /// For a receive that has not finished. Panics unless the bytes fit.
    #[inline(always)]
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset <= self.len() && bytes.len() <= self.len() - offset);
        match *self {
            // SAFETY: the range is inside the buffer, which by `new` is ours to write.
            Self::Contiguous(RawSlice { start, .. }) => unsafe {
                copy(bytes.as_ptr(), start.wrapping_add(offset), bytes.len(), Stores::Cached);
            },
            // SAFETY: by `unpacked`, it is ours to call.
            Self::Unpacked(_, mut target) => unsafe { target.as_mut() }.unpack(offset, bytes),
            Self::Packed(..) => unreachable!("a send's memory is not written"),
        }
    }

    /// A copy of a send's bytes, with `tail` after them. `None` if there is no memory for it.
    pub(super) fn to_vec(self, tail: &[u8]) -> Option<Vec<u8>> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(self.len().checked_add(tail.len())?).ok()?;
        if let Some(bytes) = self.contiguous() {
            copy.extend_from_slice(bytes.bytes());
        } else {
            copy.resize(self.len(), 0);
            self.read(0, &mut copy);
        }
        copy.extend_from_slice(tail);
        Some(copy)
    }
}
