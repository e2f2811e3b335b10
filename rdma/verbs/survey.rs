//! Which ports there are, and which of them become rails.

use std::{fs, io, path::Path, sync::Arc};

use ibverbs_sys as sys;
use if_addrs::Interface;

use super::{
    device::{Device, NOT_ACTIVE, is_ethernet},
    gids,
};
use crate::{
    config::{Config, DeviceName},
    rdma::{
        Port,
        nic::{LONGEST_DATAGRAM, MOST_RAILS},
        rail::Gid,
    },
};

/// A port of an open device.
#[derive(Clone, Debug)]
pub(super) struct OpenPort {
    pub(super) device: Arc<Device>,
    pub(super) port: Port,
    pub(super) attributes: sys::ibv_port_attr,
    /// The preferred one first.
    pub(super) gids: Vec<Gid>,
    /// The index of its partition's key.
    pub(super) partition: u16,
    /// How many links are bonded in it.
    bonded: usize,
}

/// One queue pair cannot fill a link of this many bytes a second, which is NDR's.
const TWO_PAIRS_FROM: f64 = 400e9 / 8.0;
/// DSCP 26 with ECN, which is where RoCE fabrics usually have their lossless queue.
const ROCE_CLASS: u8 = 106;

impl OpenPort {
    /// The class that the administrator has set for the port, or else the usual one.
    pub(super) fn traffic_class(&self) -> u8 {
        let Port { device, number, .. } = &self.port;
        let set = || {
            let path = format!("/sys/class/infiniband/{device}/tc/{number}/traffic_class");
            let text = fs::read_to_string(path).ok()?;
            text.lines().next()?.strip_prefix("Global tclass=")?.trim().parse().ok()
        };
        if is_ethernet(&self.attributes) { set().unwrap_or(ROCE_CLASS) } else { 0 }
    }

    /// How many rails it makes, and the speed of each. A queue pair keeps to one link of a bond.
    fn split(&self) -> (usize, f64) {
        match self.port.speed {
            speed if self.bonded == 1 && speed >= TWO_PAIRS_FROM => (2, speed / 2.0),
            speed => (self.bonded, speed),
        }
    }
}

pub(crate) fn survey(config: &Config) -> io::Result<Vec<Port>> {
    let (found, closed) = find(config, &[])?;
    Ok(found.into_iter().map(|found| found.port).chain(closed).collect())
}

/// In the order of the settings, or else by name, and then again the ports that one queue pair cannot fill. A name
/// that gives no rail is `InvalidInput`.
pub(super) fn rails(config: &Config) -> io::Result<Vec<OpenPort>> {
    let wanted = &config.devices;
    let (mut found, closed) = find(config, wanted)?;
    let ports = || found.iter().map(|found| &found.port).chain(&closed);
    for name in wanted {
        if !ports().any(|port| name.covers(&port.device, port.number)) {
            let all = survey(config)?.into_iter().map(|it| format!("{}:{}", it.device, it.number));
            let all = Vec::from_iter(all);
            let cause = format!("there is no {name} (valid: {})", all.join(", "));
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
    }
    if ports().all(|port| port.unused.is_some()) {
        let relevant = ports().filter(|port| place_in(wanted, port).is_some());
        let lines = relevant.filter_map(|Port { device, number, unused, .. }| {
            Some(format!("{device}:{number} is not used: {}", unused.as_ref()?))
        });
        return Err(io::Error::other(Vec::from_iter(lines).join("; ")));
    }
    found.retain(|found| found.port.unused.is_none());
    for at in 0..found.len() {
        let (rails, speed) = found[at].split();
        if found.len() + rails - 1 <= MOST_RAILS {
            found[at].port.speed = speed;
            found.extend(vec![found[at].clone(); rails - 1]);
        }
    }
    Ok(found)
}

/// The ports of the devices that open, and a stand-in for each device that does not. Unless `only`
/// is empty, no other device is touched.
fn find(config: &Config, only: &[DeviceName]) -> io::Result<(Vec<OpenPort>, Vec<Port>)> {
    let wanted = &config.devices;
    let none = |why: &str| {
        let cure = "load the HCA's driver and ib_uverbs, install its libibverbs provider \
                    (ibverbs-providers), and in a container pass /dev/infiniband in";
        io::Error::other(format!("{why}; {cure}"))
    };
    let devices = ibverbs::devices().map_err(|error| match error.raw_os_error() {
        Some(libc::ENOSYS) => none("the kernel has no RDMA support loaded"),
        _ => none(&format!("cannot list the devices: {error}")),
    })?;
    if devices.is_empty() {
        return Err(none("there is no RDMA device"));
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let (mut found, mut closed) = (Vec::new(), Vec::new());
    for name in devices.iter().filter_map(|device| device.name()) {
        let text = name.to_string_lossy();
        if !only.is_empty() && !only.iter().any(|it| text.eq_ignore_ascii_case(&it.name)) {
            continue;
        }
        let ports = Device::open(name).and_then(|device| {
            let ports = 1..=device.limits.phys_port_cnt;
            ports.map(|port| query_port(&device, &text, port, &interfaces, config)).collect()
        });
        match ports {
            Ok::<Vec<_>, _>(ports) => found.extend(ports),
            Err(error) => {
                let why = match error.kind() {
                    io::ErrorKind::Unsupported => {
                        format!("{error}; with EFA or iWARP, peers are reached over TCP")
                    }
                    _ => format!("it cannot be opened: {error}; check /dev/infiniband"),
                };
                closed.push(Port { unused: Some(why), ..blank(&text, 1) });
            }
        }
    }
    // The length comes first, so that mlx5_2 is before mlx5_10.
    let order = |OpenPort { port, .. }: &OpenPort| {
        (place_in(wanted, port).unwrap_or(usize::MAX), port.device.len(), port.device.clone())
    };
    found.sort_by_cached_key(order);
    choose(wanted, &mut found);
    Ok((found, closed))
}

fn choose(wanted: &[DeviceName], found: &mut [OpenPort]) {
    let hardware = found.iter().any(|it| it.port.unused.is_none() && !it.port.software);
    let mut count = 0;
    for OpenPort { port, .. } in found.iter_mut().filter(|it| it.port.unused.is_none()) {
        let why = if place_in(wanted, port).is_none() {
            "NEARWIRE_DEVICES leaves it out"
        } else if wanted.is_empty() && port.software && hardware {
            "it is emulated, and there is real hardware; name it in NEARWIRE_DEVICES to use it"
        } else if count == MOST_RAILS {
            "16 rails are the most; choose them with NEARWIRE_DEVICES"
        } else {
            count += 1;
            continue;
        };
        port.unused = Some(why.into());
    }
}

fn place_in(wanted: &[DeviceName], port: &Port) -> Option<usize> {
    let place = wanted.iter().position(|name| name.covers(&port.device, port.number));
    place.or(wanted.is_empty().then_some(0))
}

fn blank(device: &str, number: u8) -> Port {
    // Only the emulated devices name a network interface as their parent.
    let software = Path::new("/sys/class/infiniband").join(device).join("parent").exists();
    let (device, addresses) = (device.into(), Vec::new());
    Port { device, number, kind: "unknown", addresses, speed: 0.0, mtu: 0, software, unused: None }
}

fn query_port(
    device: &Arc<Device>,
    name: &str,
    number: u8,
    interfaces: &[Interface],
    config: &Config,
) -> io::Result<OpenPort> {
    let attributes = device.port(number)?;
    let (ethernet, table) = (is_ethernet(&attributes), device.gids(number)?);
    let entries = gids::choose(&table, ethernet, interfaces, config);
    let wanted = config.partition.filter(|_| !ethernet);
    let partition = device.partition(number, attributes.pkey_tbl_len, wanted);
    let mtu = 128 << attributes.active_mtu;
    let unused = if attributes.state != sys::ibv_port_state::IBV_PORT_ACTIVE {
        Some(NOT_ACTIVE)
    } else if table.is_empty() {
        Some("it has no RoCE v2 GID; give its interface an IP address")
    } else if entries.is_empty() {
        Some(
            "NEARWIRE_GID_INDEX or NEARWIRE_ROCE_SUBNETS leaves out all its RoCE v2 and InfiniBand GIDs",
        )
    } else if partition.is_none() {
        Some("it is not in the partition that NEARWIRE_PKEY names")
    } else if mtu < LONGEST_DATAGRAM {
        Some("its MTU is below 1024; raise its interface's to 1500 or more")
    } else if device.limits.max_srq == 0 || device.limits.max_qp_rd_atom == 0 {
        Some("the device has no shared receive queues, or no RDMA reads")
    } else {
        None
    };
    let bonded = entries.first().and_then(|&(index, _)| bonded_links(name, number, index));
    let gids = Vec::from_iter(entries.into_iter().map(|(_, gid)| gid));
    let port = Port {
        kind: if ethernet { "RoCE v2" } else { "InfiniBand" },
        addresses: gids.iter().map(|gid| gid.ip()).collect(),
        speed: speed(&attributes),
        mtu,
        unused: unused.map(String::from),
        ..blank(name, number)
    };
    let (partition, bonded) = (partition.unwrap_or(0), bonded.unwrap_or(1));
    Ok(OpenPort { device: Arc::clone(device), port, attributes, gids, partition, bonded })
}

/// The links in the 802.3ad bond that a GID belongs to, if it does.
fn bonded_links(device: &str, port: u8, index: u32) -> Option<usize> {
    let read = |path: String| fs::read_to_string(path).ok();
    let name =
        read(format!("/sys/class/infiniband/{device}/ports/{port}/gid_attrs/ndevs/{index}"))?;
    let count = read(format!("/sys/class/net/{}/bonding/ad_num_ports", name.trim()))?;
    count.trim().parse().ok().filter(|&count| count != 0)
}

/// Bytes a second. Both fields are one bit of a list.
fn speed(port: &sys::ibv_port_attr) -> f64 {
    const LANES: [f64; 5] = [1.0, 4.0, 8.0, 12.0, 2.0];
    /// The gigabits of data in each lane, from SDR to NDR.
    const RATES: [f64; 8] = [2.0, 4.0, 8.0, 10.0, 13.6, 25.0, 50.0, 100.0];
    let pick = |list: &[f64], bit: u8| *list.get(bit.trailing_zeros() as usize).unwrap_or(&list[0]);
    pick(&LANES, port.active_width) * pick(&RATES, port.active_speed) * 1e9 / 8.0
}
