//! What can go wrong, and what the caller can do next.

use std::{io, sync::Arc};

use crate::status::{Endpoint, Status};

/// The result of a nearwire call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a wrong name or value. The text names the nearest valid one.
    #[error("{0}")]
    Setting(String),

    /// A CPU or NUMA node does not exist, or this process may not use it.
    #[error("{0}")]
    Placement(String),

    /// The job cannot start. The text says why.
    #[error("{0}")]
    Job(String),

    /// The bytes or text are not an address. Get it again from its worker.
    #[error("bad address: {0}")]
    Address(String),

    /// The bytes or text are not a window's key. Get it again from its window.
    #[error("bad key: {0}")]
    Key(String),

    /// An access to a window failed. The endpoint is unharmed.
    #[error(transparent)]
    Window(#[from] WindowError),

    /// The endpoint has failed for good, and so will all else that needs it. Messages from it that
    /// had arrived whole can still be received, and other endpoints are unharmed.
    #[error("{} {cause}", name.as_deref().map_or(endpoint.to_string(), String::from))]
    #[non_exhaustive]
    Peer {
        /// Which one.
        endpoint: Endpoint,
        /// From [`set_name`](crate::Worker::set_name). In a job, it is `rank N`.
        name: Option<Arc<str>>,
        /// What happened to it.
        cause: Loss,
    },

    /// A message was longer than the buffer, which holds its start. The rest is gone. Only
    /// [`recv_with`](crate::Worker::recv_with) leaves the whole message for another receive.
    #[error(
        "a message of {} bytes is longer than its buffer of {capacity}; use a longer buffer, or probe first",
        status.len
    )]
    #[non_exhaustive]
    Truncated {
        /// The whole message's description.
        status: Status,
        /// The length of the buffer. Zero from [`recv_with`](crate::Worker::recv_with).
        capacity: usize,
    },

    /// The endpoint has dropped an active message of ours, and perhaps later ones. It is otherwise
    /// unharmed.
    #[error("{endpoint} did not handle an active message for id {id}: {cause}")]
    #[non_exhaustive]
    Unhandled {
        /// Which one.
        endpoint: Endpoint,
        /// The handler that the message was for.
        id: u16,
        /// Why not.
        cause: &'static str,
    },

    /// The operation was cancelled before anything matched it.
    #[error("the operation was cancelled")]
    Cancelled,

    /// A signal or a waker has ended a blocking call of an
    /// [interruptible](crate::Worker::set_interruptible) worker.
    #[error("a signal or a waker has ended the wait; make the call again")]
    Woken,

    /// Nothing was sent, because the peer is behind. Make progress or sleep, and try again.
    #[error("the peer is behind; make progress, and try again")]
    WouldBlock,

    /// The call cannot work as it was made. The text says why.
    #[error("{0}")]
    Misuse(&'static str),

    /// There is no usable GPU, or CUDA has refused something. The text says which.
    #[error("CUDA: {0}")]
    Cuda(String),

    /// Contexts and workers do not survive a fork.
    #[error("this process is a fork of the one that made the context; make a new context here")]
    Forked,

    /// The operating system refused something. Other peers and operations are unharmed.
    #[error("cannot {action}: {}", explain(cause))]
    #[non_exhaustive]
    System {
        /// What nearwire was doing.
        action: &'static str,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
}

impl Error {
    /// For `map_err`: says which `action` the system refused.
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { action, cause: Arc::new(cause.into()) }
    }
}

/// How an endpoint failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Loss {
    /// Its process ended without dropping its worker, or a panic dropped the worker.
    #[error("died: its process was killed, crashed or exited, or its thread panicked")]
    Died,
    /// Its worker was dropped, or has closed its endpoint to this one.
    #[error("has closed its worker, or its endpoint")]
    Closed,
    /// This worker has [closed](crate::Worker::close) it.
    #[error("has been closed by this worker; connect again for a new endpoint")]
    ClosedHere,
    /// The listener's owner has turned the connection down.
    #[error("has rejected the connection")]
    Rejected,
    /// It failed or was closed, and so many others have since that nothing more is kept of it.
    #[error("failed or was closed long ago")]
    Forgotten,
    /// Nothing answers at its address.
    #[error("cannot be reached: {0}")]
    Unreachable(Arc<str>),
    /// One side could not set the connection up, or gave it up.
    #[error("is not connected: {0}")]
    Refused(Arc<str>),
    /// It sent something that nearwire never sends.
    #[error("sent corrupt data: {0}; look for a stray write in either process")]
    Corrupt(&'static str),
}

impl Loss {
    /// What both ends are told when the receiver has reached its limit.
    pub(crate) fn overrun() -> Self {
        Self::Refused(
            "the receiver holds too many messages that it has not asked for; receive them sooner, or \
             raise its NEARWIRE_UNEXPECTED_LIMIT if it trusts the sender"
                .into(),
        )
    }
}

/// Why an access to a window failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum WindowError {
    /// The window has been dropped.
    #[error("the key is stale: its window has been dropped; get a new key from the owner")]
    Stale,
    /// Some of the access lies outside the window. None of it was done.
    #[error("the access goes past the end of the window; check its offset and length")]
    OutOfBounds,
    /// An atomic's word does not lie at a multiple of its size. Nothing was done.
    #[error("the word is misaligned; put it at an address that is a multiple of its size")]
    Misaligned,
    /// A link failed under a put, so some of its bytes may be missing, or under an atomic, which may or may not have
    /// taken effect. Unless that was a fetch, signals and whatever follows a fence fail too until the next flush, and
    /// have no effect.
    #[error(
        "a link failed under a put, which may be incomplete, or an atomic, which may have taken effect; \
         flush, and then repeat the put or read the word"
    )]
    Interrupted,
}

/// The system's message, with the cure where it is a limit.
pub(crate) fn explain(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EMFILE) => {
            format!(
                "{error}; raise `ulimit -n`, allowing two for each local peer, and one for each over TCP"
            )
        }
        Some(libc::ENOMEM) => format!("{error}; check `ulimit -v` and vm.max_map_count"),
        _ => error.to_string(),
    }
}
