//! A worker in the host's own event loop.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use nearwire::{Context, Error, Worker};
use rustix::time::ClockId;

use crate::common::{Host, Job, KIB, MIB, Rank, board, pattern, system};

#[test]
fn a_caller_a_frame_room_and_a_death_each_wake_the_host() {
    let sleeper = |rank: &mut Rank| {
        let mut host = Host::new(rank);
        host.sleep_through(rank, "call");
        let first = rank.start_recv(1, vec![0; 8]);
        host.finish(rank, first).unwrap();
        let peer = rank.peer(1);

        host.sleep_through(rank, "write");
        rank.get(peer, 2, 8);

        while rank.try_send(peer, 3, &[1; 4 * KIB]).is_ok() {}
        host.sleep_through(rank, "read");
        host.until(rank, |worker| !worker.is_sending());
        rank.put(peer, 4, 8);
        board::wait("drained");

        let last = rank.start_recv(peer, vec![0; 8]);
        host.sleep_through(rank, "die");
        assert!(matches!(host.finish(rank, last), Err(Error::Peer { .. })));
    };
    let peer = |rank: &mut Rank| {
        let sleeper = rank.peer(0);
        board::wait("call");
        rank.put(sleeper, 1, 8);
        board::wait("write");
        rank.put(sleeper, 2, 8);
        board::wait("read");
        rank.get(sleeper, 4, 8);
        board::announce("drained");
        board::wait("die");
        system::die();
    };
    Job::new().without_service().rank(sleeper).rank(peer).run();
}

#[test]
fn no_wake_up_is_lost_in_a_long_exchange() {
    let role = |rank: &mut Rank| {
        let (peer, mut host) = (rank.peer(1 - rank.index), Host::new(rank));
        let mut random = fastrand::Rng::with_seed(5);
        for round in 0..3000 {
            let len = [8, 8, 8, 8, 5000, 40 * KIB, 8, MIB]
                [random.usize(..if round < 200 { 8 } else { 6 })];
            // Bursts make the lane polled, so that arming has to hand it back to the doorbell.
            let burst = if round % 50 == 0 { 30 } else { 1 };
            for _ in 0..burst {
                if round % 2 == rank.index as u64 {
                    let sent = rank.start_send(peer, round, pattern::new(round, len));
                    host.finish(rank, sent).unwrap();
                } else {
                    let received = rank.start_recv((peer, round), vec![0; len]);
                    pattern::check(round, &host.finish(rank, received).unwrap());
                }
            }
        }
        assert!(host.sleeps > 0);
    };
    Job::new().rank(role).rank(role).run();
}

#[test]
fn arming_declines_after_news_that_another_call_took_in() {
    let mut worker = Context::new().unwrap().worker().unwrap();
    let own = worker.connect(&worker.address()).unwrap();
    let request = worker.start_recv(1, vec![0; 8]);
    while !worker.arm().unwrap() {}
    assert!(worker.arm().unwrap());
    worker.send(own, 1, b"news").unwrap();
    assert!(worker.is_done(&request) && !worker.arm().unwrap());
    assert!(worker.arm().unwrap());
}

#[test]
fn a_timer_wakes_a_host_that_nothing_else_would() {
    // With its queue of calls full, a listener takes no more, and no descriptor says when it will.
    if !system::may_unshare(&["-rn"]) {
        return;
    }
    let role = || {
        if std::fs::write("/proc/sys/net/core/somaxconn", "0").is_err() {
            return crate::common::skip("somaxconn cannot be set in a namespace here");
        }
        let context = Context::new().unwrap();
        let [mut listener, mut first, mut second] = [(); 3].map(|()| context.worker().unwrap());
        let [_queued, refused] = [&mut first, &mut second].map(|caller| {
            let peer = caller.connect(&listener.address()).unwrap();
            caller.start_send(peer, 1, vec![7])
        });
        let mut host = Host::new(&second);
        for _ in 0..3 {
            while !second.arm().unwrap() {}
            assert!(host.is_woken(None));
        }
        thread::scope(|threads| {
            threads.spawn(|| listener.recv(1, &mut [0]).unwrap());
            host.finish(&mut second, refused).unwrap();
        });
    };
    Job::new().without_service().under(&["unshare", "-rn"]).process(role).run();
}

#[test]
fn another_thread_wakes_a_sleeping_worker_every_time() {
    for in_host in [false, true] {
        let mut worker = Context::new().unwrap().worker().unwrap();
        let (waker, mut host) = (worker.waker().unwrap(), Host::new(&worker));
        let (given, seen) = (AtomicU64::new(0), AtomicU64::new(0));
        thread::scope(|threads| {
            threads.spawn(|| {
                for round in 1..=300 {
                    // Around the moment at which a wait falls asleep.
                    thread::sleep(Duration::from_micros(round));
                    given.store(round, Relaxed);
                    waker.wake_by_ref();
                    while seen.load(Relaxed) != round {
                        thread::yield_now();
                    }
                }
            });
            for round in 1..=300 {
                let done = |_: &mut Worker| given.load(Relaxed) == round;
                if in_host {
                    host.until(&mut worker, done);
                } else {
                    worker.wait_until(None, done);
                }
                seen.store(round, Relaxed);
            }
        });
        drop(worker);
        waker.wake();
    }
}

#[test]
fn a_sleeping_worker_uses_under_a_hundredth_of_a_core() {
    const NAP: Duration = Duration::from_millis(600);
    let sleeper = |how: &'static str| {
        move |rank: &mut Rank| {
            let peer = rank.greet(1);
            let shared = (how == "shared").then(|| {
                let stand_in = rank.context.worker().unwrap();
                std::mem::replace(&mut rank.worker, stand_in).into_shared().unwrap()
            });
            let (start, used) = (Instant::now(), system::clock(ClockId::ProcessCPUTime));
            board::announce("asleep");
            match (how, shared) {
                (_, Some(shared)) => thread::scope(|threads| {
                    threads.spawn(|| shared.recv((peer, 1), vec![0; 8]).wait().unwrap());
                    shared.wait_until(None, |worker| worker.probe((peer, 2)).unwrap().is_some());
                }),
                ("host", _) => {
                    let request = rank.start_recv((peer, 2), vec![0; 8]);
                    Host::new(rank).finish(rank, request).unwrap();
                }
                _ => rank.get(peer, 2, 8),
            }
            let used = system::clock(ClockId::ProcessCPUTime) - used;
            assert!(used < start.elapsed() / 100, "{used:?} of {:?}", start.elapsed());
        }
    };
    for how in ["blocking", "host", "shared"] {
        let waker = |rank: &mut Rank| {
            let peer = rank.greet(0);
            board::wait("asleep");
            thread::sleep(NAP);
            rank.put(peer, 1, 8);
            rank.put(peer, 2, 8);
        };
        Job::case(how).rank(sleeper(how)).rank(waker).run();
    }
}
