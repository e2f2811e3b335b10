//! The programs that are timed. Each run yields the seconds that one message takes.

use std::{
    env, fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};

use crate::{
    hosts::{self, Hosts},
    port::free_port,
    process::Process,
    tools::Settings,
    workloads,
};

/// The most memory that a side's fresh buffers take, if a window of two fits in it.
const FRESH_MEMORY: usize = 128 << 20;
/// How long a server has before its client starts, and how long it may need at worst.
const HEAD_START: Duration = Duration::from_millis(30);
const START_LIMIT: Duration = Duration::from_secs(10);

/// What is sent.
#[derive(Clone, Copy)]
pub enum Traffic {
    PingPong(usize),
    Stream(usize),
    /// A collective.
    Call(usize),
}

impl Traffic {
    pub fn size(self) -> usize {
        let (Self::PingPong(size) | Self::Stream(size) | Self::Call(size)) = self;
        size
    }

    pub fn messages_per_iteration(self) -> f64 {
        if matches!(self, Self::PingPong(_)) { 2.0 } else { 1.0 }
    }

    pub fn test(self) -> &'static str {
        if matches!(self, Self::PingPong(_)) { "tag_lat" } else { "tag_bw" }
    }

    /// Such as "64 KiB", or "8193 B" where a rounder name would hide the difference.
    pub fn size_name(self) -> String {
        nearwire::placement::size_name(self.size())
    }

    /// A time per message, in the unit that suits this traffic.
    pub fn figure(self, seconds: f64) -> String {
        match self {
            Self::PingPong(_) | Self::Call(_) | Self::Stream(0) => {
                format!("{:.0} ns", seconds * 1e9)
            }
            Self::Stream(..=64) => format!("{:.1} M/s", 1e-6 / seconds),
            Self::Stream(size) => {
                format!("{:.0} MiB/s", size as f64 / seconds / f64::from(1 << 20))
            }
        }
    }
}

enum Program {
    /// A server and a client with the flags of `ucx_perftest`.
    Perftest { words: Vec<PathBuf>, settings: Settings, flags: String },
    /// Takes two CPUs, `args` and an iteration count, and prints the answer.
    Timer { words: Vec<PathBuf>, settings: Settings, args: String },
    /// Is running already, and takes an iteration count.
    Running(Box<dyn Fn(u64) -> Result<f64>>),
}

pub struct Contender {
    pub name: String,
    /// Whether the comparison goes on without it, if it fails.
    pub optional: bool,
    program: Program,
    hosts: Hosts,
}

impl Contender {
    fn new(name: &str, program: Program) -> Self {
        Self { name: name.into(), optional: false, program, hosts: Hosts::default() }
    }

    pub fn nearwire(
        name: &str,
        traffic: Traffic,
        buffers: &str,
        fresh: bool,
        settings: Settings,
    ) -> Self {
        let mut flags = format!("-t {} -s {} --buffers {buffers}", traffic.test(), traffic.size());
        if fresh {
            flags += " --fresh";
            if let Traffic::Stream(size) = traffic {
                flags += &format!(" -O {}", (FRESH_MEMORY / size).clamp(2, 32));
            }
        }
        Self::ours(name, flags, settings)
    }

    /// Any test of `nearwire perftest`.
    pub fn nearwire_with(name: &str, flags: &str) -> Self {
        Self::ours(name, flags.into(), &[])
    }

    fn ours(name: &str, flags: String, settings: Settings) -> Self {
        let words = vec![env!("CARGO_BIN_EXE_nearwire").into(), "perftest".into()];
        Self::new(name, Program::Perftest { words, settings, flags })
    }

    pub fn ucx(name: &str, path: &Path, traffic: Traffic, settings: Settings) -> Self {
        Self::ucx_with(
            name,
            path,
            &format!("-t {} -s {}", traffic.test(), traffic.size()),
            settings,
        )
    }

    pub fn ucx_with(name: &str, path: &Path, flags: &str, settings: Settings) -> Self {
        let program = Program::Perftest { words: vec![path.into()], settings, flags: flags.into() };
        Self::new(name, program)
    }

    /// UCX's own program, on our library.
    pub fn under_exec(name: &str, path: &Path, flags: &str) -> Self {
        let words = vec![env!("CARGO_BIN_EXE_nearwire").into(), "exec".into(), path.into()];
        let program = Program::Perftest { words, settings: &[], flags: flags.into() };
        Self::new(name, program)
    }

    pub fn timed_by(name: &str, time: impl Fn(u64) -> Result<f64> + 'static) -> Self {
        Self::new(name, Program::Running(Box::new(time)))
    }

    pub fn on(self, hosts: &Hosts) -> Self {
        Self { hosts: hosts.clone(), ..self }
    }

    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// A mode of `limits.c`. It is optional because the kernel may forbid `cma`.
    pub fn bare(name: &str, path: &Path, mode: &str, traffic: Traffic) -> Self {
        Self::timer(name, path, &format!("{mode} {}", traffic.size()), &[]).optional()
    }

    /// A program that takes two CPUs, `args` and an iteration count, and prints the answer.
    pub fn timer(name: &str, path: &Path, args: &str, settings: Settings) -> Self {
        let program = Program::Timer { words: vec![path.into()], settings, args: args.into() };
        Self::new(name, program)
    }

    /// One of this program's own [`workloads`].
    pub fn workload(args: &str) -> Result<Self> {
        let words = vec![env::current_exe()?, workloads::COMMAND.into()];
        Ok(Self::new(args, Program::Timer { words, settings: &[], args: args.into() }))
    }

    pub fn run(&self, [first, second]: [usize; 2], iterations: u64) -> Result<f64> {
        let start = |host, words: &[PathBuf], settings: Settings, args: String| {
            let mut command = self.hosts.command(host, &words[0]);
            Process::start(
                command.args(&words[1..]).args(args.split(' ')).envs(settings.iter().copied()),
            )
        };
        match &self.program {
            Program::Running(time) => time(iterations),
            Program::Timer { words, settings, args } => {
                let timer =
                    start(0, words, settings, format!("{first} {second} {args} {iterations}"))?;
                Ok(timer.finish()?.trim().parse()?)
            }
            Program::Perftest { words, settings, flags } => {
                let port = free_port().context("no port is free")?;
                let server = start(0, words, settings, format!("-p {port} -c {first}"))?;
                let ip = if self.hosts.are_two() { hosts::FIRST_IP } else { "127.0.0.1" };
                let args = format!("{ip} -p {port} -c {second} -f -v -n {iterations} {flags}");
                let client = || start(1, words, settings, args.clone())?.finish();
                // UCX can take 0.4 s to load. Loading both sides at once saves that, and leaves no
                // CPU idle for the hypervisor to move. Its client does not retry, so we do.
                let csv = match (listens_within(HEAD_START, &server, port)?, client()) {
                    (false, Err(_)) if listens_within(START_LIMIT, &server, port)? => client()?,
                    (_, result) => result?,
                };
                server.finish()?;
                overall_seconds(&csv).with_context(|| format!("no result in {csv:?}"))
            }
        }
    }
}

/// Asks the kernel, because UCX's server buffers its output and accepts only one call.
fn listens_within(time: Duration, server: &Process, port: u16) -> Result<bool> {
    let listening = format!(":{port:04X} 00000000:0000 0A");
    let start = Instant::now();
    while start.elapsed() < time {
        if fs::read_to_string(format!("/proc/{}/net/tcp", server.id()))?.contains(&listening) {
            return Ok(true);
        }
        thread::sleep(Duration::from_millis(2));
    }
    Ok(false)
}

fn overall_seconds(csv: &str) -> Option<f64> {
    let row = |line: &str| {
        line.split(',').map(|field| field.trim().parse().ok()).collect::<Option<Vec<f64>>>()
    };
    let [_, _, _, microseconds, _, _, _, rate] = csv.lines().rev().find_map(row)?[..] else {
        return None;
    };
    // Both columns are rounded; take the one with more digits.
    Some(if microseconds * 1e3 > rate { microseconds / 1e6 } else { 1.0 / rate })
}
