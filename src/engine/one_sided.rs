//! Posting puts, gets, atomics, fences and flushes, and opening windows.

use std::{io, sync::Arc};

use super::{
    parts::Engine,
    post::Posted,
    requests::RequestId,
    rma::{Directory, Exposure, Order, Queue, Remote, WindowMemory},
};
use crate::{
    protocol::{Arrival, Label, PeerId},
    shm::heap::Heap,
};

#[inline(always)]
fn done(source: PeerId, len: usize, data: u64) -> Posted {
    Posted::Done(Arrival { source, label: Label { data, ..Label::default() }, len })
}

impl Engine {
    /// Whatever is wrong with the access is its request's outcome. A fetch's old value is its data.
    #[inline(always)]
    pub(crate) fn access(&mut self, to: &Remote, order: Order) -> Posted {
        match self.rma.access_directly(&mut self.base, to, order) {
            Some(old) => {
                self.attend_between_accesses();
                done(to.peer, order.len(), old)
            }
            None => Posted::Pending(self.queue_access(to, order)),
        }
    }

    /// Orders the accesses to `peer` so far before all later ones.
    #[inline]
    pub(crate) fn fence(&mut self, peer: PeerId) {
        self.rma.fence(&mut self.base, peer);
    }

    /// An operation that ends when every access to `peer` so far has taken effect.
    #[inline]
    pub(crate) fn flush_accesses(&mut self, peer: PeerId) -> Posted {
        self.attend();
        self.rma.flush(&mut self.base, peer).map_or(done(peer, 0, 0), Posted::Pending)
    }

    /// The peers that have been accessed since their last flush.
    pub(crate) fn unflushed(&self) -> Vec<PeerId> {
        self.rma.unflushed()
    }

    /// Opens a window on `len` new zero bytes.
    pub(crate) fn open_window(&mut self, heap: &Arc<Heap>, len: usize) -> io::Result<Exposure> {
        self.rma.open_window(&self.base, heap, len)
    }

    /// `memory` is used until the exposure has been dropped.
    pub(crate) fn expose(
        &mut self,
        heap: &Arc<Heap>,
        memory: WindowMemory,
    ) -> io::Result<Exposure> {
        self.rma.expose(&self.base, heap, memory, None)
    }

    /// Answers peers' lookups in `directory` from now on.
    pub(crate) fn serve_directory(&mut self, directory: Arc<Directory>, heap: Arc<Heap>) {
        self.rma.serve(directory, heap);
    }

    pub(crate) fn owns(&self, window: &Exposure) -> bool {
        self.rma.owns(window)
    }

    /// Has progress drain `queue` until it fails, or is closed and empty.
    pub(crate) fn add_feed(&mut self, queue: Arc<Queue>, peer: PeerId, window: Option<Remote>) {
        self.dial(peer);
        self.rma.add_feed(queue, peer, window);
    }

    /// Where a window's bytes lie until the next call, if they can be mapped and are never reused.
    /// `None` for a key that is stale or forged.
    pub(crate) fn mapped_bytes(&mut self, to: &Remote) -> Option<*mut u8> {
        self.rma.mapped_bytes(&mut self.base, to)
    }

    /// A caller that never waits would otherwise serve nobody, and never learn of a death.
    #[inline(always)]
    pub(crate) fn attend_between_accesses(&mut self) {
        self.unpolled = self.unpolled.saturating_add(1);
        if self.unpolled == u8::MAX {
            self.poll_without_handlers();
        }
        self.prepare_send();
    }

    #[inline(never)]
    fn queue_access(&mut self, to: &Remote, order: Order) -> RequestId {
        self.dial(to.peer);
        self.attend_between_accesses();
        self.rma.queue(&mut self.base, to, order)
    }
}
