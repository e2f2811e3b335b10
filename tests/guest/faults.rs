//! Rails that are cut, and come back.

use std::time::Duration;

use nearwire::{Endpoint, Error, Loss, Mover, RailStats, WindowError};

use crate::{
    common::{Job, KIB, MIB, Rank, board, machine::Links, pattern, system},
    rdma::{TIMEOUT, apart},
};

/// Rank 1 has the links from this one on.
const THEIRS: usize = 3;

fn rail(rank: &Rank, peer: Endpoint, link: usize) -> RailStats {
    let rails = rank.stats(peer).unwrap().rails;
    rails.into_iter().find(|rail| rail.name == format!("rxe{link}:1")).unwrap()
}

/// The link of the rail on which the peer's frames have come.
fn lane(rank: &Rank, peer: Endpoint) -> usize {
    (THEIRS..2 * THEIRS).max_by_key(|&link| rail(rank, peer, link).frames).unwrap()
}

#[test]
fn a_cut_under_a_message_and_the_lane_loses_nothing_and_the_rail_is_used_again() {
    let Some(links) = Links::take(6) else { return };
    const LEN: usize = 4 * MIB;
    const SHORT: u64 = 300;
    (0..THEIRS).for_each(|link| links.limit(link, "20mbit"));
    // The receiver's end of the link, which it sees go down, and then the sender's, which it does not.
    for end in [0, THEIRS] {
        // The service thread could finish the message while the link is being cut.
        apart(Job::case(end).without_service())
            .rank(|rank| {
                let peer = rank.greet(1);
                let large = rank.start_send(peer, 1, pattern::new(1, LEN));
                rank.serve_until("moving");
                (0..SHORT).for_each(|seed| rank.put(peer, 100 + seed, 3 * KIB));
                rank.wait(large).unwrap();
                rank.get(peer, 2, 0);
                rank.put(peer, 3, LEN / 2);
                rank.get(peer, 4, 0);
            })
            .rank(|rank| {
                let peer = rank.greet(0);
                let victim = lane(rank, peer);
                let large = rank.start_recv((peer, 1), vec![0; LEN]);
                rank.wait_until(None, |worker| {
                    worker.stats(peer).unwrap().rails.iter().all(|rail| rail.bytes != 0)
                });
                board::announce("moving");
                for seed in 0..SHORT {
                    if seed == 10 {
                        assert!(!rank.is_done(&large), "the cut is too late");
                        links.cut(victim - end);
                    }
                    // Any tag, so that a gap or a duplicate shows.
                    let check =
                        |status: nearwire::Status, bytes: &[u8]| pattern::check(status.tag, bytes);
                    let tag =
                        rank.recv_with(peer, |status, bytes| (check(status, bytes), status.tag).1);
                    assert_eq!(tag.unwrap(), 100 + seed);
                }
                pattern::check(1, &rank.wait(large).unwrap().1);
                let stats = rank.stats(peer).unwrap();
                assert_eq!(stats.rails.iter().map(|rail| rail.bytes).sum::<u64>(), LEN as u64);
                assert_eq!((stats.moved(Mover::Rdma).messages, stats.fallbacks), (1, 0));
                let down = rail(rank, peer, victim);
                assert_eq!((down.failures, down.reconnects), (1, 0));

                links.restore(victim - end);
                while rail(rank, peer, victim).reconnects == 0 {
                    rank.serve_for(Duration::from_millis(50));
                }
                rank.put(peer, 2, 0);
                rank.get(peer, 3, LEN / 2);
                assert!(rail(rank, peer, victim).bytes > down.bytes);
                assert_eq!(rank.probe(peer).unwrap(), None);
                rank.put(peer, 4, 0);
            })
            .run();
    }
}

#[test]
fn retry_exceeded_on_the_only_rail_means_a_reconnect() {
    let Some(links) = Links::take(6) else { return };
    apart(Job::new())
        .env_of(0, "NEARWIRE_DEVICES", "rxe0")
        .rank(|rank| {
            let peer = rank.greet(1);
            rank.serve_until("cut");
            (1..=5).for_each(|tag| rank.put(peer, tag, 100));
            while rail(rank, peer, 0).failures == 0 {
                rank.serve_for(Duration::from_millis(50));
            }
            links.restore(THEIRS);
            rank.put(peer, 6, MIB);
            assert_ne!(rail(rank, peer, 0).reconnects, 0);
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            links.cut(THEIRS);
            board::announce("cut");
            for tag in 1..=5 {
                assert_eq!(rank.recv(peer, &mut [0; 100]).unwrap().tag, tag);
            }
            rank.get(peer, 6, MIB);
        })
        .run();
}

#[test]
fn a_peer_that_no_rail_reaches_fails_with_both_addresses() {
    let Some(links) = Links::take(6) else { return };
    let role = |rank: &mut Rank| {
        let peer = rank.greet(1 - rank.index);
        if rank.index == 1 {
            board::wait("greeted");
            (THEIRS..2 * THEIRS).for_each(|link| links.cut(link));
        } else {
            board::announce("greeted");
        }
        let error = rank.recv(peer, &mut []).unwrap_err();
        assert!(matches!(error, Error::Peer { cause: Loss::Unreachable(_), .. }), "{error}");
        let text = error.to_string();
        assert!(
            [&format!("for {TIMEOUT}"), "10.77.0.1", "10.77.0.4"]
                .iter()
                .all(|part| text.contains(part)),
            "{text}"
        );
    };
    apart(Job::new()).env("NEARWIRE_RDMA_TIMEOUT", TIMEOUT).rank(role).rank(role).run();
}

#[test]
fn a_first_call_finds_the_one_rail_that_works() {
    let Some(links) = Links::take(6) else { return };
    apart(Job::new())
        .rank(|rank| {
            board::wait("cut");
            let peer = rank.greet(1);
            rank.put(peer, 1, MIB);
        })
        .rank(|rank| {
            (THEIRS..THEIRS + 2).for_each(|link| links.cut(link));
            board::announce("cut");
            let peer = rank.greet(0);
            rank.get(peer, 1, MIB);
            assert_eq!(rail(rank, peer, THEIRS + 2).bytes, MIB as u64);
        })
        .run();
}

/// A link that is down keeps what is sent to it, and hands it over when it comes up.
#[test]
fn an_interrupted_put_does_not_land_after_the_one_that_repeats_it() {
    let Some(links) = Links::take(6) else { return };
    const LEN: usize = 256 * KIB;
    apart(Job::new())
        // So long, that the owner's own probes find nothing meanwhile.
        .env("NEARWIRE_RDMA_TIMEOUT", "1h")
        .rank(|rank| {
            let window = rank.window(LEN).unwrap();
            board::write("key", window.key());
            rank.greet(1);
            rank.serve_until("done");
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            let remote = rank.attach(&board::read("key")).unwrap();
            let put = |rank: &mut Rank, seed| {
                rank.worker.put(&remote, 0, &pattern::new(seed, LEN)).and(rank.flush(peer))
            };
            while (THEIRS..2 * THEIRS).any(|link| rail(rank, peer, link).bytes < LEN as u64) {
                put(rank, 1).unwrap();
            }
            links.cut(0);
            let error = std::iter::repeat_with(|| put(rank, 2)).find_map(Result::err).unwrap();
            assert!(matches!(error, Error::Window(WindowError::Interrupted)), "{error}");
            put(rank, 3).unwrap();
            links.restore(0);
            rank.serve_for(Duration::from_millis(500));
            let mut bytes = vec![0; LEN];
            rank.worker.get(&remote, 0, &mut bytes).unwrap();
            pattern::check(3, &bytes);
            board::announce("done");
        })
        .run();
}

/// A window of long messages over three slow rails, as in `perftest -t tag_bw`. `midway` runs at the
/// receiver while all three are busy.
fn stream(rank: &mut Rank, midway: impl Fn()) -> nearwire::Result<Endpoint> {
    const LEN: usize = 500_000;
    let peer = rank.greet(1 - rank.index);
    let start = |tag| {
        let mut bytes = rank.buffer(LEN).unwrap();
        if rank.index == 0 {
            return rank.start_recv((peer, tag), bytes);
        }
        pattern::fill(tag, &mut bytes);
        rank.start_send(peer, tag, bytes)
    };
    for (tag, request) in (0..).zip(Vec::from_iter((0..12).map(start))) {
        pattern::check(tag, &rank.wait(request).map_err(|failure| failure.error)?.1);
        if tag == 1 && rank.index == 0 {
            midway();
        }
    }
    Ok(peer)
}

#[test]
#[ignore = "slow; run by `make test-full`"]
fn a_stream_goes_on_over_two_rails_when_any_one_is_cut_at_either_end() {
    for link in 0..2 * THEIRS {
        let Some(links) = Links::take(6) else { return };
        (0..2 * THEIRS).for_each(|link| links.limit(link, "16mbit"));
        let role = |rank: &mut Rank| {
            let peer = stream(rank, || links.cut(link)).unwrap();
            if rank.index == 0 {
                let failed = (0..THEIRS).filter(|&ours| rail(rank, peer, ours).failures != 0);
                assert_eq!(Vec::from_iter(failed), [link % THEIRS]);
            }
        };
        apart(Job::case(link)).env("NEARWIRE_RDMA_TIMEOUT", TIMEOUT).rank(role).rank(role).run();
    }
}

#[test]
#[ignore = "slow; run by `make test-full`"]
fn a_sender_fails_when_its_receiver_is_killed_after_a_cut_or_on_the_only_rail() {
    for (ours, theirs) in [("rxe0,rxe1,rxe2", "rxe3,rxe4,rxe5"), ("rxe1", "rxe4")] {
        let Some(links) = Links::take(6) else { return };
        (0..2 * THEIRS).for_each(|link| links.limit(link, "16mbit"));
        apart(Job::case(ours))
            .env("NEARWIRE_RDMA_TIMEOUT", TIMEOUT)
            .env_of(0, "NEARWIRE_DEVICES", ours)
            .env_of(1, "NEARWIRE_DEVICES", theirs)
            .rank(|rank| {
                let die = || {
                    links.cut(0);
                    system::die()
                };
                stream(rank, die).unwrap();
            })
            .rank(|rank| {
                let error = stream(rank, || ()).unwrap_err();
                assert!(
                    matches!(error, Error::Peer { cause: Loss::Unreachable(_), .. }),
                    "{error}"
                );
            })
            .run();
    }
}
