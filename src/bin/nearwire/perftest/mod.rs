//! `nearwire perftest`: the roles, timing method and output of UCX's `ucx_perftest`.

mod active;
mod agenda;
mod batch;
mod bootstrap;
mod flags;
mod foreign;
mod fresh;
#[cfg(feature = "cuda")]
mod gpu;
mod in_place;
mod launch;
mod layout;
mod loops;
pub mod memory;
mod meter;
mod one_sided;
mod pair;
mod params;
pub mod pattern;
mod put_lists;
mod report;
mod reused;
mod scattered;
mod stream;
mod style;
mod threads;

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use nearwire::{Config, Context, numa};

pub use self::{
    agenda::params,
    meter::Row,
    pair::Pair,
    params::{Buffers, Role},
};
use self::{
    flags::TestFlags,
    fresh::Spot,
    loops::Flow,
    memory::Memory,
    params::{Call, Params},
    report::Report,
};

const EXAMPLE: &str = "\
Example:
  nearwire perftest -c 0 &
  nearwire perftest 127.0.0.1 -c 1 -t tag_bw -s 64k -n 100000";

#[derive(clap::Args)]
#[command(args_override_self = true, after_help = EXAMPLE)]
pub struct Args {
    /// The server to call. Without it, be the server
    host: Option<String>,

    /// TCP port for set-up. With 0, a server takes a free one and prints it
    #[arg(short, default_value_t = 13337)]
    port: u16,

    /// Set up over IPv6
    #[arg(short = '6')]
    ipv6: bool,

    /// Run on these CPUs, separated by commas
    #[arg(short, value_delimiter = ',')]
    cpus: Vec<usize>,

    /// One process that talks to itself
    #[arg(short, conflicts_with = "host")]
    loopback: bool,

    /// Run each line of FILE: a name, then test flags that override the command line's
    ///
    /// Several files run every combination of their lines, the first file outermost. `#` starts a
    /// comment. Limits: 32 files of 1 MiB, 2048 bytes in a line, 4096 tests in all. The client sends
    /// its tests to the server, which needs no files.
    #[arg(short, value_name = "FILE")]
    batches: Vec<PathBuf>,

    /// Only 0: start the server and the client by hand, not as MPI ranks
    #[arg(short = 'P', hide = true, value_parser = no_mpi)]
    _mpi: Option<bool>,

    /// Flip one byte that this side sends, to show that --fresh notices
    #[arg(long, hide = true, value_name = "MESSAGE:OFFSET")]
    corrupt: Option<Spot>,

    #[command(flatten, next_help_heading = "Test (the client sends these to the server)")]
    test: TestFlags,

    #[command(flatten, next_help_heading = "Output")]
    report: Report,
}

fn no_mpi(text: &str) -> Result<bool, &'static str> {
    (text == "0").then_some(false).ok_or("there is no MPI launch; start a server and a client")
}

pub fn main(args: &Args) -> Result<()> {
    // A worker places its memory by where its thread runs, so pinning comes first.
    if !args.cpus.is_empty() {
        numa::pin(&args.cpus)?;
    }
    let config = Config::from_env()?;
    let config = if args.loopback { config.one_host() } else { config };
    let context = Context::with_config(config.clone())?;
    let worker = context.worker()?;
    let ours = worker.address();

    let (role, (tests, refused), theirs) = if args.loopback {
        (Role::Loopback, agenda::of(args)?, ours)
    } else if let Some(host) = &args.host {
        let agenda = agenda::of(args)?;
        let flags: Vec<_> = agenda.0.iter().map(|test| &*test.words).collect();
        let theirs = bootstrap::request(host, args, &flags, &ours)?;
        (Role::Client, agenda, theirs)
    } else {
        let (tests, theirs) = bootstrap::serve(args, &config, &ours)?;
        (Role::Server, (tests, 0), theirs)
    };

    let mut pair = Pair::new(context, worker, &theirs, role)?;
    if role != Role::Server {
        // With batch files, only the command line's test is the same for every row.
        let params = args.test.values.test.as_ref().map(|_| &tests[0]);
        args.report.header(params, role, &args.batches)?;
    }
    for mut test in tests {
        test.corrupt = args.corrupt;
        match run(&mut pair, &test, args) {
            failed @ Err(_) if !test.names.is_empty() => failed.context(test.names.join("/"))?,
            result => result?,
        }
    }
    ensure!(refused == 0, "{refused} of the batch's tests could not run here");
    Ok(())
}

fn run(pair: &mut Pair, params: &Params, args: &Args) -> Result<()> {
    let (names, report) = (&params.names, &args.report);
    let prints_results = pair.role != Role::Server;
    if prints_results {
        report.announce(names)?;
    } else {
        report.header(Some(params), pair.role, &[])?;
    }

    let interim = |thread, row: &Row| {
        if prints_results { report.interim(names, thread, row) } else { Ok(()) }
    };
    let rows = if params.threads > 1 {
        threads::run(pair, params, &args.cpus, interim)?
    } else {
        vec![pair.run(params, || {}, &mut |row| interim(0, row))?]
    };
    if prints_results { report.last(names, &rows) } else { Ok(()) }
}
