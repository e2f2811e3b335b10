//! `nearwire check`: tries every lane, rail and mover between the ranks of a job.
//!
//! The first rank of each host describes it ([`host`]). Rank 0 then chooses the trials ([`plan`]) and
//! has them run ([`lead`]) by the first and last rank of each host ([`agent`], [`trial`]). Last, it
//! finds what is wrong ([`judge`]) and prints that ([`report`]).

mod agent;
mod host;
mod judge;
mod lead;
mod plan;
mod problem;
mod report;
#[cfg(test)]
mod tests;
mod trial;
mod words;

use std::{
    env,
    os::unix::process::CommandExt,
    process::{self, Command, ExitCode},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use nearwire::{Config, Job};
use rustix::process::{Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};

use crate::{note, print};

#[derive(clap::Args)]
#[command(after_help = "Start it with a launcher, and two or more ranks on each host:\n  \
                        mpirun --map-by ppr:2:node nearwire check\n\
                        With none, it starts two ranks on this machine.")]
pub struct Args {
    /// The most that it may take. Every deadline is a share of this
    #[arg(long, value_name = "SECONDS", default_value_t = 55, value_parser = clap::value_parser!(u16).range(5..))]
    time: u16,
}

/// How long a rank lets rank 0 go first with an error that all ranks have.
const HEAD_START: Duration = Duration::from_secs(2);

/// The time allowed, and the deadlines that follow from it.
#[derive(Clone, Copy)]
struct Budget {
    start: Instant,
    total: Duration,
}

impl Budget {
    /// How long a rank may take to answer, besides the time of its trial.
    fn for_answer(self) -> Duration {
        self.total / 5
    }

    /// How long the next of `rounds` may take. `None` once there is only time to wait for an answer.
    fn for_trial(self, rounds: usize) -> Option<Duration> {
        let left = (self.total * 3 / 4).checked_sub(self.start.elapsed())?;
        Some((left / rounds as u32).clamp(self.total / 50, self.total / 10))
    }
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let mut budget = Budget { start: Instant::now(), total: Duration::from_secs(args.time.into()) };
    let rank = ["PMI_RANK", "PMIX_RANK"].into_iter().find_map(|name| env::var(name).ok());
    let config = Config::from_env().and_then(|it| host::or_default(it, "NEARWIRE_LOG", "off"));
    let joined = config.and_then(|config| Ok((join(&config, budget, rank.is_some())?, config)));
    let (mut job, config) = joined.inspect_err(|_| {
        // The launcher ends this rank meanwhile, unless rank 0 is the one that is missing.
        if rank.is_some_and(|rank| rank != "0") {
            thread::sleep(HEAD_START);
        }
    })?;
    if job.size() == 1 {
        drop(job);
        let (own, time) = (env::current_exe()?, args.time.to_string());
        let mut two = Command::new(&own);
        two.args(["run", "-n", "2", "--"]).arg(own).args(["check", "--time", &time]);
        return Err(two.exec()).context("cannot start two ranks");
    }
    // A long NEARWIRE_START_TIMEOUT must leave time for the trials.
    budget.start += budget.start.elapsed().saturating_sub(budget.total / 2);
    start_watchdog(budget, job.rank());

    let teams = agent::teams(&job)?;
    let own = agent::Agent::new(&mut job, config, &teams, budget)?;
    if job.rank() != 0 {
        return own.serve(&mut job).map(|()| ExitCode::SUCCESS);
    }
    // Rank 0 has a connection to two ranks of every host. If the limit stays, the error names it.
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let mut leader = lead::Leader::new(&mut job, own, budget)?;
    let record = leader.run(&teams);
    let findings = judge::findings(&record);
    let printed = print(report::text(&record, &findings, budget.start.elapsed()));
    leader.dismiss(&teams);
    printed?;
    if !record.silent.is_empty() {
        // A launcher ends the ranks that hang only if this one does not leave in good order.
        process::exit(1);
    }
    Ok(u8::from(findings.iter().any(|it| it.problem.is_failure())).into())
}

/// The job's own worker only carries orders and answers, by any lane that works.
fn join(config: &Config, budget: Budget, has_launcher: bool) -> nearwire::Result<Job> {
    let millis = |time: Duration| format!("{}ms", time.as_millis());
    // Without `shm` every rank would count as a host, and all would use one port at once.
    let config = config.clone().set("NEARWIRE_LANES", format!("shm,{}", host::lanes(config)))?;
    let config = host::or_default(config, "NEARWIRE_START_TIMEOUT", &millis(budget.total / 2))?;
    // They end before the wait for an answer does, so that the library says why none has come.
    let timeout = millis(budget.for_answer() * 4 / 5);
    let config =
        config.set("NEARWIRE_RDMA_TIMEOUT", &timeout)?.set("NEARWIRE_TCP_TIMEOUT", "auto")?;
    Job::with_config(if has_launcher { config } else { config.one_host() })
}

/// Ends this rank if it outlasts every deadline, as when a driver hangs or rank 0 has stopped.
fn start_watchdog(budget: Budget, rank: usize) {
    let grace = HEAD_START * if rank == 0 { 1 } else { 2 };
    thread::spawn(move || {
        thread::sleep((budget.total + grace).saturating_sub(budget.start.elapsed()));
        note(format_args!(
            "error: rank {rank} is out of time, because it or the rank that leads it hangs or is \
             cut off; look at `dmesg` and the network of this host and of rank 0's"
        ));
        // `exit` would wait for the workers' peers.
        _ = kill_process(getpid(), Signal::KILL);
    });
}
