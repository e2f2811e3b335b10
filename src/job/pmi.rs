//! A client of PMI-1: lines of `key=value` words, over a socket that the launcher has left open.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read},
    os::{
        fd::{BorrowedFd, RawFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, FdFlags, fcntl_setfd, retry_on_intr},
    net::{SendFlags, SocketType, send, sockopt::socket_type},
};

use super::{launcher::Launcher, watchdog};
use crate::{
    ancestry::variable,
    error::{Error, Result},
};

/// Slurm reads a request into this many bytes, though it announces values that are as long.
const LONGEST_REQUEST: usize = 1024;
const LONGEST_REPLY: u64 = 1 << 16;
/// Ends a piece of a value that has more pieces.
const MORE: char = '+';
/// No real `RankInfo` needs more, however short the launcher's values are.
const MOST_PIECES: usize = 256;
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Pmi {
    socket: BufReader<UnixStream>,
    timeout: Duration,
    rank: usize,
    size: usize,
}

impl Pmi {
    /// A copy of the descriptor that `PMI_FD` names.
    pub(super) fn inherited_socket() -> Result<UnixStream> {
        let fd = RawFd::try_from(number("PMI_FD")?).unwrap_or(RawFd::MAX);
        // SAFETY: the launcher gave this process the descriptor for its whole life. If the variable
        // is stale, the calls below fail, and nothing is closed.
        #[allow(unsafe_code)]
        let inherited = unsafe { BorrowedFd::borrow_raw(fd) };
        if socket_type(inherited) != Ok(SocketType::STREAM) {
            return Err(Error::Job(format!(
                "PMI_FD={fd} is not an open socket; a wrapper between the launcher and this \
                 program must leave it open, and a program that a rank starts must not inherit \
                 the PMI_* variables"
            )));
        }
        // A child that inherited the socket could send commands as this rank, or hide its exit.
        let copy = || {
            fcntl_setfd(inherited, FdFlags::CLOEXEC)?;
            inherited.try_clone_to_owned()
        };
        Ok(copy().map_err(Error::system("take the launcher's socket"))?.into())
    }

    pub(super) fn open(socket: UnixStream, timeout: Duration) -> Result<Self> {
        let (rank, size) = (number("PMI_RANK")?, number("PMI_SIZE")?);
        if rank >= size {
            return Err(Error::Job(format!("PMI_RANK={rank} is not below PMI_SIZE={size}")));
        }
        socket.set_nonblocking(false).map_err(Error::system("take the launcher's socket"))?;
        let mut pmi = Self { socket: BufReader::new(socket), timeout, rank, size };
        pmi.request("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        Ok(pmi)
    }

    /// Sends a command, and returns the reply, which must be a successful `expected`.
    fn request(&mut self, command: &str, expected: &str) -> Result<String> {
        self.send_command(command);
        self.read_reply(command, expected)
    }

    /// A failure shows as the lack of a reply.
    fn send_command(&self, command: &str) {
        let line = format!("cmd={command}\n");
        let mut unsent = line.as_bytes();
        while let Ok(sent @ 1..) =
            retry_on_intr(|| send(self.socket.get_ref(), unsent, SendFlags::NOSIGNAL))
            && sent < unsent.len()
        {
            unsent = &unsent[sent..];
        }
    }

    fn read_reply(&mut self, command: &str, expected: &str) -> Result<String> {
        let verb = command.split(' ').next().unwrap_or_default();
        let reply = self.read_line().map_err(|cause| {
            Error::Job(match cause.kind() {
                ErrorKind::WouldBlock => format!(
                    "the launcher did not answer PMI's `{verb}` within {}",
                    humantime::format_duration(self.timeout)
                ),
                _ => format!(
                    "the launcher hung up at PMI's `{verb}` ({cause}); another rank may have failed"
                ),
            })
        })?;
        if field(&reply, "cmd") != Some(expected) || field(&reply, "rc").is_some_and(|rc| rc != "0")
        {
            return Err(bad_reply(verb, &reply));
        }
        Ok(reply)
    }

    fn barrier(&mut self) -> Result<()> {
        self.send_command("barrier_in");
        let mut reply = [PollFd::new(self.socket.get_ref(), PollFlags::IN)];
        let await_reply = |time| {
            let polled = poll(&mut reply, Timespec::try_from(time).ok().as_ref());
            (!matches!(polled, Ok(0) | Err(Errno::INTR))).then_some(())
        };
        watchdog::wait(self.timeout, await_reply, || self.send_command("abort exitcode=1"))?;
        self.read_reply("barrier_in", "barrier_out").map(drop)
    }

    fn read_line(&mut self) -> io::Result<String> {
        self.socket.get_ref().set_read_timeout(Some(self.timeout))?;
        let mut reply = Vec::new();
        match self.socket.by_ref().take(LONGEST_REPLY).read_until(b'\n', &mut reply)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            _ => Ok(String::from_utf8_lossy(&reply).into()),
        }
    }

    /// Stores `bytes` as hexadecimal, in pieces that the launcher can hold.
    fn put(&mut self, store: &str, bytes: &[u8]) -> Result<()> {
        let maxes = self.request("get_maxes", "maxes")?;
        let prefix = |rank, piece| format!("put kvsname={store} key={} value=", key(rank, piece));
        let line = LONGEST_REQUEST.saturating_sub(prefix(self.rank, MOST_PIECES).len() + 8);
        // The limit counts C's terminator, and `MORE` needs room too.
        let room = field(&maxes, "vallen_max")
            .and_then(|limit| Some(limit.parse::<usize>().ok()?.min(line).checked_sub(2)? / 2))
            .filter(|room| room.saturating_mul(MOST_PIECES) >= bytes.len())
            .ok_or_else(|| bad_reply("get_maxes", &maxes))?;
        for (at, piece) in bytes.chunks(room).enumerate() {
            let mut command = prefix(self.rank, at) + &hex::encode(piece);
            command.extend(((at + 1) * room < bytes.len()).then_some(MORE));
            self.request(&command, "put_result")?;
        }
        Ok(())
    }

    fn get(&mut self, store: &str, rank: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for piece in 0..MOST_PIECES {
            let command = format!("get kvsname={store} key={}", key(rank, piece));
            let reply = self.request(&command, "get_result").map_err(|error| {
                Error::Job(format!("no address of rank {rank}, which must use nearwire: {error}"))
            })?;
            let value = field(&reply, "value").ok_or_else(|| bad_reply("get", &reply))?;
            let digits = value.trim_end_matches(MORE);
            bytes.extend(hex::decode(digits).map_err(|_| bad_reply("get", &reply))?);
            if digits == value {
                break;
            }
        }
        Ok(bytes)
    }
}

impl Launcher for Pmi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn exchange(&mut self, ours: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        self.timeout = timeout;
        let reply = self.request("get_my_kvsname", "my_kvsname")?;
        let store = field(&reply, "kvsname").ok_or_else(|| bad_reply("get_my_kvsname", &reply))?;
        self.put(store, ours)?;
        self.barrier()?;
        (0..self.size).map(|rank| self.get(store, rank)).collect()
    }

    fn finalize(&mut self) {
        self.timeout = FINALIZE_TIMEOUT;
        // A launcher that has gone need not be told.
        _ = self.request("finalize", "finalize_ack");
    }

    /// Hydra ends the job only if it sees the socket close before it has reaped the process.
    fn abandon(&mut self) {
        _ = self.socket.get_ref().shutdown(std::net::Shutdown::Both);
    }
}

fn key(rank: usize, piece: usize) -> String {
    format!("nw-{rank}-{piece}")
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn number(name: &str) -> Result<usize> {
    let value = variable(name).unwrap_or_default();
    value.parse().map_err(|_| {
        Error::Job(format!("a PMI-1 launcher sets {name} to a number, but it is {value:?}"))
    })
}

fn bad_reply(verb: &str, reply: &str) -> Error {
    // A value holds a worker's secret.
    let shown = reply.split_once("value=").map_or(reply, |(start, _)| start).trim();
    Error::Job(format!("the launcher answered PMI's `{verb}` with `{shown:.200}`"))
}

#[cfg(test)]
mod tests {
    use std::{collections::HashMap, io::Write, thread};

    use super::*;

    /// A launcher of one rank that, like Slurm, cuts long lines, and also cuts long values.
    fn strict_launcher(limit: usize) -> Pmi {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        thread::spawn(move || {
            let mut store = HashMap::new();
            for line in BufReader::new(theirs.try_clone().unwrap()).lines() {
                let line = format!("{:.1023}", line.unwrap());
                let word = |name| field(&line, name).unwrap().to_owned();
                let reply = match &*word("cmd") {
                    "get_my_kvsname" => "my_kvsname rc=0 kvsname=12345678.0".into(),
                    "get_maxes" => format!("maxes rc=0 vallen_max={limit}"),
                    "barrier_in" => "barrier_out rc=0".into(),
                    "put" => {
                        store.insert(word("key"), format!("{:.1$}", word("value"), limit - 1));
                        "put_result rc=0".into()
                    }
                    _ => format!("get_result rc=0 value={}", store[&word("key")]),
                };
                writeln!(theirs, "cmd={reply}").unwrap();
            }
        });
        Pmi { socket: BufReader::new(ours), timeout: Duration::MAX, rank: 0, size: 1 }
    }

    #[test]
    fn values_of_any_length_fit_the_launchers_limits() {
        for limit in [64, 255, 256, 1024, 4096] {
            for len in (1..130).chain(480..520).chain([740, 2000]) {
                let info = Vec::from_iter((0..len).map(|at| at as u8));
                let infos = strict_launcher(limit).exchange(&info, Duration::from_secs(60));
                assert_eq!(infos.unwrap(), [info], "{len} bytes in values of {limit}");
            }
        }
    }

    #[test]
    fn a_limit_that_holds_nothing_is_an_error() {
        for limit in [0, 1, 3] {
            let error = strict_launcher(limit).exchange(b"card", Duration::from_secs(60));
            assert!(error.unwrap_err().to_string().contains(&format!("vallen_max={limit}")));
        }
    }
}
