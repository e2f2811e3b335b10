//! An MPI program's collectives under `nearwire exec`, against Open MPI's own and UCC's.

use std::path::Path;

use anyhow::Result;

use super::{
    cell,
    mpi::{RIVALS, UCX},
    speed,
};
use crate::{
    contender::Traffic,
    mpi_job::{self, Job, contenders, mean},
    sampler::Sampler,
    table::{
        Goal::{Speed, Unset},
        Table,
    },
};

const TESTS: [&str; 9] = [
    "bcast",
    "scatter",
    "gather",
    "allgather",
    "alltoall",
    "alltoallv",
    "reduce",
    "allreduce",
    "reduce_scatter",
];
/// The ranks, the lengths of one rank's block, and the target.
const JOBS: [(usize, &[usize], f64); 3] = [
    (2, &[8, 512, 4 << 10, 16 << 10, 128 << 10, 1 << 20, 16 << 20], 0.95),
    (8, &[8, 4 << 10, 64 << 10, 1 << 20], 1.0),
    (32, &[8, 4 << 10, 64 << 10], 1.0),
];
const UCC: &str = "sm,self --mca coll_ucc_enable 1 --mca coll_ucc_priority 100";

pub fn run(sampler: &mut Sampler, out: &Path) -> Result<Table> {
    let columns = &["nearwire", "the best other", "UCX's default"];
    let mut table =
        Table::new("An MPI program's collectives", "the best of Open MPI and UCC", columns);
    let Some(open_mpi) = mpi_job::build(out) else { return Ok(table) };
    // These runs start no program, and only a part of each is timed.
    sampler.run_time /= 20.0;
    let exec = [env!("CARGO_BIN_EXE_nearwire"), "exec"];

    for (ranks, sizes, goal) in JOBS {
        let sized = TESTS.into_iter().flat_map(|test| sizes.iter().map(move |&size| (test, size)));
        let communicators = [("dup", 8), ("dup_use", 8)].into_iter().filter(|_| ranks == 2);
        let rows =
            [("barrier", 0)].into_iter().chain(sized).chain(communicators).map(|(test, size)| {
                (format!("{test} {} on {ranks} ranks", Traffic::Call(size).size_name()), test, size)
            });
        let (all, mut rows) = (rows.clone().count(), Vec::from_iter(rows));
        rows.retain(|(name, ..)| sampler.includes(name));
        if rows.is_empty() {
            continue;
        }
        // Open MPI yields the CPU only if it is told that ranks share one.
        let crowding = if ranks > 2 { " --mca mpi_yield_when_idle 1" } else { "" };
        let cpus = sampler.cpus;
        let start = |options: String, wrapper| {
            Job::start(&mut open_mpi.launcher(ranks, &(options + crowding), wrapper), ranks, cpus)
        };
        let mut jobs = vec![("nearwire", start(String::new(), &exec)?)];
        for (name, options, choice) in RIVALS.into_iter().chain([("rival UCC", UCX, UCC)]) {
            jobs.push((name, start(format!("{options}{choice}"), &[])?));
        }

        let mut gains = Vec::new();
        for &(ref name, test, size) in &rows {
            let (traffic, order) =
                (Traffic::Call(size), move |iterations| format!("{test} {size} 1 {iterations}\n"));
            let Some(results) = sampler.compare(name, traffic, &contenders(&jobs, mean, order))?
            else {
                continue;
            };
            let gain = |it: &crate::sampler::Medians| {
                speed(it.of("nearwire"), it.best("rival ").map(|best| best.1))
            };
            table.add(
                name,
                if test.starts_with("dup") { Unset } else { Speed(goal) },
                &results,
                |medians| {
                    let one = |name| cell(medians.of(name).map(|time| traffic.figure(time)));
                    let best = medians
                        .best("rival ")
                        .map(|(name, time)| format!("{} ({name})", traffic.figure(time)));
                    (gain(medians), vec![one("nearwire"), cell(best), one("rival UCX")])
                },
            );
            gains.extend(results.first().filter(|_| !test.starts_with("dup")).and_then(gain));
        }
        if rows.len() == all {
            let mean = mean(&Vec::from_iter(gains.iter().map(|gain| gain.ln()))).exp();
            let goal = Speed(if ranks == 2 { 1.4 } else { goal });
            table.add_unplaced(&format!("geometric mean on {ranks} ranks"), goal, mean, Vec::new());
        }
        mpi_job::finish(jobs)?;
    }
    Ok(table)
}
