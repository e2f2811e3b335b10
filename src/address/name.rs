//! An address in 64 bytes, for a host whose names have that length.
//!
//! It holds the secret, the host, and as many ways in as fit: IP addresses and rails take turns. A peer
//! that gets through by any one of them is sent the rest.

use std::net::{IpAddr, Ipv6Addr};

use super::{Address, VERSION, read_ip, write_ip};
use crate::{
    codec::take,
    error::{Error, Result},
    rdma::rail::{Gid, RailAddress},
    secret::Secret,
};

type Name = [u8; 64];

const CHECK: usize = 3;
// The kinds of rail. Those of IP addresses are 4 and 6, and zero ends the list.
const ROCE_V4: u8 = 1;
const ROCE_V6: u8 = 2;
/// In the default subnet, where the LID is enough.
const INFINIBAND: u8 = 3;
const INFINIBAND_GLOBAL: u8 = 5;
const DEFAULT_SUBNET: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0);

impl Address {
    /// For an address that has its secret.
    pub(crate) fn to_name(&self) -> Name {
        let secret = self.secret.expect("a worker knows its own secret");
        let head = [&secret.0[..], &self.host.to_le_bytes()[2..], &self.port.to_le_bytes()];
        let mut bytes = head.concat();
        let ips = self.ips.iter().map(|&ip| {
            let mut way = Vec::new();
            write_ip(ip, &mut way);
            way
        });
        for way in itertools::interleave(self.rails.iter().map(write_rail), ips) {
            if bytes.len() + way.len() + CHECK <= size_of::<Name>() {
                bytes.extend(way);
            }
        }
        bytes.resize(size_of::<Name>() - CHECK, 0);
        bytes.extend(check(&bytes));
        bytes.try_into().expect("it was padded")
    }

    pub(crate) fn from_name(name: &Name) -> Result<Self> {
        let (body, sum) = name.split_at(name.len() - CHECK);
        (check(body) == sum).then(|| Self::read_name(body)).flatten().ok_or_else(|| {
            let why =
                "it is garbled, or from another version of nearwire; use one for the whole job";
            Error::Address(why.into())
        })
    }

    fn read_name(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let (secret, [a, b, c, d, e, f]) = (Secret(take(bytes)?), take(bytes)?);
        let mut address =
            Self::new(secret.worker_id(), u64::from_le_bytes([0, 0, a, b, c, d, e, f]));
        (address.secret, address.port) = (Some(secret), u16::from_le_bytes(take(bytes)?));
        loop {
            match bytes.first() {
                None | Some(0) => return Some(address),
                Some(4 | 6) => address.ips.push(read_ip(bytes)?),
                Some(_) => address.rails.push(read_rail(bytes)?),
            }
        }
    }
}

fn check(body: &[u8]) -> [u8; CHECK] {
    let [sum @ .., _] = crc32fast::hash(&[&[VERSION], body].concat()).to_le_bytes();
    sum
}

fn write_rail(rail: &RailAddress) -> Vec<u8> {
    let (gid, lid) = (rail.gids[0], rail.lid.to_le_bytes());
    let is_local = gid.address.to_bits() >> 64 == DEFAULT_SUBNET.to_bits() >> 64 && !rail.global;
    let (kind, place) = match (rail.lid, gid.ip()) {
        (0, IpAddr::V4(ip)) => (ROCE_V4, ip.octets().to_vec()),
        (0, IpAddr::V6(ip)) => (ROCE_V6, ip.octets().to_vec()),
        _ if is_local => (INFINIBAND, lid.to_vec()),
        _ => (INFINIBAND_GLOBAL, [&lid[..], &gid.address.octets()].concat()),
    };
    // A queue pair's number has 24 bits.
    [&[kind], &rail.datagrams.to_le_bytes()[..3], &place].concat()
}

fn read_rail(bytes: &mut &[u8]) -> Option<RailAddress> {
    let [kind, a, b, c] = take(bytes)?;
    let (lid, address) = match kind {
        ROCE_V4 => (0, std::net::Ipv4Addr::from(take::<4>(bytes)?).to_ipv6_mapped()),
        ROCE_V6 => (0, take::<16>(bytes)?.into()),
        INFINIBAND => (u16::from_le_bytes(take(bytes)?), DEFAULT_SUBNET),
        INFINIBAND_GLOBAL => (u16::from_le_bytes(take(bytes)?), take::<16>(bytes)?.into()),
        _ => return None,
    };
    Some(RailAddress {
        // The caller's own prefix decides whether they share a subnet.
        gids: vec![Gid { address, prefix: 0 }],
        lid,
        datagrams: u32::from_le_bytes([a, b, c, 0]),
        mtu: 3,
        reads: 1,
        farness: RailAddress::BRIEF,
        global: kind == INFINIBAND_GLOBAL,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rdma::rail::pair;

    fn rail(gid: &str, lid: u16) -> RailAddress {
        let address = match gid.parse().unwrap() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let (gids, datagrams) = (vec![Gid { address, prefix: 64 }], 0xab_cdef);
        RailAddress { gids, lid, datagrams, mtu: 5, reads: 16, farness: 0, global: false }
    }

    fn address(ips: &str, rails: Vec<RailAddress>) -> Address {
        let (secret, ips) = (Secret([9; 16]), ips.split_whitespace().map(|ip| ip.parse().unwrap()));
        let plain = Address::new(secret.worker_id(), 0x1234_5678_9abd_0000);
        Address { secret: Some(secret), port: 777, ips: ips.collect(), rails, ..plain }
    }

    #[test]
    fn a_name_keeps_several_ways_in_of_each_kind() {
        let many = "10.0.0.1 10.0.1.1 10.0.2.1 10.0.3.1 10.0.4.1 10.0.5.1 10.0.6.1 10.0.7.1";
        let infiniband = Vec::from_iter((1..9).map(|lid| rail("fe80::1:2", lid)));
        for (ips, rails, kept) in [
            (many, Vec::new(), (7, 0)),
            (many, vec![rail("10.9.0.1", 0); 8], (2, 3)),
            (many, infiniband.clone(), (3, 3)),
            ("", infiniband, (0, 6)),
            ("fd00::1", vec![rail("fd01::1", 0)], (1, 1)),
            ("10.0.0.1", vec![rail("fec0::1", 4)], (1, 1)),
        ] {
            let whole = address(ips, rails);
            let brief = Address::from_name(&whole.to_name()).unwrap();
            assert_eq!((brief.ips.len(), brief.rails.len()), kept);
            assert!(whole.ips.starts_with(&brief.ips) && brief.is_brief() == (kept.1 != 0));
            let rest = |it: &Address| (it.worker, it.host, it.secret, it.port);
            assert_eq!(rest(&brief), rest(&whole));
            for (ours, theirs) in whole.rails.chunks(1).zip(brief.rails.chunks(1)) {
                let path = pair(ours, theirs, true)[0];
                assert_eq!((path.lid, path.datagrams), (ours[0].lid, ours[0].datagrams));
                assert!(!path.global || path.to == ours[0].gids[0].address);
            }
        }
    }

    #[test]
    fn damage_is_noticed() {
        let name = address("10.0.0.1", Vec::new()).to_name();
        for bit in 0..8 * name.len() {
            let mut garbled = name;
            garbled[bit / 8] ^= 1 << (bit % 8);
            assert!(Address::from_name(&garbled).is_err());
        }
    }
}
