//! What a context would give a worker on hardware: an address, a route planner and a network.

use std::sync::{Arc, atomic::AtomicBool};

use super::Sim;
use crate::{
    address::Address,
    config::Lanes,
    engine::Engine,
    route::{Planner, Profile},
    shm::heap::Heap,
    transport::{
        AnyNode, RemoteLanes, Transport,
        network::Network,
        simulated::{Port, Simulated, rails::Card},
    },
};

/// The first host's id, which no real one is likely to have.
const HOST: u64 = u64::from_be_bytes(*b"simulate");

impl Sim {
    /// The rails that workers may use.
    pub(super) fn usable_rails(&self) -> usize {
        if self.config.lanes == Lanes::Shm { 0 } else { self.rails.len() }
    }

    pub(super) fn address(&self, rank: usize, profile: &Arc<Profile>) -> Address {
        let (host, remote) = (self.layout.host(rank), self.config.lanes == Lanes::Rdma);
        let mut address =
            Address::new(rank as u64, if remote { Address::NO_HOST } else { HOST + host as u64 });
        address
            .rails
            .extend((0..self.usable_rails() as u8).map(|rail| Card::address(rank, host, rail)));
        for (farness, rail) in (0..).zip(self.planner(rank, profile).rails_by_nearness()) {
            address.rails[rail].farness = farness;
        }
        address
    }

    pub(super) fn engine(&self, port: &Port, heap: &Arc<Heap>, profile: &Arc<Profile>) -> Engine {
        let planner = self.planner(port.rank, profile);
        let network = (self.usable_rails() != 0).then(|| {
            let speeds = self.rails.iter().map(|rail| rail.speed());
            let software = self.all_faults().any(|fault| fault.gives_software_devices(port.rank));
            let card = Box::new(Card::new(port.clone(), speeds, software));
            let own = port.medium.addresses[port.rank].clone();
            Box::new(Network::new(card, own, &planner.rails_by_nearness(), &self.config))
                as Box<dyn RemoteLanes>
        });
        let node = AnyNode::Other(Box::new(Simulated::new(port.clone(), Arc::clone(heap))));
        // The timeline tells of a denied mover, so there is no warning.
        let warned = Arc::new(AtomicBool::new(true));
        Engine::new(Transport::new(node, Vec::from_iter(network)), &self.config, planner, warned)
    }

    fn planner(&self, rank: usize, profile: &Arc<Profile>) -> Planner {
        let hcas =
            self.rails.iter().take(self.usable_rails()).enumerate().map(|(at, rail)| rail.hca(at));
        Planner::new(&self.config, Arc::clone(profile), self.layout.place(rank), hcas.collect())
    }
}
