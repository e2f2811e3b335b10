//! Messages that wait for a receive. The oldest that it accepts wins.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::message::{Arrival, Pattern, PeerId, Region, Shape, Ticket};

/// A search looks at this many of the oldest messages before it turns to an index.
const GLANCE: usize = 8;
/// Each index slows every arrival, so only the newest few are kept.
const MAX_INDEXES: usize = 8;

/// Names a stored message. Numbers rise in order of arrival, and are never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Serial(u64);

#[derive(Debug)]
pub(super) enum Body {
    /// Shorter than the message while the rest is on its way. A synchronous send has a ticket.
    Bytes(Vec<u8>, Option<Ticket>),
    Offered(Region, Ticket),
}

#[derive(Debug)]
pub(super) struct Stored {
    pub(super) arrival: Arrival,
    pub(super) body: Body,
}

impl Stored {
    /// The send that waits for this message to be matched.
    fn waiting_send(&self) -> Option<(PeerId, Ticket)> {
        let ticket = match self.body {
            Body::Bytes(_, ack) => ack?,
            Body::Offered(_, ticket) => ticket,
        };
        Some((self.arrival.source, ticket))
    }
}

#[derive(Debug, Default)]
pub(super) struct Unexpected {
    queue: BTreeMap<Serial, Stored>,
    /// Taken out of matching, for a receive that names them.
    claimed: FxHashMap<Serial, Stored>,
    /// The queued messages that their senders may withdraw.
    withdrawable: FxHashMap<(PeerId, Ticket), Serial>,
    /// The queue, sorted by the pattern of one shape that accepts each message. Made on demand.
    indexes: Vec<(Shape, BTreeSet<(Pattern, Serial)>)>,
    next: Serial,
}

impl Unexpected {
    pub(super) fn push(&mut self, message: Stored) -> Serial {
        let serial = self.next;
        self.next.0 += 1;
        for (shape, index) in &mut self.indexes {
            index.insert((shape.pattern_for(&message.arrival), serial));
        }
        if let Some(send) = message.waiting_send() {
            self.withdrawable.insert(send, serial);
        }
        self.queue.insert(serial, message);
        serial
    }

    #[inline]
    pub(super) fn find(&mut self, pattern: &Pattern) -> Option<Serial> {
        if self.queue.is_empty() { None } else { self.search(pattern) }
    }

    fn search(&mut self, pattern: &Pattern) -> Option<Serial> {
        let oldest =
            self.queue.iter().take(GLANCE).find(|(_, message)| pattern.accepts(&message.arrival));
        if oldest.is_some() || self.queue.len() <= GLANCE {
            return oldest.map(|(&serial, _)| serial);
        }
        let &(found, serial) = self.index(pattern.shape()).range((*pattern, Serial(0))..).next()?;
        (found == *pattern).then_some(serial)
    }

    fn index(&mut self, shape: Shape) -> &BTreeSet<(Pattern, Serial)> {
        let at =
            self.indexes.iter().position(|(indexed, _)| *indexed == shape).unwrap_or_else(|| {
                let entries = self
                    .queue
                    .iter()
                    .map(|(&serial, message)| (shape.pattern_for(&message.arrival), serial));
                self.indexes.insert(0, (shape, entries.collect()));
                self.indexes.truncate(MAX_INDEXES);
                0
            });
        &self.indexes[at].1
    }

    pub(super) fn get_mut(&mut self, serial: Serial) -> Option<&mut Stored> {
        self.queue.get_mut(&serial).or_else(|| self.claimed.get_mut(&serial))
    }

    pub(super) fn take(&mut self, serial: Serial) -> Option<Stored> {
        let Some(message) = self.queue.remove(&serial) else { return self.claimed.remove(&serial) };
        if self.queue.is_empty() {
            self.indexes.clear();
        }
        for (shape, index) in &mut self.indexes {
            index.remove(&(shape.pattern_for(&message.arrival), serial));
        }
        if let Some(send) = message.waiting_send() {
            self.withdrawable.remove(&send);
        }
        Some(message)
    }

    pub(super) fn claim(&mut self, serial: Serial) {
        if let Some(message) = self.take(serial) {
            self.claimed.insert(serial, message);
        }
    }

    pub(super) fn withdraw(&mut self, source: PeerId, ticket: Ticket) -> Option<Stored> {
        let serial = *self.withdrawable.get(&(source, ticket))?;
        self.take(serial)
    }
}
