//! One peer number for each worker id, whichever side spoke first.

use rustc_hash::FxHashMap;

use crate::{address::Address, protocol::PeerId};

#[derive(Debug)]
pub(super) struct Directory {
    addresses: Vec<Address>,
    by_worker: FxHashMap<u64, PeerId>,
}

impl Directory {
    pub(super) fn new(own: &Address) -> Self {
        let mut directory = Self { addresses: Vec::new(), by_worker: FxHashMap::default() };
        directory.resolve(own);
        directory
    }

    pub(super) fn resolve(&mut self, address: &Address) -> PeerId {
        *self.by_worker.entry(address.worker).or_insert_with(|| {
            self.addresses.push(address.clone());
            PeerId(self.addresses.len() as u32 - 1)
        })
    }

    pub(super) fn address(&self, peer: PeerId) -> &Address {
        &self.addresses[peer.index()]
    }
}
