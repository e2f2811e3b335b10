//! Whether to ask a local target for a short copy.
//!
//! One that is polling answers several times sooner than CMA copies. One that is computing keeps us waiting for
//! its service thread. So each slow answer is followed by a run of copies by CMA, ever longer while they go on.

use super::Rma;
use crate::{mover::Mover, protocol::PeerId};

pub(super) const LONGEST_ASKED: usize = 4 << 10;
const SHORTEST_RUN: u32 = 8;
const LONGEST_RUN: u32 = 4096;

#[derive(Debug, Default)]
pub(super) struct Attention {
    /// The accesses for which the target is still left alone.
    left: u32,
    /// The length of the last such run. Each access that is not part of one wears it down.
    run: u32,
    /// While the peer is among those that are watched: the bytes that had taken the lane at the last look.
    seen: Option<u64>,
}

impl Attention {
    pub(super) fn is_expected(&self) -> bool {
        self.left == 0
    }
}

impl Rma {
    /// For a front end whose clients know that a target's worker may have a part in any access.
    pub(in crate::engine) fn ask_targets(&mut self) {
        self.asked = Some(Vec::new()).filter(|_| self.movers.contains(Mover::Ring));
    }

    /// For each access that is queued.
    pub(super) fn count_access(&mut self, peer: PeerId) {
        let (Some(asked), attention) = (&mut self.asked, &mut self.links[peer.index()].attention)
        else {
            return;
        };
        if attention.left != 0 {
            attention.left -= 1;
            return;
        }
        attention.run = attention.run.saturating_sub(1);
        if attention.seen.replace(u64::MAX).is_none() {
            asked.push(peer);
        }
    }

    /// For a worker that has been idle for some microseconds since the last call, or `is_last` before a sleep.
    pub(in crate::engine) fn note_slow_targets(&mut self, is_last: bool) {
        let Some(asked) = &mut self.asked else { return };
        asked.retain(|peer| {
            let link = &mut self.links[peer.index()];
            let (attention, sent) = (&mut link.attention, link.accessed[Mover::Ring as usize]);
            let waits = link.exchange.as_ref().is_some_and(|it| it.origin.awaits_reply());
            let is_slow = waits && (is_last || attention.seen == Some(sent));
            if is_slow {
                attention.run = (4 * attention.run).clamp(SHORTEST_RUN, LONGEST_RUN);
                attention.left = attention.run;
            }
            attention.seen = (waits && !is_slow).then_some(sent);
            attention.seen.is_some()
        });
    }
}
