//! This machine's IP addresses, and the order in which to try a peer's.

use std::{cmp::Reverse, fs, net::IpAddr, path::Path};

use if_addrs::{IfAddr, IfOperStatus, Interface};
use itertools::Itertools;

use crate::{
    address::MOST_IPS,
    error::{Error, Result},
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Subnet {
    /// Ours.
    pub(crate) ip: IpAddr,
    pub(crate) prefix: u8,
}

#[derive(Debug, Default)]
pub(crate) struct Interfaces {
    /// What peers are told, the best first.
    pub(crate) offered: Vec<IpAddr>,
    pub(crate) subnets: Vec<Subnet>,
}

impl Interfaces {
    /// Those that are `named`, by name or by address. With no names, all that are up.
    pub(crate) fn find(named: &[String]) -> Result<Self> {
        let all = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
        let subnets = Vec::from_iter(all.iter().map(|it| Subnet {
            ip: it.ip(),
            prefix: match &it.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            },
        }));
        let mut chosen = Vec::new();
        for name in named {
            let is_it =
                |it: &&Interface| it.name.eq_ignore_ascii_case(name) || name.parse() == Ok(it.ip());
            let before = chosen.len();
            chosen.extend(all.iter().filter(is_it));
            // A container's loopback may be down, and shared memory needs no address.
            if chosen.len() == before && !name.eq_ignore_ascii_case("lo") {
                let valid = all.iter().map(|it| &it.name).unique().join(", ");
                return Err(Error::Setting(format!(
                    "NEARWIRE_INTERFACES: no interface {name:?} has an IP address (valid: {valid})"
                )));
            }
        }
        if named.is_empty() {
            chosen.extend(
                all.iter().filter(|it| !it.is_loopback() && it.oper_status != IfOperStatus::Down),
            );
            if chosen.is_empty() {
                chosen.extend(&all);
            }
            chosen.sort_by_cached_key(|it| (merit(&it.name), it.ip().is_ipv6()));
        }
        // One of each family is enough for an interface, unless the user has named another.
        let key = |it: &&Interface| named.contains(&it.ip().to_string()).then(|| it.ip());
        let chosen =
            chosen.into_iter().unique_by(|it| (it.name.clone(), it.ip().is_ipv6(), key(it)));
        // Loopback's first will do for all that can reach it.
        let chosen = chosen.dedup_by(|one, next| one.is_loopback() && next.is_loopback());
        Ok(Self { offered: chosen.map(Interface::ip).unique().take(MOST_IPS).collect(), subnets })
    }

    /// Of those that have an address. Loopback comes last, since no other host can use it.
    #[cfg(feature = "ucp")]
    pub(crate) fn names() -> Vec<String> {
        let all = if_addrs::get_if_addrs().into_iter().flatten();
        all.sorted_by_key(Interface::is_loopback).map(|it| it.name).unique().collect()
    }

    /// Those on a subnet of ours come first. One that we have too, such as the bridge that Docker makes on
    /// every host, leads back here. So it comes last, unless the peer `is_beside` us.
    pub(super) fn order(&self, theirs: &[IpAddr], is_beside: bool) -> Vec<IpAddr> {
        let rank = |&ip: &IpAddr| match self.is_own(ip) {
            true if is_beside => 0,
            true => 3,
            false => 2 - u8::from(self.is_neighbour(ip)),
        };
        theirs.iter().copied().sorted_by_key(rank).collect()
    }

    /// Whether it is on a subnet of ours.
    pub(super) fn is_neighbour(&self, ip: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(ip))
    }

    pub(super) fn is_own(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.subnets.iter().any(|subnet| subnet.ip == ip)
    }
}

impl Subnet {
    fn contains(self, ip: IpAddr) -> bool {
        let common = match (self.ip, ip) {
            (IpAddr::V4(ours), IpAddr::V4(ip)) => (ours.to_bits() ^ ip.to_bits()).leading_zeros(),
            (IpAddr::V6(ours), IpAddr::V6(ip)) => (ours.to_bits() ^ ip.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.prefix.into()
    }
}

/// Least is best: a bridge with no card under it comes last, and otherwise the fastest first.
fn merit(name: &str) -> (bool, Reverse<i64>) {
    let folder = Path::new("/sys/class/net").join(name);
    let has_card =
        |port: fs::DirEntry| folder.join("..").join(port.file_name()).join("device").exists();
    let is_inner =
        fs::read_dir(folder.join("brif")).is_ok_and(|ports| !ports.flatten().any(has_card));
    let speed = fs::read_to_string(folder.join("speed")).ok().and_then(|it| it.trim().parse().ok());
    (is_inner, Reverse(speed.unwrap_or(0).max(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_subnet_is_tried_first_and_an_address_that_we_have_too_last() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let subnets = [("172.17.0.1", 16), ("10.1.0.5", 24), ("fd00::5", 64)];
        let subnets = subnets.map(|(text, prefix)| Subnet { ip: ip(text), prefix }).into();
        let ours = Interfaces { subnets, ..Interfaces::default() };
        let theirs = ["172.17.0.1", "192.168.3.3", "fd00::6", "10.1.0.6"].map(ip);
        assert_eq!(ours.order(&theirs, false), [2, 3, 1, 0].map(|at| theirs[at]));
        assert_eq!(ours.order(&theirs, true), [0, 2, 3, 1].map(|at| theirs[at]));
    }
}
