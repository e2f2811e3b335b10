//! Memory that peers can map.
#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use stable_deref_trait::StableDeref;

use crate::{
    error::{Error, Result},
    shm::{
        fork::Origin,
        heap::{Block, Heap},
    },
};

/// Bytes in a context's shared heap. A large message from any part of one takes a single plain copy.
///
/// It is aligned to 64 bytes, or from 4096 bytes up, to 4096. It does not exist in a forked child.
pub struct Buffer(Block);

impl Buffer {
    pub(super) fn allocate(heap: &Arc<Heap>, origin: Origin, len: usize) -> Result<Self> {
        if origin.is_ancestor() {
            return Err(Error::Forked);
        }
        heap.allocate(len).map(Self).map_err(Error::system("allocate a buffer"))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }
}

// SAFETY: the bytes are in the heap, and stay where they are until the buffer is dropped.
unsafe impl StableDeref for Buffer {}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
