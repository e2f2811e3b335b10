//! Receives that wait for a message. The oldest that accepts it wins.

use std::collections::{VecDeque, hash_map::Entry};

use rustc_hash::FxHashMap;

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
        let nodes = self.later.nodes.iter().flatten();
        let mut later: Vec<_> = nodes.filter(|node| wanted(&node.pattern)).collect();
        later.sort_unstable_by_key(|node| node.age);
        let run = self.run.iter().map(|receive| (self.run_pattern, receive.op));
        let run = run.filter(|(pattern, _)| wanted(pattern));
        run.chain(later.into_iter().map(|node| (node.pattern, node.receive.op))).collect()
    }

    /// Removes the receives that only `source` could satisfy.
    pub(super) fn take_directed(&mut self, source: PeerId) -> Vec<OpId> {
        let directed = self.all(|pattern| pattern.source == Some(source)).into_iter();
        directed.filter_map(|(_, op)| self.remove(op).then_some(op)).collect()
    }
}

#[derive(Debug)]
struct Node {
    pattern: Pattern,
    receive: Receive,
    age: u64,
    /// Neighbours with the same pattern.
    older: Option<OpId>,
    newer: Option<OpId>,
}

#[derive(Debug)]
struct Queue {
    oldest: OpId,
    newest: OpId,
}

/// A queue of receives for each pattern, linked through a table by operation.
#[derive(Debug, Default)]
struct Index {
    nodes: Vec<Option<Node>>,
    queues: FxHashMap<Pattern, Queue>,
    /// The shapes in use, each with its number of queues.
    shapes: Vec<(Shape, usize)>,
    next_age: u64,
}

impl Index {
    #[inline]
    fn is_empty(&self) -> bool {
        self.shapes.is_empty()
    }

    fn push(&mut self, pattern: Pattern, receive: Receive) {
        let op = receive.op;
        let older = match self.queues.entry(pattern) {
            Entry::Occupied(mut queue) => Some(std::mem::replace(&mut queue.get_mut().newest, op)),
            Entry::Vacant(vacancy) => {
                vacancy.insert(Queue { oldest: op, newest: op });
                match self.shapes.iter_mut().find(|(shape, _)| *shape == pattern.shape()) {
                    Some((_, queues)) => *queues += 1,
                    None => self.shapes.push((pattern.shape(), 1)),
                }
                None
            }
        };
        if let Some(older) = self.node(older) {
            older.newer = Some(op);
        }
        if self.nodes.len() <= op.index() {
            self.nodes.resize_with(op.index() + 1, || None);
        }
        self.nodes[op.index()] =
            Some(Node { pattern, receive, age: self.next_age, older, newer: None });
        self.next_age += 1;
    }

    fn take_match(&mut self, message: &Arrival) -> Option<Receive> {
        let queues = self
            .shapes
            .iter()
            .filter_map(|(shape, _)| self.queues.get(&shape.pattern_for(message)));
        let fronts = queues.filter_map(|queue| self.nodes[queue.oldest.index()].as_ref());
        let op = fronts.min_by_key(|node| node.age)?.receive.op;
        self.remove(op)
    }

    fn remove(&mut self, op: OpId) -> Option<Receive> {
        let Node { pattern, receive, older, newer, .. } = self.nodes.get_mut(op.index())?.take()?;
        if let Some(node) = self.node(older) {
            node.newer = newer;
        }
        if let Some(node) = self.node(newer) {
            node.older = older;
        }
        match (older, newer) {
            (Some(_), Some(_)) => {}
            (None, Some(newer)) => self.queues.get_mut(&pattern)?.oldest = newer,
            (Some(older), None) => self.queues.get_mut(&pattern)?.newest = older,
            (None, None) => {
                self.queues.remove(&pattern);
                self.shapes.retain_mut(|(shape, queues)| {
                    *queues -= usize::from(*shape == pattern.shape());
                    *queues != 0
                });
            }
        }
        Some(receive)
    }

    fn node(&mut self, op: Option<OpId>) -> Option<&mut Node> {
        self.nodes[op?.index()].as_mut()
    }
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
}
