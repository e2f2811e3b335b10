//! Which NUMA node a mapping's pages come from.

#![allow(unsafe_code)]

use std::{
    slice,
    sync::{Arc, Once, atomic::AtomicU8},
};

use hwlocality::{
    bitmap::Bitmap,
    memory::binding::{MemoryBindingFlags, MemoryBindingPolicy},
};
use memmap2::MmapRaw;

use super::{Place, Topology, topology::refused};
use crate::{
    error::{Error, Result},
    log::Log,
};

/// Where rings and buffers go. See [`Config::placement`](crate::Config::placement).
///
/// It is a preference: a full node costs speed, not the job. Memory that is meant for the node of
/// an unbound worker, or for one outside the cpuset, lies where it is first touched. It prints as
/// `NEARWIRE_PLACEMENT` spells it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, derive_more::Display)]
#[display(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Placement {
    /// On the node of the worker that receives.
    #[default]
    Receiver,
    /// On the node of the worker that sends.
    Sender,
    /// On this node, by the kernel's number.
    #[display("node:{_0}")]
    Node(u32),
    /// Page by page, on every node that the process may use.
    Interleaved,
}

/// What a [`Placement`] comes to, for the memory between two particular workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Home {
    #[default]
    FirstTouch,
    Node(u32),
    Interleaved,
}

impl Placement {
    pub(crate) fn home(self, sender: Place, receiver: Place) -> Home {
        match self {
            Self::Receiver => receiver.node.map_or(Home::FirstTouch, Home::Node),
            Self::Sender => sender.node.map_or(Home::FirstTouch, Home::Node),
            Self::Node(node) => Home::Node(node),
            Self::Interleaved => Home::Interleaved,
        }
    }
}

/// Carries out a context's [`Placement`].
#[derive(Debug)]
pub(crate) struct Placer {
    pub(crate) policy: Placement,
    topology: Arc<Topology>,
    log: Log,
    warning: Once,
}

impl Placer {
    /// Fails if the policy names a node that this process cannot use.
    pub(crate) fn new(topology: Arc<Topology>, policy: Placement, log: Log) -> Result<Self> {
        if let Placement::Node(node) = policy {
            topology.check_node(node)?;
        }
        Ok(Self { policy, topology, log, warning: Once::new() })
    }

    /// Gives a `home` to the pages of `memory` that have yet to be touched, by any process.
    pub(crate) fn place(&self, memory: &MmapRaw, home: Home) {
        let Err(error) = self.topology.prefer(memory, home) else { return };
        let message = format!("memory stays where it is first touched: {error}");
        // Containers often forbid the call, which is worth a warning only if it was asked for.
        if self.policy == Placement::default() {
            self.log.info(format_args!("{message}"));
        } else {
            self.warning.call_once(|| self.log.warn(format_args!("NEARWIRE_PLACEMENT: {message}")));
        }
    }
}

impl Topology {
    /// The NUMA nodes that this process's cpuset allows, in rising order.
    pub fn allowed_nodes(&self) -> Vec<u32> {
        self.hwloc.allowed_nodeset().iter_set().map(|node| usize::from(node) as u32).collect()
    }

    fn check_node(&self, node: u32) -> Result<()> {
        if self.allowed_nodes().contains(&node) {
            return Ok(());
        }
        let fault =
            if self.node(node).is_some() { "is outside the cpuset" } else { "does not exist" };
        let allowed = Bitmap::from(self.hwloc.allowed_nodeset().clone_target());
        Err(Error::Placement(format!("NUMA node {node} {fault}: choose among {allowed}")))
    }

    /// It is only a preference, so a full node costs speed and not the job. No page is touched.
    fn prefer(&self, memory: &MmapRaw, home: Home) -> Result<()> {
        let (nodes, policy) = match home {
            Home::FirstTouch => return Ok(()),
            Home::Interleaved => {
                (Some(self.hwloc.allowed_nodeset()), MemoryBindingPolicy::Interleave)
            }
            // Without the STRICT flag, hwloc's `Bind` is the kernel's MPOL_PREFERRED.
            Home::Node(node) => {
                self.check_node(node)?;
                (self.node(node).and_then(|node| node.nodeset()), MemoryBindingPolicy::Bind)
            }
        };
        let Some(nodes) = nodes else { return Ok(()) };
        // SAFETY: the mapping outlives the slice, and atomics allow others to write meanwhile.
        let area =
            unsafe { slice::from_raw_parts(memory.as_ptr().cast::<AtomicU8>(), memory.len()) };
        self.hwloc
            .bind_memory_area(area, nodes, policy, MemoryBindingFlags::empty())
            .map_err(refused("place memory on a NUMA node"))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_preference_reaches_the_kernel_and_touches_no_page() {
        let topology = Topology::discover().unwrap();
        let node = topology.allowed_nodes()[0];
        for (home, policy) in [(Home::Node(node), "prefer"), (Home::Interleaved, "interleave")] {
            let memory: MmapRaw = memmap2::MmapMut::map_anon(1 << 16).unwrap().into();
            if let Err(error @ Error::System { .. }) = topology.prefer(&memory, home) {
                // Unlike `eprintln`, this passes the test runner's capture.
                let _ = writeln!(std::io::stderr(), "SKIPPED a NUMA test: {error}");
                return;
            }
            let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
            let start = format!("{:x} ", memory.as_ptr().addr());
            let line = maps.lines().find(|line| line.starts_with(&start)).unwrap();
            assert!(line.contains(policy) && line.contains(&format!(":{node}")), "{line}");
            assert!(!line.contains("anon="), "{line}");
        }
    }

    #[test]
    fn a_missing_node_is_an_error_that_lists_the_real_ones() {
        let topology = Arc::new(Topology::discover().unwrap());
        let first = format!("among {}", topology.allowed_nodes()[0]);
        let error = Placer::new(topology, Placement::Node(u32::MAX), Log::Off).unwrap_err();
        assert!(matches!(&error, Error::Placement(text) if text.contains(&first)), "{error}");
    }
}
