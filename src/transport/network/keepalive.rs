//! Timers and link failures: keepalive probes, reconnecting, and declaring a peer lost.
//!
//! A peer counts as alive while a link to it is open. That needs only its HCA, which acknowledges
//! our probes or sends RNR NAKs, however busy its worker is.
//!
//! A software queue pair can get stuck, which looks the same as endless RNR NAKs. So a software link
//! has a second, keepalive queue pair. Its probes wait behind no frame, so their silence is a fault.
#![allow(unsafe_code)]

use std::time::Duration;

use super::{
    Detour, Network,
    budget::{Caller, Seat},
    datagram::{Body, QpId},
    pairs::Posted,
    peer::{Link, Phase},
};
use crate::{
    error::Loss,
    protocol::PeerId,
    rdma::nic::{Fault, RETRY_SPAN, Work},
};

/// A first `Connect` goes to the other rails too once the nearest has been silent for this long.
const FAN_OUT: Duration = Duration::from_millis(250);
/// The peers that are probed in one period, so that a job's idle traffic grows with its ranks, and not their square.
const MOST_PROBED: usize = 128;
/// A longer gap between two ticks means that we were not polling, so it extends the deadlines.
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// A link that stays open this long has its earlier failures forgotten.
const STABLE_AFTER: Duration = RETRY_SPAN.saturating_mul(3);
/// A link that fails this often in a row with work to do opens, but carries nothing.
const FUTILE: u32 = 3;
/// While another way works, one that keeps failing backs off up to this long.
const LONGEST_BACKOFF: Duration = Duration::from_secs(64);

impl Network {
    pub(super) fn note_time(&mut self) {
        let now = self.pairs.nic.now();
        let absence =
            (now - std::mem::replace(&mut self.last_tick, now)).saturating_sub(LONGEST_GAP);
        if !absence.is_zero() {
            for peer in self.peers.active() {
                self.peers[peer].deadline.iter_mut().for_each(|deadline| *deadline += absence);
            }
        }
    }

    pub(super) fn run_timers(&mut self) {
        self.timer = Duration::MAX;
        if self.pairs.next_destruction() <= self.last_tick {
            // A resting peer's last frames came before the word that it had drained, but perhaps on another rail.
            self.poll_all();
        }
        while let Some(pair) = self.pairs.destroy_next(self.last_tick) {
            // Its number may be used again, so nothing of it may be left in the completion queue.
            self.poll_all();
            self.on_done(pair, u64::MAX, Err(Fault::Link("its queue pair was destroyed")));
            self.pairs.forget(pair);
        }
        if self.budget.has_queue() {
            self.review_seats();
        }
        let active = self.peers.active();
        self.active = active.len();
        if !active.is_empty() && self.last_tick >= self.ports_reviewed + self.timeout / 8 {
            self.review_ports();
        }
        active.into_iter().for_each(|peer| self.run_peer_timers(peer));
        self.expire_writes();
        self.wake_at(self.pairs.next_destruction());
        if self.closing.is_some() {
            self.wake_at(self.last_tick + FAN_OUT);
        }
    }

    pub(super) fn run_peer_timers(&mut self, peer: PeerId) {
        (0..self.peers[peer].links.len()).for_each(|at| self.request_halt(peer, at));
        let state = &self.peers[peer];
        match (state.seat, state.rest.goodbye) {
            (_, Some(reason)) => return self.repeat(peer, Body::Goodbye(reason)),
            (Seat::None, _) if !state.links.is_empty() => _ = self.request_seat(peer, Caller::We),
            (Seat::Resting, _) if state.fallback.detour != Detour::None => {
                self.request_seat(peer, Caller::We);
            }
            (Seat::Draining(_), _) => self.drain(peer),
            (Seat::Resting, _) if state.remote => self.watch_resting(peer),
            _ => {}
        }
        if !self.peers[peer].seat.is_withheld() {
            self.run_link_timers(peer);
        }
    }

    fn run_link_timers(&mut self, peer: PeerId) {
        let now = self.last_tick;
        let reached = self.peers[peer].first_open().is_some();
        if !reached {
            self.consider_detour(peer);
        }
        let state = &self.peers[peer];
        match state.deadline.filter(|_| !reached && state.is_active()) {
            Some(deadline) if now >= deadline => self.give_up(peer),
            Some(deadline) => self.wake_at(deadline),
            None => {}
        }
        if self.peers[peer].address.is_brief() {
            return self.request_address(peer);
        }
        for at in 0..self.peers[peer].links.len() {
            let state = &self.peers[peer];
            let link = &state.links[at];
            let searching = !reached && state.deadline.is_some();
            let due = match link.phase {
                _ if !state.is_active() => return,
                Phase::Open(_) => continue,
                Phase::Down if state.wants_all => link.next_attempt,
                Phase::Down if !searching => continue,
                Phase::Down if at != 0 => link.next_attempt.max(state.last_heard + FAN_OUT),
                _ => link.next_attempt,
            };
            if now < due {
                self.wake_at(due);
            } else if self.ensure_pair(peer, at).is_some() {
                self.vary_gids(peer, at);
                self.send_connect(peer, at);
            } else {
                self.wake_at(self.peers[peer].links[at].next_attempt);
            }
        }
        if reached && self.peers[peer].remote {
            if now >= self.peers[peer].next_probe {
                (0..self.peers[peer].links.len()).for_each(|at| self.check_stuck(peer, at));
                self.probe_all(peer);
                self.check_gap(peer);
                self.peers[peer].next_probe = self.next_probe(peer);
            }
            self.wake_at(self.peers[peer].next_probe);
        }
    }

    pub(super) fn next_probe(&self, peer: PeerId) -> Duration {
        next_turn(self.last_tick, self.timeout / 8, peer.index(), self.active)
    }

    /// Posts a signalled empty write on an open link, unless a completion is due anyway.
    pub(super) fn probe(&mut self, peer: PeerId, at: usize) {
        let pair = self.peers[peer].links[at].open_pair();
        let Some(pair) = pair.filter(|&pair| self.pairs.has_no_signalled(pair)) else { return };
        // SAFETY: a probe has no bytes.
        if let Err(error) = unsafe { self.pairs.post(pair, Posted::Probe, Work::Probe) } {
            self.fail_link(peer, at, &error.to_string());
        }
    }

    fn probe_all(&mut self, peer: PeerId) {
        (0..self.peers[peer].links.len()).for_each(|at| self.probe(peer, at));
    }

    /// After lost packets, a software queue pair may neither complete a request nor fail it.
    fn check_stuck(&mut self, peer: PeerId, at: usize) {
        let (now, link) = (self.last_tick, &self.peers[peer].links[at]);
        let is_software = self.pairs.nic.rails()[usize::from(link.path.rail)].software;
        let Some((pair, keepalive)) = link.open_pair().zip(link.keepalive).filter(|_| is_software)
        else {
            return;
        };
        if self.pairs.has_no_signalled(keepalive)
            // SAFETY: a probe has no bytes.
            && let Err(error) = unsafe { self.pairs.post(keepalive, Posted::Keepalive, Work::Probe) }
        {
            return self.fail_link(peer, at, &error.to_string());
        }
        let is_stalled = self.pairs.stalled_for(pair, now) >= STABLE_AFTER;
        if self.pairs.stalled_for(keepalive, now) >= RETRY_SPAN
            || (is_stalled && !self.pairs.holds_frames(pair))
        {
            self.fail_link(peer, at, "its queue pair has stopped working");
        } else if is_stalled {
            // The peer may only be too busy to take frames, and then it could not reconnect.
            let theirs = QpId { rail: link.path.their_rail, epoch: link.their_epoch };
            self.send_control(peer, Body::Halt(theirs));
        }
    }

    /// A frame that others have overtaken is in a completion queue, and so turns up at the next poll.
    /// If a device has lost it, that is an error and not a hang.
    fn check_gap(&mut self, peer: PeerId) {
        if self.peers[peer].inbound.is_stuck() && !self.peers[peer].fallback.peer_has_taken {
            self.lose(peer, Loss::Refused("a device lost a frame that it had acknowledged".into()));
        }
    }

    /// Replaces a link's queue pair. Its frames are resent at once, and its chunks as they are
    /// flushed.
    #[cold]
    pub(super) fn fail_link(&mut self, peer: PeerId, at: usize, why: &str) {
        self.note_time();
        let (now, timeout) = (self.last_tick, self.timeout_for(peer));
        let link = &self.peers[peer].links[at];
        let was_open = link.open_pair().is_some();
        let was_working = link.pair().is_some_and(|pair| self.pairs.is_working(pair));
        let was_stable = was_open && now >= link.since + STABLE_AFTER;
        self.take_down(peer, at);
        self.review_port(self.peers[peer].links[at].path.rail);

        let state = &mut self.peers[peer];
        let (has_another, is_detoured) = (
            state.first_open().is_some(),
            state.fallback.has_session && state.links[at].failure_streak >= FUTILE,
        );
        let link = &mut state.links[at];
        link.failure_streak = if was_stable { 1 } else { link.failure_streak + 1 };
        let streak = link.failure_streak;
        let backoff = Duration::from_millis(10) * ((1 << (2 * (streak - 1)).min(16)) - 1);
        link.next_attempt = now
            + backoff.min(if has_another || is_detoured { LONGEST_BACKOFF } else { timeout / 8 });
        link.last_fault = Some(why.into());
        if was_open {
            link.counters.failures += 1;
            self.log
                .info(format_args!("rail {} has lost peer {}: {why}", link.counters.name, peer.0));
        }
        state.wants_all = true;
        state.deadline.take_if(|_| was_stable);
        // The queue pair has been trying for some time already.
        let left = timeout.saturating_sub(now.saturating_sub(state.last_heard)).max(timeout / 2);
        if now >= *state.deadline.get_or_insert(now + left) && was_working {
            // Links open but carry nothing, as when long packets are dropped.
            self.give_up(peer);
        } else if state.fallback.has_session && was_working && !has_another && streak >= FUTILE {
            self.want_detour(peer);
        }
        self.wake_at(now);
        self.due = true;
        self.probe_all(peer);
    }

    pub(super) fn take_down(&mut self, peer: PeerId, at: usize) {
        self.close_link(peer, at, false);
    }

    pub(super) fn close_link(&mut self, peer: PeerId, at: usize, is_drained: bool) {
        let state = &mut self.peers[peer];
        state.outbound.lose_link(at);
        let link = &mut state.links[at];
        // One that was never bound has received nothing.
        let is_drained = is_drained || !link.is_bound();
        let pairs = link.pair().into_iter().chain(link.keepalive.take());
        let end = pairs.map(|pair| self.pairs.halt(pair, is_drained)).min();
        if link.is_bound() {
            link.in_doubt.begin(link.their_epoch, self.pairs.nic.now());
        }
        (link.phase, link.attempts) = (Phase::Down, 0);
        let rail = link.path.rail;
        self.withdraw_atomics(peer, rail);
        self.wake_at(end.unwrap_or(Duration::MAX));
    }

    /// Both addresses and the last fault of each link.
    pub(super) fn describe_links(&self, peer: PeerId) -> String {
        let describe = |link: &Link| {
            let (from, to) = (link.path.from.to_canonical(), link.path.to.to_canonical());
            let fault = self.port_faults[usize::from(link.path.rail)].as_ref();
            let fault = fault.or(link.last_fault.as_ref()).map_or("no answer", String::as_str);
            format!("{} from {from} to {to} ({fault})", link.counters.name)
        };
        let state = &self.peers[peer];
        let contacts = state.address.rails.iter().filter(|_| state.links.is_empty());
        let tried =
            state.links.iter().map(describe).chain(contacts.map(|it| format!("{it} (no answer)")));
        Vec::from_iter(tried).join(", ")
    }

    #[cold]
    pub(super) fn give_up(&mut self, peer: PeerId) {
        self.review_ports();
        let causes = if self.port_faults.iter().all(Option::is_some) {
            "The fault is in this machine's ports"
        } else if !self.peers[peer].has_had_link() {
            "Its worker has gone or made no call, or the network is down"
        } else {
            "Its process has died, or the network is down"
        };
        let why = format!(
            "no rail has reached it for {}: {}. {causes}; NEARWIRE_RDMA_TIMEOUT sets how long to wait",
            humantime::format_duration(self.timeout_for(peer)),
            self.describe_links(peer),
        );
        self.strand(peer, Loss::Unreachable(why.into()), false);
    }
}

/// Probes come at multiples of one period, so that many peers cost one wake-up. Past [`MOST_PROBED`] peers, they take
/// turns.
fn next_turn(now: Duration, period: Duration, peer: usize, peers: usize) -> Duration {
    let (period, rounds) = (period.as_millis() as u64, peers.div_ceil(MOST_PROBED).max(1) as u64);
    let next = now.as_millis() as u64 / period + 1;
    Duration::from_millis(((next + peer as u64).next_multiple_of(rounds) - peer as u64) * period)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn every_peer_has_a_turn_and_no_period_has_too_many() {
        let (now, period) = (Duration::from_secs(100), Duration::from_secs(7));
        for (peers, rounds) in [(1, 1), (128, 1), (129, 2), (8064, 63)] {
            let turns = (0..peers).map(|peer| next_turn(now, period, peer, peers)).counts();
            assert!(turns.values().all(|&count| count <= MOST_PROBED));
            assert!(turns.keys().all(|&time| now < time && time <= now + rounds * period));
        }
    }
}
