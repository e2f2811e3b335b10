//! What a context would give a worker on hardware: an address, a route planner and a network.

use std::sync::{Arc, atomic::AtomicBool};

use super::Sim;
use crate::{
    address::Address,
    engine::{Allocator, Engine},
    route::{Planner, Profile},
    secret::Secret,
    shm::{fork::Origin, heap::Heap},
    transport::{
        AnyNode, Transport,
        network::Network,
        remote::{Excuses, Remote},
        simulated::{
            Port, Simulated,
            ethernet::{Ethernet, Stack},
            rails::Card,
        },
        tcp::{Interfaces, Tcp, sockets::Socket},
    },
};

/// The first host's id, which no real one is likely to have.
const HOST: u64 = u64::from_be_bytes(*b"simulate");

impl Sim {
    /// The rails that workers may use.
    pub(super) fn usable_rails(&self) -> usize {
        if self.config.lanes.rdma { self.rails.len() } else { 0 }
    }

    pub(super) fn has_tcp(&self) -> bool {
        self.has_ethernet && self.config.lanes.tcp
    }

    pub(super) fn address(&self, rank: usize, profile: &Arc<Profile>) -> Address {
        let (host, remote) = (self.layout.host(rank), !self.config.lanes.shm);
        let mut address =
            Address::new(rank as u64, if remote { Address::NO_HOST } else { HOST + host as u64 });
        address.secret = Some(Secret((rank as u128).to_le_bytes()));
        if self.has_tcp() {
            let (ip, port) = Ethernet::place(rank, host);
            (address.ips, address.port) = (vec![ip], port);
        }
        address
            .rails
            .extend((0..self.usable_rails() as u8).map(|rail| Card::address(rank, host, rail)));
        let farness = self.planner(rank, profile).farness();
        address.rails.iter_mut().zip(farness).for_each(|(rail, it)| rail.farness = it);
        address
    }

    pub(super) fn engine(
        &self,
        port: &Port,
        (heap, origin): (&Arc<Heap>, Origin),
        profile: &Arc<Profile>,
    ) -> Engine {
        let planner = self.planner(port.rank, profile);
        let own: &Address = &port.medium.addresses[port.rank];
        let network = (self.usable_rails() != 0).then(|| {
            let speeds = self.rails.iter().map(|rail| rail.speed());
            let software = self.all_faults().any(|fault| fault.gives_software_devices(port.rank));
            let card = Box::new(Card::new(port.clone(), speeds, software));
            Network::new(card, &mut own.clone(), &planner.farness(), &self.config)
        });
        let tcp = self.has_tcp().then(|| {
            let (stack, ports) = (Box::new(Stack::new(port.clone())), [Socket(port.rank as u32)]);
            Tcp::new(stack, &ports, own.clone(), Interfaces::default(), &self.config)
        });
        let node = AnyNode::Other(Box::new(Simulated::new(port.clone(), Arc::clone(heap))));
        // The timeline tells of a denied mover and of TCP, so there is no warning.
        let warned = Arc::new(AtomicBool::new(true));
        let excuses =
            Excuses { has_warned: Arc::clone(&warned), log: self.config.log, ..Excuses::default() };
        let transport = Transport::new(node, Remote::new(network, tcp, excuses));
        let registry = transport.rails().map(|rails| Arc::clone(rails.registry()));
        let allocator = Allocator { heap: Arc::clone(heap), registry, origin };
        Engine::new(transport, &self.config, planner, warned, allocator)
    }

    fn planner(&self, rank: usize, profile: &Arc<Profile>) -> Planner {
        let hcas =
            self.rails.iter().take(self.usable_rails()).enumerate().map(|(at, rail)| rail.hca(at));
        Planner::new(&self.config, Arc::clone(profile), self.layout.place(rank), hcas.collect())
    }
}
