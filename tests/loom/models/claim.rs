//! A receiver and a helper share out a message, in the steps of the engine's `fetch` and `help`.

use std::rc::Rc;

use loom::cell::Cell;

use crate::{
    race::{Race, Reached, explore},
    shm::{
        claim::{ClaimWord, Generation},
        ring::{self, Consumer, Producer},
        segment::Word,
    },
};

const CHUNKS: u32 = 3;
const KEPT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Chunk {
    /// The buffer's owner has it.
    Owned,
    /// A copy failed half way.
    Torn,
    Copied,
}

/// One claim word, and a receive buffer of plain memory for each of its generations.
struct Shared {
    word: Word,
    buffers: [[Cell<Chunk>; CHUNKS as usize]; 2],
}

impl Shared {
    fn copy(&self, generation: u8, index: u32, outcome: Chunk) {
        let before = self.buffers[usize::from(generation)][index as usize].replace(outcome);
        assert_ne!(before, Chunk::Copied, "chunk {index} was copied twice");
    }

    /// The owner reads and rewrites its buffer. loom panics if a helper's write is not before this.
    fn reuse(&self, generation: u8) -> [Chunk; CHUNKS as usize] {
        self.buffers[usize::from(generation)].each_ref().map(|chunk| chunk.replace(Chunk::Owned))
    }
}

struct Receiver {
    shared: Rc<Shared>,
    invitations: Producer,
    generation: u8,
    copied: u32,
}

impl Receiver {
    fn word(&self) -> ClaimWord<'_> {
        ClaimWord(&self.shared.word)
    }

    /// Opens the word, invites the helper, and copies the chunk that is not on offer.
    fn begin(&mut self, generation: u8) {
        self.shared.reuse(generation);
        self.word().open(Generation::new(generation.into()), KEPT, CHUNKS);
        self.invitations.push(&[generation]).unwrap();
        self.shared.copy(generation, 0, Chunk::Copied);
        (self.generation, self.copied) = (generation, KEPT);
    }

    fn copy_next(&mut self) -> bool {
        let claimed = self.copied < CHUNKS && self.word().claim_front();
        if claimed {
            self.shared.copy(self.generation, self.copied, Chunk::Copied);
            self.copied += 1;
        }
        claimed
    }

    /// The first chunk that the helper has copied.
    fn settle(&self) -> u32 {
        loop {
            match self.word().settled() {
                Some(first) => return first,
                None => loom::thread::yield_now(),
            }
        }
    }

    /// Returns how many chunks the helper copied.
    fn complete(&mut self) -> u32 {
        loop {
            while self.copy_next() {}
            if self.settle() <= self.copied {
                assert_eq!(self.shared.reuse(self.generation), [Chunk::Copied; CHUNKS as usize]);
                return CHUNKS - self.copied;
            }
        }
    }

    /// Returns how many chunks the helper copied. Just those between the two sides' are missing.
    fn cancel(&mut self) -> u32 {
        self.word().close();
        let missing = self.copied..self.settle();
        for (index, chunk) in (0..).zip(self.shared.reuse(self.generation)) {
            assert_eq!(chunk != Chunk::Copied, missing.contains(&index));
        }
        CHUNKS - missing.end
    }
}

/// Takes up each invitation that has come. Says whether it gave a chunk back.
fn help(shared: &Shared, mut invitations: Consumer, outcome: Chunk) -> bool {
    let word = ClaimWord(&shared.word);
    while let Some(&[generation]) = invitations.peek().unwrap() {
        invitations.pop();
        while let Some(index) = word.claim_back(Generation::new(generation.into())) {
            shared.copy(generation, index, outcome);
            word.let_go(outcome == Chunk::Copied);
            if outcome != Chunk::Copied {
                return true;
            }
        }
    }
    false
}

/// Runs `receive` against a helper whose copies all have this `outcome`. Returns both answers.
fn share(race: Race, outcome: Chunk, receive: fn(&mut Receiver) -> u32) -> (u32, bool) {
    let buffers = [(); 2].map(|()| [Chunk::Owned; CHUNKS as usize].map(Cell::new));
    let shared = Rc::new(Shared { word: Word::default(), buffers });
    let (invitations, inbound) = ring::channel(512).unwrap();
    let mut receiver = Receiver { shared: shared.clone(), invitations, generation: 0, copied: 0 };
    let helper = Rc::clone(&shared);
    let answers = race.run(move || receive(&mut receiver), move || help(&helper, inbound, outcome));
    assert_eq!([0, 1].map(|at| shared.reuse(at)), [[Chunk::Owned; CHUNKS as usize]; 2]);
    answers
}

pub(super) fn every_chunk_is_copied_once() {
    static HELPED: [Reached; 3] = [const { Reached::never() }; 3];
    explore(None, |race| {
        let (helped, _) = share(race, Chunk::Copied, |receiver| {
            receiver.begin(1);
            receiver.complete()
        });
        HELPED[helped as usize].note(true);
    });
    HELPED.iter().for_each(Reached::check);
}

pub(super) fn a_chunk_that_is_given_back_is_copied_by_the_receiver() {
    static GIVEN_BACK: Reached = Reached::never();
    explore(None, |race| {
        let (helped, given_back) = share(race, Chunk::Torn, |receiver| {
            receiver.begin(1);
            receiver.complete()
        });
        assert_eq!(helped, 0);
        GIVEN_BACK.note(given_back);
    });
    GIVEN_BACK.check();
}

pub(super) fn a_cancelled_buffer_is_never_written_again() {
    static HALF_WAY: Reached = Reached::never();
    for outcome in [Chunk::Copied, Chunk::Torn] {
        explore(None, move |race| {
            let (helped, _) = share(race, outcome, |receiver| {
                receiver.begin(1);
                receiver.cancel()
            });
            HALF_WAY.note(helped == 1);
        });
    }
    HALF_WAY.check();
}

pub(super) fn a_late_helper_keeps_out_of_the_next_message() {
    static HELPED_THE_SECOND: Reached = Reached::never();
    explore(Some(4), |race| {
        let (helped, _) = share(race, Chunk::Copied, |receiver| {
            receiver.begin(0);
            receiver.complete();
            receiver.begin(1);
            receiver.complete()
        });
        HELPED_THE_SECOND.note(helped != 0);
    });
    HELPED_THE_SECOND.check();
}
