//! In-doubt writes: RDMA writes that a failed link may still deliver.
//!
//! Their packets may outlive our queue pair in the fabric, and would then overwrite later writes.
//! So such a write does not complete until the peer has halted its queue pair too. A peer that
//! is lost, or that makes no progress for the whole timeout, cannot say so. Then the write completes
//! once our own queue pair has been halted for [`PACKET_LIFETIME`].

use std::{mem, time::Duration};

use super::{
    Network,
    datagram::{Body, QpId},
    transfer::{Chunk, TransferError},
};
use crate::{protocol::PeerId, rdma::nic::PACKET_LIFETIME};

const BETWEEN_REQUESTS: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct InDoubtWrites {
    /// The epoch of the peer's queue pair, from when we halt our end until it is known to be halted.
    epoch: Option<u32>,
    /// When the last packet that our end sent has left the fabric.
    expiry: Duration,
    chunks: Vec<Chunk>,
    next_request: Duration,
    /// The timeout runs from the first request.
    until: Option<Duration>,
}

impl InDoubtWrites {
    /// Our end, which was bound to the peer's queue pair of this `epoch`, has been halted by `now`.
    pub(super) fn begin(&mut self, epoch: u32, now: Duration) {
        (self.epoch, self.expiry) = (Some(epoch), now + PACKET_LIFETIME);
    }
}

impl Network {
    /// Defers the completion of a failed write that may still land. Returns false if it cannot
    /// land.
    pub(super) fn hold_in_doubt(&mut self, peer: PeerId, at: usize, chunk: Chunk) -> bool {
        let in_doubt = &mut self.peers[peer].links[at].in_doubt;
        if in_doubt.epoch.is_none() {
            return false;
        }
        in_doubt.chunks.push(chunk);
        if !self.peers[peer].is_active() {
            self.await_expiry(peer, at);
        }
        self.wake_at(self.last_tick);
        self.due = true;
        true
    }

    /// Stops asking the peer about a link's deferred writes, and waits for their packets to expire.
    pub(super) fn await_expiry(&mut self, peer: PeerId, at: usize) {
        let in_doubt = &mut self.peers[peer].links[at].in_doubt;
        let expiry = in_doubt.expiry;
        in_doubt.until = None;
        if !in_doubt.chunks.is_empty() {
            self.expiring.extend(in_doubt.chunks.drain(..).map(|chunk| (expiry, chunk)));
            self.wake_at(expiry);
        }
    }

    /// Fails the writes whose packets have expired.
    pub(super) fn expire_writes(&mut self) {
        let now = self.last_tick;
        for (_, chunk) in self.expiring.extract_if(.., |(expiry, _)| *expiry <= now) {
            self.transfers.settle(chunk, Err(TransferError::Unknown));
        }
        let next = self.expiring.iter().map(|&(expiry, _)| expiry).min();
        self.wake_at(next.unwrap_or(Duration::MAX));
    }

    pub(super) fn request_halt(&mut self, peer: PeerId, at: usize) {
        let (now, link) = (self.last_tick, &mut self.peers[peer].links[at]);
        let Some(epoch) = link.in_doubt.epoch.filter(|_| !link.in_doubt.chunks.is_empty()) else {
            return;
        };
        if now >= *link.in_doubt.until.get_or_insert(now + self.timeout) {
            return self.await_expiry(peer, at);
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
