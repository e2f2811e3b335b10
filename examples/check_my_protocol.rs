//! Finds an ordering bug in a small protocol: `cargo run --features sim --example check_my_protocol`.
//!
//! Ranks pass jobs around, and a job may give rise to more. Rank 0 has to find out when all are done.
//! It asks every rank how many jobs it has sent and received, and compares the totals.
//!
//! Equal totals look like proof, but the ranks answer at different moments. A job that is counted as
//! received and not as sent hides another that is still on its way. The cure is Mattern's: ask twice,
//! and believe only totals that have not changed.

use std::cell::Cell;

use nearwire::{
    Endpoint, Envelope, Filter, Result, Worker,
    sim::{Failure, Rank, RankResult, Sim},
};

const JOB: u64 = 1;
const QUERY: u64 = 2;
const COUNTS: u64 = 3;
const STOP: u64 = 4;

/// A job of some depth gives rise to two: one of depth 0, and one that is a step less deep.
const DEPTH: u64 = 4;
const JOBS: u64 = 2 * DEPTH + 1;
/// Only a few in a thousand show the bug.
const SCHEDULES: u32 = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    OneWave,
    TwoWaves,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Counts {
    sent: u32,
    received: u32,
}

// The protocol knows nothing of the simulator: it would run on hardware as it is.

/// Starts the first job, and returns once `rule` says that all are done.
fn coordinate(worker: &mut Worker, hands: &[Endpoint], rule: Rule) -> Result<()> {
    worker.send(hands[0], Envelope::new(JOB).data(DEPTH), &[])?;
    let mut last = None;
    loop {
        for &hand in hands {
            worker.send(hand, QUERY, &[])?;
        }
        let mut total = Counts { sent: 1, received: 0 };
        for _ in hands {
            let counts = worker.recv(COUNTS, &mut [])?.data;
            total.sent += (counts >> 32) as u32;
            total.received += counts as u32;
        }
        let unchanged = last.replace(total) == Some(total);
        if total.sent == total.received && (rule == Rule::OneWave || unchanged) {
            return hands.iter().try_for_each(|&hand| worker.send(hand, STOP, &[]));
        }
    }
}

/// Does jobs and answers queries until it is told to stop.
fn serve(worker: &mut Worker, others: [Endpoint; 2], mut do_job: impl FnMut()) -> Result<()> {
    let mut counts = Counts::default();
    loop {
        let message = worker.recv(Filter::any(), &mut [])?;
        match message.tag {
            JOB => {
                counts.received += 1;
                do_job();
                if let Some(depth) = message.data.checked_sub(1) {
                    worker.send(others[0], Envelope::new(JOB).data(depth), &[])?;
                    worker.send(others[1], Envelope::new(JOB).data(0), &[])?;
                    counts.sent += 2;
                }
            }
            QUERY => {
                let both = u64::from(counts.sent) << 32 | u64::from(counts.received);
                worker.send(message.source, Envelope::new(COUNTS).data(both), &[])?;
            }
            _ => return Ok(()),
        }
    }
}

// The test: four ranks, and a counter that sees what no real rank could.

fn job(rule: Rule) -> impl Fn(&mut Rank) -> RankResult {
    let done = Cell::new(0);
    move |rank| {
        let hands = &rank.peers()[1..];
        let Some(at) = rank.index().checked_sub(1) else {
            // This closure serves many runs, and no job is done before rank 0 has begun.
            done.set(0);
            coordinate(&mut rank.worker, hands, rule)?;
            assert_eq!(done.get(), JOBS, "the work was declared over too early");
            return Ok(());
        };
        let others = [1, 2].map(|ahead| hands[(at + ahead) % hands.len()]);
        Ok(serve(&mut rank.worker, others, || done.set(done.get() + 1))?)
    }
}

fn check(rule: Rule) -> Result<(), Failure> {
    Sim::new(4).explore(SCHEDULES.into(), job(rule))
}

fn main() {
    for rule in [Rule::OneWave, Rule::TwoWaves] {
        match check(rule) {
            Ok(()) => println!("{rule:?} passes in {SCHEDULES} schedules."),
            Err(failure) => println!("{rule:?} fails: {failure}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use nearwire::sim::{Cause, strategies::schedules};
    use proptest::test_runner::{Config, TestError, TestRunner};

    use super::*;

    #[test]
    fn the_bug_hides_in_the_plain_order() {
        Sim::new(4).run(job(Rule::OneWave)).unwrap();
    }

    #[test]
    fn the_bug_is_found_shrunk_and_replayed() {
        let failure = check(Rule::OneWave).unwrap_err();
        let Cause::Panic { rank: 0, message } = failure.cause() else { panic!("{failure}") };
        assert!(message.contains("declared over too early"), "{failure}");
        assert!((1..=4).contains(&failure.faults().len()), "{failure}");

        let replay = Sim::replay(&failure.replay_line()).unwrap();
        let again = replay.run(job(Rule::OneWave)).unwrap_err();
        assert_eq!(again.to_string(), failure.to_string());
        replay.unpinned().run(job(Rule::TwoWaves)).unwrap();
    }

    #[test]
    fn proptest_finds_it_too_and_leaves_no_needless_fault() {
        let config = Config { cases: SCHEDULES, failure_persistence: None, ..Config::default() };
        let seeded = TestRunner::deterministic().new_rng();
        let run = |schedule| Sim::new(4).schedule(schedule).run(job(Rule::OneWave)).map(drop);
        let verdict = TestRunner::new_with_rng(config, seeded).run(&schedules(), |it| Ok(run(it)?));
        let Err(TestError::Fail(_, schedule)) = verdict else { panic!("{verdict:?}") };
        let needed = run(schedule).unwrap_err().faults().to_vec();
        for spared in &needed {
            let others = needed.iter().copied().filter(|fault| fault != spared);
            Sim::new(4).faults(others).run(job(Rule::OneWave)).unwrap();
        }
    }

    #[test]
    fn the_fixed_protocol_passes() {
        check(Rule::TwoWaves).unwrap();
    }
}
