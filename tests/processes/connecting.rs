//! Handshakes that cross or fail, and peers that leave at once.

use std::{fs::File, time::Duration};

use nearwire::{Error, Loss};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::{Job, KIB, MIB, Rank, board, pattern, system};

#[test]
fn crossed_connects_make_one_ordered_lane() {
    // Fresh workers have fresh ids, so each side wins some rounds.
    let side = |index: usize| {
        for round in 0..20 {
            let mut rank = Rank::new(2 * round + index);
            let peer = rank.peer(2 * round + 1 - index);
            let sends = [0, 1, 2].map(|tag| rank.start_send(peer, tag, pattern::new(tag, 100)));
            board::announce(&format!("dialled-{round}-{index}"));
            board::wait(&format!("dialled-{round}-{}", 1 - index));
            for tag in 0..3 {
                let status = rank.recv(nearwire::Filter::any(), &mut [0; 100]).unwrap();
                assert_eq!((status.source, status.tag), (peer, tag));
            }
            sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
            assert!(system::rings().len() <= 2, "the losing connection kept its rings");
        }
    };
    Job::new().process(|| side(0)).process(|| side(1)).run();
}

#[test]
fn a_receiver_that_never_connected_can_reply_to_the_source() {
    Job::new()
        .rank(|rank| {
            let peer = rank.peer(1);
            rank.put(peer, 1, 8);
            rank.get(peer, 2, MIB);
        })
        .rank(|rank| {
            let source = rank.recv(1, &mut [0; 8]).unwrap().source;
            assert_eq!(source, rank.peer(0));
            rank.put(source, 2, MIB);
        })
        .run();
}

#[test]
fn completed_sends_arrive_after_their_sender_has_gone() {
    let ends: [(&str, fn()); 3] =
        [("drop", || ()), ("exit", || system::exit()), ("kill", || system::die())];
    for (name, end) in ends {
        Job::case(name)
            .rank(|rank| {
                let peer = rank.peer(1);
                (0..50).for_each(|tag| rank.put(peer, tag, 4 * KIB));
                board::announce("sent");
                end();
            })
            .rank(|rank| {
                rank.serve_until("sent");
                let peer = rank.peer(0);
                rank.wait_until(None, |worker| worker.check(peer).is_err());
                (0..50).for_each(|tag| rank.get(peer, tag, 4 * KIB));
                let error = rank.recv(peer, &mut []).unwrap_err();
                match error {
                    Error::Peer { cause: Loss::Closed, .. } => assert_eq!(name, "drop"),
                    Error::Peer { cause: Loss::Died, .. } => assert_ne!(name, "drop"),
                    _ => panic!("{error:?}"),
                }
            })
            .run();
    }
}

#[test]
fn a_peer_that_is_already_gone_is_unreachable() {
    Job::new()
        .rank(|rank| {
            board::wait("finished-1");
            let peer = rank.peer(1);
            let error = rank.send(peer, 0, b"hello").unwrap_err();
            assert!(matches!(error, Error::Peer { cause: Loss::Unreachable(_), .. }), "{error:?}");
        })
        .rank(|_| ())
        .run();
}

#[test]
fn a_peer_killed_before_it_answers_fails_the_waiting_sends() {
    Job::new()
        .without_service()
        .rank(|rank| {
            let peer = rank.peer(1);
            let send = rank.start_send(peer, 0, vec![1]);
            rank.progress();
            board::announce("dialled");
            let error = rank.wait(send).unwrap_err().error;
            assert!(matches!(error, Error::Peer { endpoint, .. } if endpoint == peer), "{error:?}");
            assert!(system::time_since_death() < Duration::from_secs(1));
        })
        .rank(|_| {
            board::wait("dialled");
            system::die();
        })
        .run();
}

/// Holds all but `spare` of the descriptors that this process may have.
fn hoard_descriptors(spare: usize) -> Vec<File> {
    let limit = Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    let mut hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
    hoard.truncate(hoard.len() - spare);
    hoard
}

/// Rank 0 dials rank 1, which asks for nothing until rank 0 knows how that went.
fn exchange(rank: &mut Rank) -> Result<(), Error> {
    let peer = rank.peer(1 - rank.index);
    if rank.index == 0 {
        board::wait("starved");
        let sent = rank.send(peer, 1, b"ping");
        board::announce("dialled");
        sent?;
        rank.recv(peer, &mut [0; 4]).expect("a send that has ended must arrive");
        Ok(())
    } else {
        rank.serve_until("dialled");
        rank.recv(peer, &mut [0; 4])?;
        rank.send(peer, 2, b"pong")
    }
}

#[test]
fn both_sides_learn_when_descriptors_run_out_and_older_peers_survive() {
    const PLENTY: usize = 12;
    // Each further descriptor moves the failure to a later step of the handshake.
    for (starved, spare) in (0..2).flat_map(|rank| (0..=PLENTY).map(move |spare| (rank, spare))) {
        let side = |rank: &mut Rank| {
            let older = (rank.index == starved).then(|| {
                let older = (rank.greet(2), hoard_descriptors(spare));
                board::announce("starved");
                older
            });
            let outcome = exchange(rank);
            let other = format!("outcome-{}", 1 - rank.index);
            board::write(&format!("outcome-{}", rank.index), outcome.is_ok());
            rank.serve_until(&other);
            assert_eq!(outcome.is_ok(), board::read::<bool>(&other), "{outcome:?}");
            if let Some((older, _hoard)) = older {
                match outcome {
                    Ok(()) => assert!(spare > 0),
                    Err(error) => {
                        assert!(
                            spare < PLENTY && error.to_string().contains("ulimit -n"),
                            "{error}"
                        )
                    }
                }
                rank.put(older, 3, MIB);
            }
        };
        Job::case((starved, spare))
            .rank(side)
            .rank(side)
            .rank(|rank| {
                let peer = rank.greet(starved);
                rank.get(peer, 3, MIB);
            })
            .run();
    }
}
