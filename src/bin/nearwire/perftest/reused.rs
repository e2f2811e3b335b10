//! The default payload: all sends share one buffer and all receives another, which nobody reads.
//!
//! Safe calls cannot lend one buffer to several receives at once, so this uses the raw ones.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem};

use anyhow::Result;
use nearwire::{Endpoint, Request, Worker};

use super::{
    loops::{Flow, TAG},
    memory::Memory,
};

pub struct Reused<M> {
    peer: Endpoint,
    sends: Window<M>,
    recvs: Window<M>,
}

impl<M: Memory> Reused<M> {
    pub fn new(peer: Endpoint, send: M, recv: M, window: usize) -> Self {
        Self { peer, sends: Window::new(send, window), recvs: Window::new(recv, window) }
    }
}

impl<M: Memory> Flow for Reused<M> {
    #[inline(always)]
    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        self.sends.make_room(worker)?;
        // SAFETY: the window keeps the bytes allocated, and leaves them alone, until this is done.
        let request = unsafe { worker.start_send_raw(self.peer, TAG, self.sends.bytes) };
        self.sends.add(worker, request)
    }

    #[inline(always)]
    fn recv(&mut self, worker: &mut Worker) -> Result<()> {
        self.recvs.make_room(worker)?;
        // SAFETY: as for a send. Raw receives may overlap each other.
        let request = unsafe { worker.start_recv_raw((self.peer, TAG), self.recvs.bytes) };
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
struct Window<M> {
    /// Owns `bytes`. It is never dereferenced again, and is leaked if a peer may still use it.
    memory: Option<M>,
    bytes: *mut [u8],
    in_flight: VecDeque<Request<()>>,
    limit: usize,
    failed: bool,
}

impl<M: Memory> Window<M> {
    fn new(mut memory: M, limit: usize) -> Self {
        let bytes = &raw mut *memory;
        Self { memory: Some(memory), bytes, in_flight: VecDeque::new(), limit, failed: false }
    }

    #[inline(always)]
    fn make_room(&mut self, worker: &mut Worker) -> Result<()> {
        self.wait_down_to(self.limit - 1, worker)
    }

    /// As in `ucx_perftest`, an operation that completes at once takes no place in the window.
    #[inline(always)]
    fn add(&mut self, worker: &mut Worker, request: Request<()>) -> Result<()> {
        if worker.is_done(&request) {
            return self.wait(worker, request);
        }
        self.in_flight.push_back(request);
        Ok(())
    }

    #[inline(always)]
    fn wait_down_to(&mut self, count: usize, worker: &mut Worker) -> Result<()> {
        while self.in_flight.len() > count
            && let Some(oldest) = self.in_flight.pop_front()
        {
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

impl<M> Drop for Window<M> {
    fn drop(&mut self) {
        if self.failed || !self.in_flight.is_empty() {
            mem::forget(self.memory.take());
        }
    }
}
