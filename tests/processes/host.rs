//! The library is a good guest: it survives forks, raises no signal, and sleeps when it waits.

use std::{thread::sleep, time::Duration};

use nearwire::Error;
use rustix::{
    process::{WaitOptions, waitpid},
    time::ClockId,
};

use crate::common::{Job, KIB, MIB, Rank, board, pattern, system};

#[test]
fn a_forked_child_starts_afresh_and_leaves_its_parent_unharmed() {
    Job::new()
        .process(|| {
            let mut rank = Rank::new(0);
            let peer = rank.greet(1);
            let mut message = rank.context.buffer(MIB).unwrap();
            pattern::fill(1, &mut message);
            let send = rank.start_send(peer, 1, message);
            let spare = rank.context.buffer(MIB).unwrap();

            let (child, (mut rank, send, _spare)) = system::fork((rank, send, spare), |mut old| {
                assert!(matches!(old.0.send(peer, 2, b"child"), Err(Error::Forked)));
                assert!(matches!(old.0.recv(peer, &mut []), Err(Error::Forked)));
                // Its mappings may well land where the parent's were.
                let mut fresh = Rank::new(2);
                let peer = fresh.greet(1);
                let mut message = fresh.context.buffer(MIB).unwrap();
                pattern::fill(3, &mut message);
                drop(old);
                fresh.send(peer, 3, &message).unwrap();
            });
            let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
            assert_eq!(status.exit_status(), Some(0), "the child ended with {status:?}");
            board::announce("child ended");
            rank.wait(send).unwrap();
            rank.get(peer, 4, 8);
        })
        .rank(|rank| {
            let (parent, child) = (rank.greet(0), rank.greet(2));
            rank.get(child, 3, MIB);
            rank.serve_until("child ended");
            rank.get(parent, 1, MIB);
            rank.put(parent, 4, 8);
        })
        .run();
}

#[test]
fn waking_a_killed_peer_raises_no_sigpipe_and_signals_stay_as_they_were() {
    let state = || {
        ["SigBlk", "SigIgn", "SigCgt"]
            .map(|name| system::proc_field("/proc/thread-self/status", name))
    };
    Job::new()
        .process(|| {
            let before = state();
            let mut rank = Rank::new(0);
            let peer = rank.greet(1);
            board::wait("death");
            sleep(Duration::from_millis(100));
            // Having made no progress, the worker still takes its peer for a sleeper.
            while rank.send(peer, 1, &[0; KIB]).is_ok() {}
            assert_eq!(state(), before);
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            std::thread::spawn(|| {
                sleep(Duration::from_millis(100));
                system::die()
            });
            panic!("woken by {:?}", rank.recv(peer, &mut []));
        })
        .run();
}

/// `wait` blocks for half a second, until rank 1 calls `release`.
fn sleeps(wait: impl FnOnce(&mut Rank), release: impl FnOnce(&mut Rank)) {
    Job::new()
        .rank(|rank| {
            rank.greet(1);
            let before = system::clock(ClockId::ProcessCPUTime);
            board::announce("waiting");
            wait(rank);
            let used = system::clock(ClockId::ProcessCPUTime) - before;
            assert!(board::has("released"), "the call never blocked");
            assert!(used < Duration::from_millis(100), "the wait used {used:?} of CPU time");
        })
        .rank(|rank| {
            rank.greet(0);
            board::wait("waiting");
            sleep(Duration::from_millis(500));
            board::announce("released");
            release(rank);
        })
        .run();
}

fn put_all(rank: &mut Rank, count: u64, len: usize) {
    let peer = rank.peer(1 - rank.index);
    (0..count).for_each(|tag| rank.put(peer, tag, len));
}

fn get_all(rank: &mut Rank, count: u64, len: usize) {
    let peer = rank.peer(1 - rank.index);
    (0..count).for_each(|tag| rank.get(peer, tag, len));
}

#[test]
fn a_receive_sleeps_until_its_message_comes() {
    sleeps(|rank| get_all(rank, 1, 8), |rank| put_all(rank, 1, 8));
}

#[test]
fn a_send_sleeps_until_the_ring_has_room() {
    sleeps(|rank| put_all(rank, 600, 8 * KIB), |rank| get_all(rank, 600, 8 * KIB));
}

#[test]
fn a_large_send_sleeps_until_it_is_matched() {
    sleeps(|rank| put_all(rank, 1, 2 * MIB), |rank| get_all(rank, 1, 2 * MIB));
}

#[test]
fn ranks_that_share_one_cpu_miss_no_wake_up() {
    let side = |rank: &mut Rank| {
        nearwire::numa::pin(&nearwire::numa::allowed_cpus()[..1]).unwrap();
        let peer = rank.peer(1 - rank.index);
        for tag in 0..4000 {
            let len = if tag % 101 == 0 { MIB } else { 8 };
            if tag % 2 == rank.index as u64 {
                rank.put(peer, tag, len)
            } else {
                rank.get(peer, tag, len)
            }
        }
    };
    Job::new().rank(side).rank(side).run();
}
