//! What the results record of the machine and of the experiment.

use std::{collections::HashSet, time::SystemTime};

use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::{Case, Data, Pattern, Routing};
use crate::{
    numa::{Place, Placement, Topology},
    route::Buffers,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Machine {
    pub(super) description: String,
    pub(super) kernel: String,
    pub(super) nearwire: String,
    /// When it was described, which is as the experiment starts.
    pub(super) time: String,
    pub(super) cpus: Vec<Cpu>,
    pub(super) hcas: Vec<Card>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Cpu {
    pub(super) cpu: usize,
    pub(super) core: Option<u32>,
    pub(super) l3: Option<u32>,
    pub(super) node: Option<u32>,
    pub(super) socket: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Card {
    pub(super) name: String,
    pub(super) node: Option<u32>,
    pub(super) gbps: Option<f64>,
    pub(super) software: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) pairs: Vec<Pair>,
    /// The CPUs of the heat map.
    pub(super) map: Vec<usize>,
    pub(super) movers: Vec<Routing>,
    /// Each mover that was left out, and why.
    pub(super) skipped: Vec<String>,
    /// Rising.
    pub(super) sizes: Vec<usize>,
    pub(super) data: Vec<Data>,
    pub(super) pattern: Pattern,
    pub(super) buffers: Buffers,
    /// Each pair's first placement was also measured with ordinary memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) malloc_too: bool,
    pub(super) repeats: usize,
    pub(super) milliseconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, derive_more::Display)]
#[display("CPUs {} and {} ({class})", cpus[0], cpus[1])]
pub(super) struct Pair {
    pub(super) cpus: [usize; 2],
    pub(super) class: String,
    pub(super) placements: Vec<Placement>,
}

/// So many pairs get curves and advice of their own.
const DETAILED: usize = 8;

impl Machine {
    pub(super) fn of(topology: &Topology) -> Self {
        let cpu = |cpu| {
            let Place { core, l3, node, socket } = topology.place_of(&[cpu]);
            Cpu { cpu, core, l3, node, socket }
        };
        let cards = topology.hcas().into_iter().map(|hca| Card {
            name: format!("{}:{}", hca.name, hca.port),
            node: hca.place.node,
            gbps: hca.speed.map(|speed| speed * 8.0 / 1e9),
            software: hca.software,
        });
        Self {
            description: topology.to_string(),
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            nearwire: env!("CARGO_PKG_VERSION").into(),
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            cpus: topology.cpus().into_iter().map(cpu).collect(),
            hcas: cards.collect(),
        }
    }
}

impl Setup {
    /// The case that stands for a pair: its first placement, and the route if that was measured.
    pub(super) fn case(&self, pair: &Pair, data: Data, size: usize) -> Case {
        let mover =
            if self.movers.contains(&Routing::Auto) { Routing::Auto } else { self.movers[0] };
        let Self { buffers, pattern, .. } = *self;
        Case { cpus: pair.cpus, placement: pair.placements[0], mover, buffers, pattern, data, size }
    }

    /// Of one size and kind of data: those that are compared with each other.
    pub(super) fn rivals(&self, data: Data, size: usize) -> impl Iterator<Item = Case> {
        self.pairs.iter().flat_map(move |pair| {
            let case = self.case(pair, data, size);
            let rivals = iproduct!(&pair.placements, &self.movers);
            let ordinary = self.movers.iter().map(move |&mover| Case {
                mover,
                buffers: Buffers::Malloc,
                ..case
            });
            let rivals = rivals.map(move |(&placement, &mover)| Case { placement, mover, ..case });
            rivals.chain(ordinary.filter(|case| self.malloc_too && case.is_possible()))
        })
    }

    /// `case` with each mover forced in turn.
    pub(super) fn forced(&self, case: Case) -> Vec<Case> {
        let forced = self.movers.iter().filter(|&&mover| mover != Routing::Auto);
        forced.map(|&mover| Case { mover, ..case }).filter(Case::is_possible).collect()
    }

    /// The kinds of memory that were measured. Most programs have the first.
    pub(super) fn memories(&self) -> impl Iterator<Item = Buffers> + Clone {
        self.malloc_too.then_some(Buffers::Malloc).into_iter().chain([self.buffers])
    }

    /// All pairs if they are few, and otherwise the first of each class.
    pub(super) fn detailed_pairs(&self) -> Vec<&Pair> {
        let (are_few, mut classes) = (self.pairs.len() <= DETAILED, HashSet::new());
        self.pairs.iter().filter(|&pair| are_few || classes.insert(&pair.class)).collect()
    }
}

pub(super) fn every_pair(cpus: &[usize]) -> impl Iterator<Item = [usize; 2]> {
    itertools::Itertools::tuple_combinations(cpus.iter()).map(|(&a, &b)| [a, b])
}
