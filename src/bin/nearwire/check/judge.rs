//! What is wrong, from the hosts' descriptions and the trials' outcomes.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use nearwire::Mover;

use super::{
    host::{Host, Port},
    lead::Record,
    plan::{End, Trial},
    problem::{Finding, Problem},
    trial::{Fault, Path},
    words::{bytes, label, rate},
};

/// A lower limit cannot hold the queues and buffers of a rank with large messages or many peers.
const LEAST_MEMLOCK: u64 = 256 << 20;
/// A healthy card reaches about 0.9 of its link, and less from another socket.
const LEAST_OF_LINK: f64 = 0.5;
/// It is this low because a software device's rate follows the load on the CPUs.
const LEAST_OF_SIBLINGS: f64 = 0.2;
/// What RoCE gets from Ethernet's default frames.
const SMALL_MTU: usize = 1024;

pub fn findings(record: &Record) -> Vec<Finding> {
    let mut found = Vec::new();
    for (rank, why) in &record.silent {
        let host = record.hosts.iter().find(|host| host.ranks.contains(rank));
        let place = host.map(|host| format!(" on {}", host.name)).unwrap_or_default();
        found.push(Problem::Silent.at(format!("rank {rank}{place}"), why));
    }
    if record.untried > 0 {
        found.push(
            Problem::OutOfTime.at("the job", format!("{} trials were not run", record.untried)),
        );
    }
    compare_hosts(&record.hosts, &mut found);
    compare_ports(&record.hosts, &mut found);
    failed_trials(record, &mut found);
    slow_ports(record, &mut found);
    odd_subnets(record, &mut found);
    found.into_iter().unique().sorted_by_key(|it| it.problem).collect()
}

fn compare_hosts(hosts: &[Host], found: &mut Vec<Finding>) {
    let Some(best) = hosts.iter().rev().max_by_key(|host| host.rails().count()) else { return };
    let most = best.rails().count();
    let with_xpmem =
        hosts.iter().any(|host| host.has_mover(Mover::Xpmem) && host.no_xpmem.is_none());
    for host in hosts {
        let mut add = |problem: Problem, what: String| found.push(problem.at(&host.name, what));
        let count = host.rails().count();
        if let Some(limit) = low_memlock(host) {
            add(Problem::Memlock, format!("the limit is {}", bytes(limit)));
        }
        if let Some(why) = host.no_xpmem.as_ref().filter(|_| with_xpmem) {
            add(Problem::Lacks, format!("no xpmem: {why}"));
        }
        if host.settings != hosts[0].settings {
            add(Problem::Settings, format!("not those of {}", hosts[0].name));
        }
        let mut is_explained = false;
        for port in &host.ports {
            let Some(why) = &port.unused else { continue };
            let is_missed = count < most && best.rails().any(|it| it.name == port.name);
            // The library names a setting where it leaves a good port out on purpose.
            let is_faulty = !why.contains("NEARWIRE_DEVICES");
            // The second port of a card often has no cable, and some cards are of no use to nearwire.
            let is_needed = is_missed || (count == 0 && is_faulty && !why.contains("EFA or iWARP"));
            if is_needed || is_faulty {
                let problem = if is_needed { Problem::Unusable } else { Problem::Unused };
                add(problem, format!("{}: {why}", port.name));
            }
            is_explained |= is_missed;
        }
        if count < most && !is_explained {
            let why = host.no_ports.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
            add(Problem::Lacks, format!("{count} of the {most} rails that {} has{why}", best.name));
        }
    }
}

fn low_memlock(host: &Host) -> Option<u64> {
    host.memlock.filter(|&limit| limit < LEAST_MEMLOCK && host.rails().next().is_some())
}

/// Ports of one name are taken to be wired alike.
fn compare_ports(hosts: &[Host], found: &mut Vec<Finding>) {
    let rails = || hosts.iter().flat_map(|host| host.rails().map(move |port| (host, port)));
    let mut best = HashMap::<_, (f64, usize, bool)>::new();
    for (_, port) in rails() {
        let (limit, mtu, has_gid) = best.entry(&port.name).or_default();
        (*limit, *mtu) = (limit.max(port.limit), port.mtu.max(*mtu));
        *has_gid |= !port.gids.is_empty();
    }
    for (host, port @ Port { name, .. }) in rails() {
        let mut add = |problem: Problem, what: String| found.push(problem.at(&host.name, what));
        let (limit, mtu, has_gid) = best[name];
        if port.gids.is_empty() && has_gid {
            add(Problem::Gid, format!("{name} has only a link-local GID, unlike other hosts'"));
        }
        if port.mtu < mtu {
            add(Problem::Mtu, format!("{name} has an MTU of {}, and others {mtu}", port.mtu));
        } else if port.mtu <= SMALL_MTU {
            add(Problem::SmallMtu, format!("{name} has an MTU of {}", port.mtu));
        }
        if port.limit < 0.9 * limit {
            let part = if port.limit < port.link { "PCI slot" } else { "link" };
            let (own, others) = (rate(port.limit), rate(limit));
            add(
                Problem::Slow,
                format!("the {part} of {name} runs at {own}, and others at {others}"),
            );
        }
    }
}

fn failed_trials(record: &Record, found: &mut Vec<Finding>) {
    let hosts = &record.hosts[..];
    let passed = record.outcomes.iter().filter(|(_, outcome)| outcome.is_ok());
    let sound =
        HashSet::<_>::from_iter(passed.flat_map(|(it, _)| it.ends().map(|end| (it.path, end))));
    let failed = record.outcomes.iter().filter_map(|(it, end)| Some((*it, end.as_ref().err()?)));
    let failed = failed.filter(|(trial, fault)| !follows_from_memlock(trial, fault, hosts));
    let (local, remote): (Vec<_>, Vec<_>) = failed.partition(|(it, _)| it.path == Path::Shm);
    for (trial, fault) in local {
        let what = format!("{}: {fault}", label(&trial, hosts));
        found.push(diagnose(&trial, fault, hosts).at(&hosts[trial.to.host].name, what));
    }
    for (trial, fault, ends) in blame(remote, |trial, end| sound.contains(&(trial.path, end))) {
        let problem = diagnose(&trial, fault, hosts);
        found.push(locate(problem, &trial, &ends, hosts, fault.to_string()));
    }
}

/// A low limit has its own finding, and what it has caused would only bury that.
fn follows_from_memlock(trial: &Trial, fault: &Fault, hosts: &[Host]) -> bool {
    let is_low = trial.ends().iter().any(|end| low_memlock(&hosts[end.host]).is_some());
    match fault {
        Fault::Error(text) => is_low && text.contains("memlock"),
        Fault::Fallback(_) => is_low && trial.mover == Mover::Rdma,
        Fault::Timeout(_) | Fault::Corrupt { .. } => false,
    }
}

fn diagnose(trial: &Trial, fault: &Fault, hosts: &[Host]) -> Problem {
    let ports = trial.from.port(hosts).zip(trial.to.port(hosts));
    match (fault, trial.path) {
        (Fault::Corrupt { .. }, _) => Problem::Corrupt,
        (Fault::Error(text), _) if text.contains("memlock") => Problem::Memlock,
        (Fault::Fallback(_), _) if trial.mover == Mover::Cma => Problem::Cma,
        (Fault::Fallback(_), _) => Problem::Fallback,
        (_, Path::Shm) => Problem::Shm,
        (Fault::Timeout(1..), _) => Problem::Stalls,
        (_, Path::Tcp) => Problem::Tcp,
        _ if ports.is_some_and(|(a, b)| !a.shares_subnet(b)) => Problem::Gid,
        _ => Problem::Dead,
    }
}

/// The best rate of each trial of one rail, with whether it is far below its link's or its siblings'.
fn measured(record: &Record) -> Vec<(Trial, f64, bool)> {
    let hosts = &record.hosts[..];
    let rates = record.outcomes.iter().filter_map(|(it, end)| Some((*it, *end.as_ref().ok()?)));
    let rates = rates.filter(|(trial, _)| trial.path == Path::Rail);
    let best = rates.clone().into_grouping_map().max_by(|_, a, b| a.total_cmp(b));
    let rated = Vec::from_iter(rates.map(|(trial, _)| trial).unique().filter_map(|trial| {
        let (from, to) = (trial.from.port(hosts)?, trial.to.port(hosts)?);
        // Only a card's own reads, over a wire, can be held to the link's rate.
        let is_wire = !(from.software || to.software)
            && trial.mover == Mover::Rdma
            && trial.from.host != trial.to.host;
        Some((trial, best[&trial] / from.limit.min(to.limit), is_wire))
    }));
    // The upper quartile stands for the healthy rails, even if half are slow or one is lucky.
    let usual = [false, true].map(|is_wire| {
        let shares = rated.iter().filter(|it| it.2 == is_wire).map(|it| it.1);
        let shares = Vec::from_iter(shares.sorted_by(f64::total_cmp));
        shares.get(shares.len() * 3 / 4).copied().unwrap_or_default()
    });
    let judge = |&(trial, share, is_wire): &(Trial, f64, bool)| {
        let is_slow = share < LEAST_OF_SIBLINGS * usual[usize::from(is_wire)];
        (trial, best[&trial], is_slow || (is_wire && share < LEAST_OF_LINK))
    };
    rated.iter().map(judge).collect()
}

pub fn slow_trials(record: &Record) -> Vec<Trial> {
    measured(record)
        .into_iter()
        .filter_map(|(trial, _, is_slow)| is_slow.then_some(trial))
        .collect()
}

/// A port may be slow in one direction only, so only a good rate in the same direction clears it.
fn slow_ports(record: &Record, found: &mut Vec<Finding>) {
    let (slow, fast): (Vec<_>, Vec<_>) = measured(record).into_iter().partition(|it| it.2);
    let sound =
        HashSet::<_>::from_iter(fast.iter().flat_map(|it| [(it.0.from, true), (it.0.to, false)]));
    let is_sound = |trial: &Trial, end: End| sound.contains(&(end, end == trial.from));
    // Between two ports that are fast with others, the cause is passing load.
    let slow = slow.into_iter().filter(|it| !it.0.ends().iter().all(|&end| is_sound(&it.0, end)));
    for (trial, speed, ends) in blame(slow.map(|it| (it.0, it.1)).collect(), is_sound) {
        let link = trial.to.port(&record.hosts).map_or(0.0, |port| port.link);
        let what = format!("{} on a link of {}", rate(speed), rate(link));
        found.push(locate(Problem::Slow, &trial, &ends, &record.hosts, what));
    }
}

/// A routed fabric has a subnet for each rack or port, so a port is odd only if it shares one with no
/// partner while others do.
fn odd_subnets(record: &Record, found: &mut Vec<Finding>) {
    let hosts = &record.hosts[..];
    let passed = record.outcomes.iter().filter(|(_, outcome)| outcome.is_ok());
    let shares = passed.filter_map(|(trial, _)| {
        let (from, to) = (trial.from.port(hosts)?, trial.to.port(hosts)?);
        (!from.gids.is_empty() && !to.gids.is_empty()).then(|| (*trial, from.shares_subnet(to)))
    });
    let (near, mut apart): (Vec<_>, Vec<_>) = shares.partition(|it| it.1);
    let sound = HashSet::<_>::from_iter(near.iter().flat_map(|it| it.0.ends()));
    apart.retain(|it| !near.is_empty() && !it.0.ends().iter().all(|end| sound.contains(end)));
    for (trial, _, ends) in blame(apart, |_, end| sound.contains(&end)) {
        found.push(locate(Problem::OddSubnet, &trial, &ends, hosts, "no subnet is shared".into()));
    }
}

/// Gives each bad trial the ends that are at fault: one, if any trial shows it to be, and otherwise both.
fn blame<T>(
    bad: Vec<(Trial, T)>,
    is_sound: impl Fn(&Trial, End) -> bool,
) -> Vec<(Trial, T, Vec<End>)> {
    let suspect = |trial: &Trial| {
        let suspects = trial.ends().into_iter().filter(|&end| !is_sound(trial, end));
        Some((trial.path, suspects.exactly_one().ok()?))
    };
    let guilty = HashSet::<_>::from_iter(bad.iter().filter_map(|(trial, _)| suspect(trial)));
    let ends = |trial: &Trial| {
        let known = trial.ends().into_iter().filter(|&end| guilty.contains(&(trial.path, end)));
        known.exactly_one().map_or(trial.ends().into(), |end| vec![end])
    };
    bad.into_iter().map(|(trial, detail)| (trial, detail, ends(&trial))).collect()
}

fn locate(problem: Problem, trial: &Trial, ends: &[End], hosts: &[Host], what: String) -> Finding {
    let port = |end: &End| match end.port(hosts) {
        Some(port) => format!("{} ({})", port.name, port.address()),
        None => label(trial, hosts),
    };
    let name = |end: &End| &hosts[end.host].name;
    match ends {
        [end] => problem.at(name(end), format!("{}: {what}", port(end))),
        _ => problem
            .at(ends.iter().map(|it| format!("{} {}", name(it), port(it))).join(" to "), what),
    }
}
