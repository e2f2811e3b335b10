//! Whether a call is ours to run, and running it.

use std::ops::Range;

use super::{
    buffer::Buffer,
    communicator::Communicator,
    library::{Handle, Library, Outcome},
};
use crate::{
    Group, Op,
    collective::{Blocks, Collective, Kernel, Kind, Target},
    engine::Refusal,
};

/// From this many bytes, the ranks vote, and pass a call on if any of them would have to stage a buffer. The library
/// packs while it sends, and may reach a GPU directly. For less, the vote would cost more than the copies.
pub(super) const VOTE_FROM: usize = 1 << 20;
const ALL: Range<usize> = 0..usize::MAX;
const NONE: Range<usize> = 0..0;

/// Where a call is made.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub(super) mpi: &'a Library,
    pub(super) comm: Handle,
    pub(super) group: &'a Group,
    pub(super) ours: &'a Communicator,
    /// Its counts are `MPI_Count`s.
    pub(super) is_wide: bool,
}

/// A call whose arguments make sense. A buffer is missing if this rank has none, or gave `MPI_IN_PLACE` for it.
pub(super) struct Plan {
    pub(super) kind: Kind,
    pub(super) root: usize,
    pub(super) kernel: Kernel<'static>,
    pub(super) send: Option<Buffer>,
    pub(super) receive: Option<Buffer>,
    /// The blocks are unequal, and no rank need know all their lengths.
    pub(super) is_listed: bool,
}

impl Plan {
    /// `None` if every rank is to pass the call on.
    ///
    /// # Safety
    /// MPI's terms.
    pub(super) unsafe fn run(&mut self, site: Site) -> Outcome<Option<()>> {
        // SAFETY: the caller's promise, and the collective does not outlive the buffers.
        unsafe {
            match self.agreed_len(site.group.size()) {
                Some(0) => return Ok(None),
                Some(VOTE_FROM..) if !self.is_plain_everywhere(site)? => return Ok(None),
                _ => {}
            }
            let collective = self.open(site)?;
            site.ours.run(site.mpi, site.comm, &collective)?;
            self.receive.iter_mut().try_for_each(|it| it.close(site.mpi, site.comm))?;
        }
        Ok(Some(()))
    }

    /// The length of the longest buffer on any rank, if all ranks know it.
    fn agreed_len(&self, ranks: usize) -> Option<usize> {
        let (send, receive) = (self.send.as_ref(), self.receive.as_ref());
        match self.kind {
            _ if self.is_listed => None,
            Kind::Scatter | Kind::Gather => {
                Some(send.or(receive)?.block_len().saturating_mul(ranks))
            }
            Kind::ReduceScatter => Some(send?.len),
            _ => Some(receive.or(send)?.len),
        }
    }

    /// # Safety
    /// MPI's terms.
    unsafe fn is_plain_everywhere(&self, Site { mpi, comm, ours, .. }: Site) -> Outcome<bool> {
        let mut vote = [u8::from(self.send.iter().chain(&self.receive).all(|it| it.is_plain))];
        let votes = Target::of(&mut vote);
        let mut collective = Collective::new(Kind::Allreduce, 0, (votes.source(), votes));
        collective.kernel = Kernel::builtin::<u8>(Op::And).expect("it is an integer");
        // SAFETY: the caller's promise.
        unsafe { ours.run(mpi, comm, &collective) }?;
        drop(collective);
        Ok(vote == [1])
    }

    /// # Safety
    /// MPI's terms, and the result is used only until the buffers are closed or dropped.
    #[inline(always)]
    unsafe fn open(&mut self, Site { mpi, comm, group, .. }: Site) -> Outcome<Collective<'static>> {
        let (kind, rank) = (self.kind, group.rank());
        let read = match kind {
            // A block may turn out shorter than its room, whose rest must then stay as it is.
            _ if self.is_listed => ALL,
            _ if self.send.is_some() => NONE,
            Kind::Gather | Kind::Allgather => rank..rank + 1,
            Kind::Reduce | Kind::Allreduce => ALL,
            _ => NONE,
        };
        let (mut send, mut receive) = (None, None);
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(buffer) = &mut self.send {
                send = Some(buffer.open(mpi, comm, ALL)?);
            }
            if let Some(buffer) = &mut self.receive {
                receive = Some(buffer.open(mpi, comm, read)?);
            }
        }
        let nothing = Target::empty();
        let mut it = Collective::new(kind, self.root, (nothing.source(), nothing));
        (it.kernel, it.is_lenient) = (self.kernel, self.is_listed);
        let bytes = |side: &Option<(Target<'static>, Blocks)>| side.as_ref().map(|side| side.0);
        let (mut input, mut output) = (bytes(&send), bytes(&receive));
        match kind {
            Kind::Barrier => {}
            Kind::Bcast => (input, output) = (input.or(output), input.or(output)),
            Kind::Reduce | Kind::Allreduce => input = input.or(output),
            Kind::Scatter | Kind::ReduceScatter => self.divide(&mut it, rank, send, &mut output),
            Kind::Gather | Kind::Allgather => self.divide(&mut it, rank, receive, &mut input),
            Kind::Alltoall => {
                let (sent, outgoing) = send.expect("an all-to-all has both");
                self.divide(&mut it, rank, receive, &mut Some(sent.part(outgoing.of(rank))));
                it.outgoing = outgoing;
            }
        }
        (it.input, it.output) = (input.unwrap_or(nothing).source(), output.unwrap_or(nothing));
        Ok(it)
    }

    /// Gives the collective the blocks of the `whole`, and finds this rank's `own` in it if that is in place.
    #[inline(always)]
    fn divide(
        &self,
        it: &mut Collective,
        rank: usize,
        whole: Option<(Target<'static>, Blocks)>,
        own: &mut Option<Target<'static>>,
    ) {
        let Some((whole, blocks)) = whole else {
            let len = own.map_or(0, |own| own.len());
            it.blocks =
                if self.is_listed { Blocks::Unequal(Vec::new()) } else { Blocks::Equal(len) };
            return;
        };
        let block = blocks.of(rank);
        let own = own.get_or_insert(whole.part(block.clone()));
        it.blocks = blocks;
        // MPI libraries let the room for a block be longer than the block.
        match (self.kind, &mut it.blocks) {
            _ if own.len() == block.len() => {}
            (Kind::Scatter, _) if own.len() > block.len() => *own = own.part(0..block.len()),
            (Kind::Gather | Kind::Alltoall, Blocks::Unequal(ranges)) if own.len() < block.len() => {
                ranges[rank].end = block.start + own.len();
            }
            _ => it.flaw = Some(Refusal::WrongOwnCount),
        }
    }
}
