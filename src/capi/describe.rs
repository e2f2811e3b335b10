//! From the arguments of each C collective to the core's.
//!
//! # Safety
//! Each function asks for the header's terms, for as long as its result is used.

use std::{ffi::c_void, slice};

use super::{
    arguments::{input, output},
    error::{Fault, Outcome},
};
use crate::{
    Group,
    collective::{Buffers, Collective, Counts, Kernel, Kind, Source, Target},
};

pub(super) type Described = Outcome<Collective<'static>>;

#[inline(always)]
pub(super) unsafe fn bcast(
    group: &Group,
    root: usize,
    bytes: *mut c_void,
    len: usize,
) -> Described {
    // SAFETY: the caller's promise.
    unsafe { Ok(Collective::bcast(group, root, Target::of(output(bytes, len)?))?) }
}

#[inline(always)]
pub(super) unsafe fn scatter(
    group: &Group,
    root: usize,
    from: *const c_void,
    lens: *const usize,
    to: *mut c_void,
    len: usize,
) -> Described {
    // SAFETY: the caller's promise.
    unsafe {
        let (lens, whole) = blocks(group, Some(root), lens, len, 1);
        Ok(Collective::rooted(
            group,
            (Kind::Scatter, root),
            lens,
            apart((from, whole), (to, len))?,
        )?)
    }
}

#[inline(always)]
pub(super) unsafe fn gather(
    group: &Group,
    root: usize,
    from: *const c_void,
    len: usize,
    to: *mut c_void,
    lens: *const usize,
) -> Described {
    // SAFETY: the caller's promise.
    unsafe {
        let (lens, whole) = blocks(group, Some(root), lens, len, 1);
        Ok(Collective::rooted(group, (Kind::Gather, root), lens, apart((from, len), (to, whole))?)?)
    }
}

#[inline(always)]
pub(super) unsafe fn allgather(
    group: &Group,
    from: *const c_void,
    len: usize,
    to: *mut c_void,
    lens: *const usize,
) -> Described {
    // SAFETY: the caller's promise.
    unsafe {
        let (lens, whole) = blocks(group, None, lens, len, 1);
        Ok(Collective::allgather(group, lens, apart((from, len), (to, whole))?)?)
    }
}

#[inline(always)]
pub(super) unsafe fn alltoall(
    group: &Group,
    from: *const c_void,
    to: *mut c_void,
    len: usize,
) -> Described {
    // SAFETY: the caller's promise.
    unsafe {
        let whole = len.saturating_mul(group.size());
        Ok(Collective::alltoall(group, 1, apart((from, whole), (to, whole))?)?)
    }
}

#[inline(always)]
pub(super) unsafe fn alltoallv(
    group: &Group,
    from: *const c_void,
    input_lens: *const usize,
    to: *mut c_void,
    output_lens: *const usize,
) -> Described {
    // SAFETY: the caller's promise.
    unsafe {
        let [sent, received] = [input_lens, output_lens].map(|it| blocks(group, None, it, 0, 1));
        let (sent_lens, _) = sent.0.ok_or(Fault::Null("input_lens"))?;
        let (received_lens, _) = received.0.ok_or(Fault::Null("output_lens"))?;
        let buffers = apart((from, sent.1), (to, received.1))?;
        Ok(Collective::alltoallv(group, [sent_lens, received_lens], 1, buffers)?)
    }
}

#[inline(always)]
pub(super) unsafe fn reduce(
    group: &Group,
    root: usize,
    from: *const c_void,
    to: *mut c_void,
    count: usize,
    kernel: Kernel<'static>,
) -> Described {
    // SAFETY: the caller's promise.
    unsafe {
        let len = count.saturating_mul(kernel.item);
        let buffers = apart((from, len), (to, if group.rank() == root { len } else { 0 }))?;
        Ok(Collective::reduce(group, Some(root), kernel, buffers)?)
    }
}

#[inline(always)]
pub(super) unsafe fn allreduce(
    group: &Group,
    from: *const c_void,
    to: *mut c_void,
    count: usize,
    kernel: Kernel<'static>,
) -> Described {
    // SAFETY: the caller's promise.
    unsafe {
        let len = count.saturating_mul(kernel.item);
        let (input, output) = apart((from, if from == to { 0 } else { len }), (to, len))?;
        let input = if from == to { output.source() } else { input };
        Ok(Collective::reduce(group, None, kernel, (input, output))?)
    }
}

#[inline(always)]
pub(super) unsafe fn reduce_scatter(
    group: &Group,
    from: *const c_void,
    counts: *const usize,
    to: *mut c_void,
    count: usize,
    kernel: Kernel<'static>,
) -> Described {
    // SAFETY: the caller's promise.
    unsafe {
        let (counts, whole) = blocks(group, None, counts, count, kernel.item);
        let buffers = apart((from, whole), (to, count.saturating_mul(kernel.item)))?;
        Ok(Collective::reduce_scatter(group, counts, kernel, buffers)?)
    }
}

#[inline(always)]
unsafe fn apart(
    (from, from_len): (*const c_void, usize),
    (to, to_len): (*mut c_void, usize),
) -> Outcome<Buffers<'static>> {
    let end = |start: usize, len: usize| start.saturating_add(len);
    if from.addr().max(to.addr()) < end(from.addr(), from_len).min(end(to.addr(), to_len)) {
        return Err(Fault::Argument("the input and the output overlap; use two buffers"));
    }
    // SAFETY: the caller's promise.
    unsafe { Ok((Source::of(input(from, from_len)?), Target::of(output(to, to_len)?))) }
}

/// The blocks of all ranks: their counts if those are given, and their length in all, which saturates. If there is
/// a `root`, other ranks have no blocks, and do not read `counts`.
#[inline(always)]
unsafe fn blocks(
    group: &Group,
    root: Option<usize>,
    counts: *const usize,
    each: usize,
    item: usize,
) -> (Counts<'static>, usize) {
    if root.is_some_and(|root| root != group.rank()) {
        return ((!counts.is_null()).then_some((&[], item)), 0);
    }
    // SAFETY: the caller's promise.
    let counts =
        (!counts.is_null()).then(|| unsafe { slice::from_raw_parts(counts, group.size()) });
    let sum = |counts: &[usize]| counts.iter().copied().fold(0, usize::saturating_add);
    let total = counts.map_or(each.saturating_mul(group.size()), sum);
    (counts.map(|counts| (counts, item)), total.saturating_mul(item))
}
