//! TCP beside the rails, and who the rails let in.

use std::time::Duration;

use nearwire::{Endpoint, Error, Filter, Lane, Loss};

use crate::{
    common::{Job, KIB, Rank, board, machine::Links, system},
    rdma::{TIMEOUT, apart},
};

fn with_tcp<'a>() -> Job<'a> {
    apart(Job::new()).env("NEARWIRE_LANES", "rdma,tcp")
}

/// Any tag is received, so that a gap or a duplicate shows.
fn converse(rank: &mut Rank, peer: Endpoint, tags: std::ops::Range<u64>) {
    for tag in tags {
        let len = [8, 3000, 100 * KIB][tag as usize % 3];
        if tag % 2 == rank.index as u64 {
            rank.put(peer, tag, len);
        } else {
            rank.wait_until(None, |worker| worker.probe(peer).unwrap().is_some());
            assert_eq!(rank.probe(peer).unwrap().unwrap().tag, tag);
            rank.get(peer, tag, len);
        }
    }
}

#[test]
fn a_peer_that_has_lost_every_rail_goes_on_over_tcp_and_comes_back() {
    let Some(links) = Links::take(6) else { return };
    let role = |rank: &mut Rank| {
        let peer = rank.greet(1 - rank.index);
        let lane = |rank: &Rank| rank.stats(peer).unwrap().lane;
        converse(rank, peer, 0..6);
        assert_eq!(lane(rank), Lane::Rdma);
        (0..3).filter(|_| rank.index == 0).for_each(|link| links.cut(link));
        converse(rank, peer, 6..24);
        assert_eq!(lane(rank), Lane::Tcp);
        rank.greet(1 - rank.index);
        (0..3).filter(|_| rank.index == 0).for_each(|link| links.restore(link));
        while lane(rank) != Lane::Rdma {
            rank.serve_for(Duration::from_millis(50));
        }
        converse(rank, peer, 24..30);
    };
    with_tcp().rank(role).rank(role).run_then(|log| {
        assert_eq!(log.matches("It goes over TCP").count(), 2, "{log}");
    });
}

#[test]
fn a_killed_peer_whose_host_answers_is_noticed_within_five_seconds() {
    let Some(_links) = Links::take(6) else { return };
    let survivor = |rank: &mut Rank| {
        let peer = rank.greet(1);
        assert_eq!(rank.stats(peer).unwrap().lane, Lane::Rdma);
        let error = rank.recv(peer, &mut []).unwrap_err();
        let delay = system::time_since_death();
        assert!(matches!(error, Error::Peer { cause: Loss::Died, .. }), "{error}");
        assert!(delay < Duration::from_secs(5), "{delay:?}");
        eprintln!("noticed after {delay:?}");
    };
    let victim = |rank: &mut Rank| {
        rank.greet(0);
        rank.serve_for(Duration::from_millis(500));
        system::die();
    };
    with_tcp().rank(survivor).rank(victim).run_then(|log| print!("{log}"));
}

#[test]
#[ignore = "slow; run by `make test-full`"]
fn the_rails_let_in_no_caller_with_a_wrong_secret() {
    let Some(_links) = Links::take(6) else { return };
    let owner = |rank: &mut Rank| {
        rank.serve_until("refused");
        assert!(rank.probe(Filter::any()).unwrap().is_none());
    };
    let caller = |rank: &mut Rank| {
        let peer = rank.connect(&Rank::forged_address_of(0)).unwrap();
        let error = rank.send(peer, 1, b"in").and_then(|()| rank.recv(peer, &mut [])).unwrap_err();
        assert!(matches!(error, Error::Peer { cause: Loss::Unreachable(_), .. }), "{error}");
        board::announce("refused");
    };
    apart(Job::new()).env("NEARWIRE_RDMA_TIMEOUT", TIMEOUT).rank(owner).rank(caller).run();
}
