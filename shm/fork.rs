//! Noticing a fork without a handler or a system call.
#![allow(unsafe_code)]

use std::{
    io,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{Advice, madvise};

/// The process in which a value was made. Shared mappings are not inherited, so in a forked child
/// their addresses are empty, or belong to something else.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    current: &'static AtomicU64,
    generation: u64,
}

impl Origin {
    pub(crate) fn here() -> io::Result<Self> {
        static PAGE: OnceLock<MmapRaw> = OnceLock::new();
        // Inherited by a child, so that it never takes the number of an ancestor.
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);

        let page = match PAGE.get() {
            Some(page) => page,
            None => {
                let page = MmapRaw::from(MmapOptions::new().len(size_of::<u64>()).map_anon()?);
                // SAFETY: the advice changes only what a child sees of a mapping that we own.
                unsafe { madvise(page.as_mut_ptr().cast(), page.len(), Advice::LinuxWipeOnFork) }?;
                PAGE.get_or_init(|| page)
            }
        };
        // SAFETY: the page is aligned, is never unmapped, and is accessed only through this atomic.
        let current = unsafe { AtomicU64::from_ptr(page.as_mut_ptr().cast()) };
        // Relaxed throughout: the number guards no other memory.
        let fresh = GENERATIONS.fetch_add(1, Relaxed);
        let generation =
            current.compare_exchange(0, fresh, Relaxed, Relaxed).err().unwrap_or(fresh);
        Ok(Self { current, generation })
    }

    #[inline]
    pub(crate) fn is_ancestor(self) -> bool {
        self.current.load(Relaxed) != self.generation
    }
}
