//! The arguments of each collective, read as MPI defines them. Those that mean nothing on this rank are not looked at.
//!
//! No plan passes the call on: its arguments are wrong in a way that the library will report, or its arithmetic is not ours.
//!
//! # Safety
//! Each function asks for MPI's terms.

use std::{ffi::c_int, ptr};

use super::{
    buffer::{Buffer, Layout},
    library::{Outcome, Word},
    plan::{Plan, Site, VOTE_FROM},
    types::Datatype,
};
use crate::{
    collective::{Blocks, Collective, Kernel, Kind, Target},
    ucp::is_on_gpu,
};

/// A call's words, but for its communicator. A kind with no use for one has 0.
#[derive(Clone, Copy)]
pub(super) struct Arguments {
    pub(super) kind: Kind,
    pub(super) send: Side,
    pub(super) receive: Side,
    pub(super) op: Word,
    pub(super) root: Word,
}

/// How the arguments describe a buffer.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub(super) start: Word,
    pub(super) shape: Shape,
    pub(super) datatype: Word,
}

#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// One block, of so many items.
    One(Word),
    /// Such a block for each rank.
    Each(Word),
    /// The lists of all ranks' counts and displacements.
    Listed(Word, Word),
    /// The list of counts, for blocks that lie back to back. This rank's own block is the `Own` of that.
    Counted(Word),
    Own(Word),
}

impl Arguments {
    /// Whether this rank's buffers for sending and receiving mean anything.
    #[inline(always)]
    fn sides(self, is_root: bool) -> (bool, bool) {
        match self.kind {
            Kind::Barrier => (false, false),
            Kind::Bcast => (is_root, !is_root),
            Kind::Scatter => (is_root, true),
            Kind::Gather | Kind::Reduce => (true, is_root),
            _ => (true, true),
        }
    }

    #[inline(always)]
    fn is_listed(self) -> bool {
        matches!(
            (self.send.shape, self.receive.shape),
            (Shape::Listed(..), _) | (_, Shape::Listed(..))
        )
    }

    #[inline(always)]
    fn reduces(self) -> bool {
        matches!(self.kind, Kind::Reduce | Kind::Allreduce | Kind::ReduceScatter)
    }
}

impl Site<'_> {
    /// Runs the usual call, which needs no plan: its blocks are equal, short, and of predefined types in the host's
    /// memory. After `None` nothing has been done.
    #[inline(always)]
    pub(super) unsafe fn run_plain(self, it: Arguments) -> Option<Outcome> {
        let (root, ranks) = (self.root(it.root)?, self.group.size());
        let (sends, receives) = it.sides(root == self.group.rank());
        (!it.is_listed()).then_some(())?;
        let is_in_place = it.kind == Kind::Allreduce && it.send.start == self.mpi.in_place;
        let send = if sends && !is_in_place { Some(self.plain(it.send)?) } else { None };
        let receive = if receives { Some(self.plain(it.receive)?) } else { None };
        let (input, each) = send.or(receive).unwrap_or((Target::empty(), 0));
        let (output, room) =
            receive.unwrap_or((if it.kind == Kind::Bcast { input } else { Target::empty() }, each));
        let is_short = each != 0 && each.saturating_mul(ranks) < VOTE_FROM;
        (room == each && (is_short || it.kind == Kind::Barrier)).then_some(())?;

        let mut collective = Collective::new(it.kind, root, (input.source(), output));
        (collective.blocks, collective.outgoing) = (Blocks::Equal(each), Blocks::Equal(each));
        if it.reduces() {
            collective.kernel = self.kernel(it)?;
        }
        // SAFETY: the caller's promise.
        Some(unsafe { self.ours.run(self.mpi, self.comm, &collective) })
    }

    /// The bytes, and the length of a block.
    #[inline(always)]
    fn plain(self, Side { start, shape, datatype }: Side) -> Option<(Target<'static>, usize)> {
        let (blocks, count) = match shape {
            Shape::One(count) => (1, count),
            Shape::Each(count) => (self.group.size(), count),
            _ => return None,
        };
        let each = self
            .count(count)?
            .checked_mul(Datatype::named(self.mpi, self.mpi.handle(datatype))?.size)?;
        let bytes = ptr::slice_from_raw_parts_mut(
            ptr::with_exposed_provenance_mut(start),
            each.checked_mul(blocks)?,
        );
        (start != 0 && start != self.mpi.in_place && !is_on_gpu(bytes as _)).then_some(())?;
        // SAFETY: it is only used by `run_plain`, whose caller vouches for the buffer.
        Some((unsafe { Target::from_raw(bytes) }, each))
    }

    /// Runs any other call, unless it is to be passed on.
    #[inline(never)]
    pub(super) unsafe fn run_planned(self, it: Arguments) -> Option<Outcome> {
        // SAFETY: the caller's promise.
        unsafe { self.plan(it).as_mut()?.run(self).transpose() }
    }

    #[inline(always)]
    unsafe fn plan(self, it: Arguments) -> Option<Plan> {
        let (kind, root) = (it.kind, self.root(it.root)?);
        let (sends, receives) = it.sides(root == self.group.rank());
        let kernel = if it.reduces() { self.kernel(it)? } else { Kernel::NONE };
        // Only a rank that has both buffers can do without the shorter.
        let is_in_place = |side: Side| sends && receives && side.start == self.mpi.in_place;
        let buffer = |is_used, side| match is_used {
            // SAFETY: the caller's promise.
            true => unsafe { self.buffer(side) }.map(Some),
            false => Some(None),
        };
        let (send, receive) = match kind {
            Kind::Scatter => {
                (buffer(sends, it.send)?, buffer(!is_in_place(it.receive), it.receive)?)
            }
            Kind::Alltoall if is_in_place(it.send) => {
                (buffer(true, it.receive)?.map(Buffer::copied), buffer(true, it.receive)?)
            }
            Kind::ReduceScatter if is_in_place(it.send) => {
                let send = Side { start: it.receive.start, ..it.send };
                (buffer(true, send)?, buffer(true, it.receive)?.map(Buffer::copied))
            }
            _ => (buffer(sends && !is_in_place(it.send), it.send)?, buffer(receives, it.receive)?),
        };
        // Every rank has the counts of an allgather.
        let is_listed = kind != Kind::Allgather && it.is_listed();
        Some(Plan { kind, root, kernel, send, receive, is_listed })
    }

    /// MPI has every rank give the same datatype to a predefined operation.
    #[inline(always)]
    fn kernel(self, Arguments { send, op, .. }: Arguments) -> Option<Kernel<'static>> {
        let handles = [send.datatype, op].map(|word| self.mpi.handle(word));
        if self.ours.last_kernel.get().0 != handles {
            self.ours.last_kernel.set((
                handles,
                Datatype::named(self.mpi, handles[0])?.kernel(self.mpi, handles[1])?,
            ));
        }
        Some(self.ours.last_kernel.get().1)
    }

    #[inline(always)]
    unsafe fn buffer(self, Side { start, shape, datatype }: Side) -> Option<Buffer> {
        let equal = |blocks, count| Some(Layout::Equal { blocks, count: self.count(count)? });
        let listed = |blocks: &mut dyn Iterator<Item = (isize, isize)>| {
            let mut list = Vec::with_capacity(self.group.size());
            for (displacement, count) in blocks {
                list.push((displacement, count.try_into().ok()?));
            }
            Some(Layout::Listed(list))
        };
        // SAFETY: the caller's promise.
        unsafe {
            let layout = match shape {
                Shape::One(count) => equal(1, count),
                Shape::Each(count) => equal(self.group.size(), count),
                Shape::Listed(counts, displacements) => {
                    listed(&mut self.list(displacements)?.zip(self.list(counts)?))
                }
                Shape::Counted(counts) => {
                    listed(&mut self.list(counts)?.scan(0_isize, |end, count| {
                        Some((std::mem::replace(end, end.saturating_add(count)), count))
                    }))
                }
                Shape::Own(counts) => equal(1, self.list(counts)?.nth(self.group.rank())? as Word),
            }?;
            let datatype = match layout.count()? {
                0 => Datatype::unused(self.mpi),
                _ => Datatype::of(self.mpi, self.mpi.handle(datatype), self.comm)?,
            };
            (start != self.mpi.in_place).then_some(())?;
            Buffer::new(ptr::with_exposed_provenance_mut(start), datatype, layout)
        }
    }

    /// An entry for each rank.
    unsafe fn list(self, start: Word) -> Option<impl Iterator<Item = isize>> {
        let start = ptr::with_exposed_provenance::<c_int>(start);
        // SAFETY: the caller's promise.
        let entry = move |at| unsafe {
            if self.is_wide { *start.cast::<isize>().add(at) } else { *start.add(at) as isize }
        };
        (!start.is_null()).then(|| (0..self.group.size()).map(entry))
    }

    #[inline(always)]
    fn count(self, word: Word) -> Option<usize> {
        usize::try_from(if self.is_wide { word as isize } else { word as c_int as isize }).ok()
    }

    #[inline(always)]
    fn root(self, word: Word) -> Option<usize> {
        usize::try_from(word as c_int).ok().filter(|&root| root < self.group.size())
    }
}
