//! Channels keep streams, active messages and collectives apart from tagged messages, on the same frames.
//!
//! A channel is the part of a context above the user's 32 bits, so matching costs no more for it.

use super::message::Label;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::FromRepr)]
pub(crate) enum Channel {
    Stream = 1,
    /// Active messages. The lower bits of the context are the handler's id.
    Request = 2,
    /// Those that handlers send. They never wait behind requests, so they cannot deadlock.
    Reply = 3,
    Collective = 4,
}

impl Channel {
    #[inline(always)]
    pub(crate) const fn context(self, number: u32) -> u64 {
        (self as u64) << 32 | number as u64
    }

    /// `None` for a tagged message.
    pub(crate) fn of(context: u64) -> Option<Self> {
        Self::from_repr((context >> 32) as usize)
    }
}

impl Label {
    #[inline(always)]
    pub(crate) fn is_active(&self) -> bool {
        self.context >> 33 == 1
    }
}
