//! Which trials to run, and which of them at once.
//!
//! The hosts form a ring, and each sends to the next over TCP and over each rail. So every port
//! both sends and receives, with two different partners, and the number of rounds does not grow with
//! the job.

use std::collections::HashSet;

use itertools::Itertools;
use nearwire::Mover;

use super::{
    host::{Host, Port},
    trial::{Outcome, Path, Setup},
};

/// One side of a trial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct End {
    /// An index into the hosts, and one into that host's ports.
    pub host: usize,
    pub port: Option<usize>,
    pub rank: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Trial {
    pub path: Path,
    pub mover: Mover,
    pub from: End,
    pub to: End,
}

impl End {
    pub fn port(self, hosts: &[Host]) -> Option<&Port> {
        Some(&hosts[self.host].ports[self.port?])
    }
}

impl Trial {
    pub fn ends(&self) -> [End; 2] {
        [self.from, self.to]
    }

    pub fn setup(&self, end: End, hosts: &[Host]) -> Setup {
        let port = end.port(hosts).map(|port| port.name.clone());
        Setup { path: self.path, mover: self.mover.to_string(), port }
    }
}

/// Every mover within each host, and then TCP and each rail alone.
pub fn first(hosts: &[Host]) -> Vec<Trial> {
    let mut trials = Vec::new();
    for (at, host) in hosts.iter().enumerate().filter(|(_, host)| host.has_lane("shm")) {
        let Some([from, to]) = within(hosts, at) else { continue };
        let loops_back = host.loopback && host.rails().next().is_some();
        let movers = Mover::ALL.iter().copied().filter(|&mover| host.has_mover(mover));
        let movers = movers.filter(|&mover| mover != Mover::Rdma || loops_back);
        trials.extend(movers.map(|mover| Trial { path: Path::Shm, mover, from, to }));
    }
    let has_tcp = |host: &Host| host.has_lane("tcp");
    let by_tcp = |[from, to]: [End; 2]| Trial { path: Path::Tcp, mover: Mover::Ring, from, to };
    trials.extend(ring(hosts, has_tcp).into_iter().map(by_tcp));
    trials.extend(each_rail(hosts, ring(hosts, has_rails)));
    trials
}

/// The `slow` trials again, and then all rails at once wherever none has failed alone.
pub fn second(hosts: &[Host], outcomes: &[(Trial, Outcome)], slow: Vec<Trial>) -> Vec<Trial> {
    let ring = ring(hosts, has_rails);
    // The other way round each end has a new partner, which shows which of the two is slow.
    let mut trials = each_rail(hosts, ring.iter().map(|&[from, to]| [to, from]).collect());
    trials.retain(|it| slow.iter().any(|slow| it.from == slow.from || it.to == slow.to));
    let failed = outcomes.iter().filter(|(it, outcome)| it.path == Path::Rail && outcome.is_err());
    let failed = HashSet::<_>::from_iter(failed.map(|(it, _)| [it.from.host, it.to.host]));
    let sound = ring.into_iter().filter(|ends| !failed.contains(&ends.map(|end| end.host)));
    let together = sound.map(|ends| by_rdma(hosts, Path::Rails, ends));
    trials.into_iter().chain(slow).unique().chain(together).collect()
}

/// Packs trials into rounds in which no rank has two.
pub fn rounds(trials: Vec<Trial>) -> Vec<Vec<Trial>> {
    let mut rounds = Vec::<(HashSet<usize>, Vec<Trial>)>::new();
    for trial in trials {
        let ranks = trial.ends().map(|end| end.rank);
        let free = rounds.iter().position(|(busy, _)| !ranks.iter().any(|it| busy.contains(it)));
        let at = free.unwrap_or_else(|| {
            rounds.push(Default::default());
            rounds.len() - 1
        });
        rounds[at].0.extend(ranks);
        rounds[at].1.push(trial);
    }
    rounds.into_iter().map(|(_, trials)| trials).collect()
}

fn has_rails(host: &Host) -> bool {
    host.rails().next().is_some()
}

/// A host's first and last rank, which are likely to be the farthest apart.
fn within(hosts: &[Host], host: usize) -> Option<[End; 2]> {
    let Host { ranks, absent, .. } = &hosts[host];
    let &[first, .., last] = &ranks[..] else { return None };
    (!absent.contains(&last)).then(|| [first, last].map(|rank| End { host, port: None, rank }))
}

/// Of the hosts that have a lane. If only one does, two of its ranks stand in for two hosts.
fn ring(hosts: &[Host], has_lane: impl Fn(&Host) -> bool) -> Vec<[End; 2]> {
    let end = |host: usize| End { host, port: None, rank: hosts[host].ranks[0] };
    match Vec::from_iter(hosts.iter().positions(has_lane))[..] {
        [only] => Vec::from_iter(within(hosts, only)),
        ref all => all.iter().circular_tuple_windows().map(|(&a, &b)| [end(a), end(b)]).collect(),
    }
}

/// Ports pair as the library's do: by subnet, and otherwise in order. Names come before order, so
/// that one port that is down does not shift the rest.
fn each_rail(hosts: &[Host], ring: Vec<[End; 2]>) -> Vec<Trial> {
    let mut trials = Vec::new();
    for [from, to] in ring {
        let rails = |end: End| {
            let ports = hosts[end.host].ports.iter().enumerate();
            ports.filter(|(_, port)| port.unused.is_none()).enumerate()
        };
        let mut choices = Vec::from_iter(rails(from).cartesian_product(rails(to)));
        choices.sort_by_key(|&((i, (_, a)), (j, (_, b)))| {
            (a.kind != b.kind, !a.shares_subnet(b), a.name != b.name, i.abs_diff(j))
        });
        let mut pairs = Vec::new();
        for ((_, (a, _)), (_, (b, _))) in choices {
            if pairs.iter().all(|&(ours, theirs)| a != ours && b != theirs) {
                pairs.push((a, b));
            }
        }
        trials.extend(pairs.into_iter().map(|(a, b)| {
            by_rdma(hosts, Path::Rail, [End { port: Some(a), ..from }, End { port: Some(b), ..to }])
        }));
    }
    trials.sort_by_key(|trial| trial.from.port);
    trials
}

fn by_rdma(hosts: &[Host], path: Path, [from, to]: [End; 2]) -> Trial {
    let reads = [from, to].iter().all(|end| hosts[end.host].has_mover(Mover::Rdma));
    Trial { path, mover: if reads { Mover::Rdma } else { Mover::Ring }, from, to }
}
