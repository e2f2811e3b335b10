//! Time and memory at the usual size and at ten times that: ranks, unexpected messages and receives.
//!
//! Then the memory of a short message that waits for its receive; `-- waiting` runs only that.

use std::{
    env, fs,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail, ensure};
use nearwire::{Job, Op};

/// A name, whether its count is of ranks, and the usual count.
const CASES: [(&str, bool, usize); 4] = [
    ("neighbours", true, 26),
    ("all-to-all", true, 26),
    ("unexpected", false, 100_000),
    ("posted", false, 100_000),
];

/// The lengths of the waiting messages, and the bytes that each may take besides.
const WAITING: ([usize; 3], usize) = ([8, 24, 200], 96);
const SENDERS: usize = 4;

fn main() -> Result<()> {
    let words = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["--bench"] => compare().and_then(|()| compare_waiting()),
        ["waiting", "--bench"] => compare_waiting(),
        ["rank", "waiting", len] => waiting(len.parse()?),
        ["rank", case, count] => rank(case, count.parse()?),
        // `cargo test --all-targets` runs benchmarks too.
        _ => Ok(()),
    }
}

fn compare() -> Result<()> {
    println!("| case | count | units | time for each | bytes for each |\n|---|---|---|---|---|");
    for (case, is_ranks, usual) in CASES {
        for count in [usual, if is_ranks { 256 } else { 10 * usual }] {
            launch(if is_ranks { count } else { 2 }, case, count)?;
        }
    }
    Ok(())
}

fn compare_waiting() -> Result<()> {
    println!("\n| waiting message | count | bytes for each | after a search | target | result |");
    println!("|---|---|---|---|---|---|");
    WAITING.0.into_iter().try_for_each(|len| launch(1 + SENDERS, "waiting", len))
}

fn launch(ranks: usize, case: &str, number: usize) -> Result<()> {
    let mut job = Command::new(env!("CARGO_BIN_EXE_nearwire"));
    job.args(["run", "-n", &ranks.to_string(), "--"]).arg(env::current_exe()?);
    ensure!(job.args(["rank", case, &number.to_string()]).status()?.success());
    Ok(())
}

/// This process's share of the pages that it has touched, without those of its program.
fn memory() -> Result<f64> {
    Ok(touched("Pss_Anon:")? + touched("Pss_Shmem:")?)
}

/// The bytes of one kind of page.
fn touched(kind: &'static str) -> Result<f64> {
    let text = fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = text.lines().find_map(|line| line.strip_prefix(kind)).context(kind)?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

/// Rank 0 holds messages with distinct tags from all the others. Only its private pages count, which
/// leaves out the rings. It looks again after a probe that misses, since a search may build an index.
fn waiting(len: usize) -> Result<()> {
    const LAST: u64 = u64::MAX;
    // Huge pages would round the growth to 2 MiB.
    rustix::thread::disable_transparent_huge_pages(true)?;
    let mut job = Job::from_env()?;
    let (world, own) = (job.world()?, job.rank());
    // Well within a sender's 3 MiB of credit, past which it would need loans.
    let each = (2 << 20) / (len + 128);
    let tags = |rank: usize| (rank * each) as u64..((rank + 1) * each) as u64;
    let mut bytes = vec![0; len];
    if own != 0 {
        exchange(&mut job, &[0])?;
        world.barrier(&mut job)?;
        let receiver = job.endpoint(0)?;
        tags(own).chain([LAST]).try_for_each(|tag| job.send(receiver, tag, &bytes))?;
        return Ok(world.barrier(&mut job)?);
    }

    let senders = Vec::from_iter(1..job.size());
    exchange(&mut job, &senders)?;
    // To reach a sender's last message, the worker must take the others out of the ring.
    let lasts = Vec::from_iter(senders.iter().map(|_| job.start_recv(LAST, vec![0; len])));
    let (count, before) = (each * senders.len(), touched("Pss_Anon:")?);
    let grown = || anyhow::Ok((touched("Pss_Anon:")? - before) / count as f64);
    world.barrier(&mut job)?;
    for last in lasts {
        let sender = job.wait(last).map_err(|it| it.error)?.0.source;
        let held = job.stats(sender)?.unexpected_bytes;
        ensure!(held >= (each * len) as u64, "only {held} bytes of a sender's are held");
    }
    let arrived = grown()?;
    ensure!(job.probe(LAST)?.is_none());
    let (searched, most) = (grown()?, len + WAITING.1);
    let result = if arrived.max(searched) <= most as f64 { "met" } else { "**missed**" };
    println!("| {len} B | {count} | {arrived:.0} | {searched:.0} | ≤ {most} | {result} |");
    senders.into_iter().flat_map(tags).try_for_each(|tag| job.recv(tag, &mut bytes).map(drop))?;
    Ok(world.barrier(&mut job)?)
}

fn rank(case: &str, count: usize) -> Result<()> {
    let mut job = Job::from_env()?;
    let (world, own, ranks) = (job.world()?, job.rank(), job.size());
    world.barrier(&mut job)?;
    let (start, before) = (Instant::now(), memory()?);
    let mut grown = 0.0;
    let mut at_peak = |job: &mut Job| {
        world.barrier(job)?;
        grown = memory()? - before;
        anyhow::Ok(world.barrier(job)?)
    };
    let (units, name) = match case {
        "neighbours" => {
            exchange(&mut job, &[(own + 1) % ranks, (own + ranks - 1) % ranks])?;
            at_peak(&mut job).map(|()| (ranks, "ranks"))?
        }
        "all-to-all" => {
            exchange(&mut job, &Vec::from_iter((1..ranks).map(|step| (own + step) % ranks)))?;
            at_peak(&mut job).map(|()| (ranks * (ranks - 1) / 2, "pairs"))?
        }
        "unexpected" | "posted" => {
            backlog(&mut job, count as u64, case == "posted", at_peak)?;
            (count, "messages")
        }
        _ => bail!("there is no case {case}"),
    };
    let mut grown = [grown];
    world.allreduce_in_place(&mut job, &mut grown, Op::Sum)?;
    if own == 0 {
        let (time, bytes): (Duration, _) =
            (start.elapsed() / units as u32, grown[0] / units as f64);
        println!("| {case} | {count} | {units} {name} | {time:.1?} | {bytes:.0} |");
    }
    Ok(())
}

fn exchange(job: &mut Job, ranks: &[usize]) -> Result<()> {
    let peers = ranks.iter().map(|&rank| job.endpoint(rank)).collect::<Result<Vec<_>, _>>()?;
    let sends = Vec::from_iter(peers.iter().map(|&peer| job.start_send(peer, 0, &[0; 8][..])));
    peers.iter().try_for_each(|&peer| job.recv((peer, 0), &mut [0; 8]).map(drop))?;
    sends.into_iter().try_for_each(|send| job.wait(send).map(drop).map_err(|it| it.error.into()))
}

/// One rank starts all its operations, and then the other matches them, last first.
fn backlog(
    job: &mut Job,
    count: u64,
    receives_first: bool,
    mut at_peak: impl FnMut(&mut Job) -> Result<()>,
) -> Result<()> {
    let (receives, peer) = (job.rank() == 0, job.endpoint(1 - job.rank())?);
    let start = |job: &mut Job, tag| match receives {
        true => job.start_recv((peer, tag), vec![0; 8]),
        false => job.start_send(peer, tag, vec![0; 8]),
    };
    let leads = receives == receives_first;
    let mut requests = Vec::from_iter((0..count).filter(|_| leads).map(|tag| start(job, tag)));
    at_peak(job)?;
    requests.extend((0..count).rev().filter(|_| !leads).map(|tag| start(job, tag)));
    requests.into_iter().try_for_each(|it| job.wait(it).map(drop).map_err(|it| it.error.into()))
}
