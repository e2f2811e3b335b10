//! Says at each moment of a run whether a fault strikes, and remembers those that did.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Fault, Sim, schedule::Moment};
use crate::transport::simulated::rails::Change;

/// In place of a rail.
const ETHERNET: usize = usize::MAX;

#[derive(Default)]
pub(super) struct Plan {
    seed: Option<u64>,
    late: FxHashMap<Moment, Vec<Duration>>,
    /// By host, rail and packet.
    changes: FxHashMap<(usize, usize, u64), Vec<(Fault, Change)>>,
    other_faults: FxHashSet<Fault>,
    /// The scripted faults that have taken effect.
    pub(super) struck: Vec<Fault>,
    /// The departures that the seed has drawn.
    pub(super) drawn: Vec<Fault>,
}

impl Plan {
    pub(super) fn new(sim: &Sim) -> Self {
        let mut plan = Self { seed: sim.schedule.seed, ..Self::default() };
        for fault in sim.all_faults() {
            let mut late = |moment, by| plan.late.entry(moment).or_default().push(by);
            let mut change = |at, change| plan.changes.entry(at).or_default().push((fault, change));
            match fault {
                Fault::Delay { from, to, frame, by } => late(Moment::Frame { from, to, frame }, by),
                Fault::Stall { rank, step, by } => late(Moment::Step { rank, step }, by),
                Fault::LatePacket { from, to, packet, by } => {
                    late(Moment::Packet { from, to, packet }, by);
                }
                Fault::CutRail { host, rail, packet, lasting } => {
                    change((host, rail, packet), Change::Cut(lasting));
                }
                Fault::CutEthernet { host, segment, lasting } => {
                    change((host, ETHERNET, segment), Change::Cut(lasting));
                }
                Fault::SlowRail { host, rail, packet, factor } => {
                    change((host, rail, packet), Change::Slow(factor));
                }
                Fault::TinyRings { .. } | Fault::FewCredits { .. } | Fault::LowMemlock { .. } => {
                    plan.struck.push(fault);
                }
                // It changes its rank's devices, even if its packet never comes.
                Fault::StuckQueuePair { .. } => {
                    plan.struck.push(fault);
                    plan.other_faults.insert(fault);
                }
                _ => _ = plan.other_faults.insert(fault),
            }
        }
        plan
    }

    pub(super) fn strikes(&mut self, fault: Fault) -> bool {
        let strikes = self.other_faults.remove(&fault);
        self.struck.extend((strikes && !self.struck.contains(&fault)).then_some(fault));
        strikes
    }

    pub(super) fn has_software_devices(&self, rank: usize) -> bool {
        self.struck.iter().any(|fault| fault.gives_software_devices(rank))
    }

    /// What happens to a port as this packet of its is sent.
    pub(super) fn changes(&mut self, host: usize, rail: usize, packet: u64) -> Vec<Change> {
        let (faults, changes): (Vec<_>, _) =
            self.changes.remove(&(host, rail, packet)).into_iter().flatten().unzip();
        self.struck.extend(faults);
        changes
    }

    /// The same for a host's Ethernet.
    pub(super) fn cuts(&mut self, host: usize, segment: u64) -> Vec<Change> {
        self.changes(host, ETHERNET, segment)
    }

    /// All that is scripted and drawn for one moment adds up.
    pub(super) fn lateness(&mut self, moment: Moment) -> Option<Duration> {
        let scripted = self.late.remove(&moment).unwrap_or_default();
        let drawn = self.seed.and_then(|seed| moment.draw(seed));
        self.struck.extend(scripted.iter().map(|&by| moment.late(by)));
        self.drawn.extend(drawn.map(|by| moment.late(by)));
        scripted.into_iter().chain(drawn).reduce(Duration::saturating_add)
    }
}
