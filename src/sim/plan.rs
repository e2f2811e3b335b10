//! Says at each moment of a run whether a fault strikes, and remembers those that did.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Fault, Sim, schedule::Moment};

pub(super) struct Plan {
    seed: Option<u64>,
    late: FxHashMap<Moment, Vec<Duration>>,
    mishaps: FxHashSet<Fault>,
    /// The scripted faults that have taken effect.
    pub(super) struck: Vec<Fault>,
    /// The departures that the seed has drawn.
    pub(super) drawn: Vec<Fault>,
}

impl Plan {
    pub(super) fn new(sim: &Sim) -> Self {
        let (mut late, mut mishaps) = (FxHashMap::<_, Vec<_>>::default(), FxHashSet::default());
        let mut struck = Vec::new();
        for fault in sim.all_faults() {
            match fault {
                Fault::Delay { from, to, frame, by } => {
                    late.entry(Moment::Frame { from, to, frame }).or_default().push(by);
                }
                Fault::Stall { rank, step, by } => {
                    late.entry(Moment::Step { rank, step }).or_default().push(by);
                }
                Fault::TinyRings { .. } | Fault::FewCredits { .. } => struck.push(fault),
                _ => _ = mishaps.insert(fault),
            }
        }
        Self { seed: sim.schedule.seed, late, mishaps, struck, drawn: Vec::new() }
    }

    pub(super) fn strikes(&mut self, fault: Fault) -> bool {
        let strikes = self.mishaps.remove(&fault);
        self.struck.extend(strikes.then_some(fault));
        strikes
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
