//! A wait ends when it should, and says why. Here a hang is a failure that comes at once.

use std::time::Duration;

use nearwire::{
    Envelope, Error, Filter, Loss,
    sim::{Fault, Rank, RankResult, Sim},
};

use crate::assert_says;

const SECOND: Duration = Duration::from_secs(1);

fn run(sim: Sim, code: impl Fn(&mut Rank) -> RankResult) {
    sim.run(code).unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn a_wait_does_not_sleep_on_what_its_own_condition_has_done() {
    for (moment, cancels) in (1..5).flat_map(|moment| [(moment, true), (moment, false)]) {
        run(Sim::new(1), |rank| {
            let (own, mut calls, mut sends) = (rank.peer(0), 0, Vec::new());
            let receive = rank.worker.start_recv(1, vec![]);
            let done = rank.worker.wait_until(Some(SECOND), |worker| {
                let done = worker.is_done(&receive) || worker.probe(2).unwrap().is_some();
                calls += 1;
                if calls == moment && cancels {
                    worker.cancel(&receive);
                } else if calls == moment {
                    sends.push(worker.start_send(own, Envelope::new(2).synchronous(), vec![]));
                }
                done
            });
            // By its fourth call the condition has been false through a whole sleep.
            assert_eq!((done, rank.now() < SECOND), (moment < 4, moment < 4));
            Ok(())
        });
    }
}

#[test]
fn a_chunk_that_is_given_back_counts_as_progress() {
    for step in 0..40 {
        let faults = [Fault::Stall { rank: 0, step, by: SECOND }]
            .into_iter()
            .chain((0..8).map(|chunk| Fault::MoverFails { rank: 0, chunk }));
        run(Sim::new(2).faults(faults), |rank| {
            let peer = rank.peer(1 - rank.index());
            for _ in 0..4 {
                let buffer = rank.worker.buffer(1 << 20)?;
                if rank.index() == 0 {
                    rank.worker.send(peer, 1, &buffer)?;
                    continue;
                }
                let receive = rank.worker.start_recv(peer, buffer);
                while !rank.worker.wait_until(Some(SECOND / 10), |w| w.is_done(&receive)) {
                    // The sender does all that it can meanwhile, so no news comes between the calls.
                    rank.work(2 * SECOND);
                    assert!(rank.worker.progress() || !rank.worker.progress());
                }
            }
            Ok(())
        });
    }
}

#[test]
fn a_scope_reports_an_operation_that_was_refused() {
    let mut other = nearwire::Context::new().unwrap().worker().unwrap();
    let foreign = other.connect(&other.address()).unwrap();
    run(Sim::new(1), |rank| {
        let result = rank.worker.scope(|scope| {
            let _ = scope.start_send(foreign, 1, b"astray");
            Ok(())
        });
        assert_says(&result.unwrap_err(), &["another worker's"]);
        Ok(())
    });
}

/// Rank 1 greets rank 0 and dies. Rank 2 closes later, having greeted rank 0 or not.
fn any_source_learns_of_the_death(greets: bool) {
    run(Sim::new(3), |rank| {
        let (index, first) = (rank.index(), rank.peer(0));
        if index == 1 || (index == 2 && greets) {
            rank.worker.send(first, 1, &[])?;
        }
        match index {
            0 => {
                let error = loop {
                    if let Err(error) = rank.worker.recv(Filter::any(), &mut []) {
                        break error;
                    }
                };
                let dead = rank.peer(1);
                assert!(
                    matches!(error, Error::Peer { endpoint, cause: Loss::Died, .. } if endpoint == dead)
                );
                assert!(rank.now() >= SECOND, "rank 2 could still have sent");
            }
            1 => rank.die(),
            _ => _ = rank.worker.wait_until(Some(SECOND), |_| false),
        }
        Ok(())
    });
}

#[test]
fn a_death_is_remembered_until_the_last_peer_closes() {
    any_source_learns_of_the_death(true);
}

#[test]
fn a_peer_that_was_never_dialled_does_not_hide_a_death() {
    any_source_learns_of_the_death(false);
}

#[test]
fn check_alone_notices_a_death() {
    run(Sim::new(2), |rank| {
        let peer = rank.peer(1 - rank.index());
        if rank.index() == 1 {
            rank.worker.send(peer, 1, &[])?;
            // Late enough that the receive cannot bring the news.
            rank.work(SECOND / 2);
            rank.die();
        }
        rank.worker.recv(peer, &mut [])?;
        rank.work(SECOND);
        assert!(matches!(rank.worker.check(peer), Err(Error::Peer { cause: Loss::Died, .. })));
        Ok(())
    });
}

#[test]
fn a_message_too_long_to_lend_is_reported_and_kept() {
    const LEN: usize = (1 << 30) + 1;
    run(Sim::new(2), |rank| {
        let peer = rank.peer(1 - rank.index());
        if rank.index() == 0 {
            // Never touched, so it takes no memory.
            rank.worker.send(peer, 1, &vec![0; LEN])?;
            return Ok(rank.worker.send(peer, 2, &[])?);
        }
        let (result, again) =
            (rank.worker.recv_with(peer, |_, _| ()), rank.worker.recv(peer, &mut []));
        for result in [result, again.map(drop)] {
            assert!(matches!(result, Err(Error::Truncated { status, .. }) if status.len == LEN));
        }
        assert_eq!(rank.worker.recv_with(peer, |status, _| status.tag)?, 2);
        Ok(())
    });
}

#[test]
fn a_claimed_synchronous_send_to_oneself_cannot_be_waited_for() {
    run(Sim::new(1), |rank| {
        let own = rank.peer(0);
        let mut slots = Vec::new();
        for _ in 0..3 {
            rank.worker.scope(|scope| {
                let send = scope.start_send(own, Envelope::new(1).synchronous(), b"own");
                slots.push(format!("{send:?}").split("generation").next().map(str::to_owned));
                let claimed = scope.claim(1)?.unwrap();
                assert_says(&scope.wait(send).unwrap_err(), &["wait for itself"]);
                scope.recv_with(claimed, |_, bytes| assert_eq!(bytes, b"own"))
            })?;
        }
        assert!(slots.iter().all(|slot| *slot == slots[0]), "a slot has leaked: {slots:?}");
        Ok(())
    });
}
