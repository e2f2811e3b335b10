//! One collective's steps on the boards, and its waits for the other ranks.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
    sync::LazyLock,
    time::{Duration, Instant},
};

use crate::{
    Error, Group,
    collective::{ABORTED, Collective, DISAGREEMENT, Result, Source, Target, digest},
    mpi::{process::PROCESS, wait::Waiter},
    shm::{
        LINE,
        boards::{self, Sign, Step},
        copy::{overwrite, overwrites_unread},
        segment::Segment,
    },
};

/// Every rank may read every board in a step, so the work of more ranks would grow too fast.
pub(in crate::mpi) const MOST_RANKS: usize = 128;
/// A rank may be this many steps ahead of the slowest, or this many bytes.
const SLOTS: usize = 256;
pub(super) const RING: usize = 512 << 10;
/// Four steps may be unfinished, and a fifth's room lost at the ring's end.
pub(super) const LONGEST_STEP: usize = 96 << 10;
/// A block is cut into about this many pieces, within these lengths.
const PIECES: usize = 4;
const PIECE: Range<usize> = 16 << 10..64 << 10;
/// From this length, a string instruction is the faster copy where it does not fetch what it overwrites.
const LEAST_STRING: usize = 1 << 10;
/// Looks before the first pause. They take about a microsecond.
const SPINS: u32 = 1024;
/// A rank that has been awaited for this long gets a link, which would tell of its death.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);

pub(super) type Boards = boards::Boards<SLOTS, RING>;

pub(in crate::mpi) fn file_len(ranks: usize) -> usize {
    ranks * Boards::LEN
}

/// What one rank keeps of a communicator's boards.
#[derive(Debug)]
pub(in crate::mpi) struct Local {
    pub(super) boards: Boards,
    /// The ranks oversubscribe their CPUs, so each wait costs a turn on one.
    is_crowded: bool,
    pub(super) may_use_cma: bool,
    calls: u32,
    /// A hash of every call so far, so that no disagreement is overlooked for long.
    stamp: u64,
}

pub(super) struct Call<'a> {
    pub(super) local: &'a mut Local,
    pub(super) group: &'a Group,
    pub(super) collective: &'a Collective<'a>,
    waiter: Waiter<'a>,
    /// What goes with each post: the stamp, unless that tells which of two forms a step has.
    pub(super) note: u64,
}

/// The same piece of each block, in one step.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) step: Step,
    /// Where it lies in a block.
    pub(super) start: usize,
    pub(super) len: usize,
}

impl Local {
    pub(in crate::mpi) fn new(
        segment: Segment,
        group: &Group,
        is_crowded: bool,
        may_use_cma: bool,
    ) -> Self {
        static GUARD: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
        let boards = Boards::new(segment, group.rank(), group.size());
        boards.set_sign(Sign::Process, std::process::id().into());
        boards.set_sign(Sign::GuardAddress, std::ptr::from_ref(&*GUARD).expose_provenance() as u64);
        boards.set_sign(Sign::GuardValue, *GUARD);
        Self { boards, is_crowded, may_use_cma, calls: 0, stamp: 0 }
    }

    /// After an error, no other call may follow.
    #[inline(always)]
    pub(in crate::mpi) fn run(
        &mut self,
        group: &Group,
        collective: &Collective,
        waiter: Waiter,
    ) -> Result<()> {
        let [len, terms] = collective.terms();
        self.calls = self.calls.wrapping_add(1);
        self.stamp = digest([self.stamp ^ len, terms ^ (collective.kind as u64) << 32]);
        let result = match collective.flaw {
            Some(flaw) => Err(boxed(flaw.into())),
            None => Call { note: self.stamp, local: self, group, collective, waiter }.perform(),
        };
        if result.is_err() {
            self.boards.set_sign(Sign::Failed, 1);
        }
        result
    }
}

#[cold]
pub(super) fn boxed(error: Error) -> Box<Error> {
    Box::new(error)
}

impl Piece {
    /// What a block of this length has of it.
    #[inline(always)]
    pub(super) fn within(self, len: usize) -> Range<usize> {
        self.start.min(len)..(self.start + self.len).min(len)
    }

    /// Where the `nth` of a step's cells starts. Only short ones share a line.
    #[inline(always)]
    pub(super) fn cell(len: usize, nth: usize) -> usize {
        nth * if len < LINE { len } else { len.next_multiple_of(LINE) }
    }
}

impl Call<'_> {
    #[inline(always)]
    pub(super) fn combine(&self, out: Target, left: Source, right: Source) -> Result<()> {
        self.collective.combine(out, left, right)
    }

    #[inline(always)]
    pub(super) fn is_crowded(&self) -> bool {
        self.local.is_crowded
    }

    /// How much of a block of `len` bytes goes in one step, which has `cells` such pieces.
    #[inline(always)]
    pub(super) fn piece_len(&self, len: usize, cells: usize) -> usize {
        let wanted =
            if self.is_crowded() { len } else { (len / PIECES).clamp(PIECE.start, PIECE.end) };
        // A division is slow beside a short collective.
        if (wanted + LINE) * cells <= LONGEST_STEP {
            wanted.next_multiple_of(LINE)
        } else {
            LONGEST_STEP / cells / LINE * LINE
        }
    }

    /// Takes this `range` of every block through the boards. A step has a piece of each of `cells` blocks, if this rank
    /// has any `blocks`. It posts one step ahead of what it has `read`, so that the others need not wait for it.
    #[inline(always)]
    pub(super) fn pass<'b>(
        &mut self,
        range: Range<usize>,
        cells: usize,
        blocks: Option<impl Fn(usize) -> Source<'b>>,
        mut read: impl FnMut(&mut Self, Piece) -> Result<()>,
    ) -> Result<()> {
        let most = self.piece_len(range.len(), cells);
        if range.len() > most {
            return self.pass_pieces(range, (most, cells), blocks, read);
        }
        let piece = self.post_pieces(range, cells, blocks)?;
        read(self, piece)?;
        self.finish(piece.step);
        Ok(())
    }

    #[inline(never)]
    fn pass_pieces<'b>(
        &mut self,
        range: Range<usize>,
        (most, cells): (usize, usize),
        blocks: Option<impl Fn(usize) -> Source<'b>>,
        mut read: impl FnMut(&mut Self, Piece) -> Result<()>,
    ) -> Result<()> {
        let (mut start, mut unread) = (range.start, None);
        while start < range.end || unread.is_some() {
            let len = most.min(range.end - start);
            let next = if len == 0 {
                None
            } else {
                Some(self.post_pieces(start..start + len, cells, blocks.as_ref())?)
            };
            start += len;
            if let Some(piece) = std::mem::replace(&mut unread, next) {
                read(self, piece)?;
                self.finish(piece.step);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn post_pieces<'b>(
        &mut self,
        range: Range<usize>,
        cells: usize,
        blocks: Option<impl Fn(usize) -> Source<'b>>,
    ) -> Result<Piece> {
        let (start, len) = (range.start, range.len());
        let piece = Piece { step: self.begin(Piece::cell(len, cells)), start, len };
        if let Some(block) = blocks {
            self.post(
                piece.step,
                #[inline(always)]
                |_, room| {
                    for (nth, block) in (0..cells).map(|nth| (nth, block(nth))) {
                        let (bytes, at) =
                            (block.part(piece.within(block.len())), Piece::cell(len, nth));
                        copy(room.part(at..at + bytes.len()), bytes);
                    }
                    Ok(())
                },
            )?;
        }
        Ok(piece)
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, len: usize) -> Step {
        self.local.boards.begin(len)
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, step: Step) {
        self.local.boards.finish(step);
    }

    /// Waits for room for the last step that was begun, and has `write` fill that.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        step: Step,
        write: impl FnOnce(&Self, Target) -> Result<()>,
    ) -> Result<()> {
        let room = match self.local.boards.room(step) {
            Ok(room) => room,
            Err(_) => {
                self.wait(|boards| boards.look_for_room().map_or(Ok(()), Err))?;
                self.local.boards.room(step).expect("room stays")
            }
        };
        let mut result = Ok(());
        self.local.boards.post(
            room,
            self.note,
            #[inline(always)]
            |room| result = write(self, Target::of(room)),
        );
        result
    }

    /// Waits for what a rank posts in a step.
    #[inline(always)]
    pub(super) fn await_post(&mut self, rank: usize, step: Step) -> Result<()> {
        if self.local.boards.is_posted(rank, step.number()) {
            Ok(())
        } else {
            self.await_post_long(rank, step.number())
        }
    }

    /// What it has posted, once that has been waited for.
    #[inline(always)]
    pub(super) fn posted(&self, rank: usize, step: Step) -> Result<Source<'_>> {
        match self.peek(rank, step, self.note) {
            Some(bytes) => Ok(bytes),
            None => Err(boxed(DISAGREEMENT)),
        }
    }

    #[inline(always)]
    pub(super) fn peek(&self, rank: usize, step: Step, note: u64) -> Option<Source<'_>> {
        self.local.boards.peek(rank, step, note).map(Source::of)
    }

    #[inline(never)]
    fn await_post_long(&mut self, rank: usize, step: u64) -> Result<()> {
        let spins = if self.is_crowded() { 0 } else { SPINS };
        if (0..spins).any(|_| self.local.boards.is_posted(rank, step)) {
            return Ok(());
        }
        let mut looks = 0_u32;
        self.wait(|boards| {
            looks = looks.wrapping_add(1);
            // The rank would have to take its status back from whoever has read it.
            let is_left_out = looks.is_multiple_of(1 << 12) && boards.has_finished(rank, step);
            if is_left_out || boards.is_posted(rank, step) { Ok(()) } else { Err(rank) }
        })
    }

    /// Looks until `look` no longer names a rank to wait for.
    #[inline(never)]
    fn wait<T>(&mut self, mut look: impl FnMut(&mut Boards) -> Result<T, usize>) -> Result<T> {
        let (mut since, mut obstacle) = (None, Ok(()));
        self.waiter.has_news = true;
        loop {
            match look(&mut self.local.boards) {
                Ok(found) => return Ok(found),
                // What a rank has posted before it failed is still good, so the look comes after the obstacle's.
                Err(rank) => {
                    obstacle?;
                    let is_late = self.waiter.pause();
                    obstacle = if is_late {
                        self.check(rank, *since.get_or_insert_with(Instant::now))
                    } else {
                        Ok(())
                    };
                }
            }
        }
    }

    /// Whether a rank that has kept this one waiting can still come.
    #[cold]
    fn check(&mut self, rank: usize, since: Instant) -> Result<()> {
        let Local { boards, calls, stamp, .. } = &*self.local;
        let (ours, theirs) =
            (u64::from(*calls) << 32 | u64::from(*stamp as u32), boards.sign(rank, Sign::Waiting));
        boards.set_sign(Sign::Waiting, ours);
        if theirs != 0 && theirs >> 32 == ours >> 32 && theirs != ours {
            return Err(boxed(DISAGREEMENT));
        } else if boards.sign(rank, Sign::Failed) != 0 {
            return Err(boxed(ABORTED));
        } else if since.elapsed() < SUSPECT_AFTER {
            return Ok(());
        }
        let peer = self.group.peer(rank);
        let check = PROCESS.lock().enter(|engine| {
            engine.dial(peer);
            engine.poll(false);
            engine.check(peer)
        });
        check.unwrap_or(Err(Error::Forked)).map_err(boxed)
    }
}

/// To a board, or from one.
#[inline(always)]
pub(super) fn copy(to: Target, from: Source) {
    if from.len() >= LEAST_STRING && overwrites_unread() && to.len() == from.len() {
        // SAFETY: both are valid, and one is a board's, which no buffer of the program's overlaps.
        unsafe { overwrite(&*from.raw(), &mut *to.raw()) }
    } else {
        to.fill(from);
    }
}
