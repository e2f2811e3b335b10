//! Shared memory in which each of a few processes has a board. Only its owner writes to one, and any may read it.
//!
//! All go through the same numbered *steps*, and agree on the length of each. So a step's bytes have the same place
//! on every board, and nothing has to be matched or addressed. An owner may post a step or leave it out.
//!
//! ```text
//! status   how many steps the owner has finished, and its signs
//! slots    a line for each recent step: its number plus one, the owner's note, and its bytes if they fit
//! ring     the bytes of longer steps
//! ```
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{LINE, segment::Segment};

const WORD: usize = size_of::<u64>();
/// Cores fetch lines in pairs, and no slot should come with the status.
const STATUS: usize = 2 * LINE;
pub(crate) const INLINE: usize = LINE - 2 * WORD;

/// A word of the status that orders nothing.
#[derive(Clone, Copy)]
pub(crate) enum Sign {
    Waiting = 1,
    Failed,
    /// These are set before the first post, which orders them.
    Process,
    GuardAddress,
    GuardValue,
}

#[derive(Debug)]
pub(crate) struct Boards<const SLOTS: usize, const RING: usize> {
    segment: Segment,
    own: usize,
    owners: usize,
    /// How many steps have been begun, and finished.
    begun: u64,
    finished: u64,
    /// Every owner is known to have finished so many.
    all_finished: u64,
    /// How many bytes of the ring all steps have taken, and how many those before each recent step had.
    taken: u64,
    taken_before: [u64; SLOTS],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    number: u64,
    /// Of its bytes in a board.
    offset: usize,
    len: usize,
}

impl Step {
    #[inline(always)]
    pub(crate) fn number(self) -> u64 {
        self.number
    }
}

/// No owner is reading what a step is about to overwrite.
pub(crate) struct Room(Step);

impl<const SLOTS: usize, const RING: usize> Boards<SLOTS, RING> {
    /// The length of one board.
    pub(crate) const LEN: usize = STATUS + SLOTS * LINE + RING;

    /// The segment starts as zeros.
    pub(crate) fn new(segment: Segment, own: usize, owners: usize) -> Self {
        assert!(own < owners && owners * Self::LEN <= segment.len());
        Self {
            segment,
            own,
            owners,
            begun: 0,
            finished: 0,
            all_finished: 0,
            taken: 0,
            taken_before: [0; SLOTS],
        }
    }

    /// The unfinished steps must fit in the ring, with one to spare.
    #[inline(always)]
    pub(crate) fn begin(&mut self, len: usize) -> Step {
        let number = self.begun;
        self.begun += 1;
        self.taken_before[number as usize % SLOTS] = self.taken;
        if len <= INLINE {
            return Step { number, offset: Self::slot(number) + 2 * WORD, len };
        }
        assert!(len <= RING);
        if self.taken as usize % RING + len > RING {
            self.taken = self.taken.next_multiple_of(RING as u64);
        }
        let offset = Self::LEN - RING + self.taken as usize % RING;
        self.taken += len.next_multiple_of(LINE) as u64;
        Step { number, offset, len }
    }

    /// The same step, with the bytes in its slot in place of its own.
    #[inline(always)]
    pub(crate) fn in_slot(step: Step) -> Step {
        Step { offset: Self::slot(step.number) + 2 * WORD, len: INLINE, ..step }
    }

    /// For the last step that was begun. Otherwise it gives an owner that is too far behind.
    #[inline(always)]
    pub(crate) fn room(&mut self, step: Step) -> Result<Room, usize> {
        assert!(step.number + 1 == self.begun);
        let laggard = if self.is_clear() { None } else { self.look_for_room() };
        laggard.map_or(Ok(Room(step)), Err)
    }

    #[inline(never)]
    pub(crate) fn look_for_room(&mut self) -> Option<usize> {
        let counts = (0..self.owners).map(|owner| (self.finished_by(owner), owner));
        let (least, owner) = counts.min().expect("there is an owner");
        self.all_finished = least;
        (!self.is_clear()).then_some(owner)
    }

    #[inline(always)]
    fn is_clear(&self) -> bool {
        self.begun <= self.all_finished + SLOTS as u64
            && self.taken <= self.taken_before[self.all_finished as usize % SLOTS] + RING as u64
    }

    /// Has `write` fill in this owner's bytes of a step, and shows them to the others with the `note`.
    #[inline(always)]
    pub(crate) fn post(&self, Room(step): Room, note: u64, write: impl FnOnce(&mut [u8])) {
        let (board, slot) = (self.own * Self::LEN, self.own * Self::LEN + Self::slot(step.number));
        // SAFETY: they lie in our board. Their last readers have finished, and the next wait for the number.
        unsafe {
            self.segment.fill(board + step.offset, step.len, write);
            self.segment.fill(slot + WORD, WORD, |it| it.copy_from_slice(&note.to_ne_bytes()));
        }
        // Release: pairs with the load in `is_posted`.
        self.segment.word(slot).store(step.number + 1, Release);
    }

    #[inline(always)]
    pub(crate) fn is_posted(&self, owner: usize, step: u64) -> bool {
        // Acquire: pairs with the store in `post`.
        self.segment.word(owner * Self::LEN + Self::slot(step)).load(Acquire) == step + 1
    }

    /// An owner's bytes of an unfinished step, if it has posted them with this note.
    #[inline(always)]
    pub(crate) fn peek(&self, owner: usize, step: Step, note: u64) -> Option<&[u8]> {
        (step.number >= self.finished && self.is_posted(owner, step.number)).then_some(())?;
        let board = owner * Self::LEN;
        // SAFETY: they lie in that board, whose owner leaves them alone until we have finished the step.
        unsafe {
            (self.segment.bytes(board + Self::slot(step.number) + WORD, WORD)
                == note.to_ne_bytes())
            .then_some(())?;
            Some(self.segment.bytes(board + step.offset, step.len))
        }
    }

    /// Lets go of every board's bytes of this step, and of those before it.
    #[inline(always)]
    pub(crate) fn finish(&mut self, step: Step) {
        self.finished = self.finished.max(step.number + 1);
        // Release: pairs with the load in `finished_by`.
        self.segment.word(self.own * Self::LEN).store(self.finished, Release);
    }

    /// If so, whatever it has posted of the step can be seen.
    pub(crate) fn has_finished(&self, owner: usize, step: u64) -> bool {
        self.finished_by(owner) > step
    }

    pub(crate) fn set_sign(&self, sign: Sign, value: u64) {
        // Relaxed, as is the load: it guards nothing.
        self.segment.word(self.own * Self::LEN + sign as usize * WORD).store(value, Relaxed);
    }

    pub(crate) fn sign(&self, owner: usize, sign: Sign) -> u64 {
        self.segment.word(owner * Self::LEN + sign as usize * WORD).load(Relaxed)
    }

    fn finished_by(&self, owner: usize) -> u64 {
        // Acquire: pairs with the store in `finish`.
        self.segment.word(owner * Self::LEN).load(Acquire)
    }

    #[inline(always)]
    fn slot(number: u64) -> usize {
        STATUS + number as usize % SLOTS * LINE
    }
}
