//! A scatter, gather or all-to-all whose blocks' lengths only their senders and receivers know.
//!
//! The first step tells each receiver its blocks' lengths, and every rank the longest, and so which steps follow.

use super::steps::{Boards, Call, LONGEST_STEP, MOST_RANKS, RING, boxed, copy};
use crate::{
    collective::{DISAGREEMENT, Kind, Result, Source, Target},
    shm::{
        LINE,
        boards::{INLINE, Sign},
        cma::{Cma, Guard},
        copy::prefetch,
    },
};

/// So much of each block goes with its head.
const FIRST_PIECE: usize = 4 << 10;
/// The length of a block, that of its sender's longest, and its address.
type Head = [usize; 3];
const HEAD: usize = size_of::<Head>();
const _: () = assert!(LONGEST_STEP / MOST_RANKS >= 2 * LINE);
/// The most that is read from another process at once.
const LONGEST_FETCH: usize = 1 << 30;

/// A block of which the first step has brought only the start.
struct Rest<'a> {
    sender: usize,
    address: usize,
    /// For all of it.
    room: Target<'a>,
}

impl<'a> Call<'a> {
    /// With a block for each rank, a board soon fills, and then each ring's worth costs every rank a turn on a crowded
    /// CPU. So the receivers read such blocks in their senders' memory.
    #[inline(always)]
    pub(super) fn fetches(&self, longest: usize) -> bool {
        let has_cells = self.collective.kind != Kind::Gather;
        has_cells && self.is_crowded() && longest.saturating_mul(self.group.size()) > RING
    }

    #[inline(never)]
    pub(super) fn move_unequal(&mut self) -> Result<()> {
        let (collective, own, after) = (self.collective, self.group.rank(), self.after());
        let (kind, input, output) = (collective.kind, collective.input, collective.output);
        let block_for = move |rank| match kind {
            Kind::Gather => input,
            Kind::Scatter => input.part(collective.blocks.of(rank)),
            _ => input.part(collective.outgoing.of(rank)),
        };
        let room_for = |rank| {
            if kind == Kind::Scatter { output } else { output.part(collective.blocks.of(rank)) }
        };
        let block = self.sends(own).then_some(move |nth| block_for(after(nth)));
        let cells = if kind == Kind::Gather { 1 } else { self.group.size() - 1 };
        let cell_of =
            move |call: &Self, rank| if kind == Kind::Gather { 0 } else { call.cell_of(rank) };

        let cell = if cells == 1 {
            FIRST_PIECE + LINE
        } else {
            (FIRST_PIECE + LINE).min(LONGEST_STEP / cells / LINE * LINE)
        };
        let (first, step) = (cell - HEAD, self.begin(cell * cells));
        let (mut longest, stamp) = (0, self.note);
        if let Some(block) = block {
            longest = (0..cells).map(|nth| block(nth).len()).fold(0, usize::max);
            let is_in_slot = cells == 1 && HEAD + longest <= INLINE;
            self.note = stamp ^ u64::from(is_in_slot);
            self.post(if is_in_slot { Boards::in_slot(step) } else { step }, |_, room| {
                for (at, block) in (0..cells).map(|nth| (nth * cell + HEAD, block(nth))) {
                    let head: Head = [block.len(), longest, block.raw().expose_provenance()];
                    copy(room.part(at..at + head[0].min(first)), block.part(0..head[0].min(first)));
                    room.part(at - HEAD..at).fill(Source::of(&head));
                }
                Ok(())
            })?;
            self.note = stamp;
        }
        let (has_own, is_short) =
            (kind == Kind::Alltoall || own == collective.root, longest <= first);
        if has_own && is_short {
            room_for(own).fill(block_for(own));
        }
        let mut rests = Vec::new();
        for sender in self.others() {
            if !self.sends(sender) {
                continue;
            }
            self.await_post(sender, step)?;
            let bytes = self.peek(sender, Boards::in_slot(step), stamp ^ 1);
            let bytes = bytes.map_or_else(|| self.posted(sender, step), Ok)?;
            let (at, mut head) = (cell_of(self, sender) * cell + HEAD, Head::default());
            // The copy would otherwise start only once the head has come.
            (at..bytes.len())
                .step_by(LINE)
                .take(9)
                .for_each(|at| prefetch(bytes.part(at..at).raw().cast()));
            Target::of(&mut head).fill(bytes.part(at - HEAD..at));
            let [len, theirs, address] = head;
            longest = longest.max(theirs);
            if self.receives(own) {
                let room = room_for(sender);
                (len <= room.len()).then_some(()).ok_or_else(|| boxed(DISAGREEMENT))?;
                copy(room.part(0..len.min(first)), bytes.part(at..at + len.min(first)));
                let rest = Rest { sender, address, room: room.part(0..len) };
                if len > first && !(self.fetches(theirs) && self.fetch(&rest, first)) {
                    rests.push(rest);
                }
            }
        }
        self.finish(step);

        if longest > first {
            let is_wanted = !self.fetches(longest) || self.is_any_left(!rests.is_empty())?;
            self.pass(first..longest, cells, block.filter(|_| is_wanted), |call, piece| {
                rests.iter().try_for_each(|it| {
                    call.take(it.sender, piece, cell_of(call, it.sender), it.room)
                })
            })?;
        }
        if has_own && !is_short {
            room_for(own).fill(block_for(own));
        }
        Ok(())
    }

    fn sends(&self, rank: usize) -> bool {
        let kind = self.collective.kind;
        kind == Kind::Alltoall || (rank == self.collective.root) == (kind == Kind::Scatter)
    }

    fn receives(&self, rank: usize) -> bool {
        self.collective.kind == Kind::Alltoall || !self.sends(rank)
    }

    /// Tells a sender, once its blocks have been fetched, whether any rank `has_rests` and so needs them on the boards.
    fn is_any_left(&mut self, has_rests: bool) -> Result<bool> {
        let (own, step) = (self.group.rank(), self.begin(1));
        if self.receives(own) {
            self.post(step, |_, room| {
                room.fill(Source::of(&[u8::from(has_rests)]));
                Ok(())
            })?;
        }
        let mut is_any_left = false;
        for rank in self.others() {
            if self.sends(own) && self.receives(rank) {
                self.await_post(rank, step)?;
                let mut is_left = [0_u8];
                Target::of(&mut is_left).fill(self.posted(rank, step)?);
                is_any_left |= is_left != [0];
            }
        }
        self.finish(step);
        Ok(is_any_left)
    }

    /// Reads a block from byte `start` on, unless the kernel refuses.
    fn fetch(&self, Rest { sender, address, room }: &Rest, start: usize) -> bool {
        let [process, guard, value] = [Sign::Process, Sign::GuardAddress, Sign::GuardValue]
            .map(|it| self.local.boards.sign(*sender, it));
        let mut cma = Cma::new(process as libc::pid_t, Guard { address: guard, value });
        self.local.may_use_cma
            && (start..room.len()).step_by(LONGEST_FETCH).all(|at| {
                let room = room.part(at..room.len().min(at + LONGEST_FETCH));
                // SAFETY: the room is valid to write.
                unsafe { cma.read((address + at) as u64, room.raw().cast(), room.len(), || false) }
                    .is_ok()
            })
    }
}
