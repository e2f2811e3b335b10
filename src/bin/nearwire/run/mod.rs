//! `nearwire run`: starts the ranks of a job on this machine, and serves them PMI-1.

mod binding;
mod descendants;
mod server;
mod supervisor;
mod system;

use std::{
    env,
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitCode, ExitStatus, Stdio},
};

use anyhow::{Result, bail};
pub use binding::CpuList;
use binding::MapBy;
use nearwire::numa::{Topology, allowed_cpus};
use supervisor::Supervisor;
pub use system::Signals;

use crate::note;

const MOST_RANKS: i64 = 4096;
const MOST_NAMED: usize = 4;
/// Variables that start so would make a rank take an outer launcher for its own.
const OUTER: [&str; 4] = ["PMI_", "PMIX_", "OMPI_COMM_WORLD_", "HYDI_"];

#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks, which may exceed that of the cores
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MOST_RANKS))]
    ranks: u16,
    /// Bind the ranks to such parts of the machine in turn [default: core, or none if cores are too few]
    #[arg(long, value_name = "PART", ignore_case = true)]
    map_by: Option<MapBy>,
    /// Bind the ranks to these CPUs in turn, such as 0,2,8-11
    #[arg(long, value_name = "LIST", conflicts_with = "map_by")]
    cpus: Option<CpuList>,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// What one rank did wrong.
pub struct Failure {
    rank: usize,
    what: String,
    /// For the launcher to exit with.
    status: u8,
    killed: bool,
}

impl Failure {
    fn new(rank: usize, what: impl Into<String>) -> Self {
        Self { rank, what: what.into(), status: 1, killed: false }
    }

    fn of(rank: usize, status: ExitStatus) -> Self {
        let (what, code) = match (status.code(), status.signal()) {
            (Some(code), _) => (format!("exited with status {code}"), code),
            (_, signal) => (format!("was ended by {status}"), 128 + signal.unwrap_or(0)),
        };
        Self { rank, what, status: code as u8, killed: status.code().is_none() }
    }
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let size = usize::from(args.ranks);
    let masks = match &args.cpus {
        Some(list) => list.masks(&allowed_cpus())?,
        None => binding::masks(&Topology::discover()?, &allowed_cpus(), args.map_by, size),
    };
    let mut masks = masks.iter().cycle();
    let mut supervisor = Supervisor::new(size)?;
    for rank in 0..size {
        let cpus = masks.next().map_or(&[][..], Vec::as_slice);
        if let Err(error) = supervisor.start(command(args, rank), cpus) {
            supervisor.terminate();
            supervisor.wait()?;
            let cure = match error.raw_os_error() {
                Some(libc::EMFILE) => "; raise `ulimit -n` above the number of ranks",
                Some(libc::EAGAIN) => "; raise `ulimit -u`",
                _ => "",
            };
            bail!("cannot start {:?} as rank {rank}: {error}{cure}", args.command[0]);
        }
    }
    supervisor.wait()?;
    for Failure { rank, what, .. } in supervisor.failures.iter().take(MOST_NAMED) {
        note(format_args!("rank {rank} {what}"));
    }
    if let Some(more @ 1..) = supervisor.failures.len().checked_sub(MOST_NAMED) {
        note(format_args!("and {more} more failed"));
    }
    let failed = supervisor.failures.first().map(|failure| failure.status);
    let interrupted = supervisor.interrupted.map(|signal| 128 + signal.as_raw() as u8);
    Ok(failed.or(interrupted).unwrap_or(0).into())
}

fn command(args: &Args, rank: usize) -> Command {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    for (name, _) in env::vars_os() {
        if OUTER.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            command.env_remove(name);
        }
    }
    let (own, size) = (rank.to_string(), args.ranks.to_string());
    command.envs([("PMI_RANK", &own), ("PMI_SIZE", &size)]);
    command.envs([("MPI_LOCALRANKID", &own), ("MPI_LOCALNRANKS", &size)]);
    if rank != 0 {
        command.stdin(Stdio::null());
    }
    command
}
