//! Error codes, the last error's message, and the barrier that stops panics.

use std::{
    any::Any,
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{AssertUnwindSafe, catch_unwind},
};

use crate::{Error, WindowError, engine::Refusal};

/// What a call returns. Later releases may add codes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum nw_error {
    /// Success.
    NW_OK = 0,
    /// An argument is null or bad, or the call cannot work as it was made.
    NW_ERR_ARGUMENT = 1,
    /// What was waited for has not happened yet.
    NW_ERR_TIMEOUT = 2,
    /// Nothing was sent, because the peer is behind.
    NW_ERR_WOULD_BLOCK = 3,
    /// The operation was cancelled before anything matched it.
    NW_ERR_CANCELLED = 4,
    /// The message was longer than the buffer, which holds its start. The status is filled in.
    NW_ERR_TRUNCATED = 5,
    /// An endpoint has failed for good. The others are unharmed.
    NW_ERR_PEER = 6,
    /// The peer has dropped an active message, for lack of a handler or of room.
    NW_ERR_UNHANDLED = 7,
    /// The window has been destroyed.
    NW_ERR_STALE = 8,
    /// The access goes past the end of the window, or its word is misaligned.
    NW_ERR_BOUNDS = 9,
    /// A link failed under a put. Flush, and then repeat it.
    NW_ERR_INTERRUPTED = 10,
    /// A setting is wrong, or names a CPU or node that cannot be used.
    NW_ERR_SETTING = 11,
    /// The job cannot start.
    NW_ERR_JOB = 12,
    /// This process is a fork of the one that made the context.
    NW_ERR_FORKED = 13,
    /// The operating system refused something.
    NW_ERR_SYSTEM = 14,
    /// A fault in nearwire. Destroy the worker.
    NW_ERR_INTERNAL = 15,
    /// A signal or a waker has ended the wait. See `nw_set_interruptible`.
    NW_ERR_WOKEN = 16,
}

pub(super) type Outcome<T = ()> = Result<T, Fault>;

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(transparent)]
    Library(#[from] Error),
    #[error("`{0}` is null; pass a valid pointer")]
    Null(&'static str),
    #[error("{0}")]
    Argument(&'static str),
    #[error("it has not happened yet; wait again, or for longer")]
    Timeout,
    #[error("nearwire has a fault; please report it: {0}")]
    Panic(String),
}

impl From<Refusal> for Fault {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        Error::from(refusal).into()
    }
}

impl Fault {
    fn code(&self) -> nw_error {
        use nw_error::*;
        match self {
            Self::Null(_) | Self::Argument(_) => NW_ERR_ARGUMENT,
            Self::Timeout => NW_ERR_TIMEOUT,
            Self::Panic(_) => NW_ERR_INTERNAL,
            Self::Library(error) => match error {
                Error::Setting(_) | Error::Placement(_) => NW_ERR_SETTING,
                Error::Job(_) => NW_ERR_JOB,
                Error::Address(_) | Error::Key(_) | Error::Misuse(_) => NW_ERR_ARGUMENT,
                Error::Window(WindowError::Stale) => NW_ERR_STALE,
                Error::Window(WindowError::OutOfBounds | WindowError::Misaligned) => NW_ERR_BOUNDS,
                Error::Window(WindowError::Interrupted) => NW_ERR_INTERRUPTED,
                Error::Peer { .. } => NW_ERR_PEER,
                Error::Truncated { .. } => NW_ERR_TRUNCATED,
                Error::Unhandled { .. } => NW_ERR_UNHANDLED,
                Error::Cancelled => NW_ERR_CANCELLED,
                Error::WouldBlock => NW_ERR_WOULD_BLOCK,
                Error::Woken => NW_ERR_WOKEN,
                Error::Forked => NW_ERR_FORKED,
                Error::System { .. } | Error::Cuda(_) => NW_ERR_SYSTEM,
            },
        }
    }

    pub(super) fn into_error(self) -> Error {
        match self {
            Self::Library(error) => error,
            other => Error::Setting(other.to_string()),
        }
    }

    #[cold]
    fn of_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
        Self::Panic(text.or_else(|| payload.downcast_ref().cloned()).unwrap_or_default())
    }

    #[cold]
    fn record(self) -> nw_error {
        let code = self.code();
        // A host may still call while its thread ends.
        let _ = LAST.try_with(|last| last.borrow_mut().0 = Some(self));
        code
    }
}

thread_local! {
    /// The fault is put into words only when asked for, because polling fails all the time.
    static LAST: RefCell<(Option<Fault>, CString)> = RefCell::default();
}

/// The whole body of every call.
#[inline(always)]
pub(super) fn guard(call: impl FnOnce() -> Outcome) -> nw_error {
    catch(
        #[inline(always)]
        || call().map_or_else(Fault::record, |()| nw_error::NW_OK),
    )
    .unwrap_or_else(|code| code)
}

/// Turns a panic into an error.
#[inline(always)]
pub(super) fn catch<R>(call: impl FnOnce() -> R) -> Result<R, nw_error> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|payload| Fault::of_panic(payload).record())
}

/// The cause and cure of this thread's last error, or "". It is valid until the thread asks again.
#[unsafe(no_mangle)]
pub extern "C" fn nw_last_error() -> *const c_char {
    let describe = |last: &RefCell<(Option<Fault>, CString)>| {
        let (fault, text) = &mut *last.borrow_mut();
        if let Some(fault) = fault.take() {
            *text = CString::new(fault.to_string().replace('\0', " ")).unwrap_or_default();
        }
        text.as_ptr()
    };
    LAST.try_with(describe).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        assert_eq!(guard(|| panic!("slot {}", 7)), nw_error::NW_ERR_INTERNAL);
        // SAFETY: the text lasts until the next call.
        let text = unsafe { CStr::from_ptr(nw_last_error()) };
        assert!(text.to_str().unwrap().ends_with("slot 7"));
    }
}
