//! The collectives that return once this rank's part is done.

use bytemuck::Pod;

use super::{
    Group, Reduction,
    arguments::{Collective, Kind},
    blocks::counted,
    span::{Source, Target},
};
use crate::{Result, Worker};

impl Group {
    /// Returns once every rank has called it.
    pub fn barrier(&self, worker: &mut Worker) -> Result<()> {
        self.run(worker, &Collective::barrier())
    }

    /// Copies the root's `items` to every other rank's.
    pub fn bcast<T: Pod>(&self, worker: &mut Worker, root: usize, items: &mut [T]) -> Result<()> {
        self.run(worker, &Collective::bcast(self, root, Target::of(items))?)
    }

    /// Gives each rank its block of the root's `input`, in rank order. Only the root's `input` is
    /// looked at.
    pub fn scatter<T: Pod>(
        &self,
        worker: &mut Worker,
        root: usize,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        self.run(worker, &Collective::rooted(self, (Kind::Scatter, root), None, buffers)?)
    }

    /// Like [`scatter`](Self::scatter), with `counts[rank]` items in each block. Only the root's
    /// `counts` are looked at.
    pub fn scatterv<T: Pod>(
        &self,
        worker: &mut Worker,
        root: usize,
        input: &[T],
        counts: &[usize],
        output: &mut [T],
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        self.run(
            worker,
            &Collective::rooted(self, (Kind::Scatter, root), counted::<T>(counts), buffers)?,
        )
    }

    /// Puts every rank's `input` in the root's `output`, in rank order. Only the root's `output` is
    /// looked at.
    pub fn gather<T: Pod>(
        &self,
        worker: &mut Worker,
        root: usize,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        self.run(worker, &Collective::rooted(self, (Kind::Gather, root), None, buffers)?)
    }

    /// Like [`gather`](Self::gather), with `counts[rank]` items from each. Only the root's `counts`
    /// are looked at.
    pub fn gatherv<T: Pod>(
        &self,
        worker: &mut Worker,
        root: usize,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        self.run(
            worker,
            &Collective::rooted(self, (Kind::Gather, root), counted::<T>(counts), buffers)?,
        )
    }

    /// Puts every rank's `input` in every rank's `output`, in rank order.
    pub fn allgather<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        self.run(worker, &Collective::allgather(self, None, buffers)?)
    }

    /// Like [`allgather`](Self::allgather), with `counts[rank]` items from each.
    pub fn allgatherv<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        self.run(worker, &Collective::allgather(self, counted::<T>(counts), buffers)?)
    }

    /// Makes block `j` of rank `i`'s `input` block `i` of rank `j`'s `output`.
    pub fn alltoall<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        self.run(worker, &Collective::alltoall(self, size_of::<T>(), buffers)?)
    }

    /// Like [`alltoall`](Self::alltoall), with `send_counts[rank]` items for each rank, and
    /// `receive_counts[rank]` from it.
    pub fn alltoallv<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        send_counts: &[usize],
        output: &mut [T],
        receive_counts: &[usize],
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        let counts = [send_counts, receive_counts];
        self.run(worker, &Collective::alltoallv(self, counts, size_of::<T>(), buffers)?)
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
        let buffers = (Source::of(input), Target::of(output));
        self.run(worker, &Collective::reduce(self, Some(root), op.kernel()?, buffers)?)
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
        self.run(worker, &Collective::reduce(self, None, op.kernel()?, buffers)?)
    }

    /// Like [`allreduce`](Self::allreduce), with the result in place of the input.
    pub fn allreduce_in_place<T: Pod>(
        &self,
        worker: &mut Worker,
        items: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let items = Target::of(items);
        self.run(worker, &Collective::reduce(self, None, op.kernel()?, (items.source(), items))?)
    }

    /// Combines all ranks' `input`, and gives each rank its block of the result, in rank order.
    pub fn reduce_scatter<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        output: &mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let buffers = (Source::of(input), Target::of(output));
        self.run(worker, &Collective::reduce_scatter(self, None, op.kernel()?, buffers)?)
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
        let buffers = (Source::of(input), Target::of(output));
        self.run(
            worker,
            &Collective::reduce_scatter(self, counted::<T>(counts), op.kernel()?, buffers)?,
        )
    }
}
