//! A killed peer is an error within a second, and for its own endpoint only.

use std::{fmt::Debug, time::Duration};

use nearwire::{Endpoint, Envelope, Error, Loss};
use rustix::process::{Pid, Signal, kill_process};

use crate::common::{Job, KIB, MIB, Rank, board, pattern, system};

const LEN: usize = 64 * MIB;
/// The tag of the third rank's message, which is received from any source.
const UNRELATED: u64 = 99;

/// `survivor` returns the failure of an operation with `victim`, which dies. A third rank has a
/// receive waiting all the while, and goes on afterwards.
fn outlives<T: Debug>(
    job: Job,
    survivor: impl FnOnce(&mut Rank, Endpoint) -> Result<T, Error>,
    victim: impl FnOnce(&mut Rank, Endpoint),
) {
    job.rank(|rank| {
        let (victim, third) = (rank.greet(1), rank.greet(2));
        let unrelated = rank.start_recv(UNRELATED, vec![0; MIB]);
        let error = survivor(rank, victim).unwrap_err();
        let delay = system::time_since_death();
        assert!(delay < Duration::from_secs(1), "noticed after {delay:?}");
        for error in [error, rank.send(victim, 0, b"late").unwrap_err()] {
            let died =
                matches!(error, Error::Peer { endpoint, cause: Loss::Died, .. } if endpoint == victim);
            assert!(died, "{error:?}");
        }
        board::announce("noticed");
        rank.put(third, 8, MIB);
        pattern::check(UNRELATED, &rank.wait(unrelated).unwrap().1);
    })
    .rank(|rank| {
        let survivor = rank.greet(0);
        board::wait("all connected");
        victim(rank, survivor);
        system::die();
    })
    .rank(|rank| {
        let survivor = rank.greet(0);
        board::announce("all connected");
        rank.get(survivor, 8, MIB);
        rank.put(survivor, UNRELATED, MIB);
    })
    .run();
}

fn pause() {
    std::thread::sleep(Duration::from_millis(200));
}

#[test]
fn a_sleeping_receive_fails_when_its_peer_is_killed() {
    outlives(Job::new(), |rank, victim| rank.recv(victim, &mut []), |_, _| pause());
}

#[test]
fn a_busy_poll_notices_that_its_peer_was_killed() {
    let poll = |rank: &mut Rank, victim| -> Result<(), Error> {
        loop {
            rank.progress();
            rank.check(victim)?;
        }
    };
    outlives(Job::new(), poll, |_, _| ());
}

#[test]
fn a_send_into_a_full_ring_fails_when_its_peer_is_killed() {
    let fill =
        |rank: &mut Rank, victim| (0..LEN / KIB).try_for_each(|_| rank.send(victim, 1, &[7; KIB]));
    outlives(Job::new(), fill, |_, _| pause());
}

#[test]
fn a_synchronous_send_fails_when_its_peer_is_killed_before_matching() {
    outlives(
        Job::new(),
        |rank, victim| rank.send(victim, Envelope::new(1).synchronous(), b"hello"),
        |rank, survivor| rank.await_arrival(survivor, 1),
    );
}

#[test]
fn a_peer_killed_in_mid_write_delivers_what_it_finished_and_no_more() {
    let survivor = |rank: &mut Rank, victim| {
        board::wait("death");
        (0..10).for_each(|tag| rank.get(victim, tag, KIB));
        rank.recv(victim, &mut [0; 4 * KIB])
    };
    outlives(Job::new(), survivor, |rank, survivor| {
        (0..10).for_each(|tag| rank.put(survivor, tag, KIB));
        let write_half = |bytes: &mut [u8]| {
            bytes[..2 * KIB].fill(0xff);
            system::die()
        };
        rank.send_with(survivor, 10, 4 * KIB, write_half).unwrap();
        panic!("the closure never ran");
    });
}

#[test]
fn a_sender_killed_in_mid_rendezvous_fails_the_receive() {
    for mover in crate::common::LOCAL_MOVERS {
        let survivor = |rank: &mut Rank, victim| {
            rank.await_arrival(victim, 1);
            let receive = rank.start_recv(victim, vec![0; LEN]);
            rank.advance_midway(&receive);
            board::announce("midway");
            board::wait("death");
            // The heap outlives its owner, so `mapped` would finish if it started again at once.
            pause();
            Ok(rank.wait(receive)?.0)
        };
        let job = Job::case(mover).without_service().env("NEARWIRE_MOVERS", mover.name());
        outlives(job, survivor, |rank, survivor| {
            let message = rank.context.buffer(LEN).unwrap();
            let _send = rank.start_send(survivor, 1, message);
            board::wait("midway");
            rank.progress();
            system::die();
        });
    }
}

#[test]
fn a_receiver_killed_in_mid_rendezvous_fails_the_send() {
    for mover in crate::common::LOCAL_MOVERS {
        let survivor = |rank: &mut Rank, victim| {
            let message = rank.context.buffer(LEN).unwrap();
            let send = rank.start_send(victim, 1, message);
            board::wait("midway");
            Ok(rank.wait(send)?.0)
        };
        let job = Job::case(mover).without_service().env("NEARWIRE_MOVERS", mover.name());
        outlives(job, survivor, |rank, survivor| {
            rank.await_arrival(survivor, 1);
            let room = rank.context.buffer(LEN).unwrap();
            let receive = rank.start_recv(survivor, room);
            rank.advance_midway(&receive);
            board::announce("midway");
            system::die();
        });
    }
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    let linger = |()| {
        let ticks = (0..300).take_while(|_| !board::has("noticed"));
        ticks.for_each(|_| std::thread::sleep(Duration::from_millis(10)));
    };
    outlives(
        Job::new(),
        |rank, victim| rank.recv(victim, &mut []),
        |_, _| (_, ()) = system::fork((), linger),
    );
}

#[test]
fn a_stopped_peer_is_not_dead() {
    Job::new()
        .rank(|rank| {
            let peer = rank.greet(1);
            let pid = Pid::from_raw(board::read("pid")).unwrap();
            kill_process(pid, Signal::STOP).unwrap();
            let send = rank.start_send(peer, 1, pattern::new(1, 4 * MIB));
            rank.serve_for(Duration::from_millis(1500));
            assert_eq!(system::proc_field(&format!("/proc/{pid}/status"), "State"), "T");
            rank.check(peer).unwrap();
            assert!(!rank.is_done(&send));
            kill_process(pid, Signal::CONT).unwrap();
            rank.wait(send).unwrap();
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            board::write("pid", std::process::id());
            rank.get(peer, 1, 4 * MIB);
        })
        .run();
}
