//! The arguments of a collective, in bytes, and the checks that they make sense.

use std::{any::Any, cell::Cell};

use super::{
    Group,
    blocks::{Blocks, Counts},
    reduction::Kernel,
    span::{Source, Target},
};
use crate::engine::Refusal;

/// Which collective it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    Bcast,
    Scatter,
    Gather,
    Allgather,
    Alltoall,
    Reduce,
    Allreduce,
    ReduceScatter,
}

/// What one rank brings to one collective.
pub(crate) struct Collective<'c> {
    pub(crate) kind: Kind,
    pub(crate) root: usize,
    /// The shorter may be this rank's own block of the longer. An all-to-all or a reduce-scatter needs them apart.
    pub(crate) input: Source<'c>,
    pub(crate) output: Target<'c>,
    /// Those of the longer buffer. In an all-to-all, of the output.
    pub(crate) blocks: Blocks,
    /// Those of an all-to-all's input.
    pub(crate) outgoing: Blocks,
    pub(crate) kernel: Kernel<'c>,
    /// As in MPI libraries, an empty block makes no message, and a block may be shorter than its room.
    pub(crate) is_lenient: bool,
    /// What is wrong with arguments that only the root gives. It must end the group, since the others cannot know.
    pub(crate) flaw: Option<Refusal>,
    /// What the kernel has panicked with.
    pub(super) panic: Cell<Option<Box<dyn Any + Send>>>,
}

pub(crate) type Checked<'c> = Result<Collective<'c>, Refusal>;
pub(crate) type Buffers<'c> = (Source<'c>, Target<'c>);

impl<'c> Collective<'c> {
    #[inline(always)]
    pub(crate) fn new(kind: Kind, root: usize, (input, output): Buffers<'c>) -> Self {
        Self {
            kind,
            root,
            input,
            output,
            blocks: Blocks::Equal(0),
            outgoing: Blocks::Equal(0),
            kernel: Kernel::NONE,
            is_lenient: false,
            flaw: None,
            panic: Cell::new(None),
        }
    }

    #[inline(always)]
    pub(crate) fn barrier() -> Self {
        Self::new(Kind::Barrier, 0, (Target::empty().source(), Target::empty()))
    }

    #[inline(always)]
    pub(crate) fn bcast(group: &Group, root: usize, bytes: Target<'c>) -> Checked<'c> {
        group.check_root(root)?;
        Ok(Self::new(Kind::Bcast, root, (bytes.source(), bytes)))
    }

    /// A scatter or a gather.
    #[inline(always)]
    pub(crate) fn rooted(
        group: &Group,
        (kind, root): (Kind, usize),
        counts: Counts,
        buffers: Buffers<'c>,
    ) -> Checked<'c> {
        group.check_root(root)?;
        let mut it = Self::new(kind, root, buffers);
        it.blocks = counts.map_or(Blocks::Equal(it.lens().1), |_| Blocks::Unequal(Vec::new()));
        if root == group.rank() {
            it.flaw = it.cut(group, counts).err();
        }
        Ok(it)
    }

    #[inline(always)]
    pub(crate) fn allgather(group: &Group, counts: Counts, buffers: Buffers<'c>) -> Checked<'c> {
        let mut it = Self::new(Kind::Allgather, 0, buffers);
        it.cut(group, counts).map(|()| it)
    }

    /// Each block is a whole number of items of `item` bytes.
    #[inline(always)]
    pub(crate) fn alltoall(group: &Group, item: usize, buffers: Buffers<'c>) -> Checked<'c> {
        let (len, item) = (buffers.0.len(), item.max(1));
        let each = len / (group.size() * item) * item;
        Self::exchange(
            group,
            Blocks::cut(len, None, (group.rank(), group.size()), each)?,
            None,
            buffers,
        )
    }

    #[inline(always)]
    pub(crate) fn alltoallv(
        group: &Group,
        [sent, received]: [&[usize]; 2],
        item: usize,
        buffers: Buffers<'c>,
    ) -> Checked<'c> {
        let outgoing = Blocks::counted(buffers.0.len(), (sent, item), group.size())?;
        Self::exchange(group, outgoing, Some((received, item)), buffers)
    }

    #[inline(always)]
    fn exchange(
        group: &Group,
        outgoing: Blocks,
        received: Counts,
        buffers: Buffers<'c>,
    ) -> Checked<'c> {
        let own = outgoing.of(group.rank()).len();
        let blocks = Blocks::cut(buffers.1.len(), received, (group.rank(), group.size()), own)?;
        Ok(Self { blocks, outgoing, ..Self::new(Kind::Alltoall, 0, buffers) })
    }

    /// To every rank, unless there is a `root`.
    #[inline(always)]
    pub(crate) fn reduce(
        group: &Group,
        root: Option<usize>,
        kernel: Kernel<'c>,
        (input, output): Buffers<'c>,
    ) -> Checked<'c> {
        let flaw = (input.len() != output.len()).then_some(Refusal::UnequalReduction);
        let Some(root) = root else {
            let it = Self { kernel, ..Self::new(Kind::Allreduce, 0, (input, output)) };
            return flaw.map_or(Ok(it), Err);
        };
        group.check_root(root)?;
        let (output, flaw) =
            if root == group.rank() { (output, flaw) } else { (Target::empty(), None) };
        Ok(Self { kernel, flaw, ..Self::new(Kind::Reduce, root, (input, output)) })
    }

    #[inline(always)]
    pub(crate) fn reduce_scatter(
        group: &Group,
        counts: Counts,
        kernel: Kernel<'c>,
        buffers: Buffers<'c>,
    ) -> Checked<'c> {
        let mut it = Self { kernel, ..Self::new(Kind::ReduceScatter, 0, buffers) };
        it.cut(group, counts).map(|()| it)
    }

    /// What the ranks must agree on, besides the kind.
    #[inline(always)]
    pub(crate) fn terms(&self) -> [u64; 2] {
        let len = match self.kind {
            Kind::Barrier | Kind::Bcast | Kind::Reduce | Kind::Allreduce => self.input.len() as u64,
            Kind::Allgather | Kind::ReduceScatter => self.blocks.digest(),
            Kind::Scatter | Kind::Gather | Kind::Alltoall => {
                self.blocks.each().unwrap_or(usize::MAX) as u64
            }
        };
        [len, self.kernel.code ^ (self.root as u64) << 40]
    }

    /// Of the buffer that has every rank's block, and of the one that has this rank's.
    #[inline(always)]
    fn lens(&self) -> (usize, usize) {
        match self.kind {
            Kind::Scatter | Kind::ReduceScatter => (self.input.len(), self.output.len()),
            _ => (self.output.len(), self.input.len()),
        }
    }

    #[inline(always)]
    fn cut(&mut self, group: &Group, counts: Counts) -> Result<(), Refusal> {
        let (whole, own) = self.lens();
        self.blocks = Blocks::cut(whole, counts, (group.rank(), group.size()), own)?;
        Ok(())
    }
}
