//! The epoll user data of each descriptor.

use crate::protocol::PeerId;

/// What a descriptor in the poller stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token {
    Listener,
    /// An accepted connection that has not sent `Hello` yet.
    Unidentified(u32),
    Socket(PeerId),
    Exit(PeerId),
    /// A descriptor that only wakes the worker. Whoever registered it drains it.
    Alarm,
}

impl Token {
    pub(super) fn pack(self) -> u64 {
        let (kind, number) = match self {
            Self::Listener => (0, 0),
            Self::Unidentified(number) => (1, number),
            Self::Socket(peer) => (2, peer.0),
            Self::Exit(peer) => (3, peer.0),
            Self::Alarm => (4, 0),
        };
        kind << 32 | u64::from(number)
    }

    pub(super) fn unpack(token: u64) -> Self {
        match (token >> 32, token as u32) {
            (0, _) => Self::Listener,
            (1, number) => Self::Unidentified(number),
            (2, peer) => Self::Socket(PeerId(peer)),
            (3, peer) => Self::Exit(PeerId(peer)),
            _ => Self::Alarm,
        }
    }
}
