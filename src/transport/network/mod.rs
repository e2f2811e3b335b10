//! The transport over rails: lanes to remote peers, and one-sided transfers with any peer.
//!
//! Two workers pair their rails, and each pair is a *link*: a reliable queue pair that is replaced
//! whenever it fails. `connect` and `keepalive` keep links up, `lane` carries frames over any one
//! of them, and `transfer` spreads bytes over them all. `budget` bounds the peers that have links, and `rest` closes
//! those of the others. All I/O is behind [`Nic`].

mod admit;
mod atomics;
mod budget;
mod close;
mod connect;
pub(crate) mod datagram;
mod detour;
mod in_doubt;
mod keepalive;
mod lane;
mod pairs;
mod peer;
mod pool;
mod ports;
mod resolve;
mod rest;
mod sentinel;
mod throughput;
mod transfer;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use budget::{Budget, Seat};
pub(crate) use detour::Detour;
pub(crate) use lane::Turn;
use pairs::{Pairs, Posted};
pub use peer::RailStats;
use peer::{Peer, PeerStatus, Peers};
use pool::Pool;
use transfer::{Chunk, Transfers};
pub(crate) use transfer::{Direction, Transfer, TransferError, TransferId};

use super::{Event, Lanes, Roster};
use crate::{
    address::Address,
    config::Config,
    log::Log,
    protocol::{PeerId, Terms},
    rdma::{
        nic::{Arrived, Completion, Fault, Nic, QueuePair},
        registry::Registry,
    },
    shm::lane::CloseReason,
};

/// A frame holds the longest message that is always eager.
pub(crate) const TERMS: Terms =
    Terms { frame_payload: 8 << 10, eager_budget: 3 << 20, loans: true, is_trusted: true };
const TIMEOUT: Duration = Duration::from_secs(60);
/// Only the peer's software can answer a first `Connect`, so until then busy looks the same as
/// dead.
const FIRST_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// How long a closing worker waits when only its goodbye frame is unacknowledged.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);

/// The queue pairs come first, so that they are destroyed before the memory that they use.
#[derive(Debug)]
pub(crate) struct Network {
    pairs: Pairs,
    pool: Pool,
    transfers: Transfers,
    /// Failed writes that no peer will vouch for, each with the time after which it cannot land.
    expiring: Vec<(Duration, Chunk)>,
    own: Address,
    /// By rail, what was wrong with our own port when it was last asked.
    port_faults: Vec<Option<String>>,
    ports_reviewed: Duration,
    peers: Peers,
    budget: Budget,
    /// How many peers were active when the timers last ran.
    active: usize,
    /// The peers whose detour has changed.
    changed: Vec<PeerId>,
    /// The lanes that may hold frames.
    ready: Vec<PeerId>,
    /// The frame that `take` last lent.
    lent: Option<Arrived>,
    /// The peers that have requests to post once a send or completion queue has room.
    backlog: Vec<PeerId>,
    completions: Vec<Completion>,
    /// Datagrams and their rails, kept for the next tick.
    datagrams: Vec<(u8, Box<[u8]>)>,
    events: VecDeque<Event>,
    /// There is work for a tick.
    due: bool,
    /// A resting peer has been seated, so a send that was turned away must be tried again before the worker sleeps.
    has_woken: bool,
    last_tick: Duration,
    /// When the next keepalive, retransmission or timeout is due.
    timer: Duration,
    /// When the worker began to close.
    closing: Option<Duration>,
    timeout: Duration,
    first_timeout: Duration,
    log: Log,
}

impl Network {
    /// Notes what is known of a peer, which `has_lane` here or only wants loopback. It opens nothing.
    pub(crate) fn introduce(
        &mut self,
        peer: PeerId,
        address: &Address,
        has_lane: bool,
        roster: &Roster,
    ) {
        if !self.knows(peer) {
            let mut state = Peer::new(peer, address.clone(), has_lane);
            // One that has called us has our secret.
            state.key = state.key.or(self.own.secret);
            state.fallback.is_possible = has_lane && self.own.port != 0 && address.port != 0;
            if roster.has_ended(peer) {
                state.status = PeerStatus::Left(CloseReason::Failed);
            }
            self.peers.insert(peer, state);
        }
        self.peers[peer].their_number = roster.their_number(peer);
        self.finish_resolve(peer, address);
    }

    /// Whether the peer's lane is here.
    #[inline]
    pub(crate) fn carries(&self, peer: PeerId) -> bool {
        self.peers.get(peer).is_some_and(|peer| peer.remote)
    }

    /// Whether there is work for a tick, which otherwise comes every few milliseconds.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.due
    }

    /// Answers connection requests, and runs timers.
    pub(crate) fn tick(&mut self, roster: &mut Roster) {
        self.poll_all();
        self.note_time();
        self.registry().sweep();
        for (rail, bytes) in std::mem::take(&mut self.datagrams) {
            if let Some((peer, datagram)) = self.admit(&bytes, roster)
                && self.is_current(peer, &datagram)
            {
                self.on_datagram(peer, rail, datagram.body);
            }
        }
        if self.last_tick >= self.timer {
            self.run_timers();
        }
        self.due = !self.datagrams.is_empty() || std::mem::take(&mut self.has_woken);
    }

    pub(crate) fn longest_sleep(&self) -> Duration {
        if self.due { Duration::ZERO } else { self.timer.saturating_sub(self.pairs.nic.now()) }
    }

    /// Stops reading, and ends each lane. The caller ticks for as long as it `is_closing`.
    pub(crate) fn close(&mut self, reason: CloseReason) {
        self.note_time();
        if self.closing.replace(self.last_tick).is_some() {
            return;
        }
        for peer in self.peers.active() {
            self.stop_reading(peer);
            let state = &self.peers[peer];
            if state.remote
                && state.status == PeerStatus::Open
                && state.fallback.detour != Detour::Taken
            {
                if state.seat.may_post() || !state.outbound.is_empty() {
                    self.say_goodbye(peer, reason);
                } else {
                    self.say_goodbye_at_rest(peer, reason);
                }
            }
        }
        self.wake_at(self.last_tick);
    }

    /// Whether some peer has yet to get what was sent to it, and is still worth waiting for.
    pub(crate) fn is_closing(&mut self) -> bool {
        let waited = self.closing.map_or(Duration::MAX, |start| self.last_tick - start);
        let mut waiting = false;
        for peer in self.peers.active() {
            let Peer { outbound, rest, .. } = &self.peers[peer];
            let owes_goodbye = !outbound.is_empty() || rest.goodbye.is_some();
            if outbound.has_messages() && waited >= self.timeout {
                self.log.warn(format_args!(
                    "closing without the last frames to peer {}, which took none for \
                     NEARWIRE_RDMA_TIMEOUT; let it receive before this worker is dropped",
                    peer.0
                ));
                self.leave(peer, CloseReason::Failed);
            } else {
                waiting |= outbound.has_messages() || (owes_goodbye && waited < GOODBYE_TIMEOUT);
            }
        }
        waiting
    }

    /// Adds the rails to the worker's `own` address. `farness` is as in a rail's address.
    pub(crate) fn new(
        nic: Box<dyn Nic>,
        own: &mut Address,
        farness: &[u8],
        config: &Config,
    ) -> Self {
        own.rails = nic.rails().iter().map(|rail| rail.address.clone()).collect();
        own.rails.iter_mut().zip(farness).for_each(|(rail, &it)| rail.farness = it);
        let seats = nic.rails().iter().map(|rail| rail.queue_pairs).min();
        Self {
            budget: Budget::new(config.queue_pairs.or(seats).unwrap_or_default()),
            active: 0,
            has_woken: false,
            last_tick: nic.now(),
            pairs: Pairs::new(nic),
            pool: Pool::default(),
            transfers: Transfers::default(),
            expiring: Vec::new(),
            own: own.clone(),
            port_faults: vec![None; own.rails.len()],
            ports_reviewed: Duration::ZERO,
            peers: Peers::default(),
            changed: Vec::new(),
            ready: Vec::new(),
            lent: None,
            backlog: Vec::new(),
            completions: Vec::new(),
            datagrams: Vec::new(),
            events: VecDeque::new(),
            due: false,
            timer: Duration::MAX,
            closing: None,
            timeout: config.rdma_timeout.unwrap_or(TIMEOUT),
            first_timeout: config.rdma_timeout.unwrap_or(FIRST_TIMEOUT),
            log: config.log,
        }
    }

    pub(crate) fn registry(&self) -> &Arc<Registry> {
        self.pairs.nic.registry()
    }

    pub(crate) fn knows(&self, peer: PeerId) -> bool {
        self.peers.get(peer).is_some()
    }

    /// Whether either side has called the other.
    pub(crate) fn is_in_touch(&self, peer: PeerId) -> bool {
        self.peers.get(peer).is_some_and(Peer::is_active)
    }

    pub(crate) fn is_connecting(&self, peer: PeerId) -> bool {
        self.peers.get(peer).is_some_and(|peer| peer.status == PeerStatus::Connecting)
    }

    /// Whether the peer's card has every frame.
    pub(crate) fn is_delivered(&self, peer: PeerId) -> bool {
        self.peers.get(peer).is_none_or(|peer| peer.outbound.is_empty())
    }

    /// What each link with the peer has done, nearest first.
    pub(crate) fn counters(&self, peer: PeerId) -> Vec<RailStats> {
        let links = self.peers.get(peer).into_iter().flat_map(|peer| &peer.links);
        links.map(|link| link.counters.clone()).collect()
    }

    fn report(&mut self, event: Event) {
        self.events.push_back(event);
        self.due = true;
    }

    fn wake_at(&mut self, time: Duration) {
        self.timer = self.timer.min(time);
    }

    /// Takes a batch from each rail that has queue pairs.
    #[inline]
    fn poll_used(&mut self) {
        if self.pairs.in_use != 0 {
            self.poll_rails(self.pairs.in_use);
        }
    }

    /// Drains every rail's completion queue. That terminates, as no full slot is reposted
    /// meanwhile.
    fn poll_all(&mut self) {
        const MOST_BATCHES: usize = 512;
        let all = ((1u32 << self.own.rails.len()) - 1) as u16;
        if (0..MOST_BATCHES).all(|_| self.poll_rails(all)) {
            self.due = true;
        }
    }

    /// Returns whether there was any completion.
    #[inline(never)]
    fn poll_rails(&mut self, mut rails: u16) -> bool {
        let mut any = false;
        while rails != 0 {
            any |= self.pairs.nic.poll(rails.trailing_zeros() as u8, &mut self.completions);
            rails &= rails - 1;
        }
        if any {
            let mut completions = std::mem::take(&mut self.completions);
            completions.drain(..).for_each(|completion| self.on_completion(completion));
            self.completions = completions;
            std::mem::take(&mut self.backlog).into_iter().for_each(|peer| self.post_pending(peer));
        }
        any
    }

    fn on_completion(&mut self, completion: Completion) {
        match completion {
            Completion::Datagram { rail, bytes } => {
                self.datagrams.push((rail, bytes));
                self.due = true;
            }
            Completion::Frame { on, frame, number } => self.on_frame(on, frame, number),
            Completion::Done { on, id, result } => self.on_done(on, id, result),
        }
    }

    /// Completes a queue pair's requests up to `id`, and posts more in their place.
    fn on_done(&mut self, on: QueuePair, id: u64, result: Result<(), Fault>) {
        let Some((peer, link, mut live)) = self.pairs.owner(on) else { return };
        if let (Err(fault), true) = (result, live) {
            self.pairs.note_fault(on, fault);
            self.fail_link(peer, link, &fault.to_string());
            live = false;
        }
        while let Some(posted) = self.pairs.pop_completed(on, id) {
            match posted {
                // Once it has been replayed, a frame's slot must be kept until the replay is over.
                Posted::Frame(number) if live => self.acknowledge(peer, number),
                Posted::Chunk(chunk) => self.end_chunk(on, link, chunk, result),
                Posted::Frame(_) | Posted::Probe | Posted::Keepalive => {}
            }
        }
        if live {
            self.peers[peer].last_heard = self.last_tick;
        }
        self.post_pending(peer);
        // The frames behind the last signalled request would otherwise be kept for ever.
        if self.pairs.has_unsignalled_tail(on) {
            self.probe(peer, link);
        }
        if let Seat::Draining(_) = self.peers[peer].seat {
            self.drain(peer);
        }
    }

    /// Posts what there is room for.
    fn post_pending(&mut self, peer: PeerId) {
        self.post_frames(peer);
        self.post_chunks(peer);
    }

    fn add_to_backlog(&mut self, peer: PeerId) {
        if !self.backlog.contains(&peer) {
            self.backlog.push(peer);
        }
    }
}
