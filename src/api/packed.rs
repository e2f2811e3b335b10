//! Messages that are not contiguous: lists of buffers, and what the caller packs in pieces.
#![allow(unsafe_code)]

use std::{
    io::{IoSlice, IoSliceMut},
    ops::{Deref, DerefMut, Range},
};

use super::{Envelope, Filter, Request, Scope, Worker};
use crate::{
    engine::{Memory, Pack, Unpack},
    error::Result,
    shm::copy::copy_slice,
    status::{Endpoint, Status},
};

/// Several buffers as one message: a `Vec` or a slice of them. A receive fills each before the next,
/// and its buffers need not be cut as the sender's were.
///
/// ```
/// use nearwire::List;
///
/// # let mut worker = nearwire::Context::new()?.worker()?;
/// # let peer = worker.connect(&worker.address())?;
/// let receive = worker.start_recv_packed(7, Box::new(List::new(vec![vec![0; 2], vec![0; 6]])));
/// let send = worker.start_send_packed(peer, 7, Box::new(List::new(vec![&b"head"[..], b"body"])));
/// worker.wait(send)?;
/// let (_, list) = worker.wait(receive)?;
/// assert_eq!(list.into_inner(), [&b"he"[..], b"adbody"]);
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct List<L> {
    buffers: L,
    /// The buffer in which the last piece ended.
    current: usize,
    /// Where in the message that buffer starts.
    start: usize,
}

impl<B: Deref<Target = [u8]>, L: Deref<Target = [B]>> List<L> {
    /// Nothing is copied.
    pub fn new(buffers: L) -> Self {
        Self { buffers, current: 0, start: 0 }
    }

    /// Gives the buffers back.
    pub fn into_inner(self) -> L {
        self.buffers
    }

    /// Makes current the buffer that holds the byte at `offset`, and gives up to `most` bytes of it.
    fn seek(&mut self, offset: usize, most: usize) -> Range<usize> {
        if offset < self.start {
            (self.current, self.start) = (0, 0);
        }
        while offset - self.start >= self.buffers[self.current].len() {
            self.start += self.buffers[self.current].len();
            self.current += 1;
        }
        let from = offset - self.start;
        from..self.buffers[self.current].len().min(from + most)
    }
}

impl<B: Deref<Target = [u8]>, L: Deref<Target = [B]>> Pack for List<L> {
    fn packed_len(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.len()).fold(0, usize::saturating_add)
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) {
        let mut done = 0;
        while done < room.len() {
            let range = self.seek(offset + done, room.len() - done);
            let part = &self.buffers[self.current][range];
            copy_slice(part, &mut room[done..][..part.len()]);
            done += part.len();
        }
    }
}

impl<B: DerefMut<Target = [u8]>, L: DerefMut<Target = [B]>> Unpack for List<L> {
    fn capacity(&self) -> usize {
        self.packed_len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        let mut done = 0;
        while done < bytes.len() {
            let range = self.seek(offset + done, bytes.len() - done);
            let part = &mut self.buffers[self.current][range];
            copy_slice(&bytes[done..][..part.len()], part);
            done += part.len();
        }
    }
}

impl Worker {
    /// Like [`send`](Self::send), of the `parts` one after another as one message. They are gathered
    /// straight into the lane, as a [`List`] is.
    pub fn send_vectored(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        parts: &[IoSlice<'_>],
    ) -> Result<()> {
        if let [whole] = parts {
            return self.send(to, envelope, whole);
        }
        let (envelope, mut list) = (envelope.into(), List::new(parts));
        // SAFETY: the list outlives `complete`, and its parts can be read from any thread.
        let memory = unsafe { Memory::packed(&mut list) };
        self.complete(|engine| envelope.post(engine, to, memory)).map(drop)
    }

    /// Like [`recv`](Self::recv), filling each of the `parts` before the next. They need not be cut
    /// as the sender's were.
    pub fn recv_vectored(
        &mut self,
        filter: impl Into<Filter>,
        parts: &mut [IoSliceMut<'_>],
    ) -> Result<Status> {
        if let [whole] = parts {
            return self.recv(filter, whole);
        }
        let (filter, mut list) = (filter.into(), List::new(parts));
        // SAFETY: as in `send_vectored`.
        let memory = unsafe { Memory::unpacked(&mut list) };
        self.complete(|engine| filter.post(engine, memory))
    }

    /// Starts to send a [`List`], or whatever else can [`Pack`] itself. The pieces are packed inside this
    /// worker's calls, and go through the lane. Any kind of receive can take the message.
    pub fn start_send_packed<P>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        source: Box<P>,
    ) -> Request<Box<P>>
    where
        P: Pack + Send + 'static,
    {
        let envelope = envelope.into();
        // SAFETY: `start` keeps the box until the operation has ended.
        let memory = |it: &mut Box<P>| unsafe { Memory::packed(&mut **it) };
        self.start(source, memory, |engine, memory| envelope.post(engine, to, memory))
    }

    /// Starts to receive into a [`List`], or whatever else can [`Unpack`] a message. Any kind of send can
    /// have made the message.
    pub fn start_recv_packed<U>(
        &mut self,
        filter: impl Into<Filter>,
        target: Box<U>,
    ) -> Request<Box<U>>
    where
        U: Unpack + Send + 'static,
    {
        let filter = filter.into();
        // SAFETY: as in `start_send_packed`.
        let memory = |it: &mut Box<U>| unsafe { Memory::unpacked(&mut **it) };
        self.start(target, memory, |engine, memory| filter.post(engine, memory))
    }
}

impl<'env> Scope<'_, 'env> {
    /// [`Worker::start_send_packed`], from a borrowed source.
    pub fn start_send_packed<P: Pack + Send>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        source: &'env mut P,
    ) -> Request<&'env mut P> {
        let envelope = envelope.into();
        // SAFETY: it is borrowed for longer than the scope, which outlasts the operation.
        let memory = |it: &mut &mut P| unsafe { Memory::packed(*it) };
        self.start(source, memory, |engine, memory| envelope.post(engine, to, memory))
    }

    /// [`Worker::start_recv_packed`], into a borrowed target.
    pub fn start_recv_packed<U: Unpack + Send>(
        &mut self,
        filter: impl Into<Filter>,
        target: &'env mut U,
    ) -> Request<&'env mut U> {
        let filter = filter.into();
        // SAFETY: as in `start_send_packed`.
        let memory = |it: &mut &mut U| unsafe { Memory::unpacked(*it) };
        self.start(target, memory, |engine, memory| filter.post(engine, memory))
    }
}
