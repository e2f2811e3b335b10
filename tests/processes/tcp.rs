//! Jobs over TCP, mostly between two hosts whose first addresses mislead.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use nearwire::{Atomic, Context, Endpoint, Error, Group, Lane, Loss, Op};

use crate::common::{Job, KIB, MIB, Rank, board, hosts, pattern, system};

const LENS: [usize; 9] = [8, 0, 300, 4000, 16 * KIB, 64 * KIB + 1, 8, 400 * KIB, 3 * MIB];

fn lane(rank: &Rank, peer: Endpoint) -> Lane {
    rank.stats(peer).unwrap().lane
}

/// Both sides send all lengths at once, with one tag, so that a message that is lost or repeated shows.
fn exchange(rank: &mut Rank, peer: Endpoint, round: u64, midway: impl FnOnce()) {
    let seed = |at: usize| 100 * round + at as u64;
    let send = |(at, len)| rank.start_send(peer, 1, pattern::new(seed(at), len));
    let sends = Vec::from_iter(LENS.into_iter().enumerate().map(send));
    let receives = LENS.map(|len| rank.start_recv((peer, 1), vec![0; len]));
    (0..round % 8).for_each(|_| _ = rank.progress());
    midway();
    for (at, receive) in receives.into_iter().enumerate() {
        let (status, bytes) = rank.wait(receive).unwrap();
        assert_eq!(status.len, LENS[at]);
        pattern::check(seed(at), &bytes);
    }
    sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
}

#[test]
fn a_job_on_two_hosts_comes_through_loss_and_a_partition() {
    const RANKS: usize = 4;
    let role = |rank: &mut Rank| {
        let addresses = Vec::from_iter((0..RANKS).map(Rank::address_of));
        let (world, own) = (Group::new(rank, &addresses).unwrap(), rank.index);
        let (far, near) = (rank.greet(own ^ 1), rank.greet(own ^ 2));
        assert!(matches!([far, near].map(|it| lane(rank, it)), [Lane::Tcp, Lane::Shm(_)]));
        let window = rank.window(8).unwrap();
        board::write(&format!("key-{own}"), window.key());
        let theirs = rank.attach(&board::read(&format!("key-{}", own ^ 1))).unwrap();
        if own == 0 {
            hosts::lose_packets();
        }
        for round in 0..3 {
            exchange(rank, far, round, || {
                if (own, round) == (0, 1) {
                    hosts::partition();
                    sleep(Duration::from_millis(1200));
                    hosts::heal();
                }
            });
            assert_eq!(rank.fetch(&theirs, 0, Atomic::Add(1u64)).unwrap(), round);
            let mut items = vec![own as u64; 20_000];
            world.allreduce_in_place(rank, &mut items, Op::Sum).unwrap();
            assert!(items.iter().all(|&sum| sum == 6));
        }
        assert_ne!(hosts::retransmissions(), 0);
    };
    (0..RANKS).fold(Job::new().across_hosts(), |job, _| job.rank(role)).run();
}

#[test]
fn broken_connections_are_made_again_and_lose_nothing() {
    let role = |rank: &mut Rank| {
        let (peer, own, mut resets) = (rank.greet(1 - rank.index), rank.index as u64, 0);
        for round in 0..24 {
            // One side, the other, and then both.
            let breaks = round % 3 != own;
            exchange(rank, peer, round, || {
                resets += breaks.then(hosts::reset_connections).unwrap_or(0)
            });
        }
        assert!(resets >= 4, "{resets}");
        rank.greet(1 - rank.index);
    };
    Job::new().across_hosts().rank(role).rank(role).run();
}

#[test]
fn the_setting_names_interfaces_or_addresses_of_either_family() {
    for (names, prefix) in [([" ETH0 "; 2], "10.9."), (["fd09::1", "fd09::2"], "fd09:")] {
        let role = |rank: &mut Rank| {
            let peer = rank.greet(1 - rank.index);
            exchange(rank, peer, 0, || ());
            assert!(hosts::ports().iter().all(|at| !at.ip().is_unspecified()));
            let near = hosts::connections()[0].ip().to_canonical();
            assert!(near.to_string().starts_with(prefix), "{near}");
            rank.greet(1 - rank.index);
        };
        let job = Job::case(names).across_hosts().rank(role).rank(role);
        (0..2).fold(job, |job, at| job.env_of(at, "NEARWIRE_INTERFACES", names[at])).run();
    }
}

#[test]
fn a_killed_peer_is_an_error_within_a_second_even_if_it_has_forked() {
    let survivor = |rank: &mut Rank| {
        let peer = rank.greet(1);
        let send = rank.start_send(peer, 1, vec![0; 20 * MIB]);
        let error = rank.recv(peer, &mut []).unwrap_err();
        assert!(system::time_since_death() < Duration::from_secs(1));
        assert!(matches!(error, Error::Peer { cause: Loss::Died, .. }), "{error}");
        assert!(rank.wait(send).is_err());
    };
    for forks in [false, true] {
        let victim = move |rank: &mut Rank| {
            rank.greet(0);
            if forks {
                system::fork((), |()| sleep(Duration::from_secs(2)));
            }
            system::die();
        };
        Job::case(forks).across_hosts().rank(survivor).rank(victim).run();
    }
}

#[test]
fn a_silent_host_is_an_error_within_the_timeout_but_a_busy_peer_is_none() {
    let role = |rank: &mut Rank| {
        let peer = rank.greet(1 - rank.index);
        if rank.index == 0 {
            sleep(Duration::from_millis(2500));
        }
        exchange(rank, peer, 0, || ());
        rank.greet(1 - rank.index);
        if rank.index == 0 {
            board::wait("idle");
            hosts::partition();
            rank.put(peer, 1, 8);
        } else {
            // An idle lane acknowledges its last frame within 2 s. Sent after the cut, that would restart the wait.
            rank.serve_for(Duration::from_millis(2200));
            board::announce("idle");
        }
        let start = Instant::now();
        let error = rank.recv(peer, &mut []).unwrap_err();
        assert!(error.to_string().contains("NEARWIRE_TCP_TIMEOUT"), "{error}");
        assert!(start.elapsed() < Duration::from_secs(4), "{:?}", start.elapsed());
    };
    let job = Job::new().across_hosts().without_service().env("NEARWIRE_TCP_TIMEOUT", "2s");
    job.rank(role).rank(role).run();
}

#[test]
fn a_burst_leaves_though_its_sender_makes_no_more_calls() {
    for len in [8, 2000] {
        let sender = move |rank: &mut Rank| {
            let peer = rank.greet(1);
            let _sends = Vec::from_iter(
                (0..20).map(|tag| rank.start_send(peer, tag, pattern::new(tag, len))),
            );
            board::wait("finished-1");
        };
        let receiver = move |rank: &mut Rank| {
            let peer = rank.greet(0);
            (0..20).for_each(|tag| rank.get(peer, tag, len));
        };
        Job::case(len).env("NEARWIRE_LANES", "tcp").rank(sender).rank(receiver).run();
    }
}

#[test]
fn what_was_sent_arrives_though_its_sender_exits_at_once() {
    for (len, drops) in [(8, true), (8, false), (2000, true), (2000, false)] {
        let sender = move |rank: &mut Rank| {
            let peer = rank.greet(1);
            (0..200).for_each(|tag| rank.put(peer, tag, len));
            if !drops {
                system::exit();
            }
        };
        let receiver = move |rank: &mut Rank| {
            let peer = rank.greet(0);
            (0..200).for_each(|tag| rank.get(peer, tag, len));
        };
        Job::case((len, drops)).across_hosts().rank(sender).rank(receiver).run();
    }
}

#[test]
fn two_containers_that_share_no_folder_talk_over_tcp() {
    let role = |rank: &mut Rank| {
        let peer = rank.greet(1 - rank.index);
        exchange(rank, peer, 0, || ());
        assert_eq!(lane(rank, peer), Lane::Tcp);
    };
    // Containers have networks of their own, and their kernel's identity.
    let wrapper = ["sh", "-c", "umount /proc/sys/kernel/random/boot_id && exec \"$0\" \"$@\""];
    Job::new().across_hosts().under(&wrapper).rank(role).rank(role).run();
}

#[test]
fn no_port_is_open_beyond_loopback_on_one_host_or_without_tcp() {
    let open_ports = || {
        let _worker = Context::new().unwrap().worker().unwrap();
        Vec::from_iter(hosts::ports().into_iter().map(|at| at.ip().is_loopback()))
    };
    Job::new()
        .across_hosts()
        .process(|| assert!(open_ports().contains(&false)))
        .process(|| assert!(open_ports().is_empty()))
        .env_of(1, "NEARWIRE_LANES", "shm, RDMA")
        .process(|| assert_eq!(open_ports(), [true]))
        .env_of(2, "OMPI_COMM_WORLD_SIZE", "2")
        .env_of(2, "OMPI_COMM_WORLD_LOCAL_SIZE", "2")
        .run();
}
