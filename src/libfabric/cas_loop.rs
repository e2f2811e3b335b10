//! The atomics that a window lacks, emulated with a compare-and-swap loop.
//!
//! Open MPI uses them without asking whether they are offered, and aborts on a refusal.

use super::abi::*;
use crate::protocol::rma::Update;

pub(super) const OPERATIONS: [fi_op; 5] = [FI_MIN, FI_MAX, FI_LAND, FI_LOR, FI_LXOR];

/// One of [`OPERATIONS`] on an integer. Words of 32 bits are widened with zeros.
#[derive(Clone, Copy, Debug)]
pub(super) struct CasLoop {
    pub(super) op: fi_op,
    pub(super) datatype: fi_datatype,
    /// A compare-and-swap with the caller's operand, and the value that the next attempt expects.
    pub(super) update: Update,
}

impl CasLoop {
    /// The compare-and-swap to try next.
    pub(super) fn attempt(&self) -> Update {
        Update { operand: self.result(), ..self.update }
    }

    /// Takes what the attempt found in the word, and says whether another is needed. None is if the
    /// swap took place, or if the operation leaves that value as it is.
    pub(super) fn needs_retry(&mut self, found: u64) -> bool {
        std::mem::replace(&mut self.update.expected, found) != found && self.result() != found
    }

    fn result(&self) -> u64 {
        let Self { op, datatype, update: Update { operand, expected: word, .. } } = *self;
        let value = |&bits: &u64| match datatype {
            FI_INT32 => i128::from(bits as i32),
            FI_INT64 => i128::from(bits as i64),
            _ => i128::from(bits),
        };
        match op {
            FI_MIN => std::cmp::min_by_key(word, operand, value),
            FI_MAX => std::cmp::max_by_key(word, operand, value),
            FI_LAND => u64::from(word != 0 && operand != 0),
            FI_LOR => u64::from(word != 0 || operand != 0),
            _ => u64::from((word != 0) != (operand != 0)),
        }
    }
}
