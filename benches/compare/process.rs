//! Child processes that neither hang the benchmark nor outlive it.

use std::{
    env,
    ffi::OsStr,
    io::{self, BufRead, BufReader},
    process::{Child, ChildStdout, Command, Stdio},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use wait_timeout::ChildExt;

const TIME_LIMIT: Duration = Duration::from_secs(60);

/// A command that inherits no setting of any library, and opens no port beyond loopback.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if ["NEARWIRE_", "UCX_", "FI_", "OMPI_MCA_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    command.env("NEARWIRE_INTERFACES", "lo").env_remove("HOSTS");
    command
}

/// Killed when dropped. It must print less than a pipe holds.
pub struct Process {
    child: Child,
    stdout: BufReader<ChildStdout>,
    name: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let name = format!("{command:?}");
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.with_context(|| format!("cannot run {name}"))?;
        let stdout = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self { child, stdout, name })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.stdout.read_line(&mut line)? > 0, "{} ended early", self.name);
        Ok(line.trim().into())
    }

    /// Closes its stdin, waits for it to succeed, and returns what else it printed.
    pub fn finish(self) -> Result<String> {
        self.finish_within(TIME_LIMIT)
    }

    pub fn finish_within(mut self, limit: Duration) -> Result<String> {
        drop(self.child.stdin.take());
        let status = self.child.wait_timeout(limit)?;
        let status = status.with_context(|| format!("{} took over {limit:?}", self.name))?;
        ensure!(status.success(), "{} failed ({status})", self.name);
        Ok(io::read_to_string(&mut self.stdout)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
