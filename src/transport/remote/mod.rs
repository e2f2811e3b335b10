//! The lanes to the peers that shared memory does not reach: RDMA if both workers have rails, and otherwise TCP.
//!
//! A peer on rails has a TCP session too, which tells of its death and stands in for the rails. `choose` decides
//! who gets what, and `frames` moves them.

mod choose;
mod frames;

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Event, Lanes, Roster,
    network::{Detour, Network},
    tcp::{Tcp, handshake::Ticket},
};
use crate::{log::Log, protocol::PeerId, shm::lane::CloseReason};

/// What a worker says of the lanes that it lacks.
#[derive(Debug, Default)]
pub(crate) struct Excuses {
    pub(crate) for_rails: String,
    pub(crate) for_tcp: String,
    /// The machine has cards that the settings allow, so its user does not expect TCP.
    pub(crate) has_cards: bool,
    /// Whether any worker of the context has warned of that.
    pub(crate) has_warned: Arc<AtomicBool>,
    pub(crate) log: Log,
}

#[derive(Debug, Default)]
pub(crate) struct Remote {
    pub(crate) rails: Option<Network>,
    pub(crate) tcp: Option<Tcp>,
    /// By index, the peers whose lane is TCP alone.
    by_tcp: Vec<PeerId>,
    /// The clients that our listeners have accepted.
    clients: FxHashSet<PeerId>,
    /// The sessions of listeners whose client may yet take shared memory.
    undecided: FxHashMap<PeerId, Ticket>,
    /// Those that we are to try it with.
    nearby: Vec<PeerId>,
    events: VecDeque<Event>,
    ready: Vec<PeerId>,
    /// The reason to give over TCP, once the rails have delivered theirs.
    closing: Option<CloseReason>,
    excuses: Excuses,
}

impl Remote {
    pub(crate) fn new(rails: Option<Network>, tcp: Option<Tcp>, excuses: Excuses) -> Self {
        Self { rails, tcp, excuses, ..Self::default() }
    }

    /// Whether it must be polled.
    pub(super) fn is_in_use(&self) -> bool {
        self.rails.is_some()
            || self.tcp.as_ref().is_some_and(Tcp::is_in_use)
            || !self.events.is_empty()
    }

    #[inline]
    pub(super) fn carries(&self, peer: PeerId) -> bool {
        self.is_by_tcp(peer) || self.rails_to(peer).is_some()
    }

    /// Whether the peer's frames go over TCP now.
    pub(crate) fn is_over_tcp(&self, peer: PeerId) -> bool {
        self.is_by_tcp(peer)
            || self.rails_to(peer).is_some_and(|it| it.detour(peer) == Detour::Taken)
    }

    pub(crate) fn is_client(&self, peer: PeerId) -> bool {
        self.clients.contains(&peer)
    }

    pub(crate) fn why_no_tcp(&self) -> &str {
        &self.excuses.for_tcp
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.rails.as_ref().is_some_and(Network::is_due)
            || self.tcp.as_ref().is_some_and(Tcp::is_due)
            || !self.events.is_empty()
    }

    pub(super) fn longest_sleep(&self) -> Duration {
        let timers = self
            .rails
            .iter()
            .map(Network::longest_sleep)
            .chain(self.tcp.iter().map(Tcp::longest_sleep));
        timers.fold(
            if self.events.is_empty() { Duration::MAX } else { Duration::ZERO },
            Duration::min,
        )
    }

    pub(super) fn tick(&mut self, roster: &mut Roster) {
        self.tcp.iter_mut().for_each(|tcp| tcp.tick(roster));
        self.rails.iter_mut().for_each(|rails| rails.tick(roster));
        self.follow_up(roster);
    }

    pub(super) fn next_event(&mut self) -> Option<Event> {
        let event = self.events.pop_front().or_else(|| self.rails.as_mut()?.next_event())?;
        match (&event, &mut self.tcp) {
            // Only now does the engine know the peer.
            (Event::Opened(peer, ..), Some(tcp)) => tcp.announce(*peer),
            // The news may have come by a rail, ahead of the last frames.
            (Event::Lost(peer, _), Some(tcp)) => tcp.read_rest(*peer),
            _ => {}
        }
        Some(event)
    }

    /// Whether the peer, or its kernel or card, has every frame.
    pub(super) fn is_delivered(&self, peer: PeerId) -> bool {
        self.rails.iter().all(|it| it.is_delivered(peer))
            && self.tcp.iter().all(|it| it.is_delivered(peer))
    }

    pub(super) fn leave(&mut self, peer: PeerId, reason: CloseReason) {
        self.rails.iter_mut().for_each(|rails| rails.leave(peer, reason));
        self.tcp.iter_mut().for_each(|tcp| tcp.leave(peer, Some(reason)));
        self.undecided.remove(&peer);
    }

    /// Frees what is kept of a peer that has been left. False if a card may still be busy with it.
    pub(super) fn release(&mut self, peer: PeerId) -> bool {
        let is_free = self.rails.iter_mut().all(|rails| rails.release(peer));
        if is_free {
            self.clients.remove(&peer);
        }
        is_free
    }

    /// Stops reading, and ends each lane. The caller ticks for as long as it `is_closing`.
    pub(super) fn close(&mut self, reason: CloseReason) {
        self.closing.get_or_insert(reason);
        self.rails.iter_mut().for_each(|rails| rails.close(reason));
        // At an exit, lent buffers must be let go before anything is written.
        if reason == CloseReason::Panicked {
            self.tcp.iter_mut().for_each(Tcp::abandon_loans);
        }
    }

    /// Whether some peer has yet to get what was sent to it, and is still worth waiting for.
    pub(super) fn is_closing(&mut self) -> bool {
        // A goodbye over TCP could overtake the frames on the rails.
        self.rails.as_mut().is_some_and(Network::is_closing)
            || self.tcp.as_mut().zip(self.closing).is_some_and(|(tcp, reason)| {
                tcp.close(reason);
                tcp.is_closing()
            })
    }

    #[inline]
    fn is_by_tcp(&self, peer: PeerId) -> bool {
        self.by_tcp.get(peer.index()) == Some(&peer)
    }

    fn set_by_tcp(&mut self, peer: PeerId, is_so: bool) {
        self.by_tcp.resize(self.by_tcp.len().max(peer.index() + 1), PeerId::NONE);
        self.by_tcp[peer.index()] = if is_so { peer } else { PeerId::NONE };
    }

    #[inline]
    fn rails_to(&self, peer: PeerId) -> Option<&Network> {
        self.rails.as_ref().filter(|rails| rails.carries(peer))
    }
}
