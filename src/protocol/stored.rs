//! A message that has arrived before its receive, and the compact form in which it waits.

use super::message::{Arrival, Label, OpId, PeerId, Region, Ticket};

/// A message of up to this length takes no allocation.
pub(super) const SHORT: usize = 30;
/// Stands for an absent address or offset, as it does on the wire.
const NONE: u64 = u64::MAX;

#[derive(Debug)]
pub(super) enum Body {
    /// Shorter than the message while the rest is on its way. A synchronous send has a ticket.
    Bytes(Vec<u8>, Option<Ticket>),
    Offered(Offer),
}

/// How the bytes of a message can be fetched.
#[derive(Debug)]
pub(super) struct Offer {
    pub(super) ticket: Ticket,
    pub(super) region: Region,
    pub(super) keys: Option<Box<[u8]>>,
}

/// A message that a receive has given back. Its bytes are in that one's buffer, or on their way there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Returned {
    pub(crate) holder: OpId,
    /// Orders the returned messages, as a number that wraps.
    pub(crate) order: u32,
}

/// A message's length and body, in four words.
#[derive(Debug)]
pub(super) enum Content {
    /// All its bytes are here, and its sender wants no answer.
    Short(u8, [u8; SHORT]),
    /// The same.
    Long(Vec<u8>),
    /// An offer without keys.
    Offered {
        ticket: Ticket,
        len: usize,
        address: u64,
        heap_offset: u64,
    },
    Returned(usize, Returned),
    Other(Box<(usize, Body)>),
}

impl Content {
    pub(super) const EMPTY: Self = Self::Short(0, [0; SHORT]);

    pub(super) fn new(len: usize, body: Body) -> Self {
        match body {
            Body::Bytes(bytes, None) if bytes.len() == len => Self::Long(bytes),
            Body::Offered(Offer { ticket, region, keys: None }) => {
                let (address, heap_offset) =
                    (region.address.unwrap_or(NONE), region.heap_offset.unwrap_or(NONE));
                Self::Offered { ticket, len, address, heap_offset }
            }
            other => Self::Other(Box::new((len, other))),
        }
    }

    /// A copy of a whole message.
    #[inline(always)]
    pub(super) fn copy_of(bytes: &[u8]) -> Self {
        let mut room = [0; SHORT];
        let Some(start) = room.get_mut(..bytes.len()) else { return Self::Long(bytes.to_vec()) };
        start.copy_from_slice(bytes);
        Self::Short(bytes.len() as u8, room)
    }

    pub(super) fn into_body(self) -> Body {
        match (self.region(), self) {
            (_, Self::Short(len, bytes)) => Body::Bytes(bytes[..len.into()].to_vec(), None),
            (_, Self::Long(bytes)) => Body::Bytes(bytes, None),
            (region, Self::Offered { ticket, .. }) => {
                Body::Offered(Offer { ticket, region: region.unwrap_or_default(), keys: None })
            }
            (_, Self::Returned(..)) => unreachable!("`take_returned` takes it"),
            (_, Self::Other(other)) => other.1,
        }
    }

    #[inline(always)]
    pub(super) fn arrival(&self, source: PeerId, label: Label) -> Arrival {
        let len = match self {
            Self::Short(len, _) => usize::from(*len),
            Self::Long(bytes) => bytes.len(),
            Self::Offered { len, .. } | Self::Returned(len, _) => *len,
            Self::Other(other) => other.0,
        };
        Arrival { source, label, len }
    }

    /// The bytes, if they are all here and their sender wants no answer.
    #[inline(always)]
    pub(super) fn plain(&self) -> Option<&[u8]> {
        match self {
            Self::Short(len, bytes) => Some(&bytes[..usize::from(*len)]),
            Self::Long(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub(super) fn is_whole(&self) -> bool {
        match self {
            Self::Short(..) | Self::Long(_) => true,
            Self::Offered { .. } | Self::Returned(..) => false,
            Self::Other(other) => {
                matches!(&other.1, Body::Bytes(bytes, _) if bytes.len() == other.0)
            }
        }
    }

    pub(super) fn returned(&self) -> Option<Returned> {
        if let Self::Returned(_, returned) = self { Some(*returned) } else { None }
    }

    /// Where the bytes are, if this is an offer.
    pub(super) fn region(&self) -> Option<Region> {
        let some = |word: u64| (word != NONE).then_some(word);
        match self {
            Self::Short(..) | Self::Long(_) | Self::Returned(..) => None,
            &Self::Offered { address, heap_offset, .. } => {
                Some(Region { address: some(address), heap_offset: some(heap_offset) })
            }
            Self::Other(other) => match &other.1 {
                Body::Bytes(..) => None,
                Body::Offered(offer) => Some(offer.region),
            },
        }
    }

    /// The send that waits for this message to be matched.
    #[inline(always)]
    pub(super) fn ticket(&self) -> Option<Ticket> {
        match self {
            Self::Short(..) | Self::Long(_) | Self::Returned(..) => None,
            Self::Offered { ticket, .. } => Some(*ticket),
            Self::Other(other) => match other.1 {
                Body::Bytes(_, ack) => ack,
                Body::Offered(Offer { ticket, .. }) => Some(ticket),
            },
        }
    }
}
