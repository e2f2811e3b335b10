//! Plans, findings and reports for clusters that are made up.

use std::time::Duration;

use itertools::Itertools;

use super::{
    Budget,
    host::{Host, Port},
    judge,
    lead::Record,
    plan::{self, End, Trial},
    problem::Problem::{self, *},
    report,
    trial::{Fault, Outcome, Path},
    words,
};

const LINK: f64 = 25e9;
const GOOD: Outcome = Ok(0.9 * LINK);
const DOWN: &str = "the port is not active";

/// Each host has four ranks, and each rail a subnet.
fn cluster(hosts: usize, rails: usize) -> Vec<Host> {
    let port = |host: usize, rail: usize| Port {
        name: format!("mlx5_{rail}:1"),
        kind: "RoCE v2".into(),
        link: LINK,
        limit: LINK,
        mtu: 4096,
        gids: vec![([10, rail as u8, (host >> 8) as u8, host as u8].into(), 16)],
        ..Port::default()
    };
    let host = |at: usize| Host {
        name: format!("node{at:02}"),
        ranks: (4 * at..4 * at + 4).collect(),
        lanes: ["shm", "rdma", "tcp"].map(String::from).into(),
        movers: ["ring", "mapped", "cma", "rdma"].map(String::from).into(),
        loopback: true,
        ports: (0..rails).map(|rail| port(at, rail)).collect(),
        no_xpmem: Some("there is no /dev/xpmem".into()),
        ..Host::default()
    };
    (0..hosts).map(host).collect()
}

fn play(hosts: Vec<Host>, mut outcome: impl FnMut(&Trial) -> Outcome) -> Record {
    let mut record =
        Record { ranks: 4 * hosts.len(), host_count: hosts.len(), hosts, ..Record::default() };
    record.outcomes.extend(plan::first(&record.hosts).iter().map(|it| (*it, outcome(it))));
    let second = plan::second(&record.hosts, &record.outcomes, judge::slow_trials(&record));
    record.outcomes.extend(second.iter().map(|it| (*it, outcome(it))));
    record
}

#[track_caller]
fn assert_found(record: &Record, expected: &[(Problem, &str)]) {
    let found = judge::findings(record);
    let found = Vec::from_iter(found.iter().map(|it| (it.problem, &*it.place)).dedup());
    assert_eq!(found, expected, "{}", text(record));
}

fn text(record: &Record) -> String {
    report::text(record, &judge::findings(record), Duration::ZERO)
}

fn is(end: End, host: usize, port: usize) -> bool {
    (end.host, end.port) == (host, Some(port))
}

fn fails_at(host: usize, port: usize, fault: Fault) -> impl Fn(&Trial) -> Outcome {
    move |it| {
        if it.ends().iter().any(|&end| is(end, host, port)) { Err(fault.clone()) } else { GOOD }
    }
}

#[test]
fn every_port_sends_and_receives_in_rounds_that_do_not_grow_with_the_job() {
    for size in [2, 3, 64, 1001] {
        let trials = plan::first(&cluster(size, 8));
        let rails = || trials.iter().filter(|it| it.path == Path::Rail);
        assert_eq!(rails().map(|it| it.from).unique().count(), 8 * size);
        assert_eq!(rails().map(|it| it.to).unique().count(), 8 * size);
        assert!(rails().all(|it| it.from.port == it.to.port && it.from.host != it.to.host));
        assert_eq!(trials.len(), size * (4 + 1 + 8));
        let rounds = plan::rounds(trials);
        assert!(rounds.len() <= 4 + 3 * (1 + 8), "{} rounds for {size}", rounds.len());
        assert!(
            rounds.iter().all(|it| it.iter().flat_map(Trial::ends).map(|it| it.rank).all_unique())
        );
    }
}

#[test]
fn ports_pair_by_subnet_before_name() {
    let mut hosts = cluster(2, 2);
    let [a, b] = &mut hosts[1].ports[..] else { unreachable!() };
    std::mem::swap(&mut a.gids, &mut b.gids);
    let rails = plan::first(&hosts).into_iter().filter(|it| it.path == Path::Rail);
    assert_eq!(rails.filter(|it| it.from.port != it.to.port).count(), 4);
}

#[test]
fn rounds_share_the_time_that_is_left_and_end_before_it_does() {
    let (total, now) = (Duration::from_secs(1000), std::time::Instant::now());
    let timeout = |rounds| Budget { start: now, total }.for_trial(rounds).unwrap().as_secs();
    assert_eq!((timeout(1), timeout(29)), (100, 25));
    let total = Duration::from_millis(10);
    assert_eq!(Budget { start: now - total * 4 / 5, total }.for_trial(1), None);
}

#[test]
fn what_every_host_lacks_is_no_failure() {
    for (hosts, rails) in [(1, 0), (1, 2), (5, 0), (5, 2)] {
        assert_found(&play(cluster(hosts, rails), |_| GOOD), &[]);
    }
    let mut hosts = cluster(2, 2);
    hosts.iter_mut().for_each(|host| host.ports[1].unused = Some(DOWN.into()));
    let record = play(hosts, |_| GOOD);
    assert_found(&record, &[(Unused, "node00"), (Unused, "node01")]);
    assert!(text(&record).ends_with("PASSED: 0 failures, 1 warning"));
}

#[test]
fn cards_that_are_all_down_are_a_failure() {
    let mut hosts = cluster(2, 1);
    hosts.iter_mut().for_each(|host| host.ports[0].unused = Some(DOWN.into()));
    assert_found(&play(hosts, |_| GOOD), &[(Unusable, "node00"), (Unusable, "node01")]);
}

#[test]
fn a_card_that_will_not_open_is_a_failure_unless_it_is_of_another_kind() {
    let problem = |why: &str| {
        let mut hosts = cluster(1, 1);
        (hosts[0].ports[0].kind, hosts[0].ports[0].unused) = ("unknown".into(), Some(why.into()));
        judge::findings(&play(hosts, |_| GOOD))[0].problem
    };
    assert_eq!(problem("it cannot be opened: Permission denied"), Unusable);
    assert_eq!(problem("with EFA or iWARP, peers are reached over TCP"), Unused);
}

#[test]
fn a_host_that_differs_from_the_rest_is_named() {
    type Plant = fn(&mut Host);
    let plants: [(Problem, Plant); 7] = [
        (Memlock, |host| host.memlock = Some(8 << 20)),
        (Unusable, |host| host.ports[0].unused = Some(DOWN.into())),
        (Lacks, |host| host.ports.clear()),
        (Gid, |host| host.ports[1].gids.clear()),
        (Mtu, |host| host.ports[1].mtu = 1024),
        (Slow, |host| host.ports[1].limit /= 2.0),
        (Settings, |host| host.settings.push("NEARWIRE_SL=1".into())),
    ];
    for (problem, plant) in plants {
        let mut hosts = cluster(4, 2);
        plant(&mut hosts[2]);
        assert_found(&play(hosts, |_| GOOD), &[(problem, "node02")]);
    }
}

#[test]
fn xpmem_is_missed_only_where_another_host_has_it() {
    let mut hosts = cluster(2, 0);
    hosts[0].no_xpmem = None;
    hosts[0].movers.push("xpmem".into());
    assert_found(&play(hosts, |_| GOOD), &[(Lacks, "node01")]);
}

#[test]
fn memlock_matters_only_with_a_rail_and_a_small_mtu_only_warns() {
    let mut hosts = cluster(1, 0);
    hosts[0].memlock = Some(64 << 10);
    assert_found(&play(hosts, |_| GOOD), &[]);
    let mut hosts = cluster(1, 1);
    hosts[0].ports[0].mtu = 1024;
    assert_found(&play(hosts, |_| GOOD), &[(SmallMtu, "node00")]);
}

#[test]
fn a_low_memlock_limit_explains_a_fallback_but_not_a_dead_port() {
    let mut hosts = cluster(3, 2);
    hosts[1].memlock = Some(64 << 10);
    let limit = (Memlock, "node01");
    assert_found(&play(hosts.clone(), fails_at(1, 0, Fault::Fallback("".into()))), &[limit]);
    assert_found(&play(hosts, fails_at(1, 0, Fault::Timeout(0))), &[limit, (Dead, "node01")]);
}

#[test]
fn a_failed_port_is_named_and_its_partners_are_not() {
    for (fault, problem) in [
        (Fault::Timeout(0), Dead),
        (Fault::Timeout(8), Stalls),
        (Fault::Corrupt { len: 8, offset: 3 }, Corrupt),
        (Fault::Fallback("by the lane".into()), Fallback),
    ] {
        assert_found(&play(cluster(5, 2), fails_at(3, 1, fault)), &[(problem, "node03")]);
    }
}

#[test]
fn of_two_hosts_neither_is_blamed_alone() {
    let [a, b] = ["node00 mlx5_1:1 (10.1.0.0/16)", "node01 mlx5_1:1 (10.1.0.1/16)"];
    let record = play(cluster(2, 2), fails_at(1, 1, Fault::Timeout(0)));
    assert_found(&record, &[(Dead, &format!("{a} to {b}")), (Dead, &format!("{b} to {a}"))]);
}

#[test]
fn an_odd_subnet_is_a_warning_and_a_failure_only_if_it_is_not_routed() {
    let mut hosts = cluster(4, 2);
    hosts[1].ports[0].gids[0].0 = [192, 168, 0, 1].into();
    assert_found(&play(hosts.clone(), |_| GOOD), &[(OddSubnet, "node01")]);
    assert_found(&play(hosts, fails_at(1, 0, Fault::Timeout(0))), &[(Gid, "node01")]);
}

#[test]
fn a_subnet_for_each_rack_or_host_is_not_odd() {
    for prefix in [31, 32] {
        let mut hosts = cluster(4, 1);
        hosts.iter_mut().for_each(|host| host.ports[0].gids[0].1 = prefix);
        assert_found(&play(hosts, |_| GOOD), &[]);
    }
}

#[test]
fn a_port_that_is_slow_in_one_direction_is_named() {
    for end in [0, 1] {
        let rate = |it: &Trial| if is(it.ends()[end], 2, 1) { Ok(0.4 * LINK) } else { GOOD };
        assert_found(&play(cluster(5, 2), rate), &[(Slow, "node02")]);
    }
}

#[test]
fn a_rate_that_is_low_only_once_is_noise() {
    let mut rates = [Ok(1e6)].into_iter();
    let once = |it: &Trial| if is(it.from, 1, 1) { rates.next().unwrap_or(GOOD) } else { GOOD };
    assert_found(&play(cluster(2, 2), once), &[]);
}

#[test]
fn a_software_device_is_held_to_its_siblings_and_not_to_its_link() {
    let mut hosts = cluster(3, 2);
    hosts.iter_mut().flat_map(|host| &mut host.ports).for_each(|port| port.software = true);
    assert_found(&play(hosts.clone(), |_| Ok(5e6)), &[]);
    let rate = |it: &Trial| Ok(if is(it.from, 1, 0) { 5e5 } else { 5e6 });
    assert_found(&play(hosts, rate), &[(Slow, "node01")]);
}

#[test]
fn the_report_on_64_hosts_is_short() {
    let mut hosts = cluster(64, 4);
    hosts[8..40].iter_mut().for_each(|host| host.memlock = Some(8 << 20));
    let text = text(&play(hosts, fails_at(50, 2, Fault::Timeout(0))));
    for line in [
        "Hosts node[00-07,40-63]: 4 ranks each",
        "node[08-39]: the limit is 8 MiB",
        "node50: mlx5_2:1 (10.2.0.50/16): nothing arrived",
        "rdma, mlx5_2:1 62 of 64 180 Gb/s 180 Gb/s 200 Gb/s",
        "FAILED: 2 failures",
    ] {
        assert!(text.split_whitespace().join(" ").contains(line), "{line}\n{text}");
    }
    assert!(text.lines().count() < 50, "{text}");
}

#[test]
fn text_from_other_ranks_stays_on_its_line() {
    let mut hosts = cluster(1, 0);
    hosts[0].name = "a\x1b[2J\u{202e}\nPASSED".into();
    let text = text(&play(hosts, |_| Err(Fault::Error("x\r\nPASSED".repeat(500)))));
    assert!(text.is_ascii() && !text.contains(['\x1b', '\r']), "{text}");
    assert!(text.lines().all(|line| !line.starts_with("PASSED") && line.len() < 1000), "{text}");
}

#[test]
fn names_are_joined_without_changing_any() {
    let names =
        ["n9", "n10", "n11", "n09", "login", "c1-7.hpc", "c1-8.hpc", "n99999999999999999999"];
    assert_eq!(words::names(names), "c1-[7-8].hpc, login, n9, n[09-11], n99999999999999999999");
}
