//! UCX's status codes. A code alone seldom says enough, so each failure is also explained on standard error.

use std::{
    fmt, ptr,
    sync::{Mutex, OnceLock, PoisonError},
};

use super::abi::*;
use crate::{Error, Loss, WindowError, engine::Refusal, log::Log};

/// After this many different explanations, no more are given.
const MOST_SAID: usize = 64;

/// The level of the first context.
pub(super) static LOG: OnceLock<Log> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Status(pub(super) i8);

pub(super) type Answer<T = ()> = Result<T, Status>;

impl Status {
    pub(super) const OK: Self = Self(UCS_OK);
    pub(super) const IN_PROGRESS: Self = Self(UCS_INPROGRESS);
    pub(super) const CANCELLED: Self = Self(UCS_ERR_CANCELED);
    pub(super) const NO_RESOURCE: Self = Self(UCS_ERR_NO_RESOURCE);

    /// Runs the body of a function that returns a status.
    #[inline(always)]
    pub(super) fn of(body: impl FnOnce() -> Answer) -> Self {
        body().err().unwrap_or(Self::OK)
    }

    /// The same for one that returns a request, null or a status.
    #[inline(always)]
    pub(super) fn or_request(body: impl FnOnce() -> Answer<Pointer>) -> Pointer {
        body().unwrap_or_else(Self::pointer)
    }

    #[inline(always)]
    pub(super) fn pointer(self) -> Pointer {
        ptr::without_provenance_mut(self.0 as usize)
    }

    /// What a function that may return a request has said, if it is not that.
    pub(super) fn in_pointer(pointer: Pointer) -> Option<Self> {
        i8::try_from(pointer.addr() as isize).ok().map(Self)
    }

    /// The first failure.
    #[inline(always)]
    pub(super) fn and(self, later: Self) -> Self {
        if self == Self::OK { later } else { self }
    }

    /// The code, with nothing said.
    pub(super) fn of_loss(loss: &Loss) -> Self {
        Self(match loss {
            Loss::Closed | Loss::Died | Loss::Forgotten => UCS_ERR_CONNECTION_RESET,
            Loss::ClosedHere => UCS_ERR_CANCELED,
            Loss::Rejected => UCS_ERR_REJECTED,
            Loss::Unreachable(_) => UCS_ERR_ENDPOINT_TIMEOUT,
            _ => UCS_ERR_UNREACHABLE,
        })
    }
}

impl From<Error> for Status {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Truncated { .. } => return Self(UCS_ERR_MESSAGE_TRUNCATED),
            Error::Cancelled => return Self::CANCELLED,
            Error::WouldBlock => return Self::NO_RESOURCE,
            Error::Peer { cause: Loss::ClosedHere, .. } => return Self::CANCELLED,
            Error::Peer { cause, .. } => Self::of_loss(cause).0,
            Error::Address(_) => UCS_ERR_INVALID_ADDR,
            Error::Window(WindowError::Interrupted) | Error::Cuda(_) => UCS_ERR_IO_ERROR,
            Error::System { cause, .. } if cause.kind() == std::io::ErrorKind::OutOfMemory => {
                UCS_ERR_NO_MEMORY
            }
            Error::System { .. } => UCS_ERR_IO_ERROR,
            _ => UCS_ERR_INVALID_PARAM,
        };
        fail(code, error)
    }
}

impl From<Refusal> for Status {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        Error::from(refusal).into()
    }
}

#[cold]
pub(super) fn fail(code: i8, why: impl fmt::Display) -> Status {
    say_once(Log::error, why);
    Status(code)
}

#[cold]
pub(super) fn invalid(why: impl fmt::Display) -> Status {
    fail(UCS_ERR_INVALID_PARAM, why)
}

/// A caller may be trying whether it works, so this is only a warning.
#[cold]
pub(super) fn unsupported(what: &str, instead: &str) -> Status {
    warn(format_args!("{what} is not supported; {instead}"));
    Status(UCS_ERR_UNSUPPORTED)
}

#[cold]
pub(super) fn warn(why: impl fmt::Display) {
    say_once(Log::warn, why);
}

fn say_once(say: fn(Log, fmt::Arguments<'_>), why: impl fmt::Display) {
    static SAID: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let (why, mut said) = (why.to_string(), SAID.lock().unwrap_or_else(PoisonError::into_inner));
    if said.len() < MOST_SAID && !said.contains(&why) {
        say(LOG.get().copied().unwrap_or_default(), format_args!("{why}"));
        said.push(why);
    }
}
