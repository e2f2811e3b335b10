//! A full node: what MPI all-to-alls cost in time, memory and descriptors, under `nearwire exec` and over UCX.

use std::{collections::HashMap, fmt::Write, path::Path, time::Duration};

use anyhow::{Context as _, Result};
use itertools::Itertools;

use super::mpi::UCX;
use crate::{
    process::Process,
    sampler::Sampler,
    table::{Goal, Table},
    tools::{self, OpenMpi},
};

const MIB: f64 = (1 << 20) as f64;
const MOST_MEMORY: f64 = 4.0 * MIB;
const TIME_LIMIT: Duration = Duration::from_secs(900);
/// The ranks, the calls of each size, the longest size, and the runs of each side. The buffers grow with the square of
/// the ranks.
const JOBS: [(usize, usize, usize, usize); 3] =
    [(64, 100, 64 << 10, 5), (256, 20, 64 << 10, 1), (512, 2, 4 << 10, 1)];
/// Open MPI yields only if it knows that its ranks share cores. Neither side needs its other transports.
const OPTIONS: &str = "--mca mpi_yield_when_idle 1";
const LIMITED: [&str; 4] = ["sh", "-c", "ulimit -n 1024 && exec \"$@\"", "-"];

type Figures = HashMap<String, f64>;

pub fn run(sampler: &mut Sampler, out: &Path) -> Result<Table> {
    let mut table = Table::new("A full node", "UCX's time, or to the limit", &["nearwire", "UCX"]);
    let Some(open_mpi) = tools::open_mpi(out, "alltoall", &["alltoall.c"]) else {
        return Ok(table);
    };
    for job @ (ranks, rounds, longest, runs) in JOBS {
        if !sampler.includes(&format!("{ranks} ranks")) {
            continue;
        }
        let mut sides = [Vec::new(), Vec::new()];
        for (_, side) in (0..runs).cartesian_product([0, 1]) {
            let figures = measure(&open_mpi, job, side == 0)?;
            for (name, value) in figures.iter().sorted_by_key(|it| it.0) {
                writeln!(
                    sampler.raw,
                    "{ranks} ranks {name},{},{rounds},{value},,,,kept",
                    ["nearwire", "UCX"][side]
                )?;
            }
            sides[side].push(figures);
        }
        let both = |name: &str| sides.each_ref().map(|runs| median(runs, name));
        let mut add = |name: &str, goal, speed, figures: [String; 2]| {
            table.add_unplaced(&format!("{ranks} ranks, {name}"), goal, speed, figures.into());
        };
        for (size, name) in [(8, "8 B"), (4 << 10, "4 KiB"), (64 << 10, "64 KiB")] {
            let goal = if ranks == 64 && size > 8 { Goal::Time(1.0) } else { Goal::Unset };
            for (figure, calls, goal) in [("time", rounds, goal), ("first", 1, Goal::Unset)] {
                if size <= longest {
                    let times = both(&format!("{figure}{size}"));
                    let figures = times.map(|time| format!("{time:.2} s"));
                    add(
                        &format!("the first {calls} of {name}"),
                        goal,
                        times[1] / times[0],
                        figures,
                    );
                }
            }
        }
        let goal = if ranks <= 256 { Goal::Within } else { Goal::Unset };
        for (figure, name, goal) in [
            ("memory", "memory a rank, of 4 MiB", goal),
            ("rested", "the same 3 s later", Goal::Unset),
            ("tables", "page tables a rank", Goal::Unset),
        ] {
            let bytes = both(figure);
            let limit = if figure == "memory" { MOST_MEMORY } else { bytes[1] };
            add(name, goal, limit / bytes[0], bytes.map(|it| format!("{:.2} MiB", it / MIB)));
        }
        let ([own, _], all) = (both("own"), both("descriptors"));
        let each = (all[0] - own) / (ranks - 1) as f64;
        add("descriptors, of one a peer", Goal::Within, 1.0 / each, all.map(|it| it.to_string()));
    }
    Ok(table)
}

fn measure(
    open_mpi: &OpenMpi,
    (ranks, rounds, longest, _): (usize, usize, usize, usize),
    is_ours: bool,
) -> Result<Figures> {
    let (options, wrapper) = match is_ours {
        true => ("--mca btl self".into(), &[env!("CARGO_BIN_EXE_nearwire"), "exec"][..]),
        false => (format!("{UCX}sm,self"), &[][..]),
    };
    let (options, wrapper) = (format!("{OPTIONS} {options}"), [&LIMITED, wrapper].concat());
    let mut launcher = open_mpi.launcher(ranks, &options, &wrapper);
    let job = Process::start(launcher.args([rounds, longest].map(|it| it.to_string())))?;
    let figure = |line: &str| {
        let (name, value) = line.split_once(' ')?;
        Some((name.into(), value.parse().ok()?))
    };
    let printed = job.finish_within(TIME_LIMIT)?;
    printed
        .lines()
        .map(figure)
        .collect::<Option<_>>()
        .with_context(|| format!("cannot read {printed:?}"))
}

fn median(runs: &[Figures], name: &str) -> f64 {
    let values = runs.iter().filter_map(|figures| figures.get(name).copied());
    values.sorted_by(f64::total_cmp).nth(runs.len() / 2).unwrap_or(f64::NAN)
}
