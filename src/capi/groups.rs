//! Who takes part in a collective.

use std::{ffi::c_void, slice};

use super::{
    arguments::{create, destroy, handle, input, offer},
    error::{Outcome, guard, nw_error},
    job::enter_job,
    worker::{enter, nw_worker},
};
use crate::{Address, Group};

/// Some workers in rank order, as one of them knows them. All make the same collective calls on
/// it, in the same order. A call that is refused for a null or overlapping buffer has not been made.
pub struct nw_group(pub(super) Group);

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
