//! Closing the untrusted clients that keep a worker waiting. One that stops in the middle of a message would otherwise
//! hold a receive for ever, and one that takes nothing, a send or a close.

use std::time::Duration;

use itertools::Itertools;

use super::{parts::Engine, records::Stranger};
use crate::{
    error::Loss,
    protocol::{MOST_WAITING, PeerId},
    shm::lane::CloseReason,
};

/// In each timeout.
const LOOKS: u8 = 8;

impl Engine {
    pub(super) fn watch_stranger(&mut self, peer: PeerId) {
        self.vigil.strangers.insert(peer, Stranger::default());
        self.vigil.next_look = self.vigil.next_look.min(self.time_of_next_look());
    }

    pub(super) fn time_to_next_look(&self) -> Duration {
        match self.vigil.next_look {
            Duration::MAX => Duration::MAX,
            time => time.saturating_sub(self.base.transport.now()),
        }
    }

    /// Says whether it has closed any.
    pub(super) fn look_at_strangers(&mut self) -> bool {
        if !self.time_to_next_look().is_zero() {
            return false;
        }
        let (base, mut stalled) = (&self.base, Vec::new());
        for (&peer, Stranger(marks)) in &mut self.vigil.strangers {
            let [assembly, pull] = base.protocol.inbound_marks(peer);
            let is_owed =
                base.protocol.awaits_taking(peer) || self.closings.iter().any(|it| it.peer == peer);
            let taken = base
                .transport
                .remote()
                .tcp
                .as_ref()
                .and_then(|tcp| tcp.outbound_mark(peer, is_owed));
            for ((last, looks), mark) in marks.iter_mut().zip([assembly, pull, taken]) {
                *looks = if mark.is_some() && *last == mark { *looks + 1 } else { 0 };
                *last = mark;
                stalled.extend((*looks == LOOKS).then_some(peer));
            }
        }
        let why =
            "it is an untrusted client, and has kept this worker waiting for NEARWIRE_TCP_TIMEOUT";
        stalled
            .iter()
            .for_each(|&peer| self.close(peer, Loss::Refused(why.into()), CloseReason::Closed));
        self.vigil.next_look =
            if self.vigil.strangers.is_empty() { Duration::MAX } else { self.time_of_next_look() };
        !stalled.is_empty()
    }

    /// For a front end that has started an operation at a peer's word, which only that peer can end.
    pub(crate) fn note_imposed(&mut self) {
        self.vigil.imposed += 1;
        if self.vigil.imposed.is_multiple_of(MOST_WAITING) && !self.vigil.strangers.is_empty() {
            let peers = self.base.requests.all_pending().filter_map(|(_, it)| it.peer.peer());
            let counts = peers.filter(|peer| self.vigil.strangers.contains_key(peer)).counts();
            for (peer, _) in counts.into_iter().filter(|&(_, count)| count > 2 * MOST_WAITING) {
                _ = self.close_soon(peer, super::Manner::Abrupt);
            }
        }
    }

    fn time_of_next_look(&self) -> Duration {
        self.base.transport.now().saturating_add(self.vigil.timeout / LOOKS.into())
    }
}
