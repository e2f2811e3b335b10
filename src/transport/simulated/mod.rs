//! The transport between the ranks of a simulation.
//!
//! It decides nothing. It tells the scheduler what its rank has done, and is told the time, what has
//! arrived, and when to go on.
//!
//! A rank is switched out in `tick_due`, `sleep` and the copies. That is also where it is unwound when
//! it is stopped.

mod bulk;
pub(crate) mod ethernet;
mod fiber;
mod medium;
pub(crate) mod rails;

mod summary;

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

pub(crate) use fiber::{Cue, Fiber, Pause, is_stop};
use medium::Claims;
pub(crate) use medium::{Act, Medium, Parcel, Port, World, peer_of, rank_of};
pub(crate) use summary::FrameSummary;

use super::{Event, Idleness, Lanes, Next, Node, Reactor, Roster, loss_of};
use crate::{
    address::Address,
    error::Loss,
    numa::Site,
    protocol::{Flow, PeerId, Snapshot, wire::Head},
    shm::{
        heap::{Heap, HeapView},
        lane::CloseReason,
        ring::{Corrupt, footprint},
    },
};

/// As on hardware, a busy worker looks at its network's timers and calls only this often.
const TICK: Duration = Duration::from_millis(1);
/// A rank that makes more calls than this to no effect is taken to be polling.
const CALLS_BEFORE_SPIN: u32 = 4;

#[derive(Debug)]
struct LaneEnd {
    frames: VecDeque<(Vec<u8>, FrameSummary)>,
    own_claims: Claims,
    peer_claims: Claims,
    silent: bool,
    sent: Flow,
    read: Flow,
}

#[derive(Debug)]
pub(crate) struct Simulated {
    port: Port,
    heap: Arc<Heap>,
    /// The heap as a peer would map it.
    heap_view: Option<HeapView>,
    /// The peers that are no rank are numbered after those that are.
    roster: Roster,
    links: FxHashMap<PeerId, LaneEnd>,
    /// By rank: we have left it.
    left: Vec<bool>,
    ready: Vec<PeerId>,
    /// The first lane of the last round.
    led: Option<PeerId>,
    events: VecDeque<Event>,
    popped: Vec<u8>,
    idle_calls: u32,
    stopped: bool,

    next_tick: Duration,
}

impl Simulated {
    pub(crate) fn new(port: Port, heap: Arc<Heap>) -> Self {
        Self {
            left: vec![false; port.medium.addresses.len()],
            roster: Roster::of(
                (0..port.medium.addresses.len() as u32).map(|peer| {
                    Arc::clone(&port.medium.addresses[rank_of(port.rank, PeerId(peer))])
                }),
            ),
            next_tick: TICK,
            port,
            heap,
            heap_view: None,
            links: FxHashMap::default(),
            ready: Vec::new(),
            led: None,
            events: VecDeque::new(),
            popped: Vec::new(),
            idle_calls: 0,
            stopped: false,
        }
    }

    /// For each lane, the credit that has really gone out and come in.
    pub(crate) fn flows(&self) -> impl Iterator<Item = (PeerId, Flow, Flow)> {
        self.links.iter().map(|(&peer, link)| (peer, link.sent, link.read))
    }

    fn rank(&self, peer: PeerId) -> Option<usize> {
        (peer.index() < self.left.len()).then(|| rank_of(self.port.rank, peer))
    }

    /// Lets the other ranks run, and then takes in what has arrived.
    fn step(&mut self, pause: Pause) {
        self.stopped = self.port.pause(pause) == Cue::Stop;
        let own = self.port.rank;
        let Some(mut state) = self.port.enter() else { return };
        for (from, parcel) in std::mem::take(&mut state.ranks[own].arrived) {
            let peer = peer_of(own, from);
            self.idle_calls = 0;
            match parcel {
                Parcel::Hello if self.left[from] => {
                    state.acts.push(Act::Post(from, Parcel::End(Loss::Closed)));
                }
                Parcel::Hello => {
                    self.links.entry(peer).or_insert_with(|| LaneEnd::open(&mut state, own, from));
                    let site = Site::Local(state.ranks[from].place);
                    self.events.push_back(Event::Opened(peer, self.port.medium.terms, site));
                }
                Parcel::Frame(frame, summary) => {
                    if let Some(link) = self.links.get_mut(&peer).filter(|_| !self.left[from]) {
                        link.frames.push_back((frame, summary));
                        if !self.ready.contains(&peer) {
                            self.ready.push(peer);
                        }
                    }
                }
                Parcel::End(loss) => {
                    self.links.entry(peer).and_modify(|link| link.silent = true);
                    if !self.left[from] {
                        state.acts.push(Act::Lose(from, loss.clone()));
                        self.events.push_back(Event::Lost(peer, loss));
                    }
                }
            }
        }
    }
}

impl LaneEnd {
    /// Sends our `Hello`, which is a call or the answer to one.
    fn open(state: &mut World, own: usize, other: usize) -> Self {
        state.acts.push(Act::Post(other, Parcel::Hello));
        Self {
            frames: VecDeque::new(),
            own_claims: Arc::clone(&state.lane(other, own).claims),
            peer_claims: Arc::clone(&state.lane(own, other).claims),
            silent: false,
            sent: Flow::default(),
            read: Flow::default(),
        }
    }
}

fn count(flow: &mut Flow, summary: FrameSummary) {
    match summary {
        FrameSummary::Message { len, eager: true, .. } => flow.add_message(len),
        FrameSummary::Credit(bytes) | FrameSummary::Loan(bytes) => flow.credit += bytes,
        _ => {}
    }
}

impl Node for Simulated {
    fn roster(&self) -> &Roster {
        &self.roster
    }

    fn roster_mut(&mut self) -> &mut Roster {
        &mut self.roster
    }
}

impl Lanes for Simulated {
    fn dial(&mut self, peer: PeerId) {
        let why = match (self.rank(peer), self.port.enter()) {
            _ if self.links.contains_key(&peer) => return,
            (Some(rank), Some(mut state)) if !state.ranks[rank].gone => {
                self.links.insert(peer, LaneEnd::open(&mut state, self.port.rank, rank));
                return;
            }
            // Its call, or the news of its end, may be on the way still; it is ignored.
            (Some(_), _) => "its worker has gone",
            (None, _) => "it is not a rank of this simulation",
        };
        self.events.push_back(Event::Lost(peer, Loss::Unreachable(why.into())));
    }

    fn leave(&mut self, peer: PeerId, reason: CloseReason) {
        let Some(rank) = self.rank(peer) else { return };
        self.left[rank] = true;
        let Some(link) = self.links.get_mut(&peer) else { return };
        link.frames.clear();
        if let Some(mut state) = self.port.enter() {
            state.lane(self.port.rank, rank).left = true;
            state.acts.push(Act::Post(rank, Parcel::End(loss_of(reason, ""))));
        }
    }

    fn send_with(
        &mut self,
        peer: PeerId,
        head: &Head,
        len: usize,
        write: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        let (own, rank, head) = (self.port.rank, rank_of(self.port.rank, peer), head.bytes());
        let Some(link) = self.links.get_mut(&peer) else { return false };
        let room = footprint(head.len() + len);
        let used = self.port.enter().map(|mut state| state.lane(own, rank).used);
        if used.is_none_or(|used| used + room > self.port.medium.ring_bytes) {
            return false;
        }
        // Not zero, since a real ring lends old bytes. `write` is the user's, so no lock is held.
        let mut frame = vec![0xa5; head.len() + len];
        write(&mut frame[head.len()..]);
        frame[..head.len()].copy_from_slice(head);
        let summary = FrameSummary::of(&frame);
        count(&mut link.sent, summary);
        self.idle_calls = 0;
        if let Some(mut state) = self.port.enter() {
            state.lane(own, rank).used += room;
            state.acts.push(Act::Post(rank, Parcel::Frame(frame, summary)));
        }
        true
    }

    fn poll(&mut self) -> &[PeerId] {
        // The lane that came first last time goes last. New ones are in order of arrival.
        if self.ready.first().is_some_and(|&first| self.led == Some(first)) {
            self.ready.rotate_left(1);
        }
        self.ready.retain(|peer| self.links.get(peer).is_some_and(|link| !link.frames.is_empty()));
        self.led = self.ready.first().copied();
        &self.ready
    }

    fn peek(&mut self, peer: PeerId) -> Result<Option<&[u8]>, Corrupt> {
        Ok(self.links.get(&peer).and_then(|link| link.frames.front()).map(|(frame, _)| &frame[..]))
    }

    fn take(&mut self, peer: PeerId, range: Range<usize>) -> &[u8] {
        let Some(link) = self.links.get_mut(&peer) else { return &[] };
        let Some((frame, summary)) = link.frames.pop_front() else { return &[] };
        count(&mut link.read, summary);
        if let Some(mut state) = self.port.enter() {
            let rank = rank_of(self.port.rank, peer);
            let lane = state.lane(rank, self.port.rank);
            lane.used -= footprint(frame.len());
            if std::mem::take(&mut lane.wants_room) {
                state.acts.push(Act::Wake(rank));
            }
            state.acts.push(Act::Read(rank));
        }
        self.idle_calls = 0;
        self.popped = frame;
        &self.popped[range]
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn prepare_sleep(&mut self, blocked: &[PeerId]) {
        let Some(mut state) = self.port.enter() else { return };
        for &peer in blocked {
            state.lane(self.port.rank, rank_of(self.port.rank, peer)).wants_room = true;
        }
    }
}

impl Reactor for Simulated {
    fn now(&self) -> Duration {
        self.port.medium.lock().now
    }

    fn tick_due(&mut self) -> bool {
        let has_remotes = self.port.medium.rails != 0 || !self.roster.own().ips.is_empty();
        if has_remotes && self.port.medium.lock().was_active(self.port.rank) {
            self.idle_calls = 0;
        }
        self.idle_calls = self.idle_calls.saturating_add(1);
        self.step(self.idle_calls.checked_sub(CALLS_BEFORE_SPIN).map_or(Pause::Call, Pause::Spin));
        self.stopped || !self.events.is_empty() || (has_remotes && self.now() >= self.next_tick)
    }

    fn tick(&mut self) {
        self.next_tick = self.now().saturating_add(TICK);
    }

    /// As on hardware, a wait looks again before it first sleeps, and not between sleeps.
    fn pause(&mut self, idleness: &mut Idleness) -> Next {
        self.idle_calls = 0;
        if std::mem::replace(&mut idleness.rounds, 1) == 0 { Next::Poll } else { Next::Sleep }
    }

    fn sleep(&mut self, timeout: Duration, timer: Duration) {
        self.step(if timeout == Duration::MAX {
            Pause::Doze(timer)
        } else {
            Pause::Sleep(timeout.min(timer))
        });
    }

    /// The scheduler keeps the peer's service coming for as long as it works, so no knock is repeated.
    fn knock(&mut self, awaits: &dyn Fn(PeerId) -> bool, _: bool) -> Duration {
        let own = self.port.rank;
        let Some(mut state) = self.port.enter() else { return Duration::MAX };
        for &peer in self.links.keys() {
            let rank = rank_of(own, peer);
            if awaits(peer) || state.lane(rank, own).backlogged {
                state.acts.push(Act::Knock(rank));
            }
        }
        Duration::MAX
    }

    fn set_backlogged(&mut self, peer: PeerId, backlogged: bool) {
        if let (true, Some(mut state)) = (self.links.contains_key(&peer), self.port.enter()) {
            state.lane(self.port.rank, rank_of(self.port.rank, peer)).backlogged = backlogged;
        }
    }

    fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Where the rank is unwinding already, this makes every wait of its destructors fail. That takes a
    /// new peer's death each time, since a receive from any source is told of each death only once.
    fn stop(&mut self, unfinished: Snapshot) {
        self.port.leave_word(|| unfinished);
        self.port.unwind();
        self.roster.add(Address::new(0, Address::NO_HOST).into());
        let peers = self.roster.places();
        let first = if self.left.contains(&false) { 1 } else { peers - 1 };
        self.events.extend((first..peers).map(|peer| Event::Lost(PeerId(peer as u32), Loss::Died)));
        self.left.fill(true);
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        if let Some(mut state) = self.port.enter() {
            let rank_state = &mut state.ranks[self.port.rank];
            (rank_state.gone, rank_state.closed) = (true, true);
        }
    }
}
