//! What a transport provides, by the kind of work.

use std::{any::Any, fmt::Debug, io, ops::Range, time::Duration};

use super::Roster;
use crate::{
    error::Loss,
    mover::Mover,
    numa::Site,
    protocol::{PeerId, Region, Snapshot, Terms, wire::Head},
    shm::{
        claim::ClaimWord, copy::Stores, lane::CloseReason, life_lock::LifeLock, poller::Poller,
        ring::Corrupt,
    },
};

/// A change in a peer's connection.
#[derive(Debug)]
pub(crate) enum Event {
    /// Its lane is ready. It may be a peer that dialled us, and so is new.
    Opened(PeerId, Terms, Site),
    /// Its lane will get no new frames, but may still hold some.
    Lost(PeerId, Loss),
    /// A listener has a client waiting.
    Called,
}

/// What a peer's goodbye means to us. `why` names the fault on its side, if it has said.
pub(crate) fn loss_of(reason: CloseReason, why: &str) -> Loss {
    match reason {
        CloseReason::Closed => Loss::Closed,
        CloseReason::Panicked => Loss::Died,
        CloseReason::Overrun => Loss::overrun(),
        CloseReason::Failed if why.is_empty() => {
            Loss::Refused("it has given this worker up".into())
        }
        CloseReason::Failed => Loss::Refused(format!("on its side, {why}").into()),
    }
}

impl From<Corrupt> for Loss {
    fn from(_: Corrupt) -> Self {
        Self::Corrupt("its ring was overwritten")
    }
}

/// Lanes of one kind. Each carries frames to one peer, in order and exactly once.
///
/// For a peer that it has no open lane to, `send_with` says false and `peek` finds nothing.
pub(crate) trait Lanes: Any + Send + Debug {
    /// Starts to open the lane, unless that has been done. The outcome is an [`Event`].
    fn dial(&mut self, peer: PeerId);
    /// Stops reading the lane, takes back our offers, and tells the peer.
    fn leave(&mut self, peer: PeerId, reason: CloseReason);
    fn next_event(&mut self) -> Option<Event>;

    /// Writes a frame, with `write` making its payload in place. False if the lane is full.
    fn send_with(
        &mut self,
        peer: PeerId,
        head: &Head,
        len: usize,
        write: &mut dyn FnMut(&mut [u8]),
    ) -> bool;

    /// Starts a round, and lists the lanes that may hold frames. Each round starts with another.
    fn poll(&mut self) -> &[PeerId];
    fn peek(&mut self, peer: PeerId) -> Result<Option<&[u8]>, Corrupt>;
    /// Removes the frame that `peek` found. Its bytes in `range` stay valid while frames are sent,
    /// until the next call that reads a lane, or gives one up.
    fn take(&mut self, peer: PeerId, range: Range<usize>) -> &[u8];

    /// Arranges for any frame, or room in the `blocked` lanes, to end the node's next sleep. The
    /// caller polls once more before it sleeps.
    fn prepare_sleep(&mut self, blocked: &[PeerId]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    FromPeer,
    ToPeer,
}

/// Part of a message, between a buffer of ours and one of a peer's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunk {
    pub(crate) mover: Mover,
    /// The start of each whole buffer.
    pub(crate) ours: *mut u8,
    pub(crate) theirs: Region,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) stores: Stores,
}

/// Why a mover did not move a chunk.
#[derive(Debug)]
pub(crate) enum MoveError {
    /// It will not work with this peer.
    Denied(io::Error),
    /// This buffer is out of its reach, or the peer is going away.
    Failed,
}

/// Copies between the processes of one node, past the lanes.
pub(crate) trait Bulk {
    /// Whether the peer's lane is open, and in shared memory.
    fn is_near(&self, peer: PeerId) -> bool;
    /// Whether a peer that we have left is certain never to touch our memory again.
    fn is_silent(&self, peer: PeerId) -> bool;
    /// Frees all that is held of a peer that we have left.
    fn forget(&mut self, peer: PeerId);

    /// Comes before the offer of a message, which the peer may want through the lane.
    fn note_offer(&mut self, _: PeerId, _len: usize) {}
    /// Whether the peer has too little of its ring for a message of this length, since it has many others to serve.
    fn is_cramped(&self, _: PeerId, _len: usize) -> bool {
        false
    }

    /// Where a buffer of ours lies in the shared heap, if it does.
    fn heap_offset(&self, address: usize, len: usize) -> Option<u64>;
    /// Copies a chunk of a message.
    ///
    /// # Safety
    /// Our buffer is valid for the chunk.
    unsafe fn copy(&mut self, peer: PeerId, chunk: Chunk, to: Direction) -> Result<(), MoveError>;
    /// The claim word in `slot` for a message that goes this way, until the peer is forgotten.
    fn claim(&self, peer: PeerId, slot: u32, message: Direction) -> Option<ClaimWord<'_>>;
    /// Makes sure that the peer looks at its claim words again.
    fn notify(&mut self, peer: PeerId);
    /// Lends `read` the bytes that the peer has offered from its heap, and then says whether the offer
    /// still stood. After an error, `read` has not been called.
    fn view(
        &mut self,
        peer: PeerId,
        offset: u64,
        len: usize,
        read: &dyn Fn(*const [u8]),
    ) -> Result<bool, MoveError>;

    /// Comes before each access to a window. Time may pass here, and nowhere in the access.
    #[inline(always)]
    fn approach(&mut self, _: PeerId, _: Mover, _: usize, _: Direction) -> Result<(), MoveError> {
        Ok(())
    }
    /// The start of the peer's heap, of which `len` bytes stay mapped until the next call, other than
    /// [`cross`](Self::cross).
    fn peer_heap(&mut self, peer: PeerId, len: usize) -> Result<*mut u8, MoveError>;
    /// Copies a chunk of a window by CMA.
    ///
    /// # Safety
    /// Our buffer is valid for the chunk, and we hold a pass for the peer's.
    unsafe fn cross(&mut self, peer: PeerId, chunk: Chunk, to: Direction) -> Result<(), MoveError> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(peer, chunk, to) }
    }
}

/// How long a blocking call has had nothing to do.
#[derive(Debug, Default)]
pub(crate) struct Idleness {
    pub(crate) rounds: u32,
    pub(crate) since: Option<Duration>,
}

/// What a blocking call should do after a [`Reactor::pause`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Poll,
    /// Long enough has passed that a tick may be due.
    Attend,
    Sleep,
}

/// The clock, and the ways to wait.
pub(crate) trait Reactor {
    fn now(&self) -> Duration;
    /// Whether it is time to look for events. Cheap enough to ask for every message.
    fn tick_due(&mut self) -> bool;
    /// For a sender that has just asked that: how many of its next sends need not.
    fn sends_to_skip(&mut self) -> u8 {
        0
    }
    fn tick(&mut self);

    /// Lets a moment pass in a blocking call.
    fn pause(&mut self, idleness: &mut Idleness) -> Next;
    /// Sleeps until there is news, the caller's `timeout` passes, or a remote lane's `timer` does.
    fn sleep(&mut self, timeout: Duration, timer: Duration);
    /// In place of `sleep`, for a caller that waits by itself until the poller is readable, and has
    /// emptied it with a `tick`. Says how long it may, at most `longest`. `None` if there is news.
    fn arm(&mut self, _longest: Duration) -> Option<Duration> {
        None
    }
    /// Whether a signal has ended a sleep since the last call.
    fn take_signal(&mut self) -> bool {
        false
    }
    /// What `sleep` waits on, if that is a descriptor.
    fn poller(&self) -> Option<&Poller> {
        None
    }

    /// For the service thread to hold, if peers would see it.
    fn life_lock(&self) -> Option<LifeLock> {
        None
    }

    /// Calls the service of the peers that have long been silent, though we `await` them or they have a
    /// backlog for us. Says how soon to ask again. It may put the question off, unless it is the `last`.
    fn knock(&mut self, awaits: &dyn Fn(PeerId) -> bool, last: bool) -> Duration;
    /// Tells a peer whether we have frames for it that are not yet in the lane.
    fn set_backlogged(&mut self, peer: PeerId, backlogged: bool);

    /// Whether the node wants its worker to end, after a tick or a sleep.
    fn is_stopped(&self) -> bool {
        false
    }
    /// Tells it what was unfinished. It then unwinds the caller, or reports every peer lost.
    fn stop(&mut self, _: Snapshot) {}
}

/// The machine that a worker runs on, and its lanes to the other workers there.
pub(crate) trait Node: Lanes + Bulk + Reactor {
    fn roster(&self) -> &Roster;
    fn roster_mut(&mut self) -> &mut Roster;
    /// Whether the loss that it has just reported only means that the peer is out of its own reach.
    fn is_elsewhere(&mut self, _: PeerId) -> bool {
        false
    }
    /// Frees the last of a peer that has been left. False if its number must not be used again.
    fn release(&mut self, _: PeerId) -> bool {
        false
    }
    /// Leaves the peers that have been answered, but are not yet known by an [`Event`].
    fn leave_callers(&mut self, _: CloseReason) {}
}
