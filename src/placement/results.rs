//! The samples of an experiment.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::{
    Case,
    setup::{Machine, Setup},
};
use crate::Mover;

/// One measurement: a row of the CSV.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sample {
    /// Which repeat it is, from 1 up.
    pub round: usize,
    /// What was measured.
    #[serde(flatten)]
    pub case: Case,
    /// The time for each message, unless there was an error.
    pub nanoseconds: Option<f64>,
    /// The mover of most of the bytes.
    pub carried_by: Option<Mover>,
    /// The mover that the route started with, if none was forced.
    pub forecast: Option<Mover>,
    /// Why there is no time.
    pub error: Option<String>,
}

/// What an experiment has measured, which may be only part of what it planned.
#[derive(Clone, Debug, PartialEq)]
pub struct Results {
    pub(super) machine: Machine,
    pub(super) setup: Setup,
    samples: Vec<Sample>,
    /// Where each case's samples are, by round.
    index: HashMap<Case, BTreeMap<usize, usize>>,
}

impl Results {
    pub(super) fn new(machine: Machine, setup: Setup) -> Self {
        Self { machine, setup, samples: Vec::new(), index: HashMap::new() }
    }

    pub(super) fn add(&mut self, sample: Sample) {
        self.index.entry(sample.case).or_default().insert(sample.round, self.samples.len());
        self.samples.push(sample);
    }

    /// In the order in which they were taken.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    pub(super) fn samples_of(&self, case: Case) -> impl Iterator<Item = &Sample> {
        self.index.get(&case).into_iter().flat_map(BTreeMap::values).map(|&at| &self.samples[at])
    }

    pub(super) fn time_in(&self, round: usize, case: Case) -> Option<f64> {
        self.samples[*self.index.get(&case)?.get(&round)?].nanoseconds
    }

    /// The mover that carried `case` in most rounds.
    pub(super) fn carrier(&self, case: Case) -> Option<Mover> {
        let rounds =
            |mover| self.samples_of(case).filter(|it| it.carried_by == Some(mover)).count();
        self.samples_of(case).filter_map(|it| it.carried_by).max_by_key(|&mover| rounds(mover))
    }
}
