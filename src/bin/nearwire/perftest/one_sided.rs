//! The one-sided tests. Each side opens a window, and the other puts, gets or updates there.
//!
//! A ping-pong puts a sequence number in its last byte, and spins on the peer's. In a one-way test
//! the target spins on a word that the origin sets when it has flushed.
#![allow(unsafe_code)]

use std::ops::DerefMut;

use anyhow::{Result, ensure};
use nearwire::{Atomic, Endpoint, RemoteWindow, Request, Window, WindowKey, Word, Worker};

use super::{
    Buffers, Call, Flow, Memory, Pair, Params, Role, pair::swap, reused::InFlight, style::Style,
};

/// How often a spinning side gives way and makes sure that its peer lives, even with `-o`.
const SPINS_PER_CHECK: u32 = 1 << 16;

pub struct Exposed {
    pub window: Window,
    /// With `--buffers malloc`, the window's memory. It is dropped after the window.
    _lent: Option<Vec<u8>>,
}

impl Exposed {
    pub fn new(worker: &mut Worker, buffers: Buffers, len: usize) -> Result<Self> {
        let mut lent = (buffers == Buffers::Malloc).then(|| vec![0; len]);
        let window = match &mut lent {
            // SAFETY: nothing else uses the vector, which outlives the window.
            Some(lent) => unsafe { worker.expose(&raw mut *lent.deref_mut()) }?,
            None => worker.window(len)?,
        };
        Ok(Self { window, _lent: lent })
    }

    /// Gives the peer this window, and attaches the peer's.
    pub fn exchange(&self, Pair { worker, peer, .. }: &mut Pair) -> Result<RemoteWindow> {
        let key = WindowKey::from_bytes(&swap(worker, *peer, self.window.key().to_bytes())?)?;
        Ok(worker.attach(&key)?)
    }
}

pub struct OneSided<M> {
    params: Params,
    role: Role,
    peer: Endpoint,
    exposed: Exposed,
    remote: RemoteWindow,
    in_flight: InFlight<M, false>,
    sent: u64,
    /// Pings, or whole rounds of a one-way test.
    received: u64,
    rounds: u64,
}

impl<M: Memory> OneSided<M> {
    pub fn new(pair: &mut Pair, params: &Params) -> Result<Self> {
        let (role, peer, memory) = (pair.role, pair.peer, M::allocate(&pair.context, params.size)?);
        let exposed = Exposed::new(&mut pair.worker, params.flags.buffers, end_marker(params) + 8)?;
        // Untouched pages would all be one page of zeros, always in cache.
        exposed.window.write(0, &memory)?;
        exposed.window.write(params.size.saturating_sub(8), &[0; 8])?;

        let (remote, params) = (exposed.exchange(pair)?, params.clone());
        let in_flight = InFlight::new(memory, params.window, Style::plain(peer));
        Ok(Self { params, role, peer, exposed, remote, in_flight, sent: 0, received: 0, rounds: 0 })
    }

    #[inline(always)]
    fn atomic<T: Word>(&mut self, worker: &mut Worker, word: impl Fn(u64) -> T) -> Result<()> {
        // Each leaves the word one higher, so that the end can be checked.
        let (old, new) = (word(self.sent - 1), word(self.sent));
        let request = match self.params.call {
            Call::Add => return Ok(worker.atomic(&self.remote, 0, Atomic::Add(word(1)))?),
            Call::FetchAdd => worker.start_fetch(&self.remote, 0, Atomic::Add(word(1))),
            Call::Swap => worker.start_fetch(&self.remote, 0, Atomic::Swap(new)),
            _ => worker.start_fetch(&self.remote, 0, Atomic::CompareSwap { expected: old, new }),
        };
        self.add(worker, request)
    }

    #[inline(always)]
    fn add(&mut self, worker: &mut Worker, request: Request<()>) -> Result<()> {
        self.in_flight.add(worker, request)?;
        self.in_flight.make_room(worker)
    }

    /// Spins until the byte at `offset` holds the next number.
    #[inline(always)]
    fn await_next(&mut self, worker: &mut Worker, offset: usize) -> Result<()> {
        self.received += 1;
        let mut spins = 0u32;
        loop {
            let mut byte = [0];
            self.exposed.window.read(offset, &mut byte)?;
            if byte == [self.received as u8] {
                return Ok(());
            }
            spins = spins.wrapping_add(1);
            if spins.is_multiple_of(SPINS_PER_CHECK) {
                worker.check(self.peer)?;
                std::thread::yield_now();
            } else if !self.params.flags.passive {
                worker.progress();
            }
        }
    }

    fn check_atomics(&mut self, worker: &mut Worker) -> Result<()> {
        let (found, expected) = match self.params.size {
            4 => (worker.fetch(&self.remote, 0, Atomic::Or(0u32))?.into(), self.sent & 0xffff_ffff),
            _ => (worker.fetch(&self.remote, 0, Atomic::Or(0u64))?, self.sent),
        };
        ensure!(found == expected, "{expected} atomics have left the word at {found}");
        Ok(())
    }
}

/// Where the origin says that a one-way round is over: two lines clear of the message.
fn end_marker(params: &Params) -> usize {
    params.size.next_multiple_of(128) + 128
}

impl<M: Memory> Flow for OneSided<M> {
    #[inline(always)]
    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        self.sent += 1;
        let bytes = self.in_flight.bytes;
        // SAFETY: the bytes stay allocated until every access has ended. Only a ping-pong touches
        // them, and its puts are over when they return.
        let request = unsafe {
            match (self.params.call, self.params.size) {
                (Call::Put, size) if self.params.is_ping_pong() => {
                    bytes.cast::<u8>().add(size - 1).write(self.sent as u8);
                    return Ok(worker.put(&self.remote, 0, &*bytes)?);
                }
                (Call::Put, _) => worker.start_put_raw(&self.remote, 0, bytes, None),
                (Call::Get, _) => worker.start_get_raw(&self.remote, 0, bytes),
                (_, 4) => return self.atomic(worker, |word| word as u32),
                _ => return self.atomic(worker, |word| word),
            }
        };
        self.add(worker, request)
    }

    #[inline(always)]
    fn recv(&mut self, worker: &mut Worker) -> Result<()> {
        let last = self.params.size - 1;
        if self.params.is_ping_pong() { self.await_next(worker, last) } else { Ok(()) }
    }

    fn finish_sends(&mut self, worker: &mut Worker) -> Result<()> {
        self.in_flight.wait_down_to(0, worker)?;
        worker.flush(self.peer)?;
        if self.params.is_ping_pong() || self.role == Role::Server {
            return Ok(());
        }
        if self.params.call.is_atomic() {
            self.check_atomics(worker)?;
        }
        self.rounds += 1;
        Ok(worker.put(&self.remote, end_marker(&self.params), &[self.rounds as u8])?)
    }

    #[inline(always)]
    fn finish_recvs(&mut self, worker: &mut Worker) -> Result<()> {
        if self.params.is_ping_pong() || self.role != Role::Server {
            return Ok(());
        }
        self.await_next(worker, end_marker(&self.params))
    }
}
