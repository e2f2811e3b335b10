//! Latency and bandwidth between ranks 0 and 1.
#![allow(unsafe_code)]

use std::time::Instant;

use anyhow::{Result, bail};
use nearwire::{Endpoint, Group, Job, Request};

use super::{Test, Trial, memory::Arrays};
use crate::perftest::pattern;

const MESSAGE: u64 = 1;
const ANSWER: u64 = 2;

/// The seconds that a message takes, in either direction.
pub(super) fn measure(job: &mut Job, world: &Group, trial: Trial, mem: &mut Arrays) -> Result<f64> {
    let (rank, [input, output]) = (job.rank(), mem.parts(trial));
    let other = job.endpoint(1 - rank)?;
    let mut side = Side { job, other, trial, requests: Vec::new() };
    world.barrier(side.job)?;
    (0..trial.warmup).try_for_each(|_| side.round(input, output))?;
    let start = Instant::now();
    (0..trial.iterations).try_for_each(|_| side.round(input, output))?;
    let seconds = start.elapsed().as_secs_f64();

    for round in (0..trial.iterations).filter(|_| trial.check) {
        pattern::fill(2 * round + rank as u64, input);
        side.round(input, output)?;
        let has_received = trial.test != Test::Bw || rank == 1;
        let wrong = pattern::mismatch(2 * round + 1 - rank as u64, output).filter(|_| has_received);
        if let Some((offset, _)) = wrong {
            bail!("the message of round {round} is wrong at byte {offset}");
        }
    }
    let messages = match trial.test {
        Test::Bw => trial.window,
        Test::Bibw => 2 * trial.window,
        _ => 2,
    };
    Ok(seconds / trial.iterations as f64 / messages as f64)
}

struct Side<'a> {
    job: &'a mut Job,
    other: Endpoint,
    trial: Trial,
    requests: Vec<Request<()>>,
}

impl Side<'_> {
    /// A ping-pong, or a window of messages.
    fn round(&mut self, input: &[u8], output: &mut [u8]) -> nearwire::Result<()> {
        let other = self.other;
        match (self.trial.test, self.job.rank() == 0) {
            (Test::Bibw, _) => self.window(Some(input), Some(output)),
            (Test::Bw, true) => {
                self.window(Some(input), None)?;
                self.job.recv((other, ANSWER), &mut [0; 4]).map(drop)
            }
            (Test::Bw, false) => {
                self.window(None, Some(output))?;
                self.job.send(other, ANSWER, &[0; 4])
            }
            (_, true) => {
                self.job.send(other, MESSAGE, input)?;
                self.job.recv((other, MESSAGE), output).map(drop)
            }
            (_, false) => {
                self.job.recv((other, MESSAGE), output)?;
                self.job.send(other, MESSAGE, input)
            }
        }
    }

    /// All its receives share one buffer, as OSU's do.
    fn window(&mut self, input: Option<&[u8]>, output: Option<&mut [u8]>) -> nearwire::Result<()> {
        let Self { job, other, trial, requests } = self;
        if let Some(output) = output.map(|output| &raw mut *output) {
            // SAFETY: every request is waited for below, and only receives touch the bytes till then.
            let receive = |_| unsafe { job.start_recv_raw((*other, MESSAGE), output) };
            requests.extend((0..trial.window).map(receive));
        }
        if let Some(input) = input {
            // SAFETY: every request is waited for below, and the bytes are borrowed till then.
            let send = |_| unsafe { job.start_send_raw(*other, MESSAGE, input) };
            requests.extend((0..trial.window).map(send));
        }
        let mut end = Ok(());
        for request in requests.drain(..) {
            if let Err(failed) = job.wait(request) {
                end = Err(failed.error);
            }
        }
        end
    }
}
