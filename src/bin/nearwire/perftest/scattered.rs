//! `-D iov`: messages that are gathered from parts and scattered into parts, one at a time.

use std::{
    io::{IoSlice, IoSliceMut},
    ops::Range,
};

use anyhow::Result;
use nearwire::Worker;

use super::{Flow, Memory, Pair, Params, fresh, params::Lists, pattern, style::Style};

pub struct Scattered<M> {
    style: Style,
    send: Parts<M>,
    recv: Parts<M>,
    /// With `--fresh`: room for a whole message, and how many have been sent and checked.
    fresh: Option<(Vec<u8>, u64, u64)>,
}

struct Parts<M> {
    memory: M,
    /// In rising order.
    ranges: Vec<Range<usize>>,
}

impl<M: Memory> Parts<M> {
    fn each(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let (mut rest, mut at) = (&mut self.memory[..], 0);
        self.ranges.iter().map(move |range| {
            let part;
            (part, rest) = std::mem::take(&mut rest)[range.start - at..].split_at_mut(range.len());
            at = range.end;
            part
        })
    }
}

impl<M: Memory> Scattered<M> {
    pub fn new(pair: &Pair, params: &Params, lists: &Lists) -> Result<Self> {
        let [send, recv] = lists.clone().map(|ranges| {
            let len = ranges.last().map_or(0, |last| last.end);
            M::allocate(&pair.context, len).map(|memory| Parts { memory, ranges })
        });
        let fresh = params.flags.fresh.then(|| (vec![0; params.size], 0, 0));
        Ok(Self { style: Style::of(pair.peer, params), send: send?, recv: recv?, fresh })
    }
}

impl<M: Memory> Flow for Scattered<M> {
    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        if let Some((whole, sent, _)) = &mut self.fresh {
            pattern::fill(*sent, whole);
            *sent += 1;
            self.send.each().fold(0, |at, part| {
                part.copy_from_slice(&whole[at..at + part.len()]);
                at + part.len()
            });
        }
        let parts: Vec<_> = self.send.each().map(|part| IoSlice::new(part)).collect();
        Ok(worker.send_vectored(self.style.peer, self.style.envelope(), &parts)?)
    }

    fn recv(&mut self, worker: &mut Worker) -> Result<()> {
        let filter = self.style.filter(worker)?;
        let mut parts: Vec<_> = self.recv.each().map(IoSliceMut::new).collect();
        let len = worker.recv_vectored(filter, &mut parts)?.len;
        let Some((whole, _, checked)) = &mut self.fresh else { return Ok(()) };
        whole.clear();
        parts.iter().for_each(|part| whole.extend_from_slice(part));
        fresh::check(checked, &whole[..len], whole.len())
    }
}
