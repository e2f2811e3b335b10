//! Puts, gets and atomics.

use std::ffi::c_void;

use super::{
    arguments::{endpoint, handle, input, nw_endpoint, offer, options, output, source, span},
    error::{Fault, Outcome, guard, nw_error},
    requests::{nw_request, start},
    windows::{nw_remote, nw_window},
    worker::{enter, nw_worker},
};
use crate::{
    Atomic, Signal,
    api::put_order,
    engine::{Engine, RawSlice, rma::Order},
    protocol::rma::Update,
};

/// An atomic change to a word: one of NW_ATOMIC_*. The word must be aligned to its size.
pub type nw_atomic_op = u32;
/// Adds, and wraps around.
pub const NW_ATOMIC_ADD: nw_atomic_op = 1;
/// Bitwise and.
pub const NW_ATOMIC_AND: nw_atomic_op = 2;
/// Bitwise or.
pub const NW_ATOMIC_OR: nw_atomic_op = 3;
/// Bitwise exclusive or.
pub const NW_ATOMIC_XOR: nw_atomic_op = 4;
/// Stores the operand.
pub const NW_ATOMIC_SWAP: nw_atomic_op = 5;
/// Stores the operand if the word holds `expected`.
pub const NW_ATOMIC_COMPARE_SWAP: nw_atomic_op = 6;

/// An atomic, and the word that it changes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_atomic {
    /// Of the word in the window.
    pub offset: usize,
    /// Of the word in bytes: 4 or 8.
    pub width: u32,
    /// What to do.
    pub op: nw_atomic_op,
    /// What to do it with.
    pub operand: u64,
    /// For NW_ATOMIC_COMPARE_SWAP.
    pub expected: u64,
}

/// Options of a put.
#[repr(C)]
pub struct nw_put_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// If its `op` is not 0, an atomic of width 8 that follows. Whoever sees it sees the bytes.
    pub signal: nw_atomic,
}

impl nw_atomic {
    #[inline]
    fn change<T: TryFrom<u64>>(self) -> Outcome<Atomic<T>> {
        let too_wide = |_| Fault::Argument("an operand does not fit a word of 4 bytes; mask it");
        let new = T::try_from(self.operand).map_err(too_wide)?;
        Ok(match self.op {
            NW_ATOMIC_ADD => Atomic::Add(new),
            NW_ATOMIC_AND => Atomic::And(new),
            NW_ATOMIC_OR => Atomic::Or(new),
            NW_ATOMIC_XOR => Atomic::Xor(new),
            NW_ATOMIC_SWAP => Atomic::Swap(new),
            NW_ATOMIC_COMPARE_SWAP => {
                Atomic::CompareSwap { expected: T::try_from(self.expected).map_err(too_wide)?, new }
            }
            _ => return Err(Fault::Argument("the atomic's `op` is not one of NW_ATOMIC_*")),
        })
    }

    #[inline]
    fn update(self) -> Outcome<Update> {
        match self.width {
            4 => self.change::<u32>().map(Atomic::update),
            8 => self.change::<u64>().map(Atomic::update),
            _ => Err(Fault::Argument("the atomic's `width` is in bytes; make it 4 or 8")),
        }
    }
}

/// # Safety
/// The header's terms.
#[inline(always)]
unsafe fn signal(given: *const nw_put_options) -> Outcome<Option<Signal>> {
    // SAFETY: the caller's promise.
    match unsafe { options(given) }?.signal {
        nw_atomic { op: 0, .. } => Ok(None),
        signal @ nw_atomic { width: 8, .. } => Ok(Some((signal.offset, signal.change()?))),
        _ => Err(Fault::Argument("a signal's `width` must be 8")),
    }
}

/// Copies bytes into the window, and returns once they may be reused. `nw_flush` waits for them to
/// arrive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_put(
    worker: *mut nw_worker,
    remote: *const nw_remote,
    offset: usize,
    bytes: *const c_void,
    len: usize,
    options: *const nw_put_options,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (to, bytes) = (&handle(remote, "remote")?.0, input(bytes, len)?);
        Ok(match signal(options)? {
            Some(signal) => enter(worker)?.put_signal(to, offset, bytes, signal),
            None => enter(worker)?.put(to, offset, bytes),
        }?)
    })
}

/// Starts a put.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_put(
    worker: *mut nw_worker,
    remote: *const nw_remote,
    offset: usize,
    bytes: *const c_void,
    len: usize,
    options: *const nw_put_options,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms, by which the bytes outlast the request.
    unsafe {
        start(worker, request, || {
            let (to, bytes) = (&handle(remote, "remote")?.0, RawSlice::new(span(bytes, len)?));
            let order = put_order(offset, bytes, signal(options)?);
            Ok(move |engine: &mut Engine| to.post(engine, order))
        })
    }
}

/// Fills the buffer from the window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_get(
    worker: *mut nw_worker,
    remote: *const nw_remote,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        Ok(enter(worker)?.get(&handle(remote, "remote")?.0, offset, output(buffer, len)?)?)
    })
}

/// Starts a get.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_get(
    worker: *mut nw_worker,
    remote: *const nw_remote,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms, by which the buffer outlasts the request.
    unsafe {
        start(worker, request, || {
            let (from, buffer) = (&handle(remote, "remote")?.0, RawSlice::new(span(buffer, len)?));
            Ok(move |engine: &mut Engine| from.post(engine, Order::get(offset, buffer)))
        })
    }
}

/// Changes a word atomically, and gives its old value. If `old` is NULL it does not wait for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_fetch(
    worker: *mut nw_worker,
    remote: *const nw_remote,
    atomic: nw_atomic,
    old: *mut u64,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (host, to) = (enter(worker)?, &handle(remote, "remote")?.0);
        let make = if old.is_null() { Order::atomic } else { Order::fetch };
        let order = make(atomic.offset, atomic.update()?);
        offer(old, host.complete(|engine| to.post(engine, order))?.data);
        Ok(())
    })
}

/// Starts a fetch. The old value is the `data` of its status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_fetch(
    worker: *mut nw_worker,
    remote: *const nw_remote,
    atomic: nw_atomic,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        start(worker, request, || {
            let (from, order) =
                (&handle(remote, "remote")?.0, Order::fetch(atomic.offset, atomic.update()?));
            Ok(move |engine: &mut Engine| from.post(engine, order))
        })
    }
}

/// Changes a word of one's own window, atomically with respect to peers. `old` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_window_fetch(
    window: *const nw_window,
    atomic: nw_atomic,
    old: *mut u64,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let window = &handle(window, "window")?.window;
        offer(old, window.update(atomic.offset, atomic.update()?)?);
        Ok(())
    })
}

/// Makes the accesses to the peer's windows so far take effect before later ones. It does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_fence(worker: *mut nw_worker, peer: nw_endpoint) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| Ok(unsafe { enter(worker) }?.fence(endpoint(peer))?))
}

/// Waits until the accesses to the peer's windows have taken effect, or with NW_ANY_SOURCE, to all
/// peers'. It reports a put or atomic that failed after its own call had returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_flush(worker: *mut nw_worker, peer: nw_endpoint) -> nw_error {
    guard(|| {
        // SAFETY: the header's terms.
        let host = unsafe { enter(worker) }?;
        Ok(match source(peer) {
            Some(peer) => host.flush(peer),
            None => host.flush_all(),
        }?)
    })
}

/// Starts a flush of one peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_flush(
    worker: *mut nw_worker,
    peer: nw_endpoint,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        start(worker, request, || {
            Ok(move |engine: &mut Engine| Ok(engine.flush_accesses(engine.peer(endpoint(peer))?)))
        })
    }
}
