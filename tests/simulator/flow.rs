//! Flow control: who waits for whom, and what a receiver holds meanwhile.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use nearwire::{
    Atomic, Config, Endpoint, Envelope, Error, Filter, WindowKey,
    sim::{Fault, Layout, Rail, Rank, RankResult, Sim},
};

use crate::assert_says;

const LEN: usize = 8 << 10;
const BUDGET: u64 = 3 << 20;
/// Over four times the budget.
const COUNT: u64 = 1600;
const FLOOD: u64 = 0;
const LAST: u64 = 1;
/// Shorter than a wait takes to lend as a last resort.
const PROMPTLY: Duration = Duration::from_millis(200);

/// In one machine, and over a rail.
fn on_both_lanes(sim: Sim, body: impl Fn(&mut Rank) -> RankResult) {
    let apart = sim.clone().layout(Layout::default().ranks_per_host(1)).rails([Rail::gbps(100)]);
    for sim in [sim, apart] {
        sim.run(|rank| body(rank).and_then(|()| rank.audit())).unwrap();
    }
}

fn flood(rank: &mut Rank, to: Endpoint) -> RankResult {
    let send = |n| rank.worker.send(to, Envelope::new(FLOOD).data(n), &[n as u8; LEN]);
    Ok((0..COUNT).try_for_each(send)?)
}

fn drain(rank: &mut Rank, from: Endpoint) -> RankResult {
    for n in 0..COUNT {
        let mut bytes = [0; LEN];
        assert_eq!(rank.worker.recv((from, FLOOD), &mut bytes)?.data, n);
        assert!(bytes == [n as u8; LEN]);
    }
    Ok(())
}

fn held(rank: &Rank, peer: Endpoint) -> u64 {
    rank.worker.stats(peer).unwrap().unexpected_bytes
}

#[test]
fn a_receiver_that_looks_for_nothing_holds_only_the_budget() {
    on_both_lanes(Sim::new(2), |rank| {
        let peer = rank.peer(1 - rank.index());
        if rank.index() == 0 {
            return flood(rank, peer);
        }
        rank.worker.wait_until(Some(Duration::from_secs(20)), |_| false);
        assert!((BUDGET / 2..=BUDGET).contains(&held(rank, peer)));
        drain(rank, peer)
    });
}

#[test]
fn a_slow_receiver_holds_only_the_budget_though_it_has_a_receive_for_any_source() {
    on_both_lanes(Sim::new(2), |rank| {
        let peer = rank.peer(1 - rank.index());
        if rank.index() == 0 {
            flood(rank, peer)?;
            return Ok(rank.worker.send(peer, LAST, &[])?);
        }
        let last = rank.worker.start_recv(LAST, vec![]);
        for _ in 0..COUNT {
            rank.worker.recv(FLOOD, &mut [0; LEN])?;
            rank.work(Duration::from_micros(50));
            rank.worker.progress();
            assert!(held(rank, peer) <= BUDGET);
        }
        rank.worker.wait(last).map_err(|failed| failed.error)?;
        Ok(())
    });
}

#[test]
fn a_short_wait_for_another_rank_lends_nothing() {
    on_both_lanes(Sim::new(3), |rank| match rank.index() {
        0 => flood(rank, rank.peer(1)),
        1 => {
            rank.worker.set_handler(0, |_| ());
            rank.worker.recv(rank.peer(2), &mut [])?;
            assert!(held(rank, rank.peer(0)) <= BUDGET);
            drain(rank, rank.peer(0))
        }
        _ => {
            rank.work(PROMPTLY / 2);
            Ok(rank.worker.send(rank.peer(1), LAST, &[])?)
        }
    });
}

#[test]
fn every_kind_of_wait_gets_what_lies_behind_a_flood() {
    for way in ["recv", "recv_with", "probe", "poll", "handler", "signal", "send", "barrier"] {
        on_both_lanes(Sim::new(2), |rank| {
            let (peer, world) = (rank.peer(1 - rank.index()), rank.world()?);
            if rank.index() == 0 {
                let key = rank.worker.recv_with(LAST, |_, key| WindowKey::from_bytes(key))??;
                let remote = rank.worker.attach(&key)?;
                flood(rank, peer)?;
                match way {
                    "handler" => rank.worker.send_active(peer, 0, &[], &[])?,
                    "signal" => rank.worker.put_signal(&remote, 8, &[1], (0, Atomic::Add(1)))?,
                    "send" => _ = rank.worker.recv(LAST, &mut [])?,
                    "barrier" => world.barrier(&mut rank.worker)?,
                    _ => rank.worker.send(peer, LAST, &[])?,
                }
                return Ok(rank.worker.recv(LAST, &mut []).map(drop)?);
            }
            let worker = &mut rank.worker;
            let window = worker.window(64)?;
            worker.send(peer, LAST, &window.key().to_bytes())?;
            match way {
                "recv" => _ = worker.recv(LAST, &mut [])?,
                "recv_with" => worker.recv_with((peer, LAST), |_, _| ())?,
                "probe" => _ = worker.wait_until(None, |it| it.probe(LAST).unwrap().is_some()),
                "poll" => while worker.probe((peer, LAST))?.is_none() {},
                "handler" => {
                    let has_run = Arc::new(AtomicBool::new(false));
                    let flag = Arc::clone(&has_run);
                    worker.set_handler(0, move |_| flag.store(true, Relaxed));
                    worker.wait_until(None, |_| has_run.load(Relaxed));
                }
                "signal" => _ = worker.wait_signal(&window, 0, peer, None, |it| it == 1)?,
                "send" => worker.send(peer, Envelope::new(LAST).synchronous(), &[])?,
                _ => world.barrier(worker)?,
            }
            assert!(rank.now() < PROMPTLY, "{way} took {:?}", rank.now());
            drain(rank, peer)?;
            assert_eq!(held(rank, peer), 0);
            Ok(rank.worker.send(peer, LAST, &[])?)
        });
    }
}

#[test]
fn ranks_that_all_send_first_do_not_deadlock() {
    // A longer cycle takes one timeout, however many loans it needs.
    for (ranks, longest) in [(2, PROMPTLY), (3, 2 * PROMPTLY), (5, 2 * PROMPTLY)] {
        on_both_lanes(Sim::new(ranks), |rank| {
            flood(rank, rank.peer((rank.index() + 1) % ranks))?;
            drain(rank, rank.peer((rank.index() + ranks - 1) % ranks))?;
            assert!(rank.now() < longest, "{ranks} ranks took {:?}", rank.now());
            Ok(())
        });
    }
}

#[test]
fn a_wait_that_leads_to_the_sender_through_a_third_rank_ends_even_among_other_traffic() {
    for is_noisy in [false, true] {
        on_both_lanes(Sim::new(3), |rank| {
            let peers = rank.peers();
            match rank.index() {
                0 => {
                    flood(rank, peers[1])?;
                    Ok(rank.worker.send(peers[2], LAST, &[])?)
                }
                1 => {
                    while rank.worker.recv(peers[2], &mut [])?.tag != LAST {}
                    drain(rank, peers[0])
                }
                _ => {
                    let last = rank.worker.start_recv(LAST, vec![]);
                    let timeout = is_noisy.then_some(PROMPTLY / 2);
                    while !rank.worker.wait_until(timeout, |worker| worker.is_done(&last)) {
                        rank.worker.send(peers[1], FLOOD, &[])?;
                    }
                    Ok(rank.worker.send(peers[1], LAST, &[])?)
                }
            }
        });
    }
}

#[test]
fn past_the_limit_both_ends_get_an_error_and_every_send_that_succeeded_is_received() {
    let config = Config::default().set("NEARWIRE_UNEXPECTED_LIMIT", "4m").unwrap();
    let sent = std::cell::Cell::new(0);
    on_both_lanes(Sim::new(2).config(config.set("NEARWIRE_LOG", "off").unwrap()), |rank| {
        let peer = rank.peer(1 - rank.index());
        let error = if rank.index() == 0 {
            sent.set(0);
            loop {
                match rank.worker.send(peer, FLOOD, &[0; LEN]) {
                    Ok(()) => sent.set(sent.get() + 1),
                    Err(error) => break error,
                }
            }
        } else {
            let error = rank.worker.recv(Filter::from(LAST), &mut []).unwrap_err();
            assert!((6 << 20..=7 << 20).contains(&held(rank, peer)));
            let received = (0..).take_while(|_| rank.worker.recv(peer, &mut [0; LEN]).is_ok());
            assert_eq!(received.count(), sent.get());
            // Over a rail the reason goes in a datagram, which needs a moment to leave.
            rank.work(PROMPTLY);
            error
        };
        assert!(matches!(error, Error::Peer { .. }));
        assert_says(&error, &["NEARWIRE_UNEXPECTED_LIMIT"]);
        Ok(())
    });
}

#[test]
fn a_busy_sender_learns_that_a_worker_received_its_messages_before_it_was_dropped() {
    const COUNT: u64 = 200;
    for has_unfinished_send in [false, true] {
        on_both_lanes(Sim::new(2).fault(Fault::TinyRings { bytes: 1024 }), |rank| {
            let peer = rank.peer(1 - rank.index());
            if rank.index() == 0 {
                let start =
                    |tag| rank.worker.start_send(peer, Envelope::new(tag).synchronous(), vec![]);
                let sends = Vec::from_iter((0..COUNT).map(start));
                rank.worker.recv(LAST, &mut [])?;
                rank.work(Duration::from_secs(10));
                sends.into_iter().for_each(|send| drop(rank.worker.wait(send).unwrap()));
                return Ok(());
            }
            rank.worker.wait_until(None, |worker| worker.probe(COUNT - 1).unwrap().is_some());
            rank.worker.send(peer, LAST, &[])?;
            rank.work(PROMPTLY);
            if has_unfinished_send {
                drop(rank.worker.start_send(peer, Envelope::new(FLOOD).synchronous(), vec![]));
            }
            Ok((0..COUNT).try_for_each(|tag| rank.worker.recv(tag, &mut []).map(drop))?)
        });
    }
}

#[test]
fn a_sender_that_never_waits_finds_its_credit_though_it_has_a_backlog() {
    const LONG: usize = 256 << 10;
    const MESSAGES: usize = 40;
    let config = Config::default().eager_limit(LONG).unwrap().set("NEARWIRE_SERVICE", "off");
    let run = Sim::new(2).config(config.unwrap()).run(|rank| {
        let peer = rank.peer(1 - rank.index());
        rank.worker.send(peer, LAST, &[])?;
        rank.worker.recv((peer, LAST), &mut [])?;
        let requests = Vec::from_iter((0..MESSAGES).map(|at| {
            if rank.index() == 1 {
                return rank.worker.start_recv((peer, FLOOD), vec![0; LONG]);
            }
            // The first few fill the lane. Then the receiver has time to empty it, and each call moves one message.
            rank.work(if at < 8 { Duration::ZERO } else { PROMPTLY });
            rank.worker.start_send(peer, FLOOD, vec![0; LONG])
        }));
        requests.into_iter().for_each(|request| _ = rank.worker.wait(request).unwrap());
        Ok(rank.worker.stats(peer)?.throttled)
    });
    assert_eq!(run.unwrap().results[0], Some(0));
}
