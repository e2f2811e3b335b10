//! The epoll user data of each descriptor.

use crate::protocol::PeerId;

/// What a descriptor in the poller stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token {
    Listener,
    /// An accepted connection that has not sent `Hello` yet.
    Unidentified(u32),
    Socket(PeerId),
    /// The process of the workers whose ids have this [`key`](Self::key).
    Exit(u64),
    Timer,
    /// A descriptor that only wakes the worker. Whoever registered it drains it.
    Alarm,
}

const KIND: u32 = 56;

impl Token {
    pub(super) fn key(worker: u64) -> u64 {
        worker % (1 << KIND)
    }

    pub(super) fn pack(self) -> u64 {
        let (kind, number) = match self {
            Self::Listener => (0, 0),
            Self::Unidentified(number) => (1, number.into()),
            Self::Socket(peer) => (2, peer.0.into()),
            Self::Exit(key) => (3, key),
            Self::Timer => (4, 0),
            Self::Alarm => (5, 0),
        };
        kind << KIND | number
    }

    pub(super) fn unpack(token: u64) -> Self {
        match (token >> KIND, token as u32) {
            (0, _) => Self::Listener,
            (1, number) => Self::Unidentified(number),
            (2, peer) => Self::Socket(PeerId(peer)),
            (3, _) => Self::Exit(Self::key(token)),
            (4, _) => Self::Timer,
            _ => Self::Alarm,
        }
    }
}
