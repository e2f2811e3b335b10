//! What a failure says.

use std::time::Duration;

use nearwire::{
    Envelope, Filter,
    sim::{Cause, Fault, Layout, Sim},
};

use crate::{assert_says, race};

#[test]
fn a_deadlock_names_each_wait_and_each_unmatched_message() {
    let failure = Sim::new(4).run(|rank| {
        let (peers, index, worker) = (rank.peers(), rank.index(), &mut rank.worker);
        match index {
            0 => _ = worker.recv((peers[1], 5), &mut [])?,
            1 => {
                worker.send(peers[0], Envelope::new(6).data(9), b"abc")?;
                worker.recv_with(Filter::any().context(2).masked(0x10, 0xf0), |_, _| ())?;
            }
            2 => worker.send(peers[1], 8, &[0; 100_000])?,
            _ => rank.note("nothing to do"),
        }
        Ok(())
    });
    let failure = failure.unwrap_err();
    assert_eq!(*failure.cause(), Cause::Deadlock);
    let ranks = "  rank 0 is blocked
    waits to receive tag 5 from rank 1
    unmatched: tag 6, data 9, 3 bytes, from rank 1
  rank 1 is blocked
    waits to receive tag 0x10 under mask 0xf0 in context 2 from any rank
    unmatched: tag 8, 100000 bytes, from rank 2
  rank 2 is blocked
    waits to send tag 8, 100000 bytes, to rank 1
  rank 3 has returned
";
    let events =
        ["rank 3 notes: nothing to do", "rank 2 -> 1: an offer of tag 8", "rank 0 <- 1: tag 6"];
    assert_says(&failure, &[ranks, &failure.replay_line()]);
    assert_says(&format!("{failure:?}"), &events);
}

#[test]
fn a_rank_that_stalls_for_ever_leaves_its_messages_unread() {
    let stalled_at = |step| {
        let sim = Sim::new(2).fault(Fault::Stall { rank: 0, step, by: Duration::MAX });
        sim.run(race).map_or_else(|failure| failure.to_string(), |_| String::new())
    };
    let reports: String = (0..8).map(stalled_at).collect();
    assert_says(&reports, &["rank 0 is stalled", "unread: tag 7, 4 bytes, from rank 1"]);
}

#[test]
fn a_livelock_ends_at_the_step_limit_with_a_short_report() {
    let failure = Sim::new(3).step_limit(100_000).run(|rank| -> Result<(), _> {
        while rank.index() == 2 {
            rank.worker.probe(1)?;
        }
        loop {
            rank.worker.send(rank.peer(1 - rank.index()), 7, &[])?;
            rank.worker.recv(7, &mut [])?;
        }
    });
    let failure = failure.unwrap_err();
    assert_eq!(*failure.cause(), Cause::Livelock);
    assert_says(&failure, &["rank 2 is polling", "earlier events)"]);
    assert!(failure.to_string().lines().count() < 100);
}

#[test]
fn an_error_names_ranks_and_not_endpoints() {
    let failure = Sim::new(3).run(|rank| match rank.index() {
        0 => rank.die(),
        1 => Ok(()),
        _ => Ok(rank.worker.send(rank.peer(0), 7, &[])?),
    });
    assert_says(
        &failure.unwrap_err(),
        &["rank 2 failed: rank 0 cannot be reached", "rank 0 was killed"],
    );
}

#[test]
fn a_bad_setup_is_refused_with_its_cure() {
    for (sim, cure) in [
        (Sim::new(0), "give it 1 to"),
        (Sim::new(usize::MAX), "give it 1 to"),
        (Sim::new(2).fault(Fault::Kill { rank: 2, step: 0 }), "they are 0 to 1"),
        (Sim::new(2).fault(Fault::TinyRings { bytes: 255 }), "256 bytes or more"),
        (Sim::new(2).layout(Layout::new(1, 0, 1)), "every count 1 or more"),
        (Sim::new(2).stack_size(usize::MAX), "64 KiB to 1 TiB"),
    ] {
        let failure = sim.explore(1, race).unwrap_err();
        assert!(matches!(failure.cause(), Cause::Invalid(why) if why.contains(cure)), "{failure}");
    }
}

#[test]
fn shrinking_leaves_only_the_fault_that_matters() {
    let by = Duration::from_secs(1);
    let needed = Fault::Delay { from: 1, to: 0, frame: 0, by };
    let noise = [Fault::TinyRings { bytes: 256 }, Fault::Stall { rank: 0, step: 1, by: by / 9 }];
    for seed in 0..10 {
        let failure = Sim::new(5).seed(seed).faults(noise).fault(needed).shrink(|rank| {
            let order = race(rank)?;
            if order.last() == Some(&1) && rank.now() > by { Err("late".into()) } else { Ok(()) }
        });
        assert_eq!(failure.unwrap_err().faults(), [needed]);
    }
}
