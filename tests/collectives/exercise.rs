//! One collective on known data, checked against its serial result.

use std::ops::{DerefMut, Range};

use nearwire::{Group, Op, Result, Typed, Worker, bytemuck};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Barrier,
    Bcast,
    Scatter,
    Scatterv,
    Gather,
    Gatherv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Reduce,
    Allreduce,
    AllreduceInPlace,
    ReduceScatter,
    ReduceScatterv,
}

use Kind::*;

pub const KINDS: [Kind; 15] = [
    Barrier,
    Bcast,
    Scatter,
    Scatterv,
    Gather,
    Gatherv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Reduce,
    Allreduce,
    AllreduceInPlace,
    ReduceScatter,
    ReduceScatterv,
];

#[derive(Clone, Copy, Debug)]
pub struct Exercise {
    pub kind: Kind,
    /// Taken modulo the number of ranks.
    pub root: usize,
    /// Of four bytes, in about the longest buffer.
    pub items: usize,
    /// A bit for each rank, round and round, that is set if its buffers are in the shared heap.
    pub heaps: u8,
    pub seed: u32,
}

impl Exercise {
    /// Panics if the call succeeds with a wrong result. One seed in three starts it in a scope, on every other rank.
    pub fn run(self, worker: &mut Worker, group: &Group) -> Result<()> {
        let (own, ranks, items) = (group.rank(), group.size(), self.items);
        let root = self.root % ranks;
        let counts = |of: &dyn Fn(usize) -> usize| Vec::from_iter((0..ranks).map(of));
        // The blocks of all ranks, and the blocks that this rank swaps with each.
        let blocks = counts(&|rank| self.count(rank, rank, ranks));
        let sent = counts(&|rank| self.count(own, rank, ranks));
        let received = counts(&|rank| self.count(rank, own, ranks));
        let (start, whole) = (blocks[..own].iter().sum::<usize>(), blocks.iter().sum());
        let mine = start..start + blocks[own];

        let of = |rank, range: Range<usize>| self.values(self.weight(rank), range);
        let total = (0..ranks).fold(0, |sum: u32, rank| sum.wrapping_add(self.weight(rank)));
        let at_root = |values: Vec<u32>| if own == root { values } else { Vec::new() };
        let joined = || Vec::from_iter((0..ranks).flat_map(|rank| of(rank, 0..blocks[rank])));
        let swapped = |from, to: usize| of(from, to..to + self.count(from, to, ranks));
        let (input, expected) = match self.kind {
            Barrier => (Vec::new(), Vec::new()),
            Bcast => (of(own, 0..items), of(root, 0..items)),
            Scatter | Scatterv => (at_root(of(root, 0..whole)), of(root, mine)),
            Gather | Gatherv => (of(own, 0..mine.len()), at_root(joined())),
            Allgather | Allgatherv => (of(own, 0..mine.len()), joined()),
            Alltoall | Alltoallv => (
                (0..ranks).flat_map(|to| swapped(own, to)).collect(),
                (0..ranks).flat_map(|from| swapped(from, own)).collect(),
            ),
            Reduce => (of(own, 0..items), at_root(self.values(total, 0..items))),
            Allreduce | AllreduceInPlace => (of(own, 0..items), self.values(total, 0..items)),
            ReduceScatter | ReduceScatterv => (of(own, 0..whole), self.values(total, mine)),
        };

        let in_heap = self.heaps >> (own % 8) & 1 != 0;
        let (mut from, mut to) =
            (room(worker, in_heap, input.len())?, room(worker, in_heap, expected.len())?);
        let (from, to) = (bytemuck::cast_slice_mut(&mut from), bytemuck::cast_slice_mut(&mut to));
        from.copy_from_slice(&input);
        if let Bcast | AllreduceInPlace = self.kind {
            to.copy_from_slice(&input);
        }
        let roots_blocks = if own == root { &blocks[..] } else { &[] };
        let is_started = self.seed % 3 == 2 && (self.seed as usize + own).is_multiple_of(2);
        match self.kind {
            _ if is_started => worker.scope(|scope| {
                let (from, to) = (&*from, &mut *to);
                match self.kind {
                    Barrier => drop(group.start_barrier(scope)),
                    Bcast => drop(group.start_bcast(scope, root, to)),
                    Scatter => drop(group.start_scatter(scope, root, from, to)),
                    Scatterv => drop(group.start_scatterv(scope, root, from, roots_blocks, to)),
                    Gather => drop(group.start_gather(scope, root, from, to)),
                    Gatherv => drop(group.start_gatherv(scope, root, from, to, roots_blocks)),
                    Allgather => drop(group.start_allgather(scope, from, to)),
                    Allgatherv => drop(group.start_allgatherv(scope, from, to, &blocks)),
                    Alltoall => drop(group.start_alltoall(scope, from, to)),
                    Alltoallv => drop(group.start_alltoallv(scope, from, &sent, to, &received)),
                    Reduce => drop(group.start_reduce(scope, root, from, to, Op::Sum)),
                    Allreduce => drop(group.start_allreduce(scope, from, to, Op::Sum)),
                    AllreduceInPlace => {
                        drop(group.start_allreduce_in_place(scope, to, u32::wrapping_add))
                    }
                    ReduceScatter => drop(group.start_reduce_scatter(scope, from, to, Op::Sum)),
                    ReduceScatterv => drop(group.start_reduce_scatterv(
                        scope,
                        from,
                        &blocks,
                        to,
                        u32::wrapping_add,
                    )),
                }
                Ok(())
            }),
            Barrier => group.barrier(worker),
            Bcast => group.bcast(worker, root, to),
            Scatter => group.scatter(worker, root, from, to),
            Scatterv => group.scatterv(worker, root, from, roots_blocks, to),
            Gather => group.gather(worker, root, from, to),
            Gatherv => group.gatherv(worker, root, from, to, roots_blocks),
            Allgather => group.allgather(worker, from, to),
            Allgatherv => group.allgatherv(worker, from, to, &blocks),
            Alltoall => group.alltoall(worker, from, to),
            Alltoallv => group.alltoallv(worker, from, &sent, to, &received),
            Reduce => group.reduce(worker, root, from, to, Op::Sum),
            Allreduce => group.allreduce(worker, from, to, Op::Sum),
            AllreduceInPlace => group.allreduce_in_place(worker, to, u32::wrapping_add),
            ReduceScatter => group.reduce_scatter(worker, from, to, Op::Sum),
            ReduceScatterv => group.reduce_scatterv(worker, from, &blocks, to, u32::wrapping_add),
        }?;
        assert!(*from == input, "{self:?} changed the input of rank {own} of {ranks}");
        assert!(*to == expected, "{self:?} is wrong on rank {own} of {ranks}");
        Ok(())
    }

    /// The items in a block. Unequal ones have from none to twice the mean.
    fn count(self, from: usize, to: usize, ranks: usize) -> usize {
        let mean = self.items.div_ceil(ranks);
        match self.kind {
            Scatterv | Gatherv | Allgatherv | Alltoallv | ReduceScatterv => {
                mean * ((self.seed as usize + from * 4 + to * 7) % 5) / 2
            }
            _ => mean,
        }
    }

    fn weight(self, rank: usize) -> u32 {
        (self.seed ^ rank as u32).wrapping_mul(0x9e37_79b9).rotate_left(13) | 1
    }

    /// Linear in `weight`, so that the sum over all ranks is cheap to know.
    fn values(self, weight: u32, range: Range<usize>) -> Vec<u32> {
        range.map(|at| (2 * at as u32 + 1).wrapping_mul(weight)).collect()
    }
}

pub fn room(
    worker: &Worker,
    in_heap: bool,
    items: usize,
) -> Result<Box<dyn DerefMut<Target = [u8]>>> {
    Ok(match in_heap {
        true => Box::new(worker.buffer(4 * items)?),
        false => Box::new(Typed(vec![0u32; items])),
    })
}
