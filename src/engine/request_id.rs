//! The name of a request.

use crate::protocol::OpId;

/// Its slot in the lower half, and a stamp in the upper. That is odd, so it is never zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RequestId(u64);

impl RequestId {
    /// Always stale.
    pub(crate) const NONE: Self = Self(u64::MAX);

    /// Any number will do. One that names no request is stale.
    #[inline(always)]
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline(always)]
    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub(super) fn op(self) -> OpId {
        OpId(self.0 as u32)
    }
}

impl std::fmt::Debug for RequestId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "slot {}, generation {}", self.op().0, self.0 >> 32)
    }
}
