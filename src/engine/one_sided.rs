//! Posting puts, gets, atomics, fences and flushes, and opening windows.

use std::sync::Arc;

use super::{
    parts::Engine,
    post::Posted,
    requests::RequestId,
    rma::{Directory, Exposer, Exposure, Order, Queue, Remote},
};
use crate::{
    protocol::{Arrival, Label, PeerId},
    rdma::registry::Registry,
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

    /// The peers that have been accessed since their last flush, or whose last flush is still under way.
    pub(crate) fn unflushed(&self) -> Vec<PeerId> {
        self.rma.unflushed(&self.base)
    }

    /// Whether an access to `peer` may have yet to take effect.
    #[inline]
    pub(crate) fn is_accessing(&self, peer: PeerId) -> bool {
        self.rma.awaits(peer)
    }

    /// Sees to it that this ends, with no flush.
    pub(crate) fn confirm_accesses(&mut self, peer: PeerId) {
        self.rma.confirm(&mut self.base, peer);
    }

    /// Opens this worker's own windows.
    pub(crate) fn exposer(&self, heap: &Arc<Heap>) -> Exposer {
        self.rma.exposer(&self.base, heap)
    }

    /// Has a new worker serve the windows that `exposer` opens, as others may too.
    pub(crate) fn serve_windows(&mut self, exposer: &Exposer) {
        self.rma.serve_windows(exposer);
    }

    /// Lets a local target that is polling make the short copies that CMA would.
    pub(crate) fn ask_targets(&mut self) {
        self.rma.ask_targets();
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
    pub(crate) fn mapped_bytes(&mut self, to: &Remote) -> Option<(*mut u8, bool)> {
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

    /// Has its windows join the context's other workers' in what is lent to a card.
    pub(crate) fn share_lender(&mut self, registry: Option<Arc<Registry>>) {
        self.rma.lender = registry;
    }
}
