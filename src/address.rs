//! How one worker is named to another.

use std::{fmt, str::FromStr};

use crate::error::{Error, Result};

const MAGIC: &[u8; 2] = b"nw";
const VERSION: u8 = 1;

/// Names a worker for as long as it lives. Pass it to a peer by any means, as bytes or as text.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    /// Random.
    pub(crate) worker: u64,
    /// The same for all workers under one kernel.
    pub(crate) host: u32,
}

impl Address {
    /// The address as opaque bytes. Their number may differ between workers and releases.
    pub fn to_bytes(&self) -> Vec<u8> {
        let body =
            [&MAGIC[..], &[VERSION], &self.worker.to_le_bytes(), &self.host.to_le_bytes()].concat();
        [&body[..], &crc32fast::hash(&body).to_le_bytes()].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bad = |why: &str| Error::Address(why.into());
        let intact = bytes
            .split_last_chunk()
            .filter(|(body, sum)| crc32fast::hash(body).to_le_bytes() == **sum);
        let body = intact.and_then(|(body, _)| body.strip_prefix(MAGIC));
        let body = body.ok_or_else(|| {
            bad("it is cut short or garbled; pass on all that `Worker::address` gave")
        })?;
        let fields = body.strip_prefix(&[VERSION]).and_then(|fields| {
            let (worker, host) = fields.split_first_chunk()?;
            Some(Self {
                worker: u64::from_le_bytes(*worker),
                host: u32::from_le_bytes(host.try_into().ok()?),
            })
        });
        fields
            .ok_or_else(|| bad("it is from another version of nearwire; use one for the whole job"))
    }
}

/// Hexadecimal, with nothing that a shell or a file would mangle.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.to_bytes()))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({self})")
    }
}

/// Takes either letter case, and ignores white space at the ends.
impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let not_hex = |error| {
            Error::Address(format!("{error}; pass on all the digits that the address printed"))
        };
        Self::from_bytes(&hex::decode(text.trim()).map_err(not_hex)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &str = include_str!("../tests/golden/address-v1.txt");

    #[test]
    fn version_one_still_reads_and_writes_the_same() {
        let address = Address { worker: 0x0123_4567_89ab_cdef, host: 0xfeed_f00d };
        assert_eq!(address.to_string(), GOLDEN.trim());
        assert_eq!(format!(" {}\r\n", GOLDEN.to_uppercase()).parse::<Address>().unwrap(), address);
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let bytes = GOLDEN.parse::<Address>().unwrap().to_bytes();
        for bit in 0..bytes.len() * 8 {
            let mut garbled = bytes.clone();
            garbled[bit / 8] ^= 1 << (bit % 8);
            assert!(Address::from_bytes(&garbled).is_err());
            assert!(Address::from_bytes(&bytes[..bit / 8]).is_err());
        }
    }
}
