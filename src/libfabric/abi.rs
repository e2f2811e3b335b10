//! libfabric's types and constants, and its error numbers.
#![allow(dead_code, non_camel_case_types, non_upper_case_globals, unsafe_code, clippy::all)]
#![allow(clippy::undocumented_unsafe_blocks, unnecessary_transmutes, unsafe_op_in_unsafe_fn)]

use crate::{Error, Loss, WindowError};

include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));

/// `FI_ADDR_UNSPEC` and `FI_ADDR_NOTAVAIL`, whose casts hide them from bindgen.
pub(super) const NO_ADDRESS: fi_addr_t = u64::MAX;

/// A positive error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Errno(pub(super) i32);

pub(super) type Answer<T = ()> = Result<T, Errno>;

impl Errno {
    pub(super) const AGAIN: Self = Self(FI_EAGAIN as i32);
    pub(super) const AVAILABLE: Self = Self(FI_EAVAIL as i32);
    pub(super) const BAD_FLAGS: Self = Self(FI_EBADFLAGS as i32);
    pub(super) const BAD_STATE: Self = Self(FI_EOPBADSTATE as i32);
    pub(super) const BUSY: Self = Self(FI_EBUSY as i32);
    pub(super) const CANCELLED: Self = Self(FI_ECANCELED as i32);
    pub(super) const INVALID: Self = Self(FI_EINVAL as i32);
    pub(super) const NO_DATA: Self = Self(FI_ENODATA as i32);
    pub(super) const NO_ENTRY: Self = Self(FI_ENOENT as i32);
    pub(super) const NO_MEMORY: Self = Self(FI_ENOMEM as i32);
    pub(super) const NO_MESSAGE: Self = Self(FI_ENOMSG as i32);
    pub(super) const NO_OPTION: Self = Self(FI_ENOPROTOOPT as i32);
    pub(super) const NO_AV: Self = Self(FI_ENOAV as i32);
    pub(super) const NOT_OFFERED: Self = Self(FI_ENOSYS as i32);
    pub(super) const NOT_SUPPORTED: Self = Self(FI_EOPNOTSUPP as i32);
    pub(super) const TIMED_OUT: Self = Self(FI_ETIMEDOUT as i32);
    pub(super) const TOO_LONG: Self = Self(FI_EMSGSIZE as i32);
    pub(super) const TOO_SMALL: Self = Self(FI_ETOOSMALL as i32);

    pub(super) fn of(error: &Error) -> Self {
        Self(match error {
            Error::Truncated { .. } => FI_ETRUNC.into(),
            Error::Cancelled => FI_ECANCELED,
            Error::WouldBlock => FI_EAGAIN,
            // Open MPI's btl/ofi aborts on FI_ESHUTDOWN, and survives this.
            Error::Peer { cause: Loss::Closed | Loss::Died, .. } => FI_ECONNRESET,
            Error::Peer { .. } => FI_EHOSTUNREACH,
            Error::Key(_) | Error::Window(WindowError::Stale) => FI_EKEYREJECTED,
            Error::Window(WindowError::OutOfBounds) => FI_EACCES,
            Error::Window(WindowError::Interrupted) => FI_EIO,
            Error::System { cause, .. } => cause.raw_os_error().map_or(FI_EIO, |it| it as u64),
            _ => FI_EINVAL,
        } as i32)
    }
}
