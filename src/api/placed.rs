//! Buffers for the traffic with one peer, on the node that the placement policy names.

use super::{Buffer, Worker};
use crate::{error::Result, numa::Place, status::Endpoint};

impl Worker {
    /// Allocates a [`buffer`](Self::buffer) for sends to `peer`, as the context's
    /// [`Placement`](crate::numa::Placement) says: by default, on the peer's NUMA node.
    ///
    /// It blocks until the peer has answered, since only then is its place known. For a remote peer
    /// the buffer is on this worker's side.
    pub fn buffer_to(&mut self, peer: Endpoint, len: usize) -> Result<Buffer> {
        let (ours, theirs) = self.places(peer)?;
        self.allocator.allocate_between(ours, theirs, len)
    }

    /// The same for receives from `peer`: by default, on this worker's NUMA node.
    pub fn buffer_from(&mut self, peer: Endpoint, len: usize) -> Result<Buffer> {
        let (ours, theirs) = self.places(peer)?;
        self.allocator.allocate_between(theirs, ours, len)
    }

    fn places(&mut self, endpoint: Endpoint) -> Result<(Place, Place)> {
        let peer =
            self.core.enter(|engine| engine.peer(endpoint).inspect(|&peer| engine.dial(peer)))?;
        let theirs = self.wait_with(None, |worker, _| {
            let engine = worker.core.lock();
            engine.check(peer).map(|()| engine.place_of(peer)).transpose()
        })?;
        Ok((self.core.lock().place(), theirs.transpose()?.unwrap_or_default()))
    }
}
