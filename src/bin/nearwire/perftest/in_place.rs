//! `-r recv_data` in a tag test: the receiver reads each message where it arrived.

use std::hint::black_box;

use anyhow::Result;
use nearwire::Worker;

use super::{Flow, fresh, style::Style};

pub struct InPlace<F, const FLAGGED: bool> {
    /// Only sends.
    pub sender: F,
    pub style: Style<FLAGGED>,
    pub size: usize,
    /// With `--fresh`, the number of the next message.
    pub checked: Option<u64>,
}

impl<F: Flow, const FLAGGED: bool> Flow for InPlace<F, FLAGGED> {
    #[inline(always)]
    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        self.sender.send(worker)
    }

    #[inline(always)]
    fn recv(&mut self, worker: &mut Worker) -> Result<()> {
        let filter = self.style.filter(worker)?;
        worker.recv_with(filter, |_, bytes| match &mut self.checked {
            Some(checked) => fresh::check(checked, bytes, self.size),
            None => {
                black_box(bytes);
                Ok(())
            }
        })?
    }

    fn finish_sends(&mut self, worker: &mut Worker) -> Result<()> {
        self.sender.finish_sends(worker)
    }
}
