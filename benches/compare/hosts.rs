//! Two network namespaces, joined by veth, that stand for two hosts.

use std::{env, ffi::OsStr, process::Command, rc::Rc};

use anyhow::Result;

use crate::process::{Process, command};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/hosts");
pub const FIRST_IP: &str = "10.9.0.1";

/// The default is one host, which is this machine.
#[derive(Clone, Default)]
pub struct Hosts {
    number: Option<String>,
    _holder: Option<Rc<Process>>,
}

impl Hosts {
    pub fn two() -> Result<Self> {
        let mut holder = Process::start(command(SCRIPT).arg("hold"))?;
        Ok(Self { number: Some(holder.read_line()?), _holder: Some(holder.into()) })
    }

    /// Of all new connections on both.
    pub fn set_congestion_control(&self, name: &str) -> Result<()> {
        let script = format!("echo {name} >/proc/sys/net/ipv4/tcp_congestion_control");
        (0..2).try_for_each(|host| {
            Process::start(self.command(host, "sh").args(["-c", &script]))?.finish().map(drop)
        })
    }

    /// Those that this process was started on.
    pub fn inherited() -> Self {
        Self { number: env::var("HOSTS").ok(), _holder: None }
    }

    pub fn are_two(&self) -> bool {
        self.number.is_some()
    }

    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let Some(number) = &self.number else { return command(program) };
        let mut command = command(SCRIPT);
        command.env("HOSTS", number).arg(format!("host{host}")).arg(program);
        command
    }
}
