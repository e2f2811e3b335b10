//! The payload of `--fresh`: a buffer for each message in flight, written before it is sent and
//! checked when it arrives, so that the data really crosses between caches.

use std::{collections::VecDeque, str::FromStr};

use anyhow::{Context as _, Result, bail, ensure};
use nearwire::{Request, Status, Worker};

use super::{Flow, Memory, active::ID, pattern, style::Style};

/// One byte of one message. Messages count from 0, warm-up included.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    message: u64,
    offset: usize,
}

impl FromStr for Spot {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (message, offset) = text.split_once(':').context("expected MESSAGE:OFFSET")?;
        Ok(Self { message: message.parse()?, offset: offset.parse()? })
    }
}

/// Checks the next message, which should have `size` bytes, and counts it.
#[inline]
pub fn check(checked: &mut u64, bytes: &[u8], size: usize) -> Result<()> {
    let (message, len) = (*checked, bytes.len());
    ensure!(len == size, "message {message} has {len} bytes instead of {size}");
    if let Some((offset, expected)) = pattern::mismatch(message, bytes) {
        let found = bytes[offset];
        bail!(
            "message {message} is wrong at offset {offset}: {found:#04x} instead of {expected:#04x}"
        );
    }
    *checked += 1;
    Ok(())
}

pub struct Fresh<M> {
    sends: Pool<M>,
    recvs: Pool<M>,
    sent: u64,
    checked: u64,
    corrupt: Option<Spot>,
    style: Style,
}

/// Buffers that take turns, whatever the route, so that all routes touch as much memory.
struct Pool<M> {
    idle: Vec<M>,
    in_flight: VecDeque<Request<M>>,
}

impl<M: Memory> Pool<M> {
    #[inline]
    fn wait_oldest(&mut self, worker: &mut Worker, style: Style) -> Result<(Status, M)> {
        let oldest = self.in_flight.pop_front().context("no buffer is left")?;
        style.sleep_for(worker, &oldest)?;
        Ok(worker.wait(oldest).map_err(|failure| failure.error)?)
    }
}

impl<M: Memory> Fresh<M> {
    pub fn new(sends: Vec<M>, recvs: Vec<M>, corrupt: Option<Spot>, style: Style) -> Self {
        let [sends, recvs] = [sends, recvs]
            .map(|idle| Pool { in_flight: VecDeque::with_capacity(idle.len()), idle });
        Self { sends, recvs, sent: 0, checked: 0, corrupt, style }
    }

    #[inline]
    fn check_oldest(&mut self, worker: &mut Worker) -> Result<M> {
        let (Status { len, .. }, buffer) = self.recvs.wait_oldest(worker, self.style)?;
        check(&mut self.checked, &buffer[..len], buffer.len())?;
        Ok(buffer)
    }
}

/// Writes the next message, and counts it.
#[inline]
pub fn stamp(sent: &mut u64, bytes: &mut [u8], corrupt: Option<Spot>) -> Result<()> {
    pattern::fill(*sent, bytes);
    if let Some(spot) = corrupt.filter(|spot| spot.message == *sent) {
        *bytes.get_mut(spot.offset).context("--corrupt points past the message")? ^= 1;
    }
    *sent += 1;
    Ok(())
}

impl<M: Memory> Flow for Fresh<M> {
    #[inline]
    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        let style = self.style;
        let mut buffer = match self.sends.idle.pop() {
            Some(buffer) => buffer,
            None => self.sends.wait_oldest(worker, style)?.1,
        };
        stamp(&mut self.sent, &mut buffer, self.corrupt)?;
        self.sends.in_flight.push_back(match style.header() {
            Some(header) => worker.start_send_active(style.peer, ID, header, buffer),
            None => worker.start_send(style.peer, style.envelope(), buffer),
        });
        Ok(())
    }

    #[inline]
    fn recv(&mut self, worker: &mut Worker) -> Result<()> {
        let buffer = match self.recvs.idle.pop() {
            Some(buffer) => buffer,
            None => self.check_oldest(worker)?,
        };
        let filter = self.style.filter(worker)?;
        self.recvs.in_flight.push_back(worker.start_recv(filter, buffer));
        Ok(())
    }

    fn finish_sends(&mut self, worker: &mut Worker) -> Result<()> {
        while !self.sends.in_flight.is_empty() {
            let (_, buffer) = self.sends.wait_oldest(worker, self.style)?;
            self.sends.idle.push(buffer);
        }
        Ok(())
    }

    fn finish_recvs(&mut self, worker: &mut Worker) -> Result<()> {
        while !self.recvs.in_flight.is_empty() {
            let buffer = self.check_oldest(worker)?;
            self.recvs.idle.push(buffer);
        }
        Ok(())
    }
}
