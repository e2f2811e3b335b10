//! Messages that wait for a receive. The oldest that it accepts wins.
//!
//! A short one waits among the `recent`, until a search or a later message makes it join the linked list.
//! An index is made only when a search would have to walk far, and lasts until the list is empty.

use rustc_hash::FxHashMap;

use super::{
    index::{Index, LONGEST_WALK},
    message::{Arrival, Label, Pattern, PeerId, Shape, Ticket},
    recent::Recent,
    stored::{Content, Returned},
    wire::SHORT_PAYLOAD,
};

/// Each index slows every arrival, so only the newest few are kept.
const MAX_INDEXES: usize = 8;
/// Making an index costs about as much as this many walks through the list.
const WALKS_PER_INDEX: usize = 16;
/// More slots than this are given back to the allocator once all are free.
const KEPT_SLOTS: usize = 4096;
/// They are also given back once fewer than one in this many is in use.
const SPARSE: usize = 16;
/// The end of a list.
const END: u32 = u32::MAX;
/// In place of `older`, for a message that is in no list.
const CLAIMED: u32 = u32::MAX - 1;

/// Names a stored message: its slot in the lower half, and the slot's stamp in the upper. Unless the message is
/// claimed, the name may go stale at the next search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Serial(pub(crate) u64);

#[derive(Debug)]
pub(super) struct Slot {
    older: u32,
    /// For a free slot, the next free one.
    newer: u32,
    /// Odd while it holds a message, and zero while it is free.
    stamp: u32,
    source: PeerId,
    label: Label,
    pub(super) content: Content,
}

// With the allocator's own 23 at most, a waiting message costs under 96 bytes besides its payload.
const _: () = assert!(size_of::<Slot>() == 72);

impl Slot {
    #[inline(always)]
    pub(super) fn arrival(&self) -> Arrival {
        self.content.arrival(self.source, self.label)
    }

    #[inline(always)]
    fn header(&self) -> Arrival {
        Arrival { source: self.source, label: self.label, len: 0 }
    }
}

#[derive(Debug)]
pub(super) struct Unexpected {
    /// All are newer than the listed ones.
    pub(super) recent: Recent,
    slots: Vec<Slot>,
    oldest: u32,
    newest: u32,
    free: u32,
    used: usize,
    claimed: usize,
    last_stamp: u32,
    indexes: Option<Box<Indexes>>,
}

#[derive(Debug, Default)]
struct Indexes {
    /// Each holds every listed message, under the pattern of its shape that accepts the message.
    by_shape: Vec<(Shape, Index)>,
    /// Searches that have walked the list for want of an index, since one was last replaced.
    walks: usize,
    /// The listed messages that their senders may withdraw. It is made for the first withdrawal.
    by_ticket: Option<FxHashMap<(PeerId, Ticket), u32>>,
}

impl Default for Unexpected {
    fn default() -> Self {
        let (oldest, newest, free) = (END, END, END);
        let (recent, slots) = Default::default();
        let (used, claimed) = (0, 0);
        Self { recent, slots, oldest, newest, free, used, claimed, last_stamp: 1, indexes: None }
    }
}

impl Unexpected {
    /// Stores a whole message that wants no answer.
    #[inline(always)]
    pub(super) fn push_plain(&mut self, message: Arrival, bytes: &[u8]) {
        if !self.recent.push(message, bytes) {
            let Label { context, tag, data } = message.label;
            self.push_unqueued(message.source, (context, tag), data, bytes);
        }
    }

    /// The label comes in registers, so that the caller's loop need not keep it in memory.
    #[inline(never)]
    fn push_unqueued(
        &mut self,
        source: PeerId,
        (context, tag): (u64, u64),
        data: u64,
        bytes: &[u8],
    ) {
        let message = Arrival { source, label: Label { context, tag, data }, len: bytes.len() };
        if bytes.len() <= SHORT_PAYLOAD {
            self.recent.make_room();
        }
        if !self.recent.push(message, bytes) {
            self.push(message, false, Content::copy_of(bytes));
        }
    }

    /// Stores any message. No search finds one that is `claimed`.
    #[inline(always)]
    pub(super) fn push(&mut self, message: Arrival, claimed: bool, content: Content) -> Serial {
        while !claimed && !self.recent.is_empty() && self.list_recent().is_some() {}
        self.add(message, claimed, content)
    }

    /// Lists a returned message before all that have never been matched, and in order among its like.
    pub(super) fn push_returned(&mut self, message: Arrival, returned: Returned) {
        let is_earlier = |it: Returned| (it.order.wrapping_sub(returned.order) as i32) < 0;
        let earlier = list(&self.slots, self.oldest)
            .take_while(|(_, slot)| slot.content.returned().is_some_and(is_earlier));
        let older = earlier.last().map_or(END, |(at, _)| at);
        let at = self.add(message, true, Content::Returned(message.len, returned)).0 as u32;
        let slots = &mut self.slots;
        let before = slots.get_mut(older as usize).map_or(&mut self.oldest, |it| &mut it.newer);
        let newer = std::mem::replace(before, at);
        *slots.get_mut(newer as usize).map_or(&mut self.newest, |it| &mut it.older) = at;
        (slots[at as usize].older, slots[at as usize].newer) = (older, newer);
        // An index takes messages only at its end. The next long search makes another.
        (self.claimed, self.indexes) = (self.claimed - 1, None);
    }

    /// Moves the oldest recent message to the list.
    fn list_recent(&mut self) -> Option<(Serial, Arrival)> {
        let (message, content) =
            self.recent.front().map(|(it, bytes)| (it, Content::copy_of(bytes)))?;
        self.recent.pop();
        Some((self.add(message, false, content), message))
    }

    #[inline(always)]
    fn add(
        &mut self,
        Arrival { source, label, .. }: Arrival,
        claimed: bool,
        content: Content,
    ) -> Serial {
        let older = if claimed { CLAIMED } else { self.newest };
        self.last_stamp = self.last_stamp.wrapping_add(2);
        let slot = Slot { older, newer: END, stamp: self.last_stamp, source, label, content };
        let at = self.free.min(self.slots.len() as u32);
        match self.slots.get_mut(at as usize) {
            Some(free) => self.free = std::mem::replace(free, slot).newer,
            None => self.slots.push(slot),
        }
        self.used += 1;
        self.claimed += usize::from(claimed);
        if !claimed {
            *self.slots.get_mut(older as usize).map_or(&mut self.oldest, |it| &mut it.newer) = at;
            self.newest = at;
            self.indexes.iter_mut().for_each(|indexes| indexes.add(&self.slots, at));
        }
        serial(at, self.last_stamp)
    }

    #[inline(always)]
    pub(super) fn has_listed(&self) -> bool {
        self.oldest != END
    }

    #[inline(always)]
    pub(super) fn find(&mut self, pattern: &Pattern) -> Option<Serial> {
        match self.slots.get(self.oldest as usize) {
            Some(slot) if pattern.accepts(&slot.header()) && !self.is_sparse() => {
                Some(serial(self.oldest, slot.stamp))
            }
            None if self.recent.is_empty() => None,
            _ => self.find_stored(*pattern),
        }
    }

    #[inline(always)]
    fn is_sparse(&self) -> bool {
        self.slots.len() > KEPT_SLOTS.max(SPARSE * self.used) && self.claimed == 0
    }

    #[inline(never)]
    fn find_stored(&mut self, pattern: Pattern) -> Option<Serial> {
        if self.is_sparse() {
            self.compact();
        }
        if let Some(at) = self.search(pattern) {
            return Some(serial(at, self.slots[at as usize].stamp));
        }
        let mut recent = std::iter::from_fn(|| self.list_recent());
        recent.find(|(_, message)| pattern.accepts(message)).map(|(serial, _)| serial)
    }

    /// Moves the list to new slots, so that a few stragglers do not keep the memory of a flood.
    #[cold]
    fn compact(&mut self) {
        let (mut old, mut next) = (std::mem::take(&mut self.slots), self.oldest);
        (self.oldest, self.newest, self.free, self.used, self.indexes) = (END, END, END, 0, None);
        while let Some(slot) = old.get_mut(next as usize) {
            next = slot.newer;
            self.add(slot.header(), false, std::mem::replace(&mut slot.content, Content::EMPTY));
        }
    }

    #[inline(always)]
    pub(super) fn get(&mut self, Serial(serial): Serial) -> Option<&mut Slot> {
        let stamp = (serial >> 32) as u32 | 1;
        self.slots.get_mut(serial as u32 as usize).filter(|slot| slot.stamp == stamp)
    }

    pub(super) fn take(&mut self, serial: Serial) -> Option<(Arrival, Content)> {
        self.claim(serial)?;
        let slot = &mut self.slots[serial.0 as u32 as usize];
        let message = (slot.arrival(), std::mem::replace(&mut slot.content, Content::EMPTY));
        self.remove(serial);
        Some(message)
    }

    /// The same for a caller that has read the message where it lies.
    #[inline(always)]
    pub(super) fn remove(&mut self, serial: Serial) {
        let Some(()) = self.claim(serial) else { return };
        let (at, slot) = (serial.0 as u32, &mut self.slots[serial.0 as u32 as usize]);
        (slot.stamp, slot.newer) = (0, std::mem::replace(&mut self.free, at));
        slot.content = Content::EMPTY;
        (self.used, self.claimed) = (self.used - 1, self.claimed - 1);
        if self.slots.len() > KEPT_SLOTS && self.used == 0 {
            (self.slots, self.free) = (Vec::new(), END);
        }
    }

    /// Takes a message out of the list, unless that has been done. `None` if there is no such message.
    #[inline(always)]
    pub(super) fn claim(&mut self, serial: Serial) -> Option<()> {
        let slot = self.get(serial)?;
        let (older, newer) = (std::mem::replace(&mut slot.older, CLAIMED), slot.newer);
        if older != CLAIMED {
            self.claimed += 1;
            let slots = &mut self.slots;
            *slots.get_mut(older as usize).map_or(&mut self.oldest, |it| &mut it.newer) = newer;
            *slots.get_mut(newer as usize).map_or(&mut self.newest, |it| &mut it.older) = older;
            if self.indexes.is_some() {
                self.unindex(serial.0 as u32);
            }
        }
        Some(())
    }

    /// The listed message that this send waits on.
    pub(super) fn find_send(&mut self, source: PeerId, ticket: Ticket) -> Option<Serial> {
        let by_ticket = self.indexes.get_or_insert_default().by_ticket.get_or_insert_with(|| {
            let listed = list(&self.slots, self.oldest);
            listed.filter_map(|(at, it)| Some(((it.source, it.content.ticket()?), at))).collect()
        });
        by_ticket.get(&(source, ticket)).map(|&at| serial(at, self.slots[at as usize].stamp))
    }

    /// The messages that no receive has matched or claimed, oldest first.
    pub(super) fn unmatched(&self) -> impl Iterator<Item = Arrival> {
        list(&self.slots, self.oldest).map(|(_, slot)| slot.arrival()).chain(self.recent.iter())
    }

    pub(super) fn listed_from(&mut self, source: PeerId) -> Vec<Serial> {
        while self.list_recent().is_some() {}
        let listed = list(&self.slots, self.oldest).filter(|(_, slot)| slot.source == source);
        listed.map(|(at, slot)| serial(at, slot.stamp)).collect()
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = PeerId> {
        let slots = self.slots.iter().filter(|slot| slot.stamp != 0).map(|slot| slot.source);
        slots.chain(self.recent.iter().map(|message| message.source))
    }

    /// The eager ones, claimed or not, in no order.
    pub(super) fn eager(&self) -> impl Iterator<Item = Arrival> {
        let slots = self.slots.iter().filter(|it| it.stamp != 0 && it.content.region().is_none());
        let slots = slots.filter(|it| it.content.returned().is_none());
        slots.map(Slot::arrival).chain(self.recent.iter())
    }

    #[inline(always)]
    fn search(&mut self, pattern: Pattern) -> Option<u32> {
        let (slots, shape) = (&self.slots, pattern.shape());
        let accepted = |(at, slot): (u32, &Slot)| pattern.accepts(&slot.header()).then_some(at);
        let mut rest = list(slots, self.oldest).peekable();
        let near_front = rest.by_ref().take(LONGEST_WALK).find_map(accepted);
        if near_front.is_some() || rest.peek().is_none() {
            return near_front;
        }
        let Indexes { by_shape, walks, .. } = &mut **self.indexes.get_or_insert_default();
        let pattern_of = |at: u32| shape.pattern_for(&slots[at as usize].header());
        let at = match by_shape.iter().position(|(indexed, _)| *indexed == shape) {
            Some(at) => at,
            None if by_shape.len() == MAX_INDEXES && *walks < WALKS_PER_INDEX => {
                *walks += 1;
                return rest.find_map(accepted);
            }
            None => {
                let mut index = Index::default();
                list(slots, self.oldest).for_each(|(at, _)| index.push(at, pattern_of));
                by_shape.insert(0, (shape, index));
                by_shape.truncate(MAX_INDEXES);
                *walks = 0;
                0
            }
        };
        by_shape[at].1.oldest(pattern, pattern_of)
    }

    #[inline(never)]
    fn unindex(&mut self, at: u32) {
        self.indexes.take_if(|_| self.oldest == END);
        let (Some(indexes), slot) = (&mut self.indexes, &self.slots[at as usize]) else { return };
        for (shape, index) in &mut indexes.by_shape {
            index.remove(at, shape.pattern_for(&slot.header()));
        }
        if let (Some(by_ticket), Some(ticket)) = (&mut indexes.by_ticket, slot.content.ticket()) {
            by_ticket.remove(&(slot.source, ticket));
        }
    }
}

impl Indexes {
    fn add(&mut self, slots: &[Slot], at: u32) {
        for (shape, index) in &mut self.by_shape {
            index.push(at, |at| shape.pattern_for(&slots[at as usize].header()));
        }
        let slot = &slots[at as usize];
        if let (Some(by_ticket), Some(ticket)) = (&mut self.by_ticket, slot.content.ticket()) {
            by_ticket.insert((slot.source, ticket), at);
        }
    }
}

#[inline(always)]
fn serial(slot: u32, stamp: u32) -> Serial {
    Serial(u64::from(stamp) << 32 | u64::from(slot))
}

fn list(slots: &[Slot], first: u32) -> impl Iterator<Item = (u32, &Slot)> {
    let entry = |at: u32| Some((at, slots.get(at as usize)?));
    std::iter::successors(entry(first), move |(_, slot)| entry(slot.newer))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(messages: usize) -> (Unexpected, Vec<Serial>) {
        let mut unexpected = Unexpected::default();
        let serials = Vec::from_iter((0..messages as u64).map(|tag| {
            let label = Label { tag, ..Label::default() };
            unexpected.push(Arrival { source: PeerId::OWN, label, len: 0 }, false, Content::EMPTY)
        }));
        (unexpected, serials)
    }

    /// Finds the message with this tag by the `nth` shape, and says whether that has an index.
    fn is_indexed(unexpected: &mut Unexpected, tag: usize, nth: usize) -> bool {
        let mask = u64::MAX >> nth;
        let pattern = Pattern { tag: tag as u64, mask, ..Pattern::default() };
        let found = unexpected.find(&pattern).unwrap();
        assert_eq!(unexpected.get(found).unwrap().label.tag, tag as u64);
        let mut shapes = unexpected.indexes.iter().flat_map(|indexes| &indexes.by_shape);
        shapes.any(|(shape, _)| *shape == pattern.shape())
    }

    #[test]
    fn a_backlog_of_any_depth_keeps_its_order_and_only_a_deep_one_is_listed() {
        for (depth, is_deep) in [(1, false), (700, false), (5000, true)] {
            let (mut unexpected, mut was_listed) = (Unexpected::default(), false);
            for tag in 0..20_000 {
                let label = Label { tag, ..Label::default() };
                unexpected.push_plain(Arrival { source: PeerId::OWN, label, len: 0 }, &[]);
                let Some(oldest) = tag.checked_sub(depth) else { continue };
                let message = unexpected.unmatched().next().unwrap();
                assert_eq!(message.label.tag, oldest);
                was_listed |= unexpected.has_listed();
                match unexpected.has_listed().then(|| unexpected.find(&Pattern::default())) {
                    Some(serial) => {
                        assert_eq!(unexpected.take(serial.unwrap()).unwrap().0, message)
                    }
                    None => unexpected.recent.pop(),
                }
            }
            assert_eq!(was_listed, is_deep);
        }
    }

    #[test]
    fn only_a_long_search_makes_an_index() {
        let (mut unexpected, _) = holding(99);
        assert!(!is_indexed(&mut unexpected, LONGEST_WALK - 1, 0));
        assert!(is_indexed(&mut unexpected, LONGEST_WALK, 0));
    }

    #[test]
    fn one_shape_too_many_does_not_make_an_index_for_every_search() {
        let (mut unexpected, _) = holding(99);
        assert!((0..MAX_INDEXES).all(|nth| is_indexed(&mut unexpected, 50, nth)));
        for nth in [MAX_INDEXES, 0] {
            let walks = (0..99).take_while(|_| !is_indexed(&mut unexpected, 50, nth)).count();
            let indexes = unexpected.indexes.as_ref().unwrap().by_shape.len();
            assert_eq!((walks, indexes), (WALKS_PER_INDEX, MAX_INDEXES));
        }
    }

    #[test]
    fn stragglers_keep_their_order_and_not_the_memory_of_a_long_list() {
        let (mut unexpected, serials) = holding(2 * KEPT_SLOTS);
        for (_, &serial) in serials.iter().enumerate().filter(|(at, _)| at % 1000 != 999) {
            unexpected.take(serial).unwrap();
        }
        for tag in (999..2 * KEPT_SLOTS as u64).step_by(1000) {
            let oldest = unexpected.find(&Pattern::default()).unwrap();
            assert!(unexpected.slots.capacity() < 100);
            assert_eq!(unexpected.take(oldest).unwrap().0.label.tag, tag);
        }
        assert!(!unexpected.has_listed());
    }

    #[test]
    fn a_long_list_gives_its_memory_back_and_its_old_names_stay_stale() {
        let (mut unexpected, serials) = holding(KEPT_SLOTS + 1);
        let (last, rest) = serials.split_last().unwrap();
        assert!(rest.iter().all(|&serial| unexpected.take(serial).is_some()));
        let (message, _) = unexpected.take(*last).unwrap();
        assert_eq!(unexpected.slots.capacity(), 0);
        unexpected.push(message, false, Content::EMPTY);
        assert!(serials.iter().all(|&serial| unexpected.get(serial).is_none()));
    }
}
