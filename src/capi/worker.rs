//! Workers, their addresses and their endpoints.

use std::{
    cell::Cell,
    ffi::c_void,
    hash::{BuildHasher, RandomState},
};

use super::{
    arguments::{
        create, destroy, endpoint, handle, input, number, nw_endpoint, offer, result, timeout,
    },
    context::nw_context,
    error::{Fault, Outcome, guard, nw_error},
};
use crate::{Address, Job, Worker, api::Aliased, engine::Refusal};

/// Sends and receives, inside the calls of one thread at a time.
pub struct nw_worker {
    /// While a callback runs, this is the reference that its caller has lent it.
    worker: Cell<*mut Worker>,
    in_callback: Cell<bool>,
    /// Mixed into the numbers of claims, so that another worker's are stale here. It has
    /// bits only in their stamps, and not the lowest, so none becomes zero.
    pub(super) key: u64,
    address: Vec<u8>,
    pub(super) job: Option<Box<Job>>,
    _alone: Option<Aliased<Box<Worker>>>,
}

impl nw_worker {
    pub(super) fn alone(worker: Worker) -> Self {
        let address = worker.address();
        let (owner, worker) = Aliased::new(Box::new(worker), |it| &raw mut **it);
        Self { _alone: Some(owner), ..Self::new(worker, address) }
    }

    pub(super) fn in_job(job: Job) -> Self {
        let (address, mut job) = (job.address(), Box::new(job));
        let worker: *mut Worker = &raw mut **job;
        Self { job: Some(job), ..Self::new(worker, address) }
    }

    fn new(worker: *mut Worker, address: Address) -> Self {
        let (worker, address, key) =
            (Cell::new(worker), address.to_bytes(), RandomState::new().hash_one(()) << 33);
        Self { worker, in_callback: Cell::new(false), key, address, job: None, _alone: None }
    }

    /// Runs a C callback, whose calls on this handle go through `lent`.
    #[inline(always)]
    pub(super) fn call_back<R>(&self, lent: &mut Worker, callback: impl FnOnce() -> R) -> R {
        let outer = (self.worker.replace(lent), self.in_callback.replace(true));
        let result = callback();
        self.worker.set(outer.0);
        self.in_callback.set(outer.1);
        result
    }

    /// Makes progress until `look` finds something.
    pub(super) fn wait_for<T>(
        worker: &mut Worker,
        timeout_ns: i64,
        mut look: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Outcome<T> {
        match worker.wait_with(timeout(timeout_ns), |worker, _| look(worker)) {
            Err(Refusal::InHandler) if timeout_ns == 0 => Err(Fault::Timeout),
            found => found?.ok_or(Fault::Timeout),
        }
    }
}

/// # Safety
/// The header's terms, for as long as the result is used.
#[inline(always)]
pub(super) unsafe fn enter<'a>(worker: *mut nw_worker) -> Outcome<&'a mut Worker> {
    // SAFETY: the caller's promise.
    let worker = unsafe { host(worker) }?;
    if worker.core.is_inherited() { Err(Refusal::Forked.into()) } else { Ok(worker) }
}

/// The same, for a call that looks for a fork by itself, or need not.
///
/// # Safety
/// As for [`enter`].
#[inline(always)]
pub(super) unsafe fn host<'a>(worker: *mut nw_worker) -> Outcome<&'a mut Worker> {
    // SAFETY: the caller's promise. Another call can begin meanwhile only in a callback, which has been
    // lent this reference.
    Ok(unsafe { &mut *handle(worker, "worker")?.worker.get() })
}

/// Makes a worker. Pin the thread first: its place decides where its rings go.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_worker_create(
    context: *const nw_context,
    worker: *mut *mut nw_worker,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        create(worker, || {
            let worker = handle(context, "context")?.0.worker()?;
            Ok(nw_worker::alone(worker))
        })
    }
}

/// Fails its unfinished operations, and frees its requests. A job's worker leaves the job.
/// Do this before the process exits, or peers take it for dead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_worker_destroy(worker: *mut nw_worker) -> nw_error {
    // SAFETY: the header's terms, and no call is using the worker.
    unsafe {
        if worker.as_ref().is_some_and(|it| it.in_callback.get()) {
            return guard(|| {
                Err(Fault::Argument(
                    "a callback cannot destroy its worker; do that once it has returned",
                ))
            });
        }
        destroy(worker)
    }
}

/// Lends the bytes that a peer needs for `nw_connect`, for as long as the worker lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_worker_address(
    worker: *const nw_worker,
    address: *mut *const c_void,
    len: *mut usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let bytes = &handle(worker, "worker")?.address;
        result(address, "address")?.write(bytes.as_ptr().cast());
        result(len, "len")?.write(bytes.len());
        Ok(())
    })
}

/// Gives the endpoint of the worker at `address`, at once. The first use opens the link, and only
/// one side needs to connect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_connect(
    worker: *mut nw_worker,
    address: *const c_void,
    len: usize,
    peer: *mut nw_endpoint,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let address = Address::from_bytes(input(address, len)?)?;
        result(peer, "peer")?.write(number(enter(worker)?.connect(&address)?));
        Ok(())
    })
}

/// Makes progress, and gives the endpoint's failure if it has failed, or NW_ERR_UNHANDLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_check(worker: *mut nw_worker, peer: nw_endpoint) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe { enter(worker) }?.check(endpoint(peer)).map_err(Fault::from))
}

/// Does a bounded amount of work without blocking. `busy`, if not NULL, says whether there was any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_progress(worker: *mut nw_worker, busy: *mut bool) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        offer(busy, host(worker)?.try_progress()?);
        Ok(())
    })
}
