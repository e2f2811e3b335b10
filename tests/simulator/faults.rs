//! Each fault does what it says.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use nearwire::{
    Config, Context, Error, Loss, Mover, Stats,
    sim::{Cause, Fault, Layout, Rank, RankResult, Run, Schedule, Sim},
};

use crate::{assert_says, race};

const LONG: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);

fn order(sim: Sim) -> Vec<usize> {
    sim.run(race).unwrap().results.remove(0).unwrap()
}

/// Rank 0 sends `count` long messages, and rank 1 says how they came.
fn transfer(count: u8) -> impl Fn(&mut Rank) -> RankResult<Result<Stats, Loss>> {
    move |rank| {
        let peer = rank.peer(1 - rank.index());
        let mut buffer = rank.worker.buffer(LONG)?;
        for round in 1..=count {
            let result = if rank.index() == 0 {
                buffer.fill(round);
                rank.worker.send(peer, 7, &buffer)
            } else {
                rank.worker.recv(peer, &mut buffer).map(drop)
            };
            match result {
                Err(Error::Peer { cause, .. }) => return Ok(Err(cause)),
                result => result?,
            }
            assert!(*buffer == *vec![round; LONG]);
        }
        Ok(Ok(rank.worker.stats(peer)?))
    }
}

fn received(mut run: Run<Result<Stats, Loss>>) -> Stats {
    run.results.remove(1).unwrap().unwrap()
}

#[test]
fn seeds_reach_every_order_of_three_senders() {
    let orders = BTreeSet::from_iter((0..100).map(|seed| order(Sim::new(4).seed(seed))));
    assert_eq!(orders.len(), 6);
}

#[test]
fn a_delayed_frame_or_a_stalled_rank_is_overtaken() {
    assert_eq!(order(Sim::new(3)), [1, 2]);
    assert_eq!(
        order(Sim::new(3).fault(Fault::Delay { from: 1, to: 0, frame: 0, by: SECOND })),
        [2, 1]
    );
    assert_eq!(order(Sim::new(3).fault(Fault::Stall { rank: 1, step: 0, by: SECOND })), [2, 1]);
}

#[test]
fn the_farther_apart_the_slower() {
    let arrival = |layout| Sim::new(2).layout(layout).run(race).unwrap().elapsed;
    let times =
        [(2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 1)].map(|(a, b, c)| arrival(Layout::new(a, b, c)));
    assert!(times.is_sorted_by(|near, far| near < far), "{times:?}");
}

#[test]
fn a_mover_that_fails_on_either_side_loses_no_byte() {
    let plain = received(Sim::new(2).run(transfer(1)).unwrap());
    assert_eq!((plain.fallbacks, plain.helped_bytes), (0, LONG as u64 / 2));

    let fails = |rank| Sim::new(2).fault(Fault::MoverFails { rank, chunk: 1 }).run(transfer(2));
    let stats = received(fails(1).unwrap());
    assert_eq!((stats.fallbacks, stats.moved(Mover::Ring).messages), (1, 1));
    let stats = received(fails(0).unwrap());
    assert_eq!((stats.fallbacks, stats.helped_bytes), (0, LONG as u64 * 3 / 4));
}

#[test]
fn a_denied_mover_is_given_up() {
    let sim = Sim::new(2).fault(Fault::MoverDenied { rank: 1, chunk: 0 });
    let sim = sim.config(Config::default().movers([Mover::Mapped, Mover::Cma]));
    let stats = received(sim.run(transfer(3)).unwrap());
    assert_eq!([Mover::Mapped, Mover::Cma].map(|mover| stats.moved(mover).messages), [0, 2]);
}

#[test]
fn a_rank_that_is_killed_in_a_copy_is_dead_to_its_peer() {
    for victim in [0, 1] {
        let sim = Sim::new(2).fault(Fault::KillInCopy { rank: victim, chunk: 0 });
        let results = sim.run(transfer(1)).unwrap().results;
        assert_eq!((&results[victim], &results[1 - victim]), (&None, &Some(Err(Loss::Died))));
    }
}

/// Rank 1 drops its worker in the middle of a receive, while rank 0 may be stalled as it helps.
fn quit_while_helped(stalled_step: u64, schedule: Schedule) -> String {
    let sim = Sim::new(2).schedule(schedule).config(Config::default().movers([Mover::Cma]));
    let run = sim.fault(Fault::Stall { rank: 0, step: stalled_step, by: SECOND }).run(|rank| {
        if rank.index() == 0 {
            let _ = rank.worker.send(rank.peer(1), 7, &vec![1; LONG]);
        } else {
            let request = rank.worker.start_recv(7, vec![0; LONG]);
            rank.worker.wait_until(Some(SECOND / 10), |worker| worker.is_done(&request));
        }
        Ok(())
    });
    run.unwrap().timeline.to_string()
}

#[test]
fn a_worker_is_not_dropped_while_its_helper_holds_a_chunk() {
    let waited = (0..20).filter(|&step| {
        let timeline = quit_while_helped(step, Schedule::default());
        let last_copy = timeline.rfind("to rank 1 by");
        assert!(last_copy < timeline.find("rank 1 returns"), "{timeline}");
        timeline.find("** stalls").is_some_and(|stall| last_copy > Some(stall))
    });
    assert!(waited.count() > 0);
}

#[test]
fn its_drop_ends_even_if_the_helpers_last_news_comes_all_at_once() {
    for (step, seed) in (0..12).flat_map(|step| (0..20).map(move |seed| (step, seed))) {
        assert_says(&quit_while_helped(step, Schedule::seeded(seed)), &["rank 1 returns"]);
    }
}

#[test]
fn what_a_dead_rank_had_written_still_arrives_and_it_does_no_more() {
    let went_on = Cell::new(false);
    let run = Sim::new(2).run(|rank| {
        let peer = rank.peer(1 - rank.index());
        if rank.index() == 0 {
            rank.worker.send(peer, 7, b"last words")?;
            rank.die();
        }
        rank.worker.check(peer)?;
        rank.worker.wait_until(None, |worker| worker.check(peer).is_err());
        rank.worker.recv_with(peer, |_, bytes| assert_eq!(bytes, b"last words"))?;
        went_on.set(true);
        Ok(matches!(rank.worker.recv(peer, &mut []), Err(Error::Peer { cause: Loss::Died, .. })))
    });
    assert_eq!((run.unwrap().results, went_on.get()), (vec![None, Some(true)], true));
}

#[test]
fn a_rank_that_never_began_and_a_real_worker_are_unreachable() {
    let real = Context::new().unwrap().worker().unwrap();
    let run = Sim::new(2).fault(Fault::Kill { rank: 1, step: 0 }).run(|rank| {
        for peer in [rank.peer(1), rank.worker.connect(&real.address())?] {
            let error = rank.worker.send(peer, 7, &[]).unwrap_err();
            assert!(matches!(error, Error::Peer { cause: Loss::Unreachable(_), .. }), "{error}");
        }
        Ok(())
    });
    assert_eq!(run.unwrap().results, [Some(()), None]);
}

#[test]
fn tiny_rings_make_a_sender_wait_for_its_reader() {
    let sent_at = |sim: Sim| {
        let run =
            sim.config(Config::default().set("NEARWIRE_SERVICE", "off").unwrap()).run(|rank| {
                let peer = rank.peer(1 - rank.index());
                if rank.index() == 0 {
                    rank.worker.recv(peer, &mut [])?;
                    rank.worker.send(peer, 7, &[1; 1000])?;
                } else {
                    rank.worker.send(peer, 7, &[])?;
                    rank.work(SECOND);
                    rank.worker.recv_with(peer, |_, bytes| assert_eq!(bytes, [1; 1000]))?;
                }
                Ok(rank.now())
            });
        run.unwrap().results[0].unwrap()
    };
    assert!(sent_at(Sim::new(2)) < SECOND);
    assert!(sent_at(Sim::new(2).fault(Fault::TinyRings { bytes: 256 })) > SECOND);
}

#[test]
fn spent_credits_show_a_protocol_that_counts_on_buffering() {
    let both_send_first = |rank: &mut Rank| -> RankResult {
        let peer = rank.peer(1 - rank.index());
        rank.worker.send(peer, 7, b"after you")?;
        Ok(rank.worker.recv_with(peer, |_, _| ())?)
    };
    Sim::new(2).run(both_send_first).unwrap();
    let failure =
        Sim::new(2).fault(Fault::FewCredits { bytes: 0 }).run(both_send_first).unwrap_err();
    assert_eq!(*failure.cause(), Cause::Deadlock);
    assert_says(&failure, &["waits to send tag 7, 9 bytes, to rank 1", "credit for 0 eager bytes"]);
}
