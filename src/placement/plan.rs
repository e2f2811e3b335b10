//! Runs an experiment's cases in rounds, so that a drifting machine favours none of them.

use std::{
    collections::HashMap,
    ops::ControlFlow,
    time::{Duration, Instant},
};

use super::{
    Case, Experiment, Gauge, Results, Routing, Sample,
    files::Files,
    setup::{Machine, Setup, every_pair},
};
use crate::{Error, Mover, Result, numa::Topology, route::Forecast};

const MOST_SAMPLES: usize = 1_000_000;
/// Thousands of round trips fit in this, and a heat map has many cells.
const MAP_TIME: Duration = Duration::from_millis(2);

/// An experiment that is ready to run on this machine.
#[derive(Debug)]
pub struct Plan {
    experiment: Experiment,
    topology: Topology,
    results: Results,
    /// The cases of a group are compared with each other, so they run one after another.
    groups: Vec<Vec<(Case, Duration)>>,
}

/// Where a run stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The newest, which is in the files already.
    pub sample: &'a Sample,
    /// The measurements that are done or given up.
    pub done: usize,
    /// An estimate, from the pace so far.
    pub left: Duration,
}

impl Plan {
    pub(super) fn new(experiment: Experiment, topology: Topology, setup: Setup) -> Result<Self> {
        let mut room = MOST_SAMPLES / setup.repeats;
        let mut group = |cases: &mut dyn Iterator<Item = Case>, time| -> Result<_> {
            let group = Vec::from_iter(cases.take(room + 1).map(|case| (case, time)));
            room = room.checked_sub(group.len()).ok_or_else(|| {
                let cure = "choose fewer pairs, sizes, movers or repeats, or a smaller heat map";
                Error::Setting(format!("that is over a million measurements; {cure}"))
            })?;
            Ok(group)
        };
        let mut groups = Vec::new();
        for &data in &setup.data {
            for &size in &setup.sizes {
                groups.push(group(&mut setup.rivals(data, size), experiment.time)?);
            }
        }
        let swept = rustc_hash::FxHashSet::from_iter(groups.iter().flatten().map(|it| it.0));
        let mut cells = every_pair(&setup.map).map(Case::latency).filter(|it| !swept.contains(it));
        groups.push(group(&mut cells, experiment.time.min(MAP_TIME))?);
        drop(cells);
        let results = Results::new(Machine::of(&topology), setup);
        Ok(Self { experiment, topology, results, groups })
    }

    /// How many measurements there are.
    pub fn samples(&self) -> usize {
        self.groups.iter().map(Vec::len).sum::<usize>() * self.experiment.repeats
    }

    /// A first estimate of the whole run. Long messages on slow movers take longer.
    pub fn duration(&self) -> Duration {
        // Connecting takes about a millisecond, and so does each MiB of the buffers.
        let set_up = |case: &Case| Duration::from_millis(2 + (case.size >> 20) as u64);
        let round = self.groups.iter().flatten().map(|(case, time)| *time * 2 + set_up(case));
        round.sum::<Duration>() * self.experiment.repeats as u32
    }

    /// Each mover that is left out, and why.
    pub fn skipped(&self) -> &[String] {
        &self.results.setup.skipped
    }

    /// Measures each case once a round, in a new order each time. `observe` is called after each
    /// measurement, and may end the run early.
    ///
    /// If there is an output directory, each sample is in its CSV and JSON at once, and the report is
    /// written after each round and at the end.
    ///
    /// # Errors
    /// If the files cannot be written, or if the ring or the route fails. Another mover's failure is
    /// only recorded, and that mover then leaves out that size and longer ones for that pair.
    pub fn run(mut self, observe: impl FnMut(Progress) -> ControlFlow<()>) -> Result<Results> {
        let output = self.experiment.output.clone();
        let files = output.as_deref().map(|it| Files::create(it, &self.results)).transpose()?;
        let ran = self.rounds(files, observe);
        let reported = output.map_or(Ok(()), |output| self.results.write_report(&output));
        ran.and(reported).and(Ok(self.results))
    }

    fn rounds(
        &mut self,
        mut files: Option<Files>,
        mut observe: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut gauge = Gauge::new(self.experiment.config.clone());
        let (mut order, mut fails_from) = (fastrand::Rng::with_seed(1), HashMap::new());
        let (start, total, expected) = (Instant::now(), self.samples(), self.duration());
        let (mut done, mut forecasts) = (0, HashMap::new());
        for round in 1..=self.experiment.repeats {
            order.shuffle(&mut self.groups);
            self.groups.iter_mut().for_each(|group| order.shuffle(group));
            for &(case, time) in self.groups.iter().flatten() {
                done += 1;
                if fails_from.get(&(case.cpus, case.mover)).is_some_and(|&size| case.size >= size) {
                    continue;
                }
                let is_essential =
                    matches!(case.mover, Routing::Auto | Routing::Forced(Mover::Ring));
                let (reading, error) = match gauge.measure(case, time) {
                    Ok(reading) => (Some(reading), None),
                    Err(error) if is_essential => return Err(error),
                    Err(error) => {
                        fails_from.insert((case.cpus, case.mover), case.size);
                        (None, Some(error.to_string()))
                    }
                };
                let forecast = *forecasts.entry(case).or_insert_with(|| self.forecast(case));
                // Short numbers are read back exactly.
                let nanoseconds = reading.map(|it| (it.nanoseconds * 100.0).ceil() / 100.0);
                let carried_by = reading.map(|it| it.carried_by);
                let sample = &Sample { round, case, nanoseconds, carried_by, forecast, error };
                files.as_mut().map_or(Ok(()), |files| files.append(sample))?;
                self.results.add(sample.clone());
                // The first estimate counts for a tenth of a run, so early samples do not swing it.
                let pace =
                    (start.elapsed() + expected / 10).div_f64(done as f64 + total as f64 / 10.0);
                let left = pace.mul_f64((total - done) as f64);
                if observe(Progress { sample, done, left }).is_break() {
                    return Ok(());
                }
            }
            if let Some(output) = &self.experiment.output {
                self.results.write_report(output)?;
            }
        }
        Ok(())
    }

    fn forecast(&self, case: Case) -> Option<Mover> {
        let config = &self.experiment.config;
        if case.mover != Routing::Auto {
            return None;
        }
        let [sender, receiver] = case.cpus.map(|cpu| self.topology.place_of(&[cpu]));
        let forecast = Forecast::new(config, &self.topology, receiver, Some(sender)).ok()?;
        Some(forecast.choice(case.size, case.buffers).mover)
    }
}
