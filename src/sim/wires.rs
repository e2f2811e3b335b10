//! The links between the cards: when each packet leaves and arrives, and whether it is lost.
//!
//! A port sends one packet at a time, and receives one at a time. Ranks of one host share its ports,
//! and their loopback goes through both halves.

use std::time::Duration;

use super::{
    Fault, costs,
    schedule::Moment,
    scheduler::{Event, NEVER, Scheduler},
    timeline::Entry,
};
use crate::{
    rdma::nic::PACKET_LIFETIME,
    transport::simulated::{
        World,
        rails::{Change, End, Packet},
    },
};

/// A queue pair does not wait longer than this for a packet, which may still arrive afterwards.
const TOO_LATE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct HostPort {
    /// Zero counts as one.
    slowdown: u32,
    down_until: Duration,
    /// When it will have sent, and received, all that it has been given.
    sent: Duration,
    received: Duration,
    packets: u64,
}

impl Scheduler {
    /// Changes the port at `end`.
    pub(super) fn change(&mut self, end: End, change: Change, state: &mut World) {
        let (now, port) = (state.now, self.port(end));
        match change {
            Change::Cut(time) => port.down_until = port.down_until.max(now.saturating_add(time)),
            Change::Restore => port.down_until = Duration::ZERO,
            Change::Slow(factor) => port.slowdown = factor,
        }
        let until = port.down_until;
        self.expect(until);
        self.expect(now);
        state.cards.retry_all_rnr();
        self.timeline.record(now, end.rank, Entry::Rail { rail: end.rail, change });
    }

    pub(super) fn send(&mut self, packet: Packet, state: &mut World) {
        self.count(packet.from, state);
        if self.layout.host(packet.from.rank) != self.layout.host(packet.to.rank) {
            self.count(packet.to, state);
        }
        let (from, to, now) = (packet.from.rank, packet.to.rank, state.now);
        let count = self.packets.entry((from, to)).or_default();
        let number = std::mem::replace(count, *count + 1);
        let late =
            self.plan.lateness(Moment::Packet { from, to, packet: number }).unwrap_or_default();
        if self.plan.strikes(Fault::StuckQueuePair { from, to, packet: number }) {
            state.cards.stick(&packet);
        }
        let lost = self.plan.strikes(Fault::LostPacket { from, to, packet: number })
            || late >= if packet.flow().is_some() { PACKET_LIFETIME } else { NEVER };

        // A card takes turns among its queue pairs, so a packet with no payload does not queue.
        let mut leaves = now;
        if packet.len != 0 {
            let time = self.time(packet.from, packet.len);
            let port = self.port(packet.from);
            port.sent = port.sent.max(now).saturating_add(time);
            leaves = port.sent;
        }
        let leaves = self.in_order(&packet, 0, leaves);
        self.schedule(leaves, Event::Leave(packet, (!lost).then_some(late)));
    }

    pub(super) fn leave(&mut self, mut packet: Packet, late: Option<Duration>, state: &mut World) {
        let now = state.now;
        if now < self.port(packet.from).down_until
            && self.plan.has_software_devices(packet.from.rank)
        {
            state.cards.stick(&packet);
        }
        if !state.cards.load(&mut packet) {
            return;
        }
        let Some(late) = late.filter(|_| !self.is_cut(&packet, now)) else {
            return self.lose(&packet, state);
        };
        let mut received = now;
        if packet.len != 0 {
            let time = self.time(packet.to, packet.len);
            let port = self.port(packet.to);
            port.received = port.received.saturating_add(time).max(now);
            received = port.received;
        }
        let unhindered = received.saturating_add(costs::WIRE).saturating_add(late);
        let arrives = if late < TOO_LATE {
            self.in_order(&packet, 1, unhindered)
        } else {
            state.cards.lose(&packet);
            unhindered
        };
        if !packet.is_background() {
            self.active_until = self.active_until.max(arrives);
        }
        if packet.len != 0 || !late.is_zero() {
            let (End { rank: to, rail }, summary) = (packet.to, packet.summary());
            let entry = Entry::Transmits { to, rail, summary, late };
            self.timeline.record_sending(now, packet.from.rank, entry, Some((to, arrives)));
        }
        self.schedule(arrives, Event::Arrive(packet));
    }

    /// Counts a packet through a port, and lets the faults strike that were waiting for it.
    fn count(&mut self, end: End, state: &mut World) {
        let (host, port) = (self.layout.host(end.rank), self.port(end));
        let packet = port.packets;
        port.packets += 1;
        for change in self.plan.changes(host, end.rail.into(), packet) {
            self.change(end, change, state);
        }
    }

    pub(super) fn arrive(&mut self, packet: Packet, state: &mut World) {
        if self.is_cut(&packet, state.now) {
            self.lose(&packet, state);
        } else {
            state.cards.deliver(packet);
        }
    }

    /// `time`, or later if the packet before it in its flow passes that `stage` later.
    fn in_order(&mut self, packet: &Packet, stage: usize, time: Duration) -> Duration {
        let Some(flow) = packet.flow() else { return time };
        let last = &mut self.flows.entry(flow).or_default()[stage];
        *last = time.max(*last);
        *last
    }

    fn is_cut(&mut self, packet: &Packet, now: Duration) -> bool {
        [packet.from, packet.to].into_iter().any(|end| now < self.port(end).down_until)
    }

    fn port(&mut self, end: End) -> &mut HostPort {
        self.ports.entry((self.layout.host(end.rank), end.rail)).or_default()
    }

    fn time(&mut self, end: End, len: usize) -> Duration {
        self.rails[usize::from(end.rail)].time(len).saturating_mul(self.port(end).slowdown.max(1))
    }

    fn lose(&mut self, packet: &Packet, state: &mut World) {
        let (End { rank: to, rail }, summary) = (packet.to, packet.summary());
        self.timeline.record(state.now, packet.from.rank, Entry::Drops { to, rail, summary });
        state.cards.lose(packet);
    }
}
