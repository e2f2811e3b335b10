//! What the network keeps for one peer.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
    time::Duration,
};

use super::{
    budget::Seat,
    detour::Fallback,
    in_doubt::InDoubtWrites,
    lane::{Inbound, Outbound},
    rest::Rest,
    throughput::Throughput,
    transfer::Chunk,
};
use crate::{
    address::Address,
    protocol::PeerId,
    rdma::{
        nic::{QueuePair, Rail},
        rail::Path,
    },
    secret::Secret,
    shm::lane::CloseReason,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PeerStatus {
    /// Neither side has started to connect.
    Known,
    /// No link has ever been open.
    Connecting,
    Open,
    /// It has been reported as lost, and the engine has not yet called `leave`.
    Lost,
    Left(CloseReason),
}

#[derive(Debug)]
pub(super) struct Peer {
    id: PeerId,
    /// Proves our datagrams to it.
    pub(super) key: Option<Secret>,
    pub(super) their_number: Option<PeerId>,
    pub(super) fallback: Fallback,
    pub(super) address: Address,
    /// Its lane is here. Otherwise its links are only for HCA loopback.
    pub(super) remote: bool,
    pub(super) status: PeerStatus,
    /// Nearest first. Empty while it is only known.
    pub(super) links: Vec<Link>,
    pub(super) seat: Seat,
    pub(super) rest: Rest,
    /// How often its links have been closed. The two ends differ only while one waits to hear of the last.
    pub(super) rests: u32,
    /// The tick before its last frame or chunk, either way.
    pub(super) last_used: Duration,
    /// Until a transfer or a fault, one link is enough.
    pub(super) wants_all: bool,
    pub(super) outbound: Outbound,
    pub(super) inbound: Inbound,
    /// The parts of transfers that no link has taken, and their length.
    pub(super) pending: VecDeque<Chunk>,
    pub(super) pending_bytes: usize,
    /// When its HCA last acknowledged a request, or we began to connect.
    pub(super) last_heard: Duration,
    /// When to declare it lost, unless a frame or chunk completes first.
    pub(super) deadline: Option<Duration>,
    pub(super) next_probe: Duration,
}

impl Peer {
    pub(super) fn new(id: PeerId, address: Address, remote: bool) -> Self {
        Self {
            id,
            key: address.secret,
            their_number: None,
            fallback: Fallback::default(),
            address,
            remote,
            status: PeerStatus::Known,
            links: Vec::new(),
            seat: Seat::None,
            rest: Rest::default(),
            rests: 0,
            last_used: Duration::ZERO,
            wants_all: false,
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            pending: VecDeque::new(),
            pending_bytes: 0,
            last_heard: Duration::ZERO,
            deadline: None,
            next_probe: Duration::ZERO,
        }
    }

    pub(super) fn is_active(&self) -> bool {
        matches!(self.status, PeerStatus::Connecting | PeerStatus::Open)
    }

    /// Whether a link has opened since it was first called, or last rested. Until then only its software can answer.
    pub(super) fn has_had_link(&self) -> bool {
        self.status != PeerStatus::Connecting
            && (self.rests == 0 || matches!(self.seat, Seat::Held(_) | Seat::Draining(_)))
    }

    /// The nearest open link.
    #[inline]
    pub(super) fn first_open(&self) -> Option<usize> {
        self.links.iter().position(|link| link.open_pair().is_some())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Down,
    /// The queue pair does not know the peer's yet.
    Connecting(QueuePair),
    /// Ours is ready to send and receive, but the peer's may not be.
    Bound(QueuePair),
    Open(QueuePair),
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) path: Path,
    /// Which of the two ports' pairs of GIDs that has.
    pub(super) choice: u8,
    pub(super) phase: Phase,
    /// A second queue pair that carries only probes. It is made, bound and halted with the first.
    pub(super) keepalive: Option<QueuePair>,
    /// The peer is remote, and either end is a software device.
    pub(super) needs_keepalive: bool,
    /// When it was last bound.
    pub(super) since: Duration,
    pub(super) epoch: u32,
    /// The highest epoch that the peer has announced.
    pub(super) their_epoch: u32,
    pub(super) next_attempt: Duration,
    pub(super) attempts: u32,
    /// Failures since it last completed a frame or chunk.
    pub(super) failure_streak: u32,
    pub(super) last_fault: Option<String>,
    pub(super) in_doubt: InDoubtWrites,
    pub(super) throughput: Throughput,
    pub(super) counters: RailStats,
}

/// What one rail has done for one endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailStats {
    /// This worker's device and port, such as `mlx5_0:1`. The rails of a bond, or of a very fast link, share it.
    pub name: String,
    /// The bytes that this worker has read or written through it, with no copy.
    pub bytes: u64,
    /// The lane's frames that arrived on it.
    pub frames: u64,
    /// How often its queue pair has failed.
    pub failures: u64,
    /// How often it has been connected again.
    pub reconnects: u64,
}

impl Link {
    pub(super) fn new(path: Path, rail: &Rail, remote: bool) -> Self {
        Self {
            path,
            choice: 0,
            phase: Phase::Down,
            keepalive: None,
            needs_keepalive: remote && rail.software,
            since: Duration::ZERO,
            epoch: 0,
            their_epoch: 0,
            next_attempt: Duration::ZERO,
            attempts: 0,
            failure_streak: 0,
            last_fault: None,
            in_doubt: InDoubtWrites::default(),
            throughput: Throughput::new(rail),
            counters: RailStats { name: rail.name.clone(), ..RailStats::default() },
        }
    }

    pub(super) fn pair(&self) -> Option<QueuePair> {
        match self.phase {
            Phase::Down => None,
            Phase::Connecting(pair) | Phase::Bound(pair) | Phase::Open(pair) => Some(pair),
        }
    }

    #[inline]
    pub(super) fn open_pair(&self) -> Option<QueuePair> {
        if let Phase::Open(pair) = self.phase { Some(pair) } else { None }
    }

    pub(super) fn is_bound(&self) -> bool {
        matches!(self.phase, Phase::Bound(_) | Phase::Open(_))
    }
}

/// By peer number. Indexing is for a peer that is known.
#[derive(Debug, Default)]
pub(super) struct Peers(Vec<Option<Box<Peer>>>);

impl Peers {
    pub(super) fn insert(&mut self, id: PeerId, peer: Peer) {
        self.0.resize_with(self.0.len().max(id.index() + 1), || None);
        self.0[id.index()] = Some(Box::new(peer));
    }

    #[inline]
    pub(super) fn get(&self, id: PeerId) -> Option<&Peer> {
        self.0.get(id.index())?.as_deref().filter(|peer| peer.id == id)
    }

    pub(super) fn remove(&mut self, id: PeerId) {
        self.0.get_mut(id.index()).and_then(Option::take);
    }

    pub(super) fn active(&self) -> Vec<PeerId> {
        self.0.iter().flatten().filter(|peer| peer.is_active()).map(|peer| peer.id).collect()
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, id: PeerId) -> &Peer {
        self.get(id).expect("the peer was introduced")
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        self.0[id.index()].as_deref_mut().expect("the peer was introduced")
    }
}
