//! The ranks that a launcher has started.

use super::{
    arguments::{create, endpoint, handle, number, nw_endpoint, offer, result},
    context::{config, nw_context, nw_context_options},
    error::{Fault, Outcome, guard, nw_error},
    worker::{enter, nw_worker},
};
use crate::Job;

/// # Safety
/// As for [`enter`].
pub(super) unsafe fn enter_job<'a>(worker: *mut nw_worker) -> Outcome<&'a Job> {
    // SAFETY: the caller's promise.
    let job = unsafe { enter(worker).and(handle(worker, "worker")) }?.job.as_deref();
    job.ok_or(Fault::Argument("this worker is in no job; use the one from nw_job_join"))
}

/// Joins the job of mpirun, mpiexec, srun or `nearwire run`, and gives its worker once all ranks
/// have joined. With no launcher, it is a job of one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_job_join(
    options: *const nw_context_options,
    worker: *mut *mut nw_worker,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        create(worker, || {
            // A rank whose settings are wrong still tells the others.
            let job = Job::join(config(options).map_err(Fault::into_error))?;
            Ok(nw_worker::in_job(job))
        })
    }
}

/// Gives this process's rank, and the number of ranks. Either may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_job_rank(
    worker: *mut nw_worker,
    rank: *mut usize,
    size: *mut usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let job = enter_job(worker)?;
        offer(rank, job.rank());
        offer(size, job.size());
        Ok(())
    })
}

/// Gives the endpoint of a rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_job_endpoint(
    worker: *mut nw_worker,
    rank: usize,
    peer: *mut nw_endpoint,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        result(peer, "peer")?.write(number(enter_job(worker)?.endpoint(rank)?));
        Ok(())
    })
}

/// Gives the rank behind an endpoint, such as a message's source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_job_rank_of(
    worker: *mut nw_worker,
    peer: nw_endpoint,
    rank: *mut usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let found = enter_job(worker)?.rank_of(endpoint(peer));
        result(rank, "rank")?
            .write(found.ok_or(Fault::Argument("the endpoint is not of this job"))?);
        Ok(())
    })
}

/// Gives a handle to the job's context, for more workers. Destroy it like any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_job_context(
    worker: *mut nw_worker,
    context: *mut *mut nw_context,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { create(context, || Ok(nw_context(enter_job(worker)?.context().clone()))) }
}
