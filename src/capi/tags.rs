//! Tagged messages.

use std::{ffi::c_void, ptr};

use super::{
    arguments::{
        endpoint, flags, input, nw_endpoint, nw_status, offer, options, output, source, span,
        usual_span,
    },
    error::{Fault, Outcome, guard, nw_error},
    requests::{describe, nw_request, start, start_or},
    worker::{enter, nw_worker},
};
use crate::{
    Envelope, Filter,
    engine::{Engine, Memory},
    protocol::{Pattern, Serial, wire::SHORT_PAYLOAD},
};

/// The send ends only once a receive has matched it.
pub const NW_SEND_SYNCHRONOUS: u32 = 1;

/// A message that `nw_probe` has set aside for one receive. It is never 0.
pub type nw_claim = u64;

/// Options of a tagged send.
#[repr(C)]
pub struct nw_send_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// It arrives in the status, and takes no part in matching.
    pub data: u64,
    /// Only receives in the same context match, so libraries that share a worker can keep apart.
    pub context: u32,
    /// NW_SEND_SYNCHRONOUS, or 0.
    pub flags: u32,
}

/// Options of a receive or a probe.
#[repr(C)]
pub struct nw_recv_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// The bits of the tag that need not match.
    pub ignore: u64,
    /// If not 0, receive this message, whatever the source, tag and context.
    pub claim: nw_claim,
    /// The context to receive in.
    pub context: u32,
    /// Must be 0.
    pub flags: u32,
}

#[inline(always)]
fn envelope(tag: u64, given: nw_send_options) -> Outcome<Envelope> {
    let synchronous = flags(given.flags, NW_SEND_SYNCHRONOUS)? != 0;
    Ok(Envelope { synchronous, ..Envelope::new(tag).context(given.context).data(given.data) })
}

/// # Safety
/// The header's terms.
#[inline(always)]
unsafe fn filter(
    worker: *mut nw_worker,
    from: nw_endpoint,
    tag: u64,
    given: *const nw_recv_options,
) -> Outcome<Filter> {
    // SAFETY: the caller's promise.
    let given = unsafe { options(given) }?;
    flags(given.flags, 0)?;
    if given.claim != 0 {
        // SAFETY: the caller's promise.
        let (owner, serial) = unsafe { (enter(worker)?.id, Serial(given.claim ^ (*worker).key)) };
        return Ok(Filter { claimed: Some((serial, owner)), ..Filter::any() });
    }
    Ok(Filter {
        source: source(from),
        ..Filter::any().masked(tag, !given.ignore).context(given.context)
    })
}

/// Sends a message, and returns once the bytes may be reused. One of more than 8 KiB may wait until
/// it is received, so two peers must not both send one first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_send(
    worker: *mut nw_worker,
    to: nw_endpoint,
    tag: u64,
    bytes: *const c_void,
    len: usize,
    options: *const nw_send_options,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        Ok(enter(worker)?.send(
            endpoint(to),
            envelope(tag, self::options(options)?)?,
            input(bytes, len)?,
        )?)
    })
}

/// Sends without waiting, or gives NW_ERR_WOULD_BLOCK. Either way the bytes may be reused at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_try_send(
    worker: *mut nw_worker,
    to: nw_endpoint,
    tag: u64,
    bytes: *const c_void,
    len: usize,
    options: *const nw_send_options,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (envelope, bytes) = (envelope(tag, self::options(options)?)?, input(bytes, len)?);
        Ok(enter(worker)?.try_send(endpoint(to), envelope, bytes)?)
    })
}

/// Starts a send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_send(
    worker: *mut nw_worker,
    to: nw_endpoint,
    tag: u64,
    bytes: *const c_void,
    len: usize,
    options: *const nw_send_options,
    request: *mut nw_request,
) -> nw_error {
    #[inline(never)]
    unsafe extern "C" fn any(
        worker: *mut nw_worker,
        to: nw_endpoint,
        tag: u64,
        bytes: *const c_void,
        len: usize,
        given: *const nw_send_options,
        request: *mut nw_request,
    ) -> nw_error {
        // SAFETY: the header's terms, by which the bytes outlast the request.
        unsafe {
            start(worker, request, || {
                let (envelope, memory) =
                    (envelope(tag, self::options(given)?)?, Memory::new(span(bytes, len)?));
                Ok(
                    #[inline(always)]
                    move |engine: &mut Engine| envelope.post(engine, endpoint(to), memory),
                )
            })
        }
    }
    // SAFETY: as above.
    unsafe {
        if !options.is_null() || len > SHORT_PAYLOAD {
            return any(worker, to, tag, bytes, len, options, request);
        }
        start_or(
            worker,
            request,
            #[inline(always)]
            |engine| {
                let memory = Memory::new(usual_span(bytes, len)?);
                engine.prepare_send();
                engine.send_line(engine.peer(endpoint(to)).ok()?, Envelope::new(tag).label, memory)
            },
            || any(worker, to, tag, bytes, len, ptr::null(), request),
        )
    }
}

/// Receives the next matching message. One sender's messages match in the order sent, and receives
/// in the order posted. `status` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_recv(
    worker: *mut nw_worker,
    from: nw_endpoint,
    tag: u64,
    buffer: *mut c_void,
    capacity: usize,
    options: *const nw_recv_options,
    status: *mut nw_status,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (buffer, filter) = (output(buffer, capacity)?, filter(worker, from, tag, options)?);
        describe(enter(worker)?.recv(filter, buffer), status)
    })
}

/// Starts a receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_recv(
    worker: *mut nw_worker,
    from: nw_endpoint,
    tag: u64,
    buffer: *mut c_void,
    capacity: usize,
    options: *const nw_recv_options,
    request: *mut nw_request,
) -> nw_error {
    #[inline(never)]
    unsafe extern "C" fn any(
        worker: *mut nw_worker,
        from: nw_endpoint,
        tag: u64,
        buffer: *mut c_void,
        capacity: usize,
        given: *const nw_recv_options,
        request: *mut nw_request,
    ) -> nw_error {
        // SAFETY: the header's terms, by which the buffer outlasts the request.
        unsafe {
            start(worker, request, || {
                let (memory, filter) =
                    (Memory::new(span(buffer, capacity)?), filter(worker, from, tag, given)?);
                Ok(
                    #[inline(always)]
                    move |engine: &mut Engine| filter.post(engine, memory),
                )
            })
        }
    }
    // SAFETY: as above.
    unsafe {
        if !options.is_null() {
            return any(worker, from, tag, buffer, capacity, options, request);
        }
        start_or(
            worker,
            request,
            #[inline(always)]
            |engine| {
                let memory = Memory::new(usual_span(buffer, capacity)?);
                let pattern = Filter::from(tag).pattern(engine).ok()?;
                // Each kind of source has its own copy, which need not ask again which it is.
                let Some(from) = source(from) else {
                    return engine.receive_in_order(pattern, memory);
                };
                let source = engine.peer(from).ok()?.into();
                engine.receive_in_order(Pattern { source, ..pattern }, memory)
            },
            || any(worker, from, tag, buffer, capacity, ptr::null(), request),
        )
    }
}

/// Waits for a message that such a receive would get, and describes it. With `claim`, which like
/// `status` may be NULL, only a receive that names the claim can then match it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_probe(
    worker: *mut nw_worker,
    from: nw_endpoint,
    tag: u64,
    options: *const nw_recv_options,
    timeout_ns: i64,
    status: *mut nw_status,
    claim: *mut nw_claim,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        if self::options(options)?.claim != 0 {
            return Err(Fault::Argument("a probe takes no claim; pass it to a receive"));
        }
        let (filter, host) = (filter(worker, from, tag, options)?, enter(worker)?);
        let mut message =
            nw_worker::wait_for(host, timeout_ns, |it| it.probe(filter).transpose())??;
        if !claim.is_null() {
            let claimed = host.claim(filter)?.ok_or(Fault::Timeout)?;
            message = claimed.status();
            offer(claim, claimed.serial.0 ^ (*worker).key);
        }
        offer(status, message);
        Ok(())
    })
}
