//! Access that goes on while the caller does something else.
//!
//! Each request's status has the window's owner as its source, the bytes copied as its length, and
//! a fetch's old value as its data.
#![allow(unsafe_code)]

use std::ops::DerefMut;

use stable_deref_trait::StableDeref;

use super::{Atomic, RemoteWindow, Signal, Word, access::put_order};
use crate::{
    api::{Request, Scope, Worker},
    engine::{RawSlice, rma::Order},
    status::Endpoint,
};

impl Worker {
    /// Starts a [`put`](Self::put) of `buffer`, or with a `signal`, a [`put_signal`](Self::put_signal).
    /// If the request is dropped, the put goes on.
    #[inline]
    pub fn start_put<B>(
        &mut self,
        to: &RemoteWindow,
        offset: usize,
        buffer: B,
        signal: Option<Signal>,
    ) -> Request<B>
    where
        B: StableDeref<Target = [u8]> + Send + 'static,
    {
        // SAFETY: `start` keeps the buffer until the operation has ended, and leaking is harmless.
        let bytes = |buffer: &mut B| unsafe { RawSlice::new(&raw const **buffer) };
        self.start(buffer, bytes, |engine, bytes| to.post(engine, put_order(offset, bytes, signal)))
    }

    /// Starts a [`get`](Self::get) that fills `buffer`.
    #[inline]
    pub fn start_get<B>(&mut self, from: &RemoteWindow, offset: usize, buffer: B) -> Request<B>
    where
        B: StableDeref<Target = [u8]> + DerefMut + Send + 'static,
    {
        // SAFETY: as in `start_put`.
        let bytes = |buffer: &mut B| unsafe { RawSlice::new(&raw mut **buffer) };
        self.start(buffer, bytes, |engine, bytes| from.post(engine, Order::get(offset, bytes)))
    }

    /// Starts a [`fetch`](Self::fetch). The old value is the [`data`](crate::Status::data) of its
    /// status. If the request is dropped, the atomic goes on.
    #[inline]
    pub fn start_fetch<T: Word>(
        &mut self,
        from: &RemoteWindow,
        offset: usize,
        atomic: Atomic<T>,
    ) -> Request<()> {
        self.start_raw(|engine| from.post(engine, Order::fetch(offset, atomic.update())))
    }

    /// Starts a [`flush`](Self::flush). Until it ends, it holds later accesses to the endpoint back.
    #[inline]
    pub fn start_flush(&mut self, endpoint: Endpoint) -> Request<()> {
        self.start_raw(|engine| Ok(engine.flush_accesses(engine.peer(endpoint)?)))
    }

    /// Starts a put from memory that the caller manages.
    ///
    /// # Safety
    /// As for [`start_send_raw`](Self::start_send_raw).
    #[inline(always)]
    pub unsafe fn start_put_raw(
        &mut self,
        to: &RemoteWindow,
        offset: usize,
        bytes: *const [u8],
        signal: Option<Signal>,
    ) -> Request<()> {
        // SAFETY: the caller's promise.
        let order = put_order(offset, unsafe { RawSlice::new(bytes) }, signal);
        self.start_raw(
            #[inline(always)]
            |engine| to.post(engine, order),
        )
    }

    /// Starts a get into memory that the caller manages.
    ///
    /// # Safety
    /// As for [`start_recv_raw`](Self::start_recv_raw), where gets count as receives.
    #[inline(always)]
    pub unsafe fn start_get_raw(
        &mut self,
        from: &RemoteWindow,
        offset: usize,
        buffer: *mut [u8],
    ) -> Request<()> {
        // SAFETY: the caller's promise.
        let order = Order::get(offset, unsafe { RawSlice::new(buffer) });
        self.start_raw(
            #[inline(always)]
            |engine| from.post(engine, order),
        )
    }
}

impl<'env> Scope<'_, 'env> {
    /// Starts a put of `bytes`, with a `signal` or none. Dropping the request leaves the operation
    /// to the scope, which waits until the bytes may be reused, and does not flush.
    #[inline]
    pub fn start_put(
        &mut self,
        to: &RemoteWindow,
        offset: usize,
        bytes: &'env [u8],
        signal: Option<Signal>,
    ) -> Request<&'env [u8]> {
        // SAFETY: the bytes are borrowed for longer than the scope, which outlasts the operation.
        let raw = |it: &mut &[u8]| unsafe { RawSlice::new(*it) };
        self.start(bytes, raw, |engine, bytes| to.post(engine, put_order(offset, bytes, signal)))
    }

    /// Starts a get that fills `buffer`. Waiting for the request gives the buffer back, and dropping
    /// it leaves the operation to the scope.
    #[inline]
    pub fn start_get(
        &mut self,
        from: &RemoteWindow,
        offset: usize,
        buffer: &'env mut [u8],
    ) -> Request<&'env mut [u8]> {
        // SAFETY: as in `start_put`, and only a finished request gives the borrow back.
        let raw = |it: &mut &mut [u8]| unsafe { RawSlice::new(&raw mut **it) };
        self.start(buffer, raw, |engine, bytes| from.post(engine, Order::get(offset, bytes)))
    }
}
