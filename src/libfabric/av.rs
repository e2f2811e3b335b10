//! Address vectors, and the names that go in them.

use std::collections::BTreeSet;

use super::abi::{Answer, Errno, FI_NAME_MAX, fi_addr_t};
use crate::Address;

/// MPICH has room for no more, and all the names of a provider must have one length.
pub(super) type Name = [u8; FI_NAME_MAX as usize];

/// Both `FI_AV_TABLE` and `FI_AV_MAP`: a name gets the lowest free index.
#[derive(Debug, Default)]
pub(super) struct AddressVector {
    addresses: Vec<Option<Address>>,
    free: BTreeSet<usize>,
}

impl AddressVector {
    pub(super) fn insert(&mut self, address: Address) -> fi_addr_t {
        let at = self.free.pop_first().unwrap_or(self.addresses.len());
        self.addresses.resize(self.addresses.len().max(at + 1), None);
        self.addresses[at] = Some(address);
        at as fi_addr_t
    }

    pub(super) fn get(&self, at: fi_addr_t) -> Answer<&Address> {
        self.addresses.get(at as usize).and_then(Option::as_ref).ok_or(Errno::INVALID)
    }

    pub(super) fn remove(&mut self, at: fi_addr_t) -> Answer {
        self.get(at)?;
        self.addresses[at as usize] = None;
        self.free.insert(at as usize);
        Ok(())
    }
}
