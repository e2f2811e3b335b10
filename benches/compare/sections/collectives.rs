//! Collectives between local ranks, against Open MPI's.

use std::path::Path;

use anyhow::{Context as _, Result};

use super::{cell, mpi::RIVALS, speed};
use crate::{
    contender::{Contender, Traffic},
    process::{Process, command},
    sampler::Sampler,
    table::{
        Goal::{self, Speed, Unset},
        Table,
    },
    tools::{self, OpenMpi},
};

const TESTS: [&str; 4] = ["bcast", "scatter", "reduce", "allreduce"];
/// Bytes, whether each call has new data, and the target.
const SIZES: [(usize, bool, Goal); 3] =
    [(8, false, Speed(1.0)), (1 << 20, false, Speed(1.3)), (1 << 20, true, Unset)];
const CROWD: usize = 8;

#[derive(Clone, Copy)]
struct Case {
    test: &'static str,
    ranks: usize,
    size: usize,
    fresh: bool,
    cpus: [usize; 2],
}

pub fn run(sampler: &mut Sampler, out: &Path) -> Result<Table> {
    let mut table =
        Table::new("Collectives", "Open MPI's best transport", &["nearwire", "Open MPI"]);
    let open_mpi = tools::open_mpi(out, "collectives", &["collectives.c"]);
    let cpus = sampler.cpus;
    let pairs = SIZES.into_iter().flat_map(|(size, fresh, goal)| {
        TESTS.map(|test| (Case { test, ranks: 2, size, fresh, cpus }, goal))
    });
    let crowded = Case { test: "allreduce", ranks: CROWD, size: 8, fresh: false, cpus };
    sampler.run_time /= 4.0;

    for (case, goal) in pairs.chain([(crowded, Speed(1.0))]) {
        let traffic = Traffic::Call(case.size);
        let kinds: &[&str] = if case.size > 8 { &["heap", "malloc"] } else { &["malloc"] };
        let mut contenders = Vec::from_iter(kinds.iter().map(|&buffers| ours(case, buffers)));
        contenders.extend(open_mpi.iter().flat_map(|mpi| RIVALS.map(|it| theirs(case, mpi, it))));
        let payload = if case.fresh { " fresh" } else { "" };
        let name =
            format!("{} {}{payload} on {} ranks", case.test, traffic.size_name(), case.ranks);
        let Some(results) = sampler.compare(&name, traffic, &contenders)? else { continue };
        for buffers in kinds {
            table.add(&format!("{name}, {buffers}"), goal, &results, |medians| {
                let (time, best) = (medians.of(buffers), medians.best("rival "));
                let other = best.map(|(name, time)| format!("{} ({name})", traffic.figure(time)));
                let figures = vec![cell(time.map(|time| traffic.figure(time))), cell(other)];
                (speed(time, best.map(|(_, time)| time)), figures)
            });
        }
    }
    Ok(table)
}

fn ours(Case { test, ranks, size, fresh, cpus: [a, b] }: Case, buffers: &'static str) -> Contender {
    Contender::timed_by(buffers, move |iterations| {
        let nearwire = env!("CARGO_BIN_EXE_nearwire");
        let flags = format!("-m {size}:{size} -i {iterations} -x {}", warmup(iterations));
        let said = Process::start(
            command(nearwire)
                .args(format!("run -n {ranks} --cpus {a},{b} --").split(' '))
                .args([nearwire, "bench", test, "--json", "--buffers", buffers])
                .args(flags.split(' '))
                .args(fresh.then_some("--check")),
        )?;
        let row: serde_json::Value = serde_json::from_str(&said.finish()?)?;
        Ok(row["avg_latency_us"].as_f64().context("no latency")? / 1e6)
    })
}

fn theirs(
    Case { test, ranks, size, fresh, cpus: [a, b] }: Case,
    open_mpi: &OpenMpi,
    (name, options, choice): (&str, &'static str, &'static str),
) -> Contender {
    let open_mpi = open_mpi.clone();
    Contender::timed_by(name, move |iterations| {
        // Open MPI yields the CPU only if it is told that ranks share one.
        let crowding = if ranks > 2 { " --mca mpi_yield_when_idle 1" } else { "" };
        let said = Process::start(
            open_mpi
                .launcher(ranks, &format!("{options}{choice}{crowding}"))
                .args(
                    format!("{a} {b} {test} {size} {iterations} {}", warmup(iterations)).split(' '),
                )
                .args(fresh.then_some("fresh")),
        )?;
        Ok(said.finish()?.trim().parse::<f64>()? / 1e6)
    })
}

fn warmup(iterations: u64) -> u64 {
    iterations / 4 + 1
}
