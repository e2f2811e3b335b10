//! The text that rank 0 prints. Like hosts and like findings share their lines, so that it stays short.

use std::{hash::Hash, time::Duration};

use itertools::Itertools;
use nearwire::Mover;

use super::{
    host::{Host, Port},
    lead::Record,
    problem::Finding,
    trial::Path,
    words::{MOST_LISTED, bytes, count, label, names, rate},
};

/// In characters. Only text from the environment or another rank is ever longer.
const LONGEST_LINE: usize = 600;

pub fn text(record: &Record, findings: &[Finding], took: Duration) -> String {
    let (ranks, hosts) = (count(record.ranks, "rank"), count(record.host_count, "host"));
    let mut lines =
        vec![format!("nearwire check: {ranks} on {hosts}, {:.1} s", took.as_secs_f64())];
    lines.extend(describe_hosts(&record.hosts));
    lines.extend(rates(record));
    lines.extend(not_tried(record));
    let problems = grouped(findings, |it| it.problem);
    for (problem, findings) in &problems {
        let (name, cure) = problem.name_and_cure();
        let level = if problem.is_failure() { "FAILURE" } else { "Warning" };
        lines.extend([String::new(), format!("{level}: {name}")]);
        let alike = grouped(findings.iter().copied(), |it| &it.what).into_iter();
        let line = |(what, all): (_, Vec<&Finding>)| {
            vec![format!("  {}: {what}", names(all.iter().map(|it| &*it.place)))]
        };
        lines.extend(shortened(alike.map(line), "like these"));
        lines.push(format!("  Cure: {cure}."));
    }
    let failures = problems.iter().filter(|(problem, _)| problem.is_failure()).count();
    let (verdict, warnings) =
        (if failures == 0 { "PASSED" } else { "FAILED" }, problems.len() - failures);
    let (failures, warnings) = (count(failures, "failure"), count(warnings, "warning"));
    lines.extend([String::new(), format!("{verdict}: {failures}, {warnings}")]);
    lines.iter().map(|line| plain(line)).join("\n")
}

/// Names, settings and errors come from others. None may start a line of its own, or drive the terminal.
fn plain(line: &str) -> String {
    let safe =
        |c: char| if c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric() { c } else { '?' };
    line.trim_end_matches(' ').chars().take(LONGEST_LINE).map(safe).collect()
}

fn describe_hosts(hosts: &[Host]) -> Vec<String> {
    let groups = grouped(hosts, |host| describe(host, false)).into_iter().map(|(_, alike)| {
        let (all, first) = (names(alike.iter().map(|host| &*host.name)), &alike[0].name);
        let ranks = count(alike[0].ranks.len(), "rank");
        let title = match alike.len() {
            1 => format!("Host {all}: {ranks}"),
            _ => format!("Hosts {all}: {ranks} each; the addresses are {first}'s"),
        };
        [String::new(), title].into_iter().chain(describe(alike[0], true).1).collect()
    });
    shortened(groups, "kinds of host")
}

/// Without their addresses, hosts that are built alike have the same description.
fn describe(host: &Host, with_addresses: bool) -> (usize, Vec<String>) {
    let limit = |limit: Option<String>| limit.unwrap_or("unlimited".into());
    let (memlock, files) = (host.memlock.map(bytes), host.open_files.map(|it| it.to_string()));
    let yama =
        host.ptrace_scope.as_ref().map_or("no Yama".into(), |it| format!("ptrace_scope {it}"));
    let settings = if host.settings.is_empty() { "none".into() } else { host.settings.join(" ") };
    let mut lines = vec![
        format!("  {}", host.software),
        format!("  {}", host.topology),
        format!("  limits: memlock {}, open files {}, {yama}", limit(memlock), limit(files)),
        format!("  settings: {settings}"),
    ];
    if with_addresses && !host.tcp.is_empty() {
        lines.push(format!("  tcp: {}", host.tcp.iter().join(", ")));
    }
    for port @ Port { name, kind, mtu, .. } in &host.ports {
        let software = if port.software { " in software" } else { "" };
        let is_shown = with_addresses || port.gids.is_empty();
        let address = if is_shown { port.address() } else { String::new() };
        lines.push(match &port.unused {
            Some(why) => format!("  {name}: not used: {why}"),
            None => format!("  {name}: {kind}{software}, {}, MTU {mtu}, {address}", link(port)),
        });
    }
    (host.ranks.len(), lines)
}

fn link(port: &Port) -> String {
    match port.limit < port.link {
        true => format!("{} (PCI {})", rate(port.link), rate(port.limit)),
        false => rate(port.link),
    }
}

fn rates(record: &Record) -> Vec<String> {
    let hosts = &record.hosts[..];
    let outcomes = record.outcomes.iter().sorted_by_key(|(it, _)| (it.path, it.mover, it.to.port));
    let rows = grouped(outcomes, |(trial, _)| label(trial, hosts));
    let width = rows.iter().map(|(label, _)| label.len()).fold("Trials".len(), usize::max);
    let row = |[name, passed, least, median, link]: [&str; 5]| {
        format!("{name:0$}  {passed:>9}  {least:>11}  {median:>11}  {link}", width + 2)
    };
    let mut lines = vec![String::new(), row(["Trials", "passed", "slowest", "median", "link"])];
    for (label, all) in rows {
        let rates = all.iter().filter_map(|(_, outcome)| outcome.clone().ok());
        let rates = Vec::from_iter(rates.sorted_by(f64::total_cmp));
        let [least, median] =
            [0, rates.len() / 2].map(|at| rates.get(at).map_or("-".into(), |&it| rate(it)));
        let (passed, trial) = (format!("{} of {}", rates.len(), all.len()), all[0].0);
        let link = match trial.path {
            Path::Rail => {
                all.iter().filter_map(|it| it.0.to.port(hosts)).map(link).unique().join(", ")
            }
            Path::Rails => rate(hosts[trial.to.host].rails().map(|port| port.link).sum()),
            Path::Shm | Path::Tcp => String::new(),
        };
        lines.push(row([&format!("  {label}"), &passed, &least, &median, &link]));
    }
    lines
}

/// What is merely absent, or left out by a setting.
fn not_tried(Record { hosts, host_count, .. }: &Record) -> Vec<String> {
    let mut absent = Vec::new();
    for host in hosts {
        let mut add = |what: String| absent.push((what, &*host.name));
        if *host_count == 1 {
            add("the network: there is one host, so tcp and rdma could only loop back".into());
        }
        if host.ranks.len() == 1 {
            add("shm and its movers: start two ranks on each host".into());
        }
        for lane in ["shm", "tcp"].into_iter().filter(|lane| !host.has_lane(lane)) {
            add(format!("the {lane} lane: NEARWIRE_LANES leaves it out"));
        }
        host.no_ports.iter().for_each(|why| add(format!("the rdma lane: {why}")));
        if !host.loopback {
            add("rdma within a host: NEARWIRE_LOOPBACK is off".into());
        }
        for &mover in Mover::ALL.iter().filter(|&&mover| !host.has_mover(mover)) {
            let why = host.no_xpmem.as_deref().filter(|_| mover == Mover::Xpmem);
            add(format!("the {mover} mover: {}", why.unwrap_or("NEARWIRE_MOVERS leaves it out")));
        }
    }
    let lines = grouped(&absent, |it| &it.0).into_iter().map(|(what, all)| match all.len() {
        count if count == hosts.len() => format!("  {what}"),
        _ => format!("  on {}, {what}", names(all.iter().map(|it| it.1))),
    });
    let title = [String::new(), "Not tried".into()].into_iter().filter(|_| !absent.is_empty());
    title.chain(lines).collect()
}

/// In the order of each group's first item.
fn grouped<T, K: Clone + Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let groups = items.into_iter().enumerate().into_group_map_by(|(_, item)| key(item));
    let groups = groups.into_iter().sorted_by_key(|(_, group)| group[0].0);
    groups.map(|(key, group)| (key, group.into_iter().map(|it| it.1).collect())).collect()
}

/// The lines of the first few entries, and a count of the rest.
fn shortened(entries: impl ExactSizeIterator<Item = Vec<String>>, noun: &str) -> Vec<String> {
    let more = entries.len().saturating_sub(MOST_LISTED);
    let rest = (more > 0).then(|| format!("  and {more} more {noun}"));
    entries.take(MOST_LISTED).flatten().chain(rest).collect()
}
