//! Strategies for [proptest](https://docs.rs/proptest). Each shrinks towards the plain case.
//!
//! ```
//! use nearwire::sim::strategies::{sims, sizes};
//! use proptest::prelude::*;
//!
//! proptest!(ProptestConfig::with_cases(20), |(sim in sims(2..=2), len in sizes(100_000))| {
//!     sim.run(|rank| {
//!         match rank.index() {
//!             0 => rank.worker.send(rank.peer(1), 7, &vec![1; len])?,
//!             _ => rank.worker.recv_with(7, |_, bytes| assert_eq!(bytes, vec![1; len]))?,
//!         }
//!         Ok(())
//!     })?;
//! });
//! ```

use std::{ops::RangeInclusive, sync::PoisonError, time::Duration};

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::{select, subsequence},
    strategy::{NewTree, ValueTree},
    test_runner::TestRunner,
};

use super::{Fault, Layout, Rail, Schedule, Sim, shrink::Pruner};
use crate::{
    config::Config,
    mover::Mover,
    protocol::{
        EAGER_CEILING, EAGER_FLOOR,
        wire::{LONG_HEAD, SHORT_HEAD},
    },
    transport::local::{RING_BYTES, TERMS},
};

/// Whole simulations: any schedule, layout and settings, and [`faults`]. No rank is killed.
///
/// Some have so low an eager limit, or so little credit, that every send waits for its receive.
pub fn sims(ranks: RangeInclusive<usize>) -> impl Strategy<Value = Sim> {
    let most = *ranks.end();
    // Drawn side by side and then fitted, since `prop_flat_map` would draw anew as it shrinks.
    (faults(most), layouts(), configs(), ranks, schedules()).prop_map(
        |(faults, layout, config, ranks, schedule)| {
            fit(Sim::new(ranks).schedule(schedule).layout(layout).config(config), faults)
        },
    )
}

/// The same as [`sims`], on one or more hosts with one to three rails, and with [`rail_faults`].
pub fn clusters(ranks: RangeInclusive<usize>) -> impl Strategy<Value = Sim> {
    const MOST_RAILS: usize = 3;
    let most = *ranks.end();
    let rail = (select(&[200, 100, 10, 1][..]), 0..2_u32)
        .prop_map(|(gbps, socket)| Rail::gbps(gbps).on_socket(socket));
    let shape = (vec(rail, 1..=MOST_RAILS), select(&[1, 1, 2, u32::MAX][..]));
    (rail_faults(most, MOST_RAILS), shape, sims(ranks)).prop_map(|(faults, (rails, each), sim)| {
        let layout = sim.layout.ranks_per_host(each);
        fit(sim.layout(layout).rails(rails), faults)
    })
}

/// Adds those of the faults that name something in `sim`.
fn fit(sim: Sim, mut faults: Vec<Fault>) -> Sim {
    faults.retain(|fault| sim.ranks != 0 && fault.why_invalid(&sim).is_none());
    sim.faults(faults)
}

/// Seeded schedules. One that fails shrinks to the few delays and stalls that matter.
///
/// Those name ranks, so if the number of ranks is drawn too, draw it first, or use [`sims`].
pub fn schedules() -> impl Strategy<Value = Schedule> {
    Schedules
}

/// Up to five faults that lose no message: long delays and stalls, tiny rings, few credits, and
/// movers that fail.
pub fn faults(ranks: usize) -> impl Strategy<Value = Vec<Fault>> {
    let rank = 0..ranks.max(1);
    let time = || scale(24).prop_map(|nanos| Duration::from_nanos(nanos + 1));
    let fault = prop_oneof![
        (rank.clone(), rank.clone(), scale(6), time())
            .prop_map(|(from, to, frame, by)| Fault::Delay { from, to, frame, by }),
        (rank.clone(), scale(8), time()).prop_map(|(rank, step, by)| Fault::Stall {
            rank,
            step,
            by
        }),
        (rank.clone(), scale(3)).prop_map(|(rank, chunk)| Fault::MoverFails { rank, chunk }),
        (rank, scale(3)).prop_map(|(rank, chunk)| Fault::MoverDenied { rank, chunk }),
        (0..9_u32).prop_map(|halvings| Fault::TinyRings { bytes: 0x1_0000_usize >> halvings }),
        scale(17).prop_map(|bytes| Fault::FewCredits { bytes: bytes as usize }),
    ];
    vec(fault, 0..=5)
}

/// Up to six faults of rails that lose no message, with the default `NEARWIRE_RDMA_TIMEOUT`: late
/// and lost packets, slow links, cuts that end, and little memory to register.
pub fn rail_faults(ranks: usize, rails: usize) -> impl Strategy<Value = Vec<Fault>> {
    // Most traffic is between the first two ranks, on the first rail.
    let early = |count: usize| prop_oneof![0..count.clamp(1, 2), 0..count.max(1)];
    let packet = || (early(ranks), early(ranks), scale(7));
    let link = || (early(ranks), prop_oneof![Just(0), 0..rails.max(1)], scale(8));
    // Some cuts end before the queue pairs run out of retries, and most do not.
    let lasting =
        prop_oneof![1 => 1..4000_u64, 3 => 4400..6000_u64].prop_map(Duration::from_millis);
    let fault = prop_oneof![
        2 => (packet(), scale(33)).prop_map(|((from, to, packet), nanos)| {
            Fault::LatePacket { from, to, packet, by: Duration::from_nanos(nanos + 1) }
        }),
        3 => packet().prop_map(|(from, to, packet)| Fault::LostPacket { from, to, packet }),
        6 => (link(), lasting).prop_map(|((host, rail, packet), lasting)| Fault::CutRail { host, rail, packet, lasting }),
        1 => (link(), 2..100_u32).prop_map(|((host, rail, packet), factor)| Fault::SlowRail { host, rail, packet, factor }),
        1 => (0..6_u32).prop_map(|halvings| Fault::LowMemlock { bytes: 0x20_0000 >> halvings }),
    ];
    vec(fault, 0..=6)
}

/// The death of one rank, between two steps or in the middle of a copy.
pub fn kills(ranks: usize) -> impl Strategy<Value = Fault> {
    let rank = 0..ranks.max(1);
    prop_oneof![
        2 => (rank.clone(), scale(8)).prop_map(|(rank, step)| Fault::Kill { rank, step }),
        1 => (rank, scale(3)).prop_map(|(rank, chunk)| Fault::KillInCopy { rank, chunk }),
    ]
}

/// Message lengths up to `most`. Most are short, or within a byte or two of a length at which
/// nearwire changes its ways.
pub fn sizes(most: usize) -> impl Strategy<Value = usize> {
    let mut edges = vec![
        0,
        LONG_HEAD - SHORT_HEAD,
        EAGER_FLOOR,
        TERMS.frame_payload,
        2 * TERMS.frame_payload,
        EAGER_CEILING,
        2 * EAGER_CEILING,
        RING_BYTES,
        TERMS.eager_budget,
        2 * TERMS.eager_budget,
    ];
    edges.retain(|&edge| edge <= most);
    let bits = (usize::BITS - most.leading_zeros()).min(63);
    prop_oneof![
        2 => 0..=100_usize,
        3 => (select(edges), 0..=4_usize).prop_map(|(edge, step)| (edge + step).saturating_sub(2)),
        2 => scale(bits).prop_map(|len| len as usize),
    ]
    .prop_map(move |len| len.min(most))
}

/// Topologies, from one shared cache to a socket for each rank.
pub fn layouts() -> impl Strategy<Value = Layout> {
    let small = (1..=3_u32, 1..=2_u32, 1..=2_u32);
    let small = small.prop_map(|(cores, caches, nodes)| Layout::new(cores, caches, nodes));
    option::weighted(0.75, small).prop_map(Option::unwrap_or_default)
}

/// Settings: some of the movers, and at times a fixed eager limit.
pub fn configs() -> impl Strategy<Value = Config> {
    let movers = option::of(subsequence(Mover::ALL, 1..=Mover::ALL.len()));
    (movers, option::weighted(0.3, sizes(1 << 20))).prop_map(|(movers, eager_limit)| {
        let config = Config { eager_limit, ..Config::default() };
        config.movers(movers.unwrap_or(Mover::ALL.into()))
    })
}

/// Numbers of up to `bits` bits, with every length as likely.
fn scale(bits: u32) -> impl Strategy<Value = u64> {
    (0..=bits, any::<u64>()).prop_map(|(bits, digits)| digits.checked_shr(64 - bits).unwrap_or(0))
}

#[derive(Debug)]
struct Schedules;

impl Strategy for Schedules {
    type Tree = ScheduleTree;
    type Value = Schedule;

    fn new_tree(&self, runner: &mut TestRunner) -> NewTree<Self> {
        let seed = any::<u64>().new_tree(runner)?.current();
        Ok(ScheduleTree { current: Schedule::seeded(seed), ..ScheduleTree::default() })
    }
}

/// Only a run can tell what a seed draws. So the first "simpler" schedule is the same seed with a
/// `draw_log`, the second is what that log recorded, and the rest are cuts from that.
#[derive(Debug, Default)]
struct ScheduleTree {
    current: Schedule,
    last_failed: Option<Schedule>,
    pruner: Option<Pruner>,
    done: bool,
}

impl ScheduleTree {
    /// Moves on to the next cut, or for good, back to the last schedule that failed.
    fn propose(&mut self) -> bool {
        match self.pruner.as_mut().and_then(Pruner::next) {
            Some(departures) => self.current = Schedule { departures, ..Schedule::default() },
            None => {
                self.done = true;
                self.current = self.last_failed.take().unwrap_or_else(|| self.current.clone());
            }
        }
        !self.done
    }
}

impl ValueTree for ScheduleTree {
    type Value = Schedule;

    fn current(&self) -> Schedule {
        self.current.clone()
    }

    fn simplify(&mut self) -> bool {
        if self.done {
            return false;
        }
        self.last_failed = Some(self.current.clone());
        match (self.current.seed, &self.current.draw_log) {
            (Some(_), None) => self.current.draw_log = Some(Default::default()),
            (Some(_), Some(draw_log)) => {
                let drawn = draw_log.lock().unwrap_or_else(PoisonError::into_inner).clone();
                self.current =
                    Schedule { departures: Vec::from_iter(drawn), ..Schedule::default() };
            }
            (None, _) => {
                let failing = self.current.departures.clone();
                self.pruner.get_or_insert_with(|| Pruner::new(failing.clone())).accept(failing);
                return self.propose();
            }
        }
        true
    }

    fn complicate(&mut self) -> bool {
        if self.done || self.last_failed.is_none() {
            return false;
        }
        self.propose();
        // Going back is a change too. To say otherwise would end the shrinking of a whole tuple.
        true
    }
}
