//! The collectives that move data and do no arithmetic.

use bytemuck::Pod;

use super::{
    Group,
    blocks::Blocks,
    call::{Call, Kind},
    long, short,
    span::{Source, Target},
};
use crate::{Result, Worker, protocol::EAGER_FLOOR};

/// With more ranks than this, blocks of up to `SHORT_BLOCK` bytes travel in bundles.
pub(super) const FEW_RANKS: usize = 8;
pub(super) const SHORT_BLOCK: usize = 1 << 10;

impl Group {
    /// Copies the root's `items` to every other rank's.
    pub fn bcast<T: Pod>(&self, worker: &mut Worker, root: usize, items: &mut [T]) -> Result<()> {
        self.bcast_bytes(worker, root, Target::of(items))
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
        let blocks = self.at_root(root, || Blocks::equal(input, output, self.size()))?;
        let block = Some(size_of_val(output));
        let buffers = (Source::of(input), Target::of(output));
        self.rooted(worker, (Kind::Scatter, root, block), blocks, buffers)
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
        let blocks = self.at_root(root, || self.counted(input, counts, output))?;
        let buffers = (Source::of(input), Target::of(output));
        self.rooted(worker, (Kind::Scatter, root, None), blocks, buffers)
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
        let blocks = self.at_root(root, || Blocks::equal(output, input, self.size()))?;
        let block = Some(size_of_val(input));
        let buffers = (Source::of(input), Target::of(output));
        self.rooted(worker, (Kind::Gather, root, block), blocks, buffers)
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
        let blocks = self.at_root(root, || self.counted(output, counts, input))?;
        let buffers = (Source::of(input), Target::of(output));
        self.rooted(worker, (Kind::Gather, root, None), blocks, buffers)
    }

    /// Puts every rank's `input` in every rank's `output`, in rank order.
    pub fn allgather<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let blocks = Blocks::equal(output, input, self.size())?;
        self.allgather_bytes(worker, &blocks, (Source::of(input), Target::of(output)))
    }

    /// Like [`allgather`](Self::allgather), with `counts[rank]` items from each.
    pub fn allgatherv<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let blocks = self.counted(output, counts, input)?;
        self.allgather_bytes(worker, &blocks, (Source::of(input), Target::of(output)))
    }

    /// Makes block `j` of rank `i`'s `input` block `i` of rank `j`'s `output`.
    pub fn alltoall<T: Pod>(
        &self,
        worker: &mut Worker,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let one = &input[..input.len() / self.size()];
        let blocks = [input, output].map(|whole| Blocks::equal(whole, one, self.size()));
        self.alltoall_bytes(worker, blocks, (Source::of(input), Target::of(output)))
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
        let blocks = [(input, send_counts), (output, receive_counts)]
            .map(|(whole, counts)| Blocks::counted(whole, counts, self.size()));
        self.alltoall_bytes(worker, blocks, (Source::of(input), Target::of(output)))
    }

    pub(super) fn counted<T>(&self, whole: &[T], counts: &[usize], own: &[T]) -> Result<Blocks> {
        Blocks::counted(whole, counts, self.size())?.with_own(self.rank(), size_of_val(own))
    }

    /// The inner error must end the group, because the other ranks cannot know of it.
    #[inline]
    fn at_root(&self, root: usize, blocks: impl FnOnce() -> Result<Blocks>) -> Result<AtRoot> {
        self.check_root(root)?;
        Ok((root == self.rank()).then(blocks))
    }

    fn is_bundled(&self, block: usize) -> bool {
        self.size() > FEW_RANKS && block <= SHORT_BLOCK
    }

    fn bcast_bytes(&self, worker: &mut Worker, root: usize, bytes: Target) -> Result<()> {
        self.check_root(root)?;
        let terms = (Kind::Bcast, [root as u64, bytes.len() as u64, 0]);
        self.call(worker, terms, (bytes.source(), bytes), |call| bcast(call, root))
    }

    /// A scatter or a gather. `block` is the length of all blocks, if they are equal.
    fn rooted(
        &self,
        worker: &mut Worker,
        (kind, root, block): (Kind, usize, Option<usize>),
        blocks: AtRoot,
        buffers: (Source, Target),
    ) -> Result<()> {
        let terms = (kind, [root as u64, block.unwrap_or(usize::MAX) as u64, 0]);
        let bundled = block.filter(|&len| self.is_bundled(len));
        self.call(worker, terms, buffers, |call| match (kind, blocks.transpose()?, bundled) {
            (Kind::Scatter, _, Some(_)) => short::scatter(call, root),
            (Kind::Scatter, Some(blocks), _) => {
                call.register(call.input, Target::empty());
                for rank in call.group.others() {
                    call.send(rank, 0, call.input.part(blocks.of(rank)));
                }
                call.copy(call.output, call.input.part(blocks.of(root)));
                Ok(())
            }
            (Kind::Scatter, None, _) => call.fill(root, call.output),
            (_, _, Some(len)) => short::gather(call, root, &Blocks::Equal(len)),
            (_, Some(blocks), _) => exchange(call, |_| None, call.input, &blocks),
            (_, None, _) => {
                call.send(root, 0, call.input);
                Ok(())
            }
        })
    }

    fn allgather_bytes(
        &self,
        worker: &mut Worker,
        blocks: &Blocks,
        buffers: (Source, Target),
    ) -> Result<()> {
        let terms = (Kind::Allgather, [blocks.digest(), 0, 0]);
        self.call(worker, terms, buffers, |call| {
            let (input, mean) = (call.input, call.output.len() / self.size());
            if self.is_bundled(mean) {
                short::gather(call, 0, blocks)?;
                call.input = call.output.source();
                bcast(call, 0)
            } else if self.size() <= 2 || mean <= SHORT_BLOCK {
                exchange(call, |_| Some(input), input, blocks)
            } else {
                long::by_blocks(call, None, blocks)
            }
        })
    }

    fn alltoall_bytes(
        &self,
        worker: &mut Worker,
        [outgoing, incoming]: [Result<Blocks>; 2],
        buffers: (Source, Target),
    ) -> Result<()> {
        let outgoing = outgoing?;
        let own = outgoing.of(self.rank());
        let incoming = incoming?.with_own(self.rank(), own.len())?;
        let block = if let Blocks::Equal(len) = incoming { len } else { usize::MAX };
        let terms = (Kind::Alltoall, [block as u64, 0, 0]);
        self.call(worker, terms, buffers, |call| {
            // Bundles carry each block several times, so they pay only for shorter ones.
            if self.is_bundled(block.saturating_mul(4)) {
                return short::alltoall(call);
            }
            let input = call.input;
            call.register(input, call.output);
            let block = |rank| Some(input.part(outgoing.of(rank)));
            exchange(call, block, input.part(own), &incoming)
        })
    }
}

/// The root's blocks, or what is wrong with its arguments. `None` on the other ranks.
type AtRoot = Option<Result<Blocks>>;

/// Sends each other rank its `outgoing` block, if it has one, and receives one from each, all at
/// once. Every link is then busy until its last byte, and this rank's own block is copied meanwhile.
#[inline]
fn exchange<'c>(
    call: &mut Call<'c>,
    outgoing: impl Fn(usize) -> Option<Source<'c>>,
    own: Source<'c>,
    blocks: &Blocks,
) -> Result<()> {
    let Call { group, output, .. } = *call;
    // A short message is best taken from its lane. A long one's receive has to be there first.
    let is_short = output.len() <= EAGER_FLOOR;
    let incoming = || group.others().rev().map(|rank| (rank, output.part(blocks.of(rank))));
    if !is_short {
        call.register(Target::empty().source(), output);
        incoming().for_each(|(rank, room)| _ = call.receive(rank, 0, room));
    }
    for (rank, block) in group.others().filter_map(|rank| Some((rank, outgoing(rank)?))) {
        call.send(rank, 0, block);
    }
    call.copy(output.part(blocks.of(group.rank())), own);
    if is_short { incoming().try_for_each(|(rank, room)| call.fill(rank, room)) } else { Ok(()) }
}

/// The call's input must be its output.
#[inline]
fn bcast(call: &mut Call, root: usize) -> Result<()> {
    // With two ranks nothing is passed on, so there is nothing to overlap.
    if call.output.len() <= EAGER_FLOOR || call.group.size() <= 2 {
        short::bcast(call, root)
    } else {
        long::bcast(call, root)
    }
}
