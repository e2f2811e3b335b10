//! Closing a peer's links while its endpoint stays open, and keeping in touch without them.
//!
//! An end stops posting, waits for its requests to complete, and then says that it has drained. The other end drains
//! too, and closes first. So no request meets a closed queue pair. Every datagram counts the rests that its sender
//! has begun, which tells the first end to close, and marks what is left over from before.

use std::time::Duration;

use super::{
    Detour, Network,
    budget::{Caller, Seat},
    connect::retry_wait,
    datagram::{Body, Datagram},
    peer::PeerStatus,
    throughput::LEAST_CHUNK,
};
use crate::{protocol::PeerId, shm::lane::CloseReason};

#[derive(Debug, Default)]
pub(super) struct Rest {
    peer_has_drained: bool,
    /// Our worker is closing, and there is no link to say so on.
    pub(super) goodbye: Option<CloseReason>,
    /// When to send the next datagram, and how many have had no answer.
    next_request: Duration,
    attempts: u32,
}

impl Network {
    pub(super) fn begin_draining(&mut self, peer: PeerId) {
        let state = &mut self.peers[peer];
        state.seat = Seat::Draining(self.last_tick);
        state.rest = Rest { goodbye: state.rest.goodbye, ..Rest::default() };
        self.drain(peer);
    }

    /// Takes what any datagram says of rests. False if it is about links that have closed since.
    pub(super) fn is_current(&mut self, peer: PeerId, datagram: &Datagram) -> bool {
        let state = &mut self.peers[peer];
        if state.seat == Seat::Resting && state.rest.goodbye.is_none() {
            (state.deadline, state.rest.attempts) = (None, 0);
        }
        let ahead = datagram.rests.wrapping_sub(state.rests) as i32;
        if ahead > 0 && matches!(state.seat, Seat::Draining(_)) {
            self.close_links(peer);
        }
        let is_stale = ahead < 0 && matches!(datagram.body, Body::Connect(_) | Body::Drained);
        if is_stale {
            self.send_control(peer, Body::AddressReply);
        }
        !is_stale
    }

    pub(super) fn on_drained(&mut self, peer: PeerId) {
        match self.peers[peer].seat {
            Seat::Draining(_) => {}
            Seat::Taken(_) | Seat::Held(_) => {
                self.peers[peer].seat = Seat::Draining(self.last_tick)
            }
            _ => return,
        }
        self.peers[peer].rest.peer_has_drained = true;
        self.drain(peer);
    }

    /// Takes the next step, once the links of a draining peer hold no frame or chunk.
    pub(super) fn drain(&mut self, peer: PeerId) {
        let state = &self.peers[peer];
        let mut pairs = state.links.iter().filter_map(|link| link.pair());
        if !state.is_active() || pairs.any(|pair| self.pairs.is_working(pair)) {
            return;
        }
        if state.rest.peer_has_drained {
            self.close_links(peer);
            self.send_control(peer, Body::AddressReply);
        } else {
            self.repeat(peer, Body::Drained);
        }
    }

    fn close_links(&mut self, peer: PeerId) {
        for at in 0..self.peers[peer].links.len() {
            self.close_link(peer, at, true);
            self.peers[peer].links[at].next_attempt = Duration::ZERO;
        }
        self.budget.unseat(peer);
        let state = &mut self.peers[peer];
        (state.seat, state.rests) = (Seat::Resting, state.rests.wrapping_add(1));
        state.rest = Rest { goodbye: state.rest.goodbye, ..Rest::default() };
        (state.deadline, state.wants_all) = (None, state.pending_bytes > LEAST_CHUNK);
        let has_work = !state.outbound.is_empty()
            || !state.pending.is_empty()
            || state.fallback.detour != Detour::None
            || state.status == PeerStatus::Connecting;
        if has_work {
            self.request_seat(peer, Caller::We);
        }
        self.due = true;
        self.wake_at(self.last_tick);
    }

    /// Only a resting peer's software can show that it is alive, so it is asked now and then for its address.
    pub(super) fn watch_resting(&mut self, peer: PeerId) {
        let (now, timeout) = (self.last_tick, self.timeout_for(peer));
        if now >= self.peers[peer].next_probe {
            self.peers[peer].next_probe = self.next_probe(peer);
            self.peers[peer].deadline.get_or_insert(now + timeout);
        }
        match self.peers[peer].deadline {
            Some(deadline) if now >= deadline => self.give_up(peer),
            Some(_) => self.repeat(peer, Body::AddressRequest),
            None => self.wake_at(self.peers[peer].next_probe),
        }
    }

    /// Sends a datagram if that is due, with a growing wait.
    pub(super) fn repeat(&mut self, peer: PeerId, body: Body) {
        if self.last_tick >= self.peers[peer].rest.next_request {
            let sent = self.send_control(peer, body);
            let rest = &mut self.peers[peer].rest;
            rest.next_request = self.last_tick + retry_wait(sent, rest.attempts, self.timeout);
            rest.attempts += u32::from(sent);
        }
        self.wake_at(self.peers[peer].rest.next_request);
    }

    /// A resting peer is told by datagram. Opening a link to each would take longer than a worker may linger.
    pub(super) fn say_goodbye_at_rest(&mut self, peer: PeerId, reason: CloseReason) {
        let rest = &mut self.peers[peer].rest;
        (rest.goodbye, rest.next_request, rest.attempts) = (Some(reason), Duration::ZERO, 0);
    }
}
