//! The batches of messages that are timed. The second rank leads: it orders each, and has the clock.

use std::{
    io,
    ops::DerefMut,
    time::{Duration, Instant},
};

use super::{Case, Data, Pattern};
use crate::{Endpoint, Error, Result, Worker, protocol::EAGER_FLOOR, route::Buffers};

/// Orders are empty, so that no eager limit holds them up.
const GO: u64 = 1;
pub(super) const STOP: u64 = 2;
const DATA: u64 = 3;
const LINE: usize = 64;

type Bytes = Box<dyn DerefMut<Target = [u8]>>;

pub(super) struct Side {
    pub(super) worker: Worker,
    pub(super) peer: Endpoint,
    case: Case,
    leads: bool,
    /// A slot for each message that is under way at once. The unused one of a stream has none.
    outbox: Bytes,
    inbox: Bytes,
    /// What fresh messages now hold. Both sides count alike.
    stamp: u64,
}

/// The messages that a side sends in one batch: up to 4 MiB, and more of short ones.
fn batch(size: usize) -> usize {
    ((256 << 10) / size).clamp(16, 64).min((4 << 20) / size).max(1)
}

impl Side {
    pub(super) fn new(mut worker: Worker, peer: Endpoint, case: Case, leads: bool) -> Result<Self> {
        let slots = if case.pattern == Pattern::PingPong { 1 } else { batch(case.size) };
        // Shorter buffers are not registered with an HCA.
        let room = (slots * case.size.next_multiple_of(LINE)).max(2 * EAGER_FLOOR);
        let mut allocate = |sends: bool| -> Result<Bytes> {
            let mut bytes: Bytes = match case.buffers {
                _ if case.pattern == Pattern::Stream && sends == leads => Box::new(Vec::new()),
                Buffers::Heap if sends => Box::new(worker.buffer_to(peer, room)?),
                Buffers::Heap => Box::new(worker.buffer_from(peer, room)?),
                Buffers::Malloc => Box::new(vec![0; room]),
            };
            // Pages that have never been written are all one page.
            bytes.fill(1);
            Ok(bytes)
        };
        let (outbox, inbox) = (allocate(true)?, allocate(false)?);
        Ok(Self { worker, peer, case, leads, outbox, inbox, stamp: 0 })
    }

    /// Runs `fewest` batches or more for `time`, and gives each one's nanoseconds for a message.
    pub(super) fn lead(&mut self, fewest: usize, time: Duration) -> Result<Vec<f32>> {
        let ways = if self.case.pattern == Pattern::Stream { 1 } else { 2 };
        let (first, mut times) = (Instant::now(), Vec::new());
        while times.len() < fewest || first.elapsed() < time {
            let start = Instant::now();
            self.run()?;
            let nanoseconds = start.elapsed().as_nanos().max(1);
            times.push(nanoseconds as f32 / (ways * batch(self.case.size)) as f32);
        }
        Ok(times)
    }

    pub(super) fn follow(mut self) -> Result<()> {
        while self.worker.recv(self.peer, &mut [])?.tag == GO {
            self.run()?;
        }
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        if self.case.pattern == Pattern::PingPong { self.ping_pong() } else { self.stream() }
    }

    fn stream(&mut self) -> Result<()> {
        let (Self { peer, leads, .. }, Case { size, data, .. }) = (&*self, self.case);
        let (peer, leads, stamp) = (*peer, *leads, next(&mut self.stamp));
        let [outbox, inbox] = [&mut self.outbox, &mut self.inbox].map(|bytes| {
            let slots = bytes.chunks_mut(size.next_multiple_of(LINE));
            slots.take(batch(size)).map(move |slot| &mut slot[..size])
        });
        self.worker.scope(|scope| {
            let receives = Vec::from_iter(inbox.map(|slot| scope.start_recv((peer, DATA), slot)));
            if leads {
                scope.send(peer, GO, &[])?;
            }
            for slot in outbox {
                data.write(stamp, slot);
                _ = scope.start_send(peer, DATA, slot);
            }
            receives.into_iter().try_for_each(|receive| {
                data.check(stamp, scope.wait(receive).map_err(|failed| failed.error)?.1)
            })
        })
    }

    fn ping_pong(&mut self) -> Result<()> {
        let Case { size, data, .. } = self.case;
        let (outbox, inbox) = (&mut self.outbox[..size], &mut self.inbox[..size]);
        if self.leads {
            self.worker.send(self.peer, GO, &[])?;
        }
        for _ in 0..batch(size) {
            let stamp = next(&mut self.stamp);
            for sends in [self.leads, !self.leads] {
                if sends {
                    data.write(stamp, outbox);
                    self.worker.send(self.peer, DATA, outbox)?;
                } else {
                    self.worker.recv((self.peer, DATA), inbox)?;
                    data.check(stamp, inbox)?;
                }
            }
        }
        Ok(())
    }
}

/// Every byte differs from the last stamp's. The bytes differ from each other too, so writing is no
/// `memset`, which would bypass the caches.
fn next(stamp: &mut u64) -> u64 {
    *stamp = stamp.wrapping_add(0x9e37_79b9_7f4a_7c15);
    *stamp
}

impl Data {
    fn write(self, stamp: u64, message: &mut [u8]) {
        if self == Self::Fresh {
            let (words, tail) = message.as_chunks_mut();
            words.fill(stamp.to_ne_bytes());
            tail.fill(stamp as u8);
        }
    }

    fn check(self, stamp: u64, message: &[u8]) -> Result<()> {
        let (words, tail) = message.as_chunks();
        // With no early exit, the loop is vectorised.
        let wrong = || words.iter().fold(0, |bits, word| bits | u64::from_ne_bytes(*word) ^ stamp);
        if self == Self::Hot || (wrong() == 0 && tail.iter().all(|&byte| byte == stamp as u8)) {
            return Ok(());
        }
        Err(Error::system("measure")(io::Error::other("a message arrived with wrong bytes")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_damaged_message_is_found() {
        let mut stamp = 0;
        for size in 1..40 {
            let mut message = vec![0; size];
            Data::Fresh.write(next(&mut stamp), &mut message);
            assert!(Data::Fresh.check(stamp, &message).is_ok());
            assert!(Data::Fresh.check(next(&mut { stamp }), &message).is_err());
            for at in 0..size {
                let mut damaged = message.clone();
                damaged[at] ^= 4;
                assert!(Data::Fresh.check(stamp, &damaged).is_err());
            }
        }
    }
}
