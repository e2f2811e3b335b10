//! Checks what C passes in, and gives it a Rust type.

use std::{
    ffi::c_void,
    mem::MaybeUninit,
    ptr::{self, NonNull},
    slice,
    time::Duration,
};

use super::error::{Fault, Outcome, guard, nw_error};
use crate::{Endpoint, Status};

/// A peer, as one worker knows it. It holds no resources, and can be compared with `==`.
pub type nw_endpoint = u64;
/// No endpoint. As a source, it accepts any.
pub const NW_ANY_SOURCE: nw_endpoint = 0;
/// As a timeout in nanoseconds, any negative number waits for ever, and 0 polls once.
#[expect(dead_code, reason = "it is for the header")]
pub const NW_FOREVER: i64 = -1;
/// Options that are longer than this are taken for garbage.
const LONGEST_OPTIONS: usize = 4096;

/// Describes a message, or an access to a window.
#[repr(C)]
pub struct nw_status {
    /// Who sent it, or the window's owner. It can be sent to.
    pub source: nw_endpoint,
    /// The whole tag.
    pub tag: u64,
    /// The sender's immediate data, or a fetch's old value.
    pub data: u64,
    /// Its whole length, even if it was truncated.
    pub len: usize,
    /// The context in which it was sent.
    pub context: u32,
}

impl From<Status> for nw_status {
    #[inline]
    fn from(Status { source, tag, context, data, len }: Status) -> Self {
        Self { source: number(source), tag, data, len, context }
    }
}

#[inline]
pub(super) fn number(Endpoint { owner, number }: Endpoint) -> nw_endpoint {
    !(u64::from(owner) << 32 | u64::from(number))
}

/// The worker refuses one that is not its own.
#[inline]
pub(super) fn endpoint(number: nw_endpoint) -> Endpoint {
    Endpoint { owner: (!number >> 32) as u32, number: !number as u32 }
}

#[inline]
pub(super) fn source(number: nw_endpoint) -> Option<Endpoint> {
    (number != NW_ANY_SOURCE).then(|| endpoint(number))
}

#[inline]
pub(super) fn timeout(nanoseconds: i64) -> Option<Duration> {
    u64::try_from(nanoseconds).ok().map(Duration::from_nanos)
}

/// Null stands for no bytes.
#[inline(always)]
pub(super) fn span(start: *const c_void, len: usize) -> Outcome<*mut [u8]> {
    usual_span(start, len).map_or_else(
        || {
            odd_span(start.cast_mut().cast(), len)
                .map(|start| ptr::slice_from_raw_parts_mut(start.as_ptr(), len))
        },
        Ok,
    )
}

/// One comparison passes every length that memory can have, at every address that it can.
#[inline(always)]
pub(super) fn usual_span(start: *const c_void, len: usize) -> Option<*mut [u8]> {
    ((start.addr().wrapping_sub(1) | len) <= isize::MAX as usize).then_some(())?;
    // SAFETY: null less one is above the limit.
    let start = unsafe { NonNull::new_unchecked(start.cast_mut().cast()) };
    Some(ptr::slice_from_raw_parts_mut(start.as_ptr(), len))
}

#[cold]
fn odd_span(start: *mut u8, len: usize) -> Outcome<NonNull<u8>> {
    match NonNull::new(start).or_else(|| (len == 0).then(NonNull::dangling)) {
        None => Err(Fault::Argument("a buffer is null but has a length; pass 0, or its address")),
        Some(start) if len > isize::MAX as usize || start.addr().checked_add(len).is_none() => {
            Err(Fault::Argument("a length is longer than memory; was it negative?"))
        }
        Some(start) => Ok(start),
    }
}

/// # Safety
/// The header's terms, for as long as the result is used.
#[inline]
pub(super) unsafe fn input<'a>(start: *const c_void, len: usize) -> Outcome<&'a [u8]> {
    // SAFETY: the caller's promise.
    span(start, len).map(|bytes| unsafe { &*bytes })
}

/// # Safety
/// As for [`input`].
#[inline]
pub(super) unsafe fn output<'a>(start: *mut c_void, len: usize) -> Outcome<&'a mut [u8]> {
    // SAFETY: the caller's promise.
    span(start, len).map(|bytes| unsafe { &mut *bytes })
}

/// Where a result must go. Take it before doing anything, so that nothing is done in vain.
///
/// # Safety
/// As for [`input`].
#[inline]
pub(super) unsafe fn result<'a, T>(
    to: *mut T,
    name: &'static str,
) -> Outcome<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { to.cast::<MaybeUninit<T>>().as_mut() }.ok_or(Fault::Null(name))
}

/// Stores a result that the caller may not want.
///
/// # Safety
/// As for [`input`].
#[inline]
pub(super) unsafe fn offer<T>(to: *mut T, value: impl Into<T>) {
    if !to.is_null() {
        // SAFETY: the caller's promise.
        unsafe { to.write(value.into()) };
    }
}

/// # Safety
/// As for [`input`].
#[inline]
pub(super) unsafe fn handle<'a, T>(handle: *const T, name: &'static str) -> Outcome<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { handle.as_ref() }.ok_or(Fault::Null(name))
}

/// Makes a handle. After a failure it is null.
///
/// # Safety
/// As for [`input`].
pub(super) unsafe fn create<T>(to: *mut *mut T, make: impl FnOnce() -> Outcome<T>) -> nw_error {
    guard(|| {
        // SAFETY: the caller's promise.
        let to = unsafe { result(to, "the result") }?.write(ptr::null_mut());
        *to = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// # Safety
/// The handle is null, or came from `Box::into_raw` and is not used again.
pub(super) unsafe fn destroy<T>(handle: *mut T) -> nw_error {
    guard(|| {
        // SAFETY: the caller's promise.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    })
}

/// Reads options that may be from an older or a newer header. What they lack is zero.
///
/// # Safety
/// `T` begins with its size, has no padding, and may hold any bits. `given` is null or that long.
#[inline(always)]
pub(super) unsafe fn options<T>(given: *const T) -> Outcome<T> {
    // SAFETY: the caller's promise.
    unsafe {
        match given.cast::<usize>().as_ref() {
            None => Ok(std::mem::zeroed()),
            Some(&size) if size == size_of::<T>() => Ok(given.read()),
            Some(_) => other_options(given).map(|options| ptr::read_volatile(&options)),
        }
    }
}

/// # Safety
/// As for [`options`], and `given` is not null.
#[cold]
unsafe fn other_options<T>(given: *const T) -> Outcome<T> {
    let mut options = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's promise.
    unsafe {
        let size = given.cast::<usize>().read();
        if !(size_of::<usize>()..=LONGEST_OPTIONS).contains(&size) {
            return Err(Fault::Argument("the options' `size` is wrong; set it with sizeof"));
        }
        let bytes = slice::from_raw_parts(given.cast::<u8>(), size);
        let (known, newer) = bytes.split_at(size.min(size_of::<T>()));
        if newer.iter().any(|&byte| byte != 0) {
            return Err(Fault::Argument("an option is newer than this library; upgrade it"));
        }
        known.as_ptr().copy_to_nonoverlapping(options.as_mut_ptr().cast(), known.len());
        Ok(options.assume_init())
    }
}

pub(super) fn flags(flags: u32, known: u32) -> Outcome<u32> {
    let unknown = Fault::Argument("a flag is unknown; zero the options first, or upgrade nearwire");
    if flags & !known == 0 { Ok(flags) } else { Err(unknown) }
}

pub(super) fn length(len: usize) -> Outcome<usize> {
    span(NonNull::dangling().as_ptr(), len).map(|_| len)
}
