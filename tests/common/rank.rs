//! A process's worker, and the steps that most tests share.

use std::{
    ops::{Deref, DerefMut},
    time::{Duration, Instant},
};

use nearwire::{Address, Context, Endpoint, Request, Worker};

use super::{board, pattern};

/// The tag of [`Rank::greet`], which no test uses.
const GREETING: u64 = u64::MAX;

/// Where an address has its secret.
pub const SECRET: std::ops::Range<usize> = 23..39;

/// The two kinds of memory that a message can lie in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Heap,
    Malloc,
}

impl Memory {
    pub const BOTH: [Self; 2] = [Self::Heap, Self::Malloc];

    pub fn zeroed(self, context: &Context, len: usize) -> Box<dyn DerefMut<Target = [u8]>> {
        match self {
            Self::Heap => Box::new(context.buffer(len).unwrap()),
            Self::Malloc => Box::new(vec![0; len]),
        }
    }
}

pub struct Rank {
    pub index: usize,
    pub worker: Worker,
    pub context: Context,
}

impl Rank {
    pub fn new(index: usize) -> Self {
        let context = Context::new().unwrap();
        let worker = context.worker().unwrap();
        board::write(&format!("address-{index}"), worker.address());
        Self { index, worker, context }
    }

    pub fn address_of(index: usize) -> Address {
        board::read(&format!("address-{index}"))
    }

    /// The same with a wrong secret.
    pub fn forged_address_of(index: usize) -> Address {
        let mut bytes = Self::address_of(index).to_bytes();
        bytes[SECRET.start] ^= 1;
        let (body, checksum) = bytes.split_last_chunk_mut::<4>().unwrap();
        *checksum = crc32fast::hash(body).to_le_bytes();
        Address::from_bytes(&bytes).unwrap()
    }

    /// The endpoint of rank `index`. No handshake starts yet.
    pub fn peer(&mut self, index: usize) -> Endpoint {
        self.worker.connect(&Self::address_of(index)).unwrap()
    }

    /// Exchanges a message with rank `index`, which must greet this rank too.
    pub fn greet(&mut self, index: usize) -> Endpoint {
        let peer = self.peer(index);
        self.put(peer, GREETING, 8);
        self.get(peer, GREETING, 8);
        peer
    }

    /// Sends `len` bytes of the pattern of `tag`.
    #[track_caller]
    pub fn put(&mut self, to: Endpoint, tag: u64, len: usize) {
        self.send(to, tag, &pattern::new(tag, len)).unwrap();
    }

    /// Receives and checks what [`put`](Self::put) sent.
    #[track_caller]
    pub fn get(&mut self, from: Endpoint, tag: u64, len: usize) {
        let mut bytes = vec![0; len];
        let status = self.recv((from, tag), &mut bytes).unwrap();
        assert_eq!((status.source, status.tag, status.len), (from, tag, len));
        pattern::check(tag, &bytes);
    }

    /// Makes progress until another process announces `event`.
    pub fn serve_until(&mut self, event: &str) {
        while !board::has(event) {
            self.serve_for(board::POLL);
        }
    }

    pub fn serve_for(&mut self, time: Duration) {
        let start = Instant::now();
        self.wait_until(Some(time), |_| start.elapsed() >= time);
    }

    /// Waits until the message `tag` has come, and leaves it unmatched.
    pub fn await_arrival(&mut self, from: Endpoint, tag: u64) {
        self.wait_until(None, |worker| worker.probe((from, tag)).unwrap().is_some());
    }

    /// Lets a matched receive move its first bytes. Its sender must be making no progress.
    #[track_caller]
    pub fn advance_midway<B>(&mut self, receive: &Request<B>) {
        self.progress();
        self.progress();
        assert!(!self.is_done(receive), "the message is too short to be caught midway");
    }
}

impl Deref for Rank {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl DerefMut for Rank {
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }
}
