//! What an origin is asked to do, and what it asks of the engine.

use std::ops::Range;

use super::{Frame, Spot, Update};
use crate::{error::WindowError, protocol::OpId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Of this many bytes.
    Put(usize),
    Get(usize),
    Atomic(Update),
    /// An atomic whose old value is wanted.
    Fetch(Update),
    /// An atomic that must not pass the put before it.
    Signal(Update),
}

impl Action {
    /// The bytes of the window that it touches.
    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Put(len) | Self::Get(len) => len,
            Self::Atomic(update) | Self::Fetch(update) | Self::Signal(update) => {
                update.width as usize
            }
        }
    }

    #[inline(always)]
    pub(crate) fn is_copy(self) -> bool {
        matches!(self, Self::Put(_) | Self::Get(_))
    }

    /// Whether it brings something back from the window.
    #[inline(always)]
    pub(crate) fn reads(self) -> bool {
        matches!(self, Self::Get(_) | Self::Fetch(_))
    }
}

/// An operation's business with one place in a window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access<W> {
    pub(crate) op: OpId,
    pub(crate) window: W,
    pub(crate) spot: Spot,
    pub(crate) action: Action,
    /// The bytes that are done, or on their way.
    pub(crate) done: usize,
}

impl<W> Access<W> {
    /// The part of the operation's buffer that is next, up to `most` bytes.
    pub(crate) fn next(&self, most: usize) -> Range<usize> {
        self.done..self.action.len().min(self.done.saturating_add(most))
    }

    /// Where that part lies in the window.
    pub(crate) fn next_spot(&self) -> Spot {
        Spot { offset: self.spot.offset + self.done as u64, ..self.spot }
    }
}

/// How an operation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// With a fetch's old value.
    Done(u64),
    Failed(WindowError),
    Cancelled,
    Lost,
}

/// The keeper of the operations' buffers.
pub(crate) trait Buffers {
    /// Stores bytes in a get's buffer, always within its length.
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]);
    /// The protocol never names the operation again.
    fn end(&mut self, op: OpId, ending: Ending);
}

#[derive(Clone, Debug)]
pub(crate) enum Payload<'a> {
    Bytes(&'a [u8]),
    /// Part of a put's buffer.
    Of(OpId, Range<usize>),
}

/// What came of a try to go past the lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bypass {
    /// The next `len` bytes are done. `value` is an atomic's old value.
    Done { len: usize, value: u64 },
    /// A transfer has them. Its outcome goes to [`Origin::on_transfer`](super::Origin::on_transfer),
    /// with the operation only if it `holds` its buffer.
    Begun { len: usize, holds: bool },
    /// A transfer has the atomic. Its outcome goes to [`Origin::on_atomic`](super::Origin::on_atomic).
    Launched,
    /// The window is gone.
    Stale,
    /// Try again in the next round.
    Later,
    /// Try again when a transfer has ended.
    Wait,
    /// The rest must take the lane.
    Declined,
}

/// The ways to one peer.
pub(crate) trait Ways<W>: Buffers {
    /// Writes a frame. False if it must wait.
    fn transmit(&mut self, frame: Frame, payload: Payload<'_>) -> bool;
    /// Whether [`bypass`](Self::bypass) is worth a try.
    fn may_bypass(&self, access: &Access<W>) -> bool;
    /// Whether that would be an atomic by a card, which is in no order with the lane.
    fn is_for_card(&self, access: &Access<W>) -> bool;
    /// Whether the target is likely to carry out `access` sooner than a bypass would.
    fn prefers_lane(&self, access: &Access<W>) -> bool;
    /// Carries out the next part of `access` with no help from the target.
    fn bypass(&mut self, access: &Access<W>) -> Bypass;
    /// Begins whatever transfers it takes to be sure that the puts which have ended are in the
    /// target's memory, and says how many.
    fn read_back(&mut self) -> usize;
}
