//! Hosts that are joined by Ethernet, alone or beside rails.

use std::time::Duration;

use nearwire::{
    Error, Lane, Loss,
    sim::{Fault, Layout, Rail, Rank, RankResult, Sim},
};

use crate::{assert_says, pattern};

const SECOND: Duration = Duration::from_secs(1);

fn two_hosts(seed: u64) -> Sim {
    Sim::new(2).layout(Layout::default().ranks_per_host(1)).ethernet().seed(seed)
}

/// Both send at once. Any tag is received, so that a gap or a duplicate shows. Returns the lane.
fn exchange(rank: &mut Rank, first: u64) -> RankResult<Lane> {
    let (other, len) =
        (rank.peer(1 - rank.index()), |tag| [8, 3000, 20_000, 600_000][tag as usize % 4]);
    let send = |tag| rank.worker.start_send(other, tag, pattern::new(tag, len(tag)));
    let sends = Vec::from_iter((first..first + 8).map(send));
    for tag in first..first + 8 {
        let mut bytes = vec![0; len(tag)];
        assert_eq!(rank.worker.recv(other, &mut bytes)?.tag, tag);
        pattern::check(tag, &bytes);
    }
    for send in sends {
        rank.worker.wait(send).map_err(Error::from)?;
    }
    Ok(rank.worker.stats(other)?.lane)
}

#[test]
fn a_connection_may_break_under_any_segment() {
    for (segment, from) in (0..24).flat_map(|segment| [(segment, 0), (segment, 1)]) {
        let sim = two_hosts(segment).fault(Fault::BrokenConnection { from, to: 1 - from, segment });
        let run = sim.run(|rank| exchange(rank, 0).and_then(|_| exchange(rank, 8)));
        assert_eq!(run.unwrap().results, [Some(Lane::Tcp); 2]);
    }
}

#[test]
fn a_cut_is_outlasted_or_else_is_an_error_at_the_timeout() {
    let cut = |lasting| two_hosts(1).fault(Fault::CutEthernet { host: 1, segment: 12, lasting });
    cut(40 * SECOND).run(|rank| exchange(rank, 0)).unwrap();
    let run =
        cut(Duration::MAX).run(|rank| Ok((exchange(rank, 0).unwrap_err().to_string(), rank.now())));
    for (error, time) in run.unwrap().results.into_iter().flatten() {
        assert_says(&error, &["NEARWIRE_TCP_TIMEOUT"]);
        assert!((45 * SECOND..=61 * SECOND).contains(&time), "{time:?}");
    }
}

#[test]
fn a_lane_leaves_its_rails_for_tcp_and_comes_back_again_and_again() {
    for seed in 0..6 {
        let run = two_hosts(seed).rails([Rail::gbps(100); 2]).run(|rank| {
            for round in 0..3 {
                let is_cutter = rank.index() == round as usize % 2;
                assert_eq!(exchange(rank, 32 * round)?, Lane::Rdma);
                exchange(rank, 32 * round + 8)?;
                (0..2).filter(|_| is_cutter).for_each(|rail| rank.cut_rail(rail));
                exchange(rank, 32 * round + 16)?;
                assert_eq!(exchange(rank, 32 * round + 24)?, Lane::Tcp);
                (0..2).filter(|_| is_cutter).for_each(|rail| rank.restore_rail(rail));
                rank.worker.wait_until(Some(30 * SECOND), |_| false);
            }
            Ok(())
        });
        run.unwrap();
    }
}

#[test]
fn a_death_is_noticed_within_a_second_over_tcp_and_five_over_rails() {
    for (rails, limit) in [(0, SECOND), (2, 5 * SECOND)] {
        let sim = two_hosts(1).rails(vec![Rail::gbps(100); rails]);
        let run = sim.run(|rank| {
            exchange(rank, 0)?;
            rank.worker.wait_until(Some(SECOND), |_| false);
            if rank.index() == 1 {
                rank.die();
            }
            let (start, error) = (rank.now(), rank.worker.recv(rank.peer(1), &mut []).unwrap_err());
            assert!(matches!(error, Error::Peer { cause: Loss::Died, .. }), "{error}");
            Ok(rank.now() - start)
        });
        assert!(run.unwrap().results[0].unwrap() < limit);
    }
}
