//! Counters that show which way messages came, and what held them up.

use super::Worker;
use crate::{
    engine::{Account, Engine},
    error::Result,
    mover::{ByMover, Mover},
    numa::{Distance, Site},
    protocol::PeerId,
    route::{Buffers, Way},
    status::Endpoint,
    transport::network::RailStats,
};

/// An amount of traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The number of messages.
    pub messages: u64,
    /// Their payload.
    pub bytes: u64,
}

/// What carries an endpoint's short messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
pub enum Lane {
    /// No link has been opened.
    #[default]
    #[display("never connected")]
    Unopened,
    /// The endpoint is the worker itself.
    #[display("this worker")]
    Own,
    /// Rings, between workers that are this far apart.
    #[display("shared memory, {_0}")]
    Shm(Distance),
    /// A queue pair.
    #[display("RDMA")]
    Rdma,
    /// A TCP connection, perhaps only while no rail works.
    #[display("TCP")]
    Tcp,
}

/// The mover that is fastest so far, for one class of messages from an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct RouteEntry {
    /// What the messages are sent from.
    pub buffers: Buffers,
    /// They have at most this many bytes, and more than half as many.
    pub longest: usize,
    /// [`Mover::Ring`] is the lane itself, of any kind.
    pub mover: Mover,
    /// The sender copies half.
    pub helped: bool,
}

/// A worker's dealings with one endpoint. Messages are counted by their receiver, which picks their
/// route, and include active messages and the pieces of streams.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// It stays the same after the endpoint has failed.
    pub lane: Lane,
    /// The classes of long message that have come, in order of size.
    pub route: Vec<RouteEntry>,
    /// Messages that came through the lane without asking first.
    pub eager: Traffic,
    /// Of the bytes [`moved`](Self::moved), those that the sender copied.
    pub helped_bytes: u64,
    /// Messages whose first mover gave up.
    pub fallbacks: u64,
    /// Messages that came without their memory keys, so that reading them took a round trip more.
    pub key_requests: u64,
    /// Messages that arrived before their receive.
    pub unexpected: u64,
    /// The payload that is held now for such messages.
    pub unexpected_bytes: u64,
    /// Active messages that came, and were dropped.
    pub unhandled: u64,
    /// How often our messages have had to wait for room in the lane.
    pub stalls: u64,
    /// How often our messages have been held up because the endpoint held too many of ours.
    pub throttled: u64,
    /// Each rail that is paired with one of the endpoint's, nearest first.
    pub rails: Vec<RailStats>,
    moved: ByMover<Traffic>,
    accessed: ByMover<u64>,
}

impl Stats {
    /// What came by rendezvous with this mover. After a fallback each mover has its share of the
    /// bytes, and the message counts for the last.
    pub fn moved(&self, mover: Mover) -> Traffic {
        self.moved[mover as usize]
    }

    /// The bytes of our puts, gets and atomics that this mover took to a peer's windows. Those of
    /// [`Mover::Ring`] needed the peer's progress.
    pub fn accessed(&self, mover: Mover) -> u64 {
        self.accessed[mover as usize]
    }

    pub(super) fn of(engine: &Engine, peer: PeerId) -> Self {
        let Account { route, counts, counters, throttled, unhandled, accessed, rails, .. } =
            engine.account(peer);
        let lane = match route.map(|route| route.site()) {
            Some(Site::Local(theirs)) => Lane::Shm(engine.place().distance(theirs)),
            Some(Site::Remote) if !engine.is_over_tcp(peer) => Lane::Rdma,
            Some(_) => Lane::Tcp,
            None if peer == PeerId::OWN => Lane::Own,
            None => Lane::Unopened,
        };
        let leaders = route.into_iter().flat_map(|route| route.leaders());
        let mut route = Vec::from_iter(leaders.map(|(class, Way { mover, helped })| RouteEntry {
            buffers: Buffers::of(class),
            longest: class.longest(),
            mover,
            helped,
        }));
        route.sort_unstable();
        let mut moved = counters.moved.map(|(messages, bytes)| Traffic { messages, bytes });
        moved[Mover::Ring as usize] =
            Traffic { messages: counts.pulled_messages, bytes: counts.pulled_bytes };
        Stats {
            lane,
            route,
            eager: Traffic { messages: counts.eager_messages, bytes: counts.eager_bytes },
            helped_bytes: counters.helped_bytes,
            fallbacks: counters.fallbacks,
            key_requests: counters.key_requests,
            unexpected: counts.unexpected,
            unexpected_bytes: counts.held_bytes,
            unhandled,
            stalls: counters.stalls,
            throttled,
            rails,
            moved,
            accessed,
        }
    }
}

impl Worker {
    /// The endpoint's route, and counts by mover and rail.
    pub fn stats(&self, endpoint: Endpoint) -> Result<Stats> {
        self.core.read(|engine| Ok(Stats::of(engine, engine.peer(endpoint)?)))
    }
}
