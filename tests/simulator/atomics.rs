//! Atomics by the card, which are not atomic with a CPU's.

use std::time::Duration;

use nearwire::{
    Atomic, Config, Error, Mover, RemoteWindow, Window, WindowError, WindowKey,
    sim::{Fault, Layout, Rail, Rank, RankResult, Sim},
};

const SECOND: Duration = Duration::from_secs(1);
const ONE: Atomic<u64> = Atomic::Add(1);
/// Enough for a word to be lent.
const WARM: u64 = 8;

fn hosts(ranks: usize, ranks_per_host: u32) -> Sim {
    let layout = Layout::default().ranks_per_host(ranks_per_host);
    Sim::new(ranks).layout(layout).rails([Rail::gbps(100); 2])
}

fn with(name: &str, value: &str) -> Config {
    Config::default().set(name, value).unwrap()
}

/// Rank 0 has the window.
fn share(rank: &mut Rank) -> RankResult<(Option<Window>, RemoteWindow)> {
    if rank.index() != 0 {
        let key = rank.worker.recv_with(rank.peer(0), |_, key| WindowKey::from_bytes(key))??;
        return Ok((None, rank.worker.attach(&key)?));
    }
    let window = rank.worker.window(4096)?;
    for other in 1..rank.size() {
        rank.worker.send(rank.peer(other), 0, &window.key().to_bytes())?;
    }
    let remote = rank.worker.attach(&window.key())?;
    Ok((Some(window), remote))
}

fn barrier(rank: &mut Rank) -> RankResult {
    let others = Vec::from_iter((0..rank.size()).filter(|&other| other != rank.index()));
    others.iter().try_for_each(|&other| rank.worker.send(rank.peer(other), 1, &[]))?;
    for other in others {
        rank.worker.recv((rank.peer(other), 1), &mut [])?;
    }
    Ok(())
}

/// The last rank uses the first word often enough to borrow it.
fn warm(rank: &mut Rank, remote: &RemoteWindow) -> RankResult {
    if rank.index() == rank.size() - 1 {
        // A cut may interrupt one.
        (0..WARM).for_each(|_| _ = rank.worker.fetch(remote, 0, Atomic::Add(0u64)));
        rank.worker.wait_until(Some(SECOND / 10), |_| false);
    }
    barrier(rank)
}

fn by_card(rank: &Rank) -> u64 {
    rank.worker.stats(rank.peer(0)).map_or(0, |stats| stats.accessed(Mover::Rdma) / 8)
}

#[test]
fn a_word_that_is_often_changed_needs_nothing_of_a_busy_owner() {
    let run = hosts(2, 1).config(with("NEARWIRE_SERVICE", "off")).run(|rank| {
        let (window, remote) = share(rank)?;
        warm(rank, &remote)?;
        if let Some(window) = window {
            rank.work(100 * SECOND);
            return Ok(window.load::<u64>(0)?);
        }
        for count in 0..2000 {
            assert_eq!(rank.worker.fetch(&remote, 0, ONE)?, 2 * count);
            let (expected, new) = (2 * count + 1, 2 * count + 2);
            rank.worker.atomic(&remote, 0, Atomic::CompareSwap { expected, new })?;
        }
        rank.worker.flush_all()?;
        Ok(rank.now().as_secs())
    });
    assert_eq!(run.unwrap().results, [Some(4000), Some(0)]);
}

/// The owner, its neighbour and two remote peers all change one word, in every way.
#[test]
fn no_change_is_lost_between_the_card_and_the_cpus() {
    const ROUNDS: u64 = 60;
    for (seed, cpu_first) in (0..12).map(|seed| (seed, seed % 3 == 0)) {
        let run = hosts(4, 2).seed(seed).run(|rank| {
            let (window, remote) = share(rank)?;
            if cpu_first && rank.index() == 1 {
                rank.worker.fetch(&remote, 0, Atomic::Add(0u64))?;
            }
            barrier(rank)?;
            warm(rank, &remote)?;
            for round in 0..ROUNDS {
                match (&window, round % 3) {
                    (Some(window), 0) => _ = window.fetch(0, ONE)?,
                    (_, 1) if rank.index() < 3 => {
                        rank.worker.atomic(&remote, 0, Atomic::Add(1u32))?
                    }
                    _ => _ = rank.worker.fetch(&remote, 0, ONE)?,
                }
                if rank.index() < 3 {
                    let bit = 1u32 << rank.index();
                    let old = rank.worker.fetch(&remote, 4, Atomic::Xor(bit))?;
                    assert_eq!(old & bit != 0, round % 2 == 1);
                }
                rank.work(Duration::from_nanos(if rank.index() == 0 { 2900 } else { 0 }));
            }
            rank.worker.flush_all()?;
            barrier(rank)?;
            Ok(window.map_or(Ok(by_card(rank)), |window| window.load::<u64>(0))?)
        });
        let results = run.unwrap().results;
        assert_eq!(results[0], Some(4 * ROUNDS), "seed {seed}");
        assert_eq!(results[3].unwrap() >= ROUNDS, !cpu_first, "{results:?}");
    }
}

#[test]
fn atomics_keep_their_order_between_the_card_and_the_lane() {
    for seed in 0..8 {
        let run = hosts(2, 1).seed(seed).run(|rank| {
            let (_window, remote) = share(rank)?;
            for step in (0u64..300).filter(|_| rank.index() == 1).collect::<Vec<_>>() {
                let atomic = match step % 7 {
                    3 => Atomic::Xor(step ^ (step + 1)),
                    _ => Atomic::CompareSwap { expected: step, new: step + 1 },
                };
                rank.worker.atomic(&remote, 0, atomic)?;
                rank.worker.progress();
                rank.work(Duration::from_micros(2));
            }
            let last = rank.worker.fetch(&remote, 0, Atomic::Or(0u64))?;
            barrier(rank).map(|()| (last, by_card(rank) != 0))
        });
        assert_eq!(run.unwrap().results[1], Some((300, true)));
    }
}

/// One window has lent a word, so its atomics take the lane. The other is mapped.
#[test]
fn a_neighbours_atomics_keep_their_order_between_the_lane_and_a_mapping() {
    let run = hosts(3, 2).config(with("NEARWIRE_SERVICE", "off")).run(|rank| {
        let ((lent, first), (plain, second)) = (share(rank)?, share(rank)?);
        warm(rank, &first)?;
        if let (Some(lent), Some(plain)) = (&lent, &plain) {
            rank.work(SECOND);
            assert!(plain.load::<u64>(0)? <= lent.load(0)?);
        } else if rank.index() == 1 {
            rank.work(SECOND / 2);
            [first, second].iter().try_for_each(|to| rank.worker.atomic(to, 0, ONE))?;
        }
        barrier(rank)
    });
    run.unwrap();
}

#[test]
fn one_that_a_cut_leaves_unknown_is_interrupted_and_never_repeated() {
    let program = |rank: &mut Rank| {
        let (window, remote) = share(rank)?;
        warm(rank, &remote)?;
        let (mut next, mut unknown) = (0, 0);
        for _ in 0..if window.is_some() { 0 } else { 30 } {
            match rank.worker.fetch(&remote, 0, ONE) {
                Ok(old) => {
                    assert!((next..=next + unknown).contains(&old), "{old} after {next}");
                    next = old + 1;
                }
                Err(Error::Window(WindowError::Interrupted)) => unknown += 1,
                Err(error) => return Err(error.into()),
            }
        }
        barrier(rank).map(|()| unknown)
    };
    let cut = |packet| Fault::CutRail { host: 1, rail: 0, packet, lasting: Duration::MAX };
    let unknown =
        (0..100).map(|packet| hosts(2, 1).fault(cut(packet)).run(program).unwrap().results[1]);
    assert_eq!(unknown.max(), Some(Some(1)));
    for (from, packet) in (0..2).flat_map(|from| (20..50).map(move |packet| (from, packet))) {
        let run = hosts(2, 1).fault(Fault::LostPacket { from, to: 1 - from, packet }).run(program);
        assert_eq!(run.unwrap().results[1], Some(0));
    }
}

#[test]
fn an_owner_that_sleeps_on_a_lent_word_is_woken() {
    let run = hosts(2, 1).run(|rank| {
        let (window, remote) = share(rank)?;
        warm(rank, &remote)?;
        let Some(window) = window else {
            let before = by_card(rank);
            rank.work(SECOND);
            rank.worker.fetch(&remote, 0, ONE)?;
            rank.work(5 * SECOND);
            return Ok(by_card(rank) - before);
        };
        rank.worker.wait_signal(&window, 0, None, None, |count| count == 1)?;
        Ok(rank.now().as_secs())
    });
    assert_eq!(run.unwrap().results, [Some(1), Some(1)]);
}

#[test]
fn the_key_of_a_word_is_stale_once_its_window_has_closed() {
    let run = hosts(2, 1).run(|rank| {
        let (window, remote) = share(rank)?;
        warm(rank, &remote)?;
        drop(window);
        barrier(rank)?;
        let outcome = rank.worker.fetch(&remote, 0, ONE);
        assert!(matches!(outcome, Err(Error::Window(WindowError::Stale))), "{outcome:?}");
        barrier(rank)
    });
    run.unwrap();
}

#[test]
fn neighbours_keep_the_cpus_atomics_on_a_window_that_they_can_map() {
    let run = hosts(3, 2).config(with("NEARWIRE_LOCAL_RANKS", "2")).run(|rank| {
        let (_window, remote) = share(rank)?;
        warm(rank, &remote)?;
        rank.worker.fetch(&remote, 0, ONE)?;
        barrier(rank)?;
        Ok(rank.worker.stats(rank.peer(0)).map_or(0, |it| it.accessed(Mover::Ring) / 8))
    });
    assert_eq!(run.unwrap().results[1..], [Some(0), Some(WARM + 1)]);
}
