//! Closing one endpoint, and interrupting a call.

use std::{thread, time::Duration};

use nearwire::{Context, Error, Filter, Loss, Result};

use crate::common::{Job, KIB, MIB, Rank, board, pattern};

fn on_each_lane(one: impl Fn(&mut Rank), other: impl Fn(&mut Rank)) {
    for lanes in ["shm", "tcp"] {
        Job::case(lanes).env("NEARWIRE_LANES", lanes).rank(&one).rank(&other).run();
    }
}

#[track_caller]
fn loss<T: std::fmt::Debug>(result: Result<T>) -> Loss {
    match result {
        Err(Error::Peer { cause, .. }) => cause,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_close_delivers_all_that_was_sent_and_the_two_may_connect_again() {
    const LENS: [usize; 5] = [8, 5000, 200 * KIB, 6 * MIB, 100 * KIB];
    let closer = |rank: &mut Rank| {
        for round in 0..3 {
            let peer = rank.peer(1);
            let waiting = rank.start_recv(peer, vec![0; 8]);
            let sends = LENS.map(|len| rank.start_send(peer, round, pattern::new(round, len)));
            rank.close(peer).unwrap();
            sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
            assert_eq!(loss(rank.wait(waiting).map_err(Error::from)), Loss::ClosedHere);
            assert_eq!(loss(rank.send(peer, 1, b"late")), Loss::ClosedHere);
            rank.close(peer).unwrap();
            assert_ne!(rank.peer(1), peer);
        }
    };
    let other = |rank: &mut Rank| {
        for round in 0..3 {
            let peer = rank.recv(round, &mut [0; 8]).unwrap().source;
            LENS[1..].iter().for_each(|&len| rank.get(peer, round, len));
            assert_eq!(loss(rank.recv(peer, &mut [])), Loss::Closed);
        }
    };
    on_each_lane(closer, other);
}

#[test]
fn two_that_close_at_once_do_not_wait_for_each_others_receives() {
    let role = |rank: &mut Rank| {
        let peer = rank.greet(1 - rank.index);
        let _send = rank.start_send(peer, 1, vec![1; 8 * MIB]);
        rank.close(peer).unwrap();
        assert!(rank.probe(Filter::any()).unwrap().is_none());
        board::announce(&format!("closed-{}", rank.index));
        board::wait(&format!("closed-{}", 1 - rank.index));
    };
    on_each_lane(role, role);
}

#[test]
fn an_abort_gives_buffers_back_though_the_peer_stands_still() {
    let aborter = |rank: &mut Rank| {
        let peer = rank.greet(1);
        let (send, receive) =
            (rank.start_send(peer, 1, vec![1; 30 * MIB]), rank.start_recv(peer, vec![0; 8]));
        rank.serve_for(Duration::from_millis(20));
        rank.abort(peer).unwrap();
        for request in [send, receive] {
            let failed = rank.wait(request).unwrap_err();
            assert!(failed.buffer.is_some());
            assert_eq!(loss::<()>(Err(failed.error)), Loss::ClosedHere);
        }
        board::announce("aborted");
        board::wait("finished-1");
    };
    let other = |rank: &mut Rank| {
        let peer = rank.greet(0);
        board::wait("aborted");
        assert_eq!(loss(rank.recv(peer, &mut vec![0; 30 * MIB])), Loss::Closed);
    };
    on_each_lane(aborter, other);
}

#[test]
fn a_stale_endpoint_never_reaches_the_peer_that_has_taken_its_place() {
    let owner = |rank: &mut Rank| {
        let mut stale = Vec::new();
        for _ in 0..700 {
            let peer = rank.peer(1);
            assert!(!stale.contains(&peer));
            rank.put(peer, 1, 8);
            rank.get(peer, 1, 8);
            rank.close(peer).unwrap();
            stale.push(peer);
        }
        let live = rank.peer(1);
        assert_eq!(loss(rank.send(stale[0], 3, &[])), Loss::Forgotten);
        for peer in stale {
            assert!(rank.send(peer, 3, &[]).is_err() && rank.recv(peer, &mut []).is_err());
            _ = rank.abort(peer);
        }
        rank.put(live, 2, 8);
    };
    let echo = |rank: &mut Rank| loop {
        let status = rank.recv(Filter::any(), &mut [0; 8]).unwrap();
        if status.tag != 1 {
            return assert_eq!(status.tag, 2);
        }
        rank.put(status.source, 1, 8);
    };
    on_each_lane(owner, echo);
}

#[test]
fn a_waker_ends_the_blocking_calls_of_an_interruptible_worker_and_loses_no_message() {
    let mut worker = Context::new().unwrap().worker().unwrap();
    let (own, waker) = (worker.connect(&worker.address()).unwrap(), worker.waker().unwrap());
    let listener = worker.listen("127.0.0.1:0").unwrap();
    worker.set_interruptible(true);
    let wake_later = || {
        let waker = waker.clone();
        thread::spawn(|| {
            thread::sleep(Duration::from_millis(20));
            waker.wake();
        })
    };
    wake_later();
    assert!(matches!(worker.recv(1, &mut [0; 8]), Err(Error::Woken)));
    wake_later();
    assert!(matches!(worker.incoming(&listener), Err(Error::Woken)));
    worker.send(own, 1, b"whole").unwrap();
    assert_eq!(worker.recv(1, &mut [0; 8]).unwrap().len, 5);
}

#[test]
fn news_that_the_service_brings_interrupts_no_call() {
    let sleeper = |rank: &mut Rank| {
        let peer = rank.greet(1);
        rank.set_interruptible(true);
        while !rank.arm().unwrap() {}
        board::announce("armed");
        // Only the service can take so much.
        board::wait("sent");
        (0..2000).for_each(|_| rank.get(peer, 1, 1000));
        rank.get(peer, 2, 8);
    };
    let sender = |rank: &mut Rank| {
        let peer = rank.greet(0);
        board::wait("armed");
        (0..2000).for_each(|_| rank.put(peer, 1, 1000));
        board::announce("sent");
        thread::sleep(Duration::from_millis(100));
        rank.put(peer, 2, 8);
    };
    Job::new().rank(sleeper).rank(sender).run();
}
