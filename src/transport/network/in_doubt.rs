//! In-doubt writes: RDMA writes that a failed link may still deliver.
//!
//! Their packets may outlive our queue pair in the fabric, and would then overwrite later writes.
//! So such a write does not complete until the peer has halted its queue pair too. If the peer's
//! worker makes no progress for the whole timeout, the packets are assumed to be gone.

use std::{mem, time::Duration};

use super::{
    Network,
    datagram::{Body, QpId},
    transfer::{Chunk, TransferError},
};
use crate::protocol::PeerId;

const BETWEEN_REQUESTS: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct InDoubtWrites {
    /// The epoch of the peer's queue pair, from when we halt our end until it is known to be halted.
    pub(super) epoch: Option<u32>,
    chunks: Vec<Chunk>,
    next_request: Duration,
    /// The timeout runs from the first request.
    until: Option<Duration>,
}

impl Network {
    /// Defers the completion of a failed write that may still land. Returns false if it cannot
    /// land.
    pub(super) fn hold_in_doubt(&mut self, peer: PeerId, at: usize, chunk: Chunk) -> bool {
        let state = &mut self.peers[peer];
        if !state.is_active() || state.links[at].in_doubt.epoch.is_none() {
            return false;
        }
        state.links[at].in_doubt.chunks.push(chunk);
        self.wake_at(self.last_tick);
        self.due = true;
        true
    }

    pub(super) fn request_halt(&mut self, peer: PeerId, at: usize) {
        let (now, link) = (self.last_tick, &mut self.peers[peer].links[at]);
        let Some(epoch) = link.in_doubt.epoch.filter(|_| !link.in_doubt.chunks.is_empty()) else {
            return;
        };
        if now >= *link.in_doubt.until.get_or_insert(now + self.timeout) {
            return self.settle_in_doubt(peer, at, epoch);
        }
        if now >= link.in_doubt.next_request {
            link.in_doubt.next_request = now + BETWEEN_REQUESTS;
            let end = QpId { rail: link.path.their_rail, epoch };
            self.send_control(peer, Body::Halt(end));
        }
        self.wake_at(self.peers[peer].links[at].in_doubt.next_request);
    }

    pub(super) fn on_halt(&mut self, peer: PeerId, ours: QpId) {
        let at = self.peers[peer].links.iter().position(|link| {
            link.path.rail == ours.rail && link.epoch == ours.epoch && link.pair().is_some()
        });
        if let Some(at) = at {
            self.fail_link(peer, at, "the peer's end has failed");
        }
        self.send_control(peer, Body::Halted(ours));
    }

    pub(super) fn on_halted(&mut self, peer: PeerId, theirs: QpId) {
        let links = &self.peers[peer].links;
        if let Some(at) = links.iter().position(|link| link.path.their_rail == theirs.rail) {
            self.settle_in_doubt(peer, at, theirs.epoch);
        }
    }

    /// Fails the deferred writes, if their queue pair's epoch is at most `halted`.
    pub(super) fn settle_in_doubt(&mut self, peer: PeerId, at: usize, halted: u32) {
        let in_doubt = &mut self.peers[peer].links[at].in_doubt;
        if in_doubt.epoch.is_some_and(|epoch| epoch <= halted) {
            for chunk in mem::take(in_doubt).chunks {
                self.transfers.settle(chunk, Err(TransferError::Unknown));
            }
        }
    }
}
