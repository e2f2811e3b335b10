//! `nearwire placement`: where ranks and memory should go, and which path they should use.

use std::{
    ops::ControlFlow,
    path::{Path, PathBuf},
    process::{self, ExitCode},
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context as _, Result, ensure};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use nearwire::{
    Config,
    numa::Placement,
    parse_size,
    placement::{Data, Experiment, Pairs, Pattern, Plan, Results, Routing},
    route::Buffers,
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::Signal,
};

use crate::{note, print, run::Signals};

#[derive(clap::Args)]
pub struct Args {
    /// The directory for the results and the report [default: placement-DATE-TIME]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Measure nothing, and write the report of an earlier run again
    #[arg(long, value_name = "DIR", conflicts_with = "Sweep")]
    from: Option<PathBuf>,
    #[command(flatten)]
    sweep: Sweep,
}

#[derive(clap::Args)]
struct Sweep {
    /// `classes` for one pair of CPUs at each distance, `all`, or a list such as 0:1,0:64
    #[arg(long, value_name = "LIST", default_value = "classes", value_parser = pairs)]
    pairs: Pairs,
    /// Of receiver, sender, interleaved and node:N [default: the first three, between NUMA nodes]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    memory: Vec<Placement>,
    /// Of ring, mapped, cma, xpmem, rdma, and auto for the route [default: all that work]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    movers: Vec<Routing>,
    /// Sizes, and ranges that double, as in 8,4k:1m [default: 8,64,512,4k:256k,1m,4m,16m]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = sizes)]
    sizes: Vec<Box<[usize]>>,
    /// hot (never touched), fresh (written and checked), or both [default: fresh,hot]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    data: Vec<Data>,
    /// stream, exchange (both ways at once) or ping-pong
    #[arg(long, default_value_t = Experiment::default().pattern)]
    pattern: Pattern,
    /// heap or malloc [default: both]
    #[arg(long)]
    buffers: Option<Buffers>,
    /// How often to measure each case; no win is called with fewer than 6
    #[arg(long, value_name = "N", default_value_t = Experiment::default().repeats)]
    repeats: usize,
    /// How long each measurement lasts, in milliseconds; it warms up for as long
    #[arg(long, value_name = "MS", default_value_t = Experiment::default().time.as_millis() as u64)]
    time: u64,
    /// How many CPUs the heat map has, besides those of the pairs; 0 leaves it out
    #[arg(long, value_name = "N", default_value_t = Experiment::default().map_cpus)]
    map_cpus: usize,
    /// Only say how long it would take
    #[arg(long)]
    dry_run: bool,
}

fn sizes(text: &str) -> Result<Box<[usize]>> {
    let (first, last) = text.split_once([':', '-']).unwrap_or((text, text));
    let (first, last) = (parse_size(first)?, parse_size(last)?);
    ensure!((1..=last).contains(&first), "sizes start from 1, and a range must rise");
    let doubling = std::iter::successors(Some(first), |size| size.checked_mul(2));
    Ok(doubling.take_while(|&size| size < last).chain([last]).collect())
}

fn pairs(text: &str) -> Result<Pairs> {
    let pair = |text: &str| {
        let (a, b) = text.split_once(':')?;
        Some([a.trim().parse().ok()?, b.trim().parse().ok()?])
    };
    Ok(match text.trim().to_lowercase().as_str() {
        "classes" => Pairs::Classes,
        "all" => Pairs::All,
        list => Pairs::List(
            Option::from_iter(list.trim_end_matches(',').split(',').map(pair))
                .context("give `classes`, `all`, or pairs of CPUs such as 0:1,0:64")?,
        ),
    })
}

pub fn main(args: Args) -> Result<ExitCode> {
    if let Some(from) = args.from {
        let results = Results::read(&from)?;
        let beside = if from.is_dir() { from } else { from.with_file_name(".") };
        let output = args.output.unwrap_or(beside);
        results.write_report(&output)?;
        return summarise(&results, &output).and(Ok(ExitCode::SUCCESS));
    }
    let output = args.output.unwrap_or_else(|| {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        format!("placement-{}", now.replace(['-', ':', 'Z'], "").replace('T', "-")).into()
    });
    let dry_run = args.sweep.dry_run;
    let plan = args.sweep.experiment(&output)?.plan()?;
    plan.skipped().iter().for_each(|why| note(format_args!("skipping {why}")));
    let estimate =
        format!("{} measurements, in about {}", plan.samples(), HumanDuration(plan.duration()));
    if dry_run {
        return print(estimate).and(Ok(ExitCode::SUCCESS));
    }
    note(format_args!("{estimate}; Ctrl-C keeps what is done, in {}", output.display()));
    let interrupt = watch_for_interrupt()?;
    summarise(&run(plan, &interrupt)?, &output)?;
    Ok(interrupt.get().copied().unwrap_or(0).into())
}

impl Sweep {
    fn experiment(self, output: &Path) -> Result<Experiment> {
        fn or<T>(given: Vec<T>, default: Vec<T>) -> Vec<T> {
            if given.is_empty() { default } else { given }
        }
        let mut experiment = Experiment::default();
        experiment.pairs = self.pairs;
        experiment.placements = self.memory;
        experiment.movers = or(self.movers, experiment.movers);
        experiment.sizes = or(self.sizes.concat(), experiment.sizes);
        experiment.data = or(self.data, experiment.data);
        experiment.pattern = self.pattern;
        experiment.buffers = self.buffers.unwrap_or(Buffers::Heap);
        experiment.malloc_too = self.buffers.is_none();
        experiment.repeats = self.repeats;
        experiment.time = Duration::from_millis(self.time);
        experiment.map_cpus = self.map_cpus;
        experiment.config = Config::from_env()?;
        experiment.output = Some(output.into());
        Ok(experiment)
    }
}

fn run(plan: Plan, interrupt: &OnceLock<u8>) -> Result<Results> {
    let total = plan.samples();
    let bar = ProgressBar::new(total as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {prefix} left  {wide_msg}")?);
    let mut round = 1;
    let results = plan.run(|progress| {
        let left = HumanDuration(progress.left);
        bar.set_prefix(format!("{left:#}"));
        bar.set_message(format!("round {}: {}", progress.sample.round, progress.sample.case));
        bar.set_position(progress.done as u64);
        // A batch job's log has no bar.
        if std::mem::replace(&mut round, progress.sample.round) != round && bar.is_hidden() {
            note(format_args!("round {round}, about {left} left"));
        }
        interrupt.get().map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
    });
    bar.finish_and_clear();
    Ok(results?)
}

/// The first signal sets the exit status, and lets the measurement end. A second does not wait.
fn watch_for_interrupt() -> Result<Arc<OnceLock<u8>>> {
    let (signals, status) = (Signals::watch()?, Arc::new(OnceLock::new()));
    let shared = Arc::clone(&status);
    thread::spawn(move || {
        loop {
            _ = poll(&mut [PollFd::new(&signals.file, PollFlags::IN)], None);
            if let Some((signal, _)) = signals.next().filter(|it| it.0 != Signal::CHILD)
                && let Err(status) = shared.set(128 + signal.as_raw() as u8)
            {
                process::exit(status.into());
            }
        }
    });
    Ok(status)
}

fn summarise(results: &Results, output: &Path) -> Result<()> {
    for findings in results.advice().chunk_by(|a, b| a.topic == b.topic) {
        print(format_args!("\n{}", findings[0].topic))?;
        findings.iter().try_for_each(|advice| print(format_args!("- {}", advice.text)))?;
    }
    print(format_args!("\nThe report is {}.", output.join("report.html").display()))
}
