//! How much of a ring is in use. A producer that wraps early leaves the other pages untouched.

use super::FRAMES;
use crate::shm::LINE;

/// What a frame needs that has come to the end of a short lap, in bytes from the start of the ring's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LapEnd {
    /// The span that holds it after a wrap, and with none.
    pub(crate) least: usize,
    pub(crate) to_go_on: usize,
    /// After a wrap it would have to wait for the consumer.
    pub(crate) would_wait: bool,
    pub(crate) is_one_line: bool,
}

impl LapEnd {
    pub(super) fn new(offset: usize, size: usize, would_wait: bool) -> Self {
        let least = FRAMES + size + LINE;
        Self { least, to_go_on: least + offset, would_wait, is_one_line: size == LINE }
    }
}

#[derive(Debug)]
pub(super) struct Lap {
    /// Frames end within this many bytes.
    pub(super) len: usize,
    /// Earlier laps may have left bytes up to here.
    reach: usize,
    is_whole: bool,
    may_wrap: bool,
    /// The room for a frame that has been refused at the end.
    asked: Option<usize>,
}

impl Lap {
    pub(super) fn whole(capacity: usize) -> Self {
        Self { len: capacity, reach: 0, is_whole: true, may_wrap: false, asked: None }
    }

    pub(super) fn set_span(&mut self, span: usize, capacity: usize, was_used: bool) {
        let reach = if was_used { self.reach.max(self.len + LINE) } else { 0 };
        // A span too short for the header is for a ring that is smaller than that too.
        let len = span.checked_sub(FRAMES + LINE).unwrap_or(span);
        *self = Self { reach, ..Self::whole(capacity) };
        if span < capacity {
            (self.len, self.is_whole) = (len, false);
        }
    }

    /// Whether a frame that takes `size` may start the next lap. If not, it is noted.
    pub(super) fn ask_to_wrap(&mut self, size: usize) -> bool {
        let may_wrap = self.is_whole || (self.may_wrap && size <= self.len);
        self.asked = (!may_wrap).then_some(size);
        may_wrap
    }

    pub(super) fn take_asked(&mut self) -> Option<usize> {
        self.asked.take()
    }

    pub(super) fn let_wrap(&mut self) {
        self.may_wrap = true;
    }

    /// Ends this lap, and says how far into the ring anything may have been left.
    pub(super) fn wrap(&mut self) -> usize {
        self.may_wrap = false;
        self.reach.max(self.len + LINE)
    }

    pub(super) fn note_zero_from(&mut self, offset: usize) {
        self.reach = self.reach.min(offset);
    }
}
