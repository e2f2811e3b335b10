//! Sleeping until there is news, and waking a worker from another thread.

use std::{
    ffi::{c_int, c_void},
    os::fd::AsRawFd,
    task::Waker,
};

use super::{
    arguments::{create, destroy, handle, result},
    error::{Fault, guard, nw_error},
    worker::{enter, nw_worker},
};

/// Ends a worker's sleep. Any thread may use it, and it may outlive the worker.
pub struct nw_waker(Waker);

/// Says whether a wait is over. It may call the waiting worker, but not destroy it.
pub type nw_condition = Option<unsafe extern "C" fn(argument: *mut c_void) -> bool>;

/// Makes progress until `done` says true. It sleeps while the worker has no news, so `done` should
/// look only at what handlers have done, and at what is followed by `nw_wake`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_wait_until(
    worker: *mut nw_worker,
    done: nw_condition,
    argument: *mut c_void,
    timeout_ns: i64,
) -> nw_error {
    // SAFETY: the header's terms, and the caller vouches for the condition and its argument.
    guard(|| unsafe {
        let done = done.ok_or(Fault::Null("done"))?;
        nw_worker::wait_for(enter(worker)?, timeout_ns, |lent| {
            (*worker).call_back(lent, || done(argument)).then_some(())
        })
    })
}

/// Gives a descriptor for the host's own epoll or poll. Neither read it nor close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_event_fd(worker: *mut nw_worker, fd: *mut c_int) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        result(fd, "fd")?.write(enter(worker)?.event_fd()?.as_raw_fd());
        Ok(())
    })
}

/// Says whether the caller may sleep on the descriptor, which then becomes readable when the worker
/// needs a call. If not, make progress and look again. Any call on the worker ends the arming.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_arm(worker: *mut nw_worker, armed: *mut bool) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        result(armed, "armed")?.write(enter(worker)?.arm()?);
        Ok(())
    })
}

/// Has a signal or `nw_wake` end any blocking call, with NW_ERR_WOKEN. A signal does so if its handler runs on this
/// thread while that sleeps. A call that waits for requests leaves them as they are. One that has its own operation
/// cancels that, and goes on if it is too late; a second interruption then aborts its endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_set_interruptible(worker: *mut nw_worker, on: bool) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe { enter(worker) }.map(|worker| worker.set_interruptible(on)))
}

/// Makes a waker for the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_waker_create(
    worker: *mut nw_worker,
    waker: *mut *mut nw_waker,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { create(waker, || Ok(nw_waker(enter(worker)?.waker()?))) }
}

/// Ends the worker's sleep in `nw_wait_until` or on its descriptor, or else its next one. A signal's handler may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_wake(waker: *const nw_waker) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe { handle(waker, "waker") }.map(|waker| waker.0.wake_by_ref()))
}

/// Frees a waker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_waker_destroy(waker: *mut nw_waker) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { destroy(waker) }
}
