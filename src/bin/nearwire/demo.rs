//! `nearwire demo`: a tour of message sizes between this process and a second one.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use nearwire::{Config, Context, Mover, numa};

use crate::{
    perftest::{Pair, Role, Row, params},
    print,
};

const SIZES: [usize; 9] =
    [8, 256, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 8 << 20, 64 << 20];

/// Each figure comes from the last of some doubling rounds that take this long together.
const TIME_PER_FIGURE: Duration = Duration::from_millis(60);

#[derive(clap::Args)]
pub struct Args {
    /// Be the second process, which swaps addresses with the first over stdin and stdout
    #[arg(long, hide = true)]
    partner: bool,
}

pub fn main(args: &Args) -> Result<()> {
    if args.partner {
        let mut pair = meet(Role::Client, io::stdin().lock(), io::stdout())?;
        return SIZES.iter().try_for_each(|&size| measure(&mut pair, size).map(drop));
    }

    // Started before this process is pinned, so that it inherits every CPU.
    let mut partner = Command::new(env::current_exe()?)
        .args(["demo", "--partner"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start a second process")?;
    let result = lead(&mut partner);
    if result.is_err() {
        _ = partner.kill();
    }
    let status = partner.wait()?;
    result?;
    ensure!(status.success(), "the second process failed ({status})");
    Ok(())
}

/// The first process receives, because only a receiver knows which movers it chose.
fn lead(partner: &mut Child) -> Result<()> {
    let (input, output) =
        partner.stdout.as_mut().zip(partner.stdin.as_mut()).context("no pipes")?;
    print(match numa::allowed_cpus()[..] {
        [first, second, ..] => format!("Two processes, on CPUs {first} and {second}."),
        _ => "Two processes that share one CPU, so expect poor figures.".into(),
    })?;
    let mut pair = meet(Role::Server, BufReader::new(input), output)?;
    print("Payloads are reused; `nearwire perftest --fresh` rewrites and checks them.\n")?;
    print("               one way      library buffers        ordinary memory")?;
    print("      size     latency      MiB/s  mover           MiB/s  mover")?;
    SIZES.iter().try_for_each(|&size| print(measure(&mut pair, size)?))
}

fn meet(role: Role, mut input: impl BufRead, mut output: impl Write) -> Result<Pair> {
    if let [first, second, ..] = numa::allowed_cpus()[..] {
        numa::pin(&[if role == Role::Server { first } else { second }])?;
    }
    let context = Context::with_config(Config::from_env()?.one_host())?;
    let worker = context.worker()?;
    let mut address = String::new();
    writeln!(output, "{}", worker.address())
        .and_then(|()| input.read_line(&mut address))
        .ok()
        .filter(|&read| read > 0)
        .context("the other process left during set-up")?;
    Pair::new(context, worker, &address.trim().parse()?, role)
}

/// One line of the table.
fn measure(pair: &mut Pair, size: usize) -> Result<String> {
    let latency = sample(pair, &format!("-t tag_lat -s {size}"))?.0.overall.latency;
    let size_name = nearwire::placement::size_name(size);
    let mut line = format!("{size_name:>10} {latency:8.2} us");
    for buffers in ["heap", "malloc"] {
        let (row, mover) = sample(pair, &format!("-t tag_bw -s {size} --buffers {buffers}"))?;
        line += &format!(" {:10.0}  {mover:10}", row.overall.bandwidth);
    }
    Ok(line.trim_end().into())
}

/// Runs one test, and names what carried most of its bytes.
fn sample(pair: &mut Pair, flags: &str) -> Result<(Row, &'static str)> {
    let before = pair.worker.stats(pair.peer)?;
    let row = pair.prepare(&params(flags)?)?.warm_up(u64::MAX, TIME_PER_FIGURE)?;
    let after = pair.worker.stats(pair.peer)?;
    let moved = |&it: &Mover| (it.name(), after.moved(it).bytes - before.moved(it).bytes);
    let eager = [("eager", after.eager.bytes - before.eager.bytes)];
    let busiest = eager.into_iter().chain(Mover::ALL.iter().map(moved)).max_by_key(|it| it.1);
    Ok((row, busiest.map_or("", |(name, _)| name)))
}
