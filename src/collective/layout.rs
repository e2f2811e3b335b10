//! The ranks as hosts and sockets, and trees over them that enter each host and socket once.
//!
//! A *position* counts the ranks by host, then socket, then rank. So a host or a socket is a range of
//! positions, called a *cluster*.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::Address;

pub(super) const WIDEST_RADIX: usize = 8;
/// Enough for the widest radix, three levels and the most ranks.
const MOST_CHILDREN: usize = 80;

#[derive(Clone, Debug)]
pub(super) struct Layout {
    /// The rank at each position.
    pub(super) ranks: Vec<usize>,
    pub(super) positions: Vec<usize>,
    /// From the outside in, without those that have a single cluster. All ranks have the same first.
    levels: Vec<Level>,
    pub(super) spans_hosts: bool,
}

/// This rank's cluster and its siblings: all hosts, its host's sockets, or its socket's ranks.
#[derive(Clone, Debug)]
struct Level {
    /// Where each starts, and the last one ends.
    bounds: Vec<usize>,
    own: usize,
}

/// How a tree joins the clusters of each level.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// Of a k-nomial tree. A power of two.
    pub(super) radix: usize,
    /// The root has just one child, chosen by this number, which serves all the others. Trees with
    /// consecutive numbers then share the work evenly, and the root's link carries each byte once.
    pub(super) relay: Option<usize>,
}

/// This rank's neighbours in a tree.
#[derive(Clone, Debug)]
pub(super) struct Tree {
    pub(super) parent: Option<usize>,
    children: [u32; MOST_CHILDREN],
    len: usize,
}

/// One step of a tree in which every subtree is a range of positions.
#[derive(Clone, Debug)]
pub(super) struct Branch {
    pub(super) rank: usize,
    pub(super) positions: Range<usize>,
}

impl Layout {
    pub(super) fn new<'a>(
        members: impl Iterator<Item = (&'a Address, Option<u32>)>,
        own: usize,
    ) -> Self {
        // A host goes by its lowest rank. Its id would change the order of a sum from run to run.
        let mut hosts = FxHashMap::default();
        let key = |(rank, (address, socket)): (usize, (&Address, _))| match address.host {
            Address::NO_HOST => (rank, socket, rank),
            host => (*hosts.entry(host).or_insert(rank), socket, rank),
        };
        let mut keys = Vec::from_iter(members.enumerate().map(key));
        keys.sort_unstable();
        let mut positions = vec![0; keys.len()];
        keys.iter().enumerate().for_each(|(position, key)| positions[key.2] = position);

        let (mut levels, mut within) = (Vec::new(), 0..keys.len());
        for depth in 0..3 {
            let starts = |&at: &usize| {
                let (before, key) = (keys[at - 1], keys[at]);
                [before.0 != key.0, before.1 != key.1, true][depth]
            };
            let inner = (within.start + 1..within.end).filter(starts);
            let bounds = [within.start].into_iter().chain(inner).chain([within.end]).collect();
            let mut level = Level { bounds, own: 0 };
            level.own = level.find(positions[own]);
            within = level.cluster(level.own);
            levels.extend((level.count() > 1).then_some(level));
        }
        let spans_hosts = keys[0].0 != keys[keys.len() - 1].0;
        Self { ranks: keys.iter().map(|key| key.2).collect(), positions, levels, spans_hosts }
    }

    /// Whether every tree of this radix is its root and the root's children.
    #[inline]
    pub(super) fn is_star(&self, radix: usize) -> bool {
        self.ranks.len() <= radix
            && self.levels.first().is_none_or(|it| it.count() == self.ranks.len())
    }

    /// The number of outermost clusters, and which is this rank's. There are two ranks or more.
    #[inline]
    pub(super) fn outermost(&self) -> (usize, usize) {
        (self.levels[0].count(), self.levels[0].own)
    }

    /// The rank at index `turn` of a round-robin over the outermost clusters.
    #[inline]
    pub(super) fn round_robin(&self, turn: usize) -> usize {
        let level = &self.levels[0];
        if turn < level.count() {
            return self.ranks[level.bounds[turn]];
        }
        let cluster = level.cluster(turn % level.count());
        self.ranks[cluster.start + turn / level.count() % cluster.len()]
    }

    #[inline]
    pub(super) fn tree(&self, root: usize, shape: Shape) -> Tree {
        self.grow(&self.levels, root, shape)
    }

    /// The tree of this rank's outermost cluster alone, under its first rank.
    #[inline]
    pub(super) fn inner_tree(&self, shape: Shape) -> Tree {
        self.grow(&self.levels[1..], self.round_robin(self.levels[0].own), shape)
    }

    #[inline]
    fn grow(&self, levels: &[Level], root: usize, Shape { radix, relay }: Shape) -> Tree {
        let mut tree = Tree { parent: None, children: [0; MOST_CHILDREN], len: 0 };
        let mut root = self.positions[root];
        for level in levels {
            let (count, home) = (level.count(), level.find(root));
            // Clusters are counted from the root's. The same place in each stands for it, so that
            // trees with different roots load different ranks.
            let delegate = |nth: usize| {
                let cluster = level.cluster(wrap(home + nth, count));
                let place = root - level.bounds[home];
                // A division would be a tenth of a short collective.
                cluster.start + if place < cluster.len() { place } else { place % cluster.len() }
            };
            let own = wrap(level.own + count - home, count);
            let mut visit = |is_parent, nth| tree.add(is_parent, self.ranks[delegate(nth)]);
            if self.is_own(delegate(own)) {
                match relay.map(|turn| turn % (count - 1)) {
                    None => k_nomial(own, count, radix, visit),
                    Some(relay) if own == 0 => visit(false, 1 + relay),
                    Some(relay) => {
                        let rest = count - 1;
                        if own == 1 + relay {
                            visit(true, 0);
                        }
                        k_nomial(wrap(own - 1 + rest - relay, rest), rest, radix, |up, nth| {
                            visit(up, 1 + wrap(nth + relay, rest));
                        });
                    }
                }
            }
            root = delegate(own);
        }
        tree
    }

    /// This rank's parent and children in a tree that halves the clusters of each level in turn.
    pub(super) fn bisection_tree(&self, root: usize) -> (Option<Branch>, Vec<Branch>) {
        let (mut parent, mut children, mut holder) = (None, Vec::new(), self.positions[root]);
        for level in &self.levels {
            let mut clusters = 0..level.count();
            while clusters.len() > 1 {
                let middle = clusters.start + clusters.len() / 2;
                let (mut kept, mut given) = (clusters.start..middle, middle..clusters.end);
                if holder >= level.bounds[middle] {
                    std::mem::swap(&mut kept, &mut given);
                }
                let positions = level.bounds[given.start]..level.bounds[given.end];
                let (giver, taker) = (holder, positions.start);
                if self.is_own(giver) {
                    children.push(Branch { rank: self.ranks[taker], positions });
                } else if self.is_own(taker) {
                    parent = Some(Branch { rank: self.ranks[giver], positions });
                }
                (clusters, holder) =
                    if given.contains(&level.own) { (given, taker) } else { (kept, giver) };
            }
        }
        (parent, children)
    }

    /// The innermost level's own cluster is this rank alone.
    #[inline]
    fn is_own(&self, position: usize) -> bool {
        self.levels.last().is_none_or(|level| level.bounds[level.own] == position)
    }
}

impl Level {
    #[inline]
    fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    #[inline]
    fn cluster(&self, index: usize) -> Range<usize> {
        self.bounds[index]..self.bounds[index + 1]
    }

    #[inline]
    fn find(&self, position: usize) -> usize {
        self.bounds.partition_point(|&start| start <= position) - 1
    }
}

impl Tree {
    /// The farthest first, and of those the one with the largest subtree.
    #[inline]
    pub(super) fn children(&self) -> impl DoubleEndedIterator<Item = usize> + ExactSizeIterator {
        self.children[..self.len].iter().map(|&rank| rank as usize)
    }

    #[inline]
    fn add(&mut self, is_parent: bool, rank: usize) {
        if is_parent {
            self.parent = Some(rank);
        } else {
            self.children[self.len] = rank as u32;
            self.len += 1;
        }
    }
}

/// Names the neighbours of node `own` in a tree of `count` under node 0, with true for its parent.
#[inline]
fn k_nomial(own: usize, count: usize, radix: usize, mut visit: impl FnMut(bool, usize)) {
    let mut span = 1;
    while span < count && own & (span * radix - 1) == 0 {
        span *= radix;
    }
    if own != 0 {
        visit(true, own & !(span * radix - 1));
    }
    while span > 1 {
        span >>= radix.trailing_zeros();
        let children = (1..radix).map(|nth| own + nth * span);
        children.take_while(|&child| child < count).for_each(|child| visit(false, child));
    }
}

/// The remainder of a number below twice `count`.
#[inline]
fn wrap(number: usize, count: usize) -> usize {
    if number < count { number } else { number - count }
}
