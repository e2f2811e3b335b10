//! More peers than a worker may have queue pairs for.

use std::time::Duration;

use nearwire::{
    Config, Error, Loss, WindowKey,
    sim::{Fault, Layout, Rail, Rank, RankResult, Run, Sim},
};

use crate::pattern;

const SECOND: Duration = Duration::from_secs(1);

fn config(queue_pairs: usize) -> Config {
    Config::default().set("NEARWIRE_QUEUE_PAIRS", queue_pairs.to_string()).unwrap()
}

fn hosts(ranks: usize, queue_pairs: usize) -> Sim {
    let layout = Layout::default().ranks_per_host(1);
    Sim::new(ranks).layout(layout).rails([Rail::gbps(100)]).config(config(queue_pairs))
}

/// Everything is posted at once, as MPI's linear algorithm does.
fn all_to_all(rank: &mut Rank, len: usize) -> RankResult {
    let (own, size) = (rank.index(), rank.size());
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for other in (1..size).map(|step| (own + step) % size) {
        let (peer, seed) = (rank.peer(other), (own * size + other) as u64);
        receives.push((other, rank.worker.start_recv((peer, 0), vec![0; len])));
        sends.push(rank.worker.start_send(peer, 0, pattern::new(seed, len)));
    }
    for (other, receive) in receives {
        pattern::check((other * size + own) as u64, &rank.worker.wait(receive)?.1);
    }
    for send in sends {
        rank.worker.wait(send)?;
    }
    Ok(())
}

fn serve(rank: &mut Rank, time: Duration) {
    rank.worker.wait_until(Some(time), |_| false);
}

fn most_queue_pairs<R>(run: &Run<R>) -> usize {
    run.footprints.iter().map(|it| it.queue_pairs).max().unwrap()
}

/// Rank 0 meets each of the others in turn, so that with two queue pairs the first of them rest.
fn tour(rank: &mut Rank) -> RankResult {
    let others = if rank.index() == 0 { 1..rank.size() } else { 0..1 };
    for peer in Vec::from_iter(others.map(|other| rank.peer(other))) {
        if rank.index() == 0 {
            rank.worker.send(peer, 9, &[])?;
        }
        rank.worker.recv((peer, 9), &mut [])?;
        if rank.index() != 0 {
            rank.worker.send(peer, 9, &[])?;
        }
    }
    Ok(())
}

#[test]
fn an_all_to_all_keeps_within_any_budget_with_no_fault() {
    for (queue_pairs, seed) in [2, 3, 8].into_iter().flat_map(|it| (0..4).map(move |s| (it, s))) {
        let sim = hosts(12, queue_pairs).rails([Rail::gbps(100); 2]).seed(seed);
        let run = sim.run(|rank| {
            [8, 100_000, 8].into_iter().try_for_each(|len| all_to_all(rank, len))?;
            let peers = rank.peers().to_vec();
            let stats = peers.iter().filter_map(|&peer| rank.worker.stats(peer).ok());
            Ok(stats.flat_map(|it| it.rails).map(|rail| rail.failures).sum::<u64>())
        });
        let run = run.unwrap();
        assert_eq!(most_queue_pairs(&run), queue_pairs, "{sim:?}");
        assert!(run.results.iter().all(|&failures| failures == Some(0)), "{sim:?}");
    }
}

/// Puts go round a ring of windows, so that links close under them from both ends.
fn puts(rank: &mut Rank) -> RankResult {
    const LEN: usize = 40_000;
    let (own, size) = (rank.index(), rank.size());
    let (window, mut keys) = (rank.worker.window(size * LEN)?, Vec::new());
    let others = Vec::from_iter((1..size).map(|step| (own + step) % size));
    for &other in &others {
        rank.worker.send(rank.peer(other), 1, &window.key().to_bytes())?;
    }
    for &other in &others {
        let read = |_, key: &[u8]| WindowKey::from_bytes(key);
        let key = rank.worker.recv_with((rank.peer(other), 1), read)??;
        keys.push(rank.worker.attach(&key)?);
    }
    for round in 0..3 {
        let bytes = pattern::new(round + own as u64, LEN);
        keys.iter().try_for_each(|key| rank.worker.put(key, own * LEN, &bytes))?;
        rank.worker.flush_all()?;
    }
    all_to_all(rank, 8)?;
    for other in others {
        let mut bytes = vec![0; LEN];
        window.read(other * LEN, &mut bytes)?;
        pattern::check(2 + other as u64, &bytes);
    }
    Ok(())
}

#[test]
fn no_put_is_interrupted_by_a_rest_whichever_packet_is_lost_or_late() {
    let sim = hosts(4, 2);
    assert_eq!(most_queue_pairs(&sim.run(puts).unwrap()), 2);
    for (from, to, packet) in
        [(0, 1), (2, 0)].iter().flat_map(|&(a, b)| (0..50).map(move |n| (a, b, n)))
    {
        let by = Duration::from_millis(35);
        for fault in
            [Fault::LostPacket { from, to, packet }, Fault::LatePacket { from, to, packet, by }]
        {
            sim.clone().fault(fault).run(puts).unwrap();
        }
    }
}

#[test]
fn a_cut_at_any_packet_loses_no_message() {
    for (has_tcp, packet) in
        [false, true].into_iter().flat_map(|it| (0..240).step_by(3).map(move |n| (it, n)))
    {
        let sim =
            hosts(4, 2).fault(Fault::CutRail { host: 0, rail: 0, packet, lasting: 6 * SECOND });
        let sim = if has_tcp { sim.ethernet() } else { sim };
        sim.run(|rank| {
            [8, 50_000, 8].into_iter().try_for_each(|len| all_to_all(rank, len))?;
            // A goodbye waits for no cut.
            serve(rank, 30 * SECOND);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn a_resting_peer_that_closes_or_dies_is_noticed_and_one_that_idles_is_not_lost() {
    for dies in [false, true] {
        let sim = hosts(5, 2).config(config(2).set("NEARWIRE_RDMA_TIMEOUT", "8s").unwrap());
        let run = sim.run(|rank| {
            tour(rank)?;
            if rank.index() != 0 {
                serve(rank, 60 * SECOND);
                return if dies { rank.die() } else { Ok(()) };
            }
            let Err(Error::Peer { cause, .. }) = rank.worker.recv(rank.peer(1), &mut []) else {
                panic!("it ended another way");
            };
            assert_eq!(matches!(cause, Loss::Closed), !dies, "{cause}");
            let least = if dies { 68 } else { 60 };
            assert!((least..least + 3).contains(&rank.now().as_secs()), "{:?}", rank.now());
            Ok(())
        });
        run.unwrap();
    }
}

#[test]
fn a_resting_peer_that_has_gone_over_to_tcp_comes_back_to_the_rails() {
    let sim = hosts(5, 2).ethernet().config(config(2).set("NEARWIRE_RDMA_TIMEOUT", "8s").unwrap());
    let run = sim.run(|rank| {
        tour(rank)?;
        serve(rank, SECOND);
        rank.cut_rail(0);
        serve(rank, 30 * SECOND);
        rank.restore_rail(0);
        serve(rank, 30 * SECOND);
        let frames = |rank: &Rank| {
            rank.worker
                .stats(rank.peer(0))
                .map_or(0, |it| it.rails.iter().map(|it| it.frames).sum())
        };
        let before: u64 = frames(rank);
        tour(rank).map(|()| frames(rank) - before)
    });
    assert!(run.unwrap().results[1..].iter().all(|frames| frames.unwrap() != 0));
}

#[test]
fn peers_that_are_stopped_keep_nobody_from_a_link() {
    let sim = hosts(5, 2).config(config(2).set("NEARWIRE_SERVICE", "off").unwrap());
    let run = sim.run(|rank| {
        let mut met = Duration::ZERO;
        for round in 0..2 {
            tour(rank)?;
            if round == 0 && (1..=2).contains(&rank.index()) {
                rank.work(600 * SECOND);
            }
            met = if round == 0 { rank.now() } else { met };
        }
        Ok(met)
    });
    let met = run.unwrap().results[4].unwrap();
    assert!(met < 20 * SECOND, "{met:?}");
}

/// Returns the most that a rank has pinned.
fn full_nodes(nodes: usize, ranks_per_host: u32, queue_pairs: usize) -> usize {
    let sim = hosts(nodes * ranks_per_host as usize, queue_pairs)
        .layout(Layout::default().ranks_per_host(ranks_per_host))
        .stack_size(256 << 10)
        .step_limit(u64::MAX);
    let run = sim.run(|rank| all_to_all(rank, 8).map(|()| rank.now())).unwrap();
    let pinned = run.footprints.iter().map(|it| it.pinned_bytes).max().unwrap();
    println!(
        "{} ranks: {} queue pairs and {} KiB pinned at most, in {:?}",
        sim.size(),
        most_queue_pairs(&run),
        pinned >> 10,
        run.results.iter().flatten().max().unwrap()
    );
    assert_eq!(most_queue_pairs(&run), queue_pairs);
    pinned
}

/// The formula of the manual, for one short frame to each peer.
fn most_pinned(queue_pairs: usize) -> usize {
    const SLOT: usize = 8320;
    let receive_slots = (8 * queue_pairs).next_multiple_of(512).min(4096);
    queue_pairs * (32 << 10) + (receive_slots + 2 * queue_pairs) * SLOT
}

#[test]
fn what_a_rank_pins_does_not_grow_with_the_job() {
    for nodes in [4, 8] {
        assert!(full_nodes(nodes, 8, 16) <= most_pinned(16));
    }
}

#[test]
#[ignore = "it takes half a minute; NODES and QUEUE_PAIRS make it larger"]
fn full_nodes_do_an_all_to_all() {
    let number = |name| std::env::var(name).ok().map(|it: String| it.parse().unwrap());
    let (nodes, queue_pairs) = (number("NODES").unwrap_or(2), number("QUEUE_PAIRS").unwrap_or(64));
    assert!(full_nodes(nodes, 128, queue_pairs) <= most_pinned(queue_pairs));
}
