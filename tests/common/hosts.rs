//! Two hosts and a switch, in network namespaces of the test's own. `scripts/hosts` describes them.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::SocketAddr,
    os::fd::OwnedFd,
    process::{Child, Command, Stdio},
};

use rustix::{net, process};

use super::system;

pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/hosts");
pub const IPS: [&str; 2] = ["10.9.0.1", "10.9.0.2"];

pub struct Hosts {
    /// The value of `HOSTS`.
    pub number: String,
    holder: Child,
}

impl Hosts {
    /// If it cannot, the test is skipped.
    pub fn new() -> Option<Self> {
        system::may_unshare(&["--map-root-user", "--net", "--mount"]).then_some(())?;
        let mut command = Command::new(SCRIPT);
        command.args(["hold", "switched"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut holder = command.spawn().unwrap();
        let number = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        Some(Self { number: number.expect("the hosts could not be made").unwrap(), holder })
    }

    pub fn command(&self, host: usize) -> Command {
        let mut command = Command::new(SCRIPT);
        command.env("HOSTS", &self.number).arg(format!("host{host}"));
        command
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.holder.wait().unwrap();
    }
}

/// For a process on one of the hosts.
pub fn run(place: &str, script: &str) {
    assert!(Command::new(SCRIPT).args([place, "sh", "-ec", script]).status().unwrap().success());
}

/// Neither host is told.
pub fn partition() {
    run("switch", "ip link set port0 nomaster");
}

pub fn heal() {
    run("switch", "ip link set port0 master hub");
}

/// Has the switch drop whatever comes in a burst.
pub fn lose_packets() {
    run(
        "switch",
        "for n in 0 1; do tc qdisc add dev port$n root tbf rate 1gbit burst 16k limit 32k; done",
    );
}

/// By this host.
pub fn retransmissions() -> u64 {
    let table = fs::read_to_string("/proc/net/snmp").unwrap();
    let mut rows = table.lines().filter(|row| row.starts_with("Tcp:")).map(|row| row.split(' '));
    let mut columns = rows.next().unwrap().zip(rows.next().unwrap());
    columns.find(|(name, _)| *name == "RetransSegs").unwrap().1.parse().unwrap()
}

/// Copies of this process's TCP sockets, each with its near end.
fn sockets() -> impl Iterator<Item = (OwnedFd, SocketAddr)> {
    let own = process::pidfd_open(process::getpid(), process::PidfdFlags::empty()).unwrap();
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    let numbers =
        Vec::from_iter(fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(number));
    numbers.into_iter().filter_map(move |number| {
        let copy = process::pidfd_getfd(&own, number, process::PidfdGetfdFlags::empty()).ok()?;
        let near = net::getsockname(&copy).ok()?.try_into().ok()?;
        (net::sockopt::socket_type(&copy) == Ok(net::SocketType::STREAM)).then_some((copy, near))
    })
}

/// Where this process listens.
pub fn ports() -> Vec<SocketAddr> {
    sockets()
        .filter(|(it, _)| net::sockopt::socket_acceptconn(it).unwrap())
        .map(|it| it.1)
        .collect()
}

/// Our end of each of this process's connections.
pub fn connections() -> Vec<SocketAddr> {
    sockets().filter(|(it, _)| net::getpeername(it).is_ok()).map(|it| it.1).collect()
}

/// Resets every connection of this process, as a firewall might, and says how many there were.
pub fn reset_connections() -> usize {
    sockets()
        .filter(|(it, _)| net::getpeername(it).is_ok() && net::connect_unspec(it).is_ok())
        .count()
}
