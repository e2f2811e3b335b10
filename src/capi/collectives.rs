//! The collectives that return once this rank's part is done.

use std::ffi::c_void;

use super::{
    arguments::handle,
    describe::{self, Described},
    error::{guard, nw_error},
    groups::nw_group,
    reductions::{kernel, nw_op, nw_type},
    worker::{enter, nw_worker},
};
use crate::{Group, collective::Collective};

/// # Safety
/// The header's terms.
#[inline(always)]
unsafe fn run(
    worker: *mut nw_worker,
    group: *const nw_group,
    describe: impl FnOnce(&Group) -> Described,
) -> nw_error {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let (group, worker) = (&handle(group, "group")?.0, enter(worker)?);
        Ok(group.run(worker, &describe(group)?)?)
    })
}

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_barrier(worker: *mut nw_worker, group: *const nw_group) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { run(worker, group, |_| Ok(Collective::barrier())) }
}

/// Copies the root's bytes to every other rank's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_bcast(
    worker: *mut nw_worker,
    group: *const nw_group,
    root: usize,
    bytes: *mut c_void,
    len: usize,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { run(worker, group, |group| describe::bcast(group, root, bytes, len)) }
}

/// Gives each rank its `len` bytes of the root's `input`, in rank order. For unequal blocks, the
/// root has each rank's length in `lens`, and the others pass any pointer but NULL there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_scatter(
    worker: *mut nw_worker,
    group: *const nw_group,
    root: usize,
    input: *const c_void,
    lens: *const usize,
    output: *mut c_void,
    len: usize,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { run(worker, group, |group| describe::scatter(group, root, input, lens, output, len)) }
}

/// Puts each rank's `len` bytes in the root's `output`, in rank order. `lens` is as for a scatter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_gather(
    worker: *mut nw_worker,
    group: *const nw_group,
    root: usize,
    input: *const c_void,
    len: usize,
    output: *mut c_void,
    lens: *const usize,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { run(worker, group, |group| describe::gather(group, root, input, len, output, lens)) }
}

/// Puts each rank's `len` bytes in every rank's `output`. `lens` is NULL, or has each rank's length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_allgather(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    len: usize,
    output: *mut c_void,
    lens: *const usize,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { run(worker, group, |group| describe::allgather(group, input, len, output, lens)) }
}

/// Makes block j of rank i's `input` block i of rank j's `output`. A block has `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_alltoall(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { run(worker, group, |group| describe::alltoall(group, input, output, len)) }
}

/// The same, with the length of the block for each rank, and of the block from each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_alltoallv(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    input_lens: *const usize,
    output: *mut c_void,
    output_lens: *const usize,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        run(worker, group, |group| {
            describe::alltoallv(group, input, input_lens, output, output_lens)
        })
    }
}

/// Combines all ranks' `count` items into the root's `output`. The others' is not looked at.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_reduce(
    worker: *mut nw_worker,
    group: *const nw_group,
    root: usize,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    item: nw_type,
    op: nw_op,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        run(worker, group, |group| {
            describe::reduce(group, root, input, output, count, kernel(item, op)?)
        })
    }
}

/// Combines all ranks' `count` items into every rank's `output`, which may be its `input`. All get
/// the same bits, on every run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_allreduce(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    item: nw_type,
    op: nw_op,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        run(worker, group, |group| {
            describe::allreduce(group, input, output, count, kernel(item, op)?)
        })
    }
}

/// Combines all ranks' `input`, and gives each rank its `count` items of the result, in rank order.
/// `counts` is NULL, or has each rank's count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_reduce_scatter(
    worker: *mut nw_worker,
    group: *const nw_group,
    input: *const c_void,
    counts: *const usize,
    output: *mut c_void,
    count: usize,
    item: nw_type,
    op: nw_op,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        run(worker, group, |group| {
            describe::reduce_scatter(group, input, counts, output, count, kernel(item, op)?)
        })
    }
}
