//! Sends that wait for room in a lane, in order. Any of them may be cancelled.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::message::{Label, OpId, Region};

/// A send that could not be finished at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outgoing {
    pub(crate) op: OpId,
    pub(crate) label: Label,
    pub(crate) len: usize,
    pub(crate) region: Region,
    /// Finish only once a receive has matched it.
    pub(crate) synchronous: bool,
    /// Finish only once the receiver has said that it has every byte.
    pub(crate) confirmed: bool,
}

/// A plain queue, until a cancel moves its sends to where they can be found without a search.
#[derive(Debug, Default)]
pub(super) struct Queued {
    /// All are older than those in `plain`.
    indexed: BTreeMap<u64, Outgoing>,
    places: FxHashMap<OpId, u64>,
    plain: VecDeque<Outgoing>,
}

impl Queued {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.plain.is_empty() && self.indexed.is_empty()
    }

    #[inline]
    pub(super) fn push_back(&mut self, send: Outgoing) {
        self.plain.push_back(send);
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&Outgoing> {
        self.indexed.first_key_value().map(|(_, send)| send).or(self.plain.front())
    }

    #[inline]
    pub(super) fn pop_front(&mut self) {
        match self.indexed.pop_first() {
            Some((_, send)) => _ = self.places.remove(&send.op),
            None => _ = self.plain.pop_front(),
        }
    }

    /// The send that has just been pushed.
    pub(super) fn back_mut(&mut self) -> Option<&mut Outgoing> {
        self.plain.back_mut()
    }

    pub(super) fn remove(&mut self, op: OpId) -> Option<Outgoing> {
        let next = self.indexed.last_key_value().map_or(0, |(last, _)| last + 1);
        for (place, send) in (next..).zip(self.plain.drain(..)) {
            self.places.insert(send.op, place);
            self.indexed.insert(place, send);
        }
        self.indexed.remove(&self.places.remove(&op)?)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Outgoing> {
        self.indexed.values().chain(&self.plain)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Outgoing> {
        self.indexed.values_mut().chain(&mut self.plain)
    }

    pub(super) fn into_ops(self) -> impl Iterator<Item = OpId> {
        self.indexed.into_values().chain(self.plain).map(|send| send.op)
    }
}
