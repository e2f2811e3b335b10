//! Experiments that are set up from Rust.

use std::{collections::HashSet, ops::ControlFlow, time::Duration};

use nearwire::{
    Config, Mover,
    placement::{Case, Data, Experiment, Gauge, Pairs, Pattern, Results, Routing},
    route::Buffers,
};

use crate::two_cpus;

fn brief(cpus: [usize; 2]) -> Experiment {
    let mut experiment = Experiment::default();
    experiment.pairs = Pairs::List(vec![cpus]);
    experiment.movers =
        vec![Routing::Forced(Mover::Ring), Routing::Forced(Mover::Mapped), Routing::Auto];
    (experiment.sizes, experiment.malloc_too) = (vec![100_001, 1], false);
    (experiment.repeats, experiment.time, experiment.map_cpus) = (1, Duration::ZERO, 0);
    experiment
}

fn run(experiment: &Experiment) -> Results {
    experiment.plan().unwrap().run(|_| ControlFlow::Continue(())).unwrap()
}

#[test]
fn each_forced_mover_carries_each_pattern_and_size() {
    let Some(cpus) = two_cpus() else { return };
    for (pattern, buffers) in [
        (Pattern::Stream, Buffers::Heap),
        (Pattern::Exchange, Buffers::Malloc),
        (Pattern::PingPong, Buffers::Heap),
    ] {
        let mut experiment = brief(cpus);
        (experiment.pattern, experiment.buffers) = (pattern, buffers);
        (experiment.movers, experiment.data) = (Routing::all(), vec![Data::Fresh]);
        let (skipped, results) = (experiment.plan().unwrap().skipped().to_vec(), run(&experiment));
        assert_eq!(skipped.iter().any(|why| why.starts_with("mapped")), buffers == Buffers::Malloc);
        assert_eq!(results.samples().len(), 2 * (Routing::all().len() - skipped.len()));
        for sample in results.samples() {
            assert!(sample.nanoseconds > Some(0.0), "{sample:?}");
            match sample.case.mover {
                Routing::Forced(mover) => assert_eq!(sample.carried_by, Some(mover)),
                _ => assert!(sample.forecast.is_some()),
            }
        }
    }
}

#[test]
fn each_round_has_every_case_once_in_a_new_order_and_the_files_keep_up() {
    let Some(cpus) = two_cpus() else { return };
    let directory = tempfile::tempdir().unwrap();
    let mut experiment = brief(cpus);
    (experiment.repeats, experiment.output) = (2, Some(directory.path().into()));
    let plan = experiment.plan().unwrap();
    assert_eq!(plan.samples(), 24);
    let results = plan.run(|progress| {
        let stored = Results::read(directory.path()).unwrap();
        assert_eq!(stored.samples().len(), progress.done);
        assert_eq!(stored.samples().last(), Some(progress.sample));
        assert_eq!(progress.left.is_zero(), progress.done == 24);
        ControlFlow::Continue(())
    });
    let cases = Vec::from_iter(results.unwrap().samples().iter().map(|sample| sample.case));
    let (first, second) = cases.split_at(12);
    assert_ne!(first, second);
    let [first, second] = [first, second].map(HashSet::<_>::from_iter);
    assert!(first.len() == 12 && first == second);
    let groups = cases.chunk_by(|a, b| (a.size, a.data) == (b.size, b.data));
    assert!(groups.map(<[_]>::len).all(|len| len % 3 == 0), "rivals run together: {cases:?}");
}

#[test]
fn a_failure_on_either_side_is_reported_with_its_cause() {
    let Some([a, b]) = two_cpus() else { return };
    let mut unmapped = Case::new([a, b], 64 << 10);
    (unmapped.mover, unmapped.buffers) = (Routing::Forced(Mover::Mapped), Buffers::Malloc);
    let mut gauge = Gauge::new(Config::default());
    for (case, cause) in [
        (Case::new([99_999, b], 64 << 10), "CPU 99999"),
        (Case::new([a, 99_999], 64 << 10), "CPU 99999"),
        (Case::new([a, b], 0), "from 1 to 1g"),
        (unmapped, "fell back to the ring"),
    ] {
        let error = gauge.measure(case, Duration::ZERO).unwrap_err().to_string();
        assert!(error.contains(cause), "{case}: {error}");
    }
}
