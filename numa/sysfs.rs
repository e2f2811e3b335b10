//! The live machine's RDMA ports, as the kernel describes them.
//!
//! hwloc would scan every PCI device to find them, and knows neither port rates nor Soft-RoCE.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{Hca, Topology, hca::gigabits};

const LIVE: &str = "/sys/class";

/// The `class` directory of a sysfs.
struct Sysfs<'a>(&'a Path);

impl Topology {
    /// The RDMA ports that are up, in order of name. This machine's are read at each call.
    pub fn hcas(&self) -> Vec<Hca> {
        let live = || Sysfs(LIVE.as_ref()).active_ports(self);
        let mut hcas = self.described.clone().unwrap_or_else(live);
        hcas.sort_by_cached_key(Hca::order);
        hcas
    }

    /// A port of this machine that verbs has reported, with its `rate` in bytes a second if known.
    pub(crate) fn hca(&self, name: &str, port: u8, rate: Option<f64>) -> Hca {
        Sysfs(LIVE.as_ref()).port(self, name, port, rate)
    }
}

impl Sysfs<'_> {
    fn active_ports(&self, topology: &Topology) -> Vec<Hca> {
        let mut hcas = Vec::new();
        for name in names(&self.0.join("infiniband")) {
            let ports = self.0.join("infiniband").join(&name).join("ports");
            let active = names(&ports)
                .filter(|port| text(ports.join(port).join("state")).contains("ACTIVE"))
                .filter_map(|port| port.parse().ok());
            hcas.extend(active.map(|port| self.port(topology, &name, port, None)));
        }
        hcas
    }

    fn port(&self, topology: &Topology, name: &str, port: u8, rate: Option<f64>) -> Hca {
        let device = self.0.join("infiniband").join(name);
        let port_dir = device.join(format!("ports/{port}"));
        let own = device.join("device").canonicalize();
        // Older kernels link a software device to its NIC. Soft-RoCE then still has a `parent`.
        let software = (own.is_err() && device.exists())
            || device.join("parent").exists()
            || text(device.join("node_desc")).starts_with("Software");
        let hardware = own.ok().or_else(|| self.nic(&port_dir)).unwrap_or_default();
        // A virtio NIC, or a subfunction, lies below its PCI device.
        let pci = hardware.ancestors().find(|dir| dir.join("numa_node").exists());
        let node = pci.and_then(|pci| text(pci.join("numa_node")).parse().ok());
        let rate = rate.filter(|&rate| rate > 0.0);
        let rate = rate.or_else(|| gigabits(&text(port_dir.join("rate"))));
        Hca {
            name: name.into(),
            port,
            place: topology.place_of_device(node),
            speed: rate.into_iter().chain(pci.and_then(link_speed)).reduce(f64::min),
            software,
        }
    }

    /// The network card that a software port sends through. Its GID table may have holes.
    fn nic(&self, port_dir: &Path) -> Option<PathBuf> {
        let ndevs = port_dir.join("gid_attrs/ndevs");
        // In order, because the table has 1,024 entries and is filled from the front.
        let mut nics = (0..=u8::MAX).map(|gid| text(ndevs.join(gid.to_string())));
        let nic = nics.find(|nic| !nic.is_empty())?;
        self.0.join("net").join(nic).join("device").canonicalize().ok()
    }
}

/// Bytes a second. A virtual function has no link of its own, and says so with a width of 0 or 255.
fn link_speed(pci: &Path) -> Option<f64> {
    let lanes: u8 = text(pci.join("current_link_width")).parse().ok()?;
    let transfers: f64 = text(pci.join("current_link_speed")).split(' ').next()?.parse().ok()?;
    let coding = if transfers < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
    (1..=32).contains(&lanes).then(|| transfers * 1e9 * coding * f64::from(lanes) / 8.0)
}

fn names(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// Empty if the kernel will not say.
fn text(file: PathBuf) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn ports_get_their_place_and_the_lesser_of_two_speeds() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            root.path().join(path)
        };
        for (file, text) in [
            ("pci/a/numa_node", "1"),
            ("pci/a/current_link_speed", "8.0 GT/s PCIe"),
            ("pci/a/current_link_width", "16"),
            ("pci/b/numa_node", "0"),
            ("pci/b/current_link_speed", "Unknown"),
            ("pci/b/virtio0/uevent", ""),
            ("infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
            ("infiniband/mlx5_0/ports/1/rate", "200 Gb/sec (4X HDR)"),
            ("infiniband/mlx5_0/ports/2/state", "1: DOWN"),
            ("infiniband/rxe0/ports/1/state", "4: ACTIVE"),
            ("infiniband/rxe0/ports/1/rate", "2.5 Gb/sec (1X SDR)"),
            ("infiniband/rxe0/ports/1/gid_attrs/ndevs/0", ""),
            ("infiniband/rxe0/ports/1/gid_attrs/ndevs/1", "eth0"),
        ] {
            fs::write(at(file), format!("{text}\n")).unwrap();
        }
        symlink(at("pci/a"), at("infiniband/mlx5_0/device")).unwrap();
        symlink(at("pci/b/virtio0"), at("net/eth0/device")).unwrap();

        let machine = Topology::synthetic("pack:2 numa:1 core:2 pu:1").unwrap();
        let sysfs = Sysfs(root.path());
        let mut found = sysfs.active_ports(&machine);
        found.sort_by_key(|hca| hca.software);
        let facts = |hca: &Hca| (hca.place.socket, (hca.speed.unwrap() / 1e6) as u32, hca.software);
        assert_eq!(
            Vec::from_iter(found.iter().map(facts)),
            [(Some(1), 15_753, false), (Some(0), 312, true)]
        );
        assert_eq!(sysfs.port(&machine, "mlx5_0", 1, Some(5e9)).speed, Some(5e9));
        let hidden = sysfs.port(&machine, "mlx5_9", 1, Some(5e9));
        assert_eq!(facts(&hidden), (None, 5000, false));
    }
}
