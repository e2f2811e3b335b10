//! The launcher's side of PMI-1: a store of keys, and a barrier.

use std::{
    collections::HashMap,
    io::{ErrorKind, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
};

use super::Failure;

const LONGEST_LINE: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Stage {
    /// It may never speak PMI, which is fine unless others wait for it.
    #[default]
    Silent,
    Joined,
    InBarrier,
    Finalized,
}

#[derive(Default)]
struct Client {
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    stage: Stage,
    exited: bool,
}

pub struct Server {
    clients: Vec<Client>,
    size: usize,
    store: HashMap<String, String>,
}

impl Server {
    pub fn new(size: usize) -> Self {
        // All ranks are on one node.
        let store = [("PMI_process_mapping".into(), format!("(vector,(0,1,{size}))"))].into();
        Self { clients: Vec::new(), size, store }
    }

    /// For the next rank. The socket must not block.
    pub fn add(&mut self, socket: UnixStream) {
        self.clients.push(Client { socket: Some(socket), ..Client::default() });
    }

    /// The open ones, with their ranks.
    pub fn sockets(&self) -> impl Iterator<Item = (usize, BorrowedFd<'_>)> {
        let clients = self.clients.iter().enumerate();
        clients.filter_map(|(rank, client)| Some((rank, client.socket.as_ref()?.as_fd())))
    }

    /// Answers what the rank has sent.
    pub fn serve(&mut self, rank: usize) -> Result<(), Failure> {
        let (client, mut bytes) = (&mut self.clients[rank], [0; LONGEST_LINE]);
        match client.socket.as_ref().map_or(Ok(0), |mut socket| socket.read(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => client.socket = None,
            Ok(len) => client.unread.extend(&bytes[..len]),
        }
        while let Some(end) = self.clients[rank].unread.iter().position(|&byte| byte == b'\n') {
            let line = Vec::from_iter(self.clients[rank].unread.drain(..=end));
            self.handle(rank, String::from_utf8_lossy(&line).trim())?;
        }
        if self.clients[rank].unread.len() > LONGEST_LINE {
            (self.clients[rank].socket, self.clients[rank].unread) = (None, Vec::new());
            return Err(Failure::new(rank, "wrote something to PMI_FD that is not PMI-1"));
        }
        Ok(())
    }

    /// Notes that the rank has exited with status 0, which is a failure in the middle of a job.
    pub fn exited(&mut self, rank: usize) -> Result<(), Failure> {
        self.clients[rank].exited = true;
        match self.clients[rank].stage {
            Stage::Joined | Stage::InBarrier => Err(Failure::new(
                rank,
                "exited in the middle of the job; drop its `Job`, or call MPI_Finalize, first",
            )),
            Stage::Silent | Stage::Finalized => self.check_barrier(),
        }
    }

    fn handle(&mut self, rank: usize, line: &str) -> Result<(), Failure> {
        let field = |name: &str| {
            let value = |word| str::strip_prefix(word, name)?.strip_prefix('=');
            line.split_whitespace().find_map(value).unwrap_or_default()
        };
        let reply = match field("cmd") {
            "" if line.is_empty() => return Ok(()),
            "init" if field("pmi_version") == "1" => {
                self.clients[rank].stage = Stage::Joined;
                "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into()
            }
            "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0".into(),
            "get_appnum" => "appnum appnum=0 rc=0".into(),
            "get_universe_size" => format!("universe_size size={} rc=0", self.size),
            "get_my_kvsname" => format!("my_kvsname kvsname=nearwire_{} rc=0", std::process::id()),
            "put" => {
                self.store.insert(field("key").into(), field("value").into());
                "put_result rc=0 msg=success".into()
            }
            "get" => match self.store.get(field("key")) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "barrier_in" => {
                self.clients[rank].stage = Stage::InBarrier;
                return self.check_barrier();
            }
            "finalize" => {
                self.clients[rank].stage = Stage::Finalized;
                "finalize_ack rc=0".into()
            }
            "abort" => {
                let status = field("exitcode").parse::<i64>().map_or(1, |code| code as u8).max(1);
                let failure = Failure::new(rank, format!("aborted the job with status {status}"));
                return Err(Failure { status, ..failure });
            }
            _ => {
                let start = format!("{line:.80}");
                let what = format!("sent {start:?}, a PMI command that is not served here");
                return Err(Failure::new(rank, what));
            }
        };
        self.clients[rank].reply(&reply);
        Ok(())
    }

    fn check_barrier(&mut self) -> Result<(), Failure> {
        let waiting = self.clients.iter().filter(|client| client.stage == Stage::InBarrier).count();
        if waiting == self.size {
            for client in &mut self.clients {
                client.stage = Stage::Joined;
                client.reply("barrier_out rc=0");
            }
        } else if waiting > 0
            && let Some(rank) = self.clients.iter().position(|client| client.exited)
        {
            return Err(Failure::new(rank, "exited without joining the others, who wait for it"));
        }
        Ok(())
    }
}

impl Client {
    /// A real client has at most one request outstanding, so a full socket is closed.
    fn reply(&mut self, reply: &str) {
        let line = format!("cmd={reply}\n");
        self.socket.take_if(|socket| socket.write_all(line.as_bytes()).is_err());
    }
}
