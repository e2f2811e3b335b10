//! The `nearwire` command.

mod bench;
mod calibrate;
mod check;
mod demo;
mod exec;
mod info;
mod libraries;
mod perftest;
mod placement;
mod route;
mod run;

use std::{
    fmt,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context as _;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

const EXAMPLES: &str = "\
Examples:
  nearwire demo
  mpirun -n 4 nearwire exec ./app
  srun --mpi=pmix -N 64 --ntasks-per-node 2 nearwire check
  nearwire run -n 4 -- nearwire bench allreduce -m 4:64k
  nearwire perftest -l -t tag_bw -s 64k -n 10000
  nearwire route --cpus 0,1 --size 128k
  nearwire placement --sizes 4k:1m -o results
  source <(nearwire completions bash)";

/// Messages between the processes of an HPC job.
#[derive(Parser)]
#[command(name = "nearwire", version, after_help = format!("{EXAMPLES}\n\nEnvironment:\n{}", nearwire::Config::help()))]
enum Command {
    /// Show latency, bandwidth and the mover chosen, between two processes
    Demo(demo::Args),
    /// Run a program that was built for UCX or libfabric, such as an MPI rank, on nearwire
    Exec(exec::Args),
    /// Measure latency or bandwidth, as ucx_perftest does
    Perftest(Box<perftest::Args>),
    /// Show the topology, the rails and the movers, and how to get those that are missing
    Info,
    /// Try every lane, rail and mover between a job's ranks, and name what is wrong and its cure
    Check(check::Args),
    /// Show the route between two CPUs and its reasons, for this machine or another
    Route(route::Args),
    /// Measure each mover between each class of core pair, and write a profile
    Calibrate(calibrate::Args),
    /// Measure where ranks and memory should go and which path is fastest, and write a report
    Placement(placement::Args),
    /// Start the ranks of a job on this machine
    Run(run::Args),
    /// Measure a job's latency, bandwidth or collectives, as the OSU benchmarks do
    Bench(bench::Args),
    /// Print a script with which a shell completes these commands
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        // Every failure exits 1, where clap would exit 2.
        Err(usage) => return u8::from(usage.print().is_err() || usage.use_stderr()).into(),
    };
    dispatch(command).unwrap_or_else(|error| {
        note(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Check(args) => return check::main(&args),
        Command::Exec(args) => return exec::main(&args),
        Command::Run(args) => return run::main(&args),
        Command::Placement(args) => return placement::main(args),
        Command::Demo(args) => demo::main(&args)?,
        Command::Perftest(args) => perftest::main(&args)?,
        Command::Bench(args) => bench::main(&args)?,
        Command::Completions { shell } => completions(shell)?,
        Command::Info => info::main()?,
        Command::Route(args) => route::main(&args)?,
        Command::Calibrate(args) => calibrate::main(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn completions(shell: Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "nearwire", &mut script);
    print(String::from_utf8(script)?)
}

/// Prints a line on stdout. `println!` would panic on a closed pipe.
fn print(line: impl fmt::Display) -> anyhow::Result<()> {
    writeln!(io::stdout(), "{line}").context("cannot write to stdout")
}

/// Prints a line on stderr, in one write, since two processes often share it.
fn note(line: impl fmt::Display) {
    _ = io::stderr().write_all(format!("nearwire: {line}\n").as_bytes());
}
