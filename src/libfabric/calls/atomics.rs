//! `fi_atomic`: the operations on one word of 32 or 64 bits.

use std::{
    ffi::c_int,
    ptr::{null, null_mut},
};

use super::{
    object::*,
    rma::{self, Flags, Remote},
};
use crate::libfabric::{
    abi::*,
    cas_loop::{self, CasLoop},
    rma::Action,
};
use crate::protocol::rma::{Operator, Update, Width};

/// The family of calls that fetch nothing. The other two have flags of their own.
const PLAIN: u64 = 0;

/// The bytes of a word, if the operation is offered for it in this family of calls.
pub(super) fn width(family: u64, datatype: fi_datatype, op: fi_op) -> Answer<usize> {
    let (width, is_integer) = match datatype {
        FI_INT32 | FI_UINT32 => (4, true),
        FI_INT64 | FI_UINT64 => (8, true),
        FI_FLOAT => (4, false),
        FI_DOUBLE => (8, false),
        _ => return Err(Errno::NOT_SUPPORTED),
    };
    let offered = match (family, op) {
        (PLAIN | FI_FETCH_ATOMIC, FI_ATOMIC_WRITE) | (FI_FETCH_ATOMIC, FI_ATOMIC_READ) => true,
        (PLAIN | FI_FETCH_ATOMIC, FI_SUM | FI_BAND | FI_BOR | FI_BXOR) => is_integer,
        (PLAIN | FI_FETCH_ATOMIC, _) => is_integer && cas_loop::OPERATIONS.contains(&op),
        (FI_COMPARE_ATOMIC, FI_CSWAP) => is_integer,
        _ => false,
    };
    if offered { Ok(width) } else { Err(Errno::NOT_SUPPORTED) }
}

unsafe extern "C" fn valid<const FAMILY: u64>(_: Ep, of: u32, op: u32, most: *mut usize) -> c_int {
    // SAFETY: by contract.
    code(|| width(FAMILY, of, op).map(|_| unsafe { most.write(1) }))
}

/// The operand, and the number of words in it.
type Operand = (Source, usize);
/// The family of the call, where the old value goes, and what that is compared with.
type Fetch = (u64, Raw, Source);

const NO_FETCH: Fetch = (PLAIN, null_mut(), null());

unsafe fn start(
    ep: Ep,
    flags: Flags,
    (operand, count): Operand,
    remote: Remote,
    [datatype, op]: [u32; 2],
    (family, old, expected): Fetch,
    context: Raw,
) -> Answer {
    let len = width(family, datatype, op)?;
    if count != 1 {
        return Err(Errno::TOO_LONG);
    }
    // SAFETY: by contract.
    let read = |at| unsafe {
        bytes(at, len).map(|word| match len {
            4 => word.cast::<u32>().read_unaligned().into(),
            _ => word.cast::<u64>().read_unaligned(),
        })
    };
    let width = if len == 4 { Width::Four } else { Width::Eight };
    let operand = if op == FI_ATOMIC_READ { 0 } else { read(operand)? };
    let expected = if op == FI_CSWAP { read(expected)? } else { 0 };
    let operator = match op {
        FI_ATOMIC_READ | FI_BOR => Operator::Or,
        FI_ATOMIC_WRITE => Operator::Swap,
        FI_SUM => Operator::Add,
        FI_BAND => Operator::And,
        FI_BXOR => Operator::Xor,
        _ => Operator::CompareSwap,
    };
    let update = Update { operator, width, operand, expected };
    let action = match cas_loop::OPERATIONS.contains(&op) {
        true => Action::CasLoop(CasLoop { op, datatype, update }),
        false => Action::Atomic(update),
    };
    let old = bytes(old, if family == PLAIN { 0 } else { len })?;
    // SAFETY: by contract.
    unsafe { rma::start(ep, flags, action, old, remote, context) }
}

/// The operand in a list, which a read may leave empty.
unsafe fn operand(list: Words, items: usize, op: fi_op) -> Answer<Operand> {
    if op == FI_ATOMIC_READ && items == 0 {
        return Ok((null(), 1));
    }
    // SAFETY: by contract.
    unsafe { sole(list, items) }.map(|words| (words.addr.cast_const(), words.count))
}

unsafe fn start_message(ep: Ep, flags: u64, message: &fi_msg_atomic, fetch: Fetch) -> Answer {
    let fi_msg_atomic { msg_iov, iov_count, addr, datatype, op, context, .. } = *message;
    // SAFETY: by contract.
    unsafe {
        let target = sole(message.rma_iov, message.rma_iov_count)?;
        let words = match op {
            FI_ATOMIC_READ => (null(), target.count),
            _ => operand(msg_iov, iov_count, op)?,
        };
        let remote = [addr, target.addr, target.key];
        start(ep, Flags::Given(flags), words, remote, [datatype, op], fetch, context)
    }
}

type Words = *const fi_ioc;

pub(super) const OPS: *mut fi_ops_atomic = ops! {
    fi_ops_atomic {
        writevalid: valid::<PLAIN>,
        readwritevalid: valid::<FI_FETCH_ATOMIC>,
        compwritevalid: valid::<FI_COMPARE_ATOMIC>,
    }
    fn write(
        ep: Ep, at: Source, count: usize, _desc: Raw, to: u64, offset: u64, key: u64, of: u32,
        op: u32, context: Raw,
    ) {
        start(ep, Flags::Usual, (at, count), [to, offset, key], [of, op], NO_FETCH, context)
    }
    fn writev(
        ep: Ep, list: Words, _desc: Raws, items: usize, to: u64, offset: u64, key: u64, of: u32,
        op: u32, context: Raw,
    ) {
        let words = operand(list, items, op)?;
        start(ep, Flags::Usual, words, [to, offset, key], [of, op], NO_FETCH, context)
    }
    fn writemsg(ep: Ep, message: *const fi_msg_atomic, flags: u64) {
        start_message(ep, flags, &*message, NO_FETCH)
    }
    fn inject(ep: Ep, at: Source, count: usize, to: u64, offset: u64, key: u64, of: u32, op: u32) {
        start(ep, Flags::Quiet, (at, count), [to, offset, key], [of, op], NO_FETCH, null_mut())
    }
    fn readwrite(
        ep: Ep, at: Source, count: usize, _desc: Raw, old: Raw, _old_desc: Raw, to: u64,
        offset: u64, key: u64, of: u32, op: u32, context: Raw,
    ) {
        let fetch = (FI_FETCH_ATOMIC, old, null());
        start(ep, Flags::Usual, (at, count), [to, offset, key], [of, op], fetch, context)
    }
    fn readwritev(
        ep: Ep, list: Words, _desc: Raws, items: usize, old: *mut fi_ioc, _old_desc: Raws,
        olds: usize, to: u64, offset: u64, key: u64, of: u32, op: u32, context: Raw,
    ) {
        let words = operand(list, items, op)?;
        let fetch = (FI_FETCH_ATOMIC, sole(old, olds)?.addr, null());
        start(ep, Flags::Usual, words, [to, offset, key], [of, op], fetch, context)
    }
    fn readwritemsg(
        ep: Ep, message: *const fi_msg_atomic, old: *mut fi_ioc, _old_desc: Raws, olds: usize,
        flags: u64,
    ) {
        start_message(ep, flags, &*message, (FI_FETCH_ATOMIC, sole(old, olds)?.addr, null()))
    }
    fn compwrite(
        ep: Ep, at: Source, count: usize, _desc: Raw, wanted: Source, _wanted_desc: Raw, old: Raw,
        _old_desc: Raw, to: u64, offset: u64, key: u64, of: u32, op: u32, context: Raw,
    ) {
        let fetch = (FI_COMPARE_ATOMIC, old, wanted);
        start(ep, Flags::Usual, (at, count), [to, offset, key], [of, op], fetch, context)
    }
    fn compwritev(
        ep: Ep, list: Words, _desc: Raws, items: usize, wanted: Words, _wanted_desc: Raws,
        wants: usize, old: *mut fi_ioc, _old_desc: Raws, olds: usize, to: u64, offset: u64,
        key: u64, of: u32, op: u32, context: Raw,
    ) {
        let words = operand(list, items, op)?;
        let fetch = (FI_COMPARE_ATOMIC, sole(old, olds)?.addr, sole(wanted, wants)?.addr as Source);
        start(ep, Flags::Usual, words, [to, offset, key], [of, op], fetch, context)
    }
    fn compwritemsg(
        ep: Ep, message: *const fi_msg_atomic, wanted: Words, _wanted_desc: Raws, wants: usize,
        old: *mut fi_ioc, _old_desc: Raws, olds: usize, flags: u64,
    ) {
        let fetch = (FI_COMPARE_ATOMIC, sole(old, olds)?.addr, sole(wanted, wants)?.addr as Source);
        start_message(ep, flags, &*message, fetch)
    }
};
