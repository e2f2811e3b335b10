//! What the engine keeps of the endpoints that are closing, of those that have ended, and of untrusted ones.

use std::{collections::VecDeque, time::Duration};

use rustc_hash::FxHashMap;

use super::requests::RequestId;
use crate::protocol::{Mark, PeerId};

/// What a close waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Manner {
    /// Nothing. What the peer has sent and nobody has received is discarded.
    Abrupt,
    /// Every send and access, and then its delivery. That is discarded too.
    Graceful,
    /// Only the delivery of what is in the lane. What the peer has sent can still be received.
    Flushed,
}

#[derive(Debug)]
pub(super) struct Closing {
    pub(super) peer: PeerId,
    pub(super) request: RequestId,
    pub(super) manner: Manner,
    /// How many of its messages had been stored when they were last discarded.
    pub(super) stored: Option<u64>,
    /// It waits for what no event announces.
    pub(super) is_delivering: bool,
}

#[derive(Debug, Default)]
pub(super) struct Graveyard {
    /// Oldest first.
    pub(super) lost: VecDeque<PeerId>,
    /// How many of them were still in use at the last look.
    pub(super) stuck: usize,
    /// The roster's places at that time.
    pub(super) places: usize,
    /// The untrusted clients that have left messages, oldest first, with their bytes, and the sum of those.
    pub(super) leavers: VecDeque<(PeerId, u64)>,
    pub(super) left: u64,
}

/// How far a client had come with each kind of transfer at the last look, and for how many looks it has stood there.
#[derive(Debug, Default)]
pub(super) struct Stranger(pub(super) [(Option<Mark>, u8); 3]);

#[derive(Debug)]
pub(super) struct Vigil {
    pub(super) strangers: FxHashMap<PeerId, Stranger>,
    pub(super) timeout: Duration,
    pub(super) next_look: Duration,
    pub(super) imposed: usize,
}

impl Vigil {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { strangers: FxHashMap::default(), timeout, next_look: Duration::MAX, imposed: 0 }
    }
}
