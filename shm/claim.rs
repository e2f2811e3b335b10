//! The word through which a receiver and a helping sender share out the chunks of one message.
//!
//! The receiver claims from the front and the helper from the back, so a helper that is busy
//! elsewhere delays nothing, and each core sees the same half of a reused buffer every time. The
//! helper holds one chunk at a time. Until it lets go, it may be writing to the receiver's buffer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::segment::Word;

const INDEX_BITS: u32 = 19;
/// The most chunks into which a message may be cut.
pub(crate) const MAX_CHUNKS: u32 = (1 << INDEX_BITS) - 1;

/// Distinguishes successive uses of a word, so that a late helper cannot claim a chunk of the wrong
/// message. It wraps, but the lane cannot hold nearly that many help requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    pub(crate) fn new(count: u32) -> Self {
        Self(count & ((1 << 24) - 1))
    }
}

#[derive(Clone, Copy)]
struct Fields {
    generation: Generation,
    /// The helper may claim no more.
    closed: bool,
    /// The helper is copying chunk `back`.
    held: bool,
    /// The chunks `front..back` are unclaimed.
    front: u32,
    back: u32,
}

impl Fields {
    fn unpack(word: u64) -> Self {
        Self {
            generation: Generation((word >> 40) as u32),
            closed: word & 1 << 39 != 0,
            held: word & 1 << 38 != 0,
            front: (word >> INDEX_BITS) as u32 & MAX_CHUNKS,
            back: word as u32 & MAX_CHUNKS,
        }
    }

    fn pack(self) -> u64 {
        u64::from(self.generation.0) << 40
            | u64::from(self.closed) << 39
            | u64::from(self.held) << 38
            | u64::from(self.front & MAX_CHUNKS) << INDEX_BITS
            | u64::from(self.back & MAX_CHUNKS)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ClaimWord<'a>(pub(crate) &'a Word);

/// The receiver's side.
impl ClaimWord<'_> {
    /// Offers the chunks `kept..count`. The word's last use must have settled.
    pub(crate) fn open(self, generation: Generation, kept: u32, count: u32) {
        let state = Fields { generation, closed: false, held: false, front: kept, back: count };
        // Relaxed: the helper learns the generation from a frame, whose mark is a later release.
        self.0.store(state.pack(), Relaxed);
    }

    /// Claims the chunk after the receiver's last, unless the helper has it.
    pub(crate) fn claim_front(self) -> bool {
        // Acquire: pairs with the release in `let_go`. The chunk may be one that the helper has
        // given back half written, and those writes must come before ours.
        self.update(Acquire, |s| (s.front < s.back).then_some(Fields { front: s.front + 1, ..s }))
            .is_some()
    }

    /// Lets the helper claim no more.
    pub(crate) fn close(self) {
        // Relaxed: `settled` does the acquiring.
        self.update(Relaxed, |s| Some(Fields { closed: true, ..s }));
    }

    /// The index of the first chunk that the helper has copied, or `None` while it holds one. If
    /// the word is closed, or nothing below that is unclaimed, the helper will never touch the
    /// buffer again.
    pub(crate) fn settled(self) -> Option<u32> {
        // Acquire: pairs with the release in `let_go`.
        let state = Fields::unpack(self.0.load(Acquire));
        (!state.held).then_some(state.back)
    }
}

/// The helper's side.
impl ClaimWord<'_> {
    /// Claims the last unclaimed chunk. The helper must then [`let_go`](Self::let_go).
    pub(crate) fn claim_back(self, generation: Generation) -> Option<u32> {
        // Relaxed: the invitation has already ordered the receiver's use of its buffer before ours.
        let before = self.update(Relaxed, |s| {
            let available = s.generation == generation && !s.closed && s.front < s.back;
            available.then(|| Fields { held: true, back: s.back - 1, ..s })
        })?;
        Some(before.back - 1)
    }

    /// Ends the claim. A chunk that was not `copied` goes back to the receiver.
    pub(crate) fn let_go(self, copied: bool) {
        // Release: pairs with the acquires in `settled` and `claim_front`, and publishes the bytes.
        self.update(Release, |s| {
            Some(Fields { held: false, back: s.back + u32::from(!copied), ..s })
        });
    }

    fn update(
        self,
        order: std::sync::atomic::Ordering,
        change: impl Fn(Fields) -> Option<Fields>,
    ) -> Option<Fields> {
        let change = |word| change(Fields::unpack(word)).map(Fields::pack);
        self.0.fetch_update(order, Relaxed, change).ok().map(Fields::unpack)
    }
}
