//! Calling the service thread of a peer that keeps us waiting.
//!
//! A knock is a connection to the peer's listener that says nothing. It costs the peer some microseconds
//! of its core, so it comes only after nothing has moved for a while, and ever more seldom. One knock
//! serves all who wait for that peer.

use std::time::Duration;

use super::{Local, listener};
use crate::{protocol::PeerId, shm::preempted};

const BETWEEN_LOOKS: Duration = Duration::from_micros(50);
/// For a peer that has not read our last frame, or says that it has more to send.
const SHORT_PATIENCE: Duration = Duration::from_micros(100);
/// Any other has probably not posted its receive yet, and then a knock changes nothing.
const LONG_PATIENCE: Duration = Duration::from_millis(10);
const LONGEST_PATIENCE: Duration = Duration::from_secs(1);
/// Ranks that share cores keep each other waiting, and a knock would only add to the crowd. So any time in which this
/// thread has lost its core counts for so little.
const WHILE_PREEMPTED: Duration = Duration::from_micros(5);

#[derive(Debug, Default)]
pub(super) struct Knocks {
    /// The peers with open lanes.
    peers: Vec<(PeerId, Option<Waiting>)>,
    /// The time that counts towards patience, and when to look again by that clock.
    waited: Duration,
    next_look: Duration,
    /// The real time and the count of preemptions, when it was last brought up to date.
    read: (Duration, u64),
}

#[derive(Debug)]
struct Waiting {
    /// What had passed through the lane when it began, and whether it was urgent.
    state: (u64, bool),
    due: Duration,
    patience: Duration,
    /// The peer's count of knocks, when it began or was last due.
    knocks: u64,
}

impl Knocks {
    pub(super) fn open(&mut self, peer: PeerId) {
        self.peers.push((peer, None));
    }

    pub(super) fn close(&mut self, peer: PeerId) {
        self.peers.retain(|(other, _)| *other != peer);
    }

    fn advance(&mut self, now: Duration) {
        let (then, preemptions) = std::mem::replace(&mut self.read, (now, preempted::count()));
        let has_run = preemptions == self.read.1;
        self.waited += if has_run { now - then } else { WHILE_PREEMPTED.min(now - then) };
    }
}

impl Local {
    pub(super) fn knock_if_due(&mut self, awaits: &dyn Fn(PeerId) -> bool, last: bool) -> Duration {
        let real = self.pace.now();
        if real >= self.knocks.read.0 + BETWEEN_LOOKS || last {
            self.knocks.advance(real);
        }
        let (now, mut soonest) = (self.knocks.waited, Duration::MAX);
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
            // A peer that is working through a full ring is not away, though we have yet to get room.
            let moved = lane.inbound.position() + lane.outbound.position();
            let state = (moved.wrapping_add(lane.outbound.released()), is_urgent);
            let patience = if is_urgent { SHORT_PATIENCE } else { LONG_PATIENCE };
            waiting.take_if(|waiting| waiting.state != state);
            let (doorbell, due) = (&lane.doorbell.doorbell, now + patience);
            let waiting = waiting.get_or_insert_with(|| Waiting {
                state,
                due,
                patience,
                knocks: doorbell.knocks(),
            });
            if now >= waiting.due {
                if doorbell.claim_knock(&mut waiting.knocks) {
                    // If it fails, there is another.
                    _ = listener::dial(
                        self.roster.address(*peer),
                        self.machine.config.socket_dir.as_deref(),
                    );
                }
                waiting.patience = LONGEST_PATIENCE.min(4 * waiting.patience);
                waiting.due = now + waiting.patience;
            }
            soonest = soonest.min(waiting.due - now);
            true
        });
        soonest
    }
}
