//! `stream_lat` and `stream_bw`. Writes and reads block, so there is no window.

use std::{
    hint::black_box,
    io::{BufRead, Read, Write},
};

use anyhow::{Result, ensure};
use nearwire::{Endpoint, Worker};

use super::{Flow, Memory, Pair, Params, fresh, style::sleep_until};

pub struct Streamed<M> {
    peer: Endpoint,
    send: M,
    recv: M,
    params: Params,
    sent: u64,
    checked: u64,
}

impl<M: Memory> Streamed<M> {
    pub fn new(pair: &Pair, params: &Params) -> Result<Self> {
        let (one, peer) = (|| M::allocate(&pair.context, params.size), pair.peer);
        Ok(Self { peer, send: one()?, recv: one()?, params: params.clone(), sent: 0, checked: 0 })
    }
}

impl<M: Memory> Flow for Streamed<M> {
    #[inline]
    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        if self.params.flags.fresh {
            fresh::stamp(&mut self.sent, &mut self.send, self.params.corrupt)?;
        }
        Ok(worker.stream(self.peer)?.write_all(&self.send)?)
    }

    #[inline]
    fn recv(&mut self, worker: &mut Worker) -> Result<()> {
        let Params { size, in_place, sleep, .. } = self.params;
        let (fresh, mut filled) = (self.params.flags.fresh, 0);
        while filled < size {
            if sleep {
                sleep_until(worker, |worker| {
                    worker.stream(self.peer).is_ok_and(|mut s| s.is_readable())
                })?;
            }
            let (mut stream, room) = (worker.stream(self.peer)?, &mut self.recv[filled..]);
            let len = if in_place {
                let lent = black_box(stream.fill_buf()?);
                let len = lent.len().min(room.len());
                // The pattern is checked a message at a time.
                if fresh {
                    room[..len].copy_from_slice(&lent[..len]);
                }
                stream.consume(len);
                len
            } else {
                stream.read(room)?
            };
            ensure!(len != 0, "{} has closed its worker", self.peer);
            filled += len;
        }
        if fresh { fresh::check(&mut self.checked, &self.recv, size) } else { Ok(()) }
    }
}
