//! Which NUMA node a mapping's pages come from.

#![allow(unsafe_code)]

use std::{slice, sync::atomic::AtomicU8};

use hwlocality::{
    bitmap::Bitmap,
    memory::binding::{MemoryBindingFlags, MemoryBindingPolicy},
    object::types::ObjectType,
};
use memmap2::MmapRaw;

use super::{Topology, topology::refused};
use crate::{Error, Result};

impl Topology {
    /// Asks that the pages of `memory` come from `node` when they are first touched.
    ///
    /// It is only a preference, so a full node costs speed and not the job. No page is touched.
    pub(crate) fn prefer_node(&self, memory: &MmapRaw, node: u32) -> Result<()> {
        let nodes = self
            .hwloc
            .objects_with_type(ObjectType::NUMANode)
            .find(|part| part.os_index() == Some(node as usize))
            .and_then(|part| part.nodeset())
            .ok_or_else(|| {
                let nodes = Bitmap::from(self.hwloc.nodeset().clone_target());
                Error::Placement(format!("there is no NUMA node {node}: choose among {nodes}"))
            })?;
        // SAFETY: the mapping outlives the slice, and atomics allow others to write meanwhile.
        let area =
            unsafe { slice::from_raw_parts(memory.as_ptr().cast::<AtomicU8>(), memory.len()) };
        // Without the STRICT flag, hwloc's `Bind` is the kernel's MPOL_PREFERRED.
        self.hwloc
            .bind_memory_area(area, nodes, MemoryBindingPolicy::Bind, MemoryBindingFlags::empty())
            .map_err(refused("place memory on a NUMA node"))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn mapping() -> MmapRaw {
        memmap2::MmapMut::map_anon(1 << 16).unwrap().into()
    }

    #[test]
    fn a_preference_reaches_the_kernel_and_touches_no_page() {
        crate::numa::pin(&crate::numa::allowed_cpus()[..1]).unwrap();
        let (topology, memory) = (Topology::discover().unwrap(), mapping());
        let node = topology.here().node.unwrap();
        if let Err(error @ Error::System { .. }) = topology.prefer_node(&memory, node) {
            // Unlike `eprintln`, this passes the test runner's capture.
            let _ = writeln!(std::io::stderr(), "SKIPPED a NUMA test: {error}");
            return;
        }
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        let start = format!("{:x} ", memory.as_ptr().addr());
        let line = maps.lines().find(|line| line.starts_with(&start)).unwrap();
        assert!(line.contains("prefer") && line.ends_with(&format!(":{node}")), "{line}");
    }

    #[test]
    fn a_missing_node_is_an_error_that_lists_the_real_ones() {
        let error = Topology::discover().unwrap().prefer_node(&mapping(), u32::MAX).unwrap_err();
        assert!(matches!(&error, Error::Placement(text) if text.contains("among 0")), "{error}");
    }
}
