//! One-sided frames as bytes. They share one kind. A put or a reply with a short payload has a short header,
//! so that it fits in one line.
//!
//! | word | holds |
//! |---|---|
//! | 0 | a byte each for the kind, the request, the operator and the width |
//! | 1, 2 | the window and the offset; a reply's value and refusals |
//! | 3, 4 | a get's length; an atomic's operand and comparand; a lease's address, and its key and rail |

use crate::protocol::wire::{
    Head, LONG_HEAD, ONE_SIDED, SHORT_HEAD, SHORT_PAYLOAD, Violation, to_bytes, to_words,
};

/// Names a window to its worker. Numbers are random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowId(pub(crate) u64);

/// A place in one of the target's windows. Nothing about it has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spot {
    pub(crate) window: WindowId,
    pub(crate) offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum Operator {
    Add,
    And,
    Or,
    Xor,
    Swap,
    CompareSwap,
}

/// The bytes in an atomic's word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum Width {
    Four = 4,
    Eight = 8,
}

/// An atomic change to one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Update {
    pub(crate) operator: Operator,
    pub(crate) width: Width,
    pub(crate) operand: u64,
    /// For `CompareSwap`.
    pub(crate) expected: u64,
}

impl Update {
    /// Adds to an 8-byte word.
    pub(crate) const fn add(operand: u64) -> Self {
        Self { operator: Operator::Add, width: Width::Eight, operand, expected: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// Stores the payload. It has no reply.
    Put(Spot),
    /// The same, with a reply.
    ConfirmedPut(Spot),
    /// Asks for at most one frame's worth of bytes.
    Get(Spot, u32),
    /// It has no reply.
    Atomic(Spot, Update),
    /// An atomic whose reply holds the old value.
    Fetch(Spot, Update),
    /// Asks for nothing but a reply.
    Flush,
    Reply(Reply),
    /// A window has changed through mapped memory, and its owner had asked to be told.
    Wake,
    /// Asks to do atomics on this word by the card. It is answered only if that is granted.
    Borrow(Spot),
    Lent(Spot, Lease),
}

/// How a card reaches one word, through one rail of its owner's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lease {
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) rail: u8,
}

/// Answers the oldest unanswered request, and confirms all that came before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reply {
    pub(crate) value: u64,
    /// The request named no place in a window.
    pub(crate) refused: bool,
    /// So did one that has no reply, since the last reply.
    pub(crate) refused_earlier: bool,
    /// The cause was not that, but a card that failed under an atomic.
    pub(crate) interrupted: bool,
}

const PUT: u8 = 1;
const GET: u8 = 2;
const ATOMIC: u8 = 3;
const FETCH: u8 = 4;
const FLUSH: u8 = 5;
const REPLY: u8 = 6;
const WAKE: u8 = 7;
const CONFIRMED_PUT: u8 = 8;
const BORROW: u8 = 9;
const LENT: u8 = 10;

impl Frame {
    /// Whether these bytes are for [`decode`](Self::decode), and not part of a message.
    #[inline]
    pub(crate) fn is_one_sided(frame: &[u8]) -> bool {
        frame.first() == Some(&ONE_SIDED)
    }

    /// The frame, if it is one of those that lend words to a card, which are the engine's business.
    #[inline]
    pub(crate) fn about_lease(frame: &[u8]) -> Option<Self> {
        matches!(frame.get(1), Some(&(BORROW | LENT))).then(|| Some(Self::decode(frame).ok()?.0))?
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Put(_) | Self::ConfirmedPut(_) => "bytes for a window",
            Self::Get(..) => "a request for a window's bytes",
            Self::Atomic(..) | Self::Fetch(..) => "an atomic",
            Self::Flush => "a flush",
            Self::Reply(_) => "a window's reply",
            Self::Wake => "news of a signal",
            Self::Borrow(_) => "a request for a word",
            Self::Lent(..) => "the key of a word",
        }
    }

    #[inline]
    pub(crate) fn encode(&self, payload: usize) -> Head {
        let first = |request: u8| u64::from(ONE_SIDED) | u64::from(request) << 8;
        let long = |words: &[u64]| Head::Long(to_bytes(words));
        let least = |words: [u64; 3]| {
            if payload <= SHORT_PAYLOAD { Head::Short(to_bytes(&words)) } else { long(&words) }
        };
        let atomic = |request, spot: Spot, Update { operator, width, operand, expected }| {
            let first = first(request) | (operator as u64) << 16 | (width as u64) << 24;
            long(&[first, spot.window.0, spot.offset, operand, expected])
        };
        match *self {
            Self::Put(spot) => least([first(PUT), spot.window.0, spot.offset]),
            Self::ConfirmedPut(spot) => least([first(CONFIRMED_PUT), spot.window.0, spot.offset]),
            Self::Get(spot, len) => long(&[first(GET), spot.window.0, spot.offset, len.into()]),
            Self::Atomic(spot, update) => atomic(ATOMIC, spot, update),
            Self::Fetch(spot, update) => atomic(FETCH, spot, update),
            Self::Flush => long(&[first(FLUSH)]),
            Self::Reply(Reply { value, refused, refused_earlier, interrupted }) => {
                let refusals = u64::from(refused)
                    | u64::from(refused_earlier) << 1
                    | u64::from(interrupted) << 2;
                least([first(REPLY), value, refusals])
            }
            Self::Wake => long(&[first(WAKE)]),
            Self::Borrow(spot) => long(&[first(BORROW), spot.window.0, spot.offset]),
            Self::Lent(spot, Lease { address, key, rail }) => {
                let way = u64::from(key) | u64::from(rail) << 32;
                long(&[first(LENT), spot.window.0, spot.offset, address, way])
            }
        }
    }

    /// Copies the header out of `frame`, checks it, and returns it with the payload.
    pub(crate) fn decode(frame: &[u8]) -> Result<(Self, &[u8]), Violation> {
        const UNKNOWN: Violation = Violation("a one-sided frame is of no known kind");
        const CUT: Violation = Violation("a frame is shorter than its header");
        let (head, rest) = frame.split_first_chunk::<SHORT_HEAD>().ok_or(CUT)?;
        let [first, window, offset] = to_words(head);
        let [_, request, operator, width, ..] = first.to_le_bytes();
        let (more, payload) = match request {
            PUT | CONFIRMED_PUT | REPLY if rest.len() <= SHORT_PAYLOAD => {
                (&[0; SHORT_PAYLOAD], rest)
            }
            _ => rest.split_first_chunk::<{ LONG_HEAD - SHORT_HEAD }>().ok_or(CUT)?,
        };
        let [operand, expected] = to_words(more);
        let spot = Spot { window: WindowId(window), offset };
        let update = || {
            let operator = Operator::from_repr(operator.into()).ok_or(UNKNOWN)?;
            let width = Width::from_repr(width.into()).ok_or(UNKNOWN)?;
            Ok(Update { operator, width, operand, expected })
        };
        let frame = match request {
            PUT => Self::Put(spot),
            CONFIRMED_PUT => Self::ConfirmedPut(spot),
            REPLY => Self::Reply(Reply {
                value: window,
                refused: offset & 1 != 0,
                refused_earlier: offset & 2 != 0,
                interrupted: offset & 4 != 0,
            }),
            _ if !payload.is_empty() => return Err(Violation("a control frame has a payload")),
            GET => Self::Get(spot, operand.try_into().map_err(|_| UNKNOWN)?),
            ATOMIC => Self::Atomic(spot, update()?),
            FETCH => Self::Fetch(spot, update()?),
            FLUSH => Self::Flush,
            WAKE => Self::Wake,
            BORROW => Self::Borrow(spot),
            LENT => {
                let (key, rail) = (expected as u32, (expected >> 32) as u8);
                Self::Lent(spot, Lease { address: operand, key, rail })
            }
            _ => return Err(UNKNOWN),
        };
        Ok((frame, payload))
    }
}
