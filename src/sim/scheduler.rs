//! Virtual time: which rank runs next, and when each parcel arrives.
//!
//! Whatever is due first happens first. The wires go before parcels, parcels before ranks, and
//! lower ranks before higher.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use rustc_hash::FxHashMap;

use super::{
    Fault, Layout, Rail, Sim, Timeline, costs, ethernet::Cables, plan::Plan, schedule::Moment,
    timeline::Entry, wires::HostPort,
};
use crate::{
    error::Loss,
    numa::Distance,
    transport::simulated::{
        Act, Cue, FrameSummary, Parcel, Pause, World,
        ethernet::Segment,
        rails::{Command, End, Packet, PairId, Timer},
    },
};

pub(super) const NEVER: Duration = Duration::MAX;
/// Longer than the network's default timeout for a first connection.
const SILENCE: Duration = Duration::from_secs(20 * 60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Life {
    Paused(Pause),
    Killed,
    #[default]
    Returned,
}

#[derive(Debug, Default)]
struct Actor {
    life: Life,
    due: Duration,
    /// It has been given its stall for this step, and so does not wake for news.
    stalled: bool,
    steps: u64,
    chunks: u64,
    /// The ranks that have connected to it.
    callers: Vec<usize>,
}

#[derive(Debug, Default)]
struct LaneTraffic {
    frames: u64,
    /// When the last parcel arrives. None passes another.
    last: Duration,
    unread: VecDeque<FrameSummary>,
    ended: bool,
}

pub(super) enum Event {
    /// A packet's last byte leaves. It is then this late, or with `None`, lost.
    Leave(Packet, Option<Duration>),
    Arrive(Packet),
    Timer(Timer),
    Segment(Segment),
    Cables,
    /// From one rank to another.
    Parcel(usize, usize, Parcel),
}

#[derive(Default)]
pub(super) struct Scheduler {
    pub(super) plan: Plan,
    pub(super) timeline: Timeline,
    actors: Vec<Actor>,
    agenda: BTreeSet<(Duration, usize)>,
    /// By time, by whether it is a parcel, and by order of scheduling.
    events: BTreeMap<(Duration, bool, u64), Event>,
    scheduled: u64,
    lanes: FxHashMap<(usize, usize), LaneTraffic>,
    pub(super) layout: Layout,
    pub(super) rails: Vec<Rail>,
    /// By host and rail.
    pub(super) ports: FxHashMap<(usize, u8), HostPort>,
    /// The packets from one rank to another.
    pub(super) packets: FxHashMap<(usize, usize), u64>,
    /// When the last packet of each flow leaves, and arrives.
    pub(super) flows: FxHashMap<(PairId, bool), [Duration; 2]>,
    /// The latest time for which anything is scheduled other than network timers, keepalive probes
    /// and repeated connection requests.
    pub(super) active_until: Duration,
    /// After this long with only network timers firing, the run is deadlocked.
    longest_silence: Duration,
    has_service: bool,
    pub(super) cables: Cables,
}

impl Scheduler {
    pub(super) fn new(sim: &Sim, state: &mut World) -> Self {
        let mut scheduler = Self {
            plan: Plan::new(sim),
            actors: (0..sim.ranks).map(|_| Actor::default()).collect(),
            layout: sim.layout,
            rails: sim.rails.clone(),
            longest_silence: SILENCE
                + 2 * sim.config.rdma_timeout.max(sim.config.tcp_timeout).unwrap_or_default(),
            cables: Cables::new(sim),
            timeline: Timeline::new(sim),
            has_service: sim.config.service,
            ..Self::default()
        };
        for rank in 0..sim.ranks {
            scheduler.paused(rank, Some(Pause::Work(Duration::ZERO)), state);
        }
        scheduler
    }

    pub(super) fn life(&self, rank: usize) -> Life {
        self.actors[rank].life
    }

    pub(super) fn is_stalled(&self, rank: usize) -> bool {
        self.actors[rank].stalled
    }

    /// The messages that `rank` has not taken from their lanes, with their sources.
    pub(super) fn unread(&self, rank: usize) -> impl Iterator<Item = (usize, FrameSummary)> {
        let lanes =
            self.actors[rank].callers.iter().map(move |&from| (from, &self.lanes[&(from, rank)]));
        lanes
            .flat_map(|(from, lane)| lane.unread.iter().map(move |&summary| (from, summary)))
            .filter(|(_, summary)| matches!(summary, FrameSummary::Message { .. }))
    }

    /// Moves time on to the next step of any rank. `None` if there will never be one.
    pub(super) fn next(&mut self, state: &mut World) -> Option<(usize, Cue)> {
        loop {
            let due = self.agenda.first().map_or(NEVER, |&(due, _)| due);
            if let Some(first) = self.events.first_entry().filter(|first| first.key().0 <= due) {
                let ((time, ..), event) = first.remove_entry();
                self.happen(time, event, state);
                continue;
            }
            let (now, rank) = self.agenda.pop_first()?;
            // Workers with rails probe each other for ever, and that must not hide a deadlock.
            let silence = now.saturating_sub(self.active_until);
            if matches!(self.actors[rank].life, Life::Paused(Pause::Doze(_)))
                && silence > self.longest_silence
            {
                return None;
            }
            state.now = now;
            if let Some(cue) = self.begin_step(rank, state) {
                return Some((rank, cue));
            }
        }
    }

    fn happen(&mut self, time: Duration, event: Event, state: &mut World) {
        if matches!(event, Event::Parcel(_, to, _) if state.ranks[to].gone) {
            return;
        }
        state.now = time;
        match event {
            Event::Leave(packet, late) => self.leave(packet, late, state),
            Event::Arrive(packet) => self.arrive(packet, state),
            Event::Segment(segment) => self.take_segment(segment, state),
            Event::Cables => self.review_cables(state),
            Event::Timer(timer) => state.cards.on_timer(timer),
            Event::Parcel(from, to, parcel) => {
                if state.ranks[to].knocked || matches!(parcel, Parcel::Hello) {
                    self.knock(to, state);
                }
                state.ranks[to].arrived.push((from, parcel));
                return self.wake(to, time);
            }
        }
        self.obey_devices(state);
    }

    /// `None` if the rank stalls or dies instead.
    fn begin_step(&mut self, rank: usize, state: &mut World) -> Option<Cue> {
        let (actor, now) = (&mut self.actors[rank], state.now);
        let Life::Paused(pause) = actor.life else { return None };
        // Fruitless polls are not numbered, so that other steps keep their numbers as timing changes.
        if matches!(pause, Pause::Spin(_)) {
            return Some(Cue::Go);
        }
        if !std::mem::take(&mut actor.stalled)
            && let Some(time) = self.plan.lateness(Moment::Step { rank, step: actor.steps })
        {
            actor.stalled = true;
            self.timeline.record(now, rank, Entry::Stalls(time));
            self.set_due(rank, now.saturating_add(time));
            // A seed stalls the steps of an idle rank too, but never for this long.
            if time > Duration::from_secs(1) {
                self.expect(now.saturating_add(time));
            }
            return None;
        }
        actor.steps += 1;
        let Pause::Copy { peer, mover, len, helping } = pause else { return Some(Cue::Go) };
        let chunk = actor.chunks;
        actor.chunks += 1;
        // At the end of the copy's time, so that the peer may be waiting for nothing else.
        if self.plan.strikes(Fault::KillInCopy { rank, chunk }) {
            self.end(rank, Life::Killed, state);
            return None;
        }
        let cue = if self.plan.strikes(Fault::MoverDenied { rank, chunk }) {
            Cue::DenyCopy
        } else if self.plan.strikes(Fault::MoverFails { rank, chunk }) {
            Cue::FailCopy
        } else {
            Cue::Go
        };
        let fails = cue != Cue::Go;
        self.timeline.record(now, rank, Entry::Copies { peer, mover, len, helping, fails });
        Some(cue)
    }

    /// Carries out what `rank` has done in its step.
    pub(super) fn carry_out(&mut self, rank: usize, state: &mut World) {
        let (now, mut acts) = (state.now, std::mem::take(&mut state.acts));
        for act in acts.drain(..) {
            match act {
                Act::Post(to, parcel) => self.post(rank, to, parcel, state),
                Act::Read(from) => {
                    let lane = self.lanes.entry((from, rank)).or_default();
                    if let Some(summary) = lane.unread.pop_front() {
                        self.timeline.record(now, rank, Entry::Reads { from, summary });
                    }
                }
                Act::Lose(peer, loss) => {
                    let closed = loss == Loss::Closed;
                    self.timeline.record(now, rank, Entry::Loses { peer, closed });
                }
                Act::Wake(other) => self.wake(other, now),
                Act::Knock(other) => self.knock(other, state),
                Act::Rail(rail, change) => {
                    self.change(End { rank, rail }, change, state);
                    self.obey_devices(state);
                }
                Act::Cable(change) => self.change_cable(rank, change, now),
                Act::Note(text) => self.timeline.record(now, rank, Entry::Note(text)),
            }
        }
        state.acts = acts;
        self.obey_devices(state);
    }

    fn obey_devices(&mut self, state: &mut World) {
        let now = state.now;
        self.obey_sockets(state);
        while !state.cards.commands.is_empty() {
            for command in std::mem::take(&mut state.cards.commands) {
                match command {
                    Command::Send(packet) => self.send(packet, state),
                    Command::Timer(wait, timer) => self.schedule(now + wait, Event::Timer(timer)),
                    Command::Notify(rank) => {
                        self.knock(rank, state);
                        // A sleeper must have armed its card.
                        let polls = matches!(self.life(rank), Life::Paused(Pause::Spin(_)));
                        if polls || state.cards.has_rung(rank) {
                            self.wake(rank, now);
                        }
                    }
                    Command::NewQueuePair => self.expect(now),
                    Command::RetriesExceeded(End { rank, rail }, peer) => {
                        self.timeline.record(now, rank, Entry::RetriesOut { peer, rail });
                    }
                }
            }
        }
    }

    /// Plans the rank's next step. With no pause, it has returned.
    pub(super) fn paused(&mut self, rank: usize, pause: Option<Pause>, state: &mut World) {
        let Some(pause) = pause else { return self.end(rank, Life::Returned, state) };
        if self.plan.strikes(Fault::Kill { rank, step: self.actors[rank].steps }) {
            return self.end(rank, Life::Killed, state);
        }
        let time = match pause {
            Pause::Call => costs::CALL,
            Pause::Spin(count) => costs::spin(count),
            Pause::Sleep(time) | Pause::Doze(time) | Pause::Work(time) => time,
            Pause::Copy { peer, mover, len, .. } => {
                costs::chunk(mover, len, distance(state, rank, peer))
            }
            Pause::Die => return self.end(rank, Life::Killed, state),
        };
        self.actors[rank].life = Life::Paused(pause);
        let due = state.now.saturating_add(time);
        self.set_due(rank, due);
        if matches!(pause, Pause::Sleep(_) | Pause::Work(_) | Pause::Spin(_)) {
            self.expect(due);
        }
        if state.ranks[rank].knocked && !state.ranks[rank].arrived.is_empty()
            || state.ethernet.has_ready(rank)
        {
            self.knock(rank, state);
        }
        let rung = matches!(pause, Pause::Sleep(_) | Pause::Doze(_)) && state.cards.has_rung(rank);
        if rung || state.ethernet.has_ready(rank) || !state.ranks[rank].arrived.is_empty() {
            self.wake(rank, state.now);
        }
    }

    /// Tells every rank with a lane to this one that it has gone, unless it has said so itself.
    fn end(&mut self, rank: usize, life: Life, state: &mut World) {
        let entry = if life == Life::Killed { Entry::Dies } else { Entry::Returns };
        self.timeline.record(state.now, rank, entry);
        self.actors[rank].life = life;
        state.ranks[rank].gone = true;
        self.expect(state.now);
        state.cards.remove(rank);
        state.ethernet.remove(rank);
        self.obey_devices(state);
        let loss = if state.ranks[rank].closed { Loss::Closed } else { Loss::Died };
        for other in 0..self.actors.len() {
            if self.lanes.contains_key(&(rank, other)) || self.lanes.contains_key(&(other, rank)) {
                self.post(rank, other, Parcel::End(loss.clone()), state);
            }
        }
    }

    fn post(&mut self, from: usize, to: usize, parcel: Parcel, state: &World) {
        let lane = self.lanes.entry((from, to)).or_default();
        if lane.ended {
            return;
        }
        let distance = distance(state, from, to);
        let (mut busy, mut late) = (Duration::ZERO, Duration::ZERO);
        if !matches!(parcel, Parcel::Hello) {
            late =
                self.plan.lateness(Moment::Frame { from, to, frame: lane.frames }).unwrap_or(late);
            lane.frames += 1;
        }
        match &parcel {
            Parcel::Hello => self.actors[to].callers.push(from),
            Parcel::Frame(bytes, summary) => {
                busy = costs::frame(bytes.len(), distance);
                lane.unread.push_back(*summary);
                self.timeline.record(state.now, from, Entry::Sends { to, summary: *summary, late });
            }
            Parcel::End(_) => lane.ended = true,
        }
        let unhindered = state.now.saturating_add(costs::latency(distance)).saturating_add(late);
        lane.last = lane.last.max(unhindered).saturating_add(busy);
        let arrives = lane.last;
        self.schedule(arrives, Event::Parcel(from, to, parcel));
        self.expect(arrives);
    }

    pub(super) fn schedule(&mut self, due: Duration, event: Event) {
        if due != NEVER {
            self.scheduled += 1;
            self.events.insert((due, matches!(event, Event::Parcel(..)), self.scheduled), event);
        }
    }

    pub(super) fn expect(&mut self, news: Duration) {
        if news != NEVER {
            self.active_until = self.active_until.max(news);
        }
    }

    /// Interrupts a rank's work, so that its service runs.
    pub(super) fn knock(&mut self, rank: usize, state: &mut World) {
        state.ranks[rank].knocked = self.has_service;
        let Actor { life, due, stalled, .. } = self.actors[rank];
        if self.has_service && matches!(life, Life::Paused(Pause::Work(_))) && !stalled {
            self.set_due(rank, due.min(state.now.saturating_add(costs::KNOCK)));
        }
    }

    /// Ends a sleep or a fruitless poll.
    pub(super) fn wake(&mut self, rank: usize, now: Duration) {
        let actor = &mut self.actors[rank];
        if matches!(actor.life, Life::Paused(Pause::Sleep(_) | Pause::Doze(_) | Pause::Spin(_)))
            && !actor.stalled
        {
            actor.life = Life::Paused(Pause::Call);
            let due = actor.due.min(now.saturating_add(costs::CALL));
            self.set_due(rank, due);
        }
    }

    fn set_due(&mut self, rank: usize, due: Duration) {
        self.agenda.remove(&(std::mem::replace(&mut self.actors[rank].due, due), rank));
        if due != NEVER {
            self.agenda.insert((due, rank));
        }
    }
}

fn distance(state: &World, one: usize, other: usize) -> Distance {
    state.ranks[one].place.distance(state.ranks[other].place)
}
