//! Windows, as their owner sees them, and attaching to a peer's.

use std::{ffi::c_void, sync::OnceLock};

use super::{
    arguments::{
        create, destroy, endpoint, handle, input, length, number, nw_endpoint, offer, result,
        source, span, timeout,
    },
    error::{Fault, guard, nw_error},
    worker::{enter, nw_worker},
};
use crate::{RemoteWindow, Window, WindowKey};

/// Memory that peers may put to, get from and change atomically. Any thread may use it.
pub struct nw_window {
    pub(super) window: Window,
    key: Vec<u8>,
    client_key: OnceLock<Vec<u8>>,
}

/// A peer's window, as one worker knows it.
pub struct nw_remote(pub(super) RemoteWindow);

impl From<Window> for nw_window {
    fn from(window: Window) -> Self {
        Self { key: window.key().to_bytes(), client_key: OnceLock::new(), window }
    }
}

/// Makes a window of `len` zero bytes, which local peers map and reach with plain loads and stores.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_window_create(
    worker: *mut nw_worker,
    len: usize,
    window: *mut *mut nw_window,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { create(window, || Ok(enter(worker)?.window(length(len)?)?.into())) }
}

/// Makes a window of the caller's memory, which must outlive it. This worker or the service thread
/// serves its atomics, unless the memory is from `nw_alloc`, and its puts and gets without CMA or an HCA.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_window_expose(
    worker: *mut nw_worker,
    memory: *mut c_void,
    len: usize,
    window: *mut *mut nw_window,
) -> nw_error {
    // SAFETY: the header's terms, and those above.
    unsafe { create(window, || Ok(enter(worker)?.expose(span(memory, len)?)?.into())) }
}

/// Once this has returned, no peer touches the memory, and the key is stale.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_window_destroy(window: *mut nw_window) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { destroy(window) }
}

/// Gives the window's memory. `len` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_window_bytes(
    window: *const nw_window,
    memory: *mut *mut c_void,
    len: *mut usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let bytes = handle(window, "window")?.window.as_ptr();
        result(memory, "memory")?.write(bytes.cast());
        offer(len, bytes.len());
        Ok(())
    })
}

/// Lends the bytes that a peer needs for `nw_remote_create`, for as long as the window lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_window_key(
    window: *const nw_window,
    key: *mut *const c_void,
    len: *mut usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let bytes = &handle(window, "window")?.key;
        result(key, "key")?.write(bytes.as_ptr().cast());
        result(len, "len")?.write(bytes.len());
        Ok(())
    })
}

/// The same for a listener's client, and `nw_remote_create_at`. This key lets nobody connect to the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_window_client_key(
    window: *const nw_window,
    key: *mut *const c_void,
    len: *mut usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let window = handle(window, "window")?;
        let bytes = window.client_key.get_or_init(|| window.window.client_key().to_bytes());
        result(key, "key")?.write(bytes.as_ptr().cast());
        result(len, "len")?.write(bytes.len());
        Ok(())
    })
}

/// Waits until the 64-bit word at `offset` is at least `least`. The bytes of the put that signalled
/// are then in place. It fails if `from` is lost. `value` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_wait_signal(
    worker: *mut nw_worker,
    window: *const nw_window,
    offset: usize,
    least: u64,
    from: nw_endpoint,
    timeout_ns: i64,
    value: *mut u64,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (window, limit) = (&handle(window, "window")?.window, timeout(timeout_ns));
        let enough = |value: u64| value >= least;
        let found = enter(worker)?.wait_signal(window, offset, source(from), limit, enough)?;
        offer(value, found.ok_or(Fault::Timeout)?);
        Ok(())
    })
}

/// Attaches to the window that `key` names, at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_remote_create(
    worker: *mut nw_worker,
    key: *const c_void,
    len: usize,
    remote: *mut *mut nw_remote,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        create(remote, || {
            let key = WindowKey::from_bytes(input(key, len)?)?;
            Ok(nw_remote(enter(worker)?.attach(&key)?))
        })
    }
}

/// The same through an endpoint to the window's owner, such as one from `nw_connect_to`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_remote_create_at(
    worker: *mut nw_worker,
    owner: nw_endpoint,
    key: *const c_void,
    len: usize,
    remote: *mut *mut nw_remote,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        create(remote, || {
            let key = WindowKey::from_bytes(input(key, len)?)?;
            Ok(nw_remote(enter(worker)?.attach_at(endpoint(owner), &key)?))
        })
    }
}

/// Gives the window's owner and its length. Either may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_remote_describe(
    remote: *const nw_remote,
    owner: *mut nw_endpoint,
    len: *mut usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let remote = &handle(remote, "remote")?.0;
        offer(owner, number(remote.endpoint()));
        offer(len, remote.len());
        Ok(())
    })
}

/// Accesses that have been started go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_remote_destroy(remote: *mut nw_remote) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { destroy(remote) }
}
