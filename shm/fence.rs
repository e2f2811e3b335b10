//! A pair of fences of unequal cost.
//!
//! Two sides each store a flag and then load the other's, and one must see the other. The side that
//! does so for every message uses [`Fences::light`]; the side that does so rarely pays for both with
//! [`Fences::heavy`], which makes the kernel run a fence on every core that needs one.

// The lanes take the ordinary fence from here too, so that the loom models can swap them all.
pub(crate) use std::sync::atomic::fence;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use rustix::thread::{MembarrierCommand, membarrier};

/// Whether the kernel includes this process in others' heavy fences.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fences {
    registered: bool,
}

impl Fences {
    /// For a process that leaves the kernel out of it: every fence is a full one.
    pub(crate) const FULL: Self = Self { registered: false };

    pub(crate) fn register() -> Self {
        let kinds = [
            MembarrierCommand::RegisterGlobalExpedited,
            MembarrierCommand::RegisterPrivateExpedited,
        ];
        Self { registered: kinds.into_iter().all(|kind| membarrier(kind).is_ok()) }
    }

    /// Whether [`heavy`](Self::heavy) is likely to work.
    pub(crate) fn has_heavy(self) -> bool {
        self.registered
    }

    /// Pairs with [`heavy`](Self::heavy) in the other process.
    #[inline]
    pub(crate) fn light(self) {
        if self.registered { compiler_fence(SeqCst) } else { fence(SeqCst) }
    }

    /// Pairs with [`light`](Self::light). False if the kernel refused, and nothing was ordered.
    #[must_use]
    pub(crate) fn heavy(self) -> bool {
        membarrier(MembarrierCommand::GlobalExpedited).is_ok()
    }

    /// The same for the threads of this process, which leaves other processes' cores alone.
    #[must_use]
    pub(crate) fn heavy_here(self) -> bool {
        membarrier(MembarrierCommand::PrivateExpedited).is_ok()
    }
}
