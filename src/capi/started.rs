//! The collectives that run while the caller does something else.

use std::ffi::c_void;

use super::{
    arguments::handle,
    describe::{self, Described},
    error::nw_error,
    groups::nw_group,
    reductions::{kernel, nw_op, nw_type},
    requests::{self, nw_request},
    worker::nw_worker,
};
use crate::{Group, collective::Collective, engine::Engine};

/// # Safety
/// The header's terms.
unsafe fn start(
    worker: *mut nw_worker,
    group: *const nw_group,
    request: *mut nw_request,
    describe: impl FnOnce(&Group) -> Described,
) -> nw_error {
    // SAFETY: the caller's promise, which leaves the buffers to the operation until it has been waited for.
    unsafe {
        requests::start(worker, request, || {
            let group = &handle(group, "group")?.0;
            let collective = describe(group)?;
            Ok(move |engine: &mut Engine| group.start(engine, collective))
        })
    }
}

/// Starts `nw_barrier`. A started collective goes on in any call that makes progress, and in the service thread
/// while there is none. A group's collectives run one after the other, and those of different groups at once. Lists
/// of lengths are copied, and the group may be destroyed meanwhile. `nw_cancel` ends the group, as a failure would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_barrier(
    worker: *mut nw_worker,
    group: *const nw_group,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { start(worker, group, request, |_| Ok(Collective::barrier())) }
}

/// Starts `nw_bcast`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_bcast(
    worker: *mut nw_worker,
    group: *const nw_group,
    root: usize,
    bytes: *mut c_void,
    len: usize,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { start(worker, group, request, |group| describe::bcast(group, root, bytes, len)) }
}

/// Starts `nw_scatter`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_scatter(
    worker: *mut nw_worker,
    group: *const nw_group,
    root: usize,
    input: *const c_void,
    lens: *const usize,
    output: *mut c_void,
    len: usize,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        start(worker, group, request, |group| {
            describe::scatter(group, root, input, lens, output, len)
        })
    }
}

/// Starts `nw_gather`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_gather(
    worker: *mut nw_worker,
    group: *const nw_group,
    root: usize,
    input: *const c_void,
    len: usize,
    output: *mut c_void,
    lens: *const usize,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        start(worker, group, request, |group| {
            describe::gather(group, root, input, len, output, lens)
        })
    }
}

/// Starts `nw_allgather`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_allgather(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    len: usize,
    output: *mut c_void,
    lens: *const usize,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        start(worker, group, request, |group| describe::allgather(group, input, len, output, lens))
    }
}

/// Starts `nw_alltoall`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_alltoall(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { start(worker, group, request, |group| describe::alltoall(group, input, output, len)) }
}

/// Starts `nw_alltoallv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_alltoallv(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    input_lens: *const usize,
    output: *mut c_void,
    output_lens: *const usize,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        start(worker, group, request, |group| {
            describe::alltoallv(group, input, input_lens, output, output_lens)
        })
    }
}

/// Starts `nw_reduce`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_reduce(
    worker: *mut nw_worker,
    group: *const nw_group,
    root: usize,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    item: nw_type,
    op: nw_op,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        start(worker, group, request, |group| {
            describe::reduce(group, root, input, output, count, kernel(item, op)?)
        })
    }
}

/// Starts `nw_allreduce`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_allreduce(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    item: nw_type,
    op: nw_op,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        start(worker, group, request, |group| {
            describe::allreduce(group, input, output, count, kernel(item, op)?)
        })
    }
}

/// Starts `nw_reduce_scatter`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_reduce_scatter(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    counts: *const usize,
    output: *mut c_void,
    count: usize,
    item: nw_type,
    op: nw_op,
    request: *mut nw_request,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        start(worker, group, request, |group| {
            describe::reduce_scatter(group, input, counts, output, count, kernel(item, op)?)
        })
    }
}
