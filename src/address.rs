//! How one worker is named to another.

use crate::{
    codec::{as_hex, checksummed, take, verified},
    error::{Error, Result},
    rdma::rail::{MOST_RAILS, RailAddress},
};

const MAGIC: &[u8; 2] = b"nw";
const VERSION: u8 = 1;

/// Names a worker for as long as it lives. Pass it to a peer by any means, as bytes or as text.
#[derive(Clone, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("Address({self})")]
pub struct Address {
    /// Random.
    pub(crate) worker: u64,
    /// The same for all workers under one kernel, or [`NO_HOST`](Self::NO_HOST).
    pub(crate) host: u64,
    pub(crate) rails: Vec<RailAddress>,
}

impl Address {
    /// The host of a worker that counts as remote for every other.
    pub(crate) const NO_HOST: u64 = 0;

    /// The address of a worker that has no rails.
    pub(crate) fn new(worker: u64, host: u64) -> Self {
        Self { worker, host, rails: Vec::new() }
    }

    /// Whether the two workers are to talk through shared memory.
    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        self.host == other.host && self.host != Self::NO_HOST
    }

    /// The same worker in at most 51 bytes, for a host whose names have a fixed length. It keeps one
    /// GID of the first rail, where a remote peer asks for the rest before it calls.
    pub(crate) fn brief(&self) -> Self {
        let door = |rail: &RailAddress| RailAddress {
            gids: rail.gids[..1].into(),
            farness: RailAddress::BRIEF,
            ..*rail
        };
        Self { rails: self.rails.iter().take(1).map(door).collect(), ..*self }
    }

    pub(crate) fn is_brief(&self) -> bool {
        self.rails.first().is_some_and(|rail| rail.farness == RailAddress::BRIEF)
    }

    /// The address as opaque bytes. Their number differs between workers, and is at most 1,000.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut fields = [self.worker, self.host].map(u64::to_le_bytes).concat();
        self.rails.iter().for_each(|rail| rail.write(&mut fields));
        checksummed(&[MAGIC, &[VERSION], &fields])
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bad = |why: &str| Error::Address(why.into());
        let body = verified(bytes, MAGIC).ok_or_else(|| {
            bad("it is cut short or garbled; pass on all that `Worker::address` gave")
        })?;
        let fields = body.strip_prefix(&[VERSION]).and_then(|mut fields| {
            let mut word = || take(&mut fields).map(u64::from_le_bytes);
            let mut address = Self::new(word()?, word()?);
            while !fields.is_empty() && address.rails.len() < MOST_RAILS {
                address.rails.push(RailAddress::read(&mut fields)?);
            }
            fields.is_empty().then_some(address)
        });
        fields
            .ok_or_else(|| bad("it is from another version of nearwire; use one for the whole job"))
    }
}

as_hex!(Address, Error::Address, "address");

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{codec::damaged, rdma::rail::Gid};

    const GOLDEN: &str = include_str!("../tests/golden/address-v1.txt");

    #[test]
    fn version_one_still_reads_and_writes_the_same_and_damage_is_noticed() {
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
        let address =
            Address { worker: 0x0123_4567_89ab_cdef, host: 0xfeed_f00d, rails: vec![rail] };
        assert_eq!(address.to_string(), GOLDEN.trim());
        assert_eq!(format!(" {}\r\n", GOLDEN.to_uppercase()).parse::<Address>().unwrap(), address);
        assert!(damaged(&address.to_bytes()).all(|bytes| Address::from_bytes(&bytes).is_err()));
    }
}
