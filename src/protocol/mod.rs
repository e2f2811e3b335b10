//! Tagged messages over ordered lanes: matching, eager and rendezvous transfer, credits and
//! cancellation.
//!
//! The protocol makes no system call, reads no clock and holds no pointer. Frames are handed to it,
//! it names buffers by operation and offset, and what needs a mover it leaves as a [`Notice`].
//!
//! ```text
//! eager         Eager, More...  ->
//! synchronous   Eager           ->    <- Done
//! confirmed     Eager, More...  ->    <- Done, matched or not; also after the last Data
//! ring mover    Offer           ->    <- Pull           Data... ->
//! rdma mover    Offer           ->    <- Expose, Keys -> (unless the offer had them)   <- Done
//! other movers  Offer           ->    <- Help (maybe)   <- Done
//! cancel        Withdraw        ->    <- Withdrawn, unless it was matched
//! no credit     Starved         ->    <- Credit or Loan
//! ```
#![forbid(unsafe_code)]

mod active;
mod channel;
mod credit;
mod inbound;
mod index;

mod inspect;
mod loans;
mod message;
mod outbound;
mod posted;
mod queued;
mod receive;
mod recent;
pub(crate) mod rma;
mod stored;
mod strangers;
#[cfg(test)]
mod tests;
mod unexpected;
pub(crate) mod wire;

use std::{collections::VecDeque, ops::Range};

pub(crate) use active::{ActiveLabel, INLINE, Nack, Part};
pub(crate) use channel::Channel;
pub(crate) use inbound::{Counts, Verdict};
pub(crate) use strangers::{MOST_WAITING, Mark};

pub(crate) use inspect::{Flow, Snapshot};
pub(crate) use message::*;
pub(crate) use posted::Receive;
pub(crate) use queued::Outgoing;
pub(crate) use stored::Returned;

pub(crate) use unexpected::Serial;

use inbound::Inbox;
use outbound::Outbox;
use posted::Posted;
use unexpected::Unexpected;
use wire::{Header, Invitation};

/// How an operation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Sent,
    /// The message may be longer than the buffer, which then holds its start.
    Received(Arrival),
    Cancelled,
    Lost(PeerId),
}

/// The keeper of the buffers.
pub(crate) trait Host {
    /// Stores bytes in a receive's buffer, always within its capacity.
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]);
    /// Ends an operation. The protocol never names it again.
    fn finish(&mut self, op: OpId, outcome: Outcome);

    /// Both, for a whole message.
    fn deliver(&mut self, receive: Receive, message: Arrival, payload: &[u8])
    where
        Self: Sized,
    {
        receive.fill(0, payload, self);
        self.finish(receive.op, Outcome::Received(message));
    }
}

/// The frames at the front of one lane.
pub(crate) trait Frames {
    fn peek(&mut self) -> Option<&[u8]>;
    fn pop(&mut self);
}

/// A host with a way to one peer.
pub(crate) trait Sink: Host {
    /// Writes a frame, with part of a send's buffer as its payload. False if it must wait.
    fn transmit(&mut self, header: &Header, payload: Option<(OpId, Range<usize>)>) -> bool;

    /// The same for a send that no frame of the peer's can end: only this sink's `finish` does, or the peer's loss.
    fn transmit_unanswered(&mut self, header: &Header, op: OpId, range: Range<usize>) -> bool {
        self.transmit(header, Some((op, range)))
    }
}

/// A matched offer, whose bytes are still with the sender. It must come back to
/// [`Protocol::fetched`] or [`Protocol::pull`].
#[derive(Debug)]
#[must_use]
pub(crate) struct Fetch {
    pub(crate) op: OpId,
    pub(crate) arrival: Arrival,
    pub(crate) ticket: Ticket,
    pub(crate) region: Region,
    /// What HCAs need to read them, if that came with the offer. It means nothing to the protocol.
    pub(crate) keys: Option<Box<[u8]>>,
    /// As much of the message as the buffer holds. Never zero.
    pub(crate) len: usize,
}

impl Fetch {
    pub(crate) fn class(&self) -> Class {
        Class::of(self.len, self.region.kind())
    }
}

/// Work and news for the engine.
#[derive(Debug)]
pub(crate) enum Notice {
    Fetch(Fetch),
    /// An active message has begun to arrive, and is stored as if it had been claimed.
    Active(Serial, Arrival),
    /// The receiver of one of our offers would like help.
    Help(PeerId, OpId, Invitation),
    /// It would like the keys to this many bytes. Answer with [`Protocol::send_keys`].
    Expose(PeerId, OpId, usize),
    /// The keys of that send are no longer needed.
    Unexpose(OpId),
    /// A sender's answer to [`Protocol::ask_for_keys`].
    Keys(PeerId, Ticket, Box<[u8]>),
    /// An eager message above the floor has begun to arrive.
    Streaming(PeerId, Class),
    /// Such a message of this length has arrived, or the whole range of a pull has.
    Streamed(PeerId, Class, usize),
}

/// What both ends of a lane have agreed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// The most payload in one frame. At least 32, since a short message is never cut.
    pub(crate) frame_payload: usize,
    /// The most eager bytes that either may make the other hold.
    pub(crate) eager_budget: usize,
    /// Whether either may lend the other more. If not, even a short message that lacks credit is offered.
    pub(crate) loans: bool,
    /// Otherwise the peer gets no loans, and may leave only so many offers and answers waiting.
    pub(crate) is_trusted: bool,
}

#[derive(Debug, Default)]
struct Peer {
    /// Any other number of this place is a peer that has been forgotten.
    id: PeerId,
    outbox: Outbox,
    inbox: Inbox,
    lost: bool,
}

impl Peer {
    #[inline(always)]
    fn is_lost_as(&self, peer: PeerId) -> bool {
        self.lost || self.id != peer
    }
}

#[derive(Debug)]
pub(crate) struct Protocol {
    peers: Vec<Peer>,
    posted: Posted,
    unexpected: Unexpected,
    /// Overrides the floor and the receivers' advice.
    eager_limit: Option<usize>,
    /// The open peers with frames to send, each once.
    backlogged: Vec<PeerId>,
    starved: Vec<PeerId>,
    loans_taken: u64,
    notices: VecDeque<Notice>,
}

impl Protocol {
    pub(crate) fn new(eager_limit: Option<usize>) -> Self {
        Self {
            peers: vec![Peer::default()],
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            eager_limit,
            backlogged: Vec::new(),
            starved: Vec::new(),
            loans_taken: 0,
            notices: VecDeque::new(),
        }
    }

    /// Makes room for every peer up to this one. Sends to them queue until they are opened.
    pub(crate) fn admit(&mut self, peer: PeerId) {
        let new = (self.peers.len()..=peer.index())
            .map(|at| Peer { id: PeerId(at as u32), ..Peer::default() });
        self.peers.extend(new);
        self.peers[peer.index()].id = peer;
    }

    /// Frees the place of a lost peer that has no message left.
    pub(crate) fn release_peer(&mut self, peer: PeerId) {
        self.peers[peer.index()] = Peer { id: PeerId::NONE, ..Peer::default() };
        self.starved.retain(|&other| other != peer);
    }

    pub(crate) fn open(&mut self, peer: PeerId, terms: Terms) {
        assert!(terms.frame_payload >= wire::SHORT_PAYLOAD, "frames must hold a short message");
        let state = &mut self.peers[peer.index()];
        state.outbox.open(terms, self.eager_limit);
        state.inbox = Inbox::new(terms);
        self.schedule(peer);
    }

    /// Ends every operation that needs `peer`, now and from now on, except the fetches that the
    /// engine holds. Messages that have arrived whole can still be received.
    pub(crate) fn lose(&mut self, peer: PeerId, host: &mut impl Host) {
        let state = &mut self.peers[peer.index()];
        state.lost = true;
        let outbox = std::mem::take(&mut state.outbox);
        state.outbox.throttled = outbox.throttled;
        let sends = outbox.into_ops();
        let receives = state.inbox.take_ops().chain(self.posted.take_directed(peer));
        for op in sends.chain(receives) {
            host.finish(op, Outcome::Lost(peer));
        }
        self.backlogged.retain(|&other| other != peer);
    }

    /// Whether the peer has a place, or has had one.
    #[inline(always)]
    pub(crate) fn has_place_for(&self, peer: PeerId) -> bool {
        peer.index() < self.peers.len()
    }

    /// Whether it has not been forgotten.
    #[inline(always)]
    pub(crate) fn knows(&self, peer: PeerId) -> bool {
        self.peers[peer.index()].id == peer
    }

    #[inline]
    pub(crate) fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    #[inline]
    pub(crate) fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }
}
