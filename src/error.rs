//! What can go wrong, and what the caller can do next.

use std::{io, sync::Arc};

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

    /// The operating system refused something. Other peers and operations are unharmed.
    #[error("cannot {action}: {cause}")]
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
