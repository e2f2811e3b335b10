//! Active messages. They travel as any other, but no receive matches them: the engine either takes
//! one where it lies, or is told that it has been stored.
//!
//! ```text
//! short, or with no header   Whole              ->
//! any other                  Header, Body      ->
//! not handled                                       <- Refusal
//! ```

use super::{
    Protocol,
    channel::Channel,
    message::{Arrival, EAGER_FLOOR, Label, PeerId},
};

/// The longest header, and the most that a header and a payload may be to travel as one.
pub(crate) const INLINE: usize = EAGER_FLOOR;

/// Why a receiver did not handle a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::IntoStaticStr)]
pub(crate) enum Nack {
    #[strum(to_string = "no handler has that id: it was removed, or the worker closed without one")]
    NoHandler,
    #[strum(to_string = "there was no room for the payload; give it a buffer that is long enough")]
    NoRoom,
    #[strum(to_string = "the handler panicked")]
    Panicked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// The payload, and then a header of this length. In that order the payload stays aligned.
    Whole(usize),
    /// The header of the next message in its channel, unless that has been cancelled.
    Header,
    Body,
    Refusal(Nack),
}

/// What an active message's label says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ActiveLabel {
    pub(crate) channel: Channel,
    pub(crate) id: u16,
    pub(crate) part: Part,
    /// The front end's own.
    pub(crate) word: u32,
}

impl ActiveLabel {
    #[inline(always)]
    pub(crate) fn label(self) -> Label {
        let (data, tag) = match self.part {
            Part::Whole(header) => (0, header as u64),
            Part::Header => (1, 0),
            Part::Body => (2, 0),
            Part::Refusal(nack) => (3, nack as u64),
        };
        let data = data | u64::from(self.word) << 32;
        Label { context: self.channel.context(self.id.into()), tag, data }
    }

    /// `None` unless a correct sender could have sent it as an active message.
    #[inline(always)]
    pub(crate) fn of(&Arrival { label, len, .. }: &Arrival) -> Option<Self> {
        let channel = match label.context >> 16 {
            upper if upper == Channel::Request.context(0) >> 16 => Channel::Request,
            upper if upper == Channel::Reply.context(0) >> 16 => Channel::Reply,
            _ => return None,
        };
        let part = match (label.data as u32, label.tag as usize) {
            (0, header) if header == 0 || (header <= len && len <= INLINE) => Part::Whole(header),
            (1, 0) if len <= INLINE => Part::Header,
            (2, 0) => Part::Body,
            (3, nack) if len == 0 && channel == Channel::Reply => {
                Part::Refusal(Nack::from_repr(nack)?)
            }
            _ => return None,
        };
        Some(Self { channel, id: label.context as u16, part, word: (label.data >> 32) as u32 })
    }
}

impl Protocol {
    /// Whether the last eager message from `source` has more frames to come.
    pub(crate) fn is_assembling(&self, source: PeerId) -> bool {
        self.peers[source.index()].inbox.assembly.is_some()
    }
}
