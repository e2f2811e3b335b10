//! The newest short unexpected messages, in a plain queue. Traffic in order never gets further.

use super::{
    message::{Arrival, Label, PeerId},
    wire::SHORT_PAYLOAD,
};
use crate::shm::copy::copy_slice;

/// The queue is emptied into the list before it takes more than this many.
const MOST: usize = 2048;

#[derive(Debug, Default)]
struct Entry {
    source: PeerId,
    len: u32,
    label: Label,
    bytes: [u8; SHORT_PAYLOAD],
}

#[derive(Debug, Default)]
pub(super) struct Recent {
    /// Those from `front` to `back` hold messages. Both go back to zero when the last is taken.
    entries: Vec<Entry>,
    front: usize,
    back: usize,
}

impl Entry {
    #[inline(always)]
    fn message(&self) -> Arrival {
        Arrival { source: self.source, label: self.label, len: self.len as usize }
    }
}

impl Recent {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.back == 0
    }

    /// False if the message is too long, or there is no room.
    #[inline(always)]
    pub(super) fn push(&mut self, message: Arrival, bytes: &[u8]) -> bool {
        let Some(entry) = self.entries.get_mut(self.back).filter(|_| bytes.len() <= SHORT_PAYLOAD)
        else {
            return false;
        };
        self.back += 1;
        (entry.source, entry.len, entry.label) =
            (message.source, bytes.len() as u32, message.label);
        copy_slice(bytes, &mut entry.bytes[..bytes.len()]);
        true
    }

    /// Makes room if there is none, unless too many messages are waiting.
    pub(super) fn make_room(&mut self) {
        if self.back < self.entries.len() {
            return;
        }
        if self.front > self.back / 2 {
            self.entries.rotate_left(self.front);
            (self.front, self.back) = (0, self.back - self.front);
        } else {
            self.entries.resize_with((2 * self.back).clamp(16, MOST), Entry::default);
        }
    }

    #[inline(always)]
    pub(super) fn front(&self) -> Option<(Arrival, &[u8])> {
        (!self.is_empty()).then_some(())?;
        let entry = &self.entries[self.front];
        Some((entry.message(), &entry.bytes[..entry.len as usize]))
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) {
        self.front += 1;
        if self.front == self.back {
            (self.front, self.back) = (0, 0);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Arrival> {
        self.entries[self.front..self.back].iter().map(Entry::message)
    }
}
