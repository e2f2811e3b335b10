//! What a host has, as its first rank finds it before any trial.

use std::{env, net::IpAddr};

use anyhow::Result;
use if_addrs::{IfAddr, Interface};
use itertools::Itertools;
use nearwire::{Config, Mover, numa::Topology, rdma};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    /// In order. The first and the last run the trials.
    pub ranks: Vec<usize>,
    /// Those of them that did not answer the first.
    pub absent: Vec<usize>,
    /// The versions of nearwire and of the kernel.
    pub software: String,
    pub topology: String,
    /// `None` stands for no limit, or no Yama.
    pub memlock: Option<u64>,
    pub open_files: Option<u64>,
    pub ptrace_scope: Option<String>,
    pub settings: Vec<String>,
    /// The lanes and movers to try, by name.
    pub lanes: Vec<String>,
    pub movers: Vec<String>,
    pub loopback: bool,
    pub tcp: Vec<IpAddr>,
    pub ports: Vec<Port>,
    /// Why there is none, and how to get it.
    pub no_ports: Option<String>,
    pub no_xpmem: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Port {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub kind: String,
    pub software: bool,
    /// Bytes a second: the link's, and the lesser of that and the PCI slot's.
    pub link: f64,
    pub limit: f64,
    pub mtu: usize,
    /// Each with the length of its subnet's prefix. RoCE's link-local ones are left out, since they
    /// say nothing of the wiring.
    pub gids: Vec<(IpAddr, u8)>,
    pub unused: Option<String>,
}

impl Host {
    pub fn survey(config: &Config) -> Result<Self> {
        let (system, machine) = (rustix::system::uname(), Topology::discover()?);
        let [name, kernel, arch] =
            [system.nodename(), system.release(), system.machine()].map(|it| it.to_string_lossy());
        let (hcas, interfaces) = (machine.hcas(), if_addrs::get_if_addrs().unwrap_or_default());
        let lanes = Vec::from_iter(lanes(config).split(',').map(String::from));
        let describe = |port: rdma::Port| {
            let hca = hcas.iter().find(|it| it.name == port.device && it.port == port.number);
            Port::new(port, hca.and_then(|hca| hca.speed), &interfaces)
        };
        let ports = match lanes.iter().any(|lane| lane == "rdma") {
            true => rdma::ports(config).map_err(|why| why.to_string()),
            false => Err("NEARWIRE_LANES leaves it out".into()),
        };
        // A job uses xpmem only if it is asked to, but whether it would work is worth knowing.
        let no_xpmem = config.obstacle(Mover::Xpmem);
        let adds_xpmem = no_xpmem.is_none() && is_default(config, "NEARWIRE_MOVERS");
        let is_tried = |&&mover: &&Mover| {
            config.allows(mover) || mover == Mover::Ring || (mover == Mover::Xpmem && adds_xpmem)
        };
        let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        Ok(Self {
            name: name.into(),
            software: format!("nearwire {}, Linux {kernel} {arch}", env!("CARGO_PKG_VERSION")),
            topology: machine.to_string(),
            memlock: rdma::memlock_limit(),
            ptrace_scope: yama.ok().map(|scope| scope.trim().into()),
            settings: settings(),
            lanes,
            movers: Mover::ALL.iter().filter(is_tried).map(Mover::to_string).collect(),
            loopback: is_default(config, "NEARWIRE_LOOPBACK"),
            tcp: config.tcp_addresses()?,
            no_ports: ports.as_ref().err().cloned(),
            ports: ports.into_iter().flatten().map(describe).collect(),
            no_xpmem,
            ..Self::default()
        })
    }

    pub fn rails(&self) -> impl Iterator<Item = &Port> + Clone {
        self.ports.iter().filter(|port| port.unused.is_none())
    }

    pub fn has_lane(&self, lane: &str) -> bool {
        self.lanes.iter().any(|it| it == lane)
    }

    pub fn has_mover(&self, mover: Mover) -> bool {
        self.movers.iter().any(|it| it == mover.name())
    }
}

impl Port {
    fn new(port: rdma::Port, limit: Option<f64>, interfaces: &[Interface]) -> Self {
        let is_link_local = |ip: &IpAddr| match ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let prefix =
            |ip: IpAddr| match interfaces.iter().find(|it| it.ip() == ip).map(|it| &it.addr) {
                Some(IfAddr::V4(it)) => it.prefixlen,
                Some(IfAddr::V6(it)) => it.prefixlen,
                None if ip.is_ipv4() => 24,
                None => 64,
            };
        let mut own = Self {
            name: format!("{}:{}", port.device, port.number),
            kind: port.kind.into(),
            software: port.software,
            link: port.speed,
            // Less than a percent is rounding.
            limit: limit.filter(|&limit| limit < 0.99 * port.speed).unwrap_or(port.speed),
            mtu: port.mtu,
            gids: Vec::new(),
            unused: port.unused,
        };
        let gids = port.addresses.into_iter().filter(|ip| !(own.is_roce() && is_link_local(ip)));
        own.gids = gids.map(|ip| (ip, prefix(ip))).collect();
        own
    }

    pub fn is_roce(&self) -> bool {
        self.kind.starts_with("RoCE")
    }

    pub fn shares_subnet(&self, other: &Self) -> bool {
        self.gids.iter().cartesian_product(&other.gids).any(|(a, b)| {
            let common = match (a.0, b.0) {
                (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                _ => return false,
            };
            common >= a.1.max(b.1).into()
        })
    }

    pub fn address(&self) -> String {
        match self.gids.first() {
            Some((ip, prefix)) => format!("{ip}/{prefix}"),
            None => "link-local".into(),
        }
    }
}

/// The value of an unknown variable is left out, since it could be anything, such as a worker's address.
fn settings() -> Vec<String> {
    let set = env::vars_os().filter_map(|(name, value)| {
        let name = name.to_string_lossy().to_ascii_uppercase();
        let is_set = name.starts_with("NEARWIRE_") && !value.is_empty();
        is_set.then(|| match Config::default().set(&name, "auto") {
            Ok(_) => format!("{name}={}", value.to_string_lossy()),
            Err(_) => format!("{name} (unknown)"),
        })
    });
    set.sorted().collect()
}

/// The value of `NEARWIRE_LANES`, written out.
pub fn lanes(config: &Config) -> String {
    let mut lists = ["shm", "rdma", "tcp"].into_iter().powerset().map(|it| it.join(","));
    let is_it = |list: &String| !list.is_empty() && has_value(config, "NEARWIRE_LANES", list);
    lists.find(is_it).expect("there are no other lanes")
}

/// Changes a setting, unless the user has.
pub fn or_default(config: Config, name: &str, value: &str) -> nearwire::Result<Config> {
    if is_default(&config, name) { config.set(name, value) } else { Ok(config) }
}

fn is_default(config: &Config, name: &str) -> bool {
    has_value(config, name, "auto")
}

fn has_value(config: &Config, name: &str, value: &str) -> bool {
    config.clone().set(name, value).is_ok_and(|changed| changed == *config)
}
