//! Finds the fastest way for one class of messages from one peer, and keeps checking.
//!
//! Messages are timed in epochs. While traffic is dense, an epoch's cost is its whole duration:
//! that counts what a way does to the caches of both programs, which the copy's own time does not
//! show. While they are sparse, it is the time for which any was moving.
//!
//! The way in use is the *leader*, and the others are its *rivals*. Now and then a rival gets a
//! short trial. It then backs off in proportion to the time that the trial lost, so a close rival
//! is tried often and a slow one seldom.
//!
//! Where messages go both ways, the peer's trials slow our epochs too. So only a change of pace that outlasts a trial
//! counts, or each side's trial would set off the other's.

use std::{ops::RangeInclusive, time::Duration};

use super::{Way, probe::LoopbackProbe};
use crate::mover::Mover;

/// An epoch has this many messages, as far as that keeps its bytes in this range. It must outlast
/// what a ring holds, or it would time a burst.
const EPOCH_MESSAGES: u32 = 32;
const EPOCH_BYTES: RangeInclusive<usize> = 2 << 20..=32 << 20;
/// Above this many nanoseconds a byte, traffic is sparse.
const SPARSE: f64 = 2.0;
/// A rival backs off for this many times the time that its last trial lost. Before its first trial,
/// the expected loss is used.
const BACKOFF: f64 = 60.0;
const FIRST_BACKOFF: f64 = 4.0;
/// The backoff doubles with each trial that a rival loses in a row, up to this many times.
const MOST_DOUBLINGS: u32 = 2;
/// A rival must cost less than this share of the leader's cost to take over.
const MARGIN: f64 = 0.96;
/// A trial this many times slower than the leader ends at once.
const ABORT_FACTOR: f64 = 1.7;
/// When the leader's cost has changed by this factor for this many epochs, so may have its rivals'.
const RETEST_FACTOR: f64 = 1.6;
const RETEST_EPOCHS: u32 = 5;

#[derive(Debug)]
struct Rival {
    way: Way,
    /// Nanoseconds that the leader is to run before this way's next trial.
    wait: f64,
    /// The leader's cost when the wait was set.
    against: f64,
    /// Its own cost at its last trial, over `against`. Zero before the first.
    ratio: f64,
    /// Epochs in a row for which the leader's cost has been far from `against`.
    changed: u32,
    doublings: u32,
}

#[derive(Debug)]
struct Trial {
    rival: usize,
    /// Nanoseconds lost against the leader so far.
    lost: f64,
    /// A loopback probe triggered it.
    probed: bool,
}

#[derive(Debug, Default)]
struct Epoch {
    /// Unset until the first message has arrived by the running way.
    start: Option<Duration>,
    messages: u32,
    bytes: usize,
    moving: Duration,
}

#[derive(Debug)]
pub(super) struct Tuner {
    pub(super) leader: Way,
    /// Nanoseconds a byte: the lesser of the last two epochs, since noise only ever adds.
    cost: f64,
    rivals: Vec<Rival>,
    trial: Option<Trial>,
    /// Only where HCA loopback is among the ways.
    probe: Option<LoopbackProbe>,
    epoch: Epoch,
    /// Epochs of the running way so far. The first only warms the caches.
    epochs: u32,
    last_cost: f64,
    sparse: bool,
    in_flight: u32,
    moving_since: Option<Duration>,
}

impl Tuner {
    /// From at least one way, each with its expected cost, the cheapest first.
    pub(super) fn new(mut ways: Vec<(Way, f64)>, local: bool) -> Self {
        let (leader, cost) = ways.remove(0);
        // Until the first epoch gives them a scale, waits are in trials' worth of the leader's time.
        let rival = |(way, expected): (Way, f64)| Rival {
            way,
            wait: expected / cost - 1.0,
            against: 0.0,
            ratio: 0.0,
            changed: 0,
            doublings: 0,
        };
        Self {
            leader,
            cost,
            probe: (local && leader == Way::RDMA).then(|| LoopbackProbe::new(cost)),
            rivals: ways.into_iter().map(rival).collect(),
            trial: None,
            epoch: Epoch::default(),
            epochs: 0,
            last_cost: f64::INFINITY,
            sparse: false,
            in_flight: 0,
            moving_since: None,
        }
    }

    pub(super) fn way(&self) -> Way {
        self.trial.as_ref().map_or(self.leader, |trial| self.rivals[trial.rival].way)
    }

    pub(super) fn considers(&self, mover: Mover) -> bool {
        self.leader.mover == mover || self.rivals.iter().any(|rival| rival.way.mover == mover)
    }

    /// Whether the next message that is offered will be a loopback probe.
    pub(super) fn wants_probe(&self) -> bool {
        self.probe.as_ref().is_some_and(LoopbackProbe::is_due) && self.way() != Way::RDMA
    }

    /// Unless the message is `offered`, it is in the lane already.
    pub(super) fn begin(&mut self, offered: bool, now: impl Fn() -> Duration) -> Way {
        self.in_flight += 1;
        if self.sparse && self.moving_since.is_none() {
            self.moving_since = Some(now());
        }
        if offered
            && self.wants_probe()
            && let Some(probe) = &mut self.probe
        {
            probe.start(now());
            return Way::RDMA;
        }
        self.way()
    }

    /// Returns the new way, if it changes.
    pub(super) fn end(&mut self, way: Way, len: usize, now: impl Fn() -> Duration) -> Option<Way> {
        self.in_flight = self.in_flight.saturating_sub(1);
        if let Some(since) = self.moving_since {
            let now = now();
            self.epoch.moving += now - since;
            self.moving_since = (self.in_flight != 0).then_some(now);
        }
        let hca_is_idle = self.way() != Way::RDMA;
        if let Some(probe) = self.probe.as_mut().filter(|_| hca_is_idle) {
            if way != Way::RDMA {
                probe.count();
            } else if probe.finish(len, self.cost * MARGIN, &now) {
                let hca = self.rivals.iter().position(|rival| rival.way == way);
                self.trial = hca.map(|rival| Trial { rival, lost: 0.0, probed: true });
                (self.epoch.start, self.epochs) = (None, 0);
                return Some(way);
            }
        }
        if way != self.way() || self.rivals.is_empty() {
            return None;
        }
        let Some(start) = self.epoch.start else {
            self.epoch = Epoch { start: Some(now()), ..Epoch::default() };
            return None;
        };
        self.epoch.messages += 1;
        self.epoch.bytes += len;
        let few = self.epoch.messages < EPOCH_MESSAGES;
        let least = if few { EPOCH_BYTES.end() } else { EPOCH_BYTES.start() };
        if self.epoch.bytes < *least {
            return None;
        }

        let now = now();
        let Epoch { bytes, moving, .. } =
            std::mem::replace(&mut self.epoch, Epoch { start: Some(now), ..Epoch::default() });
        let per_byte = |time: Duration| time.as_nanos().max(1) as f64 / bytes as f64;
        let pace = per_byte(now - start);
        self.close_epoch(if self.sparse { per_byte(moving) } else { pace }, pace, bytes as f64);
        if self.way() == way {
            return None;
        }
        (self.epoch.start, self.epochs) = (None, 0);
        Some(self.way())
    }

    fn close_epoch(&mut self, cost: f64, pace: f64, bytes: f64) {
        let steady = cost.min(std::mem::replace(&mut self.last_cost, cost));
        self.epochs += 1;
        // One message that fills an epoch is too large for any cache to remember it.
        let enough = if bytes >= *EPOCH_BYTES.end() as f64 * 2.0 { 2 } else { 3 };
        let settled = self.epochs >= enough;

        if let Some(trial) = &mut self.trial {
            trial.lost += (cost - self.cost) * bytes;
            // A short first epoch may be mostly the change itself.
            let reliable = self.epochs > 1 || bytes >= *EPOCH_BYTES.end() as f64;
            if settled || (reliable && cost > self.cost * ABORT_FACTOR) {
                self.end_trial(if self.epochs > 1 { steady } else { cost }, bytes);
            }
        } else if self.leader == Way::RDMA
            && self.epochs > 1
            && self.probe.as_mut().is_some_and(|probe| probe.has_slowed(steady))
        {
            self.rivals.iter_mut().for_each(|rival| (rival.wait, rival.against) = (0.0, steady));
            self.lead(steady, bytes);
        } else if !self.sparse && steady > SPARSE && self.epochs > 1
            || self.sparse && pace < SPARSE / 2.0
        {
            // Costs of the two kinds cannot be compared, so start counting again.
            (self.sparse, self.epochs, self.last_cost) = (!self.sparse, 0, f64::INFINITY);
        } else if settled {
            self.lead(steady, bytes);
        }
    }

    fn lead(&mut self, cost: f64, bytes: f64) {
        self.cost = cost;
        let epoch_time = cost * bytes;
        for rival in &mut self.rivals {
            if rival.against == 0.0 {
                rival.wait *= 3.0 * epoch_time * FIRST_BACKOFF;
                rival.against = cost;
            }
            let is_far =
                cost > rival.against * RETEST_FACTOR || cost * RETEST_FACTOR < rival.against;
            rival.changed = if is_far { rival.changed + 1 } else { 0 };
            if rival.changed == RETEST_EPOCHS {
                // At best the rival has shared a gain, or been spared a loss. One that would still be far behind waits.
                if rival.ratio * (rival.against / cost).min(1.0) < ABORT_FACTOR {
                    rival.wait = (rival.wait / 8.0).min(8.0 * epoch_time);
                }
                rival.ratio *= rival.against / cost;
                (rival.against, rival.changed) = (cost, 0);
            }
            rival.wait -= epoch_time;
        }
        // Against a cost that may be passing, a worse way could win.
        let due = self.rivals.iter().position(|rival| rival.wait <= 0.0 && rival.changed == 0);
        self.trial = due.map(|rival| Trial { rival, lost: 0.0, probed: false });
    }

    fn end_trial(&mut self, cost: f64, bytes: f64) {
        let Some(Trial { rival, mut lost, probed }) = self.trial.take() else { return };
        let rival = &mut self.rivals[rival];
        let wins = cost < self.cost * MARGIN;
        let replaces_hca = wins && self.leader == Way::RDMA && self.probe.is_some();
        match &mut self.probe {
            Some(probe) if replaces_hca => probe.restart(self.cost, cost),
            // After a false alarm the probe keeps what it saw, so as not to raise it again.
            Some(probe) if rival.way == Way::RDMA && (wins || !probed) => {
                probe.restart(cost, self.cost);
            }
            _ => {}
        }
        rival.ratio = (cost / self.cost).max(self.cost / cost);
        if wins {
            std::mem::swap(&mut rival.way, &mut self.leader);
            // The old leader may have had a bad moment, so it is tried again soon, or probed.
            let backoff = if replaces_hca { BACKOFF } else { FIRST_BACKOFF };
            lost = (self.cost - cost) * bytes * 3.0 * backoff / BACKOFF;
            self.cost = cost;
            (self.epochs, rival.doublings) = (0, 0);
        }
        // Changing ways disturbs the caches too, even between equals.
        rival.wait = BACKOFF * f64::from(1 << rival.doublings) * lost.max(self.cost * bytes / 4.0);
        rival.doublings = (rival.doublings + u32::from(!wins)).min(MOST_DOUBLINGS);
        rival.against = self.cost;
    }
}
