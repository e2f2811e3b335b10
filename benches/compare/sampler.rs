//! The method: interleave short runs, keep those during which the CPUs stayed put, and take
//! medians within one placement.

use std::{
    collections::BTreeMap,
    fmt::Write,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::value_parser;

use crate::{
    contender::{Contender, Traffic},
    placement::{self, Placement},
};

/// A row is given up after this many times the runs that it needs.
const PATIENCE: usize = 5;
/// How long a row waits for `--placement`, in all.
const PLACEMENT_WAIT: Duration = Duration::from_secs(60);
/// A run that lasts less than this share of its aim only calibrates the next.
const SHORTEST_RUN: f64 = 0.4;
const MIN_ITERATIONS: u64 = 8;

const CSV_HEADER: &str =
    "row,contender,iterations,ns_per_message,probe_ns_before,probe_ns_after,placement,verdict\n";

#[derive(clap::Args)]
pub struct Method {
    /// Run only rows whose name contains this; may be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,

    /// Runs of each contender in one placement
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    repeats: u16,

    /// Milliseconds that a run measures; those of `cliffs` take half, of `mpi` an eighth,
    /// and of `collectives` a twentieth
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..=10_000))]
    millis: u32,

    /// Wait for this placement, up to a minute a row [default: whichever has enough runs first]
    #[arg(long)]
    placement: Option<Placement>,
}

/// One row's result in one placement.
pub struct Medians {
    pub placement: Placement,
    /// Seconds per message, by contender.
    seconds: BTreeMap<String, f64>,
}

impl Medians {
    pub fn of(&self, contender: &str) -> Option<f64> {
        self.seconds.get(contender).copied()
    }

    /// The fastest contender whose name starts with `prefix`, and the rest of its name.
    pub fn best(&self, prefix: &str) -> Option<(&str, f64)> {
        let group = self
            .seconds
            .iter()
            .filter_map(|(name, &time)| Some((name.strip_prefix(prefix)?, time)));
        group.min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

/// A contender's runs so far.
struct Entry<'a> {
    contender: &'a Contender,
    kept: BTreeMap<Placement, Vec<f64>>,
    /// The latest seconds per message, which sets the next run's iterations.
    pace: BTreeMap<Placement, f64>,
}

impl Entry<'_> {
    fn count(&self, placement: Placement) -> usize {
        self.kept.get(&placement).map_or(0, Vec::len)
    }

    fn median(&self, placement: Placement) -> f64 {
        let mut times = self.kept[&placement].clone();
        times.sort_by(f64::total_cmp);
        times[(times.len() - 1) / 2].midpoint(times[times.len() / 2])
    }
}

pub struct Sampler<'a> {
    method: &'a Method,
    pub cpus: [usize; 2],
    /// The measured seconds that a run aims at.
    pub run_time: f64,
    /// Every run so far, as CSV.
    pub raw: String,
}

impl<'a> Sampler<'a> {
    pub fn new(method: &'a Method, cpus: [usize; 2]) -> Self {
        Self { method, cpus, run_time: f64::from(method.millis) / 1e3, raw: CSV_HEADER.into() }
    }

    /// The placements in which every contender has enough runs. `None` if the row is filtered out.
    pub fn compare(
        &mut self,
        row: &str,
        traffic: Traffic,
        contenders: &[Contender],
    ) -> Result<Option<Vec<Medians>>> {
        let Method { repeats, placement: wanted, .. } = self.method;
        if !self.includes(row) {
            return Ok(None);
        }
        let repeats = usize::from(*repeats);
        let new_entry =
            |contender| Entry { contender, kept: BTreeMap::new(), pace: BTreeMap::new() };
        let mut entries: Vec<_> = contenders.iter().map(new_entry).collect();
        let (start, mut waited, mut runs) = (Instant::now(), Duration::ZERO, 0);
        let mut probe = placement::probe(self.cpus)?;

        while runs < PATIENCE * (repeats + 1) * entries.len() && waited < PLACEMENT_WAIT {
            let placement = Placement::of(probe);
            if wanted.is_some_and(|wanted| wanted != placement) {
                let pause = Duration::from_millis(100);
                thread::sleep(pause);
                waited += pause;
                probe = placement::probe(self.cpus)?;
                continue;
            }
            // Whoever has the fewest runs here goes next, which interleaves them.
            let next = (0..entries.len())
                .min_by_key(|&index| entries[index].count(placement))
                .unwrap_or(0);
            runs += 1;
            match self.run(row, traffic, &mut entries[next], probe) {
                Ok(after) => probe = after,
                Err(error) if entries[next].contender.optional => {
                    eprintln!("skipping {}: {error:#}", entries.remove(next).contender.name);
                }
                Err(error) => return Err(error),
            }
            if entries.iter().all(|entry| entry.count(placement) >= repeats) {
                break;
            }
        }
        eprintln!("{row}: {runs} runs in {:.1?}", start.elapsed());

        let placements = [Placement::Core, Placement::Near, Placement::Far].into_iter();
        let complete =
            placements.filter(|&at| entries.iter().all(|entry| entry.count(at) >= repeats));
        let medians = |placement| Medians {
            placement,
            seconds: entries
                .iter()
                .map(|entry| (entry.contender.name.clone(), entry.median(placement)))
                .collect(),
        };
        Ok(Some(complete.map(medians).collect()))
    }

    /// One run of something that no placement changes. `None` if the row is filtered out.
    pub fn once(&self, row: &str, contender: &Contender, iterations: u64) -> Result<Option<f64>> {
        self.includes(row).then(|| contender.run(self.cpus, iterations)).transpose()
    }

    pub fn includes(&self, row: &str) -> bool {
        let only = &self.method.only;
        only.is_empty() || only.iter().any(|text| row.contains(text))
    }

    /// Runs and records one contender, and returns the probe that follows it.
    fn run(&mut self, row: &str, traffic: Traffic, entry: &mut Entry, before: f64) -> Result<f64> {
        let placement = Placement::of(before);
        // The first guess is slow, since a run that is too short wastes less than one too long.
        let known = entry.pace.get(&placement).or(entry.pace.values().next());
        let least = if matches!(traffic, Traffic::Call(_)) { 200e-6 } else { 250e-9 };
        let pace = known.copied().unwrap_or(least + traffic.size() as f64 / 6e9);
        let messages = traffic.messages_per_iteration();
        let iterations = ((self.run_time / pace / messages) as u64).max(MIN_ITERATIONS);

        let seconds = entry.contender.run(self.cpus, iterations)?;
        let after = placement::probe(self.cpus)?;
        entry.pace.insert(placement, seconds);
        let verdict = if Placement::of(after) != placement {
            "moved"
        } else if seconds * messages * (iterations as f64) < SHORTEST_RUN * self.run_time {
            "short"
        } else {
            entry.kept.entry(placement).or_default().push(seconds);
            "kept"
        };
        let (name, nanoseconds) = (&entry.contender.name, seconds * 1e9);
        writeln!(
            self.raw,
            "{row},{name},{iterations},{nanoseconds:.2},{before:.0},{after:.0},{placement},{verdict}"
        )?;
        Ok(after)
    }
}
