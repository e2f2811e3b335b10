//! How one worker is named to another.

#[cfg(any(feature = "libfabric", test))]
mod name;

use std::net::IpAddr;

use crate::{
    codec::{as_hex, checksummed, take, verified},
    error::{Error, Result},
    rdma::rail::{MOST_RAILS, RailAddress},
    secret::Secret,
};

const MAGIC: &[u8; 2] = b"nw";
const VERSION: u8 = 2;
pub(crate) const MOST_IPS: usize = 8;

/// Names a worker for as long as it lives. Pass it to a peer by any means, as bytes or as text.
///
/// It holds the worker's secret, so whoever has it can connect from any machine, and is trusted.
/// `Debug` shows no part of that.
#[derive(Clone, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("Address(worker {worker:016x})")]
pub struct Address {
    /// Random, and public.
    pub(crate) worker: u64,
    /// The same for all workers under one kernel, or [`NO_HOST`](Self::NO_HOST). Its lowest 16 bits are zero.
    pub(crate) host: u64,
    /// `None` in an address that came from its worker over a connection.
    pub(crate) secret: Option<Secret>,
    /// The TCP port, which is the same at each of `ips`.
    pub(crate) port: u16,
    /// The best first. None if the worker has no TCP lane.
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) rails: Vec<RailAddress>,
}

impl Address {
    /// The host of a worker that counts as remote for every other.
    pub(crate) const NO_HOST: u64 = 0;

    /// The address of a worker that only shared memory reaches.
    pub(crate) fn new(worker: u64, host: u64) -> Self {
        Self { worker, host, secret: None, port: 0, ips: Vec::new(), rails: Vec::new() }
    }

    /// Whether the two workers are to try shared memory first.
    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        self.host == other.host && self.host != Self::NO_HOST
    }

    /// What may cross the wire.
    pub(crate) fn public(&self) -> Self {
        Self { secret: None, ..self.clone() }
    }

    /// Whether it came from a short name, whose rails serve only to ask for the whole address.
    pub(crate) fn is_brief(&self) -> bool {
        self.rails.first().is_some_and(|rail| rail.farness == RailAddress::BRIEF)
    }

    /// The address as opaque bytes. Their number differs between workers, and is at most 1,000.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut fields = [self.worker, self.host].map(u64::to_le_bytes).concat();
        fields.extend(self.port.to_le_bytes());
        fields.extend([self.secret.is_some().into(), self.ips.len() as u8]);
        fields.extend(self.secret.iter().flat_map(|secret| secret.0));
        self.ips.iter().for_each(|&ip| write_ip(ip, &mut fields));
        self.rails.iter().for_each(|rail| rail.write(&mut fields));
        checksummed(&[MAGIC, &[VERSION], &fields])
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bad = |why: &str| Error::Address(why.into());
        let body = verified(bytes, MAGIC).ok_or_else(|| {
            bad("it is cut short or garbled; pass on all that `Worker::address` gave")
        })?;
        (body.strip_prefix(&[VERSION]).and_then(Self::read))
            .ok_or_else(|| bad("it is from another version of nearwire; use one for the whole job"))
    }

    fn read(mut fields: &[u8]) -> Option<Self> {
        let fields = &mut fields;
        let mut word = || take(fields).map(u64::from_le_bytes);
        let mut address = Self::new(word()?, word()?);
        address.port = u16::from_le_bytes(take(fields)?);
        let [has_secret @ 0..=1, ips] = take(fields)? else { return None };
        if has_secret == 1 {
            address.secret = Some(Secret(take(fields)?));
        }
        for _ in 0..usize::from(ips).min(MOST_IPS) {
            address.ips.push(read_ip(fields)?);
        }
        while !fields.is_empty() && address.rails.len() < MOST_RAILS {
            address.rails.push(RailAddress::read(fields)?);
        }
        fields.is_empty().then_some(address)
    }
}

as_hex!(Address, Error::Address, "address");

fn write_ip(ip: IpAddr, bytes: &mut Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
        IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
    }
}

fn read_ip(bytes: &mut &[u8]) -> Option<IpAddr> {
    match take(bytes)? {
        [4] => take::<4>(bytes).map(IpAddr::from),
        [6] => take::<16>(bytes).map(IpAddr::from),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{codec::damaged, rdma::rail::Gid};

    const GOLDEN: &str = include_str!("../../tests/golden/address-v2.txt");

    fn example() -> Address {
        let gids = vec![Gid { address: "::ffff:10.77.0.1".parse().unwrap(), prefix: 120 }];
        let rail = RailAddress {
            gids,
            lid: 0,
            datagrams: 17,
            mtu: 5,
            reads: 16,
            farness: 1,
            global: false,
        };
        Address {
            secret: Some(Secret([0xa7; 16])),
            port: 40_001,
            ips: ["10.1.2.3", "fd00::9"].map(|ip| ip.parse().unwrap()).into(),
            rails: vec![rail],
            ..Address::new(0x0123_4567_89ab_cdef, 0xfeed_f00d_0000)
        }
    }

    #[test]
    fn version_two_still_reads_and_writes_the_same_and_damage_is_noticed() {
        let address = example();
        assert_eq!(address.to_string(), GOLDEN.trim());
        assert_eq!(format!(" {}\r\n", GOLDEN.to_uppercase()).parse::<Address>().unwrap(), address);
        assert!(damaged(&address.to_bytes()).all(|bytes| Address::from_bytes(&bytes).is_err()));
    }

    #[test]
    fn version_one_is_refused_with_the_reason() {
        let error = include_str!("../../tests/golden/address-v1.txt").parse::<Address>();
        assert!(error.unwrap_err().to_string().contains("another version"));
    }

    #[test]
    fn neither_debug_nor_the_public_form_has_the_secret() {
        let address = example();
        assert!(address.to_string().contains("a7a7"));
        for text in [format!("{address:?} {:?}", address.secret), address.public().to_string()] {
            assert!(!text.contains("a7a7") && !text.contains("167"), "{text}");
        }
    }
}
