//! The collectives that do arithmetic.

use std::ffi::c_void;

use bytemuck::Pod;

use super::{
    arguments,
    collectives::{apart, blocks, nw_group, together},
    error::{Fault, Outcome, nw_error},
    worker::nw_worker,
};
use crate::Op;

/// The type of a reduction's items: one of NW_TYPE_*.
pub type nw_type = u32;
pub const NW_TYPE_INT8: nw_type = 1;
pub const NW_TYPE_INT16: nw_type = 2;
pub const NW_TYPE_INT32: nw_type = 3;
pub const NW_TYPE_INT64: nw_type = 4;
pub const NW_TYPE_UINT8: nw_type = 5;
pub const NW_TYPE_UINT16: nw_type = 6;
pub const NW_TYPE_UINT32: nw_type = 7;
pub const NW_TYPE_UINT64: nw_type = 8;
pub const NW_TYPE_FLOAT: nw_type = 9;
pub const NW_TYPE_DOUBLE: nw_type = 10;

/// How two items are combined: one of NW_OP_*. Integers wrap around, and only they take the last three.
pub type nw_op = u32;
pub const NW_OP_SUM: nw_op = 101;
pub const NW_OP_PRODUCT: nw_op = 102;
pub const NW_OP_MIN: nw_op = 103;
pub const NW_OP_MAX: nw_op = 104;
pub const NW_OP_AND: nw_op = 105;
pub const NW_OP_OR: nw_op = 106;
pub const NW_OP_XOR: nw_op = 107;

const MISALIGNED: Fault = Fault::Argument("a buffer is misaligned for its type; align it");

#[inline]
fn operation(op: nw_op) -> Outcome<Op> {
    Ok(match op {
        NW_OP_SUM => Op::Sum,
        NW_OP_PRODUCT => Op::Product,
        NW_OP_MIN => Op::Min,
        NW_OP_MAX => Op::Max,
        NW_OP_AND => Op::And,
        NW_OP_OR => Op::Or,
        NW_OP_XOR => Op::Xor,
        _ => return Err(Fault::Argument("the operation is not one of NW_OP_*")),
    })
}

/// Evaluates `$body` with `$T` as the Rust type of an [`nw_type`].
macro_rules! with_type {
    ($type:expr, $T:ident => $body:expr) => {
        with_type!($type, $T => $body,
            NW_TYPE_INT8 i8, NW_TYPE_INT16 i16, NW_TYPE_INT32 i32, NW_TYPE_INT64 i64,
            NW_TYPE_UINT8 u8, NW_TYPE_UINT16 u16, NW_TYPE_UINT32 u32, NW_TYPE_UINT64 u64,
            NW_TYPE_FLOAT f32, NW_TYPE_DOUBLE f64)
    };
    ($type:expr, $T:ident => $body:expr, $($code:ident $rust:ty),*) => {
        match $type {
            $($code => {
                type $T = $rust;
                Ok($body?)
            })*
            _ => Err(Fault::Argument("the type is not one of NW_TYPE_*")),
        }
    };
}

#[inline]
fn cast_mut<T: Pod>(bytes: &mut [u8]) -> Outcome<&mut [T]> {
    if bytes.is_empty() {
        Ok(&mut [])
    } else {
        bytemuck::try_cast_slice_mut(bytes).or(Err(MISALIGNED))
    }
}

/// # Safety
/// As for [`apart`], with counts of items.
#[inline]
unsafe fn items<'a, T: Pod>(
    (from, from_count): (*const c_void, usize),
    (to, to_count): (*mut c_void, usize),
) -> Outcome<(&'a [T], &'a mut [T])> {
    let len = |count: usize| count.saturating_mul(size_of::<T>());
    // SAFETY: the caller's promise.
    let (from, to) = unsafe { apart((from, len(from_count)), (to, len(to_count))) }?;
    let from = if from.is_empty() { Ok(&[][..]) } else { bytemuck::try_cast_slice(from) };
    Ok((from.or(Err(MISALIGNED))?, cast_mut(to)?))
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
        together(worker, group, |group, worker| {
            let wanted = if group.rank() == root { count } else { 0 };
            with_type!(item, T => {
                let (input, output) = items::<T>((input, count), (output, wanted))?;
                group.reduce(worker, root, input, output, operation(op)?)
            })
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
        together(worker, group, |group, worker| {
            with_type!(item, T => if input == output {
                let bytes = arguments::output(output, count.saturating_mul(size_of::<T>()))?;
                group.allreduce_in_place(worker, cast_mut::<T>(bytes)?, operation(op)?)
            } else {
                let (input, output) = items::<T>((input, count), (output, count))?;
                group.allreduce(worker, input, output, operation(op)?)
            })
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
        together(worker, group, |group, worker| {
            let ((counts, whole), op) = (blocks(group, None, counts, count), operation(op)?);
            with_type!(item, T => {
                let (input, output) = items::<T>((input, whole), (output, count))?;
                match counts {
                    Some(counts) => group.reduce_scatterv(worker, input, counts, output, op),
                    None => group.reduce_scatter(worker, input, output, op),
                }
            })
        })
    }
}
