//! The default payload: all sends share one buffer and all receives another, which nobody reads.
//!
//! Safe calls cannot lend one buffer to several receives at once, so this uses the raw ones.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem};

use anyhow::Result;
use nearwire::{Request, Worker};

use super::{Flow, Memory, active::ID, style::Style};

pub struct Reused<M, const FLAGGED: bool> {
    pub sends: InFlight<M, FLAGGED>,
    pub recvs: InFlight<M, FLAGGED>,
}

impl<M: Memory, const FLAGGED: bool> Flow for Reused<M, FLAGGED> {
    #[inline(always)]
    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        self.sends.make_room(worker)?;
        let InFlight { style, bytes, .. } = self.sends;
        // SAFETY: the window keeps the bytes allocated, and leaves them alone, until this is done.
        let request = unsafe {
            match style.header() {
                Some(header) => worker.start_send_active_raw(style.peer, ID, header, bytes),
                None => worker.start_send_raw(style.peer, style.envelope(), bytes),
            }
        };
        self.sends.add(worker, request)
    }

    #[inline(always)]
    fn recv(&mut self, worker: &mut Worker) -> Result<()> {
        self.recvs.make_room(worker)?;
        let filter = self.recvs.style.filter(worker)?;
        // SAFETY: as for a send. Raw receives may overlap each other.
        let request = unsafe { worker.start_recv_raw(filter, self.recvs.bytes) };
        self.recvs.add(worker, request)
    }

    fn finish_sends(&mut self, worker: &mut Worker) -> Result<()> {
        self.sends.wait_down_to(0, worker)
    }

    #[inline(always)]
    fn finish_recvs(&mut self, worker: &mut Worker) -> Result<()> {
        self.recvs.wait_down_to(0, worker)
    }
}

/// One buffer and the operations in flight on it.
pub struct InFlight<M, const FLAGGED: bool> {
    /// Owns `bytes`. It is never dereferenced again, and is leaked if a peer may still use it.
    memory: Option<M>,
    pub bytes: *mut [u8],
    in_flight: VecDeque<Request<()>>,
    limit: usize,
    failed: bool,
    style: Style<FLAGGED>,
}

impl<M: Memory, const FLAGGED: bool> InFlight<M, FLAGGED> {
    pub fn new(mut memory: M, limit: usize, style: Style<FLAGGED>) -> Self {
        let (bytes, memory) = (&raw mut *memory, Some(memory));
        Self { memory, bytes, in_flight: VecDeque::new(), limit, failed: false, style }
    }

    #[inline(always)]
    pub fn make_room(&mut self, worker: &mut Worker) -> Result<()> {
        self.wait_down_to(self.limit - 1, worker)
    }

    /// As in `ucx_perftest`, an operation that completes at once takes no place in the window.
    #[inline(always)]
    pub fn add(&mut self, worker: &mut Worker, request: Request<()>) -> Result<()> {
        if worker.is_done(&request) {
            return self.wait(worker, request);
        }
        self.in_flight.push_back(request);
        Ok(())
    }

    #[inline(always)]
    pub fn wait_down_to(&mut self, count: usize, worker: &mut Worker) -> Result<()> {
        while self.in_flight.len() > count
            && let Some(oldest) = self.in_flight.pop_front()
        {
            self.style.sleep_for(worker, &oldest).inspect_err(|_| self.failed = true)?;
            self.wait(worker, oldest)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn wait(&mut self, worker: &mut Worker, request: Request<()>) -> Result<()> {
        worker.wait(request).map(drop).map_err(|failure| {
            self.failed = true;
            failure.error.into()
        })
    }
}

impl<M, const FLAGGED: bool> Drop for InFlight<M, FLAGGED> {
    fn drop(&mut self) {
        if self.failed || !self.in_flight.is_empty() {
            mem::forget(self.memory.take());
        }
    }
}
