//! Receives that wait for a message. The oldest that accepts it wins.
//!
//! Traffic in order matches the front of a plain queue. Receives move to an index only when a search
//! would have to walk far.

use super::{
    index::{Index, LONGEST_WALK},
    message::{Arrival, Label, OpId, Pattern, PeerId, Shape},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receive {
    pub(crate) op: OpId,
    pub(crate) capacity: usize,
}

#[derive(Debug, Default)]
pub(super) struct Posted {
    /// From `front` on, the receives that are newer than the indexed ones. It is empty if there are none.
    queue: Vec<(Pattern, Receive)>,
    front: usize,
    /// By operation: the pattern, the capacity and the age, which is zero unless it is indexed.
    indexed: Vec<(Pattern, usize, u64)>,
    index: Index,
    /// The shapes in the index, each with its number of receives.
    shapes: Vec<(Shape, usize)>,
    last_age: u64,
}

/// Where a receive is.
#[derive(Clone, Copy)]
enum Place {
    /// So far behind the front.
    Queued(u32),
    Indexed(OpId),
}

impl Posted {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.shapes.is_empty()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, pattern: Pattern, receive: Receive) {
        if self.queue.len() == self.queue.capacity() {
            self.make_room();
        }
        self.queue.push((pattern, receive));
    }

    #[inline(always)]
    pub(super) fn has_match(&mut self, message: &Arrival) -> bool {
        !self.is_empty()
            && (self.front_match(message).is_some()
                || self.search(message.source, message.label.context, message.label.tag).is_some())
    }

    /// The receive that [`take_match`](Self::take_match) would give.
    pub(super) fn peek_match(&mut self, message: &Arrival) -> Option<OpId> {
        Some(match self.search(message.source, message.label.context, message.label.tag)? {
            Place::Queued(at) => self.queue[self.front + at as usize].1.op,
            Place::Indexed(op) => op,
        })
    }

    #[inline(always)]
    pub(super) fn take_match(&mut self, message: &Arrival) -> Option<Receive> {
        if let Some(receive) = self.front_match(message) {
            self.pop();
            return Some(receive);
        }
        (!self.is_empty()).then_some(())?;
        let place = self.search(message.source, message.label.context, message.label.tag)?;
        Some(self.take(place))
    }

    /// False if `op` is not posted.
    pub(super) fn remove(&mut self, op: OpId) -> bool {
        let queued = self.walk(|_, receive| receive.op == op);
        let is_indexed = self.indexed.get(op.index()).is_some_and(|(.., age)| *age != 0);
        queued.or(is_indexed.then_some(Place::Indexed(op))).map(|place| self.take(place)).is_some()
    }

    /// Every posted receive with a `wanted` pattern, oldest first.
    pub(super) fn all(&self, wanted: impl Fn(&Pattern) -> bool) -> Vec<(Pattern, OpId)> {
        let indexed = (0..).map(OpId).zip(&self.indexed).filter(|(_, (.., age))| *age != 0);
        let mut indexed = Vec::from_iter(indexed);
        indexed.sort_unstable_by_key(|(_, (.., age))| age);
        let indexed = indexed.into_iter().map(|(op, &(pattern, ..))| (pattern, op));
        let queued =
            self.queue[self.front..].iter().map(|&(pattern, receive)| (pattern, receive.op));
        indexed.chain(queued).filter(|(pattern, _)| wanted(pattern)).collect()
    }

    pub(super) fn any(&self, wanted: impl Fn(&Pattern) -> bool) -> bool {
        let mut indexed = self.indexed.iter().filter(|(.., age)| *age != 0);
        self.queue[self.front..].iter().any(|(pattern, _)| wanted(pattern))
            || (!self.shapes.is_empty() && indexed.any(|(pattern, ..)| wanted(pattern)))
    }

    /// Removes the receives that only `source` could satisfy.
    pub(super) fn take_directed(&mut self, source: PeerId) -> Vec<OpId> {
        let directed = self.all(|pattern| pattern.source == source.into()).into_iter();
        directed.filter_map(|(_, op)| self.remove(op).then_some(op)).collect()
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) {
        self.front += 1;
        if self.front == self.queue.len() {
            self.queue.clear();
            self.front = 0;
        }
    }

    #[cold]
    fn make_room(&mut self) {
        self.queue.drain(..std::mem::take(&mut self.front));
        self.queue.reserve(self.queue.len() + 64);
    }

    #[inline(always)]
    pub(super) fn front_match(&self, message: &Arrival) -> Option<Receive> {
        let (pattern, receive) = self.queue.get(self.front)?;
        (self.shapes.is_empty() && pattern.accepts(message)).then_some(*receive)
    }

    #[cold]
    fn search(&mut self, source: PeerId, context: u64, tag: u64) -> Option<Place> {
        let message = Arrival { source, label: Label { context, tag, data: 0 }, len: 0 };
        let age = self.last_age;
        let found = self.look_up(&message).or_else(|| self.walk(|it, _| it.accepts(&message)));
        found.or_else(|| (self.last_age != age).then(|| self.look_up(&message))?)
    }

    /// Finds the first `wanted` receive, if it is near the front. If it may lie further back, this
    /// moves the whole queue to the index instead.
    fn walk(&mut self, wanted: impl Fn(&Pattern, &Receive) -> bool) -> Option<Place> {
        let queue = &self.queue[self.front..];
        let at = queue.iter().take(LONGEST_WALK).position(|(it, receive)| wanted(it, receive));
        if at.is_none() && queue.len() > LONGEST_WALK {
            while let Some(&(pattern, receive)) = self.queue.get(self.front) {
                self.add_to_index(pattern, receive);
                self.pop();
            }
        }
        at.map(|at| Place::Queued(at as u32))
    }

    #[cold]
    fn take(&mut self, place: Place) -> Receive {
        let at = match place {
            Place::Queued(at) => self.front + at as usize,
            Place::Indexed(op) => return self.unindex(op),
        };
        let (_, receive) = self.queue[at];
        self.queue.copy_within(self.front..at, self.front + 1);
        self.pop();
        receive
    }

    fn add_to_index(&mut self, pattern: Pattern, Receive { op, capacity }: Receive) {
        self.last_age += 1;
        self.indexed.resize(self.indexed.len().max(op.index() + 1), Default::default());
        self.indexed[op.index()] = (pattern, capacity, self.last_age);
        self.index.push(op.0, |op| self.indexed[op as usize].0);
        match self.shapes.iter_mut().find(|(shape, _)| *shape == pattern.shape()) {
            Some((_, receives)) => *receives += 1,
            None => self.shapes.push((pattern.shape(), 1)),
        }
    }

    fn look_up(&mut self, message: &Arrival) -> Option<Place> {
        let fronts = self.shapes.iter().filter_map(|(shape, _)| {
            self.index.oldest(shape.pattern_for(message), |op| self.indexed[op as usize].0)
        });
        fronts.min_by_key(|&op| self.indexed[op as usize].2).map(|op| Place::Indexed(OpId(op)))
    }

    fn unindex(&mut self, op: OpId) -> Receive {
        let (pattern, capacity, _) = std::mem::take(&mut self.indexed[op.index()]);
        self.index.remove(op.0, pattern);
        self.shapes.retain_mut(|(shape, receives)| {
            *receives -= usize::from(*shape == pattern.shape());
            *receives != 0
        });
        Receive { op, capacity }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_search_makes_an_index_and_the_oldest_receive_wins_across_it() {
        let receive = |op| Receive { op: OpId(op), capacity: op as usize };
        let take = |posted: &mut Posted, tag| {
            let label = Label { tag, ..Label::default() };
            posted.take_match(&Arrival { source: PeerId(1), label, len: 0 })
        };
        let mut posted = Posted::default();
        for op in 0..100 {
            let pattern = Pattern { tag: op.into(), mask: u64::MAX, ..Pattern::default() };
            posted.push(pattern, receive(op));
        }
        for (op, indexed) in [(0, false), (LONGEST_WALK as u32, false), (50, true)] {
            assert_eq!(take(&mut posted, op.into()), Some(receive(op)));
            assert_eq!(!posted.shapes.is_empty(), indexed);
        }
        posted.push(Pattern::default(), receive(100));
        let found = [(); 3].map(|()| take(&mut posted, 70));
        assert_eq!(found, [Some(receive(70)), Some(receive(100)), None]);
        assert_eq!((0..200).filter(|&op| posted.remove(OpId(op))).count(), 96);
        assert!(posted.is_empty());
    }
}
