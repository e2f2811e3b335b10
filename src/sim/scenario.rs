//! Everything that decides a run, other than the ranks' code.

use std::sync::Arc;

use super::{Fault, Layout, Rail, Schedule, words::Names};
use crate::{
    config::Config,
    protocol::{Terms, wire::LONG_HEAD},
    rdma::nic::{MOST_RAILS, SLOT},
    shm::LINE,
    transport::{
        local::{RING_BYTES, TERMS},
        simulated::rails::Limits,
    },
};

/// Every rank keeps a table entry for every other, which is some gigabytes for this many.
const MOST_RANKS: usize = 4096;
const STACKS: std::ops::RangeInclusive<usize> = 64 << 10..=1 << 40;

/// A simulated job: its ranks, schedule, faults, layout and settings.
#[derive(Clone, derive_more::Debug)]
#[debug("Sim({})", self.words())]
#[must_use = "nothing happens until it is run"]
pub struct Sim {
    pub(super) ranks: usize,
    pub(super) schedule: Schedule,
    pub(super) faults: Vec<Fault>,
    pub(super) layout: Layout,
    pub(super) rails: Vec<Rail>,
    pub(super) has_ethernet: bool,
    pub(super) config: Config,
    pub(super) step_limit: u64,
    pub(super) stack_size: usize,
    pub(super) names: Arc<Names>,
    pub(super) kept_events: usize,
    /// The trace that a replay must have.
    pub(super) pinned: Option<u32>,
}

impl Sim {
    /// A job of `ranks` ranks, in the plain order and with no faults. It reads no environment
    /// variable.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            schedule: Schedule::default(),
            faults: Vec::new(),
            layout: Layout::default(),
            rails: Vec::new(),
            has_ethernet: false,
            config: Config::default(),
            step_limit: (ranks as u64).saturating_mul(20_000).max(1_000_000),
            stack_size: 2 << 20,
            names: Arc::default(),
            kept_events: 10_000,
            pinned: None,
        }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.ranks
    }

    /// Short for the [`Schedule::seeded`] by `seed`.
    pub fn seed(self, seed: u64) -> Self {
        self.schedule(Schedule::seeded(seed))
    }

    /// Sets the order of events.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Adds a fault.
    pub fn fault(self, fault: Fault) -> Self {
        self.faults([fault])
    }

    /// Adds several faults.
    pub fn faults(mut self, faults: impl IntoIterator<Item = Fault>) -> Self {
        self.faults.extend(faults);
        self
    }

    /// Places the ranks in a machine.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Gives every host these RDMA rails, in place of any others. They join the hosts of the
    /// [layout](Layout::ranks_per_host), and may serve the ranks of one host as HCA loopback.
    pub fn rails(self, rails: impl IntoIterator<Item = Rail>) -> Self {
        Self { rails: rails.into_iter().collect(), ..self }
    }

    /// Joins the hosts by 10 Gb/s Ethernet, for TCP. With rails too, that stands in when they fail.
    pub fn ethernet(self) -> Self {
        Self { has_ethernet: true, ..self }
    }

    /// Gives every rank these settings. Those that name devices, sockets or NUMA nodes do nothing.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Calls it a livelock after this many steps of all ranks together. The default is a million,
    /// or 20,000 for each rank if that is more.
    pub fn step_limit(self, steps: u64) -> Self {
        Self { step_limit: steps, ..self }
    }

    /// Sets the size of each rank's stack. The default is 2 MiB, as for a thread. A rank that
    /// overflows it hits a guard page, which ends the process with SIGSEGV.
    pub fn stack_size(self, bytes: usize) -> Self {
        Self { stack_size: bytes, ..self }
    }

    /// Has reports and timelines call a tag by this name. A replay line does not hold names.
    pub fn name_tag(mut self, tag: u64, name: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.names).tags.insert(tag, name.into());
        self
    }

    /// The same for a handler of active messages.
    pub fn name_handler(mut self, id: u16, name: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.names).handlers.insert(id, name.into());
        self
    }

    /// Has the [`Timeline`](super::Timeline) keep the last so many events. The default is 10,000.
    pub fn keep_events(self, events: usize) -> Self {
        Self { kept_events: events, ..self }
    }

    pub(super) fn hosts(&self) -> usize {
        self.layout.host(self.ranks.saturating_sub(1)) + 1
    }

    /// The scripted faults, and the schedule's own.
    pub(super) fn all_faults(&self) -> impl Iterator<Item = Fault> {
        self.faults.iter().chain(&self.schedule.departures).copied()
    }

    /// Why it cannot be run.
    pub(super) fn why_invalid(&self) -> Option<String> {
        if !(1..=MOST_RANKS).contains(&self.ranks) {
            Some(format!("it has {} ranks; give it 1 to {MOST_RANKS}", self.ranks))
        } else if !self.layout.is_valid() {
            Some(format!("{:?} has no room for a rank; make every count 1 or more", self.layout))
        } else if self.rails.len() > MOST_RAILS || self.rails.iter().any(|rail| rail.mbps == 0) {
            Some(format!("give it at most {MOST_RAILS} rails, each with a rate above zero"))
        } else if self.usable_rails() == 0
            && !self.has_tcp()
            && (self.hosts() > 1 || !self.config.lanes.shm)
        {
            Some(
                "no rail joins its ranks; add one with `Sim::rails`, or `Sim::ethernet`, and allow its lane"
                    .into(),
            )
        } else if !STACKS.contains(&self.stack_size) {
            Some(format!("a stack cannot have {} bytes; use 64 KiB to 1 TiB", self.stack_size))
        } else {
            self.all_faults().find_map(|fault| fault.why_invalid(self))
        }
    }

    /// The size of the rings, and the terms of the lanes: those of hardware, less what faults take.
    pub(super) fn lanes(&self) -> (usize, Terms) {
        let (mut ring, mut terms) = (RING_BYTES, TERMS);
        for fault in self.all_faults() {
            match fault {
                Fault::TinyRings { bytes } => ring = ring.min(bytes),
                Fault::FewCredits { bytes } => {
                    (terms.eager_budget, terms.loans) = (terms.eager_budget.min(bytes), false);
                }
                _ => {}
            }
        }
        terms.frame_payload = terms.frame_payload.min((ring / 4).max(2 * LINE) - LONG_HEAD - 8);
        (ring, terms)
    }

    /// The sizes of the cards' queues. The least are those of a real card under a low memlock limit,
    /// except that fewer requests fit.
    pub(super) fn cards(&self) -> Limits {
        let slots = (self.lanes().0 / SLOT).max(4);
        let memlock = self.all_faults().filter_map(|fault| match fault {
            Fault::LowMemlock { bytes } => Some(bytes),
            _ => None,
        });
        Limits {
            slots: slots as u32,
            datagrams: (slots / 8).max(2),
            requests: slots * 6,
            longest: slots * SLOT,
            memlock: memlock.min().unwrap_or(usize::MAX),
        }
    }
}
