//! Groups, and the collectives that only move bytes.

use std::{ffi::c_void, slice};

use super::{
    arguments::{create, destroy, handle, input, offer, output},
    error::{Fault, Outcome, guard, nw_error},
    job::enter_job,
    worker::{enter, nw_worker},
};
use crate::{Address, Group, Worker};

/// Some workers in rank order, as one of them knows them. All make the same collective calls on
/// it, in the same order. A call that is refused for a null or overlapping buffer has not been made.
pub struct nw_group(Group);

/// Runs a collective.
///
/// # Safety
/// The header's terms.
#[inline(always)]
pub(super) unsafe fn together(
    worker: *mut nw_worker,
    group: *const nw_group,
    call: impl FnOnce(&Group, &mut Worker) -> Outcome,
) -> nw_error {
    // SAFETY: the caller's promise.
    guard(|| unsafe { call(&handle(group, "group")?.0, enter(worker)?) })
}

/// # Safety
/// The header's terms, for as long as the result is used.
#[inline]
pub(super) unsafe fn apart<'a>(
    (from, from_len): (*const c_void, usize),
    (to, to_len): (*mut c_void, usize),
) -> Outcome<(&'a [u8], &'a mut [u8])> {
    let end = |start: usize, len: usize| start.saturating_add(len);
    if from.addr().max(to.addr()) < end(from.addr(), from_len).min(end(to.addr(), to_len)) {
        return Err(Fault::Argument("the input and the output overlap; use two buffers"));
    }
    // SAFETY: the caller's promise.
    unsafe { Ok((input(from, from_len)?, output(to, to_len)?)) }
}

/// The blocks of all ranks: their counts if those are given, and their sum, which saturates. If
/// there is a `root`, other ranks have no blocks, and do not read `counts`.
///
/// # Safety
/// Where it is read, `counts` is null or has an entry for each rank.
#[inline(always)]
pub(super) unsafe fn blocks<'a>(
    group: &Group,
    root: Option<usize>,
    counts: *const usize,
    each: usize,
) -> (Option<&'a [usize]>, usize) {
    if root.is_some_and(|root| root != group.rank()) {
        return ((!counts.is_null()).then_some(&[]), 0);
    }
    // SAFETY: the caller's promise.
    let counts =
        (!counts.is_null()).then(|| unsafe { slice::from_raw_parts(counts, group.size()) });
    let sum = |counts: &[usize]| counts.iter().copied().fold(0, usize::saturating_add);
    (counts, counts.map_or(each.saturating_mul(group.size()), sum))
}

/// # Safety
/// `first` is null, or starts `count` items.
unsafe fn list<'a, T>(first: *const T, count: usize, name: &'static str) -> Outcome<&'a [T]> {
    // SAFETY: the caller's promise.
    unsafe {
        input(first.cast(), count.saturating_mul(size_of::<T>()))?;
        Ok(slice::from_raw_parts(handle(first, name).map(|_| first)?, count))
    }
}

/// Gives the group of all the job's ranks. Making a group sends nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_job_world(
    worker: *mut nw_worker,
    group: *mut *mut nw_group,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { create(group, || Ok(nw_group(enter_job(worker)?.world_of(enter(worker)?)?))) }
}

/// Gives the group of the workers at `count` addresses, of which this worker is one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_create(
    worker: *mut nw_worker,
    addresses: *const *const c_void,
    lens: *const usize,
    count: usize,
    group: *mut *mut nw_group,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        create(group, || {
            let given = list(addresses, count, "addresses")?.iter().zip(list(lens, count, "lens")?);
            let read = given.map(|(&start, &len)| Ok(Address::from_bytes(input(start, len)?)?));
            let addresses = read.collect::<Outcome<Vec<_>>>()?;
            Ok(nw_group(Group::new(enter(worker)?, &addresses)?))
        })
    }
}

/// Gives the group of these ranks, numbered in the order given. Only they call this, and it works
/// after a failure too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_select(
    worker: *mut nw_worker,
    parent: *const nw_group,
    ranks: *const usize,
    count: usize,
    group: *mut *mut nw_group,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe {
        create(group, || {
            let (parent, ranks) = (&handle(parent, "parent")?.0, list(ranks, count, "ranks")?);
            Ok(nw_group(parent.subgroup(enter(worker)?, ranks)?))
        })
    }
}

/// Gives this worker's rank in the group, and the number of ranks. Either may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_rank(
    group: *const nw_group,
    rank: *mut usize,
    size: *mut usize,
) -> nw_error {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let group = &handle(group, "group")?.0;
        offer(rank, group.rank());
        offer(size, group.size());
        Ok(())
    })
}

/// Frees a group, and tells nobody.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_destroy(group: *mut nw_group) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { destroy(group) }
}

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_barrier(worker: *mut nw_worker, group: *const nw_group) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { together(worker, group, |group, worker| Ok(group.barrier(worker)?)) }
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
    unsafe {
        together(worker, group, |group, worker| {
            Ok(group.bcast(worker, root, output(bytes, len)?)?)
        })
    }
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
    unsafe {
        together(worker, group, |group, worker| {
            let (lens, whole) = blocks(group, Some(root), lens, len);
            let (input, output) = apart((input, whole), (output, len))?;
            Ok(match lens {
                Some(lens) => group.scatterv(worker, root, input, lens, output),
                None => group.scatter(worker, root, input, output),
            }?)
        })
    }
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
    unsafe {
        together(worker, group, |group, worker| {
            let (lens, whole) = blocks(group, Some(root), lens, len);
            let (input, output) = apart((input, len), (output, whole))?;
            Ok(match lens {
                Some(lens) => group.gatherv(worker, root, input, output, lens),
                None => group.gather(worker, root, input, output),
            }?)
        })
    }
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
    unsafe {
        together(worker, group, |group, worker| {
            let (lens, whole) = blocks(group, None, lens, len);
            let (input, output) = apart((input, len), (output, whole))?;
            Ok(match lens {
                Some(lens) => group.allgatherv(worker, input, output, lens),
                None => group.allgather(worker, input, output),
            }?)
        })
    }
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
    unsafe {
        together(worker, group, |group, worker| {
            let whole = len.saturating_mul(group.size());
            let (input, output) = apart((input, whole), (output, whole))?;
            Ok(group.alltoall(worker, input, output)?)
        })
    }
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
        together(worker, group, |group, worker| {
            let ((sent, from), (received, to)) =
                (blocks(group, None, input_lens, 0), blocks(group, None, output_lens, 0));
            let sent = sent.ok_or(Fault::Null("input_lens"))?;
            let received = received.ok_or(Fault::Null("output_lens"))?;
            let (input, output) = apart((input, from), (output, to))?;
            Ok(group.alltoallv(worker, input, sent, output, received)?)
        })
    }
}
