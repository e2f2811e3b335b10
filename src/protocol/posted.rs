//! Receives that wait for a message. The oldest that accepts it wins.

use std::{collections::VecDeque, hash::BuildHasher};

use hashbrown::{HashTable, hash_table::Entry};
use rustc_hash::FxBuildHasher;

use super::message::{Arrival, OpId, Pattern, PeerId, Shape};

/// Cancelling searches the run, so it is kept short.
const LONGEST_RUN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receive {
    pub(crate) op: OpId,
    pub(crate) capacity: usize,
}

#[derive(Debug, Default)]
pub(super) struct Posted {
    /// The oldest receives, while they all have one pattern. A stream of like messages, or a
    /// blocking receive, never gets past this.
    run: VecDeque<Receive>,
    run_pattern: Pattern,
    later: Index,
}

impl Posted {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.run.is_empty() && self.later.is_empty()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, pattern: Pattern, receive: Receive) {
        let mut like = self.run_pattern == pattern;
        if !like && self.is_empty() {
            let (run, Pattern { source, context, tag, mask }) = (&mut self.run_pattern, pattern);
            (run.source, run.context, run.tag, run.mask, like) = (source, context, tag, mask, true);
        }
        if like && self.later.is_empty() && self.run.len() < LONGEST_RUN {
            self.run.push_back(receive);
        } else {
            self.later.push(pattern, receive);
        }
    }

    #[inline(always)]
    pub(super) fn take_match(&mut self, message: &Arrival) -> Option<Receive> {
        if self.run_pattern.accepts(message)
            && let Some(receive) = self.run.pop_front()
        {
            return Some(receive);
        }
        if self.later.is_empty() { None } else { self.later.take_match(message) }
    }

    /// The pattern of `op`, if it is the whole run and nothing is later.
    #[inline(always)]
    pub(super) fn sole(&self, op: OpId) -> Option<Pattern> {
        let alone = self.run.len() == 1 && self.later.is_empty();
        (alone && self.run[0].op == op).then_some(self.run_pattern)
    }

    #[inline(always)]
    pub(super) fn clear_run(&mut self) {
        self.run.clear();
    }

    /// False if `op` is not posted.
    pub(super) fn remove(&mut self, op: OpId) -> bool {
        match self.run.iter().position(|receive| receive.op == op) {
            Some(at) => self.run.remove(at).is_some(),
            None => self.later.remove(op).is_some(),
        }
    }

    /// Every posted receive with a `wanted` pattern, oldest first.
    pub(super) fn all(&self, wanted: impl Fn(&Pattern) -> bool) -> Vec<(Pattern, OpId)> {
        let nodes = (0..).map(OpId).zip(&self.later.nodes);
        let mut later: Vec<_> =
            nodes.filter(|(_, node)| node.age != 0 && wanted(&node.pattern)).collect();
        later.sort_unstable_by_key(|(_, node)| node.age);
        let run = self.run.iter().map(|receive| (self.run_pattern, receive.op));
        let run = run.filter(|(pattern, _)| wanted(pattern));
        run.chain(later.into_iter().map(|(op, node)| (node.pattern, op))).collect()
    }

    /// Removes the receives that only `source` could satisfy.
    pub(super) fn take_directed(&mut self, source: PeerId) -> Vec<OpId> {
        let directed = self.all(|pattern| pattern.source == Some(source)).into_iter();
        directed.filter_map(|(_, op)| self.remove(op).then_some(op)).collect()
    }
}

/// One cache line, and the only one that a match misses when there are very many.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
struct Node {
    pattern: Pattern,
    capacity: usize,
    /// Zero once it is no longer posted.
    age: u64,
    /// Neighbours in a circle of the receives with the same pattern.
    older: OpId,
    newer: OpId,
}

/// A queue of receives for each pattern, linked through a table by operation.
#[derive(Debug, Default)]
struct Index {
    nodes: Vec<Node>,
    /// The oldest receive of each pattern. The pattern is in its node, which keeps this small.
    oldest: HashTable<OpId>,
    /// The shapes in use, each with its number of receives.
    shapes: Vec<(Shape, usize)>,
    last_age: u64,
}

impl Index {
    #[inline]
    fn is_empty(&self) -> bool {
        self.shapes.is_empty()
    }

    fn push(&mut self, pattern: Pattern, Receive { op, capacity }: Receive) {
        self.last_age += 1;
        let mut node = Node { pattern, capacity, age: self.last_age, older: op, newer: op };
        let nodes = &mut self.nodes;
        if nodes.len() <= op.index() {
            nodes.resize(op.index() + 1, Node { age: 0, ..node });
        }
        let pattern_of = |op: &OpId| &nodes[op.index()].pattern;
        match self.oldest.entry(
            hash(&pattern),
            |op| *pattern_of(op) == pattern,
            |op| hash(pattern_of(op)),
        ) {
            Entry::Vacant(vacancy) => _ = vacancy.insert(op),
            Entry::Occupied(oldest) => {
                node.newer = *oldest.get();
                node.older = std::mem::replace(&mut nodes[node.newer.index()].older, op);
                nodes[node.older.index()].newer = op;
            }
        }
        nodes[op.index()] = node;
        match self.shapes.iter_mut().find(|(shape, _)| *shape == pattern.shape()) {
            Some((_, receives)) => *receives += 1,
            None => self.shapes.push((pattern.shape(), 1)),
        }
    }

    fn take_match(&mut self, message: &Arrival) -> Option<Receive> {
        let fronts = self.shapes.iter().filter_map(|(shape, _)| {
            let pattern = shape.pattern_for(message);
            self.oldest.find(hash(&pattern), |op| self.nodes[op.index()].pattern == pattern)
        });
        let op = *fronts.min_by_key(|op| self.nodes[op.index()].age)?;
        self.remove(op)
    }

    fn remove(&mut self, op: OpId) -> Option<Receive> {
        let node = self.nodes.get_mut(op.index()).filter(|node| node.age != 0)?;
        node.age = 0;
        let Node { pattern, capacity, older, newer, .. } = *node;
        self.nodes[older.index()].newer = newer;
        self.nodes[newer.index()].older = older;
        if let Ok(mut oldest) = self.oldest.find_entry(hash(&pattern), |&oldest| oldest == op) {
            if newer == op { _ = oldest.remove() } else { *oldest.get_mut() = newer }
        }
        self.shapes.retain_mut(|(shape, receives)| {
            *receives -= usize::from(*shape == pattern.shape());
            *receives != 0
        });
        Some(Receive { op, capacity })
    }
}

#[inline]
fn hash(pattern: &Pattern) -> u64 {
    FxBuildHasher.hash_one(pattern)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_receives_stay_out_of_the_index_until_the_run_is_full() {
        let mut posted = Posted::default();
        let pattern = Pattern { source: None, context: 0, tag: 0, mask: 0 };
        for op in (0..=LONGEST_RUN as u32).map(OpId) {
            assert!(posted.later.is_empty());
            posted.push(pattern, Receive { op, capacity: 0 });
        }
        assert_eq!(posted.run.len(), LONGEST_RUN);
        assert!((0..=LONGEST_RUN as u32).all(|op| posted.remove(OpId(op))));
        assert!(posted.is_empty(), "the next receive could not start a run");
    }

    #[test]
    fn any_receive_may_leave_its_circle_and_the_others_keep_their_order() {
        let pattern = Pattern::default();
        let message = Arrival { source: PeerId(1), label: Default::default(), len: 0 };
        let receive = |op: u32| Receive { op: OpId(op), capacity: 10 + op as usize };
        for gone in [3, 0, 5] {
            let mut index = Index::default();
            for op in [3, 0, 5] {
                index.push(pattern, receive(op));
            }
            assert_eq!(index.remove(OpId(gone)), Some(receive(gone)));
            assert_eq!([gone, 1, 6].map(|absent| index.remove(OpId(absent))), [None; 3]);
            index.push(pattern, receive(gone));
            for op in [3, 0, 5].into_iter().filter(|&op| op != gone).chain([gone]) {
                assert_eq!(index.take_match(&message), Some(receive(op)));
            }
            assert!(index.is_empty() && index.oldest.is_empty());
        }
    }

    /// With one hash for all, matching would still be right, but would search every pattern.
    #[test]
    fn neighbouring_tags_hash_apart() {
        let of = |tag| hash(&Pattern { tag, mask: u64::MAX, ..Pattern::default() });
        assert_eq!((0..100).map(of).collect::<std::collections::HashSet<_>>().len(), 100);
    }
}
