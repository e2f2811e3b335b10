//! What each kind of collective posts, and reads.

use super::steps::{Call, Piece, copy};
use crate::{
    collective::{Collective, Kind, Result, Source, Target},
    shm::{LINE, boards::Step, copy::Stores},
};

/// Up to this many bytes of other ranks', one rank adds them all. Beyond, each adds a share, which takes another step.
const ADDED_ALONE: usize = 16 << 10;
/// A root copies its own block of a gather while it waits, unless the others would then have to wait for room.
const COPIED_FIRST: usize = 256 << 10;
/// An output of this length has left the cache by the time that it is read.
const STREAMED_FROM: usize = 16 << 20;

impl<'a> Call<'a> {
    #[inline(always)]
    pub(super) fn perform(&mut self) -> Result<()> {
        let Collective { kind, input, is_lenient, .. } = *self.collective;
        let others = self.group.size() - 1;
        let is_short = input.len().saturating_mul(others) <= ADDED_ALONE;
        match kind {
            _ if is_lenient => self.move_unequal(),
            Kind::Scatter | Kind::Alltoall if self.fetches(self.collective.blocks.longest()) => {
                self.move_unequal()
            }
            Kind::Barrier => self.barrier(),
            Kind::Bcast => self.bcast(),
            Kind::Scatter => self.scatter(),
            Kind::Gather => self.gather(),
            Kind::Allgather => self.allgather(),
            Kind::Alltoall => self.alltoall(),
            // Shares would only add copies, unless other cores are there to make them.
            Kind::Reduce if is_short || others == 1 || self.is_crowded() => self.reduce(),
            Kind::Allreduce if is_short => self.allreduce(),
            Kind::Reduce | Kind::Allreduce => self.reduce_in_shares(),
            Kind::ReduceScatter => self.reduce_scatter(),
        }
    }

    #[inline(never)]
    fn barrier(&mut self) -> Result<()> {
        let step = self.begin(0);
        self.post(step, |_, _| Ok(()))?;
        for rank in self.others() {
            self.await_post(rank, step)?;
            self.posted(rank, step)?;
        }
        self.finish(step);
        Ok(())
    }

    #[inline(never)]
    fn bcast(&mut self) -> Result<()> {
        let Collective { root, input, output, .. } = *self.collective;
        let is_root = root == self.group.rank();
        self.pass(
            0..input.len(),
            1,
            is_root.then_some(move |_| input),
            #[inline(always)]
            move |call, piece| {
                if is_root { Ok(()) } else { call.take(root, piece, 0, output) }
            },
        )
    }

    #[inline(never)]
    fn scatter(&mut self) -> Result<()> {
        let Collective { root, input, output, ref blocks, .. } = *self.collective;
        let (is_root, cell, after) = (root == self.group.rank(), self.cell_of(root), self.after());
        let block = is_root.then_some(move |nth| input.part(blocks.of(after(nth))));
        self.pass(
            0..output.len(),
            self.group.size() - 1,
            block,
            #[inline(always)]
            move |call, piece| {
                if is_root { Ok(()) } else { call.take(root, piece, cell, output) }
            },
        )?;
        if is_root {
            output.fill(input.part(blocks.of(root)));
        }
        Ok(())
    }

    #[inline(never)]
    fn gather(&mut self) -> Result<()> {
        let Collective { root, input, output, ref blocks, .. } = *self.collective;
        let (is_root, is_first) = (root == self.group.rank(), input.len() <= COPIED_FIRST);
        if is_root && is_first {
            output.part(blocks.of(root)).fill(input);
        }
        self.pass(
            0..input.len(),
            1,
            (!is_root).then_some(move |_| input),
            #[inline(always)]
            move |call, piece| {
                for rank in call.others().take(if is_root { usize::MAX } else { 0 }) {
                    call.take(rank, piece, 0, output.part(blocks.of(rank)))?;
                }
                Ok(())
            },
        )?;
        if is_root && !is_first {
            output.part(blocks.of(root)).fill(input);
        }
        Ok(())
    }

    #[inline(never)]
    fn allgather(&mut self) -> Result<()> {
        let Collective { input, output, ref blocks, .. } = *self.collective;
        let own = output.part(blocks.of(self.group.rank()));
        self.pass(
            0..blocks.longest(),
            1,
            Some(move |_| input),
            #[inline(always)]
            move |call, piece| {
                own.part(piece.within(own.len())).fill(input.part(piece.within(own.len())));
                for rank in call.others() {
                    call.take(rank, piece, 0, output.part(blocks.of(rank)))?;
                }
                Ok(())
            },
        )
    }

    #[inline(never)]
    fn alltoall(&mut self) -> Result<()> {
        let Collective { input, output, ref blocks, .. } = *self.collective;
        let (own, after) = (blocks.of(self.group.rank()), self.after());
        let block = Some(move |nth| input.part(blocks.of(after(nth))));
        self.pass(
            0..own.len(),
            self.group.size() - 1,
            block,
            #[inline(always)]
            move |call, piece| {
                let range = piece.within(own.len());
                output
                    .part(own.clone())
                    .part(range.clone())
                    .fill(input.part(own.clone()).part(range));
                for rank in call.others() {
                    call.take(rank, piece, call.cell_of(rank), output.part(blocks.of(rank)))?;
                }
                Ok(())
            },
        )
    }

    #[inline(never)]
    fn reduce(&mut self) -> Result<()> {
        let Collective { root, input, output, .. } = *self.collective;
        let is_root = root == self.group.rank();
        self.pass(
            0..input.len(),
            1,
            (!is_root).then_some(move |_| input),
            #[inline(always)]
            move |call, piece| {
                if is_root { call.add(piece, |_, _| 0, input, output) } else { Ok(()) }
            },
        )
    }

    /// Every rank adds the same items in the same order.
    #[inline(never)]
    fn allreduce(&mut self) -> Result<()> {
        let Collective { input, output, .. } = *self.collective;
        self.pass(
            0..input.len(),
            1,
            Some(move |_| input),
            #[inline(always)]
            move |call, piece| {
                let (sum, bytes) = (output.part(piece.within(input.len())), 0..piece.len);
                call.await_post(0, piece.step)?;
                for rank in 1..call.group.size() {
                    call.await_post(rank, piece.step)?;
                    let so_far = if rank == 1 {
                        call.posted(0, piece.step)?.part(bytes.clone())
                    } else {
                        sum.source()
                    };
                    call.combine(sum, so_far, call.posted(rank, piece.step)?.part(bytes.clone()))?;
                }
                Ok(())
            },
        )
    }

    #[inline(never)]
    fn reduce_scatter(&mut self) -> Result<()> {
        let Collective { input, output, ref blocks, .. } = *self.collective;
        let (own, after) = (input.part(blocks.of(self.group.rank())), self.after());
        let block = Some(move |nth| input.part(blocks.of(after(nth))));
        self.pass(
            0..blocks.longest(),
            self.group.size() - 1,
            block,
            #[inline(always)]
            move |call, piece| call.add(piece, Self::cell_of, own, output),
        )
    }

    /// Each rank adds up a share and posts that, for the root or for all. A round posts the items of one piece, adds
    /// those of the piece before, and takes the sums of the one before that.
    fn reduce_in_shares(&mut self) -> Result<()> {
        let Collective { kind, root, input, output, .. } = *self.collective;
        let (own, ranks, after) = (self.group.rank(), self.group.size(), self.after());
        let len = input.len().div_ceil(ranks).next_multiple_of(LINE);
        let share = |rank: usize| input.len().min(rank * len)..input.len().min((rank + 1) * len);
        let (most, receives) =
            (self.piece_len(len, ranks - 1), kind == Kind::Allreduce || own == root);
        let (mut items, mut sums): (Option<Piece>, Option<Piece>) = (None, None);
        for start in (0..len + 2 * most).step_by(most) {
            let block = Some(move |nth| input.part(share(after(nth))));
            let next = (start < len)
                .then(|| self.post_pieces(start..len.min(start + most), ranks - 1, block));
            let mut added = None;
            if let Some(piece) = std::mem::replace(&mut items, next.transpose()?) {
                let step = self.begin(piece.len);
                self.post_sums(
                    piece,
                    step,
                    input.part(share(own)),
                    receives.then(|| output.part(share(own))),
                )?;
                self.finish(piece.step);
                added = Some(Piece { step, ..piece });
            }
            if let Some(piece) = std::mem::replace(&mut sums, added) {
                let mut adders = self.others().filter(|_| receives);
                adders.try_for_each(|rank| self.take(rank, piece, 0, output.part(share(rank))))?;
                self.finish(piece.step);
            }
        }
        Ok(())
    }

    /// Adds a piece of this rank's share, into its own `sums` if it has some, and posts that for whoever else needs it.
    fn post_sums(
        &mut self,
        piece: Piece,
        step: Step,
        own: Source,
        sums: Option<Target>,
    ) -> Result<()> {
        let range = piece.within(own.len());
        if let Some(sums) = sums {
            self.add(piece, Self::cell_of, own, sums)?;
            return match self.collective.kind {
                Kind::Reduce => Ok(()),
                _ => self.post(step, |_, room| {
                    copy(room.part(0..range.len()), sums.source().part(range));
                    Ok(())
                }),
            };
        }
        self.others().try_for_each(|rank| self.await_post(rank, piece.step))?;
        self.post(step, |call, room| {
            let (sum, mut so_far) = (room.part(0..range.len()), own.part(range));
            for rank in call.others() {
                let at = Piece::cell(piece.len, call.cell_of(rank));
                call.combine(sum, so_far, call.posted(rank, piece.step)?.part(at..at + sum.len()))?;
                so_far = sum.source();
            }
            Ok(())
        })
    }

    /// Copies a piece of `block` from the `nth` cell of a rank's step.
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        rank: usize,
        piece: Piece,
        nth: usize,
        block: Target,
    ) -> Result<()> {
        let (room, at) = (block.part(piece.within(block.len())), Piece::cell(piece.len, nth));
        if room.len() != 0 {
            self.await_post(rank, piece.step)?;
            let from = self.posted(rank, piece.step)?.part(at..at + room.len());
            match self.collective.output.len() {
                STREAMED_FROM.. => room.fill_by(from, Stores::Streaming),
                _ => copy(room, from),
            }
        }
        Ok(())
    }

    /// Sets a piece of `sums` to that of this rank's `own` block, combined with a cell of each other rank's step.
    #[inline(always)]
    fn add(
        &mut self,
        piece: Piece,
        cell_of: impl Fn(&Self, usize) -> usize,
        own: Source,
        sums: Target,
    ) -> Result<()> {
        let range = piece.within(own.len());
        let (sum, mut so_far) = (sums.part(range.clone()), own.part(range));
        for rank in self.others() {
            let at = Piece::cell(piece.len, cell_of(self, rank));
            self.await_post(rank, piece.step)?;
            self.combine(sum, so_far, self.posted(rank, piece.step)?.part(at..at + sum.len()))?;
            so_far = sum.source();
        }
        Ok(())
    }

    /// From the next rank on, round the circle.
    #[inline(always)]
    pub(super) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.group.size() - 1).map(self.after())
    }

    /// The rank that the `nth` of this one's cells is for.
    #[inline(always)]
    pub(super) fn after(&self) -> impl Fn(usize) -> usize + Copy + use<> {
        let (own, ranks) = (self.group.rank(), self.group.size());
        move |nth| if own + 1 + nth < ranks { own + 1 + nth } else { own + 1 + nth - ranks }
    }

    /// Which of another rank's cells is for this one.
    #[inline(always)]
    pub(super) fn cell_of(&self, rank: usize) -> usize {
        let own = self.group.rank();
        if own > rank { own - rank - 1 } else { own + self.group.size() - rank - 1 }
    }
}
