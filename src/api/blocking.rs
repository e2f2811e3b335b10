//! Calls that return when their operation is over.
#![allow(unsafe_code)]

use super::{Buffer, Envelope, Filter, Worker, envelope::claimed, listen::MOST_FOR_STRANGERS};
use crate::{
    engine::{Found, Memory, Refusal},
    error::{Error, Result},
    status::{Endpoint, Status},
};

/// A longer staging buffer is freed after use.
const KEEP_STAGING: usize = 16 << 20;
/// The most that is staged on a peer's word, which may be garbled.
const MOST_STAGED: usize = 1 << 30;

impl Worker {
    /// Sends a message, and returns once `bytes` may be reused. From then on the message is
    /// delivered even if this process exits.
    ///
    /// A message of up to 8 KiB needs no receive, unless 3 MiB are already waiting for theirs and the
    /// peer is not waiting for this worker. It does wait for the peer to make progress when the ring is
    /// full, and a new ring holds only 20 KiB.
    /// A longer message may wait until it is received, so two peers must not both `send` one
    /// first: use a [`scope`](Self::scope).
    #[inline]
    pub fn send(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        bytes: &[u8],
    ) -> Result<()> {
        // SAFETY: `complete` neither returns nor unwinds while the operation is unfinished.
        let (envelope, memory) = (envelope.into(), unsafe { Memory::new(bytes) });
        self.complete(
            #[inline(always)]
            |engine| envelope.post(engine, to, memory),
        )
        .map(drop)
    }

    /// Receives the next message that `filter` accepts into the start of `buffer`.
    ///
    /// It fails if the filter's source is lost. With any source it fails, once, when a peer has
    /// died and no other is left. Peers that only close never fail it, since new ones may come.
    #[inline]
    pub fn recv(&mut self, filter: impl Into<Filter>, buffer: &mut [u8]) -> Result<Status> {
        // SAFETY: as in `send`.
        let (filter, memory) = (filter.into(), unsafe { Memory::new(&raw mut *buffer) });
        self.complete(
            #[inline(always)]
            |engine| filter.post(engine, memory),
        )
    }

    /// Like [`send`](Self::send), but `write` makes the message where it is sent from: in the
    /// lane if it has at most 8 KiB and there is room, and otherwise in the shared heap.
    ///
    /// `write` gets `len` bytes of old data, and should overwrite them all.
    #[inline]
    pub fn send_with(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        len: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let envelope = envelope.into();
        let peer = self.core.enter(|engine| {
            engine.prepare_send();
            engine.may_block().and(engine.peer(to))
        })?;
        let mut write = Some(write);
        let mut write_once =
            |room: &mut [u8]| write.take().into_iter().for_each(|write| write(room));
        // No operation has begun, so a panic in `write` leaves the worker usable.
        if !envelope.synchronous
            && self.core.lock().inject_with(peer, envelope.label, len, &mut write_once)
        {
            return Ok(());
        }
        self.staged(len, |worker, room| {
            // The old data may be other peers'.
            if worker.core.lock().is_untrusted(peer) {
                room.fill(0);
            }
            write_once(room);
            worker.send(to, envelope, room)
        })
    }

    /// Like [`recv`](Self::recv), but lends the message to `read`, and so needs no buffer.
    /// An eager message of up to 16 KiB is read where it arrived, with no copy.
    ///
    /// A message of more than 1 GiB, or 16 MiB from an untrusted client, gives [`Error::Truncated`](crate::Error::Truncated) with its status, and
    /// is left for a `recv` with the same [`Filter`].
    #[inline]
    pub fn recv_with<R>(
        &mut self,
        filter: impl Into<Filter>,
        read: impl FnOnce(Status, &[u8]) -> R,
    ) -> Result<R> {
        let filter = filter.into();
        let pattern = self.core.enter(|engine| engine.may_block().and(filter.pattern(engine)))?;
        loop {
            let found = match filter.claimed {
                Some(claim) => Found::Stored(claim.0, claimed(&mut self.core.lock(), claim)?),
                None => self.wait_for_message(&pattern)?,
            };
            let status = self.status(found.message());
            match found {
                Found::InLane(message) => {
                    if let Some(bytes) = self.core.lend(|engine| engine.take_in_lane(&message)) {
                        let result = read(status, bytes);
                        self.core.end_loan();
                        return Ok(result);
                    }
                }
                Found::Stored(serial, _) => {
                    if let Some(bytes) =
                        self.core.enter_again(|it| it.take_stored(serial)).flatten()
                    {
                        return Ok(read(status, &bytes));
                    }
                }
            }
            let is_too_long = status.len > MOST_FOR_STRANGERS
                && self.core.lock().is_untrusted(found.message().source);
            if is_too_long || status.len > MOST_STAGED {
                return Err(Error::Truncated { status, capacity: 0 });
            }
            let mut room = self.take_staging(status.len)?;
            // SAFETY: as in `send`.
            let memory = unsafe { Memory::new(&raw mut room[..status.len]) };
            let received = self.complete(|engine| {
                // Its sender may have withdrawn the message since, through the service.
                let is_next = filter.claimed.is_some()
                    || engine.find(&pattern).is_some_and(|it| it.message() == found.message());
                let filter = filter.source(status.source);
                if is_next { filter.post(engine, memory) } else { Err(Refusal::WouldBlock) }
            });
            if !matches!(received, Err(Error::WouldBlock)) {
                let result = received.map(|status| read(status, &room[..status.len]));
                self.keep_staging(room);
                return result;
            }
        }
    }

    pub(super) fn staged<R>(
        &mut self,
        len: usize,
        work: impl FnOnce(&mut Self, &mut [u8]) -> Result<R>,
    ) -> Result<R> {
        let mut buffer = self.take_staging(len)?;
        let result = work(self, &mut buffer[..len]);
        self.keep_staging(buffer);
        result
    }

    fn take_staging(&mut self, len: usize) -> Result<Buffer> {
        let spare = self.staging.take().filter(|buffer| buffer.len() >= len);
        spare.map_or_else(|| self.buffer(len), Ok)
    }

    fn keep_staging(&mut self, buffer: Buffer) {
        self.staging = Some(buffer).filter(|buffer| buffer.len() <= KEEP_STAGING);
    }
}
