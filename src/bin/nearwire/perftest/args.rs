//! The command line.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::{Parser, value_parser};

use super::{
    fresh::Spot,
    memory,
    params::{Buffers, Params, Plan, Test},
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
    pub host: Option<String>,

    /// TCP port for set-up. With 0, a server takes a free one and prints it
    #[arg(short, default_value_t = 13337)]
    pub port: u16,

    /// Set up over IPv6
    #[arg(short = '6')]
    pub ipv6: bool,

    /// Run on these CPUs, separated by commas
    #[arg(short, value_delimiter = ',')]
    pub cpus: Vec<usize>,

    /// One process that talks to itself
    #[arg(short, conflicts_with = "host")]
    pub loopback: bool,

    /// Run each line of FILE: a name, then test flags that override the command line's
    ///
    /// Several files run every combination of their lines, the first file outermost. `#` starts a
    /// comment. Limits: 32 files of 1 MiB, 2048 bytes in a line, 4096 tests in all. The client sends
    /// its tests to the server, which needs no files.
    #[arg(short, value_name = "FILE")]
    pub batches: Vec<PathBuf>,

    /// Flip one byte that this side sends, to show that --fresh notices
    #[arg(long, hide = true, value_name = "MESSAGE:OFFSET")]
    pub corrupt: Option<Spot>,

    #[command(flatten, next_help_heading = "Test (the client sends these to the server)")]
    pub test: TestArgs,

    #[command(flatten, next_help_heading = "Output")]
    pub report: Report,
}

// The server parses the client's flags with this too, so both apply the same checks.
#[derive(Parser)]
#[command(no_binary_name = true)]
pub struct TestArgs {
    /// The test to run
    #[arg(short, ignore_case = true)]
    test: Option<Test>,

    /// Bytes in a message, such as 4088, 64k or 1m
    #[arg(short, default_value = "8", value_parser = nearwire::parse_size)]
    size: usize,

    /// Iterations to measure
    #[arg(short = 'n', default_value_t = 1_000_000)]
    iterations: u64,

    /// Iterations of warm-up, which also ends after 100 ms
    #[arg(short, default_value_t = 10_000, value_name = "ITERATIONS")]
    warm_up: u64,

    /// Operations in flight [default: 1 for tag_lat, 32 for tag_bw]
    #[arg(short = 'O', value_parser = value_parser!(u32).range(1..=1 << 20))]
    window: Option<u32>,

    /// Where the buffers come from
    #[arg(long, default_value = "heap", ignore_case = true)]
    buffers: Buffers,

    /// Write a new pattern into every message, and check every byte on arrival
    #[arg(long)]
    fresh: bool,
}

impl TestArgs {
    /// Fills in the defaults, if a test has been chosen.
    pub fn params(&self) -> Option<Params> {
        let Self { size, buffers, fresh, .. } = *self;
        let test = self.test?;
        let window = self.window.map_or(test.default_window(), |window| window as usize);
        Some(Params { test, size, window, buffers, fresh })
    }

    /// Refuses a test that cannot run.
    pub fn plan(&self) -> Result<Plan> {
        let Self { iterations, warm_up, .. } = *self;
        let params = self.params().context("choose a test: -t tag_lat or -t tag_bw")?;
        ensure!(iterations > 0, "-n must be at least 1");
        memory::check_room(&params)?;
        Ok(Plan { params, iterations, warm_up })
    }

    /// The flags that parse to these again.
    pub fn flags(&self) -> String {
        let Self { test, size, iterations, warm_up, window, buffers, fresh } = *self;
        let test = test.map(|test| format!("-t {} ", name(&test))).unwrap_or_default();
        let window = window.map(|window| format!(" -O {window}")).unwrap_or_default();
        let (buffers, fresh) = (name(&buffers), if fresh { " --fresh" } else { "" });
        format!("{test}-s {size} -n {iterations} -w {warm_up}{window} --buffers {buffers}{fresh}")
    }
}

impl Plan {
    /// The flags from which [`TestArgs::plan`] makes this plan again.
    pub fn flags(&self) -> String {
        let Self { params: Params { test, size, window, buffers, fresh }, iterations, warm_up } =
            *self;
        let (test, window) = (Some(test), Some(window as u32));
        TestArgs { test, size, iterations, warm_up, window, buffers, fresh }.flags()
    }
}

fn name(value: &impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}
