//! Open MPI over the libfabric provider, against Open MPI over its other transports.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::{cell, speed};
use crate::{
    contender::{
        Contender,
        Traffic::{self, PingPong, Stream},
    },
    process::Process,
    sampler::{Medians, Sampler},
    table::{
        Goal::{Speed, Time},
        Table,
    },
    tools::{self, OpenMpi},
};

const SIZES: [usize; 8] = [8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 512 << 10, 4 << 20];
/// The sweeps that one run of the wavefront times, however long they take.
const SWEEPS: u64 = 50;
const PATIENCE: Duration = Duration::from_secs(30);

const OURS: &str = "--mca pml cm --mca mtl ofi --mca btl self -x FI_PROVIDER=nearwire";
/// Without the last two, Open MPI takes UCX only on a machine with an HCA.
const UCX: &str =
    "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=";
const OB1: &str = "--mca pml ob1 --mca btl self,sm --mca smsc ";
pub const RIVALS: [(&str, &str, &str); 4] = [
    ("rival UCX", UCX, "sm,self"),
    ("rival UCX posix", UCX, "posix,self"),
    ("rival sm", OB1, "cma"),
    ("rival sm, no CMA", OB1, "^cma"),
];

pub fn run(sampler: &mut Sampler, out: &Path) -> Result<Table> {
    let columns = &["nearwire", "the best other", "UCX's default"];
    let mut table = Table::new("Open MPI over nearwire", "its best other transport", columns);
    let provider = Path::new(env!("CARGO_BIN_EXE_nearwire")).with_file_name("libfabric");
    ensure!(provider.join("libnearwire-fi.so").exists(), "run `make library` first");
    let Some(open_mpi) = tools::open_mpi(out, "mpi") else { return Ok(table) };
    // These runs start no program, so they can be short.
    sampler.run_time /= 8.0;

    for (fresh, payload) in [(false, "reused"), (true, "fresh")] {
        let start = |options: &str| Job::start(&open_mpi, options, &provider, sampler.cpus);
        let mut jobs = vec![("nearwire", start(OURS)?)];
        for (name, options, choice) in RIVALS {
            jobs.push((name, start(&format!("{options}{choice}"))?));
        }
        let mut gains = Vec::new();
        for traffic in SIZES.map(PingPong).into_iter().chain(SIZES.map(Stream)) {
            let contenders = Vec::from_iter(jobs.iter().map(|(name, job)| {
                let job = Rc::clone(job);
                Contender::timed_by(name, move |iterations| job.time(traffic, fresh, iterations))
            }));
            let is_stream = matches!(traffic, Stream(_));
            let (test, goal) = if is_stream { ("bw", Speed(0.9)) } else { ("lat", Time(1.15)) };
            let name = format!("MPI {test} {} {payload}", traffic.size_name());
            let Some(results) = sampler.compare(&name, traffic, &contenders)? else { continue };
            table.add(&name, goal, &results, |medians| figures(medians, traffic));
            let medians = results.first().filter(|_| is_stream);
            gains.extend(medians.and_then(|it| speed(it.of("nearwire"), it.of("rival UCX"))));
        }
        if gains.len() == SIZES.len() {
            let mean = gains.iter().product::<f64>().powf(1.0 / gains.len() as f64);
            let name = format!("MPI bw {payload}, geometric mean over UCX's default");
            table.add_unplaced(&name, Speed(1.3), mean, Vec::new());
        }
        if !fresh {
            wavefront(sampler, &mut table, &jobs)?;
        }
        jobs.into_iter().filter_map(|(_, job)| Rc::into_inner(job)).try_for_each(Job::finish)?;
    }
    Ok(table)
}

/// Its figures are the time for one row of the grid, which takes one message.
fn wavefront(sampler: &mut Sampler, table: &mut Table, jobs: &[(&str, Rc<Job>)]) -> Result<()> {
    let (name, traffic) = ("MPI wavefront, against UCX's best", Stream(0));
    let jobs = jobs.iter().filter(|(name, _)| !name.starts_with("rival sm"));
    let contenders = Vec::from_iter(jobs.map(|(name, job)| {
        let job = Rc::clone(job);
        Contender::timed_by(name, move |_| job.order(&format!("wavefront 8 0 {SWEEPS}\n")))
    }));
    if let Some(results) = sampler.compare(name, traffic, &contenders)? {
        table.add(name, Time(2.0), &results, |medians| figures(medians, traffic));
    }
    Ok(())
}

fn figures(medians: &Medians, traffic: Traffic) -> (Option<f64>, Vec<String>) {
    let one = |name| cell(medians.of(name).map(|time| traffic.figure(time)));
    let best = medians.best("rival ");
    let other = best.map(|(name, time)| format!("{} ({name})", traffic.figure(time)));
    let figures = vec![one("nearwire"), cell(other), one("rival UCX")];
    (speed(medians.of("nearwire"), best.map(|(_, time)| time)), figures)
}

/// Two ranks of `benches/mpi.c`, which sleep until they are told what to time.
struct Job {
    ranks: Vec<UnixStream>,
    launcher: Process,
}

impl Job {
    fn start(
        open_mpi: &OpenMpi,
        options: &str,
        provider: &Path,
        cpus: [usize; 2],
    ) -> Result<Rc<Self>> {
        let directory = tempfile::tempdir()?;
        let socket: PathBuf = directory.path().join("orders");
        let listener = UnixListener::bind(&socket)?;
        set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE))?;
        let launcher = Process::start(
            open_mpi
                .launcher(2, options)
                .arg(&socket)
                .args(cpus.map(|cpu| cpu.to_string()))
                .env("FI_PROVIDER_PATH", provider),
        )?;
        let accept = |_| {
            let (rank, _) = listener.accept().with_context(|| format!("no rank with {options}"))?;
            rank.set_read_timeout(Some(PATIENCE))?;
            Ok(rank)
        };
        Ok(Rc::new(Self { ranks: (0..2).map(accept).collect::<Result<_>>()?, launcher }))
    }

    fn time(&self, traffic: Traffic, fresh: bool, iterations: u64) -> Result<f64> {
        let (test, size) = (traffic.test(), traffic.size());
        self.order(&format!("{test} {size} {} {iterations}\n", u8::from(fresh)))
    }

    /// The seconds that a message takes, for the slower rank.
    fn order(&self, order: &str) -> Result<f64> {
        self.ranks.iter().try_for_each(|mut rank| rank.write_all(order.as_bytes()))?;
        self.ranks.iter().try_fold(0.0, |slowest: f64, rank| {
            let mut line = String::new();
            ensure!(BufReader::new(rank).read_line(&mut line)? != 0, "an MPI rank has ended early");
            Ok(slowest.max(line.trim().parse()?))
        })
    }

    fn finish(self) -> Result<()> {
        drop(self.ranks);
        self.launcher.finish().map(drop)
    }
}
