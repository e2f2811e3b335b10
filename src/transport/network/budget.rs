//! The budget of queue pairs: which peers have links, which wait for them, and whose are closed to make room.
//!
//! A peer needs a seat before it gets a queue pair on any rail, and so do we at its end. Our unanswered calls take
//! half of the seats at most. The rest can always be freed for those who call us, so no ring of callers deadlocks.

use std::{collections::VecDeque, time::Duration};

use super::{
    Network,
    connect::LONGEST_WAIT,
    datagram::Body,
    peer::{Peer, PeerStatus, Phase},
};
use crate::protocol::PeerId;

/// A peer keeps its seat until it has been idle for the first, or has had it for the second.
const IDLE: Duration = Duration::from_millis(10);
const TURN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Seat {
    /// It has not needed one yet.
    None,
    Queued(Caller),
    /// No link has opened since it was seated.
    Taken(Caller),
    /// One has, at this time.
    Held(Duration),
    /// Since this time nothing more is posted, so that its links can close.
    Draining(Duration),
    /// Its links have closed, and nothing waits to be sent.
    Resting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Caller {
    We,
    Peer,
}

impl Seat {
    /// Whether it has no link by our own choice.
    pub(super) fn is_withheld(self) -> bool {
        matches!(self, Self::Queued(_) | Self::Resting)
    }

    #[inline]
    pub(super) fn may_post(self) -> bool {
        !matches!(self, Self::Queued(_) | Self::Draining(_) | Self::Resting)
    }
}

#[derive(Debug)]
pub(super) struct Budget {
    seats: usize,
    /// Some may have gone since the last census.
    seated: Vec<PeerId>,
    /// By [`Caller`]. An entry counts only while its peer's seat agrees.
    queues: [VecDeque<PeerId>; 2],
    /// The queues take turns, so that neither starves.
    next: Caller,
}

/// The seats that count against the budget.
struct Census {
    taken: usize,
    unanswered: usize,
    /// Those that will be free soon.
    draining: usize,
}

impl Budget {
    pub(super) fn new(seats: usize) -> Self {
        Self { seats, seated: Vec::new(), queues: Default::default(), next: Caller::Peer }
    }

    pub(super) fn has_queue(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
    }

    pub(super) fn unseat(&mut self, peer: PeerId) {
        self.seated.retain(|&other| other != peer);
    }

    /// How many of a queue could be seated, if there were room.
    fn demand(&self, caller: Caller, census: &Census) -> usize {
        let most = match caller {
            Caller::We => (self.seats / 2).saturating_sub(census.unanswered),
            Caller::Peer => self.seats,
        };
        self.queues[caller as usize].len().min(most)
    }
}

impl Network {
    /// Seats the peer, or else queues it. Returns whether it has a seat.
    pub(super) fn request_seat(&mut self, peer: PeerId, caller: Caller) -> bool {
        let seat = &mut self.peers[peer].seat;
        match (*seat, caller) {
            (Seat::None | Seat::Resting, _) | (Seat::Queued(Caller::We), Caller::Peer) => {
                *seat = Seat::Queued(caller);
            }
            _ => return !seat.is_withheld(),
        }
        if self.budget.seated.len() + self.pairs.most_halted() < self.budget.seats / 2
            && !self.budget.has_queue()
        {
            self.seat(peer, caller);
            return true;
        }
        self.budget.queues[caller as usize].push_back(peer);
        self.due = true;
        self.wake_at(self.last_tick);
        // A peer's call must be answered now, and ours can wait for the tick.
        if caller == Caller::Peer {
            self.fill_seats();
        }
        !self.peers[peer].seat.is_withheld()
    }

    /// The peer has queued our call, so it is alive and the rail works.
    pub(super) fn on_wait(&mut self, peer: PeerId) {
        let (now, timeout) = (self.last_tick, self.timeout_for(peer));
        let state = &mut self.peers[peer];
        if let Seat::Taken(_) = state.seat {
            (state.last_heard, state.deadline) = (now, Some(now + timeout));
            state.fallback.begin_patience();
            for link in state.links.iter_mut().filter(|link| link.phase == Phase::Down) {
                link.next_attempt = now + 2 * LONGEST_WAIT;
            }
        }
    }

    /// Whether the peer's `Connect` may be acted on. If not, it is told to wait.
    pub(super) fn seats_caller(&mut self, peer: PeerId) -> bool {
        let is_seated = self.request_seat(peer, Caller::Peer);
        if !is_seated {
            self.send_control(peer, Body::Wait);
        }
        is_seated
    }

    /// Seats those who wait, and begins to close the least recently used links for the rest.
    pub(super) fn review_seats(&mut self) {
        let census = self.fill_seats();
        if !self.budget.has_queue() {
            return;
        }
        let now = self.last_tick;
        let demand: usize =
            [Caller::We, Caller::Peer].map(|it| self.budget.demand(it, &census)).iter().sum();
        let held = self.budget.seated.iter().filter_map(|&peer| match self.peers[peer] {
            Peer { seat: Seat::Held(since), last_used, .. } => {
                Some(((last_used + IDLE).min(since + TURN), peer))
            }
            _ => None,
        });
        let mut held = Vec::from_iter(held);
        held.sort_by_key(|&(end, _)| end);
        for (end, peer) in held.into_iter().take(demand.saturating_sub(census.draining)) {
            if end <= now { self.begin_draining(peer) } else { self.wake_at(end) }
        }
        // By then a silent peer may have stopped counting.
        self.wake_at(now + LONGEST_WAIT.min(self.timeout / 8));
    }

    fn fill_seats(&mut self) -> Census {
        let mut census = self.census();
        while census.taken < self.budget.seats {
            let first = self.budget.next;
            let other = |caller| if caller == Caller::We { Caller::Peer } else { Caller::We };
            let has_demand = |&caller: &Caller| self.budget.demand(caller, &census) != 0;
            let Some(caller) = [first, other(first)].into_iter().find(has_demand) else { break };
            let waits = |state: &Peer| state.seat == Seat::Queued(caller) && state.is_active();
            let peer = self.budget.queues[caller as usize].pop_front();
            if let Some(peer) = peer.filter(|&peer| self.peers.get(peer).is_some_and(waits)) {
                self.seat(peer, caller);
                self.budget.next = other(caller);
                census.taken += 1;
                census.unanswered += usize::from(caller == Caller::We);
            }
        }
        census
    }

    /// A peer that is stopped or dead can neither open its links nor close them. It must not keep others from theirs,
    /// so after a while it does not count.
    fn census(&mut self) -> Census {
        let has_pairs = |state: &Peer| !matches!(state.status, PeerStatus::Left(_));
        self.budget.seated.retain(|&peer| self.peers.get(peer).is_some_and(has_pairs));
        let is_recent = |time: Duration| self.last_tick < time + self.timeout / 8;
        let vacating = self.pairs.most_halted();
        let mut census = Census { taken: vacating, unanswered: 0, draining: vacating };
        for state in self.budget.seated.iter().map(|&peer| &self.peers[peer]) {
            match state.seat {
                Seat::Taken(caller) if is_recent(state.last_heard) => {
                    census.unanswered += usize::from(caller == Caller::We);
                }
                Seat::Draining(since) if is_recent(since) => census.draining += 1,
                Seat::Held(_) => {}
                _ => continue,
            }
            census.taken += 1;
        }
        census
    }

    fn seat(&mut self, peer: PeerId, caller: Caller) {
        self.budget.seated.push(peer);
        self.peers[peer].seat = Seat::Taken(caller);
        let (now, timeout) = (self.last_tick, self.timeout_for(peer));
        let state = &mut self.peers[peer];
        (state.last_heard, state.deadline) = (now, Some(now + timeout));
        state.fallback.begin_patience();
        self.has_woken |= state.rests != 0;
        self.wake_at(now);
    }
}
