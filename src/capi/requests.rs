//! Operations that have been started, and the ways to learn of their end.

use std::ptr::NonNull;

use super::{
    arguments::{nw_status, offer, result},
    error::{Fault, Outcome, catch, guard, nw_error},
    worker::{enter, host, nw_worker},
};
use crate::{
    Error, Status, Worker,
    engine::{Engine, Posted, Refusal, RequestId, Token},
};

/// An operation that a worker has started. It is never 0. Its buffer is in use until `nw_wait` has
/// given anything but NW_ERR_TIMEOUT, or the worker is destroyed.
pub type nw_request = u64;

const STALE: Fault =
    Fault::Argument("the request has ended already, or is another worker's; wait for each once");

/// Posts the operation that `prepare` describes, and stores its request. One that cannot start gives its
/// error at once.
///
/// # Safety
/// The header's terms.
#[inline(always)]
pub(super) unsafe fn start<P>(
    worker: *mut nw_worker,
    request: *mut nw_request,
    prepare: impl FnOnce() -> Outcome<P>,
) -> nw_error
where
    P: FnOnce(&mut Engine) -> Result<Posted, Refusal>,
{
    // SAFETY: the caller's promise.
    guard(
        #[inline(always)]
        || unsafe {
            let (number, host, post) =
                (result(request, "request")?.write(0), host(worker)?, prepare()?);
            let id = host.core.enter(
                #[inline(always)]
                |engine| post(engine).map(|it| engine.request_for(it)),
            )?;
            *number = id.to_bits();
            Ok(())
        },
    )
}

/// The same for the first step of a post with no options. Leaving errors and the other steps to
/// `otherwise` keeps this one in registers.
///
/// # Safety
/// The header's terms.
#[inline(always)]
pub(super) unsafe fn start_or(
    worker: *mut nw_worker,
    request: *mut nw_request,
    step: impl FnOnce(&mut Engine) -> Option<Posted>,
    otherwise: impl FnOnce() -> nw_error,
) -> nw_error {
    // SAFETY: the caller's promise.
    let started = catch(
        #[inline(always)]
        || unsafe {
            let (number, host) = (NonNull::new(request)?, host(worker).ok()?);
            let id = host.core.try_enter(
                #[inline(always)]
                |engine| {
                    step(engine).map(
                        #[inline(always)]
                        |it| engine.request_for(it),
                    )
                },
            )?;
            number.write(id.to_bits());
            Some(nw_error::NW_OK)
        },
    );
    // SAFETY: as above.
    let started = started.inspect_err(|_| unsafe { offer(request, 0_u64) });
    started.unwrap_or_else(Some).unwrap_or_else(otherwise)
}

/// The worker, and a request of its that has yet to be waited for.
///
/// # Safety
/// The header's terms.
#[inline(always)]
unsafe fn find<'a>(
    worker: *mut nw_worker,
    request: nw_request,
) -> Outcome<(&'a mut Worker, RequestId)> {
    // SAFETY: the caller's promise.
    let (host, id) = (unsafe { enter(worker) }?, RequestId::from_bits(request));
    if host.core.lock().requests().holds(id) { Ok((host, id)) } else { Err(STALE) }
}

/// Stores the status of a message that has arrived, whole or cut.
///
/// # Safety
/// The header's terms.
#[inline(always)]
pub(super) unsafe fn describe(ended: crate::Result<Status>, to: *mut nw_status) -> Outcome {
    if let Ok(status) | Err(Error::Truncated { status, .. }) = ended {
        // SAFETY: the caller's promise.
        unsafe { offer(to, status) };
    }
    Ok(ended.map(drop)?)
}

/// Waits for the operation, frees its request and gives its outcome. After NW_ERR_TIMEOUT it goes
/// on. In a handler, the timeout counts as 0. `status` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_wait(
    worker: *mut nw_worker,
    request: nw_request,
    timeout_ns: i64,
    status: *mut nw_status,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        // Collecting a request that has succeeded cannot fail or unwind.
        let id = RequestId::from_bits(request);
        let take = |host: &mut Worker| host.core.try_lock()?.take_done(id, |it| offer(status, it));
        match host(worker).ok().and_then(take) {
            Some(()) => nw_error::NW_OK,
            None => wait(worker, request, timeout_ns, status),
        }
    }
}

/// # Safety
/// The header's terms.
#[inline(never)]
unsafe extern "C" fn wait(
    worker: *mut nw_worker,
    request: nw_request,
    timeout_ns: i64,
    status: *mut nw_status,
) -> nw_error {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let (host, id) = find(worker, request)?;
        // Any other error would tell the caller that its buffer is free.
        let timeout_ns = if host.core.lock().may_block().is_ok() { timeout_ns } else { 0 };
        if timeout_ns >= 0 {
            nw_worker::wait_for(host, timeout_ns, |it| {
                (!it.core.lock().is_pending(id)).then_some(())
            })?;
        }
        describe(host.finish(id), status)
    })
}

/// Cancels the operation, unless it has been matched or has begun to move. Either way, wait for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_cancel(worker: *mut nw_worker, request: nw_request) -> nw_error {
    guard(|| {
        // SAFETY: the header's terms.
        let (host, id) = unsafe { find(worker, request) }?;
        Ok(host.core.run(|engine| engine.cancel(id))?)
    })
}

/// Has `nw_next_done` give `token` once the operation is over. It must then still be waited for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_watch(
    worker: *mut nw_worker,
    request: nw_request,
    token: u64,
) -> nw_error {
    guard(|| {
        // SAFETY: the header's terms.
        let (host, id) = unsafe { find(worker, request) }?;
        host.core.lock().requests().watch(id, Token { word: token, flags: 0 });
        Ok(())
    })
}

/// Waits for any watched operation to be over, and gives the token of the first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_next_done(
    worker: *mut nw_worker,
    timeout_ns: i64,
    token: *mut u64,
) -> nw_error {
    guard(|| {
        // SAFETY: the header's terms.
        let (token, host) = unsafe { (result(token, "token")?, enter(worker)?) };
        token.write(nw_worker::wait_for(host, timeout_ns, Worker::next_done)?);
        Ok(())
    })
}
