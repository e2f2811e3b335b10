//! `membarrier` and its partner, as the pair of full fences that they amount to.

use std::sync::atomic::Ordering::SeqCst;

pub(crate) use loom::sync::atomic::fence;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fences;

impl Fences {
    pub(crate) fn has_heavy(self) -> bool {
        true
    }

    pub(crate) fn light(self) {
        fence(SeqCst);
    }

    pub(crate) fn heavy(self) -> bool {
        fence(SeqCst);
        true
    }
}
