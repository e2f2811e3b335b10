//! Calling the service thread of a peer that keeps us waiting.
//!
//! A knock is a connection to the peer's listener that says nothing. It costs the peer some microseconds
//! of its core, so it comes only after nothing has moved for a while, and ever more seldom.

use std::time::Duration;

use super::{Local, listener};
use crate::protocol::PeerId;

const BETWEEN_LOOKS: Duration = Duration::from_micros(50);
/// For a peer that has not read our last frame, or says that it has more to send.
const SHORT_PATIENCE: Duration = Duration::from_micros(100);
/// Any other has probably not posted its receive yet, and then a knock changes nothing.
const LONG_PATIENCE: Duration = Duration::from_millis(10);
const LONGEST_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Knocks {
    /// The peers with open lanes.
    peers: Vec<(PeerId, Option<Waiting>)>,
    next_look: Duration,
}

#[derive(Debug)]
struct Waiting {
    /// What had passed through the lane when it began, and whether it was urgent.
    state: (u64, bool),
    due: Duration,
    patience: Duration,
}

impl Knocks {
    pub(super) fn open(&mut self, peer: PeerId) {
        self.peers.push((peer, None));
    }

    pub(super) fn close(&mut self, peer: PeerId) {
        self.peers.retain(|(other, _)| *other != peer);
    }
}

impl Local {
    pub(super) fn knock_if_due(&mut self, awaits: &dyn Fn(PeerId) -> bool, last: bool) -> Duration {
        let (now, mut soonest) = (self.pace.now(), Duration::MAX);
        if now < self.knocks.next_look && !last {
            return self.knocks.next_look - now;
        }
        self.knocks.next_look = now + BETWEEN_LOOKS;
        self.knocks.peers.retain_mut(|(peer, waiting)| {
            let Some(lane) = self.rings.link(*peer).map(|link| &link.lane) else { return false };
            let has_more = lane.peer_is_backlogged();
            // A sender that is turned away keeps nothing here, but is likely to try again.
            let is_refused = lane.outbound.was_full() && lane.outbound.is_last_unread();
            if !(has_more || is_refused || awaits(*peer)) {
                *waiting = None;
                return true;
            }
            let is_urgent = has_more || lane.outbound.is_last_unread();
            let state = (lane.inbound.position() + lane.outbound.position(), is_urgent);
            let patience = if is_urgent { SHORT_PATIENCE } else { LONG_PATIENCE };
            waiting.take_if(|waiting| waiting.state != state);
            let waiting = waiting.get_or_insert(Waiting { state, due: now + patience, patience });
            if now >= waiting.due {
                // If it fails, there is another.
                _ = listener::dial(
                    self.roster.address(*peer),
                    self.machine.config.socket_dir.as_deref(),
                );
                waiting.patience = LONGEST_PATIENCE.min(4 * waiting.patience);
                waiting.due = now + waiting.patience;
            }
            soonest = soonest.min(waiting.due - now);
            true
        });
        soonest
    }
}
