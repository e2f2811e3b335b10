//! A look inside, for statistics and reports.

use std::{any::Any, sync::Arc};

use super::{parts::Engine, peers::Counters, requests::Role};
use crate::{
    mover::ByMover,
    numa::{Place, Site},
    protocol::{Counts, Pattern, PeerId, Protocol, Snapshot},
    rdma::registry::Registry,
    route::Route,
    transport::network::RailStats,
};

/// What is known of one peer, gathered from the parts that count it.
#[derive(Default)]
pub(crate) struct Account<'a> {
    pub(crate) name: Option<&'a str>,
    pub(crate) route: Option<&'a Route>,
    pub(crate) counts: Counts,
    pub(crate) counters: Counters,
    pub(crate) throttled: u64,
    pub(crate) unhandled: u64,
    pub(crate) accessed: ByMover<u64>,
    pub(crate) rails: Vec<RailStats>,
}

impl Engine {
    pub(crate) fn account(&self, peer: PeerId) -> Account<'_> {
        let (base, link) = (&self.base, self.base.peers.link(peer));
        if !self.knows(peer) {
            return Account::default();
        }
        Account {
            name: base.peers.names.get(&peer).map(|name| &**name),
            route: link.map(|link| &link.route),
            counts: base.protocol.counts(peer),
            counters: link.map(|link| link.counters).unwrap_or_default(),
            throttled: base.protocol.throttled(peer),
            unhandled: self.active.refused.get(&peer).copied().unwrap_or_default(),
            accessed: self.rma.accessed(peer),
            rails: base.transport.rails().map(|it| it.counters(peer)).unwrap_or_default(),
        }
    }

    pub(crate) fn is_remote(&self, peer: PeerId) -> bool {
        self.base.transport.is_remote(peer)
    }

    pub(crate) fn is_over_tcp(&self, peer: PeerId) -> bool {
        self.base.transport.remote().is_over_tcp(peer)
    }

    /// How many peers it has room for now.
    pub(crate) fn places(&self) -> usize {
        self.base.transport.roster().places()
    }

    pub(crate) fn place(&self) -> Place {
        self.base.planner.place
    }

    /// The peer's place, once it is known. A remote peer counts as being here.
    pub(crate) fn place_of(&self, peer: PeerId) -> Option<Place> {
        match self.base.peers.link(peer) {
            Some(link) => Some(link.route.local_place().unwrap_or(self.place())),
            None => (peer == PeerId::OWN).then(|| self.place()),
        }
    }

    /// In nanoseconds, from the forecast.
    pub(crate) fn expected_time(&self, peer: PeerId, len: usize) -> f64 {
        let place = self.place_of(peer).unwrap_or(self.place());
        let remote = if self.is_over_tcp(peer) { Site::Tcp } else { Site::Remote };
        let site = if self.is_remote(peer) { remote } else { Site::Local(place) };
        self.base.planner.expected_time(site, len)
    }

    /// The peers that either side has dialled, and the worker itself.
    pub(crate) fn peers_in_use(&self) -> impl Iterator<Item = PeerId> {
        self.base.peers.ids().filter(|&peer| self.base.peers.is_dialled(peer))
    }

    pub(crate) fn registry(&self) -> Option<&Arc<Registry>> {
        self.base.registry()
    }

    pub(crate) fn is_in_heap(&self, bytes: *const [u8]) -> bool {
        self.base.transport.heap_offset(bytes.addr(), bytes.len()).is_some()
    }

    /// The protocol and the node, for whoever made the node to hold one against the other.
    pub(crate) fn layers(&self) -> (&Protocol, &dyn Any) {
        (&self.base.protocol, &*self.base.transport)
    }

    /// `watch` is what the caller waits for besides its requests.
    pub(crate) fn snapshot(&self, watch: Option<&Pattern>) -> Snapshot {
        let (mut sends, mut receives) = (Vec::new(), 0);
        for (_, request) in self.base.requests.all_pending() {
            match (request.role, request.peer.peer()) {
                (Role::Send, Some(to)) => sends.push((to, request.message())),
                (Role::Task, _) => {}
                _ => receives += 1,
            }
        }
        let mut wanted = self.base.protocol.wanted();
        let receiving = receives - wanted.len();
        wanted.extend(watch);
        Snapshot { wanted, receiving, sends, unmatched: self.base.protocol.unmatched() }
    }

    pub(super) fn stop_if_asked(&mut self, watch: Option<&Pattern>) {
        if self.base.transport.is_stopped() {
            let unfinished = self.snapshot(watch);
            self.base.transport.stop(unfinished);
        }
    }
}
