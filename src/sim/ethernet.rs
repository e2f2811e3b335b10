//! The network that TCP runs on: when each segment arrives, and what a cut does.
//!
//! A cut only delays segments, as the kernel sends them again, until it has lasted long enough to end their connections.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{
    Fault, Sim,
    scheduler::{Event, Scheduler},
    timeline::Entry,
};
use crate::transport::{
    simulated::{World, ethernet::Segment, rails::Change},
    tcp::{self, sockets::silence_limit},
};

/// Through two kernels and a switch.
const LATENCY: Duration = Duration::from_micros(15);
/// 10 Gb/s.
const PICOS_PER_BYTE: u64 = 800;

#[derive(Debug, Default)]
pub(super) struct Cables {
    /// From one rank to another: how many segments there have been, and when the last arrives.
    flows: FxHashMap<(usize, usize), (u64, Duration)>,
    /// By host: how many it has sent and been sent, and since and until when it is cut off.
    hosts: FxHashMap<usize, (u64, Duration, Duration)>,
    /// Those that wait for a cut to end, in order.
    held: Vec<Segment>,
    silence: Duration,
}

impl Cables {
    pub(super) fn new(sim: &Sim) -> Self {
        Self { silence: silence_limit(tcp::timeout(&sim.config)), ..Self::default() }
    }
}

impl Scheduler {
    pub(super) fn obey_sockets(&mut self, state: &mut World) {
        let now = state.now;
        for segment in std::mem::take(&mut state.ethernet.segments) {
            let Segment { from, to, .. } = segment;
            for rank in [from, to]
                .into_iter()
                .filter(|_| self.layout.host(from) != self.layout.host(to))
                .collect::<Vec<_>>()
            {
                let host = self.layout.host(rank);
                let count = &mut self.cables.hosts.entry(host).or_default().0;
                let number = std::mem::replace(count, *count + 1);
                for change in self.plan.cuts(host, number) {
                    self.change_cable(rank, change, now);
                }
            }
            let (count, last) = self.cables.flows.entry((from, to)).or_default();
            let number = std::mem::replace(count, *count + 1);
            *last = (now + LATENCY).max(*last)
                + Duration::from_nanos(segment.len() as u64 * PICOS_PER_BYTE / 1000);
            let arrives = *last;
            if self.plan.strikes(Fault::BrokenConnection { from, to, segment: number }) {
                state.ethernet.break_under(&segment);
                self.timeline.record(now, from, Entry::Breaks { to });
            } else if let len @ 1.. = segment.len() {
                self.timeline.record_sending(
                    now,
                    from,
                    Entry::Writes { to, len },
                    Some((to, arrives)),
                );
                self.expect(arrives);
            }
            self.schedule(arrives, Event::Segment(segment));
        }
        for rank in std::mem::take(&mut state.ethernet.stirred) {
            if state.ethernet.has_ready(rank) {
                self.knock(rank, state);
                self.wake(rank, now);
            }
        }
    }

    pub(super) fn take_segment(&mut self, segment: Segment, state: &mut World) {
        match self.cut_since(segment.from, segment.to, state.now) {
            Some(_) => self.cables.held.push(segment),
            None => state.ethernet.deliver(segment),
        }
    }

    /// Cuts the host of `rank` off, or ends that.
    pub(super) fn change_cable(&mut self, rank: usize, change: Change, now: Duration) {
        let (_, since, until) = self.cables.hosts.entry(self.layout.host(rank)).or_default();
        *since = if now < *until { *since } else { now };
        *until = if let Change::Cut(time) = change {
            (*until).max(now.saturating_add(time))
        } else {
            now
        };
        for time in [*until, *since + self.cables.silence] {
            self.schedule(time.max(now), Event::Cables);
            self.expect(time);
        }
        self.timeline.record(now, rank, Entry::Cable(change));
    }

    /// A cut has ended, or has lasted for as long as a connection stands.
    pub(super) fn review_cables(&mut self, state: &mut World) {
        let now = state.now;
        state.ethernet.time_out(|one, other| {
            self.cut_since(one, other, now).is_some_and(|since| now >= since + self.cables.silence)
        });
        std::mem::take(&mut self.cables.held)
            .into_iter()
            .for_each(|segment| self.take_segment(segment, state));
    }

    fn cut_since(&self, one: usize, other: usize, now: Duration) -> Option<Duration> {
        let hosts = [one, other].map(|rank| self.layout.host(rank));
        let cuts = hosts
            .iter()
            .filter(|_| hosts[0] != hosts[1])
            .filter_map(|host| self.cables.hosts.get(host));
        cuts.filter(|(.., until)| now < *until).map(|(_, since, _)| *since).min()
    }
}
