//! The collectives that combine the ranks' data, item by item.

use bytemuck::Pod;

use super::{
    Group, Op, Reduction,
    blocks::Blocks,
    call::{Call, Kind},
    long,
    moving::{FEW_RANKS, SHORT_BLOCK},
    reduction::Kernel,
    short,
    span::{Source, Target},
};
use crate::{Error, Result, Worker, protocol::EAGER_FLOOR};

const UNEQUAL: Error = Error::Misuse("the output of a reduction must be as long as its input");

impl Group {
    /// Returns once every rank has called it.
    pub fn barrier(&self, worker: &mut Worker) -> Result<()> {
        let nothing = (Target::empty().source(), Target::empty());
        Kernel::with::<u8>(Op::Or, |kernel| {
            self.allreduce_bytes(worker, Kind::Barrier, kernel, nothing)
        })
    }

    /// Combines all ranks' `input` into the root's `output`. Only the root's `output` is looked at.
    pub fn reduce<T: Pod>(
        &self,
        worker: &mut Worker,
        root: usize,
        input: &[T],
        output: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let output = if root == self.rank() { Target::of(output) } else { Target::empty() };
        Kernel::with(op, |kernel| {
            self.reduce_bytes(worker, root, kernel, (Source::of(input), output))
        })
    }

    /// Combines all ranks' `input` into every rank's `output`. All get the same bits.
    ///
    /// ```
    /// # let mut job = nearwire::Job::from_env()?;
    /// # let world = job.world()?;
    /// // The highest load, and the rank that has it.
    /// let (ours, mut highest) = ([[70, world.rank()]], [[0; 2]]);
    /// world.allreduce(&mut job, &ours, &mut highest, <[usize; 2]>::max)?;
    /// # assert_eq!(highest, [[70, 0]]);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn allreduce<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        output: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        Kernel::with(op, |kernel| self.allreduce_bytes(worker, Kind::Allreduce, kernel, buffers))
    }

    /// Like [`allreduce`](Self::allreduce), with the result in place of the input.
    pub fn allreduce_in_place<T: Pod>(
        &self,
        worker: &mut Worker,
        items: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let items = Target::of(items);
        Kernel::with(op, |kernel| {
            self.allreduce_bytes(worker, Kind::Allreduce, kernel, (items.source(), items))
        })
    }

    /// Combines all ranks' `input`, and gives each rank its block of the result, in rank order.
    pub fn reduce_scatter<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        output: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let blocks = Blocks::equal(input, output, self.size())?;
        let buffers = (Source::of(input), Target::of(output));
        Kernel::with(op, |kernel| self.reduce_scatter_bytes(worker, kernel, &blocks, buffers))
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), with `counts[rank]` items in each block.
    pub fn reduce_scatterv<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        counts: &[usize],
        output: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let blocks = self.counted(input, counts, output)?;
        let buffers = (Source::of(input), Target::of(output));
        Kernel::with(op, |kernel| self.reduce_scatter_bytes(worker, kernel, &blocks, buffers))
    }

    fn reduce_bytes(
        &self,
        worker: &mut Worker,
        root: usize,
        kernel: Kernel,
        buffers: (Source, Target),
    ) -> Result<()> {
        self.check_root(root)?;
        let terms = (Kind::Reduce, [root as u64, buffers.0.len() as u64, kernel.code]);
        self.call(worker, terms, buffers, |call| {
            if root == self.rank() && call.output.len() != call.input.len() {
                Err(UNEQUAL)
            } else if self.size() == 1 {
                allreduce(call, kernel)
            } else if call.input.len() <= EAGER_FLOOR {
                short::reduce(call, kernel, root)
            } else {
                long::reduce(call, kernel, root)
            }
        })
    }

    fn allreduce_bytes(
        &self,
        worker: &mut Worker,
        kind: Kind,
        kernel: Kernel,
        (input, output): (Source, Target),
    ) -> Result<()> {
        if input.len() != output.len() {
            return Err(UNEQUAL);
        }
        let terms = (kind, [input.len() as u64, kernel.code, 0]);
        self.call(worker, terms, (input, output), |call| allreduce(call, kernel))
    }

    fn reduce_scatter_bytes(
        &self,
        worker: &mut Worker,
        kernel: Kernel,
        blocks: &Blocks,
        buffers: (Source, Target),
    ) -> Result<()> {
        let terms = (Kind::ReduceScatter, [blocks.digest(), kernel.code, 0]);
        self.call(worker, terms, buffers, |call| {
            if self.size() == 1 {
                return allreduce(call, kernel);
            } else if call.input.len() > EAGER_FLOOR.max(SHORT_BLOCK * self.size()) {
                return long::by_blocks(call, Some(kernel), blocks);
            } else if self.size() > FEW_RANKS && call.input.len() > SHORT_BLOCK {
                return short::reduce_scatter(call, kernel, blocks);
            }
            let whole = call.scratch(call.input.len())?;
            let output = std::mem::replace(&mut call.output, whole);
            allreduce(call, kernel)?;
            output.fill(whole.source().part(blocks.of(self.rank())));
            Ok(())
        })
    }
}

#[inline]
fn allreduce(call: &mut Call, kernel: Kernel) -> Result<()> {
    if call.group.size() == 1 {
        call.output.fill(call.input);
        Ok(())
    } else if call.input.len() <= EAGER_FLOOR {
        short::allreduce(call, kernel)
    } else {
        long::allreduce(call, kernel)
    }
}
