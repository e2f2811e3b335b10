//! Active messages.

use std::{cell::RefCell, ffi::c_void, ptr};

use super::{
    arguments::{
        create, destroy, endpoint, handle, input, number, nw_endpoint, options, result, span,
    },
    error::{guard, nw_error},
    requests::{nw_request, start},
    worker::{enter, nw_worker},
};
use crate::{
    ActiveMessage, Endpoint, Payload,
    api::{Handler, Place},
    engine::{Engine, Memory, Room},
};

/// What `nw_reply` and `nw_keep` work on. It lasts until the handler returns.
pub struct nw_delivery<'a, 'b> {
    worker: *mut nw_worker,
    message: RefCell<&'a mut ActiveMessage<'b>>,
}

/// A payload that a handler has kept. It may go to any thread, and outlive its worker.
pub struct nw_payload(Payload);

/// An active message, lent to its handler. Later releases may add fields at the end.
#[repr(C)]
pub struct nw_message<'a, 'b> {
    /// For `nw_reply` and `nw_keep`.
    pub delivery: *const nw_delivery<'a, 'b>,
    /// Who sent it.
    pub source: nw_endpoint,
    /// It may lie at any alignment.
    pub header: *const c_void,
    /// The header's length.
    pub header_len: usize,
    /// Where it arrived, or where it was placed.
    pub payload: *const c_void,
    /// The payload's length.
    pub payload_len: usize,
}

/// Runs inside the calls that receive, wait or make progress. It may make any call that does not
/// block, on its own worker too, and so may a placer. A wait needs a timeout of 0, and makes no progress.
pub type nw_handler =
    Option<unsafe extern "C" fn(argument: *mut c_void, message: *const nw_message)>;

/// Chooses where a payload of more than 8 KiB lands, or gives NULL to leave that to the library.
/// The `len` bytes are in use until the message's handler runs, its source fails, or the worker is
/// destroyed.
pub type nw_placer = Option<
    unsafe extern "C" fn(
        argument: *mut c_void,
        source: nw_endpoint,
        header: *const c_void,
        header_len: usize,
        len: usize,
    ) -> *mut c_void,
>;

/// Options of `nw_set_handler`.
#[repr(C)]
pub struct nw_handler_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// It gets the handler's argument.
    pub place: nw_placer,
}

/// Has `handler` run for each active message to `id`, in the order that each peer sent them. NULL
/// removes it, after which messages are dropped, and their senders' `nw_check` says so. Those that
/// come before the first call for `id` are kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_set_handler(
    worker: *mut nw_worker,
    id: u16,
    handler: nw_handler,
    argument: *mut c_void,
    options: *const nw_handler_options,
) -> nw_error {
    // As addresses, since handlers must be `Send`.
    let (worker_at, argument_at) = (worker.expose_provenance(), argument.expose_provenance());
    let owner = move || ptr::with_exposed_provenance_mut::<nw_worker>(worker_at);
    let argument = move || ptr::with_exposed_provenance_mut(argument_at);
    guard(|| {
        // SAFETY: the header's terms.
        let (host, options) = unsafe { (enter(worker)?, self::options(options)?) };
        let place = options.place.map(|placer| -> Box<Place> {
            Box::new(move |lent, source: Endpoint, header, len| {
                let (source, start) = (number(source), header.as_ptr().cast());
                // SAFETY: the handle outlives its handlers, and the caller vouches for the placer and its argument.
                let room = unsafe {
                    (*owner())
                        .call_back(lent, || placer(argument(), source, start, header.len(), len))
                };
                // SAFETY: the placer has given the bytes up, for whichever thread uses the worker.
                let room =
                    unsafe { ptr::slice_from_raw_parts_mut(room.cast::<u8>(), len).as_mut() }?;
                Some(Box::new(room) as Box<dyn Room>)
            })
        });
        let handler = handler.map(|handler| {
            let handle = move |message: &mut ActiveMessage<'_>| {
                let (worker, source, header) =
                    (owner(), number(message.source()), message.header());
                let (payload, payload_len) =
                    (message.payload().as_ptr().cast(), message.payload().len());
                let (header, header_len) = (header.as_ptr().cast(), header.len());
                let lent = ptr::from_mut(message.worker());
                let delivery = &nw_delivery { worker, message: RefCell::new(message) };
                let view =
                    nw_message { delivery, source, header, header_len, payload, payload_len };
                // SAFETY: as for the placer. Nothing uses the message's own reference to the worker meanwhile.
                unsafe { (*worker).call_back(&mut *lent, || handler(argument(), &view)) };
            };
            Handler { handle: Box::new(handle), place }
        });
        host.install(id, handler);
        Ok(())
    })
}

/// Sends a header of at most 8 KiB and a payload to the peer's handler `id`. It returns when
/// `nw_send` would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_send_active(
    worker: *mut nw_worker,
    to: nw_endpoint,
    id: u16,
    header: *const c_void,
    header_len: usize,
    payload: *const c_void,
    payload_len: usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (header, payload) = (input(header, header_len)?, input(payload, payload_len)?);
        Ok(enter(worker)?.send_active(endpoint(to), id, header, payload)?)
    })
}

/// Starts an active message. The header is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_send_active(
    worker: *mut nw_worker,
    to: nw_endpoint,
    id: u16,
    header: *const c_void,
    header_len: usize,
    payload: *const c_void,
    payload_len: usize,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms, by which the payload outlasts the request.
    unsafe {
        start(worker, request, || {
            let (header, payload) =
                (input(header, header_len)?, Memory::new(span(payload, payload_len)?));
            Ok(move |engine: &mut Engine| {
                engine.send_active(engine.peer(endpoint(to))?, id, header, payload)
            })
        })
    }
}

/// Sends an active message to the source. It is copied, and never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_reply(
    message: *const nw_message,
    id: u16,
    header: *const c_void,
    header_len: usize,
    payload: *const c_void,
    payload_len: usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let message = handle(message, "message")?;
        let host = enter(handle(message.delivery, "delivery")?.worker)?;
        let (header, payload) = (input(header, header_len)?, input(payload, payload_len)?);
        Ok(host.reply(endpoint(message.source), id, header, payload)?)
    })
}

/// Takes the payload, for use after the handler has returned. One of more than 8 KiB is not copied.
/// From now on, read it through `nw_payload_bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_keep(
    message: *const nw_message,
    payload: *mut *mut nw_payload,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        create(payload, || {
            let delivery = handle(handle(message, "message")?.delivery, "delivery")?;
            Ok(nw_payload(delivery.message.borrow_mut().keep()))
        })
    }
}

/// Lends the payload's bytes, for as long as it lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_payload_bytes(
    payload: *const nw_payload,
    bytes: *mut *const c_void,
    len: *mut usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let payload = &handle(payload, "payload")?.0;
        result(bytes, "bytes")?.write(payload.as_ptr().cast());
        result(len, "len")?.write(payload.len());
        Ok(())
    })
}

/// Frees a payload.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_payload_destroy(payload: *mut nw_payload) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { destroy(payload) }
}

/// Waits until every reply so far has been sent, or its peer is lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_flush_replies(worker: *mut nw_worker) -> nw_error {
    guard(|| {
        // SAFETY: the header's terms.
        let host = unsafe { enter(worker) }?;
        nw_worker::wait_for(host, -1, |it| (!it.core.lock().owes_replies()).then_some(()))
    })
}
