//! How a worker learns which of the lanes that it does not poll have frames, and how it sleeps.
//!
//! One page per worker, mapped by all its peers: a bit for each lane, under a summary word with a
//! bit for each 64 lanes. The summary also holds the `ASLEEP` bit, so that ringing and falling
//! asleep are ordered by being updates of one word.

use std::{
    io,
    os::fd::{BorrowedFd, OwnedFd},
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::{
    LINE,
    copy::{prefetch, prefetch_for_write},
    segment::{self, Segment},
};

/// Lanes whose numbers are equal modulo this share a bit.
pub(crate) const BITS: usize = 63 * 64;

const SUMMARY: usize = 0;
const KNOCKS: usize = GROUPS + BITS / 8 + 2 * LINE;
/// The first lanes' bits are in the summary's line, so that ringing fetches only that.
const GROUPS: usize = 8;
/// It has a line to itself, which changes only when the worker begins and ends.
pub(super) const LIFE_LOCK: usize = (KNOCKS + 8).next_multiple_of(2 * LINE);
/// The bits of a robust lock's word that name its holder.
const HOLDER: u64 = 0x3fff_ffff;
const LEN: usize = LIFE_LOCK + LINE;
const ASLEEP: u64 = 1 << 63;

#[derive(Debug)]
pub(crate) struct Doorbell(Segment);

impl Doorbell {
    pub(crate) fn create() -> io::Result<OwnedFd> {
        segment::create_file("nearwire-doorbell", LEN as u64)
    }

    pub(crate) fn attach(file: BorrowedFd<'_>) -> io::Result<Self> {
        Segment::map(file, 0, LEN).map(Self)
    }

    /// Says that `lane` has news. True if the owner was asleep, and the caller must wake it.
    #[must_use]
    pub(crate) fn ring(&self, lane: usize) -> bool {
        let (group, bit) = (lane % BITS / 64, lane % 64);
        // Release: pairs with the swap of the group in `answer`, and publishes the news.
        self.0.word(GROUPS + 8 * group).fetch_or(1 << bit, Release);
        // Release: pairs with the swap of the summary in `answer`, and publishes the group's bit.
        let before = self.0.word(SUMMARY).fetch_or(1 << group, Release);
        // Every ringer wakes the owner, since the first might be killed before it does.
        before & ASLEEP != 0
    }

    /// A hint that it is about to be rung.
    pub(crate) fn warm(&self) {
        prefetch_for_write(self.0.at(SUMMARY, 0));
        prefetch(self.0.at(LIFE_LOCK, 0));
    }

    /// Whether the owner holds its [life lock](super::life_lock). One with no service thread never does.
    pub(crate) fn shows_life(&self) -> bool {
        // Relaxed: the caller fences after whatever this is to vouch for. Both architectures are little-endian.
        self.0.word(LIFE_LOCK).load(Relaxed) & HOLDER != 0
    }

    /// How often the owner's service thread has been called.
    pub(crate) fn knocks(&self) -> u64 {
        // Relaxed, here and below: only a hint.
        self.0.word(KNOCKS).load(Relaxed)
    }

    /// Whether the caller is to knock, since nobody has after the count was `seen`. That is brought up to date.
    pub(crate) fn claim_knock(&self, seen: &mut u64) -> bool {
        let next = seen.wrapping_add(1);
        let claim = self.0.word(KNOCKS).compare_exchange(*seen, next, Relaxed, Relaxed);
        *seen = claim.err().unwrap_or(next);
        claim.is_ok()
    }

    #[inline]
    pub(crate) fn has_rung(&self) -> bool {
        // Relaxed: `answer` does the acquiring.
        self.0.word(SUMMARY).load(Relaxed) != 0
    }

    /// For the owner: clears the bits that are set, and passes each to `rang`.
    pub(crate) fn answer(&self, mut rang: impl FnMut(usize)) {
        // Acquire, twice: pairs with the two releases in `ring`.
        for group in set_bits(self.0.word(SUMMARY).swap(0, Acquire) & !ASLEEP) {
            for bit in set_bits(self.0.word(GROUPS + 8 * group).swap(0, Acquire)) {
                rang(group * 64 + bit);
            }
        }
    }

    /// For the owner: runs `sleep` unless the bell has rung. Any later ringer is told to wake it.
    pub(crate) fn sleep_unless_rung(&self, sleep: impl FnOnce()) {
        if self.fall_asleep() {
            sleep();
            self.0.word(SUMMARY).fetch_and(!ASLEEP, Relaxed);
        }
    }

    /// For the owner: unless the bell has rung, tells ringers to wake it until its next `answer`.
    #[must_use]
    pub(crate) fn fall_asleep(&self) -> bool {
        // Relaxed: updates of one word are seen in one order, and these publish nothing else.
        self.0.word(SUMMARY).compare_exchange(0, ASLEEP, Relaxed, Relaxed).is_ok()
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}
