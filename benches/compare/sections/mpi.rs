//! Open MPI under `nearwire exec`, against Open MPI over its other transports.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{cell, speed};
use crate::{
    contender::Traffic::{self, PingPong, Stream},
    mpi_job::{self, Job, contenders, slowest},
    sampler::{Medians, Sampler},
    table::{Goal::Speed, Table},
};

const SIZES: [usize; 10] =
    [8, 64, 200, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 512 << 10, 4 << 20, 64 << 20];
/// Each row's name, its test, the iterations of a run, and the contenders to beat.
const PROGRAMS: [(&str, &str, u64, &str); 9] = [
    ("wavefront, a row", "wavefront", 20, "rival "),
    ("halo exchange, a step", "halo", 2000, "rival "),
    ("probing server, a question", "server", 200_000, "rival "),
    ("strided 32 MiB", "strided", 16, "rival "),
    ("runahead, a turn", "runahead", 100_000, "rival "),
    ("flood, a message", "flood", 500_000, "rival "),
    ("put and flush 8 B", "put", 50_000, "rival UCX"),
    ("get and flush 8 B", "get", 50_000, "rival UCX"),
    ("fetch-and-add and flush", "fadd", 50_000, "rival UCX"),
];

const PROVIDER: &str =
    "--mca pml cm --mca mtl ofi --mca btl self,ofi --mca osc ^ucx -x FI_PROVIDER=nearwire";
/// Without the last two, Open MPI takes UCX only on a machine with an HCA.
pub const UCX: &str =
    "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=";
const OB1: &str = "--mca pml ob1 --mca btl self,sm --mca smsc ";
pub const RIVALS: [(&str, &str, &str); 4] = [
    ("rival UCX", UCX, "sm,self"),
    ("rival UCX posix", UCX, "posix,self"),
    ("rival sm", OB1, "cma"),
    ("rival sm, no CMA", OB1, "^cma"),
];

pub fn run(sampler: &mut Sampler, out: &Path) -> Result<Table> {
    let columns = &["nearwire", "the best other", "UCX's default", "our provider"];
    let mut table = Table::new("Open MPI over nearwire", "its best other transport", columns);
    let command = env!("CARGO_BIN_EXE_nearwire");
    let provider = Path::new(command).with_file_name("libfabric");
    ensure!(provider.join("libnearwire-fi.so").exists(), "run `make library` first");
    let Some(open_mpi) = mpi_job::build(out) else { return Ok(table) };
    // These runs start no program, so they can be short.
    sampler.run_time /= 8.0;

    let cpus = sampler.cpus;
    let start = |options: &str, wrapper| {
        Job::start(
            open_mpi.launcher(2, options, wrapper).env("FI_PROVIDER_PATH", &provider),
            2,
            cpus,
        )
    };
    let exec = [command, "exec"];
    let mut gains = Vec::new();
    for (fresh, payload) in [(false, "reused"), (true, "fresh")] {
        let mut jobs = vec![("nearwire", start("", &exec)?), ("provider", start(PROVIDER, &[])?)];
        for (name, options, choice) in RIVALS {
            jobs.push((name, start(&format!("{options}{choice}"), &[])?));
        }
        for traffic in SIZES.map(PingPong).into_iter().chain(SIZES.map(Stream)) {
            let order = move |iterations| {
                format!("{} {} {} {iterations}\n", traffic.test(), traffic.size(), u8::from(fresh))
            };
            let test = if matches!(traffic, Stream(_)) { "bw" } else { "lat" };
            let goal = Speed(if matches!(traffic, Stream(200..=4096)) { 1.3 } else { 0.95 });
            let name = format!("MPI {test} {} {payload}", traffic.size_name());
            let Some(results) =
                sampler.compare(&name, traffic, &contenders(&jobs, slowest, order))?
            else {
                continue;
            };
            table.add(&name, goal, &results, |medians| figures(medians, traffic, "rival "));
            gains.extend(
                results.first().and_then(|it| speed(it.of("nearwire"), it.of("rival UCX"))),
            );
        }
        for (name, test, iterations, rivals) in PROGRAMS.into_iter().filter(|_| !fresh) {
            let (name, order) =
                (format!("MPI {name}"), move |_| format!("{test} 8 0 {iterations}\n"));
            if let Some(results) =
                sampler.compare(&name, Stream(0), &contenders(&jobs, slowest, order))?
            {
                table.add(&name, Speed(1.0), &results, |medians| {
                    figures(medians, Stream(0), rivals)
                });
            }
        }
        mpi_job::finish(jobs)?;
    }
    if gains.len() == 4 * SIZES.len() {
        let mean = gains.iter().product::<f64>().powf(1.0 / gains.len() as f64);
        table.add_unplaced("MPI geometric mean, over UCX's default", Speed(1.4), mean, Vec::new());
    }
    Ok(table)
}

/// The ratio is to the best contender whose name starts with `rivals`.
fn figures(medians: &Medians, traffic: Traffic, rivals: &str) -> (Option<f64>, Vec<String>) {
    let one = |name| cell(medians.of(name).map(|time| traffic.figure(time)));
    let other =
        medians.best("rival ").map(|(name, time)| format!("{} ({name})", traffic.figure(time)));
    let figures = vec![one("nearwire"), cell(other), one("rival UCX"), one("provider")];
    (speed(medians.of("nearwire"), medians.best(rivals).map(|(_, time)| time)), figures)
}
