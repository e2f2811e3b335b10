//! One-sided operations between two workers: their order, and their way through the lane.
//!
//! The [`origin`] queues what it is asked to do. Each step either bypasses the lane, if the engine
//! has a way, or becomes frames that the [`target`] serves as it makes progress.
//!
//! ```text
//! put, atomic   Put..., Atomic  ->
//! get, fetch    Get..., Fetch   ->    <- a Reply to each, in order
//! put by choice ConfirmedPut    ->    <- Reply
//! flush         Flush           ->    <- Reply, unless a reply has confirmed everything already
//! ```

mod access;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod model;
mod origin;
mod target;
#[cfg(test)]
mod tests;

pub(crate) use access::{Access, Action, Buffers, Bypass, Ending, Payload, Ways};
pub(crate) use frame::{Frame, Lease, Operator, Reply, Spot, Update, Width, WindowId};
pub(crate) use origin::Origin;
pub(crate) use target::Windows;

use super::wire::Violation;
use target::Target;

/// The most bytes of replies that an origin may ask for at once, and so make a target hold.
pub(crate) const REPLY_BUDGET: usize = 512 << 10;

/// What a reply with `len` bytes counts against [`REPLY_BUDGET`].
fn reply_cost(len: usize) -> usize {
    len + super::credit::OVERHEAD
}

/// Both roles towards one peer. `W` is what the engine knows of a peer's window.
#[derive(Debug)]
pub(crate) struct Exchange<W> {
    pub(crate) origin: Origin<W>,
    target: Target,
}

impl<W> Default for Exchange<W> {
    fn default() -> Self {
        Self { origin: Origin::default(), target: Target::default() }
    }
}

impl<W: Copy> Exchange<W> {
    /// Takes one frame. Call [`advance`](Self::advance) soon afterwards.
    pub(crate) fn on_frame(
        &mut self,
        frame: &[u8],
        frame_payload: usize,
        windows: &mut impl Windows,
        buffers: &mut impl Buffers,
    ) -> Result<(), Violation> {
        match Frame::decode(frame)? {
            (Frame::Reply(reply), payload) => self.origin.on_reply(reply, payload, buffers),
            (request, payload) => self.target.serve(request, payload, frame_payload, windows),
        }
    }

    /// Does what can be done now, on an open lane. True if more could be done without news from the
    /// peer, given room in the lane or another turn.
    pub(crate) fn advance(&mut self, frame_payload: usize, ways: &mut impl Ways<W>) -> bool {
        !self.target.reply(ways) | self.origin.advance(frame_payload, ways)
    }

    pub(crate) fn owes_reply(&self) -> bool {
        self.target.owes_reply()
    }

    /// Ends every operation, as soon as no transfer is left.
    pub(crate) fn lose(&mut self, buffers: &mut impl Buffers) {
        self.target = Target::default();
        self.origin.lose(buffers);
    }
}
