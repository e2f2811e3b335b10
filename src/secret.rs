//! Secrets of 128 bits, and proofs of knowing one that do not reveal it.

use std::io;

use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;

pub(crate) const LEN: usize = 16;

/// The first half of an HMAC-SHA-256.
pub(crate) type Proof = [u8; LEN];

#[derive(Clone, Copy, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("Secret(..)")]
pub(crate) struct Secret(pub(crate) [u8; LEN]);

/// What a proof is for, so that none can stand in for another.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    WorkerId,
    Hello,
    Welcome,
    Session,
    Datagram,
}

impl Secret {
    pub(crate) fn prove(&self, purpose: Purpose, parts: &[&[u8]]) -> Proof {
        let tag = self.mac(purpose, parts).finalize().into_bytes();
        std::array::from_fn(|at| tag[at])
    }

    /// It takes the same time however much of `proof` is right.
    pub(crate) fn verifies(&self, purpose: Purpose, parts: &[&[u8]], proof: &Proof) -> bool {
        self.mac(purpose, parts).verify_truncated_left(proof).is_ok()
    }

    /// The public id of the worker that has this secret. A short name need not hold both.
    pub(crate) fn worker_id(&self) -> u64 {
        u128::from_le_bytes(self.prove(Purpose::WorkerId, &[])) as u64
    }

    fn mac(&self, purpose: Purpose, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        parts.iter().fold(mac.chain_update([purpose as u8]), Mac::chain_update)
    }
}

/// From the kernel's generator.
pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}
