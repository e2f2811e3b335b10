//! Windows between real processes: no help from the owner, denials, deaths, forks and sleep.
#![allow(unsafe_code)]

use std::{thread::sleep, time::Duration};

use nearwire::{Atomic, Error, Loss, RemoteWindow, Window, WindowError, WindowKey};
use rustix::{
    process::{self, Pid, Signal, WaitOptions},
    time::ClockId,
};

use crate::common::{Job, KIB, MIB, Memory, Rank, board, pattern, system};

/// For rank 0. The memory is never freed.
fn expose(rank: &mut Rank, memory: Memory, len: usize) -> (Window, *mut [u8]) {
    let bytes = &raw mut ***Box::leak(Box::new(memory.zeroed(&rank.context, len)));
    // SAFETY: the bytes are leaked, and the tests make no reference to them while it is open.
    (unsafe { rank.expose(bytes) }.unwrap(), bytes)
}

fn publish(rank: &mut Rank, window: &Window) {
    board::write("key", window.key());
    rank.greet(1);
}

/// The key comes as text that has been through a shell and an editor.
fn attach(rank: &mut Rank) -> RemoteWindow {
    rank.greet(0);
    let key: WindowKey =
        format!(" {}\r\n", board::read::<String>("key").to_uppercase()).parse().unwrap();
    rank.attach(&key).unwrap()
}

fn put_and_get_back(rank: &mut Rank, remote: &RemoteWindow) {
    for len in [8, remote.len()] {
        let mut bytes = vec![0; len];
        rank.worker.put(remote, 0, &pattern::new(len as u64, len)).unwrap();
        rank.flush(remote.endpoint()).unwrap();
        rank.worker.get(remote, 0, &mut bytes).unwrap();
        pattern::check(len as u64, &bytes);
    }
}

#[test]
fn a_local_peer_needs_no_call_from_the_owner() {
    let cma = system::may_use_cma().then_some(Some(Memory::Malloc));
    for lent in [None, Some(Memory::Heap)].into_iter().chain(cma) {
        Job::case(lent)
            .without_service()
            .rank(|rank| {
                let window = match lent {
                    Some(memory) => expose(rank, memory, 3 * MIB).0,
                    None => rank.window(3 * MIB).unwrap(),
                };
                publish(rank, &window);
                board::announce("idle");
                board::wait("done");
                let mut bytes = vec![0; window.len()];
                window.read(0, &mut bytes).unwrap();
                pattern::check(3 * MIB as u64, &bytes);
            })
            .rank(|rank| {
                let remote = attach(rank);
                board::wait("idle");
                if lent != Some(Memory::Malloc) {
                    rank.put_signal(&remote, 8, b"x", (0, Atomic::Add(5))).unwrap();
                    assert_eq!(rank.fetch(&remote, 0, Atomic::Swap(0u64)).unwrap(), 5);
                }
                put_and_get_back(rank, &remote);
                board::announce("done");
            })
            .run();
    }
}

#[test]
fn a_mover_that_either_side_leaves_out_is_not_used() {
    for (side, lent) in [(0, false), (1, false), (0, true), (1, true)] {
        Job::case((side, lent))
            .without_service()
            .rank(|rank| {
                let window =
                    if lent { expose(rank, Memory::Malloc, 8).0 } else { rank.window(8).unwrap() };
                publish(rank, &window);
                board::announce("idle");
                board::wait("put");
                assert_eq!(window.load::<u64>(0).unwrap(), 0);
                rank.serve_until("flushed");
                assert_eq!(window.load::<u64>(0).unwrap(), u64::MAX);
            })
            .rank(|rank| {
                let remote = attach(rank);
                board::wait("idle");
                rank.worker.put(&remote, 0, &[0xff; 8]).unwrap();
                board::announce("put");
                rank.flush_all().unwrap();
                board::announce("flushed");
            })
            .env_of(side, "NEARWIRE_MOVERS", "ring")
            .run();
    }
}

#[test]
fn denied_cma_falls_back_to_the_lane_with_one_warning() {
    if !system::may_use_cma() {
        return;
    }
    Job::new()
        .rank(|rank| {
            let (window, _) = expose(rank, Memory::Malloc, MIB);
            publish(rank, &window);
            rank.serve_until("done");
        })
        .rank(|rank| {
            let remote = attach(rank);
            rank.worker.put(&remote, 0, b"allowed").unwrap();
            crate::denied::seccomp();
            put_and_get_back(rank, &remote);
            board::announce("done");
        })
        .run_then(|stderr| {
            assert_eq!(stderr.matches("cma mover is denied").count(), 1, "{stderr}")
        });
}

#[test]
fn no_put_lands_once_the_drop_of_a_lent_window_has_returned() {
    const ROUNDS: usize = 30;
    const LEN: usize = 256 * KIB;
    for memory in Memory::BOTH {
        Job::case(memory)
            .rank(|rank| {
                let peer = rank.greet(1);
                for _ in 0..ROUNDS {
                    let (window, bytes) = expose(rank, memory, LEN);
                    rank.send(peer, 0, &window.key().to_bytes()).unwrap();
                    while window.load::<u64>(LEN - 8).unwrap() == 0 {
                        rank.progress();
                    }
                    drop(window);
                    // SAFETY: the window has been dropped.
                    let bytes = unsafe { &mut *bytes };
                    // The end first, which is where a put in mid-copy has yet to go.
                    bytes.rchunks_mut(KIB).for_each(|part| part.fill(0));
                    rank.recv(1, &mut []).unwrap();
                    assert!(std::hint::black_box(bytes).iter().all(|&byte| byte == 0));
                }
            })
            .rank(|rank| {
                let (peer, ones) = (rank.greet(0), vec![1; LEN]);
                for _ in 0..ROUNDS {
                    let key = rank.recv_with(0, |_, key| WindowKey::from_bytes(key).unwrap());
                    let remote = rank.attach(&key.unwrap()).unwrap();
                    let put = || rank.worker.put(&remote, 0, &ones).and_then(|()| rank.flush(peer));
                    let error = std::iter::repeat_with(put).find_map(Result::err).unwrap();
                    assert!(matches!(error, Error::Window(WindowError::Stale)), "{error}");
                    rank.send(peer, 1, &[]).unwrap();
                }
            })
            .run();
    }
}

/// Some of the stops catch the peer between its look at the window's gate and its access.
#[test]
fn what_a_drop_overtakes_is_stale_and_never_reads_the_wiped_window() {
    const ROUNDS: usize = 90;
    Job::new()
        .rank(|rank| {
            rank.greet(1);
            let pid = Pid::from_raw(board::read("pid")).unwrap();
            for round in 0..ROUNDS {
                let window = rank.window(4 * KIB).unwrap();
                window.write(0, &[1; 8]).unwrap();
                board::write(&format!("key-{round}"), window.key());
                board::wait(&format!("reading-{round}"));
                process::kill_process(pid, Signal::STOP).unwrap();
                while system::proc_field(&format!("/proc/{pid}/status"), "State") != "T" {
                    sleep(board::POLL);
                }
                drop(window);
                process::kill_process(pid, Signal::CONT).unwrap();
            }
            board::wait("done");
        })
        .rank(|rank| {
            rank.greet(0);
            board::write("pid", std::process::id());
            for round in 0..ROUNDS {
                let remote = rank.attach(&board::read(&format!("key-{round}"))).unwrap();
                let (mut bytes, look) = ([0; 8], Atomic::Add(0u64));
                let mut read = || match round % 3 {
                    0 => {
                        rank.worker.get(&remote, 0, &mut bytes).map(|()| u64::from_le_bytes(bytes))
                    }
                    1 => rank.fetch(&remote, 0, look),
                    _ => {
                        let fetch = rank.start_fetch(&remote, 0, look);
                        Ok(rank.wait(fetch)?.0.data)
                    }
                };
                read().unwrap();
                board::announce(&format!("reading-{round}"));
                let end = std::iter::repeat_with(read).find(|it| !matches!(it, Ok(1..))).unwrap();
                assert!(matches!(end, Err(Error::Window(WindowError::Stale))), "{round}: {end:?}");
            }
            board::announce("done");
        })
        .run();
}

#[test]
fn a_peer_that_is_killed_in_mid_put_does_not_hold_up_the_drop() {
    Job::new()
        .rank(|rank| {
            let (window, _) = expose(rank, Memory::Heap, 16 * MIB);
            publish(rank, &window);
            while window.load::<u64>(0).unwrap() == 0 {
                sleep(board::POLL);
            }
            board::announce("putting");
            system::time_since_death();
            drop(window);
        })
        .rank(|rank| {
            let (remote, ones) = (attach(rank), vec![1; 16 * MIB]);
            std::thread::spawn(|| {
                board::wait("putting");
                system::die()
            });
            loop {
                if rank.worker.put(&remote, 0, &ones).is_err() {
                    sleep(Duration::MAX);
                }
            }
        })
        .run();
}

#[test]
fn a_killed_owner_fails_each_way_to_its_window() {
    for movers in ["mapped", "cma", "ring"] {
        Job::case(movers)
            .env("NEARWIRE_MOVERS", movers)
            .rank(|rank| {
                let window = rank.window(MIB).unwrap();
                publish(rank, &window);
                rank.serve_until("getting");
                system::die();
            })
            .rank(|rank| {
                let (remote, mut bytes) = (attach(rank), vec![0; MIB]);
                rank.worker.get(&remote, 0, &mut bytes).unwrap();
                board::announce("getting");
                let get = || rank.worker.get(&remote, 0, &mut bytes);
                let error = std::iter::repeat_with(get).find_map(Result::err).unwrap();
                assert!(matches!(error, Error::Peer { cause: Loss::Died, .. }), "{error}");
            })
            .run();
    }
}

#[test]
fn a_wait_for_a_signal_sleeps_and_misses_none() {
    const SIGNALS: u64 = 400;
    const IDLE: Duration = Duration::from_millis(200);
    Job::new()
        .rank(|rank| {
            let window = rank.window(16).unwrap();
            publish(rank, &window);
            let before = system::clock(ClockId::ThreadCPUTime);
            assert_eq!(rank.wait_signal(&window, 0, None, Some(IDLE), |_| false).unwrap(), None);
            assert!(system::clock(ClockId::ThreadCPUTime) - before < IDLE / 10);
            board::announce("rested");
            for n in 1..=SIGNALS {
                rank.wait_signal(&window, 0, None, None, |count| count == n).unwrap();
                window.fetch(8, Atomic::Swap(n)).unwrap();
            }
            board::wait("done");
        })
        .rank(|rank| {
            let remote = attach(rank);
            board::wait("rested");
            for n in 1..=SIGNALS {
                // Around the moment at which the owner falls asleep.
                let until = system::clock(ClockId::Monotonic) + Duration::from_micros(n);
                while system::clock(ClockId::Monotonic) < until {}
                rank.put_signal(&remote, 0, &[], (0, Atomic::Add(1))).unwrap();
                let mut seen = [0; 8];
                while seen != n.to_ne_bytes() {
                    std::thread::yield_now();
                    rank.worker.get(&remote, 8, &mut seen).unwrap();
                }
            }
            board::announce("done");
        })
        .run();
}

#[test]
fn dropped_windows_give_their_memory_back() {
    Job::new()
        .rank(|rank| {
            let before = system::resident_bytes();
            (0..100).for_each(|_| drop(rank.window(MIB).unwrap()));
            (0..5000).for_each(|_| drop(rank.window(1).unwrap()));
            assert!(system::resident_bytes() < before + 4 * MIB);
            let error = rank.window(usize::MAX).unwrap_err();
            assert!(error.to_string().contains("more than this machine's memory"), "{error}");
        })
        .run();
}

#[test]
fn a_forked_child_is_refused_and_leaves_the_window_alone() {
    Job::new()
        .rank(|rank| {
            let window = rank.window(8).unwrap();
            let remote = rank.attach(&window.key()).unwrap();
            window.write(0, &[7; 8]).unwrap();
            let (child, (rank, _window)) = system::fork((rank, window), |(rank, window)| {
                window.watch();
                assert!(matches!(window.load::<u64>(0), Err(Error::Forked)));
                assert!(matches!(rank.worker.put(&remote, 0, &[1]), Err(Error::Forked)));
                assert!(matches!(rank.window(8), Err(Error::Forked)));
            });
            let (_, status) = process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
            assert_eq!(status.exit_status(), Some(0));
            let mut bytes = [0; 8];
            rank.worker.get(&remote, 0, &mut bytes).unwrap();
            assert_eq!(bytes, [7; 8]);
        })
        .run();
}

#[test]
fn another_workers_window_and_what_is_no_key_are_refused() {
    let context = nearwire::Context::new().unwrap();
    let [mut one, mut other] = [(); 2].map(|()| context.worker().unwrap());
    let window = one.window(8).unwrap();
    let remote = one.attach(&window.key()).unwrap();
    assert!(matches!(other.put(&remote, 0, &[1]), Err(Error::Misuse(_))));
    assert!(matches!(other.wait_signal(&window, 0, None, None, |_| true), Err(Error::Misuse(_))));
    for text in ["", "key", &one.address().to_string()] {
        assert!(matches!(text.parse::<WindowKey>(), Err(Error::Key(_))));
    }
}
