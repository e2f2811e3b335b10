//! One seed gives one trace, and a replay line gives that trace or an error.

use std::{process::Command, time::Duration};

use nearwire::{
    Config, Context, Mover,
    sim::{Cause, Failure, Fault, Layout, Rail, Rank, RankResult, Sim},
};

use crate::{assert_says, race};

const GOLDEN: &str = include_str!("../golden/replay-v1.txt");
const GOLDEN_RAILS: &str = include_str!("../golden/replay-v1-rails.txt");
/// The run of [`GOLDEN`], from some other build.
const GOLDEN_TWO: &str = include_str!("../golden/replay-v2.txt");

/// All ranks swap messages of each kind, with heap and private buffers.
fn busy(rank: &mut Rank) -> RankResult {
    for len in [5, 20_000, 600_000] {
        let mut requests = Vec::new();
        for peer in rank.peers() {
            let buffer = rank.worker.buffer(len)?;
            requests.push(rank.worker.start_recv(len as u64, buffer));
            drop(rank.worker.start_send(peer, len as u64, vec![1; len]));
        }
        for request in requests {
            let _ = rank.worker.wait(request);
        }
    }
    rank.worker.wait_until(Some(Duration::from_secs(1)), |_| false);
    Ok(())
}

fn traces() -> Vec<u32> {
    let hosts = Layout::default().ranks_per_host(2);
    let sims = [Sim::new(3), Sim::new(3).layout(hosts).rails([Rail::gbps(100); 2])];
    let trace =
        |seed: usize| sims[seed % 2].clone().seed(seed as u64).run(busy).unwrap().timeline.trace();
    Vec::from_iter((0..8).map(trace))
}

#[test]
fn one_seed_gives_one_trace_in_any_process() {
    const CHILD: &str = "SIMULATOR_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        // With other worker ids and addresses than the parent has.
        let _ballast = (Context::new().unwrap().worker().unwrap(), vec![1; 12_345]);
        return println!("{:?}", traces());
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["one_seed_gives_one_trace_in_any_process", "--nocapture"]).env(CHILD, "1");
    let mut ours = traces();
    assert_says(&String::from_utf8_lossy(&child.output().unwrap().stdout), &[&format!("{ours:?}")]);
    ours.dedup();
    assert_eq!(ours.len(), 8);
}

/// Has every word that a line without rails can have.
fn golden_failure() -> Failure {
    let by = Duration::from_nanos(1500);
    let config = Config::default().movers([Mover::Ring, Mover::Cma]).eager_limit(100).unwrap();
    let sim = Sim::new(3).seed(42).layout(Layout::new(2, 1, 3)).config(config);
    let sim = sim.step_limit(5000).stack_size(1 << 20).faults([
        Fault::Delay { from: 0, to: 1, frame: 2, by: Duration::MAX },
        Fault::Stall { rank: 1, step: 3, by },
        Fault::Kill { rank: 2, step: 40 },
        Fault::KillInCopy { rank: 0, chunk: 5 },
        Fault::MoverFails { rank: 1, chunk: 6 },
        Fault::MoverDenied { rank: 2, chunk: 7 },
        Fault::TinyRings { bytes: 512 },
        Fault::FewCredits { bytes: 900 },
    ]);
    sim.run(idle_then_fail).unwrap_err()
}

fn idle_then_fail(rank: &mut Rank) -> RankResult {
    (0..100).for_each(|_| rank.work(Duration::from_nanos(10)));
    Err("enough".into())
}

/// The words that describe the run.
fn scenario(line: &str) -> Vec<&str> {
    let is_scenario = |word: &&str| !word.starts_with("build=") && !word.starts_with("trace=");
    line.split(' ').skip(1).take_while(is_scenario).collect()
}

/// The line with another value for `key`, and the checksum to match.
fn with_word(line: &str, key: &str, value: &str) -> String {
    let edit = |word: &str| if word.starts_with(key) { [key, value].concat() } else { word.into() };
    let body = Vec::from_iter(line.split(" sum=").next().unwrap().split(' ').map(edit)).join(" ");
    format!("{body} sum={:08x}", crc32fast::hash(body.as_bytes()))
}

#[test]
fn both_versions_still_read_and_the_words_are_written_the_same() {
    let failure = golden_failure();
    let ours = failure.replay_line();
    assert_eq!(
        with_word(&with_word(&ours, "build=", "0123abcd"), "trace=", "48328c6c"),
        GOLDEN_TWO.trim()
    );
    let retyped = format!(" \"{}\"\r\n", GOLDEN.trim().to_uppercase().replace(' ', " \r\n  "));
    for line in [GOLDEN, &retyped, GOLDEN_TWO, &ours] {
        let again = Sim::replay(line).unwrap().run(idle_then_fail).unwrap_err();
        assert_eq!(again.to_string(), failure.to_string());
    }
}

#[test]
fn so_do_the_words_of_rails() {
    let settings =
        [("LANES", "rdma"), ("LOOPBACK", "off"), ("RDMA_TIMEOUT", "5s"), ("LOCAL_RANKS", "9")];
    let set =
        |config: Config, (name, value)| config.set(&format!("NEARWIRE_{name}"), value).unwrap();
    let (by, rails) = (Duration::from_micros(7), [Rail::gbps(200), Rail::mbps(40).on_socket(1)]);
    let sim = Sim::new(3).layout(Layout::default().ranks_per_host(2)).rails(rails);
    let sim = sim.config(settings.into_iter().fold(Config::default(), set)).faults([
        Fault::LatePacket { from: 0, to: 1, packet: 2, by },
        Fault::LostPacket { from: 1, to: 2, packet: 3 },
        Fault::CutRail { host: 1, rail: 0, packet: 4, lasting: Duration::MAX },
        Fault::SlowRail { host: 0, rail: 1, packet: 5, factor: 6 },
        Fault::LowMemlock { bytes: 65_536 },
    ]);
    let failure = sim.run(idle_then_fail).unwrap_err();
    assert_eq!(scenario(&failure.replay_line()), scenario(GOLDEN_RAILS));
    let again = Sim::replay(GOLDEN_RAILS).unwrap().run(idle_then_fail).unwrap_err();
    assert_eq!(again.to_string(), failure.to_string());
}

#[test]
fn a_line_keeps_the_service_off() {
    let sim = Sim::new(3).config(Config::default().set("NEARWIRE_SERVICE", "off").unwrap());
    let line = sim.run(idle_then_fail).unwrap_err().replay_line();
    let again = Sim::replay(&line).unwrap().run(idle_then_fail).unwrap_err();
    assert!(again.replay_line().contains(" service=off"));
}

#[test]
fn every_cut_and_every_changed_character_is_refused() {
    for line in [GOLDEN.trim(), GOLDEN_TWO.trim()] {
        for at in 0..line.len() {
            let other = if &line[at..=at] == "1" { "2" } else { "1" };
            let (start, end) = (&line[..at], &line[at + 1..]);
            for bad in [start.to_string(), [start, end].concat(), [start, other, end].concat()] {
                assert!(Sim::replay(&bad).is_err(), "{bad}");
            }
        }
    }
    assert_says(&Sim::replay(&GOLDEN.replace("/1", "/3")).unwrap_err(), &["another version"]);
    assert_says(&Sim::replay("").unwrap_err(), &["must start with `nearwire-sim/`"]);
}

#[test]
fn a_replay_of_other_code_says_so_even_if_it_passes() {
    let fails = |rank: &mut Rank| -> RankResult {
        rank.note("notes make no difference");
        if race(rank)?.is_empty() { Ok(()) } else { Err("no".into()) }
    };
    let line = Sim::new(3).seed(5).run(fails).unwrap_err().replay_line();
    let replay = Sim::replay(&line).unwrap();
    let same = replay.run(|rank| if race(rank)?.is_empty() { Ok(()) } else { Err("no".into()) });
    assert_eq!(*same.unwrap_err().cause(), Cause::Error { rank: 0, message: "no".into() });
    assert_eq!(*replay.run(race).unwrap_err().cause(), Cause::Diverged(None));
    let other = replay.run(idle_then_fail).unwrap_err();
    assert_says(&other, &["not the recorded run", "ended with: rank", "enough"]);
    replay.unpinned().run(race).unwrap();
}

#[test]
fn only_the_build_that_printed_a_line_holds_a_run_to_its_trace() {
    let cause =
        |line: &str| Sim::replay(line).unwrap().run(idle_then_fail).unwrap_err().cause().clone();
    let failure = golden_failure();
    let ours = with_word(&failure.replay_line(), "trace=", "00000000");
    assert_eq!(cause(&ours), Cause::Diverged(Some(Box::new(failure.cause().clone()))));
    for line in [with_word(&ours, "build=", "0123abcd"), with_word(GOLDEN, "trace=", "00000000")] {
        assert_eq!(cause(&line), *failure.cause());
    }
}

/// The lines were recorded with other code, so their steps, frames and chunks are other ones here.
#[test]
fn a_saved_lines_faults_strike_if_their_moments_come_and_are_otherwise_left_out() {
    let smallest_rings = with_word(GOLDEN, "rings=", "256");
    for line in [GOLDEN, GOLDEN_RAILS, GOLDEN_TWO, &smallest_rings] {
        let sim = Sim::replay(line).unwrap();
        assert_eq!(sim.run(|_| Ok(())).unwrap().results, [Some(()); 3]);
        // The faults may well stop this traffic, but nothing else may.
        if let Err(failure) = sim.run(busy) {
            let cause = failure.cause();
            assert!(matches!(cause, Cause::Deadlock | Cause::Livelock), "{failure}");
        }
    }
    let work = |rank: &mut Rank| {
        (0..100).for_each(|_| rank.work(Duration::from_nanos(10)));
        Ok(())
    };
    let run = Sim::replay(GOLDEN).unwrap().run(work).unwrap();
    assert_eq!(run.results, [Some(()), Some(()), None]);
}
