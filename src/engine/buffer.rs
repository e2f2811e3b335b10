//! Memory that peers can map.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use stable_deref_trait::StableDeref;

use crate::{
    error::{Error, Result},
    numa::Place,
    protocol::EAGER_FLOOR,
    rdma::registry::{Registration, Registry},
    shm::{
        fork::Origin,
        heap::{Block, Heap},
    },
};

/// Bytes in a context's shared heap. A large message from any part of one takes a single plain copy,
/// or over RDMA none: the buffer is registered once, when a rail first needs it.
///
/// It is aligned to 64 bytes, or from 4096 bytes up, to 4096. It does not exist in a forked child.
#[derive(derive_more::Debug)]
#[debug("Buffer({} bytes)", self.len())]
pub struct Buffer {
    /// First, so that the registration ends before the bytes go.
    _registration: Option<Registration>,
    block: Block,
}

/// Where a context's buffers come from.
#[derive(Clone, Debug)]
pub(crate) struct Allocator {
    pub(crate) heap: Arc<Heap>,
    pub(crate) registry: Option<Arc<Registry>>,
    pub(crate) origin: Origin,
}

impl Allocator {
    pub(crate) fn allocate(&self, len: usize) -> Result<Buffer> {
        self.allocate_between(Place::default(), Place::default(), len)
    }

    pub(crate) fn allocate_between(
        &self,
        sender: Place,
        receiver: Place,
        len: usize,
    ) -> Result<Buffer> {
        if self.origin.is_ancestor() {
            return Err(Error::Forked);
        }
        let home = self.heap.home(sender, receiver);
        let block = self.heap.allocate_at(len, home).map_err(Error::system("allocate a buffer"))?;
        let registry = self.registry.as_ref().filter(|_| len > EAGER_FLOOR);
        let start = block.bytes().as_ptr().expose_provenance();
        Ok(Buffer { _registration: registry.map(|registry| registry.register(start, len)), block })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.block.bytes()
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.block.bytes_mut()
    }
}

// SAFETY: the bytes are in the heap, and stay where they are until the buffer is dropped.
unsafe impl StableDeref for Buffer {}
