//! The name of a request.

use crate::protocol::OpId;

/// Its slot in the lower half, and a stamp in the upper. That is odd, so it is never zero.
#[derive(Clone, Copy, PartialEq, Eq, derive_more::Debug)]
#[debug("slot {}, generation {}", *_0 as u32, _0 >> 32)]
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
