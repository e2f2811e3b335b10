//! The timed loops, and the warm-up and barriers around them.

use std::time::{Duration, Instant};

use anyhow::Result;
use nearwire::{Envelope, Filter, Worker};

use super::{
    Pair, Params, Role, Row,
    meter::{Meter, OnRow},
};

/// The context of barriers and set-up, which no wildcard of a test can match.
pub const CONTROL: u32 = 1;

/// A window of sends to the peer and a window of receives from it.
pub trait Flow {
    /// Waits for room in the window, then starts a send.
    fn send(&mut self, worker: &mut Worker) -> Result<()>;
    /// Waits for room in the window, then posts a receive.
    fn recv(&mut self, worker: &mut Worker) -> Result<()>;
    fn finish_sends(&mut self, _: &mut Worker) -> Result<()> {
        Ok(())
    }
    fn finish_recvs(&mut self, _: &mut Worker) -> Result<()> {
        Ok(())
    }
}

/// What one side does in an iteration.
#[derive(Clone, Copy)]
pub enum Step {
    Ping,
    Pong,
    Send,
    Recv,
    SendAndRecv,
}

/// Hides the type of a [`Flow`] outside its loops, so that they make no `dyn` call.
pub trait Repeat {
    fn repeat(&mut self, step: Step, worker: &mut Worker, meter: &mut Meter) -> Result<()>;
    /// Follows the last round, on both sides, and checks what is left to check.
    fn end(&mut self, _: &mut Worker) -> Result<()> {
        Ok(())
    }
}

impl<F: Flow> Repeat for F {
    fn repeat(&mut self, step: Step, worker: &mut Worker, meter: &mut Meter) -> Result<()> {
        if meter.params.locked {
            return worker.share(|shared| {
                meter.time(|| shared.with(|worker| step.take(self, worker)))?;
                shared.with(|it| self.finish_recvs(it).and_then(|()| self.finish_sends(it)))
            })?;
        }
        match step {
            Step::Ping => meter.time(|| Step::Ping.take(self, worker)),
            Step::Pong => meter.time(|| Step::Pong.take(self, worker)),
            Step::Send => meter.time(|| Step::Send.take(self, worker)),
            Step::Recv => meter.time(|| Step::Recv.take(self, worker)),
            Step::SendAndRecv => meter.time(|| Step::SendAndRecv.take(self, worker)),
        }?;
        self.finish_recvs(worker)?;
        self.finish_sends(worker)
    }
}

impl Step {
    #[inline(always)]
    fn take(self, flow: &mut impl Flow, worker: &mut Worker) -> Result<()> {
        if matches!(self, Self::Ping | Self::Send | Self::SendAndRecv) {
            flow.send(worker)?;
        }
        if !matches!(self, Self::Send) {
            flow.recv(worker)?;
        }
        if matches!(self, Self::Ping | Self::Pong) {
            flow.finish_recvs(worker)?;
        }
        if matches!(self, Self::Pong) { flow.send(worker) } else { Ok(()) }
    }
}

/// A test with its buffers. Both sides must make the same calls on it.
pub struct Prepared<'a> {
    pub pair: &'a mut Pair,
    pub params: &'a Params,
    pub flow: Box<dyn Repeat>,
}

impl Prepared<'_> {
    /// Runs rounds of 1, 2, 4... iterations until either limit is passed, and returns the last.
    pub fn warm_up(&mut self, iterations: u64, time: Duration) -> Result<Row> {
        // The peer may still be allocating, which must not count against the time.
        self.barrier(true)?;
        let start = Instant::now();
        let (mut done, mut last) = (0, Row::default());
        while done < iterations && self.barrier(start.elapsed() < time)? {
            last = self.measure(done + 1, &mut |_| Ok(()))?;
            done = 2 * done + 1;
        }
        Ok(last)
    }

    /// Times `iterations`, of which there must be one or more.
    pub fn measure(&mut self, iterations: u64, on_row: OnRow) -> Result<Row> {
        let step = match (self.params.is_ping_pong(), self.pair.role) {
            (true, Role::Server | Role::Loopback) => Step::Ping,
            (true, Role::Client) => Step::Pong,
            (false, Role::Client) => Step::Send,
            (false, Role::Server) => Step::Recv,
            (false, Role::Loopback) => Step::SendAndRecv,
        };
        let mut meter = Meter::new(self.params, iterations, on_row);
        self.barrier(true)?;
        self.flow.repeat(step, &mut self.pair.worker, &mut meter)?;
        // A stream's time runs until the receiver has all of it.
        match step {
            Step::Recv => self.send_vote(true)?,
            Step::Send => _ = self.recv_vote()?,
            _ => {}
        }
        let row = meter.row_after(iterations);
        // Neither side reports success before the other has checked its last message.
        self.barrier(true)?;
        Ok(row)
    }

    /// Waits for the peer, and returns whether both sides voted yes.
    fn barrier(&mut self, vote: bool) -> Result<bool> {
        // The sides take turns, as a blocking send may wait for its receive.
        if self.pair.role == Role::Client {
            self.send_vote(vote)?;
        }
        let theirs = self.pair.role == Role::Loopback || self.recv_vote()?;
        if self.pair.role == Role::Server {
            self.send_vote(vote)?;
        }
        Ok(vote && theirs)
    }

    fn send_vote(&mut self, vote: bool) -> Result<()> {
        let envelope = Envelope::new(0).context(CONTROL);
        Ok(self.pair.worker.send(self.pair.peer, envelope, &[u8::from(vote)])?)
    }

    fn recv_vote(&mut self) -> Result<bool> {
        let mut vote = [0];
        self.pair.worker.recv(Filter::from(self.pair.peer).context(CONTROL), &mut vote)?;
        Ok(vote != [0])
    }
}
