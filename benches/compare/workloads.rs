//! Timed programs that `nearwire perftest` has no flags for. The benchmark runs itself to get them.

use std::{
    env,
    hint::black_box,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use clap::Parser;
use nearwire::{Address, Context, Endpoint, Worker, numa};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Resource, Rlimit, getrlimit, setrlimit},
    time::{ClockId, clock_gettime},
};

use crate::{
    hosts::{self, Hosts},
    process::Process,
};

/// The first argument, which tells the benchmark to be a workload.
pub const COMMAND: &str = "workload";
pub const STREAM_SIZE: usize = 4088;

/// Set in the second process of a pair.
const FOLLOWER: &str = "COMPARE_FOLLOWER";

const DATA: u64 = 0;
const HELLO: u64 = 1;
const BARRIER: u64 = 2;

#[derive(Parser)]
pub struct Workload {
    first_cpu: usize,
    second_cpu: usize,
    #[command(subcommand)]
    kind: Kind,
}

#[derive(clap::Subcommand)]
enum Kind {
    /// An 8-byte ping-pong, in which both sides have this many other peers
    Idle { peers: usize, iterations: u64 },
    /// Those peers, all in one process
    Crowd { peers: usize, hosts: Vec<Address> },
    /// Matches against this many posted receives
    Posted {
        /// Hit only this many of them
        #[arg(long)]
        busy: Option<usize>,
        receives: usize,
        iterations: usize,
    },
    /// A one-way stream
    Stream {
        #[arg(long)]
        in_place: bool,
        /// The receiver reads every byte
        #[arg(long)]
        read: bool,
        iterations: u64,
    },
    /// A one-way stream through a bare TCP socket between two hosts
    Socket {
        /// Without blocking
        #[arg(long)]
        spin: bool,
        size: usize,
        iterations: u64,
    },
    /// An 8-byte ping-pong of futures
    #[cfg(feature = "tokio")]
    Tokio {
        /// In a task, and not in `block_on`
        #[arg(long)]
        spawned: bool,
        /// On the multi-thread runtime
        #[arg(long)]
        threaded: bool,
        iterations: u64,
    },
    /// Waits for a message, and prints the share of a core that this took
    Asleep {
        /// On the worker's descriptor, and not in `recv`
        #[arg(long)]
        armed: bool,
        millis: u64,
    },
}

impl Workload {
    /// Prints the seconds that a message takes.
    pub fn run(&self) -> Result<()> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let seconds = match self.kind {
            Kind::Socket { spin, size, iterations } => {
                socket(self.pair()?, spin, size, iterations)?
            }
            #[cfg(feature = "tokio")]
            Kind::Tokio { spawned, threaded, iterations } => {
                on_tokio(self.pair()?, spawned, threaded, iterations)?
            }
            Kind::Crowd { peers, ref hosts } => return crowd(peers, hosts),
            Kind::Asleep { armed, millis } => asleep(self.pair()?, armed, millis)?,
            Kind::Idle { peers, iterations } => idle(self.pair()?, peers, iterations)?,
            Kind::Stream { in_place, read, iterations } => {
                stream(self.pair()?, in_place, read, iterations)?
            }
            Kind::Posted { busy, receives, iterations } => {
                numa::pin(&[self.first_cpu])?;
                posted(receives, busy.unwrap_or(receives), iterations)?
            }
        };
        println!("{seconds}");
        Ok(())
    }

    /// Starts this workload again as a second process, or joins the process that started it.
    fn pair(&self) -> Result<Side> {
        let leads = env::var_os(FOLLOWER).is_none();
        // Started before this process is pinned, so that it inherits every CPU.
        let again = || {
            Process::start(
                Hosts::inherited()
                    .command(1, env::current_exe()?)
                    .args(env::args().skip(1))
                    .env(FOLLOWER, "1"),
            )
        };
        let mut follower = leads.then(again).transpose()?;
        numa::pin(&[if leads { self.first_cpu } else { self.second_cpu }])?;
        let mut worker = Context::new()?.worker()?;

        let (peer, peer_address) = if let Some(follower) = &mut follower {
            let address = follower.read_line()?.parse()?;
            let peer = worker.connect(&address)?;
            worker.send(peer, HELLO, &[])?;
            (peer, Some(address))
        } else {
            println!("{}", worker.address());
            (worker.recv(HELLO, &mut [])?.source, None)
        };
        Ok(Side { worker, peer, follower: follower.zip(peer_address) })
    }
}

struct Side {
    worker: Worker,
    peer: Endpoint,
    /// Only the first process has one.
    follower: Option<(Process, Address)>,
}

impl Side {
    /// The seconds per iteration, after a tenth as many to warm up.
    fn time(
        mut self,
        iterations: u64,
        mut step: impl FnMut(&mut Worker, Endpoint) -> Result<()>,
    ) -> Result<f64> {
        (0..iterations / 10).try_for_each(|_| step(&mut self.worker, self.peer))?;
        self.barrier()?;
        let start = Instant::now();
        (0..iterations).try_for_each(|_| step(&mut self.worker, self.peer))?;
        self.barrier()?;
        let seconds = start.elapsed().as_secs_f64() / iterations as f64;
        if let Some((follower, _)) = self.follower {
            follower.finish()?;
        }
        Ok(seconds)
    }

    fn barrier(&mut self) -> Result<()> {
        self.worker.send(self.peer, BARRIER, &[])?;
        self.worker.recv((self.peer, BARRIER), &mut [])?;
        Ok(())
    }
}

fn idle(mut side: Side, peers: usize, iterations: u64) -> Result<f64> {
    let mut crowd = None;
    if let Some((_, follower)) = &side.follower {
        let args = format!("{COMMAND} 0 0 crowd {peers} {} {follower}", side.worker.address());
        let hosts = Hosts::inherited();
        let mut command = hosts.command(0, env::current_exe()?);
        command.args(args.split(' ')).envs(hosts.are_two().then_some(("NEARWIRE_LANES", "tcp")));
        crowd = Some(Process::start(&mut command)?);
    }
    for _ in 0..peers {
        let visitor = side.worker.recv(HELLO, &mut [0; 8])?.source;
        side.worker.send(visitor, HELLO, &[0; 8])?;
    }
    if let Some(crowd) = &mut crowd {
        crowd.read_line()?;
    }

    let (leads, mut ball) = (crowd.is_some(), [0; 8]);
    let round_trip = side.time(iterations, |worker, peer| {
        if leads {
            worker.send(peer, DATA, &ball)?;
        }
        worker.recv((peer, DATA), &mut ball)?;
        if !leads {
            worker.send(peer, DATA, &ball)?;
        }
        Ok(())
    })?;
    Ok(round_trip / 2.0)
}

/// Every peer exchanges a message with every host, and stays connected until stdin closes.
fn crowd(peers: usize, hosts: &[Address]) -> Result<()> {
    let context = Context::new()?;
    let mut workers = (0..peers).map(|_| context.worker()).collect::<Result<Vec<_>, _>>()?;
    for worker in &mut workers {
        for host in hosts {
            let host = worker.connect(host)?;
            worker.send(host, HELLO, &[0; 8])?;
            worker.recv((host, HELLO), &mut [0; 8])?;
        }
    }
    println!("ready");
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

/// A worker sends empty messages to itself, so that no trip between CPUs hides the match's cost.
/// Each completes one receive, which is posted again.
fn posted(receives: usize, busy: usize, iterations: usize) -> Result<f64> {
    let mut worker = Context::new()?.worker()?;
    let own = worker.connect(&worker.address())?;
    let post = |worker: &mut Worker, tag: usize| {
        Some(worker.start_recv((own, tag as u64), Vec::<u8>::new()))
    };
    let mut requests: Vec<_> = (0..receives).map(|tag| post(&mut worker, tag)).collect();

    // A new shuffle for every pass: a repeated one would hit receives in the order of posting.
    let mut random = fastrand::Rng::with_seed(1);
    let mut pass: Vec<u32> = (0..receives as u32).collect();
    random.shuffle(&mut pass);
    pass.truncate(busy.max(1));
    let mut order: Vec<u32> = Vec::new();
    while order.len() < receives + iterations {
        random.shuffle(&mut pass);
        order.extend(&pass);
    }

    let mut hit = |&tag: &u32| {
        worker.send(own, u64::from(tag), &[])?;
        let request = &mut requests[tag as usize];
        worker.wait(request.take().context("not posted")?).map_err(|failure| failure.error)?;
        *request = post(&mut worker, tag as usize);
        anyhow::Ok(())
    };
    let (warm_up, measured) = order.split_at(receives);
    warm_up.iter().try_for_each(&mut hit)?;
    let start = Instant::now();
    measured.iter().try_for_each(hit)?;
    Ok(start.elapsed().as_secs_f64() / measured.len() as f64)
}

fn stream(side: Side, in_place: bool, read: bool, iterations: u64) -> Result<f64> {
    let receives = side.follower.is_some();
    let mut buffer = vec![1; STREAM_SIZE];
    let consume = |bytes: &[u8]| {
        black_box(if read { bytes.iter().fold(0, |sum, byte| sum ^ byte) } else { 0 });
    };
    side.time(iterations, |worker, peer| {
        if !receives {
            worker.send(peer, DATA, &buffer)?;
        } else if in_place {
            worker.recv_with((peer, DATA), |_, bytes| consume(bytes))?;
        } else {
            worker.recv((peer, DATA), &mut buffer)?;
            consume(&buffer);
        }
        Ok(())
    })
}

fn socket(mut side: Side, spin: bool, size: usize, iterations: u64) -> Result<f64> {
    let receives = side.follower.is_some();
    let mut stream = if receives {
        let listener = TcpListener::bind((hosts::FIRST_IP, 0))?;
        side.worker.send(side.peer, HELLO, &listener.local_addr()?.port().to_le_bytes())?;
        listener.accept()?.0
    } else {
        let mut port = [0; 2];
        side.worker.recv(HELLO, &mut port)?;
        TcpStream::connect((hosts::FIRST_IP, u16::from_le_bytes(port)))?
    };
    stream.set_nodelay(true)?;
    stream.set_nonblocking(spin)?;
    let mut buffer = vec![1; size];
    side.time(iterations, |_, _| {
        let mut rest = &mut buffer[..];
        while !rest.is_empty() {
            match if receives { stream.read(rest) } else { stream.write(rest) } {
                Ok(0) => anyhow::bail!("the other side has gone"),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                moved => rest = &mut rest[moved?..],
            }
        }
        Ok(())
    })
}

#[cfg(feature = "tokio")]
fn on_tokio(mut side: Side, spawned: bool, threaded: bool, iterations: u64) -> Result<f64> {
    use tokio::runtime::Builder;

    side.barrier()?;
    let Side { worker, peer, follower } = side;
    let mut builder =
        if threaded { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let (runtime, worker) = (builder.enable_all().build()?, worker.into_shared()?);
    runtime.spawn(worker.drive_on_tokio());
    let (leads, start) = (follower.is_some(), Instant::now());
    let play = async move {
        let mut ball = vec![0; 8];
        for turn in 0..2 * iterations {
            let sends = turn.is_multiple_of(2) == leads;
            let pending =
                if sends { worker.send(peer, DATA, ball) } else { worker.recv((peer, DATA), ball) };
            ball = pending.await.map_err(|failure| failure.error)?.1;
        }
        anyhow::Ok(start.elapsed().as_secs_f64() / 2.0 / iterations as f64)
    };
    let seconds =
        if spawned { runtime.block_on(runtime.spawn(play))? } else { runtime.block_on(play) };
    follower.map(|(follower, _)| follower.finish()).transpose()?;
    seconds
}

fn asleep(mut side: Side, armed: bool, millis: u64) -> Result<f64> {
    side.barrier()?;
    let Side { mut worker, peer, follower } = side;
    let Some((follower, _)) = follower else {
        thread::sleep(Duration::from_millis(millis));
        worker.send(peer, DATA, &[])?;
        return Ok(0.0);
    };
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (start, before) = (Instant::now(), cpu_time()?);
    let request = worker.start_recv((peer, DATA), Vec::new());
    while armed && !worker.is_done(&request) {
        if !worker.progress() && worker.arm()? {
            poll(&mut [PollFd::new(&worker.event_fd()?, PollFlags::IN)], None)?;
        }
    }
    worker.wait(request).map_err(|failure| failure.error)?;
    let share = (cpu_time()? - before).div_duration_f64(start.elapsed());
    follower.finish()?;
    Ok(share)
}
