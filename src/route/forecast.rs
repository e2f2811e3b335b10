//! The route that two workers would start with, and why.

use std::sync::Arc;

use super::{Buffers, Planner, Profile, Way, costs};
use crate::{
    config::Config,
    error::{Error, Result},
    mover::Mover,
    numa::{Distance, Hca, Place, Site, Topology},
    protocol::{BufferKind, Class, EAGER_CEILING, EAGER_FLOOR},
    rdma::{Devices, cache},
};

/// The route that a receiver would start with, worked out by the code that workers use.
#[derive(Debug)]
pub struct Forecast {
    planner: Planner,
    site: Site,
    config: Config,
}

/// How messages of one size start out. Measurement may change it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// The lane is a queue pair or TCP, not shared memory.
    pub remote: bool,
    /// No rail reaches it, so its lane is TCP.
    pub tcp: bool,
    /// What moves the bytes. [`Mover::Ring`] is the lane itself, of any kind.
    pub mover: Mover,
    /// The sender copies half.
    pub helped: bool,
    /// The message is sent without waiting for its receive.
    pub eager: bool,
    /// The ports that carry it, nearest first.
    pub rails: Vec<Hca>,
    /// The bytes a second that are expected of a stream, unless the size alone made the choice.
    pub rate: Option<f64>,
    /// The reasons, in words.
    pub why: String,
}

impl Forecast {
    /// For a `receiver` in `machine`, and a `sender` in it too, or in another machine if `None`.
    ///
    /// The settings, the profile and the number of local ranks are those of `config`.
    ///
    /// # Errors
    /// [`Error::Setting`] if the profile is damaged, a listed device is missing, or no lane would
    /// reach the sender.
    pub fn new(
        config: &Config,
        machine: &Topology,
        receiver: Place,
        sender: Option<Place>,
    ) -> Result<Self> {
        let rails = rails(config, machine)?;
        let remote = if rails.is_empty() { Site::Tcp } else { Site::Remote };
        let site = sender.filter(|_| config.lanes.shm).map_or(remote, Site::Local);
        if site == Site::Tcp && !config.lanes.tcp {
            let cause = match config.lanes.rdma {
                false => "NEARWIRE_LANES is shm",
                true => "the machine has no RDMA port that can be used; see `nearwire info`",
            };
            return Err(Error::Setting(format!("no lane would reach a remote peer: {cause}")));
        }
        let profile = Arc::new(Profile::of(config, Some(machine))?);
        let cache = if rails.is_empty() { 0 } else { cache_bound(config, machine) };
        let planner = Planner::new(config, profile, receiver, rails).with_cache(cache);
        Ok(Self { planner, site, config: config.clone() })
    }

    /// How many ranks are taken to share the machine.
    pub fn local_ranks(&self) -> usize {
        self.planner.local_ranks()
    }

    /// What would carry a message of `len` bytes from such `buffers`.
    pub fn choice(&self, len: usize, buffers: Buffers) -> Choice {
        let kind = if buffers == Buffers::Heap { BufferKind::Heap } else { BufferKind::Private };
        let class = Class::of(len.min(isize::MAX as usize), kind);
        let ways = self.planner.ways(self.site, self.config.movers, class);
        let limit = self.config.eager_limit.unwrap_or(EAGER_FLOOR);
        let short = len <= limit;
        let way = if short { Way::RING } else { ways[0].0 };
        let advised = self.config.eager_limit.is_none() && way == Way::RING && len <= EAGER_CEILING;
        let why = if short {
            format!("up to {limit} bytes, a message goes at once through the lane")
        } else {
            self.reasons(class, &ways)
        };
        Choice {
            tcp: self.site == Site::Tcp,
            remote: !matches!(self.site, Site::Local(_)),
            mover: way.mover,
            helped: way.helped,
            eager: short || advised,
            rails: self.rails(way),
            rate: (!short).then(|| rate(class, ways[0].1) * 1e9),
            why,
        }
    }

    fn rails(&self, way: Way) -> Vec<Hca> {
        let (mask, order) = (self.planner.rails(self.site), self.planner.rails_by_nearness());
        let rails = order.into_iter().filter(|rail| mask & 1 << rail != 0);
        let count = if way == Way::RDMA { usize::MAX } else { (self.site == Site::Remote).into() };
        rails.take(count).map(|rail| self.planner.rails[rail].clone()).collect()
    }

    fn reasons(&self, class: Class, ways: &[(Way, f64)]) -> String {
        let expect = |&(way, time): &(Way, f64)| format!("{way} {}", figure(rate(class, time)));
        let expected = Vec::from_iter(ways.iter().map(expect)).join(", ");
        if self.site == Site::Tcp {
            return format!(
                "the peer is remote, and no rail reaches it, so TCP does; expected GB/s: {expected}"
            );
        }
        let Site::Local(sender) = self.site else {
            let count = self.planner.rails.len();
            return format!(
                "the peer is remote; the lane has one rail, and rdma has {count}; \
                 expected GB/s: {expected}"
            );
        };
        let measured = |&(way, _): &(Way, f64)| self.planner.curve(sender, way, class).is_some();
        let source = match ways.iter().filter(|way| measured(way)).count() {
            0 => "",
            count if count == ways.len() => ", from the profile",
            _ => ", partly from the profile",
        };
        let distance = self.planner.place.distance(sender);
        let loopback = self.about_loopback(sender, class, ways);
        format!("{distance}; {loopback}; expected GB/s{source}: {expected}")
    }

    fn about_loopback(&self, sender: Place, class: Class, ways: &[(Way, f64)]) -> String {
        if !self.config.lanes.rdma {
            return format!("NEARWIRE_LANES={} forbids loopback", self.config.lanes);
        }
        if self.planner.rails.is_empty() {
            return "there is no HCA for loopback".into();
        }
        let Some(loopback) = self.planner.loopback(sender) else {
            return "the settings forbid loopback".into();
        };
        if !self.config.movers.contains(Mover::Rdma) {
            return "NEARWIRE_MOVERS leaves out rdma".into();
        }
        let (hca, ranks) = (&self.planner.rails[loopback.best], self.local_ranks());
        let name = &hca.name;
        let side =
            hca.place.socket.map(|socket| format!(" on socket {socket}")).unwrap_or_default();
        let distance = self.planner.place.distance(sender);
        let bar = costs::shared_memory_rate(distance);
        let cause = match ways {
            [(Way::RDMA, _)] => return format!("NEARWIRE_MOVERS forces loopback through {name}"),
            [(Way::RDMA, _), ..] => {
                return format!("loopback through {name}{side} beats shared memory at this size");
            }
            _ if ranks > 2 && loopback.rate(ranks) < loopback.rate(2) && loopback.rate(2) > bar => {
                format!("{ranks} local ranks would share it")
            }
            _ if self.planner.curve(sender, Way::RDMA, class).is_some() => {
                "the profile says so".into()
            }
            _ if hca.software => "it is a software device".into(),
            _ if distance == Distance::Unknown => "the ranks may share a socket".into(),
            _ if distance != Distance::Machine => "no card beats memory within a socket".into(),
            _ if loopback.rate(2) <= bar => {
                format!("it is slower than the {bar} GB/s between sockets")
            }
            _ if class.kind == BufferKind::Heap || self.planner.is_cached(class) => {
                "its start-up outweighs its speed".into()
            }
            _ => {
                "no registration cache holds this size, so each message would be registered".into()
            }
        };
        let rate = figure(rate(class, self.planner.loopback_time(sender, loopback, class)));
        format!("loopback through {name}{side} would give only {rate} GB/s: {cause}")
    }
}

/// GB/s, if the longest message of `class` takes `time` nanoseconds.
fn rate(class: Class, time: f64) -> f64 {
    class.longest() as f64 / time
}

fn figure(rate: f64) -> String {
    format!("{rate:.*}", if rate < 1.0 { 3 } else { 1 })
}

/// The bytes that a context's registration cache would hold. Another machine is taken to allow one.
fn cache_bound(config: &Config, machine: &Topology) -> usize {
    match machine.is_live() {
        true => Devices::open(config).map_or(0, |devices| devices.registry().cache_bound()),
        false => cache::wanted_bound(config).map_or(0, |bound| bound.unwrap_or(usize::MAX)),
    }
}

/// The ports that a context would open.
fn rails(config: &Config, machine: &Topology) -> Result<Vec<Hca>> {
    if !config.lanes.rdma {
        return Ok(Vec::new());
    }
    let listed = listed(config, machine.hcas())?;
    if !machine.is_live() {
        return Ok(listed);
    }
    // A container may see a port in sysfs that it cannot open.
    let ports = crate::rdma::ports(config).unwrap_or_default();
    let usable = ports.iter().filter(|port| port.unused.is_none());
    Ok(usable.map(|port| machine.hca(&port.device, port.number, Some(port.speed))).collect())
}

/// The ports that `NEARWIRE_DEVICES` leaves, in its order.
fn listed(config: &Config, hcas: Vec<Hca>) -> Result<Vec<Hca>> {
    let mut rails = Vec::new();
    for device in &config.devices {
        let matches = |hca: &&Hca| device.covers(&hca.name, hca.port);
        if !hcas.iter().any(|hca| matches(&hca)) {
            let valid = Vec::from_iter(hcas.iter().map(|hca| format!("{}:{}", hca.name, hca.port)));
            return Err(Error::Setting(format!(
                "NEARWIRE_DEVICES: {device} is not among the machine's active ports [{}]",
                valid.join(", ")
            )));
        }
        for hca in hcas.iter().filter(matches) {
            if !rails.contains(hca) {
                rails.push(hca.clone());
            }
        }
    }
    if config.devices.is_empty() {
        // As in a context, a software device is a rail only if it is named, or there is no other.
        let hardware = hcas.iter().any(|hca| !hca.software);
        rails.extend(hcas.into_iter().filter(|hca| !(hca.software && hardware)));
    }
    Ok(rails)
}
