//! Real devices, through libibverbs.
//!
//! The `ibverbs` crate lists the devices and gives the types. Its queue pairs have no reads, inline
//! sends or shared receive queue, so the data path calls `ibverbs-sys`.

mod datagrams;
mod device;
mod events;
mod extended;
mod gids;
mod handle;
mod loopback;
mod port_queues;
mod queue_pair;
mod srq;
mod survey;

use std::{
    io,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use device::{Device, Service};
use loopback::Loopback;
use port_queues::PortQueues;
use survey::OpenPort;
pub(super) use survey::survey;

use super::{
    Port,
    atomics::AtomicLoopback,
    nic::{Arrived, Completion, Nic, QueuePair, Rail, Work},
    rail::Path,
    registry::{Access, Pinned, Pinner, Registry},
};
use crate::config::Config;

/// The ranks that a node is taken to have, unless the launcher says.
const USUAL_SHARERS: usize = 128;

/// The rails of a context.
#[derive(Debug)]
pub(crate) struct Devices {
    rails: Vec<OpenPort>,
    /// By rail.
    services: Vec<Service>,
    /// The workers that may come to share a card.
    sharers: usize,
    registry: Arc<Registry>,
}

impl Devices {
    /// Fails unless there is a rail, and each that the settings name is one.
    pub(crate) fn open(config: &Config) -> io::Result<Self> {
        let rails = survey::rails(config)?;
        let service = |rail: &OpenPort| Service {
            traffic_class: config.traffic_class.unwrap_or_else(|| rail.traffic_class()),
            level: config.service_level,
            gid_index: config.gid_index,
        };
        let services = rails.iter().map(service).collect();
        let devices = Vec::from_iter(rails.iter().map(|rail| Arc::clone(&rail.device)));
        let sharers = config.local_ranks.unwrap_or(USUAL_SHARERS);
        Ok(Self { rails, services, sharers, registry: Registry::caching(devices, config) })
    }

    pub(crate) fn ports(&self) -> Vec<Port> {
        self.rails.iter().map(|rail| rail.port.clone()).collect()
    }

    pub(crate) fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }

    /// One worker's queues, and the descriptors that are readable when they have woken it.
    pub(crate) fn nic(&self) -> io::Result<(Box<dyn Nic>, Vec<OwnedFd>)> {
        let open = |(index, found)| {
            PortQueues::open(
                index as u8,
                found,
                self.rails.len(),
                self.sharers,
                self.services[index],
            )
        };
        let open_all = || self.rails.iter().enumerate().map(open).collect();
        let (queues, rails): (Vec<_>, _) = self.registry.with_eviction(open_all)?;
        let alarms = queues.iter().map(|it: &PortQueues| it.alarm().try_clone_to_owned());
        let alarms = alarms.collect::<io::Result<_>>()?;
        let registry = Arc::clone(&self.registry);
        Ok((Box::new(Verbs { queues, rails, registry, start: Instant::now() }), alarms))
    }
}

/// Each rail's device. The ports of one device share its registrations.
impl Pinner for Vec<Arc<Device>> {
    fn pin(&self, address: usize, len: usize, access: Access, shift: u64) -> io::Result<Pinned> {
        let (mut keys, mut regions) = (Vec::new(), Vec::new());
        for (rail, device) in self.iter().enumerate() {
            match self[..rail].iter().position(|other| Arc::ptr_eq(other, device)) {
                Some(earlier) => keys.push(keys[earlier]),
                None => {
                    let region = device.register(address, len, access, shift)?;
                    keys.push(region.keys());
                    regions.push(region);
                }
            }
        }
        Ok(Pinned { keys, shift, _regions: Box::new(regions) })
    }
}

#[derive(Debug)]
struct Verbs {
    queues: Vec<PortQueues>,
    rails: Vec<Rail>,
    registry: Arc<Registry>,
    start: Instant,
}

impl Verbs {
    #[inline]
    fn queues(&mut self, rail: u8) -> &mut PortQueues {
        &mut self.queues[usize::from(rail)]
    }
}

impl Nic for Verbs {
    fn rails(&self) -> &[Rail] {
        &self.rails
    }

    fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }

    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    fn port_state(&self, rail: u8) -> Result<u16, String> {
        self.queues[usize::from(rail)].port_state()
    }

    fn atomic_loopback(&self, rail: u8) -> io::Result<Box<dyn AtomicLoopback>> {
        let at = usize::from(rail);
        Ok(Box::new(Loopback::new(&self.queues[at].shared, &self.rails[at].address)?))
    }

    fn send_datagram(&mut self, path: &Path, bytes: &[u8]) -> bool {
        self.queues(path.rail).datagrams.send(path, bytes)
    }

    fn create(&mut self, rail: u8, frames: bool) -> io::Result<QueuePair> {
        let queues = &mut self.queues[usize::from(rail)];
        if frames && !queues.srq.as_ref().is_some_and(|srq| srq.has_slots()) {
            // With too little room, the rail would make do with fewer slots for good.
            self.registry.evict_if_limited();
        }
        let number = self.registry.with_eviction(|| queues.create(frames))?;
        Ok(QueuePair { rail, number })
    }

    fn connect(&mut self, ours: QueuePair, path: &Path, theirs: u32, first: u32) -> io::Result<()> {
        self.queues(ours.rail).pair(ours.number)?.connect(path, theirs, first)
    }

    fn halt(&mut self, pair: QueuePair) {
        // A queue pair that will not halt must still stop touching memory.
        if self.queues(pair.rail).pair(pair.number).and_then(|pair| pair.halt()).is_err() {
            self.destroy(pair);
        }
    }

    fn destroy(&mut self, pair: QueuePair) {
        self.queues(pair.rail).pairs.remove(&pair.number);
    }

    #[allow(unsafe_code)]
    unsafe fn post(&mut self, on: QueuePair, id: u64, signal: bool, work: Work) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queues(on.rail).pair(on.number)?.post(id, signal, work) }
    }

    fn poll(&mut self, rail: u8, into: &mut Vec<Completion>) -> bool {
        self.queues(rail).poll(into)
    }

    fn frame(&self, Arrived { rail, slot, len }: Arrived) -> &[u8] {
        self.queues[usize::from(rail)].srq.as_ref().map_or(&[], |srq| srq.frame(slot, len))
    }

    fn release(&mut self, Arrived { rail, slot, .. }: Arrived) {
        self.queues(rail).srq.iter_mut().for_each(|srq| srq.release(slot));
    }

    fn arm(&mut self) {
        self.queues.iter_mut().for_each(PortQueues::arm);
    }
}
