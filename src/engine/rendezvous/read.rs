//! A rendezvous by the `rdma` mover: the receiver's rails read the sender's buffer.
//!
//! An offer brings its keys if its buffer is registered, or fits in the registration cache. For any
//! other, the receiver asks, and only then does the sender register it. So the messages that nobody
//! wants yet pin no more than the cache's bound.
//! Whatever goes wrong, the message comes through the lane instead.
#![allow(unsafe_code)]

use std::{io, sync::Arc};

use rustc_hash::FxHashMap;

use super::Rendezvous;
use crate::{
    address::Address,
    engine::{base::Base, requests::Requests},
    mover::Mover,
    protocol::{
        BufferKind, EAGER_FLOOR, Fetch, OpId, PeerId, Ticket,
        wire::{Control, Header},
    },
    rdma::registry::{Access, Keys, Pinned},
    route::Way,
    transport::{
        Transport,
        network::{Detour, Direction, Transfer, TransferId},
    },
};

/// No more reads from a peer begin while it has this many, or two or more with this many bytes.
const MOST_READS: usize = 64;
const MOST_BYTES: usize = 16 << 20;
/// After this many failures in a row, loopback is given up for a peer.
const MOST_STRIKES: u8 = 3;

#[derive(Debug, Default)]
pub(super) struct Reads {
    /// The receiver's fetches that wait for keys.
    asking: FxHashMap<(PeerId, Ticket), (Fetch, Arc<Pinned>)>,
    running: FxHashMap<TransferId, Fetch>,
    /// The sender's buffers whose keys were asked for.
    exposed: FxHashMap<OpId, (PeerId, Arc<Pinned>, Vec<u8>)>,
}

impl Reads {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.asking.len() + self.running.len()
    }
}

/// The reads from one peer.
#[derive(Debug, Default)]
pub(super) struct Reading {
    count: usize,
    bytes: usize,
    strikes: u8,
}

impl Reading {
    pub(super) fn is_full(&self) -> bool {
        self.count >= MOST_READS || (self.count >= 2 && self.bytes >= MOST_BYTES)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }
}

impl Rendezvous {
    pub(in crate::engine) fn unexpose(&mut self, op: OpId) {
        self.reads.exposed.remove(&op);
    }

    /// The keys that go with a frame, if any do. If they are the cache's, the send must keep their
    /// registration, which could otherwise be evicted while the peer reads.
    pub(in crate::engine) fn keys_for(
        &self,
        transport: &Transport,
        requests: &Requests,
        peer: PeerId,
        header: &Header,
    ) -> (Vec<u8>, Option<(OpId, Arc<Pinned>)>) {
        let (mut keys, mut cached) = (Vec::new(), None);
        match *header {
            Header::Control(Control::Keys(ticket)) => {
                keys.extend(self.reads.exposed.get(&ticket.op()).into_iter().flat_map(|it| &it.2))
            }
            Header::Offer { ticket, len, region, .. } if len > EAGER_FLOOR => {
                let network = transport.rails().filter(|it| it.is_in_touch(peer));
                let (Some(network), Some(start)) = (network, requests.memory(ticket.op()).start())
                else {
                    return (keys, cached);
                };
                let (registry, address) = (network.registry(), start.expose_provenance());
                // A local receiver may well choose another mover, so nothing is registered for it.
                let registers = network.carries(peer);
                let pinned = match region.kind() {
                    BufferKind::Heap if registers => {
                        registry.lasting(address, len).and_then(Result::ok)
                    }
                    BufferKind::Heap => registry.existing(address, len),
                    BufferKind::Private if !self.allows_rdma => None,
                    BufferKind::Private => {
                        let pinned = match registers && network.detour(peer) != Detour::Taken {
                            true => registry.cached(address, len),
                            false => registry.find_cached(address, len),
                        };
                        cached = pinned.clone().map(|pinned| (ticket.op(), pinned));
                        pinned
                    }
                };
                pinned.inspect(|pinned| pinned.keys(address).write(&mut keys));
            }
            _ => {}
        }
        (keys, cached)
    }

    /// Answers a receiver that wants the keys to the first `len` bytes of a send.
    pub(in crate::engine) fn expose(
        &mut self,
        base: &mut Base,
        peer: PeerId,
        op: OpId,
        len: usize,
    ) {
        let address = base.requests.memory(op).start().map(|start| start.expose_provenance());
        let is_on_rails = base.transport.rails().is_some_and(|rails| rails.carries(peer));
        let may_loop_back = self.loopback && base.transport.is_near(peer);
        let allowed = base.movers.contains(Mover::Rdma) && (is_on_rails || may_loop_back);
        if let Some(address) = address.filter(|_| allowed)
            && let Some(pinned) = pin(base, peer, address, len, Access::Source)
        {
            let mut bytes = Vec::new();
            pinned.keys(address).write(&mut bytes);
            // A local peer that we called knows nothing of our rails.
            if may_loop_back && base.transport.rails().is_some_and(|it| !it.is_in_touch(peer)) {
                bytes.extend(base.transport.address().to_bytes());
            }
            self.reads.exposed.insert(op, (peer, pinned, bytes));
        }
        base.protocol.send_keys(peer, op, &mut base.requests);
    }

    pub(super) fn begin_read(&mut self, base: &mut Base, mut fetch: Fetch) {
        let peer = fetch.arrival.source;
        let address = base.requests.slice(fetch.op).start().expose_provenance();
        let reading = &mut self.peer(peer).reading;
        (reading.count, reading.bytes) = (reading.count + 1, reading.bytes + fetch.len);
        let Some(pinned) = pin(base, peer, address, fetch.len, Access::Target) else {
            return self.end_read(base, fetch, false);
        };
        if let Some(keys) = fetch.keys.take() {
            return self.read(base, fetch, pinned, &keys);
        }
        base.peers.link_mut(peer).into_iter().for_each(|link| link.counters.key_requests += 1);
        base.protocol.ask_for_keys(&fetch, &mut base.requests);
        // A peer that reuses a ticket too soon is at fault, but a receive must not be lost.
        if let Some((old, _)) = self.reads.asking.insert((peer, fetch.ticket), (fetch, pinned)) {
            self.end_read(base, old, false);
        }
    }

    pub(in crate::engine) fn on_keys(
        &mut self,
        base: &mut Base,
        peer: PeerId,
        ticket: Ticket,
        keys: &[u8],
    ) {
        if let Some((fetch, pinned)) = self.reads.asking.remove(&(peer, ticket)) {
            self.read(base, fetch, pinned, keys);
        }
    }

    /// False if the transfer is not one of ours.
    pub(in crate::engine) fn end_transfer(
        &mut self,
        base: &mut Base,
        id: TransferId,
        succeeded: bool,
    ) -> bool {
        self.reads.running.remove(&id).map(|fetch| self.end_read(base, fetch, succeeded)).is_some()
    }

    /// For a peer that has been left. Its running reads end as they are flushed.
    pub(super) fn abort_reads(&mut self, base: &mut Base, peer: PeerId) {
        self.reads.exposed.retain(|_, (to, ..)| *to != peer);
        let asking = Vec::from_iter(self.reads.asking.extract_if(|(from, _), _| *from == peer));
        asking.into_iter().for_each(|(_, (fetch, _))| self.end_read(base, fetch, false));
    }

    fn read(&mut self, base: &mut Base, fetch: Fetch, pinned: Arc<Pinned>, mut attachment: &[u8]) {
        let peer = fetch.arrival.source;
        let rails = base.peers.link(peer).map_or(0, |link| link.route.rails());
        let keys = Keys::read(&mut attachment);
        if let Ok(address) = Address::from_bytes(attachment) {
            base.transport.introduce_for_loopback(peer, &address);
        }
        let network = base.transport.rails_mut().filter(|it| it.knows(peer));
        let Some((theirs, network)) = keys.zip(network) else {
            return self.end_read(base, fetch, false);
        };
        let ours = base.requests.slice(fetch.op).start().expose_provenance();
        let transfer =
            Transfer { direction: Direction::Read, ours, pinned, theirs, len: fetch.len, rails };
        // SAFETY: a fetch is no longer than its buffer, and its receive ends only in `end_read`.
        let id = unsafe { network.start(peer, transfer) };
        self.reads.running.insert(id, fetch);
    }

    fn end_read(&mut self, base: &mut Base, fetch: Fetch, succeeded: bool) {
        let (peer, len) = (fetch.arrival.source, fetch.len);
        let (local, lost) = (!base.transport.is_remote(peer), base.peers.loss(peer).is_some());
        let reading = &mut self.peer(peer).reading;
        (reading.count, reading.bytes) = (reading.count - 1, reading.bytes - len);
        reading.strikes = if succeeded { 0 } else { reading.strikes.saturating_add(1) };
        if local && reading.strikes >= MOST_STRIKES {
            base.forbid(peer, Mover::Rdma);
        }
        if let Some(link) = base.peers.link_mut(peer) {
            link.counters.note_move(Mover::Rdma, if succeeded { len } else { 0 }, succeeded);
            link.counters.fallbacks += u64::from(!succeeded && !lost);
        }
        if succeeded {
            base.route_end(peer, fetch.class(), Way::RDMA, len);
            base.protocol.fetched(fetch, &mut base.requests);
        } else {
            self.pull_whole(base, fetch);
        }
        self.resume_deferred(peer);
    }
}

fn pin(
    base: &Base,
    peer: PeerId,
    address: usize,
    len: usize,
    access: Access,
) -> Option<Arc<Pinned>> {
    let report = |error: &io::Error| {
        // A job within one machine has other movers, and says nothing.
        if base.transport.is_remote(peer) {
            base.report_denial(peer, Mover::Rdma, error);
        } else {
            base.log.info(format_args!("cannot register a buffer for loopback: {error}"));
        }
    };
    base.registry()?.cover(address, len, access).inspect_err(report).ok()
}
