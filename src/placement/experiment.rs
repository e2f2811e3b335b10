//! What to sweep, and what that comes to on this machine.

use std::{path::PathBuf, time::Duration};

use itertools::Itertools;

use super::{
    Data, Pattern, Plan, Routing,
    compare::MOST_REPEATS,
    gauge::check_size,
    setup::{Pair, Setup, every_pair},
};
use crate::{
    Config, Context, Error, Mover, Result,
    numa::{self, Distance, Place, Placement, Topology},
    route::Buffers,
};

/// What to measure. Every combination of the lists is a [`Case`](super::Case).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Experiment {
    /// The CPUs of the ranks.
    pub pairs: Pairs,
    /// If it is empty, a pair within a NUMA node gets the default, and any other pair `receiver`,
    /// `sender` and `interleaved`.
    pub placements: Vec<Placement>,
    /// Those that cannot work here are left out, and the results say why.
    pub movers: Vec<Routing>,
    /// From 1 byte to 1 GiB.
    pub sizes: Vec<usize>,
    /// Hot, fresh or both.
    pub data: Vec<Data>,
    /// Who sends when.
    pub pattern: Pattern,
    /// Where messages are sent from and received.
    pub buffers: Buffers,
    /// With buffers of the heap, each pair's first placement is also measured with ordinary memory.
    pub malloc_too: bool,
    /// How often each case is measured, up to 1,000. No win is called with fewer than 6.
    pub repeats: usize,
    /// How long each measurement lasts, up to 10 s. It warms up for as long.
    pub time: Duration,
    /// The heat map has so many CPUs, evenly spread, and those of the pairs. Zero leaves it out.
    pub map_cpus: usize,
    /// The settings of both ranks.
    pub config: Config,
    /// A directory for the results and the report. It must hold no earlier results.
    pub output: Option<PathBuf>,
}

/// Which of the CPUs that the calling thread may use are paired.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairs {
    /// One pair at each [`Distance`]. If only some sockets have an HCA, there is a pair on each kind.
    Classes,
    /// Every pair.
    All,
    /// These.
    List(Vec<[usize; 2]>),
}

impl Default for Experiment {
    fn default() -> Self {
        Self {
            pairs: Pairs::Classes,
            placements: Vec::new(),
            movers: Routing::all(),
            sizes: [3, 6, 9, 12, 13, 14, 15, 16, 17, 18, 20, 22, 24].map(|n| 1 << n).into(),
            data: vec![Data::Fresh, Data::Hot],
            pattern: Pattern::Stream,
            buffers: Buffers::Heap,
            malloc_too: true,
            repeats: 9,
            time: Duration::from_millis(10),
            map_cpus: 16,
            config: Config::default(),
            output: None,
        }
    }
}

impl Experiment {
    /// Checks the experiment against this machine. Nothing is measured or written yet.
    ///
    /// # Errors
    /// [`Error::Placement`] for a CPU or node that is not allowed, and [`Error::Setting`] for anything
    /// else that cannot be run, such as over a million measurements.
    pub fn plan(&self) -> Result<Plan> {
        self.check()?;
        let (machine, allowed) = (Topology::discover()?, numa::allowed_cpus());
        let pairs = self.pairs.among(&machine, &allowed)?;
        for &placement in &self.placements {
            Context::with_config(self.config.clone().placement(placement).one_host())?;
        }
        let (mut movers, mut skipped) = (Vec::new(), Vec::new());
        for mover in self.movers.iter().copied().unique() {
            match self.obstacle(mover) {
                Some(why) => skipped.push(format!("{mover}: {why}")),
                None => movers.push(mover),
            }
        }
        if movers.is_empty() {
            let why = skipped.join("; ");
            return Err(Error::Setting(format!("no mover can be measured: {why}")));
        }
        let needs_heap = movers == [Routing::Forced(Mover::Mapped)];
        let malloc_too = self.malloc_too && self.buffers == Buffers::Heap && !needs_heap;
        let cards = card_places(&machine);
        let setup = Setup {
            map: map(&machine, &allowed, &pairs, self.map_cpus),
            pairs: pairs.into_iter().map(|cpus| self.pair(&machine, &cards, cpus)).collect(),
            movers,
            skipped,
            sizes: self.sizes.iter().copied().unique().sorted().collect(),
            data: self.data.iter().copied().unique().collect(),
            pattern: self.pattern,
            buffers: self.buffers,
            malloc_too,
            repeats: self.repeats,
            milliseconds: self.time.as_secs_f64() * 1e3,
        };
        Plan::new(self.clone(), machine, setup)
    }

    fn check(&self) -> Result<()> {
        self.sizes.iter().copied().try_for_each(check_size)?;
        let fault = if self.sizes.is_empty() || self.data.is_empty() || self.movers.is_empty() {
            "an experiment needs a size, a mover and a kind of data"
        } else if !(1..=MOST_REPEATS).contains(&self.repeats) {
            "the repeats must be from 1 to 1000"
        } else if self.time > Duration::from_secs(10) {
            "the time of a measurement must be 10 s at most; repeat it more often instead"
        } else {
            return Ok(());
        };
        Err(Error::Setting(fault.into()))
    }

    fn obstacle(&self, routing: Routing) -> Option<String> {
        match routing {
            Routing::Auto => None,
            Routing::Forced(Mover::Mapped) if self.buffers != Buffers::Heap => {
                Some("it needs buffers of the heap".into())
            }
            Routing::Forced(Mover::Rdma) if !self.config.loopback => {
                Some("NEARWIRE_LOOPBACK is off".into())
            }
            Routing::Forced(mover) => self.config.obstacle(mover),
        }
    }

    fn pair(&self, machine: &Topology, cards: &[Place], cpus: [usize; 2]) -> Pair {
        let [a, b] = cpus.map(|cpu| machine.place_of(&[cpu]));
        let placements = match &self.placements[..] {
            [] if a.node == b.node => vec![Placement::default()],
            [] => vec![Placement::Receiver, Placement::Sender, Placement::Interleaved],
            listed => listed.iter().copied().unique().collect(),
        };
        let far = if is_far(a, cards) && is_far(b, cards) { ", far from the HCA" } else { "" };
        Pair { cpus, class: format!("{}{far}", a.distance(b)), placements }
    }
}

impl Pairs {
    fn among(&self, machine: &Topology, allowed: &[usize]) -> Result<Vec<[usize; 2]>> {
        let pairs = match self {
            Self::Classes => classes(machine, allowed),
            Self::All => every_pair(allowed).collect(),
            Self::List(pairs) => pairs.iter().copied().unique().collect(),
        };
        let fault = if let Some(cpu) = pairs.iter().flatten().find(|it| !allowed.contains(it)) {
            format!("CPU {cpu} is not among those allowed, {allowed:?}")
        } else if let Some([cpu, _]) = pairs.iter().find(|[a, b]| a == b) {
            format!("a pair needs two different CPUs, not {cpu} twice")
        } else if pairs.is_empty() {
            "an experiment needs a pair of CPUs; name one, or widen the affinity mask".into()
        } else {
            return Ok(pairs);
        };
        Err(Error::Placement(fault))
    }
}

fn card_places(machine: &Topology) -> Vec<Place> {
    machine.hcas().into_iter().map(|hca| hca.place).collect()
}

fn is_far(place: Place, cards: &[Place]) -> bool {
    !cards.is_empty() && cards.iter().all(|&card| place.distance(card) == Distance::Machine)
}

fn classes(machine: &Topology, allowed: &[usize]) -> Vec<[usize; 2]> {
    let (cards, mut pairs) = (card_places(machine), machine.pair_at_each_distance(allowed));
    let far = |cpu: usize| is_far(machine.place_of(&[cpu]), &cards);
    // The twin of the nearest pair of two cores differs from it only in the way to the HCA.
    let within_a_socket = [Distance::Cache, Distance::Node, Distance::Socket];
    if let Some(&(distance, [cpu, _])) = pairs.iter().find(|it| within_a_socket.contains(&it.0)) {
        let others = Vec::from_iter(allowed.iter().copied().filter(|&it| far(it) != far(cpu)));
        pairs.extend(machine.pair_at_each_distance(&others).iter().find(|it| it.0 == distance));
    }
    pairs.into_iter().map(|(_, cpus)| cpus).collect()
}

/// The CPUs of the heat map, with those that share a part side by side.
fn map(machine: &Topology, allowed: &[usize], pairs: &[[usize; 2]], count: usize) -> Vec<usize> {
    let position = |&cpu: &usize| {
        let Place { socket, node, l3, core } = machine.place_of(&[cpu]);
        (socket, node, l3, core, cpu)
    };
    let (mut all, count) = (allowed.to_vec(), count.min(allowed.len()));
    all.sort_by_cached_key(position);
    let spread = (0..count).map(|at| all[at * all.len() / count]);
    let paired = pairs.iter().flatten().copied().filter(|_| count != 0);
    spread.chain(paired).unique().sorted_by_cached_key(position).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_without_an_hca_gets_a_pair_of_its_own() {
        for (cards, twin) in [
            ("hca(socket=0)", Some(", far from the HCA")),
            ("hca(socket=1)", Some("")),
            ("hca(socket=0) hca(socket=1)", None),
            ("", None),
        ] {
            let machine = Topology::synthetic(&format!("pack:2 numa:1 l3:2 core:2 pu:2 {cards}"));
            let machine = machine.unwrap();
            let pairs = classes(&machine, &machine.cpus());
            assert_eq!(pairs[..4], [[0, 1], [0, 2], [0, 4], [0, 8]]);
            assert_eq!(pairs.get(4), twin.and(Some(&[8, 10])), "{cards}");
            let pair = |cpus| Experiment::default().pair(&machine, &card_places(&machine), cpus);
            assert_eq!(pair([8, 10]).class, format!("within an L3 cache{}", twin.unwrap_or("")));
            assert_eq!([[0, 4], [0, 8]].map(|cpus| pair(cpus).placements.len()), [1, 3]);
        }
    }

    #[test]
    fn the_heat_map_spans_the_machine_and_holds_the_pairs() {
        let machine = Topology::synthetic("pack:2 core:8 pu:1").unwrap();
        let map = |count| map(&machine, &machine.cpus(), &[[0, 1]], count);
        assert_eq!((map(0), map(4), map(99)), (vec![], vec![0, 1, 4, 8, 12], machine.cpus()));
    }
}
