//! Frames as bytes: a header of little-endian words, and then perhaps payload.
//!
//! The first word holds the kind, and the context and channel or else the ticket. A short eager message
//! has a header of three words, so that it fits in the lane's first cache line. Every other frame has
//! seven, so that its payload starts on a line.

use std::ops::Range;

use super::message::{Advice, BufferKind, Label, Region, Ticket};

pub(crate) const SHORT_HEAD: usize = 24;
pub(crate) const LONG_HEAD: usize = 56;
/// The most payload that follows a short header.
pub(crate) const SHORT_PAYLOAD: usize = LONG_HEAD - SHORT_HEAD;
/// An offer is kept without credit, so it must stay small.
const LONGEST_OFFERED_KEYS: usize = 80;
/// No address space is larger.
const MAX_LEN: u64 = 1 << 57;
/// Stands for an absent ticket, address or offset.
const NONE: u64 = u64::MAX;

/// Something that no correct peer sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub(crate) &'static str);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    /// A message, and as much of it as fits. With `ack`, the sender waits for `Done`.
    Eager {
        label: Label,
        len: usize,
        kind: BufferKind,
        ack: Option<Ticket>,
    },
    /// The next bytes of the last eager message.
    More,
    /// A message whose bytes stay with the sender until a receive matches it.
    Offer {
        label: Label,
        len: usize,
        ticket: Ticket,
        region: Region,
    },
    /// The next bytes of the oldest unfinished pull.
    Data,
    Control(Control),
}

/// A frame that carries no part of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Asks for part of an offer as `Data`. The send is over once that is written.
    Pull {
        ticket: Ticket,
        range: Range<usize>,
    },
    /// Invites the sender to copy chunks of its offer.
    Help(Invitation),
    /// Asks for the keys with which HCAs can read this many bytes of an offer.
    Expose {
        ticket: Ticket,
        len: usize,
    },
    /// The answer. The keys are its payload, as they may be an offer's. It is empty if there are none.
    Keys(Ticket),
    /// The message is matched, and its buffer no longer needed.
    Done(Ticket),
    /// Takes a message back, unless it is matched.
    Withdraw(Ticket),
    Withdrawn(Ticket),
    /// Returns this much eager budget.
    Credit(usize),
    /// A message of this length waits for credit. It is not said again until some has come.
    Starved(usize),
    /// Credit for messages that have yet to be received.
    Loan(usize),
    Advice(Advice),
}

/// Where a helping sender is to copy to, and where it claims its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Invitation {
    pub(crate) ticket: Ticket,
    pub(crate) target: Region,
    pub(crate) len: usize,
    pub(crate) slot: u32,
    pub(crate) generation: u32,
}

/// An encoded header.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Head {
    Short([u8; SHORT_HEAD]),
    Long([u8; LONG_HEAD]),
}

impl Head {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Short(bytes) => bytes,
            Self::Long(bytes) => bytes,
        }
    }
}

const SHORT: u8 = 1;
const EAGER: u8 = 2;
const MORE: u8 = 3;
const OFFER: u8 = 4;
const PULL: u8 = 5;
const DATA: u8 = 6;
const HELP: u8 = 7;
const DONE: u8 = 8;
const WITHDRAW: u8 = 9;
const WITHDRAWN: u8 = 10;
const CREDIT: u8 = 11;
const ADVICE: u8 = 12;
const EXPOSE: u8 = 20;
const KEYS: u8 = 21;
const STARVED: u8 = 22;
const LOAN: u8 = 23;
/// All of these are [`rma::Frame`](super::rma::Frame)s.
pub(super) const ONE_SIDED: u8 = 32;

impl Header {
    #[inline(always)]
    pub(crate) fn encode(&self) -> Head {
        let first = |kind: u8, ticket: Ticket| u64::from(kind) + (u64::from(ticket.0) << 32);
        let labelled = |kind: u8, context: u64| u64::from(kind) | context << 8;
        let long = |words: &[u64]| Head::Long(to_bytes(words));
        let or_none = |word: Option<u64>| word.unwrap_or(NONE);
        let place = |region: Region| (or_none(region.address), or_none(region.heap_offset));
        match *self {
            Self::Eager { label, len, ack: None, .. } if len <= SHORT_PAYLOAD => {
                Head::Short(to_bytes(&[labelled(SHORT, label.context), label.tag, label.data]))
            }
            Self::Eager { label: Label { context, tag, data }, len, kind, ack } => {
                let ack = or_none(ack.map(|ticket| ticket.0.into()));
                long(&[labelled(EAGER, context), tag, data, len as u64, ack, kind as u64])
            }
            Self::Offer { label: Label { context, tag, data }, len, ticket, region } => {
                let (ticket, (address, offset)) = (ticket.0.into(), place(region));
                long(&[labelled(OFFER, context), tag, data, len as u64, ticket, address, offset])
            }
            Self::More => long(&[MORE.into()]),
            Self::Data => long(&[DATA.into()]),
            Self::Control(ref control) => match *control {
                Control::Help(Invitation { ticket, target, len, slot, generation }) => {
                    let (first, (address, offset)) = (first(HELP, ticket), place(target));
                    long(&[first, slot.into(), generation.into(), len as u64, 0, address, offset])
                }
                Control::Pull { ticket, ref range } => {
                    long(&[first(PULL, ticket), range.start as u64, range.end as u64])
                }
                Control::Expose { ticket, len } => long(&[first(EXPOSE, ticket), len as u64]),
                Control::Keys(ticket) => long(&[first(KEYS, ticket)]),
                Control::Done(ticket) => long(&[first(DONE, ticket)]),
                Control::Withdraw(ticket) => long(&[first(WITHDRAW, ticket)]),
                Control::Withdrawn(ticket) => long(&[first(WITHDRAWN, ticket)]),
                Control::Credit(bytes) => long(&[CREDIT.into(), bytes as u64]),
                Control::Starved(len) => long(&[STARVED.into(), len as u64]),
                Control::Loan(bytes) => long(&[LOAN.into(), bytes as u64]),
                Control::Advice(advice) => long(&[ADVICE.into(), advice.0]),
            },
        }
    }

    /// The commonest frame, decoded without leaving the registers: a whole eager message that wants
    /// no answer.
    #[inline(always)]
    pub(crate) fn decode_plain(frame: &[u8]) -> Option<(Label, &[u8])> {
        let (head, payload) = frame.split_first_chunk::<SHORT_HEAD>()?;
        let [first, tag, data] = to_words(head);
        let label = Label { context: first >> 8, tag, data };
        if first as u8 == SHORT {
            return Some((label, payload));
        }
        let (rest, payload) = payload.split_first_chunk::<{ LONG_HEAD - SHORT_HEAD }>()?;
        let [len, ack] = to_words(rest);
        (first as u8 == EAGER && len == payload.len() as u64 && ack == NONE)
            .then_some((label, payload))
    }

    /// Copies the header out of `frame`, checks it, and returns it with the payload.
    #[inline(always)]
    pub(crate) fn decode(frame: &[u8]) -> Result<(Self, &[u8]), Violation> {
        const CUT: Violation = Violation("a frame is shorter than its header");
        let (head, payload) = frame.split_first_chunk::<SHORT_HEAD>().ok_or(CUT)?;
        let [first, tag, data] = to_words(head);
        let label = Label { context: first >> 8, tag, data };
        if first as u8 == SHORT {
            let (len, kind) = (payload.len(), BufferKind::Private);
            return Ok((Self::Eager { label, len, kind, ack: None }, payload));
        }

        let (rest, payload) =
            payload.split_first_chunk::<{ LONG_HEAD - SHORT_HEAD }>().ok_or(CUT)?;
        let [len, answer, address, offset] = to_words(rest);
        let ticket = Ticket((first >> 32) as u32);
        let some = |word: u64| (word != NONE).then_some(word);
        let region = Region { address: some(address), heap_offset: some(offset) };
        let header = match first as u8 {
            EAGER => {
                let kind = if address == 0 { BufferKind::Private } else { BufferKind::Heap };
                let ack = some(answer).map(narrow).transpose()?.map(Ticket);
                Self::Eager { label, len: length(len)?, kind, ack }
            }
            MORE => Self::More,
            DATA => Self::Data,
            OFFER if payload.len() <= LONGEST_OFFERED_KEYS => {
                Self::Offer { label, len: length(len)?, ticket: Ticket(narrow(answer)?), region }
            }
            KEYS => Self::Control(Control::Keys(ticket)),
            _ if !payload.is_empty() => return Err(Violation("a control frame has a payload")),
            EXPOSE => Self::Control(Control::Expose { ticket, len: length(tag)? }),
            HELP => {
                let (len, slot, generation) = (length(len)?, narrow(tag)?, narrow(data)?);
                let invitation = Invitation { ticket, target: region, len, slot, generation };
                Self::Control(Control::Help(invitation))
            }
            PULL => Self::Control(Control::Pull { ticket, range: length(tag)?..length(data)? }),
            DONE => Self::Control(Control::Done(ticket)),
            WITHDRAW => Self::Control(Control::Withdraw(ticket)),
            WITHDRAWN => Self::Control(Control::Withdrawn(ticket)),
            CREDIT => Self::Control(Control::Credit(length(tag)?)),
            STARVED => Self::Control(Control::Starved(length(tag)?)),
            LOAN => Self::Control(Control::Loan(length(tag)?)),
            ADVICE => Self::Control(Control::Advice(Advice(tag))),
            _ => return Err(Violation("a frame is of no known kind")),
        };
        Ok((header, payload))
    }
}

#[inline]
fn length(word: u64) -> Result<usize, Violation> {
    (word <= MAX_LEN).then_some(word as usize).ok_or(Violation("a frame has an impossible length"))
}

#[inline]
fn narrow(word: u64) -> Result<u32, Violation> {
    word.try_into().map_err(|_| Violation("a frame has an impossible number"))
}

#[inline(always)]
pub(super) fn to_bytes<const BYTES: usize>(words: &[u64]) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    for (room, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *room = word.to_le_bytes();
    }
    bytes
}

#[inline(always)]
pub(super) fn to_words<const WORDS: usize>(bytes: &[u8]) -> [u64; WORDS] {
    std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]))
}
