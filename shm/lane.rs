//! A ring each way between two workers, and the flags that let either stop polling.
//!
//! A sender looks at one flag after each frame. While the receiver polls the ring, that is all;
//! otherwise the sender rings the doorbell. To stop polling, the receiver clears the flag, runs a
//! heavy fence and looks at the ring once more, so no frame goes unnoticed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::{
    LINE,
    claim::ClaimWord,
    copy::prefetch,
    doorbell::Doorbell,
    fence::{Fences, fence},
    ring::{self, Consumer, Corrupt, Producer, PushError},
};

// Words in each ring's header, two lines apart because cores fetch lines in pairs.
/// Set by the receiver while it polls the ring.
const POLLED: usize = ring::SPARE;
/// Set by a sender that wants to be woken when the ring has room.
const WANTS_ROOM: usize = POLLED + 2 * LINE;
/// Set by the sender while it has frames that wait for room, or for its next call.
const BACKLOGGED: usize = WANTS_ROOM + 8;
/// Set by the sender to the bytes of the ring that it may use.
const SPAN: usize = BACKLOGGED + 8;
/// Set by the sender to its [`CloseReason`].
const CLOSE_REASON: usize = SPAN + 8;
/// The receiver's claim words, a line each.
const CLAIMS: usize = WANTS_ROOM + 2 * LINE;

pub(crate) const CLAIM_SLOTS: u32 = 48;
const _: () = assert!(CLAIMS + CLAIM_SLOTS as usize * LINE <= ring::FRAMES);

/// Wakes the peer from its sleep in the kernel.
pub(crate) trait Alarm {
    fn wake(&self);
}

/// Why a living worker left a lane. From then on, the buffers that it offered are not to be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum CloseReason {
    Closed = 1,
    Failed = 2,
    /// Its thread was unwinding, so the peer takes it for dead.
    Panicked = 3,
    /// It could hold no more of the peer's unexpected messages.
    Overrun = 4,
}

/// What is needed to notify the peer, and to wake it if it sleeps.
#[derive(Debug)]
pub(crate) struct DoorbellHandle<A> {
    pub(crate) doorbell: Doorbell,
    /// The number by which the peer knows this lane.
    pub(crate) lane: usize,
    pub(crate) alarm: A,
}

impl<A: Alarm> DoorbellHandle<A> {
    #[cold]
    fn ring(&self) {
        if self.doorbell.ring(self.lane) {
            self.alarm.wake();
        }
    }
}

#[derive(Debug)]
pub(crate) struct Lane<A> {
    pub(crate) outbound: Producer,
    pub(crate) inbound: Consumer,
    pub(crate) doorbell: DoorbellHandle<A>,
    pub(crate) fences: Fences,
}

impl<A: Alarm> Lane<A> {
    /// Writes a frame with `push`, and makes sure that the peer finds it. False if there is no room.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        push: impl FnOnce(&mut Producer) -> Result<(), PushError>,
    ) -> bool {
        let sent = push(&mut self.outbound).is_ok();
        // A frame that did not fit may have left a wrap mark, which the peer must pass to make room.
        if sent || self.outbound.offset() == 0 {
            self.notify();
        }
        sent
    }

    /// Starts to fetch all the lines of a send by the doorbell. Among many peers they have left the caches, and each
    /// would wait for the last.
    pub(crate) fn warm_all(&self) {
        self.outbound.warm();
        prefetch(self.outbound.segment().at(POLLED, 0));
        self.doorbell.doorbell.warm();
    }

    /// The same for reading a frame.
    pub(crate) fn warm_inbound(&self) {
        self.inbound.warm();
        prefetch(self.inbound.segment().at(SPAN, 0));
    }

    /// Makes sure that the peer notices what has just been stored in shared memory.
    #[inline(always)]
    pub(crate) fn notify(&self) {
        // Pairs with the heavy fence after `set_polled(false)`, which orders the relaxed flag.
        self.fences.light();
        if self.outbound.header::<POLLED>().load(Relaxed) == 0 {
            self.doorbell.ring();
        }
    }

    /// The oldest frame, which stays until it is popped from `inbound`. If there is one, `found` is
    /// called first.
    #[inline(always)]
    pub(crate) fn look(&mut self, found: impl FnOnce(&Producer)) -> Result<Option<&[u8]>, Corrupt> {
        let frame = self.inbound.look(|header| {
            // Pairs with the heavy fence after `ask_for_room`, which orders the relaxed flag.
            self.fences.light();
            let wants_room = header.word(WANTS_ROOM);
            if wants_room.load(Relaxed) != 0 && wants_room.swap(0, Relaxed) != 0 {
                self.doorbell.ring();
            }
        })?;
        if frame.is_some() {
            found(&self.outbound);
        }
        Ok(frame)
    }

    /// After `false`, run a heavy fence and [`look`](Self::look) before relying on the doorbell.
    pub(crate) fn set_polled(&self, polled: bool) {
        self.inbound.segment().word(POLLED).store(polled.into(), Relaxed);
    }

    /// Asks for the doorbell once there is room, and says whether that is news. It can be counted on after a heavy
    /// fence and another try.
    pub(crate) fn ask_for_room(&self) -> bool {
        // Relaxed: the heavy fence orders it.
        self.outbound.segment().word(WANTS_ROOM).swap(1, Relaxed) == 0
    }

    /// See [`Producer::set_span`].
    pub(crate) fn set_span(&mut self, span: usize) {
        self.outbound.set_span(span);
        // Relaxed: only a hint, which the next frame publishes.
        self.outbound.segment().word(SPAN).store(span as u64, Relaxed);
    }

    pub(crate) fn peer_span(&self) -> usize {
        self.inbound.segment().word(SPAN).load(Relaxed) as usize
    }

    /// Tells the peer whether more frames are to come than are in the ring.
    pub(crate) fn set_backlogged(&self, backlogged: bool) {
        // Relaxed: only a hint, which `notify` publishes to a peer that may be falling asleep.
        self.outbound.segment().word(BACKLOGGED).store(backlogged.into(), Relaxed);
        if backlogged {
            self.notify();
        }
    }

    #[inline]
    pub(crate) fn peer_is_backlogged(&self) -> bool {
        self.inbound.segment().word(BACKLOGGED).load(Relaxed) != 0
    }

    /// Takes back every buffer on offer to the peer. The caller may then change or free them.
    pub(crate) fn leave(&self, reason: CloseReason) {
        self.outbound.segment().word(CLOSE_REASON).store(reason as u64, Relaxed);
        // Pairs with the fence in `close_reason`: a peer that read a changed buffer sees the
        // reason. SeqCst rather than `Release`, so that unmapping the buffer cannot come first
        // either.
        fence(SeqCst);
    }

    /// `None` means that all that has been copied out of the peer's buffers so far is valid.
    pub(crate) fn close_reason(&self) -> Option<CloseReason> {
        // Pairs with the fence in `leave`, as the reader of a seqlock does.
        fence(Acquire);
        match self.inbound.segment().word(CLOSE_REASON).load(Relaxed) {
            0 => None,
            code => CloseReason::from_repr(code as usize).or(Some(CloseReason::Failed)),
        }
    }

    /// A claim word for a message that we receive.
    pub(crate) fn own_claim(&self, slot: u32) -> ClaimWord<'_> {
        ClaimWord(self.inbound.segment().word(claim_offset(slot)))
    }

    /// A claim word for a message that the peer receives.
    pub(crate) fn peer_claim(&self, slot: u32) -> ClaimWord<'_> {
        ClaimWord(self.outbound.segment().word(claim_offset(slot)))
    }
}

fn claim_offset(slot: u32) -> usize {
    CLAIMS + (slot % CLAIM_SLOTS) as usize * LINE
}
