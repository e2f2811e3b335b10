//! Jobs of `benches/mpi`, whose ranks sleep until they are told what to time.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    process::Command,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::{
    contender::Contender,
    process::Process,
    tools::{self, OpenMpi},
};

const SOURCES: [&str; 5] =
    ["mpi/collectives.c", "mpi/main.c", "mpi/messages.c", "mpi/programs.c", "mpi/windows.c"];
const PATIENCE: Duration = Duration::from_secs(60);

pub fn build(out: &Path) -> Option<OpenMpi> {
    tools::open_mpi(out, "mpi", &SOURCES)
}

/// A run's time is the `summary` of its ranks' times.
pub fn contenders(
    jobs: &[(&str, Rc<Job>)],
    summary: fn(&[f64]) -> f64,
    order: impl Fn(u64) -> String + Copy + 'static,
) -> Vec<Contender> {
    Vec::from_iter(jobs.iter().map(|(name, job)| {
        let job = Rc::clone(job);
        Contender::timed_by(name, move |iterations| Ok(summary(&job.order(&order(iterations))?)))
    }))
}

pub fn slowest(times: &[f64]) -> f64 {
    times.iter().copied().fold(0.0, f64::max)
}

pub fn mean(times: &[f64]) -> f64 {
    times.iter().sum::<f64>() / times.len() as f64
}

pub fn finish(jobs: Vec<(&str, Rc<Job>)>) -> Result<()> {
    jobs.into_iter().filter_map(|(_, job)| Rc::into_inner(job)).try_for_each(|job| {
        drop(job.ranks);
        job.launcher.finish().map(drop)
    })
}

pub struct Job {
    ranks: Vec<UnixStream>,
    launcher: Process,
}

impl Job {
    pub fn start(launcher: &mut Command, ranks: usize, cpus: [usize; 2]) -> Result<Rc<Self>> {
        let directory = tempfile::tempdir()?;
        let socket: PathBuf = directory.path().join("orders");
        let listener = UnixListener::bind(&socket)?;
        set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE))?;
        let launcher = launcher.arg(&socket).args(cpus.map(|cpu| cpu.to_string()));
        let (words, launcher) = (format!("{launcher:?}"), Process::start(launcher)?);
        let accept = |_| {
            let (rank, _) = listener.accept().with_context(|| format!("no rank from {words}"))?;
            rank.set_read_timeout(Some(PATIENCE))?;
            Ok(rank)
        };
        Ok(Rc::new(Self { ranks: (0..ranks).map(accept).collect::<Result<_>>()?, launcher }))
    }

    /// The seconds that a step takes on each rank.
    fn order(&self, order: &str) -> Result<Vec<f64>> {
        self.ranks.iter().try_for_each(|mut rank| rank.write_all(order.as_bytes()))?;
        let answer = |rank| {
            let mut line = String::new();
            ensure!(BufReader::new(rank).read_line(&mut line)? != 0, "an MPI rank has ended early");
            Ok(line.trim().parse()?)
        };
        self.ranks.iter().map(answer).collect()
    }
}
