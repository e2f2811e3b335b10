//! The numbers of a worker's peers.
//!
//! A peer is one connection to another worker. Each side tells the other its number for it, so a worker that has
//! closed an endpoint and connects again is a new peer, and a repeated call is not.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::FxHashMap;

use crate::{address::Address, protocol::PeerId};

#[derive(Debug)]
pub(crate) struct Roster {
    /// By index. The worker itself comes first.
    entries: Vec<Option<Entry>>,
    /// The newest peer that is known by each worker's address. Those of listeners are not among them.
    by_worker: FxHashMap<u64, PeerId>,
    /// The next numbers of the free places, oldest first.
    free: VecDeque<PeerId>,
}

#[derive(Debug)]
struct Entry {
    id: PeerId,
    /// The ranks of a simulation share them.
    address: Arc<Address>,
    /// The peer's number for us, once it has said.
    their_number: Option<PeerId>,
    /// The user has closed it, so its address now stands for a new connection.
    is_closed: bool,
    has_ended: bool,
}

impl Roster {
    pub(crate) fn new(own: Address) -> Self {
        Self::of([Arc::new(own)])
    }

    /// The worker's own address, and those of its first peers.
    pub(crate) fn of(addresses: impl IntoIterator<Item = Arc<Address>>) -> Self {
        let (entries, by_worker, free) = Default::default();
        let mut roster = Self { entries, by_worker, free };
        addresses.into_iter().for_each(|address| _ = roster.add_findable(address));
        roster
    }

    pub(crate) fn own(&self) -> &Address {
        self.address(PeerId::OWN)
    }

    pub(crate) fn own_mut(&mut self) -> &mut Address {
        Arc::make_mut(&mut self.entry_mut(PeerId::OWN).address)
    }

    pub(crate) fn address(&self, peer: PeerId) -> &Address {
        &self.entry(peer).expect("the peer has a number").address
    }

    pub(crate) fn knows(&self, peer: PeerId) -> bool {
        self.entry(peer).is_some()
    }

    pub(crate) fn their_number(&self, peer: PeerId) -> Option<PeerId> {
        self.entry(peer)?.their_number
    }

    /// The newest peer that is known by this worker's address.
    pub(crate) fn find(&self, worker: u64) -> Option<PeerId> {
        self.by_worker.get(&worker).copied()
    }

    /// The peer at `address`, which need not exist. `None` if there is no number left for it.
    pub(crate) fn resolve(&mut self, address: &Address) -> Option<PeerId> {
        let Some(peer) = self.find(address.worker).filter(|&it| !self.entry_mut(it).is_closed)
        else {
            return self.add_findable(address.clone().into());
        };
        // One that has called us has not told us its secret.
        let known = &mut self.entry_mut(peer).address;
        if known.secret.is_none() && address.secret.is_some() && !address.is_brief() {
            *known = address.clone().into();
        }
        Some(peer)
    }

    /// The peer that has called from `address`, and has this `number` for us.
    pub(crate) fn answer(&mut self, address: &Address, number: PeerId) -> Option<PeerId> {
        let is_same =
            |entry: &Entry| entry.their_number.map_or(!entry.is_closed, |it| it == number);
        let known = self.find(address.worker).filter(|&it| self.entry(it).is_some_and(is_same));
        let peer = known.or_else(|| self.add_findable(address.clone().into()))?;
        self.note_number(peer, number);
        Some(peer)
    }

    /// A peer that no address stands for.
    pub(crate) fn add(&mut self, address: Arc<Address>) -> Option<PeerId> {
        let id = self.free.pop_front().or_else(|| PeerId::first_at(self.entries.len()))?;
        self.entries.resize_with(self.entries.len().max(id.index() + 1), || None);
        let entry = Entry { id, address, their_number: None, is_closed: false, has_ended: false };
        self.entries[id.index()] = Some(entry);
        Some(id)
    }

    pub(crate) fn note_number(&mut self, peer: PeerId, number: PeerId) {
        self.entry_mut(peer).their_number = Some(number);
    }

    /// Takes what a peer has said of itself, which may be more than we were given.
    pub(crate) fn complete(&mut self, peer: PeerId, whole: &Address) {
        let known = &mut self.entry_mut(peer).address;
        *known = Address { secret: known.secret, ..whole.clone() }.into();
    }

    /// Whether we have left the peer.
    pub(crate) fn has_ended(&self, peer: PeerId) -> bool {
        self.entry(peer).is_none_or(|entry| entry.has_ended)
    }

    pub(crate) fn end(&mut self, peer: PeerId) {
        self.entry_mut(peer).has_ended = true;
    }

    pub(crate) fn close(&mut self, peer: PeerId) {
        self.entry_mut(peer).is_closed = true;
    }

    /// Whether the next peer would need a new place.
    pub(crate) fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    pub(crate) fn places(&self) -> usize {
        self.entries.len()
    }

    /// Frees a peer's place. The next to have it gets another number.
    pub(crate) fn release(&mut self, peer: PeerId) {
        let worker = self.address(peer).worker;
        if self.find(worker) == Some(peer) {
            self.by_worker.remove(&worker);
        }
        self.entries[peer.index()] = None;
        self.free.extend(peer.successor());
    }

    fn add_findable(&mut self, address: Arc<Address>) -> Option<PeerId> {
        let worker = address.worker;
        self.add(address).inspect(|&peer| _ = self.by_worker.insert(worker, peer))
    }

    fn entry(&self, peer: PeerId) -> Option<&Entry> {
        self.entries.get(peer.index())?.as_ref().filter(|entry| entry.id == peer)
    }

    fn entry_mut(&mut self, peer: PeerId) -> &mut Entry {
        self.entries[peer.index()].as_mut().expect("the peer has a number")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_call_is_the_same_peer_and_a_new_connection_is_not() {
        let (mut roster, other) = (Roster::new(Address::new(1, 0)), Address::new(2, 0));
        let first = roster.resolve(&other);
        assert_eq!(
            [roster.answer(&other, PeerId(7)), roster.answer(&other, PeerId(7))],
            [first; 2]
        );
        let second = roster.answer(&other, PeerId(8));
        assert!(second != first && roster.resolve(&other) == second);
        roster.close(second.unwrap());
        assert_eq!(roster.answer(&other, PeerId(8)), second);
        assert_ne!(roster.resolve(&other), second);
    }

    #[test]
    fn no_number_is_used_twice() {
        let (mut roster, mut seen) =
            (Roster::new(Address::new(1, 0)), rustc_hash::FxHashSet::default());
        for worker in 2..10_000 {
            let peer = roster.resolve(&Address::new(worker, 0)).unwrap();
            assert!(seen.insert(peer));
            roster.release(peer);
            assert!(!roster.knows(peer));
        }
        assert_eq!((roster.places(), roster.by_worker.len()), (4, 1));
    }
}
