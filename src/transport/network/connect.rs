//! Opening a link, for the first time or after a fault.
//!
//! The handshake is symmetric, so simultaneous connects need no tie-break. Each end creates a queue
//! pair, numbers it with a new epoch, and keeps sending a [`Connect`] that names it. An end binds
//! (moves to RTS) its queue pair to the newest one that the peer has named, and is open once the
//! peer has bound to it too. A higher epoch than the one that it is bound to means that the other
//! end has failed, so it starts again.

use std::{io, time::Duration};

use super::{
    Network, TERMS,
    budget::Seat,
    datagram::{Body, Connect},
    peer::{Link, PeerStatus, Phase},
};
use crate::{
    error::{Loss, explain},
    numa::Site,
    protocol::PeerId,
    rdma::{
        nic::QueuePair,
        rail::{self, RailAddress},
    },
    shm::lane::CloseReason,
    transport::{Event, loss_of},
};

/// The wait for an answer doubles from the first to the longest.
pub(super) const FIRST_WAIT: Duration = Duration::from_millis(10);
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// The wait before a retry when the UD send queue is full.
const FULL_WAIT: Duration = Duration::from_millis(1);
/// A local peer has other movers, so its links get little time.
const LOOPBACK_TIMEOUT: Duration = Duration::from_secs(3);

impl Network {
    /// Opens the peer's other links too, as a transfer is coming.
    pub(crate) fn want_all(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.peers[peer].wants_all, true) {
            self.note_time();
            self.start_connecting(peer);
            self.run_peer_timers(peer);
        }
    }

    pub(super) fn timeout_for(&self, peer: PeerId) -> Duration {
        match &self.peers[peer] {
            state if !state.remote => LOOPBACK_TIMEOUT,
            // Shared memory has not found it, so it has most likely gone.
            state
                if state.status == PeerStatus::Connecting && self.own.is_beside(&state.address) =>
            {
                LOOPBACK_TIMEOUT
            }
            state if !state.has_had_link() => self.first_timeout,
            _ => self.timeout,
        }
    }

    /// Pairs the rails, or asks for them if the address is brief, unless that has been done.
    pub(super) fn start_connecting(&mut self, peer: PeerId) {
        let state = &mut self.peers[peer];
        if state.status != PeerStatus::Known {
            return;
        }
        (state.status, state.last_heard) = (PeerStatus::Connecting, self.last_tick);
        if state.address.is_brief() {
            state.next_probe = self.last_tick;
        } else {
            let (leads, rails) = (self.own.worker < state.address.worker, self.pairs.nic.rails());
            let paths = rail::pair(&self.own.rails, &state.address.rails, leads).into_iter();
            let link =
                |path: rail::Path| Link::new(path, &rails[usize::from(path.rail)], state.remote);
            state.links = paths.map(link).collect();
            if state.links.is_empty() {
                let loss = mismatch(&self.own.rails, &state.address.rails);
                self.strand(peer, loss, true);
            }
        }
        self.peers[peer].deadline = Some(self.last_tick + self.timeout_for(peer));
        self.wake_at(self.last_tick);
    }

    pub(super) fn on_datagram(&mut self, peer: PeerId, rail: u8, body: Body) {
        match (body, self.peers[peer].status) {
            (Body::AddressRequest, _) => _ = self.send_control(peer, Body::AddressReply),
            (Body::AddressReply, _) => {}
            (Body::Wait, _) => self.on_wait(peer),
            (Body::Drained, _) => self.on_drained(peer),
            (Body::Goodbye(reason), _) => {
                self.reject(peer, CloseReason::Closed, "");
                self.lose_now(peer, loss_of(reason, ""));
            }
            (Body::Reject(reason, why), _) => self.lose_now(peer, loss_of(reason, &why)),
            (Body::Halt(ours), _) => self.on_halt(peer, ours),
            (Body::Halted(theirs), _) => self.on_halted(peer, theirs),
            (Body::Connect(_), PeerStatus::Left(reason)) => self.reject(peer, reason, ""),
            (Body::Connect(_), PeerStatus::Known) if self.closing.is_some() => {
                self.reject(peer, CloseReason::Closed, "");
            }
            (Body::Connect(msg), _) => {
                self.start_connecting(peer);
                let state = &self.peers[peer];
                let link = state.links.iter().position(|link| link.path.rail == rail);
                if let Some(link) =
                    link.filter(|_| state.is_active() && state.rest.goodbye.is_none())
                    && self.seats_caller(peer)
                {
                    self.on_connect(peer, link, msg);
                }
            }
        }
    }

    fn on_connect(&mut self, peer: PeerId, at: usize, msg: Connect) {
        let now = self.last_tick;
        let state = &mut self.peers[peer];
        let fresh = msg.epoch > state.links[at].their_epoch;
        // A peer that gets no answer tries every rail. If we were only busy, one link is enough.
        let just_bound = |link: &Link| link.is_bound() && now < link.since + LONGEST_WAIT;
        let spare =
            !(msg.all || state.wants_all || msg.bound_to != 0 || state.links[at].is_bound())
                && state.links.iter().any(just_bound);
        if msg.epoch < state.links[at].their_epoch || spare {
            return;
        }
        if msg.all && !std::mem::replace(&mut state.wants_all, true) {
            self.wake_at(now);
        }
        if fresh {
            self.peers[peer].links[at].needs_keepalive |= msg.keepalive.is_some();
            if self.peers[peer].links[at].is_bound() {
                self.fail_link(peer, at, "the peer has reconnected");
            }
            self.settle_in_doubt(peer, at, msg.epoch - 1);
            if !self.peers[peer].is_active() || self.ensure_pair(peer, at).is_none() {
                return;
            }
            self.peers[peer].links[at].their_epoch = msg.epoch;
        }

        let link = &self.peers[peer].links[at];
        let bound_to_ours = msg.bound_to == link.epoch;
        if msg.choice != link.choice && (bound_to_ours || fresh) {
            // Calls that crossed can leave the two ends bound by different GIDs. The earlier pair wins.
            match (link.is_bound(), msg.choice < link.choice) {
                (true, false) => return self.send_connect(peer, at),
                (true, true) => self.fail_link(peer, at, "the peer has chosen other GIDs"),
                (false, _) => {}
            }
            self.choose_gids(peer, at, msg.choice);
        }
        let link = &self.peers[peer].links[at];
        // A stale `Connect` with no `bound_to` may name a queue pair that has since been bound to
        // another.
        if let Phase::Connecting(pair) = link.phase
            && (bound_to_ours || (fresh && msg.bound_to == 0))
            // Otherwise the peer makes a keepalive pair when it sees ours, and answers again.
            && link.keepalive.is_some() == msg.keepalive.is_some()
            && let Err(error) = self.bind(peer, at, pair, msg)
        {
            return self.fail_link(peer, at, &error.to_string());
        }
        if bound_to_ours && matches!(self.peers[peer].links[at].phase, Phase::Bound(_)) {
            self.open_link(peer, at);
        }
        if !(msg.open && bound_to_ours) {
            self.send_connect(peer, at);
        }
    }

    fn bind(&mut self, peer: PeerId, at: usize, pair: QueuePair, msg: Connect) -> io::Result<()> {
        let state = &mut self.peers[peer];
        let link = &mut state.links[at];
        // The initial PSN. Both ends compute the same one, and it changes with each epoch, so
        // packets for an earlier queue pair with this number are out of sequence.
        let first = ((self.own.worker ^ state.address.worker) as u32)
            .wrapping_add(link.epoch.wrapping_add(msg.epoch).wrapping_mul(0x9e37_79b1));
        self.pairs.nic.connect(pair, &link.path, msg.queue_pair, first)?;
        if let Some((ours, theirs)) = link.keepalive.zip(msg.keepalive) {
            self.pairs.nic.connect(ours, &link.path, theirs, first)?;
        }
        (link.phase, link.since, link.attempts) = (Phase::Bound(pair), self.last_tick, 0);
        Ok(())
    }

    pub(super) fn open_link(&mut self, peer: PeerId, at: usize) {
        let state = &mut self.peers[peer];
        let link = &mut state.links[at];
        let Phase::Bound(pair) = link.phase else { return };
        link.phase = Phase::Open(pair);
        link.counters.reconnects = link.counters.failures;
        if link.last_fault.take().is_some() {
            self.log
                .info(format_args!("rail {} reaches peer {} again", link.counters.name, peer.0));
        }
        (state.last_heard, state.last_used) = (self.last_tick, self.last_tick);
        let had_link = state.has_had_link();
        if let Seat::Taken(_) = state.seat {
            state.seat = Seat::Held(self.last_tick);
        }
        let first =
            std::mem::replace(&mut state.status, PeerStatus::Open) == PeerStatus::Connecting;
        if !had_link || (state.outbound.is_empty() && state.pending.is_empty()) {
            state.deadline = None;
        }
        if first && state.remote {
            self.report(Event::Opened(peer, TERMS, Site::Remote));
        }
        self.end_detour(peer);
        if !self.peers[peer].wants_all {
            for other in 0..self.peers[peer].links.len() {
                if let Phase::Connecting(_) = self.peers[peer].links[other].phase {
                    self.take_down(peer, other);
                }
            }
        }
        // One call fewer is unanswered, so another may be made.
        let is_awaited = self.budget.has_queue();
        self.wake_at(if is_awaited { self.last_tick } else { self.peers[peer].next_probe });
        self.post_pending(peer);
    }

    /// Makes the link's queue pairs if it lacks them.
    pub(super) fn ensure_pair(&mut self, peer: PeerId, at: usize) -> Option<QueuePair> {
        if let Err(error) = self.create_pairs(peer, at) {
            self.take_down(peer, at);
            let state = &mut self.peers[peer];
            let name = &state.links[at].counters.name;
            let why = format!("cannot make a queue pair on {name}: {}", explain(&error));
            let link = &mut state.links[at];
            (link.last_fault, link.next_attempt) =
                (Some(why.clone()), self.last_tick + LONGEST_WAIT);
            // Waiting does not cure a lack of memory, and the peer would wait long.
            if error.kind() == io::ErrorKind::OutOfMemory
                && state.status == PeerStatus::Connecting
                && state.links.iter().all(|link| link.phase == Phase::Down)
            {
                if !state.fallback.is_possible {
                    self.reject(peer, CloseReason::Failed, &why);
                }
                self.strand(peer, Loss::Refused(why.into()), true);
            }
        }
        self.peers[peer].links[at].pair()
    }

    fn create_pairs(&mut self, peer: PeerId, at: usize) -> io::Result<()> {
        let state = &mut self.peers[peer];
        let link = &mut state.links[at];
        if link.phase == Phase::Down {
            if state.remote {
                self.pool.ensure_slots(&*self.pairs.nic)?;
            }
            let pair = self.pairs.create(peer, at, link.path.rail, state.remote)?;
            (link.phase, link.epoch) = (Phase::Connecting(pair), link.epoch + 1);
        }
        if link.needs_keepalive && link.keepalive.is_none() {
            link.keepalive = Some(self.pairs.create_keepalive(peer, at, link.path.rail)?);
        }
        Ok(())
    }

    /// Sends our end's state, and schedules the retransmission.
    pub(super) fn send_connect(&mut self, peer: PeerId, at: usize) {
        let state = &self.peers[peer];
        let link = &state.links[at];
        let Some(pair) = link.pair() else { return };
        let msg = Connect {
            epoch: link.epoch,
            queue_pair: pair.number,
            keepalive: link.keepalive.map(|pair| pair.number),
            bound_to: if link.is_bound() { link.their_epoch } else { 0 },
            open: link.open_pair().is_some(),
            all: state.wants_all,
            choice: link.choice,
        };
        let bytes = self.datagram_to(peer, Body::Connect(msg));
        let sent = self.pairs.nic.send_datagram(&link.path, &bytes);
        let timeout = self.timeout_for(peer);
        let link = &mut self.peers[peer].links[at];
        let wait = retry_wait(sent, link.attempts, timeout);
        link.attempts += u32::from(sent);
        link.next_attempt = self.last_tick + wait;
        if !msg.open {
            self.wake_at(self.last_tick + wait);
        }
    }
}

/// The wait before a datagram goes again, after so many `attempts` with no answer. One that was not `sent` found no room.
pub(super) fn retry_wait(sent: bool, attempts: u32, timeout: Duration) -> Duration {
    let longest = LONGEST_WAIT.min(timeout / 8);
    if sent { (FIRST_WAIT * (1 << attempts.min(10))).min(longest) } else { FULL_WAIT }
}

pub(super) fn mismatch(ours: &[RailAddress], theirs: &[RailAddress]) -> Loss {
    let list =
        |rails: &[RailAddress]| Vec::from_iter(rails.iter().map(RailAddress::to_string)).join(", ");
    let why = format!(
        "none of our rails ({}) is of the same kind and address family as one of its ({}); \
         choose matching ports with NEARWIRE_DEVICES",
        list(ours),
        list(theirs)
    );
    Loss::Unreachable(why.into())
}
