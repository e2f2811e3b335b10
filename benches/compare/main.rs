//! Compares nearwire with UCX, with its own forced movers, and with itself under load.
//!
//! Run `cargo bench --bench compare -- --help`.

mod chart;
mod contender;
mod hosts;
mod mpi_job;
mod placement;
#[path = "../../tests/common/port.rs"]
mod port;
mod process;
mod sampler;
mod sections;
mod table;
mod tools;
mod workloads;

use std::{env, fs};

use anyhow::{Context as _, Result, ensure};
use clap::{Parser, ValueEnum};

use crate::{sampler::Sampler, sections::Section, workloads::Workload};

/// Measures nearwire against its targets. Tables go to stdout and, with charts and raw runs, to
/// target/bench/. UCX is $UCX_PERFTEST, or else is installed there by micromamba.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench compare --")]
struct Args {
    /// The sections to run [default: all]
    sections: Vec<Section>,

    /// The two CPUs to use [default: the first two allowed]
    #[arg(long, value_delimiter = ',')]
    cpus: Vec<usize>,

    #[command(flatten)]
    method: sampler::Method,

    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    if env::args().nth(1).as_deref() == Some(workloads::COMMAND) {
        return Workload::parse_from(env::args().skip(1)).run();
    }
    // `cargo test --all-targets` runs benchmarks too, but without this flag.
    if !env::args().any(|arg| arg == "--bench") {
        return Ok(());
    }

    let args = Args::parse();
    let cpus = if args.cpus.is_empty() { nearwire::numa::allowed_cpus() } else { args.cpus };
    let cpus: [usize; 2] = *cpus.first_chunk().context("the benchmark needs two CPUs")?;
    ensure!(cpus[0] != cpus[1], "the two CPUs must differ");
    let out = tools::output_directory()?;

    let sections =
        if args.sections.is_empty() { Section::value_variants() } else { &args.sections };
    let mut found = false;
    for section in sections {
        let mut sampler = Sampler::new(&args.method, cpus);
        let table = section.run(&mut sampler, &out)?;
        if table.is_empty() {
            continue;
        }
        found = true;
        println!("{table}");
        let file = out.join(section.name());
        fs::write(file.with_extension("csv"), sampler.raw)?;
        fs::write(file.with_extension("md"), table.to_string())?;
        chart::draw(&table, &file.with_extension("svg"))?;
    }
    ensure!(found, "--only matches no row");
    eprintln!("Tables, charts and raw runs are in {}", out.display());
    Ok(())
}
