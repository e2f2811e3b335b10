//! Listeners, connections by host and port, and closing endpoints.

use std::ffi::{CStr, CString, c_char};

use super::{
    arguments::{create, destroy, endpoint, handle, number, nw_endpoint, result},
    error::{Fault, Outcome, guard, nw_error},
    requests::{nw_request, start},
    worker::{enter, nw_worker},
};
use crate::{
    ConnectionRequest, Listener,
    engine::{Engine, Manner},
};

/// A port at which clients ask to connect.
pub struct nw_listener(Listener);

/// A client that waits for its answer, which frees this.
pub struct nw_connection_request {
    request: ConnectionRequest,
    from: CString,
}

/// # Safety
/// The header's terms.
unsafe fn place<'a>(text: *const c_char) -> Outcome<&'a str> {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(handle(text, "host_port")?) }.to_str();
    text.map(str::trim)
        .map_err(|_| Fault::Argument("`host_port` is not text; write it as in localhost:7000"))
}

/// Listens at a host and port, such as "0.0.0.0:7000" or "[::1]:0".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_listen(
    worker: *mut nw_worker,
    host_port: *const c_char,
    listener: *mut *mut nw_listener,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { create(listener, || Ok(nw_listener(enter(worker)?.listen(place(host_port)?)?))) }
}

/// Gives the listener's port, which the system has chosen if it was 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_listener_port(
    listener: *const nw_listener,
    port: *mut u16,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        result(port, "port")?.write(handle(listener, "listener")?.0.local_addr().port());
        Ok(())
    })
}

/// Closes the port, and rejects the clients that wait. The endpoints that it has made go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_listener_destroy(listener: *mut nw_listener) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { destroy(listener) }
}

/// Waits for the listener's next client. Answer it with `nw_accept` or `nw_reject`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_incoming(
    worker: *mut nw_worker,
    listener: *const nw_listener,
    timeout_ns: i64,
    request: *mut *mut nw_connection_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        create(request, || {
            let listener = &handle(listener, "listener")?.0;
            let request = nw_worker::wait_for(enter(worker)?, timeout_ns, |it| {
                it.next_request(listener, None).transpose()
            })??;
            Ok(nw_connection_request {
                from: CString::new(request.peer_addr().to_string()).unwrap_or_default(),
                request,
            })
        })
    }
}

/// Lends the client's host and port as text, until it is answered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_connection_request_peer(
    request: *const nw_connection_request,
    host_port: *mut *const c_char,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        result(host_port, "host_port")?.write(handle(request, "request")?.from.as_ptr());
        Ok(())
    })
}

/// Lets the client in, on any worker of the process. One of the same user and host gets shared memory. Any other gets TCP, and only the bytes that
/// are sent or exposed to it, unless it is `trusted` as a rank is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_accept(
    worker: *mut nw_worker,
    request: *mut nw_connection_request,
    trusted: bool,
    peer: *mut nw_endpoint,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        handle(request, "request")?;
        let request = Box::from_raw(request).request;
        let (peer, worker) = (result(peer, "peer")?, enter(worker)?);
        peer.write(number(if trusted {
            worker.accept_trusted(request)
        } else {
            worker.accept(request)
        }?));
        Ok(())
    })
}

/// Turns the client down.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_reject(request: *mut nw_connection_request) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { destroy(request) }
}

/// Gives a new endpoint to the worker that listens at a host and port, once the name has been looked up. Operations
/// wait until the server has accepted, and fail if it rejects or cannot be reached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_connect_to(
    worker: *mut nw_worker,
    host_port: *const c_char,
    peer: *mut nw_endpoint,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        result(peer, "peer")?.write(number(enter(worker)?.connect_to(place(host_port)?)?));
        Ok(())
    })
}

/// Waits until all that has been sent or put to the endpoint has been delivered, and then frees it. Its messages that
/// nobody has received are discarded. Any later use of it gives NW_ERR_PEER.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_close(worker: *mut nw_worker, peer: nw_endpoint) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe { enter(worker) }?.close(endpoint(peer)).map_err(Fault::from))
}

/// Starts to close the endpoint. A handler may do this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_close(
    worker: *mut nw_worker,
    peer: nw_endpoint,
    request: *mut nw_request,
) -> nw_error {
    let close = move |engine: &mut Engine| {
        engine.start_close(engine.peer(endpoint(peer))?, Manner::Graceful)
    };
    // SAFETY: the header's terms.
    unsafe { start(worker, request, || Ok(close)) }
}

/// Closes the endpoint at once. Its unfinished operations fail, and what is on its way may be lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_abort(worker: *mut nw_worker, peer: nw_endpoint) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe { enter(worker) }?.abort(endpoint(peer)).map_err(Fault::from))
}
