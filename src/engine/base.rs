//! What every part of the engine works with, and the steps that they share.
#![allow(unsafe_code)]

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
};

use super::{
    memory::{Memory, RawSlice},
    peers::Peers,
    refusal::Refusal,
    requests::{RequestId, Requests, Role, State},
};
use crate::{
    config::Config,
    error::explain,
    log::Log,
    mover::{Mover, Movers},
    protocol::{
        Arrival, Class, EAGER_FLOOR, Label, Outgoing, PeerId, Protocol, Region, wire::SHORT_PAYLOAD,
    },
    rdma::registry::Registry,
    route::{Planner, Way},
    transport::Transport,
};

/// Bytes that one round of progress copies for one purpose, so that no call takes long.
pub(super) const ROUND_BYTES: usize = 256 << 10;
/// Frames that one round takes from one lane.
pub(super) const ROUND_FRAMES: usize = 128;

#[derive(Debug)]
pub(super) struct Base {
    /// First, so that no device uses a buffer by the time that a request frees it.
    pub(super) transport: Transport,
    pub(super) protocol: Protocol,
    pub(super) requests: Requests,
    pub(super) peers: Peers,
    pub(super) planner: Planner,
    pub(super) movers: Movers,
    pub(super) log: Log,
    pub(super) id: u32,
    /// Counts what may make a wait's condition true, besides the end of a request.
    pub(super) events: u64,
    /// A handler is running, and may be reading a frame in place. No lane is read or freed meanwhile.
    pub(super) in_handler: bool,
    warned: Arc<AtomicBool>,
}

impl Base {
    pub(super) fn new(
        transport: Transport,
        config: &Config,
        planner: Planner,
        warned: Arc<AtomicBool>,
    ) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        // Relaxed: the number guards nothing.
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self {
            transport,
            protocol: Protocol::new(config.eager_limit),
            requests: Requests::new(id),
            peers: Peers::default(),
            planner,
            movers: config.movers,
            log: config.log,
            id,
            events: 0,
            in_handler: false,
            warned,
        }
    }

    pub(super) fn admit(&mut self, peer: PeerId) {
        self.peers.admit(peer);
        self.protocol.admit(peer);
    }

    pub(super) fn registry(&self) -> Option<&Arc<Registry>> {
        Some(self.transport.rails()?.registry())
    }

    /// Writes a message straight into the lane, if it may go as one frame now.
    #[inline(always)]
    pub(super) fn inject(&mut self, to: PeerId, label: Label, memory: &Memory) -> bool {
        self.transport.warm(to);
        let Some(bytes) = memory.contiguous() else {
            return self.inject_with(to, label, memory.len(), |room| memory.read(0, room));
        };
        !self.transport.would_batch(to, bytes.len())
            && self.protocol.inject(
                to,
                label,
                bytes.len(),
                #[inline(always)]
                |header| self.transport.send(to, &header.encode(), bytes.bytes()),
            )
    }

    /// The same, for a message that fits in the first line of a frame, and a ring that has that free.
    #[inline(always)]
    pub(super) fn inject_line(&mut self, to: PeerId, label: Label, memory: Memory) -> bool {
        let Some(bytes) = memory.contiguous().filter(|it| it.len() <= SHORT_PAYLOAD) else {
            return false;
        };
        self.protocol.inject(
            to,
            label,
            bytes.len(),
            #[inline(always)]
            |header| self.transport.send_line(to, &header.encode(), bytes.bytes()),
        )
    }

    /// The same, with `write` making the message in the lane. It is called only on success.
    #[inline(always)]
    pub(super) fn inject_with(
        &mut self,
        to: PeerId,
        label: Label,
        len: usize,
        write: impl FnMut(&mut [u8]),
    ) -> bool {
        self.transport.warm(to);
        !self.transport.would_batch(to, len)
            && self.protocol.inject(
                to,
                label,
                len,
                #[inline(always)]
                |header| self.transport.send_with(to, &header.encode(), len, write),
            )
    }

    /// Gives a send its request, and queues it for the next flush.
    pub(super) fn queue_send(
        &mut self,
        to: PeerId,
        label: Label,
        synchronous: bool,
        memory: Memory,
    ) -> Result<RequestId, Refusal> {
        // A message to the worker itself has no lane to be packed into.
        let is_packed_now = to == PeerId::OWN && memory.contiguous().is_none();
        let packed =
            is_packed_now.then(|| memory.to_vec(&[]).ok_or(Refusal::NoMemory)).transpose()?;
        let (id, len) = (self.requests.start(memory, Role::Send, to), memory.len());
        self.describe(id, Arrival { source: PeerId::OWN, label, len });
        let region = memory.contiguous().map_or(Region::PACKED, |&it| self.region_for(to, it));
        let send = Outgoing { op: id.op(), label, len, region, synchronous, confirmed: false };
        if to != PeerId::OWN {
            self.protocol.send(to, send, &mut self.requests);
            return Ok(id);
        }
        self.events += 1;
        let bytes = memory.contiguous().map(RawSlice::bytes).or(packed.as_deref());
        if self.protocol.send_to_self(send, bytes.unwrap_or_default(), &mut self.requests) {
            return Ok(id);
        }
        self.requests.end(id.op(), State::Cancelled);
        self.requests.take(id);
        Err(Refusal::NoMemory)
    }

    /// The same for a copy of `memory` and `tail`, which the request keeps.
    pub(super) fn queue_copy(
        &mut self,
        to: PeerId,
        label: Label,
        synchronous: bool,
        (memory, tail): (Memory, &[u8]),
    ) -> Result<RequestId, Refusal> {
        let copy = memory.to_vec(tail).ok_or(Refusal::NoMemory)?;
        // SAFETY: the request keeps the copy, whose bytes do not move.
        let id =
            self.queue_send(to, label, synchronous, unsafe { Memory::new(copy.as_slice()) })?;
        self.requests.keep(id, Box::new(copy));
        Ok(id)
    }

    /// Sets what a send's caller is told of it, unless its peer is lost.
    pub(super) fn describe(&mut self, id: RequestId, message: Arrival) {
        let request = self.requests.get_mut(id).filter(|request| request.state != State::Lost);
        request.into_iter().for_each(|request| request.describe(message));
    }

    /// For a peer whose lane has just opened, and may not be of the kind that was expected.
    pub(super) fn readdress(&mut self, peer: PeerId) {
        let region = |op| {
            self.requests
                .memory(op)
                .contiguous()
                .map_or(Region::PACKED, |&it| self.region_for(peer, it))
        };
        let regions = self.protocol.queued(peer).map(region).collect();
        self.protocol.readdress(peer, regions);
    }

    /// How `peer` may reach a buffer of ours. A mover that is ruled out here is ruled out for both.
    pub(super) fn region_for(&self, peer: PeerId, bytes: RawSlice) -> Region {
        let (address, len) = (bytes.start().expose_provenance(), bytes.len());
        let allows = |mover| self.movers.contains(mover);
        if self.transport.is_remote(peer) {
            // It can map nothing, so the region only says whether the buffer stays registered.
            let lasting = allows(Mover::Rdma)
                && self.transport.rails().is_some_and(|rails| rails.carries(peer))
                && len > EAGER_FLOOR
                && self.registry().is_some_and(|it| it.is_registered(address, len));
            return Region { address: None, heap_offset: lasting.then_some(0) };
        }
        Region {
            address: (allows(Mover::Cma) || allows(Mover::Xpmem)).then_some(address as u64),
            heap_offset: allows(Mover::Mapped)
                .then(|| self.transport.heap_offset(address, len))
                .flatten(),
        }
    }

    /// Chooses the way for a message that is about to be fetched.
    pub(super) fn route_begin(&mut self, peer: PeerId, class: Class, len: usize) -> Way {
        let Some(link) = self.peers.link_mut(peer) else { return Way::RING };
        let direct = self.transport.is_cramped(peer, len).then(|| link.route.past_ring(class));
        direct.flatten().unwrap_or_else(|| link.route.begin(class, || self.transport.now()))
    }

    /// Tells the route that a message has arrived, and the sender what follows from that.
    pub(super) fn route_end(&mut self, peer: PeerId, class: Class, way: Way, len: usize) {
        let Some(link) = self.peers.link_mut(peer) else { return };
        if let Some(way) = link.route.end(class, way, len, || self.transport.now()) {
            let (peer, longest, kind) = (peer.0, class.longest(), class.kind);
            self.log
                .debug(format_args!("peer {peer}, {kind:?} buffers up to {longest} bytes: {way}"));
        }
        let is_past = self.transport.is_cramped(peer, len) && link.route.past_ring(class).is_some();
        let advice = if is_past {
            link.advice.with(class, false)
        } else {
            link.route.advise(link.advice, class)
        };
        if std::mem::replace(&mut link.advice, advice) != advice {
            self.protocol.advise(peer, advice, &mut self.requests);
        }
    }

    pub(super) fn forbid(&mut self, peer: PeerId, mover: Mover) {
        self.peers.link_mut(peer).into_iter().for_each(|link| link.route.forbid(mover));
    }

    /// Says once in a context that a mover is not allowed, and how to allow it.
    #[cold]
    pub(super) fn report_denial(&self, peer: PeerId, mover: Mover, error: &io::Error) {
        // Relaxed: the flag guards nothing.
        if !self.warned.swap(true, Relaxed) {
            let cure = match mover {
                Mover::Cma => {
                    "start the ranks with one launcher, allow ptrace between them \
                     (kernel.yama.ptrace_scope=0, or CAP_SYS_PTRACE), "
                }
                _ => "",
            };
            self.log.warn(format_args!(
                "the {mover} mover is denied for peer {}: {}. Messages go another way, which may be \
                 slower; {cure}leave it out of NEARWIRE_MOVERS, or ignore this",
                peer.0,
                explain(error),
            ));
        }
    }
}
