//! Hosts that are joined by rails: their rates in virtual time, and what a fault costs.

use std::time::Duration;

use nearwire::{
    Atomic, Config, Error, Loss, Mover, WindowError, WindowKey,
    sim::{Cause, Fault, Layout, Rail, Rank, RankResult, Sim},
};

use crate::{assert_says, pattern};

const MIB: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);
const FOR_EVER: Duration = Duration::MAX;

fn two_hosts(gbps: &[u32]) -> Sim {
    Sim::new(2)
        .layout(Layout::default().ranks_per_host(1))
        .rails(gbps.iter().copied().map(Rail::gbps))
}

/// So that a rank stands still while it works.
fn unserved(config: Config) -> Config {
    config.set("NEARWIRE_SERVICE", "off").unwrap()
}

fn timeout(time: &str) -> Config {
    Config::default().set("NEARWIRE_RDMA_TIMEOUT", time).unwrap()
}

/// Moves a checked message from rank 0 to rank 1.
fn pass(rank: &mut Rank, tag: u64, len: usize) -> RankResult {
    let mut bytes = rank.worker.buffer(len)?;
    if rank.index() == 0 {
        pattern::fill(tag, &mut bytes);
        return Ok(rank.worker.send(rank.peer(1), tag, &bytes)?);
    }
    let status = rank.worker.recv(rank.peer(0), &mut bytes)?;
    assert_eq!((status.tag, status.len), (tag, len));
    pattern::check(tag, &bytes);
    Ok(())
}

/// The same, and returns the gigabits a second.
fn rate(rank: &mut Rank, len: usize) -> RankResult<f64> {
    let start = rank.now();
    pass(rank, 1, len)?;
    Ok(len as f64 * 8.0 / (rank.now() - start).as_nanos() as f64)
}

/// Returns once the other rank has come here too. A repeated message would come first.
fn meet(rank: &mut Rank) -> RankResult {
    let other = rank.peer(1 - rank.index());
    rank.worker.send(other, u64::MAX, &[])?;
    assert_eq!(rank.worker.recv(other, &mut [])?.tag, u64::MAX);
    Ok(())
}

fn serve(rank: &mut Rank, time: Duration) {
    rank.worker.wait_until(Some(time), |_| false);
}

/// The rate of one long message after another.
fn settled_rate(sim: &Sim) -> f64 {
    let run = sim.run(|rank| rate(rank, 16 * MIB).and_then(|_| rate(rank, 16 * MIB)));
    let rate = run.unwrap().results[1].unwrap();
    println!("{rate:.2} Gb/s from {sim:?}");
    rate
}

#[test]
fn three_rails_give_nearly_three_times_one() {
    for gbps in [1, 100] {
        let [one, three] = [1, 3].map(|rails| settled_rate(&two_hosts(&vec![gbps; rails])));
        assert!((0.95..=1.0).contains(&(one / f64::from(gbps))), "{one} of {gbps}");
        assert!(three >= 2.8 * one, "{three} against {one}");
    }
}

#[test]
fn unequal_rails_give_nine_tenths_of_their_sum() {
    for gbps in [&[100, 25][..], &[10, 200, 40], &[1, 100]] {
        let (rate, sum) = (settled_rate(&two_hosts(gbps)), gbps.iter().sum::<u32>());
        assert!(rate >= 0.9 * f64::from(sum), "{rate} from {gbps:?}");
    }
}

#[test]
fn the_lane_leaves_a_near_rail_for_a_far_one_only_if_that_is_far_faster() {
    for (near, expected) in [(25, "sim1:1"), (100, "sim0:1")] {
        let sim = two_hosts(&[]).rails([Rail::gbps(near), Rail::gbps(200).on_socket(1)]);
        let run = sim.run(|rank| {
            meet(rank)?;
            let rails = rank.worker.stats(rank.peer(1 - rank.index()))?.rails;
            Ok(rails.into_iter().find(|rail| rail.frames != 0).unwrap().name)
        });
        assert_eq!(run.unwrap().results[0].as_deref(), Some(expected));
    }
}

#[test]
fn so_do_rails_that_are_slower_than_they_say() {
    for (rail, factor) in [(0, 4), (1, 10)] {
        let sim =
            two_hosts(&[100, 100]).fault(Fault::SlowRail { host: 0, rail, packet: 0, factor });
        let (rate, sum) = (settled_rate(&sim), 100.0 + 100.0 / f64::from(factor));
        assert!(rate >= 0.9 * sum, "{rate} of {sum}");
    }
}

/// Short, eager and striped messages, and then proof that none came twice.
fn mixture(rank: &mut Rank) -> RankResult {
    for (tag, len) in (0..).zip([8, 5000, 300_000, 0, 400_000, 8, 40_000, 500_000, 8, 600_000, 8]) {
        pass(rank, tag, len)?;
    }
    meet(rank)
}

/// Runs the mixture with the fault at each packet in turn, until it comes too late to matter.
fn at_every_packet(sim: &Sim, sign: &str, fault: impl Fn(u64) -> Fault) {
    let plain = sim.run(mixture).unwrap().timeline.trace();
    let runs = (0..).map(|packet| sim.clone().fault(fault(packet)).run(mixture).unwrap().timeline);
    let struck = runs.take_while(|timeline| timeline.trace() != plain);
    let telling = struck.filter(|timeline| timeline.to_string().contains(sign)).count();
    assert!(telling >= 5, "only {telling} runs had {sign:?}");
}

#[test]
fn a_rail_that_is_cut_at_any_packet_costs_no_byte_and_no_duplicate() {
    for (host, rail) in [(0, 0), (1, 1)] {
        let cut = |packet| Fault::CutRail { host, rail, packet, lasting: FOR_EVER };
        at_every_packet(&two_hosts(&[100, 100]), "out of retries", cut);
    }
}

#[test]
fn exceeded_retries_on_the_only_rail_mean_a_reconnect() {
    let cut = |packet| Fault::CutRail { host: 0, rail: 0, packet, lasting: 10 * SECOND };
    at_every_packet(&two_hosts(&[100]), "out of retries", cut);
}

#[test]
fn any_packet_may_be_lost_or_come_seconds_late() {
    for (from, to) in [(0, 1), (1, 0)] {
        let sim = two_hosts(&[100, 100]);
        at_every_packet(&sim, "** lost **", |packet| Fault::LostPacket { from, to, packet });
        let by = 7 * SECOND;
        at_every_packet(&sim, " ** ", |packet| Fault::LatePacket { from, to, packet, by });
    }
}

#[test]
fn a_rail_that_returns_is_used_again() {
    let run = two_hosts(&[100, 100]).run(|rank| {
        pass(rank, 0, 4 * MIB)?;
        meet(rank)?;
        rank.cut_rail(0);
        pass(rank, 1, 4 * MIB)?;
        let without = rate(rank, 8 * MIB)?;
        meet(rank)?;
        rank.restore_rail(0);
        serve(rank, 3 * SECOND);
        meet(rank)?;
        Ok((without, rate(rank, 8 * MIB)?))
    });
    let (without, with) = run.unwrap().results[1].unwrap();
    assert!(without <= 100.0 && with >= 180.0, "{without} and then {with}");
}

#[test]
fn a_peer_that_no_rail_reaches_fails_in_time_with_both_addresses() {
    for connected in [false, true] {
        let run = two_hosts(&[100, 100]).config(timeout("10s")).run(|rank| {
            if connected {
                meet(rank)?;
            }
            (0..2).for_each(|rail| rank.cut_rail(rail));
            let Err(Error::Peer { cause: Loss::Unreachable(why), .. }) =
                rank.worker.recv(rank.peer(1 - rank.index()), &mut [])
            else {
                panic!("it ended another way");
            };
            assert_says(
                &why,
                &["10s", "fd00::1", "fd00::2", "fd00:0:0:1::1", "NEARWIRE_RDMA_TIMEOUT"],
            );
            Ok(rank.now())
        });
        for time in run.unwrap().results {
            assert!((10 * SECOND..12 * SECOND).contains(&time.unwrap()), "{time:?}");
        }
    }
}

#[test]
fn a_busy_peer_is_not_dead_even_with_its_slots_full() {
    let sim =
        two_hosts(&[100]).config(unserved(timeout("5s"))).fault(Fault::TinyRings { bytes: 256 });
    for sim in [sim.clone(), sim.fault(software(0))] {
        let run = sim.run(|rank| {
            meet(rank)?;
            if rank.index() == 1 {
                rank.work(3600 * SECOND);
            }
            (0..300).try_for_each(|tag| pass(rank, tag, 100))?;
            meet(rank)
        });
        assert!(run.unwrap().elapsed > 3600 * SECOND);
    }
}

#[test]
fn a_killed_peer_fails_what_waits_for_it() {
    let run = two_hosts(&[100, 100]).config(timeout("5s")).run(|rank| {
        pass(rank, 0, MIB)?;
        if rank.index() == 0 {
            rank.die();
        }
        Ok(matches!(rank.worker.recv(rank.peer(0), &mut []), Err(Error::Peer { .. })))
    });
    let run = run.unwrap();
    assert!(run.results == [None, Some(true)] && run.elapsed < 10 * SECOND, "{run:?}");
}

#[test]
fn with_little_memory_to_register_long_messages_still_arrive() {
    let run = two_hosts(&[100]).fault(Fault::LowMemlock { bytes: 64 << 10 }).run(|rank| {
        pass(rank, 1, 2 * MIB)?;
        Ok(rank.worker.stats(rank.peer(0))?.moved(Mover::Ring).bytes)
    });
    assert_eq!(run.unwrap().results[1], Some(2 * MIB as u64));
}

#[test]
fn probes_do_not_hide_a_deadlock_and_a_long_timeout_is_not_one() {
    let sim = two_hosts(&[100]);
    let failure =
        sim.run(|rank| Ok(rank.worker.recv(rank.peer(1 - rank.index()), &mut [])?)).unwrap_err();
    assert_eq!(*failure.cause(), Cause::Deadlock);
    let run = sim.run(|rank| {
        meet(rank)?;
        if rank.index() == 0 {
            serve(rank, 7200 * SECOND);
        }
        meet(rank)
    });
    run.unwrap();
}

#[test]
fn a_failure_on_rails_shrinks_to_the_cut_that_matters_and_replays() {
    let impatient = |rank: &mut Rank| {
        mixture(rank)?;
        if rank.now() < SECOND { Ok(()) } else { Err("too slow".into()) }
    };
    let cut = Fault::CutRail { host: 1, rail: 0, packet: 9, lasting: 2 * SECOND };
    let slow = Fault::SlowRail { host: 0, rail: 1, packet: 1, factor: 3 };
    let failure = two_hosts(&[100, 10]).seed(3).faults([slow, cut]).shrink(impatient).unwrap_err();
    assert_eq!(failure.faults(), [cut]);
    assert_says(&failure, &["rail 0 of host 1 is cut for 2s", "** lost **"]);
    let again = Sim::replay(&failure.replay_line()).unwrap().run(impatient).unwrap_err();
    assert_eq!(again.to_string(), failure.to_string());
}

#[test]
fn hosts_without_rails_and_faults_of_absent_links_are_refused() {
    let cut = |host, rail| Fault::CutRail { host, rail, packet: 0, lasting: SECOND };
    for (sim, why) in [
        (two_hosts(&[]), "Sim::rails"),
        (two_hosts(&[0]), "above zero"),
        (two_hosts(&[1; 17]), "at most 16"),
        (two_hosts(&[1]).layout(Layout::default().ranks_per_host(0)), "1 or more"),
        (two_hosts(&[1]).fault(cut(2, 0)), "2 hosts with 1 rails"),
        (two_hosts(&[1]).fault(cut(0, 1)), "names no link"),
    ] {
        assert_says(&sim.run(meet).unwrap_err(), &["cannot simulate", why]);
    }
}

/// The receiver leaves as soon as it hears that the sender has, and so answers no later probe.
#[test]
fn a_sender_that_closes_after_a_burst_does_not_wait_out_the_timeout() {
    let burst = |rank: &mut Rank| {
        meet(rank)?;
        (0..5).try_for_each(|tag| pass(rank, tag, 8))?;
        if rank.index() == 1 {
            assert!(matches!(
                rank.worker.recv(rank.peer(0), &mut []),
                Err(Error::Peer { cause: Loss::Closed, .. })
            ));
        }
        Ok(())
    };
    let sim = two_hosts(&[100]);
    let elapsed = sim.run(burst).unwrap().elapsed;
    assert!(elapsed < SECOND / 100, "{elapsed:?}");
    for (from, packet) in (0..2).flat_map(|from| (0..20).map(move |packet| (from, packet))) {
        let lost = Fault::LostPacket { from, to: 1 - from, packet };
        let elapsed = sim.clone().fault(lost).run(burst).unwrap().elapsed;
        assert!(elapsed < 3 * SECOND, "{elapsed:?} when {lost}");
    }
}

/// The cards give the second window the key of the first, as mlx5 does.
#[test]
#[allow(unsafe_code)]
fn a_stale_key_misses_a_new_window_on_the_same_bytes() {
    let run = two_hosts(&[100]).run(|rank| {
        meet(rank)?;
        if rank.index() == 1 {
            let key = rank.worker.recv_with(0, |_, key| WindowKey::from_bytes(key))??;
            let stale = rank.worker.attach(&key)?;
            let put = rank.worker.put(&stale, 0, &[1; 8]).and(rank.worker.flush_all());
            assert!(matches!(put, Err(Error::Window(WindowError::Stale))), "{put:?}");
            return meet(rank);
        }
        let mut bytes = [0; 8];
        // SAFETY: the bytes outlive both windows, and are left alone meanwhile.
        let key = unsafe { rank.worker.expose(&raw mut bytes) }?.key();
        // SAFETY: as above.
        let window = unsafe { rank.worker.expose(&raw mut bytes) }?;
        rank.worker.send(rank.peer(1), 0, &key.to_bytes())?;
        meet(rank)?;
        drop(window);
        assert_eq!(bytes, [0; 8]);
        Ok(())
    });
    run.unwrap();
}

#[test]
fn puts_that_have_returned_arrive_though_their_worker_is_dropped() {
    const PUT: usize = 4096;
    let run = two_hosts(&[1]).run(|rank| {
        meet(rank)?;
        if rank.index() == 1 {
            let key = rank.worker.recv_with(0, |_, key| WindowKey::from_bytes(key))??;
            let window = rank.worker.attach(&key)?;
            return Ok((0..32).try_for_each(|at| rank.worker.put(&window, at * PUT, &[1; PUT]))?);
        }
        let (window, mut bytes) = (rank.worker.window(32 * PUT)?, vec![0; 32 * PUT]);
        rank.worker.send(rank.peer(1), 0, &window.key().to_bytes())?;
        assert!(rank.worker.recv(rank.peer(1), &mut []).is_err());
        window.read(0, &mut bytes)?;
        assert!(bytes.iter().all(|&byte| byte == 1));
        Ok(())
    });
    run.unwrap();
}

#[test]
fn a_put_under_a_cut_is_whole_or_fails_with_no_signal_and_can_be_repeated() {
    const LEN: usize = 300 << 10;
    let program = |rank: &mut Rank| {
        meet(rank)?;
        if rank.index() == 0 {
            let (window, mut bytes) = (rank.worker.window(8 + LEN)?, vec![0; LEN]);
            rank.worker.send(rank.peer(1), 0, &window.key().to_bytes())?;
            rank.worker.wait_signal(&window, 0, rank.peer(1), None, |count| count != 0)?;
            window.read(8, &mut bytes)?;
            pattern::check(1, &bytes);
            meet(rank)?;
            assert_eq!(window.load::<u64>(0)?, 1);
            return Ok(0);
        }
        let key = rank.worker.recv_with(0, |_, key| WindowKey::from_bytes(key))??;
        let (window, bytes, mut failures) = (rank.worker.attach(&key)?, pattern::new(1, LEN), 0);
        loop {
            let put = rank.worker.put_signal(&window, 8, &bytes, (0, Atomic::Add(1)));
            match put.and(rank.worker.flush_all()) {
                Err(Error::Window(WindowError::Interrupted)) => failures += 1,
                other => break other?,
            }
        }
        meet(rank).map(|()| failures)
    };
    let failures = (0..20).map(|packet| {
        let cut = Fault::CutRail { host: 1, rail: 0, packet, lasting: 6 * SECOND };
        two_hosts(&[10, 10]).fault(cut).run(program).unwrap().results[1].unwrap()
    });
    assert!(failures.sum::<u32>() > 0);
}

#[test]
fn an_interrupted_put_ends_when_the_owner_has_halted_its_end_or_at_the_timeout() {
    for (busy, least) in [(0, 0), (15, 15), (100, 30)] {
        let run = two_hosts(&[10, 10]).config(unserved(timeout("30s"))).run(|rank| {
            if rank.index() == 0 {
                let window = rank.worker.window(MIB)?;
                rank.worker.send(rank.peer(1), 0, &window.key().to_bytes())?;
                meet(rank)?;
                rank.work(busy * SECOND);
                return meet(rank).map(|()| 0);
            }
            let key = rank.worker.recv_with(0, |_, key| WindowKey::from_bytes(key))??;
            let (window, bytes) = (rank.worker.attach(&key)?, vec![1; MIB]);
            let put =
                |rank: &mut Rank| rank.worker.put(&window, 0, &bytes).and(rank.worker.flush_all());
            (0..3).try_for_each(|_| put(rank))?;
            meet(rank)?;
            rank.cut_rail(1);
            let (start, outcome) = (rank.now(), put(rank));
            assert!(matches!(outcome, Err(Error::Window(WindowError::Interrupted))), "{outcome:?}");
            let waited = (rank.now() - start).as_secs();
            put(rank)?;
            meet(rank).map(|()| waited)
        });
        let waited = run.unwrap().results[1].unwrap();
        assert!((least..least + 6).contains(&waited), "{waited} s for an owner busy for {busy}");
    }
}

/// Only the put's last try gets through, and it is so late that the origin has given up by then.
#[test]
fn a_put_does_not_land_after_the_error_of_its_endpoint() {
    const STEP: Duration = Duration::from_millis(50);
    let owner = |rank: &mut Rank, len: usize| -> RankResult<Option<Duration>> {
        let (window, mut landed) = (rank.worker.window(len)?, None);
        rank.worker.send(rank.peer(1), 0, &window.key().to_bytes())?;
        meet(rank)?;
        serve(rank, STEP / 2);
        rank.cut_rail(0);
        for step in 0..160 {
            match step {
                60 | 100 => rank.restore_rail(0),
                72 => rank.cut_rail(0),
                _ => {}
            }
            rank.work(STEP);
            landed = landed.or((window.load::<u64>(0)? != 0).then(|| rank.now() - STEP));
        }
        Ok(landed)
    };
    let origin = |rank: &mut Rank, len: usize, flushes: bool| -> RankResult<Option<Duration>> {
        let key = rank.worker.recv_with(0, |_, key| WindowKey::from_bytes(key))??;
        let (window, bytes) = (rank.worker.attach(&key)?, vec![1; len]);
        meet(rank)?;
        serve(rank, STEP);
        let outcome = rank.worker.put(&window, 0, &bytes).and_then(|()| {
            if flushes {
                return rank.worker.flush_all();
            }
            // The next put is refused, and that must not be taken for the end of the first.
            assert!(rank.worker.recv(rank.peer(0), &mut []).is_err());
            rank.worker.put(&window, 0, &bytes)
        });
        Ok(matches!(outcome, Err(Error::Peer { .. })).then(|| rank.now()))
    };
    // A short put is staged, and so returns at once.
    for (len, flushes) in [(8, true), (8, false), (MIB, true)] {
        let mut late_landings = 0;
        for packet in 0..40 {
            let late = Fault::LatePacket { from: 1, to: 0, packet, by: SECOND * 19 / 10 };
            let run = two_hosts(&[100]).config(timeout("1s")).fault(late).run(|rank| {
                if rank.index() == 0 { owner(rank, len) } else { origin(rank, len, flushes) }
            });
            // A late handshake outlasts so short a timeout.
            let Ok(run) = run else { continue };
            if let [Some(Some(landed)), Some(Some(failed))] = run.results[..] {
                assert!(landed < failed, "{len} bytes landed at {landed:?}, after {failed:?}");
                late_landings += usize::from(landed > 5 * SECOND);
            }
        }
        assert_ne!(late_landings, 0, "no put of {len} bytes was late enough");
    }
}

/// Gives a rank software devices, and never strikes.
fn software(from: usize) -> Fault {
    Fault::StuckQueuePair { from, to: 1 - from, packet: u64::MAX }
}

#[test]
fn a_killed_peer_is_noticed_within_the_timeout_whichever_queue_pair_sticks() {
    let program = |rank: &mut Rank| {
        meet(rank)?;
        if rank.index() == 1 {
            serve(rank, 2 * SECOND);
            rank.die();
        }
        // More than a rail with tiny queues has room for.
        serve(rank, SECOND);
        let sent = (0..50).try_for_each(|tag| rank.worker.send(rank.peer(1), tag, &[]));
        let error = sent.and_then(|()| rank.worker.recv(rank.peer(1), &mut [])).unwrap_err();
        assert!(matches!(error, Error::Peer { cause: Loss::Unreachable(_), .. }), "{error}");
        Ok(rank.now())
    };
    let tiny = Fault::TinyRings { bytes: 256 };
    for (rails, others) in [(1, &[][..]), (1, &[software(1)]), (1, &[tiny]), (3, &[software(1)])] {
        let sim = two_hosts(&vec![100; rails]).faults(others.iter().copied());
        // The earlier packets are those of `meet`.
        for packet in 8..80 {
            let stuck = Fault::StuckQueuePair { from: 0, to: 1, packet };
            let noticed = sim.clone().fault(stuck).run(program).unwrap().results[0].unwrap();
            assert!(noticed <= 62 * SECOND + SECOND / 100, "{noticed:?} when {stuck}");
        }
    }
}

#[test]
fn a_queue_pair_that_sticks_at_any_packet_is_replaced() {
    for (from, both) in [(0, false), (1, false), (0, true), (1, true)] {
        let sim = two_hosts(&[100]).faults(both.then(|| software(1 - from)));
        let replaced = (0..40).filter(|&packet| {
            let stuck = Fault::StuckQueuePair { from, to: 1 - from, packet };
            sim.clone().fault(stuck).run(mixture).unwrap().elapsed > 10 * SECOND
        });
        assert!(replaced.count() >= 5);
    }
}

#[test]
fn a_software_device_and_a_card_connect_whatever_is_lost_or_cut() {
    let sim = two_hosts(&[100]).fault(software(0));
    for (from, packet) in (0..2).flat_map(|from| (0..12).map(move |packet| (from, packet))) {
        let lost = Fault::LostPacket { from, to: 1 - from, packet };
        let cut = Fault::CutRail { host: from, rail: 0, packet, lasting: 10 * SECOND };
        for fault in [lost, cut] {
            sim.clone().fault(fault).run(mixture).unwrap();
        }
    }
}

/// A window of long messages, as in `perftest -t tag_bw`. Rank `cutter` cuts `rails` part way.
fn stream_under_a_cut(rank: &mut Rank, cutter: usize, rails: &[usize]) -> nearwire::Result<()> {
    const LEN: usize = 500_000;
    let other = rank.peer(1 - rank.index());
    let start = |tag| match rank.index() {
        0 => rank.worker.start_send(other, tag, pattern::new(tag, LEN)),
        _ => rank.worker.start_recv((other, tag), vec![0; LEN]),
    };
    for (tag, request) in (0..).zip(Vec::from_iter((0..12).map(start))) {
        pattern::check(tag, &rank.worker.wait(request).map_err(|failure| failure.error)?.1);
        if tag == 2 && rank.index() == cutter {
            rails.iter().for_each(|&rail| rank.cut_rail(rail));
        }
    }
    Ok(())
}

fn three_slow_rails(is_software: bool, time: &str) -> Sim {
    let devices = (0..2).filter(|_| is_software).map(software);
    two_hosts(&[]).rails([Rail::mbps(16); 3]).config(timeout(time)).faults(devices)
}

#[test]
fn a_stream_goes_on_over_two_rails_when_any_one_is_cut_at_either_end() {
    for (cutter, rail) in (0..2).flat_map(|cutter| (0..3).map(move |rail| (cutter, rail))) {
        for is_software in [false, true] {
            let run = three_slow_rails(is_software, "5s").run(|rank| {
                stream_under_a_cut(rank, cutter, &[rail])?;
                meet(rank)?;
                Ok(rank.worker.stats(rank.peer(1 - rank.index()))?.rails)
            });
            for stats in run.unwrap().results[1].as_ref().unwrap() {
                let was_cut = stats.name == format!("sim{rail}:1");
                assert_eq!(stats.failures, u64::from(was_cut), "{stats:?}, cut by {cutter}");
            }
        }
    }
}

#[test]
fn a_stream_fails_at_both_ends_within_the_timeout_when_every_rail_is_cut() {
    for (cutter, is_software) in [(0, false), (1, false), (0, true), (1, true)] {
        let run = three_slow_rails(is_software, "20s").run(|rank| {
            let error = stream_under_a_cut(rank, cutter, &[0, 1, 2]).unwrap_err();
            assert!(matches!(error, Error::Peer { cause: Loss::Unreachable(_), .. }), "{error}");
            Ok(rank.now())
        });
        // The cut comes in the first second.
        assert!(run.unwrap().results.iter().all(|time| time.unwrap() < 21 * SECOND));
    }
}
