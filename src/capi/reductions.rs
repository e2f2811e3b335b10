//! The types and operations of reductions.

use half::{bf16, f16};

use super::error::{Fault, Outcome};
use crate::{Op, collective::Kernel};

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
pub const NW_TYPE_FLOAT16: nw_type = 11;
pub const NW_TYPE_BFLOAT16: nw_type = 12;

/// How two items are combined: one of NW_OP_*. Integers wrap around, and only they take the last three.
pub type nw_op = u32;
pub const NW_OP_SUM: nw_op = 101;
pub const NW_OP_PRODUCT: nw_op = 102;
pub const NW_OP_MIN: nw_op = 103;
pub const NW_OP_MAX: nw_op = 104;
pub const NW_OP_AND: nw_op = 105;
pub const NW_OP_OR: nw_op = 106;
pub const NW_OP_XOR: nw_op = 107;

#[inline]
pub(super) fn kernel(item: nw_type, op: nw_op) -> Outcome<Kernel<'static>> {
    let op = match op {
        NW_OP_SUM => Op::Sum,
        NW_OP_PRODUCT => Op::Product,
        NW_OP_MIN => Op::Min,
        NW_OP_MAX => Op::Max,
        NW_OP_AND => Op::And,
        NW_OP_OR => Op::Or,
        NW_OP_XOR => Op::Xor,
        _ => return Err(Fault::Argument("the operation is not one of NW_OP_*")),
    };
    Ok(match item {
        NW_TYPE_INT8 => Kernel::builtin::<i8>(op),
        NW_TYPE_INT16 => Kernel::builtin::<i16>(op),
        NW_TYPE_INT32 => Kernel::builtin::<i32>(op),
        NW_TYPE_INT64 => Kernel::builtin::<i64>(op),
        NW_TYPE_UINT8 => Kernel::builtin::<u8>(op),
        NW_TYPE_UINT16 => Kernel::builtin::<u16>(op),
        NW_TYPE_UINT32 => Kernel::builtin::<u32>(op),
        NW_TYPE_UINT64 => Kernel::builtin::<u64>(op),
        NW_TYPE_FLOAT => Kernel::builtin::<f32>(op),
        NW_TYPE_DOUBLE => Kernel::builtin::<f64>(op),
        NW_TYPE_FLOAT16 => Kernel::builtin::<f16>(op),
        NW_TYPE_BFLOAT16 => Kernel::builtin::<bf16>(op),
        _ => return Err(Fault::Argument("the type is not one of NW_TYPE_*")),
    }?)
}
