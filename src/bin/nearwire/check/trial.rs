//! One trial: checked messages from one worker to another, by one lane, rail and mover alone.
//!
//! The receiver asks for batches of growing size, times each, and checks it once the clock has stopped.
//! It gives the verdict, because only a receiver's counters show what carried a message.

use std::{
    collections::VecDeque,
    ops::DerefMut,
    time::{Duration, Instant},
};

use nearwire::{Address, Config, Context, Endpoint, Lane, Mover, Request, StableDeref, Worker};
use serde::{Deserialize, Serialize};

use crate::perftest::pattern;

const BATCH: u64 = 1;
const PAYLOAD: u64 = 2;

/// The first fits any packet, and the second needs the whole MTU. Both go through the lane.
const LENGTHS: [usize; 5] = [8, 4088, (64 << 10) + 1, (256 << 10) + 3, 1 << 20];
const EAGER_LIMIT: usize = LENGTHS[1];
/// The messages under way, each with a buffer of its own. They fit the usual memlock limit of 8 MiB.
const WINDOW: usize = 4;
/// Batches grow until one takes this share of the timeout. The rate is the best of a few such, since
/// noise only slows.
const LONG_ENOUGH: f64 = 0.01;
const SAMPLES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Path {
    Shm,
    Tcp,
    /// One port at each end, with library buffers.
    Rail,
    /// All ports, with ordinary memory.
    Rails,
}

/// What one side may use.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub path: Path,
    pub mover: String,
    pub port: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, derive_more::Display)]
pub enum Fault {
    /// The library's own error.
    Error(String),
    /// The deadline has passed. It holds the length of the longest message that had come.
    #[display("{}", match _0 {
        0 => "nothing arrived".into(),
        len => format!("messages of {len} B arrived, but no longer ones"),
    })]
    Timeout(usize),
    #[display("a message of {len} B was wrong at byte {offset}")]
    Corrupt { len: usize, offset: usize },
    /// The messages came, but by another way.
    Fallback(String),
}

/// Bytes a second.
pub type Outcome = Result<f64, Fault>;

impl From<nearwire::Error> for Fault {
    fn from(error: nearwire::Error) -> Self {
        Self::Error(error.to_string())
    }
}

/// A worker that has nothing but what is under trial.
pub struct Side {
    worker: Worker,
    config: Config,
    setup: Setup,
    mover: Mover,
    peer: Option<Endpoint>,
}

impl Side {
    pub fn open(config: &Config, setup: Setup) -> nearwire::Result<Self> {
        let mover = Mover::ALL.iter().find(|it| it.name() == setup.mover).unwrap_or(&Mover::Ring);
        let lanes = match (setup.path, mover) {
            (Path::Shm, Mover::Rdma) => "shm,rdma",
            (Path::Shm, _) => "shm",
            (Path::Tcp, _) => "tcp",
            (Path::Rail | Path::Rails, _) => "rdma",
        };
        let mut config = config.clone().movers([*mover]).eager_limit(EAGER_LIMIT)?;
        config = config.set("NEARWIRE_LANES", lanes)?;
        if let Some(port) = &setup.port {
            config = config.set("NEARWIRE_DEVICES", port)?;
        }
        let worker = Context::with_config(config.clone())?.worker()?;
        Ok(Self { worker, config, setup, mover: *mover, peer: None })
    }

    pub fn address(&self) -> Address {
        self.worker.address()
    }

    /// A sender's rate is zero.
    pub fn run(&mut self, peer: &Address, receives: bool, timeout: Duration) -> Outcome {
        let peer = *self.peer.insert(self.worker.connect(peer)?);
        let deadline = Instant::now() + timeout;
        let mut link = Link { worker: &mut self.worker, peer, deadline, longest: 0 };
        let (rate, bytes) = match self.mover == Mover::Mapped || self.setup.path == Path::Rail {
            true => link.run(receives, Worker::buffer)?,
            false => link.run(receives, |_, len| Ok(vec![0; len]))?,
        };
        if receives {
            self.verify(peer, bytes)?;
        }
        Ok(rate)
    }

    /// The library falls back in silence, so its counters must account for all `bytes` of the long messages.
    fn verify(&self, peer: Endpoint, bytes: u64) -> Result<(), Fault> {
        let (stats, mover) = (self.worker.stats(peer)?, self.mover);
        let moved = stats.moved(mover).bytes;
        let is_on_rail = |port: &String| {
            // A bond makes several rails of one name, and the lane takes only one of them.
            let rails = || stats.rails.iter().filter(|rail| rail.name == *port);
            let has_read = rails().all(|rail| rail.bytes != 0)
                && rails().map(|rail| rail.bytes).sum::<u64>() >= bytes;
            rails().any(|rail| rail.frames > 0) && (mover == Mover::Ring || has_read)
        };
        let why = match (self.setup.path, stats.lane) {
            _ if moved < bytes => {
                let share = if moved == 0 { "none" } else { "only some" };
                let why = self.config.obstacle(mover).map(|why| format!(": {why}"));
                format!("{mover} carried {share} of the bytes{}", why.unwrap_or_default())
            }
            _ if !self.setup.port.iter().all(is_on_rail) => "the port did not carry them".into(),
            (Path::Shm, Lane::Shm(_))
            | (Path::Tcp, Lane::Tcp)
            | (Path::Rail | Path::Rails, Lane::Rdma) => return Ok(()),
            (_, lane) => format!("the lane was {lane}"),
        };
        Err(Fault::Fallback(why))
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        // Otherwise the worker would wait for its last frames to cross a port that may be dead.
        self.peer.inspect(|&peer| _ = self.worker.abort(peer));
    }
}

trait Memory: StableDeref<Target = [u8]> + DerefMut + Send + 'static {}
impl<B: StableDeref<Target = [u8]> + DerefMut + Send + 'static> Memory for B {}

type Allocate<B> = fn(&Worker, usize) -> nearwire::Result<B>;

struct Link<'a> {
    worker: &'a mut Worker,
    peer: Endpoint,
    deadline: Instant,
    /// Of the messages that have come whole.
    longest: usize,
}

impl Link<'_> {
    /// The best rate, and the bytes of the long messages.
    fn run<B: Memory>(&mut self, receives: bool, new: Allocate<B>) -> Result<(f64, u64), Fault> {
        if receives { self.receive(new) } else { self.send(new).map(|()| (0.0, 0)) }
    }

    fn send<B: Memory>(&mut self, new: Allocate<B>) -> Result<(), Fault> {
        let (mut buffers, peer) = (Vec::new(), self.peer);
        for batch in 0.. {
            let request = self.worker.start_recv((peer, BATCH), vec![0; size_of::<[u64; 2]>()]);
            let [len, count] = bytemuck::pod_read_unaligned::<[u64; 2]>(&self.finish(request)?);
            if count == 0 {
                break;
            }
            self.resize(&mut buffers, len as usize, new)?;
            buffers.iter_mut().zip(patterns(batch)).for_each(|(it, seed)| pattern::fill(seed, it));
            self.stream(&mut buffers, count, |worker, it| worker.start_send(peer, PAYLOAD, it))?;
        }
        Ok(())
    }

    fn receive<B: Memory>(&mut self, new: Allocate<B>) -> Result<(f64, u64), Fault> {
        let (mut buffers, peer) = (Vec::new(), self.peer);
        let long_enough = self.time_left().mul_f64(LONG_ENOUGH);
        // A slow rail must end in time too, and so be told from a dead one.
        let halfway = self.deadline - self.time_left() / 2;
        let (mut step, mut samples, mut best, mut bytes) = (0, 0, 0.0_f64, 0);
        for batch in 0.. {
            let last = LENGTHS.len() - 1;
            let (len, count) =
                (LENGTHS[step.min(last)], (WINDOW as u64) << step.saturating_sub(last));
            self.resize(&mut buffers, len, new)?;
            self.ask_for(len, count)?;
            // A long message moves only once it is received, so the sender's filling is not timed.
            self.until(|worker| !matches!(worker.probe((peer, PAYLOAD)), Ok(None)))?;
            let start = Instant::now();
            self.stream(&mut buffers, count, |worker, it| worker.start_recv((peer, PAYLOAD), it))?;
            let took = start.elapsed();
            let mut wrong = buffers.iter().zip(patterns(batch));
            if let Some((offset, _)) = wrong.find_map(|(it, seed)| pattern::mismatch(seed, it)) {
                self.ask_for(0, 0)?;
                return Err(Fault::Corrupt { len, offset });
            }
            self.longest = len;
            if len > EAGER_LIMIT {
                bytes += len as u64 * count;
                best = best.max(len as f64 * count as f64 / took.as_secs_f64());
            }
            match len > EAGER_LIMIT && took >= long_enough {
                true => samples += 1,
                false => (step, samples) = (step + 1, 0),
            }
            if samples == SAMPLES || (bytes > 0 && Instant::now() + took > halfway) {
                break;
            }
        }
        self.ask_for(0, 0).map(|()| (best, bytes))
    }

    fn ask_for(&mut self, len: usize, count: u64) -> Result<(), Fault> {
        let batch = bytemuck::bytes_of(&[len as u64, count]).to_vec();
        let request = self.worker.start_send(self.peer, BATCH, batch);
        self.finish(request).map(drop)
    }

    fn resize<B: Memory>(
        &self,
        all: &mut Vec<B>,
        len: usize,
        new: Allocate<B>,
    ) -> Result<(), Fault> {
        all.retain(|buffer| buffer.len() == len);
        while all.len() < WINDOW {
            all.push(new(self.worker, len)?);
        }
        Ok(())
    }

    /// Starts `count` operations, a multiple of the window. The buffers take turns, and keep their order.
    fn stream<B>(
        &mut self,
        buffers: &mut Vec<B>,
        count: u64,
        start: impl Fn(&mut Worker, B) -> Request<B>,
    ) -> Result<(), Fault> {
        let mut requests = VecDeque::from_iter(buffers.drain(..).map(|it| start(self.worker, it)));
        let mut rest = WINDOW as u64..count;
        while let Some(oldest) = requests.pop_front() {
            let buffer = self.finish(oldest)?;
            match rest.next() {
                Some(_) => requests.push_back(start(self.worker, buffer)),
                None => buffers.push(buffer),
            }
        }
        Ok(())
    }

    fn finish<B>(&mut self, request: Request<B>) -> Result<B, Fault> {
        self.until(|worker| worker.is_done(&request))?;
        Ok(self.worker.wait(request).map_err(|failed| failed.error)?.1)
    }

    fn until(&mut self, done: impl FnMut(&mut Worker) -> bool) -> Result<(), Fault> {
        let is_done = self.worker.wait_until(Some(self.time_left()), done);
        is_done.then_some(()).ok_or(Fault::Timeout(self.longest))
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }
}

/// No two buffers or batches have the same contents, so neither stale nor swapped bytes pass.
fn patterns(batch: u64) -> impl Iterator<Item = u64> {
    batch * WINDOW as u64..
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on a sender that sends these messages, and then nothing.
    fn verdict(messages: &[[u8; 8]], timeout: Duration) -> Outcome {
        let setup = || Setup { path: Path::Shm, mover: "ring".into(), port: None };
        let [mut receiver, mut sender] =
            [(); 2].map(|()| Side::open(&Config::default(), setup()).unwrap());
        let peer = sender.worker.connect(&receiver.address()).unwrap();
        messages.iter().for_each(|it| sender.worker.send(peer, PAYLOAD, it).unwrap());
        receiver.run(&sender.address(), true, timeout)
    }

    #[test]
    fn a_wrong_byte_and_a_silence_are_faults() {
        let mut messages = [[0; 8]; WINDOW];
        messages.iter_mut().zip(patterns(0)).for_each(|(it, seed)| pattern::fill(seed, it));
        assert_eq!(verdict(&[], Duration::from_millis(10)), Err(Fault::Timeout(0)));
        assert_eq!(verdict(&messages, Duration::from_millis(500)), Err(Fault::Timeout(8)));
        messages[2][5] ^= 1;
        let wrong = Err(Fault::Corrupt { len: 8, offset: 5 });
        assert_eq!(verdict(&messages, Duration::from_secs(60)), wrong);
    }
}
