//! Watches the ranks, passes signals on, and ends the job when one fails.

use std::{
    collections::HashMap,
    os::{
        fd::{AsFd, AsRawFd},
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::{Command, ExitStatus},
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    process::{Pid, Signal, WaitOptions, kill_process, wait},
};

use super::{
    Failure, descendants,
    server::Server,
    system::{self, Signals},
};

/// From the first failure to SIGTERM. A rank that only noticed a failure may exit before the rank
/// that caused it has printed why.
const REPORT_GRACE: Duration = Duration::from_millis(250);
/// From SIGTERM, or a signal that was passed on, to SIGKILL.
const TERM_GRACE: Duration = Duration::from_secs(3);
/// How long to wait for killed processes. One in a hung system call, or setuid, may stay.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a job that is ending is looked at.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Failing(Instant),
    Terminating(Instant),
    Killing(Instant),
}

pub struct Supervisor {
    signals: Signals,
    /// Children that are no part of the job.
    inherited: Vec<Pid>,
    server: Server,
    running: HashMap<Pid, usize>,
    phase: Phase,
    /// Of ranks that failed before they were told to end. `wait` puts the likeliest cause first.
    pub failures: Vec<Failure>,
    pub interrupted: Option<Signal>,
}

impl Supervisor {
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self {
            signals: Signals::watch()?,
            inherited: descendants::adopt()?,
            server: Server::new(size),
            running: HashMap::new(),
            phase: Phase::Running,
            failures: Vec::new(),
            interrupted: None,
        })
    }

    /// Starts the next rank.
    pub fn start(&mut self, mut command: Command, cpus: &[usize]) -> std::io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        command.env("PMI_FD", theirs.as_raw_fd().to_string());
        let child = system::spawn(command, theirs.as_fd(), cpus, &self.signals)?;
        self.running.insert(Pid::from_child(&child), self.running.len());
        self.server.add(ours);
        Ok(())
    }

    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
        self.phase = Phase::Terminating(Instant::now());
    }

    /// Returns when all ranks have ended, and after a failure all that they started too.
    pub fn wait(&mut self) -> Result<()> {
        while !self.running.is_empty()
            || (self.phase != Phase::Running && !descendants::members(&self.inherited).is_empty())
        {
            for rank in self.poll()? {
                let served = self.server.serve(rank);
                self.note(served);
            }
            match self.phase {
                Phase::Failing(since) if since.elapsed() > REPORT_GRACE => self.terminate(),
                Phase::Terminating(since) if since.elapsed() > TERM_GRACE => {
                    self.phase = Phase::Killing(Instant::now());
                }
                Phase::Killing(since) if since.elapsed() > KILL_TIMEOUT => break,
                Phase::Killing(_) => self.signal(Signal::KILL),
                _ => {}
            }
        }
        self.failures.sort_by_key(|failure| !failure.killed);
        Ok(())
    }

    /// Waits for an event, handles signals, and returns the ranks whose PMI sockets are readable.
    fn poll(&mut self) -> Result<Vec<usize>> {
        let (ranks, sockets): (Vec<_>, Vec<_>) = self.server.sockets().unzip();
        let files = sockets.into_iter().chain([self.signals.file.as_fd()]);
        let mut files = Vec::from_iter(files.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        retry_on_intr(|| poll(&mut files, (self.phase != Phase::Running).then_some(&TICK)))?;
        let mut ready = files.iter().map(|file| !file.revents().is_empty());
        let readable = ranks.into_iter().filter(|_| ready.next() == Some(true)).collect();
        if ready.next() == Some(true) {
            // Before reaping: ranks that the terminal's signal has ended did not fail.
            while let Some((signal, everyone_has_it)) = self.signals.next() {
                self.pass_on(signal, everyone_has_it);
            }
            self.reap();
        }
        Ok(readable)
    }

    fn pass_on(&mut self, signal: Signal, everyone_has_it: bool) {
        if signal != Signal::CHILD && !everyone_has_it {
            self.signal(signal);
        }
        if [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT].contains(&signal) {
            // The ranks may take their time to save their work, unless the signal is repeated.
            if self.interrupted.replace(signal).is_some() && self.phase == Phase::Running {
                self.phase = Phase::Terminating(Instant::now());
            }
        }
    }

    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let Some(rank) = self.running.remove(&pid) else { continue };
            // An abort may be unread.
            let served = self.server.serve(rank);
            self.note(served);
            let ended = match ExitStatus::from_raw(status.as_raw()) {
                status if status.success() => self.server.exited(rank),
                status => Err(Failure::of(rank, status)),
            };
            self.note(ended);
        }
    }

    fn note(&mut self, result: Result<(), Failure>) {
        let Err(failure) = result else { return };
        let interrupted = self.interrupted.is_some();
        if self.phase == Phase::Running {
            let next = if interrupted { Phase::Terminating } else { Phase::Failing };
            self.phase = next(Instant::now());
        }
        let is_new = self.failures.iter().all(|it| it.rank != failure.rank);
        if is_new && !interrupted && matches!(self.phase, Phase::Failing(_)) {
            self.failures.push(failure);
        }
    }

    /// The ranks get it even if there is no `/proc`.
    fn signal(&self, signal: Signal) {
        let mut all = descendants::members(&self.inherited);
        all.extend(self.running.keys());
        all.sort_by_key(|pid| pid.as_raw_nonzero());
        all.dedup();
        // One that has just ended needs none.
        all.into_iter().for_each(|pid| _ = kill_process(pid, signal));
    }
}
