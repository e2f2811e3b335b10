//! What the choice to lend credit is made from: how long each starved peer has been left waiting.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::protocol::{PeerId, Protocol};

/// A wait for something other than a starved peer lends to it once this has passed with no news.
pub(super) const QUIET_TIMEOUT: Duration = Duration::from_millis(250);
/// Less than this is not worth taking back from the allocator.
const WORTH_TRIMMING: usize = 8 << 20;

#[derive(Debug)]
pub(super) struct Lending {
    /// The most that all loans may add up to.
    pub(super) limit: usize,
    stalls: FxHashMap<PeerId, Stall>,
    /// The engine's count of news, and when it was first seen to be that.
    pub(super) quiet: (u64, Duration),
    /// A timeout is running, so no sleep may be long.
    pub(super) is_timing: bool,
    /// The most that has been lent since memory was last given back.
    pub(super) peak: usize,
    /// A poll with nothing else to wait for is a wait for active messages.
    pub(super) awaits_handlers: bool,
    /// The worker is shutting down, so more messages would only be lost.
    pub(super) is_closed: bool,
    /// The service has the engine. Whatever the owner has posted, it is not waiting for that yet.
    pub(super) is_owner_away: bool,
}

/// What has happened since a message of a starved peer's was last received.
#[derive(Debug, Default)]
pub(super) struct Stall {
    /// [`Protocol::freed`] at its start.
    freed: usize,
    pub(super) rounds: u32,
    /// A probe has found nothing, whatever its source.
    pub(super) has_probed: bool,
    /// Since the last loan, one has that this peer could satisfy.
    pub(super) is_sought: bool,
    /// [`Protocol::loans_taken`] at the last loan.
    pub(super) loans_taken: u64,
    /// When the wait for something else was first seen, since the last loan.
    pub(super) since: Option<Duration>,
}

impl Lending {
    pub(super) fn new(limit: usize) -> Self {
        let (stalls, quiet) = Default::default();
        Self {
            limit,
            stalls,
            quiet,
            is_timing: false,
            peak: 0,
            awaits_handlers: true,
            is_closed: false,
            is_owner_away: false,
        }
    }

    pub(super) fn longest_sleep(&self, protocol: &Protocol) -> Duration {
        let is_timing = self.is_timing && !self.is_closed && !protocol.starved().is_empty();
        if is_timing { QUIET_TIMEOUT } else { Duration::MAX }
    }

    /// Has the allocator give the memory of a flood back to the system, once most of it is free.
    pub(super) fn trim(&mut self, protocol: &Protocol) {
        if self.peak >= WORTH_TRIMMING && protocol.lent() <= self.peak / 8 {
            self.peak = protocol.lent();
            // SAFETY: it has no preconditions.
            #[cfg(all(target_env = "gnu", not(miri)))]
            #[allow(unsafe_code)]
            unsafe {
                libc::malloc_trim(0);
            }
        }
    }

    pub(super) fn release(&mut self, peer: PeerId) {
        self.stalls.remove(&peer);
    }

    pub(super) fn stall(&mut self, protocol: &Protocol, peer: PeerId) -> &mut Stall {
        let (stall, freed) = (self.stalls.entry(peer).or_default(), protocol.freed(peer));
        if stall.freed != freed {
            *stall = Stall { freed, loans_taken: stall.loans_taken, ..Stall::default() };
        }
        stall
    }
}
