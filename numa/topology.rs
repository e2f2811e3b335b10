//! The machine's cores, caches, NUMA nodes and sockets, as hwloc finds them.

use std::{fmt, io};

use hwlocality::{
    bitmap::BitmapIndex,
    cpu::cpuset::CpuSet,
    object::{TopologyObject, types::ObjectType},
    topology::builder::{BuildFlags, TopologyBuilder},
};
use itertools::Itertools;

use super::{Distance, Hca, Place};
use crate::error::{Error, Result};

/// The layout of a machine: this one, or one that a file or a line of text describes.
pub struct Topology {
    pub(super) hwloc: hwlocality::Topology,
    /// The ports of a machine that is not this one.
    pub(super) described: Option<Vec<Hca>>,
}

impl Topology {
    /// Reads the layout from the kernel, without moving the calling thread.
    pub fn discover() -> Result<Self> {
        // hwloc's x86 component migrates the thread to every CPU in turn, to ask CPUID what sysfs
        // already says. Other architectures have no such component to exclude.
        let builder = TopologyBuilder::new().without_component("x86").unwrap_or_default();
        // Counting the parts outside our cpuset too makes every process number them alike.
        let flags = BuildFlags::INCLUDE_DISALLOWED | BuildFlags::ASSUME_THIS_SYSTEM;
        let action = "read the machine's topology";
        let builder = builder.with_flags(flags).map_err(refused(action))?;
        Ok(Self { hwloc: builder.build().map_err(refused(action))?, described: None })
    }

    /// Every CPU, in rising order, whether or not this process may use it.
    pub fn cpus(&self) -> Vec<usize> {
        self.hwloc.cpuset().iter_set().map(usize::from).collect()
    }

    /// Every NUMA node, in rising order.
    pub fn nodes(&self) -> Vec<u32> {
        self.hwloc.nodeset().iter_set().map(|node| usize::from(node) as u32).collect()
    }

    /// The firmware's figure for the latency between two NUMA nodes. Within a node it is 10.
    pub fn node_distance(&self, from: u32, to: u32) -> Option<u64> {
        let matrices = self.hwloc.distances_with_name("NUMALatency").ok()?;
        Some(matrices.first()?.object_pair_distance((self.node(from)?, self.node(to)?))?.0)
    }

    pub(crate) fn is_live(&self) -> bool {
        self.described.is_none()
    }

    pub(super) fn node(&self, node: u32) -> Option<&TopologyObject> {
        let mut nodes = self.hwloc.objects_with_type(ObjectType::NUMANode);
        nodes.find(|part| part.os_index() == Some(node as usize))
    }

    /// A device with no `node` of its own is somewhere in the whole machine.
    pub(super) fn place_of_device(&self, node: Option<u32>) -> Place {
        let cpus = node.and_then(|node| self.node(node)?.cpuset());
        let around = self.place_of_set(&cpus.unwrap_or_else(|| self.hwloc.cpuset()));
        Place { core: None, l3: None, node: node.or(around.node), ..around }
    }

    /// What a thread that is confined to `cpus` lies within. Nothing, if one of them is missing.
    pub fn place_of(&self, cpus: &[usize]) -> Place {
        let last = self.hwloc.cpuset().last_set().map(usize::from);
        let exist = cpus.iter().all(|&cpu| Some(cpu) <= last);
        if exist { self.place_of_set(&cpu_set(cpus)) } else { Place::default() }
    }

    /// The first pair of `cpus` at each distance.
    pub fn pair_at_each_distance(&self, cpus: &[usize]) -> Vec<(Distance, [usize; 2])> {
        let places = Vec::from_iter(cpus.iter().map(|&cpu| (cpu, self.place_of(&[cpu]))));
        let pair = |((a, from), (b, to)): ((_, Place), _)| (from.distance(to), [a, b]);
        places.into_iter().tuple_combinations().map(pair).unique_by(|pair| pair.0).collect()
    }

    pub(super) fn place_of_set(&self, cpus: &CpuSet) -> Place {
        let number = |kind| self.around(cpus, kind)?.logical_index().try_into().ok();
        let node = self.around(cpus, ObjectType::NUMANode).and_then(TopologyObject::os_index);
        Place {
            core: number(ObjectType::Core),
            l3: number(ObjectType::L3Cache),
            node: node.and_then(|node| node.try_into().ok()),
            socket: number(ObjectType::Package),
        }
    }

    /// The one part of a `kind` that is the nearest to all of `cpus`.
    fn around(&self, cpus: &CpuSet, kind: ObjectType) -> Option<&TopologyObject> {
        let first = cpus.first_set()?;
        // A CPU can have several NUMA nodes: its own, and expansion memory that serves more CPUs. Its own may
        // have no memory at all.
        self.hwloc
            .objects_with_type(kind)
            .filter_map(|part| Some((part, part.cpuset().filter(|set| set.is_set(first))?)))
            .min_by_key(|(part, set)| {
                (kind == ObjectType::NUMANode && part.total_memory() == 0, set.weight())
            })
            .and_then(|(part, set)| set.includes(cpus).then_some(part))
    }
}

/// One line, which is the same for machines that are built alike. A profile records it.
impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sockets = self.hwloc.objects_with_type(ObjectType::Package);
        if let Some(model) = sockets.find_map(|socket| socket.info("CPUModel")) {
            write!(f, "{}: ", model.to_string_lossy().trim())?;
        }
        let count = |(kind, name)| match self.hwloc.objects_with_type(kind).count() {
            1 => format!("1 {name}"),
            count => format!("{count} {name}s"),
        };
        let parts = [
            (ObjectType::Package, "socket"),
            (ObjectType::NUMANode, "NUMA node"),
            (ObjectType::L3Cache, "L3 cache"),
            (ObjectType::Core, "core"),
            (ObjectType::PU, "CPU"),
        ];
        f.write_str(&parts.map(count).join(", "))?;
        self.hcas().iter().try_for_each(|hca| write!(f, ", {}:{}", hca.name, hca.port))
    }
}

impl fmt::Debug for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |kind| self.hwloc.objects_with_type(kind).count();
        f.debug_struct("Topology")
            .field("sockets", &count(ObjectType::Package))
            .field("nodes", &count(ObjectType::NUMANode))
            .field("cores", &count(ObjectType::Core))
            .finish_non_exhaustive()
    }
}

pub(super) fn cpu_set(cpus: &[usize]) -> CpuSet {
    cpus.iter().filter_map(|&cpu| BitmapIndex::try_from(cpu).ok()).collect()
}

/// For `map_err`: says which `action` hwloc refused.
pub(super) fn refused<E: fmt::Display>(action: &'static str) -> impl Fn(E) -> Error {
    move |cause| Error::system(action)(io::Error::other(cause.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numa::allowed_cpus;

    fn synthetic(description: &str) -> Topology {
        Topology::synthetic(description).unwrap()
    }

    /// CPUs 0 to 31: two to a core, four to a cache, eight to a node, sixteen to a socket.
    fn two_sockets() -> Topology {
        synthetic("pack:2 numa:2 l3:2 core:2 pu:2")
    }

    #[test]
    fn distance_is_the_nearest_shared_part() {
        use Distance::*;
        let machine = two_sockets();
        let first = machine.place_of(&[0]);
        for (cpu, distance) in [(1, Core), (2, Cache), (4, Node), (8, Socket), (16, Machine)] {
            let other = machine.place_of(&[cpu]);
            assert_eq!((first.distance(other), other.distance(first)), (distance, distance));
        }
    }

    #[test]
    fn each_class_of_pair_is_found_among_the_allowed_cpus() {
        use Distance::*;
        let pairs = |cpus: &[usize]| two_sockets().pair_at_each_distance(cpus);
        assert_eq!(
            pairs(&two_sockets().cpus()),
            [(Core, [0, 1]), (Cache, [0, 2]), (Node, [0, 4]), (Socket, [0, 8]), (Machine, [0, 16])]
        );
        assert_eq!(pairs(&[3, 16, 18]), [(Machine, [3, 16]), (Cache, [16, 18])]);
    }

    #[test]
    fn a_place_names_only_the_parts_that_hold_the_whole_mask() {
        let machine = two_sockets();
        let core = Place { core: Some(15), l3: Some(7), node: Some(3), socket: Some(1) };
        assert_eq!(machine.place_of(&[30, 31]), core);
        assert_eq!(machine.place_of(&[24, 31]), Place { core: None, l3: None, ..core });
        assert_eq!(machine.place_of(&[0, 31]), Place::default());
    }

    #[test]
    fn an_unbound_thread_is_at_an_unknown_distance() {
        let machine = two_sockets();
        let unbound = machine.place_of(&Vec::from_iter(0..32));
        assert_eq!(unbound.distance(machine.place_of(&[0])), Distance::Unknown);
        assert_eq!(unbound.distance(unbound), Distance::Unknown);
    }

    #[test]
    fn cpus_that_the_topology_lacks_have_no_place() {
        for cpus in [&[][..], &[32], &[0, 32]] {
            assert_eq!(two_sockets().place_of(cpus), Place::default());
        }
    }

    #[test]
    fn a_machine_without_a_level_3_cache_shares_its_node() {
        let machine = synthetic("pack:1 core:2 pu:1");
        assert_eq!(machine.place_of(&[0]).distance(machine.place_of(&[1])), Distance::Node);
    }

    #[test]
    fn memory_that_serves_every_socket_is_nobodys_nearest_node() {
        let machine = synthetic("[numa] pack:2 [numa] core:2 pu:1");
        assert_eq!(machine.place_of(&[0]).distance(machine.place_of(&[2])), Distance::Machine);
        assert_eq!(machine.place_of(&[0, 2]).node, None);
    }

    #[test]
    fn discovery_keeps_a_pinned_thread_on_its_cpu() {
        let cpu = allowed_cpus().pop().unwrap();
        crate::numa::pin(&[cpu]).unwrap();
        let here = Topology::discover().unwrap().here();
        assert_eq!(allowed_cpus(), [cpu]);
        assert_eq!(here.distance(here), Distance::Core);
    }
}
